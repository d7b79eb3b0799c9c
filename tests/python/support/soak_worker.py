"""One process of the soak test: draws, runs and judges the rounds that it is sent."""

import functools
import random
import traceback

import pytest
import torch

from support import soak_cases
from support.kernels import forcing
from support.soak_crowd import Crowd

_LARGE_SHARE = 0.02  # Of corrupt and of crowded cases.


def _many_tiles(engine):
    return 12 if engine == "cpu" else 3 * torch.cuda.get_device_properties().multi_processor_count


@functools.cache
def _crowd(size, on_gpu):
    return Crowd(size, on_gpu)


def _failure(case):
    """Of the exception at hand. A faulted device cannot be read."""
    lines = traceback.format_exc(limit=-3).splitlines()
    try:
        lines += case.describe() if case else []
    except RuntimeError:
        lines.append("  The arguments cannot be read.")
    return "\n".join(line[:300] for line in lines)


def _forced(seed):
    """Few of the drawn shapes would reach `gemm_stream_k`, or each of its ways to share a tile."""
    rng = random.Random(f"kernels {seed}")
    tile = rng.choice(["16x64", "16x128", "16x256", "32x128", "64x256"])
    sharing = rng.choice(["no_cluster", "split_k_cluster_2", "split_k_cluster_4"])
    return ["gemm_stream_k", f"tile_{tile}", sharing] if rng.random() < 0.3 else []


def play(round, announce=lambda names: None):
    """Returns each case's name, whether its values were judged, and its failure or None.

    A second result is that of `Crowd.run`. `announce` hears the names before the calls run.
    """
    with forcing(*_forced(round.seed)):
        return _play(round, announce)


def _play(round, announce):
    rng, cases, in_time = random.Random(f"cases {round.seed}"), [], None
    try:
        for _ in range(round.size):
            large = round.mode == "large" or (round.mode != "plain" and rng.random() < _LARGE_SHARE)
            options = {"tiles": large * _many_tiles(round.engine)}
            options["corrupt"] = round.mode == "corrupt"
            cases.append(soak_cases.draw(round.engine, rng.getrandbits(64), **options))
    except Exception:
        return [("(drawing)", False, _failure(None))] * round.size, None
    announce([case.name for case in cases])
    try:
        if round.mode == "crowded":
            crowd = _crowd(round.size, round.engine != "cpu")
            in_time = crowd.run(rng, [case.run for case in cases])
        else:
            cases[0].run()
    except Exception:
        return [(case.name, False, _failure(case)) for case in cases], None

    outcomes = []
    for case in cases:
        try:
            case.verify()
            outcomes.append((case.name, case.specified, None))
        except (Exception, pytest.fail.Exception):
            outcomes.append((case.name, case.specified, _failure(case)))
    return outcomes, in_time


def _device_works():
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def serve(pipe, engines):
    """Ends when it is sent None, or once a fault has spoilt its CUDA context."""
    torch.set_num_threads(1)
    on_gpu = set(engines) != {"cpu"}
    if on_gpu:
        torch.zeros(1, device="cuda")
    pipe.send(("ready", None))
    while round := pipe.recv():
        outcomes, in_time = play(round, lambda names: pipe.send(("running", names)))
        pipe.send(("done", (outcomes, in_time)))
        if on_gpu and any(failure for *_, failure in outcomes) and not _device_works():
            return
        if on_gpu and torch.cuda.memory_reserved() > 3 << 30:
            torch.cuda.empty_cache()
        pipe.send(("ready", None))
