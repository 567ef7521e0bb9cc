"""Whole models that a release pickled still load, and give the results that the release gave."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from twins import kernel_calls, separate_steps

import normops

KERNEL_CALL_COUNTS = {"patched": 10, "fused": 10, "hooked": 2, "converted": 2, "modules": 8}


@pytest.fixture
def stored():
    return torch.load(Path(__file__).parents[1] / "data" / "models-0.2.0.pt", weights_only=False)


@pytest.mark.parametrize("name", KERNEL_CALL_COUNTS)
def test_a_model_from_0_2_0_gives_the_same_results_on_the_kernels(stored, name):
    for training, expected in stored["results"][name].items():
        for model in copy.deepcopy(stored["models"][name]), pickle.loads(pickle.dumps(stored["models"][name])):
            assert_close(model.train(training)(stored["input"]), expected, atol=1e-4, rtol=1e-4)
            assert kernel_calls(model, stored["input"]) == KERNEL_CALL_COUNTS[name]


def test_a_fused_model_from_0_2_0_keeps_its_chains_and_can_be_unpatched(stored):
    model, x = stored["models"]["fused"], stored["input"]
    assert not separate_steps(model[:2], x)
    details = [entry.detail for entry in model.fuse_report.changed]
    assert details == ["batch_norm + add + relu", "batch_norm + silu", "group_norm + relu"]
    normops.unpatch(model)
    assert_close(model(x), stored["results"]["fused"][True], atol=1e-4, rtol=1e-4)
    assert kernel_calls(model, x) == 0
