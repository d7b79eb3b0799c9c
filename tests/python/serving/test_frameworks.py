"""Caches and merging in PyTorch's machinery, and in NumPy."""

import numpy as np
import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.utils._pytree import tree_map

import instride
from frameworks.test_compile import fresh_compiler  # noqa: F401
from instride import Unsupported
from instride._operation import OPERATIONS, pack
from support.harness import Operators, engines, same_bits
from support.observers import deterministic_algorithms, record_option
from support.operators import operator_arguments

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:dynamo_pgo")

E4M3 = torch.float8_e4m3fn
CACHES = pytest.mark.parametrize("kind", [torch.bfloat16, E4M3], ids=["bfloat16", "e4m3"])
PAGES, PAGE_SIZE, WIDTH = 37, 16, 5


def requests(e, kind=torch.bfloat16, new=(1, 9, 1), dtype=torch.bfloat16):
    """The arguments of `step`. One buffer holds both caches, in head-major pages."""
    batch, scaled = len(new), kind in (E4M3, torch.uint8)
    pool = e.randn(2, PAGES, 2, PAGE_SIZE, 64, dtype=E4M3 if scaled else kind).view(kind)
    pages = torch.randperm(PAGES, generator=e.generator)[: batch * WIDTH]
    q, k, v = e.qkv(None, sum(new), sum(new), dtype=dtype)
    shared = {
        "page_table": pages.view(batch, WIDTH).int().to(e.device),
        "cu_seqlens_q": e.offsets(new),
        "seqlens_k": e.ints([rows + 7 * index for index, rows in enumerate(new)]),
    }
    if scaled:
        shared |= {"k_scale": e.floats([0.5, 0.25]), "v_scale": e.floats(2.0)}
    return q, k, v, pool, shared


def step(q, k, v, pool, shared):
    return step_on(q, k, v, (pool[0].swapaxes(1, 2), pool[1].swapaxes(1, 2)), shared)


def step_on(q, k, v, caches, shared):
    instride.append_to_cache(k, v, *caches, **shared)
    return instride.attention(q, *caches, causal=True, return_lse=True, **shared)


def agrees_with_step(function, q, k, v, pool, shared):
    """In its results, and in what it leaves in the caches."""
    before, expected = pool.clone(), pool.clone()
    results = function(q, k, v, pool, shared)
    wanted = step(q, k, v, expected, shared)
    return same_bits((*results, pool), (*wanted, expected)) and not same_bits(pool, before)


def parts(e, batch=2, rows=5, dtype=torch.float32):
    """The arguments of a merge."""
    outs = [e.randn(batch, rows, 4, 64, dtype=dtype) for _ in range(2)]
    lses = [e.randn(batch, 4, rows, dtype=torch.float32) for _ in range(2)]
    return outs[0], lses[0], outs[1], lses[1]


def merge_formula(out_a, lse_a, out_b, lse_b):
    lse = torch.logaddexp(lse_a, lse_b)
    a, b = ((x - lse).exp().mT[..., None] for x in (lse_a, lse_b))
    return a * out_a + b * out_b, lse


def with_gradients(function, tensors, used=(0, 1)):
    """The results, then the gradient of each tensor through the results in `used`."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    results = function(*leaves)
    outputs = [results[index] for index in used]
    incoming = [torch.arange(x.numel()).sin().view(x.shape).to(x) for x in outputs]
    gradients = torch.autograd.grad(outputs, leaves, incoming, materialize_grads=True)
    return *(x.detach() for x in results), *gradients


class TestEager:
    def test_an_e4m3_cache_may_be_uint8(self, engine):
        q, k, v, pool, shared = requests(engine, E4M3)

        def as_bytes(q, k, v, pool, shared):
            return step(q, k, v, pool.view(torch.uint8), shared)

        assert agrees_with_step(as_bytes, q, k, v, pool, shared)

    @pytest.mark.parametrize("kind", [torch.float8_e5m2, torch.int8])
    def test_other_bytes_are_refused(self, cpu, kind):
        q, k, v, pool, shared = requests(cpu, E4M3)
        with pytest.raises(TypeError, match=f"k_cache has dtype {kind}"):
            instride.append_to_cache(k, v, *pool.view(kind).swapaxes(2, 3), **shared)
        with pytest.raises(TypeError, match=f"k has dtype {kind}"):
            instride.attention(q, *pool.view(kind).swapaxes(2, 3), **shared)

    def test_a_cache_is_never_made(self, cpu):
        _, k, v, pool, shared = requests(cpu)
        with pytest.raises(TypeError, match="v_cache must be a"):
            instride.append_to_cache(k, v, pool[0].swapaxes(1, 2), None, **shared)

    def test_explain_writes_nothing(self, engine):
        q, k, v, pool, shared = requests(engine, E4M3)
        before, caches, inputs = pool.clone(), pool.swapaxes(2, 3), parts(engine, dtype=q.dtype)
        out, lse = instride.merge_attention(*inputs)
        for function, arguments, options in [
            (instride.attention, (q, *caches), shared),
            (instride.append_to_cache, (k, v, *caches), shared),
            (instride.merge_attention, inputs, {}),
            (instride.merge_attention_backward, (out, *inputs, out, lse), {}),
        ]:
            chosen = instride.explain(function, *arguments, **options).engine
            assert (chosen == "cpu") == (engine.name == "cpu")
        assert same_bits(pool, before)
        assert pool._version == 0

    def test_forward_follows_pytorchs_deterministic_setting(self, cpu, monkeypatch):
        asked = record_option(monkeypatch, "attention", "deterministic")
        for function in (step, torch.compile(step, backend="eager", fullgraph=True)):
            function(*requests(cpu))
            with deterministic_algorithms():
                function(*requests(cpu))
        assert asked == [False, True] * 2

    def test_merge_names_its_arguments(self, cpu):
        out_a, lse_a, out_b, lse_b = inputs = parts(cpu)
        with pytest.raises(ValueError, match="lse_b has shape"):
            instride.merge_attention(out_a, lse_a, out_b, lse_b[1:])
        with pytest.raises(ValueError, match="dout_b has shape"):
            instride.merge_attention_backward(out_a, *inputs, out_a, lse_a, dout_b=out_b[1:] * 0)
        with pytest.raises(TypeError, match="out has dtype float32, but out_dtype is float16"):
            instride.merge_attention(*inputs, out=out_a.clone(), out_dtype=torch.float16)


class TestAutograd:
    @CACHES
    def test_a_cache_has_a_forward_and_no_backward(self, cpu, kind):
        q, k, v, pool, shared = requests(cpu, kind)
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out, _ = step(*leaves, pool, shared)
        assert not pool.requires_grad
        assert same_bits(out, step(q, k, v, pool, shared)[0])
        with pytest.raises(Unsupported, match="has no gradient"):
            out.sum().backward()

    def test_e4m3_without_pages_has_no_backward(self, cpu):
        q, k, v = cpu.qkv(1, 3, 9)
        out = instride.attention(q.requires_grad_(), k.to(E4M3), v.to(E4M3))
        with pytest.raises(Unsupported, match="E4M3"):
            out.sum().backward()

    def test_appending_is_an_in_place_change(self, cpu):
        q, k, v = cpu.qkv(1, 3, 9)
        out = instride.attention(q.requires_grad_(), k, v)
        instride.append_to_cache(k[:, :1].clone(), v[:, :1].clone(), k, v, cpu.ints([9]))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()

    def test_a_cache_that_requires_grad_is_refused(self, cpu):
        q, k, v, pool, shared = requests(cpu)
        tracked = pool.requires_grad_() * 1
        with pytest.raises(Unsupported, match="k_cache requires grad"):
            step(q, k, v, tracked, shared)
        assert same_bits(tracked, pool)

    @CACHES
    def test_inference_mode(self, cpu, kind):
        with torch.inference_mode():
            assert agrees_with_step(step, *requests(cpu, kind))

    @pytest.mark.parametrize("used", [(0, 1), (0,), (1,)], ids=["both", "out", "lse"])
    def test_merge_has_the_formulas_gradients(self, cpu, used):
        inputs = parts(cpu)
        results = with_gradients(instride.merge_attention, inputs, used)
        expected = with_gradients(merge_formula, [x.double() for x in inputs], used)
        torch.testing.assert_close(results, expected, check_dtype=False, rtol=1e-5, atol=1e-5)

    def test_merge_into_given_outputs(self, engine):
        def into(*inputs):
            out, lse = (x.new_zeros(2, *x.shape)[1] for x in inputs[:2])
            instride.merge_attention(*inputs, out=out, lse=lse)
            return out, lse

        inputs = parts(engine, dtype=torch.bfloat16)
        results = with_gradients(into, inputs, (0,))
        assert same_bits(results, with_gradients(instride.merge_attention, inputs, (0,)))

    def test_split_keys_train_as_whole_ones(self, cpu):
        def whole(q, k, v):
            return instride.attention(q, k, v, return_lse=True)

        def split(q, k, v):
            first, second = whole(q, k[:, :7], v[:, :7]), whole(q, k[:, 7:], v[:, 7:])
            return instride.merge_attention(*first, *second)

        inputs = cpu.qkv(2, 5, 20, dtype=torch.float32)
        torch.testing.assert_close(with_gradients(split, inputs), with_gradients(whole, inputs))


class TestAutocast:
    @pytest.mark.parametrize(
        ("kind", "expected"),
        [(torch.float16, torch.float16), (torch.float32, torch.float32), (E4M3, torch.bfloat16)],
        ids=str,
    )
    def test_operands_follow_the_cache_which_is_not_copied(self, cpu, kind, expected):
        *qkv, pool, shared = requests(cpu, kind, dtype=torch.float32)

        def autocast(*_):
            with torch.autocast("cpu", torch.bfloat16), Operators() as operators:
                results = step(*qkv, pool, shared)
            copies = [size for name, size in operators.seen if "copy" in name]
            assert max(copies, default=0) <= qkv[0].nbytes
            return results

        assert agrees_with_step(autocast, *(x.to(expected) for x in qkv), pool, shared)

    def test_merge_keeps_float32(self, cpu):
        inputs = parts(cpu)
        with torch.autocast("cpu", torch.bfloat16):
            results = instride.merge_attention(*inputs)
        assert same_bits(results, instride.merge_attention(*inputs))


class TestTracing:
    @staticmethod
    def agrees_with_no_copy(function, q, *arguments):
        agrees, (program,) = run_and_get_code(agrees_with_step, function, q, *arguments)
        # Inductor allocates nothing and has no kernel of its own.
        assert f"empty_strided_{q.device.type}(" not in program
        assert "_fused" not in program
        return agrees

    @pytest.mark.parametrize("engine", engines("cpu", "sm90"), indirect=True)
    def test_a_step_compiles_once_and_copies_no_cache(self, engine):
        compiled = torch.compile(step, fullgraph=True, dynamic=True)
        assert self.agrees_with_no_copy(compiled, *requests(engine, E4M3, (1, 9, 1, 3, 1, 2, 1)))
        with torch.compiler.set_stance("fail_on_recompile"):
            for new in [(20, 1, 1), (1, 1, 1, 1, 1, 2)]:
                assert agrees_with_step(compiled, *requests(engine, E4M3, new))

    @pytest.mark.parametrize("views", ["outside", "both"])
    def test_caches_that_enter_the_graph_as_views_of_one_buffer(self, cpu, views):
        before = (1, 2) if views == "outside" else (0, 0)
        after = (0, 0) if views == "outside" else (1, 2)

        @torch.compile(fullgraph=True)
        def compiled(q, k, v, caches, shared):
            return step_on(q, k, v, [x.swapaxes(*after) for x in caches], shared)

        def function(q, k, v, pool, shared):
            return compiled(q, k, v, [x.swapaxes(*before) for x in pool], shared)

        assert self.agrees_with_no_copy(function, *requests(cpu))

    def test_autocast_and_new_rows_that_require_grad(self, cpu):
        def autocast(q, k, v, pool, shared):
            with torch.autocast("cpu", torch.bfloat16):
                return step(q.float(), k.float(), v.float(), pool, shared)

        q, k, v, pool, shared = requests(cpu, torch.float16, dtype=torch.float16)
        compiled = torch.compile(autocast, backend="aot_eager", fullgraph=True)
        assert agrees_with_step(compiled, q, k.requires_grad_(), v, pool, shared)
        assert not pool.requires_grad

    def test_merge_compiles_once(self, cpu):
        def merge(*inputs):
            return instride.merge_attention(*inputs, out_dtype=torch.float32)

        compiled = torch.compile(merge, backend="aot_eager", fullgraph=True, dynamic=True)
        for index, sizes in enumerate([(3, 7), (5, 2)]):
            inputs = parts(cpu, *sizes, dtype=torch.bfloat16)
            with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
                results = with_gradients(compiled, inputs)
            assert same_bits(results, with_gradients(merge, inputs))

    @pytest.mark.parametrize("strict", [False, True])
    def test_export(self, cpu, strict):
        class Layer(torch.nn.Module):
            def forward(self, *arguments):
                part = step(*arguments)
                return instride.merge_attention(*part, part[0], part[1] - torch.inf)

        program = torch.export.export(Layer(), requests(cpu, E4M3), strict=strict)
        assert agrees_with_step(program.module(), *requests(cpu, E4M3))

    def test_opcheck(self, cpu):
        _, k, v, pool, shared = requests(cpu, torch.uint8)
        k_cache, v_cache = (x.clone().swapaxes(1, 2) for x in pool)
        inputs = dict(zip(OPERATIONS["merge_attention"].inputs, parts(cpu), strict=True))
        out, lse = instride.merge_attention(**inputs)
        for name, arguments in {
            "append_to_cache": {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache} | shared,
            "merge_attention": {name: x.detach().requires_grad_() for name, x in inputs.items()},
            "merge_attention_backward": inputs | {"out": out, "lse": lse, "dout": out},
        }.items():
            packed = operator_arguments(*pack(getattr(instride, name), arguments))
            torch.library.opcheck(getattr(torch.ops.instride, name).default, packed)


class TestNumpy:
    @staticmethod
    def array(tensor):
        """Shares the tensor's memory."""
        if tensor.dtype not in (torch.bfloat16, E4M3):
            return tensor.numpy()
        dtype = getattr(pytest.importorskip("ml_dtypes"), str(tensor.dtype).removeprefix("torch."))
        return tensor.view(torch.uint8).numpy().view(dtype)

    @pytest.mark.parametrize("kind", [torch.float16, E4M3, torch.uint8], ids=str)
    def test_a_step(self, cpu, kind):
        def in_numpy(*arguments):
            return tuple(map(torch.from_numpy, step(*tree_map(self.array, arguments))))

        assert agrees_with_step(in_numpy, *requests(cpu, kind, dtype=torch.float16))

    def test_a_read_only_cache_is_refused(self, cpu):
        q, k, v, pool, shared = tree_map(self.array, requests(cpu, torch.uint8))
        pool.flags.writeable = False
        with pytest.raises((ValueError, TypeError), match=r"k_cache .*read-?only"):
            step(q, k, v, pool, shared)

    def test_merge_in_both_directions(self, cpu):
        def both(inputs, dtype):
            out, lse = instride.merge_attention(*inputs, out_dtype=dtype)
            return out, lse, *instride.merge_attention_backward(out, *inputs, out, lse, dlse=lse)

        inputs = parts(cpu)
        results = both(tree_map(self.array, inputs), np.float16)
        assert same_bits(tuple(map(torch.from_numpy, results)), both(inputs, torch.float16))
