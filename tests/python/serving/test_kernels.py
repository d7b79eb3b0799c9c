"""Each named kernel of serving, forced, and what `explain` says of the choice."""

import pytest
import torch

from support.attention_kernels import forward_rows, rows_of
from support.harness import Engine, embed, same_bits
from support.kernels import running
from support.serving import MIXES, Append, Merge, MergeBackward, parts, served

ROW = ("name", "kernel", "d", "dv")


@pytest.mark.parametrize(ROW, rows_of("kDecode", "sm90", "sm80"))
def test_each_decode_kernel_at_its_head_size_and_far_below(name, kernel, d, dv):
    e4m3 = "each" if "e4m3" in kernel else None
    for sizes in ({"d": d, "dv": dv}, {"d": 32, "dtype": torch.float16}):
        call = served(Engine(name), MIXES["speculative"], e4m3=e4m3, **sizes)
        with running(call, kernel):
            call.check_each()


@pytest.mark.parametrize(ROW, forward_rows(kv_cache=True))
def test_each_kv_cache_kernel_takes_every_sequence_when_forced(name, kernel, d, dv):
    e4m3 = "each" if "general" in kernel else None
    for options in ({"d": d, "dv": dv, "e4m3": e4m3}, {"d": 32, "page_size": 5, "gap": 3}):
        call = served(Engine(name), MIXES["mixed"], **options)
        with running(call, kernel):
            assert call.explain().kernels == (kernel,)
            call.check_each()


def test_a_mixed_batch_runs_decode_and_then_the_main_kernel(gpu_engine):
    kernels = served(gpu_engine, MIXES["mixed"]).explain().kernels
    assert kernels == ("attention_decode_d64", "attention_fwd_d64_kvcache")


def test_unaligned_rows_say_why_they_take_the_general_decode_kernel(any_layout_engine):
    explanation = served(any_layout_engine, MIXES["decode"], layout="shifted").explain()
    if any_layout_engine.name == "cpu":
        assert explanation.kernels == ("attention_fwd",)
    else:
        assert explanation.kernels == ("attention_decode_d256_general",)
        assert "aligned" in explanation.declined_kernels["attention_decode_d64"]


@pytest.mark.parametrize(("e4m3", "kernel"), [(None, "append_copy"), ("each", "append_e4m3")])
def test_append_names_its_kernel(engine, e4m3, kernel):
    kernels = Append(engine, MIXES["decode"], e4m3=e4m3).explain().kernels
    assert kernels == ("append" if engine.name == "cpu" else kernel,)


@pytest.mark.parametrize(("form", "stem"), [(Merge, "merge"), (MergeBackward, "merge_bwd")])
def test_only_aligned_heads_take_the_aligned_merge(gpu_engine, form, stem):
    call = form(gpu_engine, parts(gpu_engine, (2, 9, 3, 64)))
    assert call.explain().kernels == (f"{stem}_aligned",)
    with running(call, f"{stem}_strided"):
        forced = call.check()
    call.arguments["out_a"] = embed(call.arguments["out_a"], shift=1)
    assert call.explain().kernels == (f"{stem}_strided",)
    assert same_bits(tuple(call.run()), tuple(forced))


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize(
    "keys",
    [[4100], [0, 9000, 33, 700], [1 + 37 * n % 900 for n in range(70)], [200] * 129],
    ids=["one", "uneven", "several in a share", "past the warps' limit"],
)
def test_few_dense_sequences_are_split_by_their_lengths(gpu_engine, keys, queries):
    lengths = [(queries, n) for n in keys]
    for options in (
        {},
        {"window": (300, 0), "e4m3": "one"},
        {"page_size": None, "heads": 32, "kv_heads": 16},
    ):
        served(gpu_engine, lengths, packed=False, **options).check_each()


@pytest.mark.parametrize("sizes", [{}, {"mla": True, "d": 576, "dv": 512}], ids=["GQA", "MLA"])
@pytest.mark.parametrize("bad", [-1, 2**20, 2**32 + 5])
def test_a_bad_length_among_few_dense_sequences_spoils_its_own(engine, bad, sizes):
    call = served(engine, [(2, 900), (2, 40), (2, 300)], packed=False, index=torch.int64, **sizes)
    good = call.run()
    call.arguments["seqlens_k"][1] = bad
    for found, wanted in zip(call.run(), good, strict=True):
        assert found[1].isnan().all()
        torch.testing.assert_close(found[::2], wanted[::2], atol=0.01, rtol=0.01)
