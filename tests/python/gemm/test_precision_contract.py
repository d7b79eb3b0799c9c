"""The promises of docs/contract.md, observed on GEMMs of quantised operands."""

import warnings

import pytest
import torch

import instride
from support import observers
from support.gemm import UNALIGNED
from support.harness import NAN, Engine, engines
from support.kernels import forcing
from support.precision import EIGHT_BIT, GGUF, MADE, WEIGHTS, ScaledCall, matmul

SIZES = [70, 0, 141, 9]
# Between them they reach every kind of kernel and of workspace.
CALLS = {
    "matmul-q4_k": ("matmul", {"b": "q4_k"}),
    "matmul-nvfp4": ("matmul", {"precision": "nvfp4"}),
    "weight_gradient-packed": ("weight_gradient", {"a": "mxfp8-flat", "w": "mxfp8-packed"}),
    "mlp-mxfp8": ("mlp", {"precision": "mxfp8"}),
    "mlp-nvfp4": ("mlp", {"precision": "nvfp4"}),
    "mlp_backward-mxfp8": ("mlp_backward", {"precision": "mxfp8"}),
    "mlp_backward-fp8_block": ("mlp_backward", {"precision": "fp8_block"}),
    "moe-mxfp4": ("moe", {"w1": "mxfp4", "w2": "mxfp4"}),
    "moe-fp8_block": ("moe", {"precision": "fp8_block"}),
    "moe_backward-mxfp8": ("moe_backward", {"precision": "mxfp8"}),
    "moe_backward-fp8_block": ("moe_backward", {"precision": "fp8_block"}),
}
calls = pytest.mark.parametrize("name", CALLS)
fastest = pytest.mark.parametrize("engine", engines("cpu", "sm90"), indirect=True)


def busy_call(engine, name, sizes=SIZES, rest=20):
    form, options = CALLS[name]
    h = 4096 if form == "matmul" else 136  # A GPU splits this K.
    without = "all" if form == "weight_gradient" else ()
    return ScaledCall(engine, form, sizes, h, 72, rest=rest, without=without, **options)


@calls
def test_pytorch_only_allocates_the_outputs_and_the_workspace(engine, name):
    call = busy_call(engine, name)
    observers.assert_pytorch_only_allocates_outputs_and_workspace(call)
    observers.assert_no_value_is_read_through_pytorch(call)
    observers.assert_explain_allocates_and_writes_nothing(call, call.blank_outputs())


@calls
def test_a_call_is_only_kernels_and_never_waits(gpu_engine, name):
    call = busy_call(gpu_engine, name)
    observers.assert_device_allocator_sees_only_workspace(call)
    observers.assert_sync_debug_mode_finds_nothing(call)
    observers.launched_kernels(call)
    # Some GPUs have no more shared memory. `gemm_decode` takes what the GPU at hand has.
    if gpu_engine.name == "sm80":
        with forcing("gemm_dequant"):
            kernels = observers.launched_kernels(call)
        assert max(kernel.sharedMemBytes for kernel in kernels) <= 99 * 1024


@pytest.mark.parametrize("b", ["mxfp8", "nvfp4", "q6_k"])
def test_no_dequantised_copy_goes_to_the_workspace(engine, b):
    call = matmul(engine, 2, 512, 256, None, b)
    plain = call.explain(b=torch.empty(512, 256, dtype=call.dtype, device=engine.device))
    assert call.explain().workspace_bytes < plain.workspace_bytes + 512 * 256


@calls
def test_the_workspace_may_hold_anything(engine, name):
    observers.assert_workspace_may_hold_anything(busy_call(engine, name))


@calls
def test_a_graph_replays_with_new_offsets_and_ids(engine, name):
    """On the CPU, a call with the same buffers stands for the graph."""
    call = busy_call(engine, name, [1, 1, 1], 597)
    outputs, workspace = call.blank_outputs(), observers.guarded_workspace(call)

    def replay():
        call.run_into(workspace=workspace, **outputs)

    if engine.device.type == "cuda":
        replay = observers.capture(replay)[0].replay
    for sizes in ([300, 1, 299], [0, 0, 0], [17, 130, 5]):
        new = busy_call(engine, name, sizes, 600 - sum(sizes))
        for buffer, values in zip(call.buffers().values(), new.buffers().values(), strict=True):
            buffer.copy_(values)
        for output in outputs.values():
            output.fill_(NAN)
        replay()
        assert new.explain() == call.explain()
        assert new.agree(tuple(outputs.values()), new.run_into(**new.blank_outputs())), sizes
    new.judge(tuple(outputs.values()))


@calls
def test_guard_bands_around_unaligned_outputs(engine, name):
    call = busy_call(engine, name)
    assert call.laid_out(**dict.fromkeys(call.output_names, UNALIGNED)).gives(call.check())


def test_work_goes_on_the_current_stream(gpu_engine):
    observers.assert_work_goes_on_current_stream(busy_call(gpu_engine, "moe_backward-mxfp8"), "x")


@pytest.mark.parametrize("name", ["mlp-nvfp4", "mlp_backward-fp8_block"])
def test_threads_and_streams_run_at_once(engine, name):
    observers.assert_threads_and_streams_run_at_once([busy_call(engine, name) for _ in range(3)], 5)


@fastest
@pytest.mark.parametrize("format", [*MADE, *GGUF])
@pytest.mark.parametrize("k", [2880, 4096], ids="k{}".format)
def test_the_fastest_engine_serves_weights_as_models_store_them(engine, format, k):
    """Rows of GGUF blocks are aligned if they hold a multiple of 16 blocks."""
    kind = next(kind for kind in WEIGHTS if kind.split("-")[0] == format)
    call = matmul(engine, 16, 4096 if format in GGUF else k, 8, None, kind)
    assert call.with_kinds(b=f"{kind}-compact").explain(engine=None).engine == engine.name


@fastest
@pytest.mark.parametrize("precision", MADE)
def test_the_fastest_engine_serves_what_quantize_makes(engine, precision):
    x, w = engine.randn(40, 256), engine.randn(3, 384, 256)
    offsets, options = engine.ints([9, 9, 40]), {"precision": precision}
    a, stack = instride.quantize(x, precision), instride.quantize(w, precision).mT
    requests = [
        (instride.matmul, (a, instride.quantize(w[0], precision).T), {}),
        (instride.grouped_matmul, (a, stack, offsets), {}),
        (instride.grouped_glu, (x, stack, offsets), {}),
    ]
    for weight in (w.mT, w.mT.contiguous()):
        made = instride.quantize_weight(weight, precision)
        requests += [(instride.grouped_glu, (x, w1, offsets), options) for w1 in (weight, made)]
        if precision in EIGHT_BIT:
            arguments = engine.randn(40, 384), made, offsets, engine.randn(40, 512)
            requests += [(instride.grouped_glu_backward, arguments, options)]
    if precision in EIGHT_BIT:
        columns = instride.quantize(x, precision, axis=-2, offsets=offsets)
        requests += [(instride.grouped_matmul, (columns.T, columns, offsets), {})]
    served = [instride.explain(f, *arguments, **more).engine for f, arguments, more in requests]
    assert served == [engine.name] * len(requests)


@pytest.mark.usefixtures("nothing_warned_yet")
@fastest
@pytest.mark.parametrize(
    ("form", "kinds"),
    [
        ("matmul", {"b": "mxfp8-unaligned"}),
        ("matmul", {"b": "mxfp8-blocks_across"}),
        ("matmul", {"a": "mxfp8"}),
        ("matmul", {"a": "q8_0", "b": "mxfp8"}),
        ("matmul", {"a": "mxfp4-stored_across", "b": "mxfp4"}),
        ("matmul", {"b": "q4_0-stored_across"}),
        ("matmul", {"b": "q8_0-compact"}),
        ("weight_gradient", {"a": "mxfp8-ungrouped", "w": "mxfp8"}),
        ("weight_gradient", {"a": "fp8_block", "precision": "fp8_block"}),
        ("moe", {"x": "mxfp8", "w1": "mxfp8"}),
    ],
    ids=str,
)
def test_what_sm90_declines_goes_to_sm80_with_one_warning(engine, form, kinds):
    """The cpu engine serves it, and has nothing to warn of."""
    declines = engine.name == "sm90"
    serving = Engine("sm80") if declines else engine
    call = ScaledCall(serving, form, SIZES, 96, 40, without="all", **kinds)
    explanation, expected = call.explain(engine=None), call.check()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert call.gives(expected, engine=None) and call.gives(expected, engine=None)
    assert explanation.engine == serving.name
    assert [w.category for w in caught] == [instride.LayoutWarning] * declines
    if declines:
        message = str(caught[0].message)
        assert any(f"sm90 cannot address {name}: " in message for name in call.operands)
        assert explanation.declined["sm90"] in message
        with pytest.raises(instride.Unsupported) as refusal:
            call.run(engine="sm90")
        assert explanation.declined["sm90"] in str(refusal.value)
