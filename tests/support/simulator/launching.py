"""One launch of a kernel. It shares nothing that changes with any other, so Python threads may launch at once."""

import math

import numpy as np
import torch

from .fault import Fault
from .global_memory import GlobalMemory
from .parsing import parse
from .scheduling import Scheduler
from .threads import Threads, uniform

_THREADS_PER_BATCH = 8192  # enough to hide Python's cost for each instruction, and few enough for the CPU's caches


def _parameter(argument, format):
    if isinstance(argument, float):
        return np.array([argument], f"f{format.size}")
    return uniform(argument.data_ptr() if isinstance(argument, torch.Tensor) else argument)


class Launch:
    """`arguments` has a CPU tensor, an int or a float for each of the kernel's parameters. `grid` has three sizes."""

    def __init__(self, ptx, grid, shared_bytes, arguments):
        self.program, self.grid, self.shared_bytes = parse(ptx), grid, shared_bytes
        self.blocks = math.prod(grid)
        self.memory = GlobalMemory([argument for argument in arguments if isinstance(argument, torch.Tensor)])
        self.parameters = {
            name: _parameter(argument, format)
            for (name, format), argument in zip(self.program.parameters.items(), arguments, strict=True)
        }

    def run_blocks(self, blocks):
        """Run some of the blocks. Gives how often each opcode was issued."""
        scheduler = Scheduler(self.program, Threads(self, blocks))
        with np.errstate(all="ignore"):  # a GPU overflows and divides by zero in silence
            scheduler.run()
        return scheduler.issued

    def run(self, shared_limit):
        """Run the whole grid, on a card that gives a block at most `shared_limit` bytes of shared memory."""
        batch = _THREADS_PER_BATCH // self.program.threads_per_block
        try:
            if self.shared_bytes > shared_limit:
                raise Fault(f"it needs {self.shared_bytes} bytes of shared memory, and the card has {shared_limit}")
            for first in range(0, self.blocks, batch):
                self.run_blocks(range(first, min(first + batch, self.blocks)))
            self.memory.check_races()
        except Fault as fault:
            raise Fault(f"{self.program.name}: {fault}") from None
