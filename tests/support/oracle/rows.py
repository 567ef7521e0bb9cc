"""Check a LayerNorm or an RMSNorm."""

import math

import torch
from error_bounds import Bounded
from formulas import rows as formulas

import normops

from .comparing import bounded, compare, randn, run, same, summed_gradients
from .quantized import check_quantized

ADD_TENSORS = {"input", "residual", "input_scale"}


def check_rows(center, tensors, normalized_shape, *, eps=1e-5, use=("y", "h"), lay_out=same, **options):
    """Run a row norm forward and backward on `tensors`, and hold every result to the formula.

    With `quantize` there is no backward.
    """
    x, dropout_p = tensors["input"], options.get("dropout_p", 0)
    adds = bool(tensors.keys() & {"residual", "input_scale"} or options.keys() & {"dropout_p", "residual_dtype"})
    quantize = options.get("quantize")
    function = getattr(normops, ("add_" if adds else "") + ("layer_norm" if center else "rms_norm"))
    first = options.get("dim", -len(normalized_shape)) % x.dim()
    dims = range(first, first + len(normalized_shape))

    def ours(**t):
        torch.manual_seed(1)
        t = {"residual": None} | t if adds else t
        result = function(normalized_shape=normalized_shape, eps=eps, **t, **options)
        return {"y": result[0], "h": result[1]} if adds else {"y": result}

    with torch.no_grad():
        outputs = ours(**tensors)
        kept = None
        if dropout_p:
            probe = tensors | {"input": torch.empty_like(x).fill_(1)}
            kept = ours(**{name: t for name, t in probe.items() if name not in ("residual", "input_scale")})["h"] != 0
    assert quantize or outputs["y"].dtype == options.get("out_dtype", x.dtype)
    if adds:
        promoted = torch.promote_types(x.dtype, tensors.get("residual", x).dtype)
        assert outputs["h"].dtype == options.get("residual_dtype", promoted)

    arguments = bounded(tensors, [size if dim in dims else 1 for dim, size in enumerate(x.shape)])
    stats_shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    h, add_backward = formulas.residual_add(
        arguments["input"],
        arguments.get("residual"),
        arguments.get("input_scale"),
        kept,
        dropout_p,
        options.get("residual_scale", 1),
    )
    y, norm_backward = formulas.row_norm(
        Bounded.exact(outputs["h"], x.dtype) if adds else h,  # the norm is of the rounded h, which is checked too
        center,
        stats_shape,
        eps=eps,
        weight_offset=options.get("weight_offset", 0),
        round_to=options.get("round_to"),
        gate_activation=options.get("gate_activation", "silu"),
        **{name: argument for name, argument in arguments.items() if name not in ADD_TENSORS},
    )
    expected = {"y": y, "h": h} if adds else {"y": y}
    if quantize:
        check_quantized(outputs["y"], y, quantize, dims)
        compare({"h": outputs["h"]} if adds else {}, {"h": h} if adds else {}, tensors, math.prod(stats_shape))
        return outputs

    torch.manual_seed(2)
    learning = {name for name, tensor in tensors.items() if tensor.requires_grad}
    differentiable = {"y": learning, "h": learning & ADD_TENSORS}
    grads = {name: lay_out(torch.randn_like(outputs[name])) for name in use if name in outputs}
    grads = {name: grad for name, grad in grads.items() if differentiable[name]}
    results = run(ours, tensors, grads)
    for name, output in outputs.items():
        assert torch.equal(output, results[name]), "inference and training differ"
    if grads:
        terms = norm_backward(Bounded.exact(grads["y"] if "y" in grads else torch.zeros_like(x), x.dtype))
        terms |= add_backward(terms["h"] + (Bounded.exact(grads["h"], x.dtype) if "h" in grads else 0))
        expected |= summed_gradients(terms, arguments, tensors)
    compare(results, expected, tensors, groups=math.prod(stats_shape))
    return results


def row_tensors(shape, *names, dtype=torch.float32, parameters=None, device="cpu", width=None):
    """Random arguments of a row norm: the input, and those named."""
    width = width or shape[-1:]
    tensors = {"input": randn(*shape, dtype=dtype, device=device, mean=0.5)}
    for name in names:
        own = (width, parameters or dtype) if name in ("weight", "bias") else (shape, dtype)
        tensors[name] = randn(*own[0], dtype=own[1], device=device)
    return tensors
