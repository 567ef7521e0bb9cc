"""Run a call on the kernels of any family, and join it to autograd's graph."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..families.family import SEED_LIMIT, Call, Record
from . import replay
from .arguments import gradients_needed
from .recomputing import current_block
from .replay import Results


def run_kernels(call: Call, tensors: Record, settings: Record | None) -> Results:
    """On the fast path where that can be, and else through the ops. With no `settings`, the call is not remembered."""
    if not torch.compiler.is_compiling() and (block := current_block()) is not None:
        return block.run(call, tensors, functools.partial(_run, call, tensors, settings))
    return _run(call, tensors, settings)


def _run(call: Call, tensors: Record, settings: Record | None) -> Results:
    if settings is not None and not torch.compiler.is_compiling():
        if (results := replay.run_call(call, tensors, settings)) is not None:
            return results
    if (seed_name := call.seed_name()) is not None:
        seed = torch.randint(SEED_LIMIT, (1,), device=tensors.input.device)  # type: ignore[attr-defined]
        tensors = tensors._replace(**{seed_name: seed})
    return Norm.apply(call, *_function_inputs(tensors, call.family().updated))


def _function_inputs(record: Record, updated: tuple[str, ...]) -> list[Tensor | None]:
    """The tensors of a call, as an autograd.Function takes them."""
    tensors = list(record)
    if torch.compiler.is_compiling():  # Dynamo refuses one tensor twice
        return [
            x.view_as(x) if x is not None and any(x is y for y in tensors[:i]) else x for i, x in enumerate(tensors)
        ]
    if not any(gradients_needed(tensors)):
        return tensors
    # Autograd refuses to save a tensor that was made under inference mode.
    return [
        x.clone() if x is not None and name not in updated and x.is_inference() else x
        for name, x in zip(record._fields, tensors)
    ]


class Norm(torch.autograd.Function):
    """What csrc/eager/node.h does, in Python, where torch.compile and dispatch modes can see it."""

    @staticmethod
    def forward(ctx: Any, call: Call, *flat_tensors: Tensor | None) -> Results:
        family, differentiable = call.family(), call.differentiable()
        tensors = family.tensors(*flat_tensors)
        outputs = call.forward(tensors)
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*family.saved_tensors(call.saved(tensors, outputs)))
        results = [getattr(outputs, name) for name in family.results[: len(differentiable)]]
        if not all(differentiable):
            ctx.mark_non_differentiable(*[result for result, flag in zip(results, differentiable) if not flag])
        return results[0] if len(results) == 1 else tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call: Call = ctx.call
        family = call.family()
        gradients = call.backward(family.backward_inputs(grads, ctx.saved_tensors), call.needs)
        return None, *family.for_each_tensor(gradients)
