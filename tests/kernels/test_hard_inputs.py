"""Inputs that have broken other norm kernels, some of them torch's own."""

import mmap
import threading

import pytest
import torch
import torch.nn.functional as F
from drawing import awkward
from oracle import channel_tensors, check_channels, check_rows, randn, row_tensors
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import normops

BF16, F16 = torch.bfloat16, torch.float16
IMAGES = [((5, 3), False), ((2500, 8), False), ((3, 2, 7, 9), False), ((41, 3, 7, 7), False), ((3, 2, 60, 60), False)]
IMAGES += [((9, 8, 33, 33), False), ((9, 8, 17, 17), True), ((8, 24, 17, 17), True)]
images = pytest.mark.parametrize(("shape", "channels_last"), IMAGES, ids=str)
widths = pytest.mark.parametrize("width", [3, 100, 1152, 4099, 20001])


def train_batch_norm(x, weight=None, bias=None, **options):
    return normops.batch_norm(x, None, None, weight, bias, True, **options)


@pytest.mark.parametrize(
    ("row", "expected"),
    [([40000, 40001, 40002, 40003], [-1.3416, -0.4472, 0.4472, 1.3416]), ([9, 10, 11], [-1.2247, 0, 1.2247])],
    ids=["large mean", "padding"],
)
def test_known_rows(backend, row, expected):
    x, want = (torch.tensor(values, dtype=torch.float32, device=backend.device) for values in (row, expected))
    assert_close(normops.layer_norm(x, [len(row)]), want, atol=1e-4, rtol=0)
    assert_close(train_batch_norm(x[:, None])[:, 0], want, atol=1e-4, rtol=0)


@widths
@pytest.mark.parametrize("dim", [0, 1])
def test_a_constant_row_gives_the_bias(backend, width, dim):
    bias = randn(width, device=backend.device)
    x = torch.full((width, 3) if dim == 0 else (3, width), 1.2345e10, device=backend.device)
    y = normops.layer_norm(x, [width], randn(width, device=backend.device), bias, dim=dim)
    assert torch.equal(y.movedim(dim, 1), bias.expand(3, -1))


@images
def test_a_constant_channel_gives_the_bias(backend, shape, channels_last):
    t = channel_tensors(shape, device=backend.device, channels_last=channels_last)
    t["input"].detach().fill_(1.2345e10)
    y = normops.batch_norm(**t, training=True, momentum=1.0)
    assert torch.equal(y.movedim(1, -1), t["bias"].expand_as(y.movedim(1, -1)))
    assert torch.equal(t["running_mean"], torch.full_like(t["bias"], 1.2345e10))
    assert not t["running_var"].any()


def test_width_one_has_no_weight_gradient(backend):
    weight = randn(1, device=backend.device)
    normops.layer_norm(torch.full((9, 1), 1e6, device=backend.device), [1], weight).sum().backward()
    assert weight.grad.item() == 0


@widths
@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("huge", [1e7, 1e15])
def test_an_outlier_in_a_row(backend, width, center, huge):
    t = row_tensors((3, width), "weight", device=backend.device)
    t["input"].detach()[[0, 1, 2], [0, width // 2, -1]] = huge
    check_rows(center, t, [width])


@images
@pytest.mark.parametrize("place", [0, -1])
def test_an_outlier_in_a_channel(backend, shape, channels_last, place):
    t = channel_tensors(shape, device=backend.device, channels_last=channels_last)
    t["input"].detach()[(place, slice(None), *[place] * (len(shape) - 2))] = 1e15
    check_channels(t)


@images
def test_a_large_mean_in_a_channel(backend, shape, channels_last):
    t = channel_tensors(shape, device=backend.device, channels_last=channels_last)
    t["input"].detach().add_(1000)
    check_channels(t)


def test_a_large_mean_does_not_drift_over_many_samples(kernels):
    x = (30 * torch.randn(1000, 32) - 3000).to(kernels.device)
    mean, var = torch.zeros_like(x[0]), torch.ones_like(x[0])
    normops.batch_norm(x, mean, var, training=True, momentum=1.0)
    assert_close(mean.double(), x.double().mean(0), rtol=0, atol=2 * 2**-12)  # two units in the last place


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_smooth_activations_over_their_whole_range(kernels, activation):
    """With eps=0, the default running statistics pass the input on as it is."""
    sizes = torch.cat([torch.logspace(-6, 2.1, 3000), torch.tensor([0, 1e4, 1e15])]).to(kernels.device)
    z = torch.cat([sizes, -sizes])[:, None].requires_grad_()
    y = normops.batch_norm(z, z.new_zeros(1), z.new_ones(1), eps=0.0, activation=activation)
    exact = getattr(F, activation)(z.double())
    assert ((y - exact).abs() <= 2 * 2**-23 * z.abs()).all()
    assert_close(*(torch.autograd.grad(result.sum(), z) for result in (y, exact)), rtol=0, atol=1e-6)
    assert not y[z < -100].abs().gt(1e-37).any()


def test_silu_just_before_exp_overflows():
    z = torch.tensor([[-88.5], [-88.6]])
    with normops.use_backend("cpu"):
        y = normops.batch_norm(z, torch.zeros(1), torch.ones(1), eps=0.0, activation="silu")
    assert_close(y.double(), F.silu(z.double()), rtol=1e-5, atol=0)


def test_float16_squares_do_not_overflow(backend):
    x = torch.full((2, 4096), 1000, dtype=F16, device=backend.device)
    assert torch.equal(normops.rms_norm(x, [4096]), torch.ones_like(x))


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
@pytest.mark.parametrize("norm", ["layer_norm", "rms_norm", "channels_first", "batch_norm", "batch_norm_relu"])
@pytest.mark.parametrize("shape", [(5, 6, 7), (40, 24, 3), (40, 24, 1), (8, 8, 1025)], ids=str)
def test_a_nan_stays_where_it_is(backend, poison, norm, shape):
    function, spoiled = {
        "layer_norm": (lambda x: normops.layer_norm(x, shape[1:]), (2,)),
        "rms_norm": (lambda x: normops.rms_norm(x, shape[1:]), (2,)),
        "channels_first": (lambda x: normops.layer_norm(x, shape[1], dim=1), (2, slice(None), 0)),
        "batch_norm": (train_batch_norm, (slice(None), 3)),
        "batch_norm_relu": (lambda x: train_batch_norm(x, activation="relu"), (slice(None), 3)),
    }[norm]
    x, grad, results = randn(*shape, device=backend.device), torch.randn(shape, device=backend.device), []
    for value in 1.0, poison:
        x.detach()[2, 3, 0] = value
        y = function(x)
        results.append(torch.stack([y.detach(), *torch.autograd.grad(y, x, grad)]))
    assert results[1][:, 2, 3, 0].isnan().all()
    for result in results:
        result[(slice(None), *spoiled)] = 0
    assert torch.equal(*results)


def test_a_zero_in_the_weight(backend):
    rows, channels = (
        row_tensors((9, 8), "weight", "bias", device=backend.device),
        channel_tensors((9, 8), device=backend.device),
    )
    for t in rows, channels:
        t["weight"].detach()[::2] = 0
    check_rows(True, rows, [8])
    check_channels(channels, activation="silu")


def test_a_bfloat16_weight_gradient_accumulates_in_float32(backend):
    t = row_tensors((4096, 64), "weight", "bias", dtype=BF16, device=backend.device)
    normops.layer_norm(t["input"], [64], t["weight"], t["bias"]).backward(torch.ones_like(t["input"]))
    assert torch.equal(t["bias"].grad, torch.full_like(t["bias"], 4096))
    assert_close(t["weight"].grad.double(), F.layer_norm(t["input"].double(), [64]).sum(0), rtol=2**-7, atol=1e-3)


def test_the_last_row_is_in_the_weight_gradient(backend):
    t = row_tensors((4097, 32), "weight", device=backend.device)
    grad = torch.zeros_like(t["input"])
    grad[-1] = 1
    normops.rms_norm(t["input"], [32], t["weight"]).backward(grad)
    assert_close(t["weight"].grad, F.rms_norm(t["input"][-1], [32]))


@pytest.mark.parametrize("shape", [(70000, 3), (2, 1_000_000)], ids=str)
def test_no_limit_of_grid_or_block(backend, shape):
    if backend.name == "triton" and backend.simulated:
        shape = [min(size, 70000) for size in shape]  # a longer row only repeats the same loop
    check_rows(True, row_tensors(shape, "weight", "bias", device=backend.device), shape[1:])


def test_batch_norm_of_70000_samples(backend):
    check_channels(channel_tensors((70000, 1, 2), device=backend.device))


@pytest.mark.parametrize(
    ("shape", "strides", "dim"),
    [((3, 64), (2**30 + 64, 1), 1), ((2, 3, 64), (2**31 + 256, 128, 1), 2), ((1, 3, 64), (0, 2**30 + 64, 1), 1)],
    ids=["rows", "runs", "columns"],
)
def test_offsets_past_2_to_the_31(kernels, shape, strides, dim, monkeypatch):
    size = 2**31 + 4096
    if kernels.device == "cuda":
        buffer = torch.empty(size, dtype=F16, device="cuda")
    else:  # untouched pages cost nothing
        buffer = torch.frombuffer(mmap.mmap(-1, 2 * size), dtype=F16)
    x = buffer.as_strided(shape, strides).copy_(torch.randn(shape)).requires_grad_()
    grad, results = torch.randn_like(x), []
    for input in x, x.contiguous():
        y = normops.layer_norm(input, shape[dim], dim=dim)
        results.append([y, *torch.autograd.grad(y, input, grad)])
    assert_close(*results)


def test_more_than_2_to_the_31_elements(kernels):
    if kernels.simulated:
        pytest.skip("too slow without a GPU; the strided views reach these offsets")
    x = torch.randn(1, 256, dtype=BF16, device=kernels.device).expand(2**23 + 16, 256)
    y = normops.rms_norm(x, [256])
    assert torch.equal(y[-20:], normops.rms_norm(x[:20], [256]))


@pytest.mark.parametrize("how", ["transposed", "sliced", "expanded", "misaligned"])
@pytest.mark.parametrize("name", ["input", "residual", "weight", "running_mean", "gradient"])
def test_awkward_layouts(backend, how, name):
    lay_out = {"lay_out": lambda grad: awkward(grad, how)} if name == "gradient" else {}
    rows = row_tensors((3, 5, 4, 16), "residual", "weight", "bias", width=(4, 16), device=backend.device)
    channels = channel_tensors((6, 8, 4, 4), "residual", device=backend.device)
    for t in rows, channels:
        if name in t:
            t[name] = awkward(t[name].detach(), how).requires_grad_(t[name].requires_grad)
    check_rows(True, rows, (4, 16), **lay_out)
    check_channels(channels, training=(how, name) != ("expanded", "running_mean"), **lay_out)


def test_an_aligned_call_then_a_misaligned_one(backend):
    buffer = randn(8 * 64 + 1, dtype=F16, device=backend.device, grad=False)
    for start in 0, 1, 0:
        x = buffer[start:][: 8 * 64].view(8, 64).requires_grad_()
        check_rows(True, {"input": x}, [64])
        check_channels({"input": x})


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_gradient_in_the_other_layout(backend, channels_last):
    other = torch.contiguous_format if channels_last else torch.channels_last
    t = channel_tensors((4, 8, 4, 6), "residual", device=backend.device, channels_last=channels_last)
    check_channels(t, activation="relu", lay_out=lambda grad: grad.contiguous(memory_format=other))


@pytest.mark.parametrize("norm", [lambda x: normops.layer_norm(x, [8]), train_batch_norm], ids=["rows", "channels"])
def test_two_norms_share_one_gradient(backend, norm):
    a, b, grad = (randn(6, 8, device=backend.device) for _ in range(3))
    kept = grad.clone()
    together = torch.autograd.grad(norm(a) + norm(b), [a, b], grad)
    assert torch.equal(grad, kept)
    assert_close(together, tuple(torch.autograd.grad(norm(x), x, kept)[0] for x in (a, b)))


@pytest.mark.parametrize("use", ["y", "h", "yh"])
@pytest.mark.parametrize("frozen", [(), ("weight", "bias"), ("input", "residual"), ("input",)], ids=str)
@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.25, "residual_scale": 2.0}], ids=["plain", "dropout"])
def test_unused_outputs_and_frozen_inputs(backend, use, frozen, options, planned):
    t = row_tensors((9, 24), "residual", "weight", "bias", device=backend.device)
    for name in frozen:
        t[name].requires_grad_(False)
    check_rows(True, t, [24], use=use, **options)
    if use == "h":
        assert all(op != "row_backward" for op, _ in planned)


def test_a_float32_residual_gets_an_unrounded_gradient_from_a_float16_sum(backend):
    t = row_tensors((9, 24), "residual", device=backend.device)
    check_rows(True, t, [24], use="h", residual_dtype=F16, residual_scale=0.3)


def test_frozen_weights_cost_no_reduction(kernels, monkeypatch):
    plans, build_plan = [], normops.runtime.plans.build_plan
    monkeypatch.setattr(normops.runtime.plans, "build_plan", lambda *args: plans.append(build_plan(*args)) or plans[-1])
    x, weight = randn(600, 64, device=kernels.device), randn(64, device=kernels.device, grad=False)
    normops.layer_norm(x, [64], weight, weight).backward(torch.ones_like(x))
    assert (len(plans[-1].allocations), len(plans[-1].steps)) == (1, 1)


def test_an_eval_backward_uses_the_statistics_of_its_forward(backend):
    norm, x = normops.BatchNorm1d(4, device=backend.device).eval(), randn(6, 4, device=backend.device)
    y = norm(x)
    norm.train()(10 * x.detach() + 5)
    y.sum().backward()
    assert_close(x.grad, torch.full_like(x, (1 + 1e-5) ** -0.5))
    assert_close(norm.weight.grad, x.detach().sum(0) * (1 + 1e-5) ** -0.5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_under_checkpointing_keeps_its_mask(backend, reentrant):
    x, residual = randn(16, 32, device=backend.device), randn(16, 32, device=backend.device)

    def block(x, residual):
        return normops.add_layer_norm(x, residual, [32], dropout_p=0.5)[0].sin()

    grads = []
    for run in block, lambda *inputs: checkpoint(block, *inputs, use_reentrant=reentrant):
        torch.manual_seed(5)
        run(x, residual).sum().backward()
        grads.append(x.grad)
        x.grad = None
    assert torch.equal(*grads)


def test_several_threads(backend):
    def work(seed, results):
        generator = torch.Generator().manual_seed(seed)
        with normops.use_backend(backend.name):
            for rows in range(2, 4 if backend.simulated else 100):
                x = torch.randn(rows, 200, generator=generator).to(backend.device).requires_grad_()
                y = normops.layer_norm(train_batch_norm(x), [200])
                results.append(torch.autograd.grad(y, x, y.detach().cos())[0])

    alone, together = [[] for _ in range(4)], [[] for _ in range(4)]
    threads = [threading.Thread(target=work, args=pair) for pair in enumerate(together)]
    for thread in threads:
        thread.start()
    for pair in enumerate(alone):
        work(*pair)
    for thread in threads:
        thread.join()
    assert_close(together, alone)
