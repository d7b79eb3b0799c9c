"""Random formats, shapes, layouts and values. draws.py says how to run more cases."""

import random

import torch

from instride._reference.formats import COLUMNS
from support.draws import SEEDS, UNSTRAINED, print_replay, random_layout
from support.formats import DTYPES, GROUPED, KINDS, Quantize, each_engine, scale_layouts, values
from support.harness import INF, NAN


def draw(engine, seed, strain=UNSTRAINED):
    rng = random.Random(seed)
    format, axis = rng.choice(KINDS + [(format, COLUMNS) for format in GROUPED])
    scale_layout, dtype = rng.choice(scale_layouts(format)), rng.choice(DTYPES)
    shape = [
        rng.choice([rng.randint(1, 40), rng.randint(1, 300), 16 * rng.randint(1, 17)]) for _ in "RC"
    ]
    if strain.tiles:
        shape = [shape[0] + 128 * strain.tiles, 1 + shape[1] % 40]
    offsets = None
    if axis == COLUMNS and format in GROUPED and rng.random() < 0.6:
        ends = [rng.randint(0, shape[0]) for _ in range(rng.randint(1, 9))]
        ends = sorted(ends) if rng.random() < 0.8 else ends
        offsets = strain.corrupt(torch.tensor(ends, dtype=rng.choice([torch.int32, torch.int64])))
    elif rng.random() < 0.3:
        shape.insert(0, rng.randint(1, 3))

    x = values(*shape, dtype=torch.float64, seed=seed)
    x *= 2.0 ** rng.choice([0, 0, rng.randint(-25, 12), rng.randint(-140, 120)])
    for _ in range(rng.choice([0, 0, 5])):
        x.view(-1)[rng.randrange(x.numel())] = rng.choice([0, -0.0, INF, -INF, NAN])
    names = ["x", "out", "data"] + ["scales"] * (scale_layout == "plain")
    layouts = {name: random_layout(rng, len(shape), rng.random() < 0.6) for name in names}
    return Quantize(engine, x.to(dtype), format, axis, scale_layout, offsets, layouts=layouts)


@each_engine
def test_random_calls(engine, capsys):
    for seed in SEEDS:
        call = draw(engine, seed)
        capsys.readouterr()
        print_replay(__file__, engine, seed, call.arguments | call.options)
        call.check_both_ways()
