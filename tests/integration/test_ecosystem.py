"""The rest of PyTorch still works, on models built from normops modules, on patched ones and on fused ones."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from foreign import ChannelsFirstNorm, LlamaNorm, NormAct
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import list_fused_chains, requires_torchscript

import normops

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Stock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.batch, self.act = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()
        self.first, self.norm_act = ChannelsFirstNorm(4), NormAct(4)
        self.layer, self.rms, self.llama = nn.LayerNorm(6), nn.RMSNorm(6, 1e-5), LlamaNorm(6)

    def forward(self, x):
        y = self.norm_act(self.first(self.act(self.batch(self.conv(x)) + x)))
        return self.llama(self.rms(self.layer(x + y)) + y)


class Built(nn.Module):
    def __init__(self):
        super().__init__()
        self.batch, self.sync = normops.BatchNorm2d(4), normops.SyncBatchNorm(4, affine=False)
        self.first = normops.LayerNorm(4, dim=1, bias=False)
        self.add = normops.AddRMSNorm(6, weight_offset=1.0, residual_scale=0.5, residual_dtype=torch.float32)
        self.pre = normops.PreNorm(normops.RMSNorm(6, elementwise_affine=False), nn.Linear(6, 6))
        self.post = normops.PostNorm(normops.LayerNorm(6), nn.Linear(6, 6))
        self.deep = normops.PostNorm(normops.AddLayerNorm(6, residual_scale=2.0), nn.Linear(6, 6))
        self.group, self.instance = normops.GroupNorm(2, 4), normops.InstanceNorm2d(4, affine=True)
        self.tracking = normops.InstanceNorm2d(4, track_running_stats=True)

    def forward(self, x):
        y, h = self.add(self.first(self.sync(self.batch(x, x, "gelu")), scale=x), x, gate=x)
        y = self.group(y, x.mean((2, 3), keepdim=True), activation="silu")
        y = self.tracking(self.instance(y, "leaky_relu", 0.2), "hardswish")
        return self.deep(self.post(self.pre(y))) + h


@pytest.fixture(params=["built", "patched", "fused"])
def model(request):
    model = Built() if request.param == "built" else Stock()
    for parameter in model.parameters():
        nn.init.normal_(parameter, 0.5, 0.3)
    model(batch())
    if request.param == "patched":
        assert not normops.patch(model).skipped
    elif request.param == "fused":
        assert list_fused_chains(normops.fuse(model)) == ["batch_norm + add + relu", "batch_norm + silu"]
    return model


def batch(size=3):
    return torch.randn(size, 4, 5, 6, requires_grad=True)


def close(a, b):
    assert_close(a, b, atol=2e-4, rtol=2e-4)


def assert_same_steps(model, other):
    for training in True, False:
        x, results = batch(), []
        for module in model, other:
            y = module.train(training)(x)
            results.append((y, torch.autograd.grad(y.sin().sum(), x), dict(module.state_dict())))
        close(*results)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(model, reentrant):
    x, twin = batch(), copy.deepcopy(model)
    model(x).sin().sum().backward()
    checkpoint(twin, x, use_reentrant=reentrant).sin().sum().backward()
    close([p.grad for p in twin.parameters()], [p.grad for p in model.parameters()])


def test_autocast(model):
    x, results = batch(64), []
    for name in None, "reference":
        with torch.autocast("cpu", torch.bfloat16), normops.use_backend(name):
            y = model(x)
        results.append((y, *torch.autograd.grad(y.sin().sum(), x)))
    for ours, formula in zip(*results):
        assert ours.dtype == formula.dtype
        assert (ours - formula).norm() < 0.1 * formula.norm()


def test_torch_func(model):
    x, parameters = batch().detach(), dict(model.eval().named_parameters())

    def loss(parameters, sample):
        return torch.func.functional_call(model, parameters, sample[None]).sin().sum()

    per_sample = torch.vmap(torch.func.grad(loss), (None, 0))(parameters, x)
    close(
        [grad[1] for grad in per_sample.values()],
        list(torch.autograd.grad(loss(parameters, x[1]), [*parameters.values()])),
    )


def test_fx(model):
    assert_same_steps(model, torch.fx.symbolic_trace(copy.deepcopy(model)))


def test_fx_sees_a_function_as_one_node():
    traced = torch.fx.symbolic_trace(lambda x, w: normops.add_rms_norm(x, x, [6], w)[0])
    assert normops.add_rms_norm in [node.target for node in traced.graph.nodes]
    close(traced(x := batch(), w := torch.randn(6)), nn.functional.rms_norm(2 * x, [6], w))


def reloaded(script):
    torch.jit.save(script, file := io.BytesIO())
    file.seek(0)
    return torch.jit.load(file)


@requires_torchscript
def test_torchscript(model):
    if isinstance(model, Built):
        model.sync = normops.BatchNorm2d(4, affine=False)  # TorchScript cannot synchronise
    assert_same_steps(model, reloaded(torch.jit.script(copy.deepcopy(model))))


@requires_torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_jit_trace(model):
    traced = reloaded(torch.jit.trace(model.eval(), batch()))
    close(traced(x := batch(5)), model(x))


def test_compile(model):
    torch.compiler.reset()
    twin = copy.deepcopy(model)
    twin.compile(backend="aot_eager", fullgraph=True)
    assert_same_steps(model, twin)


@pytest.mark.parametrize("strict", [False, True])
def test_export(model, strict):
    sizes = {"x": {0: torch.export.Dim("batch")}}
    program = torch.export.export(model.eval(), (batch(),), dynamic_shapes=sizes, strict=strict)
    assert not [node for node in program.graph.nodes if "normops" in str(node.target)]
    close(program.module()(x := batch(5)), model(x))


def test_an_exported_model_loads_without_normops(tmp_path):
    model, x = Built().eval(), batch().detach()
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    torch.save((x, model(x)), tmp_path / "pair.pt")
    program = """import sys, torch
sys.modules["normops"] = None
x, y = torch.load("pair.pt")
torch.testing.assert_close(torch.export.load("model.pt2").module()(x), y, atol=1e-4, rtol=1e-4)"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 0


def test_onnx(model, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    torch.onnx.export(model.eval(), (x := batch().detach(),), tmp_path / "model.onnx", verbose=False)
    (y,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    close(torch.from_numpy(y), model(x))


@requires_torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_onnx_by_tracing_with_any_batch(model, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    if isinstance(model, Stock):
        model.rms = nn.Identity()  # torch's tracing exporter does not know its own RMSNorm
    options = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(model.eval(), (batch().detach(),), tmp_path / "model.onnx", **options)
    (y,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": (x := batch(7).detach()).numpy()})
    close(torch.from_numpy(y), model(x))


def test_swa_update_bn(model):
    batches = [batch().detach() + shift for shift in range(3)]
    torch.optim.swa_utils.update_bn(batches, model)
    inputs = [model.conv(x) if isinstance(model, Stock) else x for x in batches]
    close(model.batch.running_mean, torch.cat(inputs).mean((0, 2, 3)))
    assert (model.batch.num_batches_tracked, model.batch.momentum) == (3, 0.1)
