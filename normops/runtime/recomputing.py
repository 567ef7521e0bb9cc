"""`recompute`: saved-tensor hooks that drop a norm's output, and make it again for the backward.

Each norm in the block leaves a `_Recipe` on its autograd node. When a later layer saves a tensor, the hook follows that
tensor's history back through views and one cast. If it finds a recipe, it saves that in place of the tensor.
"""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node, saved_tensors_hooks

from .._compat import (
    CAN_INSPECT_AUTOGRAD,
    SavedTensorHooks,
    base_of,
    copied_from,
    current_saved_tensor_hooks,
    hide_from_selective_checkpoint,
    is_in_checkpoint,
    is_torchs_own,
    never_compiled,
    takes_saved_tensor_hooks,
)
from ..families.family import Call, Record, RecordType
from . import replay
from .copy_on_write import is_unwritten, mark_unwritten
from .replay import Results
from .saved import Claim, Deferred, Kept, Offloaded, OutputWatch, Place, Saved, View

Result = TypeVar("Result")
_LONGEST_CHAIN = 8  # of outputs that are each made from the one before; the next is kept


class _Recipe:
    """How to make a tensor again. Until a later layer saves the tensor, the recipe keeps none of the graph's alive.

    Args:
        tensor: the tensor, as it was made, and marked as unwritten.
        run: makes it, given a keyword argument for each of the `saved` and the `copies`.
        saved: what the graph already keeps.
        copies: small tensors that are the recipe's own.
    """

    def __init__(
        self, tensor: Tensor, run: Callable[..., Tensor], saved: Mapping[str, Saved], copies: Mapping[str, Tensor]
    ) -> None:
        self.watch, self._original = OutputWatch(tensor), weakref.ref(tensor)
        self._run: Callable[..., Tensor] | None = functools.partial(run, **copies)
        self._saved = {name: weakref.ref(source) for name, source in saved.items()}
        self._deferred: Callable[[], Deferred | None] = lambda: None

    def claim(self) -> Claim | None:
        """None if the tensor has changed, or if what it was made from is gone."""
        original = self._original()
        if not self.watch.is_unchanged() or not (original is None or self.watch.shares_memory_with(original)):
            return None
        if self.watch.is_written():
            return None
        if (deferred := self._deferred()) is None:
            sources = {name: source.duplicate() for name, weak in self._saved.items() if (source := weak())}
            depth = 1 + max((source.depth for source in sources.values()), default=0)
            if self._run is None or len(sources) < len(self._saved) or depth > _LONGEST_CHAIN:
                return None
            deferred = Deferred(functools.partial(_make, self.watch, self._run, sources), depth)
            self._deferred = weakref.ref(deferred)
        return Claim(deferred)

    def close(self) -> None:
        """Free the copies, unless a claim needs them."""
        self._run = None


def _make(watch: OutputWatch, run: Callable[..., Tensor], sources: Mapping[str, Saved]) -> Tensor:
    if (tensor := watch.surviving()) is not None and is_unwritten(tensor):
        return tensor
    tensors = {name: source.unpack() for name, source in sources.items()}
    with torch.no_grad():
        return run(**tensors)


def _repeat(run: Callable[[Record], Tensor], record: RecordType, /, **tensors: Tensor) -> Tensor:
    return run(record._make(map(tensors.get, record._fields)))


def _copy(place: Place, dtype: torch.dtype, source: Tensor) -> Tensor:
    return source.new_empty_strided(place.shape, place.strides, dtype=dtype).copy_(source)


def _count_views_between(tensor: Tensor, origin: Node) -> int | None:
    """How many of torch's own views lead from the node to the tensor. None if any other node lies between them."""
    node, index, view_count = tensor.grad_fn, tensor.output_nr, 0
    while node is not origin:
        if node is None or not is_torchs_own(node) or not (edges := node.next_functions):
            return None
        node, index = edges[min(index, len(edges) - 1)]  # FSDP and module hooks pass several tensors through one node
        view_count += 1
    return view_count


class _ReferenceCounts(NamedTuple):
    tensor: int
    base: int  # 0 unless the tensor is a view


def _count_references(tensor: Tensor) -> _ReferenceCounts:
    """Counts are comparable only if a pack hook calls this directly."""
    return _ReferenceCounts(
        sys.getrefcount(tensor), 0 if base_of(tensor) is tensor else sys.getrefcount(base_of(tensor))
    )


@functools.cache
def _measure_internal_references() -> _ReferenceCounts:
    """The counts of a tensor, and of a base, that an operator made for itself and that no Python code holds."""
    counts = []

    class Probe:
        @never_compiled
        def pack(self, tensor: Tensor) -> None:
            counts.append(_count_references(tensor))

    hooks = saved_tensors_hooks(hide_from_selective_checkpoint(Probe().pack), lambda packed: packed)
    with torch.inference_mode(False), torch.enable_grad(), hooks:
        leaf = torch.zeros(1, device="cpu", requires_grad=True)
        leaf.clone().sin_()  # it saves a clone of its input
        leaf.clone().view(1).sin()
    return _ReferenceCounts(counts[0].tensor, counts[1].base)


_Recorded = list[tuple[Tensor, Saved]]


class _Recording(threading.local):
    saved: _Recorded | None = None  # what the norm that this thread is running has saved so far
    inputs: Iterable[object] = ()  # that norm's tensors


_recording = _Recording()


def _record(inputs: Iterable[object], forward: Callable[..., Result], *arguments: object) -> tuple[Result, _Recorded]:
    """The results of a norm's forward, and what it saved."""
    recorded: _Recorded = []
    previous = _recording.saved, _recording.inputs
    _recording.saved, _recording.inputs = recorded, inputs
    try:
        return forward(*arguments), recorded
    finally:
        _recording.saved, _recording.inputs = previous


class _Block:
    """The hooks of one `with recompute()`. What they do not drop goes to the hooks that were there before them."""

    def __init__(self, outer: SavedTensorHooks | None) -> None:
        self._outer = outer
        self._internal_references = _measure_internal_references()
        self._recipes: weakref.WeakSet[_Recipe] = weakref.WeakSet()
        # Of this block's recipes in a node's metadata.
        self._key = object()

    @never_compiled
    def pack(self, tensor: Tensor) -> Saved:
        references, recorded = _count_references(tensor), _recording.saved
        saved = self._drop(tensor, references) or self._keep(tensor, watched=recorded is not None)
        if recorded is not None:
            recorded.append((tensor, saved))
        return saved

    @staticmethod
    @never_compiled
    def unpack(saved: Saved) -> Tensor:
        return saved.unpack()

    def _keep(self, tensor: Tensor, watched: bool) -> Saved:
        if self._outer is None:
            return Kept(tensor, is_input=any(tensor is x for x in _recording.inputs))
        return Offloaded(tensor, self._outer, watched)

    def _drop(self, tensor: Tensor, references: _ReferenceCounts) -> View | None:
        if type(tensor) is not Tensor or (node := (base := base_of(tensor)).grad_fn) is None or base.output_nr:
            return None
        if (recipe := self._find(node)) is None and (source := self._find(copied_from(base))):
            is_internal = self._is_internal(references, _count_views_between(tensor, node))
            if is_internal and (copied := source.claim()) and mark_unwritten(base):
                copy = functools.partial(_copy, Place.of(base), base.dtype)
                recipe = self._leave(_Recipe(base, copy, {"source": copied}, {}), node)
        if recipe is None or not recipe.watch.shares_memory_with(tensor) or (claim := recipe.claim()) is None:
            return None
        if tensor.dtype != base.dtype or tensor.is_neg() or _count_views_between(tensor, node) is None:
            return None
        return View(claim, recipe.watch, Place.of(tensor))

    def _is_internal(self, references: _ReferenceCounts, view_count: int | None) -> bool:
        """Whether the saving operator made this copy itself, as autocast and in-place activations do.

        A copy is first seen when it is saved. One that Python code has held may have been written to before that.
        """
        limits = self._internal_references
        return view_count in (0, 1) and references.tensor <= limits.tensor and references.base <= limits.base

    def _find(self, node: Node | None) -> _Recipe | None:
        return None if node is None else node.metadata.get(self._key)  # type: ignore[attr-defined]

    def _leave(self, recipe: _Recipe, node: Node) -> _Recipe:
        node.metadata[self._key] = recipe  # type: ignore[index]
        self._recipes.add(recipe)
        return recipe

    @never_compiled
    def run(self, call: Call, tensors: Record, forward: Callable[[], Results]) -> Results:
        """Run a norm's forward, and leave a recipe for its output."""
        results, recorded = _record(tensors, forward)
        if recorded:
            self._leave_for_output(call, tensors, results, recorded)
        return results

    def run_if_known(self, key: replay.Key) -> Results | None:
        """`run`, for a call that the fast path may know."""
        results, recorded = _record(key.tensors, replay.recall, *key)
        if recorded and results is not None and (call := replay.remembered_call(key)) is not None:
            self._leave_for_output(call, call.family().tensors._make(key.tensors), results, recorded)
        return results

    def _leave_for_output(self, call: Call, tensors: Record, results: Results, recorded: _Recorded) -> None:
        output = results if isinstance(results, Tensor) else results[0]
        if type(output) is Tensor and (node := output.grad_fn) is not None:
            if recipe := _recipe_for(output, call, tensors, recorded):
                self._leave(recipe, node)

    def close(self) -> None:
        for recipe in list(self._recipes):
            recipe.close()


def _by_name(call: Call, tensors: Record, recorded: _Recorded) -> dict[str, tuple[Tensor, Saved]]:
    """What a norm saved, by the fields of the backward's inputs. It saves them in their order."""
    op, wanted = call.forward_op()
    if (seed_name := call.seed_name()) is not None:  # any value but None says that it is saved
        tensors = tensors._replace(**{seed_name: True})
    expected = call.saved(tensors, op.outputs._make([flag or None for flag in wanted]))
    return dict(zip([name for name, x in zip(expected._fields, expected) if x is not None], recorded, strict=True))


def _recipe_for(output: Tensor, call: Call, tensors: Record, recorded: _Recorded) -> _Recipe | None:
    """None if the norm saved too little, if the recipe would take more memory than it frees, or if a write could go
    unnoticed.

    Parameters are copied, since FSDP may have freed them by the time of the next layer's backward.
    """
    if (repetition := call.repetition(tensors, output)) is None:
        return None
    shared, to_copy, activations = {}, {}, []
    for name, (tensor, saved) in _by_name(call, tensors, recorded).items():
        if name not in repetition.reads:
            continue
        is_activation = tensor.shape == output.shape and not isinstance(base_of(tensor), torch.nn.Parameter)
        if is_activation or name not in tensors._fields:
            if is_activation:
                activations.append((tensor, saved))
            shared[name] = saved
        else:
            to_copy[name] = tensor
    if 2 * sum([tensor.nbytes for tensor in to_copy.values()]) >= output.nbytes:  # a cast may be half as large
        return None
    if not all(saved.take_snapshot(tensor) for tensor, saved in activations) or not mark_unwritten(output):
        return None
    copies = {name: tensor.detach().clone() for name, tensor in to_copy.items()}
    return _Recipe(output, functools.partial(_repeat, repetition.run, call.family().backward.inputs), shared, copies)


@never_compiled
def current_block() -> _Block | None:
    """The block whose hooks get what this thread saves next. Other hooks may have been set within it."""
    hooks = current_saved_tensor_hooks()
    block = getattr(hooks.pack.func, "__self__", None) if hooks and isinstance(hooks.pack, functools.partial) else None
    return block if isinstance(block, _Block) and torch.is_grad_enabled() else None


@never_compiled
def _replay(*key: Any) -> Results | None:
    """What the public functions call while any thread is in a block."""
    block = current_block()
    return replay.recall(*key) if block is None else block.run_if_known(replay.Key(*key))


@never_compiled
def recompute() -> contextlib.AbstractContextManager[None]:
    """Keep fewer activations for the backward of the forward that this thread runs in the block.

    The layer after a norm usually saves the norm's output. Here that output is freed, and the backward makes it again
    from what the norm itself saved. The gradients have the same bits. The backward may run outside the block.

    It applies to normops' own kernels, so `patch` or `fuse` a model first. It leaves compiled code as it is.

    Example:
        >>> model = torch.nn.Sequential(normops.LayerNorm(8), torch.nn.Linear(8, 2))
        >>> with normops.recompute():
        ...     loss = model(torch.randn(32, 8)).sum()
        >>> loss.backward()
        >>> model[1].bias.grad
        tensor([32., 32.])
    """
    # Dynamo resumes after a graph break within torch's and Python's own context managers, and within no other.
    return contextlib.nullcontext() if torch.compiler.is_compiling() else _open_block()


@contextlib.contextmanager
@never_compiled
def _open_block() -> Iterator[None]:
    # Both passes of a checkpoint must save the same tensors, but which outputs can be dropped may differ between them.
    is_supported = CAN_INSPECT_AUTOGRAD and takes_saved_tensor_hooks() and not is_in_checkpoint()
    if torch.compiler.is_compiling() or not is_supported or current_block() is not None:
        yield
        return
    block = _Block(current_saved_tensor_hooks())
    try:
        with replay.diverted(_replay), saved_tensors_hooks(hide_from_selective_checkpoint(block.pack), block.unpack):
            yield
    finally:
        block.close()
