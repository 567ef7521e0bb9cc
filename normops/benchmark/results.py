"""Show and save the rows of a benchmark."""

import csv
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from rich import box
from rich.markup import escape
from rich.table import Table

from .contest import Row

_CASE = ("op", "shape", "dtype", "layout", "pass")
_COLUMNS = {
    "device µs": ("device_us", "{:.1f}"),
    "wall µs": ("wall_us", "{:.1f}"),
    "GB/s": ("gb_per_s", "{:.0f}"),
    "of floor": ("floor_share", "{:.0%}"),
    "peak MB": ("peak_mb", "{:.1f}"),
    "saved MB": ("saved_mb", "{:.1f}"),
    "speed-up": ("speedup", "{:.2f}x"),
    "wall speed-up": ("wall_speedup", "{:.2f}x"),
}


def by_case(rows: list[Row]) -> dict[tuple[str, ...], dict[str, Row]]:
    cases: dict[tuple[str, ...], dict[str, Row]] = defaultdict(dict)
    for row in rows:
        cases[tuple(row[key] for key in _CASE)][row["contestant"]] = row
    return cases


def table(rows: list[Row], title: str, on_gpu: bool) -> Table:
    columns = {name: column for name, column in _COLUMNS.items() if on_gpu or name != "wall speed-up"}
    shown = Table(title=escape(title), box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    shown.add_column("case", overflow="fold")
    for name in columns:
        shown.add_column(name, justify="right", min_width=max(5, *map(len, name.split())))
    for case, contestants in by_case(rows).items():
        shown.add_row(" ".join(filter(None, case)), style="bold")
        for name, row in contestants.items():
            figures = ["" if row[key] is None else style.format(row[key]) for key, style in columns.values()]
            shown.add_row(escape(f"  {name}" + (f" ({row['note']})" if row["note"] else "")), *figures)
    return shown


def summary(rows: list[Row]) -> Table:
    """normops against each peer, and against the fastest peer of each case."""
    ratios: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for contestants in by_case(rows).values():
        for time in "device_us", "wall_us":
            peers = {
                name: row[time] for name, row in contestants.items() if row[time] and not name.startswith("normops")
            }
            if (ours := contestants["normops"][time]) and peers:
                for name, theirs in (peers | {"the best peer": min(peers.values())}).items():
                    ratios[name][time].append(theirs / ours)
    shown = Table(
        "normops over", "cases", "device: geometric mean", "worst", "wall: geometric mean", "worst", box=box.SIMPLE_HEAD
    )
    for name, times in sorted(ratios.items(), key=lambda item: item[0] == "the best peer"):
        both = [times["device_us"], times["wall_us"]]
        figures = [f"{f(values):.2f}x" if values else "" for values in both for f in (statistics.geometric_mean, min)]
        shown.add_row(name, str(len(times["wall_us"])), *figures)  # type: ignore[arg-type]
    return shown


def _rounded(rows: list[Row]) -> list[Row]:
    return [{key: float(f"{v:.4g}") if isinstance(v, float) else v for key, v in row.items()} for row in rows]


def write_json(path: Path, rows: list[Row], environment: dict[str, Any]) -> None:
    path.write_text(
        json.dumps({"environment": environment, "results": _rounded(rows)}, indent=1) + "\n", encoding="utf-8"
    )


def write_csv(path: Path, rows: list[Row], environment: dict[str, Any]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, [*rows[0], *environment], lineterminator="\n")
        writer.writeheader()
        writer.writerows(row | environment for row in _rounded(rows))


def write_plot(path: Path, rows: list[Row], environment: dict[str, Any]) -> None:
    """Each op and pass is a line of dots: one for each case and contestant, at its speed-up over torch."""
    from matplotlib.figure import Figure

    timed = [row for row in rows if row["speedup"] and row["contestant"] not in ("torch", "torch.nn")]
    lines = list(dict.fromkeys(f"{row['op']}, {row['pass']}" for row in timed))
    names = list(dict.fromkeys(row["contestant"] for row in timed))
    figure = Figure(figsize=(8, 1.6 + 0.2 * len(lines) * max(2, len(names))), layout="constrained")
    axes = figure.subplots()
    for index, name in enumerate(names):
        own = [row for row in timed if row["contestant"] == name]
        offset = 0.6 * (index - (len(names) - 1) / 2) / len(names)
        heights = [lines.index(f"{row['op']}, {row['pass']}") + offset for row in own]
        axes.scatter([row["speedup"] for row in own], heights, s=22, alpha=0.7, label=name)
    axes.axvline(1, color="black", linewidth=1, label="torch")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(lines)), lines)
    axes.set_ylim(max(len(lines), 1) - 0.5, -0.5)
    axes.grid(axis="x", alpha=0.3)
    axes.set_xlabel("speed-up over eager torch; one dot for each shape, dtype and layout")
    axes.set_title(f"{environment['hardware']}, torch {environment['torch']}", fontsize=10)
    figure.legend(loc="outside upper center", ncols=len(names) + 1, frameon=False)
    figure.savefig(path, dpi=110)
