"""Run compilers side by side, and keep what they make in a folder that many processes share.

<name>.so               a finished library, followed by its checksum, which the loader ignores
<name>.lock             held while it is built; the system releases it if its holder dies
<name>-<random>/        a build in progress, so a half-built library never has the final name
<name>.<toolchain>.log  what a failed build printed. While it is there, that toolchain is not tried again.
"""

import contextlib
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

_CHECKSUM_SIZE = hashlib.sha256().digest_size
_MOST_JOBS = 8  # a compiler takes up to 2 GB, and a container may see far more cores than it has memory for
# A compiler that prints one of these may well succeed next time, with nothing changed.
_PASSING_TROUBLE = re.compile(
    r"No space left|quota exceeded|out of memory|memory exhausted|Cannot allocate|temporarily unavailable"
    r"|\b(Killed|Terminated|Interrupt)\b"
)


class BuildError(RuntimeError):
    """Its message says why in one line."""


class Recipe(NamedTuple):
    """How to make one library: `compile` each source, and then `link` the objects."""

    name: str
    target: Path
    toolchain: str  # any text that changes when the compiler does
    link: Sequence[str]
    link_after_objects: Sequence[str] = ()
    sources: Sequence[Path] = ()
    compile: Sequence[str] = ()

    @property
    def failure_log(self) -> Path:
        return self.target.with_suffix(f".{hashlib.sha256(self.toolchain.encode()).hexdigest()[:8]}.log")


def is_intact(library: Path) -> bool:
    """Whether the file is there, as it was built. Loading a damaged one would kill the process."""
    try:
        content = library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_CHECKSUM_SIZE]).digest() == content[-_CHECKSUM_SIZE:]


def _publish(built: Path, target: Path) -> None:
    checksum = hashlib.sha256(built.read_bytes()).digest()
    with built.open("ab") as file:
        file.write(checksum)
    os.replace(built, target)


def _kill(compiler: subprocess.Popen) -> None:
    """End a compiler, and the programs that it has started."""
    import psutil

    with contextlib.suppress(psutil.Error):
        driver = psutil.Process(compiler.pid)
        driver.suspend()  # so that it starts no more
        for child in driver.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
    compiler.kill()
    compiler.wait()


class _Build:
    """A library on its way. It holds the library's lock while it is `claimed`, and ends with an `outcome`."""

    def __init__(self, recipe: Recipe, retry: bool) -> None:
        self.recipe, self.retry = recipe, retry
        self.outcome: Path | BuildError | None = None
        self.claimed = False
        self.queued: list[list[str]] = []
        self.running: list[subprocess.Popen] = []
        self.steps_done, self.steps = 0, len(recipe.sources) + 1
        self._cleanup = contextlib.ExitStack()

    def advance(self, free_jobs: int) -> None:
        """Do what can be done without waiting, and start up to `free_jobs` commands."""
        if self.outcome is not None:
            return
        try:
            if not self.claimed:
                self._claim(free_jobs > 0)
            if self.claimed:
                self._collect()
            while self.queued and free_jobs > 0:
                self._start(self.queued.pop(0))
                free_jobs -= 1
        except OSError as error:
            folder = self.recipe.target.parent
            self._finish(BuildError(f"cannot build in {folder} ({error}); set NORMOPS_CACHE to a writable folder"))

    def close(self) -> None:
        for process in self.running:
            _kill(process)
        self.claimed, self.running, self.queued = False, [], []
        self._cleanup.close()

    def _finish(self, outcome: Path | BuildError) -> None:
        self.close()
        self.outcome = outcome

    def _earlier_outcome(self) -> Path | BuildError | None:
        recipe = self.recipe
        if recipe.target.exists() and is_intact(recipe.target):
            return recipe.target
        if not self.retry and recipe.failure_log.exists():
            return BuildError(
                f"its last build failed, and `normops build` tries again; its log is {recipe.failure_log}"
            )
        return None

    def _claim(self, can_start: bool) -> None:
        """Take the lock, unless another process has it. That process's outcome is then this one's."""
        import filelock

        recipe, target = self.recipe, self.recipe.target
        if outcome := self._earlier_outcome():
            return self._finish(outcome)
        if not can_start:
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._cleanup.enter_context(filelock.FileLock(target.with_suffix(".lock"), timeout=0))
        except filelock.Timeout:
            return
        if outcome := self._earlier_outcome():
            return self._finish(outcome)
        for abandoned in target.parent.glob(f"{target.stem}-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        work = tempfile.TemporaryDirectory(prefix=f"{target.stem}-", dir=target.parent, ignore_cleanup_errors=True)
        self._work = Path(self._cleanup.enter_context(work))
        self._log, self._built = self._work / "log", self._work / "library.so"
        self._objects = {source: str(self._work / f"{source.stem}.o") for source in recipe.sources}
        largest_first = sorted(recipe.sources, key=os.path.getsize, reverse=True)
        self.queued = [[*recipe.compile, "-c", str(source), "-o", self._objects[source]] for source in largest_first]
        self.claimed = True

    def _start(self, command: list[str]) -> None:
        # The compiler stays in this process group, so that a signal to the whole job reaches it too.
        with self._log.open("a") as log:
            print(shlex.join(command), file=log, flush=True)
            environment = os.environ | {"LC_ALL": "C"}  # for _PASSING_TROUBLE
            try:
                process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
            except OSError as error:
                return self._finish(BuildError(f"cannot run {command[0]} ({error.strerror})"))
        self.running.append(process)

    def _collect(self) -> None:
        """Take note of the commands that have ended. The link follows the last compilation."""
        recipe = self.recipe
        for process in [process for process in self.running if process.poll() is not None]:
            self.running.remove(process)
            if process.returncode:
                return self._fail(killed=process.returncode < 0)
            self.steps_done += 1
        if self.steps_done == self.steps:
            if not self._built.exists():
                return self._fail(killed=False)
            _publish(self._built, recipe.target)
            for log in recipe.target.parent.glob(f"{recipe.target.stem}.*log"):
                log.unlink(missing_ok=True)
            self._finish(recipe.target)
        elif not (self.queued or self.running):
            self.queued = [[*recipe.link, "-o", str(self._built), *self._objects.values(), *recipe.link_after_objects]]

    def _fail(self, killed: bool) -> None:
        passing = killed or _PASSING_TROUBLE.search(self._log.read_text(errors="replace"))
        log = self.recipe.target.with_suffix(".log") if passing else self.recipe.failure_log
        os.replace(self._log, log)
        self._finish(BuildError(f"the build failed; its log is {log}"))


class _Progress:
    """Says on stderr what is being built. A terminal also gets a line that counts the steps and the seconds."""

    def __init__(self, builds: Sequence[_Build]) -> None:
        self.builds, self.started = builds, time.monotonic()
        self.unfinished = [build for build in builds if build.outcome is None]
        self.status = ""
        if self.unfinished:
            names = [build.recipe.name for build in self.unfinished]
            what = " and ".join(names) if len(names) <= 2 else f"{len(names)} libraries"
            ours = any(build.claimed for build in builds)
            doing = "building" if ours else "waiting while another process builds"
            self._say(f"{doing} {what}, once, in {builds[0].recipe.target.parent}")

    def update(self) -> None:
        seconds = time.monotonic() - self.started
        for build in [build for build in self.unfinished if build.outcome is not None]:
            self.unfinished.remove(build)
            if isinstance(build.outcome, Path):
                self._say(f"{build.recipe.name} is ready, after {seconds:.0f} s")
        done = sum(build.steps_done if build.outcome is None else build.steps for build in self.builds)
        self.show(f"normops: {done} of {sum(build.steps for build in self.builds)} steps done, {seconds:.0f} s")

    def show(self, status: str) -> None:
        if status != self.status and sys.stderr is not None and sys.stderr.isatty():
            print(f"\r{' ' * len(self.status)}\r{status}", end="", file=sys.stderr, flush=True)
            self.status = status

    def _say(self, message: str) -> None:
        self.show("")
        print(f"normops: {message}", file=sys.stderr, flush=True)


def _job_limit() -> int:
    """MAX_JOBS is what torch's own builds go by."""
    if (asked := os.environ.get("MAX_JOBS", "")).isdecimal() and int(asked) > 0:
        return int(asked)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_JOBS)


def build_libraries(recipes: Iterable[Recipe], retry: bool) -> dict[str, Path | BuildError]:
    """Each library's path, or why it has none. Earlier ones start first. An interrupt leaves no compiler running."""
    builds, limit = [_Build(recipe, retry) for recipe in recipes], _job_limit()

    def advance() -> None:
        for build in builds:
            build.advance(free_jobs=0)  # so that each command that has ended frees its job for the earliest library
        for build in builds:
            build.advance(limit - sum(len(other.running) for other in builds))

    with contextlib.ExitStack() as cleanup:
        for build in builds:
            cleanup.callback(build.close)
        advance()
        progress = _Progress(builds)
        cleanup.callback(progress.show, "")
        while progress.unfinished:
            time.sleep(0.03)
            advance()
            progress.update()
    return {build.recipe.name: build.outcome for build in builds if build.outcome is not None}
