"""Two CUDA devices for torch, on a machine with none. `run COMMAND` starts a process that has them.

torch's allocator, streams, CUDA graphs and autograd threads are the real ones, and so are Triton's launcher and
normops' C++ fast path. Below them, a replacement for libcuda sends Triton's kernels to the PTX simulator, and torch's
own operators run on the CPU. Besides the simulator's faults, these are errors:

- host code that dereferences a device address, which crashes the process;
- a launch with no current context, in another device's context, or of an unloaded binary;
- a launch on another stream than torch's current one, or with another device's memory;
- a dependent launch of a kernel that does not wait for the previous one;
- a synchronisation while a CUDA graph is captured.

Work runs synchronously, so a missing dependency between streams does not show. Kernels from nvcc do not run,
and the profiler records no device events.

    run            builds and preloads libcuda/, and puts startup/ on Python's path
    libcuda/       the CUDA runtime and driver, as far as torch and Triton call them
    connection     sets up a process that has imported torch
    driver         Python's interface to libcuda/
    kernels        runs a Triton kernel in the simulator
    operators      runs torch's CUDA operators on the CPU
    convolutions   replaces cuDNN under HOST_ONLY=1
"""

import os
from pathlib import Path
from typing import NamedTuple

RUN = Path(__file__).with_name("run")
IS_ACTIVE = "VIRTUAL_GPU" in os.environ


class LaunchRecord(NamedTuple):
    name: str
    grid: tuple[int, int, int]
    thread_count: int
    shared_bytes: int
    parameters: tuple[int, ...]  # the bits of each
    is_dependent: bool  # whether it may start before the previous kernel of its stream has ended


launches: list[LaunchRecord] = []  # of the Triton kernels in this process
