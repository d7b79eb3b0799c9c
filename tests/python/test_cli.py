"""The `instride` command, and the benchmarks behind it."""

import json
import subprocess
import sys

import pytest
import torch

import instride
from instride import _core, _reference
from instride._bench import attention as family
from instride._bench import attention_inputs, attention_peers, suite, timing
from instride._bench.attention_inputs import Inputs, Shape
from instride._cli import main

SMALL = {
    "dense": Shape("causal", heads=4, kv_heads=2, d=16, causal=True, batch=2, seq=200),
    "packed": Shape("turns", heads=2, kv_heads=1, d=16, causal=True, lengths=[70, 1, 190]),
    "window": Shape("local", 2, 2, d=24, dv=8, causal=True, batch=1, seq=300, window_left=9),
    "decode": Shape("one row", 4, 1, d=16, causal=False, batch=2, seq=90, queries=1),
}


@pytest.fixture
def bench(monkeypatch, capsys, tmp_path):
    """Runs the command on small workloads. Gives its status, its output and its JSON results."""
    monkeypatch.setattr(family, "shapes", lambda device: SMALL)
    monkeypatch.setattr(family, "_HOST_CALLS", 6)
    monkeypatch.setattr(timing, "_PAUSE_MS", 0)
    monkeypatch.setattr(suite, "match_cpu_threads", lambda: None)

    def run(*arguments, direction="forward"):
        path = tmp_path / "results.json"
        usual = ["--device", "cpu", "--json", str(path)]
        status = main(
            ["bench", *usual, *(["--direction", direction] if direction else []), *arguments]
        )
        results = json.loads(path.read_text())["results"] if path.exists() else None
        return status, capsys.readouterr(), results

    return run


def test_info_lists_devices_and_engines_without_a_framework():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "instride", "info"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert instride.__version__ in run.stdout
    assert all(device["name"] in run.stdout for device in _core.devices())
    assert all(serves in run.stdout for serves in _core.build_info()["engines"].values())
    assert not {"torch", "numpy"} & set(run.stderr.split())


def test_bench_reports_a_table_json_and_a_plot(bench, tmp_path):
    plot = tmp_path / "plot.png"
    status, printed, results = bench(*SMALL, "host", "--plot", str(plot), direction=None)
    assert status == 0
    assert "[5/5] host" in printed.err
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert all(r["status"] == "ok" for r in results if r["workload"] != "window")
    for direction in ("forward", "backward"):
        ours, theirs = (
            r for r in results if (r["workload"], r["direction"]) == ("dense", direction)
        )
        assert (ours["contender"], theirs["contender"]) == ("cpu", "pytorch")
        assert 0 < ours["error"] < 1e-5
        assert ours["speedup"] == pytest.approx(theirs["microseconds"] / ours["microseconds"])
        operations = SMALL["dense"].operations(direction)
        assert ours["tflops"] == pytest.approx(operations / ours["microseconds"] / 1e6)
        assert f"{ours['microseconds']:.1f}" in printed.out
    assert "window: pytorch unsupported" in printed.out
    host = [result for result in results if result["workload"] == "host"]
    assert len(host) == 8
    assert all(result["microseconds"] > 0 for result in host)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_bench_takes_a_type_layouts_and_no_peer(bench, direction):
    layouts = ["--layout", "fused", "--layout", "head-major"]
    status, printed, results = bench(
        "packed", "--dtype", "float16", "--peer", "none", *layouts, direction=direction
    )
    assert status == 0
    assert [(r["layout"], r["speedup"]) for r in results] == [("fused", None), ("head-major", None)]
    assert all(result["error"] > 1e-5 for result in results)
    assert "float16" in printed.out


def test_a_wrong_result_is_not_timed(bench, monkeypatch):
    def spoiled(*tensors, **options):
        out = instride.attention(*tensors, **options)
        out[-1, -1, -1, -1] += 0.01
        return out

    monkeypatch.setattr(family, "attention", spoiled)
    status, printed, (ours, theirs) = bench("dense", "--engine", "cpu")
    assert status == 1
    assert (ours["status"], ours["microseconds"], theirs["status"]) == ("wrong", None, "ok")
    assert "cpu wrong: in sequence 1" in printed.out


@pytest.mark.parametrize("name", "qkv")
def test_a_wrong_gradient_is_not_timed(bench, monkeypatch, name):
    def spoiled(*tensors, **options):
        tensors["qkv".index(name)].register_hook(lambda gradient: gradient * 1.001)
        return instride.attention(*tensors, **options)

    monkeypatch.setattr(family, "attention", spoiled)
    status, printed, (ours, theirs) = bench("packed", direction="backward")
    assert status == 1
    assert (ours["status"], ours["microseconds"], theirs["status"]) == ("wrong", None, "ok")
    assert f"d{name} has error" in printed.out


@pytest.mark.parametrize("wanted", [False, True])
def test_deterministic_holds_during_each_backward_call_and_no_longer(bench, monkeypatch, wanted):
    seen = set()

    def watched(*tensors, **options):
        tensors[0].register_hook(lambda _: seen.add(torch.are_deterministic_algorithms_enabled()))
        return instride.attention(*tensors, **options)

    monkeypatch.setattr(family, "attention", watched)
    status, printed, _ = bench("dense", *["--deterministic"] * wanted, direction="backward")
    assert (status, seen, "deterministic" in printed.out) == (0, {wanted}, wanted)
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_failing_peer_is_reported_and_not_fatal(bench, monkeypatch):
    def broken(inputs):
        raise RuntimeError("no kernel")

    monkeypatch.setitem(attention_peers.PEERS, "pytorch", broken)
    status, printed, (ours, theirs) = bench("dense")
    assert (status, ours["status"], theirs["status"]) == (0, "ok", "failed")
    assert "pytorch failed: no kernel" in printed.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["A99"], "WORKLOAD is A99; on cpu choose from dense"),
        (["--peer", "cudnn"], "--peer is cudnn; on cpu choose from pytorch"),
        (["--engine", "sm90"], "--engine sm90 does not run"),
        (["--plot", "chart.txt"], "must end in .png"),
    ],
)
def test_bad_usage_is_refused_before_anything_runs(bench, arguments, message):
    status, printed, results = bench(*arguments)
    assert (status, results) == (2, None)
    assert message in printed.err


@pytest.mark.parametrize("package", ["torch", "matplotlib"])
def test_a_missing_package_is_named(bench, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    status, printed, _ = bench("--plot", "chart.png")
    assert status == 2
    assert f"pip install {package}" in printed.err


def test_list_names_the_built_in_workloads(capsys):
    assert main(["bench", "--device", "cpu", "--list"]) == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert names == list(attention_inputs.shapes("cpu"))
    shape = attention_inputs.shapes("cuda")["A2"]
    assert shape.operations("forward") == 4 * 16 * 16384**2 * 128
    assert shape.operations("backward") == 2.5 * shape.operations("forward")


@pytest.mark.parametrize("shape", SMALL.values(), ids=SMALL)
def test_operations_count_the_pairs_that_the_mask_keeps(shape):
    x = Inputs.random(shape, torch.device("cpu"), torch.float32)
    _, lse = _reference.attention(
        x.q, x.k, x.v, dtype=torch.float64, scale=0, cu_seqlens_q=x.cu_seqlens, **shape.mask
    )
    pairs = round(lse.exp().sum().item())
    assert shape.operations("forward") == 2 * pairs * (x.q.shape[-1] + x.v.shape[-1])


def test_layouts_change_strides_and_no_value():
    x = Inputs.random(SMALL["dense"], torch.device("cpu"), torch.float32)
    for layout, strides in (("fused", (25600, 128, 16, 1)), ("head-major", (6400, 16, 3200, 1))):
        stored = x.stored(layout)
        assert stored.k.stride() == strides
        assert all(map(torch.equal, (stored.q, stored.k, stored.v), (x.q, x.k, x.v)))
