"""torch.compile: whole graphs, dynamic shapes, and which calls keep the ops."""

import copy
import operator
import sys
import uuid
from unittest import mock

import foreign
import numpy
import pytest
import torch
from functorch.compile import make_boxed_func
from oracle import randn
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import normops
from normops.backends import choice, native
from normops.backends.plan import Plan
from normops.families.rows.declaration import RowOutputs, RowSettings, RowTensors, resolve_options
from normops.families.rows.ops import ROW_FORWARD
from normops.runtime import compiling, plans


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):  # it would hide a change to a fake kernel
        yield


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.rms = normops.LayerNorm(16), normops.RMSNorm(16, weight_offset=1.0)
        self.add, self.first = normops.AddRMSNorm(16, residual_scale=0.5), normops.LayerNorm(8, dim=1)
        self.batch, self.fused = normops.BatchNorm2d(8, momentum=None), normops.BatchNorm2d(8)
        self.post = normops.PostNorm(normops.LayerNorm(16), nn.Tanh())

    def forward(self, x):
        y, h = self.add(self.layer(x), x)
        y = self.rms(y, scale=h[:, :1, :1], gate=y) + self.first(h)
        y = self.fused(self.batch(y), x, "relu")
        return self.post(self.add(y, y)[0])


def assert_same_steps(model, compiled_model, compiled, inputs):
    for x in inputs:
        results = []
        for module, call in (model, model), (compiled_model, compiled):
            y = call(x)
            results.append(
                (y, torch.autograd.grad(y, [x, *module.parameters()], x.detach().cos()), module.state_dict())
            )
        assert_close(*results, atol=2e-4, rtol=2e-4)


def test_a_named_back_end_compiles_once_for_all_sizes(backend):
    model = Everything().to(backend.device)
    twin = copy.deepcopy(model)
    compiled = torch.compile(twin, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same_steps(model, twin, compiled, [randn(n, 8, n + 2, 16, device=backend.device) for n in (3, 4)])
    assert twin.fused.num_batches_tracked == 2
    if not backend.simulated:  # the graph of evaluation is the same for every back end that has kernels
        assert_same_steps(model.eval(), twin.eval(), compiled, [randn(3, 8, 5, 16, device=backend.device)])


@pytest.mark.parametrize(("dynamic", "channels_last"), [(True, False), (False, True)])
def test_inductor(device, dynamic, channels_last):
    model = Everything().to(device)
    twin = copy.deepcopy(model)
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    inputs = [randn(n, 8, 5, 16, device=device).contiguous(memory_format=memory_format) for n in (3, 3 + dynamic)]
    if dynamic:
        torch._dynamo.mark_dynamic(inputs[0], 0)
    assert_same_steps(model, twin, torch.compile(twin, fullgraph=True), inputs)


def ops_in_graphs(function, x, dynamic=False):
    seen = []

    def record(graph, inputs):
        seen.extend(node.target.name() for node in graph.graph.nodes if "normops" in str(node.target))
        return make_boxed_func(graph)

    compiled = torch.compile(function, backend=aot_autograd(fw_compiler=record), fullgraph=True, dynamic=dynamic)
    compiled(x).sum().backward()
    return [name.removeprefix("normops::") for name in seen], compiled, seen


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: normops.layer_norm(x, [8]), ["row_backward"]),
        (lambda x: normops.rms_norm(x, [8]), []),
        (lambda x: normops.batch_norm(x, None, None, training=True), []),
        (lambda x: normops.add_rms_norm(x, x.sin(), [8], dropout_p=0.1)[0], ["row_forward", "row_backward"]),
        (
            lambda x: normops.batch_norm(x, None, None, training=True, activation="relu"),
            ["channel_forward", "channel_backward"],
        ),
    ],
    ids=["layer_norm", "rms_norm", "batch_norm", "add_rms_norm", "batch_norm_relu"],
)
def test_what_goes_to_inductor_by_default(device, function, expected):
    assert ops_in_graphs(function, randn(4, 8, device=device), dynamic=True)[0] == expected


@pytest.mark.parametrize(
    ("function", "elements"),
    [
        (lambda x: normops.group_norm(x, 4), 2**15),
        (lambda x: normops.layer_norm(x, [64]), 2**17),
        (lambda x: normops.rms_norm(x, [64]), 2**17),
    ],
    ids=["group_norm", "layer_norm", "rms_norm"],
)
def test_from_what_size_a_compiled_call_runs_on_the_cpu_kernels(function, elements):
    for rows, ops in (elements // 64 - 1, 0), (elements // 64, 2):
        assert len(ops_in_graphs(function, randn(rows, 64), dynamic=False)[0]) == ops


@pytest.mark.parametrize("kind", [foreign.LlamaNorm, foreign.FrozenNorm], ids=lambda kind: kind.__name__)
def test_a_patched_model_compiles_as_stock_for_inference_unless_a_back_end_is_named(kind):
    stock = nn.Sequential(kind(8), nn.BatchNorm2d(8), nn.ReLU()).eval()
    ours, x, graphs = normops.fuse(copy.deepcopy(stock)), torch.randn(2, 8, 3, 8), []

    def record(graph, inputs):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    with torch.no_grad():
        for name in None, "cpu":
            with normops.use_backend(name):
                assert_close(torch.compile(ours, backend=aot_autograd(fw_compiler=record), fullgraph=True)(x), stock(x))
    assert "normops" not in graphs[0]
    assert graphs[1].count("torch.ops.normops") == 2
    assert "'relu'" in graphs[1]


def dynamo_targets(function, *arguments):
    """The result, and the functions in the graph that Dynamo makes."""
    targets = []

    def record(graph, inputs):
        targets.extend(node.target for node in graph.graph.nodes if node.op == "call_function")
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return torch.compile(function, backend=record, fullgraph=True)(*arguments), targets


@pytest.mark.parametrize(
    "function",
    [
        lambda x: normops.layer_norm(x, x.shape[1:]),
        lambda x: normops.add_rms_norm(x, x, [8], residual_scale=0.5),
        lambda x: normops.rms_norm(x, 8, quantize=normops.Quantization(torch.int8, 4)),
        lambda x: normops.batch_norm(x, None, None, training=True, activation="relu"),
        lambda x: normops.group_norm(x, 2),
    ],
    ids=["layer_norm", "add_rms_norm", "quantize", "batch_norm", "group_norm"],
)
def test_dynamo_traces_and_guards_none_of_the_dispatch(function):
    x = torch.randn(4, 8)
    result, targets = dynamo_targets(function, x)
    with normops.use_backend("reference"):
        assert_close(result, function(x))
    assert set(targets) - {operator.getitem, normops.Quantization} == {compiling.norm}
    (entry,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__)
    assert "dispatch" not in str(entry.guard_manager).replace("dispatch_key", "")


def test_dynamo_traces_through_a_call_that_a_node_cannot_stand_for():
    x, width = torch.randn(4, 8), numpy.int64(8)
    result, targets = dynamo_targets(lambda x: normops.layer_norm(x, [width]), x)
    assert_close(result, normops.layer_norm(x, 8))
    assert compiling.norm not in targets


def test_a_float_that_changes_between_calls():
    compiled, x = torch.compile(normops.rms_norm, backend="aot_eager", fullgraph=True, dynamic=True), randn(4, 8)
    for name in None, "cpu":
        with normops.use_backend(name):
            for eps in 0.5, 2.0, 0.5:
                assert_close(compiled(x, 8, eps=eps), nn.functional.rms_norm(x, [8], eps=eps))


def test_a_bad_call_names_its_cause():
    with pytest.raises(RuntimeError, match="normalized_shape"):
        torch.compile(lambda x: normops.layer_norm(x, 7), backend="aot_eager")(randn(4, 8))


def test_the_cache_on_disk_serves_only_the_same_source_and_back_end(monkeypatch):
    def hits(name=None):
        torch.compiler.reset()
        before = counters["aot_autograd"]["autograd_cache_hit"]
        with normops.use_backend(name), torch._functorch.config.patch(enable_autograd_cache=True):
            torch.compile(lambda x: normops.rms_norm(x, 8))(torch.ones(4, 8))
        return counters["aot_autograd"]["autograd_cache_hit"] - before

    source = uuid.uuid4().hex
    monkeypatch.setattr(compiling, "_fingerprint", lambda: source)
    assert [hits("cpu"), hits("cpu"), hits()] == [0, 1, 0]
    source = uuid.uuid4().hex
    assert hits("cpu") == 0


def test_a_repeated_op_reuses_its_plan():
    def python_functions(call):
        names = []
        sys.setprofile(lambda frame, event, _: names.append(frame.f_code.co_name))
        try:
            call()
        finally:
            sys.setprofile(None)
        return names

    tensors = RowTensors(torch.randn(3, 11))
    options = resolve_options(tensors, RowSettings(False, 11, 0.125), rank=1)

    def call(eps=0.125):
        return ROW_FORWARD(tensors, options._replace(eps=eps), "cpu", RowOutputs(output=True)).output

    native.extension().forget()
    assert "plan_for" in python_functions(call)
    assert "plan_for" not in python_functions(call)
    assert_close(call(0.5), nn.functional.rms_norm(tensors.input, [11], eps=0.5))
    with pytest.raises(RuntimeError, match="Expected a value of type 'float'"):
        call("0.5")
    assert "normops.row_forward" in make_fx(lambda: call())().code


def test_naming_a_back_end_recompiles():
    x = randn(4, 8)
    _, compiled, seen = ops_in_graphs(lambda x: normops.rms_norm(x, [8]), x)
    with normops.use_backend("cpu"):
        compiled(x)
    assert seen == ["normops::row_forward"]


def test_use_backend_inside_a_compiled_function():
    def function(x):
        with normops.use_backend("cpu"):
            return normops.rms_norm(x, [8])

    assert ops_in_graphs(function, randn(4, 8))[0] == ["row_forward", "row_backward"]


def test_inference_batch_norm_goes_to_inductor_with_its_fusions(device):
    norm = normops.BatchNorm1d(8, device=device).eval()
    assert ops_in_graphs(lambda x: norm(x, x, "relu"), randn(4, 8, device=device))[0] == []


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: normops.layer_norm(x, [512]), ["row_forward", "row_backward"]),
        (lambda x: normops.add_rms_norm(x, x.sin(), [512])[0], ["row_forward", "row_backward"]),
        (lambda x: normops.batch_norm(x, None, None, training=True), ["channel_forward", "channel_backward"]),
    ],
    ids=["layer_norm", "add_rms_norm", "batch_norm"],
)
def test_on_a_cpu_the_size_decides(function, expected):
    assert ops_in_graphs(function, randn(8, 512))[0] == []
    assert ops_in_graphs(function, randn(256, 512))[0] == expected
    torch.compiler.reset()
    _, compiled, seen = ops_in_graphs(function, randn(300, 512), dynamic=True)
    compiled(randn(8, 512))
    assert [name.removeprefix("normops::") for name in seen] == expected


def test_a_fused_batch_norm_follows_inductors_layout(device):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolutions = nn.ModuleList(nn.Conv2d(128, 128, 1, bias=False) for _ in range(3))
            self.norm = normops.BatchNorm2d(128)

        def forward(self, x):
            first, second, third = self.convolutions
            y = self.norm(first(x), second(x), "relu")
            return third(y) + y.view(len(y), -1).cumsum(1).view(y.shape) / 1000  # a view that needs channels-first

    model = Block().to(device)
    twin, formats, plan = copy.deepcopy(model), [], plans.plan_for

    def spy(op, tensors, options, *rest):
        formats.append(options.channels_last)
        return plan(op, tensors, options, *rest)

    compiled, x = torch.compile(twin, fullgraph=True), randn(3, 128, 4, 4, device=device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), mock.patch.object(plans, "plan_for", spy):
        assert_same_steps(model, twin, compiled, [x])
    assert formats == [False, False, True, True]


@pytest.fixture
def uncached():
    with torch._inductor.config.patch(fx_graph_cache=False):  # it would hide a change to how a graph is lowered
        yield


def test_an_op_accepts_the_tensors_that_inductor_pads(device, uncached, planned, monkeypatch):
    """A plane of 38 x 38 is what Inductor pads on a GPU. Here it does so on a CPU too."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.batch, self.layer = normops.BatchNorm2d(8), normops.LayerNorm(8, dim=1)

        def forward(self, x):
            return self.layer(self.batch(x * 2, x * x, "relu") * 3).tanh()

    copies, stage = [], Plan.stage

    def record_copy(plan, name, *arguments):
        copies.append((plan.name, name))
        stage(plan, name, *arguments)

    monkeypatch.setattr(Plan, "stage", record_copy)
    model, x = Block().to(device), randn(2, 8, 38, 38, device=device)
    twin = copy.deepcopy(model)
    compiled = torch.compile(twin, fullgraph=True, options={"disable_padding_cpu": False})
    with normops.use_backend(choice.default(x.device)):
        assert_same_steps(model, twin, compiled, [x])
    assert {name for name, _ in planned} >= {"channel_backward", "row_backward"}
    assert copies, "Inductor padded no tensor"


@pytest.mark.parametrize("frozen", [False, True], ids=["training", "frozen"])
def test_the_image_size_may_change(device, uncached, frozen):
    """Sizes 16 and 15 give the norm the same input, and differ in the one that the convolution saves."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.norm = nn.Conv2d(16, 16, 3, 2, 1, bias=False), normops.BatchNorm2d(16)
            self.norm.train(not frozen).requires_grad_(not frozen)

        def forward(self, x):
            return self.norm(self.convolution(x), activation="relu")

    model = Block().to(device)
    weight = model.convolution.weight
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    name = choice.default(weight.device) if frozen else None  # by default, Inductor takes a frozen norm
    with normops.use_backend(name), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for size in (16, 12) if frozen else (16, 15, 12):
            x = torch.randn(4, 16, size, size, device=device)
            grads = [torch.autograd.grad(call(x).sin().sum(), weight) for call in (compiled, model)]
            assert_close(*grads, atol=2e-4, rtol=2e-4)


def test_a_compiled_eval_backward_uses_the_statistics_of_its_forward(device):
    norm, x = normops.BatchNorm1d(4, device=device).eval(), randn(6, 4, device=device)
    y = torch.compile(norm, fullgraph=True)(x)
    norm.train()(10 * x.detach() + 5)
    y.sum().backward()
    assert_close(x.grad, torch.full_like(x, (1 + 1e-5) ** -0.5))
    assert_close(norm.weight.grad, x.detach().sum(0) * (1 + 1e-5) ** -0.5)


@pytest.mark.parametrize("shape", [(3, 7), (3, 1100), (1100, 7)], ids=str)
def test_constants_stay_exact_under_inductor(device, shape):
    def both(x):
        return normops.layer_norm(x, shape[1]), normops.batch_norm(x, None, None, training=True)

    x = torch.full(shape, 1.2345e10, device=device)
    assert not any(y.any() for y in torch.compile(both, fullgraph=True)(x))
