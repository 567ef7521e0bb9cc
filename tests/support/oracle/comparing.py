"""Run a function forward and backward, and compare its results with bounded values."""

import torch
from error_bounds import Bounded, faults

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def same(x):
    return x


def randn(*shape, dtype=torch.float32, device="cpu", mean=0.0, grad=True):
    return (torch.randn(shape, dtype=torch.float64) + mean).to(dtype).to(device).requires_grad_(grad)


def run(function, tensors, grads):
    """The outputs of function(**tensors), and the gradient of each tensor that requires one."""
    inputs = {name: x.detach().requires_grad_(x.requires_grad) for name, x in tensors.items()}
    results = function(**inputs)
    wanted = {name: x for name, x in inputs.items() if x.requires_grad}
    if grads:
        outputs = [results[name] for name in grads]
        found = torch.autograd.grad(outputs, [*wanted.values()], [*grads.values()], allow_unused=True)
        results |= {f"d_{k}": torch.zeros_like(x) if g is None else g for (k, x), g in zip(wanted.items(), found)}
    return {name: result.detach() for name, result in results.items()}


def bounded(tensors, vector_shape):
    """The tensors as the formulas take them. Parameters and running statistics get `vector_shape`, to broadcast."""
    vectors = "weight", "bias", "running_mean", "running_var"
    return {
        name: Bounded.exact(x.reshape(vector_shape) if name in vectors else x, tensors["input"].dtype)
        for name, x in tensors.items()
    }


def summed_gradients(terms, arguments, tensors):
    """The gradient of each tensor that requires one: its terms, summed over the dimensions where it was broadcast."""
    return {
        f"d_{name}": terms[name].sum_to(arguments[name].value.shape).reshape(x.shape)
        for name, x in tensors.items()
        if x.requires_grad
    }


def compare(results, expected, tensors, groups):
    """Hold each result to its expected value. `groups` is the number of rows or channels."""
    assert results.keys() == expected.keys()
    failures = []
    for name, got in results.items():
        assert got.shape == expected[name].value.shape, name
        assert not name.startswith("d_") or got.dtype == tensors[name[2:]].dtype, name
        failures += [f"{name}: {fault}" for fault in faults(got, expected[name], groups)]
    assert not failures, "\n".join(failures)
