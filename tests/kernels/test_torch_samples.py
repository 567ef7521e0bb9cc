"""PyTorch's own OpInfo and ModuleInfo inputs for these ops."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

import normops

NAMES = ["layer_norm", "rms_norm", "batch_norm", "group_norm", "instance_norm"]
OPS = {name: next(op for op in op_db if op.name == f"nn.functional.{name}") for name in NAMES}
MODULES = [info for info in module_db if info.module_cls.__name__ in normops.__all__]


def outcome(y, inputs):
    inputs = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
    grad = torch.arange(y.numel(), dtype=y.dtype, device=y.device).cos().view(y.shape)
    found = torch.autograd.grad(y, inputs, grad, allow_unused=True) if y.requires_grad else [None] * len(inputs)
    return y, [torch.zeros_like(x) if g is None else g for x, g in zip(inputs, found)]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("strided", [False, True], ids=["contiguous", "strided"])
def test_op_samples(backend, name, strided):
    for sample in OPS[name].sample_inputs(backend.device, torch.float64, requires_grad=True):
        results = []
        for library in F, normops:
            own = sample.transform(
                lambda x: x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x
            )
            own = own.noncontiguous() if strided and library is normops else own
            arguments = [own.input, *own.args, *own.kwargs.values()]
            results.append((outcome(getattr(library, name)(own.input, *own.args, **own.kwargs), arguments), own.args))
        assert_close(*results, equal_nan=True)


@pytest.mark.parametrize("name", ["rms_norm", "group_norm"])
def test_op_errors(name):
    for case in OPS[name].error_inputs("cpu"):
        with pytest.raises(case.error_type, match=case.error_regex):
            getattr(normops, name)(case.sample_input.input, *case.sample_input.args, **case.sample_input.kwargs)


def test_complex_rms_norm():
    x = torch.randn(3, 4, dtype=torch.complex64)
    assert_close(normops.rms_norm(x, [4]), F.rms_norm(x, [4]))


@pytest.mark.parametrize("info", MODULES, ids=lambda info: info.module_cls.__name__)
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_module_samples(backend, info, training):
    for sample in info.module_inputs_func(info, backend.device, torch.float64, True, training):
        made, called, results = sample.constructor_input, sample.forward_input, []
        for kind in info.module_cls, getattr(normops, info.module_cls.__name__):
            module = kind(*made.args, **made.kwargs).to(backend.device, torch.float64).train(training)
            y = module(*called.args, **called.kwargs)
            results.append((outcome(y, [*called.args, *module.parameters()]), module.state_dict()))
        assert_close(*results)
