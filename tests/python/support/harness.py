"""Makes inputs for an engine, lays them out in memory, and judges the results."""

import contextlib
import importlib.util
import itertools
import math
import mmap
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import instride
from instride import _core
from instride._frameworks.torch.direct import FRAMEWORK
from instride._operation import pack
from support.reference import check_attention, check_gradients

NAN = math.nan
INF = math.inf
GUARD = 7  # What surrounds an output.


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


def directed_engines(*names, forward=True):
    """As `engines`, with a direction each. Only sm90 has a separate deterministic backward."""
    return [
        pytest.param(
            (name, direction), marks=param.marks, id=f"{name}-{direction.__name__.lower()}"
        )
        for name, param in zip(names, engines(*names), strict=True)
        for direction in [Forward] * forward + [Backward] + [Deterministic] * (name == "sm90")
    ]


def load_example(name, monkeypatch):
    path = Path(__file__).parents[3] / "examples" / f"{name}.py"
    monkeypatch.syspath_prepend(path.parent)
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setattr(module, "match_cpu_threads", lambda: None)
    return module


def embed(tensor, *, order=None, pad=0, step=1, shift=0, align=1, fill=NAN, guard=256):
    """Copies `tensor` into a larger buffer of `fill`, and returns the view of it there.

    `order` lists the axes from outermost to innermost in memory. Every axis gets `pad` unused
    positions, the innermost has stride `step`, the others have multiples of `align`, and the data
    starts `shift` elements after an aligned address. `guard` more elements lie at either end.
    """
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


def guards_hold(outputs):
    return all(surroundings_hold(x, GUARD) for x in outputs.values())


def same_bits(a, b):
    """Compares two tensors, or two tuples of them."""
    if isinstance(a, tuple):
        return all(same_bits(x, y) for x, y in zip(a, b, strict=True))
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}[a.element_size()]
    return a.dtype == b.dtype and torch.equal(a.view(integers), b.view(integers))


def lse_shape(q):
    return (*q.shape[:-3], q.shape[-2], q.shape[-3])


def blank_like(tensor):
    """Outputs start as NaN, so what an earlier call left in freed memory cannot pass for them."""
    return tensor.new_full(tensor.shape, NAN)


class Operators(TorchDispatchMode):
    """Records each operator that PyTorch runs, with the bytes that it returns.

    The adapter is kept from noticing this mode, so that calls take a plain eager call's path.
    """

    def __init__(self):
        super().__init__()
        self.seen = []

    def __enter__(self):
        self.unnoticed = contextlib.ExitStack()
        for module in ("eager", "autograd"):
            self.unnoticed.enter_context(
                mock.patch(f"instride._frameworks.torch.{module}.is_watched", bool)
            )
        return super().__enter__()

    def __exit__(self, *error):
        self.unnoticed.close()
        return super().__exit__(*error)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.seen.append((operator.overloadpacket.__name__, getattr(result, "nbytes", 0)))
        return result


class Forward:
    """One call, ready to run. Its results are a tuple in the order of `blank_outputs`."""

    function = staticmethod(instride.attention)

    def __init__(self, engine, q, k, v, *, use_lse=False, **options):
        """`use_lse` gives backward a gradient of lse."""
        self.engine, self.qkv, self.options = engine, (q, k, v), options
        self.arguments = {"q": q, "k": k, "v": v, "engine": engine.name, **options}
        self.arguments["return_lse"] = True

    def refresh(self):
        """Follows a change to the values of the inputs."""

    def blank_outputs(self):
        q, _, v = self.qkv
        out = q.new_full((*q.shape[:-1], v.shape[-1]), NAN)
        return {"out": out, "lse": q.new_full(lse_shape(q), NAN, dtype=torch.float32)}

    def run(self, **changes):
        return self.function(**self.arguments | changes)

    def run_into(self, **changes):
        """As `run`, but takes every output and a float32 `workspace`, as the C++ API does."""
        arguments = self.arguments | changes
        operation, tensors, options = pack(self.function, arguments)
        return operation.core.run_in(FRAMEWORK, tensors, options, arguments.get("workspace"))

    def explain(self, **changes):
        return instride.explain(self.function, **self.arguments | changes)

    def judge(self, results):
        self.apply_rule(check_attention, *results, *self.qkv, **self.options)

    def apply_rule(self, check, *arguments, **options):
        """Small calls are judged on the CPU, where parallel workers do not wait for one another."""
        q, k, _ = self.qkv
        if q.is_cuda and math.prod(q.shape[:-1]) * k.shape[-3] <= 1 << 21:
            arguments, options = tree_map_only(torch.Tensor, torch.Tensor.cpu, (arguments, options))
        check(*arguments, **options)

    def check(self, **outputs):
        """Runs the call, applies the accuracy rule and returns the results."""
        results = self.run_into(**self.blank_outputs() | outputs)
        self.judge(results)
        return results

    def agree(self, a, b):
        """Whether two runs' results are as alike as is promised."""
        return same_bits(a, b)


class Backward(Forward):
    """The backward of a call. What it is given holds NaN in the rows of no sequence."""

    function = staticmethod(instride.attention_backward)

    def __init__(self, engine, q, k, v, *, use_lse=False, dout=None, **options):
        super().__init__(engine, q, k, v, **options)
        self._forward = Forward(engine, q, k, v, **options)
        self._results = self._forward.blank_outputs()
        self._optional = {
            "d" + name: options[name]
            for name in ("sinks", "bias")
            if options.get(name) is not None and options[name].is_floating_point()
        }
        out, lse = self._results.values()
        same_for_every_call = Engine(engine.name, seed=1)
        self._drawn = {}
        if dout is None:
            self._drawn["dout"] = same_for_every_call.randn(*out.shape, dtype=q.dtype)
            dout = embed(out, align=8)
        dlse = None
        if use_lse:
            self._drawn["dlse"] = same_for_every_call.randn(*lse.shape, dtype=torch.float32)
            dlse = blank_like(lse)
        del self.arguments["return_lse"]
        self.arguments |= {**self._results, "dout": dout, "dlse": dlse}
        self._stand_ins = {name: blank_like(x) for name, x in self._optional.items()}
        self.refresh()

    def refresh(self):
        self._forward.run_into(**self._results)
        for name, values in self._drawn.items():
            self.arguments[name].copy_(values)
        if self.options.keys() & {"cu_seqlens_q", "seqlens_q"}:
            # With a sink, only the rows of no sequence have an lse of -inf.
            q = self.qkv[0]
            unused = self._forward.run(sinks=q.new_zeros(q.shape[-2]))[1] == -INF
            for name in [*self._results, *self._drawn]:
                rows = unused if name.endswith("lse") else unused.transpose(-1, -2)[..., None]
                self.arguments[name].masked_fill_(rows, NAN)

    def blank_outputs(self):
        primals = dict(zip(["dq", "dk", "dv"], self.qkv, strict=True)) | self._optional
        return {name: blank_like(x) for name, x in primals.items()}

    def run(self, **changes):
        optional = {name: x.new_empty(x.shape) for name, x in self._optional.items()}
        return *self.function(**self.arguments | optional | changes), *optional.values()

    def run_into(self, **changes):
        gradients = super().run_into(**changes)[:3]
        return *gradients, *(changes[name] for name in self._optional)

    def explain(self, **changes):
        return super().explain(**self._stand_ins | changes)

    def judge(self, results):
        names = ["q", "k", "v", *(name[1:] for name in self._optional)]
        dout, given = self.arguments["dout"], {n: self.arguments[n] for n in ("dlse", "out")}
        gradients = dict(zip(names, results, strict=True))
        self.apply_rule(check_gradients, gradients, dout, *self.qkv, **given, **self.options)

    def agree(self, a, b):
        if self.engine.name != "sm90" or self.arguments.get("deterministic") or not a[0].numel():
            return same_bits(a, b)
        # The order of dq's float32 sum may vary, which can tip its one rounding.
        rounding = torch.finfo(a[0].dtype).eps * a[0].abs().max()
        return same_bits(a[1:], b[1:]) and bool(((a[0] - b[0]).abs() <= rounding).all())


class Deterministic(Backward):
    def __init__(self, engine, q, k, v, **options):
        super().__init__(engine, q, k, v, **options | {"deterministic": True})


class Engine:
    """One engine with its own random numbers, which are the same for every engine."""

    def __init__(self, name, direction=Forward, *, seed=0):
        self.name, self.direction = name, direction
        self.device = torch.device("cpu" if name == "cpu" else "cuda")
        self.generator = torch.Generator().manual_seed(seed)

    def host_randn(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def randn(self, *shape, dtype=torch.bfloat16):
        return self.host_randn(*shape).to(dtype).to(self.device)

    def keep_mask(self, *shape):
        return (torch.rand(shape, generator=self.generator) < 0.6).to(self.device)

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

    def huge_buffer(self):
        """4.4 GB. On the CPU only the pages that are used take memory."""
        elements = 2**31 + 2**26
        if self.device.type == "cuda":
            return torch.empty(elements, dtype=torch.bfloat16, device=self.device)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
        return torch.frombuffer(mmap.mmap(-1, 2 * elements, flags=flags), dtype=torch.bfloat16)

    def call(self, q, k, v, **options):
        """A `Forward` or a `Backward`, as this engine is directed."""
        return self.direction(self, q, k, v, **options)

    def run(self, q, k, v, **options):
        return self.call(q, k, v, **options).run()

    def run_into(self, q, k, v, **options):
        return self.call(q, k, v, **options).run_into()

    def explain(self, q, k, v, **options):
        return self.call(q, k, v, **options).explain()

    def check(self, q, k, v, *, out=None, **options):
        return self.call(q, k, v, **options).check(**{} if out is None else {"out": out})
