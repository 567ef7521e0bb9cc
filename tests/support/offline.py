"""Compile the Triton kernels that real calls would launch, with no GPU, and report on the machine code.

Run as a program, since the test process interprets its kernels: `python tests/support/offline.py ARCH [PATTERN]`
prints a JSON line for each kernel.
"""

import json
import re
import subprocess
import sys
import tempfile
import time

import simulator
import torch
import triton

from normops.backends import choice
from normops.backends.buffers import Buffer
from normops.backends.triton import launch
from normops.backends.triton.tiling import Card
from normops.families.channels.call import ChannelCall
from normops.families.channels.declaration import ChannelGradients, ChannelOptions, ChannelTensors
from normops.families.groups.call import GroupCall
from normops.families.groups.declaration import GroupOptions, GroupTensors, modulation_shape
from normops.families.groups.ops import GROUPS
from normops.families.rows.call import RowCall
from normops.families.rows.declaration import RowSettings, RowTensors, resolve_options
from normops.families.rows.ops import ROWS
from normops.runtime import plans as runtime_plans

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def rows(center, shape, *names, dtype=BF16, dim=None, per_sample=False, p=0.0, **options):
    width = shape[-1 if dim is None else dim]
    t = RowTensors(
        meta(*shape, dtype=dtype), None, meta(width, dtype=dtype), meta(width, dtype=dtype) if center else None
    )
    t = t._replace(**{name: meta(*shape, dtype=dtype) for name in names})
    if per_sample:
        t = t._replace(scale=meta(shape[0], 1, width, dtype=dtype), shift=meta(shape[0], 1, width, dtype=dtype))
    if p:
        t = t._replace(seed=meta(1, dtype=torch.int64))
    o = resolve_options(t, RowSettings(center, width, 1e-5, dim, dropout_p=p), rank=1)._replace(**options)
    return t, RowCall(o, "triton", ROWS.needs([x is not None for x in t]))


def channels(shape, last, activation=None, residual=False, dtype=BF16, training=True):
    x = meta(*shape, dtype=dtype).contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)
    vector = meta(shape[1], dtype=torch.promote_types(dtype, F32))
    t = ChannelTensors(x, x if residual else None, *[vector] * 4, meta(dtype=torch.int64) if training else None)
    o = ChannelOptions(training, 0.1, 1e-5, activation, dtype if residual else None, last)
    masked = residual and activation == "relu" and (last or shape[2] * shape[3] % 8 == 0)
    return t, ChannelCall(o, "triton", ChannelGradients(True, residual, True, True), training, masked)


def groups(shape, count, last, activation="silu", modulated=False, running=False, dtype=BF16, out_dtype=None):
    x = meta(shape[0], *shape[2:], shape[1], dtype=dtype).movedim(-1, 1) if last else meta(*shape, dtype=dtype)
    vector, modulation = meta(shape[1], dtype=out_dtype or dtype), meta(*modulation_shape(x), dtype=dtype)
    t = GroupTensors(x, vector, vector, *[modulation if modulated else None] * 2, *[vector if running else None] * 2)
    o = GroupOptions(count, 1e-5, out_dtype or dtype, 0.1, activation, channels_last=last)
    return t, GroupCall(o, "triton", GROUPS.needs([x is not None for x in t]), running)


def cases():
    for width in 64, 80, 96, 128, 384, 768, 1152, 3584, 4096, 5120, 8192, 12288, 16384, 131072:
        yield f"ln {width}", rows(True, (8192, width))
        yield f"rms {width}", rows(False, (8192, width))
    for width in 128, 640, 768, 4096, 7168, 16384, 32768:
        shape = (8, 1024, width)
        yield f"ln float32 {width}", rows(True, shape, dtype=F32)
        yield f"rms float32 {width}", rows(False, shape, dtype=F32)
        yield f"ln float16 autocast {width}", rows(True, shape, dtype=F16, out_dtype=F32)
        yield f"llama {width}", rows(False, shape, round_to=BF16)
        yield f"add_ln {width}", rows(True, shape, "residual")
        yield f"add_rms {width}", rows(False, shape, "residual")
        yield f"add_rms float32 stream {width}", rows(False, shape, "residual", sum_dtype=F32)
        yield f"add_ln dropout {width}", rows(True, shape, "residual", p=0.1)
        yield f"gated_rms {width}", rows(False, shape, "gate", weight_offset=1.0)
        yield f"adaptive_ln {width}", rows(True, shape, per_sample=True)
        yield f"per_row_ln {width}", rows(True, shape, "scale", "shift")
    for width in 96, 256, 384, 768, 1536:
        yield f"channels_first_ln {width}", rows(True, (32, width, 56, 56), dim=1)
    yield "odd ln 4099", rows(True, (8192, 4099))
    yield (
        "odd ln float64",
        rows(True, (8, 64, 768), "residual", "gate", dtype=F64, per_sample=True, p=0.1, round_to=F16),
    )
    yield "odd wide float64", rows(True, (64, 20000), dtype=F64)
    yield "odd many rows", rows(True, (2**31 + 5, 8))
    yield "odd width 1", rows(True, (70000, 1))
    for last in True, False:
        layout = "nhwc" if last else "nchw"
        for shape in (
            (128, 64, 56, 56),
            (128, 512, 7, 7),
            (8, 256, 16, 16),
            (2, 256, 8, 8),
            (32, 96, 16, 16),
            (16, 64, 38, 38),
        ):
            name = f"{layout} {'x'.join(map(str, shape))}"
            yield f"bn {name}", channels(shape, last)
            yield f"bn float32 {name}", channels(shape, last, dtype=F32)
            yield f"bn_relu {name}", channels(shape, last, "relu")
            yield f"bn_add_relu {name}", channels(shape, last, "relu", True)
            yield f"bn_add_gelu {name}", channels(shape, last, "gelu", True)
        yield f"bn_silu eval {layout}", channels((128, 64, 56, 56), last, "silu", training=False)
        yield f"odd bn float64 {layout}", channels((128, 3, 37, 41), last, "gelu", True, F64)
        yield f"odd bn small float64 {layout}", channels((2, 8, 4, 4), last, "relu", True, F64)
        for shape in (8, 960, 64, 64), (2, 1280, 16, 16), (2, 1280, 8, 8), (128, 128, 32, 32):
            name = f"{layout} {'x'.join(map(str, shape))}"
            yield f"gn_silu {name}", groups(shape, 32, last)
            if shape[2] in (16, 64):
                yield f"adaptive_gn_silu autocast {name}", groups(shape, 32, last, modulated=True, out_dtype=F32)
        yield f"gn_silu float32 {layout}", groups((1, 128, 16128, 1200), 32, last, dtype=F32)
        yield f"in_leaky_relu {layout}", groups((2, 320, 8, 8, 8), 320, last, "leaky_relu", running=True)
    tensors, call = channels((9, 5, 7, 7), False, "relu", training=False)
    yield "odd bn frozen", (tensors, call._replace(needs=ChannelGradients(True, False, False, True), masked=True))
    yield "odd gn 2-D", groups((32768, 2048), 32, False, None)


def plans(tensors, call):
    """The forward's plan and the backward's."""
    op, wanted = call.forward_op()
    forward = runtime_plans.plan_for(op, tensors, call.options, "triton", wanted)
    outputs = [b and torch.empty_strided(b.shape, b.strides, dtype=b.dtype, device="meta") for b in forward.outputs]
    family = call.family()
    saved = family.saved_tensors(call.saved(tensors, op.outputs(*outputs)))
    inputs = family.backward_inputs(outputs[: len(call.differentiable())], saved)
    wanted = call.backward_wanted(inputs, call.needs)
    return forward, runtime_plans.plan_for(family.backward, inputs, call.options, "triton", wanted)


def pretend(arch):
    """Let the planner take meta tensors for those of a card."""
    launch.card = lambda device: Card(arch, *simulator.CARDS[arch])
    choice.require = lambda name, device_type=None: None
    runtime_plans.build_plan.cache_clear()


def parameter_bits(compiled):
    entry = compiled.asm["ptx"].split(".entry")[1].split(")")[0]
    return [int(bits) for bits in re.findall(r"\.param \.[ufb](\d+)", entry)]


def report(step):
    start = time.perf_counter()
    compiled = step.compiled
    seconds, ptx = time.perf_counter() - start, compiled.asm["ptx"]
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    leaves = [leaf for _, leaf in launch._leaves(step.arguments) if launch._type(leaf) != "constexpr"]
    return {
        "kernel": compiled.name,
        "tile": step.tiling[:4],
        "registers": registers,
        "spilled": stack,
        "shared": compiled.metadata.shared,
        "shared_limit": launch.card(step.device).shared_memory,
        "wide_loads": len(re.findall(r"ld\.global\S*\.v(?:4\.b32|2\.b64)|cp\.async\.cg\S* .*0x10", ptx)),
        "narrow_stores": len(re.findall(r"st\.global(?:\.v2)?\.b16", ptx)),
        "wide_stores": len(re.findall(r"st\.global\S*\.v(?:4\.b32|2\.b64)", ptx)),
        "barriers": ptx.count("bar.sync"),
        "parameters": parameter_bits(compiled),
        "expected": [32 if not isinstance(x, Buffer) and launch._type(x) == "i32" else 64 for x in leaves] + [64, 64],
        "seconds": round(seconds, 2),
    }


def main(arch, pattern=""):
    pretend(int(arch))
    seen = set()
    for name, case in cases():
        for step in [step for plan in plans(*case) for step in plan.steps] if re.search(pattern, name) else []:
            found = report(step)
            if step.compiled.hash not in seen:
                seen.add(step.compiled.hash)
                print(json.dumps({"case": name} | found), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
