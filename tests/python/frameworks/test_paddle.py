"""What is Paddle's own: its graph, its views, its modes, and its stand-in for PyTorch."""

import gc
import importlib
import weakref

import pytest
import torch

import instride
from instride._reference import check_gemm
from support import frameworks
from support.frameworks import ints, output_of, randn
from support.reference import check_attention, check_gradients

F32 = torch.float32


@pytest.fixture(params=frameworks.only(frameworks.Paddle))
def fw(request):
    return frameworks.start(request)


@pytest.fixture
def paddle(fw):
    return fw.module


def leaves(fw, *tensors):
    found = fw.put(tensors)
    for x in found:
        x.stop_gradient = False
    return found


def qkv():
    return tuple(randn(2, 20, 2, 16, dtype=F32, seed=seed) for seed in range(3))


def operands():
    return randn(8, 32, dtype=F32), randn(32, 24, dtype=F32)


def test_pytorch_is_never_imported_nor_taken_for_paddle(fw):
    code = """
        import sys, types, instride, paddle

        def train(tensors):
            a = tensors.ones([4, 32])
            a.stop_gradient = False
            instride.matmul(a, instride.quantize_weight(a.T, "mxfp8")).sum().backward()
            assert a.grad.tolist() == [[8] * 32] * 4

        paddle.enable_compat()
        train(paddle)
        print(any(name.partition(".")[0] == "torch" for name in sys.modules))
        import torch
        sys.modules["torch._dynamo"] = types.ModuleType("stub")
        train(torch)
        paddle.disable_compat()
        train(paddle)
        print("torch._C" in sys.modules, "instride._frameworks.torch" in sys.modules)
    """
    assert output_of(code) == ["False"] * 3


def test_pytorchs_tensor_under_compat_is_refused(fw):
    code = """
        import instride, paddle, torch
        a = torch.ones(2, 2)
        paddle.enable_compat()
        try:
            instride.matmul(a, a)
        except TypeError as error:
            print("enable_compat" in str(error))
        paddle.disable_compat()
        print(instride.matmul(a, a).sum().item())
    """
    assert output_of(code) == ["True", "8.0"]


def test_numel_does_raise_in_these_tests(fw):
    with pytest.raises(AssertionError, match="device operation"):
        fw.put(torch.ones(2)).numel()


def test_views_are_read_and_written_in_place(fw):
    """Paddle's own copy of a view would hide its overlap with the output."""
    buffer = fw.put(randn(8, 64, dtype=F32))
    b = fw.put(operands()[1])
    with pytest.raises(ValueError, match="overlap"):
        instride.matmul(buffer[:, :32], b, out=buffer[:, 8:32])
    before = fw.get(buffer)
    a = buffer[:4, ::2]
    instride.matmul(a, b, out=buffer[4:, 8:32])
    after = fw.get(buffer)
    check_gemm({"out": after[4:, 8:32]}, instride.matmul, before[:4, ::2], operands()[1])
    after[4:, 8:32] = before[4:, 8:32]
    assert torch.equal(after, before)


def test_a_new_gradient_has_its_inputs_layout(fw):
    q, k, v = (x.swapaxes(1, 2) for x in fw.put(qkv()))
    out, lse = instride.attention(q, k, v, return_lse=True)
    assert instride.attention_backward(out, q, k, v, out, lse)[0].strides == q.strides


def test_gradients_of_a_fused_buffer(fw):
    fused, dout = randn(2, 6, 20, 16, dtype=F32), qkv()[0]
    (leaf,) = leaves(fw, fused)
    out = instride.attention(*(leaf.swapaxes(1, 2)[:, :, at : at + 2] for at in (0, 2, 4)))
    out.backward(fw.put(dout))
    gradients = dict(zip("qkv", fw.get(leaf.grad).swapaxes(1, 2).split(2, 2), strict=True))
    check_gradients(gradients, dout, *fused.swapaxes(1, 2).split(2, 2))


@pytest.mark.parametrize("ours_first", [False, True])
def test_gradients_of_different_layouts_add_up(fw, paddle, ours_first):
    a, weight = randn(8, 32, dtype=F32).round(), randn(24, 32, dtype=F32).round()
    (leaf,) = leaves(fw, weight)
    matmuls = [instride.matmul, paddle.matmul][:: 1 if ours_first else -1]
    for _ in range(2):
        b = leaf.T
        sum(matmul(fw.put(a), b).sum() for matmul in [*matmuls, instride.matmul]).backward()
    assert torch.equal(fw.get(leaf.grad), 6 * a.sum(0).expand(24, 32))


def test_a_layer_trains_as_with_paddles_product(fw, paddle):
    def train(matmul):
        paddle.seed(0)
        layer = paddle.nn.Linear(32, 24)
        optimizer = paddle.optimizer.SGD(0.1, parameters=layer.parameters())
        for _ in range(3):
            (matmul(fw.put(operands()[0]), layer.weight) + layer.bias).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()
        return fw.get(layer.weight)

    torch.testing.assert_close(train(instride.matmul), train(paddle.matmul))


def test_only_what_needs_a_gradient_is_recorded(fw, paddle):
    (a,), b = leaves(fw, operands()[0]), fw.put(operands()[1])
    assert not instride.matmul(a, b).stop_gradient
    assert instride.matmul(a.detach(), b).stop_gradient
    assert instride.topk(a, 2)[1].stop_gradient
    assert instride.quantize(a, "fp8_block").scales.stop_gradient
    with paddle.no_grad():
        assert instride.matmul(a, b).stop_gradient


def test_tracked_integers_and_masks_get_no_gradient(fw, paddle):
    a, w, counts = leaves(fw, operands()[0], randn(2, 32, 24, dtype=F32), torch.full([2], 4.0))
    ends = paddle.cumsum(counts.astype("int64"))
    assert not ends.stop_gradient
    assert instride.grouped_matmul(a.detach(), w.detach(), ends).stop_gradient
    instride.grouped_matmul(a, w, ends).sum().backward()
    assert counts.grad is None
    torch.testing.assert_close(fw.get(a.grad), fw.get(w).sum(2).repeat_interleave(4, 0))

    q, mask = leaves(fw, qkv()[0], torch.ones(20, 20))
    instride.attention(q, q, q, bias=mask.astype("bool")).sum().backward()
    assert q.grad is not None
    assert mask.grad is None


def test_dropout_follows_paddles_generator(fw, paddle):
    def call():
        q, k, v = leaves(fw, *qkv())
        out = instride.attention(q, k, v, dropout=0.5)
        out.sum().backward()
        # The result is linear in v, so these agree only if backward dropped the same weights.
        torch.testing.assert_close(fw.get(out.sum()), fw.get((v.grad * v).sum()), rtol=0, atol=1e-3)
        return fw.get(out)

    paddle.seed(3)
    first, second = call(), call()
    paddle.seed(3)
    assert torch.equal(call(), first)
    assert not torch.equal(second, first)


def test_a_graph_that_is_dropped_frees_its_tensors(fw):
    gc.disable()
    try:
        q, k, v = leaves(fw, *qkv())
        out = instride.attention(q, k, v)
        references = [weakref.ref(x) for x in (q, out)]
        del q, out
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_hooks_see_the_saved_tensors(fw, paddle):
    packed, dout = [], qkv()[1]
    tensors = leaves(fw, *qkv())

    def pack(x):
        packed.append(x.shape)
        return x.numpy()

    with paddle.autograd.saved_tensors_hooks(pack, paddle.to_tensor):
        out = instride.attention(*tensors)
    out.backward(fw.put(dout))
    assert len(packed) == 5
    check_gradients(fw.get({n: x.grad for n, x in zip("qkv", tensors, strict=True)}), dout, *qkv())


def test_a_saved_tensor_that_was_overwritten_is_noticed(fw):
    (a,), b = leaves(fw, operands()[0]), fw.put(operands()[1])
    out = instride.matmul(a, b)
    instride.matmul(*fw.put((randn(32, 8, dtype=F32), randn(8, 24, dtype=F32))), out=b)
    with pytest.raises(OSError, match="gradient of matmul needs was changed in place"):
        out.sum().backward()


@pytest.mark.parametrize("slot", range(3))
def test_grad_with_respect_to_one_input_of_several(fw, paddle, slot):
    tensors, dout = leaves(fw, *qkv()), qkv()[1]
    (gradient,) = paddle.grad(instride.attention(*tensors), tensors[slot], fw.put(dout))
    check_gradients({"qkv"[slot]: fw.get(gradient)}, dout, *qkv())
    assert [x.grad for x in tensors] == [None] * 3


def test_recompute(fw, paddle):
    tensors, dout = leaves(fw, *qkv()), qkv()[1]
    recompute = importlib.import_module("paddle.distributed.fleet.utils").recompute
    out = recompute(lambda q, k, v: instride.attention(q, k, v), *tensors, preserve_rng_state=False)
    out.backward(fw.put(dout))
    check_gradients(fw.get({n: x.grad for n, x in zip("qkv", tensors, strict=True)}), dout, *qkv())


def test_a_second_backward_is_refused(fw):
    loss = instride.matmul(*leaves(fw, *operands())).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(OSError, match="through matmul only once"):
        loss.backward()


def test_the_second_derivative_of_a_product(fw, paddle):
    values = [x.round() for x in operands()]
    a, b = leaves(fw, *values)
    (da,) = paddle.grad(instride.matmul(a, b), a, create_graph=True)
    da.square().sum().backward()
    assert torch.equal(fw.get(b.grad), 16 * values[1].sum(1, keepdim=True).expand(32, 24))
    assert a.grad is None or not fw.get(a.grad).any()


def test_an_input_that_a_gradient_does_not_depend_on_gets_zeros(fw, paddle):
    a, b = leaves(fw, *operands())
    sums = paddle.cumsum(b, 1)  # Its backward crashes on None.
    (gradient,) = paddle.grad(instride.matmul(a, sums).sum(), sums, create_graph=True)
    gradient.sum().backward()
    assert torch.equal(fw.get(a.grad), torch.full((8, 32), 24.0))
    assert not fw.get(b.grad).any()


def test_another_second_derivative_is_refused(fw, paddle):
    q, k, v = leaves(fw, *qkv())
    (dq,) = paddle.grad(instride.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(OSError, match="no second derivative"):
        dq.sum().backward()


def test_a_given_output_is_refused_where_it_would_need_a_gradient(fw, paddle):
    (a, b), out = leaves(fw, *operands()), paddle.zeros([8, 24])
    for call in (instride.matmul, lambda *x, **y: instride.explain(instride.matmul, *x, **y)):
        with pytest.raises(instride.Unsupported, match="out is given in a call that needs a grad"):
            call(a, b, out=out)
    assert not fw.get(out).any()
    with paddle.no_grad():
        assert instride.matmul(a, b, out=out) is out


def test_types_may_be_given_by_name(fw, paddle):
    a, b = (x.astype("bfloat16") for x in fw.put(operands()))
    assert instride.matmul(a, b, out_dtype="float32").dtype == paddle.float32
    q = instride.quantize(a, "mxfp8")
    assert (
        instride.Quantized(q.data, q.scales, format="mxfp8", dtype="float16").dtype
        == paddle.float16
    )
    with pytest.raises(TypeError, match="out_dtype"):
        instride.matmul(a, b, out_dtype="wide")


def test_tensors_with_no_dense_memory_are_refused(fw, paddle):
    a, b = fw.put(operands())
    with pytest.raises(TypeError, match=r"^b is a sparse"):
        instride.matmul(a, b.to_sparse_coo(2))
    with pytest.raises(ValueError, match=r"^b has shape"):
        instride.matmul(a, paddle.Tensor())
    b._clear_data()
    with pytest.raises(TypeError, match=r"^b "):
        instride.matmul(a, b)


@pytest.fixture
def autocast(paddle, monkeypatch):
    """Paddle turns `auto_cast` off where there is no GPU."""
    monkeypatch.setattr(paddle, "is_autocast_enabled", lambda: True)
    monkeypatch.setattr(paddle, "get_autocast_dtype", lambda: "bfloat16")


def test_autocast_leaves_the_cpu_alone(fw, paddle, autocast):
    assert instride.matmul(*fw.put(operands())).dtype == paddle.float32


def test_autocast_casts_operands_on_a_gpu(fw, paddle, autocast, monkeypatch):
    monkeypatch.setattr("instride._frameworks.paddle.tensors.TENSORS.is_on_cpu", lambda _: False)
    tensors, options = leaves(fw, *qkv()), {"sinks": randn(2, dtype=F32), "seqlens_k": ints(9, 20)}
    out = instride.attention(*tensors, **fw.put(options))
    narrow = [x.bfloat16() for x in qkv()]
    check_attention(fw.get(out), None, *narrow, **options)
    out.backward(fw.put(narrow[0]))
    assert [x.grad.dtype for x in tensors] == [paddle.float32] * 3
    gradients = {name: fw.get(x.grad).bfloat16() for name, x in zip("qkv", tensors, strict=True)}
    check_gradients(gradients, narrow[0], *narrow, **options)


def linear(a, b):
    return instride.matmul(a * 2, b) * 0.5


@pytest.mark.filterwarnings("ignore")
def test_to_static_breaks_its_graph_around_a_call(fw, paddle):
    a, b = leaves(fw, *operands())
    out = paddle.jit.to_static(linear, full_graph=False)(a, b)
    check_gemm({"out": fw.get(out)}, instride.matmul, *operands())
    out.sum().backward()
    check_gemm({"out": fw.get(a.grad)}, instride.matmul, torch.ones(8, 24), operands()[1].T)


@pytest.mark.filterwarnings("ignore")
def test_a_static_graph_is_refused(fw, paddle):
    with pytest.raises(instride.Unsupported, match="a belongs to a static graph"):
        paddle.jit.to_static(linear, full_graph=True)(*fw.put(operands()))
