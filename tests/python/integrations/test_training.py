"""The training examples, for a few steps on the CPU."""

import math

import pytest

import instride
from support.harness import load_example

FEW_STEPS = ["--cpu", "--steps", "10", "--tokens", "400"]


@pytest.fixture
def example(monkeypatch):
    return load_example("train", monkeypatch)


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


def test_experts_learn_in_each_precision_as_they_do_in_bfloat16(monkeypatch, capsys):
    assert (
        load_example("train_moe", monkeypatch).main(["--cpu", "--steps", "20", "--tokens", "256"])
        == 0
    )
    curve = [line.split() for line in capsys.readouterr().out.splitlines()[2:-1]]
    plain, *quantised = ([float(row[column]) for row in curve] for column in (1, 2, 4))
    assert plain[-1] < 0.7 * plain[0]
    assert all(x != plain and x == pytest.approx(plain, rel=0.02) for x in quantised)


def test_wrong_gradients_in_one_precision_part_its_curve(monkeypatch, capsys):
    moe = instride.moe

    def spoiled(*tensors, precision):
        out = moe(*tensors, precision=precision)
        if precision == "mxfp8":
            out.register_hook(lambda gradient: gradient.roll(1, 0))
        return out

    monkeypatch.setattr(instride, "moe", spoiled)
    assert load_example("train_moe", monkeypatch).main(FEW_STEPS) == 1
    assert "The curves part" in capsys.readouterr().out


def test_an_indexers_loss_falls_and_its_recall_rises(monkeypatch, capsys):
    assert load_example("train_indexer", monkeypatch).main(["--cpu"]) == 0
    curve = [line.split() for line in capsys.readouterr().out.splitlines()[2:-1]]
    assert [row[1] for row in curve] == ["start"] + ["dense"] * 5 + ["sparse"] * 5
    losses, recalls = ([float(row[column].rstrip("%")) for row in curve] for column in (2, 3))
    assert losses[-1] < 0.6 * losses[0]
    assert recalls[-1] > 2.5 * recalls[0]


def test_with_wrong_gradients_an_indexer_does_not_learn(monkeypatch, capsys):
    indexer_loss = instride.indexer_loss

    def spoiled(*tensors, **options):
        loss = indexer_loss(*tensors, **options)
        return 2 * loss.detach() - loss

    monkeypatch.setattr(instride, "indexer_loss", spoiled)
    assert load_example("train_indexer", monkeypatch).main(["--cpu", "--steps", "10"]) == 1
    assert "has not learned" in capsys.readouterr().out
