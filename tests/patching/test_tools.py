"""Tools that wrap a model's modules, or look their classes up, work before and after `patch` and `fuse`."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from foreign import LlamaNorm, ResidualBlock
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from twins import kernel_calls, randomised, separate_steps, twins

import normops

CPU = torch.device("cpu")


def two_norms():
    return randomised(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), LlamaNorm(8)))


def offload_with_accelerate(model):
    pytest.importorskip("accelerate").cpu_offload(model, CPU)


def offload_with_diffusers(model):
    hooks = pytest.importorskip("diffusers.hooks")
    hooks.apply_group_offloading(model, onload_device=CPU, offload_device=CPU, offload_type="leaf_level")


@pytest.fixture
def shard(tmp_path):
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    mesh = dist.init_device_mesh("cpu", (1,))
    yield lambda model: [fully_shard(module, mesh=mesh) for module in (model[1], model[2], model)]
    dist.destroy_process_group()


def kernels_in(model, x):
    with torch.profiler.profile(acc_events=True) as profile:
        model(x)
    return sum(event.name == "normops::row_forward" for event in profile.events())


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("tool", ["accelerate", "diffusers", "FSDP2"])
def test_wrapping_before_and_after_patch(tool, patch_first, request):
    wrap = {"accelerate": offload_with_accelerate, "diffusers": offload_with_diffusers}.get(tool)
    wrap = wrap or request.getfixturevalue("shard")
    model, x = two_norms(), torch.randn(3, 8)
    expected, bystander = model(x), copy.deepcopy(model)
    for step in (normops.patch, wrap) if patch_first else (wrap, normops.patch):
        step(model)
    wrap(bystander)
    assert_close(model(x), expected)
    assert (kernels_in(model, x), kernels_in(bystander, x)) == (2, 0)
    normops.unpatch(model)
    assert_close(model(x), expected)
    assert kernels_in(model, x) == 0
    assert len(normops.patch(model).changed) == kernels_in(model, x) == 2


def test_fsdp2_has_wrapped_the_stock_class_before(shard):
    stock, ours = twins(two_norms(), normops.patch)
    shard(stock), shard(ours)
    x = torch.randn(3, 8)
    assert (kernels_in(stock, x), kernels_in(ours, x)) == (0, 2)
    for model in stock, ours:
        model(x).sum().backward()
    assert_close(*([parameter.grad.full_tensor() for parameter in model.parameters()] for model in (ours, stock)))


def test_a_parametrization_comes_and_goes():
    stock, ours = twins(two_norms(), normops.patch)
    for model in stock, ours:
        parametrize.register_parametrization(model[1], "weight", nn.Tanh())
    assert "its weights are found in a way of its own" in normops.patch(copy.deepcopy(stock)).skipped[0].detail
    assert_close(ours(x := torch.randn(3, 8)), stock(x))
    parametrize.remove_parametrizations(ours[1], "weight")
    assert_close(ours(x), stock(x))
    assert kernel_calls(ours, x) == 2


def test_opacus_finds_the_batch_norms():
    validator = pytest.importorskip("opacus.validators").ModuleValidator
    stock, ours = twins(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()), normops.fuse)
    assert [type(error) for error in validator.validate(ours)] == [type(error) for error in validator.validate(stock)]
    assert not validator.is_valid(ours)
    assert type(validator.fix(ours)[1]) is nn.GroupNorm


@pytest.mark.parametrize("cls", [normops.BatchNorm1d, normops.BatchNorm2d, normops.SyncBatchNorm])
def test_opacus_refuses_the_batch_norm_modules(cls):
    opacus = pytest.importorskip("opacus")
    model = nn.Sequential(cls(4, track_running_stats=False))
    assert not opacus.validators.ModuleValidator.is_valid(model)
    assert type(opacus.validators.ModuleValidator.fix(model)[0]) is nn.GroupNorm
    with pytest.raises(NotImplementedError, match="voids the privacy bound"):
        opacus.GradSampleModule(model)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda: normops.GroupNorm(2, 4), {"activation": "silu"}),
        (lambda: normops.InstanceNorm1d(4, affine=True), {"activation": "relu"}),
        (lambda: normops.RMSNorm(5, weight_offset=1.0), {"gate": torch.ones(5)}),
    ],
)
def test_opacus_gets_the_right_per_sample_gradients_or_an_error(build, options):
    norm, x = randomised(build()), torch.randn(3, 4, 5)
    expected = torch.stack([torch.autograd.grad(norm(sample[None]).sin().sum(), norm.weight)[0] for sample in x])
    private = pytest.importorskip("opacus").GradSampleModule(norm, loss_reduction="sum")
    private(x).sin().sum().backward()
    assert_close(norm.weight.grad_sample, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(NotImplementedError, match="wrong per-sample gradients"):
        private(x, **options)
    assert_close(private.to_standard_module()(x, **options), norm.eval()(x, **options))


class PassThrough(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


OBSERVERS = {
    "activation hook": lambda model: model[0].act.register_forward_hook(lambda *_: None),
    "norm hook": lambda model: model[1].register_forward_pre_hook(lambda *_: None),
    "flop counter": lambda model: FlopCounterMode(display=False),
    "function mode": lambda model: PassThrough(),
}


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("observer", OBSERVERS)
def test_checkpointing_with_an_observer_in_one_pass(observer, phase):
    model = nn.Sequential(ResidualBlock(4), nn.GroupNorm(2, 4), nn.SiLU(), LlamaNorm(4), nn.Conv2d(4, 4, 1))
    x, gradients = torch.randn(3, 4, 4, 4), []
    for each in twins(randomised(model), normops.fuse):
        with OBSERVERS[observer](each) if phase == "forward" else contextlib.nullcontext():
            y = checkpoint(each, x, use_reentrant=False)
        y = y + checkpoint(each, x, use_reentrant=False)
        with OBSERVERS[observer](each) if phase == "backward" else contextlib.nullcontext():
            y.sin().sum().backward()
        gradients.append([parameter.grad for parameter in each.parameters()])
    assert_close(*gradients, atol=1e-3, rtol=1e-3)
    assert not separate_steps(checkpoint, each, x, use_reentrant=False)
