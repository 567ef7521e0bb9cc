"""Small networks built on the fused forms follow the loss of their plain torch twins."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normops

WIDTH = 16


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x, is_causal):
        return F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=is_causal)


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU())


class PreNormTransformer(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused, self.attention, self.mlp = fused, Attention(), mlp()
        self.norms = nn.ModuleList((normops.AddRMSNorm if fused else nn.RMSNorm)(WIDTH) for _ in range(3))

    def forward(self, x):
        if self.fused:
            y, h = self.norms[0](x)
            y, h = self.norms[1](self.attention(y, True), h)
            return self.norms[2](self.mlp(y), h)[0]
        x = x + self.attention(self.norms[0](x), True)
        return self.norms[2](x + self.mlp(self.norms[1](x)))


class PostNormTransformer(nn.Module):
    def __init__(self, fused):
        super().__init__()
        norm = normops.LayerNorm if fused else nn.LayerNorm
        self.fused, self.blocks = fused, nn.ModuleList(normops.PostNorm(norm(WIDTH), f) for f in (Attention(), mlp()))

    def forward(self, x):
        first, second = self.blocks
        if self.fused:
            return second(first(x, is_causal=True))
        x = first.norm(x + first.sublayer(x, True))
        return second.norm(x + second.sublayer(x))


class ResidualCnn(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused, self.convs = fused, nn.ModuleList(nn.Conv1d(4, 4, 3, padding=1, bias=False) for _ in range(2))
        self.norms = nn.ModuleList((normops if fused else nn).BatchNorm1d(4) for _ in range(2))

    def forward(self, x):
        if self.fused:
            return self.norms[1](self.convs[1](self.norms[0](self.convs[0](x), activation="relu")), x, "relu")
        return F.relu(self.norms[1](self.convs[1](F.relu(self.norms[0](self.convs[0](x))))) + x)


def losses(kind, fused, device, step_count):
    torch.manual_seed(0)
    model, found = kind(fused).to(device), []
    optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(step_count):
        x = torch.randn(4, 4, WIDTH).to(device)
        optimiser.zero_grad()
        (loss := F.mse_loss(model(x), x.roll(1, -1).abs())).backward()
        optimiser.step()
        found.append(loss.item())
    return found


@pytest.mark.parametrize("kind", [PreNormTransformer, PostNormTransformer, ResidualCnn])
def test_the_loss_follows_the_twin(kernels, kind):
    step_count = 10 if kernels.simulated else 100  # a simulated step is slow, and runs the same kernels as the first
    with torch.backends.cudnn.flags(allow_tf32=False):
        ours, twin = (losses(kind, fused, kernels.device, step_count) for fused in (True, False))
    assert ours == pytest.approx(twin, rel=1e-3)
    assert kernels.simulated or sum(ours[-10:]) < 0.7 * sum(ours[:10])


@pytest.mark.parametrize("block", [normops.PreNorm, normops.PostNorm])
def test_a_block_passes_arguments_and_extra_results_on(block):
    norm, attention = normops.LayerNorm(8), nn.MultiheadAttention(8, 2)
    x, memory = torch.randn(3, 2, 8), torch.randn(5, 2, 8)
    update, weights = attention(norm(x) if block is normops.PreNorm else x, memory, memory)
    expected = x + update if block is normops.PreNorm else norm(x + update)
    torch.testing.assert_close(block(norm, attention)(x, memory, value=memory), (expected, weights))


def test_post_norm_fuses_its_add_unless_a_hook_would_miss_it():
    block, x, seen = normops.PostNorm(normops.RMSNorm(8), nn.Tanh()), torch.randn(3, 8), []
    with torch.profiler.profile(acc_events=True) as profile:
        y = block(x)
    assert "aten::add" not in [event.name for event in profile.events()]
    block.norm.register_forward_pre_hook(lambda module, inputs: seen.extend(inputs))
    torch.testing.assert_close([block(x), *seen], [y, x + x.tanh()])
