"""Results as a table, as JSON and as a chart."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .harness import Result

_Row = tuple[str, str, str, str]  # Workload, what, direction, layout.


def _rows(results: Sequence[Result]) -> dict[_Row, dict[str, Result]]:
    rows: dict[_Row, dict[str, Result]] = {}
    for result in results:
        row = (result.workload, result.what, result.direction, result.layout)
        rows.setdefault(row, {})[result.contender] = result
    return rows


def _contenders(results: Sequence[Result]) -> dict[str, bool]:
    """Whether each is a peer, with instride's engines first."""
    return {result.contender: result.peer for result in sorted(results, key=lambda r: r.peer)}


def _title(setup: dict[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in setup.items()).removeprefix("device ")


def _cells(result: Result | None) -> list[str]:
    """Time, rate and speed-up."""
    if result is None or result.microseconds is None:
        return ["-" if result is None or result.status == "unsupported" else result.status, "", ""]
    return [
        f"{result.microseconds:.1f}",
        "" if result.tflops is None else f"{result.tflops:.3g}",
        "" if result.speedup is None else f"{result.speedup:.2f}x",
    ]


def table(results: Sequence[Result], setup: dict[str, Any]) -> str:
    contenders = _contenders(results)
    lines = [["workload", "", "direction", "layout"]]
    for name, peer in contenders.items():
        lines[0] += [f"{name} µs"] if peer else [f"{name} µs", "TFLOP/s", "speed-up"]
    rows = _rows(results)
    directions = list(dict.fromkeys(result.direction for result in results))
    for row, by_name in sorted(rows.items(), key=lambda item: directions.index(item[0][2])):
        lines.append(list(row))
        for name, peer in contenders.items():
            lines[-1] += _cells(by_name.get(name))[: 1 if peer else 3]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = [
        "  ".join(
            cell.ljust(widths[i]) if i < 4 else cell.rjust(widths[i]) for i, cell in enumerate(line)
        ).rstrip()
        for line in lines
    ]

    reasons: dict[str, dict[str, None]] = {}
    for result in results:
        if result.status != "ok":
            reason = f"{result.contender} {result.status}: {result.reason}"
            reasons.setdefault(reason, {})[result.workload] = None
    notes = [f"{', '.join(workloads)}: {reason}" for reason, workloads in reasons.items()]
    legend = "Medians. The speed-up is over the best peer in the row."
    return "\n".join([_title(setup), "", *text, "", legend, *notes])


def write_json(results: Sequence[Result], setup: dict[str, Any], path: Path) -> None:
    document = {**setup, "results": [dataclasses.asdict(result) for result in results]}
    path.write_text(json.dumps(document, indent=1) + "\n")


def write_plot(results: Sequence[Result], setup: dict[str, Any], path: Path) -> None:
    """Bars of TFLOP/s, and of microseconds for the results that have no rate."""
    from matplotlib.figure import Figure

    timed = [result for result in results if result.microseconds is not None]
    names = list(_contenders(timed))
    panels = {
        "TFLOP/s (more is better)": _rows([r for r in timed if r.tflops is not None]),
        "µs (less is better)": _rows([r for r in timed if r.tflops is None]),
    }
    panels = {label: rows for label, rows in panels.items() if rows}
    heights = [len(rows) for rows in panels.values()]
    figure = Figure(figsize=(9, 2 + 0.16 * sum(heights) * (len(names) + 1)), layout="constrained")
    figure.suptitle(_title(setup), fontsize="medium")
    grid = figure.add_gridspec(len(panels) or 1, height_ratios=heights or None)
    for index, (label, rows) in enumerate(panels.items()):
        axes = figure.add_subplot(grid[index])
        step = 1 / (len(names) + 1)
        for slot, name in enumerate(names):
            bars = {
                y + (slot + 1) * step - 0.5: row[name].tflops or row[name].microseconds or 0
                for y, row in enumerate(rows.values())
                if name in row
            }
            drawn = axes.barh(list(bars), list(bars.values()), step, color=f"C{slot}")
            labels = [
                f"{name} {value:{'.0f' if value >= 100 else '.3g'}}" for value in bars.values()
            ]
            axes.bar_label(drawn, labels, padding=3, fontsize="x-small")
        axes.set_yticks(range(len(rows)), ["{} {}\n{}, {}".format(*row) for row in rows])
        axes.set(xlabel=label, xscale="log" if label.startswith("µs") else "linear")
        axes.margins(x=0.2)
        axes.set_xlim(left=1 if label.startswith("µs") else 0)
        axes.set_ylim(len(rows) - 0.5, -0.5)
    figure.savefig(path, dpi=150)
