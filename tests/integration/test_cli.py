"""`normops bench`, `check`, `info` and `build`. No test here asserts on a speed."""

import csv
import dataclasses
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import normops
from normops.backends import build, choice
from normops.benchmark import cases, peers, timing
from normops.cli import app, parsing

QUICK = ["--device", "cpu", "--seconds", "0", "--sets", "2", "--peers", "torch"]


@pytest.fixture(autouse=True)
def contained(monkeypatch):
    monkeypatch.setattr(choice.requested, "name", None)
    monkeypatch.setattr(timing, "keep_freed_memory", lambda: None)


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, " ".join(re.sub(r"\x1b\[[\d;]*m|[│╭╮╰╯─]", " ", result.output).split())


@pytest.mark.parametrize(
    "text",
    [
        "4096x768",
        "4096,768",
        "4096X768",
        " 4096 x 768 ",
        "4096, 768",
        "(4096, 768)",
        "torch.Size([4096, 768])",
        "4096*768",
        "4_096\N{MULTIPLICATION SIGN}768",
    ],
)
def test_shapes_as_people_type_them(text):
    assert parsing.shapes([text]) == [(4096, 768)]


@pytest.mark.parametrize(
    "texts",
    [
        ["1x576,512x576"],
        ["1x576, 512 X 576,"],
        ["1x576 512x576"],
        ["[1x576, 512x576]"],
        ["1,576;512,576"],
        ["(1, 576), (512, 576)"],
        ["[[1, 576], [512, 576]]"],
        ["1,576", "512 576", "1x576"],
    ],
    ids=str,
)
def test_several_shapes(texts):
    assert parsing.shapes(texts) == [(1, 576), (512, 576)]


def test_names_as_people_type_them():
    assert parsing.choices(["BF16, fp16", "torch.float32", "bfloat16"], parsing.DTYPES, "") == [
        torch.bfloat16,
        torch.float16,
        torch.float32,
    ]
    assert parsing.choices(["LayerNorm,rms-norm", "Batch Norm"], parsing.OP_NAMES, "") == [
        "layer_norm",
        "rms_norm",
        "batch_norm",
    ]
    assert parsing.choices(["NHWC"], parsing.LAYOUTS, "") == [True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "4096x"], "'4096x' is not positive sizes"),
        (["--shape", "0x8"], "is not positive sizes"),
        (["--shape", "4,096x768"], "mixes separators"),
        (["--shape", "10000000x100000"], "GB of memory"),
        (["--op", "bn", "--shape", "1x8"], "more than one value per channel"),
        (["--op", "bn", "--shape", "8"], "needs a batch and channels"),
        (["--dtype", "int8"], "'int8' is not one of bfloat16, float16, float32, float64"),
        (["--op", "power_norm"], "is not one of layer_norm, rms_norm"),
        (["--device", "cuda:99"], "there is no cuda:99"),
        (["--backend", "fast"], "unknown back end"),
        (["--json", "/no/such/folder/results.json"], "cannot write"),
        (["-o", "~no-such-user/results.json"], "cannot write ~no-such-user"),
        (["-o", "a" * 300 + ".json"], "name too long"),
        (["--shape", "9" * 5000 + "x8"], "more elements than a tensor can"),
        (["--seconds", "inf"], "is not a time"),
        (["-o", "results.txt"], "must end in .json"),
    ],
    ids=lambda value: " ".join(value)[:40] if isinstance(value, list) else "",
)
def test_bad_options_are_refused_at_once(arguments, message):
    code, output = run("bench", *QUICK, *arguments)
    assert code == 2
    assert message in output


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels are not interpreted")
def test_the_interpreter_is_never_timed():
    code, output = run("bench", *QUICK, "--backend", "triton")
    assert code == 2
    assert "says nothing about speed" in output


def test_every_op_and_every_file(tmp_path, planned):
    files = [tmp_path / name for name in ("results.json", "results.CSV", "plot.png")]
    options = [
        "--op",
        "all",
        "--shape",
        "4x8x6x16",
        "--dtype",
        "BF16",
        "--pass",
        "all",
        "--peers",
        "normops.module,torch.nn",
    ]
    code, output = run("bench", *QUICK, *options, "--json", files[0], "-o", files[1], "--plot", files[2])
    assert code == 0
    assert all(column in output for column in ("device µs", "wall µs", "GB/s", "of floor", "peak MB", "speed-up"))
    saved = json.loads(files[0].read_text())
    assert saved["environment"]["torch"] == torch.__version__
    assert saved["environment"]["hardware"]
    ours = [row for row in saved["results"] if row["contestant"] == "normops"]
    assert {row["op"] for row in ours} == cases.OPS.keys()
    assert all(row["wall_us"] > 0 and row["peak_mb"] > 0 and row["note"] == "cpu back end" for row in ours)
    assert {backend for _, backend in planned} == {"cpu"}
    assert not [row for row in saved["results"] if re.match("fails|wrong", row["note"])]
    assert len(list(csv.DictReader(files[1].read_text().splitlines()))) == len(saved["results"])
    assert files[2].read_bytes().startswith(b"\x89PNG")


SMALL = ["bench", *QUICK, "--op", "ln", "--pass", "forward", "--shape", "4x8,6x8"]


def test_a_full_disk_loses_no_result(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    code, output = run(*SMALL, "--json", "/dev/full", "--csv", tmp_path / "other.csv")
    (spare,) = tmp_path.glob("*/full")
    assert code == 1
    assert f"cannot write /dev/full: No space left on device; the results are in {spare} instead" in output
    assert "speed-up" in output
    assert {row["shape"] for row in json.loads(spare.read_text())["results"]} == {"4x8", "6x8"}
    assert (tmp_path / "other.csv").exists()


def test_an_interrupt_keeps_the_cases_that_are_done(tmp_path, monkeypatch):
    command = sys.modules["normops.cli.bench"]
    contest = command.contest

    def interrupted(case, *rest):
        if case.shape == (6, 8):
            raise KeyboardInterrupt
        return contest(case, *rest)

    monkeypatch.setattr(command, "contest", interrupted)
    code, output = run(*SMALL, "--json", tmp_path / "out")
    assert code == 130
    assert "the first 1 of 2 cases" in output
    assert {row["shape"] for row in json.loads((tmp_path / "out").read_text())["results"]} == {"4x8"}


def test_the_version_and_a_full_standard_output():
    assert run("--version") == (0, f"normops {normops.__version__}")
    with open("/dev/full", "w") as full:
        result = subprocess.run([sys.executable, "-m", "normops", "--version"], stdout=full, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (1, b"normops: cannot write the output: No space left on device\n")


def test_a_peer_that_fails_or_is_wrong_is_a_row_that_says_so(monkeypatch, tmp_path):
    monkeypatch.setitem(peers.CONTESTANTS, "liger", lambda case: lambda x, w: x * w)
    monkeypatch.setitem(peers.CONTESTANTS, "fla", lambda case: lambda x, w: [][1])
    options = ["--op", "rms", "--shape", "4x64", "--pass", "train", "--peers", "liger,fla,quack"]
    assert run("bench", *QUICK, *options, "--json", tmp_path / "out")[0] == 0
    rows = json.loads((tmp_path / "out").read_text())["results"][2:]
    assert [row["wall_us"] for row in rows] == [None] * 3
    assert [row["note"] for row in rows[:2]] == [
        "wrong result, so not timed",
        "fails: IndexError: list index out of range",
    ]
    assert rows[2]["note"] in ("not installed", "it needs a GPU")


def test_torch_in_float16_joins_the_16_bit_cases(monkeypatch, tmp_path):
    seen, op = [], cases.OPS["rms_norm"]
    monkeypatch.setitem(
        cases.OPS, "rms_norm", dataclasses.replace(op, stock=lambda x, w: seen.append(x.dtype) or op.stock(x, w))
    )
    options = ["--op", "rms", "--shape", "4x64", "--pass", "train", "--dtype", "bf16,fp32", "--peers", "torch.float16"]
    assert run("bench", *QUICK, *options, "--json", tmp_path / "out")[0] == 0
    narrow, wide = json.loads((tmp_path / "out").read_text())["results"][2::3]
    assert (narrow["contestant"], narrow["dtype"], narrow["note"]) == ("torch.float16", "bfloat16", "")
    assert narrow["speedup"] > 0
    assert torch.float16 in seen
    assert wide["note"] == "it is for 16-bit cases"


def test_check_passes(planned, monkeypatch):
    monkeypatch.setattr(choice, "NAMES", tuple(name for name in choice.NAMES if name != "triton"))
    code, output = run("check")
    assert code == 0
    assert "All checks passed" in output
    assert "cpu" in {backend for _, backend in planned}


def test_check_passes_on_triton(planned, monkeypatch):
    """Interpreted, each op takes seconds. So this checks a norm of each family, and one that quantises."""
    names = "add_layer_norm", "batch_norm_relu", "group_norm_silu", "rms_norm_int8"
    monkeypatch.setattr(sys.modules["normops.cli.check"], "OPS", {name: cases.OPS[name] for name in names})
    code, output = run("check")
    assert code == 0
    assert "All checks passed" in output
    assert {"cpu", "triton"} <= {backend for _, backend in planned}


def test_check_fails_on_a_wrong_result(monkeypatch):
    wrong = dataclasses.replace(cases.OPS["rms_norm"], ours=lambda x, w: normops.rms_norm(x, w.shape, w, 1e-3))
    monkeypatch.setattr(sys.modules["normops.cli.check"], "OPS", {"rms_norm": wrong})
    code, output = run("check")
    assert code == 1
    assert "FAILED: cpu on cpu, rms_norm 3x37x768 float32" in output


def test_info_and_build():
    output = subprocess.check_output([sys.executable, "-m", "normops", "info"], text=True)
    assert all(word in output for word in (normops.__version__, torch.__version__, *choice.NAMES, "fast path: loaded"))
    assert torch.cuda.is_available() or "unavailable: there is no CUDA device" in output
    code, output = run("build")
    assert code == 0
    assert [Path(word).is_file() for word in output.split() if word.endswith(".so")] == [True] * (
        1 + len(build.cpu_libraries())
    )
