"""The route of a call, and what follows from a family's declaration."""

import inspect

import pytest
import torch

import normops
from normops.backends import choice, cpu
from normops.families.channels.declaration import ChannelSettings, ChannelTensors
from normops.families.family import Family
from normops.families.rows.declaration import RowSettings, RowTensors
from normops.families.rows.ops import ROW_BACKWARD
from normops.runtime import replay
from normops.runtime.route import Route, Situation, choose_route

# From the highest precedence to the lowest.
TABLE = [
    ({"has_own_meaning": True}, Route.SUBCLASS),
    ({"is_sharded": True}, Route.SHARDED),
    ({"needs_formula": True}, Route.FORMULA),
    ({"needs_torch": True}, Route.TORCH),
    ({"formula_requested": True}, Route.FORMULA),
    ({"inductor_takes_forward": True, "inductor_takes_backward": True}, Route.FORMULA),
    ({"has_kernels": False}, Route.TORCH),
    ({"kernels_fuse_all": False}, Route.COMPOSED),
    ({"inductor_takes_forward": True}, Route.FORMULA_FORWARD),
    ({}, Route.KERNELS),
]


def test_the_first_row_that_holds_decides():
    facts = {}
    for row, route in reversed(TABLE):
        facts |= row
        assert choose_route(Situation(**row)) is route
        assert choose_route(Situation(**facts)) is route


def test_what_a_back_end_does_not_support_is_composed_around_its_kernels(monkeypatch, planned):
    x, gate = torch.randn(2, 4, 8).unbind()
    fused = normops.rms_norm(x, [8], gate=gate)
    monkeypatch.setattr(cpu, "FEATURES", cpu.FEATURES - {"gate"})
    assert not choice.supports("cpu", "gate")
    composed = normops.rms_norm(x, [8], gate=gate.requires_grad_())
    assert composed.grad_fn.name() == "MulBackward0"
    assert planned == [("row_forward", "cpu")] * 2
    torch.testing.assert_close(composed, fused)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm", "batch_norm"])
def test_a_public_function_hands_over_each_argument_in_its_declared_place(name, monkeypatch):
    function = getattr(normops, name)
    records = (ChannelTensors, ChannelSettings) if name == "batch_norm" else (RowTensors, RowSettings)
    monkeypatch.setattr(replay, "replay", lambda tensors, settings, *_: (tensors, settings))
    given = {name: name for name in inspect.signature(function).parameters if name != "process_group"}
    given |= {"quantize": None} if "quantize" in given else {}  # any other value is unpacked on the way
    handed = {}
    for record, values in zip(records, function(**given)):
        handed |= record._make(values)._asdict()
    handed["num_batches_tracked"] = handed.get("batches")
    assert {name: handed[name] for name in given} == given


def test_a_family_whose_backward_does_not_take_its_results_gradients_is_refused():
    with pytest.raises(TypeError, match="row_backward must start with d_sum"):
        Family("Node", RowTensors, RowSettings, results=("sum",), backward=ROW_BACKWARD)
