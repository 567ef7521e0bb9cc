"""The instructions that move data between registers and memory, or from global memory to shared."""

from typing import NamedTuple

import numpy as np

from .arithmetic import FLOAT_FUNCTIONS, INTEGER_FUNCTIONS
from .formats import S32, S64, U32
from .threads import WARP_SIZE


class PendingCopy(NamedTuple):
    """A `cp.async` that has yet to land in shared memory. The arrays have an element or a row for each thread."""

    threads: np.ndarray
    groups: np.ndarray
    places: np.ndarray
    values: np.ndarray


def _names(operand):
    return (operand,) if isinstance(operand, str) else operand


def _global(threads, address):
    """The active threads' addresses, blocks and stamps."""
    addresses = threads.read_active(address.base, S64) + address.offset
    return addresses, threads.block_in_grid[threads.active], threads.stamps[threads.active]


def _shared(threads, address, size, among=slice(None)):
    """The places and stamps of the active threads, or of some `among` them."""
    addresses = threads.read_active(address.base, S32)[among] + address.offset
    places = threads.shared_memory.locate(threads.block_in_batch[threads.active][among], addresses, size)
    return places, threads.stamps[threads.active][among]


def load(threads, instruction):
    """`ld`. A cache policy may follow the address, and changes no result."""
    opcode, (targets, address, *_) = instruction.opcode, instruction.operands
    targets, (format,) = _names(targets), opcode.formats
    size = format.size * len(targets)
    if "param" in opcode.modifiers and len(targets) == 1 and not address.offset:
        return threads.write(targets[0], threads.read(address.base, format))
    if "shared" in opcode.modifiers:
        data = threads.shared_memory.load(*_shared(threads, address, size), size)
    elif "global" in opcode.modifiers:
        data = threads.global_memory.load(*_global(threads, address), size)
    else:
        raise NotImplementedError
    for target, column in zip(targets, np.ascontiguousarray(data.view(format.dtype).T)):
        threads.write_active(target, column)


def store(threads, instruction):
    opcode, (address, sources, *_) = instruction.opcode, instruction.operands
    data = np.stack([threads.read_active(name, opcode.formats[0]) for name in _names(sources)], axis=1).view(np.uint8)
    if "shared" in opcode.modifiers:
        threads.shared_memory.store(*_shared(threads, address, data.shape[1]), data)
    elif "global" in opcode.modifiers:
        threads.global_memory.store(*_global(threads, address), data)
    else:
        raise NotImplementedError


def atomic(threads, instruction):
    """`atom`, one thread after another; and `red`, which is `atom` with no target for the previous value."""
    opcode, operands = instruction.opcode, instruction.operands
    target, address, operand, *_ = operands if opcode.name == "atom" else (None, *operands)
    format = opcode.formats[0]
    functions = (FLOAT_FUNCTIONS if format.is_float else INTEGER_FUNCTIONS) | {"exch": lambda old, new: new}
    function = next((functions[name] for name in opcode.modifiers if name in functions), None)
    if "global" not in opcode.modifiers or function is None or not isinstance(operand, str):
        raise NotImplementedError
    cells, found = threads.global_memory.atomic_cells(_global(threads, address)[0], format.dtype), []
    for cell, value in zip(cells, threads.read_active(operand, format)):
        found.append(cell.copy())
        cell[:] = format.encode(function(format.decode(cell), value[None]))
    if target is not None:
        threads.write_active(target, np.concatenate(found))


def _start_copy(threads, target, source, size, source_size=None, *_):
    """A thread whose `source_size` is zero reads nothing, and delivers zeros."""
    reads = threads.read_active(source_size or size, U32)
    size = int(size, 0)
    if ((reads != 0) & (reads != size)).any():
        raise NotImplementedError
    places, stamps = _shared(threads, target, size)
    threads.shared_memory.reserve(places, stamps, size)
    values, reading = np.zeros((places.size, size), np.uint8), reads.nonzero()[0]
    if reading.size:
        values[reading] = threads.global_memory.load(*(array[reading] for array in _global(threads, source)), size)
    copiers = np.arange(threads.count)[threads.active]
    threads.pending_copies.append(PendingCopy(copiers, threads.committed_groups[copiers], places, values))


def _wait_for_copies(threads, may_be_pending):
    """Deliver all but the active threads' newest groups. A copy lands no earlier, so a missing wait shows."""
    first_pending = np.zeros_like(threads.committed_groups)
    first_pending[threads.active] = threads.committed_groups[threads.active] - may_be_pending
    copies, threads.pending_copies = threads.pending_copies, []
    for copy in copies:
        due = copy.groups < first_pending[copy.threads]
        if not due.any():
            threads.pending_copies.append(copy)
            continue
        if not due.all():
            threads.pending_copies.append(PendingCopy(*(array[~due] for array in copy)))
            copy = PendingCopy(*(array[due] for array in copy))
        threads.shared_memory.store(copy.places, threads.stamps[copy.threads], copy.values)


def copy_asynchronously(threads, instruction):
    """`cp.async`, with its `commit_group` and `wait_group`."""
    match instruction.opcode.modifiers:
        case ("async", "commit_group"):
            threads.committed_groups[threads.active] += 1
        case ("async", "wait_group"):
            _wait_for_copies(threads, int(instruction.operands[0], 0))
        case ("async", "ca" | "cg", "shared", "global", *_):
            _start_copy(threads, *instruction.operands)
        case _:
            raise NotImplementedError


def _matrix_rows(threads, instruction, address, matrices):
    """The places and stamps of the 16-byte rows of each warp's 8 x 8 matrices. Lane 8k + r gives row r of matrix k."""
    if "m8n8" not in instruction.opcode.modifiers:
        raise NotImplementedError
    return _shared(threads, address, 16, among=np.arange(threads.count)[threads.active] % WARP_SIZE < 8 * matrices)


def load_matrices(threads, instruction):
    """`ldmatrix`. Each matrix, or its transpose, is dealt to the warp's lanes in order, two elements to a lane."""
    targets, address = instruction.operands
    data = threads.shared_memory.load(*_matrix_rows(threads, instruction, address, len(targets)), 16)
    matrices = data.view(np.uint16).reshape(-1, len(targets), 8, 8)
    if "trans" in instruction.opcode.modifiers:
        matrices = matrices.swapaxes(2, 3)
    for index, target in enumerate(targets):
        threads.write_active(target, matrices[:, index].flatten().view(np.uint32))


def store_matrices(threads, instruction):
    """`stmatrix`, the reverse of `ldmatrix`."""
    address, sources = instruction.operands
    matrices = np.stack([threads.read_active(name, U32).view(np.uint16).reshape(-1, 8, 8) for name in sources], axis=1)
    if "trans" in instruction.opcode.modifiers:
        matrices = matrices.swapaxes(2, 3)
    data = matrices.flatten().view(np.uint8).reshape(-1, 16)
    threads.shared_memory.store(*_matrix_rows(threads, instruction, address, len(sources)), data)


INSTRUCTIONS = {
    "ld": load,
    "st": store,
    "atom": atomic,
    "red": atomic,
    "cp": copy_asynchronously,
    "ldmatrix": load_matrices,
    "stmatrix": store_matrices,
}
