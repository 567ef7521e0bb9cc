"""The activations that follow a BatchNorm or a GroupNorm, and their derivatives."""

import triton
import triton.language as tl

_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)  # the interpreter runs no PTX


@triton.jit
def sigmoid(z):
    """In four instructions. Triton's own takes three times as many, to keep results that are below 1e-38."""
    if z.dtype == tl.float32 and _COMPILED:
        code: tl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 0f3F800000; rcp.approx.ftz.f32 $0, $0;"
        return tl.inline_asm_elementwise(code, "=r,r", [z * -1.4426950408889634], tl.float32, is_pure=True, pack=1)
    else:
        return 1 / (1 + tl.exp(-z))


@triton.jit
def activate(z, scalars, config: tl.constexpr):
    if config.activation == "relu":
        z = tl.where(z < 0, 0.0, z)
    elif config.activation == "relu6":
        z = tl.where(z < 0, 0.0, tl.where(z > 6, 6.0, z))
    elif config.activation == "leaky_relu":
        z = tl.where(z > 0, z, z * tl.full((), scalars.negative_slope, z.dtype))
    elif config.activation == "hardswish":
        z *= tl.minimum(tl.maximum(z + 3, 0.0), 6.0) * tl.full((), 1 / 6, z.dtype)
    elif config.activation == "silu":
        z *= sigmoid(z)
    elif config.activation == "gelu":
        z *= 0.5 + 0.5 * tl.erf(z * tl.full((), 0.7071067811865476, z.dtype))
    return z


@triton.jit
def through_activation(grad, z, scalars, config: tl.constexpr):
    if config.activation == "relu":
        grad = tl.where(z <= 0, 0.0, grad)
    elif config.activation == "relu6":
        grad = tl.where((z <= 0) | (z >= 6), 0.0, grad)
    elif config.activation == "leaky_relu":
        grad = tl.where(z > 0, grad, grad * tl.full((), scalars.negative_slope, z.dtype))
    elif config.activation == "hardswish":
        grad = tl.where(z <= -3, 0.0, tl.where(z >= 3, grad, grad * (z * tl.full((), 1 / 3, z.dtype) + 0.5)))
    elif config.activation == "silu":
        gate = sigmoid(z)
        grad *= tl.fma(gate, tl.fma(-z, gate, z), gate)
    elif config.activation == "gelu":
        density = tl.exp(-0.5 * z * z) * tl.full((), 0.3989422804014327, z.dtype)
        grad *= 0.5 + 0.5 * tl.erf(z * tl.full((), 0.7071067811865476, z.dtype)) + z * density
    return grad
