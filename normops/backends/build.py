"""The libraries that are built from csrc/: what each holds, how it is compiled, and where it is kept.

host                   the eager fast path
cpu-<family>-<dtype>   one family's CPU kernels, for input of one dtype, such as cpu-row-float32
cuda                   the CUDA kernels

Each is built when it is first needed, so nobody waits for kernels that they do not use. `normops build` and setup.py
build them ahead of time.
"""

import functools
import glob
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from .compiling import BuildError, Recipe, build_libraries, is_intact

__all__ = ["BuildError"]

HOST, CUDA = "host", "cuda"
PACKAGE = Path(__file__).resolve().parents[1]
SOURCES = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"  # in a wheel; in a checkout
PREBUILT = PACKAGE / "prebuilt"

_TORCH = Path(torch.__file__).parent
_INPUT_TYPES = {"float32": "Float32", "bfloat16": "BFloat16", "float16": "Float16", "float64": "Float64"}  # in abi.h
_INSTRUCTION_SETS = {
    "AVX2": ["-mavx2", "-mfma", "-mf16c"],
    "AVX512": ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma", "-mf16c"],
}
# What a compiler reads from the environment. A build that failed is tried again when one of these changes.
_COMPILER_VARIABLES = (
    "CPATH",
    "CPLUS_INCLUDE_PATH",
    "LIBRARY_PATH",
    "COMPILER_PATH",
    "NVCC_CCBIN",
    "NVCC_APPEND_FLAGS",
)


class Target(NamedTuple):
    """What nvcc compiles for: machine code ("sm"), or PTX ("compute"), which the driver compiles for the card."""

    kind: str
    arch: int  # 86 is compute capability 8.6

    def __str__(self) -> str:
        return f"{self.kind}_{self.arch}"

    def runs_on(self, card: int) -> bool:
        return self.arch <= card and (self.kind == "compute" or self.arch // 10 == card // 10)


# For a build with no card in sight, as for an image. Between them, these run on any card from sm_75 on.
PORTABLE = (Target("sm", 80), Target("sm", 90), Target("sm", 100), Target("compute", 75))


def _cards() -> list[int]:
    """The architecture of each kind of NVIDIA card in sight."""
    indices = range(0 if torch.version.hip else torch.cuda.device_count())
    return sorted({10 * major + minor for major, minor in map(torch.cuda.get_device_capability, indices)})


def _targets() -> list[Target]:
    """What to build the CUDA library for. A card that is newer than nvcc gets PTX, and one too old for it nothing."""
    listing = subprocess.run([compiler(CUDA), "--list-gpu-code"], capture_output=True, text=True).stdout
    known = [int(arch) for arch in re.findall(r"sm_(\d+)\b", listing)]
    targets = set() if (cards := _cards()) else {target for target in PORTABLE if target.arch in known}
    for card in cards:
        if older := [arch for arch in known if arch <= card]:
            targets.add(Target("sm" if card in known else "compute", max(older)))
    if not targets:
        raise BuildError(f"{compiler(CUDA)} cannot compile for {', '.join(f'sm_{arch}' for arch in cards or [80])}")
    return sorted(targets)


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("NORMOPS_CACHE") or base / "normops").expanduser().resolve()


def cpu_library(family: str, dtype: torch.dtype) -> str:
    """The library that holds a family's CPU kernels ("row", for one) for input of this dtype."""
    return f"cpu-{family}-{str(dtype).removeprefix('torch.')}"


def _family(source: Path) -> str | None:
    """The first word of a file's name in csrc/cpu/ is its family. abi.cpp has none, and is part of each library."""
    word = source.stem.partition("_")[0]
    return {"abi": None, "transposed": "row"}.get(word, word)


def cpu_libraries() -> list[str]:
    families = sorted(set(filter(None, map(_family, (SOURCES / "cpu").glob("*.cpp")))))
    return [cpu_library(family, getattr(torch, dtype)) for dtype in _INPUT_TYPES for family in families]


def _sources(library: str) -> list[Path]:
    """The files that are compiled."""
    if library == CUDA:
        return sorted((SOURCES / "cuda").glob("*.cu"))
    if library == HOST:
        return sorted((SOURCES / "eager").glob("*.cpp"))
    family = library.split("-")[1]
    return [path for path in sorted((SOURCES / "cpu").glob("*.cpp")) if _family(path) in (family, None)]


def _with_headers(sources: Iterable[Path]) -> list[Path]:
    """The files, and every header of ours that they include, however indirectly."""
    files = list(sources)
    for file in files:
        for name in re.findall(rb'^\s*#\s*include\s*"([^"]+)"', file.read_bytes(), re.MULTILINE):
            if (header := Path(os.path.normpath(file.parent / name.decode()))) not in files:
                files.append(header)
    return files


def _extra_flags() -> list[str]:
    return shlex.split(os.environ.get("NORMOPS_CXXFLAGS", ""))


def _flags(library: str) -> list[str]:
    """The compiler's flags, other than paths."""
    if library == CUDA:
        return ["-O3", "-std=c++17", "--threads=0"]
    flags = ["-std=c++2a", "-fPIC", "-fvisibility=hidden", "-pipe"]  # c++2a is C++20, to older compilers too
    if library == HOST:
        return [*flags, "-O2", *_extra_flags()]
    # Contraction is explicit in the source, so a row gets the same bits from each loop that may serve it.
    flags += ["-O3", "-fno-math-errno", "-ffp-contract=off"]
    # No OpenMP runtime is linked: clang's would start a second pool of threads beside torch's. See cpu/tasks.h.
    flags += ["-fopenmp-simd", f"-DNORMOPS_INPUT_TYPE={_INPUT_TYPES[library.split('-')[2]]}"]
    capability = torch.backends.cpu.get_cpu_capability()
    if capability in _INSTRUCTION_SETS:
        flags += [*_INSTRUCTION_SETS[capability], f"-DCPU_CAPABILITY={capability}", f"-DCPU_CAPABILITY_{capability}"]
    if capability == "AVX512" and torch.cpu.get_capabilities().get("avx512_bf16"):
        flags.append("-mavx512bf16")
    return flags + _extra_flags()


@functools.cache
def file_name(library: str, *targets: Target) -> str:
    """Differs whenever the library would: by its own sources, flags, machine, C library, Python and torch.

    A CUDA library's targets are spelt out at its end, so that it can be found from any card that it serves.
    """
    identity = [*_flags(library), platform.machine(), *platform.libc_ver()]
    if library != CUDA:
        identity += [torch.__version__, torch.version.git_version]
    if library == HOST:
        identity.append(sysconfig.get_config_var("EXT_SUFFIX"))
    digest = hashlib.sha256(repr(identity).encode())
    for path in _with_headers(_sources(library)):
        digest.update(path.read_bytes())
    return f"{library}-{digest.hexdigest()[:20]}{''.join(f'+{target}' for target in targets)}.so"


def _serves(library: Path, cards: Sequence[int]) -> tuple[int, int]:
    """How many of the cards a CUDA library runs on, and how many of those need no PTX."""
    targets = [Target(kind, int(arch)) for kind, arch in re.findall(r"\+(sm|compute)_(\d+)", library.name)]
    kinds = [{target.kind for target in targets if target.runs_on(card)} for card in cards]
    return sum(map(bool, kinds)), sum("sm" in found for found in kinds)


def find(library: str, any_card: bool = False) -> Path | None:
    """The finished library, if there is one and it is undamaged. This writes nothing and takes no lock.

    A CUDA library must serve every card in sight, or with `any_card` one of them. With none, it must be portable.
    """
    folders = PREBUILT, cache_folder()
    if library != CUDA:
        return next(filter(is_intact, (folder / file_name(library) for folder in folders)), None)
    cards, pattern = _cards() or [target.arch for target in PORTABLE], file_name(CUDA).replace(".so", "+*.so")
    paths = [folder / name for folder in folders for name in sorted(glob.glob(pattern, root_dir=folder))]
    best = max(filter(is_intact, paths), key=lambda path: _serves(path, cards), default=None)
    return best if best and _serves(best, cards)[0] >= (1 if any_card else len(cards)) else None


def _cxx() -> list[str]:
    """CXX is a program's path, which may have spaces in it, or a command such as `ccache g++`."""
    value = os.environ.get("CXX", "").strip() or "c++"
    try:
        return [value] if shutil.which(value) else shlex.split(value)
    except ValueError as error:
        raise BuildError(f"no C++ compiler: CXX is {value}, which is not a command ({error})") from None


def compiler(library: str) -> str:
    """The program that compiles a library."""
    if library == CUDA:
        home = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")
        found = shutil.which("nvcc", path=os.pathsep.join([str(home / "bin"), os.environ.get("PATH", "")]))
        missing = "no CUDA compiler: nvcc is neither in CUDA_HOME nor on the PATH"
    else:
        name = _cxx()[0]
        found, missing = shutil.which(name), f"no C++ compiler: {name} is not on the PATH"
    if found is None:
        raise BuildError(missing)
    return found


def _toolchain(command: Sequence[str], include_folders: Iterable[Path]) -> str:
    """Changes when the user mends what a build needs: installs another compiler, say, or Python's headers."""
    paths = [*filter(None, map(shutil.which, command)), *map(str, include_folders)]
    stamps = [(os.path.realpath(path), os.path.exists(path) and os.path.getmtime(path)) for path in paths]
    return repr([command, stamps, [os.environ.get(name) for name in _COMPILER_VARIABLES]])


def _recipe(library: str, folder: Path) -> Recipe:
    if library == CUDA:
        nvcc, targets = compiler(CUDA), _targets()
        codes = [f"-gencode=arch=compute_{target.arch},code={target}" for target in targets]
        link = [nvcc, *_flags(CUDA), *codes, "-shared", "-Xcompiler=-fPIC,-fvisibility=hidden"]
        link += map(str, _sources(CUDA))  # nvcc compiles them in the same step, on threads of its own
        return Recipe(library, folder / file_name(CUDA, *targets), _toolchain([nvcc, "gcc"], []), link=link)
    cxx = [compiler(library), *_cxx()[1:]]
    includes, needed = [_TORCH / "include"], ["-lc10", "-ltorch_cpu"]
    if library == HOST:
        includes += [_TORCH / "include/torch/csrc/api/include", Path(sysconfig.get_path("include", "posix_prefix"))]
        needed += ["-ltorch_python", "-ldl"]
    return Recipe(
        library,
        folder / file_name(library),
        _toolchain(cxx, includes),
        sources=_sources(library),
        compile=[*cxx, *_flags(library), *(word for path in includes for word in ("-isystem", str(path)))],
        link=[*cxx, "-shared"],
        link_after_objects=[f"-L{_TORCH / 'lib'}", *needed, *_extra_flags()],
    )


def remembered_failure(library: str) -> Path | None:
    """The log of a failed build that would not be tried again, if there is one."""
    try:
        log = _recipe(library, cache_folder()).failure_log
    except BuildError:
        return None
    return log if os.path.exists(log) else None


def build_all(
    libraries: Iterable[str], folder: Path | None = None, *, retry: bool = False
) -> dict[str, Path | BuildError]:
    """Build libraries side by side into `folder`, by default the cache. Gives each one's path, or why it has none.

    A build that failed before fails again at once, unless the compiler has changed or `retry` is set.
    """
    recipes, outcomes = [], dict[str, Path | BuildError]()
    for library in libraries:
        try:
            recipes.append(_recipe(library, folder or cache_folder()))
        except BuildError as error:
            outcomes[library] = error
    return outcomes | build_libraries(recipes, retry)


def build(library: str, folder: Path | None = None) -> Path:
    """Build one library, unless another process has meanwhile. Raises BuildError if that fails."""
    if isinstance(outcome := build_all([library], folder)[library], BuildError):
        raise outcome
    return outcome
