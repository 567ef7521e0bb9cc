"""Plan each op as launches of the kernels in csrc/cuda/, the fallback for GPUs where Triton is missing."""

import ctypes
from collections.abc import Iterable

import torch

from ..families.channels.declaration import ChannelOptions
from ..families.family import Feature
from ..families.groups.declaration import GroupOptions
from ..families.rows.declaration import RowOptions
from . import native
from .arguments import LaunchShape
from .buffers import Buffer
from .channels import ChannelBuffers, channel_view, launch_channels
from .plan import Plan, on_device
from .rows import RowBuffers, RowView, launch_rows, refuse_unfused, row_view
from .steps import backward_in_steps, forward_in_steps

FEATURES: frozenset[Feature] = frozenset({"unaligned_mask"})

_HELD = 2  # packs of a row that a thread keeps in registers: kHeld in rows.cu
_MOST_THREADS = 512  # kMostThreads in common.cuh
_MERGE_THREADS = 16  # each way, in a block that merges partial results


def device_types() -> tuple[str, ...]:
    return ("cuda",)


def unsupported() -> str | None:
    """Why this machine has no use for the library. Asking builds nothing."""
    if not torch.cuda.is_available():
        return "there is no CUDA device"
    return "the kernels are for NVIDIA GPUs only" if torch.version.hip else None


def unavailable(device: torch.device | None = None) -> str | None:
    """Why the kernels cannot run on this card or, with none given, on any."""
    if reason := unsupported() or native.unavailable(native.CUDA):
        return reason
    library = native.library(native.CUDA)
    library.normops_cuda_check_driver.restype = library.normops_cuda_check_device.restype = ctypes.c_char_p
    if error := library.normops_cuda_check_driver():
        return f"the driver refuses {library._name} ({error.decode()}); delete it to rebuild it with an older nvcc"
    if device is not None:
        with on_device(device):
            if error := library.normops_cuda_check_device(torch.cuda.current_device()):
                return f"{library._name} does not run on {device} ({error.decode()}); delete it to rebuild it here"
    return None


def processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _pack(plan: Plan, itemsize: int, lengths: Iterable[int]) -> int:
    """Elements that a thread moves at once: 16 bytes' worth, if every address and length allows it."""
    aligned = all(
        x.alignment == 16 for x in vars(plan.buffers).values() if isinstance(x, Buffer) and x.dtype.is_floating_point
    )
    return 16 // itemsize if aligned and all(n * itemsize % 16 == 0 for n in lengths) else 1


def _row_tiling(plan: Plan[RowBuffers], options: RowOptions) -> tuple[RowView, LaunchShape]:
    buffers = plan.buffers
    refuse_unfused(plan, options, "cuda", FEATURES)
    view = row_view(plan, options, can_transpose=False)
    strides = [stride for matrix in view.matrices.values() for stride in (matrix.outer, matrix.row)]
    pack = _pack(plan, 2 if view.mixes_dtypes() else buffers.input.dtype.itemsize, [view.width, *strides])
    threads_x = min(_power_of_two(_ceil_div(view.width, pack * _HELD)), _MOST_THREADS)
    slices = _ceil_div(view.width, threads_x * pack * _HELD)
    return view, LaunchShape(threads_x, threads_y=max(1, 256 // threads_x), slices=slices, packed=pack > 1)


def row_forward(plan: Plan[RowBuffers], options: RowOptions) -> None:
    view, shape = _row_tiling(plan, options)
    launch_rows(plan, native.CUDA, "row_forward", view, options, shape)


def row_backward(plan: Plan[RowBuffers], options: RowOptions) -> None:
    buffers, (view, shape) = plan.buffers, _row_tiling(plan, options)
    # At up to 128 registers a thread, a processor holds 512 threads.
    resident = processors(plan.device) * 512 // (shape.threads_x * shape.threads_y)
    shape = shape._replace(programs=min(max(1, resident // shape.slices), _ceil_div(view.rows, shape.threads_y)))
    if shape.slices > 1:
        buffers.projections = plan.scratch(view.rows, 2)
        launch_rows(plan, native.CUDA, "row_projections", view, options, shape)
    if shape.programs > 1 and (buffers.d_weight or buffers.d_bias):
        buffers.partials = plan.scratch(2 if buffers.d_bias else 1, shape.programs, view.width)
    launch_rows(plan, native.CUDA, "row_backward", view, options, shape)
    if buffers.partials:
        merging = shape._replace(threads_x=_MERGE_THREADS, threads_y=_MERGE_THREADS)
        launch_rows(plan, native.CUDA, "add_partials", view, options, merging)


class _Channels:
    """The tiling and the launches that BatchNorm's forward and backward share."""

    def __init__(self, plan: Plan[ChannelBuffers], options: ChannelOptions) -> None:
        self.plan, self.options, self.view = plan, options, (view := channel_view(plan, options))
        planar = view.inner > 1
        pack = _pack(plan, plan.buffers.leading.dtype.itemsize, [view.inner if planar else view.channels])
        across = view.channels if planar else view.channels // pack
        threads_x = 1 if planar else min(_power_of_two(across), 8 if pack > 1 else 32)
        self.shape = LaunchShape(
            threads_x, threads_y=256 // threads_x, slices=_ceil_div(across, threads_x), packed=pack > 1
        )
        self.steps = _ceil_div(view.outer * view.inner // (pack if planar else 1), self.shape.threads_y)

    def launch(self, kernel: str, shape: LaunchShape, partials: Buffer | None = None) -> None:
        self.plan.buffers.partials = partials
        launch_channels(self.plan, native.CUDA, kernel, self.view, self.options, shape)

    def programs(self, per_processor: int) -> int:
        """Blocks for each slice: enough to fill the card, with at least four packs for each thread."""
        filling = processors(self.plan.device) * per_processor // self.shape.slices
        return min(max(1, filling), _ceil_div(self.steps, 4))

    def reduce(self, kernel: str, rows: int) -> Buffer:
        programs = self.programs(4)
        partials = self.plan.scratch(programs, rows, self.view.channels)
        self.launch(kernel, self.shape._replace(programs=programs), partials)
        return partials

    def merge(self, kernel: str, partials: Buffer) -> None:
        self.launch(kernel, LaunchShape(_MERGE_THREADS, _MERGE_THREADS, programs=partials.shape[0]), partials)

    def apply(self, kernel: str) -> None:
        if self.steps:
            self.launch(kernel, self.shape._replace(programs=self.programs(16)))


def channel_forward(plan: Plan[ChannelBuffers], options: ChannelOptions) -> None:
    kernels = _Channels(plan, options)
    forward_in_steps(plan, options, kernels)
    if (mask := plan.buffers.mask) is not None and (blocks := _ceil_div(mask.shape[0], _MOST_THREADS)):
        kernels.launch("relu_mask", LaunchShape(threads_x=_MOST_THREADS, threads_y=1, programs=blocks))


def channel_backward(plan: Plan[ChannelBuffers], options: ChannelOptions) -> None:
    if plan.buffers.mask is not None:
        options = options._replace(activation=None)  # the mask is ReLU's derivative
    backward_in_steps(plan, options, _Channels(plan, options))


def group_forward(plan: Plan, options: GroupOptions) -> None:
    raise NotImplementedError("the cuda back end has no group ops: normops.group_norm composes them from its row ops")


group_backward = group_forward
