"""MLA: attention whose v is a view of k's first columns."""

import pytest
import torch

import instride
from support.attention_kernels import rows_of
from support.harness import Engine, same_bits
from support.serving import MIXES, Served, draw, served

DEEPSEEK = {"d": 576, "dv": 512, "kv_heads": 1}
MISTRAL = {"d": 320, "dv": 256, "kv_heads": 1}


def mla(engine, lengths, heads=16, **options):
    return served(engine, lengths, mla=True, heads=heads, **DEEPSEEK | options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("name", "kernel", "d", "dv"), rows_of("kSm90Mla", "sm90"))
def test_each_kernel(name, kernel, d, dv, dtype):
    general = [{"softcap": 5.0}, {"e4m3": "each", "kv_heads": 2, "scale": -0.05}]
    for options in general if "general" in kernel else [{}]:
        call = mla(Engine(name), MIXES["mixed"], d=d, dv=dv, dtype=dtype, **options)
        assert call.explain().kernels == (kernel,)
        call.check_each()


@pytest.mark.parametrize("e4m3", [None, "one"])
@pytest.mark.parametrize(
    ("heads", "sizes", "page_size"),
    [(1, DEEPSEEK, 1), (20, MISTRAL, 7), (65, DEEPSEEK, None), (128, DEEPSEEK, 64)],
)
def test_heads_and_pages(engine, heads, sizes, page_size, e4m3):
    for mix in ("decode", "speculative"):
        mla(engine, MIXES[mix], heads, page_size=page_size, e4m3=e4m3, **sizes).check_each()


@pytest.mark.parametrize("e4m3", [None, "one"])
@pytest.mark.parametrize(
    "lengths",
    [[(1, 9001)], [(2, 4100), (1, 3), (4, 1500)], [(1 + n % 3, 37 * n % 700) for n in range(150)]],
    ids=["one split many ways", "uneven", "more tasks than SMs"],
)
def test_split_kv(gpu_engine, lengths, e4m3):
    mla(gpu_engine, lengths, 32, e4m3=e4m3, index=torch.int64).check_each()
    dense = [(2, keys) for _, keys in lengths[:100]]
    mla(gpu_engine, dense, 32, e4m3=e4m3, packed=False).check_each()


def test_a_dense_batch_is_planned_on_the_host(engine):
    mla(engine, [(2, 700)] * 3, page_size=None, packed=False).check_each()


def test_options(engine):
    sinks = 3 * engine.randn(16, dtype=torch.float32)
    for options in (
        {"window": (70, 0), "sinks": sinks},
        {"causal": False, "kv_heads": 2, "gap": 3},
        {"align": "top_left", "scale": -0.1},
        {"alibi_slopes": sinks.abs() / 50},
    ):
        mla(engine, [(1, 300), (9, 200), (3, 0)], **options).check_each()


def test_deterministic_is_batch_invariant(engine):
    sequences = draw(engine, [(2, 2100), (1, 70), (4, 300)], heads=16, **DEEPSEEK)
    together = Served(engine, sequences, mla=True, causal=True, deterministic=True)
    results = together.check_each()
    for index, sequence in enumerate(sequences):
        alone = Served(engine, [sequence], mla=True, causal=True, deterministic=True, page_size=5)
        assert same_bits(alone.part(alone.check_each(), 0), together.part(results, index))


@pytest.mark.parametrize("e4m3", [None, "one"])
def test_a_bad_page_gives_nan_in_its_sequence_alone(engine, e4m3):
    call = mla(engine, [(1, 200), (1, 200)], e4m3=e4m3)
    good = call.run()[0]
    call.arguments["page_table"][1, 9] = 10_000
    out = call.run()[0]
    assert same_bits(out[0], good[0]) and out[1].isnan().all()


def test_a_copy_of_v_takes_the_portable_engine_and_says_why(gpu_engine):
    call = mla(gpu_engine, MIXES["decode"])
    call.arguments["v"] = call.arguments["v"].clone()
    if gpu_engine.name == "sm90":
        with pytest.raises(instride.Unsupported, match="unless v is a view of k"):
            call.run()
    else:
        call.check_each()


def test_backward_names_its_limit(engine):
    q, kv = engine.randn(1, 2, 4, 576).requires_grad_(), engine.randn(1, 5, 1, 576)
    out = instride.attention(q, kv, kv[..., :512])
    with pytest.raises(instride.Unsupported, match="head size 576; the limit is 512"):
        out.sum().backward()


@pytest.mark.small
@pytest.mark.parametrize("e4m3", [None, "one"])
@pytest.mark.parametrize("packed", [False, True], ids=["blocks plan", "a kernel plans"])
def test_small(engine, packed, e4m3):
    mla(engine, [(2, 330), (2, 0), (2, 70)], 4, packed=packed, e4m3=e4m3).check_each()
