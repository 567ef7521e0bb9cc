"""Detect and survive the writes that autograd cannot see: through `.data`, through NumPy, or by a custom kernel.

Each of those takes a mutable pointer, and that ends the copy-on-write state of a storage.
"""

import functools

import torch
from torch import Tensor

from .._compat import CAN_INSPECT_AUTOGRAD, base_of, is_copy_on_write, lazy_clone

_MARK = "_normops_unwritten"  # an attribute of a storage


def clone_lazily(tensor: Tensor) -> Tensor | None:
    """Return a clone that shares the tensor's memory until either is written to, or None where that is not safe."""
    if tensor.is_cuda:
        # A write would move the tensor, and a CUDA graph may hold the address of a leaf or of a Function's output.
        node = base_of(tensor).grad_fn if CAN_INSPECT_AUTOGRAD else None
        if node is None or isinstance(node, torch.autograd.function.BackwardCFunction):
            return None
    return _share_storage(tensor)


def mark_unwritten(tensor: Tensor) -> bool:
    """Start to detect writes to a new tensor's storage, at the cost of no copy. Return False if that is impossible."""
    if _share_storage(tensor.detach()) is None:
        return False
    setattr(tensor.untyped_storage(), _MARK, True)
    return True


def is_unwritten(tensor: Tensor) -> bool:
    """Whether nothing has taken a mutable pointer to the tensor's storage since `mark_unwritten`."""
    return is_copy_on_write(tensor) and hasattr(tensor.untyped_storage(), _MARK)


def _share_storage(tensor: Tensor) -> Tensor | None:
    storage = tensor.untyped_storage()
    # A storage that NumPy or another library shares is not resizable, and is written to without torch's knowledge.
    if lazy_clone is None or is_copy_on_write is None or not storage.resizable():
        return None
    if tensor.is_cuda:
        if torch.cuda.is_current_stream_capturing():  # a backward outside this capture could not read the storage
            return None
        _register_record_stream()
    if hasattr(storage, _MARK) and not is_copy_on_write(tensor):
        delattr(storage, _MARK)
    try:
        return lazy_clone(tensor)
    except RuntimeError:  # its allocator, such as that of shared memory, does not support copy-on-write
        return None


@functools.cache
def _register_record_stream() -> torch.library.Library:
    """Make `record_stream` end a storage's copy-on-write state first.

    The CUDA allocator ignores the call for a storage in that state, and would reuse memory that the stream still reads.
    """

    def record_stream(keys: torch.DispatchKeySet, tensor: Tensor, stream: torch.Stream) -> None:
        if is_copy_on_write(tensor):
            tensor.data_ptr()
        torch.ops.aten.record_stream.default.redispatch(keys.remove(torch.DispatchKey.BackendSelect), tensor, stream)

    library = torch.library.Library("aten", "IMPL")
    library.impl("record_stream", record_stream, "BackendSelect", with_keyset=True)
    return library
