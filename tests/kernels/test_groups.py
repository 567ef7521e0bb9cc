"""GroupNorm and InstanceNorm, alone and with their modulation and activation, against the float64 formula."""

import pytest
import torch
from oracle import ACTIVATIONS, FLOATS, check_groups, group_tensors, randn

from normops.backends.plan import Plan
from normops.dispatch import groups as dispatch

AFFINE, MODULATED, RUNNING = ("weight", "bias"), ("weight", "bias", "scale", "shift"), ("running_mean", "running_var")

# Shape and groups: every rank, 1, 3, 4 and 10 channels to a group, one group, and planes small, odd and large.
CASES = [
    ((3, 12), 4),
    ((2, 6, 7), 2),
    ((2, 32, 8, 8), 8),
    ((3, 40, 5, 7), 4),
    ((2, 5, 9, 9), 1),
    ((2, 8, 3, 4, 5), 8),
    ((1, 16, 64, 72), 4),
    ((2, 6, 61, 67), 2),
]
cases = pytest.mark.parametrize(("shape", "groups"), CASES, ids=str)
small_and_large = pytest.mark.parametrize(("shape", "groups"), [CASES[3], CASES[6]], ids=str)
layouts = pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])


@cases
@layouts
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_plain(backend, shape, groups, channels_last, dtype):
    parameters = torch.float32 if dtype == torch.bfloat16 else dtype
    tensors = group_tensors(
        shape, *AFFINE, dtype=dtype, parameters=parameters, device=backend.device, channels_last=channels_last
    )
    assert check_groups(tensors, groups)["y"].stride() == tensors["input"].stride()


@cases
@layouts
def test_modulation_and_silu(backend, shape, groups, channels_last):
    tensors = group_tensors(shape, *MODULATED, device=backend.device, channels_last=channels_last)
    check_groups(tensors, groups, activation="silu")


@layouts
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_activation(backend, activation, dtype, channels_last):
    tensors = group_tensors((2, 24, 6, 6), *AFFINE, dtype=dtype, device=backend.device, channels_last=channels_last)
    tensors["weight"].detach().mul_(4)  # past the upper kinks
    for negative_slope in (0.2, -0.3, 1.5) if activation == "leaky_relu" else (0.01,):
        check_groups(tensors, 4, activation=activation, negative_slope=negative_slope)


@pytest.mark.parametrize("names", [(), *[(name,) for name in MODULATED]], ids=str)
@layouts
def test_optional_tensors(backend, names, channels_last):
    tensors = group_tensors((3, 6, 4, 5), *names, device=backend.device, channels_last=channels_last)
    check_groups(tensors, 3, activation="silu")


@small_and_large
@pytest.mark.parametrize("learning", ["input", *MODULATED])
def test_only_one_gradient_is_needed(backend, shape, groups, learning):
    tensors = group_tensors(shape, *MODULATED, device=backend.device, channels_last=learning in ("bias", "scale"))
    check_groups({name: x.requires_grad_(name == learning) for name, x in tensors.items()}, groups, activation="silu")


@pytest.mark.parametrize("shape", [(1, 6, 1, 1), (6, 1, 1), (3, 1, 1, 1), ()], ids=str)
def test_modulation_broadcasts(backend, shape):
    tensors = group_tensors((3, 6, 4, 4), *MODULATED, dtype=torch.bfloat16, device=backend.device)
    check_groups(tensors | {"scale": randn(*shape, dtype=torch.bfloat16, device=backend.device)}, 2)


@layouts
@pytest.mark.parametrize("shape", [(1, 3, 9), (4, 8, 6, 6), (3, 5, 3, 4, 5), (2, 8, 96, 96)], ids=str)
@pytest.mark.parametrize("names", [(), AFFINE + RUNNING], ids=["plain", "running"])
def test_instance_norm(backend, shape, channels_last, names):
    tensors = group_tensors(shape, *names, device=backend.device, channels_last=channels_last)
    results = check_groups(tensors, None, activation="leaky_relu", negative_slope=0.2, momentum=0.3)
    assert results["y"].stride() == tensors["input"].stride()


@layouts
@small_and_large
def test_autocast_to_float32(backend, shape, groups, channels_last, monkeypatch):
    """As on a GPU, whichever device this runs on."""
    monkeypatch.setattr(dispatch, "_AUTOCAST_TO_FLOAT32", (backend.device,))
    dtypes = {"dtype": torch.bfloat16, "parameters": torch.float32}
    tensors = group_tensors(shape, *MODULATED, **dtypes, device=backend.device, channels_last=channels_last)
    with torch.autocast(backend.device, torch.bfloat16):
        check_groups(tensors, groups, activation="silu", out_dtype=torch.float32)


@layouts
@pytest.mark.parametrize("shape", [(2, 8, 50), (2, 8, 30, 30), (2, 8, 4, 5, 6)], ids=str)
def test_neither_layout_is_copied(kernels, shape, channels_last, monkeypatch):
    if kernels.name == "cuda":
        pytest.skip("it has no group kernels")
    monkeypatch.setattr(Plan, "stage", lambda plan, name, *args, **kwargs: pytest.fail(f"{name} was copied"))
    tensors = group_tensors(shape, *AFFINE, device=kernels.device, channels_last=channels_last)
    scale, shift = randn(2, 16, *[1] * (len(shape) - 2), device=kernels.device).chunk(2, dim=1)
    check_groups(tensors | {"scale": scale, "shift": shift}, 2, lay_out=torch.empty_like(tensors["input"]).copy_)
