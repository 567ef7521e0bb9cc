"""Run a batch of threads through a program.

Threads that are at the same instruction form a group, and run it at once. A branch may split a group. The group that
is furthest behind runs next, so it catches up with the others and they merge again.
"""

import collections

import numpy as np

from . import arithmetic, collectives, transfers
from .fault import Fault
from .formats import FORMATS, PREDICATE
from .threads import EVERYONE

_HINTS = ("createpolicy", "griddepcontrol", "fence", "membar", "prefetch", "nanosleep")  # they change no result here
_INSTRUCTIONS = {
    **dict.fromkeys(_HINTS, lambda threads, instruction: None),
    **arithmetic.INSTRUCTIONS,
    **collectives.INSTRUCTIONS,
    **transfers.INSTRUCTIONS,
}
_JUMPS = ("bra", "brx", "ret", "exit")


def _index(mask):
    """The threads of a mask, as `Threads.active` takes them, or None if there are none."""
    count = np.count_nonzero(mask)
    return EVERYONE if count == mask.size else mask.nonzero()[0] if count else None


class Scheduler:
    def __init__(self, program, threads):
        self.program, self.threads = program, threads
        self.waiting = {0: np.ones(threads.count, bool)}  # a mask of each group, by the position of its instruction
        self.issued = collections.Counter()  # how often a group came to each opcode, even with a guard that was false

    def run(self):
        while self.waiting:
            self._advance(*self._next_group())

    def _park(self, position, group):
        if position < len(self.program.instructions) and group.any():
            self.waiting[position] = group | self.waiting.get(position, False)

    def _complete_teams(self, instruction, group):
        """The threads of `group` that have all the neighbours that the instruction needs."""
        size = collectives.team_size(instruction.opcode, self.threads.per_block)
        return group if size is None else group.reshape(-1, size).all(axis=1).repeat(size)

    def _next_group(self):
        for position in sorted(self.waiting):
            ready = self._complete_teams(self.program.instructions[position], self.waiting[position])
            if ready.any():
                self._park(position, self.waiting.pop(position) & ~ready)
                return position, ready
        raise self._skipped(self.program.instructions[min(self.waiting)])

    def _skipped(self, instruction):
        return Fault(f"part of a block or warp skips an instruction that needs all of it: {instruction.text}")

    def _advance(self, start, group):
        """Run a group until it jumps, meets another group, or has to wait for one."""
        members, instructions = _index(group), self.program.instructions
        for position in range(start, len(instructions)):
            instruction = instructions[position]
            if position > start and members is not EVERYONE:
                teams = self._complete_teams(instruction, group)
                if position in self.waiting or (teams is not group and (teams != group).any()):
                    return self._park(position, group)
            self.issued[instruction.opcode] += 1
            enabled = group & self.threads.read(instruction.guard, PREDICATE) if instruction.guard else group
            if instruction.opcode.name in _JUMPS:
                self._park(position + 1, group & ~enabled)
                if instruction.opcode.name == "bra":
                    self._park(self.program.labels[instruction.operands[0]], enabled)
                elif instruction.opcode.name == "brx":
                    self._branch_by_index(instruction, enabled)
                return
            if enabled is group:
                self._execute(instruction, members)
            elif (active := _index(enabled)) is not None:
                teams = self._complete_teams(instruction, enabled)
                if teams is not enabled and (teams != enabled).any():
                    raise self._skipped(instruction)
                self._execute(instruction, active)

    def _branch_by_index(self, instruction, group):
        register, table = instruction.operands
        index, labels = self.threads.read(register, FORMATS["u32"]), self.program.branch_tables[table]
        if (group & (index >= len(labels))).any():
            raise Fault(f"an index is past the end of its table: {instruction.text}")
        for choice, label in enumerate(labels):
            self._park(self.program.labels[label], group & (index == choice))

    def _execute(self, instruction, active):
        self.threads.active = active
        try:
            _INSTRUCTIONS.get(instruction.opcode.name, arithmetic.compute)(self.threads, instruction)
        except Fault as fault:
            raise Fault(f"{fault}: {instruction.text}") from None
        except NotImplementedError:
            raise NotImplementedError(f"the simulator does not know this instruction: {instruction.text}") from None
