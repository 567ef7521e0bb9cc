"""How Triton's kernels are loaded and launched: by the C++ fast path as by Triton's own launcher."""

import gc
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import simulator
import torch
import torch.nn.functional as F
import triton
import virtual_gpu
from oracle import randn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import normops
from normops.backends import native
from normops.backends.triton import launch
from normops.runtime.plans import build_plan

pytestmark = [pytest.mark.gpu, pytest.mark.triton]
needs_virtual_gpu = pytest.mark.skipif(not virtual_gpu.IS_ACTIVE, reason="needs ./dev test --virtual-gpu")


def make_tensor(*shape):
    return randn(*shape, dtype=torch.bfloat16, device="cuda")


def run_layer_norm(number, x, weight, bias):
    return normops.layer_norm(x, x.shape[-1:], weight, bias, eps=number, weight_offset=number)


def run_dropout_rms_norm(number, x, residual, scale):
    return normops.add_rms_norm(x[..., 1:65], residual, [64], scale=scale, dropout_p=0.25, eps=number)[0]


def run_with_running_stats(norm, number, x, **options):
    running_mean, running_var = torch.zeros(x.size(1), device="cuda"), torch.ones(x.size(1), device="cuda")
    options |= {"momentum": number, "eps": number / 2, "activation": "leaky_relu", "negative_slope": number / 4}
    return norm(x, running_mean, running_var, **options), running_mean, running_var


def run_batch_norm(number, x):
    return run_with_running_stats(normops.batch_norm, number, x, training=True)


def run_instance_norm(number, x):
    return run_with_running_stats(normops.instance_norm, number, x)


# Each function, with its tensors' shapes. Its first argument sets the options that are run-time kernel parameters.
CALLS = {
    run_layer_norm: [(70, 768), (768,), (768,)],
    run_dropout_rms_norm: [(3, 50, 128), (3, 50, 64), (3, 1, 64)],
    run_batch_norm: [(9, 4, 40, 40)],
    run_instance_norm: [(2, 3, 130, 130)],
}


def run_both_directions(function, number, inputs):
    """Return the results and gradients, and the virtual GPU's launches with None in place of each address."""
    torch.manual_seed(1)
    virtual_gpu.launches.clear()
    results = function(number, *inputs)
    y, *running_stats = results if isinstance(results, tuple) else [results]
    gradients = torch.autograd.grad(y, inputs, y.detach().cos())
    launches = [
        (*record[:4], [None if bits >> 56 == 0x10 else bits for bits in record.parameters])
        for record in virtual_gpu.launches
    ]
    return [y, *running_stats, *gradients], launches


@pytest.mark.parametrize("function", CALLS)
def test_the_fast_path_launches_exactly_what_triton_would(function, planned):
    inputs = [make_tensor(*shape) for shape in CALLS[function]]
    with mock.patch.object(native, "extension", lambda: None):
        expected_results, expected_launches = run_both_directions(function, 0.25, inputs)
    with mock.patch.object(launch.KernelLaunch, "run", lambda step, slots: pytest.fail("Python launched a kernel")):
        other_results, _ = run_both_directions(function, 0.5, inputs)
        cached_call_count = native.extension().remembered()
        results, launches = run_both_directions(function, 0.25, inputs)
    assert native.extension().remembered() == cached_call_count, "a replay must take new run-time numbers"
    assert not torch.equal(other_results[0], results[0])
    assert_close(results, expected_results, rtol=0, atol=0)
    assert launches == expected_launches
    assert len(launches) >= 2 or not virtual_gpu.IS_ACTIVE
    assert {backend for _, backend in planned} == {"triton"}


@pytest.mark.parametrize("has_fast_path", [True, False], ids=["fast path", "Triton's launcher"])
def test_two_threads_compile_and_load_a_kernel_once(has_fast_path, planned, monkeypatch):
    events, compile_kernel = [], triton.compile

    def record_event(name):
        events.append(name)
        time.sleep(0.2)  # the other thread arrives meanwhile

    monkeypatch.setattr(triton, "compile", lambda *arguments: record_event("compile") or compile_kernel(*arguments))
    monkeypatch.setattr(triton.knobs.runtime, "kernel_load_start_hook", lambda *arguments: record_event("load"))
    if not has_fast_path:
        monkeypatch.setattr(native, "extension", lambda: None)
    launch._compile.cache_clear()
    x = make_tensor(8, 64)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda x: normops.rms_norm(x, [64]), [x, x]))
    assert events == ["compile", "load"]
    assert_close(results, [F.rms_norm(x, [64], eps=torch.finfo(torch.float32).eps)] * 2)


def test_a_new_thread_replays_a_call(fast_path_only):
    """Its memory comes from torch's cache, so nothing has made a CUDA context current in it."""
    x = make_tensor(8, 64)
    expected = normops.rms_norm(x, [64])
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(normops.rms_norm, x, [64]).result(), expected)


def test_a_kernel_stays_loaded_while_the_fast_path_holds_it(fast_path_only):
    x = make_tensor(8, 64)
    y = normops.rms_norm(x, [64])

    def run_backward():
        return torch.autograd.grad(y, x, x.detach().cos(), retain_graph=True)

    def run_calls():
        with FlopCounterMode(display=False):  # under any dispatch mode, a call goes through the registered op
            op_result = normops.rms_norm(x, [64])
        return normops.rms_norm(x, [64]), op_result, run_backward()

    expected = run_calls()
    launch._compile.cache_clear()
    build_plan.cache_clear()
    gc.collect()
    assert_close(run_calls(), expected, rtol=0, atol=0)
    native.extension().forget()
    gc.collect()
    assert_close(run_backward(), expected[-1], rtol=0, atol=0)


@needs_virtual_gpu
def test_a_failed_launch_raises(fast_path_only):
    x = make_tensor(8, 64)
    normops.rms_norm(x, [64])
    with (
        mock.patch.object(simulator.Launch, "run", side_effect=simulator.Fault("injected by the test")),
        pytest.raises(RuntimeError, match="normops::row_forward: virtual GPU error 719"),
    ):
        normops.rms_norm(x, [64])


def test_a_process_exits_with_no_error_message():
    """HOST_ONLY affects only the virtual GPU. This is the one test of it, so the program has torch's kernels too."""
    program = """if True:
        import torch, normops
        layers = torch.nn.Conv2d(3, 8, 1), torch.nn.Linear(64, 64), normops.RMSNorm(64)
        model, x = torch.nn.Sequential(*layers).cuda(), torch.randn(2, 3, 4, 64, device="cuda", requires_grad=True)
        model(x).sum().backward()
        print(list(x.grad.shape))
    """
    environment = os.environ | {"HOST_ONLY": "1"}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "[2, 3, 4, 64]\n"), result.stderr
    assert "Exception ignored" not in result.stderr
