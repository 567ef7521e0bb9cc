"""The arguments that `patch`, `fuse` and `unpatch` share."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

Exclusion = str | type[nn.Module] | nn.Module
Exclude = Exclusion | Iterable[Exclusion]
EXCLUDED = "it is excluded"


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def excluded_modules(model: nn.Module, exclude: Exclude) -> set[int]:
    """The ids of the modules that `exclude` names, and of all that are inside them."""
    check_model(model)
    if isinstance(exclude, (str, type, nn.Module)) or not isinstance(exclude, Iterable):
        exclude = [exclude]
    named, found = list(model.named_modules(remove_duplicate=False)), set[int]()
    for item in exclude:
        if isinstance(item, str):
            matches = [module for name, module in named if name == item or fnmatchcase(name, item)]
            if not matches:
                raise ValueError(f"exclude has {item!r}, which matches the name of no module in the model")
        elif isinstance(item, nn.Module):
            matches = [module for _, module in named if module is item]
            if not matches:
                raise ValueError(f"exclude has a {type(item).__name__} that is not a part of the model")
        elif isinstance(item, type) and issubclass(item, nn.Module):
            matches = [module for _, module in named if isinstance(module, item)]
        else:
            raise TypeError(f"exclude takes names, modules and module classes, not {item!r}")
        found.update(id(inner) for module in matches for inner in module.modules())
    return found
