"""GEMMs of random kinds of operand, or in a random precision, on random sizes and options."""

import random

import pytest
import torch

from gemm.test_random import corrupt_groups, draw_groups, draw_large, draw_options, draw_size
from support.checkpoints import STORED
from support.draws import SEEDS, UNSTRAINED, print_replay
from support.gemm import FORMS
from support.harness import Engine
from support.precision import BACKWARD, EIGHT_BIT, GGUF, MADE, ScaledCall, format_of

COMMON_GGUF = ["q8_0", "q4_0", "iq4_nl", "q4_k", "q5_k", "q6_k"]


def draw_kind(rng, formats, anything, may_turn):
    """Unless `anything`, one that sm90 serves."""
    format = rng.choice(formats)
    words = [format]
    if format == "fp8_block" and may_turn and rng.random() < 0.5:
        words.append("squares")
    elif anything and format in MADE and rng.random() < 0.3:
        words.append(rng.choice(["blocks_across", "ungrouped"]))
    if anything:
        words += rng.choices(["stored_along", "stored_across"])
        words += rng.sample(["compact", "unaligned", "strided"], rng.randint(0, 1))
    elif may_turn and format in MADE and rng.random() < 0.5:
        words.append("stored_across")
    if format in MADE:
        scales = ["scales_turned", "scales_strided"] + ["packed", "flat"] * (format != "fp8_block")
        words += rng.sample(scales, rng.randint(0, 1))
    return "-".join(words)


def draw_stored(rng, anything, may_halve):
    kind = rng.choice([kind for kind in STORED if may_halve or "halves" not in kind])
    words = rng.sample(["scales_turned", "scales_strided"], rng.randint(0, 1))
    if anything:
        words += rng.sample(["compact", "unaligned", "strided", "stored_across"], rng.randint(0, 2))
    return "-".join([kind, *words])


def draw_kinds(rng, form, anything, whole_blocks, is_round):
    if form == "weight_gradient":
        formats = MADE if anything else EIGHT_BIT
        return {name: draw_kind(rng, formats, anything, False) for name in "aw"}
    weights = {"matmul": ["b"], "grouped_matmul": ["w"], "glu": ["w1"], "glu_backward": ["w2"]}
    formats = MADE + GGUF * whole_blocks
    kinds = {n: draw_kind(rng, formats, anything, True) for n in weights.get(form, ["w1", "w2"])}
    if is_round and rng.random() < 0.5:
        return {name: draw_stored(rng, anything, may_halve=form == "matmul") for name in kinds}
    left = {"matmul": "a", "grouped_matmul": "a", "glu": "x", "mlp": "x", "glu_backward": "dout"}
    # Against the other GGUF types sm90 needs a plain tensor.
    is_served = anything or all(format_of(kind) in (*MADE, *COMMON_GGUF) for kind in kinds.values())
    if form in left and is_served and rng.random() < 0.5:
        same = [format for format in MADE if next(iter(kinds.values())).split("-")[0] == format]
        kinds[left[form]] = draw_kind(rng, rng.choice([same, MADE]) or MADE, anything, False)
    return kinds


def draw_call(engine, rng, strain=UNSTRAINED):
    """A call, and the choices that made it."""
    form, largest = rng.choice(FORMS), 150 if engine.name == "cpu" else 300
    sizes = draw_groups(rng, largest)[:40]
    h, i = (draw_size(rng, largest if len(sizes) < 10 else 64) for _ in range(2))
    whole_blocks = len(sizes) < 10 and rng.random() < 0.25
    if strain.tiles:
        sizes, h, i = draw_large(rng, form, strain.tiles)
        h, i = (256, 768) if whole_blocks else (h, i)
    elif whole_blocks:
        h, i = rng.choice([256, 512]), 256
    elif engine.name == "sm90":  # Its 4-bit lines are even.
        h, i = h + h % 2, i + i % 2
    is_round = h * i > 0 and rng.random() < 0.3
    if is_round:  # AWQ has whole words, and sm90 needs halves of 16 lines.
        h, i = h + -h % 32, i + -i % 32
    options = draw_options(rng, form, i) | ({"poison": None} if strain.corrupts else {})
    kinds = {}
    if rng.random() < 0.4:
        is_8_bit = form in [*BACKWARD, "weight_gradient"]
        options["precision"] = rng.choice(EIGHT_BIT if is_8_bit else MADE)
    else:
        anything = engine.name != "sm90" and rng.random() < 0.5
        kinds = draw_kinds(rng, form, anything, whole_blocks, is_round)
        options |= kinds
        # Those two read a 16-bit tensor.
        options["without"] += ["dbias"] * (form == "weight_gradient") + ["b2"] * ("dout" in options)
    call = ScaledCall(engine, form, sizes, h, i, **options)
    if "precision" in options:
        for name in call.arguments.keys() & {"offsets", "expert_ids"}:
            call.give(name, call.arguments[name].to(rng.choice([torch.int32, torch.int64])))
        call = call.laid_out(**{n: {"transposed": rng.random() < 0.5} for n in call.operands})
    if strain.corrupts:  # Scales are laid out for the offsets as they then are.
        call = corrupt_groups(call, strain).with_kinds(**kinds)
    return call, {"form": form, "sizes": sizes, "h": h, "i": i} | options


@pytest.mark.parametrize("seed", SEEDS)
def test_random_call(engine, seed):
    call, choices = draw_call(Engine(engine.name, seed=seed), random.Random(seed))
    print_replay(__file__, engine, seed, choices)
    call.check()
