"""Check a GroupNorm or an InstanceNorm, and send it along its route."""

import torch
from torch import Tensor

from .._compat import has_autocast_rule, statically_true, untraced
from ..backends import choice
from ..families.activations import check_activation
from ..families.groups import formula
from ..families.groups.call import GroupCall
from ..families.groups.checks import check_forward, check_input, check_modulation
from ..families.groups.declaration import RUN_TIME_NUMBERS, GroupOptions, GroupSettings, GroupTensors, modulation_shape
from ..families.groups.ops import GROUPS, has_adjacent_channels
from ..families.layouts import compute_dtype, is_same_shape
from ..families.rows.declaration import RowSettings, RowTensors
from ..runtime.arguments import as_size, beyond_kernels, check_types, gradients_needed
from ..runtime.autograd import run_kernels
from ..runtime.route import Route, Situation, choose_route
from ..runtime.subclasses import has_own_meaning, is_dtensor, widened
from . import inductor
from .channels import check_not_differentiated
from .rows import run_rows
from .settings import by_name

# The kinds of device on which the installed torch's autocast runs group_norm in float32.
_AUTOCAST_TO_FLOAT32 = tuple(kind for kind in ("cpu", "cuda", "xpu", "mps") if has_autocast_rule("group_norm", kind))


def run_groups(tensors: GroupTensors, settings: GroupSettings) -> Tensor:
    """The result of a call that normalises by the input's own statistics."""
    check_types(tensors)
    options, own_meaning = untraced(_resolve, tensors, settings), has_own_meaning(tensors)
    if not own_meaning:
        untraced(check_forward, tensors, options)
        check_not_differentiated("instance_norm", tensors.running_mean, tensors.running_var)

    situation, backend = _observe(tensors, options, own_meaning)
    route = choose_route(situation)
    if route is Route.SUBCLASS:
        return _on_subclasses(tensors, options, settings.instance)
    if route is Route.TORCH or route is Route.SHARDED:  # DTensor has its own rules for torch's operator
        return _on_torch(tensors, options, settings.instance)
    if route is Route.FORMULA:
        return formula.group_norm(tensors, options)
    if route is Route.COMPOSED:
        return _composed(tensors, options)
    if torch.compiler.is_compiling() and tensors.input.dim() == 4 and not options.channels_last:
        options = options._replace(follows_input=True)  # Inductor may run the convolutions around it channels-last
    tensors = _expand_modulation(tensors)
    call = GroupCall(options, backend, GROUPS.needs(gradients_needed(tensors)), tensors.running_mean is not None)
    result = run_kernels(call, tensors, settings)
    assert isinstance(result, Tensor)
    return result


def _resolve(tensors: GroupTensors, settings: GroupSettings) -> GroupOptions:
    """Check the input's shape, and resolve the defaults."""
    input, device = tensors.input, tensors.input.device.type
    if not settings.instance and isinstance(settings.num_groups, (bool, float, str, type(None))):
        raise TypeError(f"num_groups must be an int, not {type(settings.num_groups).__name__}")
    num_groups = None if settings.instance else as_size(settings.num_groups)
    check_input(input, num_groups)
    autocast = not settings.instance and device in _AUTOCAST_TO_FLOAT32 and torch.is_autocast_enabled(device)
    given = by_name(settings, RUN_TIME_NUMBERS)
    del given["instance"]
    given["num_groups"] = (input.size(1) or 1) if num_groups is None else num_groups
    out_dtype = compute_dtype(input.dtype) if autocast else input.dtype
    return GroupOptions(**given, out_dtype=out_dtype, channels_last=has_adjacent_channels(input))


def _observe(tensors: GroupTensors, options: GroupOptions, own_meaning: bool) -> tuple[Situation, str]:
    """The facts that decide the route, and the back end. Choosing one may build it, so none is chosen in vain."""
    input, requested = tensors.input, choice.requested.name
    sharded = is_dtensor(input)
    servable = not (own_meaning or sharded or beyond_kernels(input, tensors))
    backend = choice.choose(requested, input.device, "group", input.dtype) if servable else choice.REFERENCE
    fused = choice.supports(backend, "groups")
    to_inductor = servable and requested is None and torch.compiler.is_compiling()
    whole = to_inductor and inductor.takes_groups(tensors, options)
    situation = Situation(
        has_own_meaning=own_meaning,
        is_sharded=sharded,
        needs_torch=not servable,  # under a transform, only torch's operator may move the running statistics
        formula_requested=requested == choice.REFERENCE,
        inductor_takes_forward=whole,
        inductor_takes_backward=whole,
        # The composed route makes more passes than torch's operator, so it serves only a back end that is named.
        has_kernels=choice.has_kernels(backend) and (fused or requested is not None),
        kernels_fuse_all=fused,
    )
    return situation, backend


def _expand_modulation(tensors: GroupTensors) -> GroupTensors:
    """The kernels take a scale and a shift for each sample and channel. Autograd reduces the gradient of any other."""
    shape = modulation_shape(tensors.input)

    def expand(x: Tensor | None) -> Tensor | None:  # in the compute type, so that the terms of that sum are not rounded
        return x if x is None or is_same_shape(x.shape, shape) else x.to(compute_dtype(x.dtype)).expand(shape)

    return tensors._replace(scale=expand(tensors.scale), shift=expand(tensors.shift))


def _composed(tensors: GroupTensors, options: GroupOptions) -> Tensor:
    """A LayerNorm kernel over each group, with the formula's other steps around it."""
    groups, wide = formula.by_group(tensors.input, options), compute_dtype(tensors.input.dtype)
    settings = RowSettings(center=True, normalized_shape=groups.shape[2:], eps=options.eps, out_dtype=wide)
    n = run_rows(RowTensors(groups), settings)
    assert isinstance(n, Tensor)
    if tensors.running_mean is not None:
        formula.move_running_stats(tensors, *formula.group_moments(groups.detach().to(wide)), options)
    return formula.after_normalising(n.flatten(1, 2), tensors, options)


def _on_torch(tensors: GroupTensors, options: GroupOptions, instance: bool) -> Tensor:
    """torch's own operator wherever it does the job, and else the formula."""
    input = tensors.input
    vectors = tensors.weight, tensors.bias, tensors.running_mean, tensors.running_var
    dtypes = {x.dtype for x in vectors if x is not None}
    takes_float32 = instance or input.device.type == "cpu" or options.out_dtype == torch.float32
    if not (dtypes <= {input.dtype} or (takes_float32 and dtypes == {torch.float32})):
        return formula.group_norm(tensors, options)
    if instance and untraced(
        lambda: statically_true(input.numel() == 0)
    ):  # torch's would make the running statistics NaN
        return formula.group_norm(tensors, options)
    return formula.stock_group_norm(tensors, options, instance)


def _on_subclasses(tensors: GroupTensors, options: GroupOptions, instance: bool) -> Tensor:
    """torch's function, on the tensors as they are."""
    input = tensors.input
    check_activation(options.activation)
    check_modulation("scale", tensors.scale, input)
    check_modulation("shift", tensors.shift, input)
    weight, bias = widened(tensors.weight, input), widened(tensors.bias, input)
    # Not _replace, whose result Dynamo in torch 2.11 cannot carry across a graph break in the subclass's code.
    tensors = GroupTensors(input, weight, bias, tensors.scale, tensors.shift, tensors.running_mean, tensors.running_var)
    return formula.stock_group_norm(tensors, options, instance)
