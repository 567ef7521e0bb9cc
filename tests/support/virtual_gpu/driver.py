"""Python's interface to libcuda/python_api.cpp."""

import ctypes
import functools
import itertools
import traceback
from typing import NamedTuple

import torch

_DEVICE_ADDRESS_TAG = 1 << 60  # kDeviceAddressTag in libcuda/machine.h


class LaunchRequest(ctypes.Structure):
    """The LaunchRequest of libcuda/machine.h."""

    _fields_ = (
        ("image", ctypes.c_void_p),
        ("image_size", ctypes.c_size_t),
        ("stream", ctypes.c_void_p),
        ("parameters", ctypes.POINTER(ctypes.c_void_p)),
        ("grid", ctypes.c_uint * 3),
        ("thread_count", ctypes.c_uint),
        ("shared_bytes", ctypes.c_uint),
        ("device", ctypes.c_int),
        ("is_dependent", ctypes.c_bool),
    )


class Allocation(ctypes.Structure):
    """The Allocation of libcuda/machine.h."""

    _fields_ = (("address", ctypes.c_size_t), ("size", ctypes.c_size_t), ("device", ctypes.c_int))


class _Task(NamedTuple):
    function: object
    is_captured: bool  # a CUDA graph runs it any number of times


library = ctypes.CDLL("libcuda.so.1")
library.virtual_gpu_is_capturing.restype = ctypes.c_bool
library.virtual_gpu_find_allocation.restype = ctypes.POINTER(Allocation)
_tasks, _task_ids, _callbacks = {}, itertools.count(), []


def get_current_stream(device_index):
    return torch.cuda.current_stream(device_index).cuda_stream


def is_capturing(stream):
    return library.virtual_gpu_is_capturing(ctypes.c_void_p(stream))


def find_allocation(address):
    """Return the device allocation that contains `address`, or None."""
    allocation = library.virtual_gpu_find_allocation(ctypes.c_size_t(address))
    return allocation.contents if allocation else None


def make_host_storage(address, size):
    """Return a CPU storage that aliases `size` bytes of device memory."""
    return torch._C._construct_storage_from_data_pointer(address & ~_DEVICE_ADDRESS_TAG, torch.device("cpu"), size)


def _register_task(function, stream):
    _tasks[task_id := next(_task_ids)] = _Task(function, is_capturing(stream))
    return task_id


def submit_task(function, stream):
    """Run `function` now or, if `stream` is being captured, at each replay of its graph."""
    library.virtual_gpu_submit_task(ctypes.c_void_p(stream), _register_task(function, stream))


def _run_task(task_id):
    task = _tasks[task_id] if _tasks[task_id].is_captured else _tasks.pop(task_id)
    with torch._C._AutoDispatchBelowADInplaceOrView():
        task.function()
    return 0


def _call_from_c(function, argument):
    """An exception cannot propagate through C: print it, and return the failure status."""
    try:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
            return function(argument)
    except BaseException:
        traceback.print_exc()
        return -1


def set_callbacks(prepare_launch):
    """`prepare_launch(LaunchRequest)` reads a kernel's parameters, and returns a function that runs the kernel."""

    def register_launch(request):
        return _register_task(prepare_launch(request.contents), request.contents.stream)

    for function, argument_type in (register_launch, ctypes.POINTER(LaunchRequest)), (_run_task, ctypes.c_int):
        _callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, argument_type)(functools.partial(_call_from_c, function)))
    library.virtual_gpu_set_callbacks(*_callbacks)
