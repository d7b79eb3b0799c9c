"""A short tour of the sparse kernels' paths, for running under compute-sanitizer.

As in gemm/test_small.py, the tensors have no guard bands, so the sanitizer sees their ends.
"""

import pytest
import torch

from support.sparse import (
    ALIGNED,
    UNALIGNED,
    attention,
    indexer_topk,
    loss,
    many_rows,
    scores,
    topk,
)

pytestmark = pytest.mark.small
each_sum = pytest.mark.parametrize("deterministic", [False, True], ids=["float32", "integers"])


@pytest.mark.parametrize(
    ("heads", "d", "deterministic"),
    [(5, 512, False), (32, 576, True), (64, 576, False), (70, 512, True)],
)
def test_attention(engine, heads, d, deterministic):
    options = {"keys": 90, "d": d, "lengths": [200, 0, 65], "sinks": torch.float32, "guard": 0}
    attention(engine, 3, heads, 200, **options).check_both_ways(deterministic=deterministic)


@pytest.mark.parametrize("heads", [2, 17, 33])
def test_a_block_takes_several_rows(engine, heads):
    rows = many_rows(engine) // 2
    attention(engine, rows, heads, 70, keys=90, lengths="mixed", guard=0).check()


def test_ordered_slots(gpu_engine):
    attention(gpu_engine, 5, 2, 300, keys=16_000, lengths="mixed", guard=0).check_both_ways()


@pytest.mark.parametrize("heads", [8, 64, 100])
@pytest.mark.parametrize("e4m3", [False, True], ids=["16-bit", "e4m3"])
def test_scores(engine, heads, e4m3):
    scores(engine, 7, heads, 701, "corrupt", e4m3=e4m3, guard=0).check()


@each_sum
def test_gradients_of_scores(engine, deterministic):
    scores(engine, 7, 70, 150, "corrupt", guard=0).backward(deterministic=deterministic).check()


@pytest.mark.parametrize(("columns", "count"), [(9, 20), (3001, 700), (70_001, 5000)])
def test_topk(engine, columns, count):
    x = engine.host_randn(3, columns)
    x[1] = 0
    topk(engine, x, count, [columns + 1, columns, columns // 2], guard=0).check()
    topk(engine, x.bfloat16(), count, guard=0).check()


def test_indexer_topk(engine):
    indexer_topk(engine, 7, 8, 301, 70, "corrupt", guard=0).check()


@each_sum
@pytest.mark.parametrize(("count", "kind"), [(130, "all"), (None, "corrupt")])
def test_loss(engine, count, kind, deterministic):
    call = loss(engine, 4, 17, 70, count, kind, keys=150, guard=0)
    call.check_both_ways(deterministic=deterministic)


def test_unaligned(any_layout_engine):
    engine, layouts = any_layout_engine, dict.fromkeys([*ALIGNED, "index_q", "index_k"], UNALIGNED)
    for call in (
        attention(engine, 2, 17, 70, keys=90, guard=0),
        scores(engine, 3, 8, 150, guard=0),
        loss(engine, 2, 5, 8, 70, keys=90, guard=0),
    ):
        call.laid_out(**layouts).check_both_ways()
