"""Each named kernel, forced on calls that it serves, whether or not it would win them."""

import pytest
import torch

from support.harness import Engine, engines, same_bits
from support.kernels import running
from support.sparse import FORMS, attention, many_rows, scores

sizes = pytest.mark.parametrize("d", [512, 576])


def check(call, *names):
    with running(call, *names):
        return call.check()


def mixed(engine, heads, d, rows=5, **options):
    lengths = [130, 0, 67, 1, 64] if rows == 5 else "mixed"
    return attention(engine, rows, heads, 130, d=d, lengths=lengths, sinks=torch.float32, **options)


@sizes
@pytest.mark.parametrize(("block", "heads"), [(32, 1), (32, 16), (32, 32), (64, 3), (64, 70)])
def test_wgmma_forward(sm90, block, heads, d):
    check(mixed(sm90, heads, d), f"sparse_fwd_h{block}_d{d}")


@sizes
@pytest.mark.parametrize(("block", "heads"), [(16, 16), (32, 3), (32, 70)])
def test_mma_forward(gpu_engine, block, heads, d):
    check(mixed(gpu_engine, heads, d), f"sparse_fwd_mma_h{block}")


@sizes
@pytest.mark.parametrize(("block", "heads"), [(16, 9), (32, 3), (32, 32), (64, 3), (64, 70)])
def test_wgmma_backward(sm90, block, heads, d):
    check(mixed(sm90, heads, d).backward(), f"sparse_bwd_h{block}_d{d}")


@sizes
@pytest.mark.parametrize("name", engines("sm80"))
@pytest.mark.parametrize(("block", "heads"), [(16, 9), (32, 3), (32, 70)])
def test_mma_backward(name, block, heads, d):
    check(mixed(Engine(name), heads, d).backward(), f"sparse_bwd_mma_h{block}")


@pytest.mark.parametrize("key_grad", ["key_grad_fp32", "key_grad_fixed_point"])
def test_sorted_slots_of_a_small_call(gpu_engine, key_grad):
    call = mixed(gpu_engine, 17, 576, rows=many_rows(gpu_engine), keys=600).backward()
    assert "half of L2" in call.explain().declined_kernels["sparse_sort_slots"]
    check(call, "sparse_sort_slots", key_grad)


@pytest.mark.parametrize("form", ["attention_backward", "scores_backward", "loss_backward"])
def test_deterministic_is_fixed_point(gpu_engine, form):
    call = FORMS[form](gpu_engine)
    assert "key_grad_fp32" in call.explain().kernels
    assert "deterministic" in call.explain(deterministic=True).declined_kernels["key_grad_fp32"]
    assert same_bits(check(call, "key_grad_fixed_point"), call.run(deterministic=True))


@pytest.mark.parametrize("suffix", ["", "_e4m3"])
@pytest.mark.parametrize(("block", "heads"), [(32, 32), (64, 5), (64, 64), (128, 5), (128, 100)])
def test_wgmma_indexer(sm90, block, heads, suffix):
    call = scores(sm90, 14, heads, 300, "scattered", e4m3=bool(suffix))
    check(call, f"indexer_fwd_h{block}{suffix}")


@pytest.mark.parametrize(
    ("form", "on_sm80", "on_cpu"),
    [
        ("attention", "sparse_fwd_mma_h32", "sparse_fwd_cpu"),
        ("attention_backward", "sparse_bwd_mma_h32", "sparse_bwd_cpu"),
        ("scores", "indexer_fwd_mma", "indexer_fwd_cpu"),
        ("scores_e4m3", "indexer_fwd_mma_e4m3", "indexer_fwd_cpu"),
        ("scores_backward", "indexer_bwd_mma", "indexer_bwd_cpu"),
        ("topk", "topk_radix_select", "topk_cpu"),
        ("indexer_topk", "topk_radix_select", "topk_cpu"),
        ("loss", "indexer_loss_fwd_mma", "indexer_loss_fwd_cpu"),
        ("loss_backward", "indexer_loss_bwd_mma", "indexer_loss_bwd_cpu"),
    ],
)
def test_every_operation_names_its_kernel(any_layout_engine, form, on_sm80, on_cpu):
    check(FORMS[form](any_layout_engine), on_cpu if any_layout_engine.name == "cpu" else on_sm80)
