"""The GEMM workloads again, with quantised operands. Weights are stored (N, K)."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import Quantized, quantize, quantize_weight
from .._frameworks.torch.private import scaled_mm
from .._reference import checkpoints, gguf
from . import gemm, humming_peer
from .gemm_inputs import Inputs, Shape, shapes
from .harness import Case, Contender, Settings, Workload, check_copy
from .quantized_checks import check
from .timing import Call, median_times

# What is quantised before the clock starts, and what in the call.
MODES = {
    "both": "both quantised",  # An MLP also quantises its activations in the call.
    "weights": "weights only",
    "precision": "precision",
    "reused": "precision, weights reused",
}
_PLAIN = "unquantised"
_EXPANDED, _TRAINED = ("mxfp8", "mxfp4", "nvfp4"), ("mxfp8", "fp8_block")
_EIGHT_BIT = (*_TRAINED, "mxfp8_e5m2")
_STORED = (*checkpoints.INT4, *checkpoints.EIGHT_BIT)
_TRAINING = {"precision": _TRAINED, "reused": _TRAINED}

_Formats = Mapping[str, Sequence[str]]  # By mode.
ROWS: dict[str, dict[str, _Formats]] = {
    "cuda": {
        "G1": {"weights": tuple(gguf.BLOCKS)},
        "G3": {"both": ("fp8_block", *_EXPANDED), "weights": _EXPANDED},
        "G4": {"both": ("fp8_block",)},
        "M1": _TRAINING,
        "M2": _TRAINING,
        "M3": _TRAINING | {"both": _EXPANDED, "weights": _EXPANDED},
        "N1": {"weights": (*_EXPANDED, "fp8_block", *_STORED, *gguf.BLOCKS)},
        "N2": {"both": ("fp8_block",), "weights": ("nvfp4", "q4_k")},
        "N5": {"weights": ("mxfp4",)},
        "N6": {"weights": ("mxfp4",)},
        "N7": {"weights": ("fp8_block",)},
        "step": {"precision": _EIGHT_BIT, "reused": _EIGHT_BIT},
    },
    "cpu": {
        "P1": {"both": ("fp8_block", "mxfp8"), "weights": ("mxfp4", "q4_k")},
        "P3": _TRAINING,
        "P4": {"weights": ("mxfp4", "fp8_block", "int4", "q8_0", "q4_k")},
    },
}


def workloads(settings: Settings) -> list[Workload]:
    found = []
    for name, formats in ROWS[settings.device.type].items():
        shape = shapes(settings.device.type)[name]
        rows = {
            direction: _chosen(formats, direction, settings)
            for direction in gemm.directions(shape, settings)
        }
        cases = partial(_cases, shape, rows, settings)
        found.append(Workload(f"{name}q", f"{shape.what}, quantised", cases, any(rows.values())))
    return found


def _chosen(formats: _Formats, direction: str, settings: Settings) -> list[tuple[str, str]]:
    """Each row's format and mode."""
    return [
        (format, mode)
        for mode in formats
        for format in formats[mode]
        if settings.wants(format) and mode in (settings.modes or MODES)
        if direction == "forward" or mode in _TRAINING
    ]


def _cases(
    workload: Shape, rows: Mapping[str, Sequence[tuple[str, str]]], settings: Settings
) -> Iterator[Case]:
    if any(rows.values()):
        for shape in workload.cases():
            yield from _cases_of(shape, rows, settings)


def _cases_of(
    shape: Shape, rows: Mapping[str, Sequence[tuple[str, str]]], settings: Settings
) -> Iterator[Case]:
    plain = gemm.inputs(shape, settings).stored("(N,K)")
    for direction, chosen in rows.items():
        variants = {_PLAIN: plain}
        variants |= {f"{f}, {MODES[mode]}": _quantized(plain, f, mode) for f, mode in chosen}
        if shape.from_python:
            usual, explicit = (
                [c for row, x in variants.items() for c in _ours(row, x, settings, prepare)]
                for prepare in (gemm.step, gemm.explicit_step)
            )
            yield from gemm.host_cases(usual, explicit, partial(check, plain, None), settings)
        elif chosen:
            prepare = gemm.forward if direction == "forward" else gemm.step
            contenders = []
            for row, x in variants.items():
                contenders += _ours(row, x, settings, prepare) + _peers(row, x, settings)
            yield Case(
                plain.shape.what,
                direction,
                gemm.operations(shape, direction),
                contenders,
                partial(check, plain, None),
                lambda calls: median_times(list(calls.values()), settings.device),
            )


def _quantized(x: Inputs, format: str, mode: str) -> Inputs:
    if mode == "precision":
        return replace(x, precision=format)
    if mode == "reused":
        weights = tuple(quantize_weight(w, format) for w in x.weights)
        return replace(x, weights=weights, precision=format)
    x = replace(x, weights=tuple(_weight(w, format) for w in x.weights))
    if mode == "weights":
        return x
    return replace(x, x=quantize(x.x, format), precision=format if x.shape.is_mlp else None)


def _weight(w: Tensor, format: str) -> Quantized:
    """GGUF's is random, as it cannot be made from `w`."""
    if format in _STORED:
        return _as_stored(w, format)
    if format not in gguf.BLOCKS:
        return quantize(w.mT, format, axis=(-2, -1) if format == "fp8_block" else -1).mT
    *lines, k = w.mT.shape
    sizes = torch.full(lines, k**-0.5, device=w.device)
    data = gguf.random_lines(format, sizes, k, torch.Generator(w.device).manual_seed(0))
    return Quantized(data, format=format, dtype=w.dtype).mT


def _as_stored(w: Tensor, format: str) -> Quantized:
    """In groups of 128 for 4 bits, and with a scale a line for 8."""
    group = 128 if format in checkpoints.INT4 else w.shape[-2]
    generator = torch.Generator(w.device).manual_seed(0)
    buffers = checkpoints.encode(w.mT, format, w.dtype, group=group, generator=generator).buffers
    if format not in ("int4_gptq", "int4_awq"):
        return Quantized(**buffers, format=format, dtype=w.dtype).mT
    by_columns = {name: x.mT.contiguous() for name, x in buffers.items()}
    return Quantized(**by_columns, format=format, axis=-2, dtype=w.dtype)


def _ours(
    row: str, x: Inputs, settings: Settings, prepare: Callable[[str | None, Inputs], Call]
) -> list[Contender]:
    stored = (t for w in x.weights for t in _buffers(w))
    read = round(sum(t.nbytes for t in stored) * x.shape.share_read) if x.shape.decoding else None
    return [
        Contender(
            engine or gemm.engine_for(x),
            False,
            row,
            partial(prepare, engine, x),
            partial(check, x, engine),
            unquantised=None if row == _PLAIN else _PLAIN,
            weight_bytes=read,
        )
        for engine in settings.engines
    ]


def _buffers(w: Any) -> list[Tensor]:
    return (
        [t for t in (w.data, w.scales, w.zeros) if t is not None]
        if isinstance(w, Quantized)
        else [w]
    )


def _peers(row: str, x: Inputs, settings: Settings) -> list[Contender]:
    found = _pytorch_peers(row, x, settings)
    if humming_peer.NAME in settings.peers and x.shape.function == "matmul":
        a, (b,) = x.x, x.weights
        if humming_peer.serves(a, b):
            prepare = partial(humming_peer.call, a, b)
            found.append(Contender(humming_peer.NAME, True, row, prepare, partial(check, x, None)))
    return found


def _pytorch_peers(row: str, x: Inputs, settings: Settings) -> list[Contender]:
    on_gpu = settings.device.type == "cuda"
    name = "cublas" if on_gpu else "pytorch"
    if x.shape.function != "matmul" or name not in settings.peers:
        return []
    a, (b,) = x.x, x.weights

    def peer(run: Callable[[], Tensor]) -> Contender:
        return Contender(name, True, row, partial(Call, run), partial(check, x, None))

    if not isinstance(b, Quantized):
        return [peer(partial(torch.matmul, a, b))]
    if b.format in gguf.BLOCKS and not x.shape.decoding:
        return [peer(lambda: torch.matmul(a, b.T.dequantize().T)), _floor(b)]
    if b.format == "fp8_block" and isinstance(a, Quantized) and on_gpu:
        left, right = (q.data.view(torch.float8_e4m3fn) for q in (a, b))
        of_left, of_right = (q.scales.T.contiguous().T for q in (a, b))
        return [peer(partial(scaled_mm, left, right, of_left, of_right, out_dtype=a.dtype))]
    return []


def _floor(w: Quantized) -> Contender:
    """A copy that moves as many bytes as dequantising `w` must."""
    moved = w.data.nbytes + w.shape[0] * w.shape[1] * w.dtype.itemsize
    source = w.data.new_ones(moved // 8 * 4).view(torch.float32)
    row = f"{w.format}, the bytes of dequantize"
    return Contender("copy", True, row, partial(Call, source.clone), partial(check_copy, source))
