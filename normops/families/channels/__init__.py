"""BatchNorm: each channel is normalised by its statistics over the batch, or by running ones."""
