"""The standing suites behind docs/performance.md, run by the method of `normops bench`.

    python bench/norms.py SUITE [--peers torch.compile,...] [--seed N] [--csv FILE] [--json FILE] [--plot FILE]

`plain`, `fused` and `eval` (BatchNorm on its running statistics) are fixed lists for the best device present.
`fresh` draws shapes from real models' sizes, so that each seed tests the rules on cases that nobody tuned for.
`unets` is GroupNorm with SiLU, in training, on the shapes of Stable Diffusion's UNet and VAE and of a 3-D UNet.
`small` is the host's cost, through functions and modules. `scale` runs each norm at a size and at ten times that size.
"""

import argparse
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from normops.benchmark import peers, results, timing
from normops.benchmark.cases import OPS, PLAIN, Case
from normops.benchmark.contest import contest
from normops.cli import machine, parsing

DEVICE = parsing.device(None)
GPU = DEVICE.type == "cuda"
FUSED = [op for op in OPS if op not in PLAIN]
WIDTHS = [64, 80, 96, 128, 192, 384, 512, 640, 1024, 1152, 1280, 1536, 2048, 2560, 3072, 3584, 5120, 7168, 12288, 16384]
CHANNELS = [16, 24, 32, 40, 72, 96, 112, 144, 192, 240, 320, 384, 672, 960, 1280, 2048]
UNET_IMAGES = [(2, 320, 64, 64), (2, 640, 32, 32), (2, 1920, 32, 32), (2, 1280, 16, 16), (2, 2560, 8, 8)]
VAE_IMAGES = [(1, 128, 512, 512), (1, 256, 128, 128), (1, 512, 64, 64)]
VOLUMES = [(2, 32, 64, 64, 64), (2, 128, 16, 16, 16), (2, 320, 4, 4, 4)]
PASSES = ["forward", "train"]

Shapes = Sequence[tuple[int, ...]]

if GPU:
    ROWS: Shapes = [(1, 4096), (64, 4096), (2048, 768), (16384, 768), (4096, 4096), (32768, 4096), (8192, 5120)]
    ROWS = [*ROWS, (8192, 8192), (4096, 16384), (512, 131072), (524288, 128), (401408, 96), (8192, 4099)]
    IMAGES: Shapes = [(128, 64, 112, 112), (128, 256, 56, 56), (128, 128, 28, 28), (128, 1024, 14, 14)]
    IMAGES = [*IMAGES, (128, 512, 7, 7), (8, 256, 14, 14)]
    FUSED_ROWS: Shapes = [(1, 64, 4096), (16, 1024, 768), (8, 4096, 4096), (4, 2048, 8192)]
    FUSED_IMAGES = IMAGES[:4]
    DTYPES = [torch.bfloat16]
else:
    ROWS = [(1, 4096), (128, 768), (2048, 768), (1024, 4096), (32768, 64)]
    IMAGES = FUSED_IMAGES = [(32, 64, 28, 28), (32, 512, 7, 7)]
    FUSED_ROWS = [(1, 128, 768), (4, 256, 4096)]
    DTYPES = [torch.float32, torch.bfloat16]


def grid(
    ops: Sequence[str],
    rows: Shapes,
    images: Shapes,
    dtypes: Sequence[torch.dtype] = DTYPES,
    passes: Sequence[str] = PASSES,
) -> Iterator[Case]:
    for op in ops:
        layouts = [False, True] if OPS[op].image else [False]
        for shape, *rest in itertools.product(images if OPS[op].image else rows, dtypes, layouts, passes):
            yield Case(op, shape, *rest, DEVICE)  # type: ignore[arg-type, call-arg]


def fresh(seed: int) -> Iterator[Case]:
    """Eight cases of each plain norm and two of each fused form, for each pass."""
    draw, most = random.Random(seed), 2**27 if GPU else 2**22
    for op in PLAIN * 8 + FUSED * 2:
        shape: tuple[int, ...] = (most, 2)
        while math.prod(shape) > most:
            batch = round(2 ** draw.uniform(0, 8))
            if OPS[op].image:
                shape = (batch, draw.choice(CHANNELS), *[draw.choice([7, 10, 14, 19, 28, 38, 56, 75, 112])] * 2)
            else:
                shape = (batch, draw.choice([1, 1, 77, 197, 257, 512, 1500, 4096]), draw.choice(WIDTHS))
        dtype = draw.choice([torch.float32, torch.bfloat16, torch.float16])
        channels_last = OPS[op].image and draw.random() < 0.5
        yield from (Case(op, shape, dtype, channels_last, passes, DEVICE) for passes in PASSES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=["plain", "fused", "eval", "fresh", "small", "scale", "unets"])
    parser.add_argument("--peers", default=",".join(peers.default(DEVICE)))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sets", type=int, help="sets of inputs to walk; by default enough to fill 200 MB")
    parser.add_argument("--seconds", type=float, default=0.25, help="time spent on each contestant in each case")
    parser.add_argument("--only", default="", help="run the cases whose description holds this text")
    parser.add_argument("--csv", type=Path)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    names = ["normops", "torch", *parsing.choices([arguments.peers], parsing.PEERS, "--peers")]
    cases = {
        "plain": grid(PLAIN, ROWS, IMAGES),
        "fused": grid(FUSED, FUSED_ROWS, FUSED_IMAGES),
        "eval": grid([op for op in OPS if op.startswith("batch")], [], IMAGES, passes=["eval"]),
        "unets": grid(["group_norm_silu"], [], [*UNET_IMAGES, *VAE_IMAGES, *VOLUMES], passes=["train"]),
        "fresh": fresh(arguments.seed),
        "small": grid(PLAIN, [(1, 4096), (64, 1024)], [(2, 64, 8, 8)]),
        "scale": grid(
            PLAIN,
            [(2048, 4096), (20480, 4096), (2048, 40960)],
            [(32, 64, 56, 56), (320, 64, 56, 56)],
            DTYPES[-1:],
            ["train"],
        ),
    }[arguments.suite]
    if arguments.suite == "small":
        names += ["normops.module", "torch.nn"]

    timing.keep_freed_memory()
    rows = [
        row
        for case in dict.fromkeys(cases)  # a quantising op has one pass
        if arguments.only in str(case)
        for row in contest(case, [*dict.fromkeys(names)], arguments.seconds, arguments.sets)
    ]
    environment = machine.environment(DEVICE) | {
        "suite": arguments.suite,
        "seed": arguments.seed,
        "sets": arguments.sets or "200 MB",
    }
    machine.console().print(results.table(rows, environment["hardware"], GPU), results.summary(rows))
    if arguments.csv:
        results.write_csv(arguments.csv, rows, environment)
    if arguments.json:
        results.write_json(arguments.json, rows, environment)
    if arguments.plot:
        results.write_plot(arguments.plot, rows, environment)


if __name__ == "__main__":
    main()
