"""`fuse` edits the statements of a chain, and everything else in a forward still happens."""

import copy
import functools
import pickle
import random
import threading
import traceback
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from foreign import CohereNorm, DropPath, FrozenNorm, LlamaNorm, NormAct, OtherGateNorm
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.testing import assert_close
from twins import assert_same, list_fused_chains, requires_torchscript, separate_steps, twins

import normops

pytestmark = pytest.mark.filterwarnings("error:normops")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Identity(), nn.SiLU())
        self.second = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
        self.shortcut, self.relu, self.rate, self.extra = nn.Conv2d(4, 4, 1), nn.ReLU(inplace=True), 0.3, None

    def forward(self, x, mask=None, double=False):
        y = self.second(self.first(x))
        y += self.shortcut(x)
        y = F.dropout(self.relu(y), self.rate, self.training)
        y = y if self.extra is None else self.extra(y)
        y = y if mask is None else y * mask
        return 2 * y if double else y


def model_of(forward, **children):
    model = type("Model", (nn.Module,), {"forward": forward})()
    usual = {"norm": nn.BatchNorm2d(4), "frozen": FrozenNorm(4), "layer": nn.LayerNorm(4), "llama": LlamaNorm(4)}
    for name, child in (usual | children).items():
        setattr(model, name, child)
    return model


def image():
    return torch.randn(3, 4, 4, 4)


def check(model, *args, **kwargs):
    """Fuse a copy, and compare the two on a forward that works."""
    stock, ours = twins(model, normops.fuse)
    assert not isinstance(assert_same(stock, ours, image(), *args, **kwargs), Exception)
    return ours


def test_a_block_in_both_modes_and_with_optional_arguments():
    stock, ours = twins(Block(), normops.fuse)
    assert list_fused_chains(ours) == ["batch_norm + silu", "batch_norm + add + relu"]
    for training in True, False:
        for options in {}, {"mask": torch.rand(4)}, {"double": True}:
            assert_same(stock.train(training), ours.train(training), image(), **options)
            assert not separate_steps(copy.deepcopy(ours), image(), **options)


def negate(module, args, output):
    return -output


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "rate", 0.0),
        lambda m: setattr(m, "extra", nn.Tanh()),
        lambda m: setattr(m, "relu", nn.Tanh()),
        lambda m: setattr(m, "shortcut", m.second),
        pytest.param(
            lambda m: setattr(m, "shortcut", torch.jit.script(nn.Sequential(nn.Tanh()))), marks=requires_torchscript
        ),
        lambda m: setattr(m.second[1], "forward", torch.tanh),
        lambda m: setattr(m.relu, "__class__", nn.Tanh),
        lambda m: m.first.__setitem__(2, nn.Tanh()),
        lambda m: m.second.append(nn.Softplus()),
        lambda m: m.second[1].eval(),
        lambda m: m.second.register_forward_hook(negate),
        lambda m: m.second[1].register_forward_hook(negate),
        lambda m: m.second[1].register_full_backward_pre_hook(lambda module, grads: (-grads[0],)),
        lambda m: m.relu.register_forward_pre_hook(lambda module, inputs: -inputs[0]),
        nn.SyncBatchNorm.convert_sync_batchnorm,
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_changes_after_fusing_count(change):
    stock, ours = twins(Block(), normops.fuse)
    change(stock)
    change(ours)
    assert_same(stock, ours, image())


@pytest.mark.parametrize(
    ("owner", "name"),
    [(Block, "forward"), (nn.ReLU, "forward"), (nn.Sequential, "forward"), (nn.BatchNorm2d, "forward"), (F, "relu")],
)
def test_a_replaced_method_counts_until_it_is_put_back(owner, name, monkeypatch):
    stock, early = twins(Block().eval(), normops.fuse)
    old = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: old(*args, **kwargs).sin())
    for ours in early, normops.fuse(copy.deepcopy(stock)):
        assert_same(stock, ours, image())
    monkeypatch.undo()
    assert not separate_steps(early, image())


def test_global_hooks_see_every_module():
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda m, _, y: seen.append((type(m), bool(y.min() < 0)))):
        x = image()
        for model in twins(Block(), normops.fuse):
            model(x)
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


def test_copies_slices_and_unpatch():
    stock, ours = twins(Block().eval(), normops.fuse)
    for twin in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), normops.fuse(ours):
        assert_same(stock, twin, image())
        assert not separate_steps(twin, image())
    assert_same(stock.first[:2], ours.first[:2], image())
    normops.unpatch(ours)
    for one, other in zip(ours.modules(), stock.modules(), strict=True):
        assert type(one) is type(other)
        assert vars(one).keys() == vars(other).keys()


def with_other_names(m, x):
    normalised = m.norm(x)
    total = x + normalised
    return F.relu(total, True)


def with_an_optional_norm(m, x):
    if m.norm is not None:
        x = m.norm(x)
    return F.relu(x)


def in_a_loop(m, x):
    for layer in m.layers:
        x = layer(x)
    return x


class ConvNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)

    def forward(self, x):
        x = self.norm(self.conv(x))
        return x if getattr(self, "blur", None) is None else self.blur(x)


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda m, x: F.relu6(m.norm(x)), ["batch_norm + relu6"]),
        (lambda m, x: m.norm(x).relu_(), ["batch_norm + relu"]),
        (lambda m, x: F.leaky_relu(torch.add(x, m.norm(x))), ["batch_norm + add + leaky_relu"]),
        (lambda m, x: F.leaky_relu(m.frozen(x) + x, 0.2), ["batch_norm + add + leaky_relu"]),
        (lambda m, x: F.gelu(m.frozen(x) + x), ["batch_norm + add + gelu"]),
        (lambda m, x: x + m.norm(x), ["batch_norm + add"]),
        (lambda m, x: torch.cat([x, m.norm(x).relu()]), ["batch_norm + relu"]),
        (lambda m, x: F.silu(m.path(m.drop(m.norm(x))) + m.inner(x)), ["batch_norm + add + silu"]),
        (lambda m, x: torch.relu(F.dropout(m.inner(x), 0.0) + x), ["batch_norm + add + relu"]),
        (with_an_optional_norm, ["batch_norm + relu"]),
        (lambda m, x: F.relu(m.norm(x) + m.empty(x)), ["batch_norm + add + relu"]),
        (with_other_names, ["batch_norm + add + relu"]),
        (in_a_loop, ["batch_norm + relu"]),
    ],
)
def test_chains(forward, expected):
    layers = nn.ModuleList([nn.BatchNorm2d(4), nn.ReLU()])
    idle = {"drop": nn.Dropout(0.0), "path": DropPath(0.0), "empty": nn.Sequential()}
    ours = check(model_of(forward, inner=ConvNorm(), layers=layers, **idle))
    assert list_fused_chains(ours) == expected
    assert not separate_steps(ours, image())


def test_a_module_in_a_chain_that_keeps_what_it_sees():
    class Recorder(nn.Module):
        def __init__(self):
            super().__init__()
            self.seen = []

        def forward(self, x):
            self.seen.append(x.detach())
            return x

    ours = normops.fuse(nn.Sequential(nn.BatchNorm2d(4), nn.Identity(), nn.ReLU()))
    ours[1] = Recorder()
    for _ in range(3):
        ours(image())
    assert [bool(each.min() < 0) for each in ours[1].seen] == [True] * 3
    last = weakref.ref(ours[1].seen[0])
    ours[1].seen.clear()
    assert last() is None


def test_a_drop_path_is_passed_only_while_it_is_off():
    ours = check(model_of(lambda m, x: F.relu(m.path(m.norm(x)) + x), path=DropPath(0.5)))
    assert list_fused_chains(ours) == ["batch_norm + add + relu, in evaluation"]
    assert separate_steps(ours, image()) == {"add", "relu"}
    assert not separate_steps(ours.eval(), image())


def test_a_decorated_method_of_a_base_class():
    calls = []

    def counted(method):
        @functools.wraps(method)
        def wrapper(*args, **kwargs):
            calls.append(method.__name__)
            return method(*args, **kwargs)

        return wrapper

    class Base(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.__gain = nn.BatchNorm2d(4), 2

        @counted
        def forward(self, x, *, shift=1):
            return F.relu(self.norm(x)) * self.__gain - shift

    class Derived(Base):
        def forward(self, x):
            return super().forward(x).sin()

    ours = check(Derived())
    assert (list_fused_chains(ours), calls) == (["batch_norm + relu"], ["forward"] * 2)
    assert not separate_steps(ours, image())


def uses_the_result_twice(m, x):
    y = m.norm(x)
    z = F.relu(y)
    return y * z


def never_gets_there(m, x):
    if m.flag:
        return F.relu(m.norm(x))
    return x


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: F.relu(y := m.norm(x)) * y,
        lambda m, x: F.hardtanh(m.norm(x)),
        lambda m, x: F.gelu(m.norm(x), approximate="tanh"),
        lambda m, x: torch.add(m.norm(x), x, alpha=2),
        lambda m, x: m.norm(x) + 1,
        lambda m, x: F.relu(m.norm(x) + m.overwrites(x)),
        uses_the_result_twice,
        never_gets_there,
    ],
)
def test_what_must_not_be_fused(forward):
    stock, ours = twins(model_of(forward, flag=False, overwrites=nn.ReLU(inplace=True)), normops.fuse)
    assert not list_fused_chains(ours)
    with torch.no_grad():
        assert_same(stock, ours, image())


def accumulates(m, x):
    total = x * 1
    total += F.silu(m.norm(x) + total)
    return total


def adds_to_a_constant_branch(m, x):
    constant = torch.ones_like(x).cumsum(0)
    y = F.silu(m.plain(constant) + x)
    constant.zero_()
    return y


def catches(m, x):
    try:
        x = m.norm(x)
        x = F.relu(x + x[..., :3])
    except RuntimeError:
        pass
    return x


def stores(m, x):
    m.norm.bias.data = m.norm.bias.data + 1
    y = F.relu(m.norm(x))
    m.norm.running_var.data *= y.detach().mean()
    return y


def without_grad(m, x):
    with torch.no_grad():
        y = F.relu(m.norm(x))
    return x * y


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: F.relu(m.norm(x) + x.mean((2, 3), keepdim=True)),
        lambda m, x: F.relu(m.norm(x) + x.double()),
        lambda m, x: F.relu(x.transpose(2, 3) + m.norm(x)),
        lambda m, x: F.relu(m.norm(x) + m.norm(x.sin())),
        lambda m, x: F.relu(m.norm(x) + m.norm(x)),
        adds_to_a_constant_branch,
        lambda m, x: F.relu(m.norm(x)) if x.mean() > -1 else x,
        lambda m, x: F.relu(m.norm(x)) * random.random() * torch.rand(()),
        accumulates,
        catches,
        stores,
        without_grad,
    ],
)
def test_odd_forwards(forward):
    check(model_of(forward, plain=nn.BatchNorm2d(4, affine=False)))


def test_an_autocast_block_and_an_assignment_to_an_argument():
    def forward(m, x, context):
        y = F.relu(m.norm(m.conv(x)))
        with torch.autocast("cpu", enabled=False):
            context.product = y.float() @ y.float()
        return y

    ours, context = normops.fuse(model_of(forward, conv=nn.Conv2d(4, 4, 1))), types.SimpleNamespace()
    with torch.autocast("cpu", torch.bfloat16):
        assert (ours(image(), context).dtype, context.product.dtype) == (torch.bfloat16, torch.float32)
    assert list_fused_chains(ours) == ["batch_norm + relu"]


def test_an_error_has_the_line_and_leaves_the_state_that_it_would_have():
    stock, ours = twins(Block(), normops.fuse)
    x, lines = image(), []
    for model in stock, ours:
        model.shortcut = nn.Conv2d(5, 4, 1).requires_grad_(False)
        with pytest.raises(RuntimeError, match="5 channels") as raised:
            model(x)
        lines.append(next(frame.line for frame in traceback.extract_tb(raised.tb) if frame.name == "forward"))
    assert lines == ["y += self.shortcut(x)"] * 2
    assert_close(ours.second.state_dict(), stock.second.state_dict())


def test_an_add_before_a_row_norm_keeps_its_own_autograd_node():
    def forward(m, x):
        h = x + x.sin()
        return m.layer(h).square().sum(), h.sum()

    model, x = normops.fuse(model_of(forward)), image()
    assert "forward" not in vars(model)
    main_loss, penalty = model(x.requires_grad_())
    main_loss.backward(inputs=[model.layer.weight])
    assert_close(torch.autograd.grad(penalty, x)[0], 1 + x.cos())


class SizeBranch(nn.Module):
    def __init__(self, condition, with_weight):
        super().__init__()
        self.size, self.projection = 8, nn.Conv2d(4, 4, 1)
        self.weight = nn.Parameter(torch.ones(8)) if with_weight else None
        self.condition = condition

    def forward(self, x):
        return x if self.condition(x, self.size) else self.projection(x)


@pytest.mark.parametrize("with_weight", [False, True])
@pytest.mark.parametrize(
    "condition",
    [
        lambda x, size: x.shape[-1] == size,
        lambda x, size: x.size(1) >= size,
        lambda x, size: x.shape[-1] % size == 0,
        lambda x, size: x.shape[-1:] == (size,),
        lambda x, size: x.shape[-1] in (size, 16),
        lambda x, size: max(x.size(-1), 5) > 5,
    ],
)
def test_a_branch_on_a_size_is_decided_at_each_call(condition, with_weight):
    branches = [SizeBranch(condition, with_weight) for _ in range(2)]
    original, fused = twins(
        nn.Sequential(*branches[:1], nn.BatchNorm2d(4), branches[1], nn.ReLU(), nn.BatchNorm2d(4), nn.ReLU()),
        normops.fuse,
    )
    for width in 4, 8:
        assert_same(original, fused, torch.randn(3, 4, 4, width), tolerance=1e-3)


@pytest.mark.parametrize(
    "replace",
    [
        lambda m, patch: setattr(m, "forward", types.MethodType(Block.forward, m)),
        lambda m, patch: patch.setattr(Block, "forward", lambda self, x: self.relu(self.second(x) + x)),
        lambda m, patch: setattr(m.second[1], "forward", torch.tanh),
        lambda m, patch: m.second.__setitem__(1, nn.BatchNorm2d(4)),
        lambda m, patch: m.second[1].register_forward_hook(negate),
    ],
)
def test_the_report_follows_the_model(replace, monkeypatch):
    source = normops.fuse(Block())
    model = copy.deepcopy(source)
    assert list_fused_chains(model) == ["batch_norm + silu", "batch_norm + add + relu"]
    replace(model, monkeypatch)
    assert list_fused_chains(model) == ["batch_norm + silu"]
    assert [entry.name for entry in model.fuse_report.entries] == ["first.1", "second.1"]
    assert separate_steps(model, image()) == {"add", "relu"}


def test_the_report_lists_every_norm():
    model = nn.Sequential(nn.LayerNorm(4), LlamaNorm(4), NormAct(4), nn.GroupNorm(2, 4))
    normops.patch(model[0])
    for _ in range(2):
        assert [(entry.changed, entry.detail) for entry in normops.fuse(model).fuse_report.entries] == [
            (False, "already on normops"),
            (True, "rms_norm"),
            (True, "batch_norm + silu"),
            (True, "group_norm"),
        ]


def test_the_report_omits_an_add_whose_operand_the_kernel_cannot_take():
    model = normops.fuse(model_of(lambda m, x: F.relu(m.norm(x) + m.offset), offset=nn.Parameter(torch.ones(4, 1, 1))))
    assert not list_fused_chains(model)
    model = normops.fuse(model_of(lambda m, x, offset: F.relu(m.norm(x) + offset)))
    assert not separate_steps(model, image(), image())
    assert list_fused_chains(model) == ["batch_norm + add + relu"]
    assert separate_steps(model, image(), torch.ones(4, 1, 1)) == {"add", "relu"}
    assert not list_fused_chains(model)


def test_fuse_and_its_report_call_no_property_or_operator_of_the_model():
    calls = []

    class Config:
        activation = property(lambda self: calls.append("property") or F.relu)
        __bool__ = __eq__ = __getitem__ = lambda self, *args: calls.append("operator") or True

    def forward(m, x):
        x = m.config.activation(m.norm(x))
        x = m.frozen(x)
        if m.config:
            x = m.config[0](x)
        if m.config == 1:
            return F.relu(m.norm(x))
        return F.relu(x)

    assert not list_fused_chains(normops.fuse(model_of(forward, config=Config())))
    assert not calls


def test_the_report_says_what_is_left_alone_and_warns_only_of_missing_source():
    exec("def forward(m, x): return m.norm(x).relu()", names := {})
    hooked, peeks = Block(), model_of(lambda m, x: F.relu(m.norm(locals()["x"])))
    hooked.first[1].register_forward_hook(negate)
    model = nn.Sequential(hooked, peeks, Block())
    normops.fuse(model, exclude="2.second")
    assert [(entry.name, entry.detail) for entry in model.fuse_report.entries if entry.name[:2] != "1."] == [
        ("0.first.1", "batch_norm; it has a hook, so it is called on its own"),
        ("0.second.1", "batch_norm + add + relu"),
        ("1", "its code looks at its own variables"),
        ("2.first.1", "batch_norm + silu"),
        ("2.second.1", "it is excluded"),
    ]
    assert separate_steps(model[2], image()) == {"add", "relu"}
    with pytest.warns(UserWarning, match="the source of forward is not in a file"):
        assert not list_fused_chains(check(model_of(names["forward"])))


def test_fuse_runs_none_of_the_models_code_and_overlaps_with_itself():
    calls = []
    models = [model_of(lambda m, x: calls.append(1) or F.relu(m.norm(x))), *(Block() for _ in range(5))]
    threads = [threading.Thread(target=normops.fuse, args=[model]) for model in models]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not calls
    assert not any(separate_steps(model, image()) for model in models[1:])


def test_the_converter_keeps_chains_fused():
    stock = model_of(lambda m, x: F.relu(m.own(x) + m.norm(x)), own=NormAct(4))
    stock.own.act = nn.Identity()
    ours = normops.SyncBatchNorm.convert_sync_batchnorm(normops.fuse(copy.deepcopy(stock)))
    assert_same(stock, ours, image())
    assert not separate_steps(ours, image())


def test_a_converted_norm_fuses_the_slope_of_its_own_activation():
    stock = NormAct(4)
    stock.act = nn.LeakyReLU(0.3)
    ours = normops.SyncBatchNorm.convert_sync_batchnorm(normops.fuse(copy.deepcopy(stock)))
    assert_same(stock, ours, image())
    assert not separate_steps(ours, image())


def test_a_frozen_backbone_keeps_no_more_than_the_stock_one():
    def kept(model):
        sizes = {}
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.update({x.data_ptr(): x.nbytes}) or x, lambda x: x
        ):
            y = model(torch.randn(2, 8, 15, 15, requires_grad=True))
        assert y.requires_grad
        return sum(sizes.values())

    stock = nn.Sequential(*(each for _ in range(3) for each in (nn.Conv2d(8, 8, 1), FrozenNorm(8), nn.ReLU())))
    for convert in normops.patch, normops.fuse:
        assert kept(twins(stock, convert)[1]) < 1.05 * kept(stock)


def graphs_for(blocks):
    torch.compiler.reset()
    counter, x = CompileCounter(), image().requires_grad_()
    for block in blocks:
        block.compile(backend=counter, fullgraph=True)
        block(x)
    return counter.frame_count


def test_alike_blocks_share_a_graph():
    def block():
        return model_of(forward, own=NormAct(4), cohere=CohereNorm(4))

    def forward(m, x):
        return m.cohere(F.relu(m.norm(m.own(x)) + x) + x)

    kind = type(first := block())
    blocks = [first, *(block() for _ in range(3))]
    for each in blocks:
        each.__class__ = kind
        normops.fuse(each)
    assert graphs_for(blocks) == 1


def test_different_classes_do_not_share_a_recompile_limit():
    def differently(make):
        return [normops.fuse(make()) for _ in range(3)]

    with torch._dynamo.config.patch(recompile_limit=1):
        assert graphs_for(differently(lambda: type("Norm", (CohereNorm,), {})(4))) == 3
        assert (
            graphs_for([normops.fuse(model_of(forward)) for forward in (with_other_names, with_an_optional_norm)]) == 2
        )


class ThroughSuper(Block):
    def forward(self, x):
        return super().forward(x).sin()


class ScaledNorm(LlamaNorm):
    def unit(self, x):
        return super().unit(2 * x)


@pytest.mark.parametrize("build", [ThroughSuper, lambda: ScaledNorm(4), lambda: OtherGateNorm(4)])
def test_super_skips_the_modules_own_class_under_the_compiler(build):
    stock, ours = twins(build().eval(), normops.fuse)
    assert "forward" in vars(ours)
    torch.compiler.reset()
    ours.compile(backend="eager", fullgraph=True)
    assert not isinstance(assert_same(stock, ours, image()), Exception)


def test_a_graph_break_in_the_middle_of_a_chain():
    stock, ours = twins(Block().eval(), normops.fuse)
    for model in stock, ours:
        model.shortcut.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    torch.compiler.reset()
    ours.compile(backend=(counter := CompileCounter()))
    assert_same(stock, ours, image())
    assert counter.frame_count > 1
