"""With `deterministic`, a sequence's bits depend on nothing but the sequence."""

import pytest

from support.harness import same_bits
from support.serving import Served, draw, on_host, scales

# The neighbours before the sequence and after it, and the options of `Served`.
COMPANIES = [
    ([], [], {}),
    ([], [], {"spare": 900, "gap": 5}),
    ([(1, 5)], [(1, 3000)], {}),
    ([(1, 2999), (0, 0), (4, 70)], [], {"gap": 1}),
    ([(150, 400)], [(1, 0), (33, 33)], {"spare": 0}),
    ([(1, 20)] * 150, [(2, 9)] * 150, {}),
]
CACHES = {"paged": {}, "unpaged": {"page_size": None}, "pages of 1": {"page_size": 1}}


def assert_invariant(engine, queries, keys, companies, e4m3=None, d=64, **options):
    sizes = {"heads": 4, "kv_heads": 1, "d": d, "e4m3": e4m3}
    options |= {"causal": True, "deterministic": True, **scales(engine, 1, e4m3)}
    (sequence,) = draw(engine, [(queries, keys)], **sizes)
    expected = None
    for before, after, storage in companies:
        batch = [*draw(engine, before, **sizes), sequence, *draw(engine, after, **sizes)]
        call = Served(engine, batch, **options | storage)  # Its pages are drawn anew.
        if expected is None:
            expected = call.part(call.check_each(), len(before))
        results = on_host(call.run_into(**call.blank_outputs()))
        assert same_bits(call.part(results, len(before)), expected), (
            before[:3],
            after[:3],
            storage,
        )


@pytest.mark.parametrize("form", CACHES)
def test_one_decode_row_with_19802_keys(engine, form):
    assert_invariant(engine, 1, 19_802, COMPANIES, d=32, **CACHES[form])


@pytest.mark.parametrize("form", ["paged", "unpaged"])
@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 300), (4, 2500), (16, 900), (40, 900), (200, 700)]
)
def test_packed_queries(engine, queries, keys, form):
    assert_invariant(engine, queries, keys, COMPANIES, **CACHES[form])


@pytest.mark.parametrize("form", ["paged", "unpaged"])
def test_a_long_prefill(gpu_engine, form):
    companies = [*COMPANIES, ([(600, 9000)], [], {})]
    assert_invariant(gpu_engine, 130, 4500, companies, d=128, **CACHES[form])


@pytest.mark.parametrize("form", ["paged", "unpaged"])
@pytest.mark.parametrize("queries", [1, 4, 90])
def test_dense_queries(engine, queries, form):
    companies = [
        ([], [], {}),
        ([(queries, 4000)], [(0, 7)], {"spare": 300}),
        ([(1, 100)] * 20, [(queries, 0)], {}),
    ]
    assert_invariant(engine, queries, 1300, companies, packed=False, **CACHES[form])


@pytest.mark.parametrize("queries", [1, 90])
@pytest.mark.parametrize(
    "options", [{"e4m3": "one"}, {"window": (777, None), "softcap": 5.0}], ids=["E4M3", "window"]
)
def test_options(engine, queries, options):
    assert_invariant(engine, queries, 1500, COMPANIES, **options)
