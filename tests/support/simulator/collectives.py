"""The instructions that a whole warp or block runs together. The scheduler has gathered its threads."""

import numpy as np

from .formats import U32
from .stamps import PER_BARRIER
from .threads import WARP_SIZE

_OF_A_WARP = {"shfl", "redux", "ldmatrix", "stmatrix"}


def team_size(opcode, threads_per_block):
    """How many neighbouring threads must run an instruction together, or None if each may run it alone."""
    if opcode.name in ("bar", "barrier"):
        return WARP_SIZE if "warp" in opcode.modifiers else threads_per_block
    return WARP_SIZE if opcode.name in _OF_A_WARP else None


def barrier(threads, instruction):
    """All that is left to do is to count it. A warp's lanes run in step here, so a warp's barrier does nothing."""
    modifiers = instruction.opcode.modifiers
    if "sync" not in modifiers or len(instruction.operands) != 1:
        raise NotImplementedError
    if "warp" not in modifiers:
        threads.stamps = threads.stamps.copy()  # the record of global accesses holds on to the old ones
        threads.stamps[threads.active] += PER_BARRIER


def shuffle(threads, instruction):
    """`shfl`: each lane takes a register of the lane that it names ("idx"), or of its own lane xor a mask ("bfly")."""
    (_, mode), (target, source, operand, last_lane, _) = instruction.opcode.modifiers, instruction.operands
    if mode not in ("bfly", "idx") or last_lane not in ("31", "0x1f") or not isinstance(target, str):
        raise NotImplementedError
    values, operand = threads.read(source, U32), threads.read(operand, U32) % WARP_SIZE
    if len(values) > 1:
        own = np.arange(threads.count)
        values = values.take(own ^ operand if mode == "bfly" else own & -WARP_SIZE | operand)
    threads.write(target, values)


def reduce_warp(threads, instruction):
    """`redux`: every lane gets the sum, the least, the greatest or a bitwise combination of the warp's values."""
    (format,), (_, name, *options) = instruction.opcode.formats, instruction.opcode.modifiers
    target, source, _ = instruction.operands
    values = threads.read_active(source, format).reshape(-1, WARP_SIZE)
    functions = {"add": np.add, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    functions |= {"min": np.minimum, "max": np.maximum} if "NaN" in options else {"min": np.fmin, "max": np.fmax}
    result = functions[name].reduce(np.abs(values) if "abs" in options else values, axis=1)
    threads.write_active(target, format.encode(result).repeat(WARP_SIZE))


INSTRUCTIONS = {"bar": barrier, "barrier": barrier, "shfl": shuffle, "redux": reduce_warp}
