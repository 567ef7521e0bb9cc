"""Check a LayerNorm or an RMSNorm, and send it along its route."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._compat import guard_or_false, has_autocast_rule, has_function_mode, is_exporting, is_transformed, untraced
from ..backends import choice
from ..families import checks
from ..families.family import SEED_LIMIT
from ..families.formulas import in_format
from ..families.layouts import compute_dtype, is_same_shape
from ..families.rows import formula
from ..families.rows.call import QuantizingCall, RowCall
from ..families.rows.checks import check_call, check_normalized_shape, check_settings
from ..families.rows.declaration import (
    FLOAT_SETTINGS,
    PER_SAMPLE,
    RowOptions,
    RowSettings,
    RowTensors,
    features,
    is_modulated,
    kernels_can_quantize,
    resolve_options,
    sample_dims,
)
from ..families.rows.ops import ROWS
from ..families.rows.quantization import Quantization
from ..runtime import replay
from ..runtime.arguments import as_float, as_size, beyond_kernels, check_types, gradients_needed
from ..runtime.autograd import run_kernels
from ..runtime.replay import Results
from ..runtime.route import Route, Situation, choose_route
from ..runtime.subclasses import has_own_meaning, is_dtensor, widened
from . import inductor
from .wrapped_rows import nested_rows, sharded_rows

# The kinds of device on which the installed torch's autocast runs layer_norm (True) and rms_norm (False) in float32.
_AUTOCAST_TO_FLOAT32 = {
    center: tuple(device for device in ("cpu", "cuda", "xpu", "mps") if has_autocast_rule(name, device))
    for center, name in ((True, "layer_norm"), (False, "rms_norm"))
}


def run_rows(tensors: RowTensors, settings: RowSettings) -> Results:
    """y, or (y, h) if the call has an add step. A quantised y is two results: the data and the scale.

    The caller has a static scale already, so any tensor may stand in its place.
    """
    check_types(tensors)
    if settings.quantize is not None:
        _refuse_gradients(tensors)
    if tensors.input.is_nested:
        return nested_rows(run_rows, tensors, settings)
    options = untraced(_resolve, tensors, settings)
    own_meaning = has_own_meaning(tensors)
    if not own_meaning:
        if tensors.input.is_complex() and not settings.center and _is_plain(tensors, settings):  # only torch has this
            return torch.rms_norm(tensors.input, settings.sizes(), tensors.weight, settings.eps)
        untraced(check_call, tensors, options)
        if has_function_mode() and _is_plain(tensors, settings) and _has_uniform_dtype(tensors):
            return formula.stock_norm(tensors.input, tensors.weight, tensors.bias, options)  # as the mode returns it

    situation, backend = _observe(tensors, settings, options, own_meaning)
    route = choose_route(situation)
    if route is Route.SUBCLASS:
        return _results(*_on_subclasses(tensors, options, settings.out_dtype), tensors, options)
    if route is Route.SHARDED:
        return sharded_rows(run_rows, tensors, settings, options)
    if route is Route.TORCH or route is Route.FORMULA:
        return _results(*formula.row_norm(tensors, options, stock=route is Route.TORCH), tensors, options)
    if route is Route.COMPOSED:
        return _composed(tensors, settings, options)
    tensors = _expand_modulation(tensors, options)
    if options.quantize_dtype is not None:
        return _run_quantizing(QuantizingCall(options, backend, tensors.static_scale is not None), tensors, settings)
    call = RowCall(options, backend, ROWS.needs(gradients_needed(tensors)), inline=route is Route.FORMULA_FORWARD)
    return run_kernels(call, tensors, settings)


def _refuse_gradients(tensors: RowTensors) -> None:
    transformed = is_transformed(tensors)
    for name, x, needed in zip(tensors._fields, tensors, gradients_needed(tensors)):
        if needed or (transformed and x is not None and unpack_dual(x).tangent is not None):
            raise RuntimeError(
                f"quantize is for inference and has no gradient, but {name} needs one: "
                "call it under torch.no_grad() or torch.inference_mode()"
            )


def _resolve(tensors: RowTensors, settings: RowSettings) -> RowOptions:
    """Check the settings, as plain Python numbers, and resolve their defaults."""
    input, center, quantize = tensors.input, settings.center, settings.quantize
    shape = [as_size(size) for size in settings.sizes()]
    plain: dict[str, Any] = {name: as_float(getattr(settings, name)) for name in FLOAT_SETTINGS}
    if settings.eps is not None or center:
        plain["eps"] = as_float(settings.eps)  # type: ignore[arg-type]
    if settings.dim is not None:
        plain["dim"] = operator.index(settings.dim)
    device = input.device.type
    autocast = device in _AUTOCAST_TO_FLOAT32[center] and torch.is_autocast_enabled(device)
    if autocast and settings.out_dtype is None and quantize is None:
        plain["out_dtype"] = torch.promote_types(input.dtype, torch.float32)
    settings = settings._replace(**plain)
    check_normalized_shape(input, shape, settings.dim, center)
    check_settings(settings, tensors.weight is not None)
    if quantize is not None and quantize.block is not None:
        settings = settings._replace(quantize=Quantization(quantize.dtype, operator.index(quantize.block)))
    return resolve_options(tensors, settings, len(shape))


def _observe(
    tensors: RowTensors, settings: RowSettings, options: RowOptions, own_meaning: bool
) -> tuple[Situation, str]:
    """The facts that decide the route, and the back end. Choosing one may build it, so none is chosen in vain."""
    input, requested = tensors.input, choice.requested.name
    sharded = is_dtensor(input)
    servable = not (own_meaning or sharded or beyond_kernels(input, tensors) or _mixes_float64(tensors, options))
    backend = choice.REFERENCE
    if servable:  # the backward's kernel gets h as its input
        backend = choice.choose(requested, input.device, "row", input.dtype, options.sum_dtype)
    to_inductor = servable and requested is None and torch.compiler.is_compiling()
    whole = to_inductor and inductor.takes_rows(tensors, options, any(gradients_needed(tensors)))
    fuses_all = all(choice.supports(backend, feature) for feature in features(tensors, options))
    situation = Situation(
        has_own_meaning=own_meaning,
        is_sharded=sharded,
        needs_formula=torch.jit.is_tracing() and not _traces_as_one_node(tensors, settings),
        needs_torch=is_exporting() or has_function_mode(),
        formula_requested=requested == choice.REFERENCE,
        inductor_takes_forward=whole or (to_inductor and inductor.takes_row_forward(tensors, options)),
        inductor_takes_backward=whole,
        has_kernels=choice.has_kernels(backend),
        kernels_fuse_all=fuses_all and _kernels_take_quantization(tensors, options),
    )
    return situation, backend


def _kernels_take_quantization(tensors: RowTensors, options: RowOptions) -> bool:
    return options.quantize_dtype is None or kernels_can_quantize(tensors.input, options)


def _mixes_float64(tensors: RowTensors, options: RowOptions) -> bool:
    dtypes = [x.dtype for name, x in zip(tensors._fields, tensors) if x is not None and name != "static_scale"]
    dtypes += [options.out_dtype, options.sum_dtype or options.input_dtype]
    return len({dtype == torch.float64 for dtype in dtypes}) > 1


def _is_plain(tensors: RowTensors, settings: RowSettings) -> bool:
    """Whether the call has only the arguments of torch's function."""
    if tensors.residual is not None or tensors.input_scale is not None or is_modulated(tensors):
        return False
    defaults = RowSettings(settings.center, settings.normalized_shape, settings.eps)
    return all(value == default for value, default in zip(settings, defaults))  # Dynamo 2.11 cannot compare records


def _has_uniform_dtype(tensors: RowTensors) -> bool:
    return all(x is None or x.dtype == tensors.input.dtype for x in tensors)


def _traces_as_one_node(tensors: RowTensors, settings: RowSettings) -> bool:
    """Whether torch.jit.trace records torch's operator, with constant sizes, or the formula, which takes any.

    ONNX export by tracing has no RMSNorm. Sizes that were read off a tensor may change, unless a parameter fixes them.
    """
    fixed = tensors.weight is not None or tensors.bias is not None
    return settings.center and (fixed or not any(isinstance(size, Tensor) for size in settings.sizes()))


def _results(y: Tensor, h: Tensor, tensors: RowTensors, options: RowOptions) -> Results:
    """What `run_rows` gives, from a y that is yet to be quantised."""
    sums = () if options.sum_dtype is None else (in_format(h, options.channels_last),)
    if options.quantize_dtype is not None:
        return *formula.quantize(y, tensors, options), *sums
    return (y, *sums) if sums else y


def _expand_modulation(tensors: RowTensors, options: RowOptions) -> RowTensors:
    """The kernels take a whole gate, and one row of the others for each sample. Autograd reduces what is expanded."""
    full = tensors.input.shape

    def expand(x: Tensor, shape: Sequence[int]) -> Tensor:  # in the compute type, so that no term of a sum is rounded
        return x.to(compute_dtype(x.dtype)).expand(shape)

    given = {name: getattr(tensors, name) for name in PER_SAMPLE if getattr(tensors, name) is not None}
    samples = {name: sample_dims(x.shape, full, options) for name, x in given.items()}
    if None in samples.values() or len(set(samples.values())) > 1:
        shape = _shape_of_samples([x.shape for x in given.values()], full, options)
        count = sample_dims(shape, full, options)
        tensors = tensors._replace(**{name: expand(x, shape) for name, x in given.items() if samples[name] != count})
    if tensors.gate is not None and not is_same_shape(tensors.gate.shape, full):
        tensors = tensors._replace(gate=expand(tensors.gate, full))
    return tensors


def _shape_of_samples(shapes: Sequence[Sequence[int]], full: Sequence[int], options: RowOptions) -> list[int]:
    """The smallest shape with one row for each sample that all these shapes broadcast to."""
    shape = list(full)
    for dim in reversed(range(len(full))):
        if not options.first <= dim < options.last:
            if any(len(own) >= len(full) - dim and not guard_or_false(own[dim - len(full)] == 1) for own in shapes):
                break
            shape[dim] = 1
    return shape


def _run_quantizing(call: QuantizingCall, tensors: RowTensors, settings: RowSettings) -> Results:
    """As `run_kernels`, with no autograd."""
    if not torch.compiler.is_compiling():
        if (results := replay.run_call(call, tensors, settings)) is not None:  # type: ignore[arg-type]
            return results
    if call.seed_name() is not None:
        tensors = tensors._replace(seed=torch.randint(SEED_LIMIT, (1,), device=tensors.input.device))
    op, wanted = call.forward_op()
    outputs = op(tensors, call.options, call.backend, wanted)
    given = outputs.quantized, tensors.static_scale if call.static else outputs.quantized_scale, outputs.sum
    return tuple(result for result in given if result is not None)


def _composed(tensors: RowTensors, settings: RowSettings, options: RowOptions) -> Results:
    """The formula's other steps, around a kernel that adds and normalises."""
    x = tensors.input
    if options.dropout_p > 0 or tensors.input_scale is not None:
        x = formula.first_term(tensors, options, x.dtype)  # the kernel adds, so h and the gradients are rounded once
    out_dtype = compute_dtype(x.dtype) if is_modulated(tensors) else options.out_dtype
    inner = settings._replace(
        eps=options.eps, out_dtype=out_dtype, dropout_p=0.0, residual_dtype=options.sum_dtype, quantize=None
    )
    results = run_rows(RowTensors(x, tensors.residual, tensors.weight, tensors.bias), inner)
    y, h = results if isinstance(results, tuple) else (results, x)
    y = formula.modulate(y, tensors, options).to(options.out_dtype)
    return _results(in_format(y, options.channels_last), h, tensors, options)


def _on_subclasses(tensors: RowTensors, options: RowOptions, out_dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    """y and h. Unless `out_dtype` is given, a plain call has the dtype that torch's function gives it."""
    checks.same_shape("residual", tensors.residual, tensors.input.shape, "input")
    for name in (*PER_SAMPLE, "gate"):
        checks.broadcasts(name, getattr(tensors, name), tensors.input)
    h = formula.add(tensors, options)
    if options.round_to is None and options.weight_offset == 0:
        y = normed = formula.stock_norm(h, widened(tensors.weight, h), widened(tensors.bias, h), options)
    else:
        normed = formula.stock_norm(h if has_own_meaning([h]) else h.to(compute_dtype(h.dtype)), None, None, options)
        y = formula.affine(normed, tensors.weight, tensors.bias, options)
    y = formula.modulate(y, tensors, options)
    plain = y is normed and options.sum_dtype is None and options.last == h.dim()
    return (y if plain and out_dtype is None else in_format(y.to(options.out_dtype), options.channels_last)), h
