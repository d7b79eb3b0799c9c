"""The training example, for a few steps on the CPU."""

import importlib.util
import math
from pathlib import Path

import pytest

import instride

FEW_STEPS = ["--cpu", "--steps", "10", "--tokens", "400"]


@pytest.fixture
def example(monkeypatch):
    path = Path(__file__).parents[2] / "examples" / "train.py"
    spec = importlib.util.spec_from_file_location("train", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setattr(module, "match_cpu_threads", lambda: None)
    return module


def test_the_loss_falls_as_it_does_with_pytorch(example, capsys):
    assert example.main(FEW_STEPS) == 0
    *curve, times, _ = (line.split() for line in capsys.readouterr().out.splitlines()[2:])
    ours, theirs = ([float(row[column]) for row in curve] for column in (1, 2))
    assert len(ours) == 10
    assert ours == pytest.approx(theirs, abs=2e-4)
    assert ours[-1] < 0.7 * ours[0]
    assert times[:2] == ["step", "ms"]


@pytest.mark.parametrize("factor", [-1, math.nan])
def test_wrong_gradients_part_the_curves(example, monkeypatch, capsys, factor):
    attention = instride.attention

    def spoiled(*tensors, **options):
        out = attention(*tensors, **options)
        out.register_hook(lambda gradient: gradient * factor)
        return out

    monkeypatch.setattr(instride, "attention", spoiled)
    assert example.main(FEW_STEPS) == 1
    assert "The curves part" in capsys.readouterr().out
