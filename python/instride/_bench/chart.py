"""Results as a chart."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .harness import Result
from .report import DIRECTIONS, beside_best_peer, by_row, contenders, title

# For each label and direction, the speed-up and the peer that it is over.
_Panel = dict[str, dict[str, tuple[float, str]]]

_COLUMNS = (("Attention", "Decoding: attention", "Sweep"), ("Products", "Decoding: products"))
_COLOURS = dict(zip(DIRECTIONS, ("#2f6fb3", "#e08a2e", "#4a9d74"), strict=True))
_PEERS = {"cudnn": "cuDNN", "cublas": "cuBLAS", "fa2": "FA2", "fa3": "FA3", "pytorch": "PyTorch"}
_GAP = 0.4  # Between two labels' bars, in bars.
_MARGIN = 3  # A panel's heading and axis, in bars.
# Text stays text, and nothing in the file depends on chance or on the date.
_STYLE: Any = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "instride"}
_NO_DATE = {".svg": {"Date": None}, ".pdf": {"CreationDate": None}}


def write(results: Sequence[Result], setup: dict[str, Any], path: Path) -> None:
    """The headline rows' speed-ups or, if none has a peer, every row's rate."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(layout="constrained")
        if panels := _headlines(results):
            figure.suptitle(f"instride's speed-up over the best peer\n{title(setup)}")
            _draw_speedups(figure, panels)
        else:
            figure.suptitle(title(setup))
            _draw_rates(figure, results)
        figure.savefig(path, dpi=150, metadata=_NO_DATE.get(path.suffix))


def _heading(result: Result) -> str | None:
    if result.family == "serving":
        return "Decoding: attention"
    if result.family == "products" and result.weights_gbps:
        return "Decoding: products"
    is_headline = result.family in ("attention", "products", "sweep") and result.tflops
    return result.family.capitalize() if is_headline else None


def _headlines(results: Sequence[Result]) -> dict[str, _Panel]:
    """Of several layouts or engines the first counts, whether it wins or loses."""
    panels: dict[str, _Panel] = {}
    for ours, peer in beside_best_peer(results):
        if peer and ours.speedup and (heading := _heading(ours)):
            label = ours.workload if heading == "Sweep" else f"{ours.workload}: {ours.what}"
            bars = panels.setdefault(heading, {}).setdefault(label, {})
            name = _PEERS.get(peer.contender, peer.contender)
            bars.setdefault(ours.direction, (ours.speedup, name))
    return panels


def _height(panel: _Panel) -> float:
    return sum(len(bars) + _GAP for bars in panel.values())


def _draw_speedups(figure: Figure, panels: dict[str, _Panel]) -> None:
    columns = [kept for column in _COLUMNS if (kept := [h for h in column if h in panels])]
    rows = [bars for panel in panels.values() for bars in panel.values()]
    powers = [0, *(math.log2(speedup) for bars in rows for speedup, _ in bars.values())]
    # On the right there is room for the longest bar's label.
    limits = min(powers) - 0.15, max(powers) + 0.5 * (max(powers) - min(powers)) + 0.1
    tallest = max(sum(_height(panels[h]) + _MARGIN for h in column) for column in columns)
    figure.set_size_inches(3 + 4.5 * len(columns), 0.9 + 0.17 * tallest)
    places = figure.add_gridspec(1, len(columns))
    for place, column in enumerate(columns):
        heights = [_height(panels[heading]) for heading in column]
        grid = places[place].subgridspec(len(column), 1, height_ratios=heights)
        for index, heading in enumerate(column):
            axes = figure.add_subplot(grid[index])
            axes.set_title(heading, loc="left", fontweight="bold")
            _draw_panel(axes, panels[heading], limits)
    drawn = {direction for bars in rows for direction in bars}
    keys = [Patch(color=colour, label=d) for d, colour in _COLOURS.items() if d in drawn]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)


def _draw_panel(axes: Axes, panel: _Panel, limits: tuple[float, float]) -> None:
    """Bars start at 1 on a logarithmic axis, so a loss points left."""
    y, middles = 0.0, []
    for bars in panel.values():
        middles.append(y + (len(bars) - 1) / 2)
        for direction, (speedup, peer) in bars.items():
            power, ink = math.log2(speedup), "#c0271e" if speedup < 1 else "#222222"
            axes.barh(y, power, 0.9, color=_COLOURS[direction])
            label, end = f"{speedup:.2f}x {peer}", (max(power, 0), y)
            axes.annotate(
                label, end, (3, 0), textcoords="offset points", va="center", size=8, color=ink
            )
            y += 1
        y += _GAP
    ticks = range(math.ceil(limits[0]), math.floor(limits[1]) + 1)
    axes.set_xticks(ticks, [f"{2.0**power:.3g}x" for power in ticks])
    axes.set_yticks(middles, list(panel))
    axes.set(xlim=limits, ylim=(y - 0.5 - _GAP / 2, -0.5 - _GAP / 2))
    axes.axvline(0, color="#222222", linewidth=0.8)
    axes.tick_params(left=False)
    for side in ("left", "top", "right"):
        axes.spines[side].set_visible(False)


def _bar(result: Result) -> float:
    return result.tflops or result.weights_gbps or result.gbps or result.microseconds or 0


def _draw_rates(figure: Figure, results: Sequence[Result]) -> None:
    """Bars of rates, and of microseconds for the results that have no rate."""
    timed = [result for result in results if result.microseconds is not None]
    names = list(contenders(timed))
    panels = {
        "TFLOP/s (more is better)": by_row([r for r in timed if r.tflops is not None]),
        "GB/s of weights (more is better)": by_row(
            [r for r in timed if r.weights_gbps is not None]
        ),
        "GB/s read and written (more is better)": by_row([r for r in timed if r.gbps is not None]),
        "µs (less is better)": by_row(
            [r for r in timed if not (r.tflops or r.weights_gbps or r.gbps)]
        ),
    }
    panels = {label: rows for label, rows in panels.items() if rows}
    slots = max((len(row) for rows in panels.values() for row in rows.values()), default=0) + 1
    heights = [len(rows) for rows in panels.values()]
    figure.set_size_inches(9, 2 + 0.16 * sum(heights) * slots)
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
