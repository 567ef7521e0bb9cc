"""Count the machine instructions that the Triton kernels issue for each byte, in bfloat16. It needs no GPU.

    python bench/instructions.py [PATTERN] [--width N]... [--image NxCxHxW]... [--group-input NxCxHxW]...
                                 [--arch 90] [--csv FILE]

A streaming kernel stays at the memory floor only while this figure is low, so it predicts a time, and is not one.
The script compiles the kernels of a training step, and counts the SASS of one block, with its loops as often as the
simulator runs them. That, times the threads of the grid, is divided by the bytes of the large tensors that the kernel
reads and writes. The exit code is 1 if a kernel is over its budget.
"""

import csv
import functools
import math
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer
from torch import Tensor

import normops

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))
import simulator

PLAIN_BUDGET, FUSED_BUDGET = 4.5, 6.0  # instructions per byte
ROW_BUDGETS = dict.fromkeys(["ln", "rms", "add_ln", "add_rms"], PLAIN_BUDGET)
ROW_BUDGETS |= dict.fromkeys(["gated_rms", "adaptive_ln", "channels_first_ln"], FUSED_BUDGET)
ROW_BUDGETS |= dict.fromkeys(["sigmoid_gated_rms", "gated_add_ln", "layer_scale_ln"], FUSED_BUDGET)
ROW_BUDGETS |= dict.fromkeys(["rms_int8", "rms_fp8_blocks", "add_rms_fp8", "ln_fp8"], FUSED_BUDGET)
WIDTHS = [64, 80, 96, 128, 192, 256, 384, 640, 768, 1024, 1152, 2048, 3584, 4096, 5120, 7168, 8192]
IMAGES = ["128x128x56x56", "128x512x28x28", "128x1024x14x14", "128x2048x7x7"]
# Stable Diffusion's UNet and VAE, a pixel UNet and a 3-D UNet, at batch sizes that make them wait for memory.
GROUP_INPUTS = ["8x960x64x64", "16x640x32x32", "32x1280x16x16", "1x128x1024x1024", "4x512x64x64", "128x128x32x32"]
GROUP_INPUTS += ["2x32x128x128x128", "2x64x64x64x64"]
LARGE = 2**24  # bytes. Smaller tensors, such as weights and statistics, are not the traffic that a kernel is there for


class Case(NamedTuple):
    name: str
    budget: float
    forward: Callable[[], Any]


class Count(NamedTuple):
    """The figures of one launch."""

    kernel: str
    instructions_per_byte: float
    registers: int
    spilled_bytes: int
    narrowest_load: int  # in bytes, of the loads from large tensors: 16 is the aim


class MachineCode(NamedTuple):
    instructions: dict[int, str]  # by address
    registers: int
    spilled_bytes: int


def new(*shape: int, layout: torch.memory_format = torch.contiguous_format) -> Tensor:
    """The values do not matter, and memory that nothing touches costs nothing."""
    return torch.empty(shape, dtype=torch.bfloat16, memory_format=layout).requires_grad_()


def row_norm(kind: str, width: int) -> Any:
    """About 2**25 elements, in 8 samples or on planes of 28 x 28."""
    x, other = (new(8, 2**22 // width, width) for _ in range(2))
    planes = new(2**25 // width // 28**2, width, 28, 28)
    weight, bias = new(width), new(width)
    scale, shift, gate = (new(8, 1, width) for _ in range(3))
    calls: dict[str, Callable[[], Any]] = {
        "ln": lambda: normops.layer_norm(x, width, weight, bias),
        "rms": lambda: normops.rms_norm(x, width, weight),
        "add_ln": lambda: normops.add_layer_norm(x, other, width, weight, bias),
        "add_rms": lambda: normops.add_rms_norm(x, other, width, weight),
        "gated_rms": lambda: normops.rms_norm(x, width, weight, gate=other),
        "adaptive_ln": lambda: normops.layer_norm(x, width, scale=scale, shift=shift),
        "channels_first_ln": lambda: normops.layer_norm(planes, width, weight, bias, dim=1),
        "sigmoid_gated_rms": lambda: normops.rms_norm(x, width, weight, gate=other, gate_activation="sigmoid"),
        "gated_add_ln": lambda: normops.add_layer_norm(x, other, width, input_scale=gate, scale=scale, shift=shift),
        "layer_scale_ln": lambda: normops.add_layer_norm(x, other, width, weight, bias, input_scale=new(width)),
    }
    fp8, quantization = torch.float8_e4m3fn, normops.Quantization
    quantizing: dict[str, Callable[[], Any]] = {
        "rms_int8": lambda: normops.rms_norm(x, width, weight, quantize=quantization(torch.int8)),
        "rms_fp8_blocks": lambda: normops.rms_norm(x, width, weight, quantize=quantization(fp8, block=128)),
        "add_rms_fp8": lambda: normops.add_rms_norm(x, other, width, weight, quantize=quantization(fp8, scale=1.0))[0],
        "ln_fp8": lambda: normops.layer_norm(x, width, weight, bias, quantize=quantization(fp8)),
    }
    with torch.set_grad_enabled(kind in calls):
        return (calls | quantizing)[kind]()


def batch_norm(kind: str, image: str, layout: torch.memory_format) -> Tensor:
    shape = [int(size) for size in image.split("x")]
    weight, bias = (torch.empty(shape[1], requires_grad=True) for _ in range(2))
    x, residual = new(*shape, layout=layout), new(*shape, layout=layout) if "add" in kind else None
    activation = next((name for name in ("relu", "silu") if name in kind), None)
    return normops.batch_norm(x, None, None, weight, bias, training=True, residual=residual, activation=activation)


def group_norm(kind: str, image: str, channels_last: bool) -> Tensor:
    """GroupNorm with 32 groups, or InstanceNorm."""
    batch, channels, *plane = (int(size) for size in image.split("x"))
    x = new(batch, *plane, channels).movedim(-1, 1) if channels_last else new(batch, channels, *plane)
    x, weight, bias = x.detach().requires_grad_(), new(channels), new(channels)
    if kind == "in_leaky_relu":
        return normops.instance_norm(x, weight=weight, bias=bias, activation="leaky_relu")
    scale, shift = (new(batch, channels, *[1] * len(plane)) if "adaptive" in kind else None for _ in range(2))
    return normops.group_norm(x, math.gcd(channels, 32), weight, bias, scale=scale, shift=shift, activation="silu")


def cases(
    pattern: str = "",
    widths: Sequence[int] = WIDTHS,
    images: Sequence[str] = IMAGES,
    group_inputs: Sequence[str] = GROUP_INPUTS,
) -> list[Case]:
    """Those whose name has a match for `pattern`. Names are like "add_ln 768" and "bn_relu 128x2048x7x7 nhwc"."""

    def every_case() -> Iterator[Case]:
        for kind, budget in ROW_BUDGETS.items():
            for width in widths:
                yield Case(f"{kind} {width}", budget, functools.partial(row_norm, kind, width))
        for kind in "bn", "bn_relu", "bn_add_relu", "bn_silu":
            for image in images:
                for name, layout in ("nhwc", torch.channels_last), ("nchw", torch.contiguous_format):
                    forward = functools.partial(batch_norm, kind, image, layout)
                    yield Case(f"{kind} {image} {name}", FUSED_BUDGET, forward)
        for image in group_inputs:
            for kind in "gn_silu", "in_leaky_relu" if image.count("x") == 4 else "adaptive_gn_silu":
                for name in "nhwc", "nchw":
                    forward = functools.partial(group_norm, kind, image, name == "nhwc")
                    yield Case(f"{kind} {image} {name}", FUSED_BUDGET, forward)

    return [case for case in every_case() if re.search(pattern, case.name)]


def disassemble(kernel: Any) -> MachineCode:
    import triton  # not before `simulator.connect` has turned the interpreter off

    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", cubin.name]
        listing = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    code = {int(address, 16): text for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)}
    end = max(address for address, text in code.items() if "EXIT" in text)  # the slow paths of division follow
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", listing)[0]
    return MachineCode({address: text for address, text in code.items() if address <= end}, int(registers), int(stack))


def find_loops(code: dict[int, str]) -> Iterator[set[int]]:
    """Yield the addresses of each loop's body."""
    for end, text in code.items():
        if (jump := re.search(r"BRA.*0x([0-9a-f]+)", text)) and int(jump[1], 16) <= end:
            yield {address for address in code if int(jump[1], 16) <= address <= end}


def remove_column_sums(code: dict[int, str]) -> dict[int, str]:
    """Return `row_backward` without its loop that stores nothing, which runs only for input of a few rows."""
    skipped = [body for body in find_loops(code) if not any("STG" in code[address] for address in body)]
    return {address: text for address, text in code.items() if not any(address in body for body in skipped)}


def instructions_per_thread(code: dict[int, str], global_accesses: int, wide: bool) -> float:
    """The code outside the loops runs once. The loops run until a thread has made all its accesses to global memory.

    With `wide`, only those of 16 bytes count: ptxas drops narrow loads that repeat an address, which the PTX still has.
    """
    access = r"\b(LDG|STG|LDGSTS)\b" + (r"\S*\.128" if wide else "")
    accesses = {address for address, text in code.items() if re.search(access, text)}
    looped = {address for body in find_loops(code) if body & accesses for address in body}
    if not looped:
        return len(code)
    rounds = max(0, global_accesses - len(accesses - looped)) / len(accesses & looped)
    return len(code) - len(looped) + rounds * len(looped)


def moves_16_bytes(opcode: Any) -> bool:
    if opcode.name == "cp":
        return "cg" in opcode.modifiers
    lanes = 4 if "v4" in opcode.modifiers else 2 if "v2" in opcode.modifiers else 1
    return lanes * opcode.formats[0].size == 16


def count(kernel: Any, launch: simulator.Launch) -> Count | None:
    """Simulate the first block of a launch. One that touches no large tensor has no count."""
    issued = launch.run_blocks([0])
    large = [storage for storage in launch.memory.storages if storage.end - storage.start >= LARGE]
    # A tensor counts once if it is read, and once if it is written.
    traffic = sum((end - start) * len({access.writes for access in accesses}) for start, end, accesses in large)
    if not traffic:
        return None
    moves = [opcode for opcode in issued if opcode.name in ("ld", "st", "cp") and "global" in opcode.modifiers]
    loads = [access.size for storage in large for access in storage.accesses if not access.writes]
    if wide := min(loads, default=0) == 16:
        moves = [opcode for opcode in moves if moves_16_bytes(opcode)]
    code = disassemble(kernel)
    executed = remove_column_sums(code.instructions) if kernel.name == "row_backward" else code.instructions
    per_thread = instructions_per_thread(executed, sum(issued[opcode] for opcode in moves), wide)
    per_byte = per_thread * launch.program.threads_per_block * launch.blocks / traffic
    return Count(kernel.name, per_byte, code.registers, code.spilled_bytes, min(loads, default=16))


def measure(case: Case, arch: int = 90) -> list[Count]:
    """The counts of a case's forward and backward.

    It leaves this process's `triton` back end counting instead of computing. So a test calls it in a process of its
    own: `simulator.connected_process(90).submit(measure, case)`.
    """
    counts: list[Count | None] = []
    simulator.connect(arch, simulator.CARDS[arch].processors, lambda *launch: counts.append(count(*launch)))
    with normops.use_backend("triton"):
        results = case.forward()
        results = results if isinstance(results, tuple) else (results,)
        if results[0].requires_grad:
            torch.autograd.backward(results, [torch.empty_like(result) for result in results])
    if not any(counts):
        raise ValueError(f"{case.name} is too small: no kernel touched a tensor of {LARGE} bytes or more")
    return list(filter(None, counts))


def describe(count: Count, budget: float) -> str:
    notes = [f"{count.registers} registers"]
    notes += [f"spills {count.spilled_bytes} bytes"] if count.spilled_bytes else []
    notes += [f"{count.narrowest_load}-byte loads"] if count.narrowest_load < 16 else []
    over = " OVER" if count.instructions_per_byte > budget else ""
    return f"{count.kernel} {count.instructions_per_byte:.2f}{over} ({', '.join(notes)})"


def main(
    pattern: Annotated[str, typer.Argument(help='A regular expression for the cases, such as "^ln 768$".')] = "",
    widths: Annotated[list[int], typer.Option("--width", min=1, max=2**15, help="Of the row norms.")] = WIDTHS,
    images: Annotated[list[str], typer.Option("--image", help="BatchNorm's input, as NxCxHxW.")] = IMAGES,
    group_inputs: Annotated[
        list[str], typer.Option("--group-input", help="GroupNorm's input, as NxCxHxW or NxCxDxHxW.")
    ] = GROUP_INPUTS,
    arch: Annotated[int, typer.Option(help=f"The card to compile for: one of {list(simulator.CARDS)}.")] = 90,
    csv_file: Annotated[typer.FileTextWrite | None, typer.Option("--csv", help="Write a row for each kernel.")] = None,
) -> None:
    """Count the machine instructions that the Triton kernels issue for each byte. Exits 1 if one is over budget."""
    if arch not in simulator.CARDS:
        raise typer.BadParameter(f"it must be one of {list(simulator.CARDS)}", param_hint="--arch")
    for option, shapes, ranks in ("--image", images, "{3}"), ("--group-input", group_inputs, "{3,4}"):
        if not all(re.fullmatch(rf"\d+(x\d+){ranks}", shape) for shape in shapes):
            raise typer.BadParameter("it must be like 128x64x56x56", param_hint=option)
        if any(2 * math.prod(map(int, shape.split("x"))) < LARGE for shape in shapes):
            raise typer.BadParameter(f"it must have at least {LARGE // 2} elements", param_hint=option)
    if not (chosen := cases(pattern, widths, images, group_inputs)):
        raise typer.BadParameter("no case has a match", param_hint="PATTERN")
    rows: list[dict[str, Any]] = []
    for case in chosen:
        counts = measure(case, arch)
        print(f"{case.name:32}", "  ".join(describe(count, case.budget) for count in counts), flush=True)
        rows += [{"case": case.name, "arch": arch, "budget": case.budget} | count._asdict() for count in counts]
    if csv_file:
        writer = csv.DictWriter(csv_file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(row | {"instructions_per_byte": round(row["instructions_per_byte"], 3)} for row in rows)
    figures = [row["instructions_per_byte"] for row in rows]
    over = sum(row["instructions_per_byte"] > row["budget"] for row in rows)
    print(
        f"{over} of {len(rows)} kernels over budget; geometric mean {statistics.geometric_mean(figures):.2f},"
        f" worst {max(figures):.2f} instructions per byte; {sum(row['spilled_bytes'] > 0 for row in rows)} spill,"
        f" and {sum(row['narrowest_load'] < 16 for row in rows)} have loads under 16 bytes"
    )
    raise typer.Exit(1 if over else 0)


if __name__ == "__main__":
    typer.run(main)
