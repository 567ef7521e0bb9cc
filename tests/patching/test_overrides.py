"""A patched or fused module keeps its class, and its instance-level forward behaves as a method of the class would."""

import copy
import gc
import inspect
import pickle
import types
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from foreign import LlamaNorm, NormAct, ResidualBlock, wrap_forward
from torch import nn
from torch.fx.experimental.optimization import fuse as fold_batch_norms
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import assert_same, count_ops, kernel_calls, randomised, separate_steps, twins

import normops
from normops.backends import choice


def build_model():
    layers = ResidualBlock(4), nn.BatchNorm2d(4), nn.ReLU(), NormAct(4), nn.LayerNorm(4), LlamaNorm(4)
    return randomised(nn.Sequential(*layers))


def draw_input():
    return torch.randn(4, 4, 3, 4)


def test_each_module_keeps_its_class_and_signature():
    original, fused = twins(build_model(), normops.fuse)
    for expected, actual in zip(original.modules(), fused.modules(), strict=True):
        assert type(actual) is type(expected)
        assert inspect.signature(actual.forward) == inspect.signature(expected.forward)


@pytest.mark.parametrize("forward", [lambda self, x: -x, staticmethod(torch.neg), mock.Mock(side_effect=torch.neg)])
def test_a_mock_of_the_class_forward_applies_and_leaves_no_trace(forward):
    normops.patch(norm := nn.LayerNorm(4))
    x, class_attributes = draw_input(), dict(vars(nn.LayerNorm))
    with mock.patch.object(type(norm), "forward", forward):
        assert_close(norm(x), -x)
    assert dict(vars(nn.LayerNorm)) == class_attributes
    assert (kernel_calls(norm, x), kernel_calls(nn.LayerNorm(4), x)) == (1, 0)


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_deleted_model_is_freed_without_the_garbage_collector(duplicate):
    normops.fuse(build_model())(draw_input())  # the first call of each kind analyses and plans
    gc.disable()
    try:
        model = duplicate(normops.fuse(build_model()))
        model(draw_input()).sum().backward()
        references, forward = [weakref.ref(each) for each in (*model.modules(), *model.parameters())], model.forward
        del model
        assert [reference() for reference in references] == [None] * len(references)
    finally:
        gc.enable()
    with pytest.raises(ReferenceError, match="after the module was deleted"):
        forward(draw_input())


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("build", [lambda: nn.BatchNorm2d(4), lambda: NormAct(4), lambda: ResidualBlock(4)])
def test_a_copy_runs_on_its_own_attributes(duplicate, build):
    original, source = twins(randomised(build()), normops.fuse)
    expected, actual = duplicate(original), duplicate(source)
    del source
    assert_same(expected.eval(), actual.eval(), draw_input())
    assert kernel_calls(actual, draw_input()) == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_wrapped_forward_runs_on_its_own_weights(duplicate):
    normops.patch(source := LlamaNorm(4))
    wrap_forward(source)
    norm, x = duplicate(source), draw_input()
    norm.weight.detach().mul_(3)
    assert_close(norm(x), 3 * source(x))
    assert kernel_calls(norm, x) == 1


def test_data_parallel_replicas_use_their_own_weights(monkeypatch):
    """Only the broadcast to the devices is replaced: replica `i` gets the tensors times `i + 1`."""
    replication = inspect.getmodule(nn.parallel.replicate)
    monkeypatch.setattr(replication, "_get_device_index", lambda device, optional: device)
    monkeypatch.setattr(
        replication,
        "_broadcast_coalesced_reshape",
        lambda tensors, devices, detach: [[tensor * (index + 1) for tensor in tensors] for index in devices],
    )
    x, outputs, models = draw_input(), [], twins(build_model(), normops.fuse)
    for model in models:
        replicas = nn.parallel.replicate(model, [0, 1])
        outputs.append([replica(x) for replica in replicas])
        outputs[-1][1].sin().sum().backward()
    assert_close(*outputs, atol=1e-4, rtol=1e-4)
    assert_close(*([parameter.grad for parameter in model.parameters()] for model in models), atol=1e-3, rtol=1e-3)
    assert (kernel_calls(replicas[1], x), separate_steps(replicas[1], x)) == (5, set())


def test_the_function_of_a_forward_can_be_rebound_to_the_module():
    """accelerate does this for mixed precision."""
    original, fused = twins(ResidualBlock(4), normops.fuse)
    fused.forward = types.MethodType(torch.enable_grad()(fused.forward.__func__), fused)
    assert_same(original, fused, draw_input())
    assert not separate_steps(fused, draw_input())


@pytest.mark.parametrize("convert", [normops.patch, normops.fuse])
def test_fx_folds_batch_norms_into_convolutions(convert):
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), ResidualBlock(4))
    original, converted = twins(randomised(model).eval(), convert)
    folded = fold_batch_norms(converted)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in folded.modules())
    assert_close(folded(x := draw_input()), original(x))


@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_the_graph_of_the_original(strict):
    programs = [
        torch.export.export(model, (draw_input(),), strict=strict)
        for model in twins(build_model().eval(), normops.fuse)
    ]
    expected, actual = ([node.target for node in each.graph.nodes if node.op == "call_function"] for each in programs)
    assert actual == expected
    assert programs[0].state_dict.keys() == programs[1].state_dict.keys()


class SwapFunctions(torch.overrides.TorchFunctionMode):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return args[0].cos().abs() if function is self.function else function(*args, **kwargs or {})


@pytest.mark.parametrize("function", [F.relu, F.silu, F.batch_norm, F.layer_norm, torch.Tensor.sqrt, torch.Tensor.add])
@pytest.mark.parametrize("synchronised", [False, True])
def test_a_function_mode_sees_the_original_calls(function, synchronised):
    original, fused = twins(build_model(), normops.fuse)
    if synchronised:
        normops.SyncBatchNorm.convert_sync_batchnorm(fused)
    x = draw_input()
    with SwapFunctions(function):
        assert_close(fused(x), original(x), atol=1e-4, rtol=1e-4)


def test_a_default_device_keeps_the_kernels():
    model = normops.fuse(build_model())
    with torch.device("cpu"):
        assert (kernel_calls(model, draw_input()), separate_steps(model, draw_input())) == (5, set())


@pytest.mark.parametrize("convert", [normops.patch, normops.fuse])
def test_torchs_sync_converter_keeps_the_kernels(convert):
    model = nn.Sequential(ResidualBlock(4), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    models = twins(randomised(model), lambda model: convert(model, exclude="3"))
    original, converted = map(nn.SyncBatchNorm.convert_sync_batchnorm, models)
    assert type(converted[1]) is nn.SyncBatchNorm
    assert_same(original, converted, draw_input())
    assert (kernel_calls(converted, draw_input()), kernel_calls(original, draw_input())) == (2, 0)
    assert bool(separate_steps(converted[0], draw_input())) == (convert is normops.patch)


def test_a_device_without_kernels_runs_the_original_forward(monkeypatch):
    """The first call finds that there are none. Its recomputation must still save the same tensors."""
    original, fused = twins(build_model(), normops.fuse)
    monkeypatch.setattr(choice, "default", lambda device: choice.record_no_kernels(device) or choice.REFERENCE)
    x = draw_input()
    try:
        for model in original, fused:
            checkpoint(model, x, use_reentrant=False).sin().sum().backward()
        assert_close(*([each.grad for each in model.parameters()] for model in (fused, original)), atol=0, rtol=0)
        assert count_ops(fused, x) == count_ops(original, x)
    finally:
        choice.without_kernels.clear()
