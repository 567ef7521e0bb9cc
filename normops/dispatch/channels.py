"""Check a BatchNorm, and send it along its route."""

import torch
from torch import Tensor

from .._compat import has_function_mode, is_exporting, statically_true, untraced, uses_native_batch_norm
from ..backends import choice
from ..backends.channels import mask_is_aligned
from ..families import checks
from ..families.activations import check_activation
from ..families.channels import formula
from ..families.channels.call import ChannelCall
from ..families.channels.checks import check_counter, check_cumulative_average, check_forward
from ..families.channels.declaration import RUN_TIME_NUMBERS, ChannelOptions, ChannelSettings, ChannelTensors, is_frozen
from ..families.channels.ops import CHANNELS
from ..families.collectives import Group
from ..families.layouts import is_channels_last, is_contiguous
from ..runtime.arguments import beyond_kernels, check_types, gradients_needed
from ..runtime.autograd import run_kernels
from ..runtime.route import Route, Situation, choose_route
from ..runtime.subclasses import has_own_meaning, is_dtensor, widened
from . import inductor
from .settings import by_name


def run_channels(tensors: ChannelTensors, settings: ChannelSettings, group: Group | None) -> Tensor:
    """BatchNorm, over the ranks of `group` if there is one."""
    check_types(tensors)
    input, options = tensors.input, untraced(_resolve, tensors, settings)
    if not options.training or (group is not None and torch.distributed.get_world_size(group) == 1):
        group = None
    if tensors.batches is not None and not options.training:
        tensors = tensors._replace(batches=None)
    if tensors.batches is not None and tensors.batches.device != input.device:
        return _counted_elsewhere(tensors, tensors.batches, settings, group)
    own_meaning = has_own_meaning(tensors)
    if not own_meaning:
        if input.dim() == 1 and statically_true(input.numel() == 0):  # no batch and no channels, which torch allows
            return formula.stock_batch_norm(tensors, options)
        _check(tensors, options, group)
        if untraced(lambda: input.size(1) == 0):
            return formula.add_and_activate(input.clone(), tensors.residual, options)

    situation, backend = _observe(tensors, options, group, own_meaning)
    route = choose_route(situation)
    if route is Route.SUBCLASS:
        return _on_subclasses(tensors, options, group)
    if route is Route.TORCH or route is Route.SHARDED:  # DTensor has its own rules for torch's operator
        return _on_torch(tensors, options, group)
    if group is None and _is_permuted_on_cuda(input, options):
        is_native = uses_native_batch_norm(input, tensors.weight, tensors.bias, options.training, options.eps)
        if is_native is None:
            return _on_torch(tensors, options, None)
        if is_native and input.dim() > 2 and is_contiguous(_create_dense_like(input).movedim(1, -1)):
            options = options._replace(channels_last=True)
        elif is_native:  # no kernel writes this layout
            y = run_channels(tensors._replace(input=input.contiguous()), settings, None)
            return torch.empty_like(input).copy_(y)
    if route is Route.FORMULA:
        return formula.batch_norm(tensors, options, group)
    call = _call(tensors, options, backend, group)
    result = run_kernels(call, call.with_moments(tensors), settings if group is None else None)
    assert isinstance(result, Tensor)
    return result


def _create_dense_like(input: Tensor) -> Tensor:
    """A meta tensor with the strides that torch's own CUDA kernels give their result. cuDNN's results are ours."""
    return torch.empty_like(input, device="meta")


def _is_permuted_on_cuda(input: Tensor, options: ChannelOptions) -> bool:
    """Whether the dimensions of a CUDA tensor are in neither the contiguous nor the channels-last order in memory."""
    if not input.is_cuda or options.channels_last or is_contiguous(input):
        return False
    return not is_contiguous(_create_dense_like(input))


def _resolve(tensors: ChannelTensors, settings: ChannelSettings) -> ChannelOptions:
    given = by_name(settings, RUN_TIME_NUMBERS, optional=["momentum"])
    given["training"] = bool(settings.training)
    return ChannelOptions(
        **given,
        residual_dtype=None if tensors.residual is None else tensors.residual.dtype,
        channels_last=is_channels_last(tensors.input),
    )


def _check(tensors: ChannelTensors, options: ChannelOptions, group: Group | None) -> None:
    untraced(check_forward, tensors, options, group is not None)
    check_not_differentiated("batch_norm", tensors.running_mean, tensors.running_var)


def check_not_differentiated(function: str, running_mean: Tensor | None, running_var: Tensor | None) -> None:
    for name, running in ("running_mean", running_mean), ("running_var", running_var):
        if running is not None and running.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"{function} is not differentiable with respect to {name}, which requires grad")


def _observe(
    tensors: ChannelTensors, options: ChannelOptions, group: Group | None, own_meaning: bool
) -> tuple[Situation, str]:
    """The facts that decide the route, and the back end. Choosing one may build it, so none is chosen in vain."""
    input, requested = tensors.input, choice.requested.name
    sharded = is_dtensor(input)
    servable = not (own_meaning or sharded or beyond_kernels(input, tensors, empty_is_fine=group is not None))
    backend = choice.choose(requested, input.device, "channel", input.dtype) if servable else choice.REFERENCE
    to_inductor = servable and requested is None and group is None and torch.compiler.is_compiling()
    whole = to_inductor and inductor.takes_channels(tensors, options)
    situation = Situation(
        has_own_meaning=own_meaning,
        is_sharded=sharded,
        needs_torch=not servable,  # under a transform, only torch's operator may move the running statistics
        formula_requested=requested == choice.REFERENCE,
        inductor_takes_forward=whole,
        inductor_takes_backward=whole,
        has_kernels=choice.has_kernels(backend),
    )
    return situation, backend


def _call(tensors: ChannelTensors, options: ChannelOptions, backend: str, group: Group | None) -> ChannelCall:
    """Decide what the forward keeps for the backward."""
    input, needs = tensors.input, CHANNELS.needs(gradients_needed(tensors))
    updates = options.training and (tensors.running_mean is not None or tensors.batches is not None)
    frozen = any(needs) and is_frozen(options, needs)
    # ReLU's bits take the place of the residual, and in a frozen norm of the input too. That is worth extra launches.
    masked = any(needs) and options.activation == "relu"
    masked = masked and (
        frozen or (tensors.residual is not None and _mask_is_free(input, options.channels_last, backend))
    )
    if torch.compiler.is_compiling() and not frozen and inductor.may_relayout(input, options):
        # The backward finds the layout from the saved input. The order of a mask would depend on Inductor's choice.
        options, masked = options._replace(follows_input=True), False
    return ChannelCall(options, backend, needs, updates, masked, group)


def _mask_is_free(input: Tensor, channels_last: bool, backend: str) -> bool:
    """Whether the back end keeps ReLU's bits with no extra launch."""
    if choice.supports(backend, "unaligned_mask"):
        return True
    return statically_true(mask_is_aligned(input.shape, channels_last))


def always_keeps_mask(input: Tensor, activation: str | None, frozen: bool) -> bool:
    """Whether a call with a residual is sure to keep ReLU's bits for the backward. If not, it may keep the residual."""
    if activation != "relu" or frozen:
        return activation == "relu"
    if torch.compiler.is_compiling():
        return False
    if input.device.type not in ("cpu", "cuda"):
        return True
    backend = choice.choose(choice.requested.name, input.device)
    may_be_transposed = input.is_cuda and input.dim() == 3 and not input.is_contiguous()  # cuDNN then decides
    formats = (False, True) if may_be_transposed else (is_channels_last(input),)
    return all(_mask_is_free(input, channels_last, backend) for channels_last in formats)


def _counted_elsewhere(
    tensors: ChannelTensors, batches: Tensor, settings: ChannelSettings, group: Group | None
) -> Tensor:
    """Training with a counter on another device. A loader that finds none in a checkpoint leaves it on `meta`."""
    untraced(check_counter, batches)
    count = None
    if settings.momentum is None and tensors.running_mean is not None:
        if batches.is_meta:
            raise RuntimeError("momentum=None is a cumulative average, but num_batches_tracked is on the meta device")
        count = batches.to(tensors.input.device)
    y = run_channels(tensors._replace(batches=count), settings, group)
    batches.add_(1)
    return y


def _on_torch(tensors: ChannelTensors, options: ChannelOptions, group: Group | None) -> Tensor:
    """torch's own operator wherever it does the job, and else the formula."""
    input, mean, var = tensors.input, tensors.running_mean, tensors.running_var
    dtypes = {x.dtype for x in (tensors.weight, tensors.bias, mean, var) if x is not None}
    if group is not None or not (dtypes <= {input.dtype} or dtypes == {torch.float32}):
        return formula.batch_norm(tensors, options, group)
    has_no_values = input.is_meta or is_exporting() or torch.compiler.is_compiling()
    if options.momentum is None and tensors.batches is not None and has_no_values:
        return formula.batch_norm(tensors, options, None)  # torch's operator would read the count on the host
    if not options.training and any(needs := CHANNELS.needs(gradients_needed(tensors))) and not is_exporting():
        if is_frozen(options, needs) and not is_dtensor(input) and not has_function_mode():
            return formula.batch_norm(tensors, options, None)  # torch's operator would keep the input
        # torch saves the buffers themselves, and a training step may move them before the backward.
        assert mean is not None and var is not None
        tensors = tensors._replace(running_mean=mean.clone(), running_var=var.clone())
    return formula.stock_batch_norm(tensors, options)


def _on_subclasses(tensors: ChannelTensors, options: ChannelOptions, group: Group | None) -> Tensor:
    """BatchNorm. torch has no function for a synchronised batch, so that is composed from its operators."""
    check_activation(options.activation)
    checks.same_shape("residual", tensors.residual, tensors.input.shape, "input")
    check_cumulative_average(tensors, options)
    if tensors.batches is not None:
        check_counter(tensors.batches)
    if group is not None:
        return formula.batch_norm(tensors, options, group)
    weight, bias = widened(tensors.weight, tensors.input), widened(tensors.bias, tensors.input)
    # Not _replace, whose result Dynamo in torch 2.11 cannot carry across a graph break in the subclass's code.
    tensors = ChannelTensors(
        tensors.input, tensors.residual, weight, bias, tensors.running_mean, tensors.running_var, tensors.batches
    )
    return formula.stock_batch_norm(tensors, options)
