"""Choosing a back end, and living without one."""

import os
import subprocess
import sys
import threading

import pytest
import torch
from torch.testing import assert_close

import normops
from normops.backends import choice

PLAIN = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}


def python(program, **environment):
    return subprocess.run([sys.executable, "-c", program], env=PLAIN | environment, capture_output=True, text=True)


def test_the_defaults(planned, device):
    normops.layer_norm(torch.randn(2, 8), [8])
    normops.layer_norm(torch.randn(2, 8, device=device), [8])
    assert planned[0] == ("row_forward", "cpu")
    assert planned[-1][1] == ("triton" if device == "cuda" else "cpu")


def test_a_choice_nests_survives_errors_and_belongs_to_its_thread():
    seen = []
    with normops.use_backend(" Reference "):
        with pytest.raises(KeyError), normops.use_backend("cpu"):
            seen.append(choice.requested.name)
            raise KeyError
        thread = threading.Thread(target=lambda: seen.append(choice.requested.name))
        thread.start()
        thread.join()
        seen.append(choice.requested.name)
    assert [*seen, choice.requested.name] == ["cpu", None, "reference", None]


def test_a_backward_runs_on_the_back_end_of_its_forward(planned, device):
    with normops.use_backend("triton"):
        y = normops.rms_norm(torch.randn(2, 8, device=device, requires_grad=True), [8])
    y.sum().backward()
    assert set(planned) == {("row_forward", "triton"), ("row_backward", "triton")}


def test_an_unknown_name():
    with pytest.raises(ValueError, match=r"'tritn'.*triton, cuda, cpu, reference"), normops.use_backend("tritn"):
        pass


def test_a_named_back_end_that_cannot_serve_raises():
    program = "import torch, normops; normops.layer_norm(torch.ones(2, 3), [3])"
    result = python(program, NORMOPS_BACKEND=" Triton")
    assert (
        "RuntimeError: the triton back end "
        + ("cannot serve a tensor on cpu" if torch.cuda.is_available() else "is unavailable")
        in result.stderr
    )


def test_import_needs_nothing_and_starts_nothing(tmp_path):
    program = """
import sys
sys.modules["triton"] = None
import torch, normops
assert not torch.cuda.is_initialized()
assert not {"torch._dynamo", "torch.utils.cpp_extension", "typer", "transformers", "timm"} & set(sys.modules)
"""
    result = python(program, PATH="", NORMOPS_CACHE=str(tmp_path / "cache"))
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert not list(tmp_path.iterdir())


def test_with_no_compiler_it_says_so_once_and_is_right(tmp_path):
    program = """
import torch, normops
x = torch.randn(4, 8, requires_grad=True)
for name in "LayerNorm", "RMSNorm", "BatchNorm1d":
    ours, stock = (getattr(library, name)(8)(x) for library in (normops, torch.nn))
    torch.testing.assert_close(*([y, torch.autograd.grad(y.sin().sum(), x)] for y in (ours, stock)))
"""
    result = python(program, PATH="", CXX="", NORMOPS_CACHE=str(tmp_path))
    assert result.returncode == 0
    assert result.stderr.splitlines() == [
        "normops: cpu tensors run on torch's own operators (cpu: no C++ compiler: c++ is not on the PATH)"
    ]


def test_without_kernels_an_eval_backward_keeps_its_statistics(monkeypatch, planned):
    monkeypatch.setattr(choice, "default", lambda device_type: "reference")
    norm, x = normops.BatchNorm1d(4, eps=1e-9).eval(), torch.randn(6, 4, requires_grad=True)
    y = norm(x)
    norm.train()(10 * x.detach())
    assert_close(torch.autograd.grad(y.sum(), x)[0], torch.ones_like(x))
    assert not planned


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_the_cpu_kernels_at_any_thread_count(threads):
    from oracle import channel_tensors, check_channels, check_rows, row_tensors

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check_rows(True, row_tensors((7, 301, 200), "weight", "bias"), [200])
        check_rows(True, row_tensors((7, 200, 301), "weight", "bias", width=[200]), [200], dim=1)
        for shape in (9001, 50), (67, 30, 7, 7), (19, 3, 70, 70), (1, 5, 300, 300):
            check_channels(channel_tensors(shape))
    finally:
        torch.set_num_threads(before)
