"""With no GPU: the machine code that Triton and nvcc compile for real devices."""

import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
from kernel_cases import find_kernel_names

from normops.backends import build, cuda, native

SUPPORT = Path(__file__).parents[1] / "support"
COMPILING = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
# For each architecture, patterns for the cases of offline.py. sm_90 gets every kernel, option and kind of tiling, and
# the others the commonest calls. --exhaustive compiles every case for each.
COMMON = ["ln (128|4096|131072)", "add_rms 4096", "bn nchw 128x64x56x56", "bn_add_relu nhwc 128x64x56x56"]
PATTERNS = {
    90: [
        "ln (80|768|3584|4096|8192|12288|16384|131072)|rms (64|4096|12288)",
        "(ln float32|llama|add_ln|add_ln dropout|add_rms float32 stream|gated_rms|adaptive_ln|per_row_ln) 4096",
        "(rms float32|per_row_ln) 128|(ln float16 autocast|add_rms|adaptive_ln) 768|(add_ln dropout|gated_rms) 32768",
        "channels_first_ln (256|1536)",
        "(bn|bn_add_gelu) n... 128x64x56x56|bn_add_relu n... (128x512x7x7|8x256x16x16)|bn_silu eval nhwc",
        "bn float32 nhwc 128x64x56x56|bn_relu nchw 16x64x38x38",
        "gn_silu (nhwc 8x960x64x64|nchw 2x1280x16x16|nhwc 2x1280x8x8|float32 nchw)|in_leaky_relu nhwc",
        "adaptive_gn_silu autocast (nchw 8x960x64x64|nhwc 2x1280x16x16)",
        "odd (many rows|width 1|wide float64|bn frozen|gn 2-D)",
    ],
    80: [*COMMON, "gn_silu nchw 2x1280x16x16"],
    100: [*COMMON, "gn_silu nhwc 2x1280x16x16"],
    86: ["(ln float32|add_rms float32 stream) (4096|16384)"],  # it has the least shared memory
}
SMALL = ("add_partials", "instance_running_stats")  # besides the merges, the kernels that stream no large tensor


def output_of(*arguments):
    result = subprocess.run([sys.executable, *arguments], env=COMPILING, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout.splitlines()


@pytest.mark.parametrize("arch", PATTERNS, ids="sm_{}".format)
def test_triton_kernels_compile_with_wide_loads_and_no_spills(arch, request):
    pattern = "" if request.config.getoption("exhaustive") else f"^({'|'.join(PATTERNS[arch])})$"
    kernels = [json.loads(line) for line in output_of(SUPPORT / "offline.py", str(arch), pattern)]
    kernel_names = {kernel["kernel"] for kernel in kernels}
    assert kernel_names >= (find_kernel_names() if arch == 90 else {"row_forward", "row_backward"})
    problems = []
    for kernel in kernels:
        assert kernel["parameters"] == kernel["expected"], "the launch convention has changed"
        assert kernel["shared"] <= kernel["shared_limit"]
        rows, cols, warps, _ = kernel["tile"]
        streams = "merge" not in kernel["kernel"] and kernel["kernel"] not in SMALL and rows * cols >= 256 * warps
        stores = kernel["kernel"].endswith("ward")
        if not kernel["case"].startswith("odd"):
            if kernel["spilled"] or (streams and not (kernel["wide_loads"] and (kernel["wide_stores"] or not stores))):
                problems.append(kernel)
    assert not problems


@pytest.fixture
def portable(monkeypatch):
    """The CUDA library, as nvcc builds it with no card in sight."""
    try:
        build.compiler(build.CUDA)
    except build.BuildError as reason:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(reason))
    with monkeypatch.context() as patch:
        patch.setattr(build, "_cards", list)
        return build.find(build.CUDA) or build.build(build.CUDA)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a machine whose driver cannot run the library")
def test_the_cuda_back_end_asks_the_driver(portable, monkeypatch):
    """With no driver at all, the CUDA runtime answers as it does to one that is older than nvcc."""
    monkeypatch.setattr(cuda, "unsupported", lambda: None)
    monkeypatch.setattr(native, "_load", lambda part: ctypes.CDLL(portable))
    assert f"{portable} (CUDA driver version is insufficient" in cuda.unavailable()


def test_nvcc_builds_the_cuda_kernels_with_wide_loads_and_no_spills(portable, tmp_path):
    tools = Path(build.compiler(build.CUDA)).resolve().parent
    dump = shutil.which("cuobjdump", path=tools) or triton.knobs.nvidia.cuobjdump.path
    usage = subprocess.check_output([dump, "-res-usage", portable], text=True)
    known = subprocess.check_output([tools / "nvcc", "--list-gpu-code"], text=True).split()
    assert set(re.findall(r"arch = (sm_\d+)", usage)) >= {"sm_80", "sm_90", "sm_100"} & set(known)
    assert set(re.findall(r"STACK:(\d+)", usage)) == {"0"}
    subprocess.run(
        [tools / "nvcc", "-ptx", "-std=c++17", "-arch=sm_90", build.SOURCES / "cuda" / "rows.cu"],
        cwd=tmp_path,
        check=True,
    )
    entries = (tmp_path / "rows.ptx").read_text().split(".entry")[1:]
    packed = [entry for entry in entries if re.match(r" \w*(forward|backward)I\w*Li[248]E", entry)]
    assert len(packed) == 10
    assert all(re.search(r"ld\.global\S*\.(v4\.[ufb]32|v2\.[ufb]64)", entry) for entry in packed)
