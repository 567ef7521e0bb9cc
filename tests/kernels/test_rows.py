"""LayerNorm and RMSNorm, and each of their options, against the float64 formula."""

import pytest
import torch
import torch.nn.functional as F
from oracle import FLOATS, check_rows, randn, row_tensors

import normops
from normops.backends.plan import Plan

norms = pytest.mark.parametrize("center", [True, False], ids=["layer", "rms"])
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def affine(center):
    return ("weight", "bias") if center else ("weight",)


@norms
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "shape", [(1, 64), (5, 1), (7, 3), (300, 96), (3, 11, 768), (9, 4099), (3, 8192), (3, 16384), (3, 20001)], ids=str
)
def test_plain(backend, center, dtype, shape):
    check_rows(center, row_tensors(shape, *affine(center), dtype=dtype, device=backend.device), shape[-1:])


@norms
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_float32_parameters(backend, center, dtype):
    check_rows(
        center, row_tensors((40, 200), *affine(center), dtype=dtype, parameters=F32, device=backend.device), [200]
    )


@pytest.mark.parametrize("names", [(), ("weight",), ("bias",)], ids=str)
@pytest.mark.parametrize("width", [(4, 6), (3, 4, 6), (5, 3, 4, 6)], ids=str)
def test_several_dimensions_and_optional_parameters(backend, names, width):
    check_rows(True, row_tensors((5, 3, 4, 6), *names, width=width, device=backend.device), width)


OPTIONS = {
    "add": (["residual"], {}),
    "residual_scale": (["residual"], {"residual_scale": 1.7}),
    "residual_dtype": (["residual"], {"residual_dtype": F32}),
    "first_block": ([], {"residual_dtype": F32}),
    "dropout": (["residual"], {"dropout_p": 0.3}),
    "weight_offset": ([], {"weight_offset": 1.0}),
    "round_to": ([], {"round_to": F16}),
    "out_dtype": ([], {"out_dtype": F32}),
    "gate": (["gate"], {}),
    "per_row": (["scale", "shift"], {}),
    "all": (["residual", "scale", "shift", "gate"], {"dropout_p": 0.1, "residual_scale": 0.5, "weight_offset": 1.0}),
}


@norms
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize(
    ("shape", "dim"), [((3, 37, 72), 2), ((1, 3, 17000), 2), ((2, 24, 5, 8), 1), ((2, 1100, 7), 1)], ids=str
)
def test_option(backend, center, option, shape, dim):
    names, options = OPTIONS[option]
    tensors = row_tensors(shape, *affine(center), *names, dtype=F16, device=backend.device, width=[shape[dim]])
    check_rows(center, tensors, [shape[dim]], dim=dim, **options)


@norms
@pytest.mark.parametrize("names", [("scale", "shift"), ("scale",), ("shift",), ("scale", "shift", "gate")], ids=str)
@pytest.mark.parametrize(
    ("shape", "own", "dim"),
    [
        ((3, 150, 40), (3, 1, 40), 2),
        ((1, 300, 40), (1, 1, 40), 2),
        ((2, 3, 17000), (2, 1, 17000), 2),
        ((3, 7, 40), (40,), 2),
        ((3, 7, 40), (7, 40), 2),
        ((3, 7, 40), (3, 7, 1), 2),
        ((3, 12, 4, 6), (3, 12, 1, 1), 1),
        ((3, 12, 4, 6), (12, 1, 1), 1),
    ],
    ids=str,
)
def test_broadcast_modulation(backend, center, names, shape, own, dim):
    tensors = row_tensors(shape, *affine(center), device=backend.device, width=[shape[dim]])
    tensors |= {name: randn(*(shape if name == "gate" else own), device=backend.device) for name in names}
    check_rows(center, tensors, [shape[dim]], dim=dim)


def test_the_gradient_of_a_broadcast_is_summed_before_it_is_rounded(backend):
    x, gate = torch.ones(2, 1, dtype=F16, device=backend.device), randn(1, dtype=F16, device=backend.device)
    gate.detach().zero_()  # where silu has slope 1/2
    y = normops.rms_norm(x, [1], eps=0.0, gate=gate, out_dtype=F32)
    y.backward(torch.tensor([[1000.25], [-1000]], device=backend.device))
    assert gate.grad.item() == pytest.approx(0.125, abs=1e-3)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_channels_first_keeps_the_memory_format(backend, memory_format):
    tensors = row_tensors((2, 16, 5, 6), "weight", "bias", width=[16], device=backend.device)
    tensors["input"] = tensors["input"].contiguous(memory_format=memory_format)
    assert check_rows(True, tensors, [16], dim=1)["y"].is_contiguous(memory_format=memory_format)


def test_heads_of_a_packed_qkv(backend):
    tensors = row_tensors((2, 9, 3, 4, 32), "weight", device=backend.device)
    tensors["input"] = tensors["input"][:, :, 1]
    check_rows(False, tensors, [32])


@pytest.mark.parametrize("view", ["qkv", "channels_first", "chunked_modulation"])
def test_views_are_not_copied(kernels, view, monkeypatch):
    staged, stage = [], Plan.stage
    monkeypatch.setattr(Plan, "stage", lambda plan, name, *args: (staged.append(name), stage(plan, name, *args)))
    x, options = randn(2, 8, 3, 4, 32, device=kernels.device)[:, :, 1], {}
    if view == "channels_first":
        x, options = randn(2, 32, 4, 4, device=kernels.device), {"dim": 1}
    elif view == "chunked_modulation":
        x, options = x[:, :, 0], dict(zip(("scale", "shift"), randn(2, 1, 64, device=kernels.device).chunk(2, -1)))
    torch.autograd.grad(normops.rms_norm(x, [32], **options), x, torch.ones(x.shape, device=x.device))
    assert bool(staged) == (kernels.name == "cuda" and view == "channels_first")  # its kernels take rows only


def test_round_to_gives_llamas_bits(backend):
    x, weight = randn(64, 256, dtype=F16, device=backend.device), randn(256, dtype=F16, device=backend.device)
    llama = weight * F.rms_norm(x.float(), [256], eps=1e-6).to(F16)
    assert (normops.rms_norm(x, [256], weight, 1e-6, round_to=F16) == llama).float().mean() > 0.995
    assert (normops.rms_norm(x, [256], weight, 1e-6) == llama).float().mean() < 0.9


@pytest.mark.parametrize("p", [0.1, 0.5, 1.0])
def test_dropout_is_unbiased_and_fresh(backend, p):
    ones = torch.ones(256, 256, device=backend.device)
    first, second = (normops.add_rms_norm(ones, 0 * ones, [256], dropout_p=p)[1] for _ in range(2))
    dropped = (first == 0).float()
    assert dropped.mean().item() == pytest.approx(p, abs=0.01)
    if p < 1:
        torch.testing.assert_close(first[first != 0], torch.full_like(first[first != 0], 1 / (1 - p)))
        for other in (second == 0).float(), dropped.roll(1, 0), dropped.roll(1, 1), dropped.roll(4, 1):
            assert (dropped * other).mean().item() == pytest.approx(p * p, abs=0.01)


def test_no_residual_returns_the_input(backend):
    x = randn(4, 8, device=backend.device)
    y, h = normops.add_layer_norm(x, None, [8])
    assert h is x
    assert torch.equal(y, normops.layer_norm(x, [8]))


@norms
@pytest.mark.parametrize("width", [20, 64, 1000])
def test_a_row_does_not_depend_on_its_batch(kernels, center, width):
    norm = normops.layer_norm if center else normops.rms_norm
    x = randn(70, width, device=kernels.device, grad=False)
    whole = norm(x, [width])
    for part in slice(0, 1), slice(33, 34), slice(5, 40):
        assert torch.equal(norm(x[part], [width]), whole[part])


def test_the_same_input_gives_the_same_bits(kernels):
    tensors = row_tensors((700, 96), "weight", "bias", device=kernels.device)
    first, second = (check_rows(True, tensors, [96]) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be between 0 and 1, but is 1.5"),
        ({"weight_offset": 1.0}, ValueError, "there is no weight"),
        ({"round_to": torch.int8}, TypeError, "round_to must be"),
        ({"out_dtype": "bfloat16"}, TypeError, "out_dtype must be"),
        ({"residual_dtype": torch.int32}, TypeError, "residual_dtype must be"),
        ({"dim": 2}, IndexError, "dim=2 is out of range"),
        ({"dim": 0}, RuntimeError, "from dimension 0"),
        ({"scale": torch.ones(3, 8)}, RuntimeError, r"scale of shape \[3, 8\] does not broadcast"),
        ({"gate": torch.ones(2, 4, 8)}, RuntimeError, "gate of shape"),
        ({"shift": 1.0}, TypeError, "shift must be a Tensor, not float"),
        ({"residual": torch.ones(8)}, RuntimeError, "residual to be of same shape as input"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_senseless_options(options, error, message):
    with pytest.raises(error, match=message):
        normops.add_layer_norm(torch.ones(4, 8), normalized_shape=[8], **{"residual": None} | options)
