"""examples/serve.py."""

import pytest

import instride
from support.harness import engines, load_example


@pytest.fixture
def example(monkeypatch):
    return load_example("serve", monkeypatch)


@pytest.mark.parametrize("name", engines("cpu", "sm80"), ids=["cpu", "gpu"])
def test_every_step_is_right_while_requests_come_and_go(example, capsys, name):
    steps = 60 if name == "cpu" else 1000
    assert example.main(["--steps", str(steps), *["--cpu"] * (name == "cpu")]) == 0
    printed = capsys.readouterr().out
    step, prompt_tokens, decoded, finished = map(int, printed.splitlines()[11].split()[:4])
    assert step == steps and min(prompt_tokens, decoded) > steps and finished > steps // 20
    assert ("memory stayed" in printed) == (name != "cpu")


def test_no_page_is_lost_or_shared(example):
    scheduler = example.Scheduler()
    for _ in range(1000):
        batch = scheduler.step()
        in_use = [page for page in batch[2 * example.SLOTS + 1 :] if page >= 0]
        assert sorted(in_use + scheduler.free_pages) == list(range(example.PAGES))
        assert batch[example.SLOTS] <= example.TOKENS


def test_a_lost_key_is_noticed(example, monkeypatch, capsys):
    attention = instride.attention

    def spoiled(*tensors, seqlens_k, **options):
        return attention(*tensors, seqlens_k=seqlens_k - 1, **options)

    monkeypatch.setattr(instride, "attention", spoiled)
    assert example.main(["--cpu", "--steps", "8"]) == 1
    assert "steps are wrong" in capsys.readouterr().out
