"""Random shapes, layouts and options. draws.py says how to run more cases."""

import random

import pytest
import torch

from support import sparse
from support.draws import SEEDS, UNSTRAINED, print_replay, random_layout

KINDS = ["all", "causal", "packed", "scattered", "corrupt"]


def draw(engine, rng, strain):
    def size(most):
        return rng.choice(
            [rng.randint(1, 9), rng.randint(1, most), 16 * rng.randint(1, most // 16)]
        )

    def corrupt(x):
        return None if x is None else strain.corrupt(x.to(usual["integers"]))

    def lengths(most):
        return corrupt(sparse.mixed_lengths(engine, rows, most)) if slots["lengths"] else None

    def ranges(rows):
        return tuple(map(corrupt, sparse.ranges(engine, kind, rows, keys)))

    def corrupt_slots(indices):
        return {"indices": corrupt(indices), "lengths": lengths(count)}

    dtype = rng.choice([torch.bfloat16, torch.float16])
    dtype = torch.float32 if rng.random() < 0.2 and engine.name == "cpu" else dtype
    rows, keys, count, kind = rng.randint(1, 9), size(400), size(260), rng.choice(KINDS)
    rows += strain.tiles
    side = rng.choice([torch.float32, dtype])
    usual = {"dtype": dtype, "integers": rng.choice([torch.int32, torch.int64])}
    slots = {"keys": keys, "d": rng.choice([512, 576]), "lengths": rng.choice([None, "mixed"])}
    indexer = {"side": side, "e4m3": rng.random() < 0.4, **usual}
    match rng.choice(["attention"] * 3 + ["scores", "scores", "select", "topk", "loss", "dense"]):
        case "attention":
            indices = sparse.slots(engine, rows, count, keys, rng.choice([0, 0.1, 0.9]))
            options = {"sinks": rng.choice([None, side]), "scale": rng.choice([None, 0.1, -0.02])}
            options |= slots | usual | corrupt_slots(indices)
            call = sparse.attention(engine, rows, size(130), count, **options)
        case "scores":
            spans = ranges(3 * rows) if strain.corrupts else kind
            call = sparse.scores(engine, 3 * rows, size(128), keys, spans, **indexer)
        case "select":
            spans = ranges(rows) if strain.corrupts else kind
            return sparse.indexer_topk(engine, rows, size(128), keys, count, spans, **indexer)
        case "topk":
            x = (engine.host_randn(rows, size(9000)) * 2 ** rng.randint(0, 12)).round().to(side)
            return sparse.topk(
                engine, x, size(5000), lengths(x.shape[1]), integers=usual["integers"]
            )
        case form:
            if form == "dense":
                spans = ranges(rows) if strain.corrupts else kind
                slots |= {"count": None, "kind": spans, "lengths": None}
            elif strain.corrupts:
                slots |= corrupt_slots(sparse.slots(engine, rows, count, keys))
            options = {"count": count, "side": side} | slots | usual
            call = sparse.loss(engine, rows, size(70), size(70), **options)
    if rng.random() < 0.5 or call.arguments["q"].dtype == torch.uint8:
        return call
    options = {"deterministic": rng.random() < 0.3}
    if "lse" in call.outputs and rng.random() < 0.4:
        options["dlse"] = 20 * engine.host_randn(*call.outputs["lse"][0])
    return call.backward(**options)


def draw_call(engine, rng, strain=UNSTRAINED):
    call, layouts = draw(engine, rng, strain), {}
    for name, rank in call.ranks().items():
        aligned = rng.random() < 0.6 or (engine.name == "sm90" and name in sparse.ALIGNED)
        layout = random_layout(rng, max(rank, 1), aligned)
        if aligned:  # For one-byte elements too.
            layout |= {"align": 16, "shift": 2 * layout["shift"]}
        layouts[name] = layout if rank else {}
    return call.laid_out(**layouts)


@pytest.mark.parametrize("part", range(3))
def test_random_calls(engine, part, capsys):
    for seed in SEEDS[part::3]:
        engine.generator.manual_seed(seed)
        call = draw_call(engine, random.Random(seed))
        capsys.readouterr()
        print_replay(__file__, engine, seed, {"function": call.name} | call.arguments)
        call.check()
