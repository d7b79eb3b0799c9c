"""Operands in the formats of checkpoints. After its format a kind has any of these words:

g32, g64, g96, line, tensor   What shares a scale. The default is 128 elements.
squares                       128 by 128 do.
bfloat16, float16, e8m0       The scales' type, which is otherwise float32.
symmetric                     int4 with no zero points.
per_matrix, halves            nvfp4's tensor scales.

The words for layouts are those of support/precision.py. AWQ's words are across K by default.
"""

import torch

import instride
from instride._reference import checkpoints
from instride._reference import formats as oracle
from instride._reference.formats import COLUMNS, ROWS, SQUARES
from support.harness import NAN, embed

# As compressed-tensors, GPTQ, AWQ and Model Optimizer write them.
STORED = [
    "int4-bfloat16-symmetric", "int4-g32-bfloat16", "int4_gptq-float16-stored_across",
    "int4_awq-float16", "int8-line-bfloat16", "int8-squares", "fp8-tensor", "fp8-line-float16",
    "fp8_block-squares-bfloat16", "fp8_block-e8m0", "nvfp4-per_matrix", "nvfp4_modelopt-halves",
]  # fmt: skip

_FORMATS = {*checkpoints.INT4, *checkpoints.EIGHT_BIT, "nvfp4_modelopt"}
_TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "e8m0": torch.float8_e8m0fnu}
_LAYOUTS = {
    "compact": {"align": 1},
    "unaligned": {"align": 1, "pad": 1, "shift": 1},
    "strided": {"align": 1, "step": 2},
}


def is_stored(kind):
    format, *words = kind.split("-")
    return format in _FORMATS or any(w in _TYPES or w in ("per_matrix", "halves") for w in words)


class StoredOperand:
    """Has what `ScaledCall` needs of an `Operand`. Its buffers have lines as rows."""

    grouped = False

    def __init__(self, kind, k_axis):
        self.format, *self.words = kind.split("-")
        across = ROWS if k_axis == COLUMNS else COLUMNS
        self.axis = across if "blocks_across" in self.words else k_axis
        self.scale_dtype = next((_TYPES[w] for w in self.words if w in _TYPES), torch.float32)
        self.group = next((int(w[1:]) for w in self.words if w[1:].isdigit()), 128)
        self.suits_fp8_cores = self.format == "fp8" and self.scale_dtype == torch.float32

    def turned(self, x):
        return x.mT if self.axis == COLUMNS else x

    def length_of(self, x):
        return self.turned(x).shape[-1]

    def encode(self, x, ends, whole, seed):
        """Neighbouring scales differ, so that one from the wrong place shows."""
        lines, generator = self.turned(x), torch.Generator().manual_seed(seed)
        shape = *lines.shape[:-1], -(-lines.shape[-1] // 32)
        sizes = 0.25 + torch.rand(shape, generator=generator) * 1.5
        lines = lines * sizes.repeat_interleave(32, -1)[..., : lines.shape[-1]]
        if self.format.startswith("nvfp4"):
            return self._encode_nvfp4(lines.nan_to_num(0), generator)
        count, length = (max(size, 1) for size in lines.shape[-2:])
        sharing = count if "tensor" in self.words else 128 if "squares" in self.words else 1
        self.is_whole = bool({"line", "tensor"} & {*self.words})
        buffers, self._values = checkpoints.encode(
            lines, self.format.removesuffix("_block"), self.scale_dtype, lines=sharing,
            group=length if self.is_whole else self.group, symmetric="symmetric" in self.words,
            generator=generator,
        )  # fmt: skip
        return buffers

    def _encode_nvfp4(self, lines, generator):
        made = oracle.quantize(lines.numpy(), "nvfp4", axis=ROWS)
        shape = *lines.shape[:-2], *[2] * ("halves" in self.words)
        divisors = float(made.tensor_scale) * (0.5 + torch.rand(shape, generator=generator))
        tensor_scale = 1 / divisors if self.format == "nvfp4_modelopt" else divisors
        by_line = tensor_scale.view(*lines.shape[:-2], -1, 1)
        by_line = by_line.repeat_interleave(lines.shape[-2] // by_line.shape[-2], -2)

        data, scales = torch.from_numpy(made.data.copy()), torch.from_numpy(made.scales.copy())
        levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        nibbles = torch.stack([data & 15, data >> 4], -1).flatten(-2)[..., : lines.shape[-1]]
        elements = torch.cat([levels, -levels])[nibbles.long()]
        scale = scales.view(torch.float8_e4m3fn).float().repeat_interleave(16, -1)
        scale = scale[..., : lines.shape[-1]]
        multiplies = self.format == "nvfp4_modelopt"
        self._values = elements * (scale * by_line) if multiplies else elements * scale / by_line
        return {"data": data, "scales": scales, "tensor_scale": tensor_scale}

    def values(self, buffers, length, ends=None):
        return self.turned(self._values)

    def wrap(self, engine, buffers, length, dtype, offsets=None, guard=256):
        is_across = ("stored_across" in self.words) != (self.format == "int4_awq")

        def lay(x, is_across, **layout):
            order = [*range(x.dim() - 2), x.dim() - 1, x.dim() - 2] if is_across else None
            bits = x.view(torch.uint8) if x.itemsize == 1 else x
            fill = NAN if bits.is_floating_point() else 0x7F
            placed = embed(bits.to(engine.device), order=order, fill=fill, guard=guard, **layout)
            return self.turned(placed.view(x.dtype))

        aligned = {"align": 16 // buffers["data"].itemsize}
        layout = next((x for word, x in _LAYOUTS.items() if word in self.words), aligned)
        placed = {"data": lay(buffers["data"], is_across, **layout)}
        layout = {"step": 3, "shift": 1} if "scales_strided" in self.words else {}
        for name in buffers.keys() & {"scales", "zeros"}:
            placed[name] = lay(
                buffers[name], is_across != ("scales_turned" in self.words), **layout
            )
        if "tensor_scale" in buffers:
            placed["tensor_scale"] = buffers["tensor_scale"].to(engine.device)
        options = {"format": self.format, "axis": self.axis, "length": length, "dtype": dtype}
        if "squares" in self.words:
            options |= {"axis": SQUARES, "length": None}
        if self.format in checkpoints.INT4 and not self.is_whole:
            options["group_size"] = self.group
        return instride.Quantized(**placed, **options)
