"""Turns the results of bench.py into Markdown tables."""

from __future__ import annotations

import statistics
import textwrap
from collections.abc import Callable
from typing import Any

Results = dict[str, dict[str, Any]]  # workload: {"group": ..., "runtimes": {runtime: result}}


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def by_runtime(results: Results, show: Callable[[dict[str, Any]], str]) -> str:
    rows = [["workload", *next(iter(results.values()))["runtimes"]]]
    for name, entry in results.items():
        rows.append([name, *(show(r) if r["status"] == "ok" else r["status"] for r in entry["runtimes"].values())])
    return table(rows)


def compare(results: Results) -> dict[str, Any]:
    """Computes each workload's lead (the fastest peer's time over ours), and each group's geometric mean.

    A group has no mean if one of its ratios is missing, so that failing cannot raise it.
    """
    workloads, groups = {}, {}
    for name, entry in results.items():
        latencies = {runtime: r["latency_ms"] for runtime, r in entry["runtimes"].items() if r["status"] == "ok"}
        ours = latencies.pop("tensorkiln", None)
        peer = min(latencies, key=latencies.get, default=None)
        ratio = latencies[peer] / ours if peer and ours else None
        workloads[name] = {"peer": peer, "peer_ms": latencies.get(peer), "tensorkiln_ms": ours, "ratio": ratio}
        groups.setdefault(entry["group"], []).append(ratio)
    means = {group: statistics.geometric_mean(ratios) if all(ratios) else None for group, ratios in groups.items()}
    return {"workloads": workloads, "geometric_means": means}


def render(results: Results) -> str:
    def cell(value: str | float | None) -> str:
        return number(value) if isinstance(value, float) else value or "-"

    comparison = compare(results)
    rows = [["workload", "fastest peer", "peer ms", "tensorkiln ms", "ratio"]]
    rows += [[name, *map(cell, row.values())] for name, row in comparison["workloads"].items()]
    rows += [[f"**{group}**", "", "", "", cell(mean)] for group, mean in comparison["geometric_means"].items()]
    notes = [
        f"- {name}, {runtime}: {textwrap.shorten(result['note'], 400)}"
        for name, entry in results.items()
        for runtime, result in entry["runtimes"].items()
        if result["note"]
    ]
    sections = {
        "Median warm latency, ms": by_runtime(results, lambda r: f"{number(r['latency_ms'])} ({r['config']})"),
        "Process start to first result, s: median (first round); conversion not included": by_runtime(
            results, lambda r: f"{number(r['first_result_s'])} ({number(r['rounds'][0]['first_result_s'])})"
        ),
        "Peak RSS, MB": by_runtime(results, lambda r: number(r["rss_mb"])),
        "Fastest peer / tensorkiln (above 1: tensorkiln is faster), and geometric means": table(rows),
        "Notes": "\n".join(notes),
    }
    return "\n\n".join(f"## {title}\n\n{body}" for title, body in sections.items() if body)
