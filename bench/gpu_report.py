"""Check, test and time normops on a GPU, and summarise the results in Markdown.

    python bench/gpu_report.py DIRECTORY [--only PATTERN] [--seed N] [--compiled-models] [--tiny]

DIRECTORY gets results.jsonl, which grows as each task ends, and at the end norms.csv, models.csv and summary.md.
The exit code is 1 if a task failed or normops gave a wrong result. A peer's failure is only reported.
"""

import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import filelock
import models
import norms
import torch
import typer
from gpu_summary import find_failures, format_summary
from pool import Task, run_tasks

from normops.backends import choice
from normops.benchmark import peers, results
from normops.benchmark.cases import OPS, PLAIN, Case
from normops.benchmark.contest import Row, check_case, time_case
from normops.cli import machine
from normops.cli.check import DTYPES, check_op

ROOT = Path(__file__).resolve().parents[1]
TINY_TEST = "tests/kernels/test_gpu_launch.py::test_a_new_thread_replays_a_call"
COMPILED_MODELS = ["resnet50-channels-last", "qwen3-train", "vit-b"]
MODEL_BYTES = 15 * 2**30  # the most that one model's step allocates
CASE_SECONDS, MODEL_SECONDS = 0.02, 1.0  # the least time spent on timing an implementation, and a model


def get_standard_cases() -> Iterator[Case]:
    """The plain norms and the commonest fusions at every size, and each other op at two."""
    yield from norms.grid(["layer_norm", "rms_norm"], norms.ROWS, [])
    training_grid = functools.partial(norms.grid, passes=["train"])
    yield from training_grid(["batch_norm"], [], norms.IMAGES)
    yield from training_grid(["add_rms_norm"], norms.FUSED_ROWS, [])
    chains = training_grid(["batch_norm_relu", "batch_norm_add_relu"], [], norms.FUSED_IMAGES)
    yield from (case for case in chains if case.channels_last)
    yield from training_grid(["group_norm_silu"], [], [*norms.UNET_IMAGES, *norms.VAE_IMAGES, *norms.VOLUMES])
    yield from training_grid(list(OPS), norms.FUSED_ROWS[::2], [norms.IMAGES[2]])


def get_random_cases(seed: int) -> list[Case]:
    """Training cases of `norms.py fresh`: eight of each plain norm, and one of each fused op."""
    cases = dict.fromkeys(case for case in norms.fresh(seed) if case.training or case.quantizes)
    return [*(case for case in cases if case.op in PLAIN), *{c.op: c for c in cases if c.op not in PLAIN}.values()]


def run_check(op: str, dtypes: Sequence[torch.dtype], backend_names: Sequence[str]) -> list[Row]:
    """`normops check`, for one op on the GPU."""
    backends = [name for name in backend_names if not choice.unavailable(name, norms.DEVICE)]
    checked = [check_op(op, dtype, norms.DEVICE, backends) for dtype in dtypes]
    messages = [message for result in checked for each in result.failures.values() for message in each]
    return [{"failure": message} for message in messages] or [{"backends": backends}]


def run_tests(arguments: list[str], log_path: Path) -> list[Row]:
    with log_path.open("w") as log:
        command = [sys.executable, "-m", "pytest", "-q", "-m", "not downloads", *arguments]
        exit_code = subprocess.run(command, cwd=ROOT, stdout=log, stderr=subprocess.STDOUT).returncode
    last_line = log_path.read_text().strip().rpartition("\n")[2]
    return [{"failure": f"{last_line}; see {log_path.name}"} if exit_code else {"outcome": last_line}]


def make_tiny_workload() -> models.Workload:
    return models.Workload(torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.LayerNorm(64)), (torch.randn(2, 8),))


def prepare_model(name: str, compiled: bool, tiny: bool) -> models.PreparedModel:
    with norms.DEVICE:  # initialising a billion weights takes a CPU core many seconds
        workload = make_tiny_workload() if tiny else models.WORKLOADS[name]()
    return models.prepare_model(name, workload, compiled)


def make_tasks(directory: Path, seed: int, compiled_models: bool, tiny: bool) -> Iterator[Task]:
    """A task's name starts with its section of the report."""
    test_arguments = [TINY_TEST] if tiny else ["--numprocesses=4", *map(str, ROOT.glob("tests/*/test_gpu*.py"))]
    yield Task("tests test_gpu*.py", functools.partial(run_tests, test_arguments, directory / "tests.log"))
    suites = {"standard": list(get_standard_cases()), "random": get_random_cases(seed)}
    names = ["normops", "torch", *peers.default(norms.DEVICE)]
    if tiny:
        suites, names = {"standard": [Case("rms_norm", (2, 64), torch.bfloat16, device=norms.DEVICE)]}, names[:3]
    measure_case = functools.partial(time_case, budget=CASE_SECONDS, count=1 if tiny else None)
    for suite, cases in suites.items():
        for case in dict.fromkeys(cases):
            yield Task(f"{suite} {case}", functools.partial(check_case, case, names), measure_case)
    measure_model = functools.partial(models.time_model, seconds=0 if tiny else MODEL_SECONDS)
    sections = {"compiled": COMPILED_MODELS * compiled_models, "model": ["tiny"] if tiny else list(models.WORKLOADS)}
    for section, model_names in sections.items():
        for name in model_names:
            prepare = functools.partial(prepare_model, name, section == "compiled", tiny)
            yield Task(f"{section} {name}", prepare, measure_model, needs_large_memory=True)
    if tiny:
        yield Task("check rms_norm", functools.partial(run_check, "rms_norm", [torch.bfloat16], ["triton"]))
    else:
        yield from (Task(f"check {op}", functools.partial(run_check, op, DTYPES, choice.NAMES)) for op in OPS)


def initialize_worker(lock_path: Path) -> None:
    """Make Triton's and Inductor's autotuners take turns, so that parallel workers do not distort the peers' tuning."""
    import triton.testing
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    lock = filelock.FileLock(lock_path)
    do_bench, benchmark_all_configs = triton.testing.do_bench, CachingAutotuner.benchmark_all_configs

    def run_do_bench(function: Any, *arguments: Any, **options: Any) -> Any:
        function()  # compiles outside the lock
        with lock:
            return do_bench(function, *arguments, **options | {"warmup": 2, "rep": 8})

    def run_all_configs(*arguments: Any, **options: Any) -> Any:
        with lock:
            return benchmark_all_configs(*arguments, **options)

    triton.testing.do_bench = run_do_bench
    CachingAutotuner.benchmark_all_configs = run_all_configs  # type: ignore[method-assign]
    # A worker keeps the compiled functions of all its cases, and many of those share their code object.
    torch.compiler.config.recompile_limit = torch.compiler.config.accumulated_recompile_limit


def main(
    directory: Annotated[Path, typer.Argument(file_okay=False, help="Where the results are written.")],
    only: Annotated[str, typer.Option(help='A regular expression for tasks, such as "^standard rms_norm".')] = "",
    seed: Annotated[int, typer.Option(help="The seed of the random shapes.")] = 0,
    workers: Annotated[int, typer.Option(min=1, help="Processes that compile.")] = min(16, os.cpu_count() or 1),
    timeout: Annotated[float, typer.Option(min=1, help="Seconds after which no task runs.")] = 570,
    compiled_models: Annotated[bool, typer.Option(help="Also time three models under torch.compile.")] = False,
    tiny: Annotated[bool, typer.Option(help="Run one tiny task of each kind, to test this script.")] = False,
) -> None:
    """Run `normops check`, the GPU tests, every benchmark op beside the installed peers, and the whole models."""
    if not norms.GPU:
        raise typer.BadParameter("torch sees no CUDA device")
    directory, start = directory.resolve(), time.monotonic()
    tasks = [task for task in make_tasks(directory, seed, compiled_models, tiny) if re.search(only, task.name)]
    if not tasks:
        raise typer.BadParameter("no task has a match", param_hint="--only")
    if (results_path := directory / "results.jsonl").exists():
        raise typer.BadParameter(f"{results_path} exists, and would be overwritten", param_hint="DIRECTORY")
    directory.mkdir(parents=True, exist_ok=True)
    environment = machine.environment(norms.DEVICE) | {"seed": seed}
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")  # the workers fill the cores
    all_rows: list[Row] = []

    def write_rows(task: Task, rows: list[Row]) -> None:
        section, _, name = task.name.partition(" ")
        all_rows.extend(rows := [{"section": section, "task": name} | row for row in rows])
        with results_path.open("a") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
        print(f"{time.monotonic() - start:4.0f} s  {task.name}", *find_failures(rows), flush=True)

    with tempfile.TemporaryDirectory() as lock_directory:
        initializer = functools.partial(initialize_worker, Path(lock_directory) / "autotune.lock")
        large_worker_count = max(1, machine.free_memory(norms.DEVICE) // MODEL_BYTES)
        run_tasks(tasks, write_rows, workers, timeout, large_worker_count, initializer)
    for file_name, field in ("norms.csv", "contestant"), ("models.csv", "variant"):
        if rows := [{key: row[key] for key in row if key != "task"} for row in all_rows if field in row]:
            results.write_csv(directory / file_name, rows, environment)
    summary = format_summary(all_rows, environment)
    (directory / "summary.md").write_text(summary, encoding="utf-8")
    print(f"\n{summary}")
    raise typer.Exit(1 if find_failures(all_rows) else 0)


if __name__ == "__main__":
    typer.run(main)
