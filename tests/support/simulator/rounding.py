"""The roundings that a GPU has and numpy lacks: fused multiply-add, bfloat16, and rounding in a direction.

Rounding to nearest twice, first to a wide type and then to a narrow one, can differ from rounding once. It cannot if
the first rounding is "to odd": of the two neighbours of an inexact result, take the one whose last bit is set.
"""

import numpy as np


def _to_odd(nearest, error):
    """`nearest + error` rounded to odd, where `nearest` is that sum rounded to nearest."""
    bits = nearest.view(f"i{nearest.itemsize}")
    inexact = np.abs(error) > 0  # false for the NaN that an infinite result leaves
    overshot = inexact & (np.signbit(error) != np.signbit(nearest))
    return ((bits - overshot) | inexact).view(nearest.dtype)


def _exact_sum(a, b):
    """The rounded sum, and what it lacks (Knuth)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _exact_product(a, b):
    """The rounded product of float64 numbers, and what it lacks (Dekker)."""

    def halves(x):
        scaled = x * (2.0**27 + 1)
        high = scaled - (scaled - x)
        return high, x - high

    (a_high, a_low), (b_high, b_low), product = halves(a), halves(b), a * b
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def sum_to_odd(a, b):
    """a + b in float64, fit to be rounded again in any way."""
    return _to_odd(*_exact_sum(a.astype(np.float64, copy=False), b.astype(np.float64, copy=False)))


def fma_to_odd(a, b, c):
    """a * b + c of float32 numbers, in float64, fit to be rounded again in any way."""
    return sum_to_odd(np.multiply(a, b, dtype=np.float64), c)


def fma_float32(a, b, c):
    """a * b + c, rounded once. The plain float64 result will do unless it lies halfway between two float32 numbers."""
    result = np.multiply(a, b, dtype=np.float64) + c
    if ((result.view(np.uint64) << 35) == 2**63).any():  # float32 drops the low 29 of these 64 bits
        result = fma_to_odd(a, b, c)
    return result.astype(np.float32)


def fma_float64(a, b, c):
    """a * b + c, rounded once (Boldo and Melquiond, "Emulation of a FMA and correctly-rounded sums")."""
    product, product_error = _exact_product(a, b)
    total, total_error = _exact_sum(product, c)
    correction = sum_to_odd(product_error, total_error)
    result = np.where(correction == 0, total, total + correction)
    if not (finite := np.isfinite(result)).all():  # perhaps only a step overflowed
        result = np.where(finite, result, (a.astype(np.longdouble) * b + c).astype(np.float64))
    return result


def to_bfloat16(values):
    """The bits of the nearest bfloat16, with ties to even."""
    nearest = values.astype(np.float32, copy=False)
    if values.dtype != np.float32:
        nearest = _to_odd(nearest, values - nearest.astype(np.float64))
    bits = nearest.view(np.uint32)
    rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    rounded[np.isnan(nearest)] = 0x7FFF
    return rounded


def directed(values, format, mode):
    """`values` rounded to a float format: "rz" is towards zero, "rm" towards minus infinity, "rp" towards plus."""
    bits = format.encode(values)
    nearest = format.decode(bits)
    outwards = {"rz": False, "rm": values < 0, "rp": values > 0}[mode]
    too_large = (np.abs(nearest) > np.abs(values)) & np.logical_not(outwards)
    too_small = (np.abs(nearest) < np.abs(values)) & outwards
    return format.decode(bits.view(f"u{format.size}") - too_large + too_small)  # neighbouring floats' bits differ by 1


def flush(values):
    """Subnormal numbers become zero, as under `.ftz`."""
    return np.where(np.abs(values) < np.finfo(values.dtype).tiny, values * 0, values)


def one_nan(values):
    """Every NaN becomes the same one, as on a GPU. A CPU passes on its first operand's, so a + b and b + a differ."""
    is_nan = np.isnan(values)
    return np.where(is_nan, np.nan, values) if np.count_nonzero(is_nan) else values


def rough_quotient(a, b):
    """What `div.full` and `div.approx` compute: a rounded reciprocal, then a product. It may be two places off."""
    fraction, exponent = np.frexp(1 / b.astype(np.float64))
    return a * np.ldexp(fraction.astype(np.float32).astype(np.float64), exponent)
