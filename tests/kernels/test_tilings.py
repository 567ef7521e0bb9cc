"""The Triton tiling rules: their instruction counts, and how few kernels they compile."""

import re
import sys
from pathlib import Path

import pytest
import simulator
import torch
from oracle import check_rows, row_tensors

import normops
from normops.backends.triton import widths

sys.path.append(str(Path(__file__).parents[2] / "bench"))
import instructions


def test_the_instruction_budget():
    """A sample with each kind of tiling. bench/instructions.py has the whole list."""
    rows = "^(ln (80|768|1152|2176|4096)|add_rms 3584|add_ln 640|gated_rms 1152|adaptive_ln 192|channels_first_ln 768)$"
    cases = instructions.cases(rows, widths=[80, 192, 640, 768, 1152, 2176, 3584, 4096])
    cases += instructions.cases("^bn_add_relu", images=["128x96x56x56", "128x2048x7x7", "32x256x38x38"])
    cases += instructions.cases("^(gn_silu (8x960x64x64|128x128x32x32) n|in_leaky_relu 2x64x.* nhwc)")
    with simulator.connected_process(90) as process:
        for case, counts in zip(cases, process.map(instructions.measure, cases), strict=True):
            assert len(counts) >= 2
            for count in counts:
                assert count.instructions_per_byte <= case.budget, (case.name, count)
                assert (count.spilled_bytes, count.narrowest_load) == (0, 16), (case.name, count)


def kernels_compiled(lengths):
    """After each length, how many kernels a LayerNorm over it has compiled so far."""
    from normops.backends.triton import launch

    simulator.connect(90, run=lambda kernel, launch: None)
    counts = []
    for length in lengths:
        x, weight = torch.empty(300, length, dtype=torch.bfloat16), torch.empty(length, requires_grad=True)
        with normops.use_backend("triton"):
            normops.layer_norm(x.requires_grad_(), length, weight, weight).backward(x.detach())
        counts.append(launch._compile.cache_info().currsize)
    return counts


@pytest.mark.parametrize("step", [1, 8])
def test_a_varying_length_stops_compiling(step):
    with simulator.connected_process(90) as process:
        counts = process.submit(kernels_compiled, range(520, 1025, step)).result()
    assert counts[8] == counts[-1] <= 12


def test_a_width_keeps_its_kernel():
    first = widths.classify(600, 8)
    for width in range(513, 600):
        widths.classify(width, 8)
    assert widths.classify(600, 8) == first == (600, 8, False)
    assert widths.classify(608, 8).general
    assert not widths.classify(1152, 8).general


@pytest.mark.parametrize("center", [True, False], ids=["layer", "rms"])
@pytest.mark.parametrize("upper", [16, 64, 1024, 16384])
def test_the_general_kernels_serve_their_whole_range(device, planned, center, upper):
    for width in range(upper // 2 + 1, upper, 2):
        widths.classify(width, 8)
    for width in upper // 2 + 2, upper // 2 + 8, upper - 2, upper:
        assert widths.classify(width, 8).general
        tensors = row_tensors((5, width), "weight", dtype=torch.float16, device=device)
        with normops.use_backend("triton"):
            check_rows(center, tensors, [width])
    assert {backend for _, backend in planned} == {"triton"}


def test_channels_first_threads_take_neighbouring_rows_of_an_odd_plane():
    with simulator.connected_process(90) as process:
        orders = process.submit(tile_orders, (2, 96, 19, 19)).result()
    assert orders == {"0, 1"}


def tile_orders(shape):
    """In the layouts of a channels-first forward's loads and stores of its tiles: the dimensions, fastest first."""
    listings = []
    simulator.connect(90, run=lambda kernel, launch: listings.append(kernel.asm["ttgir"]))
    with normops.use_backend("triton"):
        normops.layer_norm(torch.empty(shape, dtype=torch.bfloat16), shape[1], dim=1)
    (listing,) = listings
    layouts = set(re.findall(r"tt\.(?:load|store) .*tensor<\d+x\d+x!tt.ptr<bf16>, (#\w+)>", listing))
    return {re.search(rf"^{layout} = .*order = \[(.*?)\]", listing, re.MULTILINE)[1] for layout in layouts}
