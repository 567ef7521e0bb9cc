"""Arguments that torch takes, though few programs pass them: each gives what torch's functions give."""

import io
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import randn
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import normops
from normops.backends import native

WIDTH = 8
PLAIN = {
    "layer_norm": lambda f, x, w: f.layer_norm(x, [WIDTH], w, w),
    "rms_norm": lambda f, x, w: f.rms_norm(x, [WIDTH], w),
    "batch_norm": lambda f, x, w: f.batch_norm(x, None, None, w, w, True),
}
# Each fused call, and the same from torch's functions.
FUSED = {
    "add": (
        lambda x, w: normops.add_layer_norm(x, x.sin(), [WIDTH], w, w),
        lambda x, w: (F.layer_norm(x + x.sin(), [WIDTH], w, w), x + x.sin()),
    ),
    "gate": (
        lambda x, w: normops.rms_norm(x, [WIDTH], w, gate=x, out_dtype=torch.float16),
        lambda x, w: (F.rms_norm(x, [WIDTH], w) * F.silu(x)).half(),
    ),
    "offset": (
        lambda x, w: normops.rms_norm(x, [WIDTH], w, weight_offset=1.0),
        lambda x, w: F.rms_norm(x, [WIDTH]) * (1 + w),
    ),
    "dim": (
        lambda x, w: normops.layer_norm(x.T, [WIDTH], w, dim=0),
        lambda x, w: F.layer_norm(x, [WIDTH], w).T,
    ),
    "relu": (
        lambda x, w: normops.batch_norm(x, None, None, w, None, True, residual=x, activation="relu"),
        lambda x, w: F.relu(F.batch_norm(x, None, None, w, None, True) + x),
    ),
}
plain = pytest.mark.parametrize("call", PLAIN.values(), ids=PLAIN)


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


# Tensors that were made under inference mode.


def made_in_inference(x):
    with torch.inference_mode():
        return x.clone()


@plain
@pytest.mark.parametrize("replayed", [True, False], ids=["c++", "python"])
def test_inference_input_with_a_weight_that_learns(kernels, call, replayed, monkeypatch):
    if not replayed:
        monkeypatch.setattr(native, "extension", lambda: None)
    x, w = randn(5, WIDTH, device=kernels.device, grad=False), randn(WIDTH, device=kernels.device)
    expected = torch.autograd.grad(call(F, x, w).sin().sum(), w)
    for _ in range(2):
        y = call(normops, frozen := made_in_inference(x), w)
        with torch.inference_mode():
            frozen.zero_()  # no version counter records this
        assert_close(torch.autograd.grad(y.sin().sum(), w), expected)


def test_inference_buffers_with_input_that_learns(kernels):
    x, ones = randn(5, WIDTH, device=kernels.device), made_in_inference(torch.ones(WIDTH, device=kernels.device))
    y = normops.batch_norm(x, ones, ones * 4, ones, ones, eps=0.0)
    assert_close(torch.autograd.grad(y.sum(), x)[0], torch.full_like(x, 0.5))


# Subclasses that give torch's functions a meaning of their own.


class Tenths(torch.Tensor):
    """Stores ten times its value, and decodes itself for torch.nn.functional's norms."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (F.layer_norm, F.rms_norm, F.batch_norm):
            args, kwargs = tree_map_only(cls, lambda x: x.as_subclass(torch.Tensor).float() / 10, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)


class AtenOnly(torch.Tensor):
    """A wrapper that knows torch's operators and no others."""

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func.namespace != "aten":
            raise NotImplementedError(func)
        args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return func(*args, **kwargs)


def tenths(*shape, dtype=torch.float32):
    return torch.randint(-20, 20, shape).to(dtype).as_subclass(Tenths)


@plain
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_a_subclass_is_not_read_raw(planned, call, dtype):
    x, w = torch.randn(5, WIDTH), torch.randn(WIDTH)
    call(normops, x, w)  # a remembered call must not serve the others
    planned.clear()
    for tensors in (x, tenths(WIDTH, dtype=dtype)), (tenths(5, WIDTH, dtype=dtype), w), (x, AtenOnly(w)):
        assert_close(call(normops, *tensors), call(F, *tensors), rtol=0, atol=0)
    assert not planned


@pytest.mark.parametrize("case", FUSED)
def test_a_subclass_in_a_fused_call(case):
    x, w = randn(5, WIDTH), tenths(WIDTH, dtype=torch.int8)
    assert_close(*(function(x, w) for function in FUSED[case]))


@plain
def test_a_subclass_under_compile(call):
    x, w = torch.randn(5, WIDTH), tenths(WIDTH)
    compiled = torch.compile(lambda x, w: call(normops, x, w), backend="eager")
    assert_close(compiled(x, w), call(F, x, w))


def test_a_refused_call_with_a_subclass_changes_nothing():
    mean, var, count = torch.zeros(WIDTH), torch.ones(WIDTH), torch.tensor(0)
    arguments = torch.randn(5, WIDTH), mean, var, tenths(WIDTH), None, True
    with pytest.raises(ValueError, match="activation must be"):
        normops.batch_norm(*arguments, activation="tanh", num_batches_tracked=count)
    with pytest.raises(RuntimeError, match="residual of shape"):
        normops.batch_norm(*arguments, residual=torch.ones(3), num_batches_tracked=count)
    assert not mean.any()
    assert count == 0


# NumPy's integers.


@pytest.mark.parametrize("kind", [np.int64, np.int32, np.uint8])
def test_numpy_sizes_take_the_fast_path(planned, kind):
    x = randn(WIDTH, 4)
    for size, dim in (WIDTH, 0), (4, 1), (WIDTH, 0):
        y = normops.layer_norm(x, (kind(size),), dim=kind(dim))
        assert_close(y, F.layer_norm(x.movedim(dim, 1), [size]).movedim(1, dim))
        assert y.grad_fn.name() == "RowNormBackward"
    assert planned == [("row_forward", "cpu")] * 2


@pytest.mark.parametrize("name", [None, "cpu"])
@pytest.mark.parametrize(("kind", "fullgraph"), [(np.int64, True), (np.int32, False)])  # as far as torch's own go
def test_numpy_sizes_compile(kind, fullgraph, name):
    shape, x = (kind(WIDTH),), randn(5, WIDTH)

    def function(library, x):
        return library.layer_norm(x, shape) + library.rms_norm(x, shape)

    compiled = torch.compile(function, backend="aot_eager", fullgraph=fullgraph)
    with normops.use_backend(name):
        assert_close(compiled(normops, x), function(F, x))
        shape = (kind(WIDTH + 1),)
        with pytest.raises(RuntimeError, match="normalized_shape"):
            compiled(normops, x)


def test_a_size_that_is_no_integer():
    with pytest.raises(TypeError, match="'float' object cannot be interpreted as an integer"):
        normops.layer_norm(torch.ones(2, 3), [3.5])


# A batch counter on another device.


def test_a_counter_on_the_meta_device(backend):
    stock, ours = (library.BatchNorm1d(WIDTH, device=backend.device) for library in (nn, normops))
    stock.num_batches_tracked = ours.num_batches_tracked = torch.tensor(0, device="meta")
    for function in ours, ours, torch.compile(ours, backend="eager", fullgraph=True):
        x = randn(5, WIDTH, device=backend.device)
        assert_close((function(x), ours.running_var), (stock(x), stock.running_var))
    ours.momentum = None
    with pytest.raises(RuntimeError, match="num_batches_tracked is on the meta device"):
        ours(x)
    assert_close(ours.running_var, stock.running_var)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_counter_on_the_cpu_counts_the_batches_of_another_device(momentum):
    x, vector, count = torch.empty(5, WIDTH, device="meta"), torch.empty(WIDTH, device="meta"), torch.tensor(3)
    normops.batch_norm(x, vector, vector, training=True, momentum=momentum, num_batches_tracked=count)
    assert count == 4


# Tracing.


class Traced(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.batch = nn.Parameter(torch.randn(WIDTH)), normops.BatchNorm1d(WIDTH)

    def forward(self, x):
        w = self.weight
        y, h = normops.add_layer_norm(x, x.sin(), [WIDTH], w, w, scale=x[:, :1])
        y = normops.layer_norm(y, y.shape[-1:], w) + normops.layer_norm(h, [WIDTH, WIDTH])
        y = normops.layer_norm(y, [WIDTH], w, dim=1) + normops.layer_norm(y, y.shape[-1:])
        y = normops.rms_norm(y, [WIDTH], w, weight_offset=1.0, round_to=torch.float32, gate=h) + y
        return self.batch(normops.rms_norm(y, [WIDTH], w), x, "relu")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("traced_first", [False, True])
def test_onnx_by_tracing_takes_any_batch(traced_first):
    runtime = pytest.importorskip("onnxruntime")
    if traced_first and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")
    model, example, file = Traced().eval(), torch.randn(2, WIDTH, WIDTH), io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        exported = torch.jit.trace(model, example) if traced_first else model
        torch.onnx.export(exported, (example,), file, dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "batch"}})
    x = torch.randn(5, WIDTH, WIDTH)
    (y,) = runtime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(y), model(x), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
def test_a_traced_width_may_change():
    traced = torch.jit.trace(lambda x: normops.layer_norm(x, x.shape[-1:]), torch.randn(2, 3))
    assert_close(traced(x := torch.randn(4, 5)), F.layer_norm(x, [5]))
