"""GroupNorm and InstanceNorm: each sample is normalised by its own statistics, over each group of its channels."""
