"""What only CUDA tensors can show: streams, other devices, CUDA graphs, autocast, and no host synchronisation."""

import pytest
import torch
import torch.nn.functional as F
import virtual_gpu
from oracle import channel_tensors, check_channels, check_rows, randn, row_tensors
from torch.testing import assert_close

import normops
from normops.backends import choice

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["triton"] if virtual_gpu.IS_ACTIVE else ["triton", "cuda"], autouse=True)
def gpu_backend(request, planned):
    if reason := choice.unavailable(request.param):
        pytest.skip(reason)
    with normops.use_backend(request.param):
        yield request.param
    assert {name for _, name in planned} == {request.param}


def test_a_side_stream():
    x = torch.zeros(64, 256, device="cuda")
    normops.layer_norm(x, [256])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # a kernel on any other stream would read the zeros
        x.normal_()
        assert_close(normops.layer_norm(x, [256]), F.layer_norm(x, [256]))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current():
    last = torch.cuda.device_count() - 1
    check_rows(True, row_tensors((300, 96), "weight", device=f"cuda:{last}"), [96])
    check_channels(channel_tensors((3000, 16), device=f"cuda:{last}"))
    assert torch.cuda.current_device() == 0


def test_a_cuda_graph_draws_a_new_mask_and_moves_the_statistics():
    x, norm = torch.ones(64, 256, device="cuda"), normops.BatchNorm1d(256, momentum=None, device="cuda")

    def step():
        h = normops.add_rms_norm(x, 0 * x, [256], dropout_p=0.5)[1]
        return h, torch.autograd.grad(norm(h).square().sum(), norm.weight)[0]

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            h, grad = step()
        graph.replay()
        first = h.clone()
        graph.replay()
        assert not torch.equal(first, h)
        assert norm.num_batches_tracked == 3
        assert_close(grad, torch.full_like(grad, 128), rtol=1e-3, atol=0)


def test_new_lengths_compile_nothing_and_never_synchronise():
    from normops.backends.triton.launch import _compile

    norm, batch = normops.LayerNorm(384, device="cuda"), normops.BatchNorm1d(384, momentum=None, device="cuda")
    inputs = [randn(rows, 384, device="cuda") for rows in (5000, 1, 2, 16, 17, 333)]
    norm(batch(inputs[0])).backward(inputs[0].detach())
    compiled = _compile.cache_info().misses
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch(inputs[0])
        for x in inputs:
            norm(x).backward(x.detach())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert _compile.cache_info().misses == compiled


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm", "BatchNorm1d", "GroupNorm", "InstanceNorm1d"])
def test_autocast(name):
    x, results = randn(32, 64, 64, dtype=torch.bfloat16, device="cuda"), []
    for library in torch.nn, normops:
        with torch.autocast("cuda", torch.bfloat16):
            y = getattr(library, name)(*[8] * (name == "GroupNorm"), 64, device="cuda")(x)
        results.append([y, *torch.autograd.grad(y, x, x.detach().cos().to(y.dtype))])
    assert_close(*results, atol=2e-2, rtol=2e-2)


def test_compiled_with_cuda_graphs():
    torch.compiler.reset()
    model = torch.nn.Sequential(normops.BatchNorm1d(64), normops.LayerNorm(64), normops.RMSNorm(64)).cuda()
    compiled, x = torch.compile(model, mode="reduce-overhead", fullgraph=True), randn(32, 64, device="cuda")
    expected = torch.autograd.grad(model(x).sin().sum(), x)
    for _ in range(4):
        assert_close(torch.autograd.grad(compiled(x).sin().sum(), x), expected, atol=1e-4, rtol=1e-4)
    assert model[0].num_batches_tracked == 5
