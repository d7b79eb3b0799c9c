"""What the random tests share.

INSTRIDE_TEST_SEED is the first case's seed, and INSTRIDE_TEST_CASES how many each test runs on
each engine.
"""

import os

import torch

_FIRST_SEED = int(os.environ.get("INSTRIDE_TEST_SEED", "0"))
SEEDS = range(_FIRST_SEED, _FIRST_SEED + int(os.environ.get("INSTRIDE_TEST_CASES", "150")))


def random_layout(rng, rank, aligned):
    """Options for `embed`. Aligned rows are contiguous and start on 16-byte boundaries."""
    if aligned:
        order = [*rng.sample(range(rank - 1), rank - 1), rank - 1]
        layout = {"align": 8, "shift": 8 * rng.randint(0, 3)}
    else:
        order = rng.sample(range(rank), rank) if rng.random() < 0.5 else None
        layout = {"align": 1, "step": rng.choice([1, 1, 2]), "shift": rng.randint(0, 7)}
    return layout | {"order": order, "pad": rng.choice([0, 0, 1, 3])}


def print_replay(file, engine, seed, arguments):
    """pytest shows this on failure. It goes before the call, as a faulted device cannot be read."""
    print(
        f"Replay: INSTRIDE_TEST_SEED={seed} INSTRIDE_TEST_CASES=1 "
        f"pytest tests/python/{os.path.basename(file)} -k {engine.name}"
    )
    for name, x in arguments.items():
        print(f"  {name} = {_show(x)}")


def _show(x):
    if not torch.is_tensor(x):
        return repr(x)
    layout = f"{x.dtype} {tuple(x.shape)}, strides {x.stride()}, at {x.storage_offset()}"
    return f"{layout}: {x.tolist()}" if x.dtype in (torch.int32, torch.int64) else layout
