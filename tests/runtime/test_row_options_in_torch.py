"""`quantize`, `input_scale` and `gate_activation` in modules, under torch's tools, and on the fast path."""

import copy
import inspect
import pickle
import sys

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from oracle import randn
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.testing import assert_close

import normops
from normops import Quantization, Quantized
from normops.families.rows.declaration import RowSettings, RowTensors, resolve_options
from normops.families.rows.ops import ROW_FORWARD, ROW_QUANTIZE

E4M3, INT8 = torch.float8_e4m3fn, torch.int8
SCALINGS = {
    "row": Quantization(INT8),
    "block": Quantization(E4M3, block=16),
    "static": Quantization(E4M3, scale=torch.tensor(0.01)),
    "number": Quantization(INT8, scale=0.05),
}
scalings = pytest.mark.parametrize("quantize", SCALINGS.values(), ids=SCALINGS)


def assert_same_pair(got, expected):
    """Two orders of summation may round a few values to neighbouring steps."""
    assert type(got) is Quantized
    assert got.data.dtype == expected.data.dtype
    assert_close(got.scale, expected.scale)
    assert (got.data.float() != expected.data.float()).float().mean() < 0.01


class Quantizing(nn.Module):
    def __init__(self, quantize):
        super().__init__()
        self.norm, self.quantize = normops.AddLayerNorm(40, quantize=quantize).requires_grad_(False), quantize

    def forward(self, x, residual):
        y, h = self.norm(x, residual, input_scale=residual[:, :1])
        return y, h, normops.rms_norm(h, 40, quantize=self.quantize)


def compiled(backend):
    def transform(model, inputs):
        torch.compiler.reset()
        return torch.compile(model, backend=backend, fullgraph=True, dynamic=True)

    return transform


def exported(model, inputs):
    batch = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, inputs, dynamic_shapes=(batch, batch))
    assert "normops" not in program.graph_module.code
    return program.module()


TOOLS = {
    "compile": compiled("aot_eager"),
    "export": exported,
    "fx": lambda model, inputs: torch.fx.symbolic_trace(model),
    "pickle": lambda model, inputs: pickle.loads(pickle.dumps(model)),
}


def check_tool(model, transform):
    twin = transform(model, (torch.randn(3, 5, 40), torch.randn(3, 5, 40)))
    for batch in 3, 4:
        inputs = torch.randn(batch, 5, 40), torch.randn(batch, 5, 40)
        (y, h, z), expected = twin(*inputs), model(*inputs)
        assert_same_pair(y, expected[0]), assert_close(h, expected[1]), assert_same_pair(z, expected[2])
        assert y.scale.stride() == expected[0].scale.stride()


@scalings
@pytest.mark.parametrize("tool", TOOLS)
def test_quantize_under_torchs_tools(tool, quantize):
    with normops.use_backend("cpu"):
        check_tool(Quantizing(quantize), TOOLS[tool])


def test_inductor_quantises_a_small_call_itself(planned):
    check_tool(Quantizing(SCALINGS["block"]), compiled("inductor"))


@scalings
def test_quantize_under_vmap_on_meta_and_on_empty_input(quantize):
    x = torch.randn(3, 5, 40)
    expected = normops.rms_norm(x, 40, quantize=quantize)
    data = torch.vmap(lambda part: normops.rms_norm(part, 40, quantize=quantize).data)(x)
    assert_same_pair(Quantized(data, expected.scale), expected)
    if quantize.scale is None:
        meta = normops.rms_norm(x.to("meta"), 40, quantize=quantize)
        assert [(t.shape, t.stride(), t.dtype) for t in meta] == [(t.shape, t.stride(), t.dtype) for t in expected]
    for shape in (0, 40), (3, 0):
        assert normops.rms_norm(torch.ones(shape), shape[1], quantize=quantize).data.shape == shape


@scalings
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_quantize_a_nested_tensor(layout, quantize):
    parts = [torch.randn(3, 40), torch.randn(5, 40)]
    x = torch.nested.nested_tensor(parts, layout=layout)
    if layout == torch.strided and quantize.dtype == E4M3:
        with pytest.raises(NotImplementedError, match=r"no strided nested tensors of float8: use layout=torch\.jagged"):
            normops.rms_norm(x, 40, quantize=quantize)
        quantize = quantize._replace(dtype=INT8)
    (data, scale), h = normops.add_rms_norm(x, x, 40, quantize=quantize)
    for i, part in enumerate(parts):
        own = Quantized(data.unbind()[i], scale.unbind()[i] if quantize.scale is None else scale)
        assert_close((own, h.unbind()[i]), normops.add_rms_norm(part, part, 40, quantize=quantize), rtol=0, atol=0)


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_the_options_on_dtensors(mesh):
    x, input_scale = torch.randn(4, 3, 40), torch.randn(4, 1, 40)
    own_x, own_scale = (distribute_tensor(t, mesh, [Shard(0)]) for t in (x, input_scale))
    for quantize in SCALINGS.values():
        y, h = normops.add_rms_norm(own_x, own_x, 40, input_scale=own_scale, quantize=quantize)
        expected, expected_h = normops.add_rms_norm(x, x, 40, input_scale=input_scale, quantize=quantize)
        scale = y.scale.to_local() if quantize.scale is None else y.scale
        assert_close((y.data.to_local(), scale, h.to_local()), (*expected, expected_h), rtol=0, atol=0)
        assert (y.scale.shape, y.scale.stride(), scale.stride()) == (scale.shape, *[expected.scale.stride()] * 2)
    y, h = normops.add_rms_norm(own_x, None, 40, dropout_p=0.5, quantize=SCALINGS["row"])
    assert torch.equal(y.data.to_local(), normops.rms_norm(h.to_local(), 40, quantize=SCALINGS["row"]).data)


@scalings
def test_a_call_that_needs_a_gradient_is_refused(quantize):
    norm, x = normops.RMSNorm(40, quantize=quantize), torch.randn(2, 40)
    with torch.no_grad():
        assert not any(t.requires_grad for t in norm(x))  # and the fast path now knows the call
    with pytest.raises(RuntimeError, match=r"quantize is for inference .* weight needs one: .*torch\.no_grad"):
        norm(x)
    norm.requires_grad_(False)
    with pytest.raises(RuntimeError, match="input needs one"):
        torch.func.grad(lambda x: norm(x).scale.sum())(x)
    with pytest.raises(RuntimeError, match="input needs one"):
        torch.func.jvp(lambda x: norm(x).scale, (x,), (x,))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"quantize": INT8}, TypeError, r"must be a Quantization, such as Quantization\(torch.int8\)"),
        ({"quantize": (INT8, None, None)}, TypeError, "must be a Quantization"),
        ({"quantize": Quantization(torch.float16)}, TypeError, "but not to torch.float16"),
        ({"quantize": Quantization("int8")}, TypeError, "but not to 'int8'"),
        ({"quantize": Quantization(INT8, 0)}, ValueError, "block must be at least 1, but is 0"),
        ({"quantize": Quantization(INT8, 0.5)}, TypeError, "block must be a number of columns, but is 0.5"),
        ({"quantize": Quantization(INT8, torch.tensor(0.5))}, TypeError, "block must be a number of columns"),
        ({"quantize": Quantization(INT8, 16, torch.tensor(1.0))}, ValueError, "cannot go with block=16"),
        ({"quantize": Quantization(INT8, scale=0)}, ValueError, "must be positive"),
        ({"quantize": Quantization(INT8, scale="1")}, TypeError, "must be a Tensor or a number, not str"),
        ({"quantize": Quantization(INT8, scale=torch.ones(8))}, RuntimeError, r"one float32, but .* shape \[8\]"),
        ({"quantize": Quantization(INT8, scale=torch.ones(1).half())}, RuntimeError, "but is torch.float16"),
        ({"quantize": Quantization(INT8), "out_dtype": torch.float16}, ValueError, "has no meaning with quantize"),
        ({"gate_activation": "relu"}, ValueError, "gate_activation must be 'silu' or 'sigmoid', but is 'relu'"),
    ],
)
def test_senseless_options_are_refused_by_functions_and_constructors(options, error, message):
    normops.rms_norm(torch.ones(4, 8), 8, quantize=Quantization(INT8))  # the fast path must not mistake them for this
    with pytest.raises(error, match=message):
        normops.rms_norm(torch.ones(4, 8), 8, **options)
    with pytest.raises(error, match=message):
        normops.AddLayerNorm(8, **options)


def test_senseless_tensors():
    x = torch.ones(4, 8)
    with pytest.raises(RuntimeError, match=r"input_scale of shape \[4\] does not broadcast"):
        normops.add_rms_norm(x, x, 8, input_scale=torch.ones(4))
    with pytest.raises(TypeError, match="input_scale must be a Tensor, not float"):
        normops.add_rms_norm(x, x, 8, input_scale=0.5)
    with pytest.raises(RuntimeError, match="the static scale is on meta and input is on cpu"):
        normops.rms_norm(x, 8, quantize=Quantization(INT8, scale=torch.ones(1, device="meta")))


def test_numpy_numbers_are_taken():
    x = torch.randn(2, 40)
    for given, plain in ((numpy.int64(16), None), (16, None)), ((None, numpy.float32(0.5)), (None, 0.5)):
        assert_close(*(normops.rms_norm(x, 40, quantize=Quantization(INT8, *each)) for each in (given, plain)))


def test_the_quantising_op_passes_opcheck_and_refuses_what_its_kernels_lack():
    x, static = torch.randn(2, 3, 40), torch.ones(1)
    for quantize, scale in (SCALINGS["row"], None), (SCALINGS["block"], None), (SCALINGS["row"], static):
        tensors = RowTensors(x, x, static_scale=scale)
        options = resolve_options(tensors, RowSettings(True, 40, 1e-5, quantize=quantize._replace(dtype=INT8)), 1)
        wanted = [True, scale is None, True]
        outcome = torch.library.opcheck(ROW_QUANTIZE.overload, (*tensors, *options, "cpu", wanted))
        assert set(outcome.values()) == {"SUCCESS"}
        spoilt = [(tensors, options._replace(block=block), wanted) for block in (-16, 24, 64)]
        spoilt += [(tensors, options._replace(quantize_dtype=dtype), wanted) for dtype in (None, torch.float16)]
        spoilt += [(tensors, options, [flag != (i == j) for j, flag in enumerate(wanted)]) for i in range(3)]
        spoilt += [(tensors._replace(static_scale=torch.ones(0)), options, [True, False, True])]
        for own_tensors, own_options, flags in spoilt:
            with pytest.raises((ValueError, TypeError, RuntimeError)):
                ROW_QUANTIZE(own_tensors, own_options, "cpu", flags)
        with pytest.raises(ValueError, match="only row_quantize"):
            ROW_FORWARD(tensors, options, "cpu", [True, True, False, False])


def modules_entered(call):
    """Those of normops in which a second call runs Python."""
    call()
    entered = set()
    sys.setprofile(lambda frame, event, _: event == "call" and entered.add(frame.f_globals["__name__"]))
    try:
        call()
    finally:
        sys.setprofile(None)
    return {name for name in entered if name.startswith("normops")}


@pytest.mark.parametrize("scaling", ["row", "block", "static"])
def test_a_repeated_quantising_call_stays_in_the_public_function(scaling):
    x, quantize = torch.randn(3, 40), SCALINGS[scaling]
    assert modules_entered(lambda: normops.add_rms_norm(x, x, 40, quantize=quantize)) == {"normops.functional.rows"}


def test_a_remembered_call_reads_its_own_static_scale():
    x = torch.tensor([[-1.0, 1.0]])
    for scale in 0.5, 0.25, torch.tensor(0.125), torch.tensor(0.1):
        y = normops.rms_norm(x, 2, eps=0.0, quantize=Quantization(INT8, scale=scale))
        assert y.data[0, 1] == round(1 / float(scale))


@pytest.mark.parametrize("shape", [(40,), (2, 1, 40), (2, 3, 40)], ids=str)
def test_a_repeated_gated_step_stays_in_the_public_function(shape):
    x, gate, input_scale = randn(2, 3, 40), randn(2, 3, 40), randn(*shape)

    def step():
        results = normops.add_layer_norm(x, x, 40, input_scale=input_scale, gate=gate, gate_activation="sigmoid")
        torch.autograd.grad(results, (x, gate, input_scale), (x.detach(), x.detach()))

    assert modules_entered(step) == {"normops.functional.rows"}


def gated(x, residual, input_scale, gate, dropout_p=0.0):
    torch.manual_seed(0)
    options = {"gate": gate, "gate_activation": "sigmoid", "dropout_p": dropout_p}
    return normops.add_layer_norm(x, residual, 4, input_scale=input_scale, **options)


def gated_in_torch(x, residual, input_scale, gate):
    h = input_scale * x + residual
    return F.layer_norm(h, [4]) * gate.sigmoid(), h


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
@pytest.mark.parametrize("shape", [(4,), (2, 1, 4), (2, 1, 1)], ids=str)
def test_first_and_second_derivatives_of_a_gated_add(shape, dropout_p):
    inputs = [randn(*own, dtype=torch.float64) for own in ((2, 2, 4), (2, 2, 4), shape, (2, 2, 4))]
    with normops.use_backend("cpu"):
        assert torch.autograd.gradcheck(gated, (*inputs, dropout_p), fast_mode=True)
        assert torch.autograd.gradgradcheck(gated, (*inputs, dropout_p), fast_mode=True)


def test_a_gated_add_under_torch_func_and_the_compiler():
    inputs = tuple(randn(*shape) for shape in ((2, 3, 4), (2, 3, 4), (2, 1, 4), (2, 3, 4)))
    norm = normops.AddLayerNorm(4, gate_activation="sigmoid")

    def ours(x, residual, input_scale, gate):
        return norm(x, residual, gate=gate, input_scale=input_scale)

    def with_gradients(function):
        y, h = function(*inputs)
        return y, h, torch.autograd.grad((y * h).sum(), inputs)

    assert_close(torch.func.jvp(ours, inputs, inputs), torch.func.jvp(gated_in_torch, inputs, inputs))
    assert_close(torch.vmap(ours)(*inputs), gated_in_torch(*inputs))
    expected = with_gradients(gated_in_torch)
    for backend in None, "cpu":
        torch.compiler.reset()
        with normops.use_backend(backend):
            assert_close(with_gradients(torch.compile(ours, backend="aot_eager", fullgraph=True)), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")
def test_torchscript_takes_every_option_but_quantize():
    x, residual, input_scale, gate = (torch.randn(2, 3, 4) for _ in range(4))
    scripted = torch.jit.script(normops.AddLayerNorm(4, gate_activation="sigmoid", dropout_p=1.0))
    assert_close(scripted(x, residual, input_scale=input_scale)[1], residual)
    results = scripted.eval()(x, residual, gate=gate, input_scale=input_scale)
    assert_close(results, gated_in_torch(x, residual, input_scale, gate))
    assert_close(torch.jit.script(normops.RMSNorm(4, eps=0))(x), F.rms_norm(x, [4], eps=0))
    with pytest.raises(NotImplementedError, match="TorchScript cannot compile a norm with quantize"):
        torch.jit.script(nn.Sequential(normops.RMSNorm(4, quantize=SCALINGS["row"])))


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm", "AddLayerNorm", "AddRMSNorm"])
def test_a_module_takes_each_option_of_its_function(name):
    kind = getattr(normops, name)
    function = getattr(normops, name.replace("Add", "add_").replace("Norm", "_norm").lower())
    taken = {*inspect.signature(kind).parameters, *inspect.signature(kind.forward).parameters}
    assert set(inspect.signature(function).parameters) - {"input", "weight"} <= taken
    norm, x = kind(8), torch.randn(2, 8)
    assert "normops.dispatch.rows" not in modules_entered(lambda: norm(x))


def test_an_option_that_is_set_later_takes_effect_and_is_shown():
    norm, x = normops.RMSNorm(8), torch.randn(2, 8)
    before = norm(x, gate=x)
    norm.gate_activation, norm.eps = "sigmoid", 0.5
    assert_close(norm(x, gate=x), F.rms_norm(x, [8], eps=0.5) * x.sigmoid())
    assert not torch.allclose(copy.deepcopy(norm)(x, gate=x), before)
    norm.quantize = SCALINGS["row"]
    assert norm.requires_grad_(False)(x).data.dtype == INT8
    assert "gate_activation='sigmoid', quantize=Quantization(dtype=torch.int8" in repr(norm)


def test_a_subclass_may_have_its_own_attribute_named_as_an_option_of_the_add():
    norm, x = normops.LayerNorm(8), torch.randn(2, 8)
    norm.dropout_p = 0.5
    assert_close(norm(x), F.layer_norm(x, [8]))


def test_a_modules_static_scale_follows_its_device_but_not_its_dtype():
    scale = torch.tensor(0.0123)
    norm = normops.RMSNorm(8, quantize=Quantization(INT8, scale=scale)).requires_grad_(False).bfloat16()
    assert norm(torch.ones(2, 8).bfloat16()).scale is scale
    assert list(norm.state_dict()) == ["weight"]
    moved = norm.to("meta")(torch.ones(2, 8, device="meta")).scale
    assert (moved.device.type, moved.dtype) == ("meta", torch.float32)
    with pytest.raises(RuntimeError, match="the static scale is on meta"):
        norm.to_empty(device="cpu")(torch.ones(2, 8))


def test_autocast_and_post_norm_leave_a_quantised_result_as_it_is():
    x, quantize = torch.randn(2, 8), SCALINGS["row"]
    block = normops.PostNorm(normops.LayerNorm(8, quantize=quantize), nn.Tanh())
    with torch.no_grad(), torch.autocast("cpu"):
        assert_same_pair(block(x), normops.layer_norm(x + x.tanh(), 8, quantize=quantize))
