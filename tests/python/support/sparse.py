"""Makes calls of the sparse family for an engine, lays them out in memory, and judges them."""

import copy
import math

import torch

import instride
from instride._frameworks.torch.direct import FRAMEWORK
from instride._operation import pack
from instride._reference import check_sparse, check_topk
from instride._reference.sparse import reached_keys, valid_slots
from support.harness import GUARD, NAN, embed, guards_hold, same_bits

INT32_MAX = 2**31 - 1
E4M3_NAN = 0x7F
UNALIGNED = {"align": 1, "pad": 1, "shift": 1}
STRIDED = {"align": 1, "step": 2}
# sm90 needs aligned rows in these, where it has kernels of its own.
ALIGNED = ["q", "kv", "k", "dout"]

_UNWRITTEN = -7  # In an output of indices.


def many_rows(engine):
    """On a GPU, enough that each block of a persistent grid takes several."""
    if engine.name == "cpu":
        return 24
    return 2 * torch.cuda.get_device_properties(engine.device).multi_processor_count + 29


def randint(engine, low, high, *shape):
    """On the host."""
    return torch.randint(low, high, shape, generator=engine.generator)


def _poison_for(x):
    """An integer in padding is a valid index and a valid length."""
    return E4M3_NAN if x.dtype == torch.uint8 else NAN if x.is_floating_point() else 1


class Call:
    """One call with the methods of `harness.Forward`. Its results are in the order of `outputs`.

    `arguments` come from the host. Every tensor gets aligned rows, so every engine serves it, and
    NaN around it. With `guard=0` nothing surrounds a tensor, so a sanitizer sees its ends.
    """

    def __init__(self, engine, function, arguments, outputs, guard=256):
        self.engine, self.function, self.outputs, self.guard = engine, function, outputs, guard
        self.name, self.layouts = function.__name__, {}
        self.arguments = {
            name: self._place(name, x) if torch.is_tensor(x) else x
            for name, x in arguments.items()
            if x is not None
        }

    def _place(self, name, x, fill=None):
        layout = {"align": 16 if x.dim() > 1 and x.shape[-1] % 128 in (0, 64) else 1}
        layout |= self.layouts.get(name, {})
        fill = _poison_for(x) if fill is None else fill
        return embed(x.to(self.engine.device), fill=fill, guard=self.guard, **layout)

    def changed(self, **arguments):
        """A copy that has these arguments, as they are."""
        other = copy.copy(self)
        other.arguments = {n: x for n, x in (self.arguments | arguments).items() if x is not None}
        return other

    def laid_out(self, **layouts):
        """A copy with these inputs and outputs in other layouts, given as options of `embed`."""
        other = self.changed()
        other.layouts = self.layouts | layouts
        for name in layouts.keys() & self.tensors().keys():
            other.arguments[name] = other._place(name, self.arguments[name])
        return other

    def tensors(self):
        return {name: x for name, x in self.arguments.items() if torch.is_tensor(x)}

    def ranks(self):
        """Of every input and output."""
        shapes = {n: x.shape for n, x in self.tensors().items()}
        return {n: len(s) for n, s in (shapes | {n: o[0] for n, o in self.outputs.items()}).items()}

    def poison(self, value=NAN):
        """Fills the keys that no valid slot names, and the dscores outside the ranges."""
        unused = ~reached_keys(self.arguments)
        for name in ("kv", "k", "index_k", "k_scales"):
            if torch.is_tensor(x := self.arguments.get(name)):
                fill = E4M3_NAN if x.dtype == torch.uint8 else value
                x.masked_fill_(unused[:, None] if x.dim() == 2 else unused, fill)
        if "dscores" in self.arguments:
            self.arguments["dscores"].masked_fill_(~valid_slots(self.arguments)[1], value)
        return self

    def blank_outputs(self):
        blanks = {}
        for name, (shape, dtype) in self.outputs.items():
            blank = NAN if dtype.is_floating_point else _UNWRITTEN
            x = torch.full(shape, blank, dtype=dtype, device=self.engine.device)
            blanks[name] = self._place(name, x, GUARD)
        return blanks

    def _all(self, changes):
        extra = {"return_lse": True} if self.function is instride.sparse_attention else {}
        return self.arguments | extra | {"engine": self.engine.name} | changes

    def _tuple(self, results):
        return (results,) if torch.is_tensor(results) else results[: len(self.outputs)]

    def run(self, **changes):
        return self._tuple(self.function(**self._all(changes)))

    def run_into(self, *, workspace=None, **changes):
        """As `run`, but takes every output and a float32 `workspace`, as the C++ API does."""
        operation, tensors, options = pack(self.function, self._all(changes))
        return self._tuple(operation.core.run_in(FRAMEWORK, tensors, options, workspace))

    def explain(self, **changes):
        return instride.explain(self.function, **self._all(changes))

    def judge(self, results):
        """Small calls are judged on the CPU, where parallel workers do not wait for one another."""
        names = ["loss"] if self.function is instride.indexer_loss else self.outputs
        results, arguments = dict(zip(names, results, strict=True)), dict(self.arguments)
        if self.function is instride.indexer_topk:
            indexer = {name: x for name, x in arguments.items() if name != "count"}
            arguments["scores"] = instride.indexer_scores(**indexer, engine=self.engine.name)
        if not self.guard or self._size() <= 1 << 23:
            results = {name: x.cpu() for name, x in results.items()}
            arguments = {n: x.cpu() if torch.is_tensor(x) else x for n, x in arguments.items()}
        if "values" not in results:
            check_sparse(results, self.name, arguments)
            return
        count, ends = self.outputs["values"][0][1], arguments.get("lengths", arguments.get("ends"))
        check_topk(*results.values(), arguments["scores"], count, arguments.get("starts"), ends)

    def _size(self):
        """About the number of multiplications in the reference."""
        x = self.arguments
        if self.function is instride.topk:
            return 256 * x["scores"].numel()
        slots = x["indices"].shape[1] if "indices" in x else len(x.get("kv", x.get("k")))
        return len(x["q"]) * (x["q"].shape[1] + 16) * slots * x["q"].shape[2]

    def check(self, **changes):
        """Runs the call, applies the accuracy rule and returns the results."""
        outputs = self.blank_outputs()
        results = self.run_into(**outputs | changes)
        self.judge(results)
        assert not self.guard or guards_hold(outputs)
        return results

    def agree(self, a, b):
        """Whether two runs' results are as alike as is promised."""
        exact = self.engine.name == "cpu" or self.arguments.get("deterministic")
        for name, x, y in zip(self.outputs, a, b, strict=True):
            if exact or name not in ("dkv", "dk") or not x.numel():
                if not same_bits(x, y):
                    return False
            # The order of the float32 sum may vary, which can tip its one rounding.
            elif not ((x - y).abs() <= torch.finfo(x.dtype).eps * x.abs().max()).all():
                return False
        return True

    def backward(self, upstream=None, **options):
        """The call that takes this one's gradients, from a random gradient by default."""
        x, (shape, dtype) = dict(self.arguments), self.outputs["out"]
        if upstream is None:
            upstream = self.engine.host_randn(*shape).to(dtype)
        if self.function is instride.sparse_attention:
            x["out"], x["lse"] = self.run_into(**self.blank_outputs())
            name, primals = "dout", {"dq": "q", "dkv": "kv", "dsinks": "sinks"}
        elif self.function is instride.indexer_scores:
            name, primals = "dscores", {"dq": "q", "dk": "k", "dweights": "weights"}
        else:
            name, primals = "dloss", {"dq": "index_q", "dk": "index_k", "dweights": "weights"}
        outputs = {d: (x[n].shape, x[n].dtype) for d, n in primals.items() if n in x}
        function = getattr(instride, f"{self.name}_backward")
        call = Call(self.engine, function, {name: upstream, **options}, outputs, self.guard)
        call.arguments |= x
        call.layouts = self.layouts
        return call.poison() if name == "dscores" else call

    def check_both_ways(self, **options):
        return *self.check(), *self.backward(**options).check()


def _integers(x, dtype):
    return None if x is None else torch.as_tensor(x).to(dtype)


def mixed_lengths(engine, rows, most):
    """Anything up to `most`, with empty and full rows alone and in runs."""
    return randint(engine, -most // 3, most + most // 3 + 2, rows).clamp(0, most)


def slots(engine, rows, count, keys, invalid=0.1):
    """Random indices, with duplicates. The share `invalid` is negative or past the end."""
    indices = randint(engine, 0, max(keys, 1), rows, count)
    wrong = torch.tensor([-1, -1, -2, keys, keys + 1, INT32_MAX, -INT32_MAX - 1])
    others = wrong[randint(engine, 0, len(wrong), rows, count)]
    return indices.where(randint(engine, 0, 1000, rows, count) >= 1000 * invalid, others)


def attention(
    engine, rows, heads, count, *, keys=300, d=576, dtype=torch.bfloat16, integers=torch.int32,
    q=None, kv=None, indices=None, lengths=None, sinks=None, guard=256, **options,
):  # fmt: skip
    """`lengths` may be "mixed", and `sinks` a type. Keys that no row names hold NaN."""
    if isinstance(lengths, str):
        lengths = mixed_lengths(engine, rows, count)
    if isinstance(sinks, torch.dtype):
        sinks = (2 * engine.host_randn(heads) + math.log(count + 1)).to(sinks)
    arguments = {
        "q": (engine.host_randn(rows, heads, d) if q is None else q).to(dtype),
        "kv": (engine.host_randn(keys, d) if kv is None else kv).to(dtype),
        "indices": _integers(
            slots(engine, rows, count, keys) if indices is None else indices, integers
        ),
        "lengths": _integers(lengths, integers),
        "sinks": sinks,
    }
    outputs = {"out": ((rows, heads, 512), dtype), "lse": ((rows, heads), torch.float32)}
    return Call(engine, instride.sparse_attention, arguments | options, outputs, guard).poison()


def ranges(engine, kind, rows, keys):
    """`starts` and `ends` on the host."""
    if kind == "all":
        return None, None
    ends = (torch.arange(keys - rows, keys) + 1).clamp(min=0)
    if kind == "causal":
        return None, ends
    if kind == "packed":
        cuts = torch.cat([torch.tensor([0]), randint(engine, 0, keys + 1, 3)]).sort().values
        ends = torch.linspace(1, keys, rows).long()
        return cuts[(torch.searchsorted(cuts, ends) - 1).clamp(min=0)], ends
    starts, ends = (randint(engine, -keys // 4, keys + keys // 4 + 1, rows) for _ in "se")
    if kind == "corrupt":
        starts[::5], ends[::3] = -INT32_MAX - 1, INT32_MAX
        starts[1::7], ends[2::7] = INT32_MAX, -INT32_MAX - 1
        return starts, ends
    assert kind == "scattered"
    return starts.minimum(ends).clamp(0, keys), starts.maximum(ends).clamp(0, keys)


def indexer(
    engine, rows, heads, keys, kind="all", *, dtype=torch.bfloat16, e4m3=False, whole=False,
    scales=("q_scales", "k_scales"), side=torch.float32, integers=torch.int32, scale=None,
):  # fmt: skip
    """An indexer's arguments. With `whole`, every sum is of small whole numbers and so exact."""

    def draw(*shape):
        return randint(engine, -2, 3, *shape).float() if whole else engine.host_randn(*shape)

    q, k = draw(rows, heads, 128), draw(keys, 128)
    x = {"q": q.to(dtype), "k": k.to(dtype), "weights": draw(rows, heads).to(side)}
    if e4m3:
        x |= {n: t.to(torch.float8_e4m3fn).view(torch.uint8) for n, t in [("q", q), ("k", k)]}
        shapes = {"q_scales": (rows, heads), "k_scales": (keys,)}
        x |= {name: draw(*shapes[name]).abs() for name in scales}
    starts, ends = ranges(engine, kind, rows, keys) if isinstance(kind, str) else kind
    x |= {"starts": _integers(starts, integers), "ends": _integers(ends, integers)}
    usual = 0.25 if whole else (128 * max(heads, 1)) ** -0.5
    return x | {"scale": usual if scale is None else scale}


def scores(engine, rows, heads, keys, kind="all", *, guard=256, **options):
    arguments = indexer(engine, rows, heads, keys, kind, **options)
    outputs = {"out": ((rows, keys), torch.float32)}
    return Call(engine, instride.indexer_scores, arguments, outputs, guard).poison()


def _top(rows, count, dtype):
    return {"values": ((rows, count), dtype), "indices": ((rows, count), torch.int32)}


def topk(engine, x, count, lengths=None, *, integers=torch.int32, guard=256):
    arguments = {"scores": x, "k": count, "lengths": _integers(lengths, integers)}
    return Call(engine, instride.topk, arguments, _top(len(x), count, x.dtype), guard)


def indexer_topk(engine, rows, heads, keys, count, kind="all", *, guard=256, **options):
    arguments = indexer(engine, rows, heads, keys, kind, **options) | {"count": count}
    outputs = _top(rows, count, torch.float32)
    return Call(engine, instride.indexer_topk, arguments, outputs, guard).poison()


def loss(
    engine, rows, heads, index_heads, count, kind="all", *, keys=200, d=576, dtype=torch.bfloat16,
    integers=torch.int32, indices=None, lengths=None, attention_scale=None, guard=256, **options,
):  # fmt: skip
    """Dense over ranges of `kind` if `count` is None. `lse` comes from the engine's attention."""
    x = indexer(engine, rows, index_heads, keys, kind, dtype=dtype, integers=integers, **options)
    if count is None:
        index, valid = valid_slots(x)
        indices = index.where(valid, -1)
    attending = attention(
        engine, rows, heads, keys if count is None else count, keys=keys, d=d, dtype=dtype,
        integers=integers, indices=indices, lengths=lengths, scale=attention_scale, guard=guard,
    )  # fmt: skip
    x |= {"index_q": x.pop("q"), "index_k": x.pop("k"), "attention_scale": attention_scale}
    x["lse"] = attending.run()[1]
    call = Call(engine, instride.indexer_loss, x, {"out": ((), torch.float32)}, guard)
    shared = ["q", "kv"] + ["indices", "lengths"] * (count is not None)
    return call.changed(**{name: attending.arguments.get(name) for name in shared}).poison()


# One modest call of each kind, with every optional tensor. They take an engine and `rows`.
FORMS = {
    "attention": lambda e, rows=9: attention(
        e, rows, 17, 70, keys=400, lengths="mixed", sinks=torch.float32
    ),
    "attention_backward": lambda e, rows=9: FORMS["attention"](e, rows).backward(),
    "attention_deterministic": lambda e, rows=9: FORMS["attention"](e, rows).backward(
        deterministic=True
    ),
    "scores": lambda e, rows=9: scores(e, rows, 24, 150, "scattered"),
    "scores_e4m3": lambda e, rows=9: scores(e, rows, 24, 150, "scattered", e4m3=True),
    "scores_backward": lambda e, rows=9: FORMS["scores"](e, rows).backward(),
    "scores_deterministic": lambda e, rows=9: FORMS["scores"](e, rows).backward(deterministic=True),
    "topk": lambda e, rows=9: topk(e, e.host_randn(rows, 700), 70, mixed_lengths(e, rows, 700)),
    "indexer_topk": lambda e, rows=9: indexer_topk(e, rows, 8, 150, 40, "scattered"),
    "loss": lambda e, rows=9: loss(e, rows, 5, 8, 70, keys=400, lengths="mixed"),
    "loss_backward": lambda e, rows=9: FORMS["loss"](e, rows).backward(),
    "dense_loss": lambda e, rows=9: loss(e, rows, 5, 8, None, "scattered", keys=150),
    "dense_loss_deterministic": lambda e, rows=9: FORMS["dense_loss"](e, rows).backward(
        deterministic=True
    ),
}
