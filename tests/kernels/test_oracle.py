"""The oracle itself. A stand-in takes the place of normops: right, it must pass, and with a known fault it must not."""

import functools
import math
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from error_bounds import Bounded, faults, half_ulp
from oracle import ACTIVATIONS, FLOATS, channel_tensors, check_channels, check_rows, row_tensors, same

import normops

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
NORMS = ["layer_norm", "rms_norm", "batch_norm"]
norms = pytest.mark.parametrize("norm", NORMS)
sixteen_bits = pytest.mark.parametrize("dtype", [BF16, F16], ids=str)


class Faults(NamedTuple):
    """How the stand-in departs from the formula. By default it does not."""

    unbiased: bool = False  # the variance is divided by count - 1
    uncentered: bool = False  # the variance is mean(x * x) - mean(x) ** 2
    rounds_xhat: bool = False  # xhat and its gradient are rounded to the input's dtype
    result: str = "y"  # the result that `spoil` changes, in the compute type, before it is rounded
    spoil: object = same


def stand_in(norm, fault, input, weight, bias=None, eps=1e-5, **ignored):
    """A norm of a matrix in the compute type, with autograd's gradients."""

    def widen(name, tensor):
        wide = tensor.to(torch.promote_types(tensor.dtype, F32), copy=True)
        if fault.result == f"d_{name}" and wide.requires_grad:
            wide.register_hook(fault.spoil)
        return wide

    x, dim = widen("input", input), 0 if norm == "batch_norm" else 1
    mean = 0 if norm == "rms_norm" else x.mean(dim, keepdim=True)
    squares = x * x - mean * mean if fault.uncentered else (x - mean).square()
    xhat = (x - mean) / (squares.sum(dim, keepdim=True) / (x.size(dim) - fault.unbiased) + eps).sqrt()
    y = (xhat.to(input.dtype) if fault.rounds_xhat else xhat) * widen("weight", weight)
    y = y if bias is None else y + widen("bias", bias)
    if fault.result == "y":
        y.detach().copy_(fault.spoil(y.detach()))
    return y.to(input.dtype)


def matrix(norm, dtype, groups=64, count=768, bias=True):
    """Arguments for `groups` rows or channels of `count` elements each."""
    shape = (count, groups) if norm == "batch_norm" else (groups, count)
    return row_tensors(shape, "weight", *["bias"] * (bias and norm != "rms_norm"), dtype=dtype)


def with_outliers(norm, dtype):
    """The first element of each row or channel is huge, so that its other outputs are tiny."""
    tensors = matrix(norm, dtype, bias=False)
    tensors["input"].detach().select(0 if norm == "batch_norm" else 1, 0).fill_(6e4 if dtype == F16 else 1e15)
    return tensors


@pytest.fixture
def check(monkeypatch):
    """Runs the oracle on the stand-in."""

    def check_stand_in(norm, tensors, **fault):
        monkeypatch.setattr(normops, norm, functools.partial(stand_in, norm, Faults(**fault)))
        if norm == "batch_norm":
            return check_channels(tensors)
        return check_rows(norm == "layer_norm", tensors, tensors["weight"].shape)

    return check_stand_in


def rejects(*results, reason="element"):
    """The oracle must fail, and give this reason for each of these results."""
    return pytest.raises(AssertionError, match="(?s)" + "".join(rf"(?=.*\b{name}: {reason})" for name in results))


@norms
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("arguments", [matrix, with_outliers])
def test_a_correct_result_passes(check, norm, dtype, arguments):
    assert {"y", "d_input", "d_weight"} <= check(norm, arguments(norm, dtype)).keys()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_formulas_agree_with_torch(monkeypatch, activation, training):
    def torchs(input, residual, activation, negative_slope, **arguments):
        z = F.batch_norm(input, **arguments) + residual
        if activation == "leaky_relu":
            return F.leaky_relu(z, negative_slope)
        return getattr(F, activation)(z) if activation else z

    monkeypatch.setattr(normops, "batch_norm", torchs)
    tensors = channel_tensors((4, 6, 5), "residual", dtype=F64)
    tensors["weight"].detach().mul_(4)  # past ReLU6's upper kink
    assert "d_input" in check_channels(tensors, training=training, activation=activation)


def keep_bits(x, bits, rounding):
    """x, with a significand of this many bits."""
    significand, exponent = x.frexp()
    return rounding(significand * 2**bits).ldexp(exponent - bits)


def precision(dtype):
    return 1 - round(math.log2(torch.finfo(dtype).eps))


@norms
@sixteen_bits
@pytest.mark.parametrize("result", ["y", "d_input", "d_weight"])
def test_truncation_fails(check, norm, dtype, result):
    with rejects(result):
        check(norm, matrix(norm, dtype), result=result, spoil=lambda x: keep_bits(x, precision(dtype), torch.trunc))


@norms
@sixteen_bits
def test_rounding_before_the_weight_fails(check, norm, dtype):
    with rejects("y", "d_input", "d_weight"):
        check(norm, matrix(norm, dtype), rounds_xhat=True)


@norms
@sixteen_bits
@pytest.mark.parametrize("result", ["y", "d_input"])
def test_rounding_twice_fails_even_through_three_more_bits(check, norm, dtype, result):
    with rejects(result):
        check(norm, matrix(norm, dtype), result=result, spoil=lambda x: keep_bits(x, precision(dtype) + 3, torch.round))


@norms
@sixteen_bits
@pytest.mark.parametrize("count", [768, 8192])
def test_an_unbiased_variance_fails(check, norm, dtype, count):
    with rejects("y", "d_input"):
        check(norm, matrix(norm, dtype, groups=8, count=count), unbiased=True)


@norms
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_zeros_beside_an_outlier_fail(check, norm, dtype):
    with rejects("y"):
        check(norm, with_outliers(norm, dtype), spoil=lambda y: y * (y.abs() > 1))


@norms
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_zero_gradients_beside_an_outlier_fail(check, norm, dtype):
    """One row or channel has an outlier, which makes its gradients far smaller than those of the others."""
    tensors = matrix(norm, dtype)
    tensors["input"].detach()[0, 0] = 1e15
    with rejects("d_input"):
        check(norm, tensors, result="d_input", spoil=lambda dx: dx * (dx.abs() > 1e-12))


@pytest.mark.parametrize("norm", ["layer_norm", "batch_norm"])
def test_a_large_mean_excuses_no_cancellation_in_the_variance(check, norm):
    tensors = matrix(norm, F32)
    tensors["input"].detach().add_(1000)
    check(norm, tensors)
    with rejects("y", "d_input"):
        check(norm, tensors, uncentered=True)


@pytest.mark.parametrize(("sign", "direction"), [(1, "away from"), (-1, "towards")])
def test_a_bias_fails_though_each_element_is_within_its_bound(check, sign, direction):
    tensors, factor = matrix("rms_norm", F32, groups=2048, count=32), 1 + sign * 5 * torch.finfo(F32).eps
    with rejects("y", reason=f"biased {direction} zero") as failure:
        check("rms_norm", tensors, spoil=lambda y: y * factor)
    assert "element" not in str(failure.value)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_one_element_that_is_not_finite_fails(poison):
    got = torch.tensor([1, poison, 1])
    assert next(faults(got, Bounded.exact(torch.ones(3), F32), groups=1)).startswith("element 1 ")


def test_an_overflow_is_right_only_past_the_largest_number():
    infinity = torch.tensor([math.inf], dtype=F16)
    for value, is_right in (65520.0, True), (65519.0, False), (-65520.0, False):
        assert any(faults(infinity, Bounded.exact(torch.tensor([value]), F16), groups=1)) != is_right


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_half_ulp_is_half_the_step_to_the_next_number(dtype):
    x = torch.tensor([0, torch.finfo(dtype).tiny / 4, 0.75, 1, 1.5, 1000], dtype=dtype)
    assert torch.equal(2 * half_ulp(x.double(), dtype), x.nextafter(x.new_tensor(math.inf)).double() - x.double())
