"""Every Triton kernel and option once, on CUDA tensors, through the C++ fast path."""

import pytest
import torch
import virtual_gpu
from kernel_cases import CASES, find_kernel_names

import normops

pytestmark = [pytest.mark.gpu, pytest.mark.triton]


def test_every_kernel_and_option(subtests, fast_path_only):
    for case in CASES:
        torch.manual_seed(0)
        with subtests.test(str(case)), normops.use_backend("triton"):
            case.check("cuda")
    assert not virtual_gpu.IS_ACTIVE or {launch.name for launch in virtual_gpu.launches} == find_kernel_names()
