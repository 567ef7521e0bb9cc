"""Each way in which the CPU's BatchNorm and GroupNorm cut a tensor into blocks, and share them among threads."""

import pytest
import torch
import torch.nn.functional as F
from oracle import channel_tensors, check_channels, check_groups, group_tensors

import normops

BF16 = torch.bfloat16

# Shape, and whether it is channels-last.
BATCHES = {
    "one row at a time": ((7, 19), False),
    "narrow rows joined, with a rest": ((1203, 3), False),
    "narrow rows partly joined": ((70, 24), False),
    "rows shared among threads": ((3, 40, 33, 41), True),
    "large rows walked in order": ((26301, 20), False),
    "wide rows split by columns": ((37, 1100), False),
    "folded planes": ((27, 45, 7, 7), False),
    "folded planes shared among threads": ((2100, 2, 40), False),
    "small planes side by side": ((2, 150, 7, 8), False),
    "a quarter of the rows takes two passes": ((7, 5, 601), False),
    "a quarter of each plane takes two passes": ((2, 5, 1301), False),
    "blocks of whole planes": ((45, 1, 56, 56), False),
    "planes cut into blocks": ((2, 2, 35016), False),
}
# Shape, groups, and whether it is channels-last.
SAMPLES = {
    "no plane": ((70, 130), 65, False),
    "small groups side by side": ((2, 150, 3, 5), 75, False),
    "a quarter of each group takes two passes": ((2, 15, 21, 21), 5, False),
    "a group cut between its planes": ((1, 30, 61, 67), 1, False),
    "planes cut into blocks": ((1, 4, 35001), 2, False),
    "narrow rows joined, with a rest": ((2, 6, 23, 29), 2, True),
    "one sample shared among threads": ((1, 40, 57, 59), 4, True),
    "many small groups": ((2, 210, 3, 5), 70, True),
}
batches = pytest.mark.parametrize(("shape", "channels_last"), BATCHES.values(), ids=BATCHES)
samples = pytest.mark.parametrize(("shape", "groups", "channels_last"), SAMPLES.values(), ids=SAMPLES)
dtypes = pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)


@pytest.fixture(autouse=True)
def on_three_threads(planned):
    """Three leave units over where two would not. The fixture also proves that the CPU kernels ran."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    with normops.use_backend("cpu"):
        yield
    torch.set_num_threads(before)
    assert {backend for _, backend in planned} == {"cpu"}


@batches
@dtypes
def test_batch_norm_with_silu(shape, channels_last, dtype):
    check_channels(channel_tensors(shape, dtype=dtype, channels_last=channels_last), activation="silu")


@batches
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_batch_norm_with_the_mask_of_relu(shape, channels_last, training):
    tensors = channel_tensors(shape, "residual", channels_last=channels_last)
    check_channels(tensors, training=training, activation="relu")


@samples
@pytest.mark.parametrize(
    ("dtype", "activation"), [(torch.float32, None), (torch.float32, "gelu"), (BF16, "silu")], ids=str
)
def test_group_norm(shape, groups, channels_last, dtype, activation):
    tensors = group_tensors(shape, "weight", "bias", "scale", "shift", dtype=dtype, channels_last=channels_last)
    check_groups(tensors, groups, activation=activation)


def make_hard(x, how):
    """Each of these defeats a mean that is guessed from the first elements."""
    first = x.detach()[(0, slice(None), *[0] * (x.dim() - 2))]
    if how == "outlier":
        first.uniform_(1e14, 1e15)
    else:  # a large mean, which moves along every dimension but the channels
        x.detach().add_(1000)
        for dim in 0, x.dim() - 1:
            if dim != 1:
                x.detach().narrow(dim, 0, -(-x.size(dim) // 4)).add_(50)


hard = pytest.mark.parametrize("how", ["outlier", "step"])


@batches
@hard
def test_a_channel_whose_start_is_unlike_the_rest(shape, channels_last, how):
    tensors = channel_tensors(shape, channels_last=channels_last)
    make_hard(tensors["input"], how)
    check_channels(tensors, momentum=1.0)


@samples
@hard
def test_a_group_whose_start_is_unlike_the_rest(shape, groups, channels_last, how):
    tensors = group_tensors(shape, "weight", "bias", channels_last=channels_last)
    make_hard(tensors["input"], how)
    check_groups(tensors, groups)


@samples
@dtypes
def test_a_sample_gives_the_same_bits_in_any_batch(shape, groups, channels_last, dtype):
    """Alone it may be shared among the threads. In a batch of four, three threads each have a sample to themselves."""
    tensors = group_tensors((4, *shape[1:]), "weight", "bias", dtype=dtype, channels_last=channels_last)
    x = tensors.pop("input")
    grad = torch.randn_like(x)

    def results(samples):
        part = x[samples]
        y = normops.group_norm(part, groups, **tensors, activation="silu")
        return torch.stack([y, *torch.autograd.grad(y, part, grad[samples])])

    together = results(slice(None))
    for sample in slice(0, 1), slice(3, 4):
        assert torch.equal(results(sample), together[:, sample])


@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("plane", [(3, 3), (19, 19), (32, 32)], ids=str)
@pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])
def test_a_streamed_result_has_the_bits_of_a_stored_one(dtype, plane, channels_last):
    """Past 12 MB, results go past the cache. Neither norm mixes samples here, so a few alone give the same."""
    shape = (13 * 2**20 // (96 * plane[0] * plane[1] * dtype.itemsize), 96, *plane)
    tensors = channel_tensors((2, *shape[1:]), dtype=dtype)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x, grad = (torch.randn(shape).to(dtype, memory_format=layout) for _ in range(2))
    vectors = [tensors[name] for name in ("running_mean", "running_var", "weight", "bias")]

    def results(samples):
        part = x[samples].requires_grad_()
        outputs = normops.group_norm(part, 8, *vectors[2:]), normops.batch_norm(part, *vectors, activation="relu")
        return [*outputs, *(torch.autograd.grad(y, part, grad[samples])[0] for y in outputs)]

    together = results(slice(None))
    for samples in slice(0, 3), slice(-3, None):
        assert all(torch.equal(own, whole[samples]) for own, whole in zip(results(samples), together, strict=True))


@pytest.mark.parametrize(("dtype", "plane"), [(torch.float32, 66000), (BF16, 8300)], ids=str)
def test_a_gradient_too_large_to_keep_is_worked_out_again(dtype, plane):
    x = torch.randn(1, plane, 32, dtype=dtype).transpose(1, 2).requires_grad_()
    exact, grad = x.detach().double().requires_grad_(), torch.randn_like(x)
    normops.group_norm(x, 4, activation="silu").backward(grad)
    F.silu(F.group_norm(exact, 4)).backward(grad.double())
    torch.testing.assert_close(x.grad, exact.grad.to(dtype))


def test_silu_at_the_ends_of_its_range():
    """With eps=0, the default running statistics pass the input on as it is."""
    z = torch.tensor([200, 3e5, 1e10, 3e38, -200, -3e5, -1e10, -3e38, torch.inf, -torch.inf, torch.nan])
    z = z[:, None].requires_grad_()
    y = normops.batch_norm(z, torch.zeros(1), torch.ones(1), eps=0.0, activation="silu")
    exact = F.silu(z)
    torch.testing.assert_close(y, exact, rtol=0, atol=0, equal_nan=True)
    gradients = [torch.autograd.grad(result, z, torch.ones_like(z)) for result in (y, exact)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("activation", ["relu", "relu6", "leaky_relu", "hardswish", "silu", "gelu"])
def test_each_activation_passes_a_nan_on(activation):
    z = torch.full((3, 1), torch.nan)
    assert normops.batch_norm(z, torch.zeros(1), torch.ones(1), activation=activation).isnan().all()
