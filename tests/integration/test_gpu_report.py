"""bench/gpu_report.py, rehearsed at tiny sizes on the virtual GPU."""

import csv
import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import virtual_gpu

BENCH = Path(__file__).parents[2] / "bench"
# On a real GPU the report runs the GPU tests, so they must not run the report.
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not virtual_gpu.IS_ACTIVE, reason="needs ./dev test --virtual-gpu")]


def test_the_report_has_a_result_of_each_kind(tmp_path):
    command = [sys.executable, BENCH / "gpu_report.py", tmp_path, "--tiny", "--workers=1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    rows = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    assert {row["section"] for row in rows} == {"tests", "check", "standard", "model"}
    assert [row["backends"] for row in rows if row["section"] == "check"] == [["triton"]]
    with (tmp_path / "norms.csv").open() as file:
        timed = {row["contestant"]: row for row in csv.DictReader(file)}
    assert list(timed) == ["normops", "torch", "torch.float16"]
    assert timed["normops"]["note"] == "triton back end"
    assert all(float(row["device_us"]) > 0 and float(row["wall_us"]) > 0 for row in timed.values())
    summary = (tmp_path / "summary.md").read_text()
    assert summary in result.stdout
    for expected in "hardware virtual GPU", "1 passed", "| torch.float16 | 1 |", "| tiny |":
        assert expected in summary


def test_the_pool_survives_an_exception_a_crash_and_a_timeout(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    from pool import Task, run_tasks

    make_rows = functools.partial(list, [{"value": 1}])
    tasks = [
        Task("raises", functools.partial(int, "x")),
        Task("prepared before the crash", make_rows, measure=list),
        Task("crashes", functools.partial(os._exit, 1)),
    ]
    written = {}

    def write_rows(task, rows):
        written[task.name] = rows

    run_tasks(tasks, write_rows, worker_count=1, timeout=600)
    assert written["raises"][0]["failure"].startswith("ValueError: invalid literal")
    assert written["crashes"][0]["failure"].startswith("BrokenProcessPool")
    assert written["prepared before the crash"] == [{"value": 1}]

    run_tasks([Task("hangs", functools.partial(time.sleep, 600)), Task("late", make_rows)], write_rows, 1, timeout=1)
    assert written["hangs"][0]["failure"].startswith("TimeoutError")
    assert written["late"] == [{"failure": "not run within the timeout of 1 s"}]
