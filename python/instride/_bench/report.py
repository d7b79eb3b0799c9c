"""Results as text and as JSON."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from .harness import Result, UsageError

_Row = tuple[str, str, str, str]  # Workload, what, direction, layout.

DIRECTIONS = ("forward", "backward", "forward+backward")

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
_FIELD_TYPES = get_type_hints(Result)
_SETUP_TYPES = {"threads": int, "multiprocessors": int}  # The other entries are text.
_LARGEST_FIGURE = 1e30


def by_row(results: Sequence[Result]) -> dict[_Row, dict[str, Result]]:
    rows: dict[_Row, dict[str, Result]] = {}
    for result in results:
        row = (result.workload, result.what, result.direction, result.layout)
        rows.setdefault(row, {})[result.contender] = result
    return rows


def contenders(results: Sequence[Result]) -> dict[str, bool]:
    """Whether each is a peer, with instride's engines first."""
    return {result.contender: result.peer for result in sorted(results, key=lambda r: r.peer)}


def title(setup: dict[str, Any]) -> str:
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
    for name, peer in contenders(results).items():
        columns.append((name, f"{name} µs", "microseconds", "{:.1f}"))
        for heading, field, form in _FIGURES:
            if peer and field != "gbps":
                continue
            if any(getattr(r, field) is not None for r in results if r.contender == name):
                columns.append((name, heading, field, form))
    lines = [["workload", "", "direction", "layout", *(column[1] for column in columns)]]
    rows = by_row(results)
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


def beside_best_peer(results: Sequence[Result]) -> Iterator[tuple[Result, Result | None]]:
    """Each of instride's results, with the fastest peer's in its row."""
    for row in by_row(results).values():
        peers = [result for result in row.values() if result.peer and result.microseconds]
        best = min(peers, key=lambda result: result.microseconds or 0, default=None)
        yield from ((result, best) for result in row.values() if not result.peer)


def _duel(ours: Result, peer: Result | None) -> str:
    where = f"{ours.direction} {ours.layout}".removesuffix(" compact")
    if ours.microseconds is None:
        return f"{where}: {ours.contender} {ours.status}: {ours.reason}"
    line = f"{where}: {ours.contender} {ours.microseconds:.1f} µs"
    if peer is None:
        return f"{line}, no peer"
    return f"{line}, {peer.contender} {peer.microseconds:.1f}, {ours.speedup:.2f}x"


def duels(results: Sequence[Result]) -> list[str]:
    return [_duel(*pair) for pair in beside_best_peer(results)]


def _losses(results: Sequence[Result]) -> list[str]:
    pairs = list(beside_best_peer(results))
    lost = [(ours, peer) for ours, peer in pairs if ours.speedup and ours.speedup < 1]
    lost.sort(key=lambda pair: pair[0].speedup or 0)
    compared = sum(ours.speedup is not None for ours, _ in pairs)
    return [
        "",
        f"Of the sweep's {len(pairs)} results, {compared} were timed beside a peer. "
        f"{len(lost)} are slower{', worst first:' if lost else '.'}",
        *(f"{ours.workload} {_duel(ours, peer)}" for ours, peer in lost),
    ]


def table(results: Sequence[Result], setup: dict[str, Any]) -> str:
    """Of the sweep it has only the failures and the losses."""
    text = []
    swept = [result for result in results if result.family == "sweep"]
    for family in dict.fromkeys(r.family for r in results if r.family != "sweep"):
        text += [*_grid([result for result in results if result.family == family]), ""]
    reasons: dict[str, dict[str, None]] = {}
    for result in results:
        if result.status != "ok":
            reason = f"{result.contender} {result.status}: {result.reason}"
            reasons.setdefault(reason, {})[result.workload] = None
        elif result.kernels and result.family != "sweep":
            ran = f"{result.contender} {result.direction} runs {result.kernels.replace(',', ', ')}"
            reasons.setdefault(ran, {})[result.workload] = None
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
    return "\n".join([title(setup), "", *text, legend, *notes, *(_losses(swept) if swept else [])])


def write_json(results: Sequence[Result], setup: dict[str, Any], path: Path) -> None:
    document = {**setup, "results": [dataclasses.asdict(result) for result in results]}
    path.write_text(json.dumps(document, indent=1) + "\n")


def _fits(value: object, kind: Any) -> bool:
    """Whether a JSON value has an annotation's type."""
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if options := get_args(kind):
        return any(_fits(value, option) for option in options)
    return type(value) is kind or (kind is float and type(value) is int)


def _checked(name: str, value: Any, kind: Any) -> Any:
    if not _fits(value, kind):
        wanted = kind.__name__ if isinstance(kind, type) else str(kind).removeprefix("typing.")
        raise TypeError(f"{name} is {json.dumps(value):.40}; it must be {wanted}")
    return value


def _result(where: str, fields: object) -> Result:
    result = Result(**_checked(where, fields, dict))
    for name, kind in _FIELD_TYPES.items():
        _checked(f"{where}.{name}", getattr(result, name), kind)
    for name in ("microseconds", *(field for _, field, _ in _FIGURES)):
        if not 0 <= (getattr(result, name) or 0) < _LARGEST_FIGURE:
            raise ValueError(f"{where}.{name} is negative, too large or not a number")
    if result.direction not in DIRECTIONS:
        raise ValueError(f"{where}.direction must be one of {', '.join(DIRECTIONS)}")
    return result


def _read(path: Path) -> tuple[list[Result], dict[str, Any]]:
    setup = _checked("its content", json.loads(path.read_text()), dict)
    rows = _checked("results", setup.pop("results", None), list)
    setup = {"device": None} | setup
    for name, value in setup.items():
        _checked(name, value, _SETUP_TYPES.get(name, str))
    return [_result(f"results[{index}]", row) for index, row in enumerate(rows)], setup


def read_json(paths: Sequence[Path], names: Sequence[str]) -> tuple[list[Result], dict[str, Any]]:
    """Keeps the families, names and patterns given. A later file replaces an earlier one's rows."""
    found: dict[_Row, dict[str, Result]] = {}
    setups = []
    for path in paths:
        try:
            results, setup = _read(path)
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise UsageError(f"--load is {path}, not a file from --json: {error}") from None
        found |= by_row(results)
        setups.append(setup)
        if differing := [key for key in setup | setups[0] if setup.get(key) != setups[0].get(key)]:
            raise UsageError(f"{path} and {paths[0]} differ in {', '.join(differing)}")

    def is_named(result: Result, name: str) -> bool:
        return result.family == name or fnmatchcase(result.workload, name)

    results = [result for row in found.values() for result in row.values()]
    for name in names:
        if not any(is_named(result, name) for result in results):
            raise UsageError(f"WORKLOAD is {name}, which the loaded files do not have")
    return [r for r in results if not names or any(is_named(r, n) for n in names)], setups[0]
