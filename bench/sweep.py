"""Time the tilings around each rule of normops/backends/triton/, to redo the rules for a new card.

    python bench/sweep.py OUT.jsonl [PATTERN]

For each case and rule it tries every tiling that doubles or halves up to two of the rule's figures, checks the result,
and times forward plus backward. It prints the rule's time beside the best, and writes every trial as a JSON line.
PATTERN is a regular expression on lines such as "row_backward layer_norm 16384x768 bfloat16 train".
Under TRITON_INTERPRET=1 it checks the trials on small input, and times nothing.
"""

import concurrent.futures
import contextlib
import functools
import itertools
import json
import multiprocessing
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import torch
import typer

import normops
from normops.backends import native
from normops.backends.triton import channel_tiling, group_tiling, launch, row_tiling
from normops.backends.triton.tiling import Tiling
from normops.benchmark import timing
from normops.benchmark.cases import OPS, Case, error, outcome, step
from normops.cli import machine, parsing
from normops.runtime.plans import build_plan

DEVICE = parsing.device(None)
ROW_OPS = ["layer_norm", "rms_norm", "add_rms_norm", "gated_rms_norm", "adaptive_layer_norm"]
WIDTHS = [96, 128, 384, 768, 2048, 4096, 5120, 8192, 16384, 131072]
IMAGES = [(128, 64, 56, 56), (128, 1024, 14, 14), (128, 512, 7, 7), (8, 256, 14, 14)]
GROUP_INPUTS = {
    "group_resident": [(2, 1280, 8, 8), (2, 1280, 16, 16), (128, 128, 32, 32)],
    "group_reduce": [(2, 320, 64, 64), (8, 960, 64, 64), (1, 128, 1024, 1024)],
    "group_apply": [(2, 320, 64, 64), (8, 960, 64, 64), (1, 128, 1024, 1024)],
}
RULES = {"row": row_tiling, "channel": channel_tiling, "group": group_tiling}
Change = dict[str, float]  # a factor for some of a tiling's figures


def groups() -> Iterator[tuple[str, Case]]:
    """Each rule, with the cases that it decides."""
    for op, width in itertools.product(ROW_OPS, WIDTHS):
        shape = (2, 2 if launch.INTERPRETED else 2**25 // width, width)
        yield from ((rule, Case(op, shape, torch.bfloat16, device=DEVICE)) for rule in ("row_forward", "row_backward"))
    for (batch, *rest), last in itertools.product(IMAGES, (False, True)):
        image = (2 if launch.INTERPRETED else batch, *rest)
        for op in "batch_norm", "batch_norm_add_relu":
            yield from (
                (rule, Case(op, image, torch.bfloat16, last, device=DEVICE))
                for rule in (["channel_resident"] if batch == 8 else ["channel_reduce", "channel_apply"])
            )
        for rule in () if last else ("row_forward", "row_backward"):
            yield rule, Case("channels_first_layer_norm", image, torch.bfloat16, device=DEVICE)
    for (rule, images), last in itertools.product(GROUP_INPUTS.items(), (False, True)):
        for image in [(1, 32, 136, 128)] if launch.INTERPRETED and rule != "group_resident" else images:
            batch = 1 if launch.INTERPRETED else image[0]
            yield rule, Case("group_norm_silu", (batch, *image[1:]), torch.bfloat16, last, device=DEVICE)


def changes() -> list[Change]:
    fields = ("rows", "cols", "warps", "pieces", "stages", "per_processor")
    chosen = [names for count in range(3) for names in itertools.combinations(fields, count)]
    return [dict(zip(names, factors)) for names in chosen for factors in itertools.product((0.5, 2), repeat=len(names))]


@contextlib.contextmanager
def changed(rule: str, change: Change, used: list[Tiling]) -> Iterator[None]:
    family, function = rule.split("_")
    module = RULES[family]
    original = getattr(module, function)

    def scaled(*arguments: Any) -> Tiling | None:
        if (found := original(*arguments)) is None:
            return None
        figures = {
            name: max(1, int(value * factor)) for name, factor in change.items() if (value := getattr(found, name))
        }
        used.append(found._replace(**figures))
        return used[-1]

    build_plan.cache_clear()
    if extension := native.extension():
        extension.forget()
    with mock.patch.object(module, function, scaled), normops.use_backend("triton"):
        yield


def trial(rule: str, case: Case, change: Change, timed: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    function, used = case.bound(OPS[case.op].ours), list[Tiling]()
    inputs, gradients = case.inputs(), case.gradients()
    row: dict[str, Any] = {"rule": rule, **case.describe(), "change": change}
    try:
        with changed(rule, change, used):
            found = outcome(function, inputs, gradients)
            exact = outcome(case.bound(OPS[case.op].stock), inputs, gradients, torch.float32)
            if not max(map(error, found, exact)) < 0.05:
                row["error"] = "wrong result"
            elif timed:
                count = timing.set_count(case.size)
                with torch.cuda.stream(torch.cuda.Stream()):
                    sets = [case.inputs() for _ in range(count)], [case.gradients() for _ in range(count)]
                    row["us"] = round(
                        1e6 * timing.device_seconds(functools.partial(step, function, *sets), 7) / count, 2
                    )
    except Exception as failure:  # a tiling may need more registers, threads or shared memory than there are
        row["error"] = repr(failure)[:100]
    return row | {"tiling": used[0]._asdict() if used else None}


def main(output: str, pattern: Annotated[str, typer.Argument()] = "") -> None:
    """Time the tilings around each rule whose line matches PATTERN, and write each trial to OUTPUT."""
    chosen = [group for group in groups() if re.search(pattern, f"{group[0]} {group[1]}")]
    timed = not launch.INTERPRETED
    native.extension()
    if timed:  # fill Triton's cache from many processes first, since compiling takes most of the time
        with concurrent.futures.ProcessPoolExecutor(8, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(trial, *zip(*[(*group, change, False) for group in chosen for change in changes()])))
    with Path(output).open("w") as file:
        print(json.dumps(machine.environment(DEVICE)), file=file)
        for rule, case in chosen:
            rows = [trial(rule, case, change, timed) for change in changes()]
            print(*map(json.dumps, rows), sep="\n", file=file, flush=True)
            right = [row for row in rows if "error" not in row]
            line = f"{rule} {case}: {len(right)} of {len(rows)} trials are right"
            if timed and right:
                best = min(right, key=lambda row: row["us"])
                line += f"; the rule takes {rows[0].get('us')} us, and the best {best['us']} us with {best['tiling']}"
            print(line, flush=True)


if __name__ == "__main__":
    typer.run(main)
