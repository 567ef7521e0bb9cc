"""Carry a call's settings over to its options, so that a new one needs no line in a dispatcher."""

from collections.abc import Sequence
from typing import Any

from ..families.family import Record
from ..runtime.arguments import as_float


def by_name(settings: Record, numbers: Sequence[str], optional: Sequence[str] = ()) -> dict[str, Any]:
    """The settings, with each of the `numbers` as a Python float. Of those, only an `optional` one may be None."""
    values = dict(zip(settings._fields, settings))
    for name in numbers:
        if values[name] is not None:
            values[name] = as_float(values[name])
        elif name not in optional:
            raise TypeError(f"{name} must be a float, not None")
    return values
