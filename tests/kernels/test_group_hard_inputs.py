"""Inputs that have broken other GroupNorm and InstanceNorm kernels, and random ones."""

import contextlib
import math
import mmap

import pytest
import torch
from drawing import Draws, awkward, sizes
from hypothesis import given
from hypothesis import strategies as st
from oracle import ACTIVATIONS, check_groups, group_tensors, randn
from torch.testing import assert_close

import normops

AFFINE, RUNNING = ("weight", "bias"), ("running_mean", "running_var")
# Each has 3 or 10 channels in each of its 4 groups.
IMAGES = [((3, 12), False), ((2, 40, 5, 7), False), ((2, 40, 5, 7), True), ((2, 12, 80, 77), False)]
IMAGES += [((2, 12, 80, 77), True)]
images = pytest.mark.parametrize(("shape", "channels_last"), IMAGES, ids=str)


@images
def test_a_constant_group_gives_the_bias(backend, shape, channels_last):
    t = group_tensors(shape, *AFFINE, device=backend.device, channels_last=channels_last)
    t["input"].detach().fill_(1.2345e10)
    y = normops.group_norm(num_groups=4, **t).movedim(1, -1)
    assert torch.equal(y, t["bias"].expand_as(y))


@images
@pytest.mark.parametrize("place", [0, -1])
def test_an_outlier_in_a_group(backend, shape, channels_last, place):
    t = group_tensors(shape, *AFFINE, device=backend.device, channels_last=channels_last)
    t["input"].detach()[(place,) * len(shape)] = 1e15
    check_groups(t, 4)


@images
def test_a_large_mean_that_differs_between_groups(backend, shape, channels_last):
    t = group_tensors(shape, *AFFINE, device=backend.device, channels_last=channels_last)
    t["input"].detach().unflatten(1, (4, -1)).movedim(1, -1).add_(torch.tensor([4e4, 0, -1e3, 1]).to(backend.device))
    t["weight"].detach()[::2] = 0
    check_groups(t, 4, activation="silu")


@images
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_nan_stays_in_its_group(backend, shape, channels_last, poison):
    x = group_tensors(shape, device=backend.device, channels_last=channels_last)["input"]
    grad, results, size = torch.randn_like(x), [], shape[1] // 4
    for value in 1.0, poison:
        x.detach()[(1, size, *[0] * (len(shape) - 2))] = value
        y = normops.group_norm(x, 4, activation="silu")
        results.append(torch.stack([y.detach(), *torch.autograd.grad(y, x, grad)]))
    assert results[1][:, 1, size : 2 * size].isnan().all()
    for result in results:
        result[:, 1, size : 2 * size] = 0
    assert torch.equal(*results)


def test_float16_squares_do_not_overflow(backend):
    x = torch.tensor([1000, -1000], dtype=torch.float16, device=backend.device).repeat(2, 4, 2048)
    assert torch.equal(normops.group_norm(x, 2), x / 1000)


def test_a_bfloat16_bias_gradient_accumulates_in_float32(backend):
    t = group_tensors((64, 4, 8, 8), *AFFINE, dtype=torch.bfloat16, device=backend.device)
    normops.group_norm(num_groups=2, **t).backward(torch.ones_like(t["input"]))
    assert torch.equal(t["bias"].grad, torch.full_like(t["bias"], 4096))


@pytest.mark.parametrize(("shape", "groups"), [((70000, 2, 2), 1), ((1, 70000, 2), 70000)], ids=str)
def test_no_limit_of_grid_or_block(backend, shape, groups):
    if backend.simulated:
        pytest.skip("too slow without a GPU; every launch has a one-dimensional grid")
    check_groups(group_tensors(shape, *AFFINE, device=backend.device), groups)


def test_a_scale_whose_offsets_pass_2_to_the_31(kernels):
    size = 2**31 + 4096
    if kernels.device == "cuda":
        buffer = torch.empty(size, dtype=torch.float16, device="cuda")
    else:  # untouched pages cost nothing
        buffer = torch.frombuffer(mmap.mmap(-1, 2 * size), dtype=torch.float16)
    t = group_tensors((3, 8, 5), "scale", dtype=torch.float16, device=kernels.device)
    t["scale"] = buffer.as_strided((3, 8, 1), (2**30 + 64, 1, 1)).copy_(t["scale"].detach())
    check_groups(t, 2)


def test_a_channels_last_sample_of_more_than_2_to_the_31_elements(kernels):
    if kernels.device != "cuda" or kernels.name == "cuda":
        pytest.skip("it needs 20 GB, and minutes without a GPU")
    strip = torch.randn(1, 1, 1200, 128, dtype=torch.bfloat16, device="cuda")
    x, grad = (part.expand(1, 16128, 1200, 128).contiguous().permute(0, 3, 1, 2) for part in (strip, strip.cos()))
    results = []
    for input, d_output in (x, grad), (x[:, :, :1], grad[:, :, :1]):
        y = normops.group_norm(input := input.detach().requires_grad_(), 32, activation="silu")
        results.append([y[:, :, -1], torch.autograd.grad(y, input, d_output)[0][:, :, -1]])
    assert_close(*results, atol=1e-2, rtol=2e-2)


@pytest.mark.parametrize("how", ["transposed", "sliced", "expanded", "misaligned"])
@pytest.mark.parametrize("name", ["input", "weight", "scale", "running_mean", "gradient"])
def test_awkward_layouts(backend, how, name):
    if (how, name) == ("expanded", "running_mean"):
        how = "sliced"  # one element cannot hold each channel's statistic
    lay_out = {"lay_out": lambda grad: awkward(grad, how)} if name == "gradient" else {}
    instance = name == "running_mean"
    t = group_tensors((3, 8, 4, 4), *AFFINE, *(RUNNING if instance else ["scale"]), device=backend.device)
    if name in t:
        t[name] = awkward(t[name].detach(), how).requires_grad_(t[name].requires_grad)
    check_groups(t, None if instance else 2, **lay_out)


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_gradient_in_the_other_layout(backend, channels_last):
    other = torch.contiguous_format if channels_last else torch.channels_last
    t = group_tensors((4, 8, 4, 6), *AFFINE, device=backend.device, channels_last=channels_last)
    check_groups(t, 2, activation="silu", lay_out=lambda grad: grad.contiguous(memory_format=other))


def test_two_norms_share_one_gradient_and_their_results_may_be_overwritten(backend):
    a, b, grad = (randn(2, 4, 6, device=backend.device) for _ in range(3))
    kept = grad.clone()
    together = torch.autograd.grad(normops.group_norm(a, 2).add_(normops.group_norm(b, 2)), [a, b], grad)
    assert torch.equal(grad, kept)
    assert_close(together, tuple(torch.autograd.grad(normops.group_norm(x, 2), x, kept)[0] for x in (a, b)))


@given(data=st.data())
def test_random_cases(kernels, data):
    d = Draws(data, kernels.device)
    plane = d.draw(st.lists(sizes(24), max_size=2) | st.lists(st.integers(1, 5), min_size=3, max_size=3))
    instance = math.prod(plane) > 1 and d.maybe(3)
    groups = d.draw(sizes(24) if instance else st.integers(1, 6))
    channels = groups * (1 if instance else d.pick(1, 2, 3, 4, 8, 10, 17))
    shape, last = [d.draw(st.integers(1 if channels > groups or instance else 2, 4)), channels, *plane], d.maybe()
    t = {"input": d.tensor(shape, d.dtype, True, last)}
    for name in AFFINE:
        if not d.maybe(4):
            t[name] = d.tensor([channels], d.any_dtype())
    for name in () if instance else ("scale", "shift"):
        if d.maybe(3):
            t[name] = d.tensor([d.pick(shape[0], shape[0], 1), channels, *[1] * len(plane)], d.any_dtype())
    if instance and d.maybe():
        t |= {name: d.tensor([channels], d.any_dtype(), grad=False) for name in RUNNING}
    options = {"activation": d.pick(None, *ACTIVATIONS), "negative_slope": d.pick(0.01, 0.2, 0.0)}
    options |= {"momentum": d.pick(0.1, 1.0), "eps": d.pick(1e-5, 1e-2)}
    with d.fields.guarding() if d.maybe() else contextlib.nullcontext():
        check_groups(t, None if instance else groups, lay_out=lambda grad: d.laid_out(grad, last), **options)
    d.fields.check()
