"""Each fused feature through each interface that users call, on a small and a large input.

    python bench/interfaces.py [--csv FILE]

A function, a module and a model after `fuse` are timed against the same maths in a torch.nn module. The compiled
module and the compiled fused model are timed against that module compiled. A step is the forward and the backward, or
the forward alone if it quantises.
"""

import argparse
import copy
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

import normops
from normops.benchmark import results, timing
from normops.benchmark.cases import EPS, OPS, Case
from normops.benchmark.contest import Row
from normops.cli import machine, parsing

DEVICE = parsing.device(None)
IMAGES, ROWS = [(2, 96, 10, 10), (6, 192, 38, 38)], [(2, 9, 640), (3, 300, 1536)]
INT8 = normops.Quantization(torch.int8)


class Calling(nn.Module):
    """A model that is one call of a function, on a norm and on the model's arguments."""

    def __init__(self, norm: nn.Module, function: Callable[..., object]) -> None:
        super().__init__()
        self.norm, self.function = norm, function

    def forward(self, *tensors: Tensor) -> object:
        return self.function(self.norm, *tensors)


class Feature(NamedTuple):
    """The two constructors take the number of channels. With no `stock` one, `fuse` does not reach the feature."""

    ours: Callable[[int], nn.Module]
    call: Callable[..., object]  # of our module, the input, and the op's tensors that are not the module's
    stock: Callable[[int], nn.Module] | None = None


FEATURES = {
    "group_norm_silu": Feature(
        lambda channels: normops.GroupNorm(32, channels),
        lambda norm, x: norm(x, activation="silu"),
        lambda channels: nn.Sequential(nn.GroupNorm(32, channels), nn.SiLU()),
    ),
    "instance_norm_leaky_relu": Feature(
        lambda channels: normops.InstanceNorm2d(channels, affine=True),
        lambda norm, x: norm(x, activation="leaky_relu"),
        lambda channels: nn.Sequential(nn.InstanceNorm2d(channels, affine=True), nn.LeakyReLU(inplace=True)),
    ),
    "batch_norm_hardswish": Feature(
        normops.BatchNorm2d,
        lambda norm, x: norm(x, activation="hardswish"),
        lambda channels: nn.Sequential(nn.BatchNorm2d(channels), nn.Hardswish()),
    ),
    "sigmoid_gated_rms_norm": Feature(
        lambda width: normops.RMSNorm(width, EPS, gate_activation="sigmoid"), lambda norm, x, gate: norm(x, gate=gate)
    ),
    "gated_add_layer_norm": Feature(
        lambda width: normops.AddLayerNorm(width, elementwise_affine=False),
        lambda norm, x, residual, gate, scale, shift: norm(x, residual, scale, shift, input_scale=gate),
    ),
    "rms_norm_int8": Feature(lambda width: normops.RMSNorm(width, EPS, quantize=INT8), lambda norm, x: norm(x)),
}


def models(case: Case, feature: Feature) -> dict[str, nn.Module]:
    op = OPS[case.op]
    channels = case.shape[1 if op.image else -1]
    ours = feature.ours(channels)
    found: dict[str, nn.Module] = {"module": Calling(ours, feature.call)}
    if feature.stock is None:
        found["stock"] = Calling(ours, lambda norm, x, *others: op.stock(x, *norm.parameters(), *others))
    else:
        found["stock"] = feature.stock(channels)
        found["fused"] = normops.fuse(copy.deepcopy(found["stock"]))
    return {name: model.to(DEVICE, torch.float32 if case.batched else case.dtype) for name, model in found.items()}


def step(function: Callable[..., object], tensors: list[Tensor], wanted: list[Tensor], gradients: list[Tensor]) -> None:
    outputs = function(*tensors)
    if gradients:
        torch.autograd.grad(outputs, wanted, gradients)  # type: ignore[call-overload]


def measure(case: Case, feature: Feature) -> Row:
    torch.compiler.reset()
    op, (x, *others), gradients = OPS[case.op], case.inputs(), case.gradients()
    passed = [x, *(t for name, t in zip(op.arguments, others) if not name.startswith(("weight", "bias", "running")))]
    learnt = [t for t in (x, *others) if t.requires_grad]
    walks = {"function": functools.partial(step, case.bound(op.ours), [x, *others], learnt, gradients)}
    for name, model in models(case, feature).items():
        wanted = [*passed, *model.parameters()]
        walks[name] = functools.partial(step, model, passed, wanted, gradients)
        compiled = torch.compile(model, fullgraph=True, dynamic=False)
        walks[f"compiled_{name}"] = functools.partial(step, compiled, passed, wanted, gradients)
    with torch.set_grad_enabled(case.training):
        times = dict(zip(walks, timing.wall_seconds(list(walks.values()), DEVICE, 0.25)))
    row: Row = case.describe() | {"stock_us": 1e6 * times["stock"], "compiled_stock_us": 1e6 * times["compiled_stock"]}
    for name in "function", "module", "fused", "compiled_module", "compiled_fused":
        row[name] = times["compiled_stock" if "compiled" in name else "stock"] / times[name] if name in times else None
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--csv", type=Path, help="write the rows here")
    arguments = parser.parse_args()
    timing.keep_freed_memory()
    rows = []
    for name, feature in FEATURES.items():
        for shape in IMAGES if OPS[name].image else ROWS:
            case = Case(name, shape, torch.bfloat16, device=DEVICE)
            rows.append(row := measure(case, feature))
            figures = [f"{key} {value:.2f}" for key, value in row.items() if isinstance(value, float)]
            print(f"{case!s:68}", *figures, sep="  ", flush=True)
    if arguments.csv:
        results.write_csv(arguments.csv, rows, machine.environment(DEVICE))


if __name__ == "__main__":
    main()
