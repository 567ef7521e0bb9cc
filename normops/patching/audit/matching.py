"""Find the norm whose formula is the one that a forward computes."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from ...modules.calling import CHANNELS_LAST_ORDERS
from ..forms import ChannelForm, Form, GroupForm, Keeps, RowForm
from ..report import Unproved
from ..torch_state import autocasts_to_float32
from .algebra import Formula
from .effects import BatchNormCall, Child, Counter, Effect, GroupNormCall
from .operators import normalised
from .tensors import Run, Symbol, size_of

_ONE = Formula.constant(1)


def match(input: Symbol, result: Symbol, dtypes: set[torch.dtype]) -> Form:
    """`dtypes` are those of the arguments and of the module's tensors."""
    run = input.run
    if result.dims != input.dims:
        raise Unproved("its result is not shaped like its input")
    if narrower := {dtype for _, dtype in run.roundings} - dtypes:
        raise Unproved(f"it rounds to {narrower.pop()}")
    for name, dtype in ("input", run.call.dtype), ("gate", run.call.gate_dtype):
        if dtype not in (torch.float32, torch.bfloat16, torch.float16, None):
            raise Unproved(f"its {name} is {dtype}")
    effects = list(itertools.takewhile(lambda effect: not isinstance(effect, Child), run.effects))
    if len(run.effects) > len(effects) + 1:
        raise Unproved("it does more with its submodules than apply them in turn")
    if len(effects) == 1 and isinstance(effects[0], GroupNormCall):
        return _group_norm(input, result, effects[0])
    if effects:
        return _batch_norm(input, result, effects)
    if form := next(_row_norms(input, result), None) or next(_frozen_batch_norms(input, result), None):
        return form
    raise Unproved("its result is not that of a norm that normops has")


def _width(run: Run) -> int | None:
    return size if isinstance(size := size_of(run.channels), int) else None


def _attribute(name: str | None, run: Run, default: float, offset: float = 0.0) -> Formula:
    if name is None:
        return Formula.constant(default)
    return Formula.atom("attribute", name, run.channels) + Formula.constant(offset)


def _attribute_names(formula: Formula) -> list[str]:
    return sorted({str(atom.operand) for atom in formula.atoms() if atom.kind == "attribute"})


def _base(formula: Formula) -> Formula | None:
    """What is under the formula's root, if it has exactly one."""
    bases = {atom.operand for atom in formula.atoms() if atom.kind == "base"}
    return base if len(bases) == 1 and isinstance(base := bases.pop(), Formula) else None


def _keeps(input: Symbol) -> Keeps:
    kept = [when for value, when in input.run.saved if value.origin == input.origin]
    return Keeps.NEVER if input.run.may_copy_input else max(kept, default=Keeps.NEVER)


def _row_norms(input: Symbol, result: Symbol) -> Iterator[RowForm]:
    run, names = input.run, _attribute_names(result.formula)
    if (base := _base(result.formula)) is None or base.offset < 0 or len(names) > 2:
        return
    is_last, grouped = input.dims[-1] == run.channels, len(run.channels) > 1
    order = tuple(dict.fromkeys(at for axis in result.order for at, each in enumerate(input.dims) if axis in each))
    is_plain_rows = is_last and order == tuple(sorted(order)) and run.call.order is None
    gate = Formula.atom("argument", "gate", input.formula.axes())
    gates = itertools.product(("silu", "sigmoid"), (False, True)) if run.call.gate_dtype else [(None, False)]
    roles = [[*chosen, None, None][:2] for chosen in itertools.permutations([*names, None], len(names))]
    choices = itertools.product(gates, (False, True), roles, (0.0, 1.0), (False, True))
    for (activation, gate_first), center, (weight, bias), offset, weight_first in choices:
        if (bias and not center) or ((offset or weight_first) and not weight):
            continue
        if (grouped or weight_first) and (center or not is_plain_rows or (weight_first and (grouped or activation))):
            continue
        factor, scale = gate.through(activation) if activation else _ONE, _attribute(weight, run, 1, offset)
        inside = input.formula * (factor if gate_first else _ONE) * (scale if weight_first else _ONE)
        axes = frozenset(run.channels[-1:])
        eps = base.offset / (_base(normalised(inside, axes, center, 1.0)) or _ONE).offset  # a base is scaled
        unit = normalised(inside, axes, center, eps)
        y = unit * (_ONE if weight_first else scale) + _attribute(bias, run, 0)
        if y * (_ONE if gate_first else factor) != result.formula:
            continue
        rounded = [dtype for formula, dtype in run.roundings if formula == unit and formula != result.formula]
        yield RowForm(
            width=_width(run),
            dim=-1 if is_last else input.dims.index(run.channels),
            center=center,
            eps=eps,
            weight=weight,
            bias=bias,
            weight_offset=offset,
            weight_first=weight_first,
            round_to=rounded[-1] if rounded else None,
            out_dtype=result.dtype,
            order=None if order == tuple(sorted(order)) else order,
            group=run.channels[-1].size if grouped else None,
            gate=activation,
            gate_first=gate_first,
            keeps_input=_keeps(input),
        )


def _frozen_batch_norms(input: Symbol, result: Symbol) -> Iterator[ChannelForm]:
    run, names, base = input.run, _attribute_names(result.formula), _base(result.formula)
    if base is None or base.offset < 0 or len(variance := _attribute_names(base)) != 1 or len(names) not in (1, 2, 3):
        return
    # The kernels write contiguous or channels-last results, and the formula follows any order of its input.
    usual = run.call.order in (None, *CHANNELS_LAST_ORDERS)
    if input.dims[1:2] != (run.channels,) or not usual or result.order != input.order or run.call.gate_dtype:
        return
    rstd = (_attribute(variance[0], run, 1) + Formula.constant(base.offset)) ** -0.5
    for mean, weight, bias in itertools.permutations([*names, None, None][:3]):
        centred = input.formula - _attribute(mean, run, 0)
        if mean and centred * rstd * _attribute(weight, run, 1) + _attribute(bias, run, 0) == result.formula:
            frozen = ChannelForm(_width(run), mean, variance[0], weight, bias, base.offset, result.dtype)
            if torch.promote_types(input.dtype, result.dtype) == result.dtype:
                yield replace(frozen, keeps_input=False)


def _batch_norm(input: Symbol, result: Symbol, effects: Sequence[Effect]) -> ChannelForm:
    """One call of `F.batch_norm` on the input, after the batch has been counted or not."""
    run, (*counters, call) = input.run, effects
    if not isinstance(call, BatchNormCall) or run.call.gate_dtype or result.order != input.order:
        raise Unproved("its result is not that of a BatchNorm")
    expected = Formula.atom("batch_norm", (input.formula, input.dims, call), input.formula.axes())
    if result.formula != expected or result.dtype != input.dtype:
        raise Unproved("its result is not that of a BatchNorm")
    if run.call.rank in (4, 5) and run.call.order not in (None, *CHANNELS_LAST_ORDERS) and not run.synchronised:
        raise Unproved("the strides of its result are not known")
    counter = counters[0].name if len(counters) == 1 and isinstance(counters[0], Counter) else None
    cumulative = counter is not None and call.momentum == Counter(counter, incremented=True, inverted=True)
    numbers = [call.eps, 0.0 if cumulative else call.momentum]
    if (counters and not (counter and call.training)) or not all(isinstance(each, (int, float)) for each in numbers):
        raise Unproved("it does not count batches as a BatchNorm does")
    return ChannelForm(
        width=_width(run) if run.inspects_tensors else None,  # `batch_norm` checks the width itself
        running_mean=call.running_mean,
        running_var=call.running_var,
        weight=call.weight,
        bias=call.bias,
        eps=call.eps,
        dtype=result.dtype,
        training=bool(call.training),
        momentum=None if isinstance(call.momentum, Counter) else call.momentum,
        counter=counter,
        synchronised=run.synchronised,
        keeps_input=_keeps(input) == Keeps.ALWAYS,
    )


def _group_norm(input: Symbol, result: Symbol, call: GroupNormCall) -> GroupForm:
    """One call of `F.group_norm` or `F.instance_norm` on the input, with casts around it, which keep any strides."""
    run = input.run
    expected = Formula.atom("group_norm", (input.formula, input.dims, input.order, call), input.formula.axes())
    if result.formula != expected or run.call.gate_dtype or result.dtype not in (input.dtype, torch.float32):
        raise Unproved("its result is not that of a GroupNorm or an InstanceNorm")
    if result.order != input.order or (run.reorders and run.call.order is not None):
        raise Unproved("the strides of its result are not known")
    is_widened = (
        call.num_groups is not None and run.call.autocast and autocasts_to_float32("group_norm", run.call.device)
    )
    return GroupForm(
        width=_width(run),
        num_groups=call.num_groups,
        running_mean=call.running_mean,
        running_var=call.running_var,
        weight=call.weight,
        bias=call.bias,
        use_input_stats=bool(call.use_input_stats),
        momentum=call.momentum,
        eps=call.eps,
        input_dtype=input.dtype if is_widened else result.dtype,
        dtype=result.dtype,
        keeps_input=_keeps(input) == Keeps.ALWAYS,
    )
