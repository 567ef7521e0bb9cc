"""Results stay correct when a release removes any one private name of torch.

normops looks the names up at import. So this file also runs as a script, which imports torch once and forks a process
for each name.
"""

import contextlib
import copy
import gc
import multiprocessing
import os
import pkgutil
import subprocess
import sys
from unittest import mock

import torch
from torch import nn
from torch.testing import assert_close


def compute_results(model, x, context=contextlib.nullcontext):
    with context():
        y = model(x)
    return y, torch.autograd.grad(y, [x, *model.parameters()], x.detach().cos())


def check_results(removed_path):
    import normops

    torch.manual_seed(0)
    original = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.GroupNorm(2, 8))
    fused, x = normops.fuse(copy.deepcopy(original)), torch.randn(16, 8, requires_grad=True)
    expected = compute_results(original, x)
    tolerance = {"atol": 1e-4, "rtol": 1e-4}
    for context in contextlib.nullcontext, normops.recompute:
        assert_close(compute_results(fused, x, context), expected, **tolerance)
    if "_dynamo" in removed_path or "_inductor" in removed_path or "FakeTensor" in removed_path:
        compiled = torch.compile(normops.LayerNorm(8), backend="aot_eager", fullgraph=True)
        assert_close(compute_results(compiled, x), compute_results(original[0], x), **tolerance)

    def compute_under_transforms(model):
        norm = model[0]
        with torch.autocast("cpu"):
            dtype = model[:2](x).dtype
        with model[3].register_forward_hook(lambda module, inputs, output: output + 1):
            hooked = model[:4](x)
        batched = torch.autograd.grad(norm(x), x, torch.stack([x, x.cos()]).detach(), is_grads_batched=True)
        return torch.zeros((), dtype=dtype), hooked, batched, torch.vmap(norm)(x), torch.func.jvp(norm, (x,), (x * x,))

    assert_close(compute_under_transforms(fused), compute_under_transforms(original), **tolerance)
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, output: output * 2):
        assert_close(fused(x), original(x), **tolerance)


def run_without(removed_path, looked_up_paths):
    resolve_name, paths = pkgutil.resolve_name, []

    def resolve_unless_removed(path):
        paths.append(path)
        if path == removed_path:
            raise AttributeError(path)
        return resolve_name(path)

    with mock.patch.object(pkgutil, "resolve_name", resolve_unless_removed):
        check_results(removed_path)
    looked_up_paths.put([path for path in paths if path.startswith("torch") and ":" in path])


def run_in_fork(removed_path):
    """Return the private names that normops looked up."""
    context = multiprocessing.get_context("fork")
    looked_up_paths = context.SimpleQueue()
    process = context.Process(target=run_without, args=(removed_path, looked_up_paths))
    process.start()
    process.join()
    assert process.exitcode == 0, f"wrong results without {removed_path}"
    return looked_up_paths.get()


def test_each_private_name_has_a_fallback_and_warns_once():
    # A forked process can use neither its parent's thread pool nor its CUDA context.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment |= {"PYTHONDONTWRITEBYTECODE": ""}  # each fork imports normops
    result = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    removed_paths = result.stdout.split()
    assert len(removed_paths) > 20
    for path in removed_paths:
        assert result.stderr.count(f"normops: {path} was not found") == 1, "the installed torch must have each name"


if __name__ == "__main__":
    # These two calls import the rest of torch once, and not in each fork.
    torch.compile(torch.sin, backend="aot_eager")(torch.ones(2))
    torch.func.jvp(nn.LayerNorm(8), (torch.ones(8),), (torch.ones(8),))
    torch.compiler.reset()
    gc.freeze()  # a collection in a fork would copy every page of the heap
    for path in run_in_fork("_dynamo"):
        run_in_fork(path)
        print(path, flush=True)
