"""What `profile` found, and its table."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class NormCalls:
    """What became of one kind of norm's calls, in one forward of the fused model."""

    kind: str  # a class, or a function such as F.layer_norm
    on_kernel: int = 0  # the fused calls are among these
    fused_with: dict[str, int] | None = field(default_factory=dict)  # such as {"add + relu": 16}; None if compiled
    fallbacks: dict[str, int] = field(default_factory=dict)  # by reason, the calls that reached no kernel
    share: float | None = 0.0  # of the stock step, from 0 to 1; None if compiled

    @property
    def fused(self) -> int | None:
        return None if self.fused_with is None else sum(self.fused_with.values())

    @property
    def fell_back(self) -> int:
        return sum(self.fallbacks.values())

    @property
    def calls(self) -> int:
        return self.on_kernel + self.fell_back


@dataclass(repr=False)
class Profile:
    """One call of a model, stock and after `fuse`. `str` gives the table, which docs/profiling.md explains."""

    model: str  # its class
    device: str
    step: str  # "forward", "forward, recording gradients" or "forward and backward"
    compiled: bool
    turns: int  # how many steps of each were timed
    stock_seconds: float
    fused_seconds: float
    speedup_error: float  # half the width of the speed-up's 95% confidence interval
    stock_peak_bytes: int
    fused_peak_bytes: int
    largest_difference: float | None  # None if the model returns no tensor
    largest_output: float | None
    norms: list[NormCalls]

    @property
    def speedup(self) -> float:
        return self.stock_seconds / self.fused_seconds

    @property
    def norm_share(self) -> float | None:
        """The norms' part of the stock step, from 0 to 1. None if compiled, where they cannot be told apart."""
        return None if self.compiled else sum(norm.share or 0 for norm in self.norms)

    def to_dict(self) -> dict[str, Any]:
        """Every figure, as JSON can hold it: an infinite difference is the text "inf"."""
        norms = [
            {**dataclasses.asdict(norm), "calls": norm.calls, "fused": norm.fused, "fell_back": norm.fell_back}
            for norm in self.norms
        ]
        difference = "inf" if self.largest_difference == math.inf else self.largest_difference
        derived = {"speedup": self.speedup, "norm_share": self.norm_share, "largest_difference": difference}
        return vars(self) | derived | {"norms": norms}

    def __repr__(self) -> str:
        return f"<Profile of {self.model}: {self.speedup:.2f}x>"

    def __str__(self) -> str:
        title = f"{self.model} on {self.device}: {self.step}{', compiled' * self.compiled}"
        lines = [title, "", *_columns(self._totals(), "<>><"), "", *self._norm_lines()]
        if self.step == "forward, recording gradients":
            lines += ["", "To time inference, call profile under torch.no_grad()."]
        return "\n".join(lines)

    def _totals(self) -> list[Sequence[str]]:
        before, after = self.stock_peak_bytes, self.fused_peak_bytes
        speedup = f"{self.speedup:.2f}x +/- {self.speedup_error:.2f}, from {self.turns} steps of each"
        rows: list[Sequence[str]] = [
            ("", "stock", "fused", ""),
            ("step time", _milliseconds(self.stock_seconds), _milliseconds(self.fused_seconds), speedup),
            ("peak memory", _memory(before), _memory(after), f"{after / before - 1:+z.0%}" if before else ""),
        ]
        if self.norm_share is not None:
            rows.append(("norms' share", f"{self.norm_share:.1%}", "", ""))
        if self.largest_difference is not None:
            scale = "" if self.largest_output is None else f"in outputs of up to {self.largest_output:.3g}"
            rows.append(("largest difference", "", f"{self.largest_difference:.2g}", scale))
        return rows

    def _norm_lines(self) -> list[str]:
        if not self.norms:
            return ["No norm was called."]
        rows: list[Sequence[str]] = [("norm", "share", "calls", "on a kernel", "fused", "fell back", "")]
        for norm in self.norms:
            notes = [f"{count} with {steps}" for steps, count in (norm.fused_with or {}).items()]
            notes = [", ".join(notes)] * bool(notes) + [f"{n} fell back: {why}" for why, n in norm.fallbacks.items()]
            counts = ["-" if n is None else str(n) for n in (norm.calls, norm.on_kernel, norm.fused, norm.fell_back)]
            rows.append((norm.kind, "-" if norm.share is None else f"{norm.share:.1%}", *counts, "".join(notes[:1])))
            rows += [("",) * 6 + (note,) for note in notes[1:]]
        return _columns(rows, "<>>>>><")


def _milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.{3 if seconds < 1e-3 else 2 if seconds < 0.1 else 1}f} ms"


def _memory(count: int) -> str:
    return f"{count / 1e3:.1f} kB" if count < 1e6 else f"{count / 1e6:,.1f} MB"


def _columns(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [
        "  ".join(f"{cell:{alignment}{width}}" for cell, alignment, width in zip(row, alignments, widths)).rstrip()
        for row in rows
    ]
