"""Makes inputs for an engine, lays them out in memory, and judges the results."""

import itertools
import math

import pytest
import torch

import instride
from instride import _core
from instride._adapters.torch import FRAMEWORK
from instride._attention import pack
from instride._reference import check_attention

NAN = math.nan
INF = math.inf


def _why_not(name):
    if name == "cpu":
        return None
    if not torch.cuda.is_available():
        return "needs a CUDA device"
    if name not in _core.build_info()["engines"]:
        return f"this build has no {name} engine"
    capability = torch.cuda.get_device_capability()
    if capability < (8, 0) or (name == "sm90" and capability != (9, 0)):
        return f"{name} does not run on compute capability {capability}"
    return None


def engines(*names):
    """Test parameters for these engines, marked so that those that cannot run are skipped."""
    params = []
    for name in names:
        marks = [] if name == "cpu" else [pytest.mark.gpu]
        if reason := _why_not(name):
            marks.append(pytest.mark.skip(reason=reason))
        params.append(pytest.param(name, marks=marks))
    return params


def embed(tensor, *, order=None, pad=0, step=1, shift=0, align=1, fill=NAN):
    """Copies `tensor` into a larger buffer of `fill`, and returns the view of it there.

    `order` lists the axes from outermost to innermost in memory. Every axis gets `pad` unused
    positions, the innermost has stride `step`, the others have multiples of `align`, and the data
    starts `shift` elements after an aligned address.
    """
    guard = 256
    strides, extent = [0] * tensor.dim(), step
    for axis in reversed(order or range(tensor.dim())):
        strides[axis] = extent
        extent = -(-extent * max(tensor.shape[axis] + pad, 1) // align) * align
    buffer = tensor.new_full((guard + shift + extent + guard,), fill)
    return buffer.as_strided(tensor.shape, strides, guard + shift).copy_(tensor)


def surroundings_hold(view, fill):
    """Whether the rest of the buffer that `embed` made still holds `fill`."""
    buffer = view._base.clone()
    buffer.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(fill)
    return same_bits(buffer, torch.full_like(buffer, fill))


def same_bits(a, b):
    """Compares two tensors, or two tuples of them."""
    if isinstance(a, tuple):
        return all(same_bits(x, y) for x, y in zip(a, b, strict=True))
    integers = {2: torch.int16, 4: torch.int32}[a.element_size()]
    return a.dtype == b.dtype and torch.equal(a.view(integers), b.view(integers))


def lse_shape(q):
    return (*q.shape[:-3], q.shape[-2], q.shape[-3])


class Engine:
    """One engine with its own random numbers, which are the same for every engine."""

    def __init__(self, name, seed=0):
        self.name = name
        self.device = torch.device("cpu" if name == "cpu" else "cuda")
        self._generator = torch.Generator().manual_seed(seed)

    def randn(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape, generator=self._generator).to(dtype).to(self.device)

    def keep_mask(self, *shape):
        return (torch.rand(shape, generator=self._generator) < 0.6).to(self.device)

    def ints(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def floats(self, values, dtype=torch.float32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def offsets(self, lengths, dtype=torch.int32):
        return self.ints([0, *itertools.accumulate(lengths)], dtype)

    def qkv(self, batch, queries, keys, heads=4, kv_heads=2, d=64, dv=None, dtype=torch.bfloat16):
        """Packed if `batch` is None. Rows are padded with NaN to a multiple of 16 bytes."""
        outer = () if batch is None else (batch,)
        shapes = [(queries, heads, d), (keys, kv_heads, d), (keys, kv_heads, dv or d)]
        tensors = [self.randn(*outer, *shape, dtype=dtype) for shape in shapes]
        return [embed(x, align=8) if x.shape[-1] % 8 else x for x in tensors]

    def packed(self, q_lengths, k_lengths, **sizes):
        """q, k, v and the options that divide them into sequences."""
        q, k, v = self.qkv(None, sum(q_lengths), sum(k_lengths), **sizes)
        offsets = {"cu_seqlens_q": self.offsets(q_lengths), "cu_seqlens_k": self.offsets(k_lengths)}
        return q, k, v, offsets

    def run(self, q, k, v, **options):
        return instride.attention(q, k, v, engine=self.name, return_lse=True, **options)

    def run_into(self, q, k, v, **options):
        """As `run`, but also takes `lse` and a float32 `workspace`, as the C++ API does."""
        arguments = {"q": q, "k": k, "v": v, "engine": self.name, "return_lse": True, **options}
        return _core.attention(FRAMEWORK, *pack(arguments))[:2]

    def explain(self, q, k, v, **options):
        return instride.explain(instride.attention, q, k, v, engine=self.name, **options)

    def check(self, q, k, v, *, out=None, **options):
        """Runs a call, applies the accuracy rule and returns (out, lse).

        The outputs start as NaN, so what an earlier call left in freed memory cannot pass for them.
        """
        if out is None:
            out = q.new_full((*q.shape[:-1], v.shape[-1]), NAN)
        lse = q.new_full(lse_shape(q), NAN, dtype=torch.float32)
        self.run_into(q, k, v, out=out, lse=lse, **options)
        check_attention(out, lse, q, k, v, **options)
        return out, lse
