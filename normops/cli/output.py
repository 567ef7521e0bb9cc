"""What the commands show and save: a progress bar, complaints, and files whose results must not be lost."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn


def complain(message: str) -> None:
    typer.echo(f"normops: {message}", err=True)


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, float, float], None]]:
    """Gives a function that takes what is being done, how much is done, and the total. It draws on stderr."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    console = Console(stderr=True)
    # No refresh thread: it would take the processor from what is being timed.
    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("")
        yield lambda doing, done, total: bar.update(task, description=doing, completed=done, total=total, refresh=True)


def writable(path: Path) -> Path:
    """The path with `~` expanded. A command asks before its work, so that a mistyped path costs no time."""
    try:
        path = path.expanduser()
        if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise typer.BadParameter(f"cannot write {path}: it must be a file in a folder that exists and is writable")
    except (OSError, RuntimeError, ValueError) as error:  # a name that is too long, say, or `~` and an unknown user
        raise typer.BadParameter(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error
    return path


def save(path: Path, write: Callable[[Path], object]) -> bool:
    """Whether `write(path)` worked. If it did not, this says so, and writes to the temporary folder if it can."""
    try:
        write(path)
        return True
    except OSError as error:
        message = f"cannot write {path}: {error.strerror or error}"
    with contextlib.suppress(OSError):
        spare = Path(tempfile.mkdtemp(prefix="normops-"), path.name)
        write(spare)
        message += f"; the results are in {spare} instead"
    complain(message)
    return False
