"""Row norms on tensors that wrap others: DTensors and nested tensors."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from .._compat import ragged_dim
from ..families.rows.declaration import RowOptions, RowSettings, RowTensors
from ..runtime.replay import Results

RowNorm = Callable[[RowTensors, RowSettings], Results]


def _record(tensors: Sequence[Tensor | None]) -> RowTensors:
    return RowTensors(*tensors)  # type: ignore[arg-type]


def _wrap_each(results: Results, wrap: Callable[[Tensor], Tensor], tensors: RowTensors) -> Results:
    """A static scale is no part of any row, so it stays as it is."""
    if not isinstance(results, tuple):
        return wrap(results)
    if tensors.static_scale is None:
        return tuple(wrap(result) for result in results)
    data, _, *sums = results
    return wrap(data), tensors.static_scale, *[wrap(h) for h in sums]


def sharded_rows(norm: RowNorm, tensors: RowTensors, settings: RowSettings, options: RowOptions) -> Results:
    """Run `norm` on each rank's own rows. Only a shard of a normalised dimension, or a partial sum, is gathered."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    if options.dropout_p > 0:  # only DTensor's generator gives shards their own masks, and replicas one mask
        dropped = torch.nn.functional.dropout(tensors.input, options.dropout_p)
        results = norm(tensors._replace(input=dropped), settings._replace(dropout_p=0.0))
        results = results if isinstance(results, tuple) else (results,)
        has_sum = len(results) > (1 if settings.quantize is None else 2)
        return results if has_sum else (*results, dropped)

    x = tensors.input
    assert isinstance(x, DTensor)
    mesh = x.device_mesh
    placements: list[Any] = list(x.placements)  # torch's kinds of shard have a `dim`, but no common type that says so
    placements = [
        p if p.is_shard() and not options.first <= p.dim % x.dim() < options.last else Replicate() for p in placements
    ]

    def local(name: str, tensor: Tensor | None) -> Tensor | None:
        if tensor is None or (name == "static_scale" and not isinstance(tensor, DTensor)):
            return tensor
        if not isinstance(tensor, DTensor):
            raise RuntimeError(f"input is a DTensor, so {name} must be one too, but is a {type(tensor).__name__}")
        own, grads, pad = [], [], x.dim() - tensor.dim()
        for p in placements:
            dim = p.dim % x.dim() - pad if p.is_shard() and name not in ("weight", "bias") else -1
            follows = dim >= 0 and tensor.size(dim) == x.size(dim + pad)
            own.append((type(p)(dim) if pad else p) if follows else Replicate())
            grads.append(Partial() if p.is_shard() and not follows else own[-1])
        if tuple(own) != tuple(tensor.placements):
            tensor = tensor.redistribute(mesh, own)
        return tensor.to_local(grad_placements=grads)

    def wrap(result: Tensor) -> Tensor:
        first, last = options.first, options.last
        shape = x.shape[:first] + result.shape[first:last] + x.shape[last:]  # a quantised y's scale has fewer columns
        whole = torch.empty(shape, device="meta")
        if shape != x.shape and options.block:  # the blocks stay the slowest dimension
            whole = whole.movedim(last - 1, 0).contiguous().movedim(0, last - 1)
        else:
            result = result.contiguous()
        return DTensor.from_local(result, mesh, placements, shape=shape, stride=whole.stride())

    results = norm(_record([local(name, tensor) for name, tensor in zip(tensors._fields, tensors)]), settings)
    return _wrap_each(results, wrap, tensors)


def nested_rows(norm: RowNorm, tensors: RowTensors, settings: RowSettings) -> Results:
    """Run `norm` on the packed rows of a nested tensor."""
    x = tensors.input
    if settings.dim is not None:
        raise NotImplementedError("dim is not supported for nested tensors")
    shape = settings.normalized_shape
    if len(settings.sizes()) > x.dim() - (2 if x.layout == torch.jagged else 1):
        raise RuntimeError(f"normalized_shape={shape} reaches the ragged dimension of a nested tensor")
    if x.layout == torch.jagged:
        packed = _record([p.values() if p is not None and p.is_nested else p for p in tensors])
        results = norm(packed, settings)

        def wrap(values: Tensor) -> Tensor:
            return torch.nested.nested_tensor_from_jagged(values, x.offsets(), x.lengths(), ragged_dim(x))  # type: ignore[attr-defined]

        return _wrap_each(results, wrap, tensors)
    if settings.quantize is not None and settings.quantize.dtype != torch.int8:
        raise NotImplementedError("torch has no strided nested tensors of float8: use layout=torch.jagged")
    parts = [p.unbind() if p is not None and p.is_nested else [p] * x.size(0) for p in tensors]
    each = [norm(_record(part), settings) for part in zip(*parts)]
    if each and isinstance(each[0], tuple):
        return tuple(torch.nested.as_nested_tensor(list(results)) for results in zip(*each))
    return torch.nested.as_nested_tensor(cast(list[Tensor], each))
