"""Calls that, between them, launch every Triton kernel with every option. Each checks itself against the oracle.

A case costs about two seconds, most of it compiling, so each combines several options. To cover a new kernel or
option, add a line to `CASES`.
"""

import ast
import contextlib
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from oracle import (
    channel_tensors,
    check_channels,
    check_groups,
    check_rows,
    group_tensors,
    randn,
    row_tensors,
)

import normops
from normops import Quantization
from normops.dispatch import groups as group_dispatch
from normops.families import collectives
from normops.families.rows.declaration import PER_SAMPLE

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


class Rows(NamedTuple):
    """LayerNorm ("layer") or RMSNorm ("rms") of one dimension."""

    norm: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    tensors: str = ""  # the names of the arguments besides the input
    options: dict | None = None
    per_sample: bool = False  # whether scale, shift and input_scale are shared by the rows of a sample

    def arguments(self):
        return {*self.tensors.split(), *(self.options or {})}

    def check(self, device):
        options, names = self.options or {}, self.tensors.split()
        dim = options.get("dim", -1) % len(self.shape)
        width = [self.shape[dim]]
        tensors = row_tensors(self.shape, *names, dtype=self.dtype, width=width, device=device)
        if self.per_sample:
            shape = [size if index in (0, dim) else 1 for index, size in enumerate(self.shape)]
            tensors |= {name: randn(*shape, dtype=self.dtype, device=device) for name in names if name in PER_SAMPLE}
        check_rows(self.norm == "layer", tensors, width, **options)


class Channels(NamedTuple):
    """BatchNorm, channels-"first" or channels-"last"."""

    layout: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    activation: str | None = None
    residual: bool = False
    training: bool = True
    frozen: bool = False  # the weight takes no gradient
    bare: bool = False  # no weight, bias or running statistics
    cumulative: bool = False  # momentum=None, with num_batches_tracked
    synchronised: bool = False  # with a process_group
    negative_slope: float | None = None

    def arguments(self):
        given = {"residual": self.residual, "num_batches_tracked": self.cumulative, "process_group": self.synchronised}
        given["negative_slope"] = self.negative_slope is not None
        return {"activation", *(name for name, is_given in given.items() if is_given)}

    def check(self, device):
        names, parameters = ["residual"] * self.residual, F32 if self.dtype == BF16 else self.dtype
        layout = {"device": device, "channels_last": self.layout == "last"}
        tensors = channel_tensors(self.shape, *names, dtype=self.dtype, parameters=parameters, **layout)
        tensors["weight"].detach().mul_(4)  # past ReLU6's upper kink
        tensors["weight"].requires_grad_(not self.frozen)
        if self.bare:
            tensors = {name: tensors[name] for name in ("input", *names)}
        with contextlib.ExitStack() as stack:
            if self.cumulative:
                stack.enter_context(as_the_fourth_batch(device))
            if self.synchronised:
                stack.enter_context(beside_an_empty_rank())
            slope = {} if self.negative_slope is None else {"negative_slope": self.negative_slope}
            check_channels(tensors, training=self.training, activation=self.activation, momentum=0.25, **slope)


class Groups(NamedTuple):
    """GroupNorm, or InstanceNorm if `groups` is None, channels-"first" or channels-"last"."""

    layout: str
    shape: tuple[int, ...]
    groups: int | None
    dtype: torch.dtype
    tensors: str = ""  # the names of the arguments besides the input
    options: dict | None = None
    autocast: bool = False  # the result is float32

    def arguments(self):
        return {*self.tensors.split(), *(self.options or {})}

    def check(self, device):
        dtypes = {"dtype": self.dtype, "parameters": F32 if self.autocast else self.dtype}
        layout = {"device": device, "channels_last": self.layout == "last"}
        tensors = group_tensors(self.shape, *self.tensors.split(), **dtypes, **layout)
        with (
            mock.patch.object(group_dispatch, "_AUTOCAST_TO_FLOAT32", (device,)),
            torch.autocast(device, self.dtype) if self.autocast else contextlib.nullcontext(),
        ):
            check_groups(tensors, self.groups, out_dtype=F32 if self.autocast else None, **self.options or {})


def overriding(**arguments):
    """The oracle's calls of `batch_norm` get these arguments, which it has no formula for."""
    batch_norm = normops.batch_norm
    return mock.patch.object(normops, "batch_norm", lambda **given: batch_norm(**given | arguments))


@contextlib.contextmanager
def as_the_fourth_batch(device):
    """The cumulative average then moves as a momentum of a quarter does."""
    batches = torch.tensor(3, device=device)
    with overriding(momentum=None, num_batches_tracked=batches):
        yield
    assert batches == 4


@contextlib.contextmanager
def beside_an_empty_rank():
    """A stand-in for a group of two, whose other rank has no input and so changes no result."""
    with (
        overriding(process_group="two ranks"),
        mock.patch.object(torch.distributed, "get_world_size", lambda group: 2),
        mock.patch.object(collectives, "gather", lambda own, group: torch.stack([torch.zeros_like(own), own])),
        mock.patch.object(collectives, "total", lambda own, group: own),
    ):
        yield


DROPOUT = {"dropout_p": 0.2, "residual_scale": 0.5}
EVERY_TENSOR = "weight bias residual scale shift gate input_scale"
MODULATED, RUNNING = "weight bias scale shift", "weight bias running_mean running_var"
SILU, LEAKY = {"activation": "silu"}, {"activation": "leaky_relu", "negative_slope": 0.2}
E4M3, E5M2, INT8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8
CASES = [
    # Plain rows: narrow, not a power of two, odd, and too long for one tile. The row counts leave a ragged last tile.
    Rows("layer", (7, 3), F32, "weight bias"),
    Rows("rms", (517, 64), BF16, "weight"),
    Rows("layer", (301, 80), F16),
    Rows("layer", (3, 43, 768), BF16, "weight bias"),
    Rows("rms", (37, 1152), F32, "weight"),
    Rows("layer", (21, 200), F64, "weight bias"),
    Rows("rms", (13, 4096), BF16, "weight", {"round_to": BF16}),
    Rows("layer", (9, 4099), F16, "weight bias"),
    Rows("layer", (11, 7168), BF16, "weight bias", {"out_dtype": F32}),
    Rows("rms", (7, 16384), BF16, "weight"),
    Rows("layer", (5, 20001), F32, "weight bias"),
    # Rows with fused steps.
    Rows("layer", (133, 384), BF16, "weight bias residual"),
    Rows("rms", (19, 3584), BF16, "weight residual", {"residual_dtype": F32}),
    Rows("rms", (45, 256), F16, "weight", {"residual_dtype": F32, "round_to": F16}),
    Rows("layer", (67, 640), BF16, "weight bias residual", DROPOUT),
    Rows("rms", (150, 192), BF16, "weight gate", {"weight_offset": 1.0}),
    Rows("layer", (3, 41, 1152), BF16, "scale shift", per_sample=True),
    Rows("layer", (3, 37, 72), F16, EVERY_TENSOR, DROPOUT | {"weight_offset": 1.0, "gate_activation": "sigmoid"}),
    Rows("layer", (2, 9, 96), F64, EVERY_TENSOR, DROPOUT, per_sample=True),
    Rows("rms", (2, 3, 17000), F16, "weight residual scale shift gate", DROPOUT, per_sample=True),
    Rows("layer", (3, 41, 384), BF16, "residual input_scale scale shift", per_sample=True),
    # Quantised rows. The static scale makes the largest values saturate.
    Rows("rms", (37, 768), BF16, "weight residual", {"quantize": Quantization(E4M3)}),
    Rows("layer", (21, 1096), BF16, "weight bias", {"quantize": Quantization(INT8, block=128)}),
    Rows("layer", (19, 203), F32, "weight gate", {"quantize": Quantization(E5M2, scale=2 / 57344)}),
    Rows("layer", (3, 17000), F16, "", {"quantize": Quantization(INT8)}),
    # Channels-first rows.
    Rows("layer", (3, 96, 12, 12), BF16, "weight bias", {"dim": 1}),
    Rows("rms", (2, 24, 5, 7), F32, "weight residual scale shift", {"dim": 1} | DROPOUT, per_sample=True),
    Rows("layer", (2, 1100, 40), BF16, "weight bias", {"dim": 1}),
    Rows("layer", (3, 640, 7, 7), BF16, "weight bias", {"dim": 1}),
    Rows("layer", (1, 2300, 24), F16, "weight bias", {"dim": 1}),
    # BatchNorm on input so small that a tile holds whole channels.
    Channels("first", (4, 6, 8, 8), BF16, "relu", residual=True),
    Channels("first", (6, 5, 7), F64, "gelu", cumulative=True),
    Channels("last", (4, 16, 5, 5), BF16, "relu", residual=True),
    Channels("last", (37, 24), F32, "relu6", bare=True),
    # BatchNorm as reduce, merge and apply: large planes, odd planes, small planes, and channels-last.
    Channels("first", (6, 3, 56, 56), BF16),
    Channels("first", (12, 3, 28, 28), BF16, "relu", residual=True),
    Channels("first", (3, 3, 37, 41), F32, "silu", residual=True, cumulative=True),
    Channels("first", (45, 8, 7, 7), BF16, "relu", residual=True),
    Channels("first", (48, 6, 14, 14), F16, "leaky_relu", negative_slope=0.2),
    Channels("last", (12, 64, 14, 14), BF16),
    Channels("last", (48, 128, 7, 7), BF16, "relu", residual=True),
    Channels("last", (5, 70, 22, 21), F32, "gelu", bare=True),
    Channels("last", (2100, 16), F64, "relu"),
    # Large planes off the 16-byte grid, channels that fill no tile, and a channel that takes several pieces.
    Channels("first", (9, 8, 33, 33), BF16, "silu", residual=True),
    Channels("first", (20, 4, 38, 38), F16, "hardswish"),
    Channels("last", (16, 24, 14, 14), BF16, "relu", residual=True),
    Channels("first", (21, 3, 16, 16), BF16, "relu", residual=True),
    # BatchNorm in evaluation, and across ranks.
    Channels("first", (3, 5, 24, 24), BF16, "relu", residual=True, training=False),
    Channels("last", (5, 24, 22, 21), F16, "silu", training=False),
    Channels("first", (9, 5, 7, 7), BF16, "relu", residual=True, training=False, frozen=True),
    Channels("last", (4, 16, 5, 5), F32, "relu", synchronised=True),
    # GroupNorm where a tile holds whole groups: padded ones, ones within a load, single channels, and 2-D input.
    Groups("last", (3, 40, 7, 7), 4, BF16, MODULATED, SILU),
    Groups("last", (2, 24, 8, 8), 6, F16, "weight bias", {"activation": "hardswish"}),
    Groups("first", (3, 5, 4, 4, 4), None, F32, RUNNING, LEAKY),
    Groups("first", (70, 12), 4, F64, "weight"),
    # GroupNorm as reduce, merge and apply. With 24 channels, eight positions are seen as one.
    Groups("last", (2, 24, 40, 40), 2, BF16, MODULATED, SILU, autocast=True),
    Groups("first", (2, 10, 34, 36), 2, BF16, "weight bias", SILU),
]


def find_kernel_names():
    """Return the names of the back end's `@triton.jit` functions that none of them calls."""
    directory = Path(normops.__file__).parent / "backends" / "triton"
    nodes = [node for path in directory.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    kernels = [node for node in functions if any("jit" in ast.unparse(mark) for mark in node.decorator_list)]
    calls = [node for kernel in kernels for node in ast.walk(kernel) if isinstance(node, ast.Call)]
    called = {ast.unparse(part).rpartition(".")[2] for call in calls for part in (call.func, *call.args)}
    return {kernel.name for kernel in kernels} - called
