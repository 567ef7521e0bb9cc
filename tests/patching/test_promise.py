"""After `patch` or `fuse`, generated forwards give the stock outputs, gradients, state and side effects."""

import contextlib
import functools
import textwrap

import pytest
import torch
from foreign import CohereNorm, DropPath, Float32GroupNorm, FrozenNorm, GroupNormAct, LlamaNorm, NormAct
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from twins import assert_same, define, kernel_calls, list_fused_chains, observe, randomised, twins

import normops

WIDTH = 6
pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype")
many = settings(max_examples=2 * settings.default.max_examples)


def one_of(usual, odd=()):
    """Mostly one of the usual choices."""
    return st.sampled_from([*usual * (6 * len(odd) // len(usual) + 1), *odd])


def some_input(draw, shape):
    """A tensor of this shape, with its dimensions in any order in memory."""
    order = draw(st.one_of(st.just(range(len(shape))), st.permutations(range(len(shape)))))
    x = torch.randn([shape[dim] for dim in order], generator=torch.Generator().manual_seed(draw(st.integers(0, 9))))
    return x.add(0.3).permute([list(order).index(dim) for dim in range(len(shape))])


# Norm classes.

NORM = """
GAIN = 1.0

class Norm(nn.Module):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones({width})), nn.Parameter(torch.zeros({width}))
        self.eps, self.flag, self.calls, self.log, self.after = 1e-3, False, 0, [], nn.Tanh()

    def vector(self, v, x):
        return v if {dim} == -1 else v.view(-1, *[1] * (x.dim() - 2))

    def forward(self, x):
        dim, dtype, weight, bias = {dim}, x.dtype, self.vector(self.weight, x), self.vector(self.bias, x)
{body}
"""
NORM_LINES = [
    one_of(
        ["h = x", "h = x.float()", "h = x.to(torch.float32).contiguous()"],
        ["h = x.clamp(-20, 20)", "h = x.half().float()", "h = (x + 1e6) - 1e6", "h = x.mul_(2)", "h = x.flip(0)"],
    ),
    one_of(
        ["pass", "h = h - h.mean(dim, keepdim=True)", "h = h - h.mean(dim, True) if self.flag else h"],
        ["h = h - h.mean(dim, True).detach()", "h = h - h.mean(0, True)", "h = h if x.size(0) < 9 else h + 1"],
    ),
    one_of(
        ["eps = self.eps", "eps = 1e-2", "eps = 1e-5 if dtype == torch.float32 else 0.1", "eps = 0.1 * x.dim()"],
        ["eps = self.eps * x.shape[0]", "eps = random.random()", "eps = 0.5 if self.weight.requires_grad else 1e-5"],
    ),
    one_of(
        [
            "n = h * torch.rsqrt(h.pow(2).mean(dim, keepdim=True) + eps)",
            "n = h / ((h * h).sum(dim, keepdim=True) / self.weight.shape[0] + eps).sqrt()",
            "n = ((h**2).mean(dim).unsqueeze(dim) + eps) ** -0.5 * h",
            "n = F.layer_norm(h.movedim(dim, -1), self.weight.shape, eps=eps).movedim(-1, dim)",
            "n = F.rms_norm(h.transpose(dim, -1), self.weight.shape, eps=eps).transpose(dim, -1)",
        ],
        [
            "n = h / (h.pow(2).mean(dim, True).sqrt() + eps)",
            "n = h * torch.rsqrt(h.var(dim, keepdim=True) + eps)",
            "n = h * torch.rsqrt(h.pow(2).mean(dim, True) + eps) + 1e-6 * h * h",
            "n = h * torch.rsqrt(h.pow(2).mean(dim, True).clamp(min=1) + eps)",
        ],
    ),
    one_of(
        [
            "y = n",
            "y = weight * n.to(dtype)",
            "y = n * (self.offset + weight) * GAIN",
            "y = n * weight + bias",
            "n *= weight; y = n",
        ],
        ["y = n * weight * weight", "y = n * weight + 1e-2", "y = F.dropout(n, 0.5, self.training)"],
    ),
    one_of(
        ["pass"],
        ["self.calls += 1", "self.log.append(x.shape)", "self.bias.data.add_(1)", "y = y * 2 if self.training else y"],
    ),
    one_of(["return y", "return y.to(dtype)", "return self.after(y)"], ["return y.squeeze()", "return y, n"]),
]
NORM_CHANGES = [
    lambda norm, names: None,
    lambda norm, names: setattr(norm, "eps", 0.7),
    lambda norm, names: setattr(norm, "flag", True),
    lambda norm, names: setattr(norm, "offset", 1.0),
    lambda norm, names: setattr(type(norm), "offset", 1.0),
    lambda norm, names: setattr(type(norm), "eps", property(lambda self: 0.4)),
    lambda norm, names: setattr(type(norm), "vector", lambda self, v, x: 2 * v[0]),
    lambda norm, names: setattr(norm, "vector", lambda v, x: 3 * v[0]),
    lambda norm, names: setattr(norm, "after", nn.Softplus()),
    lambda norm, names: setattr(norm, "weight", nn.Parameter(torch.full([1], 2.0))),
    lambda norm, names: norm.after.register_forward_hook(lambda module, args, y: -y),
    lambda norm, names: norm.requires_grad_(False),
    lambda norm, names: norm.eval(),
    lambda norm, names: names.update(GAIN=2.0),
]


def test_generated_norms():
    on_kernels = []

    @many
    @given(st.data())
    def check(data):
        dim = data.draw(st.sampled_from([-1, 1]))
        body = textwrap.indent("\n".join(data.draw(line) for line in NORM_LINES), " " * 8)
        names = define(NORM.format(width=WIDTH, dim=dim, body=body))
        stock, ours = twins(randomised(names["Norm"]()), normops.patch)
        for change in NORM_CHANGES[0], data.draw(st.sampled_from(NORM_CHANGES)):
            change(stock, names), change(ours, names)
            shape = data.draw(st.lists(st.sampled_from([1, 2, 3, WIDTH, 11]), min_size=2, max_size=4))
            shape[dim] = WIDTH
            x = some_input(data.draw, shape) * data.draw(st.sampled_from([1e-2, 1, 30]))
            assert_same(stock, ours, x, tolerance=1e-3)
            with torch.no_grad():  # 16-bit gradients differ by the class's own rounding
                if not isinstance(observe(stock, x.bfloat16()), Exception) | isinstance(
                    observe(ours, x.bfloat16()), Exception
                ):
                    assert_same(stock, ours, x.bfloat16(), tolerance=6e-2)
            assert (ours.calls, ours.log) == (stock.calls, stock.log)
        with contextlib.suppress(RuntimeError):
            on_kernels.append(kernel_calls(ours, x))

    check()
    assert 0.15 < sum(on_kernels) / len(on_kernels) < 0.85


# Blocks.

BLOCK = """
class Block(nn.Module):
    gain = 1.0

    def __init__(self, batch_norm, row_norm, activation):
        super().__init__()
        conv = lambda: nn.Conv2d({width}, {width}, 1)
        self.conv, self.bn, self.act, self.norm = conv(), batch_norm({width}), activation, row_norm({width})
        self.shortcut, self.stack = (nn.Sequential(conv(), batch_norm({width})) for _ in range(2))
        self.drop, self.path, self.extra, self.flag, self.log = nn.Dropout(0.0), DropPath(0.0), None, False, []

    def forward(self, x, other=None):
        y, skip, h = x.sin(), x.cos(), x * 2
        scale, shift = x[..., :1, :1].sin(), x[..., :1, :1].cos()
{body}
        return {result}
"""
STARTS = ["y = self.bn(y)", "y = self.bn(self.conv(x))", "y = self.stack(y)", "y = self.bn(skip)"]
STARTS += [
    "if not self.flag:\n    y = self.bn(y)",
    "if self.flag == 0:\n    y = self.bn(h)\nelse:\n    y = self.stack(y)",
]
MIDDLES = [
    "y = y * (1 + scale) + shift",
    "y = self.drop(y)",
    "y = self.path(y)",
    "y = F.dropout(y, 0.5, self.training)",
    "y += skip",
    "y = y + skip",
    "y = skip + y",
    "y = torch.add(y, self.shortcut(x))",
    "y = self.path(y) + skip",
    "y = y + skip.mean(0, keepdim=True)",
    "skip = self.shortcut(x)",
    "skip = self.bn(skip)",
    "skip = self.act(skip)",
    "if self.extra is not None:\n    y = self.extra(y)",
    "if self.flag:\n    skip = self.shortcut(skip)\nelse:\n    y += h",
    "if other is None:\n    y = y + skip\nelse:\n    return y, skip",
    "for layer in self.stack:\n    y = layer(y)",
]
ENDS = ["y = self.act(y)", "y = F.relu(y, True)", "y = y.relu()", "h = self.act(y)", "y = self.conv(self.act(y))"]
ENDS += ["y = self.act(y)\ny = self.drop(y)\ny = self.conv(y)", "y = self.act(y)\ny = self.stack(y)\ny = y.relu()"]
SUMS = ["h = y + skip\nskip = h\nh = self.norm(h)\nh = skip + h", "y = self.norm(y + skip)"]
ODDITIES = [
    "skip.mul_(2)",
    "skip += y",
    "scale.mul_(2)",
    "h = y",
    "self.log.append(float(next(self.bn.buffers(), x).detach().sum()))",
    "self.log.append(float(y.detach().min()))",
    "self.bn.eval()",
    "y = y * self.gain * random.random()",
    "if y.mean() > 0.123:\n    y = -y",
    "with torch.no_grad():\n    h = self.act(self.bn(h))",
    "try:\n    y = self.bn(y)\n    y = y + x[..., :2]\nexcept RuntimeError:\n    h = y",
    "for _ in range(2):\n    y = self.bn(y)\n    if self.flag:\n        break\n    y = self.act(y)",
    "h = (lambda: skip * 2)()",
]


def logging_hook(block):
    return lambda module, args, y: block.log.append((type(module).__name__, float(y.detach().min())))


BLOCK_CHANGES = [
    lambda block: None,
    lambda block: block.eval(),
    lambda block: block.bn.eval().requires_grad_(False),
    lambda block: setattr(block, "flag", True),
    lambda block: setattr(block, "extra", nn.Tanh()),
    lambda block: setattr(block, "act", nn.LeakyReLU(0.3)),
    lambda block: setattr(block, "shortcut", block.bn),
    lambda block: setattr(block, "norm", nn.Softmax(-1)),
    lambda block: setattr(type(block), "gain", 2.0),
    lambda block: setattr(block.drop, "p", 0.5),
    lambda block: setattr(block.path, "rate", 0.5),
    lambda block: setattr(block.act, "forward", torch.tanh),
    lambda block: block.stack.append(nn.Softplus()),
    lambda block: block.shortcut.insert(0, nn.ReLU(inplace=True)),
    lambda block: block.bn.register_forward_hook(logging_hook(block)),
    lambda block: block.act.register_forward_hook(logging_hook(block)),
    lambda block: block.norm.register_forward_hook(logging_hook(block)),
    lambda block: block.stack.register_forward_hook(logging_hook(block)),
    lambda block: block.shortcut[0].register_forward_pre_hook(
        lambda *_: block.log.append(float(next(block.bn.buffers(), [0])[0]))
    ),
]


TRACKING_INSTANCE_NORM = functools.partial(nn.InstanceNorm2d, affine=True, track_running_stats=True)
CHANNEL_NORMS = {
    "batch": [nn.BatchNorm2d, nn.BatchNorm2d, FrozenNorm, NormAct],
    "group": [functools.partial(nn.GroupNorm, 2), TRACKING_INSTANCE_NORM, Float32GroupNorm, GroupNormAct],
}


@pytest.mark.parametrize("family", CHANNEL_NORMS)
def test_generated_blocks(family):
    gained = []

    @many
    @given(st.data())
    def check(data):
        def some(lines, most):
            return data.draw(st.lists(st.sampled_from(lines), max_size=most))

        lines = [data.draw(st.sampled_from(STARTS)), *some(MIDDLES, 3), *some(ENDS, 1), *some(SUMS, 1)]
        for oddity in some(ODDITIES, 2):
            lines.insert(data.draw(st.integers(0, len(lines))), oddity)
        result = data.draw(st.sampled_from(["y", "y + h", "y, h, skip"]))
        source = BLOCK.format(width=WIDTH, body=textwrap.indent("\n".join(lines), " " * 8), result=result)
        block = define(source, DropPath=DropPath)["Block"](
            data.draw(st.sampled_from(CHANNEL_NORMS[family])),
            data.draw(st.sampled_from([nn.LayerNorm, nn.RMSNorm, LlamaNorm, CohereNorm])),
            data.draw(
                st.sampled_from([nn.ReLU, lambda: nn.ReLU(inplace=True), nn.SiLU, nn.GELU, nn.ReLU6, nn.Hardswish])
            )(),
        )
        x = some_input(data.draw, [3, WIDTH, 2, WIDTH])
        if data.draw(st.booleans()):
            block, x = block.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)
        stock, ours = twins(block, normops.fuse)
        gained.append(bool(list_fused_chains(ours)))
        for change in BLOCK_CHANGES[0], data.draw(st.sampled_from(BLOCK_CHANGES)):
            change(stock), change(ours)
            other = data.draw(st.sampled_from([None, 1]))
            with torch.no_grad():
                assert_same(stock, ours, x, other, tolerance=1e-3)
            if isinstance(
                observe(stock, x, other), RuntimeError
            ):  # the forward writes to a tensor that the stock steps keep
                return
            observe(ours, x, other)
            assert_same(stock, ours, x, other, tolerance=1e-2)
            assert [each[0] for each in ours.log if type(each) is tuple] == [
                e[0] for e in stock.log if type(e) is tuple
            ]
            numbers = [[each[1] if type(each) is tuple else each for each in model.log] for model in (ours, stock)]
            assert numbers[0] == pytest.approx(numbers[1], abs=1e-3)

    check()
    assert sum(gained) / len(gained) > 1 / 3
