"""ReLU's mask as a pass of its own over the flat tensor, where two planes or two rows of channels share a byte of it.

A piece is [bytes of the mask, the 8 elements of each].
"""

import triton
import triton.language as tl


@triton.jit
def _locate(scalars, config: tl.constexpr):
    """The offsets of a program's bytes and of their elements, and which of each exist."""
    bytes = tl.program_id(0).to(tl.int64) * config.rows + tl.arange(0, config.rows)
    offsets = 8 * bytes[:, None] + tl.arange(0, 8)[None, :]
    return bytes, 8 * bytes < scalars.elements, offsets, offsets < scalars.elements


@triton.jit
def store_mask(tensors, scalars, config: tl.constexpr):
    """One bit for each element of ReLU's output: whether it is other than zero."""
    bytes, has_byte, offsets, has_element = _locate(scalars, config)
    y = tl.load(tensors.output + offsets, has_element, 0.0)
    bits = tl.where(y == 0, 0, 1 << tl.arange(0, 8)[None, :])
    tl.store(tensors.mask + bytes, tl.sum(bits, 1).to(tl.uint8), has_byte)


@triton.jit
def apply_mask(tensors, scalars, config: tl.constexpr):
    """The gradient before ReLU."""
    bytes, has_byte, offsets, has_element = _locate(scalars, config)
    bits = tl.load(tensors.mask + bytes, has_byte, 0).to(tl.int32)[:, None] & 1 << tl.arange(0, 8)[None, :]
    grad = tl.load(tensors.d_output + offsets, has_element)
    tl.store(tensors.d_masked + offsets, tl.where(bits != 0, grad, tl.zeros_like(grad)), has_element)
