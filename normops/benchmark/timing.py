"""How time and memory are measured. docs/performance.md gives the reasons."""

import ctypes
import itertools
import math
import os
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent
from torch.profiler import ProfilerActivity

Walk = Callable[[], Any]
_TURNS = 5
_FEWEST_STEPS, _MOST_STEPS = 6, 1000  # with fewer than 6, a median has no 95% confidence interval


def set_count(size: int) -> int:
    """Enough sets of inputs to fill 200 MB, since a loop over one buffer would measure the cache."""
    return max(2, min(24, -(-200_000_000 // size)))


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and their page faults would swamp every contestant alike."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _seconds(walk: Walk, device: torch.device) -> float:
    _synchronize(device)
    start = time.perf_counter()
    walk()
    _synchronize(device)
    return time.perf_counter() - start


def wall_seconds(walks: Sequence[Walk], device: torch.device, budget: float) -> list[float]:
    """The median time of each walk, with the host's cost. They take turns, so that drift hits all alike."""
    times: list[list[float]] = [[] for _ in walks]
    for _ in range(_TURNS):
        for walk, own in zip(walks, times):
            walk()
            end, least = time.perf_counter() + budget / _TURNS, len(own) + 2
            while len(own) < least or time.perf_counter() < end:
                own.append(_seconds(walk, device))
    return [statistics.median(own) for own in times]


def alternating_seconds(
    preparers: Sequence[Callable[[], Walk]], device: torch.device, budget: float, progress: Callable[[float], None]
) -> list[list[float]]:
    """The time of each run of each long walk, such as a model's step. A preparer gives its walk, and is not timed.

    The order is AB BA AB, so that neighbouring runs can be compared, and neither always follows the other.
    `progress` is told the part that is done, from 0 to 1.
    """
    times: list[list[float]] = [[] for _ in preparers]
    turns, start, done = list(zip(preparers, times)), time.perf_counter(), 0.0
    while done < 1:
        for prepare, own in turns:
            own.append(_seconds(prepare(), device))
        turns.reverse()
        spent = (time.perf_counter() - start) / budget if budget else 1
        shown, done = done, min(1, len(own) / _FEWEST_STEPS, max(spent, len(own) / _MOST_STEPS))
        if int(50 * done) > int(50 * shown):  # drawing takes longer than a short step
            progress(done)
    return times


def median_error(values: Sequence[float]) -> float:
    """Half the width of the median's 95% confidence interval, by the sign test, which assumes no distribution."""
    ordered, count = sorted(values), len(values)
    tails = itertools.accumulate(math.comb(count, below) / 2**count for below in range(count))
    rank = max(0, sum(tail <= 0.025 for tail in tails) - 1)
    return (ordered[-1 - rank] - ordered[rank]) / 2


def device_seconds(walk: Walk, replays: int = 15) -> float:
    """The median time of the walk as one CUDA graph, which leaves out the host. Call it on a side stream."""
    walk()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        walk()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks)) / 1e3


def _profiled(walk: Walk, device: torch.device, memory: bool = False) -> torch.profiler.profile:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it would log each start and stop
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")]
    with torch.profiler.profile(activities=activities, profile_memory=memory, acc_events=True) as profile:
        walk()
        _synchronize(device)
    return profile


def events(walk: Walk, device: torch.device) -> list[FunctionEvent]:
    """What torch's profiler records on the host during the walk. An event knows the kernels that it launched."""
    return [event for event in _profiled(walk, device).events() or [] if event.device_type == DeviceType.CPU]


def peak_bytes(walk: Walk, device: torch.device) -> int:
    """The most that torch's allocator held during the walk, beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        walk()
        return torch.cuda.max_memory_allocated(device) - before
    profiler: Any = _profiled(walk, device, memory=True).profiler  # torch's stubs lack `nbytes`
    recorded = profiler.kineto_results.events()
    held = peak = 0
    for event in sorted((each for each in recorded if each.name() == "[memory]"), key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def saved_bytes(forward: Walk) -> int:
    """The memory that the forward keeps alive for the backward."""
    storages: dict[int, int] = {}

    def pack(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    return sum(storages.values())


def floor_walk(streams: list[tuple[int, int]], sets: list[list[Tensor]]) -> Walk:
    """Elementwise kernels that read and write as many full-size tensors as the op must. Each set holds three."""

    def move(reads: int, writes: int, a: Tensor, b: Tensor, c: Tensor) -> list[Tensor]:
        if writes == 2:
            return [a + c if reads == 4 else a.neg(), b.neg() if reads == 2 else b + c]
        return [a.neg() if reads == 1 else a + b if reads == 2 else torch.addcmul(a, b, c)]

    return lambda: [move(reads, writes, *tensors) for reads, writes in streams for tensors in sets]
