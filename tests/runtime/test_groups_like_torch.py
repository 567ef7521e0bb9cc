"""GroupNorm and InstanceNorm behave as torch.nn's do: in their errors, their state and under torch's tools."""

import copy
import inspect
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from oracle import randn
from torch import nn
from torch.testing import assert_close

import normops

R = torch.randn
BAD_CALLS = {
    "groups do not divide": (lambda f: f.group_norm(R(2, 6, 3), 4), r"\[2, 6, 3\] and num_groups=4"),
    "negative groups": (lambda f: f.group_norm(R(2, 6, 3), -1), "greater than 0, got -1"),
    "float groups": (lambda f: f.group_norm(R(2, 6, 3), 2.0), "num_groups must be an int"),
    "bool groups": (lambda f: f.group_norm(R(2, 6, 3), True), "num_groups must be an int"),
    "rank": (lambda f: f.group_norm(R(6), 2), "at least 2 dimensions"),
    "one value": (lambda f: f.group_norm(R(1, 2), 2), "more than 1 value"),
    "weight": (lambda f: f.group_norm(R(2, 6, 3), 2, R(6, 1)), r"weight of shape \[6, 1\]"),
    "bias": (lambda f: f.instance_norm(R(2, 6, 3), bias=R(5)), r"bias of shape \[5\]"),
    "integers": (lambda f: f.group_norm(R(2, 6, 3).long(), 2), "int64"),
    "float64 weight": (lambda f: f.group_norm(R(2, 6, 3), 2, R(6).double()), "float64"),
    "1 x 1 plane": (lambda f: f.instance_norm(R(2, 6, 1, 1)), "more than 1 spatial element"),
    "no plane": (lambda f: f.instance_norm(R(2, 6)), "more than 1 spatial element"),
    "no running stats": (lambda f: f.instance_norm(R(2, 6, 3), use_input_stats=False), "running_mean must be defined"),
    "one running stat": (lambda f: f.instance_norm(R(2, 6, 3), R(6)), "both be None"),
    "no momentum": (lambda f: f.instance_norm(R(2, 6, 3), momentum=None), "momentum must be a float"),
    "learnt running stat": (lambda f: f.instance_norm(R(2, 6, 3), R(6).requires_grad_(), R(6)), "running_mean"),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_errors_have_torchs_types(case):
    call, message = BAD_CALLS[case]
    normops.group_norm(R(2, 6, 3), 2), normops.group_norm(R(2, 6, 3), 1)  # a remembered call must not serve a bad one
    with pytest.raises(Exception) as stock:
        call(F)
    with pytest.raises(stock.type, match=message):
        call(normops)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_groups": 0}, RuntimeError, "greater than 0, got 0"),
        ({"scale": R(2, 6)}, RuntimeError, r"scale must broadcast to \[2, 6, 1\].*has shape \[2, 6\]"),
        ({"shift": R(2, 6, 3)}, RuntimeError, r"shift must broadcast to \[2, 6, 1\]"),
        ({"scale": 0.5}, TypeError, "scale must be a Tensor"),
        ({"weight": R(6, device="meta")}, RuntimeError, "weight is on meta"),
        ({"activation": "swish"}, ValueError, "silu, gelu, hardswish or None, but is 'swish'"),
    ],
)
def test_errors_of_our_own_arguments(options, error, message):
    with pytest.raises(error, match=message):
        normops.group_norm(R(2, 6, 3), **{"num_groups": 2} | options)


@pytest.mark.parametrize("route", ["kernels", "torch.func"])
def test_instance_norm_of_one_sample_with_a_channels_last_gradient(route):
    """torch's own gradient is wrong here, so a call that falls back to it must not pass that on."""
    x, grad = (torch.randn(1, 6, 5, 7).contiguous(memory_format=torch.channels_last) for _ in range(2))
    (expected,) = torch.autograd.grad(F.layer_norm(x.requires_grad_(), [5, 7]), x, grad)
    if route == "kernels":
        (found,) = torch.autograd.grad(normops.instance_norm(x), x, grad)
    else:
        (found,) = torch.func.vjp(normops.instance_norm, x)[1](grad)
    torch.testing.assert_close(found, expected)


def test_a_refused_call_leaves_the_running_statistics():
    mean, var = torch.zeros(6), torch.ones(6)
    with pytest.raises(ValueError, match="activation"):
        normops.instance_norm(R(2, 6, 3), mean, var, activation="swish")
    assert not mean.any() and (var == 1).all()


@pytest.mark.parametrize("name", ["group_norm", "instance_norm"])
def test_the_positional_arguments_are_torchs(name):
    def positional(library):
        parameters = inspect.signature(getattr(library, name)).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is not p.KEYWORD_ONLY]

    assert positional(normops) == positional(F)


@pytest.mark.no_kernel
@pytest.mark.parametrize("shape", [(0, 6, 3), (2, 6, 0), (2, 0, 3)], ids=str)
def test_empty_input(backend, shape):
    x, weight = randn(*shape, device=backend.device), randn(shape[1], device=backend.device)
    mean, var = torch.zeros_like(weight), torch.ones_like(weight)
    results = [normops.instance_norm(x, mean, var, weight)]
    if shape[0] == 0:  # whether GroupNorm takes the others depends on torch's version, as its OpInfo says
        results.append(normops.group_norm(x, 2, weight, activation="silu"))
    for y in results:
        d_input, d_weight = torch.autograd.grad(y.sum(), [x, weight])
        assert y.shape == d_input.shape == shape
        assert not d_weight.any()
    assert not mean.any() and (var == 1).all()


def test_meta_tensors():
    x = torch.empty(2, 6, 4, 4, device="meta").contiguous(memory_format=torch.channels_last)
    for norm in (
        normops.GroupNorm(2, 6, device="meta"),
        normops.InstanceNorm2d(6, track_running_stats=True, device="meta"),
    ):
        y = norm(x, activation="silu")
        assert (y.shape, y.stride(), y.is_meta) == (x.shape, x.stride(), True)


@pytest.mark.parametrize("shape", [(1, 4, 3, 5), (5, 4, 3, 5), (4, 3, 5)], ids=["one", "five", "unbatched"])
@pytest.mark.parametrize("momentum", [0.3, None])
def test_instance_norm_tracks_as_torch(backend, shape, momentum):
    arguments = {"momentum": momentum, "affine": True, "track_running_stats": True, "device": backend.device}
    stock, ours = nn.InstanceNorm2d(4, **arguments), normops.InstanceNorm2d(4, **arguments)
    for training, tracks in (True, True), (True, True), (False, True), (False, False):
        x, results = randn(*shape, mean=2.0, device=backend.device), []
        for norm in stock, ours:
            norm.train(training).track_running_stats = tracks
            y = norm(x)
            results.append((y, torch.autograd.grad(y, [x, norm.weight], x.detach().cos()), norm.state_dict()))
        assert_close(*results)


def test_instance_norm_on_running_statistics_takes_a_1_x_1_plane(backend):
    x, mean, var = (randn(*shape, device=backend.device, grad=False) for shape in [(2, 4, 1, 1), (4,), (4,)])
    y = normops.instance_norm(x, mean, var.abs(), use_input_stats=False, activation="leaky_relu", negative_slope=0.3)
    assert_close(y, F.leaky_relu(F.instance_norm(x, mean, var.abs(), use_input_stats=False), 0.3))


def test_instance_norm_checks_the_rank_and_the_channels():
    with pytest.raises(ValueError, match="expected 3D or 4D input"):
        normops.InstanceNorm2d(4)(R(4, 5))
    with pytest.raises(ValueError, match=r"num_features \(4\), but got 3"):
        normops.InstanceNorm2d(4, affine=True)(R(2, 3, 5, 5))
    with pytest.warns(UserWarning, match="does not match num_features"):
        assert_close(normops.InstanceNorm2d(4)(x := R(2, 3, 5, 5)), F.instance_norm(x))


@pytest.mark.parametrize(("name", "arguments"), [("GroupNorm", (2, 4)), ("InstanceNorm1d", (4, 1e-3, 0.1, True, True))])
def test_state_dicts_pickles_and_copies(name, arguments):
    stock, ours = getattr(nn, name)(*arguments), getattr(normops, name)(*arguments)
    nn.init.normal_(stock.weight)
    stock(x := R(3, 4, 5))
    ours.load_state_dict(stock.state_dict())
    assert isinstance(ours, type(stock)) and repr(ours) == repr(stock)
    for twin in ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert_close(twin.eval()(x), stock.eval()(x))


def test_cpu_autocast_keeps_the_dtype_as_torch_does():
    x = R(2, 4, 5).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        assert normops.GroupNorm(2, 4)(x).dtype == nn.GroupNorm(2, 4)(x).dtype
        assert normops.InstanceNorm1d(4, affine=True)(x).dtype == nn.InstanceNorm1d(4, affine=True)(x).dtype


def test_a_repeated_call_runs_no_python_and_gets_its_own_numbers():
    x, mean, var = randn(2, 4, 6), torch.zeros(4), torch.ones(4)

    def step(f, number):
        fused = {"activation": "leaky_relu", "negative_slope": number} if f is normops else {}
        running = mean.clone(), var.clone()
        ys = f.group_norm(x, 2, eps=number, **fused), f.instance_norm(x, *running, momentum=number, **fused)
        ys = ys if fused else tuple(F.leaky_relu(y, number) for y in ys)
        return ys, torch.autograd.grad(ys, x, [x.detach().cos()] * 2), running

    step(normops, 0.1)
    entered = set()
    sys.setprofile(lambda frame, event, _: event == "call" and entered.add(frame.f_globals["__name__"]))
    try:
        results = step(normops, 0.4)
    finally:
        sys.setprofile(None)
    assert {name for name in entered if name.startswith("normops")} == {"normops.functional.groups"}
    assert_close(results, step(F, 0.4))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.group = nn.Conv2d(8, 8, 3, padding=1), normops.GroupNorm(4, 8)
        self.instance = normops.InstanceNorm2d(8, affine=True, track_running_stats=True)

    def forward(self, x):
        scale, shift = x.mean((2, 3), keepdim=True).repeat(1, 2, 1, 1).chunk(2, dim=1)
        return self.instance(self.conv(self.group(self.conv(x), scale, shift, "silu")), "hardswish")


def assert_compiles(device, shapes, **options):
    torch.compiler.reset()
    model = Block().to(device)
    twin = copy.deepcopy(model)
    compiled = torch.compile(twin, fullgraph=True, **options)
    for shape in shapes:
        x, results = randn(*shape, device=device), []
        for module, call in (model, model), (twin, compiled):
            y = call(x)
            results.append((y, torch.autograd.grad(y, [x, module.group.weight], x.detach().cos()), module.state_dict()))
        assert_close(*results, atol=2e-3, rtol=2e-3)


def test_a_named_back_end_compiles_once_for_all_sizes(backend):
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_compiles(backend.device, [(3, 8, 5, 6), (4, 8, 7, 9)], backend="aot_eager", dynamic=True)


def test_inductor_may_run_the_ops_channels_last(device, planned):
    assert_compiles(device, [(2, 8, 128, 128)])
    assert {"group_forward", "group_forward_update", "group_backward"} <= {op for op, _ in planned}


def test_opacus_gives_per_sample_gradients():
    opacus = pytest.importorskip("opacus")
    x, results = R(3, 4, 5, 5), []
    for library in nn, normops:
        model = nn.Sequential(library.GroupNorm(2, 4), nn.Tanh(), library.InstanceNorm2d(4, affine=True))
        assert opacus.validators.ModuleValidator.is_valid(model)
        opacus.GradSampleModule(model)(x).sin().sum().backward()
        results.append([parameter.grad_sample for parameter in model.parameters()])
    assert_close(*results, atol=1e-4, rtol=1e-4)
