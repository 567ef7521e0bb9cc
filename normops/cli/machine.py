"""`normops info` and `normops build`: what this machine has, and what runs on it."""

import importlib.metadata
import os
import platform
from pathlib import Path
from typing import Annotated, Any

import psutil
import torch
import typer
from rich.console import Console
from rich.markup import escape
from rich.table import Table

from .. import __version__
from ..backends import build as recipe
from ..backends import choice, native
from ..backends.cuda import unsupported as cuda_unsupported

_PACKAGES = ("triton", "liger-kernel", "fla-core", "quack-kernels", "transformers", "timm")


def console() -> Console:
    """Into a pipe or a file, tables keep their full width."""
    out = Console(highlight=False)
    return out if out.is_terminal else Console(highlight=False, width=200)


def devices() -> list[torch.device]:
    return [torch.device("cpu"), *(torch.device("cuda", i) for i in range(torch.cuda.device_count()))]


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    lines = Path("/proc/cpuinfo").read_text().splitlines() if os.path.exists("/proc/cpuinfo") else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available


def versions() -> dict[str, str]:
    installed = {
        found.name.lower().replace("_", "-"): found for found in importlib.metadata.distributions() if found.name
    }
    others = {name: installed[name].version for name in _PACKAGES if name in installed}
    return {"normops": __version__, "python": platform.python_version(), "torch": str(torch.__version__), **others}


def environment(device: torch.device) -> dict[str, Any]:
    """What a result needs beside it to be understood."""
    switches = {
        name: os.environ[name] for name in ("TORCH_DISABLE_NATIVE_JIT", "NORMOPS_BACKEND") if name in os.environ
    }
    return {"hardware": device_name(device), **versions(), **switches}


def refusals(name: str) -> list[str]:
    """Why a back end runs nowhere, or else why it does not run on each device of its kind that it leaves out."""
    if reason := choice.unavailable(name):
        return [reason]
    kinds = () if name == "reference" else choice.planner(name).device_types()
    return [reason for device in devices() if device.type in kinds and (reason := choice.unavailable(name, device))]


def _needs_cuda() -> bool:
    """Whether there is an NVIDIA card that Triton does not serve."""
    cards = [device for device in devices() if device.type == "cuda"]
    return not cuda_unsupported() and any(choice.unavailable("triton", card) for card in cards)


def info() -> None:
    """Show versions, devices, which back end serves what, and why another is unavailable."""
    out = console()
    out.print(", ".join(f"{name} {version}" for name, version in versions().items()))
    serving = Table("device", "hardware", "served by")
    for device in devices():  # first, since this builds what a device needs
        try:
            name = choice.choose(choice.requested.name, device)
        except (RuntimeError, ValueError) as error:
            name = escape(f"nothing: {error}")
        serving.add_row(str(device), device_name(device), name)
    table = Table("back end", "tensors", "state")
    for name in choice.NAMES:
        if name == "cuda" and not (cuda_unsupported() or _needs_cuda() or recipe.find(recipe.CUDA)):
            table.add_row(name, "cuda", "not built yet: that takes nvcc, and happens when it is first needed")
        elif reason := choice.unavailable(name):
            table.add_row(name, "-", escape(f"unavailable: {reason}"))
        else:
            served = "any" if name == "reference" else ", ".join(choice.planner(name).device_types())
            state = "available, interpreted" if name == "triton" and "cpu" in served else "available"
            table.add_row(name, served, escape(", but ".join([state, *refusals(name)])))
    out.print(table)
    out.print(serving)
    fast = native.unavailable(native.HOST) or f"loaded from {recipe.find(recipe.HOST)}"
    out.print(f"eager fast path: {fast}", markup=False, soft_wrap=True)
    out.print(_cpu_kernels(), markup=False, soft_wrap=True)


def _cpu_kernels() -> str:
    libraries = recipe.cpu_libraries()
    missing = [library for library in libraries if not recipe.find(library)]
    lines = [f"CPU kernels: {len(libraries) - len(missing)} of {len(libraries)} libraries are built"]
    if missing and not choice.unavailable("cpu"):
        lines[0] += "; the first call that needs another builds it, and `normops build` builds them all"
    for library in missing:
        if log := recipe.remembered_failure(library):
            lines.append(f"{library} failed to build, so torch's own operators stand in for it; its log is {log}")
    return "\n".join(lines)


def build(cuda: Annotated[bool, typer.Option(help="Build the CUDA fallback too, with nvcc.")] = False) -> None:
    """Build the native libraries now, rather than on first use: for a container image or a shared cache."""
    libraries = [recipe.HOST, *recipe.cpu_libraries(), *([recipe.CUDA] if cuda or _needs_cuda() else [])]
    found = {library: path for library in libraries if (path := recipe.find(library))}
    outcomes = found | recipe.build_all([library for library in libraries if library not in found], retry=True)
    errors = []
    for library in libraries:
        if isinstance(outcome := outcomes[library], Path):
            typer.echo(outcome)
        elif library == recipe.CUDA and not cuda:
            typer.echo(f"normops: a card that Triton does not serve gets torch's own operators ({outcome})", err=True)
        else:
            errors.append(str(outcome))
    for error in dict.fromkeys(errors):
        typer.echo(f"normops: {error}", err=True)
    if errors:
        raise typer.Exit(1)
