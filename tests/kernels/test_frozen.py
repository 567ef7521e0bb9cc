"""BatchNorm in evaluation with a weight that takes no gradient: its backward needs no input, so none is kept."""

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from oracle import channel_tensors, check_channels, randn
from torch._inductor.compile_fx import compile_fx
from torch.autograd import gradgradcheck
from torch.testing import assert_close

import normops
from normops.backends import choice
from normops.benchmark.timing import saved_bytes

# Planes and rows of channels that fill whole bytes of ReLU's mask, and ones that do not.
LAYOUTS = [((4, 8, 8, 8), False), ((9, 5, 7, 7), False), ((2, 3, 37, 41), False), ((3, 21, 5, 3), True)]
FUSIONS = {"plain": ((), None), "add": (("residual",), None), "relu": ((), "relu"), "add_relu": (("residual",), "relu")}
layouts = pytest.mark.parametrize(("shape", "channels_last"), LAYOUTS, ids=str)
fusions = pytest.mark.parametrize(("names", "activation"), FUSIONS.values(), ids=FUSIONS)
VECTORS = 16  # more than the values that any back end keeps for each channel


def frozen_tensors(shape, *names, **options):
    tensors = channel_tensors(shape, *names, **options)
    tensors["weight"].requires_grad_(False)
    return tensors


def stock(input, residual=0, activation=None, **vectors):
    """A frozen BatchNorm as detection libraries write it."""
    mean, var, weight, bias = (
        vectors[name].to(input.dtype)[:, None, None] for name in ("running_mean", "running_var", "weight", "bias")
    )
    gain = weight * (var + 1e-5).rsqrt()
    z = input * gain + (bias - mean * gain) + residual
    return z if activation is None else F.relu(z)


@layouts
@fusions
def test_gradients(backend, shape, channels_last, names, activation):
    tensors = frozen_tensors(shape, *names, device=backend.device, channels_last=channels_last)
    assert "d_bias" in check_channels(tensors, training=False, activation=activation)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_a_mask_that_ends_within_a_byte(kernels, dtype):
    for length in 3, 9, 13, 21:
        tensors = frozen_tensors((3, 3, length), dtype=dtype, device=kernels.device)
        check_channels(tensors, training=False, activation="relu")


def test_a_strided_gradient_and_a_wider_residual(kernels):
    tensors = frozen_tensors((3, 4, 5, 5), dtype=torch.float16, device=kernels.device)
    tensors["residual"] = randn(3, 4, 5, 5, device=kernels.device)
    check_channels(tensors, training=False, activation="relu", lay_out=lambda grad: grad.mT.contiguous().mT)


def test_threads_share_no_byte_of_the_mask(planned):
    before = torch.get_num_threads()
    torch.set_num_threads(5)
    try:
        check_channels(frozen_tensors((3, 37, 29, 31)), training=False, activation="relu")
    finally:
        torch.set_num_threads(before)
    assert set(planned) == {("channel_forward", "cpu"), ("channel_backward", "cpu")}


@layouts
@fusions
def test_a_kernel_keeps_at_most_relus_bits(kernels, shape, channels_last, names, activation):
    tensors = frozen_tensors(shape, *names, dtype=torch.float16, device=kernels.device, channels_last=channels_last)
    bits = 0 if activation is None else tensors["input"].numel() / 8
    for _ in range(2):  # the second call is replayed
        kept = saved_bytes(lambda: normops.batch_norm(**tensors, activation=activation))
        assert bits <= kept <= bits + 4 * VECTORS * shape[1]


@fusions
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["reference", None], ids=["named", "fallback"])
def test_the_reference_keeps_no_more_than_stock(monkeypatch, planned, name, dtype, names, activation):
    monkeypatch.setattr(choice, "default", lambda device: "reference")
    tensors = frozen_tensors((4, 8, 9, 9), *names, dtype=dtype)
    with normops.use_backend(name):
        ours, theirs = (
            saved_bytes(lambda f=f: f(**tensors, activation=activation)) for f in (normops.batch_norm, stock)
        )
    assert ours <= theirs + 4 * VECTORS * 8
    assert not planned


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_compiled_on_a_named_back_end(kernels, dynamic):
    torch.compiler.reset()
    tensors = frozen_tensors((4, 8, 7, 7), "residual", device=kernels.device)
    compiled = torch.compile(normops.batch_norm, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    assert saved_bytes(lambda: compiled(**tensors, activation="relu")) <= tensors["input"].numel() / 8 + 4 * VECTORS * 8
    wanted, results = [tensors["input"], tensors["residual"]], []
    for function in compiled, stock:
        y = function(**tensors, activation="relu")
        results.append((y, torch.autograd.grad(y, wanted, wanted[0].detach())))
    assert_close(*results)


def partitioned_by_inductor(graph, inputs):
    """Inductor chooses what to save, and generates no code."""
    return compile_fx(graph, inputs, inner_compile=lambda part, *_, **__: make_boxed_func(part))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_compiled_by_default_it_keeps_no_more_than_stock(device, dtype):
    torch.compiler.reset()
    tensors = frozen_tensors((4, 8, 9, 9), "residual", dtype=dtype, device=device)
    weight = randn(8, 8, 1, 1, dtype=dtype, device=device)

    def kept(norm):
        def block():
            return F.conv2d(norm(**tensors, activation="relu"), weight)

        return saved_bytes(torch.compile(block, backend=partitioned_by_inductor, fullgraph=True))

    assert kept(normops.batch_norm) <= kept(stock) + 4 * VECTORS * 8


def test_the_input_and_the_output_may_be_overwritten(kernels):
    tensors = frozen_tensors((4, 8, 8, 8), device=kernels.device)
    x = tensors.pop("input")
    (expected,) = torch.autograd.grad(2 * stock(x, **tensors, activation="relu").sum(), x)
    y = normops.batch_norm(copy := x.clone(), **tensors, activation="relu").mul_(2)
    copy.zero_()
    assert_close(torch.autograd.grad(y.sum(), x)[0], expected)


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_second_derivatives(kernels, activation):
    tensors = frozen_tensors((3, 2, 5), "residual", dtype=torch.float64, device=kernels.device)
    inputs = [tensors.pop(name) for name in ("input", "residual", "bias")]

    def function(input, residual, bias):
        return normops.batch_norm(input, **tensors, residual=residual, bias=bias, activation=activation)

    loss = function(*inputs).sin().sum()
    assert_close(torch.autograd.grad(loss, inputs, create_graph=True), torch.autograd.grad(loss, inputs))
    assert gradgradcheck(function, inputs, fast_mode=True, check_batched_grad=True)
