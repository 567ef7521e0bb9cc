"""The contestants of `normops bench`: each gives a function of a case's tensors, or raises to say why it cannot."""

import dataclasses
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import modules
from .cases import EPS, OPS, Case, Function, num_groups

HALF = "torch.float16"


class Unsupported(Exception):
    """The contestant has no such op, or does not run on this device."""


def _compiled(function: Function) -> Function:
    return torch.compile(function, fullgraph=True, dynamic=False)


def _module(case: Case, norms: ModuleType) -> Function:
    """The op through a module of `norms`, which is torch.nn or normops. Each set of tensors gets its own module."""
    rank = {2: "1d", 3: "1d", 4: "2d", 5: "3d"}.get(len(case.shape))
    channels = case.shape[1 if OPS[case.op].image else -1]
    constructors = {
        "layer_norm": lambda: norms.LayerNorm(channels, EPS),
        "rms_norm": lambda: norms.RMSNorm(channels, EPS),
        "batch_norm": lambda: getattr(norms, f"BatchNorm{rank}")(channels, EPS),
        "group_norm": lambda: norms.GroupNorm(num_groups(channels), channels, EPS),
        "instance_norm": lambda: getattr(norms, f"InstanceNorm{rank}")(channels, EPS, affine=True),
    }
    if case.op not in constructors:
        raise Unsupported("torch.nn has no such module")
    made: dict[int, Any] = {}

    def function(x: Tensor, *state: Tensor) -> Tensor:
        if (module := made.get(id(state[0]))) is None:
            module = made[id(state[0])] = constructors[case.op]().to(x.device).train(case.passes != "eval")
            for key, tensor in zip(OPS[case.op].arguments, state):
                (module._parameters if key in module._parameters else module._buffers)[key] = tensor
        return module(x)

    return function


def _torch_in_float16(case: Case) -> Function:
    if case.dtype != torch.float16:
        raise Unsupported("it is for 16-bit cases")
    return case.bound(OPS[case.op].stock)


def entry(name: str, case: Case) -> Case:
    """The case that a contestant runs. On a GPU, torch's BatchNorm is much faster in float16 than in bfloat16."""
    return dataclasses.replace(case, dtype=torch.float16) if (name, case.dtype) == (HALF, torch.bfloat16) else case


def _pick(case: Case, functions: dict[str, Function]) -> Function:
    if case.op not in functions:
        raise Unsupported("it has no such op")
    return functions[case.op]


def _liger(case: Case) -> Function:
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction as AddRms
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction as Layer
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction as Rms

    # The last argument stops it writing into the incoming gradient, which the other contestants share.
    return _pick(
        case,
        {
            "layer_norm": lambda x, w, b: Layer.apply(x, w, b, EPS),
            "rms_norm": lambda x, w: Rms.apply(x, w, EPS, 0.0, "gemma", False, None),
            "llama_rms_norm": lambda x, w: Rms.apply(x, w, EPS, 0.0, "llama", False, None),
            "add_rms_norm": lambda x, r, w: AddRms.apply(x, r, w, EPS, 0.0, "gemma", False),
        },
    )


def _fla(case: Case) -> Function:
    from fla.modules.norm.fused_norm_gate import rms_norm_gated
    from fla.modules.norm.layernorm import layer_norm, rms_norm

    return _pick(
        case,
        {
            "layer_norm": lambda x, w, b: layer_norm(x, w, b, eps=EPS),
            "rms_norm": lambda x, w: rms_norm(x, w, None, eps=EPS),
            "add_layer_norm": lambda x, r, w, b: layer_norm(x, w, b, residual=r, eps=EPS, prenorm=True),
            "add_rms_norm": lambda x, r, w: rms_norm(x, w, None, residual=r, eps=EPS, prenorm=True),
            "gated_rms_norm": lambda x, w, gate: rms_norm_gated(x, gate, w, None, "swish", eps=EPS),
        },
    )


def _quack(case: Case) -> Function:
    quack = importlib.import_module("quack.rmsnorm")

    class Layer(torch.autograd.Function):
        """quack has the two halves of a LayerNorm, with float32 parameters, but no autograd for them."""

        @staticmethod
        def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            rows, weight = x.flatten(0, -2), weight.float()
            y, rstd, mean = quack.layernorm_fwd(rows, weight, bias.float(), EPS, return_rstd=True, return_mean=True)
            ctx.save_for_backward(rows, weight, rstd, mean)
            return y.view(x.shape)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Any:
            rows, weight, rstd, mean = ctx.saved_tensors
            d_rows, d_weight, d_bias = quack.layernorm_bwd(rows, weight, grad.flatten(0, -2), rstd, mean, has_bias=True)
            return d_rows.view(grad.shape), d_weight, d_bias

    return _pick(
        case,
        {
            "layer_norm": Layer.apply,
            "rms_norm": lambda x, w: quack.rmsnorm(x, w, eps=EPS),
            "add_rms_norm": lambda x, r, w: quack.rmsnorm(x, w, residual=r, eps=EPS, prenorm=True),
        },
    )


def _gpu_library(package: str, adapter: Callable[[Case], Function]) -> Callable[[Case], Function]:
    def make(case: Case) -> Function:
        if importlib.util.find_spec(package) is None:
            raise Unsupported("not installed")
        if case.device.type != "cuda":
            raise Unsupported("it needs a GPU")
        return adapter(case)

    return make


LIBRARIES = {"liger": ("liger_kernel", _liger), "fla": ("fla", _fla), "quack": ("quack", _quack)}

CONTESTANTS: dict[str, Callable[[Case], Function]] = {
    "normops": lambda case: case.bound(OPS[case.op].ours),
    "normops.module": lambda case: _module(case, modules),
    "normops.compile": lambda case: _compiled(case.bound(OPS[case.op].ours)),
    "torch": lambda case: case.bound(OPS[case.op].stock),
    HALF: _torch_in_float16,
    "torch.nn": lambda case: _module(case, torch.nn),
    "torch.compile": lambda case: _compiled(case.bound(OPS[case.op].stock)),
} | {name: _gpu_library(*library) for name, library in LIBRARIES.items()}


def default(device: torch.device) -> list[str]:
    installed = [name for name, (package, _) in LIBRARIES.items() if importlib.util.find_spec(package)]
    return [*([HALF] if device.type == "cuda" else []), "torch.compile", *installed]
