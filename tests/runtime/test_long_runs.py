"""What a week of training would find: growing memory, and trouble in forked workers."""

import functools

import psutil
import pytest
import torch
from torch.testing import assert_close

import normops
from normops.backends import native
from normops.benchmark import cases, timing
from normops.runtime.plans import build_plan


def test_changing_shapes_keep_memory_flat():
    x, weight = torch.randn(6000, 4, requires_grad=True), torch.ones(4, requires_grad=True)

    def steps(count):
        for step in range(count):
            rows = x[: 2 + (step // 10 % 1500 if step % 10 == 0 else step % 97)]  # more shapes than cached plans
            y = (
                normops.layer_norm(rows, [4], weight)
                if step % 20
                else normops.batch_norm(rows, None, None, weight, None, True)
            )
            torch.autograd.grad(y, weight, y)
        return psutil.Process().memory_info().rss

    settled, step_count = steps(15_000), 30_000
    assert steps(step_count) - settled < 200 * step_count
    assert native.extension().remembered() <= native.extension().capacity
    assert build_plan.cache_info().currsize <= 1024


@pytest.mark.parametrize("op", cases.OPS)
def test_memory_grows_linearly_at_ten_times_the_size(op):
    def peak(batch):
        case = cases.Case(op, (batch, 64, 16, 16) if cases.OPS[op].image else (batch, 64, 256), torch.float32)
        walk = functools.partial(cases.step, case.bound(cases.OPS[op].ours), [case.inputs()], [case.gradients()])
        walk()  # the first call of a static quantisation allocates its scale
        return timing.peak_bytes(walk, case.device)

    assert 9 < peak(80) / peak(8) <= 10


class Normalised(torch.utils.data.Dataset):
    def __init__(self):
        self.samples = torch.randn(4, 300, 300)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return normops.layer_norm(self.samples[index], [300])


def test_forked_data_loader_workers():
    data = Normalised()
    expected = torch.stack([data[index] for index in range(4)])  # the parent's thread pool is running when it forks
    loader = torch.utils.data.DataLoader(data, num_workers=2, multiprocessing_context="fork", timeout=120)
    assert_close(torch.cat(list(loader)), expected)
