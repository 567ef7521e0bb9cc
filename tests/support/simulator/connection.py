"""Put the simulator in a GPU's place. This is the only file here that knows normops' or Triton's internals."""

import concurrent.futures
import multiprocessing
import os
from typing import NamedTuple

import torch

from .launching import Launch


class Card(NamedTuple):
    processors: int
    shared_memory: int  # the bytes that one block may use


CARDS = {
    80: Card(108, 166912),  # A100
    86: Card(82, 101376),  # RTX 3090
    89: Card(128, 101376),  # RTX 4090
    90: Card(132, 232448),  # H100
    100: Card(148, 232448),  # B200
}
launched = []  # the name of the kernel of each launch that this process has simulated to its end


def _run_time_arguments(argument, kind):
    """Triton flattens tuples, and passes no constant."""
    if isinstance(kind, tuple):
        return [leaf for member in zip(argument, kind, strict=True) for leaf in _run_time_arguments(*member)]
    return [] if kind == "constexpr" else [argument]


def _simulate(kernel, launch):
    launch.run(CARDS[kernel.metadata.target.arch].shared_memory)
    launched.append(kernel.name)


def connect(arch, processors=2, run=_simulate):
    """From now on, the `triton` back end compiles for sm_`arch`, and its kernels are simulated on CPU tensors.

    With few `processors`, a persistent kernel loops even on small input. `run(compiled_kernel, Launch)` takes each
    launch. Triton chooses between compiling and interpreting as it is imported, so the first call must come before.
    """
    os.environ.pop("TRITON_INTERPRET", None)
    import triton

    from normops.backends import choice
    from normops.backends.triton import launch, plans
    from normops.runtime import plans as runtime_plans

    if launch.INTERPRETED or not isinstance(triton.language.cdiv, triton.JITFunction):
        raise RuntimeError("Triton was imported as an interpreter: use simulator.connected_process")

    def launcher(kernel, grid):
        def launch_with(*arguments):
            arguments = _run_time_arguments(arguments, tuple(kernel.src.signature.values()))
            scratch_pointers = [0, 0]  # Triton's own last parameters, which our kernels do not use
            run(kernel, Launch(kernel.asm["ptx"], grid, kernel.metadata.shared, arguments + scratch_pointers))

        return launch_with

    card = launch.card(torch.device("cpu"))
    card = card._replace(arch=arch, processors=processors, shared_memory=CARDS[arch].shared_memory)
    triton.compiler.CompiledKernel.__getitem__ = launcher
    launch.card = lambda device: card
    launch.KernelLaunch.pack = lambda self: None  # C++ would launch through the CUDA driver
    plans.device_types, plans.unavailable = lambda: ("cpu",), lambda: None
    choice.unavailable.cache_clear()
    runtime_plans.build_plan.cache_clear()


def connected_process(arch, workers=1):
    """An executor of fresh processes that have called `connect`, for a caller whose own Triton may be interpreting."""
    spawn = multiprocessing.get_context("spawn")
    return concurrent.futures.ProcessPoolExecutor(workers, spawn, initializer=connect, initargs=(arch,))
