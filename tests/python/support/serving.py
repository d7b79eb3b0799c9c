"""Stores sequences in caches of every form, and wraps the calls of serving."""

from typing import NamedTuple

import torch
from torch.utils._pytree import tree_map_only

import instride
from instride._reference import cache
from instride._reference.merge import check_merge
from support.harness import INF, NAN, Forward, blank_like, embed, lse_shape, same_bits
from support.reference import append_to_cache, check_attention, check_merge_gradients

NAN_CODE = 0x7F
# Options of `embed`. Sixteen elements are a multiple of 16 bytes in every type.
ALIGNED = {"token-major": {"align": 16}, "head-major": {"align": 16, "order": [0, 2, 1, 3]}}
UNALIGNED = {
    "shifted": {"pad": 1, "shift": 1},
    "column-major": {"order": [0, 2, 3, 1]},
    "every other": {"step": 2},
}
LAYOUTS = ALIGNED | UNALIGNED

# The queries and the keys of each sequence.
MIXES = {
    "decode": [(1, 300), (1, 1), (1, 0), (0, 40), (1, 129), (1, 64)],
    "speculative": [(4, 300), (2, 2), (5, 3), (0, 0), (3, 131)],
    "prefill": [(140, 330), (0, 9), (75, 75)],
    "mixed": [(1, 260), (131, 200), (0, 17), (4, 65), (80, 0), (1, 0), (20, 20)],
}


def on_host(x):
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, x)


def poison_of(x):
    return NAN_CODE if x.dtype == torch.uint8 else NAN


def lay_out(engine, x, layout):
    """A copy on the device, with NaN around it. `layout` is a name, or options of `embed`."""
    options = LAYOUTS[layout] if isinstance(layout, str) else layout
    return embed(x.to(engine.device), fill=poison_of(x), **options)


def scales(engine, kv_heads, kind):
    """Options for an E4M3 cache with "no", "one" or "each" head's scale. None is a power of 2."""
    if kind in (None, "no"):
        return {}
    count = kv_heads if kind == "each" else 1
    return {
        name: engine.floats([first + step * head for head in range(count)])
        for name, first, step in (("k_scale", 0.3, 0.11), ("v_scale", 1.7, -0.45))
    }


class Sequence(NamedTuple):
    """(rows, heads, columns) each, on the host."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor


def draw(engine, lengths, heads=4, kv_heads=2, d=64, dv=None, dtype=torch.bfloat16, e4m3=None):
    def stored(*shape):
        x = engine.host_randn(*shape)
        return cache.encode(2 * x, None) if e4m3 else x.to(dtype)

    return [
        Sequence(
            engine.host_randn(queries, heads, d).to(dtype),
            stored(keys, kv_heads, d),
            stored(keys, kv_heads, dv or d),
        )
        for queries, keys in lengths
    ]


def _padded(x, rows):
    return torch.cat([x, x.new_full((rows - len(x), *x.shape[1:]), poison_of(x))])


def _seen_keys(sequence, causal=False, window=(None, None), align="bottom_right", **_):
    """Those in some query's window."""
    queries, keys = len(sequence.q), len(sequence.k)
    diagonal = 0 if align == "top_left" else keys - queries
    left, right = window[0], 0 if causal else window[1]
    first = 0 if left is None else max(diagonal - left, 0)
    end = keys if right is None else min(diagonal + queries + right, keys)
    return torch.arange(first, max(first, end) if queries else first)


def _pages(engine, sequences, page_size, spare, options):
    """k, v and the table. Only what a query sees is stored. All else is NaN, or leads to NaN."""
    seen = [_seen_keys(s, **options) for s in sequences]
    entries = [(keys // page_size).unique() for keys in seen]
    used = sum(map(len, entries))
    free = 1 + torch.randperm(used + 2, generator=engine.generator)
    count, width = used + 4, max(-(-len(s.k) // page_size) for s in sequences) + spare
    garbage = torch.tensor([-1, 2**31 - 1, free[-1], -(2**31), count])
    table = garbage[torch.randint(5, (len(sequences), width), generator=engine.generator)]
    k, v = (x.new_full((count, page_size, *x.shape[1:]), poison_of(x)) for x in sequences[0][1:])
    for row, s, keys, wanted in zip(table, sequences, seen, entries, strict=True):
        row[wanted], free = free[: len(wanted)], free[len(wanted) :]
        place = row[keys // page_size], keys % page_size
        k[place], v[place] = s.k[keys], s.v[keys]
    return k, v, table


class Served(Forward):
    """Attention on `sequences`, with NaN in all that it should not use.

    `page_size` is None for no pages. `gap` unused rows follow each packed sequence, or the longest
    dense one. The table has `spare` more columns than it needs. With `mla`, v is a view of k.
    """

    def __init__(
        self,
        engine,
        sequences,
        *,
        page_size=16,
        packed=True,
        layout="token-major",
        index=torch.int32,
        gap=0,
        spare=1,
        mla=False,
        **options,
    ):
        def side(name, tensors):
            lengths = [len(x) for x in tensors]
            if gap or (not packed and len(set(lengths)) > 1):
                options[f"seqlens_{name}"] = engine.ints(lengths, index)
            if not packed:
                return torch.stack([_padded(x, max(lengths) + gap) for x in tensors])
            options[f"cu_seqlens_{name}"] = engine.offsets([n + gap for n in lengths], index)
            return torch.cat([_padded(x, len(x) + gap) for x in tensors])

        if mla:
            sequences = [s._replace(v=s.k[..., : s.v.shape[-1]]) for s in sequences]
        self.sequences, self.packed, self.gap = sequences, packed, gap
        self._of_one_sequence = on_host(dict(options))
        q = embed(side("q", [s.q for s in sequences]).to(engine.device), align=8)
        if page_size is None:
            k, v = side("k", [s.k for s in sequences]), side("k", [s.v for s in sequences])
        else:
            k, v, table = _pages(engine, sequences, page_size, spare, options)
            options["page_table"] = table.to(index).to(engine.device)
            options["seqlens_k"] = engine.ints([len(s.k) for s in sequences], index)
        k, v = (lay_out(engine, x[(None,) * (4 - x.dim())], layout) for x in (k, v))
        if page_size is None and packed:
            k, v = k[0], v[0]
        super().__init__(engine, q, k, k[..., : v.shape[-1]] if mla else v, **options)

    def apply_rule(self, check, *arguments, **options):
        check(*on_host(arguments), **on_host(options))

    def part(self, results, index):
        """One sequence's (Sq, H, D) of out, and (H, Sq) of lse."""
        (out, lse), count = results, len(self.sequences[index].q)
        if not self.packed:
            return out[index, :count], lse[index, :, :count]
        first = sum(len(s.q) + self.gap for s in self.sequences[:index])
        return out[first : first + count], lse[:, first : first + count]

    def check_each(self):
        """Judges each sequence alone, as a short one's large outputs would excuse a long one."""
        results = on_host(self.run_into(**self.blank_outputs()))
        for index, sequence in enumerate(self.sequences):
            tensors = (x[None] for x in (*self.part(results, index), *sequence))
            check_attention(*tensors, **self._of_one_sequence)
        return results


def served(engine, lengths, *, e4m3=None, **options):
    """Takes the options of `draw` and of `Served`. `e4m3` is a kind of `scales`."""
    sizes = {n: options.pop(n) for n in ("heads", "kv_heads", "d", "dv", "dtype") if n in options}
    sequences = draw(engine, lengths, e4m3=e4m3, **sizes)
    options |= scales(engine, sequences[0].k.shape[1], e4m3)
    return Served(engine, sequences, **{"causal": True} | options)


class Append:
    """Appends the `(new rows, length with them)` of each sequence to caches of random values."""

    def __init__(
        self,
        engine,
        lengths,
        *,
        page_size=16,
        packed=True,
        layout="token-major",
        new_layout="token-major",
        index=torch.int32,
        gap=0,
        kv_heads=2,
        d=64,
        dv=None,
        dtype=torch.bfloat16,
        e4m3=None,
    ):
        counts, ends = zip(*lengths, strict=True)
        batch, room = len(lengths), max(ends) + 2
        self.engine = engine
        self.arguments = {"seqlens_k": engine.ints(ends, index), **scales(engine, kv_heads, e4m3)}
        rows, slots = (batch, max(counts) + gap), (batch, room)
        if packed:
            self.arguments["cu_seqlens_q"] = engine.offsets([n + gap for n in counts], index)
            rows = (1, sum(counts) + gap * (batch + 1))
        if gap or (not packed and len(set(counts)) > 1):
            self.arguments["seqlens_q"] = engine.ints(counts, index)
        if page_size is not None:
            width = -(-room // page_size)
            slots = (batch * width + 2, page_size)
            table = torch.randperm(slots[0], generator=engine.generator)[2:].view(batch, width)
            self.arguments["page_table"] = table.to(index).to(engine.device)
        for name, size in (("k", d), ("v", dv or d)):
            new = lay_out(engine, engine.host_randn(*rows, kv_heads, size).to(dtype), new_layout)
            old = engine.host_randn(*slots, kv_heads, size)
            old = cache.encode(old, None) if e4m3 else old.to(dtype)
            self.arguments[name] = new[0] if packed else new
            self.arguments[f"{name}_cache"] = lay_out(engine, old, layout)

    def run(self, **changes):
        return instride.append_to_cache(**self.arguments | {"engine": self.engine.name} | changes)

    def explain(self, **changes):
        arguments = self.arguments | {"engine": self.engine.name} | changes
        return instride.explain(instride.append_to_cache, **arguments)

    def buffers(self):
        """Host copies of the caches with all that surrounds them."""
        return tuple(self.arguments[f"{x}_cache"]._base.to("cpu", copy=True) for x in "kv")

    def expected(self):
        """What `buffers` should give after the next run."""
        buffers, arguments = self.buffers(), on_host(self.arguments)
        for name, buffer in zip(["k_cache", "v_cache"], buffers, strict=True):
            x = self.arguments[name]
            arguments[name] = buffer.as_strided(x.shape, x.stride(), x.storage_offset())
        append_to_cache(**arguments)
        return buffers

    def check(self, **changes):
        expected = self.expected()
        assert self.run(**changes) is None
        assert same_bits(self.buffers(), expected)


def parts(engine, shape, types=(torch.bfloat16,) * 2, spread=3):
    """out_a, lse_a, out_b and lse_b. About a fifth of each part's rows are empty, and hold NaN."""
    tensors = []
    for dtype in types:
        out = engine.host_randn(*shape).to(dtype)
        lse = spread * engine.host_randn(*lse_shape(out))
        empty = engine.host_randn(*lse.shape) > 0.8
        tensors += [out.masked_fill(empty.mT[..., None], NAN), lse.masked_fill(empty, -INF)]
    return [x.to(engine.device) for x in tensors]


class Merge(Forward):
    function = staticmethod(instride.merge_attention)
    PARTS = ("out_a", "lse_a", "out_b", "lse_b")

    def __init__(self, engine, tensors, out_dtype=None):
        self.engine, self.out_dtype = engine, out_dtype or tensors[0].dtype
        self.arguments = dict(zip(self.PARTS, tensors, strict=True))
        self.arguments |= {"out_dtype": out_dtype, "engine": engine.name}

    def parts(self):
        return [self.arguments[name] for name in self.PARTS]

    def blank_outputs(self):
        out, lse, *_ = self.parts()
        return {"out": blank_like(out).to(self.out_dtype), "lse": blank_like(lse)}

    def run_into(self, workspace=None, **outputs):
        return self.run(**outputs)

    def judge(self, results):
        check_merge(on_host(results), on_host(self.parts()), self.out_dtype)


class MergeBackward(Merge):
    function = staticmethod(instride.merge_attention_backward)

    def __init__(self, engine, tensors, out_dtype=None, use_lse=True):
        super().__init__(engine, tensors, out_dtype)
        del self.arguments["out_dtype"]
        out, lse = Merge(engine, tensors, out_dtype).run()
        dout = engine.randn(*out.shape, dtype=out.dtype)
        dlse = engine.randn(*lse.shape, dtype=lse.dtype) if use_lse else None
        self.arguments |= {"out": out, "lse": lse, "dout": dout, "dlse": dlse}

    def blank_outputs(self):
        return {f"d{name}": blank_like(self.arguments[name]) for name in self.PARTS}

    def judge(self, results):
        out, lse, dout, dlse = (self.arguments[name] for name in ("out", "lse", "dout", "dlse"))
        check_merge_gradients(*on_host((results, self.parts(), (out, lse), dout, dlse)))
