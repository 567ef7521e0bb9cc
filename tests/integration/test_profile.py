"""`normops.profile`: what it counts and compares, and that it leaves no trace. No test here asserts on a speed."""

import copy
import json
import math
import random
import threading

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import requires_torchscript

import normops
from normops import profiling
from normops.backends import choice
from normops.benchmark import timing
from normops.profiling import measuring, outputs, shares


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(timing, "_FEWEST_STEPS", 1)
    monkeypatch.setattr(measuring, "_PROFILED_STEPS", 1)
    monkeypatch.setattr(measuring.gc, "collect", lambda *generation: None)  # slow, in a process that has run many tests


def measure(model, *args, **kwargs):
    return profiling.measure(model, args, kwargs, seconds=0)


def counts(result):
    return {norm.kind: (norm.calls, norm.on_kernel, norm.fused, norm.fell_back) for norm in result.norms}


def reasons(result):
    return {norm.kind: " ".join(norm.fallbacks) for norm in result.norms if norm.fallbacks}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.first, self.second = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.dropout, self.last, self.unused = nn.Dropout(), nn.LayerNorm(6), nn.LayerNorm(6)

    def forward(self, x):
        y = F.relu(self.first(self.conv(x)))
        y = F.relu(self.second(y) + x)
        return self.last(self.last(self.dropout(y)))


class ClampedNorm(nn.Module):
    def forward(self, x):
        return (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)).clamp(-2, 2)


class PlainRmsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class Calls(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def image():
    return torch.randn(3, 4, 6, 6)


def test_the_table_and_the_figures(capsys, monkeypatch, planned):
    monkeypatch.setattr(timing, "_MOST_STEPS", 3)
    result = profiling.profile(Block(), image())
    assert capsys.readouterr().out == f"{result}\n"
    assert all(words in str(result) for words in ("step time", "peak memory", "norms' share", "largest difference"))
    assert (result.model, result.step, result.compiled) == ("Block", "forward and backward", False)
    assert counts(result) == {"BatchNorm2d": (2, 2, 2, 0), "LayerNorm": (2, 2, 0, 0)}
    assert [norm.fused_with for norm in result.norms if norm.fused] == [{"relu": 1, "add + relu": 1}]
    assert {"channel_backward", "row_backward"} <= {op for op, _ in planned}
    assert result.largest_difference < 1e-4 * result.largest_output  # so both sides drew the same dropout
    assert 0 < result.norm_share < 1
    assert result.speedup == result.stock_seconds / result.fused_seconds
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["norms"][0]["calls"] == 2


def test_peak_memory_is_the_steps_own():
    x = torch.randn(256, 64)
    with torch.no_grad():
        result = measure(nn.Sequential(nn.BatchNorm1d(64), nn.ReLU()).eval(), x)
    assert [round(peak / x.nbytes) for peak in (result.stock_peak_bytes, result.fused_peak_bytes)] == [2, 1]


@pytest.mark.parametrize(
    ("training", "grad", "step"),
    [(True, False, "forward"), (False, False, "forward"), (False, True, "forward, recording gradients")],
)
def test_only_a_training_model_runs_its_backward(training, grad, step, planned):
    with torch.set_grad_enabled(grad):
        assert measure(Block().train(training), image()).step == step
    assert planned
    assert not [op for op, _ in planned if "backward" in op]


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")], ids=["inference", "autocast"])
def test_the_callers_mode_holds(mode):
    seen = set()

    def forward(self, x):
        seen.add((torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")))
        return self.norm(self.linear(x))

    with mode():
        result = measure(Calls(forward, linear=nn.Linear(8, 8), norm=nn.LayerNorm(8)), torch.randn(4, 8))
        assert seen == {(torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu"))}
    assert counts(result) == {"LayerNorm": (1, 1, 0, 0)}


def test_each_fallback_has_its_reason():
    def forward(self, x):
        y = self.clamped(x) + self.rms(x) + self.rms(x.double()) + self.empty(x[:0]).sum()
        return y + F.layer_norm(x, [8]) + normops.rms_norm(x, 8)

    model = Calls(forward, clamped=ClampedNorm(), rms=PlainRmsNorm(), empty=nn.LayerNorm(8))
    result = measure(model, torch.randn(4, 8))
    assert counts(result) == {
        "ClampedNorm": (1, 0, 0, 1),
        "PlainRmsNorm": (2, 1, 0, 1),
        "LayerNorm": (1, 0, 0, 1),
        "F.layer_norm": (1, 0, 0, 1),
        shares.OUR_FUNCTIONS: (1, 1, 0, 0),
    }
    why = reasons(result)
    assert why["ClampedNorm"] == normops.patch(ClampedNorm()).entries[0].detail
    assert "float64 input on cpu" in why["PlainRmsNorm"]
    assert "no kernel serves the call" in why["LayerNorm"]
    assert "torch's function" in why["F.layer_norm"]
    assert all(reason in str(result) for reason in why.values())


def test_without_a_back_end_every_call_falls_back(monkeypatch, planned):
    with normops.use_backend("reference"):
        assert set(reasons(measure(Block(), image())).values()) == {"the reference back end was asked for"}
    monkeypatch.setattr(choice, "default", lambda device: "reference")
    result = measure(Block(), image())
    assert counts(result) == {"BatchNorm2d": (2, 0, 0, 2), "LayerNorm": (2, 0, 0, 2)}
    assert set(reasons(result).values()) == {"no back end has kernels for cpu; `normops info` says why"}


def test_a_hook_that_stops_a_fusion_shows():
    model = Block()
    model.first.register_forward_hook(lambda *_: None)
    assert counts(measure(model, image()))["BatchNorm2d"] == (2, 2, 1, 0)


def test_norms_that_torchs_encoder_layer_skips_are_not_counted_as_kernels():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    with torch.no_grad():
        result = measure(layer, torch.randn(2, 3, 8))
    assert counts(result) == {"LayerNorm": (2, 0, 0, 2)}
    assert "does not call it" in reasons(result)["LayerNorm"]


@pytest.mark.parametrize("library", [nn, normops], ids=["torch", "normops"])
def test_groups_and_instances(library):
    model = nn.Sequential(library.GroupNorm(2, 4), nn.SiLU(), library.InstanceNorm2d(4, track_running_stats=True))
    assert counts(measure(model, image())) == {"GroupNorm": (1, 1, 1, 0), "InstanceNorm2d": (1, 1, 0, 0)}
    assert not model[2].running_mean.any()
    assert counts(measure(model.eval(), image()))["InstanceNorm2d"] == (1, 1, 0, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_repeat_is_not_a_call(reentrant):
    model = Calls(lambda self, x: checkpoint(self.block, x, use_reentrant=reentrant), block=Block())
    result = measure(model, image().requires_grad_())
    assert counts(result) == {"BatchNorm2d": (2, 2, 2, 0), "LayerNorm": (2, 2, 0, 0)}


def test_the_share_has_a_norms_own_operators_forward_and_backward(monkeypatch):
    """Each operator's time is replaced by a code, so the shares say which were counted."""
    model, x = (
        Calls(lambda self, x: self.norm(x.sin()).tanh(), norm=ClampedNorm()),
        torch.randn(4, 8, requires_grad=True),
    )
    with shares.marking({"norm": model.norm}):
        events, slow = (timing.events(lambda: model(x).backward(x.detach()), x.device) for _ in range(2))
    stalled = next(event for event in slow if event.name == "aten::rsqrt")
    codes = {"aten::sin": 1, "aten::rsqrt": 2, "aten::tanh": 4, "TanhBackward0": 8, "RsqrtBackward0": 16}
    codes |= {"ClampBackward1": 32, "SinBackward0": 64}
    monkeypatch.setattr(
        type(events[0]),
        "self_cpu_time_total",
        property(lambda event: 999 if event is stalled else codes.get(event.name, 0)),
    )
    assert shares.shares([slow, events], on_gpu=False) == {shares.Owner("norm", True): (2 + 16 + 32) / 127}


def test_a_compiled_model_is_timed_compiled_and_the_original_never_runs():
    torch.compiler.reset()
    graphs = []
    model = nn.Sequential(Block(), ClampedNorm())
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(str(graph.graph)) or graph)
    with normops.use_backend("cpu"):
        result = measure(compiled, image())
    assert (result.compiled, result.norm_share, len(graphs)) == (True, None, 2)
    assert counts(result) == {"all norms": (5, 4, None, 1)}
    assert "compiled" in str(result)
    assert model[0].first.num_batches_tracked == 0


def state_of(model):
    tensors = [*model.parameters(), *model.buffers()]
    return {
        "values": [x.detach().clone() for x in tensors],
        "gradients": [None if x.grad is None else x.grad.clone() for x in tensors],
        "tensors": [(id(x), x._version, x.data_ptr(), x.requires_grad) for x in tensors],
        "modules": [(id(type(module)), module.training, sorted(vars(module))) for module in model.modules()],
        "hooks": [len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules()],
        "random": (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
    }


def assert_unchanged(model, before):
    after = state_of(model)
    for name in "values", "gradients":
        assert_close(after.pop(name), before[name], rtol=0, atol=0)
    assert after == {name: before[name] for name in after}


class Restless(nn.Module):
    """It changes all that it can: its weights, buffers and attributes, its arguments, and each random generator."""

    def __init__(self):
        super().__init__()
        self.block, self.embedding = Block(), nn.Embedding(5, 6, max_norm=0.5)
        self.scale, self.total = nn.Parameter(torch.ones(())), torch.zeros(())
        self.history, self.lock, self.derived = [], threading.Lock(), self.scale * 2

    def forward(self, x, cache, fail_after=math.inf):
        with self.lock:
            self.history.append(random.random() + numpy.random.rand())
        self.scale.data.mul_(2), self.total.add_(1), x.add_(1), cache["sums"].append(x.sum()), cache["state"].mul_(3)
        self.made_later = True
        y = self.block(x) * self.scale * len(cache["sums"]) + self.embedding(torch.tensor(1)) + self.history[-1]
        if len(self.history) > fail_after:
            raise KeyError("the model's own")
        return {"y": y * cache["state"]}


@pytest.mark.parametrize("change", [lambda model: None, normops.patch, normops.fuse], ids=["stock", "patched", "fused"])
@pytest.mark.parametrize("fail_after", [0, 2, math.inf])
def test_nothing_is_changed(change, fail_after):
    model, x, cache = Restless(), image(), {"sums": [], "state": torch.ones(1)}
    change(model)
    model.block(image()).square().sum().backward()
    pending, values, before = model.block(image()).sum() * model.scale, x.clone(), state_of(model)
    if fail_after == math.inf:
        result = measure(model, x, cache=cache)
        assert result.largest_difference < 1e-4 * result.largest_output
        assert counts(result)["BatchNorm2d"] == (2, 2, 2, 0)
    else:
        with pytest.raises(KeyError, match="the model's own"):
            measure(model, x, cache, fail_after=fail_after)
    assert_unchanged(model, before)
    assert (model.history, model.total, cache) == ([], 0, {"sums": [], "state": 1})
    assert torch.equal(x, values)
    pending.backward()  # a graph from before is still good


@pytest.mark.parametrize("memory", ["private", "shared", "numpy"])
@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.detach().mul_(2),
        lambda weight: weight.data.__setitem__(0, 7),
        lambda weight: weight.detach().numpy().fill(3),
    ],
    ids=["in place", "data", "numpy"],
)
def test_a_write_at_a_later_step_does_not_reach_the_model(write, memory):
    def forward(self, x):
        self.step_count += 1
        if self.step_count > 2:
            write(self.codes)
            assert torch.equal(self.first_code, self.codes[0])  # a view stays a view
        return self.norm(x) @ self.codes.T

    codes = torch.randn(4, 8)
    codes = {
        "private": codes,
        "shared": codes.clone().share_memory_(),
        "numpy": torch.from_numpy(codes.clone().numpy()),
    }[memory]
    model = Calls(forward, norm=nn.LayerNorm(8), codes=nn.Parameter(codes), first_code=codes[0], step_count=0)
    x = torch.randn(4, 8)
    before = state_of(model)
    measure(model, x)
    assert_unchanged(model, before)


def test_the_replicas_share_the_memory_of_the_weights():
    addresses = set()

    def forward(self, x):
        addresses.add(torch._C._data_address(self.linear.weight))
        return self.linear(x)

    model = Calls(forward, linear=nn.Linear(8, 8))
    measure(model, torch.randn(4, 8))
    assert addresses == {model.linear.weight.data_ptr()}


@pytest.mark.parametrize("name", ["spectral_norm", "weight_norm"])
def test_a_norm_of_weights_is_not_counted(name):
    model = getattr(nn.utils.parametrizations, name)(nn.Linear(8, 8))
    assert measure(model, torch.randn(4, 8)).norms == []


def test_the_stock_side_of_a_fused_model_is_stock():
    nodes = []
    model = Calls(lambda self, x: nodes.append((y := self.norm(x)).grad_fn.name()) or y, norm=nn.LayerNorm(8))
    measure(normops.fuse(model), torch.randn(4, 8))
    assert nodes.count("NativeLayerNormBackward0") >= 4 <= nodes.count("RowNormBackward")


def test_arguments_keep_their_strides_and_get_no_gradient():
    seen, leaf = set(), torch.randn(6, 16, requires_grad=True)
    model = Calls(lambda self, x, same: seen.add((x.stride(), x.requires_grad, x is same)) or self.norm(x))
    model.norm, x = nn.LayerNorm(8), (leaf * 2)[1:, ::2]
    measure(model, x, same=x)
    assert (seen, leaf.grad) == ({((16, 2), True, True)}, None)


def test_a_closure_over_the_model_follows_the_copy():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    forward, steps = model.forward, []
    model.forward = lambda x: forward(x) * 2
    model[0].register_forward_hook(lambda module, args, y: y + model[1].weight)
    model[0].weight.register_post_accumulate_grad_hook(steps.append)  # as an optimizer in the backward does
    x = torch.randn(4, 8)
    before = state_of(model)
    assert counts(measure(model, x)) == {"BatchNorm1d": (1, 1, 0, 0)}
    assert_unchanged(model, before)
    assert not steps


def test_a_way_back_to_the_original_is_refused_before_it_is_taken():
    registry = {"norm": nn.BatchNorm1d(8)}
    model, x = Calls(lambda self, x: registry["norm"](x), norm=registry["norm"]), torch.randn(4, 8)
    before = state_of(model)
    with pytest.raises(RuntimeError, match=r"reached the original's norm\.num_batches_tracked"):
        measure(model, x)
    assert_unchanged(model, before)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.utils.weight_norm(nn.Linear(8, 8)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
        pytest.param(
            lambda: torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))), marks=requires_torchscript
        ),
        lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(8, 8), nn.ReLU())),
        lambda: Calls(lambda self, x: self.lstm(x)[0], lstm=nn.LSTM(8, 8)),
        lambda: Calls(lambda self, x: self.edges @ x, edges=torch.eye(4).to_sparse()),
    ],
    ids=["weight_norm", "spectral_norm", "script", "fx", "lstm", "sparse"],
)
def test_layers_that_are_hard_to_copy(layer):
    model, x = nn.Sequential(layer(), nn.LayerNorm(8)), torch.randn(4, 8)
    before = state_of(model)
    result = measure(model, x)
    assert counts(result)["LayerNorm"] == (1, 1, 0, 0)
    assert result.largest_difference < 1e-4
    assert_unchanged(model, before)


def test_a_lazy_model_stays_lazy():
    model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LayerNorm(8))
    assert measure(model, torch.randn(4, 5)).largest_difference < 1e-4
    assert model[0].has_uninitialized_params()


def test_a_key_value_cache_does_not_grow():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **sizes)).eval()
    with torch.no_grad():
        cache = model(torch.randint(20, (1, 5))).past_key_values
        keys = copy.deepcopy(cache.layers[0].keys)
        result = measure(model, torch.tensor([[3]]), past_key_values=cache)
    assert torch.equal(cache.layers[0].keys, keys)
    assert counts(result)["LlamaRMSNorm"] == (5, 5, 0, 0)
    assert result.largest_difference < 1e-5


def test_what_cannot_be_profiled_is_refused():
    with pytest.raises(TypeError, match="Module, not function"):
        measure(lambda x: x, torch.ones(2))
    with pytest.raises(ValueError, match="not on meta"):
        measure(nn.LayerNorm(8, device="meta"), torch.ones(2, 8, device="meta"))


def test_a_model_with_no_norm_and_no_result():
    result = measure(Calls(lambda self: None))
    assert (result.norms, result.largest_difference, result.step) == ([], None, "forward")
    assert "No norm was called" in str(result)


@pytest.mark.parametrize(
    ("fused", "expected"),
    [([1.5, math.nan, -math.inf], 0.5), ([1, 0, -math.inf], math.inf), ([1, math.nan, 0], math.inf), ([1], math.inf)],
)
def test_the_difference(fused, expected):
    stock = {"a": (torch.tensor([1, math.nan, -math.inf]), None), "b": torch.tensor([-7])}
    assert outputs.difference(stock, stock | {"a": (torch.tensor(fused), None)}).largest == expected
    assert outputs.difference(stock, stock) == (0, 7)


def test_a_backward_starts_from_the_loss_if_there_is_one():
    x, y = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    assert outputs.Backward()({"loss": (3 * x).sum(), "logits": 2 * y})
    assert (x.grad.tolist(), y.grad) == ([3, 3], None)


def test_steps_alternate_and_preparing_is_not_timed(monkeypatch):
    order, clock = [], [0]
    monkeypatch.setattr(timing, "_FEWEST_STEPS", 3)
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def spend(seconds):
        clock[0] += seconds
        order.append(seconds)

    preparers = [lambda seconds=seconds: spend(100) or (lambda: spend(seconds)) for seconds in (1, 2)]
    assert timing.alternating_seconds(preparers, torch.device("cpu"), 0, lambda done: None) == [[1] * 3, [2] * 3]
    assert order[1::2] == [1, 2, 2, 1, 1, 2]


def test_the_interval_of_a_median():
    """Tables of the sign test give ranks 1 and 6 of 6 values, 2 and 9 of 10, and 40 and 61 of 100."""
    assert [timing.median_error(range(count)) for count in (6, 10, 100)] == [2.5, 3.5, 10.5]
    assert timing.median_error([1.0] * 1000) == 0
