"""Norm classes in the styles of other libraries, for tests that must not need those libraries."""

import functools

import torch
import torch.nn.functional as F
from torch import nn


class LlamaNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.epsilon = nn.Parameter(torch.ones(width)), 1e-6

    def unit(self, x):
        return x / (x.square().mean(-1, keepdim=True) + self.epsilon).sqrt()

    def forward(self, hidden):
        return self.weight * self.unit(hidden.float()).to(hidden.dtype)


class OlmoNorm(LlamaNorm):
    def forward(self, hidden):
        return (self.weight * self.unit(hidden.float())).to(hidden.dtype)


class GemmaNorm(LlamaNorm):
    def forward(self, x):
        return ((1 + self.weight.float()) * self.unit(x.float())).to(x.dtype)


class T5LayerNorm(LlamaNorm):
    def forward(self, hidden):
        return self.weight * self.unit(hidden.float()).to(self.weight.dtype)


class CohereNorm(LlamaNorm):
    def forward(self, hidden):
        x = hidden.float()
        return (self.weight.float() * self.unit(x - x.mean(-1, keepdim=True))).to(hidden.dtype)


class NemotronNorm(nn.LayerNorm):
    def forward(self, input):
        return F.layer_norm(input, self.normalized_shape, self.weight + 1, self.bias, self.eps)


class GateAfterNorm(LlamaNorm):
    def forward(self, hidden, gate=None):
        y = self.weight * self.unit(hidden.float())
        return (y if gate is None else y * F.silu(gate.float())).to(hidden.dtype)


class GateBeforeNorm(LlamaNorm):
    def forward(self, hidden, gate=None):
        x = hidden.float() if gate is None else hidden.float() * F.silu(gate.float())
        return self.weight * self.unit(x).to(hidden.dtype)


class OtherGateNorm(LlamaNorm):
    def forward(self, hidden, gate=None):
        y = super().forward(hidden)
        return y if gate is None else y * gate.tanh()


class ChannelsFirstNorm(nn.LayerNorm):
    def forward(self, x):
        return F.layer_norm(x.permute(0, 2, 3, 1), self.normalized_shape, self.weight, self.bias, self.eps).permute(
            0, 3, 1, 2
        )


class FrozenNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        for name in "weight", "bias", "running_mean", "running_var":
            self.register_buffer(name, torch.ones(width))

    def forward(self, x):
        gain = self.weight / (self.running_var + 1e-3).sqrt()
        return x * gain.view(1, -1, 1, 1) + (self.bias - self.running_mean * gain).view(1, -1, 1, 1)


class NormAct(nn.BatchNorm2d):
    def __init__(self, width):
        super().__init__(width)
        self.drop, self.act = nn.Identity(), nn.SiLU()

    def forward(self, x):
        momentum = 0.0 if self.momentum is None else self.momentum
        tracks = self.training and self.track_running_stats
        if tracks:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                momentum = 1 / float(self.num_batches_tracked)
        frozen = self.training and not tracks
        mean, var = None if frozen else self.running_mean, None if frozen else self.running_var
        return self.act(
            self.drop(F.batch_norm(x, mean, var, self.weight, self.bias, self.training, momentum, self.eps))
        )


class Float32GroupNorm(nn.GroupNorm):
    """As in guided diffusion and latent diffusion."""

    def __init__(self, width):
        super().__init__(2, width)

    def forward(self, x):
        return super().forward(x.float()).type(x.dtype)


class Float32InstanceNorm(nn.InstanceNorm2d):
    def __init__(self, width):
        super().__init__(width, affine=True, track_running_stats=True)

    def forward(self, x):
        return super().forward(x.float()).type(x.dtype)


class GroupNormAct(nn.GroupNorm):
    def __init__(self, width):
        super().__init__(2, width)
        self.drop, self.act = nn.Identity(), nn.SiLU()

    def forward(self, x):
        return self.act(self.drop(F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)))


class GroupedNorm(LlamaNorm):
    def forward(self, x):
        groups = x.float().reshape(*x.shape[:-1], -1, 4)
        return self.weight * self.unit(groups).flatten(-2).to(x.dtype)


class DropPath(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def forward(self, x):
        if self.rate == 0 or not self.training:
            return x
        return x * x.new_empty(x.shape[0], 1, 1, 1).bernoulli_(1 - self.rate)


class ResidualBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(width, width, 1), nn.BatchNorm2d(width), nn.ReLU()

    def forward(self, x):
        return self.act(self.norm(self.conv(x)) + x)


class TransformerBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.norm = nn.Linear(width, width), LlamaNorm(width)

    def forward(self, x):
        x = x + self.linear(x)
        return x + self.norm(x)


def call_old_forward(module, *args):
    return 2 * module._old_forward(*args)


def wrap_forward(module):
    """Replace the forward on the instance, as accelerate does."""
    module._old_forward = module.forward
    module.forward = functools.partial(call_old_forward, module)
