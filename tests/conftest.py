"""One suite for every back end. With no GPU, Triton's kernels are interpreted and the CUDA kernels are emulated.

On the virtual GPU (tests/support/virtual_gpu/), Triton's kernels are compiled and take CUDA tensors.
"""

import ctypes
import inspect
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # idle threads would spin on the other workers' cores
os.environ["HF_HUB_OFFLINE"] = "1"  # the tests read the cache that pytest_collection_finish fills

import filelock
import hypothesis
import interpreter_caches
import pairwise
import pretrained
import pytest
import torch
import virtual_gpu

GPU = torch.cuda.is_available()
REAL_GPU = GPU and not virtual_gpu.IS_ACTIVE
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    interpreter_caches.install_caches()
os.environ.pop("NORMOPS_BACKEND", None)

import normops  # noqa: E402
from normops.backends import build, choice, cuda, native  # noqa: E402
from normops.backends.triton import launch, widths  # noqa: E402
from normops.runtime import plans as runtime_plans  # noqa: E402

hypothesis.settings.register_profile(
    "normops",
    max_examples=int(os.environ.get("NORMOPS_EXAMPLES", 100)),
    derandomize="NORMOPS_EXAMPLES" not in os.environ,  # a long run takes its seed from --hypothesis-seed
    phases=[hypothesis.Phase.generate],  # shrinking takes minutes under the interpreter; a failure prints its draws
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("normops")

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive", action="store_true", help="run every case of the tests that compile or simulate GPU code"
    )
    parser.addoption("--quick", action="store_true", help="run only the everyday subset")


# The everyday subset: these files, less their tests of GPU code.
QUICK = {
    *("rows", "channels", "groups", "hard_inputs", "properties", "oracle"),
    *("abi", "route", "autograd", "like_torch", "docstrings"),
    *("audit", "patch"),
}


def pytest_ignore_collect(collection_path, config):
    if config.getoption("quick") and collection_path.name.startswith("test_"):
        return collection_path.stem.removeprefix("test_") not in QUICK or None
    return None


def pytest_collectstart():
    """Importing torch's test utilities loads a hypothesis profile of their own, which draws only 10 examples."""
    hypothesis.settings.load_profile("normops")


pytest_runtest_setup = pytest_collectstart


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs CUDA tensors, from a GPU or from `./dev test --virtual-gpu`")
    config.addinivalue_line("markers", "triton: may run Triton kernels; `-m triton` or `-k triton` selects these")


class Backend(NamedTuple):
    name: str
    device: str

    @property
    def simulated(self):
        """Whether GPU kernels are running on the CPU (interpreted, emulated or in the simulator), which is slow."""
        return self.name in ("triton", "cuda") and not REAL_GPU


DEVICE = "cuda" if GPU else "cpu"
KERNELS = [Backend("cpu", "cpu"), Backend("triton", DEVICE), Backend("cuda", "cuda" if REAL_GPU else "cpu")]
REFERENCES = [Backend("reference", device) for device in dict.fromkeys(["cpu", DEVICE])]


@pytest.hookimpl(tryfirst=True)  # before -k and -m select
def pytest_collection_modifyitems(config, items):
    """Mark the tests that are given the `triton` back end, and those that are given none and name it themselves.

    Where Triton's kernels run on a CPU, a test runs each pair of its parameters' values, and not their whole product.
    """
    left_out, slow_items = set(), []
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        given = [value.name for value in parameters if isinstance(value, Backend)]
        if "triton" in given or (not given and '"triton"' in inspect.getsource(item.function)):
            item.add_marker("triton")
        if item.get_closest_marker("gpu") and not GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU, or ./dev test --virtual-gpu"))
        if config.getoption("quick") and ("cuda" in given or item.get_closest_marker("triton")):
            left_out.add(item)
        if "triton" in given and not REAL_GPU and not config.getoption("exhaustive"):
            slow_items.append(item)
    left_out |= pairwise.find_redundant_items(slow_items)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish(session):
    """Download the pretrained models, if a selected test needs one. Should that fail, only those tests fail."""
    if not session.config.getoption("collectonly") and any(
        item.get_closest_marker("downloads") for item in session.items
    ):
        subprocess.run([sys.executable, pretrained.__file__], env=os.environ | {"HF_HUB_OFFLINE": "0"})


@pytest.fixture(scope="session")
def emulated_cuda(request):
    """csrc/cuda/, compiled for the CPU against tests/support/emulated_cuda/."""
    headers = Path(__file__).parent / "support" / "emulated_cuda"
    extra = os.environ.get("NORMOPS_CXXFLAGS", "").split()
    stamp = max(path.stat().st_mtime_ns for path in headers.iterdir())
    target = request.config.cache.mkdir("emulated") / f"{stamp}{len(extra)}-{build.file_name(build.CUDA)}"
    with filelock.FileLock(target.with_suffix(".lock")):
        if not target.exists():
            flags = ["-O1", "-std=c++20", "-shared", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", *extra]
            includes = [f"-I{headers}", f"-I{Path(torch.__file__).with_name('include')}"]
            sources = sorted((build.SOURCES / "cuda").glob("*.cu"))
            subprocess.run([build.compiler(build.HOST), *flags, *includes, "-xc++", *sources, "-o", target], check=True)
    return ctypes.CDLL(str(target))


@pytest.fixture
def planned(monkeypatch):
    """The (op, back end) of each plan that the test asks for. No call is remembered from before it."""
    seen, build_plan = [], runtime_plans.build_plan

    def spy(op, buffers, options, backend, wanted):
        plan = build_plan(op, buffers, options, backend, wanted)
        seen.append((op.name, backend))
        return plan

    monkeypatch.setattr(runtime_plans, "build_plan", spy)
    build_plan.cache_clear()
    native.extension().forget()
    virtual_gpu.launches.clear()
    return seen


@pytest.fixture
def fast_path_only(monkeypatch, planned):
    """Proves that the test ran compiled Triton kernels and no others, and that C++ launched each of them."""
    monkeypatch.setattr(launch.KernelLaunch, "run", lambda step, slots: pytest.fail(f"Python launched {step.kernel}"))
    yield
    assert {backend for _, backend in planned} == {"triton"}
    assert virtual_gpu.launches or REAL_GPU, "no kernel ran on the virtual GPU"


PASSED = pytest.StashKey[bool]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    yield
    item.stash[PASSED] = True


def _run_on(request, monkeypatch, planned):
    backend = request.param
    if backend == ("cuda", "cpu"):
        monkeypatch.setitem(native._loaded, build.CUDA, request.getfixturevalue("emulated_cuda"))
        monkeypatch.setattr(cuda, "device_types", lambda: ("cpu",))
        monkeypatch.setattr(cuda, "unavailable", lambda: None)
        monkeypatch.setattr(cuda, "processors", lambda device: 2)
        choice.unavailable.cache_clear()
        request.addfinalizer(choice.unavailable.cache_clear)
    elif backend.name == "cuda" and (reason := choice.unavailable("cuda")):
        pytest.skip(reason)
    with normops.use_backend(backend.name):
        yield backend
    ran = {name for _, name in planned}
    assert ran <= {backend.name}, "another back end ran"
    if (
        backend.name != "reference"
        and request.node.stash.get(PASSED, False)
        and not request.node.get_closest_marker("no_kernel")
    ):
        assert ran, "the back end did not run"
        if backend.name == "triton" and virtual_gpu.IS_ACTIVE:
            assert virtual_gpu.launches, "no kernel ran on the virtual GPU"


@pytest.fixture(params=KERNELS + REFERENCES, ids="-".join)
def backend(request, monkeypatch, planned):
    """Runs the test on each back end, and proves that this one served it."""
    yield from _run_on(request, monkeypatch, planned)


@pytest.fixture(params=KERNELS, ids="-".join)
def kernels(request, monkeypatch, planned):
    """`backend`, without the reference."""
    yield from _run_on(request, monkeypatch, planned)


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_widths_seen():
    """Which Triton kernel serves a row width depends on the widths before it, so no test inherits any."""
    widths.forget()
