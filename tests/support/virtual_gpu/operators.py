"""Run torch's CUDA operators on the CPU, on tensors that alias the devices' memory."""

import functools
import itertools
import re

import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from . import driver

# These launch no kernel, so torch's own CUDA code runs.
_HOST_OPERATORS = re.compile(
    r"(empty|empty_strided|resize_|set_|view|as_strided|_reshape_alias|unfold|view_as_real|view_as_complex"
    r"|_local_scalar_dense|record_stream|is_set_to|_efficientzerotensor|_fused_sdp_choice|_nested_view_from_buffer"
    r"|_test_.*)(\..*)?"
)
# These have no kernel under the CUDA dispatch key, but their composite kernels call CUDA code directly.
_COMPOSITE_OPERATORS = ("copy_", "convolution", "convolution_backward", "repeat_interleave.Tensor")
_graph_seeds = itertools.count()


def _alias_on_host(tensor):
    if not tensor.is_cuda:
        return tensor
    if not tensor.numel():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    # `data_ptr` would end a copy-on-write state, which torch's kernels do only for the arguments that they write to.
    storage = driver.make_host_storage(torch._C._data_address(tensor), tensor.untyped_storage().nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _copy_to_device(tensor, device_index):
    options = {"dtype": tensor.dtype, "device": torch.device("cuda", device_index)}
    if 0 in tensor.stride():
        result = torch.empty(tensor.shape, **options)
    else:
        result = torch.empty_strided(tensor.shape, tensor.stride(), **options)
    _alias_on_host(result).copy_(tensor)
    return result


def _get_device_index(op, leaves):
    """Return the device that a call runs on. Raise, as torch does, if its tensors are on different devices."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    indices = {tensor.device.index for tensor in tensors if tensor.is_cuda}
    has_cpu_operand = any(not tensor.is_cuda and tensor.dim() for tensor in tensors)
    may_mix_devices = op.overloadpacket is torch.ops.aten.copy_ or "index" in op.__name__
    if len(indices) + has_cpu_operand > 1 and not may_mix_devices:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    requested = [leaf.index for leaf in leaves if isinstance(leaf, torch.device) and leaf.index is not None]
    return (requested or list(indices) or [torch.cuda.current_device()])[0]


def _draw_seed(generator):
    """Advance a CUDA generator, and return a seed that its state determines."""
    generator.set_offset(generator.get_offset() + 4)
    return hash((generator.initial_seed(), generator.get_offset())) % 2**63


class _HostCall:
    """One call of a CUDA operator, with CPU aliases in place of its tensors."""

    def __init__(self, op, cpu_kernel, args, kwargs):
        self.cpu_kernel, leaves = cpu_kernel, tree_leaves((args, kwargs))
        self.device_index = _get_device_index(op, leaves)
        self.stream = driver.get_current_stream(self.device_index)
        self.is_captured = driver.is_capturing(self.stream)
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags
        self.generator = kwargs.pop("generator", None)

        written = []
        for index, parameter in enumerate(op._schema.arguments):
            value = args[index] if index < len(args) else kwargs.get(parameter.name)
            if parameter.is_write:
                written += [tensor for tensor in tree_leaves(value) if tensor is not None]
            if isinstance(value, int | float) and str(parameter.type) == "Tensor":
                self.cpu_kernel = op.overloadpacket  # the dispatcher has unwrapped a number: resolve the overload again
        for tensor in written:
            tensor.data_ptr()  # ends a copy-on-write state
        aliases = {id(leaf): _alias_on_host(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)}
        self.mutated = [(tensor, aliases[id(tensor)]) for tensor in written]

        def convert_argument(leaf):
            return torch.device("cpu") if isinstance(leaf, torch.device) else aliases.get(id(leaf), leaf)

        self.args, self.kwargs = tree_map(convert_argument, (args, kwargs))
        if "pin_memory" in kwargs:
            self.kwargs["pin_memory"] = False

    def compute_results(self):
        if not self.is_random:
            return self.cpu_kernel(*self.args, **self.kwargs)
        generator = self.generator or torch.cuda.default_generators[self.device_index]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(next(_graph_seeds) if self.is_captured else _draw_seed(generator))
            return self.cpu_kernel(*self.args, **self.kwargs)

    def run(self):
        """Return the results as CUDA tensors. A captured call mutates its arguments only when its graph is replayed."""
        backups = [(alias, alias.clone()) for tensor, alias in self.mutated if self.is_captured and tensor.numel()]
        host_results = self.compute_results()
        for alias, backup in backups:
            alias.copy_(backup)
        for tensor, alias in self.mutated:
            if tensor.is_cuda and tensor.shape != alias.shape:  # the operator has resized its `out` argument
                alias.set_(_alias_on_host(tensor.resize_(alias.shape)).copy_(alias))
        originals = {id(alias): tensor for tensor, alias in self.mutated}

        def convert_result(tensor):
            return originals[id(tensor)] if id(tensor) in originals else _copy_to_device(tensor, self.device_index)

        results = tree_map_only(torch.Tensor, convert_result, host_results)
        if self.is_captured:
            targets = tree_leaves(tree_map_only(torch.Tensor, _alias_on_host, results))
            driver.submit_task(functools.partial(self.replay, targets), self.stream)
        return results

    def replay(self, targets):
        for target, result in zip(targets, tree_leaves(self.compute_results()), strict=True):
            if isinstance(target, torch.Tensor):
                target.copy_(result)


def _run_operator(op, cpu_kernel, /, *args, **kwargs):
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        return _HostCall(op, cpu_kernel, args, kwargs).run()


def _run_norm(op, /, *args, **kwargs):
    """The CPU's norms reject some combinations of dtypes that CUDA's accept. Compute those in float32."""
    try:
        return op(*args, **kwargs)
    except RuntimeError as error:
        if not re.search("mixed dtype|expected scalar type", str(error)) or op._schema.is_mutable:
            raise
    widened = tree_map_only(torch.Tensor, lambda x: x.float() if x.dtype in (torch.half, torch.bfloat16) else x, args)
    output, *statistics = op(*widened, **kwargs)
    return output.to(args[0].dtype), *statistics


def _get_cpu_kernel(name, op):
    if op in decomposition_table and not op.has_kernel_for_dispatch_key("CPU") and name not in _COMPOSITE_OPERATORS:
        return decomposition_table[op]
    return functools.partial(_run_norm, op) if "norm" in name else op


def register_cpu_kernels(library):
    """Override the CUDA kernel of each of ATen's operators, in a torch.library.Library."""
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    names = {name.removeprefix("aten::") for name in registered if name.startswith("aten::")}
    for name in itertools.filterfalse(_HOST_OPERATORS.fullmatch, names.union(_COMPOSITE_OPERATORS)):
        packet_name, _, overload_name = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet_name), overload_name or "default")
        library.impl(name, functools.partial(_run_operator, op, _get_cpu_kernel(name, op)), "CUDA", allow_override=True)
