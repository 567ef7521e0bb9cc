"""Compare a patched or fused model with its stock twin, and count what really runs."""

import copy
import itertools
import linecache
import random
import re
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

_numbers = itertools.count()
requires_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


def define(source, **names):
    """Run source code as if it were a file, and give its globals."""
    filename = f"<generated {next(_numbers)}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    namespace = {"torch": torch, "nn": nn, "F": F, "random": random} | names
    exec(compile(source, filename, "exec"), namespace)
    return namespace


def randomised(model):
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and not name.endswith("eps"):
            tensor.uniform_(0.5, 1.5)
    return model


def twins(model, convert):
    """The model, and a copy that `convert` has been applied to."""
    ours = copy.deepcopy(model)
    convert(ours)
    return model, ours


def layout(tensor):
    """The strides that matter."""
    return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]


def observe(model, *args, **kwargs):
    """All that a caller can see of a forward and a backward, or the error that one of them raises."""
    leaves = [x.detach().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
    inputs = [x.clone() if torch.is_tensor(x) else x for x in leaves]
    wanted = [x for x in (*leaves, *model.parameters()) if torch.is_tensor(x) and x.requires_grad]
    torch.manual_seed(1)
    random.seed(1)
    try:
        result = model(*inputs, **kwargs)
        outputs = list(result) if isinstance(result, (tuple, list)) else [result]
        terms = [y * torch.arange(y.numel()).view(y.shape).cos().to(y.dtype) for y in outputs if y.requires_grad]
        grads = torch.autograd.grad(sum(term.sum() for term in terms), wanted, allow_unused=True) if terms else []
    except Exception as error:
        return error
    facts = [(layout(y), y.requires_grad) for y in outputs], torch.rand(()), random.random()
    return {"outputs": outputs, "grads": grads, "state": dict(model.state_dict()), "inputs": inputs, "facts": facts}


def assert_same(stock, ours, *args, tolerance=2e-4, **kwargs):
    """Gives what the stock model did. Where that is to raise an error, ours must too."""
    expected, found = observe(stock, *args, **kwargs), observe(ours, *args, **kwargs)
    if isinstance(expected, Exception) or isinstance(found, Exception):
        assert type(found) is type(expected), f"ours gave {found!r:.300}, and the stock model {expected!r:.300}"
    else:
        assert_close(found, expected, atol=tolerance, rtol=tolerance, equal_nan=True)
    return expected


def count_ops(call, *args, **kwargs):
    """How often each operator runs outside any other. In-place ones count with their usual forms."""
    with torch.profiler.profile(acc_events=True) as profile:
        call(*args, **kwargs)
    outermost = [event.name for event in profile.events() if not event.cpu_parent]
    return Counter(re.sub(r"^aten::|(_update|_)$", "", name) for name in outermost)


def kernel_calls(call, *args, **kwargs):
    counts = count_ops(call, *args, **kwargs)
    return sum(counts[f"normops::{family}_forward"] for family in ("row", "channel", "group"))


def list_fused_chains(model):
    return [entry.detail for entry in model.fuse_report.changed if " + " in entry.detail]


def separate_steps(call, *args, **kwargs):
    """The activations and adds that run on their own."""
    steps = {"relu", "silu", "gelu", "add", "leaky_relu", "relu6", "hardtanh", "hardswish"}
    return count_ops(call, *args, **kwargs).keys() & steps
