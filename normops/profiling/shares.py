"""Read a step from torch's profiler: how often each norm is called, and its share of the operators' time."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import nn
from torch.autograd.profiler_util import FunctionEvent
from torch.profiler import record_function

from .calls import is_kernel_forward

_MARK = "normops.profile "  # followed by the norm's name in the model
_BACKWARD = "autograd::engine::evaluate_function"
_FUNCTIONS = {f"aten::{name}_norm": f"F.{name}_norm" for name in ("layer", "rms", "batch", "group", "instance")}
OUR_FUNCTIONS = "normops' functions"


class Owner(NamedTuple):
    """What a stretch of a step belongs to."""

    name: str  # of a module in the model, or of a function
    is_module: bool


@contextlib.contextmanager
def marking(norms: Mapping[str, nn.Module]) -> Iterator[None]:
    """Each call of these modules is a range in the profiler's record."""
    ranges: list[record_function] = []

    def leave(module: nn.Module, args: object, result: object) -> None:
        ranges.pop().__exit__(None, None, None)

    with contextlib.ExitStack() as hooks:
        for name, norm in norms.items():

            def enter(module: nn.Module, args: object, label: str = _MARK + name) -> None:
                ranges.append(record_function(label).__enter__())

            hooks.callback(norm.register_forward_pre_hook(enter).remove)
            hooks.callback(norm.register_forward_hook(leave, prepend=True, always_call=True).remove)
        yield


def _lineage(event: FunctionEvent | None) -> list[FunctionEvent]:
    """The event and all that it lies within, outermost first."""
    return [] if event is None else [*_lineage(event.cpu_parent), event]


def _is_operator(event: FunctionEvent) -> bool:
    return "::" in event.name and not event.name.startswith("profiler::")


def _opens(event: FunctionEvent) -> Owner | None:
    if event.name.startswith(_MARK):
        return Owner(event.name.removeprefix(_MARK), is_module=True)
    if event.name.startswith("normops::"):
        return Owner(OUR_FUNCTIONS, is_module=False)
    return Owner(_FUNCTIONS[event.name], is_module=False) if event.name in _FUNCTIONS else None


def _enclosing(event: FunctionEvent | None) -> Owner | None:
    return next(filter(None, map(_opens, _lineage(event))), None)


def _in_backward(event: FunctionEvent) -> bool:
    return any(outer.name.startswith(_BACKWARD) for outer in _lineage(event))


def forward_calls(events: Sequence[FunctionEvent]) -> Counter[Owner]:
    """Activation checkpointing repeats calls during the backward, and those are not counted."""
    outermost = [event for event in events if _opens(event) and not _enclosing(event.cpu_parent)]
    return Counter(filter(None, (_opens(event) for event in outermost if not _in_backward(event))))


def kernel_calls(events: Sequence[FunctionEvent]) -> int:
    kernels = [event for event in events if is_kernel_forward(event.name) and not _in_backward(event)]
    return sum(event.cpu_parent is None or event.cpu_parent.name != event.name for event in kernels)


def ran_compiled(events: Sequence[FunctionEvent]) -> bool:
    return any(event.name.startswith("Torch-Compiled Region") for event in events)


def shares(steps: Sequence[Sequence[FunctionEvent]], on_gpu: bool) -> dict[Owner, float]:
    """Each norm's part of the time in operators, or on a GPU in kernels. Its backward is counted too.

    Each call of an operator counts with its best time among the steps. The profiler's records take pieces out of the
    memory that tensors have freed, so some operators in each step wait for new pages, as they would not without it.
    """
    best: dict[tuple[Owner | None, str, int], float] = {}
    for events in steps:
        earlier = Counter[tuple[Owner | None, str]]()
        for owner, event in _operators(events):
            time = event.self_device_time_total if on_gpu else event.self_cpu_time_total
            call = owner, event.name, earlier[owner, event.name]
            best[call] = min(time, best.get(call, time))
            earlier[owner, event.name] += 1
    times: dict[Owner | None, float] = defaultdict(float)
    for (owner, _, _), time in best.items():
        times[owner] += time
    total = sum(times.values())
    return {owner: time / total for owner, time in times.items() if owner is not None and total}


def _operators(events: Sequence[FunctionEvent]) -> Iterator[tuple[Owner | None, FunctionEvent]]:
    """Each event that is an operator or lies within one, with the norm that it belongs to."""
    # An operator records the number that autograd's next node will get, so the last one with a number made that node.
    makers = {
        (event.thread, event.sequence_nr): _enclosing(event)
        for event in sorted(events, key=lambda event: event.time_range.start)
        if event.sequence_nr >= 0 and not event.fwd_thread
    }
    for event in events:
        lineage = _lineage(event)
        if not any(map(_is_operator, lineage)):
            continue
        owner = _enclosing(event)
        if owner is None or owner.name == OUR_FUNCTIONS:
            node = next((outer for outer in reversed(lineage) if outer.name.startswith(_BACKWARD)), None)
            is_repeat = any(outer.sequence_nr >= 0 and not outer.fwd_thread for outer in lineage)  # by a checkpoint
            if node is not None and not is_repeat:
                owner = makers.get((node.fwd_thread or 0, node.sequence_nr)) or owner
        yield owner, event
