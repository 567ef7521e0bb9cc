"""The kernel families: rows (LayerNorm and RMSNorm), channels (BatchNorm) and groups (GroupNorm and InstanceNorm).

Each has a folder with its declaration, its checks, its formula, its ops and its autograd rules.
"""
