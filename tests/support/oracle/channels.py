"""Check a BatchNorm."""

import torch
from error_bounds import Bounded
from formulas import channels as formulas
from formulas.activations import activation_named

import normops

from .comparing import bounded, compare, randn, run, same, summed_gradients

KINK_MARGIN = 0.02


def gradient_off_kinks(z, activate, like):
    """A random gradient of the result. Next to a kink, either derivative is right, so none is sent there."""
    grad = torch.randn(like.shape).to(like)
    for kink in activate.kinks:
        grad = grad * ((z.value - kink).abs() > z.error + KINK_MARGIN)
    return grad


def check_channels(
    tensors, *, training=True, activation=None, negative_slope=0.01, momentum=0.1, eps=1e-5, lay_out=same
):
    """Run BatchNorm forward and backward on `tensors`, and hold every result to the formula."""
    x, activate = tensors["input"], activation_named(activation, negative_slope)
    before = {name: t.clone() if name.startswith("running") else t for name, t in tensors.items()}

    def ours(running_mean=None, running_var=None, **t):
        running = {"running_mean": running_mean, "running_var": running_var}
        fused = {"activation": activation, "negative_slope": negative_slope}
        y = normops.batch_norm(**t, **running, training=training, momentum=momentum, eps=eps, **fused)
        return {"y": y} | (running if running_mean is not None else {})

    arguments = bounded(before, [-1] + [1] * (x.dim() - 2))
    expected, backward = formulas.batch_norm(training, momentum, eps, **arguments)
    z = expected.pop("z")
    expected["y"] = activate.forward(z)

    grad, grads = gradient_off_kinks(z, activate, x), {}
    if any(tensor.requires_grad for tensor in tensors.values()):
        grads["y"] = lay_out(grad)
        terms = backward(activate.backward(z, Bounded.exact(grads["y"], x.dtype)))
        expected |= summed_gradients(terms, arguments, tensors)
    results = run(ours, tensors, grads)
    assert results["y"].dtype == x.dtype
    compare(results, expected, tensors, groups=x.size(1))
    return results


def channel_tensors(shape, *names, dtype=torch.float32, parameters=None, device="cpu", channels_last=False):
    """Random arguments of BatchNorm: the input, the four vectors, and the residual if it is named."""
    tensors = {}
    for name in "input", *names:
        x = randn(*shape, dtype=dtype, device=device, mean=0.5, grad=False)
        tensors[name] = (x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x).requires_grad_()
    for name in "weight", "bias", "running_mean", "running_var":
        tensors[name] = randn(shape[1], dtype=parameters or dtype, device=device, grad="running" not in name)
    tensors["running_var"].abs_().add_(0.5)
    return tensors
