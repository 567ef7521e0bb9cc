"""The registered ops, called directly: they pass opcheck, and raise on anything malformed."""

import itertools

import pytest
import torch
from oracle import randn
from torch.testing import assert_close

from normops.families.channels.call import ChannelCall
from normops.families.channels.declaration import ChannelGradients, ChannelOptions, ChannelTensors
from normops.families.groups.call import GroupCall
from normops.families.groups.declaration import GroupGradients, GroupOptions, GroupTensors
from normops.families.rows.call import RowCall
from normops.families.rows.declaration import RowSettings, RowTensors, resolve_options
from normops.families.rows.ops import ROWS


def calls(backend):
    """(op, arguments) for the forward and the backward of a few calls."""

    def new(*shape):
        return randn(*shape, device=backend.device, grad=False)

    rows = [RowTensors(new(2, 3, 8), new(2, 3, 8), new(8), new(8))]
    if backend.name != "cuda":
        seed = torch.tensor([7], device=backend.device)
        rows.append(RowTensors(new(2, 3, 8), None, new(8), None, new(2, 1, 8), new(2, 1, 8), new(2, 3, 8), seed))
    pairs = []
    for t in rows:
        o = resolve_options(t, RowSettings(True, 8, 1e-5, dropout_p=0.0 if t.seed is None else 0.2), rank=1)
        pairs.append((t, RowCall(o, backend.name, ROWS.needs([x is not None for x in t]))))
    for training in True, False:
        batches = torch.tensor(0, device=backend.device) if training else None
        t = ChannelTensors(new(3, 4, 8), new(3, 4, 8), new(4), new(4), new(4), new(4).abs(), batches)
        o = ChannelOptions(training, 0.1, 1e-5, "relu", torch.float32)
        pairs.append((t, ChannelCall(o, backend.name, ChannelGradients(True, True, True, True), training, True)))
    pairs.append(
        (t, ChannelCall(o, backend.name, ChannelGradients(True, True, False, True), False, True))
    )  # keeps no input
    if backend.name != "cuda":
        o, needs = GroupOptions(4, 1e-5, torch.float32, 0.1, "silu"), GroupGradients(True, True, True, True, True)
        t = GroupTensors(new(2, 4, 3, 2), new(4), new(4), new(2, 4, 1, 1), new(2, 4, 1, 1))
        pairs.append((t, GroupCall(o._replace(num_groups=2), backend.name, needs, False)))
        pairs.append((t._replace(running_mean=new(4), running_var=new(4)), GroupCall(o, backend.name, needs, True)))
    for t, call in pairs:
        op, wanted = call.forward_op()
        yield op, (*t, *call.options, backend.name, [bool(flag) for flag in wanted])
        outputs, family = op(t, call.options, backend.name, wanted), call.family()
        grads = [torch.randn_like(y) for y in outputs[: len(call.differentiable())]]
        inputs = family.backward_inputs(grads, family.saved_tensors(call.saved(t, outputs)))
        wanted = call.backward_wanted(inputs, call.needs)
        yield family.backward, (*inputs, *call.options, backend.name, [bool(flag) for flag in wanted])


def test_opcheck(kernels):
    for op, arguments in calls(kernels):
        assert set(torch.library.opcheck(op.overload, arguments).values()) == {"SUCCESS"}


def test_a_repeated_op_is_replayed_with_no_autograd(kernels, planned):
    if kernels == ("triton", "cpu"):
        pytest.skip("interpreted kernels have no machine code to replay")
    for op, arguments in calls(kernels):
        first, count = op.overload(*arguments), len(planned)
        assert_close(op.overload(*arguments), first, rtol=0, atol=0)
        assert len(planned) == count
        results = op.overload(arguments[0].detach().requires_grad_(), *arguments[1:])
        assert "Norm" not in str(results[0].grad_fn)


def test_malformed_tensors_raise(kernels):
    spoil = [lambda x: x.flatten()[:-1], lambda x: x.to(torch.int16), lambda x: x.double(), lambda x: x.to("meta")]
    for op, arguments in calls(kernels):
        for (index, name), change in itertools.product(enumerate(op.inputs._fields), spoil):
            if arguments[index] is not None and not (name == "batches" and change in spoil[1:3]):
                with pytest.raises((RuntimeError, ValueError, IndexError)):
                    op.overload(*arguments[:index], change(arguments[index]), *arguments[index + 1 :])


def test_any_mix_of_absent_tensors_flags_and_options_raises_or_runs(kernels):
    """None of these may reach a kernel with a null pointer or a wrong size."""
    outcomes = set()
    for op, arguments in calls(kernels):
        variants = [(i, None) for i in range(len(op.inputs._fields))]
        variants += [(i, not value) for i, value in enumerate(arguments) if isinstance(value, bool)]
        variants += [
            (i, value + step) for i, value in enumerate(arguments) if type(value) is int for step in (-5, -1, 1)
        ]
        variants += [
            (i, other)
            for i, value in enumerate(arguments)
            if isinstance(value, torch.dtype)
            for other in (torch.int8, torch.float64)
        ]
        flags = arguments[-1]
        variants += [
            (len(arguments) - 1, [flag != (i == j) for j, flag in enumerate(flags)]) for i in range(len(flags))
        ]
        variants += [(len(arguments) - 1, flags[1:]), (len(arguments) - 2, "reference")]
        for index, value in variants:
            changed = (*arguments[:index], value, *arguments[index + 1 :])
            try:
                outcomes.add([result.numel() > 0 for result in op.overload(*changed)] == changed[-1])
            except (RuntimeError, ValueError, IndexError, TypeError):
                outcomes.add("refused")
    assert outcomes == {True, "refused"}
