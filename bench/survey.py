"""Patch every norm class in the installed transformers, timm and diffusers, and compare each with its stock self.

    python bench/survey.py [--json FILE]

Exits non-zero if a patched class changes its result beyond rounding, or if fewer than 90% of the classes that can be
built and called on one tensor, or on one and a gate, are patched.
"""

import argparse
import copy
import importlib
import inspect
import itertools
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

import normops

PACKAGES = ("transformers", "timm", "diffusers")
WIDTH = 40
SHAPES = [(2, 7, WIDTH), (2, WIDTH, 5, 6), (2, 5, 6, WIDTH), (2, WIDTH, 7), (6, WIDTH), (2, WIDTH, 3, 4, 5)]
DTYPES = (torch.float32, torch.bfloat16)


class Config:
    """Answers whatever a norm's constructor asks of a model's configuration."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return 1e-5 if "eps" in name else WIDTH if re.search("size|dim|channels|d_model|features", name) else True


ARGUMENTS = [(), (WIDTH,), (Config(),), (Config(), WIDTH), (WIDTH, 1e-5), (WIDTH, Config()), (WIDTH, 4), (4, WIDTH)]


def classes() -> Iterator[Any]:
    for package in PACKAGES:
        root = Path(importlib.import_module(package).__path__[0])
        for path in sorted(root.rglob("*.py")):
            names = re.findall(r"^class (\w*(?:Norm|_norm)(?!al)\w*)\(", path.read_text(encoding="utf-8"), re.MULTILINE)
            if not names or path.name.startswith(("modular_", "convert_")):
                continue
            try:
                module = importlib.import_module(".".join([package, *path.relative_to(root).with_suffix("").parts]))
            except ImportError:
                continue
            yield from (kind for name in names if issubclass(kind := getattr(module, name, type(None)), nn.Module))


def instances(kind: type[nn.Module]) -> Iterator[tuple[nn.Module, list[tuple[int, ...]]]]:
    """The class, built in each of its data formats, with the shapes that it can be called on."""
    formats: list[dict[str, str]] = [{}]
    if "data_format" in inspect.signature(kind).parameters:
        formats = [{"data_format": "channels_last"}, {"data_format": "channels_first"}]
    for options in formats:
        for arguments in ARGUMENTS:
            try:
                module = kind(*arguments, **options)
            except Exception:
                continue
            gated = gates(module)[-1]
            if shapes := [shape for shape in SHAPES if outcome(copy.deepcopy(module), torch.randn(shape), gated)]:
                yield module, shapes
                break


def gates(module: nn.Module) -> list[bool]:
    """Whether to call the module without a gate, with one, or both."""
    gate = inspect.signature(module.forward).parameters.get("gate")
    return [False] if gate is None else [True] if gate.default is gate.empty else [False, True]


def outcome(module: nn.Module, x: torch.Tensor, gated: bool) -> list[torch.Tensor] | None:
    """The result, the gradients and the buffers; None if the module refuses the input."""
    inputs = [tensor.clone().requires_grad_() for tensor in [x, x.flip(-1)][: 1 + gated]]
    torch.manual_seed(1)
    try:
        y = module(*inputs)
        wanted = [*inputs, *module.parameters()]
        grads = torch.autograd.grad(y, wanted, torch.randn(y.shape).to(y.dtype), allow_unused=True)
    except Exception:
        return None
    return [y, *(grad for grad in grads if grad is not None), *module.buffers()]


def difference(module: nn.Module, shapes: list[tuple[int, ...]]) -> str | None:
    """How the patched module's results differ from the stock one's, beyond rounding."""
    for name, tensor in itertools.chain(module.named_parameters(), module.named_buffers()):
        if tensor.is_floating_point():
            tensor.detach().uniform_(0.5, 2) if "var" in name else tensor.detach().normal_()
    normops.patch(prototype := copy.deepcopy(module))
    for shape, dtype, weights, scale, training, gated in itertools.product(
        shapes, DTYPES, DTYPES, (1e-3, 1, 50), (True, False), gates(module)
    ):
        stock, patched = (copy.deepcopy(m).to(weights).train(training) for m in (module, prototype))
        x = ((torch.randn(shape) + 0.3) * scale).to(dtype)
        if (theirs := outcome(stock, x, gated)) is None:
            continue
        ours, case = outcome(patched, x, gated), f"{dtype} input {shape} at scale {scale}, {weights} weights"
        if ours is None or [(t.dtype, t.shape) for t in ours] != [(t.dtype, t.shape) for t in theirs]:
            return f"dtypes or shapes, for {case}"
        if ours[0].stride() != theirs[0].stride():
            return f"strides, for {case}"
        # Classes that do all their arithmetic in bfloat16 round several times; their float64 result says how much.
        exact = outcome(copy.deepcopy(module).to(weights).double().train(training), x.double(), gated) or theirs
        unit = 1e-5 if dtype == weights == torch.float32 else torch.finfo(torch.bfloat16).eps
        for a, b, c in zip(ours, theirs, exact):
            if not (a - c).double().norm() <= 2 * (b - c).double().norm() + unit * c.double().norm():
                return f"values, for {case}"
    return None


def survey() -> list[dict[str, Any]]:
    rows = []
    for kind in dict.fromkeys(classes()):
        row: dict[str, Any] = {"class": f"{kind.__module__}.{kind.__name__}", "callable": False}
        if built := list(instances(kind)):
            entries = [entry for module, _ in built for entry in normops.patch(copy.deepcopy(module)).entries]
            patched = bool(entries) and all(entry.changed for entry in entries)
            detail = next((entry.detail for entry in entries if entry.changed == patched), "holds no norm")
            differs = next(filter(None, (difference(*pair) for pair in built)), None)
            row |= {"callable": True, "patched": patched, "detail": detail, "differs": differs}
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, help="write every class's outcome here")
    output = parser.parse_args().json
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        rows = survey()
    called = [row for row in rows if row["callable"]]
    patched, wrong = [row for row in called if row["patched"]], [row for row in called if row["differs"]]
    for detail, count in Counter(row["detail"] for row in patched).most_common():
        print(f"{count:4}  {detail}")
    for row in called:
        if not row["patched"] or row["differs"]:
            outcome = f"DIFFERS in {row['differs']}" if row["differs"] else f"left alone: {row['detail']}"
            print(f"      {row['class'].rpartition('.')[2]}: {outcome}")
    share = len(patched) / len(called)
    print(f"{len(rows)} classes, {len(called)} callable, {len(patched)} patched ({share:.1%}), {len(wrong)} differ")
    if output:
        versions = {name: importlib.import_module(name).__version__ for name in ("torch", *PACKAGES)}
        output.write_text(json.dumps({"versions": versions, "classes": rows}, indent=0) + "\n")
    raise SystemExit(bool(wrong) or share < 0.9)


if __name__ == "__main__":
    main()
