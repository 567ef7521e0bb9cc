"""The rules that tile Triton's GroupNorm kernels: each kind of tile, the launches, and how few kernels they compile."""

import pytest
import simulator
import torch
from oracle import check_groups, group_tensors

import normops

pytestmark = pytest.mark.triton
STEPS = "channel_moments merge_group_moments group_forward group_sums merge_group_sums group_backward"


@pytest.mark.parametrize(
    ("shape", "groups", "channels_last"),
    [
        pytest.param((2, 60, 3, 5), 3, True, id="the last slice lacks a group"),
        pytest.param((1, 80, 15, 15), 2, True, id="the largest tile"),
        pytest.param((2, 12, 7, 10), 6, True, id="several groups in a load"),
        pytest.param((70, 24), 4, False, id="a program takes several samples"),
        pytest.param((2, 300, 8, 9), 1, False, id="a group is merged in parts"),
        pytest.param((1, 512, 8, 9), 1, True, id="a group has a thousand partial results"),
        pytest.param((2, 6, 72, 64), 2, True, id="positions are seen as one"),
        pytest.param((1, 20, 35, 36), 2, False, id="planes take narrow pieces"),
        pytest.param((2, 1, 130, 130), 1, False, id="one channel"),
    ],
)
def test_each_kind_of_tile(device, planned, shape, groups, channels_last):
    tensors = group_tensors(shape, "weight", "bias", "scale", "shift", device=device, channels_last=channels_last)
    with normops.use_backend("triton"):
        check_groups(tensors, groups, activation="silu")
    assert {backend for _, backend in planned} == {"triton"}


def train(shape, groups, channels_last, learning=("input", "weight")):
    """A forward and a backward on memory that nothing has touched."""
    x = torch.empty((shape[0], *shape[2:], shape[1]) if channels_last else shape, dtype=torch.bfloat16)
    x = (x.movedim(-1, 1) if channels_last else x).requires_grad_("input" in learning)
    weight = torch.empty(shape[1], dtype=torch.bfloat16, requires_grad="weight" in learning)
    with normops.use_backend("triton"):
        y = normops.group_norm(x, groups, weight, activation="silu")
        torch.autograd.grad(y, [tensor for tensor in (x, weight) if tensor.requires_grad], x.detach())


def plan_only():
    """From now on nothing is compiled or run. Gives a list, to which each launch adds all that it would compile for."""
    from normops.backends.triton import launch

    forms = []
    simulator.connect(90, simulator.CARDS[90].processors)
    launch._compile, launch.KernelLaunch.fits = lambda *form: form, lambda step: True
    launch.KernelLaunch.run = lambda step, slots: forms.append(step.compiled)
    return forms


def launches(*call):
    forms = plan_only()
    train(*call)
    return " ".join(kernel.__name__ for kernel, *_ in forms)


def distinct_forms(shapes, channels_last):
    forms = plan_only()
    for shape in shapes:
        train(shape, 32, channels_last)
    return len(set(forms))


@pytest.fixture(scope="module")
def planner():
    with simulator.connected_process(90) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


@pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])
@pytest.mark.parametrize(
    ("shape", "learning", "expected"),
    [
        ((2, 1280, 8, 8), ("input", "weight"), "group_forward resident_group_backward"),
        ((2, 1280, 16, 16), ("input", "weight"), "group_forward resident_group_backward merge_group_sums"),
        ((2, 1280, 16, 16), ("input",), "group_forward resident_group_backward"),
        ((2, 320, 64, 64), ("input", "weight"), STEPS),
        ((2, 320, 64, 64), ("weight",), STEPS.removesuffix(" group_backward")),
    ],
    ids=str,
)
def test_a_call_makes_only_the_launches_that_it_needs(planner, shape, learning, expected, channels_last):
    assert planner(launches, shape, 32, channels_last, learning) == expected


@pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])
def test_new_batch_and_image_sizes_share_a_few_kernels(planner, channels_last):
    """One norm of a diffusion model, on 648 shapes. A single call already takes six kernels."""
    sides = range(40, 176, 16)
    shapes = [
        (batch, 320, height, width) for batch in (1, 2, 3, 4, 7, 8, 16, 33) for height in sides for width in sides
    ]
    assert planner(distinct_forms, shapes, channels_last) <= 12


def reach(shape, groups, channels_last):
    """For each launch and each full-size tensor: how far short of its end the first and last blocks stop, in bytes."""
    shortfalls = []

    def run(kernel, launch):
        if not kernel.name.startswith("merge"):
            launch.run_blocks([0, launch.blocks - 1])
        for _, end, accesses in (storage for storage in launch.memory.storages if storage.end - storage.start > 2**32):
            shortfalls.append(end - max(int(access.addresses.max()) + access.size for access in accesses))

    simulator.connect(90, processors=2**20, run=run)  # so many that no program loops
    train(shape, groups, channels_last)
    return shortfalls


def test_offsets_beyond_32_bits():
    """The simulator faults on an access outside a tensor, and an offset that wrapped would not reach the end."""
    calls = [((1, 128, 16128, 1200), 1), ((67, 128, 512, 512), 32), ((2**18 + 5, 128, 8, 8), 32)]
    with simulator.connected_process(90) as process:
        for shape, groups in calls:
            for channels_last in True, False:
                shortfalls = process.submit(reach, shape, groups, channels_last).result()
                assert len(shortfalls) >= 4
                assert not any(shortfalls), (shape, channels_last)
