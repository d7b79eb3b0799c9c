"""Serving on random batches, caches, strides and options."""

import random

import pytest
import torch

from support.draws import SEEDS, UNSTRAINED, print_replay, random_layout
from support.harness import GUARD, Engine, embed, guards_hold
from support.serving import Append, Merge, MergeBackward, parts, served


def draw_cache(rng, aligned):
    """The options that `served` and `Append` share."""
    layout = random_layout(rng, 4, aligned)
    if aligned:
        layout |= {"align": 16, "shift": 2 * layout["shift"]}
    d = rng.choice([32, 64, 64, 128, 128, 192, 256, rng.randint(1, 256)])
    return {
        "page_size": rng.choice([None, 1, 16, 16, 64, 128, rng.randint(2, 300)]),
        "packed": rng.random() < 0.6,
        "layout": layout,
        "index": rng.choice([torch.int32, torch.int64]),
        "gap": rng.choice([0, 0, 1, 9]),
        "kv_heads": rng.choice([1, 1, 2, 3]),
        "d": d,
        "dv": rng.choice([d, d, d, rng.randint(1, 256)]),
        "dtype": rng.choice([torch.bfloat16, torch.float16]),
        "e4m3": rng.choice([None, None, None, "one", "each"]),
    }


def draw_lengths(rng, strain, kv_heads):
    most = rng.choice([1, 8, 40, 140])

    def sequence():
        queries = rng.choice([0, 1, 1, rng.randint(1, most), most])
        edge = 64 * rng.randint(1, 4) + rng.randint(-1, 1)
        long = rng.randint(1, 2000 if most <= 8 else 300)
        return queries, rng.choices([0, queries, rng.randint(1, 20), edge, long], [1, 1, 2, 4, 4])[
            0
        ]

    if strain.tiles:
        lengths = (sequence() for _ in range(strain.times(kv_heads)))
        return [(1 + queries % 70, keys % 200) for queries, keys in lengths]
    return [sequence() for _ in range(rng.randint(1, 5))]


def draw_attention(engine, rng, seed, strain=UNSTRAINED):
    """A call, and the outputs for it to write."""
    options = draw_cache(rng, engine.name == "sm90" or rng.random() < 0.5)
    heads = options["heads"] = options["kv_heads"] * rng.choice([1, 2, 3, 4, 4, 8])
    options |= {"causal": rng.random() < 0.7, "deterministic": rng.random() < 0.3}
    lengths = draw_lengths(rng, strain, options["kv_heads"])
    for chance, extra in [
        (0.3, {"window": (rng.randint(0, 400), rng.choice([None, 0, 3]))}),
        (0.1, {"align": "top_left"}),
        (0.2, {"scale": rng.choice([0.0, -0.1, 0.02])}),
        (0.15, {"softcap": rng.choice([1.0, 30.0])}),
        (0.25, {"sinks": 3 * engine.randn(heads, dtype=torch.float32)}),
        (0.1, {"alibi_slopes": engine.randn(heads, dtype=torch.float32).abs() / 16}),
        (0.1, {"dropout": 0.2, "seed": seed}),
    ]:
        if rng.random() < chance:
            options |= extra
    if rng.random() < 0.12 and "dropout" not in options:
        d, dv = rng.choice([(576, 512), (320, 256)])
        options |= {"mla": True, "d": d, "dv": dv}
    call = served(engine, lengths, spare=rng.choice([0, 1, 50]), **options)
    outputs = {
        name: embed(x, fill=GUARD, **random_layout(rng, x.dim(), rng.random() < 0.6))
        for name, x in call.blank_outputs().items()
    }
    return call, outputs


def draw_append(engine, rng, strain=UNSTRAINED):
    options = draw_cache(rng, rng.random() < 0.6)
    lengths = [(queries, keys % 300) for queries, keys in draw_lengths(rng, strain, 4)]
    return Append(engine, lengths, new_layout=random_layout(rng, 4, rng.random() < 0.6), **options)


def draw_parts(engine, rng, strain=UNSTRAINED):
    """The tensors of a merge, and its result's type."""
    shape = [rng.randint(1, 3), rng.randint(8, 40), rng.randint(2, 9), rng.randint(1, 300)]
    shape[1] += 4 * strain.tiles
    choices = [rng.choice([torch.bfloat16, torch.float16]), torch.float32]
    *types, out_dtype = rng.choices(choices, [3, 1], k=3)
    tensors = [
        embed(x, **random_layout(rng, x.dim(), rng.random() < 0.6))
        for x in parts(engine, shape[rng.randint(0, 1) :], types)
    ]
    return tensors, out_dtype


@pytest.mark.parametrize("seed", SEEDS[: -(-len(SEEDS) // 2)])
def test_random_attention(engine, seed):
    call, outputs = draw_attention(Engine(engine.name, seed=seed), random.Random(seed), seed)
    print_replay(__file__, engine, seed, call.arguments | outputs)
    call.check(**outputs)
    assert guards_hold(outputs)


@pytest.mark.parametrize("seed", SEEDS[: -(-len(SEEDS) // 8)])
def test_random_append(engine, seed):
    call = draw_append(Engine(engine.name, seed=seed), random.Random(seed))
    print_replay(__file__, engine, seed, call.arguments)
    call.check()


@pytest.mark.parametrize("seed", SEEDS[: -(-len(SEEDS) // 8)])
def test_random_merge(engine, seed):
    engine = Engine(engine.name, seed=seed)
    tensors, out_dtype = draw_parts(engine, random.Random(seed))
    for form in (Merge, MergeBackward):
        call = form(engine, tensors, out_dtype)
        print_replay(__file__, engine, seed, call.arguments)
        call.check()
