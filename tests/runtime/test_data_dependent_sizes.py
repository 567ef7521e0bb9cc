"""A batch size that depends on data compiles whole and exports, for every family."""

import itertools

import pytest
import torch
from oracle import randn
from torch.testing import assert_close

import normops


def create_statistics(x):
    return torch.zeros(8, device=x.device), torch.ones(8, device=x.device)


def normalize_rows(x, weight):
    row_weight = weight[: x.size(-1)]
    y, h = normops.add_layer_norm(x, x.sin(), x.size(-1), row_weight, scale=row_weight, shift=x.cos(), gate=x)
    y = normops.rms_norm(y, x.size(-1), gate=row_weight, scale=h.mean(1, keepdim=True))
    return normops.layer_norm(y, x.size(-1)) + normops.layer_norm(h, 8, weight, dim=1)


def normalize_channels(x, weight):
    mean, var = create_statistics(x)
    y = normops.batch_norm(x, mean, var, weight, weight, True, residual=x, activation="relu")
    return torch.cat([normops.batch_norm(y, mean, var, weight).flatten(), mean, var])


def normalize_groups(x, weight):
    per_sample = x.mean(list(range(2, x.dim())), keepdim=True)
    y = normops.group_norm(x, 2, weight, scale=per_sample, shift=per_sample.sum(0), activation="silu")
    return normops.group_norm(y, 4)


def normalize_instances(x, weight):
    mean, var = create_statistics(x)
    return torch.cat([normops.instance_norm(x, mean, var, weight).flatten(), mean, var])


class SelectSamples(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, weight, mask):
        return self.function(x[mask], weight)


# An export holds torch's own operators, and its batch_norm and instance_norm guard on the batch size.
CASES = [
    *itertools.product([normalize_rows, normalize_groups], ["export"]),
    *itertools.product([normalize_rows, normalize_channels, normalize_groups, normalize_instances], ["default", "cpu"]),
]


@pytest.mark.parametrize(("function", "route"), CASES)
@pytest.mark.parametrize("shape", [(5, 8, 6), (5, 8, 3, 3)], ids=str)
def test_samples_that_a_mask_selects(function, shape, route):
    torch.compiler.reset()
    model, x, weight = SelectSamples(function), randn(*shape), randn(8)
    if len(shape) == 4 and (route != "export" or torch.__version__ >= "2.16"):  # older group_norm guards on the batch
        x = x.contiguous(memory_format=torch.channels_last)
    masks = [torch.arange(5) < count for count in (3, 1, 0)]
    if route == "export":
        traced = torch.export.export(model, (x.detach(), weight.detach(), masks[0])).module()
    else:
        traced = torch.compile(model, fullgraph=True, backend="aot_eager")
    for mask in masks[: 2 if route == "export" else 3]:  # torch's own operators reject some empty batches
        with normops.use_backend("cpu" if route == "cpu" else None):
            outputs = traced(x, weight, mask), model(x, weight, mask)
        results = [(y, torch.autograd.grad(y.sin().sum(), [x, weight])) for y in outputs]
        assert_close(*results, atol=1e-4, rtol=1e-4)
