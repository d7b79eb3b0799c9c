"""Makes calls of the GEMM family with quantised operands or a `precision`, and judges them.

An operand's kind is its format and then any of these words, such as "mxfp8-packed-stored_across":

squares, blocks_across        Its blocks, which otherwise run along K.
ungrouped                     They do not restart at the groups that divide K.
stored_along, stored_across   How its data are contiguous. The default is along K, but
                              across one that groups divide. sm90 serves both defaults.
compact, unaligned, strided   Its data, which otherwise have aligned rows.
packed, flat                  Packed scales, in cuDNN's shape or as a vector.
scales_turned, scales_strided Plain scales, which are otherwise compact and in the data's order.

support/checkpoints.py has the kinds of weights that `quantize` does not make, but for GGUF's.
"""

import copy
import importlib.util
import zlib

import numpy as np
import pytest
import torch

import instride
from instride._reference import formats as oracle
from instride._reference import gguf
from instride._reference.formats import COLUMNS, ROWS, SQUARES
from support.checkpoints import StoredOperand, is_stored
from support.composition import FullComposition
from support.formats import assert_same
from support.gemm import Call, judge_gemm
from support.harness import NAN, embed

MADE = list(oracle.FORMATS)
GGUF = list(gguf.BLOCKS)
EIGHT_BIT = ["mxfp8", "mxfp8_e5m2", "fp8_block"]
ONE_BYTE_SCALES = [format for format in MADE if format != "fp8_block"]
# The kinds that weights usually have.
WEIGHTS = [*ONE_BYTE_SCALES, "fp8_block-squares", *GGUF]
BACKWARD = ["glu_backward", "mlp_backward", "moe_backward"]

_DATA_LAYOUTS = {
    "compact": {"align": 1},
    "unaligned": {"align": 1, "pad": 1, "shift": 1},
    "strided": {"align": 1, "step": 2},
}
_WORDS = {"squares", "blocks_across", "ungrouped", "stored_along", "stored_across"}
_WORDS |= {"packed", "flat", "scales_turned", "scales_strided", *_DATA_LAYOUTS}
_HAS_GGUF = importlib.util.find_spec("gguf") is not None


def format_of(kind):
    return kind.split("-")[0]


def block_of(kind):
    format = format_of(kind)
    return gguf.BLOCKS[format].elements if format in GGUF else oracle.FORMATS[format].block


def k_for(kind, k):
    """The nearest that a line of this kind can have: GGUF has only whole blocks."""
    return oracle.up(k, block_of(kind)) if format_of(kind) in GGUF else k


def pairs(*kinds):
    """Parameters `a` and `b`. Each is given as "a*b", or as b alone for a 16-bit a."""
    both = [kind.split("*") if "*" in kind else [None, kind] for kind in kinds]
    ids = [f"b={b}" if a is None else f"a={a},b={b}" for a, b in both]
    return pytest.mark.parametrize(("a", "b"), both, ids=ids)


# One for each way in which a kernel reads its operands.
SAME = ["mxfp8*mxfp8", "mxfp4*mxfp4", "nvfp4*nvfp4", "fp8_block*fp8_block-squares"]
MAIN = ["mxfp8", "nvfp4", "q4_k", "mxfp8*mxfp8", "fp8_block*fp8_block-squares"]


def shapes(*sizes):
    """Parameters `m`, `k` and `n`."""
    ids = ["m{}k{}n{}".format(*size) for size in sizes]
    return pytest.mark.parametrize(("m", "k", "n"), sizes, ids=ids)


def gguf_values(data, format):
    """By the gguf package, or else by the cpu engine, whose dequantiser is tested against it."""
    if not _HAS_GGUF or not data.numel():
        return instride.Quantized(data, format=format).dequantize()
    import gguf as package

    with np.errstate(all="ignore"):
        values = package.quants.dequantize(
            data.numpy(), package.GGMLQuantizationType[gguf.type_name(format)]
        )
    return torch.from_numpy(values)


class Operand:
    """A kind, for an operand whose K is the axis `k_axis`."""

    def __init__(self, kind, k_axis, k_grouped=False):
        self.format, *words = kind.split("-")
        self.words = set(words)
        assert self.words <= _WORDS
        across = ROWS if k_axis == COLUMNS else COLUMNS
        block_axis = across if "blocks_across" in words else k_axis
        self.axis = SQUARES if "squares" in words else block_axis
        self.grouped = k_grouped and self.axis == k_axis and self.format in EIGHT_BIT
        self.grouped &= "ungrouped" not in words
        is_across = "stored_across" in words or (k_grouped and "stored_along" not in words)
        self.contiguous = across if is_across else k_axis
        self.suits_fp8_cores = self.format == "fp8_block" and not is_across
        self.scale_layout = "packed" if self.words & {"packed", "flat"} else "plain"

    def encode(self, x, ends, whole, seed):
        """Buffers whose values are of about x's size, and NaN where all of a block of x is.

        Bytes that stand for nothing hold 0xFF.
        """
        if self.format in GGUF:
            lines = x.mT if self.axis == COLUMNS else x
            sizes = lines.square().nanmean(-1).sqrt()
            generator = torch.Generator().manual_seed(seed)
            data = gguf.random_lines(self.format, sizes, lines.shape[-1], generator)
            return {"data": data.mT if self.axis == COLUMNS else data}
        chance = np.random.default_rng(seed)
        marked = (x + 0).nan_to_num(-0.0)  # A NaN would take its whole block with it.
        buffers = oracle.quantize(
            marked.numpy(), self.format, axis=self.axis, scale_layout=self.scale_layout,
            offsets=ends, unused=0xFF, largest=2688 / 2 if whole else None,
            alter=lambda *encoded: self._vary(*encoded, whole, chance),
        )  # fmt: skip
        arrays = buffers._asdict().items()
        return {name: torch.from_numpy(x.copy()) for name, x in arrays if x is not None}

    def _vary(self, lines, codes, scales, whole, chance):
        """Halves each scale up to twice, so that one from the wrong block shows."""
        element, is_nan = oracle.FORMATS[self.format].element, np.signbit(lines) & (lines == 0)
        codes = element.encode(lines) if whole else codes
        codes = np.where(is_nan, np.uint8(element.nan or 7), codes)
        halvings = chance.integers(0, 3, scales.shape, np.uint8)
        if self.format == "fp8_block":
            scales, nan = (np.float32(1) if whole else scales) / (1 << halvings), NAN
        else:
            one, step = (0x38, 8) if self.format == "nvfp4" else (127, 1)
            scales, nan = np.full_like(scales, one) if whole else scales, 0xFF
            scales = scales - step * halvings * (scales > 2 * step)
        has_numbers = oracle.block_maxima(~is_nan * np.float32(1), self.format, self.axis)
        return codes, np.where(has_numbers, scales, nan).astype(scales.dtype)

    def values(self, buffers, length, ends=None):
        """In float32."""
        if self.format in GGUF:
            turn = (lambda x: x.mT) if self.axis == COLUMNS else (lambda x: x)
            return turn(gguf_values(turn(buffers["data"]).contiguous(), self.format))
        arrays = oracle.Buffers(**{name: x.numpy() for name, x in buffers.items()})
        options = {"axis": self.axis, "scale_layout": self.scale_layout, "length": length}
        return torch.from_numpy(oracle.dequantize(arrays, self.format, **options, offsets=ends))

    def wrap(self, engine, buffers, length, dtype, offsets=None, guard=256):
        """On the device, with 0xFF or NaN around and between the rows."""

        def lay(x, contiguous=ROWS, **layout):
            if contiguous == COLUMNS:
                layout["order"] = [*range(x.dim() - 2), x.dim() - 1, x.dim() - 2]
            fill = NAN if x.is_floating_point() else 0xFF
            return embed(x.to(engine.device), fill=fill, guard=guard, **layout)

        layout = next((x for w, x in _DATA_LAYOUTS.items() if w in self.words), {"align": 16})
        placed = {"data": lay(buffers["data"], self.contiguous, **layout)}
        if self.scale_layout == "packed":
            scales = lay(buffers["scales"])
            placed["scales"] = scales if "flat" in self.words else scales.unflatten(0, (-1, 32, 16))
        elif "scales" in buffers:
            order = -3 - self.contiguous if "scales_turned" in self.words else self.contiguous
            layout = {"step": 3, "shift": 1} if "scales_strided" in self.words else {}
            placed["scales"] = lay(buffers["scales"], order, **layout)
        if "tensor_scale" in buffers:
            placed["tensor_scale"] = lay(buffers["tensor_scale"])
        options = {"format": self.format, "axis": self.axis, "scale_layout": self.scale_layout}
        return instride.Quantized(**placed, **options, length=length, offsets=offsets, dtype=dtype)

    def length_of(self, x):
        return x.shape[-2 if self.axis == COLUMNS else -1]


class ScaledCall(Call):
    """A `Call` that also takes a kind for any operand, by the operand's name.

    A call with a `precision` is judged by its composition, and any other by the accuracy rule.
    """

    def __init__(self, engine, form, sizes, h, i, *, dtype=torch.bfloat16, **options):
        kinds = {name: options.pop(name, None) for name in ("a", "b", "w", "x", "w1", "w2", "dout")}
        super().__init__(engine, form, sizes, h, i, dtype=dtype, **options)
        self.dtype, self._quantized, self._drawn, self._values = dtype, {}, {}, {}
        self._quantize(kinds)

    def with_kinds(self, **kinds):
        """The same call. Kinds that differ only in layout give an operand the same values."""
        other = copy.copy(self)
        for name in ("arguments", "_quantized", "_drawn", "_values"):
            setattr(other, name, dict(getattr(self, name)))
        other._quantize(kinds)
        return other

    def _quantize(self, kinds):
        for name, kind in kinds.items():
            if kind is None:
                continue
            if name not in self._drawn:
                self._drawn[name] = self.arguments[name].cpu().float()
            k_grouped = self.form == "weight_gradient" or (name == "x" and self.form in BACKWARD)
            is_right = name in ("b", "w") or (name in ("w1", "w2") and self.form not in BACKWARD)
            k_axis = COLUMNS if is_right or (name == "x" and k_grouped) else ROWS
            if is_stored(kind):
                operand = StoredOperand(kind, k_axis)
            else:
                operand = Operand(kind, k_axis, k_grouped and not self.routed)
            self._quantized[name] = operand
            x, offsets = self._drawn[name], self.arguments["offsets"] if operand.grouped else None
            ends, length = None if offsets is None else offsets.tolist(), operand.length_of(x)
            buffers = operand.encode(x, ends, self.whole, zlib.crc32(name.encode()))
            self._values[name] = operand.values(buffers, length, ends)
            wrapped = operand.wrap(self.engine, buffers, length, self.dtype, offsets, self.guard)
            self.arguments[name] = wrapped

    def buffers(self):
        """Every input tensor, those inside the quantised operands too."""
        found = {name: x for name, x in self.arguments.items() if torch.is_tensor(x)}
        for name in self._quantized:
            parts = ("data", "scales", "tensor_scale", "zeros")
            found |= {f"{name}.{part}": getattr(self.arguments[name], part) for part in parts}
        return {name: x for name, x in found.items() if x is not None}

    def _judge(self, results, arguments):
        if arguments.get("precision"):
            return self._judge_by_composition(results, self._stand_ins | arguments)
        fit = [name for name in self.operands[:2] if name in self._quantized]
        fp8_accumulator = sum(self._quantized[name].suits_fp8_cores for name in fit) == 2
        on_device = sum(x.numel() for x in (*results.values(), *self._values.values())) > 1 << 20
        values = {n: x.to(self.engine.device) if on_device else x for n, x in self._values.items()}
        rule = {
            "input_type": self.dtype,
            "fp8_accumulator": fp8_accumulator and self.engine.name == "sm90",
        }
        if not on_device:
            results = {name: x.cpu() for name, x in results.items()}
            arguments = {n: x.cpu() if torch.is_tensor(x) else x for n, x in arguments.items()}
        judge_gemm(results, self.function, arguments | values, self.whole, **rule)

    def _judge_by_composition(self, results, arguments):
        composition = FullComposition(self.function, self.dtype, **arguments)
        expected = dict(composition.results)
        for step in composition.steps:
            judged = step.results
            if step.fp8_accumulator and step.divides_k:  # A caller's copies take another kernel.
                judged = step.results_in(results)
                del expected[step.names["out"]]
            if "dbias" in judged and "out" not in step.names:  # A stand-in, which may overflow.
                judged = {"dbias": judged["dbias"]}
            rule = {"input_type": self.dtype, "fp8_accumulator": step.fp8_accumulator}
            judge_gemm(judged, step.function, step.values(), **rule)
        assert results.keys() <= composition.results.keys()
        for name in sorted(results.keys() & expected.keys()):
            result = results[name][: len(expected[name]) if name == "c" else None]
            # Sums of nothing but zeros may have either sign.
            assert_same(name, result + 0, expected[name] + 0)


def matmul(engine, m, k, n, a, b, **options):
    """A dense GEMM, with K rounded up to whole blocks for GGUF."""
    k = max(k_for(kind, k) for kind in (a, b) if kind)
    return ScaledCall(engine, "matmul", [m], k, n, a=a, b=b, **options)


def exact_if_possible(*kinds):
    """Options under which one missing term shows. GGUF's random blocks hold no whole numbers."""
    whole = not any(kind and format_of(kind) in GGUF for kind in kinds)
    return {"whole": whole, "without": "all"}
