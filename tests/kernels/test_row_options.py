"""`quantize`, `input_scale` and `gate_activation`, against the float64 formula."""

import math

import pytest
import torch
from error_bounds import Bounded
from oracle import FLOATS, check_rows, randn, row_tensors
from oracle.quantized import check_quantized, nearest, values_of

import normops
from normops import Quantization

norms = pytest.mark.parametrize("center", [True, False], ids=["layer", "rms"])
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2, INT8 = QUANTIZED = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8
quantized_dtypes = pytest.mark.parametrize("dtype", QUANTIZED, ids=str)
SCALINGS = ["row", "block", "static"]


def quantization(dtype, scaling, device, block=32):
    """The static scale makes the largest values saturate."""
    static = torch.tensor(2 / values_of(dtype)[-1].item(), device=device)
    return Quantization(dtype, block if scaling == "block" else None, static if scaling == "static" else None)


@norms
@pytest.mark.parametrize(
    ("shape", "own", "dim"),
    [
        ((3, 37, 72), (72,), 2),
        ((3, 37, 72), (3, 1, 72), 2),
        ((3, 37, 72), (3, 37, 72), 2),
        ((3, 7, 41), (3, 1, 1), 2),
        ((3, 7, 40), (), 2),
        ((3, 7, 40), (7, 40), 2),
        ((1, 300, 40), (1, 1, 40), 2),
        ((2, 2, 17000), (2, 1, 17000), 2),
        ((3, 12, 4, 6), (12, 1, 1), 1),
    ],
    ids=str,
)
def test_input_scale(backend, center, shape, own, dim):
    tensors = row_tensors(shape, "weight", "residual", dtype=BF16, device=backend.device, width=[shape[dim]])
    tensors["input_scale"] = randn(*own, dtype=BF16, device=backend.device)
    check_rows(center, tensors, [shape[dim]], dim=dim)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("own", [(3, 1, 40), (40,), (3, 21, 40)], ids=str)
def test_a_gated_add_with_modulation_and_dropout(backend, dtype, own):
    tensors = row_tensors((3, 21, 40), "residual", dtype=dtype, device=backend.device)
    tensors |= {name: randn(3, 1, 40, dtype=dtype, device=backend.device) for name in ("scale", "shift")}
    tensors["input_scale"] = randn(*own, dtype=dtype, device=backend.device)
    check_rows(True, tensors, [40], dropout_p=0.25, residual_scale=0.5)


@pytest.mark.parametrize("use", ["y", "h", "yh"])
@pytest.mark.parametrize("learning", ["input", "residual", "input_scale"])
def test_each_term_of_a_gated_add_can_be_the_only_one_that_learns(backend, learning, use):
    tensors = row_tensors((2, 9, 24), "residual", dtype=F16, device=backend.device)
    tensors["input_scale"] = randn(24, device=backend.device)
    check_rows(False, {name: x.requires_grad_(name == learning) for name, x in tensors.items()}, [24], use=use)


def test_input_scale_needs_no_residual(backend):
    check_rows(True, row_tensors((5, 24), "input_scale", dtype=BF16, device=backend.device), [24])


@norms
@pytest.mark.parametrize(("shape", "dim"), [((3, 37, 72), 2), ((1, 2, 17000), 2), ((2, 24, 5, 8), 1)], ids=str)
def test_a_sigmoid_gate(backend, center, shape, dim):
    tensors = row_tensors(shape, "weight", "gate", "shift", dtype=F16, device=backend.device, width=[shape[dim]])
    check_rows(center, tensors, [shape[dim]], dim=dim, gate_activation="sigmoid")


@quantized_dtypes
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("shape", [(7, 3), (2, 19, 72), (5, 768), (3, 4099), (2, 40000)], ids=str)
def test_quantize(backend, dtype, scaling, shape):
    tensors = row_tensors(shape, "weight", dtype=BF16, device=backend.device)
    check_rows(False, tensors, shape[-1:], quantize=quantization(dtype, scaling, backend.device))


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_quantize_with_every_other_option(backend, dtype, scaling):
    tensors = row_tensors((3, 9, 200), "weight", "bias", "residual", "gate", dtype=dtype, device=backend.device)
    tensors |= {
        name: randn(3, 1, 200, dtype=dtype, device=backend.device) for name in ("scale", "shift", "input_scale")
    }
    options = {"dropout_p": 0.1, "weight_offset": 1.0, "round_to": BF16, "gate_activation": "sigmoid"}
    check_rows(True, tensors, [200], quantize=quantization(E4M3, scaling, backend.device), **options)


@pytest.mark.parametrize("block", [1, 16, 24, 128, 512, 1100, 4096])
def test_blocks_of_any_size_are_the_slowest_dimension_of_the_scale(backend, block):
    tensors = row_tensors((2, 3, 1100), "weight", "residual", dtype=F16, parameters=F32, device=backend.device)
    scale = check_rows(False, tensors, [1100], quantize=Quantization(INT8, block))["y"].scale
    assert scale.movedim(-1, 0).is_contiguous()


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("view", ["packed", "channels_first", "channels_last", "two_dimensions"])
def test_quantize_any_layout(backend, view, scaling):
    x, width, dim = randn(2, 48, 3, 40, dtype=F16, device=backend.device), [48], 1
    if view == "packed":
        x, width, dim = x[:, :5, 1], [40], 2
    elif view == "two_dimensions":
        x, width, dim = x[:, :5], [3, 40], 2
    elif view == "channels_last":
        x = x.contiguous(memory_format=torch.channels_last)
    y = check_rows(True, {"input": x}, width, dim=dim, quantize=quantization(E5M2, scaling, backend.device))["y"]
    assert y.data.is_contiguous(memory_format=getattr(torch, view, torch.contiguous_format))


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("width", [777, 8191, 16383])
def test_a_quantised_layer_norm_of_hard_rows(backend, dtype, width):
    """A constant row gives the bias. The others have a large mean, or an outlier."""
    tensors = row_tensors((4, width), "weight", "bias", dtype=dtype, device=backend.device)
    x = tensors["input"].detach()
    x[0], x[1], x[2], x[3, 0] = 0, 65504 * 0.9993, x[2] + 100, 60000
    y = check_rows(True, tensors, [width], quantize=Quantization(INT8))["y"]
    assert torch.equal(y.data[1], y.data[0])


@pytest.mark.parametrize("fault", ["truncated", "rounded_twice", "scale_too_large", "scale_of_the_next_row"])
def test_the_oracle_rejects(fault):
    y, quantize = torch.randn(16, 256), Quantization(INT8)
    scale = y.abs().amax(1, keepdim=True) / 127

    def check(scale, rounding=torch.round):
        pair = normops.Quantized(rounding(y / scale).clamp(-128, 127).to(INT8), scale)
        check_quantized(pair, Bounded.exact(y, F32), quantize, [1])

    check(scale)
    faults = {
        "truncated": (scale, torch.trunc),
        "rounded_twice": (scale, lambda x: x.half().round()),
        "scale_too_large": (scale * 1.0001,),
        "scale_of_the_next_row": (scale.roll(1),),
    }
    with pytest.raises(AssertionError, match=r"a (datum|scale) is"):
        check(*faults[fault])


@quantized_dtypes
def test_values_round_to_nearest_even_and_saturate(backend, dtype):
    """A row of zeros gives the bias, so the bias is quantised: each value, each tie, and the floats around a tie."""
    values = values_of(dtype).float()
    ties = (values[1:] + values[:-1]) / 2
    beyond = torch.tensor([values[-1] * 1.01, values[-1] * 1.2, 1e6, 3e9, 3e38, math.inf, 1e-30])
    bias = torch.cat([values, ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1]), beyond, -beyond])
    down, up = (nearest(bias.double(), dtype, ties_up).to(dtype) for ties_up in (False, True))
    expected = torch.where(down.view(torch.uint8) % 2 == 0, down.float(), up.float())
    x = torch.zeros(2, len(bias), device=backend.device)
    y = normops.layer_norm(x, len(bias), bias=bias.to(x.device), quantize=Quantization(dtype, scale=1.0))
    assert torch.equal(y.data.float().cpu(), expected.expand(2, -1))


@quantized_dtypes
@pytest.mark.parametrize("block", [None, 16])
def test_zeros_get_a_positive_scale_and_a_nan_stays_in_its_row(backend, dtype, block):
    x = randn(4, 40, device=backend.device, grad=False)
    x[0], x[1, 7], x[2, 7] = 0, math.nan, math.inf
    data, scale = normops.rms_norm(x, 40, quantize=Quantization(dtype, block))
    assert not data[0].float().any()
    assert ((scale[[0, 3]] > 0) & scale[[0, 3]].isfinite()).all()
    assert scale[1].isnan().all()
    assert scale[2, 0].isnan()
    assert data[3].float().isfinite().all()
    data = normops.rms_norm(x, 40, quantize=Quantization(dtype, scale=0.5)).data[1].float()
    assert (data == 0 if dtype == INT8 else data.isnan()).all()
