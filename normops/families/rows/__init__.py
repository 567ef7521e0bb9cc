"""LayerNorm and RMSNorm: each row of the input is normalised by its own statistics."""
