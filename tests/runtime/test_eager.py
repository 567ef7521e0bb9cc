"""The C++ fast path: it runs no Python, and nothing can tell it from the Python path but the clock."""

import contextlib
import gc
import itertools
import sys
import weakref

import pytest
import torch
from oracle import randn
from torch._dynamo import compiled_autograd
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import normops
from normops.backends import native

CALLS = {
    "layer_norm": lambda x, r, w: normops.layer_norm(x, [16], w, w),
    "add_rms_norm": lambda x, r, w: sum(normops.add_rms_norm(x, r, [16], w)),
    "dropout": lambda x, r, w: normops.add_layer_norm(x, r, [16], w, dropout_p=0.5)[0],
    "batch_norm": lambda x, r, w: normops.batch_norm(x, None, None, w, w, True, residual=r, activation="relu"),
}
calls = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func.name())
        return func(*args, **kwargs or {})


@pytest.fixture
def inputs(kernels):
    if kernels == ("triton", "cpu"):
        pytest.skip("interpreted kernels have no machine code to replay; the virtual GPU covers Triton's plans")
    return [randn(*shape, device=kernels.device) for shape in [(40, 16), (40, 16), (16,)]]


def step(call, inputs):
    torch.manual_seed(0)
    y = call(*inputs)
    return y, torch.autograd.grad(y, inputs, inputs[1].detach(), materialize_grads=True)


@calls
def test_a_repeated_call_runs_no_python(kernels, inputs, call):
    if kernels.name == "cuda" and call is CALLS["dropout"]:
        pytest.skip("this back end composes dropout in Python")
    step(call, inputs)
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_globals["__name__"]))
    try:
        step(call, inputs)
    finally:
        sys.setprofile(None)
    assert {name for name in entered if name.startswith("normops")} in (
        {"normops.functional.rows"},
        {"normops.functional.channels"},
    )


@pytest.mark.parametrize(("name", "hooked"), [("add_rms_norm", False), ("dropout", True), ("batch_norm", False)])
def test_compiled_autograd_takes_over_an_eager_graph(device, name, hooked):
    torch.compiler.reset()
    call, inputs = CALLS[name], [randn(*shape, device=device) for shape in [(40, 16), (40, 16), (16,)]]
    for frozen in (), (2,), (0, 1):
        for scale in 1, 2:  # the second time, the cached graph runs on other tensors
            tensors = [(scale * x.detach()).requires_grad_(i not in frozen) for i, x in enumerate(inputs)]
            wanted = [x for x in tensors if x.requires_grad]
            with torch.autograd.graph.save_on_cpu() if hooked else contextlib.nullcontext():
                loss = call(*tensors).sin().sum()
            expected = torch.autograd.grad(loss, wanted, retain_graph=True, allow_unused=True)
            with compiled_autograd._enable(torch.compile(backend="eager")):
                assert_close(torch.autograd.grad(loss, wanted, allow_unused=True), expected)


@calls
def test_without_the_extension_the_bits_are_the_same(inputs, call, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(native, "extension", lambda: None)
        slow = step(call, inputs)
    assert native.extension().remembered() == 0
    assert_close(step(call, inputs), slow, rtol=0, atol=0)


@calls
def test_a_dispatch_mode_sees_the_ops_and_gets_the_same_bits(inputs, call):
    fast = step(call, inputs)
    with Ops() as mode:
        slow = step(call, inputs)
    assert [name.rpartition("_")[2] for name in mode.seen if name.startswith("normops")] == ["forward", "backward"]
    assert_close(fast, slow, rtol=0, atol=0)


@calls
def test_a_subclass_keeps_its_type_and_gets_the_same_bits(inputs, call):
    class Tagged(torch.Tensor):
        pass

    fast, tagged = step(call, inputs)[0], step(call, [inputs[0].as_subclass(Tagged), *inputs[1:]])[0]
    assert type(tagged) is Tagged
    assert torch.equal(fast, tagged)


@calls
def test_saved_tensor_hooks_may_change_the_layout(inputs, call):
    expected, packed = step(call, inputs), []

    def unpack(index):
        x = packed[index]
        return x.new_zeros(2 * x.numel() + 1)[1::2].view(x.shape).copy_(x)

    with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(x.detach()) or len(packed) - 1, unpack):
        assert_close(step(call, inputs), expected, rtol=0, atol=0)
    assert packed


@calls
def test_the_profiler_sees_both_directions(inputs, call):
    step(call, inputs)
    with torch.profiler.profile(acc_events=True) as profile:
        step(call, inputs)
    names = [event.name for event in profile.events()]
    assert sum(name.startswith("normops::") for name in names) == 2
    assert any(name.endswith("NormBackward") for name in names)


def test_each_change_of_a_call_gets_its_own_plan(inputs):
    x, _, w = (tensor.detach() for tensor in inputs)
    for _ in range(2):
        for view in x, x[:7], x[::2], x.half(), x.view(2, 20, 16).transpose(0, 1), torch._neg_view(x):
            for weight, eps in (w, 1e-5), (w, 0.5), (None, 0.5), (w.flip(0), 1), (w.repeat(2)[::2], 1):
                expected = torch.nn.functional.layer_norm(view.float(), [16], weight, eps=eps).to(view.dtype)
                assert_close(normops.layer_norm(view, [16], weight, eps=eps), expected)


def test_each_setting_is_in_the_key(inputs):
    x, r, w = (tensor.detach() for tensor in inputs)

    def batch(**settings):
        mean, var = torch.zeros_like(w), torch.ones_like(w)
        return normops.batch_norm(x, mean, var, **{"training": True} | settings), mean

    rows = {"eps": 0.5, "weight_offset": 1.0, "round_to": torch.float16, "out_dtype": torch.float16}
    adds = rows | {"residual_scale": 2.0, "residual_dtype": torch.float16, "dropout_p": 1.0}
    for function, changes in [
        (lambda **settings: normops.layer_norm(x, [16], w, **settings), rows),
        (lambda **settings: normops.rms_norm(x, [16], w, **settings), rows),
        (lambda **settings: normops.add_layer_norm(x, r, [16], w, **settings), adds),
        (lambda **settings: normops.add_rms_norm(x, r, [16], w, **settings), adds),
        (batch, {"eps": 0.5, "momentum": 0.5, "activation": "relu", "training": False}),
    ]:
        for name, value in changes.items():
            native.extension().forget()
            fresh = function(**{name: value})
            native.extension().forget()
            function()
            assert_close(function(**{name: value}), fresh, rtol=0, atol=0)


def test_a_run_time_number_may_change_with_no_new_plan(inputs, planned):
    def rows(x, r, w, number):
        return sum(normops.add_layer_norm(x, r, [16], w, eps=number, weight_offset=number, residual_scale=number))

    def batch(x, r, w, number):
        mean, var = torch.zeros_like(w), torch.ones_like(w)
        return normops.batch_norm(x, mean, var, w, None, True, number, number / 2, residual=r) + mean + var

    def run(function, number):
        return step(lambda *tensors: function(*tensors, number), inputs)

    for function, mode in itertools.product([rows, batch], [contextlib.nullcontext, Ops]):
        fresh = {}
        for number in 0.25, 0.5, 1.0, 3.0:
            native.extension().forget()
            with mode():
                fresh[number] = run(function, number)
        with mode():
            for number in 0.75, 1.0, 2.5:  # a plan may depend on how a number compares with 0 and 1
                run(function, number)
            count = len(planned)
            assert_close({number: run(function, number) for number in fresh}, fresh, rtol=0, atol=0)
        assert len(planned) == count


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_backward_has_the_numbers_of_its_own_forward(inputs, create_graph):
    x, r, w = inputs
    numbers = 0.25, 0.5, 0.75
    ys = [normops.add_layer_norm(x, r, [16], w, eps=n, weight_offset=n, residual_scale=n)[0] for n in numbers]
    for n, y in reversed(list(zip(numbers, ys))):
        expected = torch.nn.functional.layer_norm(x + n * r, [16], n + w, eps=n)
        found = torch.autograd.grad(y, inputs, r.detach(), create_graph=create_graph)
        assert_close(found, torch.autograd.grad(expected, inputs, r.detach()))


def test_a_remembered_call_still_refuses_a_bad_number():
    x = randn(4, 3)
    normops.batch_norm(x, None, None, training=True, eps=0.5)
    for eps in 0.0, -0.5:
        with pytest.raises(ValueError, match=f"eps must be positive during training, got {eps}"):
            normops.batch_norm(x, None, None, training=True, eps=eps)


def test_a_full_table_evicts_one_call_at_a_time(planned):
    extension = native.extension()
    x = torch.ones(extension.capacity + 100, 1)
    for _ in range(2):
        planned.clear()
        for rows in range(1, len(x) + 1):
            normops.rms_norm(x[:rows], [1])
        assert extension.remembered() == extension.capacity
    assert 100 <= len(planned) < len(x) / 10


def test_grad_modes(inputs):
    x = inputs[0]
    for _ in range(2):
        assert normops.rms_norm(x, [16]).requires_grad
        assert not normops.rms_norm(x.detach(), [16]).requires_grad
        with torch.no_grad():
            assert not normops.rms_norm(x, [16]).requires_grad
        with torch.inference_mode():
            frozen = normops.rms_norm(x, [16])
        assert frozen.is_inference()
        assert normops.rms_norm(frozen, [16], inputs[2]).requires_grad


def test_the_saved_sum_makes_no_cycle(inputs):
    gc.disable()
    try:
        reference = weakref.ref(normops.add_rms_norm(*inputs[:2], [16])[1].untyped_storage())
        assert reference() is None
    finally:
        gc.enable()


def test_a_long_graph_is_freed_without_recursion():
    x = randn(1, 4)
    for _ in range(100_000):
        x = normops.rms_norm(x, [4])
    assert x.grad_fn.name() == "RowNormBackward"
    del x


def test_a_python_error_in_the_backward_keeps_its_type(inputs, monkeypatch):
    y = normops.rms_norm(inputs[0], [16])
    monkeypatch.setattr(normops.families.rows.call.RowCall, "backward_wanted", lambda *_: {}["missing"])
    with pytest.raises(KeyError, match="missing"):
        y.sum().backward()


def test_a_backward_outlives_the_table(inputs):
    y = normops.rms_norm(inputs[0], [16])
    expected = torch.autograd.grad(y, inputs[0], inputs[1], retain_graph=True)
    native.extension().forget()
    assert_close(torch.autograd.grad(y, inputs[0], inputs[1]), expected)


@pytest.mark.parametrize(("offset", "remaining_bytes"), [(0, 0), (8, 0), (8, 95)])
@pytest.mark.parametrize("name", ["layer_norm", "batch_norm"])
def test_a_freed_or_shrunk_storage_raises(inputs, name, offset, remaining_bytes):
    """FSDP frees the flat buffer that its parameters are views of."""
    x, residual, _ = inputs
    weight = randn(64, device=x.device)[offset : offset + 16]
    y = CALLS[name](x, residual, weight)
    weight.untyped_storage().resize_(remaining_bytes)
    for call in lambda: CALLS[name](x, residual, weight), y.sum().backward:
        with pytest.raises(RuntimeError, match=f"weight needs {4 * (offset + 16)} bytes of storage"):
            call()


def test_a_copy_on_write_storage_is_copied_only_if_it_is_updated(inputs):
    tensors = [inputs[0].detach(), *(torch.ones(16, device=inputs[0].device) for _ in range(2))]
    normops.batch_norm(*tensors, training=True)
    expected = tensors[1].clone()
    clones = [torch._lazy_clone(tensor) for tensor in tensors]
    normops.batch_norm(*tensors, training=True)
    assert list(map(torch._C._is_cow_tensor, tensors)) == [True, False, False]
    assert torch.equal(clones[1], expected)
