"""BatchNorm, alone and with its residual and activation, against the float64 formula."""

import pytest
import torch
from oracle import ACTIVATIONS, FLOATS, channel_tensors, check_channels

from normops.backends.plan import Plan

modes = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])

# Between them, these take every path of every back end: resident, planar, folded, in windows, by rows, repeated, packed
# and not.
CASES = [
    ((2, 3), False),
    ((37, 24), False),
    ((2100, 16), False),
    ((6, 5, 7), False),
    ((4, 6, 8, 8), False),
    ((3, 2, 56, 56), False),
    ((45, 8, 7, 7), False),
    ((3, 3, 37, 41), False),
    ((4, 16, 5, 5), True),
    ((5, 70, 22, 21), True),
    ((2, 4, 3, 4, 5), False),
    ((2, 8, 3, 4, 5), True),
    ((21, 2, 16, 16), False),
    ((5, 8, 33, 33), False),
    ((8, 24, 17, 17), True),
]
cases = pytest.mark.parametrize(("shape", "channels_last"), CASES, ids=str)


@modes
@cases
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_plain(backend, training, shape, channels_last, dtype):
    parameters = torch.float32 if dtype == torch.bfloat16 else dtype
    tensors = channel_tensors(
        shape, dtype=dtype, parameters=parameters, device=backend.device, channels_last=channels_last
    )
    assert check_channels(tensors, training=training)["y"].stride() == tensors["input"].stride()


@modes
@cases
def test_add_and_relu(backend, training, shape, channels_last):
    tensors = channel_tensors(shape, "residual", device=backend.device, channels_last=channels_last)
    check_channels(tensors, training=training, activation="relu")


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("names", [(), ("residual",)], ids=["alone", "residual"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize(("shape", "channels_last"), [CASES[4], CASES[2]], ids=str)
def test_activation(backend, activation, names, dtype, shape, channels_last):
    tensors = channel_tensors(shape, *names, dtype=dtype, device=backend.device, channels_last=channels_last)
    tensors["weight"].detach().mul_(4)  # past ReLU6's upper kink
    for negative_slope in (0.2, -0.3) if activation == "leaky_relu" else (0.01,):
        check_channels(tensors, activation=activation, negative_slope=negative_slope)


@pytest.mark.parametrize("absent", [["weight"], ["bias"], ["weight", "bias"], ["running_mean", "running_var"]], ids=str)
def test_optional_tensors(backend, absent):
    tensors = channel_tensors((4, 6, 5), device=backend.device)
    check_channels({name: x for name, x in tensors.items() if name not in absent}, activation="silu")


def test_float32_residual_with_float16_input(backend):
    tensors = channel_tensors((4, 8, 4, 4), "residual", dtype=torch.float16, device=backend.device)
    tensors["residual"] = torch.randn(4, 8, 4, 4, device=backend.device, requires_grad=True)
    check_channels(tensors, activation="relu")


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(3, 8, 30, 30), (3, 8, 4, 5, 6)], ids=str)
def test_neither_layout_is_copied(kernels, shape, channels_last, monkeypatch):
    monkeypatch.setattr(Plan, "stage", lambda plan, name, *args: pytest.fail(f"{name} was copied"))
    tensors = channel_tensors(shape, "residual", device=kernels.device, channels_last=channels_last)
    check_channels(tensors, lay_out=torch.empty_like(tensors["input"]).copy_)


def test_the_same_input_gives_the_same_bits(kernels):
    def once():
        torch.manual_seed(0)
        return check_channels(channel_tensors((5000, 16), device=kernels.device))

    first, second = once(), once()
    assert all(torch.equal(first[name], second[name]) for name in first)
