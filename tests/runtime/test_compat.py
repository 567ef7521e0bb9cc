"""Each private name of torch and Triton that normops uses still exists, and still means what it did."""

import ast
import functools
import inspect
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from normops import _compat


def graphs_of(function, *calls):
    """The graphs that torch.compile makes for these calls, with every size a symbol."""
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True)
    for arguments in calls:
        compiled(*arguments)
    return graphs


def test_evaluated_while_compiling():
    @_compat.evaluated_while_compiling
    def is_traced():
        return torch.compiler.is_dynamo_compiling()

    (graph,) = graphs_of(lambda x: x.sin() if is_traced() else x.cos(), [torch.ones(2)])
    assert "cos" in graph.code


def test_never_compiled_alone():
    @_compat.never_compiled_alone
    def inner(x):
        return x.sin()

    @_compat.never_compiled_alone
    def marked_outer(x):
        return inner(x)

    def outer(x):
        return inner(x)

    assert len(graphs_of(outer, [torch.ones(2)])) == 1
    assert not graphs_of(marked_outer, [torch.ones(2)])


def test_never_compiled():
    def inner(x):
        return x.sin()

    @_compat.never_compiled
    def outer(x):
        return inner(x)

    assert not graphs_of(outer, [torch.ones(2)])


def test_keep_in_graph_and_marked_as_compiling():
    seen = []

    def node(x):
        with _compat.marked_as_compiling():
            seen.append(torch.compiler.is_compiling())
        return x.sin()

    _compat.keep_in_graph(node)
    torch.compiler.reset()
    torch.compile(lambda x: node(x), backend="aot_eager", fullgraph=True)(torch.ones(2, requires_grad=True))
    assert len(seen) > 1, "Dynamo and AOTAutograd each run it"
    assert all(seen)
    node(torch.ones(2))
    assert not seen[-1]
    assert not torch.compiler.is_compiling()


def test_the_current_saved_tensor_hooks():
    assert _compat.CAN_INSPECT_AUTOGRAD
    assert _compat.current_saved_tensor_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.clone):
        assert _compat.current_saved_tensor_hooks() == (torch.detach, torch.clone)
    assert _compat.takes_saved_tensor_hooks()
    with torch.autograd.graph.disable_saved_tensors_hooks("no hooks"):
        assert not _compat.takes_saved_tensor_hooks()


def test_hide_from_selective_checkpoint():
    x = torch.ones(2, requires_grad=True)
    context_fn = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.sin.default])
    with torch.autograd.graph.saved_tensors_hooks(_compat.hide_from_selective_checkpoint(torch.detach), torch.detach):
        y = checkpoint(torch.sin, x, use_reentrant=False, context_fn=context_fn)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], x.cos())


def test_after_backward():
    events, x = [], torch.ones(2, requires_grad=True)
    y = x.sin()
    y.register_hook(lambda grad: _compat.after_backward(lambda: events.append("after")))
    x.register_hook(lambda grad: events.append(_compat.is_in_backward()))
    y.sum().backward()
    assert events == [True, "after"]
    assert not _compat.is_in_backward()


def test_versions_and_bases():
    x = torch.ones(4)
    probe, view = _compat.version_probe(x), x[1:]
    view.zero_()
    assert _compat.version_of(probe) == _compat.version_of(x) == 1
    assert probe.untyped_storage().nbytes() == 0
    assert _compat.base_of(view) is _compat.base_of(x) is x


def test_is_torchs_own():
    class Foreign(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x)

    hooked, x = nn.Identity(), torch.ones(2, requires_grad=True)
    hooked.register_full_backward_hook(lambda *_: None)
    nodes = [y.grad_fn for y in (x.sin(), hooked(x), Foreign.apply(x))]
    assert list(map(_compat.is_torchs_own, nodes)) == [True, True, False]


def test_copied_from():
    y = torch.ones(4, requires_grad=True).sin()
    assert _compat.copied_from(y.half()) is _compat.copied_from(y.clone()) is y.grad_fn
    changed = y.half()
    changed.detach().zero_()
    for other in y, y.detach(), changed, y.to("meta"), y.chunk(2)[1].half():
        assert _compat.copied_from(other) is None


SIZES = [torch.ones(3)], [torch.ones(4)], [torch.ones(9)]


def test_statically_true():
    assert len(graphs_of(lambda x: x + _compat.statically_true(len(x) > 5), *SIZES)) == 1
    assert _compat.statically_true(2 > 1)


def test_holds_in_this_call():
    shapes = ShapeEnv()
    size = shapes.create_symintnode(shapes.create_symbol(9, ConstantSource("size")), hint=9)
    assert [_compat.holds_in_this_call(size > bound) for bound in (5, 20)] == [True, False]
    assert not shapes.guards
    assert not _compat.holds_in_this_call(shapes.create_unbacked_symint() > 5)


def test_guard_or_false():
    assert len(graphs_of(lambda x: x + _compat.guard_or_false(len(x) > 5), *SIZES)) == 2
    count_is_zero = torch.compile(
        lambda x: x + _compat.guard_or_false(len(x.nonzero()) == 0), backend="eager", fullgraph=True
    )
    assert not count_is_zero(torch.zeros(2)).any()


def test_uses_native_batch_norm():
    with FakeTensorMode():
        x = torch.empty(4, 3, 5, device="cuda")
        weight = torch.empty(3, device="cuda")
        assert _compat.uses_native_batch_norm(x, None, None, True, 1e-5) is True
        with torch.backends.cudnn.flags(enabled=False):
            assert _compat.uses_native_batch_norm(x, weight, weight, True, 1e-5) is True


def test_guarded_constant():
    assert len(graphs_of(lambda x: x + _compat.guarded_constant(len(x)), *SIZES)) == 3


def test_is_fake():
    x = FakeTensorMode().from_tensor(torch.ones(9))
    assert _compat.is_fake(x)
    assert not _compat.is_fake(torch.ones(9))


def test_before_old_inductor_lowers(monkeypatch):
    from torch._inductor import graph as lowering

    monkeypatch.setattr(lowering, "mark_nodes_dislike_padding", lowering.mark_nodes_dislike_padding)
    seen = []
    _compat.before_old_inductor_lowers(seen.append)
    module = torch.fx.symbolic_trace(lambda x: x.sin())
    lowering.GraphLowering(module, [torch.ones(2)])
    assert seen == ([module.graph] if torch.__version__ < "2.16" else [])


def test_tracing_state_untraced_and_is_exporting():
    seen = []

    class Probe(nn.Module):
        def forward(self, x):
            seen.append((_compat.is_exporting(), bool(_compat.tracing_state()), _compat.untraced(x.size, 0)))
            return x.sin()

    Probe()(torch.ones(2))
    torch.jit._get_trace_graph(Probe(), torch.ones(2))  # the tracer of ONNX export, which outlives torch.jit.trace
    torch.export.export(Probe(), (torch.ones(2),), strict=False)
    assert seen == [(False, False, 2), (True, True, 2), (True, False, 2)]
    assert {type(size) for *_, size in seen} == {int}
    (graph,) = graphs_of(lambda x: x.sin() if _compat.is_exporting() else x.cos(), [torch.ones(2)])
    assert "cos" in graph.code


def test_any_autocast_and_has_autocast_rule():
    with torch.autocast("cpu"):
        assert _compat.any_autocast()
    assert not _compat.any_autocast()
    assert _compat.has_autocast_rule("layer_norm", "cuda")
    assert not _compat.has_autocast_rule("relu", "cuda")


def test_traceable_assert():
    with pytest.raises(AssertionError, match="why"):
        _compat.traceable_assert(False, "why")


def test_is_transformed():
    x = torch.ones(2)
    assert torch.vmap(lambda row: row * _compat.is_transformed([row]))(x).all()
    with forward_ad.dual_level():
        assert _compat.is_transformed([None, forward_ad.make_dual(x, x)])
        assert not _compat.is_transformed([None, x])


def test_is_batched_gradient():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x.sin()
    y.register_hook(lambda grad: seen.append(_compat.is_batched_gradient(grad)))
    torch.autograd.grad(y, x, torch.ones(2), retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [False, True]


def test_disables_torch_function():
    assert _compat.disables_torch_function(nn.Parameter)
    assert not _compat.disables_torch_function(torch.Tensor)


def test_ragged_dim():
    jagged = torch.nested.nested_tensor([torch.ones(2, 3, 4), torch.ones(5, 3, 4)], layout=torch.jagged)
    for expected, x in (1, jagged), (2, jagged.transpose(1, 2)):
        assert _compat.ragged_dim(x) == _compat.ragged_dim(SimpleNamespace(shape=x.shape)) == expected


def test_get_const_data_ptr():
    x = torch.ones(4)[1:]
    expected, clone = x.data_ptr(), _compat.lazy_clone(x)
    assert _compat.get_const_data_ptr(x) == _compat.get_const_data_ptr(clone) == expected


def test_lazy_clone_and_is_copy_on_write():
    x = torch.ones(4)
    clone = _compat.lazy_clone(x)
    assert _compat.is_copy_on_write(x)
    x.numpy()[:] = 2
    assert not _compat.is_copy_on_write(x)
    assert clone.tolist() == [1] * 4


def test_replay_in_checkpoint():
    is_observed, results = True, []

    def segment(x):
        assert _compat.is_in_checkpoint()
        results.append(_compat.replay_in_checkpoint(0, is_observed))
        results.append(_compat.replay_in_checkpoint(0, not is_observed))
        return x.sin()

    y = checkpoint(segment, torch.ones(2, requires_grad=True), use_reentrant=False)
    assert not _compat.is_in_checkpoint()
    is_observed = False
    y.sum().backward()
    assert results == [True, False, True, False]


def test_has_function_mode():
    class CustomMode(torch.overrides.BaseTorchFunctionMode):
        pass

    assert not _compat.has_function_mode()
    with torch.device("cpu"):
        assert not _compat.has_function_mode()
        with CustomMode():
            assert _compat.has_function_mode()


def test_the_bases_of_torchs_norms():
    def bases(kind):
        return [issubclass(kind, b) for b in (_compat.BatchNormBase, _compat.InstanceNormBase, _compat.RunningNormBase)]

    for kind in nn.BatchNorm1d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.LazyBatchNorm2d:
        assert bases(kind) == [True, False, True]
    assert bases(nn.InstanceNorm2d) == [False, True, True]


def test_the_attributes_of_a_module_that_are_read_in_place():
    norm = nn.BatchNorm2d(3)
    assert nn.Sequential(norm)._modules == {"0": norm}
    assert norm._parameters["weight"] is norm.weight
    assert norm._buffers["running_mean"] is norm.running_mean
    assert norm.register_forward_pre_hook(print).id in norm._forward_pre_hooks
    with pytest.raises(ValueError, match="expected 4D input"):
        norm._check_input_dim(torch.ones(2, 3))


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_has_hooks_has_global_hooks_and_is_watched(kind, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)  # torch never resets it
    module = nn.Identity()

    def answers():
        return _compat.has_hooks(module), _compat.has_global_hooks(), _compat.is_watched(module)

    with getattr(module, f"register_{kind}")(print):
        assert answers() == (True, False, True)
    with getattr(nn.modules.module, f"register_module_{kind}")(print):
        assert answers() == (False, True, True)
    assert answers() == (False, False, False)
    module.compile()
    assert answers() == (False, False, True)


def test_interpreter_patching_once(monkeypatch):
    interpreter, patched = pytest.importorskip("triton.runtime.interpreter"), []
    assert "_patch_lang(self.fn)" in inspect.getsource(interpreter.InterpretedFunction)
    monkeypatch.setattr(interpreter, "_patch_lang", patched.append)
    with _compat.interpreter_patching_once():
        for function in graphs_of, test_ragged_dim, inspect.getsource:
            interpreter._patch_lang(function)
    assert patched == [graphs_of, inspect.getsource]
    assert interpreter._patch_lang == patched.append
    monkeypatch.delattr(interpreter, "_patch_lang")
    with _compat.interpreter_patching_once():
        assert not hasattr(interpreter, "_patch_lang")


def test_watching_operators():
    x, seen = torch.zeros(2), []
    with _compat.watching_operators(lambda call: seen.append((call, x.tolist()))):
        x.add_(x.new_ones(2), alpha=3)
    call, before = seen[-1]
    assert (call.name, call.written, call.arguments["alpha"], before) == ("aten::add_", ["self"], 3, [0, 0])
    assert call.arguments["self"] is x
    assert x.tolist() == [3, 3]


def test_each_name_has_a_test_here():
    defined = []
    for node in ast.parse(inspect.getsource(_compat)).body:
        if isinstance(node, ast.FunctionDef):
            defined.append(node.name)
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            if not ast.unparse(node.value).startswith(("TypeVar", "ParamSpec")):
                defined.append(node.targets[0].id)
    tested = set(re.findall(r"_compat\.(\w+)", inspect.getsource(sys.modules[__name__])))
    assert not {name for name in defined if not name.startswith("_")} - tested


def test_no_private_name_is_used_without_a_fallback():
    package = Path(_compat.__file__).parent
    private = re.compile(r"\b(torch|triton|tl|nn|F|dist)(\.\w+)*\._(?!_)\w+")
    type_checking_body = re.compile(r"^if TYPE_CHECKING:\n(    .*\n)+", re.MULTILINE)
    found = set()
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(type_checking_body.sub("if False: pass\n", path.read_text()))):
            if isinstance(node, ast.ImportFrom) and not node.level:
                found |= {(path.name, f"{node.module}.{alias.name}") for alias in node.names}
            elif isinstance(node, (ast.Attribute, ast.Import)):
                found.add((path.name, ast.unparse(node).removeprefix("import ")))
    before_2_14 = {"torch._guards", "torch._guards.TracingContext", "torch._guards.TracingContext.try_get"}
    before_2_14.add("torch.compiler._is_compiling_flag")
    assert {item for item in found if private.match(item[1])} == {("_compat.py", name) for name in before_2_14}
