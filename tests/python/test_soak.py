"""A short slice of the soak test, and that it notices each kind of fault."""

import re
import subprocess
import sys

import pytest
import torch

import soak
from instride import _core
from support import soak_cases, soak_worker
from support.harness import engines

FIRST_SEED = 1_000_000  # Far from those of the random tests.


def run_soak(*arguments):
    command = [sys.executable, soak.__file__, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def failures_of(round):
    return [failure for *_, failure in soak_worker.play(round)[0] if failure]


@pytest.mark.parametrize(
    ("mode", "cases"), [("plain", 60), ("corrupt", 60), ("crowded", 24), ("large", 4)]
)
def test_a_slice(engine, mode, cases):
    for round in soak.rounds(FIRST_SEED, cases, [engine.name], [mode]):
        failures = failures_of(round)
        assert not failures, "\n".join([f"Replay: {round.replay()}", *failures])


def test_every_operation_is_drawn():
    missing = set(_core.OPERATIONS)
    for seed in range(2000):
        missing.discard(soak_cases.draw("cpu", seed).name.split()[0])
        if not missing:
            break
    assert not missing


def element_before(x):
    return x.as_strided((), (), x.storage_offset() - 1)


def first_input(case):
    return next(x for x in case.call.arguments.values() if torch.is_tensor(x))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda case: element_before(case.workspace).zero_(), "around the workspace"),
        (lambda case: element_before(case.outputs["out"]).zero_(), "around out"),
        (lambda case: element_before(first_input(case)).zero_(), "around an input"),
        (lambda case: case.outputs["out"].fill_(1e4), "AssertionError: out"),
    ],
    ids=["workspace", "output", "input", "values"],
)
def test_a_fault_is_noticed(monkeypatch, fault, message):
    monkeypatch.setattr(soak_cases, "_SHARES", {soak_cases._product: 1})
    run, spoilt = soak_cases.Case.run, []

    def faulty_run(case):
        run(case)
        if "out" in case.outputs:
            spoilt.append(fault(case))

    monkeypatch.setattr(soak_cases.Case, "run", faulty_run)
    failures = [x for r in soak.rounds(FIRST_SEED, 6, ["cpu"], ["corrupt"]) for x in failures_of(r)]
    assert len(failures) == len(spoilt) > 0 and all(message in x for x in failures)


def test_the_competing_kernel_compiles():
    pytest.importorskip("cuda.bindings.nvrtc")
    from support.soak_crowd import compile_competitor

    assert b"occupy" in compile_competitor(9, 0)


@pytest.mark.parametrize("name", engines("cpu", "sm90"))
def test_the_command_counts_its_cases(name):
    result = run_soak("--engines", name, "--modes", "crowded", "--seed", FIRST_SEED, "--cases", 12)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"^all +12\n12 cases in \d+ s, 0 failed", result.stdout, re.MULTILINE)
    assert ("of 3 crowds met" in result.stdout) == (name != "cpu")


def test_a_case_that_takes_too_long_is_named():
    round = soak.Round(FIRST_SEED, "cpu", "large")
    result = run_soak(*round.replay().split()[2:], "--timeout", 0)
    assert result.returncode == 1
    assert f"Replay: {round.replay()}\nIt hangs" in result.stdout
