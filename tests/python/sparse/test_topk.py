"""Top-k is exact, alone and behind the indexer."""

import pytest
import torch

import instride
from instride._reference.sparse import of_rows
from support.harness import INF, NAN, same_bits
from support.sparse import indexer_topk, many_rows, mixed_lengths, randint, topk


def from_bits(bits):
    return bits.int().view(torch.float32)


def hostile(engine, columns):
    """A row for each distribution that defeats a histogram, a sample or a bounded buffer."""

    def normal():
        return engine.host_randn(columns)

    def among(*choices):
        return torch.tensor(choices)[randint(engine, 0, len(choices), columns)]

    ramp, one = torch.arange(columns), 0x3F800000
    return torch.stack(
        [
            normal(),
            -normal().abs(),
            torch.full((columns,), 1.5),
            torch.full((columns,), -INF),
            torch.full((columns,), NAN),
            ramp.float(),
            -ramp.float(),
            normal().round(),
            among(0.0, -0.0),
            among(NAN, -NAN, -INF, INF, 0.0, 3.4e38, -3.4e38),
            among(NAN, NAN, NAN, -NAN, -INF),
            from_bits(one + randint(engine, 0, 2, columns)),  # Only the last bit differs.
            from_bits(one + randint(engine, 0, 2**11, columns)),
            from_bits(one + (randint(engine, 0, 2**6, columns) << 10)),
            from_bits(randint(engine, 0, 300, columns)) * among(1.0, -1.0),  # Subnormal.
            from_bits(randint(engine, -(2**31), 2**31, columns)),
            1000 + normal() / 100,
            normal() + 100 * (ramp % 32 == 0),
            normal() - 100 * (ramp % 32 == 0),
            normal() + 100 * (ramp >= columns * 7 // 8),
            (normal() * 20).exp(),
            normal().where(ramp % 97 == 0, -1e5),
        ]
    )


@pytest.mark.parametrize(
    ("columns", "count"),
    [
        *[(1, 1), (5, 9), (33, 32), (1000, 1), (1024, 1024), (1025, 1024), (4099, 640)],
        *[(8192, 2048), (4097, 4096), (20001, 4096), (20001, 5000), (32768, 2048), (12000, 11000)],
    ],
)
def test_hostile_distributions(engine, columns, count):
    topk(engine, hostile(engine, columns), count).check()


def test_rows_longer_than_shared_memory(engine):
    x = hostile(engine, 140_003)
    topk(engine, x[::3] if engine.name == "cpu" else x, 2048).check()


@pytest.mark.parametrize(("columns", "count"), [(701, 64), (9000, 2048)])
def test_16_bit_scores(engine, dtype, columns, count):
    topk(engine, hostile(engine, columns).to(dtype), count).check()


@pytest.mark.parametrize("integers", [torch.int32, torch.int64], ids=str)
def test_many_rows_of_mixed_lengths(engine, integers):
    """Beyond a length lie the largest scores."""
    rows, limits = many_rows(engine), torch.iinfo(integers)
    lengths = mixed_lengths(engine, rows, 3000)
    lengths[:8] = torch.tensor([0, 1, 299, 300, 301, 3001, limits.max, limits.min])
    x = engine.host_randn(rows, 3000).where(torch.arange(3000) < lengths[:, None], INF)
    topk(engine, x, 300, lengths, integers=integers).check()


def test_the_order_of_the_ranks(engine):
    x = torch.tensor([[NAN, -INF, -0.0, 0.0, INF, NAN, -INF]])
    picks = [topk(engine, x, count).check()[1][0].tolist() for count in (1, 2, 3, 4, 6, 8)]
    assert picks == [[0], [0, 5], [0, 4, 5], [0, 2, 4, 5], [*range(6)], [*range(7), -1]]


@pytest.mark.parametrize(("rows", "columns", "count"), [(0, 9, 4), (3, 0, 4), (3, 9, 0)])
def test_empty_axes(engine, rows, columns, count):
    topk(engine, engine.host_randn(rows, columns), count).check()
    indexer_topk(engine, rows, 4, columns, count).check()


class TestIndexerTopk:
    """The reference takes the top of the engine's own `indexer_scores`."""

    @pytest.mark.parametrize("e4m3", [False, True], ids=["16-bit", "e4m3"])
    @pytest.mark.parametrize("kind", ["all", "causal", "packed", "corrupt"])
    def test_ranges(self, engine, e4m3, kind):
        indexer_topk(engine, many_rows(engine), 24, 701, 200, kind, e4m3=e4m3).check()

    def test_ties_and_float16(self, engine):
        indexer_topk(engine, 9, 1, 5000, 4096, "causal", whole=True, dtype=torch.float16).check()

    def test_the_workspace_is_bounded(self, engine):
        call, tokens = indexer_topk(engine, 1, 64, 1, 2048, "causal"), 128 * 1024
        large = {name: x.expand(tokens, *x.shape[1:]) for name, x in call.tensors().items()}
        large["k"] = large["k"].contiguous()
        assert call.explain(**large).workspace_bytes <= 260 << 20

    @pytest.mark.parametrize("e4m3", [False, True], ids=["16-bit", "e4m3"])
    def test_several_chunks_of_rows(self, engine, e4m3):
        """A few rows see far, and the others the first keys. Each kind is also run on its own."""
        rows, keys, near = 1100, 2**17, 400
        starts = randint(engine, 0, near // 2, rows)
        ends = starts + randint(engine, 0, near // 2, rows)
        far = torch.arange(rows) % 157 == 0
        ends[far] = keys - randint(engine, 0, 999, int(far.sum()))
        call = indexer_topk(engine, rows, 2, near, 100, (starts, ends), e4m3=e4m3)
        short = {n: x for n, x in call.tensors().items() if n in ("k", "k_scales")}
        long = {n: x.repeat(keys // near, *[1] * (x.dim() - 1)) for n, x in short.items()}
        call = call.changed(**long)
        assert 2 * call.explain().workspace_bytes < 4 * rows * len(long["k"])
        results = call.run_into(**call.blank_outputs())

        for some, few_keys in [(far, {}), (~far, short)]:
            some = some.nonzero()[:, 0].to(engine.device)
            alone = call.changed(**of_rows(call.arguments, some) | few_keys)
            top = instride.indexer_topk(**alone.arguments, engine=engine.name)
            alone.judge(top)
            assert same_bits(tuple(x[some] for x in results), top)
