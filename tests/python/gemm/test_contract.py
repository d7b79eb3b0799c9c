"""The seven promises of docs/contract.md, each observed on every form of the GEMM family."""

import numpy as np
import pytest
import torch

import instride
from support import observers
from support.gemm import FORMS, GROUPED, STRIDED, TRANSPOSED, UNALIGNED, Call
from support.harness import GUARD, NAN, Engine, engines, same_bits, surroundings_hold
from support.observers import INT32_MAX, POISONS

SIZES = [70, 0, 141, 9]
BY_OFFSETS, ROUTED = GROUPED[:-2], GROUPED[-2:]
forms = pytest.mark.parametrize("form", FORMS)
grouped_forms = pytest.mark.parametrize("form", GROUPED)
# For tests that keep a GPU busy for long. These reach every kind of kernel.
some_forms = pytest.mark.parametrize("form", ["matmul", *ROUTED])


def k_of(form):
    """A dense GEMM with this K is worth splitting."""
    return 4104 if form == "matmul" else 72


def busy_call(engine, form):
    """Has every optional tensor, and no input compact."""
    call = Call(engine, form, SIZES, k_of(form), 40, rest=20)
    inputs = [name for name in call.tensor_names() if name not in call.output_names]
    layouts = {name: {"pad": 8} if name in call.operands else STRIDED for name in inputs}
    return call.laid_out(**layouts | {"w1": TRANSPOSED} if "w1" in layouts else layouts)


class TestNoAllocationAndNoStagingCopy:
    @forms
    def test_pytorch_only_allocates_the_outputs_and_the_workspace(self, engine, form):
        observers.assert_pytorch_only_allocates_outputs_and_workspace(busy_call(engine, form))

    @forms
    def test_the_device_allocator_sees_only_the_workspace(self, gpu_engine, form):
        observers.assert_device_allocator_sees_only_workspace(busy_call(gpu_engine, form))

    @forms
    def test_a_graph_holds_only_kernels(self, gpu_engine, form):
        kernels = observers.launched_kernels(busy_call(gpu_engine, form))
        if gpu_engine.name == "sm80":  # Some GPUs have no more shared memory.
            assert max(kernel.sharedMemBytes for kernel in kernels) <= 99 * 1024

    def test_the_process_does_not_grow_by_a_broadcast_operand(self):
        """A compact copy of either operand would take 64 MB."""
        grown = observers.kilobytes_grown("""
            import numpy as np, instride
            def step(rows):
                x = np.broadcast_to(np.ones((1, 32), np.float32), (rows, 32))
                assert (instride.matmul(x.T, x) == rows).all()
                offsets = np.array([rows // 2, rows])
                assert (instride.grouped_matmul(x.T, x, offsets) == rows // 2).all()
        """)
        assert grown < 16_000

    @forms
    def test_the_workspace_may_hold_anything(self, engine, form):
        observers.assert_workspace_may_hold_anything(busy_call(engine, form))

    def test_so_may_that_of_a_gemm_with_split_k(self, engine):
        """With a 16-bit result it would need none on sm90."""
        call = Call(engine, "matmul", SIZES, k_of("matmul"), 40, sums=torch.float32)
        assert call.explain().workspace_bytes > 0
        observers.assert_workspace_may_hold_anything(call)


class TestNoHostRoundTrip:
    @forms
    def test_no_value_is_read_through_pytorch(self, engine, form):
        observers.assert_no_value_is_read_through_pytorch(busy_call(engine, form))

    @forms
    def test_sync_debug_mode_finds_nothing(self, gpu_engine, form):
        observers.assert_sync_debug_mode_finds_nothing(busy_call(gpu_engine, form))

    @some_forms
    def test_a_call_returns_while_its_stream_is_busy(self, gpu_engine, form):
        observers.assert_returns_while_stream_is_busy(busy_call(gpu_engine, form))

    @forms
    def test_a_graph_replays_with_new_offsets_and_ids(self, engine, form):
        """On the CPU, a call with the same buffers stands for the graph."""
        call = Call(engine, form, [1, 1, 1], k_of(form), 40, rest=597)
        outputs, workspace = call.blank_outputs(), observers.guarded_workspace(call)

        def replay():
            call.run_into(workspace=workspace, **outputs)

        if engine.device.type == "cuda":
            replay = observers.capture(replay)[0].replay
        for sizes in ([300, 1, 299], [0, 0, 0], [0, 590, 0], [17, 130, 5]):
            new = Call(engine, form, sizes, k_of(form), 40, rest=600 - sum(sizes))
            for name in call.arguments.keys() & call.axes.keys():
                call.arguments[name].copy_(new.arguments[name])
            for output in outputs.values():
                output.fill_(NAN)
            replay()
            assert new.agree(tuple(outputs.values()), new.check()), sizes


class TestNoCompilation:
    def test_a_new_row_count_costs_the_host_what_an_old_one_does(self, engine):
        observers.assert_new_sizes_cost_what_old_ones_do(
            lambda rows: Call(engine, "mlp", [5, rows], 16, 8, without="all", poison=None)
        )

    @grouped_forms
    def test_the_choice_depends_on_no_group_size(self, engine, form):
        calls = [Call(engine, form, sizes, 72, 40) for sizes in ([300, 0, 0], [100, 101, 99])]
        assert calls[0].explain() == calls[1].explain()


class TestServeOrDecline:
    @forms
    def test_explain_allocates_and_writes_nothing(self, engine, form):
        call = busy_call(engine, form)
        observers.assert_explain_allocates_and_writes_nothing(call, call.blank_outputs())

    @pytest.mark.parametrize("engine", engines("cpu", "sm90"), indirect=True)
    @forms
    def test_explain_agrees_with_dispatch(self, engine, form):
        call = busy_call(engine, form)
        assert call.explain(engine=None).engine == engine.name
        assert call.gives(call.check(), engine=None)

    @some_forms
    def test_nothing_is_printed(self, engine, form, capfd):
        call = busy_call(engine, form)
        call.check()
        with pytest.raises(instride.Unsupported):
            call.run(engine="sm80" if engine.name == "cpu" else "cpu")
        assert capfd.readouterr() == ("", "")


class TestUnusedMemoryHasNoEffect:
    """Every `Call` has NaN in its padding, and `check` looks at the guard bands."""

    @grouped_forms
    def test_poison_in_unused_rows_and_empty_groups(self, engine, form):
        def call_with(poison):
            return Call(Engine(engine.name), form, SIZES, 67, 43, rest=150, poison=poison)

        expected = call_with(0).check()
        for poison in POISONS:
            assert call_with(poison).gives(expected), poison

    @grouped_forms
    def test_poison_in_the_other_groups(self, engine, form):
        call = Call(engine, form, [70, 141, 9], 67, 43, k=1)
        own = {name: call.used_by([1], name).to(engine.device) for name in call.tensor_names()}

        def own_results(results):
            return tuple(x.where(own[name], 0) for name, x in results._asdict().items())

        expected = own_results(call.check())
        for poison in POISONS:
            for name in call.arguments.keys() & own.keys() - {"offsets", "expert_ids"}:
                call.arguments[name].masked_fill_(~own[name], poison)
            assert same_bits(own_results(call.run_into(**call.blank_outputs())), expected), poison

    @forms
    @pytest.mark.parametrize(("h", "i"), [(3, 130), (131, 5)])
    def test_guard_bands_around_the_outputs(self, engine, form, h, i):
        call = Call(engine, form, [3, 130, 0, 1], h, i, rest=5)
        expected = call.check()
        for layout in ({"align": 1}, {"pad": 1}, UNALIGNED):
            assert call.laid_out(**dict.fromkeys(call.output_names, layout)).gives(expected)

    @pytest.mark.parametrize("form", BY_OFFSETS)
    def test_results_are_nan_from_the_first_bad_offset_on(self, engine, form):
        call = Call(engine, form, [75] * 4, 72, 40, poison=None)
        workspace = observers.guarded_workspace(call)
        for corrupt, good in [
            ([-5, 100, 200, 300], []),
            ([300, 200, 100, 0], [300]),
            ([150, 150, 20, 290], [150, 150]),
            ([0, 9, 200, 301], [0, 9, 200]),
            ([9, INT32_MAX, -(2**31), 300], [9]),
            ([50, 2**32 + 60, 2**63 - 1, -(2**63)], [50]),
            ([-(2**32) + 60, 70, 80, 90], []),
        ]:
            used = [0, *good][-1]
            call.give("offsets", engine.ints(good + [used] * (4 - len(good))))
            expected = call.check()
            for name, x in expected._asdict().items():
                x[len(good) if "g" in call.axes[name] else used :] = NAN
            wide = not all(-(2**31) <= value <= INT32_MAX for value in corrupt)
            call.give("offsets", engine.ints(corrupt, torch.int64 if wide else torch.int32))
            results = call.check(workspace=workspace)
            torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)
        assert surroundings_hold(workspace, GUARD)

    @pytest.mark.parametrize(
        ("form", "options"),
        [
            ("weight_gradient", {"beta": 1, "sums": torch.float32}),
            ("mlp", {"interleave": 5}),
            ("mlp_backward", {"accumulate": True, "dtype": torch.float16}),
        ],
    )
    def test_a_bad_offset_under_other_epilogues(self, engine, form, options):
        call = Call(engine, form, [75] * 4, 72, 40, poison=None, **options)
        call.give("offsets", engine.ints([70, 150, 149, 300]))
        assert call.check()[0][-1].isnan().all()

    @pytest.mark.parametrize("form", ["grouped_matmul", "weight_gradient"])
    @pytest.mark.parametrize("first", [255, 256, 700])
    def test_bad_offsets_late_in_a_long_run(self, engine, form, first):
        call = Call(engine, form, [1] * 1100, 16, 8, poison=None)
        call.arguments["offsets"][first::300] -= 2
        out = call.check().out
        assert out[:first].isfinite().all() and out[first:].isnan().all()

    @pytest.mark.parametrize("form", ROUTED)
    def test_ids_out_of_range_are_skipped(self, engine, form):
        call = Call(engine, form, SIZES, 72, 40, rest=150, k=3)
        expected, ids = call.check(), call.arguments["expert_ids"]
        workspace = observers.guarded_workspace(call)
        for dtype, values in [
            (torch.int32, [len(SIZES), -2, 2**16, INT32_MAX, -(2**31)]),
            (torch.int64, [len(SIZES), 2**32, 2**32 + 2, -(2**32), 2**63 - 1, -(2**63)]),
        ]:
            for value in values:
                call.give("expert_ids", ids.to(dtype).masked_fill(ids < 0, value))
                assert call.gives(expected, workspace=workspace), value
        assert surroundings_hold(workspace, GUARD)


class TestNoFavouriteFramework:
    def test_a_numpy_call_does_not_load_pytorch(self):
        loaded = observers.in_new_process("""
            import sys, numpy, instride
            x, w = numpy.ones((2, 3), numpy.float32), numpy.ones((1, 3, 3), numpy.float32)
            out = instride.moe(x, w, w, numpy.zeros((2, 1), int), None, activation="srelu")
            print(round(out.sum()), round(instride.matmul(x, x.T).sum()), "torch" in sys.modules)
        """)
        assert loaded == "162 12 False"

    @some_forms
    def test_work_goes_on_the_current_stream(self, gpu_engine, form):
        call = busy_call(gpu_engine, form)
        observers.assert_work_goes_on_current_stream(call, call.operands[0])

    @some_forms
    def test_threads_and_streams_run_at_once(self, engine, form):
        calls = [busy_call(engine, form) for _ in range(4)]
        observers.assert_threads_and_streams_run_at_once(calls, 10)

    def test_a_threads_first_cuda_work_may_be_a_gemm(self, gpu_engine):
        observers.assert_may_be_a_threads_first_cuda_work(busy_call(gpu_engine, "mlp"))

    def test_other_threads_run_while_the_cpu_engine_works(self):
        x = np.ones((1024, 1024), np.float32)
        out = instride.matmul(x, x) * 0  # Imports let go of the GIL too.
        observers.assert_other_threads_run_during(lambda: instride.matmul(x, x, out=out))
        assert (out == 1024).all()
