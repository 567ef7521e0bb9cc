"""`normops bench`: choose the cases, refuse those that cannot run, and run the rest."""

import functools
import importlib.util
import itertools
import math
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import torch
import typer

from ..backends import choice
from ..benchmark import peers, results, timing
from ..benchmark.cases import OPS, PLAIN, Case
from ..benchmark.contest import Row, contest, memory_needed
from . import machine, output, parsing

# A small and a large shape for each kind of device: rows, then images.
_SHAPES = {
    "cpu": ([(1, 4096), (8, 256, 768)], [(32, 64, 28, 28)]),
    "cuda": ([(1, 4096), (4, 2048, 4096)], [(128, 256, 28, 28)]),
}
_WRITERS = {".json": results.write_json, ".csv": results.write_csv} | dict.fromkeys(
    (".png", ".svg", ".pdf"), results.write_plot
)

Names = list[str] | None
Writer = Callable[..., None]


def _cases(
    ops: list[str],
    shapes: list[tuple[int, ...]],
    dtypes: list[torch.dtype],
    layouts: list[bool],
    passes: list[str],
    device: torch.device,
    sets: int | None,
) -> list[Case]:
    """With no op named, a shape of up to three dimensions goes to the row norms, and a longer one to BatchNorm."""
    cases = []
    for op in ops or PLAIN:
        image = OPS[op].image
        fitting = (
            [shape for shape in shapes if ops or image == (len(shape) > 3)] if shapes else _SHAPES[device.type][image]
        )
        for shape in fitting:
            own = (layouts or [False, True]) if image and len(shape) in (4, 5) else [False]
            cases += [Case(op, shape, *rest, device) for rest in itertools.product(dtypes, own, passes)]
    for case in cases:
        if OPS[case.op].image and len(case.shape) < 2:
            raise typer.BadParameter(
                f"{case}: this op needs a batch and channels, as in 32x64x56x56", param_hint="--shape"
            )
        if case.batched and case.passes != "eval" and math.prod(case.shape) == case.shape[1]:
            raise typer.BadParameter(f"{case}: training needs more than one value per channel", param_hint="--shape")
        if (needed := memory_needed(case, sets)) > (free := machine.free_memory(device)):
            message = f"{case} needs about {needed / 1e9:,.1f} GB of memory, and {device} has {free / 1e9:.1f} GB free"
            raise typer.BadParameter(message, param_hint="--shape")
    return list(dict.fromkeys(cases))  # a quantising op has one pass


def _writers(outputs: list[tuple[Path, Writer | None]]) -> list[tuple[Path, Writer]]:
    """Checked before the run, so that no result is lost to a mistyped path. With no writer, the suffix decides."""
    found = []
    for path, given in outputs:
        by_suffix = _WRITERS.get(path.suffix.lower())
        writer = given or by_suffix
        if writer is None or (writer is results.write_plot and by_suffix is not writer):
            raise typer.BadParameter(f"{path} must end in {'' if given else '.json, .csv, '}.png, .svg or .pdf")
        if writer is results.write_plot and importlib.util.find_spec("matplotlib") is None:
            raise typer.BadParameter("a plot needs matplotlib: pip install matplotlib")
        found.append((output.writable(path), writer))
    return found


def _select_backend(name: str | None, device: torch.device) -> None:
    if name is not None:  # not use_backend, which also moves the backward to this thread, and would change the times
        choice.requested.name = name.strip().lower()
    try:
        serving = choice.choose(choice.requested.name, device)
    except (RuntimeError, ValueError) as error:
        raise typer.BadParameter(str(error), param_hint="--backend") from error
    if serving == "triton" and "cpu" in choice.planner("triton").device_types():
        raise typer.BadParameter("TRITON_INTERPRET is set, and the interpreter's time says nothing about speed")


def bench(
    op: Annotated[
        Names, typer.Option("--op", "--ops", help=f"{', '.join(OPS)}, or all. Default: the five plain norms.")
    ] = None,
    shape: Annotated[
        Names, typer.Option("--shape", "--shapes", help="Such as 4096x768 or 32,64,56,56. Several: 1x576,512x576.")
    ] = None,
    dtype: Annotated[
        Names, typer.Option(help="bf16, fp16, fp32 or fp64. Default: bf16 on a GPU, fp32 on a CPU.")
    ] = None,
    layout: Annotated[Names, typer.Option(help="channels-first or channels-last, for images. Default: both.")] = None,
    passes: Annotated[
        Names,
        typer.Option(
            "--pass",
            help="forward, train (forward and backward) or eval (BatchNorm in eval mode). Default: the first two.",
        ),
    ] = None,
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")] = None,
    peer: Annotated[
        Names,
        typer.Option(
            "--peers",
            "--peer",
            help=f"{', '.join(list(peers.CONTESTANTS)[1:])}. Default: torch (on a GPU, in float16 too), "
            "torch.compile and those installed.",
        ),
    ] = None,
    backend: Annotated[str | None, typer.Option(help="triton, cuda, cpu or reference.")] = None,
    seconds: Annotated[
        float, typer.Option(callback=parsing.seconds, help="Time spent on each contestant in each case.")
    ] = 0.2,
    sets: Annotated[
        int | None,
        typer.Option(
            min=1, max=10**6, help="Sets of inputs to walk. Default: enough to fill 200 MB. 1 stays in the cache."
        ),
    ] = None,
    files: Annotated[
        list[Path] | None, typer.Option("--output", "-o", help="Write a .json, .csv, .png, .svg or .pdf.")
    ] = None,
    json: Annotated[Path | None, typer.Option(help="Write the results, hardware and versions as JSON.")] = None,
    csv: Annotated[Path | None, typer.Option(help="Write the same as CSV.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Write a plot of the speed-ups.")] = None,
) -> None:
    """Time normops beside its peers. Each contestant's result is checked first. Options take lists: --op ln,rms."""
    where = parsing.device(device)
    cases = _cases(
        parsing.choices(op, parsing.OP_NAMES, "--op"),
        parsing.shapes(shape),
        parsing.choices(dtype, parsing.DTYPES, "--dtype")
        or [torch.bfloat16 if where.type == "cuda" else torch.float32],
        parsing.choices(layout, parsing.LAYOUTS, "--layout"),
        parsing.choices(passes, parsing.PASSES, "--pass") or ["forward", "train"],
        where,
        sets,
    )
    others = parsing.choices(peer, parsing.PEERS, "--peers") or peers.default(where)
    names = list(dict.fromkeys(["normops", "torch", *others]))
    named = [(json, results.write_json), (csv, results.write_csv), (plot, results.write_plot)]
    writers = _writers([(path, None) for path in files or []] + [(path, writer) for path, writer in named if path])
    _select_backend(backend, where)

    timing.keep_freed_memory()
    rows: list[Row] = []
    interrupted = False
    try:
        with output.progress_bar() as show:
            for done, case in enumerate(cases):
                show(str(case), done, len(cases))
                rows += contest(case, names, seconds, sets)
    except KeyboardInterrupt:
        if not rows:
            raise
        interrupted = True
        output.complain(f"interrupted; these are the first {done} of {len(cases)} cases")

    environment, out = machine.environment(where) | {"sets": sets or "200 MB"}, machine.console()
    saved = [
        output.save(path, functools.partial(writer, rows=rows, environment=environment)) for path, writer in writers
    ]
    out.print(results.table(rows, f"{environment['hardware']}, torch {environment['torch']}", where.type == "cuda"))
    out.print(results.summary(rows))
    if interrupted:
        raise typer.Exit(128 + signal.SIGINT)
    if not all(saved) or any(row["contestant"] == "normops" and row["wall_us"] is None for row in rows):
        raise typer.Exit(1)
