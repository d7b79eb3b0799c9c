"""Attention on random shapes, strides and options."""

import itertools
import random

import pytest
import torch

from support.draws import SEEDS, UNSTRAINED, print_replay, random_layout
from support.harness import GUARD, NAN, Backward, Engine, Forward, embed, guards_hold


class Case:
    """Draws one call, and the outputs for it to write."""

    def __init__(self, engine_name, direction, seed, strain=UNSTRAINED):
        self.random = rng = random.Random(seed)
        self.strain = strain
        self.engine = Engine(engine_name, direction, seed=seed)
        self.dtype = rng.choice([torch.bfloat16, torch.float16])
        self.options = {}
        self.packed, self.batch = rng.random() < 0.5, rng.randint(1, 5)
        kv_heads = rng.choice([1, 1, 2, 3])
        self.heads = kv_heads * rng.choice([1, 1, 2, 3, 4, 5, 8])
        d = self.head_size()
        dv = self.head_size() if rng.random() < 0.3 else d

        (queries, longest_q), (keys, longest_k) = self.side("q"), self.side("k")
        batch = None if self.packed else self.batch
        if strain.tiles:
            group = min(self.heads // kv_heads, 2)
            kv_heads = strain.times((batch or 1) * -(-min(queries, keys) // 128))
            self.heads = group * kv_heads
        tensors = self.engine.qkv(batch, queries, keys, self.heads, kv_heads, d, dv, self.dtype)
        aligned = engine_name == "sm90" or rng.random() < 0.5
        self.inputs = [self.broadcast(self.lay_out(x, aligned=aligned)) for x in tensors]
        self.draw_mask()
        self.draw_logit_options(longest_q, longest_k)

        if rng.random() < 0.15:
            self.options |= {"dropout": rng.choice([0.1, 0.5]), "seed": rng.getrandbits(64)}
        self.options["deterministic"] = rng.random() < 0.4

        self.call = self.engine.call(*self.inputs, use_lse=rng.random() < 0.3, **self.options)
        given = self.call.arguments
        if direction is Backward:
            given["dout"] = self.lay_out(given["dout"], aligned=aligned)
            for name in ("out", "lse", "dlse"):
                if given[name] is not None:
                    given[name] = self.lay_out(given[name], aligned=rng.random() < 0.6)
        self.outputs = {
            name: self.lay_out(x, aligned=x.dim() > 0 and rng.random() < 0.6, fill=GUARD)
            for name, x in self.call.blank_outputs().items()
        }

    def head_size(self):
        limit = 512 if self.engine.name != "sm90" and self.random.random() < 0.1 else 256
        return self.random.choice([32, 64, 64, 96, 128, 192, 256, self.random.randint(1, limit)])

    def length(self):
        rng, longest = self.random, 140 if self.engine.name == "cpu" else 600
        if self.strain.tiles:
            return rng.randint(longest // 4, longest * 2 // 3)
        near_edge = 64 * rng.randint(1, longest // 64) + rng.randint(-1, 1)
        anywhere = rng.randint(1, longest)
        return rng.choices([0, 1, rng.randint(2, 20), near_edge, anywhere], [1, 2, 4, 5, 8])[0]

    def lay_out(self, tensor, *, aligned=False, fill=NAN):
        return embed(tensor, fill=fill, **random_layout(self.random, tensor.dim(), aligned))

    def broadcast(self, tensor):
        axis = self.random.randrange(tensor.dim() - 1)
        if self.random.random() < 0.9 or tensor.numel() == 0:
            return tensor
        return tensor.narrow(axis, 0, 1).expand_as(tensor)

    def integers(self, values):
        dtype = self.random.choice([torch.int32, torch.int64])
        return self.lay_out(self.strain.corrupt(self.engine.ints(values, dtype)), fill=-1)

    def side(self, name):
        """Draws the queries' or the keys' sequences. Returns their rows, and the longest span."""
        rng = self.random
        if self.packed:
            spans = [self.length() for _ in range(self.batch)]
            offsets = list(itertools.accumulate(spans, initial=rng.choice([0, 0, 5])))
            self.options[f"cu_seqlens_{name}"] = self.integers(offsets)
            rows = offsets[-1] + rng.choice([0, 0, 3, 150])
        else:
            rows = self.length()
            spans = [rows] * self.batch
        if rng.random() < 0.3:
            self.options[f"seqlens_{name}"] = self.integers([rng.randint(0, n) for n in spans])
        return rows, max(spans)

    def draw_mask(self):
        rng = self.random
        self.options["causal"] = rng.random() < 0.5
        self.options["align"] = rng.choice(["bottom_right", "bottom_right", "top_left"])
        if rng.random() < 0.35:
            self.options["window"] = tuple(rng.choice([None, self.length()]) for _ in range(2))

    def draw_logit_options(self, queries, keys):
        rng, engine = self.random, self.engine

        def values(*shape):
            return engine.randn(*shape, dtype=rng.choice([torch.float32, self.dtype]))

        if rng.random() < 0.3:
            self.options["scale"] = rng.choice([0.0, -0.1, 0.02, 0.5])
        if rng.random() < 0.15:
            self.options["softcap"] = rng.choice([1.0, 30.0])
        if rng.random() < 0.25:
            self.options["sinks"] = self.lay_out(3 * values(self.heads))
        if rng.random() < 0.15:
            shape = rng.choice([(self.heads,), (self.batch, self.heads)])
            self.options["alibi_slopes"] = self.lay_out(values(*shape).abs() / 16)
        if rng.random() < 0.2:
            full = (self.batch, self.heads, queries or 1, keys or 1)
            shape = [rng.choice([size, 1]) for size in full][rng.randint(0, 3) :]
            if rng.random() < 0.4:
                self.options["bias"] = self.lay_out(engine.keep_mask(*shape), fill=False)
            else:
                self.options["bias"] = self.lay_out(values(*shape))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("direction", [Forward, Backward], ids=["forward", "backward"])
def test_random_call(engine, direction, seed):
    case = Case(engine.name, direction, seed)
    print_replay(__file__, engine, seed, case.call.arguments | case.outputs)
    case.call.check(**case.outputs)
    assert guards_hold(case.outputs)
