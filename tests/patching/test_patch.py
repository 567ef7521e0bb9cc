"""`patch` changes the norms that it has shown to be safe, and they work wherever the stock ones do."""

import copy
import functools
import itertools
import pickle
import random

import foreign
import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close
from twins import assert_same, kernel_calls, requires_torchscript

import normops
from normops.patching.audit import auditor_of
from normops.patching.audit.tensors import Call
from normops.patching.forms import RowForm

KINDS = [nn.LayerNorm, nn.RMSNorm, nn.BatchNorm2d, *(kind for name, kind in vars(foreign).items() if "Norm" in name)]
kinds = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype")


def twins(kind):
    stock = kind(8)
    for tensor in stock.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2)
    ours = copy.deepcopy(stock)
    assert [entry.changed for entry in normops.patch(ours).entries] == [True]
    return stock, ours


def image(dtype=torch.float32):
    return torch.randn(3, 8, 5, 8).add(0.5).to(dtype).requires_grad_()


@kinds
def test_results_and_dtypes_are_the_stock_ones(kind, planned):
    pair = twins(kind)
    for dtype, weights, training in itertools.product(*[[torch.float32, torch.bfloat16]] * 2, [True, False]):
        x, results = image(dtype), []
        stock, ours = (copy.deepcopy(module).to(weights).train(training) for module in pair)
        try:
            expected = stock(x)
        except RuntimeError:
            continue
        planned.clear()
        normops.backends.native.extension().forget()
        for module, y in (stock, expected), (ours, ours(x)):
            results.append([y, *torch.autograd.grad(y, x, x.detach().cos().to(y.dtype)), *module.buffers()])
        assert planned
        tolerance = 1e-5 if dtype == weights == torch.float32 else 4e-2
        assert_close(*results, atol=tolerance, rtol=tolerance)
        assert results[0][0].stride() == results[1][0].stride()


@pytest.mark.parametrize("kind", [foreign.LlamaNorm, foreign.OlmoNorm, foreign.GemmaNorm, foreign.T5LayerNorm])
def test_the_rounding_is_the_stock_one(kind):
    stock, ours = (module.bfloat16() for module in twins(kind))
    x = torch.randn(500, 8).bfloat16()
    assert (stock(x) == ours(x)).float().mean() > 0.995


@pytest.mark.parametrize("kind", KINDS[3:], ids=lambda kind: kind.__name__)
def test_the_dtype_under_cuda_autocast_is_the_stock_one(kind):
    checked = 0
    for dtype, weights in itertools.product(*[[torch.float32, torch.bfloat16]] * 2):
        stock = kind(8).to(weights).eval()
        call = Call(dtype, 4, True, None, "cuda", True)
        if form := auditor_of(kind, kind.forward).verdict(stock, call)[0].norm:
            shapes = {name: tensor.shape for name, tensor in stock.state_dict().items()}
            with FakeTensorMode(), torch.no_grad():
                state = {name: torch.empty(shape, dtype=weights, device="cuda") for name, shape in shapes.items()}
                torch.set_autocast_enabled("cuda", True)
                try:
                    y = torch.func.functional_call(stock, state, torch.empty(3, 8, 5, 8, dtype=dtype, device="cuda"))
                finally:
                    torch.set_autocast_enabled("cuda", False)
            assert y.dtype == (form.out_dtype if isinstance(form, RowForm) else form.dtype)
            checked += 1
    needs_float32_state = kind is foreign.Float32InstanceNorm
    assert checked >= (2 if needs_float32_state else 3)


@kinds
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (1, 0, 2, 3), (0, 1, 3, 2), (3, 2, 0, 1)], ids=str)
def test_the_strides_are_the_stock_ones(kind, order):
    x = image().detach().permute(order).contiguous().permute(np.argsort(order).tolist())
    assert_same(*twins(kind), x)


@pytest.mark.parametrize("kind", [foreign.GateAfterNorm, foreign.GateBeforeNorm, foreign.OtherGateNorm])
def test_gates(kind):
    stock, ours = twins(kind)
    x, gate = image(), image()
    for y in ours(x, gate), ours(x, gate=gate), ours(hidden=x, gate=gate):
        assert_close(y, stock(x, gate))
    assert_close(ours(x, gate[:1]), stock(x, gate[:1]))
    with pytest.raises(TypeError):
        ours(x, other=gate)


@kinds
def test_everything_around_the_module_stays_valid(kind):
    model = nn.Sequential(kind(8), kind(8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    norm, calls, keys = model[0], [], list(model.state_dict())
    norm.register_forward_hook(lambda *_: calls.append(1))
    optimiser, parameters = torch.optim.SGD(model.parameters(), 0.1), list(model.parameters())
    before, states = copy.deepcopy(model.state_dict()), (torch.get_rng_state(), random.getstate())

    first, second = normops.patch(model), normops.patch(model)
    assert (len(first.changed), len(second.changed), calls) == (2, 0, [])
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1] == random.getstate()
    assert_close(model.state_dict(), before)
    assert (model[0], type(norm), list(model.state_dict())) == (norm, kind, keys)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    model(image()).sin().sum().backward()
    optimiser.step()
    assert calls == [1]
    assert not any(torch.equal(p, before[name]) for name, p in model.named_parameters())

    normops.unpatch(model)
    assert vars(norm).keys() == vars(kind(8)).keys()


@kinds
def test_pickle_and_deepcopy(kind):
    ours, x = twins(kind)[1], image()
    for twin in pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours):
        assert torch.equal(twin(x), ours(x))
        assert kernel_calls(twin, x) == 1


@kinds
def test_a_model_on_the_meta_device(kind, planned):
    stock = twins(kind)[0]
    with torch.device("meta"), torch.inference_mode():
        ours = kind(8)
        assert len(normops.patch(ours).changed) == 1
    ours.load_state_dict(copy.deepcopy(stock.state_dict()), assign=True)
    assert_close(ours(x := image()), stock(x))
    assert planned


def test_later_changes_to_the_module_count():
    stock, ours = twins(foreign.LlamaNorm)
    stock.epsilon = ours.epsilon = 0.5
    assert_close(ours(x := image()), stock(x))
    stock, ours = twins(foreign.NormAct)
    stock.act = ours.act = nn.Hardswish()
    assert_close(ours(x), stock(x))
    stock.act, ours.act = nn.ReLU(), nn.ReLU()
    ours.act.register_forward_hook(lambda module, inputs, output: -output)
    assert_close(ours(x), -stock(x))


def test_a_forward_wrapped_on_the_instance(planned):
    wrapped, replaced = foreign.LlamaNorm(8), nn.LayerNorm(8)
    wrapped._old_forward = wrapped.forward  # as accelerate does
    wrapped.forward = functools.partial(lambda module, x: 2 * module._old_forward(x), wrapped)
    replaced.forward = torch.tanh
    expected = wrapped(x := image())
    assert [entry.changed for entry in normops.patch(nn.Sequential(wrapped, replaced)).entries] == [True, False]
    assert_close(wrapped(x), expected)
    assert planned


def test_the_report():
    model = nn.Sequential(
        nn.LayerNorm(8), nn.LayerNorm(8), foreign.GemmaNorm(8), nn.LocalResponseNorm(2), nn.Linear(8, 8)
    )
    assert str(normops.patch(model)).splitlines() == [
        "class              count  first  result",
        "LayerNorm              2  0      layer_norm",
        "GemmaNorm              1  2      rms_norm with weight_offset=1",
        "LocalResponseNorm      1  3      left alone: normops has no such norm",
        "3 changed, 1 left alone",
    ]
    with pytest.raises(TypeError, match="not dict"):
        normops.patch({})


@kinds
def test_a_child_that_is_added_later_is_not_applied(kind):
    stock, ours = twins(kind)
    ours.adapter = nn.Tanh()
    assert_close(ours(x := image()), stock(x))


@kinds
@pytest.mark.parametrize("how", ["parametrized", "pruned", "shadowed"])
def test_a_weight_that_is_not_the_registered_one(kind, how):
    stock, ours = twins(kind)
    for module in stock, ours:
        name, weight = next(iter(module.state_dict().items()))
        if how == "parametrized":
            parametrize.register_parametrization(module, name, nn.Tanh())
        elif how == "pruned" and name in module._parameters:
            prune.l1_unstructured(module, name, 0.5)
        else:
            vars(module)[name] = 2 * weight
    assert_close(ours(x := image()), stock(x))


@kinds
def test_weights_that_are_empty_between_calls(kind):
    """As under ZeRO-3, which fills them from a hook."""
    stock, ours = twins(kind)
    normops.unpatch(ours)
    full = {name: parameter.data for name, parameter in ours.named_parameters()}
    for name, parameter in ours.named_parameters():
        parameter.data, parameter.ds_shape = torch.empty(0), full[name].shape

    def gather(module, args):
        for name, parameter in module.named_parameters():
            parameter.data = full[name]

    ours.register_forward_pre_hook(gather)
    assert normops.patch(ours).changed
    assert kernel_calls(copy.deepcopy(ours), image()) == 1
    assert_close(ours(x := image()), stock(x))


@kinds
def test_input_that_was_made_under_inference_mode(kind):
    stock, ours = twins(kind)
    with torch.inference_mode():
        x = image().detach()
    with torch.no_grad():
        assert_close(ours(x), stock(x))
    if not isinstance(
        stock, (nn.LayerNorm, nn.BatchNorm2d, nn.GroupNorm, nn.InstanceNorm2d)
    ):  # whose operators refuse to keep such a tensor
        assert_close(ours(x), stock(x))


class Doubled(torch.Tensor):
    """Stores half of its value."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if func.__name__ != "__get__":
                args = [2 * x.as_subclass(torch.Tensor) if isinstance(x, cls) else x for x in args]
            return func(*args, **kwargs or {})


@pytest.mark.parametrize("kind", [foreign.LlamaNorm, foreign.FrozenNorm], ids=lambda kind: kind.__name__)
def test_a_tensor_subclass_means_what_it_says(kind):
    stock, ours = twins(kind)
    x = image().detach()
    assert_close(ours(x.as_subclass(Doubled)), stock(x.as_subclass(Doubled)))
    for module in stock, ours:
        weight = module.weight.detach().as_subclass(Doubled)
        del module.weight
        module.register_buffer("weight", weight)
    assert_close(ours(x), stock(x))


@pytest.mark.parametrize("kind", [nn.LayerNorm, foreign.ChannelsFirstNorm, foreign.NormAct])
def test_a_numpy_integer_as_the_width(kind):
    ours = copy.deepcopy(stock := kind(np.int64(8)))
    normops.patch(ours)
    assert_same(stock, ours, image())
    assert kernel_calls(ours, image()) == 1


@pytest.mark.parametrize("kind", [nn.BatchNorm2d, foreign.NormAct])
def test_a_batch_counter_on_the_meta_device(kind):
    stock, ours = twins(kind)
    stock.num_batches_tracked, ours.num_batches_tracked = (torch.tensor(0, device="meta") for _ in range(2))
    assert_close((ours(x := image()), ours.running_var), (stock(x), stock.running_var))


WRITES = {
    "augmented assignment": lambda x: x.__iadd__(1),
    "index assignment": lambda x: x.__setitem__((slice(None), 0), 5),
    "an in-place activation": nn.ReLU(inplace=True),
    "through data": lambda x: x.data.zero_(),
}


@kinds
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_caller_may_write_to_an_input_that_the_original_does_not_save(kind, requires_grad):
    pair = twins(kind)
    for dtype, transposed in itertools.product([torch.float32, torch.bfloat16], [False, True]):
        leaf = image(dtype).requires_grad_(requires_grad)
        original, patched = (copy.deepcopy(module).to(dtype) for module in pair)

        def compute_gradients(module, write, leaf=leaf, transposed=transposed):
            x = leaf.transpose(0, 2).contiguous().transpose(0, 2) if transposed else leaf.clone()
            y = module(x)
            write(x)
            inputs = [tensor for tensor in (leaf, *module.parameters()) if tensor.requires_grad]
            return torch.autograd.grad(y, inputs, leaf.detach().cos().to(y.dtype)) if inputs else ()

        try:
            compute_gradients(original, WRITES["index assignment"])
        except RuntimeError:
            continue
        expected = compute_gradients(patched, lambda x: None)
        for write in WRITES.values():
            assert_close(compute_gradients(patched, write), expected, atol=0, rtol=0)


@pytest.mark.parametrize("build", [lambda: nn.LayerNorm(8), lambda: nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU())])
def test_a_caller_may_write_to_an_input_that_autocast_copies(build, device):
    if device != "cuda":
        pytest.skip("autocast runs these norms in float32 on CUDA only")
    leaf, gradients = image(torch.bfloat16).detach().to(device).requires_grad_(), []
    for module in build().to(device), normops.fuse(build().to(device)):
        with torch.autocast(device, torch.bfloat16):
            y = module(x := leaf * 1)
        x[:, 0] = 5
        gradients += torch.autograd.grad(y.sin().sum(), leaf)
    assert_close(*gradients, atol=1e-2, rtol=2e-2)


@pytest.mark.parametrize("kind", [nn.RMSNorm, foreign.LlamaNorm, foreign.CohereNorm])
def test_an_input_that_nothing_writes_to_is_not_copied(kind):
    norm, x, saved = twins(kind)[1].bfloat16(), image(torch.bfloat16), []
    norm(x).backward(x.detach())  # on torch 2.11, planning a call copies the input
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        norm(x).backward(x.detach())
    (saved_input,) = [tensor for tensor in saved if tensor.shape == x.shape]
    assert torch._C._data_address(saved_input) == torch._C._data_address(x)


@pytest.mark.parametrize("kind", [foreign.GateAfterNorm, foreign.GateBeforeNorm])
@pytest.mark.parametrize("dtypes", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)], ids=str)
def test_a_gate_of_another_dtype(kind, dtypes):
    """Mamba2 in bfloat16 has a float32 input."""
    original, patched = (module.bfloat16() for module in twins(kind))
    x, gate = map(image, dtypes)
    assert not isinstance(assert_same(original, patched, x, gate, tolerance=0.1), Exception)
    with torch.profiler.profile(acc_events=True) as profile:
        y = patched(x, modified_gate := gate.clone())
    assert "normops::row_forward" in [event.name for event in profile.events()]
    if gate.dtype == torch.bfloat16:  # the original saves a float32 copy
        modified_gate.zero_()
        assert_close(*(torch.autograd.grad(each.sum(), gate) for each in (y, patched(x, gate))))


def test_exclude():
    def model():
        block = nn.ModuleDict({"norm": nn.LayerNorm(8), "rms": nn.RMSNorm(8)})
        return nn.ModuleDict({"encoder": block, "decoder": copy.deepcopy(block)})

    def changed(exclude):
        report = normops.patch(built := model(), exclude=exclude(built))
        return [entry.name for entry in report.changed]

    assert changed(lambda built: "encoder") == ["decoder.norm", "decoder.rms"]
    assert changed(lambda built: ["*.rms", "decoder"]) == ["encoder.norm"]
    assert changed(lambda built: nn.LayerNorm) == ["encoder.rms", "decoder.rms"]
    assert changed(lambda built: [built["encoder"], built["decoder"]["rms"]]) == ["decoder.norm"]
    assert normops.patch(model(), exclude="").skipped[0].detail == "it is excluded"
    for exclude, error in (["encoder", "typo"], ValueError), ([nn.ReLU()], ValueError), (3, TypeError):
        with pytest.raises(error, match="exclude"):
            normops.patch(built := model(), exclude=exclude)
        assert "forward" not in vars(built["decoder"]["norm"])


@pytest.mark.parametrize("options", [{"weight_offset": 1.0}, {"round_to": torch.bfloat16}, {"dim": 1}], ids=str)
@pytest.mark.parametrize("set_later", [False, True])
def test_torchs_encoder_layer_keeps_the_options_of_its_norms(options, set_later):
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True).eval(), torch.randn(2, 8, 8)
    layer.norm2 = normops.LayerNorm(8, **({} if set_later else options))
    for name, value in options.items() if set_later else ():
        setattr(layer.norm2, name, value)
    expected = layer(x)  # with gradients, the layer calls its norms
    with torch.no_grad():
        for twin in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
            assert_close(twin(x), expected, atol=1e-2 if "round_to" in options else 1e-5, rtol=1e-5)
            assert kernel_calls(twin, x) == 1


@requires_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_refuses_an_encoder_layer_that_would_drop_options():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 3, 8)
    layer.norm1 = normops.LayerNorm(8)
    assert_close(torch.jit.script(layer)(x), layer(x))
    layer.norm2 = normops.LayerNorm(8, weight_offset=1.0)
    for model in layer, nn.TransformerEncoder(layer, 2):
        with pytest.raises(NotImplementedError, match="would ignore weight_offset"):
            torch.jit.script(model)
    assert_close(torch.jit.script(layer.norm2)(x), layer.norm2(x))


@requires_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_sync_batch_norm_refuses_to_train():
    norm, x = normops.SyncBatchNorm(8), image()
    with pytest.raises(RuntimeError, match="cannot synchronise"):
        torch.jit.script(norm)
    scripted = torch.jit.script(norm.eval())
    assert_close(scripted(x), norm(x))
    with pytest.raises(torch.jit.Error, match="cannot synchronise"):
        scripted.train()(x)
