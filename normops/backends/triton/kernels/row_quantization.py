"""Quantise the pieces of y: find their scales, and round `y / scale` to bytes.

The bytes are made here and not by Triton's casts. Those have no e4m3 below sm_89, truncate to float16 first on sm_89,
and truncate to int8 everywhere.
"""

import triton
import triton.language as tl

from ....families.rows.quantization import SMALLEST_SCALE
from .arithmetic import as_offset
from .row_tiles import address

_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)
# Each of these rounds four float32 values into the bytes of one register.
_INT8 = tl.constexpr(
    "{ .reg .b32 a, b, c, d; cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3;"
    " cvt.rni.s32.f32 d, $4; cvt.pack.sat.s8.s32.b32 c, d, c, 0; cvt.pack.sat.s8.s32.b32 $0, b, a, c; }"
)
_FLOAT8 = (
    "{{ .reg .b16 low, high; cvt.rn.satfinite.{0}x2.f32 low, $2, $1; cvt.rn.satfinite.{0}x2.f32 high, $4, $3;"
    " mov.b32 $0, {{low, high}}; }}"
)
_E4M3, _E5M2 = tl.constexpr(_FLOAT8.format("e4m3")), tl.constexpr(_FLOAT8.format("e5m2"))


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _scale_of(sizes, axis: tl.constexpr, config: tl.constexpr):
    """The scale for the largest of these magnitudes. As integers they keep their order, and NaN is the largest."""
    largest = tl.max(sizes.to(tl.int32, bitcast=True), axis, keep_dims=True).to(tl.float32, bitcast=True)
    return _larger(largest * (1 / config.quantized.largest), tl.full((), _SMALLEST_SCALE, tl.float32))


@triton.jit
def _reciprocal(scale, config: tl.constexpr):
    """A scale from `_scale_of` and its reciprocal are normal numbers, so they need none of a division's rescaling."""
    if config.interpreted:
        return 1 / scale
    else:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [scale], tl.float32, True, 1)


@triton.jit
def largest_sizes(y):
    """The largest magnitude at each place of the pieces."""
    sizes = tl.abs(y[0])
    for k in tl.static_range(1, len(y)):
        sizes = _larger(sizes, tl.abs(y[k]))
    return sizes


@triton.jit
def row_scale(sizes, tensors, rows, scalars, config: tl.constexpr):
    """Store the scale of each row, and give its reciprocal."""
    scale = _scale_of(sizes, 1, config)
    tl.store(tensors.quantized_scale + rows, scale, rows < scalars.rows)
    return _reciprocal(scale, config)


@triton.jit
def _over_block_scales(y, tensors, piece, is_full: tl.constexpr, scalars, config: tl.constexpr):
    """Store the scale of each block of a piece, and give y / scale."""
    count: tl.constexpr = config.cols // config.block
    blocks = tl.reshape(y, (config.rows, count, config.block))
    # A maximum of floats takes its operands' magnitudes for nothing, so the first step is one of those.
    pairs = tl.split(tl.reshape(y, (config.rows, count, config.block // 2, 2)))
    scale = _scale_of(largest_sizes(pairs), 2, config)
    index, stride = tl.arange(0, count)[None, :], as_offset(scalars.rows)
    mask = piece.row_mask if is_full else piece.row_mask & (piece.first_col + index * config.block < scalars.width)
    first_piece = tensors.quantized_scale + as_offset(index) * stride + piece.rows
    pointers = first_piece + as_offset(piece.first_col // config.block) * stride
    tl.store(pointers, tl.reshape(scale, (config.rows, count)), mask)
    return tl.reshape(blocks * _reciprocal(scale, config), y.shape)


@triton.jit
def _int8_by_arithmetic(x):
    """Adding 1.5 * 2**23 rounds x to a whole number, which it leaves in the low bits."""
    x = tl.where(x == x, tl.minimum(tl.maximum(x, -128.0), 127.0), 0.0)
    return (x + 1.5 * 2**23).to(tl.int32, bitcast=True)


@triton.jit
def _float8_by_arithmetic(x, config: tl.constexpr):
    """Add a number whose last place is the float8's at x, and whose low byte is the float8's exponent, less one.

    The sum rounds the significand into that byte, and the significand's leading one completes the exponent.
    """
    mantissa_bits: tl.constexpr = config.quantized.mantissa_bits
    least: tl.constexpr = 129 - 2 ** (6 - mantissa_bits)  # float32's exponent field at the least normal float8
    size = tl.minimum(tl.abs(x), config.quantized.largest)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, least)
    addend = exponent * (2**23 + 2**mantissa_bits) + ((23 - mantissa_bits) * 2**23 - least * 2**mantissa_bits)
    bits = (size + addend.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True)
    return tl.where(x == x, bits | (x.to(tl.int32, bitcast=True) >> 24 & 0x80), 0x7F)


@triton.jit
def _to_bytes(x, config: tl.constexpr):
    """Round to nearest even, and saturate. NaN stays NaN, or is 0 in int8."""
    mantissa_bits: tl.constexpr = config.quantized.mantissa_bits
    if config.quantized.has_instruction and not config.interpreted:
        code: tl.constexpr = _INT8 if mantissa_bits is None else _E4M3 if mantissa_bits == 3 else _E5M2
        bits = tl.inline_asm_elementwise(code, "=r,r,r,r,r", [x], tl.uint8, is_pure=True, pack=4)
    elif mantissa_bits is None:
        bits = _int8_by_arithmetic(x)
    else:
        bits = _float8_by_arithmetic(x, config)
    return bits.to(tl.uint8)


@triton.jit
def store_quantized(y, reciprocal, tensors, pieces, scalars, config: tl.constexpr):
    """Store y / scale. `reciprocal` is that of each row's scale, or None if the pieces are to give it."""
    if tensors.static_scale is not None:
        factor = 1 / tl.load(tensors.static_scale)
    elif reciprocal is not None:
        factor = reciprocal
    elif config.block == 0:
        factor = row_scale(largest_sizes(y), tensors, pieces[0].rows, scalars, config)
    for k in tl.static_range(config.pieces):
        if config.block == 0:
            x = y[k] * factor
        else:
            x = _over_block_scales(y[k], tensors, pieces[k], k < config.full_pieces, scalars, config)
        pointers = address(tensors.quantized, pieces[k], scalars.split).to(tl.pointer_type(tl.uint8))
        tl.store(pointers, _to_bytes(x, config), pieces[k].row_mask & pieces[k].col_mask)
