"""The residual add, LayerNorm and RMSNorm."""

from .activations import sigmoid, silu, silu_backward
from .normalizing import normalize


def sigmoid_backward(z, dy):
    s = sigmoid(z)
    return dy * s * (s * -1 + 1)


GATES = {"silu": (silu, silu_backward), "sigmoid": (sigmoid, sigmoid_backward)}


def residual_add(input, residual, input_scale, kept, dropout_p, residual_scale):
    """h = input_scale * dropout(input) + residual_scale * residual, where `kept` is dropout's mask."""

    def dropout(x):
        return x.where(kept) * (1 / (1 - dropout_p)) if dropout_p else x

    def backward(dh):
        return {
            "input": dropout(dh * (input_scale or 1)),
            "residual": dh * residual_scale,
            "input_scale": input_scale and dh * dropout(input),
        }

    return dropout(input) * (input_scale or 1) + (0 if residual is None else residual * residual_scale), backward


def row_norm(
    h,
    center,
    stats_shape,
    eps,
    weight_offset,
    round_to,
    gate_activation,
    weight=None,
    bias=None,
    scale=None,
    shift=None,
    gate=None,
):
    """y = ((round(xhat) * (weight_offset + weight) + bias) * (1 + scale) + shift) * gate_activation(gate)."""
    norm = normalize(h, h.mean_to(stats_shape) if center else None, None, eps, stats_shape)
    xhat = norm.xhat.round_to(round_to) if round_to else norm.xhat
    gain = weight + weight_offset if weight else 1
    modulation = scale + 1 if scale else 1
    activation, activation_backward = GATES[gate_activation]
    gating = activation(gate) if gate else 1
    affine = xhat * gain + (bias or 0)
    modulated = affine * modulation + (shift or 0)

    def backward(dy):
        d_modulated = dy * gating
        d_affine = d_modulated * modulation
        return {
            "gate": gate and activation_backward(gate, dy * modulated),
            "shift": d_modulated,
            "scale": scale and d_modulated * affine,
            "bias": d_affine,
            "weight": weight and d_affine * xhat,
            "h": norm.backward(d_affine * gain),  # the gradient passes through the rounding unchanged
        }

    return modulated * gating, backward
