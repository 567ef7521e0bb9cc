"""Division, sums and numerically safe moments, for all the kernel families."""

import triton
import triton.language as tl


@triton.jit
def widen(x, config: tl.constexpr):
    """x in the compute type. The compiler takes three instructions for a pair of bfloat16 values, and this two."""
    if x.dtype == tl.bfloat16 and config.paired:
        code: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        return tl.inline_asm_elementwise(code, "=&r,=r,r", [x], tl.float32, is_pure=True, pack=2)
    else:
        return x.to(config.compute)


@triton.jit
def divide(a, b):
    """Correctly rounded a / b. Triton's own float32 division is approximate."""
    b = tl.cast(b, a.dtype)
    if a.dtype == tl.float32:
        return tl.div_rn(a, b)
    else:
        return a / b


@triton.jit
def divide_by_count(total, count, reciprocal):
    """Correctly rounded total / count in three instructions, given 1 / count (Markstein's correction).

    A bare product would not do even for a rough mean: the compiler may fuse it into some of the subtractions that
    follow and not into others, and then they subtract different numbers.
    """
    if total.dtype == tl.float32:
        rough = total * reciprocal
        return tl.fma(tl.fma(rough, -tl.cast(count, tl.float32), total), reciprocal, rough)
    else:
        return divide(total, count)


@triton.jit
def quotient(index, divisor):
    """index // divisor.value. A 32-bit index takes a multiplication and a shift, where a division would take twelve."""
    if index.dtype == tl.int64:
        return index // divisor.value
    else:
        # Dividing whole vectors shows the compiler that their elements have one quotient.
        vectors = index.to(tl.uint32) // tl.cast(divisor.vector, tl.uint32)
        product = vectors.to(tl.uint64) * tl.cast(divisor.multiplier, tl.uint32).to(tl.uint64)
        return (product >> tl.cast(divisor.shift, tl.uint64)).to(tl.int32)


@triton.jit
def as_offset(index):
    """An index that is not negative, in 64 bits. Told so, the compiler multiplies two with one instruction."""
    if index.dtype == tl.int32:
        index = index.to(tl.uint32)
    return index.to(tl.int64)


@triton.jit
def inverse_root(x):
    if x.dtype == tl.float32:
        return tl.rsqrt(x)
    else:
        return 1 / tl.sqrt(x)


@triton.jit
def add_pieces(pieces):
    total = pieces[0]
    for k in tl.static_range(1, len(pieces)):
        total += pieces[k]
    return total


@triton.jit
def add_products(left, right):
    total = left[0] * right[0]
    for k in tl.static_range(1, len(left)):
        total += left[k] * right[k]
    return total


@triton.jit
def sum_pair(a, b, axis: tl.constexpr):
    """Two sums for the barriers of one."""
    return tl.split(tl.sum(tl.join(a, b), axis, keep_dims=True))


@triton.jit
def center(pieces, masks, count, reciprocal, axis: tl.constexpr):
    """The pieces minus their mean, the mean, and the variance. A piece is zero outside its mask.

    All three are corrected by the mean of the remainder, so constant data gives exactly zero.
    """
    reciprocal = tl.full((), reciprocal, pieces[0].dtype)
    rough = divide_by_count(tl.sum(add_pieces(pieces), axis, keep_dims=True), count, reciprocal)
    centered = ()
    for k in tl.static_range(len(pieces)):
        centered += (pieces[k] - tl.where(masks[k], rough, 0.0),)
    remainder, squares = sum_pair(add_pieces(centered), add_products(centered, centered), axis)
    remainder, var = correct_moments(remainder, squares, count, reciprocal)
    return [piece - remainder for piece in centered], rough + remainder, var


@triton.jit
def correct_moments(total, squares, count, reciprocal):
    """From the sum and the sum of squares of values less their rough mean: what that mean lacks, and the variance."""
    remainder = divide_by_count(total, count, reciprocal)
    var = divide_by_count(squares, count, reciprocal) - remainder * remainder
    return remainder, tl.where(var < 0, 0.0, var)


@triton.jit
def welford(pieces, masks, step, mean, squares):
    """Add a value of each piece to each lane's mean and sum of centred squares, by Welford's update.

    This is the lane's `step`-th update. A piece is zero outside its mask, and a masked lane takes no more values.
    """
    mean = tl.where(step == 0, pieces[0], mean)
    present = [tl.where(mask, 1.0, 0.0).to(mean.dtype) for mask in masks]
    deltas = ()
    for k in tl.static_range(len(pieces)):
        deltas += (pieces[k] - present[k] * mean,)
    count = tl.cast(step * len(pieces), mean.dtype) + add_pieces(present)
    mean += add_pieces(deltas) * (1 / tl.maximum(count, 1.0))
    return mean, squares + add_products(deltas, [piece - mean for piece in pieces])


@triton.jit
def count_visits(lanes, whole, left, dtype: tl.constexpr):
    """How many values each lane took, and all took, in `whole` full pieces and one more with `left` values to go."""
    last = tl.minimum(left, lanes.numel)
    return tl.where(lanes < last, (whole + 1).to(dtype), whole.to(dtype)), (whole * lanes.numel + last).to(dtype)


@triton.jit
def pool(count, total, mean, squares, axis: tl.constexpr):
    """Merge the moments of the groups along `axis` (Chan's formula, about a corrected mean). `total` sums `count`."""
    if mean.shape[axis] > 1:
        total = tl.maximum(total, 1.0)
        reciprocal = 1 / total
        pooled = divide_by_count(tl.sum(count * mean, axis, keep_dims=True), total, reciprocal)
        pooled += tl.sum(count * (mean - pooled), axis, keep_dims=True) * reciprocal
        mean, squares = pooled, tl.sum(squares + count * (mean - pooled) * (mean - pooled), axis, keep_dims=True)
    return mean, squares
