"""Run the PTX that Triton compiled on CPU tensors, thread by thread, with numpy.

It shows what Triton's interpreter cannot: the compiler's own output, a GPU's rounding, and these faults, which raise
`Fault`:

- an access outside the tensors' storages or outside shared memory, and a misaligned access;
- a race between warps or blocks, in global or in shared memory;
- a barrier that part of a block skips;
- a read of shared memory that nothing has written, or that a `cp.async` has yet to deliver;
- a kernel that needs more shared memory than the card has.

It does not model time, races within a warp, ptxas (which may contract more multiply-adds), or the last bits of
`.approx` instructions. An instruction that it does not know raises NotImplementedError.

In the order to read them:

    connection     puts the simulator in a GPU's place, under normops' `triton` back end
    launching      one launch: binds the arguments, and runs the grid a batch of blocks at a time
    parsing        PTX text to instructions
    scheduling     which threads run which instruction next
    threads        a batch's registers: each is an array with an element for each thread
    arithmetic     the instructions that only touch registers, built on `formats` and `rounding`
    collectives    the instructions that a warp or a block runs together
    transfers      the instructions that touch memory, built on `global_memory` and `shared_memory`
"""

from .connection import CARDS, connect, connected_process, launched
from .fault import Fault
from .launching import Launch
from .parsing import parse

__all__ = ["CARDS", "Fault", "Launch", "connect", "connected_process", "launched", "parse"]
