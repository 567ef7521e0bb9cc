"""Put a call into Dynamo's graph as one node, which AOTAutograd then traces.

Dynamo guards each function that it traces through, and checks those guards at every call of the compiled code. For the
checks and the routing of one norm that would be 5 microseconds, a quarter of a small call. AOTAutograd guards nothing
but sizes. So all else that the route depends on must be an argument of the node.
"""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .._compat import evaluated_while_compiling, has_function_mode, is_exporting, keep_in_graph, marked_as_compiling
from ..backends import choice
from ..backends.choice import requested
from .replay import Results

Flat = tuple[Any, ...]  # the fields of a family's record of tensors, or of settings
_DISPATCHERS: dict[str, Callable[[Flat, Flat], Results]] = {}
# What a node can take as it is. Dynamo must trace a tensor subclass's own functions, and turns NumPy's numbers into
# tensors.
_PLAIN = frozenset({Tensor, Parameter, NoneType, bool, int, float, str, torch.dtype})


def register_dispatcher(family: str, dispatcher: Callable[[Flat, Flat], Results]) -> None:
    """Name the function that checks a family's call, and sends it along its route."""
    _DISPATCHERS[family] = dispatcher


def as_one_node(family: str, tensors: Flat, settings: Flat) -> Results | None:
    """For Dynamo to trace: the results of a call, or None if Dynamo has to trace through the dispatcher itself."""
    if has_function_mode():  # Dynamo must trace the mode's handling of torch's functions
        return None
    kinds = [type(x) for x in tensors]
    for setting in settings:
        kinds += [type(x) for x in setting] if isinstance(setting, (tuple, list)) else [type(setting)]
    named = requested.name
    if (cache_key := _prepare(named, getattr(tensors[0], "device", None), *kinds)) is None:
        return None
    return norm(family, named, cache_key, tensors, settings)


@evaluated_while_compiling
def _prepare(named: str | None, device: torch.device | None, *kinds: type) -> str | None:
    """The `cache_key`, or None if a node cannot stand for the call.

    Dynamo is told of `norm` only now, since importing Dynamo takes seconds.
    """
    if device is None or not _PLAIN.issuperset(kinds) or is_exporting():  # an export must load without normops
        return None
    keep_in_graph(norm)
    return f"{named or choice.default(device)}-{_fingerprint()}"


def norm(family: str, named: str | None, cache_key: str, tensors: Flat, settings: Flat) -> Results:
    """The node.

    Args:
        named: the back end that `use_backend` names. Its block may have ended by the time that this is traced.
        cache_key: what else the traced graph depends on. AOTAutograd's cache on disk is keyed on the arguments.
    """
    previous, requested.name = requested.name, named
    try:
        with marked_as_compiling():
            return _DISPATCHERS[family](tensors, settings)
    finally:
        requested.name = previous


@functools.cache
def _fingerprint() -> str:
    """Changes with the source of normops."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
