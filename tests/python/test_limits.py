"""Each size limit of docs/support.md: the size at it is accepted, and the next refused at once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import torch

import instride
from support.harness import Engine, Operators, engines

ANY, GPU, SM90 = ("cpu", "sm80"), ("sm80", "sm90"), ("sm90",)


class Calls:
    """Each method gives a function and its arguments. Inputs are broadcast, so take no memory."""

    def __init__(self, device):
        self.device = device

    def x(self, *shape, dtype=torch.bfloat16):
        """Short rows are real, which sm90 needs."""
        row = shape[-1] if shape[-1] <= 1024 else 1
        return torch.zeros(row, dtype=dtype, device=self.device).expand(shape)

    def ints(self, *shape):
        return self.x(*shape, dtype=torch.int32)

    def floats(self, *shape):
        return self.x(*shape, dtype=torch.float32)

    def attention(self, batch=1, rows=1, keys=1, heads=1, d=8, dv=8, packed=False, back=False):
        outer = () if packed else (batch,)
        x = {"q": self.x(*outer, rows, heads, d), "k": self.x(*outer, keys, 1, d)}
        x |= {"v": self.x(*outer, keys, 1, dv)}
        if packed:
            x |= dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], self.ints(batch + 1))
        if not back:
            return instride.attention, x
        x |= dict.fromkeys(["out", "dout"], self.x(*outer, rows, heads, dv))
        return instride.attention_backward, x | {"lse": self.floats(*outer, heads, rows)}

    def biased(self, rows=1, columns=1, back=False):
        function, x = self.attention(packed=True, back=back)
        return function, x | {"bias": self.x(rows, columns)}

    def paged(self, pages=1, size=1, entries=1):
        cache = dict.fromkeys("kv", self.x(pages, size, 1, 8))
        x = {"q": self.x(1, 1, 1, 8), "page_table": self.ints(1, entries)}
        return instride.attention, x | cache

    def append(self, batch=1, rows=1, heads=1, d=1, dv=1, pages=1, size=1, paged=True):
        x = {"seqlens_k": self.ints(batch), "page_table": self.ints(batch, 1) if paged else None}
        for name, columns in [("k", d), ("v", dv)]:
            x[name] = self.x(batch, rows, heads, columns)
            shape = (pages, size, heads, columns)  # An output cannot be broadcast.
            x[f"{name}_cache"] = torch.empty(shape, dtype=torch.uint8, device=self.device)
        return instride.append_to_cache, x

    def merge(self, rows=1, heads=1, d=1, back=False):
        out, lse = self.x(rows, heads, d), self.floats(heads, rows)
        x = {"out_a": out, "lse_a": lse, "out_b": out, "lse_b": lse}
        if not back:
            return instride.merge_attention, x
        return instride.merge_attention_backward, x | {"dout": out, "out": out, "lse": lse}

    def matmul(self, m=1, k=1, n=1, **options):
        return instride.matmul, {"a": self.x(m, k), "b": self.x(k, n), **options}

    def grouped(self, groups=1, m=1, k=8, n=8, divides_k=False):
        w = self.x(k, n) if divides_k else self.x(groups, k, n)
        return instride.grouped_matmul, {"a": self.x(m, k), "w": w, "offsets": self.ints(groups)}

    def layer(self, function, groups=1, m=1, h=8, i=8, k=1, **options):
        """Any call of the MLP's family."""
        name = function.__name__
        x = {"x": self.x(m, h), "w1": self.x(groups, h, 2 * i), "w2": self.x(groups, i, h)}
        if name.startswith("moe"):
            x |= {"expert_ids": self.ints(m, k), "expert_weights": self.floats(m, k)}
        else:
            x["offsets"] = self.ints(groups)
        if name.endswith("backward"):
            x |= {"dout": self.x(m, h), "c": self.x(m * k, 2 * i)}
        for unused in {"grouped_glu": ["w2"], "grouped_glu_backward": ["x", "w1"]}.get(name, []):
            del x[unused]
        return function, x | options

    def quantize(self, *shape, groups=None):
        offsets = None if groups is None else self.ints(groups)
        return instride.quantize, {"x": self.x(*shape), "format": "mxfp8", "offsets": offsets}

    def dequantize(self, *shape):
        sizes = [shape, (*shape[:-1], -(-shape[-1] // 32))]
        x = instride.Quantized(*(self.x(*s, dtype=torch.uint8) for s in sizes), format="mxfp8")
        return instride.Quantized.dequantize, {"self": x}

    def sparse(self, rows=1, heads=1, keys=1, slots=1, back=False):
        q = self.x(rows, heads, 512)
        x = {"q": q, "kv": self.x(keys, 512), "indices": self.ints(rows, slots)}
        if not back:
            return instride.sparse_attention, x
        x |= {"dout": q, "out": q, "lse": self.floats(rows, heads)}
        return instride.sparse_attention_backward, x

    def scores(self, rows=1, heads=1, keys=1, back=False, count=None):
        k = self.x(keys, 128) if keys > 1024 else self.x(keys, 128).contiguous()
        x = {"q": self.x(rows, heads, 128), "k": k, "weights": self.floats(rows, heads)}
        if back:
            return instride.indexer_scores_backward, x | {"dscores": self.floats(rows, keys)}
        if count:
            return instride.indexer_topk, x | {"count": count}
        return instride.indexer_scores, x

    def topk(self, rows=1, keys=1, k=1):
        return instride.topk, {"scores": self.floats(rows, keys), "k": k}

    def loss(self, rows=1, heads=1, index_heads=1, keys=1, slots=None, back=False):
        x = {"index_q": self.x(rows, index_heads, 128), "index_k": self.x(keys, 128)}
        x |= {"weights": self.floats(rows, index_heads), "lse": self.floats(rows, heads)}
        x |= {"q": self.x(rows, heads, 512), "kv": self.x(keys, 512)}
        x["indices"] = None if slots is None else self.ints(rows, slots)
        if not back:
            return instride.indexer_loss, x
        return instride.indexer_loss_backward, x | {"dloss": self.floats(1)}


class Limit(NamedTuple):
    """The `size` of a call may be `most`. A refusal names the limit `stated`, or else that one."""

    call: Callable
    size: str | int  # An option of the call, or the place of an axis in `others["shape"]`.
    most: int
    others: dict
    stated: int | None = None
    engines: tuple = ANY

    def at(self, size, engine):
        others, shape = dict(self.others), list(self.others.get("shape", ()))
        others.pop("shape", None)
        if isinstance(self.size, int):
            shape[self.size] = size
        else:
            others[self.size] = size
        function, arguments = self.call(Calls(engine.device), *shape, **others)
        return function, arguments | {"engine": engine.name}

    def __str__(self):
        others = [f"{n}={getattr(x, '__name__', x)}" for n, x in self.others.items()]
        return "-".join([self.call.__name__, str(self.size), *others])


def attention_limits():
    for x in ({}, {"back": True}):
        for packed in ({}, {"packed": True}):
            yield Limit(Calls.attention, "rows", 2**29, x | packed)
            yield Limit(Calls.attention, "keys", 2**29, x | packed)
            yield Limit(Calls.attention, "batch", 2**29, x | packed, engines=("cpu",))
        yield from (Limit(Calls.biased, size, 2**29, x) for size in ("rows", "columns"))
        yield Limit(Calls.attention, "heads", 2**20, x)
        for size in ("d", "dv"):
            yield Limit(Calls.attention, size, 576 if size == "d" and not x else 512, x)
            yield Limit(Calls.attention, size, 256, x, engines=SM90)
        yield Limit(Calls.attention, "batch", 2**35 // 257, x, 2**35, GPU)
        yield Limit(Calls.attention, "rows", 2**25 - 256, x | {"heads": 2**10}, 2**35, GPU)
    yield Limit(Calls.attention, "keys", 2**25 - 256, {"heads": 2**10, "back": True}, 2**35, GPU)
    yield from (Limit(Calls.paged, size, 2**29, {}) for size in ("pages", "size"))


def cache_limits():
    yield from (Limit(Calls.append, size, 2**29, {}) for size in ("batch", "rows", "pages", "size"))
    yield Limit(Calls.append, "size", 2**29, {"paged": False})
    yield Limit(Calls.append, "rows", 2**28, {"batch": 4}, 2**30)
    yield from (Limit(Calls.append, size, 2**15, {"heads": 2**15}, 2**30) for size in ("d", "dv"))
    for x in ({}, {"back": True}):
        yield Limit(Calls.merge, "rows", 2**20, x | {"heads": 2**10}, 2**30)
        yield Limit(Calls.merge, "d", 2**30, x)


def product_limits():
    yield from (Limit(Calls.matmul, size, 2**30, {}) for size in "mkn")
    yield Limit(Calls.matmul, "m", 2**22, {"k": 2**22, "precision": "mxfp8"}, 2**30)
    yield Limit(Calls.matmul, "n", 2**22, {"k": 2**22, "precision": "mxfp8"}, 2**30)
    both_copied = {"m": 2**20, "n": 2**20, "precision": "mxfp8"}
    yield Limit(Calls.matmul, "k", 2**24 - 128, both_copied, 2**31 - 1, ("sm80",))
    long_rows = {"function": instride.grouped_mlp, "i": 2**25}
    yield Limit(Calls.layer, "m", 2**29 - 1, long_rows, 2**55, ("cpu",))
    no_choices = {"function": instride.moe, "h": 2**16, "k": 0}
    yield Limit(Calls.layer, "m", 2**20, no_choices, 2**30, ("sm80",))
    for x in ({}, {"divides_k": True}):
        yield Limit(Calls.grouped, "groups", 2**20, x)
        yield from (Limit(Calls.grouped, size, 2**30, x) for size in "mkn")
    yield Limit(Calls.grouped, "m", 64 * (2**20 - 2), {"n": 64 * 1023}, 2**30, ("sm80",))
    wide = {"m": 64 * 1023, "n": 64 * 1023, "divides_k": True}
    yield Limit(Calls.grouped, "groups", 2**10, wide, 2**30, ("sm80",))
    for name in ("grouped_glu", "grouped_mlp", "moe"):
        for function in (name, f"{name}_backward"):
            x = {"function": getattr(instride, function)}
            yield from (Limit(Calls.layer, size, 2**30, x) for size in "mh")
            yield Limit(Calls.layer, "i", 2**29, x, 2**30)
            yield Limit(Calls.layer, "groups", 2**20, x, engines=("cpu",) if name == "moe" else ANY)
            copied = x | {"m": 128 * (2**15 - 1), "precision": "mxfp8"}
            yield Limit(Calls.layer, "h", 2**22, copied, 2**30, ("cpu",))
            yield Limit(Calls.layer, "i", 2**21, copied, 2**30, ("cpu",))
            if name == "moe":
                yield Limit(Calls.layer, "m", 2**28, x | {"k": 4}, 2**30)
                yield Limit(Calls.layer, "groups", 8192, x, engines=GPU)


def format_limits():
    for call in (Calls.quantize, Calls.dequantize):
        yield Limit(call, 0, 2**20, {"shape": (1, 1, 1)})
        yield from (Limit(call, axis, 2**30, {"shape": (1, 1)}) for axis in (0, 1))
        yield Limit(call, 1, 2**17, {"shape": (2**20, 1, 1)}, 2**30)
    yield Limit(Calls.quantize, "groups", 2**20, {"shape": (1, 1)})
    yield Limit(Calls.quantize, 0, 2**17, {"shape": (1, 1), "groups": 2**20 - 1}, 2**30)


def sparse_limits():
    directed = [(c, x) for c in (Calls.sparse, Calls.scores, Calls.loss) for x in ({}, {"back": 1})]
    for call, x in [*directed, (Calls.scores, {"count": 1})]:
        yield from (Limit(call, size, 2**29, x) for size in ("rows", "keys"))
        for heads in ["heads"] + ["index_heads"] * (call is Calls.loss):
            yield Limit(call, heads, 2**15, x)
            yield Limit(call, "rows", 2**20, x | {heads: 2**10}, 2**30)
        columns = "slots" if call is not Calls.scores else "count" if "count" in x else "keys"
        if columns != "keys":
            yield Limit(call, columns, 2**29, x)
        yield Limit(call, columns, 2**16, x | {"rows": 2**20}, 2**30)
    yield from (Limit(Calls.topk, size, 2**29, {}) for size in ("rows", "keys", "k"))
    yield from (Limit(Calls.topk, size, 2**16, {"rows": 2**20}, 2**30) for size in ("keys", "k"))
    for x in ({"keys": 2}, {"keys": 2, "count": 1}):
        yield Limit(Calls.scores, "heads", 128, x, engines=SM90)


FAMILIES = [attention_limits, cache_limits, product_limits, format_limits, sparse_limits]
LIMITS = [
    pytest.param(limit, name, marks=param.marks, id=f"{name}-{limit}")
    for family in FAMILIES
    for limit in family()
    for name, param in zip(limit.engines, engines(*limit.engines), strict=True)
]


@pytest.mark.parametrize(("limit", "name"), LIMITS)
def test_a_limit_is_exact(limit, name, gives_memory_back):
    function, arguments = limit.at(limit.most, Engine(name))
    explanation = instride.explain(function, **arguments)
    assert explanation.engine == name and explanation.workspace_bytes <= 2**56

    message = rf"(limit is|at most) {limit.stated or limit.most}\b"
    if limit.call is Calls.dequantize:  # Such a `Quantized` cannot be made.
        with pytest.raises(instride.Unsupported, match=message):
            limit.at(limit.most + 1, Engine(name))
        return
    function, arguments = limit.at(limit.most + 1, Engine(name))
    with pytest.raises(instride.Unsupported, match=message):
        instride.explain(function, **arguments)
    with Operators() as operators, pytest.raises(instride.Unsupported, match=message):
        function(**arguments)
    assert operators.seen == []


def test_a_page_table_may_name_more_keys_than_a_sequence_can_have(any_layout_engine):
    engine = any_layout_engine
    function, arguments = Calls(engine.device).paged(size=2**29, entries=2**40)
    arguments |= {"v": engine.randn(8).expand_as(arguments["v"]), "seqlens_k": engine.ints([1])}
    assert torch.equal(function(**arguments, engine=engine.name)[0, 0, 0], arguments["v"][0, 0, 0])


def test_a_preferred_row_stride_has_the_limit_of_a_product():
    assert instride.preferred_row_stride(torch.zeros(1), 2**30) == 2**30
    with pytest.raises(instride.Unsupported, match=f"limit is {2**30}"):
        instride.preferred_row_stride(torch.zeros(1), 2**30 + 1)


def test_a_tensor_may_span_2_to_the_56_bytes():
    def explain(span):
        far = np.lib.stride_tricks.as_strided(np.zeros(1, np.float32), (2, 1), (span - 4, 4))
        return instride.explain(instride.matmul, far, np.zeros((1, 1), np.float32))

    assert explain(2**56).engine == "cpu"
    with pytest.raises(ValueError, match=f"may span at most {2**56} bytes"):
        explain(2**56 + 4)
