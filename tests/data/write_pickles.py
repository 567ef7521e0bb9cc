"""Pickle whole models with the installed normops, together with an input and the results.

    PYTHONPATH=tests/support python tests/data/write_pickles.py

tests/patching/test_stored_models.py loads the file of each release. Never regenerate a file with a later release.
"""

import copy
from pathlib import Path

import foreign
import torch
from torch import nn

import normops


def build_original_model():
    return nn.Sequential(
        foreign.ResidualBlock(4),
        nn.Sequential(nn.BatchNorm2d(4), nn.SiLU(), nn.GroupNorm(2, 4), nn.ReLU(), nn.Conv2d(4, 4, 1)),
        *(nn.InstanceNorm2d(4), foreign.NormAct(4), foreign.FrozenNorm(4), foreign.Float32GroupNorm(4)),
        *(foreign.TransformerBlock(4), nn.LayerNorm(4), nn.RMSNorm(4)),
    )


def build_from_modules():
    return nn.Sequential(
        *(normops.BatchNorm2d(4), normops.SyncBatchNorm(4), normops.GroupNorm(2, 4), normops.InstanceNorm2d(4)),
        normops.LayerNorm(4, dim=1),
        normops.PreNorm(normops.RMSNorm(4, weight_offset=1.0), nn.Linear(4, 4)),
        normops.PostNorm(normops.AddLayerNorm(4, residual_scale=2.0), nn.Linear(4, 4)),
        normops.PostNorm(normops.LayerNorm(4), nn.Linear(4, 4)),
    )


def build_models():
    normops.patch(patched := build_original_model())
    normops.patch(hooked := nn.Sequential(nn.LayerNorm(4), foreign.LlamaNorm(4)))
    for norm in hooked:
        foreign.wrap_forward(norm)
    converted = normops.fuse(nn.Sequential(foreign.ResidualBlock(4), foreign.NormAct(4)))
    return {
        "patched": patched,
        "fused": normops.fuse(build_original_model()),
        "hooked": hooked,
        "converted": normops.SyncBatchNorm.convert_sync_batchnorm(converted),
        "modules": build_from_modules(),
    }


def main():
    torch.manual_seed(0)
    models, input = build_models(), torch.randn(3, 4, 4, 4)
    results = {}
    for name, model in models.items():
        for parameter in model.parameters():
            parameter.detach().uniform_(0.5, 1.5)
        results[name] = {mode: copy.deepcopy(model).train(mode)(input).detach() for mode in (True, False)}
    path = Path(__file__).with_name(f"models-{normops.__version__}.pt")
    torch.save({"models": models, "input": input, "results": results}, path)


if __name__ == "__main__":
    main()
