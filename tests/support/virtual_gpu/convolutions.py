"""Convolutions that cost the host one launch, as cuDNN's do. torch's fallback launches kernels for each sample."""

import torch

from . import driver


def _launch_and_allocate(shape, *operands):
    """The result is channels-last if an operand is."""
    is_channels_last = len(shape) == 4 and any(operand.stride(1) == 1 != operand.size(1) for operand in operands)
    memory_format = torch.channels_last if is_channels_last else torch.contiguous_format
    driver.library.virtual_gpu_wait_for_launch()
    return torch.empty(shape, dtype=operands[0].dtype, device=operands[0].device, memory_format=memory_format)


def _run_forward(input, weight, bias, strides, paddings, dilations, transposed, output_paddings, groups):
    dimensions = zip(input.shape[2:], weight.shape[2:], strides * 3, paddings * 3, dilations * 3)  # one may serve all
    sizes = [
        (size + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1
        for size, kernel_size, stride, padding, dilation in dimensions
    ]
    return _launch_and_allocate([len(input), len(weight), *sizes], input, weight)


def _run_backward(grad_output, input, weight, *options):
    *_, output_mask = options
    grad_input = _launch_and_allocate(input.shape, input, weight)
    gradients = grad_input, _launch_and_allocate(weight.shape, weight), weight.new_empty(len(weight))
    return tuple(gradient if is_needed else None for gradient, is_needed in zip(gradients, output_mask))


def register_stubs(library):
    library.impl("convolution", _run_forward, "CUDA")
    library.impl("convolution_backward", _run_backward, "CUDA", allow_override=True)
