"""The `instride` command, and the benchmarks behind it."""

import functools
import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import instride
from instride import _core
from instride._bench import attention as family
from instride._bench import (
    attention_inputs,
    attention_peers,
    formats,
    gemm,
    gemm_inputs,
    gemm_peers,
    quantized,
    serving,
    serving_inputs,
    sparse,
    suite,
    sweep,
    sweep_rows,
    timing,
)
from instride._bench.attention_inputs import Inputs, Shape
from instride._cli import main
from support import reference

SMALL = {
    "dense": Shape("causal", heads=4, kv_heads=2, d=16, causal=True, batch=2, seq=200),
    "packed": Shape("turns", heads=2, kv_heads=1, d=16, causal=True, lengths=[70, 1, 190]),
    "window": Shape("local", 2, 2, d=24, dv=8, causal=True, batch=1, seq=300, window_left=9),
    "decode": Shape("one row", 4, 1, d=16, causal=False, batch=2, seq=90, queries=1),
}

Gemm = gemm_inputs.Shape
EXPERTS = Gemm("experts", "grouped_mlp", k=32, n=16, rows=[30, 0, 70, 9, 11])
GEMMS = {
    "padded": Gemm("rows", "matmul", k=40, n=24, rows=[150], row_stride=48, dtype="float16"),
    "first": replace(EXPERTS, function="grouped_matmul"),
    "mlp": EXPERTS,
    "moe": replace(EXPERTS, function="moe", choices=3),
    "few": replace(EXPERTS, decoding=[[1, 1], [1, 64]]),
    "step": replace(EXPERTS, from_python=True),
}
QUANTIZED = GEMMS | {
    "padded": replace(GEMMS["padded"], k=256, row_stride=272),
    "few": Gemm("few", "matmul", k=256, n=24, decoding=[[1, 1], [64, 64]]),
}
# The GPU's rows, on small shapes.
QUANTIZED_ROWS = {
    name: {mode: kinds for row in rows for mode, kinds in quantized.ROWS["cuda"][row].items()}
    for name, rows in [
        ("padded", ["G3", "G1"]),
        ("first", ["G4"]),
        ("mlp", ["M3"]),
        ("few", ["N1"]),
        ("step", ["step"]),
    ]
}

SPARSE = {
    "S": sparse.Shape("few keys", "attention", 20, 90, 24, 3, 576, also_deterministic=True),
    "I": sparse.Shape("causal", "indexer", 20, 90, 24, index_heads=4),
    "L": sparse.Shape("both", "loss", 40, 90, 24, 3, 512, index_heads=4),
}

SERVING = {
    name: serving_inputs.Shape("small", kind, groups, heads=4, kv_heads=2, d=16)
    for name, kind, groups in [
        ("D", "decode", [(3, 1, 100)]),
        ("P", "prefill", [(1, 70, 70), (2, 9, 50)]),
        ("chunk", "prefill", [(1, 20, 90)]),
        ("mixed", "mixed", [(3, 1, 100), (2, 30, 45)]),
        ("append", "append", [(1, 70, 70), (2, 9, 50)]),
        ("append1", "append", [(3, 1, 100)]),
        ("merge", "merge", [(2, 30, 30)]),
    ]
}


@pytest.fixture
def bench(monkeypatch, capsys, tmp_path):
    """Runs the command on small workloads. Gives its status, its output and its JSON results."""
    monkeypatch.setattr(family, "shapes", lambda device: SMALL)
    monkeypatch.setattr(family, "_HOST_CALLS", 6)
    monkeypatch.setattr(gemm, "shapes", lambda device: GEMMS)
    monkeypatch.setattr(gemm, "_HOST_SAMPLES", 3)
    monkeypatch.setitem(formats.SHAPES, "cpu", {"Q": (300, 160)})
    monkeypatch.setattr(quantized, "shapes", lambda device: QUANTIZED)
    monkeypatch.setitem(quantized.ROWS, "cpu", QUANTIZED_ROWS)
    monkeypatch.setattr(sparse, "shapes", lambda device: SPARSE)
    monkeypatch.setattr(serving, "shapes", lambda device: SERVING)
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


def test_info_says_why_it_sees_no_gpu():
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "instride", "info"]
    printed = subprocess.run(command, env=hidden, capture_output=True, text=True, check=True).stdout
    assert re.search(r"No GPU: .*(driver|build|device)", printed)


def test_rows_name_their_kernels_and_load_without_them(bench, tmp_path):
    status, printed, results = bench("mlp", "--peer", "none")
    x = torch.ones(8, 8)
    (kernel,) = instride.explain(instride.matmul, x, x).kernels
    assert status == 0 and {result["kernels"] for result in results} == {kernel}
    assert f"mlp: cpu forward runs {kernel}" in printed.out

    document = json.loads((tmp_path / "results.json").read_text())
    for result in document["results"]:
        del result["kernels"]
    (tmp_path / "unnamed.json").write_text(json.dumps(document))
    assert main(["bench", "--load", str(tmp_path / "unnamed.json")]) == 0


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


@pytest.mark.parametrize("package", ["torch", "matplotlib", "ml_dtypes"])
def test_a_missing_package_is_named(bench, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    status, printed, _ = bench("--plot", "chart.png")
    assert status == 2
    assert f"pip install {package}" in printed.err


def test_list_names_the_built_in_workloads(capsys):
    assert main(["bench", "--device", "cpu", "--list"]) == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert names == [
        *attention_inputs.shapes("cpu"),
        *gemm_inputs.shapes("cpu"),
        *formats.SHAPES["cpu"],
        *(f"{name}q" for name in quantized.ROWS["cpu"]),
        *sparse.shapes("cpu"),
        *serving.shapes("cpu"),
    ]
    shape = attention_inputs.shapes("cuda")["A2"]
    assert shape.operations("forward") == 4 * 16 * 16384**2 * 128
    assert shape.operations("backward") == 2.5 * shape.operations("forward")


@pytest.mark.parametrize("shape", SMALL.values(), ids=SMALL)
def test_operations_count_the_pairs_that_the_mask_keeps(shape):
    x = Inputs.random(shape, torch.device("cpu"), torch.float32)
    _, lse = reference.attention(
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


def test_gemms_are_reported_in_both_layouts_with_their_own_figures(bench, tmp_path):
    plot = tmp_path / "plot.svg"
    status, printed, results = bench("dense", "products", "--plot", str(plot), direction=None)
    assert status == 0
    assert all(result["status"] == "ok" for result in results)
    assert printed.out.count("workload ") == 2
    assert "Decoding: products" in plot.read_text()

    def rows(name):
        return [result for result in results if result["workload"] == name]

    pairs = [(layout, name) for layout in ("(N,K)", "(K,N)") for name in ("cpu", "pytorch")]
    for name, cases in (("padded", 1), ("first", 1), ("mlp", 2), ("few", 2)):
        assert [(r["layout"], r["contender"]) for r in rows(name)] == pairs * cases
    assert all("float16" in r["what"] and r["error"] > 1e-5 for r in rows("padded"))
    for result in rows("mlp"):
        passes = {"forward": 1, "forward+backward": 3}[result["direction"]]
        operations = passes * 120 * 6 * 32 * 16
        assert result["tflops"] * result["microseconds"] == pytest.approx(operations / 1e6)
    for result in rows("few"):
        weights = 5 * 3 * 32 * 16 * 4
        assert result["weights_gbps"] * result["microseconds"] == pytest.approx(weights / 1e3)
    assert len(rows("moe")) == 8
    for base, routed in zip(rows("moe")[::2], rows("moe")[1::2], strict=True):
        assert base["layout"] == routed["layout"] + " grouped_mlp"
        assert routed["ratio"] == pytest.approx(routed["microseconds"] / base["microseconds"])
    assert [(r["layout"], r["contender"]) for r in rows("step")] == pairs * 4 + pairs[::2] * 2
    assert list(dict.fromkeys(r["what"] for r in rows("step"))) == [
        way + end
        for way in ("", "autograd on the calling thread, ", "two explicit calls, ")
        for end in ("until the calls return", "until the device is idle")
    ]


def test_each_way_of_taking_a_step_uses_autograd_as_its_row_says(bench, monkeypatch):
    def watched(call, *_):
        threaded.clear()
        with call.context():
            call.run()
        seen.append(tuple(threaded))
        return 1.0

    def grad(*arguments, real=torch.autograd.grad, **options):
        threaded.append(torch.autograd.is_multithreading_enabled())
        return real(*arguments, **options)

    seen, threaded = [], []
    monkeypatch.setattr(torch.autograd, "grad", grad)
    monkeypatch.setattr(gemm, "median_lone_time", watched)
    assert bench("step", direction="backward")[0] == 0
    assert seen == [(True,)] * 8 + [(False,)] * 8 + [()] * 4
    assert torch.autograd.is_multithreading_enabled()


def test_gemms_take_a_type_and_compile_only_for_a_peer(bench, monkeypatch):
    compiled = []
    monkeypatch.setattr(gemm_peers, "_COMPILES_ON", ("cpu",))
    monkeypatch.setattr(gemm_peers, "_compiled_swiglu", gemm_peers._compiled_swiglu.__wrapped__)
    monkeypatch.setattr(torch, "compile", lambda function, **_: compiled.append(1) or function)
    status, printed, results = bench(
        "products", "--dtype", "bfloat16", "--peer", "none", direction=None
    )
    assert (status, compiled) == (0, [])
    assert {result["contender"] for result in results} == {"cpu"}
    assert ", float16" not in printed.out
    status, _, results = bench("mlp")
    assert compiled
    assert all(result["status"] == "ok" for result in results)


@pytest.mark.parametrize("workload", ["padded", "first", "mlp", "moe"])
def test_a_wrong_product_is_not_timed(bench, monkeypatch, workload):
    def spoiled(*tensors, **options):
        out = getattr(instride, name)(*tensors, **options)
        out[-1, -1] += 0.1
        return out

    name = GEMMS[workload].function
    monkeypatch.setitem(gemm.FUNCTIONS, name, spoiled)
    status, printed, results = bench(workload, "--engine", "cpu")
    assert status == 1
    for result in results:
        is_spoiled = not result["peer"] and "grouped_mlp" not in result["layout"]
        assert (result["status"] == "wrong") == (result["microseconds"] is None) == is_spoiled
    assert "out has error" in printed.out


@pytest.mark.parametrize("workload", ["mlp", "moe"])
@pytest.mark.parametrize("index", range(4), ids=["dx", "dw1", "dw2", "dprobs"])
def test_the_check_of_a_step_sees_each_gradient(workload, index):
    x = gemm_inputs.Inputs.random(GEMMS[workload], torch.device("cpu"), torch.float32)
    step = gemm.step(None, x)
    outputs = step.output(step.run())
    assert 0 < gemm.check(x, outputs, 1) < 1e-4
    outputs[1 + index][-1] *= 1.001
    with pytest.raises(AssertionError, match="has error"):
        gemm.check(x, outputs, 1)


def test_a_failure_while_timing_or_making_inputs_loses_no_other_row(bench, monkeypatch):
    def works_once(x, any_shape):
        results = [torch.matmul(x.x, *x.weights)]
        return timing.Call(results.pop)

    monkeypatch.setattr(gemm_peers, "call", works_once)
    monkeypatch.setitem(GEMMS, "first", replace(GEMMS["first"], k=-1))
    status, printed, results = bench("first", "padded")
    assert status == 1
    assert [result["status"] for result in results] == ["failed", *["ok", "failed"] * 2]
    assert "padded: pytorch failed: pop from empty list" in printed.out
    assert "first: inputs failed" in printed.out


def test_moe_gives_each_expert_the_load_of_its_shape():
    shapes = gemm_inputs.shapes("cuda")
    assert shapes["moe"].out_shape == (16384, 2048)
    assert shapes["moe"].operations == shapes["M2"].operations == 1.5 * shapes["G4"].operations
    narrow = replace(shapes["moe"], k=1, n=1)
    x = gemm_inputs.Inputs.random(narrow, torch.device("cpu"), torch.float32)
    assert x.groups.shape == (16384, 8)
    assert x.groups.flatten().bincount().tolist() == shapes["M2"].rows


def test_formats_are_reported_as_bandwidth_beside_a_copy(bench):
    status, printed, (*ours, copy) = bench("formats", "--dtype", "bfloat16", "--peer", "none")
    assert (status, len(ours), copy["contender"]) == (0, 13, "copy")
    assert copy["gbps"] * copy["microseconds"] == pytest.approx(4 * 300 * 160 / 1e3)
    for result in ours:
        assert result["share"] == pytest.approx(result["gbps"] / copy["gbps"])
        assert f"{result['gbps']:.1f}" in printed.out and f"{result['share']:.0%}" in printed.out
    x = torch.zeros(256, 128)
    for row, result in zip(formats.ROWS, ours, strict=True):
        made = instride.quantize(x, row.format, axis=formats._AXES[row.blocks])
        written = (made.data.nbytes + made.scales.nbytes) / x.numel()
        moved = result["gbps"] * result["microseconds"] * 1e3
        assert moved == pytest.approx((2 + written) * 300 * 160)


@pytest.mark.parametrize("name", ["data", "scales", "tensor_scale"])
def test_a_wrong_quantiser_is_not_timed(bench, monkeypatch, name):
    def spoiled(*arguments, **options):
        made = instride.quantize(*arguments, **options)
        if (buffer := getattr(made, name)) is not None:
            buffer.view(-1)[-1 if name == "data" else 0] += 1
        return made

    monkeypatch.setattr(formats, "quantize", spoiled)
    status, printed, (*ours, copy) = bench("formats", "--engine", "cpu")
    assert (status, copy["status"]) == (1, "ok")
    for result in ours:
        is_spoiled = name != "tensor_scale" or "nvfp4" in result["layout"]
        assert (result["status"] == "wrong") == (result["microseconds"] is None) == is_spoiled
    assert f"{name} has wrong bits" in printed.out


def test_quantised_gemms_stand_beside_the_unquantised_one(bench):
    status, printed, results = bench("quantized", "--dtype", "bfloat16", direction=None)
    assert [r["reason"] for r in results if r["status"] != "ok"] == []
    assert status == 0 and "of unquantised" in printed.out
    ours = [result for result in results if not result["peer"]]
    for result in ours:
        if result["layout"] == "unquantised":
            base = result["microseconds"]
        else:
            assert result["gain"] == pytest.approx(base / result["microseconds"])
    counts = {name: sum(r["workload"] == name + "q" for r in ours) for name in QUANTIZED_ROWS}
    assert counts == {"padded": 28, "first": 2, "mlp": 11 + 5, "few": 66, "step": 6 * 7}
    few = [r for r in results if r["workload"] == "fewq" and r["layout"].startswith("q4_k")]
    assert [result["contender"] for result in few] == ["cpu", "cpu"]
    padded = [r for r in results if r["workload"] == "paddedq" and r["layout"].startswith("q4_k")]
    assert [result["contender"] for result in padded] == ["cpu", "pytorch", "copy"]
    assert few[0]["weights_gbps"] * few[0]["microseconds"] == pytest.approx(24 * 144 / 1e3)
    assert padded[0]["speedup"] == pytest.approx(
        padded[1]["microseconds"] / padded[0]["microseconds"]
    )


def test_formats_and_modes_choose_rows(bench):
    choice = ["--format", "mxfp8", "--format", "nvfp4", "--mode", "weights", "--mode", "reused"]
    _, _, results = bench("firstq", "mlpq", *choice, direction=None)
    assert [(r["direction"], r["layout"]) for r in results if r["gain"]] == [
        ("forward", "mxfp8, precision, weights reused"),
        ("forward", "mxfp8, weights only"),
        ("forward", "nvfp4, weights only"),
        ("forward+backward", "mxfp8, precision, weights reused"),
    ]
    _, _, results = bench("formats", "--format", "nvfp4")
    assert [r["layout"] for r in results] == ["nvfp4 rows", "nvfp4 columns", "copy"]


@pytest.mark.parametrize("workload", ["padded", "first", "mlp"])
@pytest.mark.parametrize("format", ["fp8_block", "mxfp4"])
def test_the_check_of_a_quantised_row_sees_each_result(workload, format):
    x = gemm_inputs.Inputs.random(QUANTIZED[workload], torch.device("cpu"), torch.bfloat16)
    trains = workload == "mlp" and format == "fp8_block"
    x = quantized._quantized(x, format, "reused" if trains else "both")
    call = (gemm.step if trains else gemm.forward)(None, x)
    outputs = call.output(call.run())
    assert quantized.check(x, None, outputs, 1) > 0
    for result in outputs if trains else [outputs]:
        right = result.clone()
        result[-1] += 0.05 * result.abs().max()
        with pytest.raises(AssertionError, match="has error"):
            quantized.check(x, None, outputs, 1)
        result.copy_(right)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_sparse_has_a_row_for_each_operation(bench, dtype):
    status, _, results = bench("sparse", "--dtype", dtype, direction=None)
    assert status == 0
    assert all(r["status"] == "ok" and r["microseconds"] > 0 for r in results)
    assert [(r["what"], r["direction"], r["layout"]) for r in results if not r["peer"]] == [
        ("few keys", "forward", "compact"),
        *(("few keys", "backward", layout) for layout in ("compact", "deterministic")),
        *(("scores", "forward", layout) for layout in ("E4M3", dtype)),
        *(("top 24", "forward", layout) for layout in ("normal", "the indexer's")),
        *(("scores and top 24", "forward", layout) for layout in ("E4M3", dtype)),
        *(("both", direction, "compact") for direction in ("forward", "backward")),
    ]
    assert all(r["speedup"] for r in results if r["what"] == "top 24")


@pytest.mark.parametrize(
    ("workload", "function", "outputs"),
    [
        *[("S", "sparse_attention", 2), ("S", "sparse_attention_backward", 2)],
        *[("I", "indexer_scores", 1), ("I", "topk", 2), ("I", "indexer_topk", 2)],
        *[("L", "indexer_loss", 1), ("L", "indexer_loss_backward", 3)],
    ],
)
def test_a_wrong_sparse_result_is_not_timed(bench, monkeypatch, workload, function, outputs):
    real = getattr(instride, function)
    direction = "backward" if function.endswith("backward") else "forward"

    @functools.wraps(real)
    def spoiled(**arguments):
        results = real(**arguments)
        x = results if torch.is_tensor(results) else results[which]
        (x[-1] if x.dim() else x).add_(0.1 if x.is_floating_point() else -1)
        return results

    monkeypatch.setattr(sparse, function, spoiled)
    for which in range(outputs):
        status, _, results = bench(workload, direction=direction)
        assert (status, {r["status"] for r in results} - {"ok"}) == (1, {"wrong"}), which


def test_sparse_workloads_name_distinct_keys_and_count_their_operations():
    settings = suite.settings_for("cpu", None, None, None, None, "both", False)
    for shape in SPARSE.values():
        inputs = sparse.Inputs(shape, settings)
        indices = inputs.indices()
        assert all(len(set(row)) == shape.topk for row in indices.tolist())
        assert (indices < inputs.ends()[:, None]).all() == (shape.kind != "attention")
    shapes = sparse.shapes("cuda")
    assert shapes["S1"].operations("forward") == 2 * 4096 * 2048 * 128 * (576 + 512)
    assert shapes["S1"].operations("backward") == pytest.approx(5.91e12, rel=1e-3)
    assert shapes["I1"].operations("forward") == pytest.approx(2.062e12, rel=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_serving_is_reported_beside_what_it_should_match(bench, dtype):
    status, printed, results = bench("serving", "--dtype", dtype)
    assert status == 0
    assert all(result["status"] == "ok" for result in results), printed.out
    rows = {(r["workload"], r["layout"], r["contender"]): r for r in results}
    assert len(rows) == len(results) == 32

    def time(*key):
        return rows[key]["microseconds"]

    decode = rows["D", "pages of 16", "cpu"]
    peer = time("D", "pages of 16", "pytorch")
    assert decode["speedup"] == pytest.approx(peer / decode["microseconds"])
    e4m3 = rows["D", "E4M3", "cpu"]
    assert e4m3["gbps"] * e4m3["microseconds"] == pytest.approx(2 * 300 * 2 * 16 / 1e3)
    for name, layout, base in [("P", "pages of 16", "unpaged"), ("mixed", "one call", "two calls")]:
        ratio = time(name, layout, "cpu") / time(name, base, "cpu")
        assert rows[name, layout, "cpu"]["ratio"] == pytest.approx(ratio)
    assert rows["merge", "compact", "cpu"]["share"] > 0
    assert rows["append", "E4M3", "cpu"]["share"] > 0


def test_a_wrong_serving_result_is_not_timed(bench, monkeypatch):
    def spoiled(name, operand):
        function = getattr(instride, name)

        @functools.wraps(function)
        def call(**arguments):
            return function(**arguments | {operand: arguments[operand] * 1.2})

        monkeypatch.setattr(serving, name, call)

    spoiled("attention", "q")
    spoiled("append_to_cache", "v")
    spoiled("merge_attention", "lse_b")
    status, _, results = bench("serving")
    assert status == 1
    for result in results:
        assert (result["status"] == "wrong") == (result["microseconds"] is None) != result["peer"]


def test_the_sweep_prints_each_row_and_ends_with_the_losses(bench, monkeypatch):
    peer_times = iter(range(110, 0, -2))

    def losing(calls, device, brief):
        assert brief
        return [100.0, next(peer_times)]

    monkeypatch.setattr(family, "median_times", losing)
    status, printed, results = bench("sweep", direction=None)
    assert [r["reason"] for r in results if r["status"] != "ok"] == []
    assert status == 0
    assert all(f"] {name}, at" in printed.out for name in sweep_rows.rows("cpu"))
    lost = sorted(
        (r["speedup"], r["workload"]) for r in results if r["speedup"] < 1 and not r["peer"]
    )
    lines = printed.out.partition("worst first:\n")[2].splitlines()
    assert len(lost) > 5
    assert [line.split()[0] for line in lines] == [name for _, name in lost]


def test_the_sweep_takes_patterns_and_outlives_a_row_that_fails(bench, monkeypatch):
    huge = replace(SMALL["dense"], batch=1 << 50)
    rows = {"a/huge": huge, "a/small": SMALL["dense"], "b": SMALL["dense"]}
    monkeypatch.setattr(sweep, "rows", lambda device: rows)
    status, printed, results = bench("a/*")
    assert status == 1
    assert [(r["workload"], r["status"]) for r in results if not r["peer"]] == [
        ("a/huge", "failed"),
        ("a/small", "ok"),
    ]
    assert "a/huge: inputs failed" in printed.out


def test_an_interrupted_run_keeps_its_results(bench, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(gemm, "speed", interrupt)
    status, printed, results = bench("dense", "matmul/*")
    assert (status, {r["workload"] for r in results}) == (1, {"dense"})
    assert "Interrupted" in printed.err


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("option", ["bias", "dropout"])
def test_the_sweep_sees_an_option_that_is_ignored(bench, monkeypatch, option, direction):
    def spoiled(*tensors, **options):
        del options[option]
        return instride.attention(*tensors, **options)

    monkeypatch.setattr(family, "attention", spoiled)
    status, _, results = bench(f"*/{option}=*", "--engine", "cpu", direction=direction)
    assert status == 1
    assert all(r["status"] == ("ok" if r["peer"] else "wrong") for r in results)


def test_the_sweep_spans_its_axes_on_a_gpu():
    shapes = sweep_rows.rows("cuda").values()
    attention = [shape for shape in shapes if isinstance(shape, Shape)]
    assert {64, 131072} <= {shape.seq for shape in attention}
    assert {1, 256} <= {shape.batch for shape in attention}
    assert {shape.d for shape in attention} == {32, 40, 64, 80, 96, 112, 128, 160, 192, 256}
    assert all(shape.heads % shape.kv_heads == 0 for shape in attention)
    # PyTorch aligns a causal mask otherwise, and takes no bias beside one.
    assert not any(shape.causal and (shape.queries or shape.bias) for shape in attention)
    mlps = [shape for shape in shapes if isinstance(shape, Gemm) and shape.is_mlp]
    assert {4, 512} <= {len(shape.rows) for shape in mlps}


def test_saved_results_give_the_same_chart_each_time(bench, tmp_path, capsys):
    files = []
    for name in ("dense", "D", "few"):
        bench(name)
        files += ["--load", str((tmp_path / "results.json").rename(tmp_path / f"{name}.json"))]
    document = json.loads((tmp_path / "dense.json").read_text())
    document["results"][0]["speedup"] = 0.37
    (tmp_path / "dense.json").write_text(json.dumps(document))

    def chart(*arguments):
        assert main(["bench", *files, "--plot", str(tmp_path / "chart.svg"), *arguments]) == 0
        return (tmp_path / "chart.svg").read_text()

    whole = chart()
    assert whole == chart() and len(whole) < 40_000
    assert all(x in whole for x in ("0.37x PyTorch", "Decoding: attention", "Decoding: products"))
    assert "Decoding" not in chart("attention")

    (tmp_path / "other.json").write_text(json.dumps(document | {"device": "another"}))
    for arguments, message in [
        (["--load", str(tmp_path / "other.json")], "differ in device"),
        (["--load", str(tmp_path / "chart.svg")], "not a file from --json"),
        (["A99"], "WORKLOAD is A99"),
    ]:
        assert main(["bench", *files, *arguments]) == 2
        assert message in capsys.readouterr().err


def test_a_saved_field_of_the_wrong_type_is_named(bench, tmp_path, capsys):
    bench("dense")
    path = tmp_path / "results.json"
    document = json.loads(path.read_text())
    row = document["results"][0]

    def refusal(document):
        path.write_text(json.dumps(document))
        assert main(["bench", "--load", str(path), "--plot", str(tmp_path / "chart.svg")]) == 2
        return capsys.readouterr().err

    def others(value):
        return [[[]], {"a": 1}, 1 if isinstance(value, (str, bool)) else True]

    for name, value in document.items():
        for wrong in [*others(value), None]:
            assert f": {name}" in refusal(document | {name: wrong})
    figures = [("speedup", x) for x in ("2", -1, float("nan"), 10**400)]
    words = [("status", "fine"), ("direction", "up"), ("workload", None)]
    for name, wrong in [(key, x) for key in row for x in others(row[key])] + figures + words:
        assert f"results[1].{name}" in refusal(document | {"results": [row, row | {name: wrong}]})
    assert "it must be dict" in refusal([document])


def test_with_no_peer_the_chart_has_rates(bench, tmp_path):
    assert bench("few", "--peer", "none", "--plot", str(tmp_path / "chart.svg"))[0] == 0
    assert "GB/s of weights" in (tmp_path / "chart.svg").read_text()
