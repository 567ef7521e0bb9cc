"""A row backward over a few rows sums the parameters' gradients in its own launch."""

import pytest
import torch
import virtual_gpu
from oracle import check_rows, row_tensors

from normops.backends.triton import launch

pytestmark = [pytest.mark.gpu, pytest.mark.triton]


@pytest.mark.parametrize(("center", "width", "names"), [(True, 2056, "weight bias"), (False, 1001, "weight gate")])
def test_up_to_64_rows_take_one_launch_of_the_same_kernel(center, width, names, fast_path_only):
    compile_counts = {}
    for row_count in 65, 64, 33, 2, 1:
        virtual_gpu.launches.clear()
        check_rows(
            center, row_tensors((row_count, width), *names.split(), dtype=torch.bfloat16, device="cuda"), [width]
        )
        compile_counts[row_count] = launch._compile.cache_info().misses
        if virtual_gpu.IS_ACTIVE:
            kernel_names = {record.name for record in virtual_gpu.launches}
            assert kernel_names == {"row_forward", "row_backward", *["add_partials"] * (row_count > 64)}
    assert compile_counts[1] == compile_counts[65]
