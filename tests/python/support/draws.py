"""What the random tests share.

INSTRIDE_TEST_SEED is the first case's seed, and INSTRIDE_TEST_CASES how many each test runs on
each engine.
"""

import os

import torch

_FIRST_SEED = int(os.environ.get("INSTRIDE_TEST_SEED", "0"))
SEEDS = range(_FIRST_SEED, _FIRST_SEED + int(os.environ.get("INSTRIDE_TEST_CASES", "150")))


class Strain:
    """What the soak test adds to a draw. The default adds nothing.

    A call has at least about `tiles` tiles. With `rng`, its offsets, lengths and ids are corrupt.
    """

    def __init__(self, tiles=0, rng=None):
        self.tiles, self._random, self.corrupted = tiles, rng, 0
        self.corrupts = rng is not None

    def times(self, tiles):
        """By how much to multiply a size that gives so many tiles."""
        return max(-(-self.tiles // max(tiles, 1)), 1)

    def corrupt(self, x):
        """Changes integers in place, and returns them. It may spare any but a draw's first."""
        rng = self._random
        if not self.corrupts or x is None or not x.numel():
            return x
        if self.corrupted and rng.random() < 0.4:
            return x
        values, info = x.flatten().tolist(), torch.iinfo(x.dtype)
        usual = max((n for n in values if 0 <= n < 2**20), default=0) + 1
        wild = [-1, -usual, usual, 2 * usual + 128, 2**29, 2**30, 2**31 - 1, -(2**31)]
        wild += [info.min, info.min + 1, info.max - 1, info.max]
        if x.dtype == torch.int64:  # Their low halves look valid.
            wild += [2**32 + usual // 2, -(2**32) + usual // 2]
        count = max(round(len(values) * rng.choice([0, 0.1, 0.5, 1])), 1)
        for at in rng.sample(range(len(values)), count):
            values[at] = rng.choice(wild) if rng.random() < 0.7 else rng.randrange(usual)
        if rng.random() < 0.5:
            values.sort(reverse=rng.random() < 0.3)
        self.corrupted += 1
        return x.copy_(torch.tensor(values, dtype=x.dtype).view(x.shape))


UNSTRAINED = Strain()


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
        f"pytest {os.path.relpath(file)} -k {engine.name}"
    )
    print(*describe(arguments), sep="\n")


def describe(arguments):
    return [f"  {name} = {_show(x)}" for name, x in arguments.items()]


def _show(x):
    if not torch.is_tensor(x):
        return repr(x)
    layout = f"{x.dtype} {tuple(x.shape)}, strides {x.stride()}, at {x.storage_offset()}"
    return f"{layout}: {x.tolist()}" if x.dtype in (torch.int32, torch.int64) else layout
