"""Makes calls of `quantize` and `dequantize`, lays them out, and compares them with the oracle."""

import copy

import numpy as np
import pytest
import torch

import instride
from instride._frameworks.torch.direct import FRAMEWORK
from instride._operation import pack
from instride._reference import formats as oracle
from instride._reference.formats import COLUMNS, FORMATS, ROWS, SQUARES
from instride._reference.gguf import BLOCKS
from support.harness import GUARD, NAN, Engine, embed, engines, guards_hold, same_bits

AXES = {"rows": ROWS, "columns": COLUMNS, "squares": SQUARES}
KINDS = [
    (format, axis)
    for format in FORMATS
    for axis in AXES.values()
    if axis != SQUARES or format == "fp8_block"
]
GROUPED = ["mxfp8", "mxfp8_e5m2", "fp8_block"]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
GGUF = {format: (block.elements, block.size) for format, block in BLOCKS.items()}

_AXIS_NAMES = {axis: name for name, axis in AXES.items()}
kinds = pytest.mark.parametrize(
    ("format", "axis"), KINDS, ids=[f"{format}-{_AXIS_NAMES[axis]}" for format, axis in KINDS]
)
# sm90 runs the kernels of sm80.
each_engine = pytest.mark.parametrize("engine", engines("cpu", "sm80"), indirect=True)
on_gpu = pytest.mark.parametrize("engine", engines("sm80"), indirect=True)


def scale_layouts(format):
    return ["plain"] if format == "fp8_block" else ["plain", "packed"]


def values(*shape, dtype=torch.bfloat16, seed=0):
    """Rows and columns differ in size, so that a scale from the wrong block shows."""
    host = Engine("cpu", seed=seed)
    sizes = host.host_randn(*shape[:-1], 1) + host.host_randn(*shape[:-2], 1, shape[-1])
    return (host.host_randn(*shape) * (1.5 * sizes).exp2()).to(dtype)


def along(axis, lines):
    """The matrix whose lines are these rows."""
    return lines.mT.contiguous() if axis == COLUMNS else lines


def buffers(q):
    return tuple(x for x in (q.data, q.scales, q.tensor_scale) if x is not None)


def random_bytes(*shape):
    return torch.from_numpy(np.random.default_rng(0).integers(0, 256, shape, np.uint8))


def assert_same(name, result, expected):
    """Bit for bit, but that one NaN is as good as another."""
    assert (name, result.dtype, result.shape) == (name, expected.dtype, expected.shape)
    result, expected = result.cpu(), expected.cpu()
    wrong = result != expected
    if result.is_floating_point():
        wrong = (wrong | (result.signbit() != expected.signbit())) & ~(
            result.isnan() & expected.isnan()
        )
    if wrong.any():
        first = tuple(wrong.nonzero()[0].tolist())
        pytest.fail(
            f"{name} differs in {int(wrong.sum())} of {wrong.numel()} places; "
            f"at {first} it is {result[first].item()}, not {expected[first].item()}"
        )


def _tensors(buffers):
    return {
        name: torch.from_numpy(x.copy()) for name, x in buffers._asdict().items() if x is not None
    }


class _Call:
    """Has the methods of `harness.Forward`. `layouts` has options of `embed` for some tensors.

    One more option, `transposed`, exchanges the places of the last two axes in memory.
    """

    def __init__(self, engine, inputs, expected, offsets, layouts, guard):
        self.engine, self.expected, self._layouts, self._guard = engine, expected, layouts, guard
        if offsets is not None:
            inputs = inputs | {"offsets": torch.as_tensor(offsets)}
        self._give(inputs)

    def _give(self, inputs):
        self.arguments = {
            name: self._embed(name, x, NAN if x.is_floating_point() else 0xFF)
            for name, x in inputs.items()
        }

    def laid_out(self, layouts):
        other = copy.copy(self)
        other._layouts = layouts
        other._give(self.arguments)
        return other

    def _embed(self, name, x, fill):
        layout = {"guard": self._guard} | self._layouts.get(name, {})
        if layout.pop("transposed", False) and x.dim() > 1:
            layout["order"] = [*range(x.dim() - 2), x.dim() - 1, x.dim() - 2]
        return embed(x.to(self.engine.device), fill=fill, **layout)

    def blank_outputs(self):
        """Between guard bands. No element starts with its right value."""
        blanks = {
            name: x.isnan().to(x.dtype).where(x.isnan(), NAN) if x.is_floating_point() else ~x
            for name, x in self.expected.items()
        }
        return {name: self._embed(name, x, GUARD) for name, x in blanks.items()}

    def run_into(self, workspace=None, **changes):
        """Takes every output, and may take a float32 `workspace`, as the C++ API does."""
        arguments = self._arguments(changes)
        if workspace is None:
            self.function(**arguments)
        else:
            operation, tensors, options = pack(self.function, arguments)
            operation.core.run_in(FRAMEWORK, tensors, options, workspace)
        return tuple(changes[name] for name in self.expected)

    def explain(self, **changes):
        return instride.explain(self.function, **self._arguments(changes))

    def judge(self, results):
        for (name, expected), result in zip(self.expected.items(), results, strict=True):
            assert_same(name, result, expected)

    def check(self, **changes):
        """Runs the call, judges its results and their guard bands, and returns them."""
        outputs = self.blank_outputs()
        results = self.run_into(**outputs | changes)
        self.judge(results)
        assert guards_hold(outputs)
        return results

    def agree(self, a, b):
        return same_bits(a, b)


class Quantize(_Call):
    """Takes x and the offsets on the host. Its results are data, scales and any tensor_scale."""

    def __init__(
        self, engine, x, format, axis=ROWS, scale_layout="plain", offsets=None, *, guard=256,
        layouts=None,
    ):  # fmt: skip
        self.function = instride.quantize
        self.options = {"format": format, "axis": axis, "scale_layout": scale_layout}
        self._x, self._offsets = x, offsets
        expected = _tensors(self.buffers())
        super().__init__(engine, {"x": x}, expected, offsets, layouts or {}, guard)

    def buffers(self, unused=0):
        ends = None if self._offsets is None else torch.as_tensor(self._offsets).tolist()
        x = self._x if self._x.dtype == torch.float16 else self._x.float()
        return oracle.quantize(x.numpy(), **self.options, offsets=ends, unused=unused)

    def _arguments(self, changes):
        arguments = self.arguments | self.options | {"engine": self.engine.name} | changes
        if "data" in changes:
            buffers = {name: arguments.pop(name) for name in self.expected}
            arguments["out"] = instride.Quantized(
                **buffers, **self.options, length=self._length(), offsets=arguments.get("offsets")
            )
        return arguments

    def _length(self):
        return self._x.shape[-2 if self.options["axis"] == COLUMNS else -1]

    def run(self, **changes):
        made = self.function(**self._arguments(changes))
        return tuple(getattr(made, name) for name in self.expected)

    def inverse(self, dtype=None):
        """Reads the oracle's buffers, with 0xFF in every byte that stands for nothing."""
        return Dequantize(
            self.engine, _tensors(self.buffers(unused=0xFF)), **self.options, offsets=self._offsets,
            length=self._length(), dtype=dtype or self._x.dtype, guard=self._guard,
            layouts=self._layouts,
        )  # fmt: skip

    def check_both_ways(self):
        self.check()
        return self.inverse().check()[0]


class Dequantize(_Call):
    """Takes buffers on the host, by name. `expected` is in float32, and by default the oracle's."""

    def __init__(
        self, engine, buffers, format, axis=ROWS, scale_layout="plain", offsets=None, *,
        length=None, dtype=torch.float32, expected=None, guard=256, layouts=None,
    ):  # fmt: skip
        self.function, self._dtype = instride.Quantized.dequantize, dtype
        self.options = {"format": format, "axis": axis, "scale_layout": scale_layout}
        self.options["length"] = length
        if expected is None:
            arrays = oracle.Buffers(**{name: x.numpy() for name, x in buffers.items()})
            ends = None if offsets is None else torch.as_tensor(offsets).tolist()
            expected = torch.from_numpy(oracle.dequantize(arrays, **self.options, offsets=ends))
        super().__init__(
            engine, buffers, {"out": expected.to(dtype)}, offsets, layouts or {}, guard
        )

    def wrapped(self, **changes):
        return instride.Quantized(**self.arguments | self.options | changes)

    def _arguments(self, changes):
        own = {name: x for name, x in changes.items() if name in ("out", "dtype", "engine")}
        view = self.wrapped(**{name: x for name, x in changes.items() if name not in own})
        return {"self": view, "dtype": self._dtype, "engine": self.engine.name} | own

    def run(self, **changes):
        return (self.function(**self._arguments(changes)),)
