"""What `bench` and `check` run: each op as normops calls it and as eager torch writes it, and its inputs."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import functional
from ..families.formulas import in_format
from ..families.groups.formula import with_contiguous_gradient
from ..families.rows.quantization import RANGES, Quantization, Quantized

EPS = 1e-5
_BLOCK = 128  # columns that share a scale, as in DeepSeek-V3
CPU = torch.device("cpu")
Function = Callable[..., Any]


@dataclass(frozen=True)
class Op:
    about: str
    arguments: tuple[str, ...]  # after the input
    ours: Function
    stock: Function
    image: bool = False  # its input is [batch, channels, ...]
    pre_activation: Function | None = None  # `stock`, less its activation
    kinks: tuple[float, ...] = ()  # the values of that at which the derivative jumps
    unquantized: Function | None = None  # `stock`, less its quantisation. Such an op has no backward


def _llama(x: Tensor, weight: Tensor) -> Tensor:
    h = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def _stock_batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    residual: Tensor | None = None,
    *,
    training: bool,
) -> Tensor:
    y = F.batch_norm(x, mean, var, weight, bias, training, 0.1, EPS)
    return y if residual is None else y.add_(residual)


def _our_batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    residual: Tensor | None = None,
    *,
    training: bool,
    activation: str | None = None,
) -> Tensor:
    return functional.batch_norm(
        x, mean, var, weight, bias, training, 0.1, EPS, residual=residual, activation=activation
    )


def num_groups(channels: int) -> int:
    """32, as in diffusion models, or the most of those that divide the channels."""
    return math.gcd(channels, 32)


def _stock_group_norm(
    x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor | None = None, shift: Tensor | None = None
) -> Tensor:
    y = F.group_norm(x, num_groups(x.size(1)), weight, bias, EPS)
    return y if scale is None or shift is None else y * (1 + scale) + shift


def _our_group_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    activation: str | None = None,
) -> Tensor:
    groups = num_groups(x.size(1))
    return functional.group_norm(x, groups, weight, bias, EPS, scale=scale, shift=shift, activation=activation)


class _Activation(NamedTuple):
    title: str
    stock: Callable[[Tensor], Tensor]  # in place where models have it so
    kinks: tuple[float, ...] = ()


_ACTIVATIONS = {
    "relu": _Activation("ReLU", F.relu_, (0,)),
    "leaky_relu": _Activation("LeakyReLU", F.leaky_relu_, (0,)),
    "silu": _Activation("SiLU", F.silu),
    "hardswish": _Activation("Hardswish", F.hardswish, (-3, 3)),
}


def _then(norm: Op, name: str) -> Op:
    """A norm with an activation after it."""
    activation = _ACTIVATIONS[name]
    return dataclasses.replace(
        norm,
        about=f"{norm.about}, then {activation.title}",
        ours=lambda *tensors, **options: norm.ours(*tensors, **options, activation=name),
        stock=lambda *tensors, **options: activation.stock(norm.stock(*tensors, **options)),
        pre_activation=norm.stock,
        kinks=activation.kinks,
    )


def _stock_quantize(y: Tensor, quantize: Quantization) -> Quantized:
    (least, largest), scale, values = RANGES[quantize.dtype], quantize.scale, y.float()
    if quantize.block is not None:
        values = F.pad(values, (0, -y.size(-1) % quantize.block)) if y.size(-1) % quantize.block else values
        values = values.unflatten(-1, (-1, quantize.block))
    if not isinstance(scale, Tensor):
        scale = values.abs().amax(-1, keepdim=True).div_(largest).clamp_(min=1e-30)
    values = (values / scale).clamp_(least, largest)
    data = (values if quantize.dtype.is_floating_point else values.round_()).to(quantize.dtype)
    return Quantized(data.flatten(-2)[..., : y.size(-1)], scale[..., 0]) if quantize.block else Quantized(data, scale)


@functools.cache
def _static_scale(device: torch.device) -> Tensor:
    return torch.tensor(8 / 448, device=device)


def _quantizing(about: str, adds: bool, dtype: torch.dtype, block: int | None = None, static: bool = False) -> Op:
    """RMSNorm with quantised output, perhaps after a residual add."""

    def quantization(x: Tensor) -> Quantization:
        return Quantization(dtype, block, _static_scale(x.device) if static else None)

    def rms_norm(x: Tensor, w: Tensor) -> Tensor:
        return F.rms_norm(x, w.shape, w, EPS)

    if not adds:
        return Op(
            about,
            ("weight",),
            lambda x, w: functional.rms_norm(x, w.shape, w, EPS, quantize=quantization(x)),
            lambda x, w: _stock_quantize(rms_norm(x, w), quantization(x)),
            unquantized=rms_norm,
        )
    return Op(
        about,
        ("residual", "weight"),
        lambda x, r, w: functional.add_rms_norm(x, r, w.shape, w, EPS, quantize=quantization(x)),
        lambda x, r, w: (_stock_quantize(rms_norm(h := x + r, w), quantization(x)), h),
        unquantized=lambda x, r, w: (rms_norm(h := x + r, w), h),
    )


def _dequantized(result: Any) -> Any:
    """A call's results, with `data * scale` in place of a quantised y."""
    if not isinstance(result, Quantized):
        return tuple(map(_dequantized, result)) if isinstance(result, tuple) else result
    data, scale = result
    if scale.dim() and scale.size(-1) > 1:
        scale = scale.repeat_interleave(_BLOCK, -1)[..., : data.size(-1)]
    return data.float() * scale


_BATCH = ("weight", "bias", "running_mean", "running_var")
_BATCH_NORM = Op("BatchNorm", _BATCH, _our_batch_norm, _stock_batch_norm, image=True)
_BATCH_NORM_ADD = dataclasses.replace(_BATCH_NORM, about="BatchNorm, residual add", arguments=(*_BATCH, "residual"))
_GROUP_NORM = Op("GroupNorm", ("weight", "bias"), _our_group_norm, _stock_group_norm, image=True)
_ADAPTIVE_GROUP_NORM = dataclasses.replace(
    _GROUP_NORM, about="GroupNorm, a scale and shift for each sample", arguments=("weight", "bias", "scale", "shift")
)
_INSTANCE_NORM = Op(
    "InstanceNorm",
    ("weight", "bias"),
    lambda x, w, b, activation=None: functional.instance_norm(x, None, None, w, b, eps=EPS, activation=activation),
    lambda x, w, b: with_contiguous_gradient(F.instance_norm(x, None, None, w, b, eps=EPS)),
    image=True,
)
OPS = {
    "layer_norm": Op(
        "LayerNorm",
        ("weight", "bias"),
        lambda x, w, b: functional.layer_norm(x, w.shape, w, b, EPS),
        lambda x, w, b: F.layer_norm(x, w.shape, w, b, EPS),
    ),
    "rms_norm": Op(
        "RMSNorm",
        ("weight",),
        lambda x, w: functional.rms_norm(x, w.shape, w, EPS),
        lambda x, w: F.rms_norm(x, w.shape, w, EPS),
    ),
    "batch_norm": _BATCH_NORM,
    "group_norm": _GROUP_NORM,
    "instance_norm": _INSTANCE_NORM,
    "add_layer_norm": Op(
        "residual add, then LayerNorm",
        ("residual", "weight", "bias"),
        lambda x, r, w, b: functional.add_layer_norm(x, r, w.shape, w, b, EPS),
        lambda x, r, w, b: (F.layer_norm(h := x + r, w.shape, w, b, EPS), h),
    ),
    "add_rms_norm": Op(
        "residual add, then RMSNorm",
        ("residual", "weight"),
        lambda x, r, w: functional.add_rms_norm(x, r, w.shape, w, EPS),
        lambda x, r, w: (F.rms_norm(h := x + r, w.shape, w, EPS), h),
    ),
    "llama_rms_norm": Op(
        "RMSNorm that rounds before the weight, against Llama's eager code",
        ("weight",),
        lambda x, w: functional.rms_norm(x, w.shape, w, EPS, round_to=x.dtype),
        _llama,
    ),
    "gated_rms_norm": Op(
        "RMSNorm times silu(gate)",
        ("weight", "gate"),
        lambda x, w, gate: functional.rms_norm(x, w.shape, w, EPS, gate=gate),
        lambda x, w, gate: F.rms_norm(x, w.shape, w, EPS) * F.silu(gate),
    ),
    "adaptive_layer_norm": Op(
        "LayerNorm with a scale and shift for each sample",
        ("scale", "shift"),
        lambda x, scale, shift: functional.layer_norm(x, x.shape[-1:], eps=EPS, scale=scale, shift=shift),
        lambda x, scale, shift: F.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift,
    ),
    "sigmoid_gated_rms_norm": Op(
        "RMSNorm times sigmoid(gate)",
        ("weight", "gate"),
        lambda x, w, gate: functional.rms_norm(x, w.shape, w, EPS, gate=gate, gate_activation="sigmoid"),
        lambda x, w, gate: F.rms_norm(x, w.shape, w, EPS) * gate.sigmoid(),
    ),
    "gated_add_layer_norm": Op(
        "a diffusion transformer's gated residual add, then LayerNorm with a scale and shift for each sample",
        ("residual", "input_scale", "scale", "shift"),
        lambda x, r, gate, scale, shift: functional.add_layer_norm(
            x, r, x.shape[-1:], eps=EPS, input_scale=gate, scale=scale, shift=shift
        ),
        lambda x, r, gate, scale, shift: (
            F.layer_norm(h := gate * x + r, x.shape[-1:], eps=EPS) * (1 + scale) + shift,
            h,
        ),
    ),
    "rms_norm_int8": _quantizing("RMSNorm to int8, with a scale for each row", False, torch.int8),
    "rms_norm_float8_blocks": _quantizing(
        f"RMSNorm to float8, with a scale for each {_BLOCK} columns", False, torch.float8_e4m3fn, _BLOCK
    ),
    "add_rms_norm_float8": _quantizing(
        "residual add, then RMSNorm to float8, with a static scale", True, torch.float8_e4m3fn, static=True
    ),
    "channels_first_layer_norm": Op(
        "LayerNorm over dimension 1, against permute and F.layer_norm",
        ("weight", "bias"),
        lambda x, w, b: functional.layer_norm(x, w.shape, w, b, EPS, dim=1),
        lambda x, w, b: F.layer_norm(x.movedim(1, -1), w.shape, w, b, EPS).movedim(-1, 1),
        image=True,
    ),
    "batch_norm_relu": _then(_BATCH_NORM, "relu"),
    "batch_norm_add_relu": _then(_BATCH_NORM_ADD, "relu"),
    "batch_norm_silu": _then(_BATCH_NORM, "silu"),
    "batch_norm_hardswish": _then(_BATCH_NORM, "hardswish"),
    "group_norm_silu": _then(_GROUP_NORM, "silu"),
    "adaptive_group_norm_silu": _then(_ADAPTIVE_GROUP_NORM, "silu"),
    "instance_norm_leaky_relu": _then(_INSTANCE_NORM, "leaky_relu"),
}
PLAIN = ["layer_norm", "rms_norm", "batch_norm", "group_norm", "instance_norm"]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Case:
    op: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool = False
    passes: str = "train"  # forward and backward; "forward" alone; or "eval": BatchNorm on its running statistics
    device: torch.device = CPU

    def __post_init__(self) -> None:
        if self.quantizes and self.passes == "train":
            object.__setattr__(self, "passes", "forward")

    def __str__(self) -> str:
        return " ".join(filter(None, self.describe().values()))

    def describe(self) -> dict[str, str]:
        layout = ("channels-last" if self.channels_last else "channels-first") if OPS[self.op].image else ""
        shape = "x".join(map(str, self.shape))
        return {"op": self.op, "shape": shape, "dtype": dtype_name(self.dtype), "layout": layout, "pass": self.passes}

    @property
    def training(self) -> bool:
        return self.passes == "train"

    @property
    def quantizes(self) -> bool:
        return OPS[self.op].unquantized is not None

    @property
    def specification(self) -> Function:
        """What the results should be, once a quantised one is multiplied by its scale."""
        return self.bound(OPS[self.op].unquantized or OPS[self.op].stock)

    @property
    def bytes_moved(self) -> int:
        """Of the `streams`. A quantised y has one byte for each element."""
        return sum(map(sum, self.streams)) * self.size - self.quantizes * (self.size - math.prod(self.shape))

    @property
    def batched(self) -> bool:
        return "running_mean" in OPS[self.op].arguments

    @property
    def size(self) -> int:
        """Bytes of one full-size tensor."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def streams(self) -> list[tuple[int, int]]:
        """The fewest full-size tensors that each direction must read and write."""
        arguments = OPS[self.op].arguments
        if "gate" in arguments or (self.batched and "residual" in arguments):
            both = [(2, 1), (3 if "gate" in arguments else 2, 2)]
        elif "input_scale" in arguments:
            both = [(2, 2), (4, 2)]
        else:
            both = [(2, 2), (3, 1)] if "residual" in arguments else [(1, 1), (2, 1)]
        return both[: 1 + self.training]

    def bound(self, function: Function) -> Function:
        """An op's function, as one of its tensors alone."""
        return (lambda *tensors: function(*tensors, training=self.passes != "eval")) if self.batched else function

    def full(self) -> Tensor:
        return in_format(torch.randn(self.shape, dtype=self.dtype, device=self.device), self.channels_last)

    def inputs(self) -> list[Tensor]:
        """BatchNorm's vectors are float32, as they are under autocast. Other parameters have the input's dtype."""
        op, tensors = OPS[self.op], [self.full().add_(0.5).requires_grad_(self.training)]
        dtype = torch.promote_types(self.dtype, torch.float32) if self.batched else self.dtype
        for name in op.arguments:
            shape = [self.shape[1 if op.image else -1]]
            if name in ("scale", "shift") and op.image:
                shape = [*self.shape[:2], *[1] * (len(self.shape) - 2)]
            elif name in ("scale", "shift", "input_scale"):  # a 2-D input is one sample
                shape = [self.shape[0] if len(self.shape) > 2 else 1, *[1] * (len(self.shape) - 2), *shape]
            x = (
                self.full()
                if name in ("residual", "gate")
                else torch.rand(shape, dtype=dtype, device=self.device) + 0.5
            )
            tensors.append(x.requires_grad_(self.training and not name.startswith("running")))
        return tensors

    def gradients(self) -> list[Tensor]:
        return [self.full() for _ in range(self.streams[0][1])] if self.training else []


def step(function: Function, sets: list[list[Tensor]], gradients: list[list[Tensor]]) -> list[Tensor]:
    """All the forwards, and then all the backwards. Gives the outputs, and then the gradients."""
    results = [function(*tensors) for tensors in sets]
    outputs = [y for result in results for y in (result if isinstance(result, tuple) else (result,))]
    if not gradients[0]:
        return outputs
    wanted = [x for tensors in sets for x in tensors if x.requires_grad]
    return outputs + list(torch.autograd.grad(outputs, wanted, [grad for grads in gradients for grad in grads]))


def outcome(
    function: Function, inputs: list[Tensor], gradients: list[Tensor], dtype: torch.dtype | None = None
) -> list[Tensor]:
    """The outputs, gradients and running statistics of one call, on copies of the inputs."""
    copies = [x.detach().to(dtype or x.dtype, copy=True).requires_grad_(x.requires_grad) for x in inputs]
    own_gradients = [grad.to(dtype or grad.dtype, copy=True) for grad in gradients]
    results = step(lambda *tensors: _dequantized(function(*tensors)), [copies], [own_gradients])
    return [x.detach() for x in results] + [x for x in copies if x.dim() == 1 and not x.requires_grad]


def error(got: Tensor, exact: Tensor) -> float:
    """|got - exact| / |exact|. NaN if either holds one."""
    return ((got.to(exact.dtype) - exact).norm() / exact.norm().clamp(min=1e-30)).item()
