"""The GEMM family on random sizes, groups, strides and options."""

import itertools
import random

import pytest
import torch

from support.draws import SEEDS, UNSTRAINED, print_replay, random_layout
from support.gemm import ACTIVATIONS, FORMS, MATMULS, Call, optional_names
from support.harness import Engine


def draw_size(rng, largest):
    near_edge = 64 * rng.randint(1, max(largest // 64, 1)) + rng.randint(-1, 1)
    aligned = 8 * rng.randint(1, largest // 8)
    return rng.choices([1, near_edge, aligned, rng.randint(2, largest)], [1, 3, 3, 3])[0]


def draw_groups(rng, largest):
    kind = rng.choices(["few", "skewed", "one full", "very many"], [5, 3, 2, 1])[0]
    if kind == "few":
        return [draw_size(rng, largest) * (rng.random() < 0.8) for _ in range(rng.randint(1, 5))]
    if kind == "skewed":
        return [int(largest * rng.random() ** 8) for _ in range(rng.randint(6, 40))]
    if kind == "very many":
        return rng.choices([0, 1, 2, 20], [60, 20, 5, 1], k=1024)
    sizes = [0] * rng.choice([2, 33, 1024])
    sizes[rng.randrange(len(sizes))] = draw_size(rng, 2 * largest)
    return sizes


def draw_large(rng, form, tiles):
    """Groups, H and I, for about so many tiles of 128 by 256 in the widest result."""
    h, i = (2 * rng.randint(260, 320) for _ in range(2))
    if form == "weight_gradient":
        return [rng.randint(0, 200) for _ in range(-(-tiles // 15))], h, i
    rows = 128 * tiles // (3 if form in (*MATMULS, "glu_backward") else 5)
    cuts = sorted(rng.randint(0, rows) for _ in range(rng.randint(0, 7)))
    return [b - a for a, b in itertools.pairwise([0, *cuts, rows])], 2 * rng.randint(1, 150), i


def draw_options(rng, form, i):
    dtype = rng.choice([torch.bfloat16, torch.float16])
    options = {"dtype": dtype, "rest": rng.choice([0, 0, 3, 150]), "k": rng.randint(1, 8)}
    options |= {name: rng.choice([dtype, torch.float32]) for name in ("side", "sums")}
    options["without"] = [name for name in optional_names(form) if rng.random() < 0.3]
    if form in MATMULS:
        return options | {"alpha": rng.choice([1, 1, -0.3]), "beta": rng.choice([0, 0, 1, 0.6])}
    activation = options["activation"] = rng.choice(ACTIVATIONS)
    if activation != "srelu":
        divisors = [run for run in range(1, i + 1) if i % run == 0]
        options["interleave"] = rng.choice(
            [None, None, 1, None if i % 32 else 32, rng.choice(divisors)]
        )
    if activation.startswith("swiglu"):
        options["limit"] = rng.choice([None, None, 1.5])
    if form in ("mlp_backward", "moe_backward"):
        options["accumulate"] = rng.random() < 0.3
    return options


def draw_layouts(rng, call):
    layouts = {}
    for name in call.tensor_names():
        for_sm90 = call.engine.name == "sm90" and name in call.operands
        layout = random_layout(rng, len(call.shape(name)), for_sm90 or rng.random() < 0.5)
        if not for_sm90:
            layout["transposed"] = rng.random() < 0.3
        elif call.form == "matmul" or "g" in call.axes[name]:
            layout["transposed"] = rng.random() < 0.5
        layouts[name] = layout
    return layouts


def corrupt_groups(call, strain):
    for name in call.arguments.keys() & {"offsets", "expert_ids"}:
        strain.corrupt(call.arguments[name])
    return call


def draw_call(engine, rng, strain=UNSTRAINED):
    form, largest = rng.choice(FORMS), 200 if engine.name == "cpu" else 400
    sizes = draw_groups(rng, largest)
    h, i = (draw_size(rng, largest if len(sizes) < 10 else 64) for _ in range(2))
    if len(sizes) > 100:
        h, i = 1 + h % 20, 1 + i % 20
    if form == "matmul" and rng.random() < 0.3:
        sizes, h = sizes[:1], rng.randint(1000, 6000)
    if strain.tiles:
        sizes, h, i = draw_large(rng, form, strain.tiles)
    options = draw_options(rng, form, i) | ({"poison": None} if strain.corrupts else {})
    call = Call(engine, form, sizes, h, i, **options)
    for name in call.arguments.keys() & {"offsets", "expert_ids"}:
        call.give(name, call.arguments[name].to(rng.choice([torch.int32, torch.int64])))
    return corrupt_groups(call.laid_out(**draw_layouts(rng, call)), strain)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_call(engine, seed):
    call = draw_call(Engine(engine.name, seed=seed), random.Random(seed))
    print_replay(
        __file__, engine, seed, {"form": call.form} | call.arguments | call.blank_outputs()
    )
    call.check()
