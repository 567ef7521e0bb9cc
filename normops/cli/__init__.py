"""The command line: `normops bench`, `profile`, `check`, `info` and `build`."""

import errno
import os
import sys
from typing import Annotated

import typer

from .. import __version__
from . import output
from .bench import bench
from .check import check
from .machine import build, info
from .profile import profile

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in bench, profile, check, info, build:
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"normops {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", "-V", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Fused LayerNorm, RMSNorm, BatchNorm, GroupNorm and InstanceNorm for PyTorch."""


def main() -> None:
    """The `normops` program. A full disk, under a redirected stdout for one, ends it with one line."""
    try:
        app(prog_name="normops")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        output.complain(f"cannot write {error.filename or 'the output'}: {error.strerror}")
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python would flush it again as it exits
        sys.exit(1)
