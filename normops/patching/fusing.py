"""`fuse`: give each module that has a chain the edited versions of its methods, in place."""

import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import jit, nn

from .. import modules
from .._compat import has_hooks
from ..backends.choice import requested
from ..modules.calling import forward_of
from ..modules.layers import as_activation
from . import chains, overrides
from .chain_analysis import Gains
from .editing import ChainSites, EditedMethod, edited
from .overrides import RECIPE, Replacement
from .report import Entry, Report, Unproved
from .selection import Exclude, excluded_modules
from .source import NoSource, copy_with_own_code
from .steps import SEQUENTIAL
from .swapping import ALREADY_PATCHED, analyze_norm, find_norms, get_family, is_on_normops, patch_all_but

Model = TypeVar("Model", bound=nn.Module)
_HOOKED = "it has a hook, so it is called on its own"


@dataclass(frozen=True)
class FuseRecipe:
    sites: ChainSites
    is_batch_norm = is_group_norm = False

    @property
    def family(self) -> str:
        return "group" if self.sites.group_norms else "channel"

    def edit_methods(self, cls: type) -> tuple[dict[str, EditedMethod], list[Unproved]]:
        """The methods that have a chain, or call an inherited one that has; and why any others cannot be edited."""
        bases = cls.__mro__[::-1]
        defined = {name: value for base in bases for name, value in vars(base).items()}
        computed = frozenset(name for name, value in defined.items() if _is_property(value))
        found, refusals = dict[str, EditedMethod](), []
        for base in bases:
            inherited = dict(found)
            for name, value in vars(base).items():
                found.pop(name, None)
                if not isinstance(value, FunctionType) or name.startswith("__"):
                    continue
                try:
                    if method := edited(value, self.sites, computed, inherited):
                        found[name] = method
                except Unproved as refusal:
                    refusals.append(refusal)
        return found, refusals

    def compiles_as_original(self, module: nn.Module) -> bool:
        return requested.name is None and not module.training and not torch.is_grad_enabled()

    def build_replacements(self, cls: type) -> dict[str, Replacement]:
        if isinstance(forward := getattr(cls, "forward", None), FunctionType) and forward in SEQUENTIAL:
            return {"forward": _build_sequential_replacement(cls, forward)}
        methods = self.edit_methods(cls)[0].items()
        return {name: Replacement(each.stock, each.function, each.innermost) for name, each in methods}


def _is_property(value: object) -> bool:
    return hasattr(type(value), "__get__") and not isinstance(value, FunctionType)


@functools.cache
def _build_sequential_replacement(cls: type, original: FunctionType) -> Replacement:
    return Replacement(original, copy_with_own_code(chains.sequential, cls), original)


def _holds_state(module: nn.Module) -> bool:
    return any(inner._parameters or inner._buffers for inner in module.modules())


def _find_last_norms(module: nn.Module) -> list[nn.Module]:
    """The module, if it is a channel norm on normops; or those of the last of its submodules that hold any state."""
    if is_on_normops(module):
        return [] if get_family(module) == "row" else [module]
    if isinstance(module, nn.ModuleList):  # a loop over it may hold a chain at any index
        return [norm for child in module.children() for norm in _find_last_norms(child)]
    last = next(filter(_holds_state, reversed(list(module.children()))), None)
    return [] if last is None else _find_last_norms(last)


def _build_recipe(module: nn.Module, excluded: set[int]) -> FuseRecipe | None:
    """Return None if no submodule can start a chain."""
    children = {name: child for name, child in module._modules.items() if child is not None}

    def select_names(test: Callable[[nn.Module], object]) -> frozenset[str]:
        found = [name for name, child in children.items() if test(child)]
        return frozenset(name for name in found if excluded.isdisjoint(map(id, children[name].modules())))

    if isinstance(module, (jit.ScriptModule, modules.PostNorm)) or not (starts := select_names(_find_last_norms)):
        return None
    if isinstance(module, nn.Sequential) and len(select_names(lambda child: True)) < len(children):
        return None  # its forward cannot be edited in part
    obstacles = frozenset(children) - select_names(lambda child: not _holds_state(child))
    group_norms = select_names(lambda child: "group" in map(get_family, _find_last_norms(child)))
    return FuseRecipe(ChainSites(starts, select_names(as_activation), obstacles, group_norms))


def _add_gains(gains: Gains, module: nn.Module, methods: dict[str, EditedMethod]) -> tuple[set[int], set[int]]:
    """Return the ids of the norms that fuse more in the module's chains than in `gains`, and of hooked submodules."""
    if forward_of(module) in SEQUENTIAL:
        hooked_ids = {id(child) for child in module.children() if has_hooks(child) and is_on_normops(child)}
        return gains.add_modules(list(module._modules.values())), hooked_ids
    reachable = [each for method in methods.values() for each in method.with_inherited()]
    names = {name for method in reachable for name in method.names}
    hooked_ids = {id(child) for name, child in module.named_children() if name in names and has_hooks(child)}
    return {norm_id for method in reachable for norm_id in gains.add_method(method, module)}, hooked_ids


def _drop_idle_chains(recipe: FuseRecipe, module: nn.Module, improved_ids: set[int]) -> FuseRecipe:
    """A chain that fuses nothing only costs time at each call, so no chain starts at its submodule."""
    starts, children = recipe.sites.channel_norms, vars(module)["_modules"]
    useful = frozenset(name for name in starts if improved_ids & set(map(id, children[name].modules())))
    return FuseRecipe(recipe.sites._replace(channel_norms=useful))


def _iterate_innermost_first(module: nn.Module, visited: set[int]) -> Iterator[nn.Module]:
    if id(module) not in visited:
        visited.add(id(module))
        for child in module.children():
            yield from _iterate_innermost_first(child, visited)
        yield module


class FuseReport(Report):
    """A report whose entries describe the model at the time they are read, or as last read if it has been deleted."""

    def __init__(self, model: nn.Module, skip_reasons: dict[str, str]) -> None:
        self.get_model: Callable[[], nn.Module | None] = weakref.ref(model)
        self.skip_reasons = skip_reasons  # by module name
        self.last_entries = _list_entries(model, skip_reasons)

    @property
    def entries(self) -> list[Entry]:  # type: ignore[override]
        if (model := self.get_model()) is not None:
            self.last_entries = _list_entries(model, self.skip_reasons)
        return self.last_entries

    def __getstate__(self) -> tuple[object, ...]:
        return self.get_model(), self.skip_reasons, self.last_entries

    def __setstate__(self, state: Any) -> None:
        model, self.skip_reasons, self.last_entries = state
        self.get_model = (lambda: None) if model is None else weakref.ref(model)


def _list_entries(model: nn.Module, skip_reasons: dict[str, str]) -> list[Entry]:
    gains, hooked_ids, norms, entries = Gains(), set[int](), find_norms(model), []
    for module in model.modules():
        if is_on_normops(module):
            gains.add_modules([module])
        elif isinstance(recipe := vars(module).get(RECIPE), FuseRecipe):
            names = {*recipe.build_replacements(type(module)), *vars(module).keys() & {"forward"}}
            if all(overrides.runs_override(module, name) for name in names):
                hooked_ids |= _add_gains(gains, module, recipe.edit_methods(type(module))[0])[1]
    for name, module in model.named_modules():
        detail, reason = gains.descriptions.get(id(module)), skip_reasons.get(name)
        is_hooked = id(module) in hooked_ids
        if not is_on_normops(module):
            if reason in (None, ALREADY_PATCHED) and name in norms:
                reason = "it, or its forward, was replaced after fuse"
        elif detail is None and reason != ALREADY_PATCHED:
            try:
                detail = analyze_norm(module)[1] + f"; {_HOOKED}" * is_hooked
            except Unproved as refusal:
                reason = str(refusal)
        if text := detail or reason or _HOOKED * is_hooked:
            entries.append(Entry(name, type(module).__name__, detail is not None, text))
    return entries


def fuse(model: Model, *, exclude: Exclude = ()) -> Model:
    """`patch` the model, then fuse its norms with their neighbours. Works in place.

    A BatchNorm takes over the add and the activation after it, a GroupNorm the scale, shift and activation, and an
    InstanceNorm the activation.

    Args:
        model: any module.
        exclude: as for `patch`.

    Returns:
        The model. `model.fuse_report` lists each norm, the steps that are fused into it, and what was skipped and why.

    Example:
        >>> model = normops.fuse(torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.ReLU()))
        >>> model(torch.randn(8, 4)).grad_fn.name()  # the ReLU has no node of its own
        'ChannelNormBackward'
    """
    excluded = excluded_modules(model, exclude)
    skip_reasons = {entry.name: entry.detail for entry in patch_all_but(model, excluded).skipped}
    if isinstance(previous := vars(model).get("fuse_report"), FuseReport):  # what the first call patched stays changed
        skip_reasons = {
            name: reason
            for name, reason in skip_reasons.items()
            if reason != ALREADY_PATCHED or name in previous.skip_reasons
        }
    gains, refusals = Gains(), dict[int, Unproved]()
    for module in _iterate_innermost_first(model, set()):
        if is_on_normops(module):
            gains.add_modules([module])
        elif recipe := _build_recipe(module, excluded):
            methods, method_refusals = recipe.edit_methods(type(module))
            refusals.update((id(module), refusal) for refusal in method_refusals)
            try:
                improved_ids, hooked_ids = _add_gains(gains, module, methods)
                if improved_ids or hooked_ids:
                    overrides.check_overridable(module)
                    overrides.install(module, recipe if hooked_ids else _drop_idle_chains(recipe, module, improved_ids))
            except Unproved as refusal:
                refusals[id(module)] = refusal
    skip_reasons |= {name: str(refusals[id(each)]) for name, each in model.named_modules() if id(each) in refusals}
    vars(model)["fuse_report"] = FuseReport(model, skip_reasons)
    if missing := {str(refusal) for refusal in refusals.values() if isinstance(refusal, NoSource)}:
        advice = "Define the class in a file, and restart Python after changing that file."
        warnings.warn(f"normops.fuse left code alone, because {'; '.join(sorted(missing))}. {advice}", stacklevel=2)
    return model
