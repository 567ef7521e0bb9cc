"""What stands in autograd's graph for a tensor that a backward needs, within `recompute`.

Autograd makes no check for changes in place on a tensor that a hook has packed, so these classes make it.
After a write that autograd cannot see, a backward reads the new values, as it does outside `recompute`, but an output
is made again from the values that its norm read.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

import torch
from torch import Size, Tensor

from .._compat import SavedTensorHooks, after_backward, is_in_backward, version_of, version_probe
from .copy_on_write import clone_lazily, is_unwritten


class Saved(Protocol):
    @property
    def depth(self) -> int:
        """The length of the chain of recomputations that unpacking it starts."""

    def unpack(self) -> Tensor: ...

    def take_snapshot(self, tensor: Tensor) -> bool:
        """Protect the current values of the saved `tensor` for `duplicate`. Return False if that is impossible."""

    def duplicate(self) -> "Saved":
        """The tensor with the values that it had at `take_snapshot`, for one more reader."""


def _changed_in_place(shape: Sequence[int], version: int, expected: int) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        f"a tensor of shape {list(shape)} is at version {version}; expected version {expected} instead. "
        "Hint: enable anomaly detection to find the operation that failed to compute its gradient, "
        "with torch.autograd.set_detect_anomaly(True)."
    )


class Kept:
    """A tensor that is kept as autograd would keep it."""

    __slots__ = ("__weakref__", "snapshot", "tensor", "version")
    depth = 0

    def __init__(self, tensor: Tensor, is_input: bool = False) -> None:
        # A node must not hold its own result. A known input is held itself, since its `data` may be swapped.
        self.tensor, self.version = tensor if is_input or tensor.is_leaf else tensor.detach(), version_of(tensor)
        self.snapshot: Tensor | None = None

    def unpack(self) -> Tensor:
        if (version := version_of(self.tensor)) != self.version:
            raise _changed_in_place(() if self.tensor.is_nested else self.tensor.shape, version, self.version)
        return self.tensor

    def take_snapshot(self, tensor: Tensor) -> bool:
        self.snapshot = _create_snapshot(tensor)
        return self.snapshot is not None

    def duplicate(self) -> Saved:
        return self if self.snapshot is None else Claim(Deferred(self._unpack_snapshot, 0))

    def _unpack_snapshot(self) -> Tensor:
        self.unpack()  # for its check of the version
        assert self.snapshot is not None
        return self.snapshot


def _create_snapshot(tensor: Tensor) -> Tensor | None:
    with torch.no_grad():
        return clone_lazily(tensor)


class Place(NamedTuple):
    """Where the elements of a tensor lie in its storage."""

    shape: Size
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()))


class Watch:
    """Follows a tensor, and does not keep its memory alive."""

    __slots__ = ("place", "probe", "storage", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.place, self.storage = Place.of(tensor), weakref.ref(tensor.untyped_storage())
        self.probe, self.version = version_probe(tensor), version_of(tensor)

    def is_unchanged(self) -> bool:
        return version_of(self.probe) == self.version

    def require_unchanged(self) -> None:
        if not self.is_unchanged():
            raise _changed_in_place(self.place.shape, version_of(self.probe), self.version)

    def shares_memory_with(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() is self.storage()

    def surviving(self) -> Tensor | None:
        """The tensor, if something else still holds its memory and its version is unchanged."""
        if (storage := self.storage()) is None or not storage.nbytes() or not self.is_unchanged():
            return None
        return self.probe.new_empty(0).set_(storage, self.place.offset, self.place.shape, self.place.strides)


class OutputWatch(Watch):
    """A `Watch` that also detects the writes that change no version. The tensor must be marked as unwritten."""

    __slots__ = ("__weakref__", "views", "was_written")

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor)
        self.was_written = False
        self.views: weakref.WeakSet[View] = weakref.WeakSet()
        weakref.finalize(tensor, _check_before_release, weakref.ref(self), tensor.detach()).atexit = False

    def is_written(self) -> bool:
        return self.was_written or ((tensor := self.surviving()) is not None and not is_unwritten(tensor))


def _check_before_release(reference: weakref.ref[OutputWatch], alias: Tensor) -> None:
    """The tensor is being freed. If it was written to after a layer saved it, that layer keeps the memory."""
    if (watch := reference()) is not None and not is_unwritten(alias) and alias.untyped_storage().nbytes():
        watch.was_written = True
        for view in watch.views:
            view.retained = alias


class Deferred:
    """A tensor that is made when a backward first asks for it. That one tensor serves all the claims on it."""

    __slots__ = ("__weakref__", "claims", "depth", "make")

    def __init__(self, make: Callable[[], Tensor], depth: int) -> None:
        self.make, self.depth = make, depth
        self.claims: list[weakref.ref[Claim]] = []


class Claim:
    """One reader's right to a deferred tensor. From when that is made, the claim holds it until it is unpacked."""

    __slots__ = ("__weakref__", "deferred", "waiting")

    def __init__(self, deferred: Deferred) -> None:
        self.deferred = deferred
        self.waiting: Tensor | None = None
        deferred.claims.append(weakref.ref(self))

    @property
    def depth(self) -> int:
        return self.deferred.depth

    def unpack(self) -> Tensor:
        tensor, self.waiting = self.waiting, None
        if tensor is not None:
            return tensor
        tensor, claims = self.deferred.make(), self.deferred.claims
        if len(claims) > 1 and is_in_backward():
            _hand_out(claims, tensor)
            self.waiting = None
            after_backward(functools.partial(_hand_out, claims, None))  # this backward may not reach every claim
        return tensor

    def take_snapshot(self, tensor: Tensor) -> bool:
        return True

    def duplicate(self) -> "Claim":
        return Claim(self.deferred)


class Offloaded(Claim):
    """A tensor that the hooks outside the block have packed.

    It is a claim, so that one unpacking serves both the norm and the recomputation of its output.
    """

    __slots__ = ("packed", "snapshot", "watch")

    def __init__(self, tensor: Tensor, hooks: SavedTensorHooks, watched: bool) -> None:
        self.packed, self.watch = hooks.pack(tensor), Watch(tensor) if watched and type(tensor) is Tensor else None
        self.snapshot: Tensor | None = None
        super().__init__(Deferred(functools.partial(_fetch, hooks.unpack, self.packed, self.watch), 0))

    def take_snapshot(self, tensor: Tensor) -> bool:
        """None is needed if the hooks made a copy. On the CPU, `save_on_cpu` makes none."""
        parts = self.packed if isinstance(self.packed, (tuple, list)) else [self.packed]
        if self.watch is None or not any(
            type(part) is Tensor and self.watch.shares_memory_with(part) for part in parts
        ):
            return True
        self.snapshot = _create_snapshot(tensor)
        return self.snapshot is not None

    def duplicate(self) -> Claim:
        if self.snapshot is None or self.watch is None:
            return super().duplicate()
        return Claim(Deferred(functools.partial(_check_snapshot, self.watch, self.snapshot), 0))


def _fetch(unpack: Callable[[object], Tensor], packed: object, watch: Watch | None) -> Tensor:
    tensor = unpack(packed)
    if watch is not None and watch.shares_memory_with(tensor):
        watch.require_unchanged()
    return tensor


def _check_snapshot(watch: Watch, snapshot: Tensor) -> Tensor:
    watch.require_unchanged()
    return snapshot


def _hand_out(claims: Sequence[weakref.ref[Claim]], tensor: Tensor | None) -> None:
    for reference in claims:
        if (claim := reference()) is not None:
            claim.waiting = tensor


class View:
    """A view of a tensor that is not kept. It may be the whole tensor."""

    __slots__ = ("__weakref__", "base", "place", "retained", "sees_writes", "watch")

    def __init__(self, base: Saved, watch: OutputWatch, place: Place, sees_writes: bool = True) -> None:
        self.base, self.watch, self.place, self.sees_writes = base, watch, place, sees_writes
        self.retained: Tensor | None = None  # keeps the memory of a tensor that was written to
        if sees_writes:
            watch.views.add(self)

    @property
    def depth(self) -> int:
        return self.base.depth

    def unpack(self) -> Tensor:
        self.watch.require_unchanged()
        tensor = self.watch.surviving() if self.sees_writes else None
        return (self.base.unpack() if tensor is None else tensor).as_strided(*self.place)

    def take_snapshot(self, tensor: Tensor) -> bool:
        return True  # the base makes the original values again

    def duplicate(self) -> "View":
        return View(self.base.duplicate(), self.watch, self.place, sees_writes=False)
