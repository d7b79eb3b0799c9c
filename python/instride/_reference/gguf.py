"""Random weights in GGUF's formats, which `quantize` does not make."""

from typing import NamedTuple

import torch
from torch import Tensor


class Block(NamedTuple):
    elements: int
    size: int  # In bytes.
    deviation: float  # Of the values of random bytes, with these float16 fields.
    fields: dict[int, float]  # By first byte. A second one centres the values.
    other_scales: range = range(0)  # The bytes that say how large the values are, if no field does.


BLOCKS = {
    "q8_0": Block(32, 34, 74, {0: 1}),
    "q4_0": Block(32, 18, 4.6, {0: 1}),
    "q4_1": Block(32, 20, 4.6, {0: 1, 2: -7.5}),
    "q5_0": Block(32, 22, 9.2, {0: 1}),
    "q5_1": Block(32, 24, 9.2, {0: 1, 2: -15.5}),
    "iq4_nl": Block(32, 18, 67, {0: 1}),
    "q2_k": Block(256, 84, 14, {80: 1, 82: 1.5}),
    "q3_k": Block(256, 110, 43, {108: 1}),
    "q4_k": Block(256, 144, 260, {0: 1, 2: 7.5}),
    "q5_k": Block(256, 176, 530, {0: 1, 2: 15.5}),
    "q6_k": Block(256, 210, 1370, {208: 1}),
    "iq4_xs": Block(256, 136, 1240, {0: 1}),
    "tq2_0": Block(256, 66, 1.2, {64: 1}),
    "tq1_0": Block(256, 54, 0.82, {52: 1}),
    "iq2_xxs": Block(256, 66, 53, {0: 1}),
    "iq2_xs": Block(256, 74, 56, {0: 1}),
    "iq2_s": Block(256, 82, 56, {0: 1}),
    "iq3_xxs": Block(256, 98, 142, {0: 1}),
    "iq3_s": Block(256, 110, 140, {0: 1}),
    "iq1_s": Block(256, 50, 7.2, {0: 1}),
    "iq1_m": Block(256, 56, 7.2, {}, range(49, 56, 2)),
    "gguf_mxfp4": Block(32, 17, 2.9, {}, range(1)),
    "gguf_nvfp4": Block(64, 36, 2.9, {}, range(4)),
}


def type_name(format: str) -> str:
    """As a file names it."""
    return format.removeprefix("gguf_").upper()


def random_lines(format: str, sizes: Tensor, length: int, generator: torch.Generator) -> Tensor:
    """The bytes of one line for each of `sizes`, which is about the deviation of its values."""
    block = BLOCKS[format]
    shape, device = (*sizes.shape, length // block.elements), sizes.device
    data = torch.empty(*shape, block.size, dtype=torch.uint8, device=device)
    data.random_(generator=generator)
    signs = 2 * torch.randint(2, shape, device=device, generator=generator) - 1

    def draw_unit() -> Tensor:
        spread = 0.75 + torch.rand(shape, device=device, generator=generator) / 2
        return signs * spread * sizes[..., None] / block.deviation

    for first, factor in block.fields.items():
        data.view(torch.float16)[..., first // 2] = (draw_unit() * factor).half()
    if format == "iq1_m":
        bits = draw_unit().half().view(torch.int16)
        for n, place in enumerate(block.other_scales):
            data[..., place] = data[..., place] & 0xF | ((bits >> 4 * n & 0xF) << 4).byte()
    else:
        scale_type = torch.float8_e8m0fnu if format == "gguf_mxfp4" else torch.float8_e4m3fn
        for place in block.other_scales:
            data[..., place] = draw_unit().abs().nan_to_num(1).to(scale_type).view(torch.uint8)
    return data.flatten(-2)
