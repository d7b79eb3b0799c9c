"""The promises of docs/contract.md, observed on `quantize` and `dequantize`."""

import pytest
import torch

import instride
from instride._reference.formats import COLUMNS, ROWS, SQUARES
from support import observers
from support.formats import Quantize, each_engine, on_gpu, values
from support.gemm import STRIDED
from support.harness import Engine, Operators, guards_hold

# These reach every kind of kernel.
FORMS = {
    "rows": ("mxfp8", ROWS, "packed"),
    "tensor scale": ("nvfp4", COLUMNS, "plain"),
    "squares": ("fp8_block", SQUARES, "plain"),
    "groups": ("mxfp8", COLUMNS, "packed", [70, 70, 211]),
}


def making(engine, form, seed=0):
    """No input is compact."""
    layouts = {"x": {"pad": 8}, "data": {"pad": 16}, "offsets": STRIDED}
    return Quantize(engine, values(230, 144, seed=seed), *FORMS[form], layouts=layouts)


@pytest.fixture(params=[(form, way) for form in FORMS for way in ("make", "read")], ids="-".join)
def call(request, engine):
    form, way = request.param
    return making(engine, form) if way == "make" else making(engine, form).inverse()


@each_engine
class TestOnEachEngine:
    def test_pytorch_only_allocates_the_outputs_and_the_workspace(self, call):
        observers.assert_pytorch_only_allocates_outputs_and_workspace(call)

    def test_explain_names_the_kernel(self, call, engine):
        operation = "quantize" if isinstance(call, Quantize) else "dequantize"
        kind = "cpu" if engine.name == "cpu" else "tiled"
        assert list(call.explain().kernels) == [f"{operation}_{kind}"]

    def test_the_workspace_may_hold_anything(self, call):
        observers.assert_workspace_may_hold_anything(call)

    def test_no_value_is_read_through_pytorch(self, call):
        observers.assert_no_value_is_read_through_pytorch(call)

    def test_explain_allocates_nothing_and_nothing_is_printed(self, call, capfd):
        with Operators() as operators:
            assert call.explain().engine == call.engine.name
        assert operators.seen == []
        call.check(engine=None)
        with pytest.raises(instride.Unsupported):
            call.run(engine="sm80" if call.engine.name == "cpu" else "cpu")
        assert capfd.readouterr() == ("", "")

    @pytest.mark.parametrize("form", FORMS)
    def test_a_graph_replays_with_new_values_and_offsets(self, engine, form):
        """On the CPU, calls with the same buffers stand for the graph."""
        call = making(engine, form)
        reading = call.inverse()
        buffers, out = call.blank_outputs(), reading.blank_outputs()
        offsets = {name: x for name, x in call.arguments.items() if name == "offsets"}

        def replay():
            call.run_into(**buffers)
            reading.run_into(**buffers, **offsets, **out)

        if engine.device.type == "cuda":
            replay = observers.capture(replay)[0].replay
        # The values shrink, so a maximum that is left from the last replay would show.
        for seed, ends in enumerate([[1, 229, 230], [0, 0, 0], [0, 130, 135]], 1):
            x = values(230, 144, seed=seed) / 64**seed
            new = Quantize(engine, x, *FORMS[form][:3], ends if offsets else None)
            for name, tensor in new.arguments.items():
                call.arguments[name].copy_(tensor)
            replay()
            new.judge(buffers.values())
            new.inverse().judge(out.values())
        assert guards_hold(buffers | out)

    def test_threads_and_streams_run_at_once(self, engine):
        calls = [making(engine, form, seed) for seed, form in enumerate([*FORMS, "tensor scale"])]
        observers.assert_threads_and_streams_run_at_once([*calls, calls[-2].inverse()], times=5)


@on_gpu
class TestOnAGpu:
    def test_a_graph_holds_only_kernels(self, call):
        kernels = observers.launched_kernels(call)
        assert max(kernel.sharedMemBytes for kernel in kernels) <= 99 * 1024

    def test_sync_debug_mode_finds_nothing(self, call):
        observers.assert_sync_debug_mode_finds_nothing(call)

    def test_a_call_may_be_a_threads_first_cuda_work(self, call):
        observers.assert_may_be_a_threads_first_cuda_work(call)

    def test_the_device_allocator_sees_only_the_workspace(self, engine):
        observers.assert_device_allocator_sees_only_workspace(making(engine, "tensor scale"))

    @pytest.mark.parametrize("form", ["tensor scale", "groups"])
    def test_a_call_returns_while_its_stream_is_busy(self, engine, form):
        observers.assert_returns_while_stream_is_busy(making(engine, form))

    def test_work_goes_on_the_current_stream(self, engine):
        call = making(engine, "tensor scale")
        observers.assert_work_goes_on_current_stream(call, "x")
        observers.assert_work_goes_on_current_stream(call.inverse(), "tensor_scale")


def test_sm90_may_be_forced(sm90):
    for form in FORMS:
        assert making(sm90, form).check_both_ways().is_cuda


def test_wrapping_and_transposing_copy_nothing():
    call = making(Engine("cpu"), "tensor scale").inverse()
    with Operators() as operators:
        view = call.wrapped()
    assert operators.seen == []
    for name, x in call.arguments.items():
        assert getattr(view, name).data_ptr() == getattr(view.mT, name).data_ptr() == x.data_ptr()
    assert torch.equal(view.mT.dequantize(), view.dequantize().T)
