"""The records of a row norm. The formula is

h = input_scale * dropout(input) + residual_scale * residual
n = (h - mean) * rstd
y = ((n * (weight_offset + weight) + bias) * (1 + scale) + shift) * gate_activation(gate)
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..family import Feature
from ..layouts import compute_dtype, is_channels_last, is_same_shape, promote_types
from .quantization import Quantization

T = TypeVar("T")  # a tensor, its layout, or whether it is wanted
if TYPE_CHECKING:
    Sizes = int | Sequence[int]
else:
    Sizes = int | list[int]  # TorchScript has no Sequence

RUN_TIME_NUMBERS = ("eps", "weight_offset", "residual_scale")
ADD_SETTINGS = ("dropout_p", "residual_scale", "residual_dtype")  # only the functions and modules that add have these
GATE_ACTIVATIONS = ("silu", "sigmoid")
PER_SAMPLE = ("scale", "shift", "input_scale")  # the ops take these with a row for each sample, or for each row
KERNEL_BLOCKS = (16, 32, 64, 128, 256, 512)  # the formula quantises blocks of other sizes


class RowTensors(NamedTuple):
    """The tensors of a call."""

    input: Tensor
    residual: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    gate: Tensor | None = None
    seed: Tensor | None = None  # the Philox key of the dropout mask
    input_scale: Tensor | None = None
    static_scale: Tensor | None = None  # the scale that `quantize` gave, which the settings then lack


class RowSettings(NamedTuple):
    """The other arguments, as the caller gave them. The fast path's key is made from these, and a module keeps them."""

    center: bool
    normalized_shape: Sizes
    eps: float | None
    dim: int | None = None
    round_to: torch.dtype | None = None
    weight_offset: float = 0.0
    out_dtype: torch.dtype | None = None
    dropout_p: float = 0.0
    residual_scale: float = 1.0
    residual_dtype: torch.dtype | None = None
    gate_activation: str = "silu"
    quantize: Quantization | None = None

    def sizes(self) -> tuple[int, ...]:
        shape = self.normalized_shape
        return tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)  # type: ignore[return-value]


# The caller may give any kind of number for these.
FLOAT_SETTINGS = tuple(name for name, kind in RowSettings.__annotations__.items() if kind is float)


class RowOptions(NamedTuple):
    """The settings with every default resolved, as the ops and the formula take them."""

    center: bool  # LayerNorm subtracts the mean; RMSNorm does not
    first: int  # dimensions first, ..., last - 1 are normalised
    last: int
    eps: float
    input_dtype: torch.dtype
    out_dtype: torch.dtype
    residual_dtype: torch.dtype | None = None  # of the residual that comes in
    sum_dtype: torch.dtype | None = None  # of h; None when there is no add step, and h is the input
    dropout_p: float = 0.0
    residual_scale: float = 1.0
    round_to: torch.dtype | None = None
    weight_offset: float = 0.0
    channels_last: bool = False  # the memory format of the results
    gate_activation: str | None = "silu"
    quantize_dtype: torch.dtype | None = None  # y is then quantised from `out_dtype`, which is the compute type
    block: int = 0  # the columns that share a scale; 0 for a whole row


class RowOutputs(NamedTuple, Generic[T]):
    """What the forward gives."""

    output: T | None = None  # y
    sum: T | None = None  # h
    mean: T | None = None
    rstd: T | None = None


class RowQuantizedOutputs(NamedTuple, Generic[T]):
    """What the forward gives if it quantises y. It then has no backward."""

    quantized: T | None = None
    quantized_scale: T | None = None  # unless there is a static scale
    sum: T | None = None


class RowBackwardInputs(NamedTuple):
    """The gradients of the results, and what the forward saved."""

    d_output: Tensor | None
    d_sum: Tensor | None
    input: Tensor  # h: what the forward normalised
    weight: Tensor | None
    bias: Tensor | None
    scale: Tensor | None
    shift: Tensor | None
    gate: Tensor | None
    seed: Tensor | None
    mean: Tensor | None
    rstd: Tensor | None
    input_scale: Tensor | None
    unscaled: Tensor | None  # the forward's input, if input_scale needs a gradient


class RowGradients(NamedTuple, Generic[T]):
    """What the backward gives."""

    d_input: T | None = None
    d_residual: T | None = None
    d_weight: T | None = None
    d_bias: T | None = None
    d_scale: T | None = None
    d_shift: T | None = None
    d_gate: T | None = None
    d_input_scale: T | None = None


def features(tensors: RowTensors, options: RowOptions) -> list[Feature]:
    """What a call asks for that not every back end fuses."""
    used: dict[Feature, bool] = {
        "dropout": options.dropout_p > 0,
        "scale": tensors.scale is not None,
        "shift": tensors.shift is not None,
        "gate": tensors.gate is not None,
        "input_scale": tensors.input_scale is not None,
        "quantize": options.quantize_dtype is not None,
    }
    return [feature for feature, is_used in used.items() if is_used]


def kernels_can_quantize(input: Tensor, options: RowOptions) -> bool:
    """The kernels quantise from float32, and cut into blocks only a row that is the input's last dimension."""
    cuts = options.block in KERNEL_BLOCKS and options.first == len(input.shape) - 1
    return input.dtype != torch.float64 and (options.block == 0 or cuts)


def is_modulated(tensors: RowTensors) -> bool:
    return tensors.scale is not None or tensors.shift is not None or tensors.gate is not None


def keep_scale(dropout_p: float) -> float:
    """What dropout multiplies the elements that it keeps by."""
    return 0.0 if dropout_p == 1.0 else 1.0 / (1.0 - dropout_p)


def drop_below(dropout_p: float) -> int:
    """Dropout drops an element whose 24 random bits are less than this."""
    return round(dropout_p * 2**24)


def sample_dims(shape: Sequence[int], full: Sequence[int], options: RowOptions) -> int | None:
    """How many leading batch dimensions a tensor of `shape` varies along, being constant along the rest.

    For an input of [batch, tokens, width], [batch, 1, width] gives 1. None if it broadcasts in some other way.
    """
    first, last = options.first, options.last
    padded = (1,) * (len(full) - len(shape)) + tuple(shape)
    if not is_same_shape(padded[first:last], full[first:last]):
        return None
    own, batch = padded[:first] + padded[last:], (*full[:first], *full[last:])
    for count in range(len(batch), -1, -1):
        if is_same_shape(own, (*batch[:count], *[1] * (len(batch) - count))):
            return count
    return None


def resolve_options(tensors: RowTensors, settings: RowSettings, rank: int) -> RowOptions:
    """Resolve the defaults of a row norm over `rank` dimensions. TorchScript compiles this too."""
    input, residual = tensors.input, tensors.residual
    dim, eps, round_to, quantize = settings.dim, settings.eps, settings.round_to, settings.quantize
    out_dtype, residual_dtype = settings.out_dtype, settings.residual_dtype
    first = input.dim() - rank
    if dim is not None:
        first = dim + input.dim() if dim < 0 else dim
    incoming: torch.dtype | None = None
    h_dtype = input.dtype
    if residual is not None:
        incoming = residual.dtype
        h_dtype = promote_types(input.dtype, residual.dtype)
    if residual_dtype is not None:
        h_dtype = residual_dtype
    sum_dtype: torch.dtype | None = None
    if residual is not None or tensors.input_scale is not None or settings.dropout_p > 0 or h_dtype != input.dtype:
        sum_dtype = h_dtype
    if eps is None:
        eps = 2.0**-52 if compute_dtype(h_dtype) in [torch.float64, torch.complex128] else 2.0**-23
    if round_to is not None and promote_types(round_to, compute_dtype(h_dtype)) == round_to:
        round_to = None
    quantize_dtype: torch.dtype | None = None
    block = 0
    if quantize is not None:
        quantize_dtype, out_dtype, columns = quantize.dtype, compute_dtype(h_dtype), quantize.block
        if columns is not None and (rank > 1 or columns < input.size(first)):
            block = columns
    return RowOptions(
        center=settings.center,
        first=first,
        last=first + rank,
        eps=eps,
        input_dtype=input.dtype,
        out_dtype=input.dtype if out_dtype is None else out_dtype,
        residual_dtype=incoming,
        sum_dtype=sum_dtype,
        dropout_p=settings.dropout_p,
        residual_scale=settings.residual_scale,
        round_to=round_to,
        weight_offset=settings.weight_offset,
        channels_last=first + rank < input.dim() and first == 1 and rank == 1 and is_channels_last(input),
        gate_activation=settings.gate_activation,
        quantize_dtype=quantize_dtype,
        block=block,
    )
