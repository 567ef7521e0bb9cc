"""The instructions that compute one register from others. The names and modifiers are those of the PTX ISA manual."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from . import rounding
from .formats import F64, FORMATS, PREDICATE, U32, Float8, Format, Pair


class Operation(NamedTuple):
    """`function` takes an array for each source, decoded by its format. Its result is encoded by `result`."""

    result: Format
    sources: list[Format]  # an instruction may leave out the last ones
    function: Callable


def _quotient(a, b):
    """Rounded towards zero, as in C."""
    return (a - np.fmod(a, b)) // b


def _of_all(function):
    """From sm_100, `min` and `max` may take three operands."""
    return lambda *operands: functools.reduce(function, operands)


INTEGER_FUNCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "div": _quotient,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}
FLOAT_FUNCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": rounding.fma_to_odd,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "min": _of_all(np.fmin),
    "max": _of_all(np.fmax),
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x.astype(np.float64)),
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
}
_BEFORE_DIRECTED_ROUNDING = {
    "add": rounding.sum_to_odd,
    "sub": lambda a, b: rounding.sum_to_odd(a, -b),
    "mul": lambda a, b: np.multiply(a, b, dtype=np.float64),
    "fma": rounding.fma_to_odd,
}
_DIRECTIONS = {"rz", "rm", "rp"}
_TO_WHOLE_NUMBER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}

# Each is false if an operand is NaN. With a "u" after its name, it is true then.
_ORDERED = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_COMPARISONS = {
    **_ORDERED,
    **{f"{name}u": lambda a, b, test=test: test(a, b) | (a != a) | (b != b) for name, test in _ORDERED.items()},
    **{"lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal},
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


def _allow(opcode, *modifiers):
    """A modifier that was ignored would give a wrong result in silence."""
    if not set(opcode.modifiers) <= set(modifiers):
        raise NotImplementedError


def _then(function, after):
    return lambda *operands: after(function(*operands))


def _with_float_modifiers(function, opcode, result):
    """Add the steps that `.ftz`, a rounding direction, `.sat` and `.relu` ask for."""
    modifiers, plain = set(opcode.modifiers), function
    if "ftz" in modifiers:
        function = _then(lambda *operands: plain(*map(rounding.flush, operands)), rounding.flush)
    for mode in modifiers & _DIRECTIONS:
        function = _then(function, functools.partial(rounding.directed, format=result.element, mode=mode))
    if "sat" in modifiers:
        function = _then(function, lambda x: np.fmin(np.fmax(x, 0), 1))
    if "relu" in modifiers:
        function = _then(function, lambda x: np.maximum(x, 0))
    return function


def _float(opcode):
    _allow(opcode, "rn", "approx", "full", "ftz", "sat", "relu", "NaN", *_DIRECTIONS)
    name, modifiers, result = opcode.name, opcode.modifiers, opcode.formats[0]
    function = FLOAT_FUNCTIONS[name]
    if _DIRECTIONS.intersection(modifiers):
        if result is F64 or name not in _BEFORE_DIRECTED_ROUNDING:
            raise NotImplementedError
        function = _BEFORE_DIRECTED_ROUNDING[name]
    elif name == "fma" and result.element.bits >= 32:
        function = rounding.fma_float64 if result is F64 else rounding.fma_float32
    elif name == "div" and "rn" not in modifiers:
        function = rounding.rough_quotient
    elif "NaN" in modifiers:
        function = _of_all({"min": np.minimum, "max": np.maximum}[name])
    if name in ("add", "mul", "fma", "min", "max"):  # what reductions are made of
        function = _then(function, rounding.one_nan)
    narrow = opcode.formats[-1]  # `add.f32.bf16` and `fma.f32.bf16` take all but the addend in the second format
    sources = [narrow, narrow if name == "fma" else result, result]
    return Operation(result, sources, _with_float_modifiers(function, opcode, result))


def _integer(opcode):
    _allow(opcode)
    (format,) = opcode.formats
    return Operation(format, [format, format], INTEGER_FUNCTIONS[opcode.name])


def _multiply(opcode):
    """`mul` and `mad` of integers keep the low half of the product, the high half, or all of it."""
    _allow(opcode, "lo", "hi", "wide")
    (format,), (part,) = opcode.formats, opcode.modifiers
    twice_as_wide = FORMATS.get(f"{'s' if format.dtype.kind == 'i' else 'u'}{2 * format.bits}")
    result = twice_as_wide if part == "wide" else format

    def multiply(a, b, addend=None):
        if part == "lo":
            product = a * b
        else:
            product = np.multiply(a, b, dtype=twice_as_wide.dtype if twice_as_wide else object)  # Python's integers
            product = result.encode(product >> format.bits if part == "hi" else product)
        return product if addend is None else product + addend

    return Operation(result, [format, format, result], multiply)


def _paired(high, low):
    return np.stack(np.broadcast_arrays(low, high), axis=1)


def _pack_bytes(opcode):
    """`cvt.pack` saturates two integers to bytes, and shifts them into the third operand. The second is the lowest."""
    _allow(opcode, "pack", "sat")
    byte, source, _ = opcode.formats
    if byte.size != 1:
        raise NotImplementedError

    def saturated(x):
        return np.clip(x, np.iinfo(byte.dtype).min, np.iinfo(byte.dtype).max).astype(np.uint32) & 255

    return Operation(
        U32, [source, source, U32], lambda high, low, rest: rest << 16 | saturated(high) << 8 | saturated(low)
    )


def _convert(opcode):
    if "pack" in opcode.modifiers:
        return _pack_bytes(opcode)
    result, source = opcode.formats
    implied = ["satfinite"] if isinstance(result.element, Float8) else []
    _allow(opcode, "rn", "ftz", "sat", "relu", *_DIRECTIONS, *_TO_WHOLE_NUMBER, *implied)
    function = next((_TO_WHOLE_NUMBER[name] for name in opcode.modifiers if name in _TO_WHOLE_NUMBER), np.asarray)
    if isinstance(result, Pair) and not isinstance(source, Pair):
        function = _paired
    if result.is_float:
        function = _with_float_modifiers(function, opcode, result)
    elif source.is_float or "sat" in opcode.modifiers:
        limits = np.iinfo(result.dtype)
        function = _then(function, lambda x: np.clip(np.nan_to_num(x.astype(np.longdouble)), limits.min, limits.max))
    return Operation(result, [source, source], function)


def _compare(opcode):
    """`setp`. A third operand is a predicate, which the second modifier combines with the comparison."""
    (format,), (test, *rest) = opcode.formats, opcode.modifiers
    _allow(opcode, test, "and", "or", "xor")

    def compare(a, b, predicate=None):
        outcome = _COMPARISONS[test](a, b)
        return outcome if predicate is None else INTEGER_FUNCTIONS[rest[0]](outcome, predicate)

    return Operation(PREDICATE, [format, format, PREDICATE], compare)


def _select(opcode):
    (format,) = opcode.formats
    return Operation(format, [format, format, PREDICATE], lambda yes, no, predicate: np.where(predicate, yes, no))


def _shift(opcode):
    """As in PTX, numpy shifts every bit out if the distance is the width or more."""
    (format,), shift = opcode.formats, np.left_shift if opcode.name == "shl" else np.right_shift
    return Operation(format, [format, U32], lambda x, by: shift(x, np.minimum(by, format.bits).astype(x.dtype)))


def _joined(low, high):
    return low | high.astype(np.uint64) << 32


def _funnel_shift(opcode):
    def shift(low, high, by):
        by = by & 31 if "wrap" in opcode.modifiers else np.minimum(by, 32)
        return _joined(low, high) << by >> 32 if "l" in opcode.modifiers else _joined(low, high) >> by

    return Operation(U32, [U32] * 3, shift)


def _extract_field(opcode):
    (format,) = opcode.formats

    def extract(x, start, length):
        start, length = (np.minimum(operand & 255, format.bits).astype(x.dtype) for operand in (start, length))
        spare = format.bits - length
        return np.where(length == 0, 0, x >> start << spare >> spare)  # the last shift extends a sign

    return Operation(format, [format, U32, U32], extract)


def _insert_field(opcode):
    (format,) = opcode.formats

    def insert(field, base, start, length):
        start, length = ((operand & 255).astype(base.dtype) for operand in (start, length))
        mask = ((1 << length) - 1) << start
        return base & ~mask | field << start & mask

    return Operation(format, [format, format, U32, U32], insert)


def _permute_bytes(opcode):
    """Each four bits of the selector pick one of eight bytes. Their top bit asks for its sign instead."""
    _allow(opcode)

    def permute(low, high, selector):
        both, result = _joined(low, high), 0
        for place in range(4):
            pick = selector >> 4 * place
            byte = (both >> 8 * (pick & 7)).astype(np.uint8)
            if (signed := pick & 8).any():
                byte = np.where(signed, (byte >> 7) * 255, byte)
            result = result | byte.astype(np.uint32) << 8 * place
        return result

    return Operation(U32, [U32] * 3, permute)


_DECODERS = dict.fromkeys(INTEGER_FUNCTIONS, _integer) | {
    "mul": _multiply,
    "mad": _multiply,
    "cvt": _convert,
    "setp": _compare,
    "selp": _select,
    "shl": _shift,
    "shr": _shift,
    "shf": _funnel_shift,
    "bfe": _extract_field,
    "bfi": _insert_field,
    "prmt": _permute_bytes,
}


@functools.cache
def _operation(opcode):
    if opcode.name in FLOAT_FUNCTIONS and opcode.formats[0].is_float:
        return _float(opcode)
    if opcode.name not in _DECODERS:
        raise NotImplementedError
    return _DECODERS[opcode.name](opcode)


def compute(threads, instruction):
    """Any instruction that has an Operation."""
    result, formats, function = _operation(instruction.opcode)
    target, *sources = instruction.operands
    values = result.encode(function(*map(threads.read, sources, formats)))
    if isinstance(target, str):
        threads.write(target, values)
    else:  # a comparison of pairs sets two predicates
        for name, column in zip(target, values.T, strict=True):
            threads.write(name, column)


def move(threads, instruction):
    """`mov` copies a register, packs a vector of registers into one, or unpacks one. The low part comes first."""
    (format,), (target, source) = instruction.opcode.formats, instruction.operands
    if isinstance(source, tuple):
        part = FORMATS[f"b{format.bits // len(source)}"]
        whole = threads.read(source[0], part).astype(f"u{format.size}")
        for place, name in enumerate(source[1:], 1):
            whole = whole | threads.read(name, part).astype(whole.dtype) << place * part.bits
        threads.write(target, whole)
    elif isinstance(target, tuple):
        parts = threads.read(source, format).view(f"u{format.size // len(target)}")
        for place, name in enumerate(target):
            threads.write(name, parts[place :: len(target)].copy())
    else:
        threads.write(target, threads.read(source, format))


INSTRUCTIONS = {"mov": move, "cvta": move}  # a generic address of global memory is the global address
