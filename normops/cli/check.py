"""`normops check`: every back end on this machine against float64, beside torch's own error."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import typer
from rich import box
from rich.markup import escape
from rich.table import Table

from ..backends import choice
from ..benchmark.cases import OPS, Case, dtype_name, error, outcome
from . import machine

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_ROWS = [((3, 37, 768), False), ((2, 5, 4099), False)]
_IMAGES = [((8, 24, 14, 14), False), ((8, 24, 20, 20), True)]


def _errors(case: Case, backends: list[str]) -> Iterator[tuple[str, list[float] | str]]:
    """For torch and each back end: the error of each output, gradient and running statistic, or what it raised."""
    torch.manual_seed(0)
    op, inputs, gradients = OPS[case.op], case.inputs(), case.gradients()
    if op.pre_activation is not None and op.kinks:  # next to a kink either derivative is right, so none is sent there
        z = case.bound(op.pre_activation)(*(x.detach().double() for x in inputs))
        for kink in op.kinks:
            gradients = [gradients[0] * ((z - kink).abs() > 0.05)]
    exact = outcome(case.specification, inputs, gradients, torch.float64)
    yield "torch", [error(*pair) for pair in zip(outcome(case.bound(op.stock), inputs, gradients), exact)]
    for name in backends:
        try:
            with choice.use_backend(name):
                yield name, [error(*pair) for pair in zip(outcome(case.bound(op.ours), inputs, gradients), exact)]
        except Exception as failure:
            yield name, f"{type(failure).__name__}: {failure}"


class OpResult(NamedTuple):
    largest_errors: dict[str, float]  # for torch, and for each back end
    failures: dict[str, list[str]]  # for each back end that failed, a message for each case


def check_op(op: str, dtype: torch.dtype, device: torch.device, backends: list[str]) -> OpResult:
    """Compare one op with float64 on each of `backends`, forward and backward."""
    largest_errors, failures = dict.fromkeys(["torch", *backends], 0.0), dict[str, list[str]]()
    for shape, channels_last in _IMAGES if OPS[op].image else _ROWS:
        case = Case(op, shape, dtype, channels_last, "train", device)
        found = dict(_errors(case, backends))
        for name, errors in found.items():
            bounds = [2 * float(own) + torch.finfo(dtype).eps for own in found["torch"]]
            if isinstance(errors, str) or not all(e <= bound for e, bound in zip(errors, bounds, strict=True)):
                reason = errors if isinstance(errors, str) else "too far off"
                failures.setdefault(name, []).append(f"{name} on {device}, {case}: {reason}")
            largest_errors[name] = float("nan") if isinstance(errors, str) else max(largest_errors[name], *errors)
    return OpResult(largest_errors, failures)


def check() -> None:
    """Compare every available back end with torch and with float64. Exits with 1 if one is too far off.

    A result passes if its relative error is at most twice torch's, plus one rounding.
    """
    out, failures = machine.console(), []
    for device in machine.devices():
        backends = [name for name in choice.NAMES if not choice.unavailable(name, device)]
        title = (
            f"Largest relative error against float64, forward and backward, on {device} ({machine.device_name(device)})"
        )
        table = Table("op", "dtype", "torch", *backends, title=escape(title), box=box.SIMPLE_HEAD)
        for op, dtype in itertools.product(OPS, DTYPES):
            result = check_op(op, dtype, device, backends)
            failures += [message for messages in result.failures.values() for message in messages]
            cells = [
                f"[red]{value:.1e} FAILED[/]" if name in result.failures else f"{value:.1e}"
                for name, value in result.largest_errors.items()
            ]
            table.add_row(op, dtype_name(dtype), *cells)
        out.print(table)
    for name in choice.NAMES:
        for reason in machine.refusals(name):
            out.print(f"not checked: {name}, since {reason}", markup=False, soft_wrap=True)
    for failure in failures:
        out.print(f"FAILED: {failure}", markup=False, soft_wrap=True)
    out.print(f"{len(failures)} failed" if failures else "All checks passed")
    raise typer.Exit(1 if failures else 0)
