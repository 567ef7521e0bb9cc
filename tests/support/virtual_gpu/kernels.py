"""Run a kernel that Triton compiled in the PTX simulator."""

import ctypes
import functools
import struct

import simulator  # it imports torch, so it may be partly initialised here: use its attributes only in functions
import torch

from . import LaunchRecord, driver, launches


@functools.cache
def _extract_ptx(cubin):
    """Triton compiles with line information, which stores the PTX in a section of the ELF file."""
    (table_offset,) = struct.unpack_from("Q", cubin, 40)
    entry_size, entry_count, names_index = struct.unpack_from("HHH", cubin, 58)
    sections = [struct.unpack_from("I20xQQ", cubin, table_offset + index * entry_size) for index in range(entry_count)]
    _, names_offset, _ = sections[names_index]
    for name_offset, offset, size in sections:
        if cubin.startswith(b".nv_debug_ptx_txt", names_offset + name_offset):
            return cubin[offset : offset + size].replace(b"\0", b"\n").decode()
    raise RuntimeError("the kernel was compiled without line information, so its binary contains no PTX")


def _convert_parameter(bits, kernel_name, device_index):
    """A device address becomes a CPU tensor whose storage is the whole allocation. Other values stay integers."""
    if (allocation := driver.find_allocation(bits)) is None:
        return bits
    if allocation.device != device_index:
        raise simulator.Fault(f"{kernel_name} runs on device {device_index}, with memory of device {allocation.device}")
    storage = driver.make_host_storage(allocation.address, allocation.size)
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage, bits - allocation.address, (1,), (1,))


def prepare_launch(request):
    """Validate a driver.LaunchRequest and copy its parameters. Return a function that runs the kernel."""
    ptx = _extract_ptx(ctypes.string_at(request.image, request.image_size))
    program = simulator.parse(ptx)
    if request.thread_count != program.threads_per_block:
        raise simulator.Fault(f"{program.name} needs {program.threads_per_block} threads, not {request.thread_count}")
    if (request.stream or 0) != driver.get_current_stream(request.device):
        raise simulator.Fault(f"{program.name} is launched on another stream than torch's current one")
    if request.is_dependent and "griddepcontrol.wait" not in ptx:
        raise simulator.Fault(f"{program.name} is launched as a dependent kernel, and has no griddepcontrol.wait")
    parameters = tuple(
        int.from_bytes(ctypes.string_at(request.parameters[index], format.size), "little")
        for index, format in enumerate(program.parameters.values())
    )
    arguments = [_convert_parameter(bits, program.name, request.device) for bits in parameters]
    record = LaunchRecord(
        program.name, tuple(request.grid), request.thread_count, request.shared_bytes, parameters, request.is_dependent
    )

    def run_kernel():
        simulator.Launch(ptx, record.grid, record.shared_bytes, arguments).run(record.shared_bytes)
        launches.append(record)

    return run_kernel
