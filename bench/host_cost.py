"""The host's time for one small call on CUDA tensors, beside torch's, through functions and modules.

    python bench/host_cost.py [PATTERN] [--csv FILE]
    HOST_ONLY=1 tests/support/virtual_gpu/run python bench/host_cost.py

The inputs are so small that a GPU keeps up with the host. The second form needs no GPU: torch's own CUDA code runs, and
each launch is a wait of 3 µs. The exit code is 1 if a call costs more than torch's.
"""

import functools
import itertools
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import torch
import typer

from normops.benchmark import results, timing
from normops.benchmark.cases import OPS, PLAIN, Case, step
from normops.benchmark.contest import Row
from normops.benchmark.peers import CONTESTANTS
from normops.cli import machine

DEVICE = torch.device("cuda")
ROWS, IMAGES = [(1, 1, 4096), (2, 32, 1024)], [(2, 64, 8, 8), (8, 256, 14, 14)]
INTERFACES = {"function": ("normops", "torch"), "module": ("normops.module", "torch.nn")}
CALL_COUNT = 24  # in one timed iteration, as in a model: all the forwards, and then one backward


def get_cases() -> Iterator[Case]:
    for name, op in OPS.items():
        shapes, layouts = (IMAGES, [False, True]) if op.image else (ROWS, [False])
        passes = ["eval" if name.startswith("batch_norm") else "forward", "train"]
        for shape, channels_last, direction in itertools.product(shapes, layouts, passes):
            yield Case(name, shape, torch.bfloat16, channels_last, direction, DEVICE)


def time_interface(case: Case, interface: str, seconds: float) -> Row:
    inputs, gradients = [case.inputs() for _ in range(CALL_COUNT)], [case.gradients() for _ in range(CALL_COUNT)]
    iterations = [functools.partial(step, CONTESTANTS[name](case), inputs, gradients) for name in INTERFACES[interface]]
    with torch.set_grad_enabled(case.training):
        for iteration in iterations:
            iteration()
        preparers = [functools.partial(iterations.__getitem__, index) for index in range(len(iterations))]
        normops_times, torch_times = timing.alternating_seconds(preparers, DEVICE, seconds, lambda fraction: None)
    return case.describe() | {
        "interface": interface,
        "normops_us": 1e6 * statistics.median(normops_times) / CALL_COUNT,
        "torch_us": 1e6 * statistics.median(torch_times) / CALL_COUNT,
        "speedup": statistics.median(baseline / actual for baseline, actual in zip(torch_times, normops_times)),
    }


def main(
    pattern: Annotated[str, typer.Argument(help='A regular expression for the cases, such as "^rms_norm ".')] = "",
    seconds: Annotated[float, typer.Option(min=0, help="Time spent on each case and interface.")] = 0.2,
    csv: Annotated[Path | None, typer.Option(help="Write a row for each case and interface.")] = None,
) -> None:
    """Time small calls on CUDA tensors beside torch's. Exits with 1 if one is slower."""
    if not torch.cuda.is_available():
        raise typer.BadParameter("torch sees no CUDA device")
    rows = []
    for case in dict.fromkeys(case for case in get_cases() if re.search(pattern, str(case))):
        for interface in INTERFACES if case.op in PLAIN else ["function"]:
            rows.append(row := time_interface(case, interface, seconds))
            times = f"{row['normops_us']:6.1f} µs, torch {row['torch_us']:6.1f} µs"
            print(f"{case!s:72} {interface:8} {times}  {row['speedup']:5.2f}x", flush=True)
    if not rows:
        raise typer.BadParameter("no case has a match", param_hint="PATTERN")
    if csv:
        results.write_csv(csv, rows, machine.environment(DEVICE))
    speedups = [row["speedup"] for row in rows]
    print(f"geometric mean {statistics.geometric_mean(speedups):.2f}x, worst {min(speedups):.2f}x")
    raise typer.Exit(1 if min(speedups) < 1 else 0)


if __name__ == "__main__":
    typer.run(main)
