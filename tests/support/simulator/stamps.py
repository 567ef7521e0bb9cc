"""A stamp says who made an access to memory, and when: a warp, and the number of barriers that its block had passed.

Two accesses of one block are in a known order if one warp made both, or if a barrier lies between them.
"""

import numpy as np

PER_BARRIER = 64  # a stamp is `barriers * PER_BARRIER + warp`, and a block has at most 32 warps
SEVERAL_WARPS = PER_BARRIER - 1  # in place of a warp's number


def unordered(first, second):
    """Whether two stamps of one block are of different warps, with no barrier between them."""
    difference = (first ^ second).view(np.uint32)
    return difference - 1 < PER_BARRIER - 1  # zero wraps around
