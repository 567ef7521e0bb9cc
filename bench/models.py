"""Whole models, stock, patched, fused, and fused under `recompute`: time for a step, activations and peak memory.

    python bench/models.py [NAME ...] [--compile] [--csv FILE]

The activations are the memory that a forward leaves allocated for its backward. On a GPU the models are full-size and
in bfloat16 (all but the language models under autocast). On a CPU they are small or get small input, and in
float32 unless the name says otherwise.
"""

import argparse
import contextlib
import copy
import functools
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity
from unet3d import UNet3D

import normops
from normops.benchmark import results, timing
from normops.benchmark.contest import Row
from normops.cli import machine, parsing

DEVICE = parsing.device(None)
GPU = DEVICE.type == "cuda"
FIRST, LAST = torch.contiguous_format, torch.channels_last
LIBRARIES = ("transformers", "timm", "diffusers")  # each is imported only for its own models, as that takes seconds


class Workload(NamedTuple):
    model: nn.Module
    inputs: tuple[Tensor, ...]
    training: bool = True


class Variant(NamedTuple):
    model: Callable[..., object]
    context: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


def on_images(model: nn.Module, shape: tuple[int, ...], layout: torch.memory_format, *others: Tensor) -> Workload:
    images = torch.randn(shape, device=DEVICE).contiguous(memory_format=layout)
    model = model.to(DEVICE, memory_format=layout)  # type: ignore[call-overload]
    return Workload(model, (images, *(each.to(DEVICE) for each in others)))


def vision(name: str, batch: int, size: int = 224, layout: torch.memory_format = FIRST) -> Workload:
    import timm

    return on_images(timm.create_model(name), (batch, 3, size, size), layout)


def language(kind: str, shape: tuple[int, int], **sizes: float) -> Workload:
    import transformers

    config = transformers.AutoConfig.for_model(kind, vocab_size=1000, use_cache=False, **sizes)
    model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16 if GPU else torch.float32)
    return Workload(model.to(DEVICE), (torch.randint(1000, shape, device=DEVICE),))


def decoder(kind: str, width: int, layers: int, heads: int, shape: tuple[int, int]) -> Workload:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    return language(kind, shape, num_attention_heads=heads, num_key_value_heads=heads // 2, **sizes)


def bert() -> Workload:
    return language("bert", (2, 128), num_hidden_layers=2, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)


def vae(width: int, batch: int, size: int, layout: torch.memory_format) -> Workload:
    """Stable Diffusion's, at a width of 128."""
    import diffusers

    model = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[width, 2 * width, 4 * width, 4 * width],
        layers_per_block=2,
    )
    return on_images(model, (batch, 3, size, size), layout)


def unet(width: int, batch: int, size: int, layout: torch.memory_format) -> Workload:
    """Stable Diffusion 1's, at a width of 320."""
    import diffusers

    widths = [width, 2 * width, 4 * width, 4 * width]
    model = diffusers.UNet2DConditionModel(block_out_channels=widths, cross_attention_dim=768)
    return on_images(model, (batch, 4, size, size), layout, torch.arange(batch), torch.randn(batch, 77, 768))


def unet3d(widths: list[int], batch: int, size: int, layout: torch.memory_format) -> Workload:
    return on_images(UNet3D(widths), (batch, 1, size, size, size), layout)


def in_bfloat16(work: Workload) -> Workload:
    return work._replace(model=work.model.bfloat16())


def inference(work: Workload) -> Workload:
    return work._replace(training=False)


WORKLOADS: dict[str, Callable[[], Workload]]
if GPU:
    WORKLOADS = {
        "qwen3-train": lambda: decoder("qwen3", 2048, 14, 16, (4, 2048)),
        "qwen3-one-token": lambda: inference(decoder("qwen3", 2048, 14, 16, (1, 1))),
        "resnet50-channels-last": lambda: vision("resnet50", 128, layout=LAST),
        "resnet50-channels-first": lambda: vision("resnet50", 128),
        "efficientnet-b0": lambda: vision("efficientnet_b0", 128, layout=LAST),
        "mobilenet-v2": lambda: vision("mobilenetv2_100", 128, layout=LAST),
        "convnext-t": lambda: vision("convnext_tiny", 128, layout=LAST),
        "vit-b": lambda: vision("vit_base_patch16_224", 128),
        "vae-channels-last": lambda: vae(128, 4, 256, LAST),
        "vae-channels-first": lambda: vae(128, 4, 256, FIRST),
        "unet-channels-last": lambda: unet(320, 4, 64, LAST),
        "unet3d-channels-last": lambda: unet3d([32, 64, 128, 256], 2, 128, torch.channels_last_3d),
    }
else:
    WORKLOADS = {
        "bert-train": bert,
        "qwen3-train": lambda: decoder("qwen3", 256, 4, 4, (2, 256)),  # in the proportions of Qwen3-0.6B
        "qwen3-train-bfloat16": lambda: in_bfloat16(decoder("qwen3", 256, 4, 4, (2, 256))),
        "llama-one-token": lambda: inference(decoder("llama", 256, 4, 2, (1, 1))),
        "resnet18-inference": lambda: inference(vision("resnet18", 1)),
        "resnet50-train": lambda: vision("resnet50", 4, 128),
        "efficientnet-b0-train": lambda: vision("efficientnet_b0", 8, layout=LAST),
        "mobilenet-v2-train": lambda: vision("mobilenetv2_100", 8, layout=LAST),
        "vit-ti-train": lambda: vision("vit_tiny_patch16_224", 3),
        "vae-train": lambda: vae(32, 1, 128, FIRST),
        "vae-train-channels-last": lambda: vae(32, 1, 128, LAST),
        "unet-train": lambda: unet(32, 1, 32, FIRST),
        "unet3d-train": lambda: unet3d([8, 16, 32], 2, 40, FIRST),
    }


def forward(variant: Variant, work: Workload) -> Tensor:
    """The loss."""
    autocast = torch.autocast("cuda", torch.bfloat16, GPU and work.inputs[0].is_floating_point())
    with torch.set_grad_enabled(work.training), autocast, variant.context():
        output = variant.model(*work.inputs)
    y = next(iter(output.values())) if isinstance(output, dict) else output
    assert isinstance(y, Tensor)
    return y.sum()


def step(variant: Variant, work: Workload) -> None:
    loss = forward(variant, work)
    if work.training:
        loss.backward()
        work.model.zero_grad()


def activation_bytes(variant: Variant, work: Workload) -> int:
    """What the allocator still holds after a forward. Saved-tensor hooks would not see through those of `recompute`."""
    if GPU:
        before = torch.cuda.memory_allocated(DEVICE)
        loss = forward(variant, work)
        return torch.cuda.memory_allocated(DEVICE) - before - loss.nbytes
    with torch.profiler.profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profile:
        loss = forward(variant, work)
    return sum(event.self_cpu_memory_usage for event in profile.events()) - loss.nbytes


def variants(work: Workload) -> dict[str, Variant]:
    # They share their parameters: where a copy happens to lie in memory moves a CPU's time by 4%.
    stock = work.model.train(work.training)
    patched, fused = (copy.deepcopy(stock, {id(x): x for x in stock.parameters()}) for _ in range(2))
    normops.patch(patched)
    found = {"stock": Variant(stock), "patched": Variant(patched), "fused": Variant(normops.fuse(fused))}
    return found | {"fused, recompute": Variant(fused, normops.recompute)} if work.training else found


class PreparedModel(NamedTuple):
    name: str
    work: Workload
    sides: dict[str, Variant]


def prepare_model(name: str, work: Workload, compiled: bool) -> PreparedModel:
    """Build a workload's variants and run a step of each, which compiles their kernels."""
    sides = variants(work)
    if compiled:
        sides = {label: sides[label]._replace(model=torch.compile(sides[label].model)) for label in ("stock", "fused")}
    for side in sides.values():
        step(side, work)
    return PreparedModel(name, work, sides)


def time_model(prepared: PreparedModel, seconds: float) -> list[Row]:
    """Return a row for each variant but the original."""
    name, work, sides = prepared
    steps = {label: functools.partial(step, side, work) for label, side in sides.items()}
    for run in steps.values():  # the allocator's cache may have been emptied since the first step
        run()
    step_times = timing.alternating_seconds(
        [functools.partial(steps.__getitem__, label) for label in steps], DEVICE, seconds, lambda fraction: None
    )
    rounds = [dict(zip(steps, times)) for times in zip(*step_times)]
    peaks = {label: timing.peak_bytes(run, DEVICE) for label, run in steps.items()}
    kept = {label: activation_bytes(side, work) if work.training else 0 for label, side in sides.items()}
    stock_ms = 1e3 * statistics.median(times["stock"] for times in rounds)
    rows: list[Row] = []
    for label in [label for label in sides if label != "stock"]:
        speedup = statistics.median(times["stock"] / times[label] for times in rounds)
        times = {"stock_ms": stock_ms, "normops_ms": stock_ms / speedup, "speedup": speedup}
        peak = {"stock_peak_mb": peaks["stock"] / 1e6, "normops_peak_mb": peaks[label] / 1e6}
        share = kept[label] / kept["stock"] if work.training else None
        activations = {"stock_activations_mb": kept["stock"] / 1e6, "activations_share": share}
        rows.append({"model": name, "variant": label, **times, **peak, **activations})
    return rows


def measure(name: str, compiled: bool, seconds: float) -> list[Row]:
    timing.keep_freed_memory()
    return time_model(prepare_model(name, WORKLOADS[name](), compiled), seconds)


def describe(row: Row) -> str:
    times = f"{row['stock_ms']:8.2f} -> {row['normops_ms']:8.2f} ms ({row['speedup']:.3f}x)"
    peak = f"peak {row['stock_peak_mb']:7.1f} -> {row['normops_peak_mb']:7.1f} MB"
    share = row["activations_share"]
    activations = "" if share is None else f"activations {share:.2f} of {row['stock_activations_mb']:.1f} MB"
    return f"{row['model']:24} {row['variant']:17} {times}  {peak}  {activations}".rstrip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--compile", action="store_true", help="compile the original and the fused model")
    parser.add_argument("--seconds", type=float, default=10, help="the least time spent on timing each model")
    parser.add_argument("--csv", type=Path, help="write the rows here")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - WORKLOADS.keys():
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(WORKLOADS)}")
    rows: list[Row] = []
    for name in arguments.names or WORKLOADS:
        # A process for each model: what earlier models leave behind moves a short step's speed-up by 5%.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            measured = pool.submit(measure, name, arguments.compile, arguments.seconds).result()
        print(*map(describe, measured), sep="\n", flush=True)
        rows += measured
    if arguments.csv:
        versions = {library: version(library) for library in LIBRARIES}
        results.write_csv(arguments.csv, rows, machine.environment(DEVICE) | versions | {"compiled": arguments.compile})


if __name__ == "__main__":
    main()
