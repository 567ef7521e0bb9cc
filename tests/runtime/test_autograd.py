"""Derivatives of every order and mode, and what is kept for them."""

import pytest
import torch
import torch.nn.functional as F
from oracle import randn
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

import normops
from normops.benchmark.timing import saved_bytes

X, V, S = (2, 3, 8), (8,), (2, 1, 8)
IMAGE, C = (3, 2, 8), (2,)


def dropped(x, residual, weight):
    torch.manual_seed(3)
    return normops.add_rms_norm(x, residual, V, weight, 1e-5, dropout_p=0.3, residual_scale=0.7)


def batch(training, activation=None):
    def function(x, weight, bias, residual=None):
        mean, var = x.new_tensor([0.2, -0.1]), x.new_tensor([0.5, 2.0])
        return normops.batch_norm(x, mean, var, weight, bias, training, residual=residual, activation=activation)

    return function


CASES = {
    "layer_norm": (lambda x, w, b: normops.layer_norm(x, V, w, b), [X, V, V]),
    "rms_norm": (lambda x, w: normops.rms_norm(x, V, w, 1e-5, weight_offset=1.0), [X, V]),
    "channels_first": (lambda x, w, b: normops.layer_norm(x, 3, w, b, dim=1), [X, (3,), (3,)]),
    "add": (lambda x, r, w, b: normops.add_layer_norm(x, r, V, w, b), [X, X, V, V]),
    "dropout": (dropped, [X, X, V]),
    "modulated": (lambda x, w, s, t, g: normops.layer_norm(x, V, w, scale=s, shift=t, gate=g), [X, V, S, S, X]),
    "one tensor twice": (lambda x, w: normops.add_layer_norm(x * w, x, V, w, w, gate=x), [X, V]),
    "batch_norm": (batch(True), [IMAGE, C, C]),
    "batch_norm eval": (batch(False), [IMAGE, C, C]),
    "batch_norm add": (batch(True), [IMAGE, C, C, IMAGE]),
    "batch_norm add relu": (batch(True, "relu"), [IMAGE, C, C, IMAGE]),
    "batch_norm add gelu": (batch(False, "gelu"), [IMAGE, C, C, IMAGE]),
    "group_norm": (
        lambda x, w, b, s, t: normops.group_norm(x, 2, w, b, scale=s, shift=t, activation="silu"),
        [(2, 4, 3), (4,), (4,), (2, 4, 1), (4, 1)],
    ),
    "instance_norm": (
        lambda x, w, b: normops.instance_norm(x, x.new_zeros(C), x.new_ones(C), w, b, activation="hardswish"),
        [IMAGE, C, C],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_gradcheck(backend, case):
    function, shapes = CASES[case]
    inputs = [randn(*shape, dtype=torch.float64, device=backend.device) for shape in shapes]
    fixed = case != "dropout"  # the reference, which serves forward mode, draws another mask than the kernels do
    options = {"fast_mode": backend.simulated}
    assert gradcheck(function, inputs, check_batched_grad=fixed, check_forward_ad=fixed, **options)
    assert gradgradcheck(function, inputs, **options)


@pytest.mark.parametrize("case", CASES)
def test_create_graph_gives_the_same_first_derivative(backend, case):
    function, shapes = CASES[case]
    inputs = [randn(*shape, dtype=torch.float64, device=backend.device) for shape in shapes]
    outputs = function(*inputs)
    loss = sum(y.sin().sum() for y in (outputs if isinstance(outputs, tuple) else [outputs]))
    assert_close(torch.autograd.grad(loss, inputs, create_graph=True), torch.autograd.grad(loss, inputs))


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    "call",
    [
        lambda f, x, w: f.layer_norm(x, [5], w, w),
        lambda f, x, w: f.rms_norm(x, [5], w),
        lambda f, x, w: f.batch_norm(x, None, None, w, w, True),
        lambda f, x, w: f.group_norm(x.T[None], 1, w, w),
        lambda f, x, w: f.instance_norm(x.T[None], weight=w, bias=w),
    ],
    ids=["layer_norm", "rms_norm", "batch_norm", "group_norm", "instance_norm"],
)
def test_transforms(backend, call):
    x, tangent, w = (randn(*shape, device=backend.device, grad=False) for shape in [(3, 4, 5), (4, 5), (5,)])

    def results(library):
        def f(x, w=w):
            return call(library, x, w)

        f(x[0])  # a remembered call must not serve the transformed ones
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(f(forward_ad.make_dual(x[0], tangent))).tangent
        per_sample = torch.vmap(torch.func.grad(lambda x, w: f(x, w).sin().sum(), 1), (0, None))(x, w)
        return dual, per_sample, torch.func.jvp(f, (x[0],), (tangent,)), torch.vmap(f)(x), torch.func.jacrev(f)(x[0])

    assert_close(results(normops), results(F), atol=1e-4, rtol=1e-4)


def test_a_second_backward_needs_retain_graph(backend):
    x = randn(4, 8, device=backend.device)
    loss = normops.rms_norm(x, [8]).sum()
    assert_close(torch.autograd.grad(loss, x, retain_graph=True), torch.autograd.grad(loss, x))
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.parametrize(
    "case", ["plain", "add", "dropout", "gated", "adaptive", "relu", "add_relu", "add_gelu", "group"]
)
def test_only_arguments_and_statistics_are_saved(kernels, case):
    x, other = (randn(4, 16, 256, dtype=torch.float16, device=kernels.device) for _ in range(2))
    w, scale = randn(256, device=kernels.device), randn(4, 1, 256, device=kernels.device)
    function, tensors = {
        "plain": (lambda: normops.rms_norm(x, [256], w, round_to=x.dtype), 1),
        "add": (lambda: normops.add_layer_norm(x, other, [256], w), 1),
        "dropout": (lambda: normops.add_layer_norm(x, other, [256], w, dropout_p=0.1), 1),
        "gated": (lambda: normops.rms_norm(x, [256], w, gate=other), 2),
        "adaptive": (lambda: normops.layer_norm(x, [256], scale=scale, shift=scale), 1),
        "relu": (lambda: normops.batch_norm(x, None, None, training=True, activation="relu"), 1),
        "add_relu": (lambda: normops.batch_norm(x, None, None, training=True, residual=other, activation="relu"), 2),
        "add_gelu": (lambda: normops.batch_norm(x, None, None, training=True, residual=other, activation="gelu"), 2),
        "group": (lambda: normops.group_norm(x, 4, scale=x[..., :1].clone(), activation="silu"), 1),
    }[case]
    if case == "add_relu":
        tensors = 1 + 1 / 16
    kept = saved_bytes(function) - tensors * x.nbytes
    if kernels.name == "cuda" and case in ("dropout", "gated", "adaptive", "group"):
        assert kept > 0  # composed from torch's ops, which keep their own operands
    else:
        assert 0 < kept <= scale.nbytes + 1024
