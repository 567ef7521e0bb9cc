"""What `patch` and `fuse` did, and what they left alone."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple


class Unproved(Exception):
    """Its message says why a module is left alone."""


class Entry(NamedTuple):
    name: str  # the module's qualified name
    kind: str  # its class
    changed: bool
    detail: str  # what it runs as now, or why it was left alone


@dataclass
class Report:
    """Prints as a table with one row for each class and outcome."""

    entries: list[Entry] = field(default_factory=list)

    def __setstate__(self, state: dict[str, list[Entry]]) -> None:
        """A report that 0.2.0 pickled may list an add before a row norm as fused, which it no longer is."""
        self.entries = [entry for entry in state["entries"] if not entry.detail.startswith("add + norm")]

    @property
    def changed(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.changed]

    @property
    def skipped(self) -> list[Entry]:
        return [entry for entry in self.entries if not entry.changed]

    def __repr__(self) -> str:
        if not self.entries:
            return "no norms found"
        groups = defaultdict(list)
        for entry in self.changed + self.skipped:
            groups[entry.kind, entry.changed, entry.detail].append(entry.name or "(the model)")
        rows = [("class", "count", "first", "result")]
        for (kind, changed, detail), names in groups.items():
            rows.append((kind, str(len(names)), names[0], detail if changed else f"left alone: {detail}"))
        widths = [max(len(row[column]) for row in rows) for column in range(3)]
        lines = [f"{a:<{widths[0]}}  {b:>{widths[1]}}  {c:<{widths[2]}}  {d}" for a, b, c, d in rows]
        return "\n".join([*lines, f"{len(self.changed)} changed, {len(self.skipped)} left alone"])
