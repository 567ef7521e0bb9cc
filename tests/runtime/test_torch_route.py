"""Calls that torch's own functions serve: under a TorchFunctionMode, in an export, and on a device with no kernels."""

import functools
import sys
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from oracle import randn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import normops
from normops.backends import choice


class Case(NamedTuple):
    """Each function takes an input of [batch, 8, 8] and a vector of [8]."""

    actual: object
    expected: object


def create_plain_case(call):
    return Case(functools.partial(call, normops), functools.partial(call, F))


def create_statistics(vector):
    return vector.detach().sin(), vector.detach().exp()


CASES = {
    "layer_norm": create_plain_case(lambda library, x, w: library.layer_norm(x, [8], w, w)),
    "rms_norm": create_plain_case(lambda library, x, w: library.rms_norm(x, [8], w)),
    "batch_norm": create_plain_case(lambda library, x, w: library.batch_norm(x, None, None, w, w, True)),
    "frozen": create_plain_case(lambda library, x, w: library.batch_norm(x, *create_statistics(w))),
    "group_norm": create_plain_case(lambda library, x, w: library.group_norm(x, 2, w, w)),
    "instance_norm": create_plain_case(lambda library, x, w: library.instance_norm(x, None, None, w, w)),
    "add_rms_norm": Case(
        lambda x, w: normops.add_rms_norm(x, x.sin(), 8, w)[0], lambda x, w: F.rms_norm(x + x.sin(), [8], w)
    ),
    "batch_norm_relu": Case(
        lambda x, w: normops.batch_norm(x, *create_statistics(w), w, residual=x, activation="relu"),
        lambda x, w: F.relu(F.batch_norm(x, *create_statistics(w), w) + x),
    ),
    "group_norm_relu": Case(
        lambda x, w: normops.group_norm(x, 2, w, activation="relu"), lambda x, w: F.relu(F.group_norm(x, 2, w))
    ),
}
cases = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


class ReplacingMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.relu:
            return F.softplus(args[0])
        result = function(*args, **(kwargs or {}))
        is_norm = function in (F.layer_norm, F.rms_norm, F.batch_norm, F.group_norm, F.instance_norm)
        return result * 2 if is_norm else result


@pytest.fixture
def inputs():
    return randn(4, 8, 8), randn(8)


@pytest.fixture
def no_kernels(monkeypatch, planned):
    monkeypatch.setattr(choice, "unavailable", lambda name, device=None: "the test removed it")
    monkeypatch.setattr(choice, "default", functools.cache(choice.default.__wrapped__))
    normops.layer_norm(torch.ones(2), 2)
    yield
    choice.without_kernels.clear()
    assert not planned


def assert_same_step(case, inputs):
    outputs = [function(*inputs) for function in case]
    assert_close(*([y, torch.autograd.grad(y.sin().sum(), inputs, materialize_grads=True)] for y in outputs))


@cases
def test_a_function_mode_replaces_a_call_that_the_fast_path_knows(case, inputs):
    case.actual(*inputs)
    with ReplacingMode():
        assert_same_step(case, inputs)


@pytest.mark.parametrize("name", ["layer_norm", "batch_norm_relu", "group_norm"])
def test_a_function_mode_under_torch_compile(name, inputs):
    torch.compiler.reset()
    actual, expected = CASES[name]
    compiled = torch.compile(lambda x, w: actual(x, w), backend="aot_eager", fullgraph=True)
    compiled(*inputs)
    with ReplacingMode():
        assert_close(compiled(*inputs), expected(*inputs))


@cases
def test_a_default_device_keeps_the_kernels(case, inputs, planned):
    with torch.device("cpu"):
        case.actual(*inputs)
    assert planned


@cases
def test_an_export_has_torchs_graph_and_accepts_another_dtype(case, inputs):
    class Wrapper(torch.nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function = function

        def forward(self, x, vector):
            return self.function(x, vector)

    inputs = tuple(x.detach() for x in inputs)
    programs = [torch.export.export(Wrapper(function), inputs) for function in case]
    actual, expected = (sorted(str(node.target) for node in program.graph.nodes) for program in programs)
    assert actual == expected
    converted = [x.bfloat16() for x in inputs]
    assert_close(programs[0].module()(*converted), case.expected(*converted))


@cases
def test_without_kernels_a_call_skips_the_dispatch(case, inputs, no_kernels):
    file_names = set()
    sys.setprofile(lambda frame, event, _: file_names.add(frame.f_code.co_filename))
    try:
        assert_same_step(case, inputs)
    finally:
        sys.setprofile(None)
    assert not [name for name in file_names if "normops/dispatch" in name]
    with ReplacingMode():
        assert_same_step(case, inputs)


def test_without_kernels_a_call_that_torch_rejects_is_dispatched(inputs, no_kernels):
    x, weight = inputs
    assert_close(normops.layer_norm(x, 8, weight.bfloat16()), F.layer_norm(x, [8], weight.bfloat16().float()))
    assert_close(normops.rms_norm(x, 8, weight, weight_offset=1.0), F.rms_norm(x, [8], weight + 1))
    mean, var, counter = torch.zeros(8), torch.ones(8), torch.tensor(0)
    update = functools.partial(normops.batch_norm, x, mean, var, training=True, num_batches_tracked=counter)
    for options, error in [({"activation": "tanh"}, ValueError), ({"residual": x[0]}, RuntimeError)]:
        with pytest.raises(error, match=next(iter(options))):
            update(**options)
    assert (counter, mean.any()) == (0, False)
    update(momentum=None)
    assert_close(mean, x.detach().mean((0, 2)))
    update()
    assert counter == 2


def test_without_kernels_an_eval_backward_uses_the_statistics_of_its_forward(no_kernels):
    x, mean, var = randn(6, 4), torch.zeros(4), torch.ones(4)
    y = normops.batch_norm(x, mean, var, eps=1e-9)
    normops.batch_norm(10 * x.detach(), mean, var, training=True)
    assert_close(torch.autograd.grad(y.sum(), x)[0], torch.ones_like(x))
