"""The CPU's row kernels choose their loops by the width and the number of rows. Each must give the same result."""

import pytest
import torch
from oracle import check_rows, randn, row_tensors

import normops
from normops.families.family import SEED_LIMIT

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
norms = pytest.mark.parametrize("center", [True, False], ids=["layer", "rms"])
# Each number of unrolled pairs of vectors, with and without a tail; then a loop; then rows too wide to overlap.
WIDTHS = [7, 16, 32, 33, 48, 64, 80, 96, 113, 128, 160, 200, 224, 256, 287, 288, 520, 1500, 5001]


def affine(center):
    return ("weight", "bias") if center else ("weight",)


@pytest.fixture(autouse=True, params=["cpu-cpu"])
def cpu_kernels(planned):
    """As the `backend` fixture, for this back end alone."""
    with normops.use_backend("cpu"):
        yield
    assert {name for _, name in planned} == {"cpu"}


@pytest.fixture
def one_thread():
    """So that a test knows how many rows a thread takes."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def per_row_results(center, tensors, width, **options):
    """The outputs, and the gradients of the tensors that have a row for each row."""
    tensors = dict(tensors)
    grad = tensors.pop("grad")
    name = ("add_" if "residual" in tensors else "") + ("layer_norm" if center else "rms_norm")
    outputs = getattr(normops, name)(normalized_shape=[width], **tensors, **options)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    full_size = [tensor for tensor in tensors.values() if tensor.dim() == 2]
    return [*outputs, *torch.autograd.grad(outputs, full_size, [grad.to(y.dtype) for y in outputs])]


def check_against_pieces(center, shape, piece, names, dtype, **options):
    """A batch must have the bits that its rows get in small pieces."""
    tensors = row_tensors(shape, *affine(center), *names, "grad", dtype=dtype)
    whole = per_row_results(center, tensors, shape[1], **options)
    for start in range(0, shape[0], piece):
        part = {name: x[start : start + piece] if x.dim() == 2 else x for name, x in tensors.items()}
        for got, want in zip(per_row_results(center, part, shape[1], **options), whole, strict=True):
            assert torch.equal(got, want[start : start + piece]), f"width {shape[1]}, row {start}"


@norms
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_every_loop_is_right(one_thread, center, dtype):
    for width in WIDTHS:
        rows = 4 * min(32, 4096 // width + 1) + 3  # four groups and part of one
        check_rows(center, row_tensors((rows, width), *affine(center), dtype=dtype), [width])


@norms
@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_every_loop_gives_the_bits_of_a_single_row(one_thread, center, dtype):
    for width in WIDTHS:
        check_against_pieces(center, (4 * min(32, 4096 // width + 1) + 3, width), 1, (), dtype)


@pytest.mark.parametrize(
    ("center", "names", "dtype", "width", "options"),
    [
        (True, (), F32, 80, {}),
        (True, (), torch.float64, 200, {}),
        (False, (), F16, 8192, {}),
        (True, ("residual",), BF16, 96, {}),
        (False, ("residual",), BF16, 512, {"residual_dtype": F32}),
        (False, ("residual", "gate"), F32, 4112, {"residual_scale": 0.5}),
        (True, (), BF16, 100, {}),  # its rows are not whole cache lines
    ],
    ids=str,
)
def test_large_results_that_go_past_the_cache(one_thread, center, names, dtype, width, options):
    rows = 2**21 // dtype.itemsize // width + 1
    check_against_pieces(center, (rows, width), rows // 8, names, dtype, **options)


@norms
@pytest.mark.parametrize("heads", [3, 45], ids=lambda heads: f"{heads} heads")
def test_groups_of_unequal_sizes(center, heads):
    tensors = row_tensors((7, 3, heads, 64), *affine(center), dtype=BF16)
    tensors["input"] = tensors["input"][:, 1]
    check_rows(center, tensors, [64])


@norms
@pytest.mark.parametrize("names", [("scale",), ("scale", "shift"), ("input_scale",)], ids=str)
def test_sums_over_many_rows_stay_with_their_sample(center, names):
    """A sample has several chunks, and a chunk several chains."""
    tensors = row_tensors((2, 4500, 16), *affine(center))
    check_rows(center, tensors | {name: randn(2, 1, 16) for name in names}, [16])


@norms
@pytest.mark.parametrize("block", [None, 32])
def test_each_group_is_quantised_with_its_own_scales(center, block):
    tensors = row_tensors((150, 80), *affine(center), "residual", dtype=BF16)
    check_rows(center, tensors, [80], quantize=normops.Quantization(torch.float8_e4m3fn, block))


def philox(seed, counter):
    """The four words of Philox-4x32-10."""
    low = 2**32 - 1
    (c0, c1, c2, c3), k0, k1 = counter, seed & low, seed >> 32
    for _ in range(10):
        p, q = 0xD2511F53 * c0, 0xCD9E8D57 * c2
        c0, c1, c2, c3 = q >> 32 ^ c1 ^ k0, q & low, p >> 32 ^ c3 ^ k1, p & low
        k0, k1 = k0 + 0x9E3779B9 & low, k1 + 0xBB67AE85 & low
    return c0, c1, c2, c3


@pytest.mark.parametrize("dtype", [F32, torch.float64], ids=str)
def test_the_dropout_mask_is_philoxs(dtype):
    assert philox(0, (0, 0, 0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)  # Random123's known answer
    torch.manual_seed(3)
    seed = torch.randint(SEED_LIMIT, (1,)).item()
    torch.manual_seed(3)
    h = normops.add_rms_norm(torch.ones(3, 150, dtype=dtype), None, [150], dropout_p=0.5)[1]
    words = [[philox(seed, (column // 4, row, 0, 0))[column % 4] for column in range(150)] for row in range(3)]
    assert torch.equal(h != 0, torch.tensor(words) >= 2**31)


@norms
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("shape", [(3, 3, 49), (2, 37, 33), (2, 300, 16), (1, 21, 1100)], ids=str)
def test_channels_first_blocks_of_columns(center, dtype, shape):
    check_rows(center, row_tensors(shape, *affine(center), dtype=dtype, width=shape[1:2]), shape[1:2], dim=1)
