"""`patch` and `unpatch`: move a model's norms onto normops and back, in place."""

import re
from types import FunctionType

from torch import nn

from .. import modules
from .._compat import RunningNormBase
from ..modules.channels import BatchNorm
from ..modules.groups import GroupNorm, InstanceNorm
from . import overrides, torch_norms
from .audit import auditor_of
from .forms import ChannelForm, GroupForm, RowForm
from .norms import NormRecipe
from .report import Entry, Report, Unproved
from .selection import EXCLUDED, Exclude, check_model, excluded_modules

_FAMILIES = {
    modules.LayerNorm: "row",
    modules.RMSNorm: "row",
    BatchNorm: "channel",
    GroupNorm: "group",
    InstanceNorm: "group",
}
ALREADY_PATCHED = "already on normops"
_TORCH_NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, RunningNormBase)
_NORM_NAME = re.compile(r"norm(?!al)", re.IGNORECASE)


def is_on_normops(module: nn.Module) -> bool:
    if isinstance(module, tuple(_FAMILIES)):
        return True
    is_patched = isinstance(vars(module).get(overrides.RECIPE), NormRecipe)
    return is_patched and overrides.runs_override(module, "forward", allow_wrappers=True)


def get_family(norm: nn.Module) -> str:
    """Return "row", "channel" or "group" for a norm that is on normops."""
    families = [family for cls, family in _FAMILIES.items() if isinstance(norm, cls)]
    return families[0] if families else vars(norm)[overrides.RECIPE].family


def _is_candidate(module: nn.Module) -> bool:
    """A norm by descent, or a module by that name that holds no other norm, and no weights in its submodules."""
    if isinstance(module, _TORCH_NORMS):
        return True
    if not any(_NORM_NAME.search(kind.__name__) for kind in type(module).__mro__):
        return False
    inner = [each for name, child in module.named_children() if name != "parametrizations" for each in child.modules()]
    holds_weights = any([*each.parameters(recurse=False), *each.buffers(recurse=False)] for each in inner)
    return not (
        holds_weights or any(map(_is_candidate, inner)) or isinstance(module, (modules.PreNorm, modules.PostNorm))
    )


def find_norms(model: nn.Module) -> dict[str, nn.Module]:
    """Return the norms of activations by name. A parametrization, such as spectral norm, rescales a weight instead."""
    modules_by_name = model.named_modules()
    return {
        name: module
        for name, module in modules_by_name
        if "parametrizations" not in name.split(".") and _is_candidate(module)
    }


def analyze_norm(module: nn.Module) -> tuple[NormRecipe, str]:
    """Return the recipe that patches the module, and its line in the report."""
    if isinstance(module, nn.LocalResponseNorm):
        raise Unproved("normops has no such norm")
    overrides.check_overridable(module)
    if not isinstance(forward := type(module).forward, FunctionType):
        raise Unproved("its forward is not a Python function")
    if forward in torch_norms.STAND_INS:
        torch_norms.check(module)
        is_batch_norm, is_group_norm = (
            forward in torch_norms.BATCH_NORM_FORWARDS,
            forward in torch_norms.GROUP_NORM_FORWARDS,
        )
        return NormRecipe(is_batch_norm, False, is_group_norm), torch_norms.STAND_INS[forward].detail
    auditor = auditor_of(type(module), forward)
    verdicts = [auditor.typical_verdict(module, training=training) for training in (True, False)]
    for verdict in verdicts:
        if verdict.norm is None:
            raise Unproved(verdict.refusal or "it does not normalise")
    form = verdicts[0].norm
    assert form is not None
    is_plain_rms_norm = isinstance(form, RowForm) and not (form.center or auditor.takes_gate(module))
    recipe = NormRecipe(isinstance(form, ChannelForm), is_plain_rms_norm, isinstance(form, GroupForm))
    return recipe, form.describe()


def patch_all_but(model: nn.Module, excluded: set[int]) -> Report:
    report = Report()
    for name, module in find_norms(model).items():
        try:
            if is_on_normops(module):
                raise Unproved(ALREADY_PATCHED)
            if id(module) in excluded:
                raise Unproved(EXCLUDED)
            recipe, detail = analyze_norm(module)
            overrides.install(module, recipe)
            report.entries.append(Entry(name, type(module).__name__, True, detail))
        except Unproved as reason:
            report.entries.append(Entry(name, type(module).__name__, False, str(reason)))
    return report


def patch(model: nn.Module, *, exclude: Exclude = ()) -> Report:
    """Move every norm that is shown to be equivalent onto normops, in place, and report on all of them.

    The module objects stay, with their classes, parameters, hooks and state_dict keys. No code of the model runs.

    Args:
        model: any module.
        exclude: the modules to leave alone, with all that is inside them. Give the modules themselves, their classes,
            or their names as in `named_modules`, where `*` stands for any text.

    Returns:
        A report, which prints as a table of the norms that were moved, and of those that were left alone and why.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4))
        >>> print(normops.patch(model))
        class      count  first  result
        LayerNorm      1  1      layer_norm
        1 changed, 0 left alone
    """
    return patch_all_but(model, excluded_modules(model, exclude))


def unpatch(model: nn.Module) -> None:
    """Undo `patch` and `fuse`, in place. Modules that were built as normops modules stay.

    Args:
        model: any module, patched or not.

    Example:
        >>> model = normops.fuse(torch.nn.Sequential(torch.nn.LayerNorm(4)))
        >>> normops.unpatch(model)
        >>> model(torch.randn(2, 4)).grad_fn.name()
        'NativeLayerNormBackward0'
    """
    check_model(model)
    for module in model.modules():
        vars(module).pop("fuse_report", None)
        overrides.uninstall(module)
