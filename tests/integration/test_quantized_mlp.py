"""Llama's MLP on 8-bit matmuls, fed by the fused add, norm and quantisation, against the same steps done apart."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP, LlamaRMSNorm

import normops

WIDTH = 256


def quantized(x, dtype, scale):
    if dtype == torch.int8:
        return (x.float() / scale).round().clamp(-128, 127).to(dtype), scale
    return (x.float() / scale).clamp(-448, 448).to(dtype), scale


def by_rows(x):
    return quantized(x, torch.int8, x.float().abs().amax(-1, keepdim=True) / 127)


def linear(pair, layer):
    """torch's matmuls take the pair as it is. They run on the CPU, since not every GPU has float8."""
    (data, scale), weight = (t.cpu() for t in pair), layer.weight
    if data.dtype == torch.int8:
        weight, weight_scale = by_rows(weight)
        return torch._int_mm(data, weight.t()) * scale * weight_scale.t()
    weight, weight_scale = quantized(weight, data.dtype, weight.float().abs().max() / 448)
    return torch._scaled_mm(data, weight.t(), scale, weight_scale, out_dtype=torch.float32)


def distance(got, expected):
    return ((got - expected).norm() / expected.norm()).item()


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scaling", ["int8_rows", "float8_static"])
def test_a_quantised_llama_mlp_matches_its_unfused_twin(backend, scaling, dtype):
    """The norm's weight is float32, so Llama's norm gives float32, and the twins quantise the same numbers."""
    mlp = LlamaMLP(LlamaConfig(hidden_size=WIDTH, intermediate_size=512, num_attention_heads=4))
    stock, static = LlamaRMSNorm(WIDTH), torch.tensor(5 / 448)
    stock.weight.uniform_(0.5, 1.5)
    x, residual = torch.randn(2, 32, WIDTH).to(dtype)

    def rest(pair):
        return mlp.down_proj(F.silu(linear(pair, mlp.gate_proj)) * linear(pair, mlp.up_proj))

    y = stock(x + residual)
    if scaling == "int8_rows":
        quantize, unfused = normops.Quantization(torch.int8), rest(by_rows(y))
    else:
        quantize = normops.Quantization(torch.float8_e4m3fn, scale=static)
        unfused = rest(quantized(y, quantize.dtype, static))

    norm = normops.AddRMSNorm(WIDTH, stock.variance_epsilon, round_to=dtype, quantize=quantize)
    norm.load_state_dict(stock.state_dict())
    pair, h = norm.to(backend.device)(x.to(backend.device), residual.to(backend.device))
    assert torch.equal(h.cpu(), x + residual)
    quantization_error = distance(unfused, mlp(y))
    assert quantization_error < 0.07
    assert distance(rest(pair), unfused) < quantization_error / 20
