"""Which back end and which library serve each card, on machines that are made up: old, mixed, or not NVIDIA's."""

import contextlib
import functools
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from typer.testing import CliRunner

import normops
from normops.backends import build, choice, cuda, native
from normops.backends.triton import launch, support
from normops.cli import app, machine

REAL_LOAD = native._load
KNOWN = (75, 80, 86, 90, 100)  # the architectures of the stand-in for nvcc
NVCC = f"""#!/bin/sh
[ "$1" = --list-gpu-code ] && exec echo {" ".join(f"sm_{arch}" for arch in KNOWN)}
echo "$@" >> "$0.calls"
while [ "$1" != -o ]; do shift; done
touch "$2"
"""


class Machine:
    """Cards, a driver and an nvcc. Everything of normops' own is real, but for the CUDA library's two answers."""

    def __init__(self, folder):
        self.cards, self.current, self.driver_error = [], 0, None
        self.nvcc = folder / "bin" / "nvcc"
        self.nvcc.parent.mkdir()
        self.nvcc.write_text(NVCC)
        self.nvcc.chmod(0o755)

    def builds(self):
        """The targets of each run of nvcc."""
        calls = self.nvcc.with_suffix(".calls")
        lines = calls.read_text().splitlines() if calls.exists() else []
        return [sorted(word.rpartition("code=")[2] for word in line.split()[:-1] if "=arch" in word) for line in lines]

    def capability(self, device):
        return divmod(self.cards[getattr(device, "index", device)], 10)

    @contextlib.contextmanager
    def on_device(self, device):
        self.current = device.index
        yield

    def load(self, part):
        if part != build.CUDA:
            return REAL_LOAD(part)
        try:
            path = native._path(part)
        except build.BuildError as error:
            return str(error)
        return SimpleNamespace(
            _name=str(path),
            normops_cuda_check_driver=lambda: self.driver_error,
            normops_cuda_check_device=lambda index: None if self.cards[index] in KNOWN else b"no kernel image",
        )

    def serving(self):
        return [choice.choose(None, torch.device("cuda", index)) for index in range(len(self.cards))]


@pytest.fixture
def made_up(monkeypatch, tmp_path):
    here, on_the_cpu = Machine(tmp_path), build.cpu_library("row", torch.float32)
    for library in build.HOST, on_the_cpu:
        (tmp_path / build.file_name(library)).symlink_to(native.library(library)._name)
    monkeypatch.setattr(build, "cpu_libraries", lambda: [on_the_cpu])
    monkeypatch.setenv("NORMOPS_CACHE", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(here.cards))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(here.cards))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: here.current)
    monkeypatch.setattr(torch.cuda, "get_device_capability", here.capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a card")
    monkeypatch.setattr(cuda, "on_device", here.on_device)
    monkeypatch.setattr(native, "_load", here.load)
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(support, "triton", mock.Mock())
    monkeypatch.setattr(choice.planner("triton"), "device_types", support.device_types)  # as without the simulator
    monkeypatch.setattr(choice.planner("triton"), "unavailable", support.unavailable)
    for name in "unavailable", "default":  # with caches of their own
        monkeypatch.setattr(choice, name, functools.cache(getattr(choice, name).__wrapped__))
    yield here
    choice.without_kernels.clear()


def without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "normops.backends.triton.plans", None)


def without_nvcc(made_up, monkeypatch):
    made_up.nvcc.unlink()
    monkeypatch.setenv("PATH", "")


def run(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    return result.exit_code, " ".join(result.output.replace("│", " ").split())


@pytest.mark.parametrize("cards", [[75], [80], [86], [89], [90], [100], [120], [86, 90]], ids=str)
def test_a_library_built_with_no_card_is_found_on_any(made_up, cards):
    library = build.build(build.CUDA)
    assert made_up.builds() == [["compute_75", "sm_100", "sm_80", "sm_90"]]
    made_up.cards = cards
    assert native.library(build.CUDA)._name == str(library)
    assert len(made_up.builds()) == 1


def test_a_library_built_for_a_card_is_used_wherever_it_runs(made_up):
    made_up.cards = [80]
    library = build.build(build.CUDA)
    for cards, found in ([86], library), ([80, 89], library), ([75], None), ([90], None), ([80, 90], None), ([], None):
        made_up.cards = cards
        assert build.find(build.CUDA) == found


def test_machine_code_is_preferred_to_ptx(made_up):
    build.build(build.CUDA)
    made_up.cards = [75]
    assert build.build(build.CUDA) == build.find(build.CUDA)
    assert made_up.builds()[1] == ["sm_75"]


def test_nvcc_is_asked_only_for_what_it_knows(made_up):
    made_up.cards = [61, 86, 120]
    build.build(build.CUDA)
    assert made_up.builds() == [["compute_100", "sm_86"]]


def test_a_card_below_sm_70_moves_on(made_up, capsys):
    made_up.cards = [61]
    assert made_up.serving() == ["reference"]
    message = capsys.readouterr().err
    assert "need sm_70 or newer, and cuda:0 is sm_61" in message
    assert "cannot compile for sm_61" in message
    with pytest.raises(RuntimeError, match="the triton back end is unavailable"), normops.use_backend("triton"):
        pass


def test_a_card_below_sm_70_gets_the_cuda_kernels_from_an_older_nvcc(made_up, monkeypatch):
    made_up.nvcc.write_text(NVCC.replace("sm_75", "sm_61"))
    monkeypatch.setattr(sys.modules[__name__], "KNOWN", (61, 86))
    made_up.cards = [86, 61]
    assert made_up.serving() == ["triton", "cuda"]


def test_each_of_mixed_cards_gets_its_own_back_end(made_up):
    made_up.cards = [61, 86]
    assert made_up.serving() == ["reference", "triton"]
    with pytest.raises(RuntimeError, match=r"triton back end cannot serve a tensor on cuda:0.*sm_61"):
        choice.choose("triton", torch.device("cuda", 0))
    output = run("info")[1]
    assert "cuda:0 a card reference" in output
    assert "cuda:1 a card triton" in output
    assert "available, but the kernels need sm_70" in output
    assert "does not run on cuda:0 (no kernel image)" in machine.refusals("cuda")[0]


def test_a_call_goes_by_its_own_card(made_up, monkeypatch):
    monkeypatch.setattr(choice, "default", lambda device: ["reference", "triton"][device.index])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # or FakeTensorMode would start CUDA
    with (
        FakeTensorMode(),
        mock.patch.object(normops.runtime.autograd.Norm, "apply", return_value=torch.ones(1)) as kernel,
    ):
        for index in 0, 1:
            normops.batch_norm(torch.empty(4, 8, device=f"cuda:{index}"), None, None, training=True)
            assert kernel.call_count == index


def test_a_library_for_some_of_the_cards_serves_those_with_no_nvcc(made_up, monkeypatch):
    build.build(build.CUDA)
    without_triton(monkeypatch)
    without_nvcc(made_up, monkeypatch)
    made_up.cards = [61, 86]
    assert made_up.serving() == ["reference", "cuda"]


def test_a_driver_older_than_nvcc_moves_on(made_up, monkeypatch):
    without_triton(monkeypatch)
    made_up.cards, made_up.driver_error = [86], b"the driver is too old"
    assert made_up.serving() == ["reference"]
    assert "cuda - unavailable: the driver refuses" in run("info")[1]


def test_rocm_moves_on_and_never_runs_nvcc(made_up, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    made_up.cards = [90]
    assert made_up.serving() == ["reference"]
    assert run("build") == (0, " ".join(str(build.find(library)) for library in [build.HOST, *build.cpu_libraries()]))
    assert "cuda - unavailable: the kernels are for NVIDIA GPUs only" in run("info")[1]
    assert made_up.builds() == []


@pytest.mark.parametrize(("cards", "builds"), [([86], []), ([61, 86], [["sm_86"]]), ([61], [])], ids=str)
def test_build_adds_the_fallback_when_a_card_needs_it(made_up, cards, builds):
    made_up.cards = cards
    assert run("build")[0] == 0
    assert made_up.builds() == builds


def test_build_fails_without_nvcc_only_if_the_fallback_was_asked_for(made_up, monkeypatch):
    made_up.cards = [61]
    without_nvcc(made_up, monkeypatch)
    assert [run("build")[0], run("build", "--cuda")[0]] == [0, 1]


def test_check_leaves_out_a_back_end_on_the_cards_that_it_does_not_serve(made_up, monkeypatch):
    made_up.cards, checked, check = [61, 86], {}, sys.modules["normops.cli.check"]

    def no_errors(case, backends):
        checked[str(case.device)] = backends
        return [(name, [0.0]) for name in ("torch", *backends)]

    monkeypatch.setattr(check, "_errors", no_errors)
    code, output = run("check")
    assert checked == {"cpu": ["cpu", "reference"], "cuda:0": ["reference"], "cuda:1": ["triton", "cuda", "reference"]}
    assert code == 0
    assert "not checked: triton, since the kernels need sm_70 or newer, and cuda:0 is sm_61" in output
