"""Check a GroupNorm or an InstanceNorm."""

import torch
from error_bounds import Bounded
from formulas import groups as formulas
from formulas.activations import activation_named

import normops

from .channels import channel_tensors, gradient_off_kinks
from .comparing import bounded, compare, randn, run, same, summed_gradients


def check_groups(
    tensors, num_groups, *, activation=None, negative_slope=0.01, momentum=0.1, eps=1e-5, lay_out=same, out_dtype=None
):
    """Run GroupNorm, or InstanceNorm if `num_groups` is None, both ways, and hold every result to the formula.

    `out_dtype` is the dtype to expect, where autocast makes that differ from the input's.
    """
    x, activate = tensors["input"], activation_named(activation, negative_slope)
    groups, out_dtype = num_groups or x.size(1), out_dtype or x.dtype
    options = {"eps": eps, "activation": activation, "negative_slope": negative_slope}

    def ours(**t):
        if num_groups is not None:
            return {"y": normops.group_norm(num_groups=num_groups, **t, **options)}
        y = normops.instance_norm(**t, momentum=momentum, **options)
        return {"y": y} | {name: tensor for name, tensor in t.items() if name.startswith("running")}

    def with_own_running_stats():
        return {name: t.clone() if name.startswith("running") else t for name, t in tensors.items()}

    arguments = bounded(with_own_running_stats(), [-1] + [1] * (x.dim() - 2))
    expected, backward = formulas.group_norm(groups, momentum, eps, **arguments)
    z = expected.pop("z")
    expected["y"] = activate.forward(z)
    with torch.no_grad():
        inferred = ours(**with_own_running_stats())["y"]

    grads = {}
    if any(tensor.requires_grad for tensor in tensors.values()):
        grads["y"] = lay_out(gradient_off_kinks(z, activate, inferred))
        terms = backward(activate.backward(z, Bounded.exact(grads["y"], x.dtype)))
        expected |= summed_gradients(terms, arguments, tensors)
    results = run(ours, tensors, grads)
    assert results["y"].dtype == out_dtype
    assert torch.equal(inferred, results["y"]), "inference and training differ"
    compare(results, expected, tensors, groups=x.size(0) * groups)
    return results


def group_tensors(shape, *names, dtype=torch.float32, parameters=None, device="cpu", channels_last=False):
    """Random arguments of GroupNorm or InstanceNorm: the input, and those named."""
    tensors = channel_tensors(shape, dtype=dtype, parameters=parameters, device=device, channels_last=channels_last)
    for name in "scale", "shift":
        tensors[name] = randn(*shape[:2], *[1] * (len(shape) - 2), dtype=dtype, device=device)
    return {name: tensors[name] for name in ("input", *names)}
