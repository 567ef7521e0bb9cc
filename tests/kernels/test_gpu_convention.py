"""The C++ fast path takes any Triton whose kernels it can read, and leaves the others to Triton's launcher."""

import types
import warnings
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
import triton
from oracle import randn
from torch.testing import assert_close

import normops
from normops.backends.triton import convention, launch

pytestmark = [pytest.mark.gpu, pytest.mark.triton]


def check_layer_norm(row_count):
    x, weight = randn(row_count, 64, device="cuda"), randn(64, device="cuda")
    results = [function(x, [64], weight) for function in (normops.layer_norm, F.layer_norm)]
    assert_close(*[[y, *torch.autograd.grad(y, [x, weight], x.detach().cos())] for y in results])


def edit_ptx(old, new):
    def edit(kernel):
        assert old in kernel.asm["ptx"]
        kernel.asm = {"ptx": kernel.asm["ptx"].replace(old, new, 1)}

    return edit


def edit_metadata(removed=None, **added):
    def edit(kernel):
        fields = {name: value for name, value in kernel.metadata._asdict().items() if name != removed} | added
        kernel.metadata = namedtuple("Metadata", fields)(**fields)

    return edit


# What a release of Triton might change about a compiled kernel.
CHANGES = {
    "no function": lambda kernel: delattr(kernel, "function"),
    "no metadata": lambda kernel: delattr(kernel, "metadata"),
    "no asm": lambda kernel: delattr(kernel, "asm"),
    "no PTX": lambda kernel: setattr(kernel, "asm", {}),
    "no shared memory size": edit_metadata(removed="shared"),
    "a new scratch buffer": edit_metadata(other_scratch_size=128),
    "a new launch attribute": edit_metadata(launch_other=True),
    "a leading parameter": edit_ptx(".param .u64", ".param .u32 first,\n.param .u64"),
    "a trailing integer": edit_ptx("\n)\n", ",\n.param .u64 last\n)\n"),
    "a struct parameter": edit_ptx("_param_0,", "_param_0[16],"),
    "no block size": edit_ptx(".reqntid", ".maxntid"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_unreadable_kernel_gives_the_same_results_and_one_warning(change, planned, monkeypatch):
    def read_changed_kernel(kernel, argument_bits):
        changed = types.SimpleNamespace(function=kernel.function, metadata=kernel.metadata, asm=kernel.asm)
        CHANGES[change](changed)
        return convention.read_convention(changed, argument_bits)

    monkeypatch.setattr(launch, "read_convention", read_changed_kernel)
    monkeypatch.setattr(convention, "_has_warned", False)
    with pytest.warns(RuntimeWarning, match="the C\\+\\+ fast path cannot launch") as caught:
        check_layer_norm(2)
        check_layer_norm(3)
    assert sum("fast path" in str(warning.message) for warning in caught) == 1
    assert {backend for _, backend in planned} == {"triton"}


def test_the_version_of_triton_does_not_gate_the_fast_path(fast_path_only, monkeypatch):
    monkeypatch.setattr(triton, "__version__", "99.0.0")
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        check_layer_norm(2)
