"""The forward of a patched norm: it runs on normops where the audit allows, and as the original elsewhere."""

import functools
from dataclasses import dataclass, replace
from types import FunctionType

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .._compat import BatchNormBase, never_compiled_alone
from ..backends.choice import requested
from ..modules.calling import forward_of, fx_leaf, is_fx_leaf, is_plain_tensor, memory_order
from ..modules.layers import split_activation
from . import chains, overrides, torch_norms
from .audit import auditor_of, verdict_on
from .forms import ChannelForm, Keeps, RowForm, State
from .overrides import Replacement
from .report import Unproved
from .source import copy_with_own_code
from .steps import build_audited_step
from .torch_state import copy_on_write

_ALWAYS, _NEVER = Keeps.ALWAYS, Keeps.NEVER  # reading a member of an enumeration is slow


@dataclass(frozen=True)
class NormRecipe:
    is_batch_norm: bool
    is_plain_rms_norm: bool = False
    is_group_norm: bool = False  # or an InstanceNorm

    @property
    def family(self) -> str:
        return "channel" if self.is_batch_norm else "group" if self.is_group_norm else "row"

    def build_replacements(self, cls: type) -> dict[str, Replacement]:
        forward = getattr(cls, "forward", None)
        if not isinstance(forward, FunctionType):
            raise Unproved("its forward is not a Python function")
        if self.is_batch_norm:
            _register_conversion_hook()
        return {"forward": _build_replacement(cls, forward)}

    def compiles_as_original(self, module: nn.Module) -> bool:
        if requested.name is not None or torch.is_grad_enabled():
            return False
        return self.is_plain_rms_norm or (self.is_batch_norm and not module.training)

    def find_children_after_norm(self, module: nn.Module) -> tuple[str, ...] | None:
        """For `convert_sync_batchnorm`: the submodules applied last, if the rest is torch's BatchNorm in each mode."""
        forward, torch_forward = forward_of(module), nn.BatchNorm1d.forward
        if not isinstance(forward, FunctionType) or not isinstance(torch_forward, FunctionType):
            return None
        found = set()
        for training, momentum in (False, 0.3), (True, 0.3), (True, None):
            actual, expected = (
                auditor_of(type(module), function).typical_verdict(module, training=training, momentum=momentum)
                for function in (forward, torch_forward)
            )
            if not isinstance(actual.norm, ChannelForm) or replace(actual.norm, synchronised=False) != expected.norm:
                return None
            found.add(actual.children)
        return found.pop() if len(found) == 1 else None

    uninstall = staticmethod(overrides.uninstall)  # for `convert_sync_batchnorm`, which cannot import this package


@functools.cache
def _register_conversion_hook() -> None:
    nn.modules.module.register_module_module_registration_hook(_patch_converted_norm)


def _patch_converted_norm(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """Patch the SyncBatchNorm that torch's `convert_sync_batchnorm` is about to substitute for a patched BatchNorm."""
    if not isinstance(module, nn.SyncBatchNorm) or "forward" in vars(module):
        return
    previous = parent._modules.get(name)
    if isinstance(previous, BatchNormBase) and overrides.RECIPE in vars(previous):
        if module.running_mean is previous.running_mean and module.weight is previous.weight:
            overrides.install(module, NormRecipe(is_batch_norm=True))


@functools.cache
def _build_replacement(cls: type, original: FunctionType) -> Replacement:
    if original in torch_norms.STAND_INS:
        stand_in = torch_norms.STAND_INS[original]
        return Replacement(original, copy_with_own_code(stand_in.forward, cls), original, stand_in.needs_kernels)

    def forward(self: nn.Module, *args: object, **kwargs: object) -> object:
        y = _run_audited_forward(self, original, args, kwargs)
        return original(self, *args, **kwargs) if y is None else y

    return Replacement(original, copy_with_own_code(forward, cls), original)


@never_compiled_alone
def _run_audited_forward(
    module: nn.Module, original: FunctionType, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    """Return None for a call that only the original forward supports."""
    gate: Tensor | None = None
    if len(args) == 1 and not kwargs:
        input = args[0]
        verdict, state = verdict_on(module, original, input)
    else:
        if len(args) + len(kwargs) not in (1, 2):
            return None
        input, second, *_ = *args, *kwargs.values(), None
        if second is not None:
            if not is_plain_tensor(second) or not _has_same_layout(input, second):
                return None
            gate = second
        gate_dtype = None if gate is None else gate.dtype
        verdict, state = verdict_on(module, original, input, (*range(len(args)), *kwargs), gate_dtype)
    if not isinstance(input, Tensor):
        is_leaf = isinstance(input, Proxy) and len(args) == 1 and is_fx_leaf(module, input)
        return fx_leaf(module, input, **kwargs) if is_leaf else None
    form = verdict.norm
    if type(form) is ChannelForm and not verdict.inspects_tensors:  # as in timm; this is quicker than a chain
        activation, names = split_activation(module, verdict.children)
        y = form.run(module, state, input, None, activation)
        for name in names:
            y = getattr(module, name)(y)
        return y
    if type(form) is RowForm and form.fits(input):
        if torch.is_grad_enabled():
            if form.keeps_input is not _ALWAYS and _saves_unsaved_input(form, state, input, gate):
                input = copy_on_write(input)
            if gate is not None and not form.gate_first:
                gate = copy_on_write(gate)
        y = form.kernel(state, input, None, form.out_dtype) if form.is_one_kernel else form.composed(state, input, gate)
        for name in verdict.children:
            y = getattr(module, name)(y)
        return y
    step = build_audited_step(module, verdict, state, input)
    return step and chains.finish(chains.through(step.children, chains.Pending(step, input)))


def _has_same_layout(input: object, gate: Tensor) -> bool:
    if not is_plain_tensor(input) or (input.shape, input.device) != (gate.shape, gate.device):
        return False
    return memory_order(input) == memory_order(gate)


def _saves_unsaved_input(form: RowForm, state: State, input: Tensor, gate: Tensor | None) -> bool:
    """Return True if the kernel saves `input` for the backward and the original forward may not."""
    if input.requires_grad:
        return form.keeps_input is _NEVER
    return (gate is not None and gate.requires_grad) or any(tensor.requires_grad for tensor in state.values())
