"""The boundary with C++ fails loudly: Python and csrc/abi.h agree on every name and type, or nothing runs."""

import dataclasses

import pytest
import torch

import normops
from normops.backends import arguments, build, native
from normops.backends.plan import Packed
from normops.families.activations import ACTIVATIONS
from normops.families.rows.declaration import RowSettings, RowTensors, resolve_options
from normops.families.rows.ops import ROW_FORWARD
from normops.runtime import plans

ROWS, CHANNELS = build.cpu_library("row", torch.float32), build.cpu_library("channel", torch.float32)


@pytest.fixture
def values(monkeypatch, planned):
    """What the cpu back end puts in the struct of a LayerNorm's forward."""
    seen, struct_words = [], arguments.struct_words
    with monkeypatch.context() as patch:
        patch.setattr(arguments, "struct_words", lambda *given: seen.append(given[-1]) or struct_words(*given))
        normops.layer_norm(torch.randn(4, 8), [8], torch.ones(8))
    return seen[0]


def test_a_field_renamed_in_cpp_raises_and_changes_nothing(monkeypatch, planned):
    fields = {name.replace("eps", "epsilon"): field for name, field in native.fields(CHANNELS, "channel").items()}
    monkeypatch.setattr(native, "fields", lambda library, family: fields)
    norm = normops.BatchNorm1d(8)
    with pytest.raises(TypeError, match=r"no value for \['epsilon'\], and no field for \['eps'\]"):
        norm(torch.randn(4, 8))
    assert norm.num_batches_tracked == 0
    assert not norm.running_mean.any()


def test_an_option_that_the_struct_lacks_raises(values):
    with pytest.raises(TypeError, match=r"no field for \['negative_slope'\]"):
        arguments.struct_words(ROWS, "row", values | {"negative_slope": 0.01})


@pytest.mark.parametrize(("name", "value"), [("eps", None), ("eps", 1), ("rows", 4.0), ("rows", None), ("weight", 0)])
def test_a_value_of_the_wrong_type_raises(values, name, value):
    with pytest.raises(TypeError, match=f" {name} of the {ROWS} library cannot hold {value}"):
        arguments.struct_words(ROWS, "row", values | {name: value})


@pytest.mark.parametrize(
    ("name", "dtype"), [("weight", torch.float8_e5m2), ("bias", torch.int64), ("seed", torch.half)]
)
def test_a_tensor_of_another_dtype_raises(values, name, dtype):
    with pytest.raises(TypeError, match=f"{name} of the {ROWS} library cannot hold .*{dtype}"):
        arguments.struct_words(ROWS, "row", values | {name: dataclasses.replace(values["weight"], dtype=dtype)})


def test_an_unknown_dtype_has_no_code(values):
    with pytest.raises(TypeError, match=r"no code for torch\.complex64"):
        arguments.struct_words(ROWS, "row", values | {"round_to": torch.complex64})


def test_the_library_lists_every_activation():
    assert set(native.enumerators(ROWS, "activations")) == {"none", *(a.replace("_", "") for a in ACTIVATIONS)}


def test_a_kernel_refuses_an_input_of_an_unknown_dtype():
    x = torch.randn(4, 8)
    options = resolve_options(RowTensors(x), RowSettings(True, 8, 1e-5), rank=1)
    plan = plans.plan_for(ROW_FORWARD, RowTensors(x), options, "cpu", ROW_FORWARD.outputs(output=True))
    (step,) = plan.steps
    address, _dtype, *rest = step.packed.words
    spoilt = dataclasses.replace(step, packed=Packed(step.packed.function, [address, 99, *rest]))
    with pytest.raises(RuntimeError, match="the kernels take float16, bfloat16, float32 or float64"):
        dataclasses.replace(plan, launches=[spoilt]).run(RowTensors(x))


def test_a_kernel_refuses_the_input_of_another_library(values):
    words = arguments.struct_words(ROWS, "row", values)
    words[1] = native.enumerators(ROWS, "dtypes")["float16"]
    without_tensors = [word if isinstance(word, int | float) else 0 for word in words]
    launch = native.NativeLaunch(Packed(native.address(ROWS, "host_row_forward"), without_tensors), torch.device("cpu"))
    with pytest.raises(RuntimeError, match="this library's kernels take input of another dtype"):
        launch.run([])


def test_a_step_cannot_name_a_slot_that_its_plan_lacks():
    lowered = native.extension().Plan("test", 2, [], None)
    with pytest.raises(RuntimeError, match="word 0 cannot hold the address of slot 2"):
        lowered.launch(1, [0], [(0, 2)], [])
