"""Draws a call of any operation from the random tests, ready to run between guard bands."""

import random

import torch

from attention import test_random
from gemm import test_precision_random
from gemm import test_random as test_products_random
from instride._reference.formats import COLUMNS, ROWS
from quant import test_random as test_quant_random
from serving import test_random as test_serving_random
from sparse import test_random as test_sparse_random
from support.draws import Strain, describe, random_layout
from support.formats import DTYPES, GGUF, Dequantize
from support.harness import (
    GUARD,
    NAN,
    Backward,
    Engine,
    Forward,
    embed,
    same_bits,
    surroundings_hold,
)
from support.observers import INT32_MAX, guarded_workspace
from support.precision import format_of, gguf_values
from support.sequences import Side
from support.serving import NAN_CODE, Merge, MergeBackward, poison_of

_MARGIN = 1 << 15  # Elements that are added to each guard band.
_GARBAGE = [-1, 0x7FC07FC0, 0x7E007E00, INT32_MAX, -INT32_MAX - 1, 3, 0]
_CACHE_INTEGERS = ["page_table", "seqlens_k", "seqlens_q", "cu_seqlens_q", "cu_seqlens_k"]


def _widened(view, fill=GUARD):
    """The same layout and contents, between wider guard bands."""
    buffer = torch.nn.functional.pad(view._base, (_MARGIN, _MARGIN), value=fill)
    return buffer.as_strided(view.shape, view.stride(), view.storage_offset() + _MARGIN)


class Case:
    """`run` only queues the call. Its values are judged if the contract has them `specified`."""

    STARTS_FINITE = True

    def __init__(self, call, outputs=None, *, variant="", specified=True, choices=None):
        self.call, self.specified, self._choices = call, specified, choices or {}
        self.name = f"{call.function.__name__} {variant}".strip()
        outputs = call.blank_outputs() if outputs is None else outputs
        self.outputs = {name: _widened(x) for name, x in outputs.items()}

    def prepare(self, rng, watch_inputs):
        public = {name: x for name, x in self.outputs.items() if name != "lse"}
        self.workspace = _widened(guarded_workspace(self.call, rng.choice(_GARBAGE), **public))
        self._inputs = self._input_bytes() if watch_inputs else None
        if watch_inputs and self.STARTS_FINITE:  # A NaN that is due must not be there already.
            for x in self.outputs.values():
                x.nan_to_num_(GUARD)

    def run(self):
        self.results = self.call.run_into(workspace=self.workspace, **self.outputs)

    def verify(self):
        for name, x in (self.outputs | {"the workspace": self.workspace}).items():
            assert surroundings_hold(x, GUARD), f"a stray write around {name}"
        assert self._inputs is None or torch.equal(self._inputs, self._input_bytes()), (
            "a stray write in or around an input"
        )
        if self.specified:
            self.judge()

    def judge(self):
        self.call.judge(self.results)

    def describe(self):
        return describe(self._choices | self.call.arguments | self.outputs)

    def _input_bytes(self):
        inputs = [x for x in self.call.arguments.values() if torch.is_tensor(x)]
        storages = [x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage()) for x in inputs]
        return torch.cat(storages)


class _Product(Case):
    STARTS_FINITE = False  # The end of c is seen to be spared by its NaN.

    def judge(self):
        super().judge()
        assert self.call.spares_end_of_c(self.results), "a stray write in the end of c"


class _Append(Case):
    """It has no workspace, and writes into caches that have NaN around them."""

    def __init__(self, call, specified):
        self.call, self.specified, self.name = call, specified, "append_to_cache"
        self.outputs, self._choices = {}, {}
        self._caches = {}
        for name in ("k_cache", "v_cache"):
            x = call.arguments[name]
            self._caches[name] = call.arguments[name] = _widened(x, poison_of(x))

    def prepare(self, rng, watch_inputs):
        self._expected = self.call.expected() if self.specified else None

    def run(self):
        self.call.run()

    def verify(self):
        for name, x in self._caches.items():
            assert surroundings_hold(x, poison_of(x)), f"a stray write around {name}"
        assert not self.specified or same_bits(self.call.buffers(), self._expected), (
            "the caches hold wrong values"
        )


def _poison_gaps(x, offsets, lengths):
    """Fills the rows of no sequence with NaN, unless they are broadcast from others."""
    if 0 in x.stride() or (offsets is None and lengths is None):
        return
    unused = torch.ones(x.shape[:-2], dtype=torch.bool)
    for index, rows in enumerate(Side.of(x, offsets, lengths).used):
        (unused if x.dim() == 3 else unused[index])[rows.start : rows.stop] = False
    x.masked_fill_(unused.to(x.device)[..., None, None], NAN)


def _attention(engine, rng, strain, direction=Forward):
    drawn = test_random.Case(engine.name, direction, rng.getrandbits(48), strain)
    (q, k, v), get = drawn.inputs, drawn.options.get
    for x, side in [(q, "q"), (k, "k"), (v, "k")]:
        _poison_gaps(x, get(f"cu_seqlens_{side}"), get(f"seqlens_{side}"))
    return Case(drawn.call, drawn.outputs)


def _attention_backward(engine, rng, strain):
    return _attention(engine, rng, strain, Backward)


def _corrupt_cache_integers(call, rng, strain):
    for name in rng.sample(_CACHE_INTEGERS, len(_CACHE_INTEGERS)):
        strain.corrupt(call.arguments.get(name))


def _serving(engine, rng, strain):
    call, outputs = test_serving_random.draw_attention(engine, rng, rng.getrandbits(48), strain)
    _, k, _ = call.qkv
    if strain.corrupts:
        for x in call.qkv:  # Any row may now be used.
            x.masked_fill_(x == NAN_CODE if x.dtype == torch.uint8 else x.isnan(), 1)
        _corrupt_cache_integers(call, rng, strain)
    words = ["pages"] * ("page_table" in call.arguments) + ["E4M3"] * (k.dtype == torch.uint8)
    return Case(call, outputs, variant=" ".join(words))


def _append(engine, rng, strain):
    call = test_serving_random.draw_append(engine, rng, strain)
    x, shared = call.arguments, False
    if strain.corrupts:
        _corrupt_cache_integers(call, rng, strain)
        entries = x["page_table"].flatten().tolist() if "page_table" in x else []
        pages = [page for page in entries if 0 <= page < x["k_cache"].shape[0]]
        shared = len(set(pages)) < len(pages) or any(
            Side.of(x["k"], x.get("cu_seqlens_q"), None).falls
        )
    return _Append(call, not shared)


def _merge(engine, rng, strain):
    form = rng.choice([Merge, MergeBackward])
    call = form(engine, *test_serving_random.draw_parts(engine, rng, strain))
    outputs = {
        name: embed(x, fill=GUARD, **random_layout(rng, x.dim(), rng.random() < 0.6))
        for name, x in call.blank_outputs().items()
    }
    return Case(call, outputs)


def _product(engine, rng, strain):
    call = test_products_random.draw_call(engine, rng, strain)
    return _Product(call, choices={"form": call.form})


def _scaled_product(engine, rng, strain):
    call, choices = test_precision_random.draw_call(engine, rng, strain)
    factors = [name for name in call.operands if name in choices]
    has_gguf = any(format_of(choices[name]) in GGUF for name in factors)
    variant = "GGUF" if has_gguf else "quantised" if factors else "precision"
    kinds = {f"kind of {name}": choices.pop(name) for name in factors}
    return _Product(call, variant=variant, choices=choices | kinds)


def _quantiser(engine, rng, strain):
    call = test_quant_random.draw(engine, rng.getrandbits(48), strain)
    return Case(call if rng.random() < 0.6 else call.inverse(), choices=call.options)


def _gguf(engine, rng, strain):
    format, axis = rng.choice(list(GGUF)), rng.choice([ROWS, COLUMNS])
    rows, blocks = rng.randint(1, 200) + 64 * strain.tiles, 1 if strain.tiles else rng.randint(1, 4)
    shape = [rng.randint(1, 2), rows, blocks * GGUF[format][1]][rng.randint(0, 1) :]
    data = torch.randint(256, shape, dtype=torch.uint8, generator=engine.generator)
    data, values = (x.mT if axis == COLUMNS else x for x in (data, gguf_values(data, format)))
    layouts = {n: random_layout(rng, len(shape), rng.random() < 0.6) for n in ("data", "out")}
    options = {"dtype": rng.choice(DTYPES), "expected": values, "layouts": layouts}
    call = Dequantize(engine, {"data": data}, format, axis, **options)
    return Case(call, variant="GGUF", choices=call.options)


def _sparse(engine, rng, strain):
    return Case(test_sparse_random.draw_call(engine, rng, strain))


_SHARES = {
    _attention: 12,
    _attention_backward: 10,
    _serving: 10,
    _append: 5,
    _merge: 4,
    _product: 18,
    _scaled_product: 14,
    _quantiser: 7,
    _gguf: 2,
    _sparse: 18,
}


def draw(engine_name, seed, *, tiles=0, corrupt=False):
    """With `corrupt`, draws until a call has integers on the device."""
    rng = random.Random(seed)
    families = [f for f in _SHARES if not (corrupt and f in (_merge, _gguf))]
    (family,) = rng.choices(families, [_SHARES[f] for f in families])
    while True:
        strain = Strain(tiles, rng if corrupt else None)
        case = family(Engine(engine_name, seed=rng.getrandbits(48)), rng, strain)
        if strain.corrupted or not corrupt:
            case.prepare(rng, watch_inputs=corrupt)
            return case
