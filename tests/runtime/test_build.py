"""The build's locking and caching, with a stand-in for the slow compiler. Every other test runs on the real one."""

import functools
import io
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from torch.testing import assert_close
from typer.testing import CliRunner

import normops
from normops.backends import build, choice, native
from normops.cli import app

ROOT = Path(__file__).parents[2]
ROWS = build.cpu_library("row", torch.float32)
COMPILER = """#!/bin/sh
here=$(dirname "$0")
case "$*" in *" -c "*) step=compile ;; *) step=link ;; esac
echo $step >> "$here/calls"
. "$here/behaviour"
while [ "$1" != -o ]; do shift; done
echo whole > "$2"
"""


class StandIn:
    """A compiler that records its calls, runs a line of shell that the test gives it, and then writes its output."""

    def __init__(self, folder):
        self.folder, self.path = folder, folder / "c++"
        folder.mkdir()
        self.path.write_text(COMPILER)
        self.path.chmod(0o755)
        self.does("")

    def does(self, script):
        (self.folder / "behaviour").write_text(script)
        (self.folder / "calls").write_text("")

    def calls(self):
        return (self.folder / "calls").read_text().split()

    def hangs(self):
        """As a real driver does, it starts another program and waits for it."""
        self.does('sleep 60 & echo $$ $! > "$here/starting"; mv "$here/starting" "$here/pids"; wait')

    def hung_processes(self):
        deadline = time.monotonic() + 100
        while not (self.folder / "pids").exists():
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return [psutil.Process(int(pid)) for pid in (self.folder / "pids").read_text().split()]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    for library in build.HOST, ROWS:
        native.library(library)  # the real ones, from the real cache
    monkeypatch.setenv("NORMOPS_CACHE", str(tmp_path / "the cache"))
    return tmp_path / "the cache"


@pytest.fixture
def compiler(cache, tmp_path, monkeypatch):
    stand_in = StandIn(tmp_path / "a compiler")
    monkeypatch.setenv("CXX", str(stand_in.path))
    return stand_in


@pytest.fixture
def nothing_loaded(monkeypatch, planned, cache):
    """As in a new process, but for the fast path."""
    monkeypatch.setattr(native, "_loaded", {build.HOST: native.library(build.HOST)})
    monkeypatch.setattr(
        choice, "_warn_of_missing_kernels", functools.cache(choice._warn_of_missing_kernels.__wrapped__)
    )
    yield
    choice.without_kernels.clear()


def test_eight_builders_build_once(compiler, capsys):
    compiler.does("sleep 0.3")
    with ThreadPoolExecutor(8) as pool:
        paths = set(pool.map(build.build, [build.HOST] * 8))
    assert compiler.calls() == ["compile", "compile", "link"]
    assert paths == {build.find(build.HOST)}
    messages = capsys.readouterr().err
    assert messages.count("normops: building host, once") == 1
    assert "waiting while another process builds host" in messages


@pytest.mark.parametrize("jobs", [1, 3])
def test_compilers_run_side_by_side_up_to_a_limit(compiler, monkeypatch, jobs):
    monkeypatch.setenv("MAX_JOBS", str(jobs))
    (compiler.folder / "running").mkdir()
    compiler.does('cd "$here"; touch running/$$; sleep 0.3; ls running | wc -l >> counts; rm running/$$')
    assert all(map(Path.exists, build.build_all([build.HOST, ROWS]).values()))
    assert max(map(int, (compiler.folder / "counts").read_text().split())) == jobs


def test_a_terminal_sees_the_steps(compiler, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    build.build(build.HOST)
    assert "2 of 3 steps done" in terminal.getvalue()
    assert "host is ready" in terminal.getvalue()


def test_a_killed_build_does_not_hang_the_next(compiler, cache, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "1")
    compiler.hangs()
    job = subprocess.Popen([sys.executable, "-c", "from normops.backends import build; build.build('host')"])
    orphans = compiler.hung_processes()
    job.kill()
    job.wait()
    try:
        compiler.does("")
        assert build.build(build.HOST).read_bytes().startswith(b"whole")
        assert not [path for path in cache.iterdir() if path.is_dir()]
    finally:
        for process in orphans:
            process.kill()


def test_an_interrupt_ends_the_compilers_and_is_not_remembered(compiler, cache, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "1")
    compiler.hangs()
    started = []

    def interrupt():  # Python alone gets the signal, and the compiler does not
        started.extend(compiler.hung_processes())
        os.kill(os.getpid(), signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            build.build(build.HOST)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert all(process.status() == "zombie" for process in psutil.wait_procs(started, timeout=2)[1])
    assert [path.suffix for path in cache.iterdir() if path.suffix != ".lock"] == []
    compiler.does("")
    assert build.build(build.HOST).exists()


def test_a_failure_is_remembered_until_the_compiler_changes(compiler):
    compiler.does("echo the cause; exit 1")
    for message in "the build failed", "its last build failed":
        with pytest.raises(build.BuildError, match=f"{message}.*its log is") as failure:
            build.build(build.HOST)
        assert "the cause\n" in Path(str(failure.value).partition("its log is ")[2]).read_text()
        compiler.does("")
    assert (compiler.calls(), build.find(build.HOST)) == ([], None)
    os.utime(compiler.path, (0, 0))
    assert build.build(build.HOST) == build.find(build.HOST)
    assert not list(build.cache_folder().glob("*.log"))


def test_the_build_command_tries_again_and_builds_everything(compiler):
    compiler.does("exit 1")
    assert CliRunner().invoke(app, ["build"]).exit_code == 1
    assert "cpu-row-float32 failed to build" in CliRunner().invoke(app, ["info"]).output
    compiler.does("")
    assert CliRunner().invoke(app, ["build"]).exit_code == 0
    expected = [build.cpu_library(family, dtype) for family in ("row", "channel", "group") for dtype in choice.FLOATS]
    assert all(map(build.find, [build.HOST, *expected]))


@pytest.mark.parametrize("trouble", ["kill -9 $$", "echo 'error: No space left on device'; exit 1"])
def test_a_failure_that_may_pass_is_not_remembered(compiler, trouble):
    compiler.does(trouble)
    with pytest.raises(build.BuildError, match="the build failed"):
        build.build(build.HOST)
    compiler.does("")
    assert build.build(build.HOST).exists()


@pytest.mark.parametrize("damage", [lambda good: good[:-1], lambda good: b"", lambda good: b"\0" + good[1:]])
def test_a_damaged_library_is_rebuilt(compiler, damage):
    library = build.build(ROWS)
    good = library.read_bytes()
    library.write_bytes(damage(good))
    assert build.find(ROWS) is None
    assert native._path(ROWS).read_bytes() == good


def test_kernels_that_fail_to_build_are_replaced_by_torch(compiler, nothing_loaded, planned, capsys):
    compiler.does("exit 1")
    x = torch.randn(4, 8, requires_grad=True)
    for name in "LayerNorm", "RMSNorm", "BatchNorm1d":
        ours, stock = (getattr(library, name)(8)(x) for library in (normops, torch.nn))
        assert_close(*([y, torch.autograd.grad(y.sin().sum(), x)] for y in (ours, stock)))
    assert not planned
    assert capsys.readouterr().err.count("torch's own operators stand in for cpu-row-float32 (the build failed") == 1
    with pytest.raises(RuntimeError, match="cpu back end is unavailable: the build failed"), normops.use_backend("cpu"):
        normops.layer_norm(x, 8)


@pytest.mark.parametrize("failure", ["build", "import"])
def test_a_fast_path_that_fails_warns_once_and_results_stay_correct(monkeypatch, planned, capsys, failure):
    cpu_library = native.library(ROWS)  # it is no Python module, so importing it fails
    monkeypatch.setitem(native._loaded, build.HOST, "the build failed" if failure == "build" else cpu_library)
    monkeypatch.setattr(native, "extension", functools.cache(native.extension.__wrapped__))
    x = torch.randn(4, 8, requires_grad=True)
    for _ in range(2):
        outputs = normops.rms_norm(x, [8]), torch.rms_norm(x, [8])
        assert_close(*([y, torch.autograd.grad(y.sin().sum(), x)] for y in outputs))
    assert set(planned) == {("row_forward", "cpu"), ("row_backward", "cpu")}
    assert capsys.readouterr().err.count("without the C++ fast path") == 1


def test_a_call_builds_only_its_own_kernels_and_a_gpu_call_none(compiler, nothing_loaded, monkeypatch):
    compiler.does("exit 1")
    with monkeypatch.context() as patch:
        patch.setattr(choice, "default", lambda device: "triton")
        assert choice.choose(None, torch.device("cuda", 0), "row", torch.float32) == "triton"
    assert choice.unavailable.__wrapped__("cpu") is None
    assert compiler.calls() == []
    normops.rms_norm(torch.ones(2, 8, dtype=torch.bfloat16), 8)
    assert set(native._loaded) == {build.HOST, "cpu-row-bfloat16"}


def test_an_unwritable_cache_says_so(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NORMOPS_CACHE", str(tmp_path / "file" / "below"))
    with pytest.raises(build.BuildError, match="set NORMOPS_CACHE to a writable folder"):
        build.build(build.HOST)


def test_a_built_library_needs_no_compiler_and_no_writing(cache):
    cache.mkdir()
    for library in build.HOST, ROWS:
        (cache / build.file_name(library)).symlink_to(native.library(library)._name)
    program = "import torch, normops; print(normops.rms_norm(torch.ones(2, 3, requires_grad=True), [3]).grad_fn.name())"
    environment = os.environ | {"PATH": ""}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("RowNormBackward\n", "")
    assert len(list(cache.iterdir())) == 2


def test_paths_may_have_spaces(cache, tmp_path, monkeypatch):
    """The real compiler, on a small source that includes a header of torch's and calls into its library."""
    (tmp_path / "site packages").symlink_to(build._TORCH)
    source = tmp_path / "my sources" / "eager" / "small.cpp"
    source.parent.mkdir(parents=True)
    source.write_text(
        '#include <torch/csrc/stable/c/shim.h>\nextern "C" [[gnu::visibility("default")]] int threads() '
        "{ uint32_t count; torch_get_num_threads(&count); return count; }"
    )
    monkeypatch.setattr(build, "_TORCH", tmp_path / "site packages")
    monkeypatch.setattr(build, "SOURCES", source.parents[1])
    monkeypatch.setattr(build, "file_name", build.file_name.__wrapped__)
    assert native._open(build.HOST).threads() == torch.get_num_threads()


def test_another_torch_or_processor_gets_its_own_library(monkeypatch):
    names = {build.file_name.__wrapped__(ROWS)}
    monkeypatch.setattr(torch, "__version__", "9.9.9")
    for capability in "AVX2", "AVX512", "DEFAULT":
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda capability=capability: capability)
        names.add(build.file_name.__wrapped__(ROWS))
    assert len(names) == 4


def test_an_edit_renames_only_the_libraries_that_depend_on_it(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "csrc"))
    channels = build.cpu_library("channel", torch.float32)
    libraries = [build.HOST, ROWS, channels, build.CUDA]
    for file, expected in {
        "eager/key.h": [build.HOST],
        "cpu/row_backward.cpp": [ROWS],
        "cpu/channel_forward.cpp": [channels],
        "cpu/simd.h": [ROWS, channels],
        "row_fields.h": [ROWS, channels, build.CUDA],
    }.items():
        before = set(map(build.file_name.__wrapped__, libraries))
        (build.SOURCES / file).write_text((build.SOURCES / file).read_text() + "\n")
        assert [library for library in libraries if build.file_name.__wrapped__(library) not in before] == expected


def test_the_wheel_is_pure_and_carries_the_sources(tmp_path):
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]  # by way of the sdist
    subprocess.run(command, env=os.environ | {"PATH": ""}, check=True, capture_output=True, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    expected = [path.relative_to(ROOT) for path in (ROOT / "normops").rglob("*.py")] + [Path("normops/py.typed")]
    expected += ["normops" / path.relative_to(ROOT) for path in (ROOT / "csrc").rglob("*.*")]
    assert set(map(str, expected)) <= set(zipfile.ZipFile(wheel).namelist())
