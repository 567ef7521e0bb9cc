"""`profile`: run one call on a stock replica of a model and on a fused one, and compare them."""

import contextlib
import functools
import gc
import random
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import nn

from .._compat import OperatorCall, watching_operators
from ..benchmark import timing
from ..patching import fuse, patch, unpatch
from ..patching.selection import check_model
from ..patching.swapping import is_on_normops
from . import outputs, shares
from .calls import Watcher
from .replicas import Replica, Replicator
from .report import NormCalls, Profile

SECONDS = 2.0
_PROFILED_STEPS = 5
_NO_MODULE = "it is torch's function, which no norm module calls; normops has one of the same name"
_COMPILED = "torch.compile made its own code for them, or `fuse` left them alone"

# Takes what is being done, how much of the whole is done, and the whole.
Progress = Callable[[str, float, float], None]


def profile(model: nn.Module, *args: Any, **kwargs: Any) -> Profile:
    """Time `model(*args, **kwargs)` as stock and after `fuse`, by turns, and print what the model gains.

    A step is the forward, and the backward too if the model is training. The call runs some dozens of times, on copies
    that share the weights' memory. The model, its gradients, the arguments and the random state stay as they were.

    Args:
        model: any module. It may be patched, fused or compiled already.
        *args: what to call the model with.
        **kwargs: likewise.

    Returns:
        The figures that were printed: the step's time and peak memory before and after, the norms' share of it, the
        largest difference in the outputs, and how many calls of each kind of norm ran on a kernel, were fused, or fell
        back and why.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.ReLU())
        >>> result = normops.profile(model, torch.randn(8, 4))  # doctest: +ELLIPSIS
        Sequential on cpu: forward and backward
        ...
        >>> result.norms[0].fused_with
        {'relu': 1}
    """
    result = measure(model, args, kwargs)
    print(result)
    return result


def measure(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    seconds: float = SECONDS,
    progress: Progress = lambda doing, done, total: None,
) -> Profile:
    """`profile` without the printing. It spends about `seconds` on the timed steps."""
    model = _on_one_process(model)
    devices = _devices(model, args, kwargs)
    replicator = Replicator(model)
    with _keeping_random_state(devices) as rewind:
        steps = _Steps(replicator, (tuple(args), dict(kwargs)), devices, rewind)
        try:
            return _compare(steps, seconds, progress)
        finally:
            steps.reset()
            replicator.release()


def _on_one_process(model: nn.Module) -> nn.Module:
    """A replica of a distributed wrapper would join in the original's collectives."""
    check_model(model)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return _on_one_process(model.module)
    wrappers: tuple[type, ...] = (nn.parallel.DistributedDataParallel,)
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        wrappers += fsdp.FSDPModule, fsdp.FullyShardedDataParallel
    if wrapped := next((module for module in model.modules() if isinstance(module, wrappers)), None):
        raise ValueError(f"profile cannot copy a {type(wrapped).__name__}: call it before the model is distributed")
    return model


def _devices(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.device]:
    """The GPUs that the call uses, or else the CPU. An offloaded weight is on `meta`, and counts for nothing."""
    found = {x.device for x in [*model.parameters(), *model.buffers(), *outputs.tensors_in([*args, kwargs])]}
    kinds = {device.type for device in found}
    if others := kinds - {"cpu", "cuda"} - ({"meta"} if len(kinds) > 1 else set()):
        raise ValueError(f"profile times a model on a CPU or a CUDA device, not on {', '.join(sorted(others))}")
    return sorted((device for device in found if device.type == "cuda"), key=str) or [torch.device("cpu")]


@contextlib.contextmanager
def _keeping_random_state(devices: Sequence[torch.device]) -> Iterator[Callable[[], None]]:
    """Gives a function that rewinds Python's, NumPy's and torch's generators to now. Leaving the block does so too."""
    of_python, of_numpy, of_cpu = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
    of_gpus = {device: torch.cuda.get_rng_state(device) for device in devices if device.type == "cuda"}

    def rewind() -> None:
        random.setstate(of_python)
        numpy.random.set_state(of_numpy)
        torch.set_rng_state(of_cpu)
        for device, state in of_gpus.items():
            torch.cuda.set_rng_state(state, device)

    try:
        yield rewind
    finally:
        rewind()


class _Steps:
    """Runs the user's call on replicas. Each step starts from the same arguments and random state."""

    def __init__(
        self, replicator: Replicator, arguments: Any, devices: list[torch.device], rewind: Callable[[], None]
    ) -> None:
        self.replicator, self.arguments, self.devices, self.rewind = replicator, arguments, devices, rewind
        self.backward = outputs.Backward()
        self.kind = "forward"  # what the last step did
        self._last: Replica | None = None

    def reset(self) -> None:
        if self._last is not None:
            self._last.model.zero_grad()
        torch.clear_autocast_cache()  # a real step casts its weights afresh
        self.rewind()

    def prepare(self, replica: Replica, forward_context: Any = None) -> timing.Walk:
        """Do all that should not be timed, and give the step itself, which returns the model's result."""
        self.reset()
        self._last = replica
        args, kwargs = replica.own_copy(self.arguments)

        def step() -> object:
            with forward_context or contextlib.nullcontext():
                result = replica.model(*args, **kwargs)
            if replica.model.training and torch.is_grad_enabled() and self.backward(result):
                self.kind = "forward and backward"
            for device in self.devices[1:]:  # the timer waits for the first
                torch.cuda.synchronize(device)
            return result

        return step

    def first(self, replica: Replica, watch: Callable[[OperatorCall], None] | None = None) -> None:
        """A replica's first step, which is guarded. `watch` sees the operators of its forward."""
        step = self.prepare(replica, watch and watching_operators(watch))
        with torch.compiler.set_stance("force_eager"), watching_operators(self.replicator.guard):
            if any(x.requires_grad for x in outputs.tensors_in(step())) and self.kind == "forward":
                self.kind = "forward, recording gradients"


def _fuse_and_watch(model: nn.Module) -> tuple[list[str], Watcher]:
    """Fuse the model. Gives the names of its norms, and a watcher of them."""
    entries = patch(model).entries
    norms = {entry.name: model.get_submodule(entry.name) for entry in entries}
    left_alone = {entry.name: entry.detail for entry in entries if not is_on_normops(norms[entry.name])}
    fuse(model)
    return list(norms), Watcher(norms, left_alone)


def _compare(steps: _Steps, seconds: float, progress: Progress) -> Profile:
    device = steps.devices[0]
    progress("fusing", 0, 100)
    stock, fused = replicas = steps.replicator.replica(), steps.replicator.replica()
    for replica in replicas:
        unpatch(replica.model)
    names, watcher = _fuse_and_watch(fused.model)
    norms = {name: stock.model.get_submodule(name) for name in names}

    progress("warming up", 5, 100)
    steps.first(stock)
    steps.first(fused, watcher.see)
    difference = outputs.difference(*[steps.prepare(replica)() for replica in replicas])

    progress("measuring memory", 15, 100)
    gc.collect()  # or the earlier steps' tensors might be freed during this one
    stock_peak, fused_peak = (
        sum(timing.peak_bytes(steps.prepare(replica), each) for each in steps.devices) for replica in replicas
    )

    progress("profiling", 25, 100)
    fused_events = timing.events(steps.prepare(fused), device)
    with torch.compiler.set_stance("force_eager"), shares.marking(norms):
        stock_runs = [timing.events(steps.prepare(stock), device) for _ in range(_PROFILED_STEPS)]
    calls = shares.forward_calls(stock_runs[0])
    if compiled := shares.ran_compiled(fused_events):
        rows = _compiled_rows(calls.total(), shares.kernel_calls(fused_events))
    else:
        rows = _rows(norms, calls, shares.shares(stock_runs, device.type == "cuda"), watcher)
    del stock_runs, fused_events  # the garbage collector would walk them during the timed steps

    stock_times, fused_times = timing.alternating_seconds(
        [functools.partial(steps.prepare, replica) for replica in replicas],
        device,
        seconds,
        lambda done: progress("timing", 40 + 60 * done, 100),
    )
    return Profile(
        model=type(stock.model).__name__,
        device=", ".join(map(str, steps.devices)),
        step=steps.kind,
        compiled=compiled,
        turns=len(stock_times),
        stock_seconds=statistics.median(stock_times),
        fused_seconds=statistics.median(fused_times),
        speedup_error=timing.median_error([before / after for before, after in zip(stock_times, fused_times)]),
        stock_peak_bytes=stock_peak,
        fused_peak_bytes=fused_peak,
        largest_difference=difference.largest,
        largest_output=difference.largest_value,
        norms=rows,
    )


def _compiled_rows(calls: int, on_kernel: int) -> list[NormCalls]:
    """Compiled code no longer says which module it came from."""
    fallbacks = {_COMPILED: calls - on_kernel} if calls > on_kernel else {}
    return [NormCalls("all norms", on_kernel, None, fallbacks, None)] if calls else []


def _rows(
    norms: Mapping[str, nn.Module],
    stock_calls: Counter[shares.Owner],
    parts: Mapping[shares.Owner, float],
    watcher: Watcher,
) -> list[NormCalls]:
    """A row for each class or function. A call that the stock model makes, and that reached no kernel, fell back."""
    kernels: dict[str, Counter[str]] = {}
    rows: dict[str, NormCalls] = {}
    direct = {shares.Owner(shares.OUR_FUNCTIONS, is_module=False): 0} if watcher.kernels_outside_norms else {}
    for owner, count in {**direct, **stock_calls}.items():
        kind = type(norms[owner.name]).__name__ if owner.is_module else owner.name
        row = rows.setdefault(kind, NormCalls(kind))
        own = Counter[str]()
        if owner.is_module or owner.name == shares.OUR_FUNCTIONS:
            own = watcher.kernels[owner.name] if owner.is_module else watcher.kernels_outside_norms
        kernels[kind] = kernels.get(kind, Counter()) + own
        row.on_kernel = kernels[kind].total()
        row.fused_with = {steps: number for steps, number in kernels[kind].most_common() if steps}
        row.share = (row.share or 0) + parts.get(owner, 0)
        if count > own.total():
            reason = watcher.why_not(owner.name) if owner.is_module else _NO_MODULE
            row.fallbacks[reason] = row.fallbacks.get(reason, 0) + count - own.total()
    return sorted(rows.values(), key=lambda row: -(row.share or 0))
