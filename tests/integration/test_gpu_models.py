"""`patch`, `fuse`, `recompute` and `profile` on CUDA tensors, and pretrained models that train as the originals do."""

import copy
import math
import re
from typing import NamedTuple

import pytest
import torch
import virtual_gpu
from torch import nn
from torch.testing import assert_close

import normops

pytestmark = [pytest.mark.gpu, pytest.mark.triton, pytest.mark.usefixtures("fast_path_only")]
TORCH_NORM = re.compile(r"aten::\w*(layer_norm|rms_norm|batch_norm|group_norm|instance_norm|rsqrt)")


@pytest.fixture(autouse=True)
def disable_tf32():
    with torch.backends.cudnn.flags(enabled=not virtual_gpu.IS_ACTIVE, deterministic=True, allow_tf32=False):
        yield


class StepResult(NamedTuple):
    outputs: list[torch.Tensor]
    gradients: list[torch.Tensor]
    buffers: list[torch.Tensor]


def run_step(model, x, forward=None):
    """Run a forward and a backward, which leaves the gradients in the parameters. Integer input is token IDs."""
    forward = model if forward is None else forward
    model.zero_grad()
    if x.is_floating_point():
        output = forward(x.to(next(model.parameters()).dtype))
        loss = (output * torch.linspace(-1, 1, output.numel()).view(output.shape).to(output)).sum()
    else:
        output = forward(x, use_cache=False).logits
        loss = nn.functional.cross_entropy(output[:, :-1].flatten(0, 1), x[:, 1:].flatten())
    loss.backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    return StepResult([output.detach()], gradients, [buffer.clone() for buffer in model.buffers()])


def run_step_on_kernels(model, x, norm_count, forward=None):
    """`run_step`, with proof that normops' kernels computed every norm in both directions."""
    launch_count = len(virtual_gpu.launches)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        result = run_step(model, x, forward)
    # A compiled graph calls the registered op, within which the fast path records an event of the same name.
    names = [event.name for event in profile.events() if not event.cpu_parent or event.cpu_parent.name != event.name]
    assert not list(filter(TORCH_NORM.match, names))
    for direction in "forward", "backward":
        assert sum(bool(re.match(rf"normops::\w+_{direction}", name)) for name in names) == norm_count
    assert len(virtual_gpu.launches) - launch_count >= 2 * norm_count or not virtual_gpu.IS_ACTIVE
    return result


def compute_relative_error(actual_tensors, expected_tensors):
    """In chunks on the CPU, since GPT-2's gradients take 650 MB in float64."""
    errors, norms = [], []
    for tensors in zip(actual_tensors, expected_tensors, strict=True):
        for actual, expected in zip(*(tensor.cpu().flatten().split(2**16) for tensor in tensors), strict=True):
            errors.append((actual - expected).double().norm().item())
            norms.append(expected.double().norm().item())
    return math.hypot(*errors) / math.hypot(*norms) if norms else 0.0


def make_small_model():
    """One norm of each kind, on input of shape [2, 3, 8, 8]."""
    layers = [nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8), nn.SiLU()]
    layers += [nn.Conv2d(8, 8, 1), nn.InstanceNorm2d(8, affine=True), nn.Flatten(2), nn.Linear(64, 64)]
    layers += [nn.LayerNorm(64), nn.Linear(64, 64), nn.RMSNorm(64), nn.Linear(64, 4)]
    return nn.Sequential(*layers).cuda(), torch.randn(2, 3, 8, 8, device="cuda")


@pytest.mark.parametrize("convert", [normops.patch, normops.fuse])
def test_a_converted_model_matches_the_original(convert):
    original, x = make_small_model()
    convert(model := copy.deepcopy(original))
    for _ in range(2):
        for actual, expected in zip(run_step_on_kernels(model, x, norm_count=5), run_step(original, x)):
            assert compute_relative_error(actual, expected) < 1e-5


def test_recompute_saves_memory_and_changes_no_bit():
    model, x = make_small_model()
    normops.fuse(model)
    recomputed_model, saved_bytes = copy.deepcopy(model), []

    def run_forward(model, x):
        allocated_bytes = torch.cuda.memory_allocated()
        output = model(x)
        saved_bytes.append(torch.cuda.memory_allocated() - allocated_bytes)
        return output

    def run_recomputed_forward(x):
        with normops.recompute():
            return run_forward(recomputed_model, x)

    run_step(copy.deepcopy(model), x)  # allocates cuBLAS's workspace
    expected = run_step(model, x, lambda x: run_forward(model, x))
    assert_close(run_step(recomputed_model, x, run_recomputed_forward), expected, rtol=0, atol=0)
    output_bytes, statistics_bytes = 2 * 8 * 64 * 4, 2 * 512  # of each norm. The allocator rounds up to 512 bytes
    assert saved_bytes[0] - saved_bytes[1] >= 5 * (output_bytes - statistics_bytes)


def test_profile_reports_the_kernels_and_the_memory():
    model, x = make_small_model()
    result = normops.profile(model, x)
    assert sum(norm.on_kernel for norm in result.norms) == 5
    assert sum(norm.fused for norm in result.norms) == 2
    assert result.largest_difference < 1e-5 * result.largest_output
    assert result.stock_peak_bytes > 0 < result.fused_peak_bytes
    assert result.stock_seconds > 0 < result.fused_seconds


def load_distilgpt2():
    model = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return model.eval(), torch.randint(3, 99, (2, 9))  # no dropout, whose masks would differ between the copies


def load_resnet18():
    return pytest.importorskip("timm").create_model("resnet18.a1_in1k", pretrained=True), torch.randn(4, 3, 64, 64)


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("load_model", "norm_count", "learning_rate"), [(load_distilgpt2, 13, 1e-3), (load_resnet18, 20, 1e-6)]
)
def test_a_fused_pretrained_model_trains_as_the_original(load_model, norm_count, learning_rate):
    """Two eager steps and a compiled one. A float64 copy on the CPU, trained alike, gives the original's own error."""
    original, host_x = load_model()
    exact = copy.deepcopy(original).double()
    model, x = normops.fuse(copy.deepcopy(original.cuda())), host_x.cuda()
    has_relu = any(isinstance(module, nn.ReLU) for module in original.modules())
    min_tolerances = StepResult(outputs=1e-5, gradients=2e-2 if has_relu else 1e-5, buffers=1e-5)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager" if virtual_gpu.IS_ACTIVE else "inductor")
    with normops.use_backend("triton"):  # or Inductor would generate the norms' code itself
        run_step(model, x, compiled)  # the profiler would count the calls that tracing makes
    model.load_state_dict(original.state_dict())

    outputs = []
    for index, forward in enumerate([model, model, compiled]):
        with normops.use_backend("triton" if forward is compiled else None):
            result = run_step_on_kernels(model, x, norm_count, forward)
        results = zip(result, run_step(original, x), run_step(exact, host_x))
        for name, (actual, baseline, expected), min_tolerance in zip(StepResult._fields, results, min_tolerances):
            tolerance = 2 * compute_relative_error(baseline, expected) + min_tolerance
            assert compute_relative_error(actual, expected) <= tolerance, f"the {name} of step {index}"
        outputs.append(result.outputs)
        for trained in model, original, exact:
            torch.optim.SGD(trained.parameters(), learning_rate, foreach=False).step()
        if has_relu:  # a ReLU whose sign differs by rounding would make the runs diverge, so all share the weights
            for trained in original, exact:
                trained.load_state_dict(dict(model.named_parameters()), strict=False)
    assert min(map(compute_relative_error, outputs[1:], outputs)) > 1e-3, "an update was too small to show"
