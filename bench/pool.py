"""Compile benchmarks in parallel processes, and then time them one at a time on an otherwise idle GPU.

A task is prepared and timed in the same worker process, which keeps what it compiled. A task that raises, crashes its
process or exceeds its timeout becomes a row with a `failure` field, and the other tasks still run.
"""

import concurrent.futures
import contextlib
import multiprocessing
import os
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import psutil
import torch

from normops.benchmark.contest import Row


class Task(NamedTuple):
    """`prepare` and `measure` run in a worker, so they must be picklable."""

    name: str
    prepare: Callable[[], Any]  # runs beside other tasks. With no `measure`, it returns the rows
    measure: Callable[[Any], list[Row]] | None = None  # runs alone, on what `prepare` returned
    needs_large_memory: bool = False


_prepared_states: dict[str, Any] = {}  # in a worker, by the task's name


def _run_phase(task: Task, measures: bool) -> list[Row]:
    """Run one phase of a task in a worker. A new process repeats the preparation that its predecessor lost."""
    try:
        state = _prepared_states.pop(task.name) if task.name in _prepared_states else task.prepare()
        if task.measure is None:
            rows = state
        elif measures:
            rows = task.measure(state)
        else:
            _prepared_states[task.name], rows = state, []
    except Exception as error:
        traceback.print_exception(error, limit=-6)
        rows = [_describe_failure(error)]
    torch.cuda.synchronize()  # raises if a kernel's fault has left the context unusable
    torch.cuda.empty_cache()
    return rows


def _describe_failure(error: BaseException) -> Row:
    return {"failure": f"{type(error).__name__}: {error}".partition("\n")[0][:300]}


class _Worker:
    """A process that is replaced when it fails."""

    def __init__(self, initializer: Callable[[], None] | None) -> None:
        self.initializer = initializer
        self.executor: concurrent.futures.ProcessPoolExecutor | None = None

    def run(self, task: Task, measures: bool, timeout: float) -> list[Row]:
        try:
            if self.executor is None:
                self.executor = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                self.process = psutil.Process(self.executor.submit(os.getpid).result())
                if self.initializer:
                    self.executor.submit(self.initializer).result()
            return self.executor.submit(_run_phase, task, measures).result(timeout)
        except Exception as error:
            self.stop()
            return [_describe_failure(error)]

    def stop(self) -> None:
        if self.executor is not None:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in [*self.process.children(recursive=True), self.process]:
                    process.kill()
            self.executor.shutdown()
            self.executor = None


def run_tasks(
    tasks: Sequence[Task],
    write_rows: Callable[[Task, list[Row]], None],
    worker_count: int,
    timeout: float,
    large_worker_count: int = 1,
    initializer: Callable[[], None] | None = None,
) -> None:
    """Run each task, and pass its rows to `write_rows` as soon as they exist.

    No preparation starts after half of `timeout` seconds, or runs past two thirds of it. Only `large_worker_count`
    workers take the tasks that need large memory, and they take those first.
    """
    start, lock = time.monotonic(), threading.Lock()
    pending, owners = list(tasks), dict[str, _Worker]()
    workers = [_Worker(initializer) for _ in range(min(worker_count, len(tasks)))]

    def get_seconds_left(fraction: float) -> float:
        return start + fraction * timeout - time.monotonic()

    def take_task(accepts_large: bool) -> Task | None:
        with lock:
            eligible = [task for task in pending if accepts_large or not task.needs_large_memory]
            if not eligible or get_seconds_left(1 / 2) < 0:
                return None
            pending.remove(task := max(eligible, key=lambda task: task.needs_large_memory))
            return task

    def prepare_tasks(index: int) -> None:
        while task := take_task(index < large_worker_count):
            rows = workers[index].run(task, False, get_seconds_left(2 / 3))
            with lock:
                if rows or task.measure is None:
                    write_rows(task, rows)
                else:
                    owners[task.name] = workers[index]

    try:
        with concurrent.futures.ThreadPoolExecutor(len(workers)) as threads:
            list(threads.map(prepare_tasks, range(len(workers))))
        print(f"Prepared {len(tasks) - len(pending)} of {len(tasks)} tasks in {time.monotonic() - start:.0f} s")
        for task in tasks:
            if task.name in owners and get_seconds_left(1) > 0:
                write_rows(task, owners[task.name].run(task, True, get_seconds_left(1)))
            elif task.name in owners or task in pending:
                write_rows(task, [{"failure": f"not run within the timeout of {timeout:g} s"}])
    finally:
        for worker in workers:
            worker.stop()
