"""The Triton kernels, and the device functions that they share.

Each kernel takes three arguments, which the planners build:

- `tensors` holds the pointers by name, with None for those that the call does not have;
- `scalars` holds the run-time numbers;
- `config` holds what the kernel is compiled for: its options and its tiling.

A *tile* is what a program holds at one time. Triton's blocks have power-of-two sizes, so a tile is a tuple of
`config.pieces` equal blocks, the *pieces*. That lets a row of 768 be three pieces of 256, with no padding, and lets a
thread add many values of its own before it exchanges any with other threads.

GroupNorm's kernels (group_*.py) are built from BatchNorm's steps (channel_*.py), which they take for each sample.

In Triton 3.6, a named tuple loses its names when it is put in another tuple. So records are named afterwards.
"""
