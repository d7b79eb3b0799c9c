"""Weights in the formats of checkpoints, which `quantize` does not make. Each line is a row."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

INT4 = "int4", "int4_gptq", "int4_awq"
EIGHT_BIT = "int8", "fp8"

IN_ORDER, AS_AWQ = (0, 1, 2, 3, 4, 5, 6, 7), (0, 2, 4, 6, 1, 3, 5, 7)


class Weight(NamedTuple):
    buffers: dict[str, Any]  # The arguments of `Quantized`.
    values: Tensor  # In float32.


def to_words(nibbles: Tensor, axis: int, order: tuple[int, ...]) -> Tensor:
    """Eight along `axis` to a word. Nibble i has the one that is `order[i]` among them."""
    last = nibbles.movedim(axis, -1).int()
    padded = torch.nn.functional.pad(last, (0, -last.shape[-1] % 8), value=15)
    eights = torch.unflatten(padded, -1, (-1, 8))
    words = torch.zeros_like(eights[..., 0])
    for place, which in enumerate(order):
        words |= eights[..., which] << 4 * place
    return words.movedim(-1, axis).contiguous()


def _largest(w: Tensor, lines: int, group: int) -> Tensor:
    """Of each block of `lines` by `group`. It is NaN only where the whole block is."""
    padding = 0, -w.shape[-1] % group, 0, -w.shape[-2] % lines
    padded = torch.nn.functional.pad(w.abs().nan_to_num(-1), padding, value=-1)
    largest = torch.unflatten(torch.unflatten(padded, -1, (-1, group)), -3, (-1, lines)).amax(
        (-1, -3)
    )
    return largest.masked_fill(largest < 0, torch.nan).clamp(min=1e-3)


def _spread(by_block: Tensor, w: Tensor, lines: int, group: int) -> Tensor:
    spread = by_block.repeat_interleave(lines, -2).repeat_interleave(group, -1)
    return spread[..., : w.shape[-2], : w.shape[-1]]


def encode(
    w: Tensor,
    format: str,
    scale_dtype: torch.dtype,
    *,
    group: int = 128,
    lines: int = 1,
    symmetric: bool = False,
    generator: torch.Generator | None = None,
) -> Weight:
    """`group` elements of `lines` lines share a scale. Zero points are random, and so clip `w`."""
    w = w.float()
    limit = {"int8": 127, "fp8": 448}.get(format, 7)
    scales = (_largest(w, lines, group) / limit).to(scale_dtype)
    scale = _spread(scales.float(), w, lines, group)
    scaled = (w / scale).nan_to_num(0).clamp(-limit - (format == "int8"), limit)
    if format in EIGHT_BIT:
        data = scaled.round().char() if format == "int8" else scaled.to(torch.float8_e4m3fn)
        return Weight({"data": data, "scales": scales}, data.float() * scale)

    stored = torch.full_like(scales, 8, dtype=torch.int32)
    if not symmetric:
        stored.random_(16, generator=generator)
    zero = _spread(stored, w, lines, group) + (format == "int4_gptq")
    quants = (scaled.round() + zero).clamp(0, 15)
    order = AS_AWQ if format == "int4_awq" else IN_ORDER
    buffers = {
        "data": to_words(quants, -2 if format == "int4_awq" else -1, order),
        "scales": scales,
    }
    if not symmetric:
        buffers["zeros"] = to_words(stored, -2, order)
    return Weight(buffers, (quants - zero) * scale)
