"""Results as a table, as JSON and as a chart."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .harness import Result

_Row = tuple[str, str, str, str]  # Workload, what, direction, layout.

# Heading, field of `Result`, format.
_FIGURES = (
    ("TFLOP/s", "tflops", "{:.3g}"),
    ("weights GB/s", "weights_gbps", "{:.1f}"),
    ("GB/s", "gbps", "{:.1f}"),
    ("of copy", "share", "{:.0%}"),
    ("speed-up", "speedup", "{:.2f}x"),
    ("ratio", "ratio", "{:.2f}"),
    ("of unquantised", "gain", "{:.2f}x"),
)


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


def _cell(result: Result | None, field: str, form: str) -> str:
    if result is not None and (value := getattr(result, field)) is not None:
        return form.format(value)
    if field != "microseconds":
        return ""
    return "-" if result is None or result.status == "unsupported" else result.status


def _grid(results: Sequence[Result]) -> list[str]:
    """Every contender's time and bandwidth, and instride's other figures that some row has."""
    columns = []
    for name, peer in _contenders(results).items():
        columns.append((name, f"{name} µs", "microseconds", "{:.1f}"))
        for heading, field, form in _FIGURES:
            if peer and field != "gbps":
                continue
            if any(getattr(r, field) is not None for r in results if r.contender == name):
                columns.append((name, heading, field, form))
    lines = [["workload", "", "direction", "layout", *(column[1] for column in columns)]]
    rows = _rows(results)
    directions = list(dict.fromkeys(result.direction for result in results))
    for row, by_name in sorted(rows.items(), key=lambda item: directions.index(item[0][2])):
        cells = (_cell(by_name.get(name), field, form) for name, _, field, form in columns)
        lines.append([*row, *cells])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return [
        "  ".join(
            cell.ljust(widths[i]) if i < 4 else cell.rjust(widths[i]) for i, cell in enumerate(line)
        ).rstrip()
        for line in lines
    ]


def table(results: Sequence[Result], setup: dict[str, Any]) -> str:
    text = []
    for family in dict.fromkeys(result.family for result in results):
        text += [*_grid([result for result in results if result.family == family]), ""]
    reasons: dict[str, dict[str, None]] = {}
    for result in results:
        if result.status != "ok":
            reason = f"{result.contender} {result.status}: {result.reason}"
            reasons.setdefault(reason, {})[result.workload] = None
    notes = [f"{', '.join(workloads)}: {reason}" for reason, workloads in reasons.items()]
    legend = "Medians. The speed-up is over the best peer in the row."
    others = [result for result in results if result.family != "serving"]
    if any(result.ratio is not None for result in others):
        legend += " The ratio is to the time in the row above."
    if any(result.family == "quantized" and result.contender == "copy" for result in results):
        legend += " Against GGUF the peer's time includes instride's dequantize."
    if any(result.gbps is not None for result in others):
        legend += " A quantiser's GB/s count its input once, and its outputs."
    if len(others) < len(results):
        legend += (
            " In serving, the ratio is to the workload's first row, peers read unpaged keys, and"
            " decode's GB/s count the keys and values."
        )
    return "\n".join([_title(setup), "", *text, legend, *notes])


def write_json(results: Sequence[Result], setup: dict[str, Any], path: Path) -> None:
    document = {**setup, "results": [dataclasses.asdict(result) for result in results]}
    path.write_text(json.dumps(document, indent=1) + "\n")


def _bar(result: Result) -> float:
    return result.tflops or result.weights_gbps or result.gbps or result.microseconds or 0


def write_plot(results: Sequence[Result], setup: dict[str, Any], path: Path) -> None:
    """Bars of rates, and of microseconds for the results that have no rate."""
    from matplotlib.figure import Figure

    timed = [result for result in results if result.microseconds is not None]
    names = list(_contenders(timed))
    panels = {
        "TFLOP/s (more is better)": _rows([r for r in timed if r.tflops is not None]),
        "GB/s of weights (more is better)": _rows([r for r in timed if r.weights_gbps is not None]),
        "GB/s read and written (more is better)": _rows([r for r in timed if r.gbps is not None]),
        "µs (less is better)": _rows(
            [r for r in timed if not (r.tflops or r.weights_gbps or r.gbps)]
        ),
    }
    panels = {label: rows for label, rows in panels.items() if rows}
    slots = max((len(row) for rows in panels.values() for row in rows.values()), default=0) + 1
    heights = [len(rows) for rows in panels.values()]
    figure = Figure(figsize=(9, 2 + 0.16 * sum(heights) * slots), layout="constrained")
    figure.suptitle(_title(setup), fontsize="medium")
    grid = figure.add_gridspec(len(panels) or 1, height_ratios=heights or None)
    for index, (label, rows) in enumerate(panels.items()):
        axes = figure.add_subplot(grid[index])
        step = 1 / slots
        for colour, name in enumerate(names):
            bars = {
                y + (list(row).index(name) + 1) * step - 0.5: _bar(row[name])
                for y, row in enumerate(rows.values())
                if name in row
            }
            drawn = axes.barh(list(bars), list(bars.values()), step, color=f"C{colour}")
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
