"""The simulator sees each kind of fault, passes the same kernel without it, and rounds as a GPU does.

The kernels are written in PTX, since Triton would refuse most of these faults or mend them. ptxas checks each one.
"""

import functools
import math
import os
import random
import subprocess
from fractions import Fraction
from typing import NamedTuple

import pytest
import simulator
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
THREADS, SHARED_BYTES = 64, 256  # two warps, and a word for each thread

# Each thread gets the addresses of its own word in x, y and shared memory, and those of the thread `tid ^ 32`, which
# is in the other warp. x and y have a word for each thread of the grid.
KERNEL = """
.version 8.6
.target sm_100a
.address_size 64
.extern .shared .align 16 .b8 global_smem[];
.visible .entry example(.param .u64 x, .param .u64 y)
.reqntid 64
{
    .reg .pred %first_warp, %first_block, %p<2>;
    .reg .b16 %h<4>;
    .reg .b32 %thread, %block, %index, %own_shared, %other_shared, %r<4>;
    .reg .b64 %x, %y, %offset, %own_x, %own_y, %other_y, %rd<4>;
    mov.u32 %thread, %tid.x;
    mov.u32 %block, %ctaid.x;
    setp.lt.u32 %first_warp, %thread, 32;
    setp.eq.u32 %first_block, %block, 0;
    ld.param.u64 %x, [x];
    ld.param.u64 %y, [y];
    mad.lo.u32 %index, %block, 64, %thread;
    mul.wide.u32 %offset, %index, 4;
    add.u64 %own_x, %x, %offset;
    add.u64 %own_y, %y, %offset;
    xor.b64 %other_y, %offset, 128;
    add.u64 %other_y, %y, %other_y;
    mov.u32 %own_shared, global_smem;
    mad.lo.u32 %own_shared, %thread, 4, %own_shared;
    xor.b32 %other_shared, %own_shared, 128;
    BODY
    ret;
}
"""


@functools.cache
def assembled(body):
    """The whole kernel, once ptxas has accepted it."""
    ptx, ptxas = KERNEL.replace("BODY", body), triton.knobs.nvidia.ptxas_blackwell.path
    subprocess.run([ptxas, "--gpu-name=sm_100a", "-O0", "--input-as-string", ptx, "-o", os.devnull], check=True)
    return ptx


def run(body, x=None, y=None, blocks=2, shared_bytes=SHARED_BYTES):
    """y, after the kernel. By default x counts from 0, and y starts as -1."""
    x = torch.arange(blocks * THREADS, dtype=torch.int32) if x is None else x
    y = torch.full_like(x, -1) if y is None else y
    simulator.Launch(assembled(body), (blocks, 1, 1), shared_bytes, [x, y]).run(simulator.CARDS[86].shared_memory)
    return y


class Twins(NamedTuple):
    """A kernel that is wrong with `wrong` in place of its "?", and with `right` there stores `result` in y."""

    message: str
    body: str
    wrong: str
    right: str
    result: torch.Tensor


INDEX = torch.arange(2 * THREADS, dtype=torch.int32)
THREAD, BARRIER = INDEX % THREADS, "bar.sync 0;"
LOAD, STORE = "ld.global.b32 %r0, [%own_x];", "st.global.b32 [%own_y], %r0;"
SHARE, FETCH = "st.shared.b32 [%own_shared], %index;", "ld.shared.b32 %r0, [%own_shared];"
FETCH_OTHER = "ld.shared.b32 %r0, [%other_shared];"
COPY = "cp.async.ca.shared.global [%own_shared], [%own_x], 4; cp.async.commit_group;"
FOUR_WORDS = "{%r0, %r1, %r2, %r3}"
FAULTS = {
    "global read past the end": Twins(
        "global access is out of bounds", f"ld.global.b32 %r0, [%own_x+?]; {STORE}", "4", "0", INDEX
    ),
    "a branch past the end of its table": Twins(
        "past the end of its table",
        "and.b32 %r1, %thread, ?; mov.b32 %r0, 0; table: .branchtargets even, odd; brx.idx %r1, table;"
        f" even: add.u32 %r0, %r0, 5; odd: add.u32 %r0, %r0, 2; {STORE}",
        "3",
        "1",
        torch.where(INDEX % 2 == 0, 7, 2),
    ),
    "global write before the start": Twins(
        "global access is out of bounds", "st.global.b32 [%own_y+?], %index;", "-4", "0", INDEX
    ),
    "global read with no mask": Twins(
        "global access is out of bounds",
        f"mov.b32 %r0, 7; ? ld.global.b32 %r0, [%own_x+256]; {STORE}",
        "",
        "@%first_block",
        torch.where(INDEX < THREADS, INDEX + THREADS, 7),
    ),
    "shared write past the end": Twins(
        "shared access is out of bounds", f"st.shared.b32 [%own_shared+?], %index; {FETCH} {STORE}", "4", "0", INDEX
    ),
    "shared read before the start": Twins(
        "shared access is out of bounds", f"{SHARE} ld.shared.b32 %r0, [%own_shared+?]; {STORE}", "-4", "0", INDEX
    ),
    "misaligned global vector": Twins(
        "global access is misaligned", f"ld.global.v4.b32 {FOUR_WORDS}, [%x+?]; {STORE}", "8", "16", 0 * INDEX + 4
    ),
    "misaligned shared vector": Twins(
        "shared access is misaligned",
        f"{SHARE} {BARRIER} ld.shared.v4.b32 {FOUR_WORDS}, [global_smem+?]; {STORE}",
        "8",
        "16",
        INDEX - THREAD + 4,
    ),
    "warps write one global address": Twins(
        "two warps write one global address",
        "st.global.b32 [%own_y], 0; ? st.global.b32 [%other_y], %index;",
        "",
        BARRIER,
        INDEX ^ 32,
    ),
    "warps write overlapping global bytes": Twins(
        "two warps write one global address",
        "st.global.b32 [%own_y], %index; ? st.global.b8 [%other_y+1], 1;",
        "",
        BARRIER,
        INDEX + 256,
    ),
    "a warp reads what another wrote to global memory": Twins(
        "a warp reads a global address that another writes",
        f"st.global.b32 [%own_y], %index; ? ld.global.b32 %r0, [%other_y]; {BARRIER} {STORE}",
        "",
        BARRIER,
        INDEX ^ 32,
    ),
    "a warp overwrites what another read from global memory": Twins(
        "a warp reads a global address that another writes",
        f"ld.global.b32 %r0, [%other_y]; ? add.s32 %r0, %r0, %index; {STORE}",
        "",
        BARRIER,
        INDEX - 1,
    ),
    "blocks write one global address": Twins(
        "two blocks write one global address",
        f"st.global.b32 [%own_y], 0; {BARRIER} mad.wide.u32 %rd0, ?, 4, %y; st.global.b32 [%rd0], %index;",
        "%thread",
        "%index",
        INDEX,
    ),
    "a block reads what another writes": Twins(
        "a block reads a global address that another writes",
        f"st.global.b32 [%own_y], %index; {BARRIER} mad.wide.u32 %rd0, ?, 4, %y; ld.global.b32 %r0, [%rd0];",
        "%thread",
        "%index",
        INDEX,
    ),
    "warps write one shared address in turn": Twins(
        "two warps write different values to one shared address",
        f"{SHARE} ? st.shared.b32 [%other_shared], %index; {BARRIER} {FETCH} {STORE}",
        "",
        BARRIER,
        INDEX ^ 32,
    ),
    "warps write one shared address at once": Twins(
        "two warps write different values to one shared address",
        f"st.shared.b32 [global_smem], ?; {BARRIER} ld.shared.b32 %r0, [global_smem]; {STORE}",
        "%thread",
        "%block",
        INDEX // THREADS,
    ),
    "a warp reads what another wrote to shared memory": Twins(
        "a warp reads shared memory that another wrote", f"{SHARE} ? {FETCH_OTHER} {STORE}", "", BARRIER, INDEX ^ 32
    ),
    "a warp's own barrier between two warps": Twins(
        "a warp reads shared memory that another wrote",
        f"{SHARE} ? {FETCH_OTHER} {STORE}",
        "bar.warp.sync -1;",
        BARRIER,
        INDEX ^ 32,
    ),
    "a warp overwrites what another read from shared memory": Twins(
        "a warp overwrites shared memory that another read",
        f"{SHARE} {BARRIER} {FETCH_OTHER} ? {SHARE} {STORE}",
        "",
        BARRIER,
        INDEX ^ 32,
    ),
    "a warp overwrites what both read from shared memory": Twins(
        "a warp overwrites shared memory that another read",
        f"{SHARE} {BARRIER} ld.shared.b32 %r0, [global_smem+128]; ? {SHARE} {STORE}",
        "",
        BARRIER,
        INDEX - THREAD + 32,
    ),
    "a cp.async overwrites what another warp read": Twins(
        "a warp overwrites shared memory that another read",
        f"{SHARE} {BARRIER} {FETCH_OTHER} ? {COPY} {STORE}",
        "",
        BARRIER,
        INDEX ^ 32,
    ),
    "a warp jumps over a barrier": Twins(
        "part of a block or warp skips",
        f"@? bra PAST; {BARRIER} PAST: {LOAD} {STORE}",
        "%first_warp",
        "%first_block",
        INDEX,
    ),
    "a warp's guard skips a barrier": Twins(
        "part of a block or warp skips", f"@? {BARRIER} {LOAD} {STORE}", "%first_warp", "%first_block", INDEX
    ),
    "a warp loops through a barrier more often": Twins(
        "part of a block or warp skips",
        f"""selp.u32 %r1, 1, 2, ?;
        AGAIN: {BARRIER} sub.u32 %r1, %r1, 1; setp.gt.u32 %p0, %r1, 0; @%p0 bra AGAIN; {BARRIER} {LOAD} {STORE}""",
        "%first_warp",
        "%first_block",
        INDEX,
    ),
    "a cp.async is read before its wait": Twins(
        "read before the wait", f"{SHARE} {COPY} ? {FETCH} {STORE}", "", "cp.async.wait_group 0;", INDEX
    ),
    "a wait leaves the cp.async pending": Twins(
        "read before the wait", f"{COPY} cp.async.commit_group; cp.async.wait_group ?; {FETCH} {STORE}", "2", "1", INDEX
    ),
    "another warp's cp.async is read with no barrier after the wait": Twins(
        "a warp reads shared memory that another wrote",
        f"{COPY} {BARRIER} cp.async.wait_group 0; ? {FETCH_OTHER} {STORE}",
        "",
        BARRIER,
        INDEX ^ 32,
    ),
    "uninitialised shared memory": Twins(
        "read before anything has written it", f"? {SHARE} {BARRIER} {FETCH} {STORE}", "@%first_warp", "", INDEX
    ),
    "a block reads another block's shared memory": Twins(
        "read before anything has written it", f"? {SHARE} {BARRIER} {FETCH} {STORE}", "@%first_block", "", INDEX
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_seen_and_its_twin_passes(name):
    twins = FAULTS[name]
    with pytest.raises(simulator.Fault, match=f"^example: .*{twins.message}"):
        run(twins.body.replace("?", twins.wrong))
    assert run(twins.body.replace("?", twins.right)).tolist() == twins.result.tolist()


def test_a_race_between_the_first_block_and_the_last_of_a_long_grid():
    body = "rem.u32 %r0, %index, ?; mad.wide.u32 %rd0, %r0, 4, %y; st.global.b32 [%rd0], %index;"
    with pytest.raises(simulator.Fault, match="two blocks write"):
        run(body.replace("?", str(299 * THREADS)), blocks=300)
    assert run(body.replace("?", str(300 * THREADS)), blocks=300).tolist() == list(range(300 * THREADS))


def test_too_much_shared_memory():
    limit = simulator.CARDS[86].shared_memory
    with pytest.raises(simulator.Fault, match=f"needs {limit + 1} bytes of shared memory, and the card has {limit}"):
        run(LOAD + STORE, shared_bytes=limit + 1)
    assert torch.equal(run(LOAD + STORE, shared_bytes=limit), INDEX)


LANE = INDEX % 32
FIRST_LANE = INDEX - LANE
MATRIX_ROW = (
    "and.b32 %r1, %own_shared, 128; and.b32 %r2, %thread, 7; mad.lo.u32 %r1, %r2, 16, %r1;"  # of the warp's matrix
)
# A warp's words, as an 8 x 8 matrix of 16-bit halves, transposed.
TRANSPOSED = INDEX.view(torch.int16).view(-1, 8, 8).mT.flatten().view(torch.int32)
MOVES = {
    "shfl.bfly": ("shfl.sync.bfly.b32 %r0, %index, 4, 31, -1;", INDEX ^ 4),
    "shfl.idx": ("shfl.sync.idx.b32 %r0, %index, 3, 31, -1;", FIRST_LANE + 3),
    "redux": ("redux.sync.add.s32 %r0, %index, -1;", 32 * FIRST_LANE + sum(range(32))),
    "ldmatrix": (f"{SHARE} {MATRIX_ROW} ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {{%r0}}, [%r1];", TRANSPOSED),
    "stmatrix": (f"{MATRIX_ROW} stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%r1], {{%index}}; {FETCH}", TRANSPOSED),
    "bfi": ("bfi.b32 %r0, %index, -1, 4, 8;", ~0xFF0 | INDEX << 4),
    "shf": ("shf.l.wrap.b32 %r0, -1, %index, 36;", INDEX << 4 | 15),
    "setp of a pair": (
        "setp.gt.bf16x2 %p0|%p1, %index, %block; selp.b32 %r0, 1, 0, %p0; @%p1 mov.b32 %r0, 2;",
        (INDEX > 0).int(),
    ),
    "a masked cp.async": (
        "selp.b32 %r1, 4, 0, %first_warp; cp.async.ca.shared.global [%own_shared], [%own_x], 4, %r1;"
        f"cp.async.commit_group; cp.async.wait_group 0; {FETCH}",
        INDEX * (THREAD < 32),
    ),
    "a loop of each thread's own length": (
        "mov.b32 %r0, 0; mov.b32 %r1, 0;"
        "AGAIN: add.s32 %r0, %r0, %r1; add.s32 %r1, %r1, 1; setp.le.s32 %p0, %r1, %index; @%p0 bra AGAIN;",
        INDEX.cumsum(0),
    ),
}


@pytest.mark.parametrize("name", MOVES)
def test_each_thread_gets_the_right_bits(name):
    body, expected = MOVES[name]
    assert run(body + STORE).tolist() == expected.tolist()


@pytest.mark.parametrize("instruction", ["atom.global.relaxed.gpu.add.u32 %r0,", "red.global.gpu.relaxed.add.u32"])
def test_atomics_do_not_race(instruction):
    assert run(f"{instruction} [%y], %index;")[0] == INDEX.sum() - 1


def test_a_64_bit_reduction_carries_into_the_high_word():
    y = run("red.global.gpu.relaxed.add.u64 [%y], 0x80000000;", y=torch.zeros(1, dtype=torch.int64))
    assert y.item() == 2 * THREADS * 2**31


def test_dependent_launch_instructions_change_no_result():
    body = "griddepcontrol.wait; griddepcontrol.launch_dependents; st.global.b32 [%own_y], %index;"
    assert run(body).tolist() == INDEX.tolist()


@pytest.mark.parametrize("instruction", ["brev.b32 %r0, %index", "add.sat.s32 %r0, %index, 1", "mov.u32 %r0, %clock"])
def test_what_is_unknown_is_not_guessed(instruction):
    with pytest.raises(NotImplementedError, match=instruction):
        run(f"{instruction};")


def reverse(x, y, synchronise: tl.constexpr):
    index = tl.arange(0, 128)
    tl.store(y + index, tl.load(x + index))
    if synchronise:
        tl.debug_barrier()
    tl.store(x + index, tl.load(y + 127 - index))


def reversed_by_triton(synchronise):
    signature = {"x": "*i32", "y": "*i32", "synchronise": "constexpr"}
    source = ASTSource(triton.jit(reverse), signature, {"synchronise": synchronise})
    x = INDEX.clone()
    triton.compile(source, GPUTarget("cuda", 90, 32))[1, 1, 1](x, torch.empty_like(x), synchronise)
    return x.tolist()


def test_a_race_in_a_kernel_that_triton_compiled():
    with simulator.connected_process(90) as process:
        with pytest.raises(simulator.Fault, match="reverse: a warp reads a global address that another writes"):
            process.submit(reversed_by_triton, False).result()
        assert process.submit(reversed_by_triton, True).result() == INDEX.flip(0).tolist()


def computed(instruction, dtype, *operands):
    """`instruction` of each row of the operands, as a tensor of `dtype`. A pair's halves are two columns."""
    rows = len(operands[0])
    blocks = math.ceil(rows / THREADS)
    x, y = torch.zeros(blocks * THREADS, 3, 8, dtype=torch.uint8), torch.zeros(blocks * THREADS, 8, dtype=torch.uint8)
    registers = {2: "%h", 4: "%r", 8: "%rd"}
    body, sources = "mad.wide.u32 %own_x, %index, 24, %x; mad.wide.u32 %own_y, %index, 8, %y;", []
    for place, operand in enumerate(operands):
        size = operand[0].nbytes
        x[:rows, place, :size] = operand.contiguous().view(torch.uint8).view(rows, size)
        sources.append(f"{registers[size]}{place + 1}")
        body += f"ld.global.b{8 * size} {sources[-1]}, [%own_x+{8 * place}];"
    size = dtype.itemsize * (2 if "x2" in instruction else 1)
    target = f"{registers[size]}0"
    body += f"{instruction} {target}, {', '.join(sources)}; st.global.b{8 * size} [%own_y], {target};"
    return run(body, x, y, blocks)[:rows, :size].contiguous().view(dtype).squeeze(1)


def rounded(exact, dtype, direction=round):
    """A Fraction in a float dtype's normal range, rounded once. Python's `round` breaks ties to even."""
    if exact == 0:
        return 0.0
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    last_place = Fraction(2) ** exponent * Fraction(torch.finfo(dtype).eps)
    return float(direction(exact / last_place) * last_place)


def near_ties(dtype, count=600):
    """Numbers with few bits set, whose sums and products often fall on a tie or just beside one, and random ones."""
    generator, digits = random.Random(torch.randint(2**31, ()).item()), 1 - round(math.log2(torch.finfo(dtype).eps))
    places = [1, digits // 2, digits // 2 + 1, digits - 2, digits - 1]
    sparse = [
        generator.choice([-1, 1])
        * (1 + sum(2.0**-place for place in generator.sample(places, generator.randint(0, 2))))
        for _ in range(count)
    ]
    return torch.cat([torch.tensor(sparse, dtype=F64), 1 + torch.rand(count, dtype=F64)]).to(dtype)


FORMULAS = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "fma": lambda a, b, c: a * b + c,
}
DIRECTIONS = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}
DTYPES = {"bf16": BF16, "f16": F16, "f32": F32, "f64": F64}


@pytest.mark.parametrize(
    "instruction",
    [
        *(f"{name}.rn.{format}" for name in ("add", "mul", "fma") for format in DTYPES),
        *(f"{name}.{direction}.f32" for name in ("add", "sub", "mul", "fma") for direction in ("rz", "rm", "rp")),
        *("div.rn.f32", "div.rn.f64", "fma.rn.bf16x2", "mul.rn.f16x2", "fma.rn.f32x2"),
    ],
)
def test_arithmetic_rounds_once(instruction):
    name, direction, format = instruction.split(".")
    dtype = DTYPES[format.removesuffix("x2")]
    operands = [near_ties(dtype) for _ in range(3 if name == "fma" else 2)]
    if dtype != F16:  # a last term so small that only an exact sum feels it, or one that cancels
        operands[-1] *= 2.0 ** -torch.tensor([0, 0, 1, 24, 53, 70, 110])[torch.randint(7, operands[0].shape)].to(dtype)
    exact = [FORMULAS[name](*map(Fraction, row)) for row in zip(*(operand.tolist() for operand in operands))]
    results = computed(instruction, dtype, *(operand.view(-1, 2 if "x2" in format else 1) for operand in operands))
    assert results.flatten().tolist() == [rounded(value, dtype, DIRECTIONS[direction]) for value in exact]


@pytest.mark.parametrize(
    "instruction", ["cvt.rn.bf16.f32", "cvt.rn.f16.f32", "cvt.rz.bf16.f32", "cvt.rn.bf16.f64", "cvt.rn.f32.f64"]
)
def test_a_conversion_rounds_once(instruction):
    _, direction, narrow, wide = instruction.split(".")
    narrow, wide = DTYPES[narrow], DTYPES[wide]
    ties = near_ties(narrow).to(wide) + torch.finfo(narrow).eps / 2
    x = torch.cat([ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties)])
    expected = [rounded(Fraction(value), narrow, DIRECTIONS[direction]) for value in x.tolist()]
    assert computed(instruction, narrow, x).tolist() == expected


@pytest.mark.parametrize(
    ("instruction", "dtype", "operands", "expected"),
    [
        ("cvt.rn.f16.f32", F16, [[65519.0, 65520.0, 2.0**-25, 1.5 * 2.0**-25]], [65504, math.inf, 0, 2.0**-24]),
        ("cvt.rn.bf16.f32", BF16, [[3.4e38, -math.inf, math.nan]], [math.inf, -math.inf, math.nan]),
        ("cvt.rn.bf16x2.f32", BF16, [[1.0], [2.0]], [[2, 1]]),
        ("cvt.rn.satfinite.e4m3x2.f32", torch.float8_e4m3fn, [[17.0, -1e9], [19.0, 0.3]], [[20, 16], [0.3125, -448]]),
        ("cvt.pack.sat.s8.s32.b32", torch.int32, [[300, 1], [-2, -999], [7, 0]], [0x77FFE, 0x180]),
        ("cvt.rzi.s32.f32", torch.int32, [[-2.9, 3e9, math.nan]], [-2, 2**31 - 1, 0]),
        ("cvt.rni.f32.f32", F32, [[0.5, 1.5, 2.5]], [0, 2, 2]),
        ("mul.rn.f32", F32, [[2.0**-126], [0.5]], [2.0**-127]),
        ("mul.rn.ftz.f32", F32, [[2.0**-126, 2.0**-127], [0.5, 4.0]], [0, 0]),
        ("max.f32", F32, [[math.nan], [1.0]], [1]),
        ("max.NaN.f32", F32, [[math.nan], [1.0]], [math.nan]),
        ("div.s32", torch.int32, [[-7, 7], [2, -2]], [-3, -3]),
        ("rem.s32", torch.int32, [[-7, 7], [2, -2]], [-1, 1]),
        ("shr.s32", torch.int32, [[-8, -8], [1, 40]], [-4, -1]),
        ("shl.b32", torch.int32, [[1, 1], [31, 32]], [-(2**31), 0]),
        ("mul.hi.u32", torch.int32, [[-1], [-1]], [-2]),
        ("mul.wide.s32", torch.int64, [[-(2**31)], [4]], [-(2**33)]),
        ("bfe.s32", torch.int32, [[0xF0, 0x70, -16], [4, 4, 28], [4, 4, 8]], [-1, 7, -1]),
        ("prmt.b32", torch.int32, [[0x03020180], [0x07060504], [0x7380]], [0x0703FF80]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_edge_cases_of_the_ptx_manual(instruction, dtype, operands, expected):
    operands = [torch.tensor(column, dtype=F32 if isinstance(column[0], float) else torch.int32) for column in operands]
    results = computed(instruction, dtype, *operands).double()
    torch.testing.assert_close(results, torch.tensor(expected, dtype=F64), rtol=0, atol=0, equal_nan=True)


def test_a_sum_of_nans_does_not_depend_on_their_order():
    """Warps that each reduce the same values, in their own order, must store the same bits."""
    nans = torch.tensor([0x7FC00001, 0x7FC00002], dtype=torch.int32).view(F32)
    sums = computed("add.f32", F32, nans, nans.flip(0))
    assert sums.isnan().all()
    assert len(set(sums.view(torch.int32).tolist())) == 1


def test_tritons_plain_division_is_approximate():
    """So a kernel that needs `x / x == 1` and forgets `tl.div_rn` fails here too."""
    x = torch.arange(1.0, 200)
    quotients = computed("div.full.f32", F32, x, x)
    assert 0 < (quotients - 1).abs().max() <= 2 * torch.finfo(F32).eps
