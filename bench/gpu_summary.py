"""Format the rows of gpu_report.py as Markdown."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from normops.benchmark import peers
from normops.benchmark.cases import OPS, PLAIN
from normops.benchmark.contest import Row

LARGE_INPUT_US = 50  # a case is large if the bandwidth baseline takes this long for it


class Comparison(NamedTuple):
    """normops and its peers on one case."""

    normops: Row
    peers: dict[str, Row]  # those that were timed

    def get_best_peer(self, time_field: str) -> str:
        return min(self.peers, key=lambda name: self.peers[name][time_field] or float("inf"))

    def get_speedup(self, time_field: str, peer: str | None = None) -> float | None:
        """Over `peer`, which by default is the fastest."""
        peer_time = self.peers.get(peer or self.get_best_peer(time_field), {}).get(time_field)
        return peer_time and peer_time / self.normops[time_field]


def find_failures(rows: Iterable[Row]) -> list[str]:
    """Return a message for each task that failed, and for each case in which normops was not timed."""
    return [
        f"{row['section']} {row['task']}: {row.get('failure') or row['note']}"
        for row in rows
        if "failure" in row or (row.get("contestant") == "normops" and not row["device_us"])
    ]


def _group_by_case(rows: Iterable[Row]) -> list[Comparison]:
    cases: dict[tuple[str, str], dict[str, Row]] = defaultdict(dict)
    for row in rows:
        if row.get("contestant") and row["wall_us"]:
            cases[row["section"], row["task"]][row["contestant"]] = row
    timed = [case for case in cases.values() if case.get("normops", {}).get("device_us") and len(case) > 1]
    return [Comparison(case.pop("normops"), case) for case in timed]


def _get_category(row: Row) -> str:
    if row["op"].startswith("batch_norm"):
        return "BatchNorm" if row["op"] in PLAIN else "BatchNorm, fused"
    if "group_norm" in row["op"] or "instance_norm" in row["op"]:
        return "GroupNorm and InstanceNorm"
    if row["op"] in PLAIN and row["pass"] == "forward":
        return "LayerNorm and RMSNorm, forward only"
    is_plain = row["op"].removeprefix("add_") in PLAIN and not OPS[row["op"]].image
    return "LayerNorm and RMSNorm, with or without an add" if is_plain else "other row ops"


def _format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) if len(lines) > 1 else "None."


def _format_mean_and_worst(values: Iterable[float | None], style: str = "{:.2f}x") -> str:
    found = [value for value in values if value]
    return f"{style.format(statistics.geometric_mean(found))} ({style.format(min(found))})" if found else ""


def _format_categories(comparisons: list[Comparison]) -> str:
    groups: dict[tuple[str, str], list[Comparison]] = defaultdict(list)
    for comparison in comparisons:
        groups[_get_category(comparison.normops), comparison.normops["section"]].append(comparison)
    rows = []
    for (category, section), members in sorted(groups.items()):
        shares = [(each.normops["floor_share"], each.normops["device_us"]) for each in members]
        large_shares = [share for share, time in shares if share and share * time >= LARGE_INPUT_US]
        speedups = [
            _format_mean_and_worst(each.get_speedup(time_field, peer) for each in members)
            for time_field in ("device_us", "wall_us")
            for peer in ("torch", None)
        ]
        rows.append([category, section, len(members), *speedups, _format_mean_and_worst(large_shares, "{:.0%}")])
    columns = [f"{time}, over {peer}" for time in ("device", "wall") for peer in ("torch", "the best peer")]
    return _format_table(["ops", "shapes", "cases", *columns, "of the floor, large input"], rows)


def _format_peers(comparisons: list[Comparison]) -> str:
    rows = []
    for peer in peers.CONTESTANTS:
        if members := [each for each in comparisons if peer in each.peers]:
            speedups = ([each.get_speedup(field, peer) for each in members] for field in ("device_us", "wall_us"))
            rows.append([peer, len(members), *map(_format_mean_and_worst, speedups)])
    return _format_table(["peer", "cases", "device time", "wall time"], rows)


def _format_losses(comparisons: list[Comparison]) -> str:
    rows = []
    for each in sorted(comparisons, key=lambda each: each.get_speedup("device_us") or 1):
        speedups = {field: each.get_speedup(field) or 1 for field in ("device_us", "wall_us")}
        if min(speedups.values()) < 0.97:
            cells = [f"{speedup:.2f}x ({each.get_best_peer(field)})" for field, speedup in speedups.items()]
            rows.append([each.normops["task"], f"{each.normops['device_us']:.1f}", *cells])
    return _format_table(["case", "device µs", "device, over the best peer", "wall, over the best peer"], rows)


def _format_models(all_rows: list[Row]) -> str:
    models: dict[str, dict[str, Row]] = defaultdict(dict)
    for row in all_rows:
        if "variant" in row:
            models[row["model"] + ", compiled" * (row["section"] == "compiled")][row["variant"]] = row
    variants, rows = ["patched", "fused", "fused, recompute"], []
    for name, model in models.items():
        speedups = [f"{model[variant]['speedup']:.2f}x" if variant in model else "" for variant in variants]
        peaks = [
            model["fused"]["stock_peak_mb"],
            *(model[each]["normops_peak_mb"] for each in variants[1:] if each in model),
        ]
        rows.append([name, f"{model['fused']['stock_ms']:.1f}", *speedups, ", ".join(f"{peak:.0f}" for peak in peaks)])
    return _format_table(["model", "original, ms", *variants, "peak MB: original, fused, recompute"], rows)


def format_summary(rows: list[Row], environment: dict[str, Any]) -> str:
    comparisons = _group_by_case(rows)
    checked_count = sum(row["section"] == "check" and "failure" not in row for row in rows)
    outcomes = [f"- `normops check`: {checked_count} ops passed."]
    outcomes += [f"- `{row['task']}`: {row['outcome']}." for row in rows if "outcome" in row]
    outcomes += [f"- FAILED: {message}" for message in find_failures(rows)]
    untimed_peers = [
        [row["task"], row["contestant"], row["note"].replace("|", "/")]
        for row in rows
        if row.get("note", "").startswith(("fails", "wrong", "no CUDA graph")) and row["contestant"] != "normops"
    ]
    sections = {
        "Environment": ", ".join(f"{name} {value}" for name, value in environment.items()) + ".",
        "Correctness": "\n".join(outcomes),
        "Speed-up, as the geometric mean (and the worst case)": _format_categories(comparisons),
        "Speed-up over each peer": _format_peers(comparisons),
        "Cases in which a peer is over 3% faster": _format_losses(comparisons),
        "Peers that could not be timed": _format_table(["case", "peer", "reason"], untimed_peers),
        "Whole models": _format_models(rows),
    }
    return "\n".join(f"### {title}\n\n{text}\n" for title, text in sections.items())
