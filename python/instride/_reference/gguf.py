"""Random weights in GGUF's formats, which `quantize` does not make."""

from typing import NamedTuple

import torch
from torch import Tensor


class Block(NamedTuple):
    elements: int
    size: int  # In bytes.
    deviation: float  # Of the values of random bytes, with these float16 fields.
    fields: dict[int, float]  # By first byte. A second one centres the values.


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
}


def random_lines(format: str, sizes: Tensor, length: int, generator: torch.Generator) -> Tensor:
    """The bytes of one line for each of `sizes`, which is about the deviation of its values."""
    block = BLOCKS[format]
    shape, device = (*sizes.shape, length // block.elements), sizes.device
    data = torch.empty(*shape, block.size, dtype=torch.uint8, device=device)
    data.random_(generator=generator)
    signs = 2 * torch.randint(2, shape, device=device, generator=generator) - 1
    for first, factor in block.fields.items():
        unit = signs * (0.75 + torch.rand(shape, device=device, generator=generator) / 2)
        field = (unit * sizes[..., None] * factor / block.deviation).half()
        data.view(torch.float16)[..., first // 2] = field
    return data.flatten(-2)
