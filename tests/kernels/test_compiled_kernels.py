"""The cases of kernel_cases.py, compiled for sm_80 and sm_100, and run in the simulator on CPU tensors.

Each architecture gets other instructions from the compiler. test_gpu_kernels.py runs every case on sm_90.
"""

import inspect

import pytest
import simulator
import torch
from kernel_cases import CASES, Channels, Groups, Rows
from oracle import ACTIVATIONS

import normops

ARCHITECTURES = [80, 100]
SAMPLE_STEP = 4  # each architecture takes every fourth case, unless --exhaustive is given


def simulate_case(case):
    """Check a case, in a process that is connected to the simulator."""
    torch.manual_seed(0)
    simulator.launched.clear()
    with normops.use_backend("triton"):
        case.check("cpu")
    assert simulator.launched, "no kernel ran in the simulator"


@pytest.mark.triton
@pytest.mark.parametrize("arch", ARCHITECTURES, ids="sm_{}".format)
def test_the_kernels_in_the_simulator(arch, subtests, request):
    sample = CASES[ARCHITECTURES.index(arch) * SAMPLE_STEP // 2 :: SAMPLE_STEP]
    with simulator.connected_process(arch) as process:
        for case in CASES if request.config.getoption("exhaustive") else sample:
            with subtests.test(str(case)):
                process.submit(simulate_case, case).result()


@pytest.mark.parametrize(
    ("function", "family"),
    [
        ("add_layer_norm", Rows),
        ("add_rms_norm", Rows),
        ("batch_norm", Channels),
        ("group_norm", Groups),
        ("instance_norm", Groups),
    ],
)
def test_the_cases_use_every_option(function, family):
    parameters = inspect.signature(getattr(normops, function)).parameters.values()
    options = {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
    assert options
    assert options <= {name for case in CASES if isinstance(case, family) for name in case.arguments()}


def test_the_cases_use_every_activation():
    assert {case.activation for case in CASES if isinstance(case, Channels)} == set(ACTIVATIONS)
