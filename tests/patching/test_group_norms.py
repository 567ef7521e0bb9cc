"""`patch` and `fuse` on GroupNorm and InstanceNorm: the stock results and strides, with the steps after them fused."""

import contextlib
import copy
import functools
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from foreign import DropPath, Float32GroupNorm, Float32InstanceNorm, GroupNormAct
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.testing import assert_close
from twins import (
    assert_same,
    count_ops,
    define,
    kernel_calls,
    layout,
    list_fused_chains,
    randomised,
    separate_steps,
    twins,
)

import normops
from normops.patching.strides import counts_as_channels_last, torch_keeps_format

pytestmark = pytest.mark.filterwarnings("error:normops")
LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
NORMS = {
    "group": lambda: nn.GroupNorm(2, 8),
    "group without weights": lambda: nn.GroupNorm(4, 8, affine=False),
    "instance": lambda: nn.InstanceNorm2d(8),
    "instance with statistics": lambda: nn.InstanceNorm2d(8, affine=True, track_running_stats=True),
    "float32 group": lambda: Float32GroupNorm(8),
    "float32 instance": lambda: Float32InstanceNorm(8),
}
norms = pytest.mark.parametrize("build", NORMS.values(), ids=NORMS)


def image(rank=4, last=False):
    x = torch.randn(3, 8, *[5, 4, 2][: rank - 2]) + 0.5
    return x.contiguous(memory_format=LAST[rank]) if last else x


def works(stock, ours, *args, **options):
    assert not isinstance(outcome := assert_same(stock, ours, *args, **options), Exception), outcome


def model_of(body, **children):
    lines = body.replace("\n", "\n        ")
    model = define(f"class Model(nn.Module):\n    def forward(m, x, scale=None, shift=None):\n        {lines}")[
        "Model"
    ]()
    usual = {"norm": nn.GroupNorm(2, 8), "instance": nn.InstanceNorm2d(8), "act": nn.SiLU(), "conv": nn.Conv2d(8, 8, 1)}
    for name, child in (usual | children).items():
        setattr(model, name, child)
    return randomised(model)


@norms
def test_patch_in_both_modes_and_through_copies(build):
    stock, ours = twins(randomised(build()), normops.patch)
    for training in True, False:
        works(stock.train(training), ours.train(training), image())
        for twin in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
            assert kernel_calls(twin, image()) == 1
    normops.unpatch(ours)
    assert vars(ours).keys() == vars(stock).keys()
    assert kernel_calls(ours, image()) == 0


@pytest.mark.parametrize("rank", [3, 4, 5])
def test_instance_norms_of_each_rank_and_lazy_ones(rank):
    stock = getattr(nn, f"LazyInstanceNorm{rank - 2}d")()
    assert normops.patch(stock).skipped[0].detail == "it is lazy: run the model once first"
    stock(x := image(rank))
    ours = copy.deepcopy(stock)
    assert [entry.detail for entry in normops.patch(ours).changed] == ["instance_norm"]
    for input in x, x[0], x[0].transpose(0, -1).contiguous().transpose(0, -1):
        works(stock, ours, input)
        assert kernel_calls(copy.deepcopy(ours), input) == 1
    for input in x[0, 0], x[:, :5], x[..., None], x[(..., *[slice(1)] * (rank - 2))]:
        assert isinstance(assert_same(stock, ours, input), ValueError)


def test_an_instance_norm_that_applies_its_function_in_its_own_way():
    def doubled(self, input):
        return 2 * F.instance_norm(input)

    own = type("Own", (nn.InstanceNorm2d,), {"_apply_instance_norm": doubled})(8)
    assert normops.patch(own).skipped[0].detail == "it applies instance_norm in a way of its own"
    stock, ours = twins(nn.Sequential(nn.InstanceNorm2d(8), nn.ReLU()), normops.fuse)
    for model in stock, ours:
        model[0]._apply_instance_norm = functools.partial(doubled, model[0])
    works(stock, ours, image())


@pytest.mark.parametrize(
    "formula",
    [
        "super().forward(x) + 1",
        "super().forward(x * 2)",
        "super().forward(super().forward(x))",
        "super().forward(x.half().float())",
        "super().forward(x.transpose(1, 2)).transpose(1, 2)",
        "F.group_norm(x, 2, self.weight + 1, self.bias)",
        "F.group_norm(x, x.shape[0])",
    ],
)
def test_a_wrapper_that_does_more_is_left_alone(formula):
    norm = define(f"class Norm(nn.GroupNorm):\n    def forward(self, x):\n        return {formula}")["Norm"](2, 8)
    assert len(normops.patch(norm).skipped) == 1


@pytest.mark.parametrize(
    ("formula", "dtype"),
    [
        ("super().forward(x.float()).type(x.dtype)", torch.bfloat16),
        ("super().forward(x.float())", torch.float32),
        ("F.group_norm(x.float(), 4, self.weight.float(), None, 0.1).type_as(x)", torch.bfloat16),
        ("super().forward(x.contiguous())", torch.bfloat16),
    ],
)
def test_a_wrapper_with_casts(formula, dtype):
    norm = define(f"class Norm(nn.GroupNorm):\n    def forward(self, x):\n        return {formula}")["Norm"](2, 8)
    stock, ours = twins(randomised(norm), normops.patch)
    for last in False, True:
        works(stock, ours, image(last=last).bfloat16(), tolerance=5e-2)
    assert ours(x := image().bfloat16()).dtype == dtype
    assert kernel_calls(ours, x) == 1


# Strides.


@st.composite
def strided(draw):
    """A tensor of 8 channels, permuted in memory and perhaps sliced."""
    shape = [draw(st.sampled_from([1, 3])), 8, *draw(st.lists(st.sampled_from([1, 2, 3]), max_size=3))]
    dims = list(range(len(shape)))
    order = draw(st.one_of(st.just([0, *dims[2:], 1]), st.permutations(dims)))
    steps = [draw(st.sampled_from([1, 1, 1, 2])) for _ in dims]
    x = torch.randn([shape[dim] * steps[dim] for dim in order]).permute([order.index(dim) for dim in dims])
    by_step = draw(st.booleans())
    return x[tuple(slice(None, None, step) if by_step else slice(size) for size, step in zip(shape, steps))]


@given(strided())
def test_the_strides_are_torchs_for_any_input(x):
    if x.dim() > 3:
        assert counts_as_channels_last(x) == (torch._prims_common.suggest_memory_format(x) == LAST[x.dim()])
    has_plane = x[0, 0].numel() > 1
    for stock in (
        nn.GroupNorm(2, 8),
        Float32GroupNorm(8),
        *[getattr(nn, f"InstanceNorm{max(x.dim() - 2, 1)}d")(8)] * has_plane,
    ):
        ours = twins(stock, normops.patch)[1]
        expected, found = stock(x), ours(x)
        assert layout(found) == layout(expected)
        assert_close(found, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("rank", LAST)
def test_the_installed_torch_decides_the_format_on_each_device(rank, device):
    for place in "meta", device:
        x = image(rank, last=True).to(place)
        assert torch_keeps_format(x, False) == (F.group_norm(x, 2).stride(1) == 1)
        assert torch_keeps_format(x, True) == (F.instance_norm(x).stride(1) == 1)
        stock, ours = twins(nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU()).to(place), normops.fuse)
        assert ours(x).stride() == stock(x).stride()


def copies(model, x):
    return count_ops(model, x)["contiguous"]


@pytest.mark.parametrize(
    ("rank", "convolution"),
    [
        (4, lambda: nn.Conv2d(8, 6, 3)),
        (4, lambda: nn.Conv2d(8, 6, 1)),
        (4, lambda: nn.Conv2d(8, 8, 3, padding=1, groups=8, padding_mode="reflect")),
        (4, lambda: nn.ConvTranspose2d(8, 6, 2, 2)),
        (5, lambda: nn.Conv3d(8, 6, 2)),
        (5, lambda: nn.Sequential(nn.Dropout3d(0.0), nn.ConvTranspose3d(8, 6, 2))),
    ],
)
@pytest.mark.parametrize("mkldnn", [True, False])
def test_a_channels_last_convolution_spares_the_copy(rank, convolution, mkldnn):
    model = nn.Sequential(getattr(nn, f"InstanceNorm{rank - 2}d")(8), nn.LeakyReLU(0.2), convolution())
    stock, ours = twins(model, normops.fuse)
    x = image(rank, last=True)
    with torch.backends.mkldnn.flags(enabled=mkldnn, allow_tf32=None):
        works(stock, ours, x)
        assert copies(ours, x) == 1
        works(stock.to(memory_format=LAST[rank]), ours.to(memory_format=LAST[rank]), x)
        assert copies(ours, x) == 0


def test_the_copy_is_spared_across_branches_and_submodules():
    body = "h = m.block(x)\nif m.pool is not None:\n    h = m.pool(h.view(3, -1).view_as(h))\nreturn m.conv(h)"
    model = model_of(body, block=nn.Sequential(nn.InstanceNorm2d(8), nn.ReLU()), pool=None)
    stock, ours = twins(model.to(memory_format=torch.channels_last), normops.fuse)
    works(stock, ours, x := image(last=True))
    assert copies(ours, x) == 0
    stock.pool = ours.pool = nn.Tanh()
    works(stock, ours, x)


@pytest.mark.parametrize(
    "body",
    [
        "return m.act(m.instance(x)).view(3, -1)",
        "h = m.act(m.instance(x))\ny = m.conv(h)\nreturn y, h.view(3, -1)",
        "return m.conv(F.dropout(m.act(m.instance(x)), 0.5))",
        "return m.hooked(m.act(m.instance(x)))",
        "return m.conv(m.looks(m.instance(x)))",
        "h = m.conv(m.act(m.instance(x)))\nx += h\nreturn x",
    ],
)
def test_code_that_could_tell_gets_torchs_strides(body):
    source = "class Looks(nn.Tanh):\n    def forward(m, x):\n        return m.inner(x) if x.is_contiguous() else x"
    looks, hooked = define(source)["Looks"](), nn.Conv2d(8, 8, 1)
    looks.inner = nn.Tanh()
    hooked.register_forward_pre_hook(lambda _, args: args[0].view(3, -1).view_as(args[0]))
    model = model_of(body, looks=looks, hooked=hooked).to(memory_format=torch.channels_last)
    works(*twins(model, normops.fuse), image(last=True))


def test_modules_of_normops_keep_their_format_when_they_are_fused():
    stock, ours = twins(
        nn.Sequential(normops.InstanceNorm2d(8), nn.ReLU(), normops.GroupNorm(2, 8), nn.GELU()), normops.fuse
    )
    assert list_fused_chains(ours) == ["instance_norm + relu", "group_norm + gelu"]
    works(stock, ours, x := image(last=True))
    assert ours(x).stride() == x.stride()


# Chains.


@pytest.mark.parametrize(
    ("activation", "name"),
    [(nn.Hardswish(), "hardswish"), (nn.LeakyReLU(0.2, True), "leaky_relu"), (nn.LeakyReLU(-2), "leaky_relu")],
)
@pytest.mark.parametrize("build", [lambda: nn.BatchNorm2d(8), *NORMS.values()], ids=["batch", *NORMS])
def test_each_channel_norm_takes_hardswish_and_any_slope(build, activation, name):
    stock, ours = twins(randomised(nn.Sequential(build(), nn.Dropout(0.0), activation)), normops.fuse)
    assert [detail.split(" + ")[1:] for detail in list_fused_chains(ours)] == [[name]]
    for training in True, False:
        works(stock.train(training), ours.train(training), image())
        assert not separate_steps(copy.deepcopy(ours), image())
    stock[2].negative_slope = ours[2].negative_slope = 0.7
    works(stock, ours, image())


BY_SETTING = """if m.mode == "plain":
    h = m.norm(x)
elif m.mode == "modulated":
    if scale is None:
        raise ValueError("no scale")
    h = m.norm(x)
    h = h * (1 + scale) + shift
else:
    h = x.sin()
return m.conv(m.act(h))"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return F.hardswish(m.instance(x))", ["instance_norm + hardswish"]),
        ("return F.leaky_relu(m.norm(x), negative_slope=0.3)", ["group_norm + leaky_relu"]),
        ("return m.act(m.path(m.norm(x)))", ["group_norm + silu"]),
        ("return m.norm(x) * (scale + 1.0) + shift", ["group_norm + scale + shift"]),
        ("return m.act(m.wide(x) * (1 + scale) + shift)", ["group_norm + scale + shift + silu"]),
        (
            "h = m.act(m.norm(x))\nh = m.instance(m.conv(h))\nreturn h.relu()",
            ["group_norm + silu", "instance_norm + relu"],
        ),
        ("if m.norm:\n    x = m.norm(x)\n    x = m.act(x)\nreturn m.conv(x)", ["group_norm + silu"]),
        (
            "if shift is None:\n    x = m.norm(x)\nelse:\n    x = m.norm(x.sin())\nreturn m.act(x)",
            ["group_norm + silu"],
        ),
        (BY_SETTING, ["group_norm + scale + shift + silu"]),
    ],
)
def test_chains(body, expected):
    stock, ours = twins(model_of(body, wide=Float32GroupNorm(8), path=DropPath(0.0), mode="modulated"), normops.fuse)
    assert list_fused_chains(ours) == expected
    inputs = image(), torch.randn(3, 8, 1, 1), torch.randn(1, 8, 1, 1)
    works(stock, ours, *inputs)
    assert not separate_steps(ours, *inputs)
    assert_same(stock, ours, image())  # with no scale, some raise an error
    for stock.mode in "plain", "other":
        ours.mode = stock.mode
        works(stock, ours, *inputs)


def test_a_fused_model_through_copies_and_unpatch():
    stock, ours = twins(randomised(nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 1))), normops.fuse)
    for twin in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        works(stock, twin, image())
        assert not separate_steps(twin, image())
    normops.unpatch(ours)
    assert count_ops(ours, image()) == count_ops(stock, image())


def test_a_norm_with_an_activation_of_its_own_is_fused_by_patch():
    stock, ours = twins(randomised(GroupNormAct(8)), normops.patch)
    works(stock, ours, image())
    assert not separate_steps(ours, image())


@pytest.mark.parametrize(
    "scale",
    [torch.randn(3, 8, 5, 4), torch.randn(4), torch.randn(2, 3, 8, 1, 1), torch.randn(3, 8, 1, 1).double(), 0.5, None],
    ids=["each position", "each column", "a higher rank", "float64", "a number", "None"],
)
def test_a_scale_that_the_kernel_cannot_take(scale):
    stock, ours = twins(model_of("return m.act(m.norm(x) * (1 + scale) + shift)"), normops.fuse)
    outcome = assert_same(stock, ours, image(), scale, torch.randn(3, 8, 1, 1))
    assert isinstance(outcome, TypeError if scale is None else dict)


@pytest.mark.parametrize(
    "body",
    [
        "y = m.act(m.norm(x) * (1 + scale) + shift)\nscale.zero_(), shift.zero_()\nreturn y",
        "c = x.detach().clone()\ny = m.act(m.plain(c) * (1 + scale) + shift)\nc.zero_()\nreturn y",
        "return m.act(m.norm(x)) * (1 + scale) + shift",
        "return m.act(m.instance(x) * (1 + scale) + shift)",
        "h = m.norm(x)\nh += x\nreturn m.act(h)",
        "if scale is None:\n    y = m.conv(x)\n    y = m.norm(y)\nif scale is None:\n    x = m.act(y)\nreturn x",
        "if scale is not None:\n    y = m.norm(x)\nelse:\n    y = x\nreturn m.act(y) * y",
    ],
)
def test_odd_forwards(body):
    stock, ours = twins(model_of(body, plain=nn.GroupNorm(2, 8, affine=False)), normops.fuse)
    works(stock, ours, image(), torch.randn(3, 8, 1, 1), torch.randn(3, 8, 1, 1))


def test_a_caller_may_write_to_the_input_of_a_float32_wrapper():
    stock, ours = twins(model_of("x += m.wide(x)\nreturn x", wide=Float32GroupNorm(8)), normops.patch)
    works(stock, ours, image().bfloat16(), tolerance=0.1)


def test_a_long_elif_is_edited_in_little_work(monkeypatch):
    from normops.patching.editing.channel_norms import ChannelNormEditor

    blocks, edit_block = [], ChannelNormEditor._block
    monkeypatch.setattr(ChannelNormEditor, "_block", lambda *a, **k: blocks.append(1) or edit_block(*a, **k))
    body = "el".join(f"if m.mode == {mode}:\n    return m.act(m.norm(x))\n" for mode in range(12))
    assert list_fused_chains(normops.fuse(model_of(body, mode=7))) == ["group_norm + silu"]
    assert len(blocks) < 2 * 12**2


@pytest.mark.parametrize("last", [False, True], ids=["channels-first", "channels-last"])
@pytest.mark.parametrize("name", [None, "cpu"], ids=["by default", "on the kernels"])
def test_a_fused_block_compiles_whole(last, name):
    body = "h = m.conv(m.act(m.instance(x)))\nh = m.norm(h) * (1 + scale) + shift\nreturn F.leaky_relu(m.wide(h), 0.2)"
    model = model_of(body, wide=Float32GroupNorm(8)).to(memory_format=LAST[4] if last else torch.contiguous_format)
    stock, ours = twins(model, normops.fuse)
    torch.compiler.reset()
    ours.compile(backend=(counter := CompileCounter()), fullgraph=True)
    inputs = image(last=last), torch.randn(3, 8, 1, 1), torch.randn(3, 8, 1, 1)
    with normops.use_backend(name) if name else contextlib.nullcontext():
        works(stock, ours, *inputs)
    assert counter.frame_count == 1


def test_tracers_and_transforms():
    model = nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.InstanceNorm2d(8), nn.ReLU(), GroupNormAct(8))
    stock, ours = twins(randomised(model), normops.fuse)
    expected = stock(x := image(last=True))
    with warnings.catch_warnings(action="ignore"):
        traced = [torch.fx.symbolic_trace(ours)]
        if hasattr(torch.jit, "script"):
            traced += torch.jit.script(ours), torch.jit.trace(ours, x)
    for call in *traced, torch.export.export(ours, (x,)).module(), lambda x: torch.vmap(ours)(x.contiguous()[None])[0]:
        assert_close(call(x), expected, atol=1e-4, rtol=1e-4)
