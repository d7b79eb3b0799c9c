"""The quantisers' workloads. Each is one matrix, made into each format and also copied."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from .. import quantize
from .harness import Case, Contender, Settings, Workload, check_copy, fastest_engine
from .timing import Call, median_times

SHAPES = {"cuda": {"Q1": (8192, 8192), "Q2": (32768, 7168)}, "cpu": {"Q1": (1024, 1024)}}

# The data's and the scales' bytes for each element, in blocks along one axis.
_BYTES = {
    "mxfp8": (1, 1 / 32),
    "mxfp8_e5m2": (1, 1 / 32),
    "mxfp4": (1 / 2, 1 / 32),
    "nvfp4": (1 / 2, 1 / 16),
    "fp8_block": (1, 4 / 128),
}
_AXES: dict[str, Any] = {"rows": -1, "columns": -2, "squares": (-2, -1)}
_GROUPS = 8
_TILE = 128  # Holds whole blocks of every format.
_RANDOM_TILES = 3


@dataclass(frozen=True)
class Row:
    format: str
    blocks: str
    scale_layout: Literal["plain", "packed"] = "plain"
    grouped: bool = False

    def __str__(self) -> str:
        notes = ", packed" * (self.scale_layout == "packed") + f", {_GROUPS} groups" * self.grouped
        return f"{self.format} {self.blocks}{notes}"

    def moved_bytes(self, x: Tensor) -> float:
        """x counts once, though nvfp4 also reads it for its maximum."""
        data, scales = _BYTES[self.format]
        return x.nbytes + x.numel() * (data + scales / (_TILE if self.blocks == "squares" else 1))

    def ends(self, rows: int) -> list[int]:
        return [
            *sorted(random.Random(0).sample(range(1, rows), (_GROUPS - 1) * self.grouped)),
            rows,
        ]


ROWS = [
    *(Row(format, blocks) for format in _BYTES for blocks in ("rows", "columns")),
    Row("fp8_block", "squares"),
    Row("mxfp8", "rows", "packed"),
    Row("mxfp8", "columns", grouped=True),
]


def workloads(settings: Settings) -> list[Workload]:
    forward = "forward" in settings.directions
    return [
        Workload(
            name, "quantising {} x {}".format(*shape), partial(_cases, shape, settings), forward
        )
        for name, shape in SHAPES[settings.device.type].items()
    ]


def _cases(shape: tuple[int, int], settings: Settings) -> Iterator[Case]:
    generator = torch.Generator(settings.device).manual_seed(0)
    x = torch.empty(shape, device=settings.device, dtype=settings.dtype).normal_(
        generator=generator
    )
    largest = max(abs(end.item()) for end in x.aminmax())
    contenders = [
        Contender(
            engine or fastest_engine(quantize, x, row.format, axis=_AXES[row.blocks]),
            False,
            str(row),
            partial(_call, x, row, engine),
            partial(_check, x, largest, row),
            moved_bytes=row.moved_bytes(x),
        )
        for row in ROWS
        if settings.wants(row.format)
        for engine in settings.engines
    ]
    copy = Contender("copy", True, "copy", partial(Call, x.clone), moved_bytes=2 * x.nbytes)
    yield Case(
        "{} x {}".format(*shape),
        "forward",
        None,
        [*contenders, copy],
        partial(check_copy, x),
        lambda calls: median_times(list(calls.values()), settings.device),
    )


def _call(x: Tensor, row: Row, engine: str | None) -> Call:
    offsets = torch.tensor(row.ends(len(x)), device=x.device) if row.grouped else None
    options = {"axis": _AXES[row.blocks], "scale_layout": row.scale_layout, "offsets": offsets}
    return Call(
        partial(quantize, x, row.format, engine=engine, **options),
        output=lambda q: tuple(t for t in (q.data, q.scales, q.tensor_scale) if t is not None),
    )


def _check(x: Tensor, largest: float, row: Row, buffers: tuple[Tensor, ...], slack: float) -> float:
    """Compares the bits of the first tile, the last, and some others."""
    from .._reference import formats as oracle  # Only this family needs ml_dtypes.

    data, scales, *tensor_scale = buffers
    axis, format = _AXES[row.blocks], oracle.FORMATS[row.format]
    height, width = format.block_shape(axis)
    pair = format.element.per_byte
    byte_height, byte_width = (pair, 1) if row.blocks == "columns" else (1, pair)

    # Each band of tiles: its first row, its end, and its first row of scales.
    bands, scale_row = [], 0
    for start, end in itertools.pairwise([0, *row.ends(len(x))]):
        for top in range(start, end, _TILE):
            bands.append((top, min(top + _TILE, end), scale_row + (top - start) // height))
        scale_row += -(-(end - start) // height)
    lefts, chance = range(0, x.shape[1], _TILE), random.Random(0)
    others = [(chance.choice(bands), chance.choice(lefts)) for _ in range(_RANDOM_TILES)]

    for (top, end, scale_row), left in [(bands[0], 0), (bands[-1], lefts[-1]), *others]:
        tile = x[top:end, left : left + _TILE].float().cpu().numpy()
        expected = oracle.quantize(tile, row.format, axis=axis, largest=largest)
        i, j = _indices(scale_row, left // width, expected.scales.shape)
        place = (i, j)
        if row.scale_layout == "packed":
            place = oracle.packed_place(i, j, -(-x.shape[1] // width))
        data_place = _indices(top // byte_height, left // byte_width, expected.data.shape)
        results = data[data_place], scales[place], *tensor_scale
        for name, result, wanted in zip(expected._fields, results, expected, strict=False):
            if not torch.equal(result.cpu(), torch.as_tensor(wanted)):
                raise AssertionError(f"in the tile at ({top}, {left}), {name} has wrong bits")
    return 0


def _indices(top: int, left: int, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    return top + torch.arange(shape[0])[:, None], left + torch.arange(shape[1])
