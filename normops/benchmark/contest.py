"""Run one case: check each contestant's result, then time those that are right, beside the memory floor."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..backends import choice
from . import timing
from .cases import OPS, Case, Function, error, outcome, step
from .peers import CONTESTANTS, Unsupported, entry

Row = dict[str, Any]
FIGURES = ("device_us", "wall_us", "gb_per_s", "floor_share", "peak_mb", "saved_mb", "speedup", "wall_speedup", "error")


def memory_needed(case: Case, count: int | None) -> int:
    """The larger of the check in the next wider type, and of the timed walk with eager torch's temporaries."""
    wider = math.prod(case.shape) * _checking_dtype(case).itemsize
    moved = sum(map(sum, case.streams))
    return max(2 * moved * wider, (2 * moved + 3) * (count or timing.set_count(case.size)) * case.size)


def _checking_dtype(case: Case) -> torch.dtype:
    return torch.float32 if case.dtype.itemsize == 2 else torch.float64


def _reason(failure: Exception) -> str:
    text = str(failure).strip().partition("\n")[0][:120]
    return text if isinstance(failure, Unsupported) else f"fails: {type(failure).__name__}: {text}"


def _checked(case: Case, names: Sequence[str], rows: dict[str, Row]) -> dict[str, Function]:
    """The contestants whose outputs, gradients and running statistics are right, by the standard of torch's own."""
    inputs, gradients, stock = case.inputs(), case.gradients(), case.bound(OPS[case.op].stock)
    exact = outcome(case.specification, inputs, gradients, _checking_dtype(case))
    own = [error(*pair) for pair in zip(outcome(stock, inputs, gradients), exact)]
    # A ReLU flips for a few elements at its kink, and each flip is a whole gradient.
    slack = max(4 * torch.finfo(case.dtype).eps, 2e-2 if "relu" in case.op else 1e-4)
    functions = {}
    for name in names:
        try:
            function = CONTESTANTS[name](case)
            errors = [error(*pair) for pair in zip(outcome(function, inputs, gradients), exact, strict=True)]
        except Exception as failure:
            rows[name]["note"] = _reason(failure)
            continue
        rows[name]["error"] = max(errors) if all(map(math.isfinite, errors)) else None
        if all(found <= 4 * allowed + slack for found, allowed in zip(errors, own)):
            functions[name] = function
        else:
            rows[name]["note"] = "wrong result, so not timed"
    return functions


class CheckedCase(NamedTuple):
    """A case whose contestants have been compiled and checked, and are ready to be timed."""

    case: Case
    rows: dict[str, Row]
    functions: dict[str, Function]  # of the contestants whose results are right


@contextlib.contextmanager
def _case_context(case: Case) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # A graph cannot be captured on the default stream, and a backward runs on its forward's stream.
        if case.device.type == "cuda":
            stack.enter_context(torch.cuda.device(case.device))
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
        stack.enter_context(torch.set_grad_enabled(case.training))
        yield


def check_case(case: Case, names: Sequence[str]) -> CheckedCase:
    """Run each contestant once, which compiles it, and compare its results with those of a wider dtype."""
    torch.manual_seed(0)
    rows: dict[str, Row] = {
        name: case.describe() | {"contestant": name} | dict.fromkeys(FIGURES) | {"note": ""} for name in names
    }
    functions: dict[str, Function] = {}
    with _case_context(case):
        for own in dict.fromkeys(entry(name, case) for name in names):
            functions |= _checked(own, [name for name in names if entry(name, case) == own], rows)
    return CheckedCase(case, rows, functions)


def time_case(checked: CheckedCase, budget: float, count: int | None = None) -> list[Row]:
    """Return a row for each contestant. Times are for one call, and speed-ups are over torch."""
    case, rows, functions = checked
    on_gpu = case.device.type == "cuda"
    with _case_context(case):
        count, walks, singles = count or timing.set_count(case.size), {}, {}
        for own in dict.fromkeys(entry(name, case) for name in rows):
            sets, gradients = [own.inputs() for _ in range(count)], [own.gradients() for _ in range(count)]
            for name, function in functions.items():
                if entry(name, case) == own:
                    walks[name] = functools.partial(step, function, sets, gradients)
                    singles[name] = function, sets[0], gradients[0]
        most = max(reads for reads, _ in case.streams)
        floor_sets = [[s[0].detach(), *(own.full() if most > i else s[0] for i in (1, 2))] for s in sets]
        floor = timing.floor_walk(case.streams, floor_sets)

        *walls, floor_time = timing.wall_seconds([*walks.values(), floor], case.device, budget)
        floor_time = timing.device_seconds(floor) if on_gpu else floor_time
        for (name, walk), wall in zip(walks.items(), walls):
            row, (function, inputs, grads) = rows[name], singles[name]
            row["wall_us"] = 1e6 * wall / count
            row["peak_mb"] = timing.peak_bytes(functools.partial(step, function, [inputs], [grads]), case.device) / 1e6
            if case.training:
                row["saved_mb"] = timing.saved_bytes(functools.partial(function, *inputs)) / 1e6
            try:
                seconds = timing.device_seconds(walk) if on_gpu else wall
            except RuntimeError as failure:
                row["note"] = f"no CUDA graph: {_reason(failure)}"
                continue
            row["device_us"] = 1e6 * seconds / count
            row["floor_share"] = None if case.quantizes else floor_time / seconds  # the floor writes full-size tensors
            row["gb_per_s"] = case.bytes_moved * count / seconds / 1e9
    for name, row in rows.items():
        base = rows["torch.nn" if name in ("normops.module", "torch.nn") and "torch.nn" in rows else "torch"]
        for figure, time in ("speedup", "device_us"), ("wall_speedup", "wall_us"):
            row[figure] = base[time] / row[time] if base[time] and row[time] else None
        if name.startswith("normops") and not row["note"]:
            row["note"] = f"{choice.choose(choice.requested.name, case.device)} back end"
    return list(rows.values())


def contest(case: Case, names: Sequence[str], budget: float, count: int | None = None) -> list[Row]:
    """Check and time one case."""
    if any(name.endswith("compile") for name in names):
        torch.compiler.reset()
    return time_case(check_case(case, names), budget, count)
