"""`instride.distributed`, and the library under FSDP2, against one process and against float64."""

import contextlib
import copy
import itertools
import math
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import instride
from instride import distributed
from instride._reference import check_gemm
from instride.distributed import shard, unshard
from instride.distributed._peers import Peers
from support.ranks import World, on_every_rank
from support.reference import check_attention, check_gradients

GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
CPU_WORLDS = [pytest.param((size, "gloo", "cpu"), id=f"{size}-gloo-cpu") for size in (2, 4)]
# NCCL refuses two ranks on one GPU.
NCCL_WORLD = pytest.param((1, "nccl", "cuda"), id="1-nccl-cuda", marks=GPU)
SHARED_CARD = pytest.param((2, "gloo", "cuda"), id="2-gloo-cuda", marks=GPU)


@pytest.fixture(scope="module")
def worlds():
    started = {}
    yield started
    for world in started.values():
        world.stop()


@pytest.fixture(params=[*CPU_WORLDS, NCCL_WORLD, SHARED_CARD])
def world(request, worlds):
    return worlds.setdefault(request.param, World(*request.param))


def only(*params):
    return lambda test: pytest.mark.parametrize("world", params, indirect=True)(test)


def types_of(world):
    """float32 shows any wrong term, and bfloat16 any needless rounding."""
    return torch.bfloat16, torch.float32 if world.device == "cpu" else torch.float16


def randn(world, *shape, dtype=torch.bfloat16, gain=1):
    return (gain * torch.randn(shape)).to(world.device, dtype)


def leaf(x):
    return None if x is None else x.detach().clone().requires_grad_()


def gathered(x):
    """Every rank's tensor, by way of none of the code under test."""
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, x.detach().cpu())
    return [part.to(x.device) for part in parts]


def assert_near(name, ours, theirs, roundings=4):
    """Within a few roundings of the largest value. float32 sums differ by their order too."""
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
    size = theirs.nan_to_num(0, 0, 0).abs().max().item() if theirs.numel() else 0
    bound = roundings * max(torch.finfo(ours.dtype).eps, 2e-6) * size
    torch.testing.assert_close(ours, theirs, rtol=0, atol=bound, msg=lambda why: f"{name}: {why}")


@contextlib.contextmanager
def noting(case):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{case}: {error}") from error


# Shards


@on_every_rank
def test_a_rank_holds_a_chunk_and_its_mirror(world):
    whole = torch.arange(2 * 6 * world.size, device=world.device).view(2, -1)
    chunks = whole.split(3, 1)
    part = shard(whole, 1)
    assert torch.equal(part, torch.cat([chunks[world.rank], chunks[-1 - world.rank]], 1))
    assert torch.equal(unshard(part, -1), whole)
    assert torch.equal(unshard(shard(whole.T, 0), 0), whole.T)

    part = leaf(part.float())
    (unshard(part, 1) * whole * (world.rank + 1)).sum().backward()
    assert torch.equal(part.grad, part.detach() * sum(range(world.size + 1)))


@on_every_rank
def test_tensors_are_passed_on_in_order_and_on_the_current_stream(world):
    """A lone rank sends to itself, which is all of NCCL's sends that one GPU can run."""
    with torch.cuda.stream(torch.cuda.Stream() if world.device == "cuda" else None):
        peers, waits = Peers(None), []
        for turn in range(3):
            if world.device == "cuda":
                torch.cuda._sleep(20_000_000)
            x = torch.full((512, 64), 10.0 * world.rank + turn, device=world.device)
            waits.append(peers.pass_on((x + 100, x.T.bfloat16())))
            del x
        for turn, wait in enumerate(waits):
            first, second = wait()
            value = 10 * ((world.rank - 1) % world.size) + turn
            assert first.eq(value + 100).all() and second.eq(value).all(), (turn, first, second)


# Attention


def check_ring(
    world, dtype, chunk, *, heads=(4, 2), sizes=(64, 64), uses="out lse", documents=None, **options
):
    """`documents` are offsets, and `sinks` their type."""
    rows = 2 * world.size * chunk
    batch = (2, rows) if documents is None else (rows,)
    q, k = randn(world, *batch, sum(heads), sizes[0], dtype=dtype).split(heads, -2)
    v = randn(world, *batch, heads[1], sizes[1], dtype=dtype)
    dout = randn(world, *batch, heads[0], sizes[1], dtype=dtype) * ("out" in uses)
    dlse = randn(world, *batch[:-1], heads[0], rows, dtype=torch.float32) * ("lse" in uses)
    sinks = options.pop("sinks", None)
    sinks = (
        sinks and randn(world, heads[0], dtype=dtype if sinks == "narrow" else torch.float32) + 2
    )
    offsets = documents and torch.tensor(documents, dtype=torch.int32, device=world.device)

    def run(attend, cut, **offsets):
        qk, values, own_sinks = leaf(cut(torch.cat([q, k], -2), -3)), leaf(cut(v, -3)), leaf(sinks)
        out, lse = attend(
            *qk.split(heads, -2), values, sinks=own_sinks, return_lse=True, **offsets, **options
        )
        used = {"out": (out, cut(dout, -3)), "lse": (lse, cut(dlse, -1))}
        torch.autograd.backward(*zip(*(used[name] for name in uses.split()), strict=True))
        dq, dk = qk.grad.split(heads, -2)
        found = {"out": out.detach(), "lse": lse.detach(), "q": dq, "k": dk, "v": values.grad}
        return found, None if sinks is None else own_sinks.grad

    parts, dsinks = run(distributed.attention, shard, cu_seqlens=offsets)
    ours = {name: unshard(x, -1 if name == "lse" else -3) for name, x in parts.items()}
    if sinks is not None:
        dsinks = torch.stack(gathered(dsinks)).float().sum(0).to(sinks.dtype)
    if world.rank != 0:
        return
    for name, x in run(instride.attention, lambda x, _: x, cu_seqlens_q=offsets)[0].items():
        assert_near(name, ours[name], x)
    whole = {"sinks": sinks, "cu_seqlens_q": offsets, **options}
    whole.pop("deterministic", None)
    check_attention(ours.pop("out"), ours.pop("lse"), q, k, v, **whole)
    ours |= {} if sinks is None else {"sinks": dsinks}
    check_gradients(ours, dout, q, k, v, dlse=dlse, **whole)


RINGS = {
    "full": {"uses": "out"},
    "causal": {"causal": True, "uses": "out"},
    "lse-alone": {"causal": True, "uses": "lse"},
    "one-kv-head-and-odd-sizes": {"causal": True, "heads": (3, 1), "sizes": (40, 24)},
    "scale-and-softcap": {"causal": True, "scale": -0.4, "softcap": 3.0},
    "sinks": {"causal": True, "sinks": "float32", "deterministic": True},
    "narrow-sinks": {"sinks": "narrow"},
    "short-window": {"causal": True, "window": (5, 9), "sinks": "float32"},
    "long-window": {"window": (31, 45)},
    "own-key-alone": {"window": (0, 0), "sinks": "float32"},
    "documents": {"causal": True, "documents": [0, 3, 3, 20, 37, 150, 160]},
    "documents-and-unused-rows": {"documents": [7, 30, 71], "sinks": "float32"},
    "documents-in-a-window": {"window": (27, 13), "documents": [0, 11, 47, 49, 131, 160]},
}


@pytest.mark.parametrize("case", RINGS)
@on_every_rank
def test_attention_equals_that_of_the_whole_sequence(world, case):
    options = dict(RINGS[case])
    # On a GPU a chunk has several tiles.
    stretch = 1 if world.device == "cpu" else 15
    if "documents" in options:
        options["documents"] = [min(x, 40 * world.size) * stretch for x in options["documents"]]
    if "window" in options:
        options["window"] = tuple(side * stretch for side in options["window"])
    for dtype in types_of(world):
        with noting(dtype):
            check_ring(world, dtype, 20 * stretch, **options)


@on_every_rank
def test_attention_with_random_masks(world):
    for seed in range(40 if world.device == "cpu" else 10):
        draw = random.Random(seed)
        chunk = draw.choice([1, 2, 3, 7])
        rows = 2 * world.size * chunk
        options = {
            "causal": draw.random() < 0.3,
            "window": tuple(draw.choice([None, *[draw.randrange(rows)] * 3]) for _ in range(2)),
            "sinks": draw.choice([None, "float32"]),
        }
        if draw.random() < 0.7:
            options["documents"] = sorted(draw.choices(range(rows + 1), k=draw.randint(2, 5)))
        with noting((seed, chunk, options)):
            check_ring(world, types_of(world)[1], chunk, heads=(2, 1), sizes=(16, 16), **options)


@on_every_rank
def test_another_document_has_no_effect(world):
    rows = 16 * world.size
    offsets = torch.tensor([0, 5, rows - 6, rows - 2], device=world.device)
    clean = randn(world, 3, rows, 2, 32)
    spoilt = clean.clone()
    spoilt[:, :5] = spoilt[:, rows - 6 :] = math.nan
    found = []
    for whole in clean, spoilt:
        qkv = leaf(shard(whole, 1))
        out = distributed.attention(*qkv, cu_seqlens=offsets, window=(9, 11), deterministic=True)
        out.backward(torch.ones_like(out))
        found.append(unshard(torch.cat([out[None].detach(), qkv.grad]), 1)[:, 5 : rows - 6])
    assert torch.equal(*found)


@on_every_rank
def test_the_ring_rounds_no_partial_sum(world):
    """Each half's terms are large, and all but cancel those of the other."""
    rows = 256 * world.size
    sign = torch.ones(1, rows, 1, 64, dtype=torch.float16, device=world.device)
    sign[:, rows // 2 :] = -1
    large = 32 * sign
    large[:, 0] += 1

    def run(q, k, v, dout):
        inputs = [leaf(shard(x, 1)) for x in (q, k, v)]
        out = distributed.attention(*inputs)
        out.backward(shard(dout, 1))
        return out.detach(), *(x.grad for x in inputs)

    zero, one = 0 * sign, sign.abs()
    out = run(zero, zero, large, zero)[0]
    dq = run(zero, large * sign, sign, one / 8)[1]
    _, _, dk, dv = run(one / 8, zero, sign, large)
    # A score's gradient is the sum of dout times v, over the keys. The scale is 1 / 8.
    expected = one / rows, one / rows, shard(sign, 1) / rows, one / rows
    for name, ours, exact in zip("odkv", (out, dq, dk, dv), expected, strict=True):
        torch.testing.assert_close(ours, exact[:, :256], rtol=0.05, atol=0, msg=name)


@pytest.mark.parametrize("fault", ["falls", "past the end", "negative"])
@on_every_rank
def test_bad_offsets_spoil_the_rows_that_they_would_in_one_process(world, fault):
    rows = 16 * world.size
    offsets = {
        "falls": [0, 3, rows - 7, 6, rows - 4, rows],
        "past the end": [0, 11, rows + 1],
        "negative": [-1, 11, rows],
    }[fault]
    offsets = torch.tensor(offsets, device=world.device)
    whole, found = randn(world, 3, rows, 2, 32), []
    for attend, qkv, name in (
        (distributed.attention, leaf(shard(whole, 1)), "cu_seqlens"),
        (instride.attention, leaf(whole), "cu_seqlens_q"),
    ):
        out = attend(*qkv, causal=True, **{name: offsets})
        out.backward(torch.ones_like(out))
        found.append(torch.cat([out[None].detach(), qkv.grad]))
    ours, theirs = unshard(found[0], 1), found[1]
    assert torch.equal(ours.isnan(), theirs.isnan()) and 0 < ours.isnan().float().mean() < 1
    assert_near("the others", ours.nan_to_num(0), theirs.nan_to_num(0))


@only(*CPU_WORLDS)
@on_every_rank
def test_causal_work_is_balanced_and_overlaps_the_transfers(world):
    events, pass_on, attend = [], Peers.pass_on, instride.attention

    def start(peers, tensors):
        wait = pass_on(peers, tensors)
        events.append("start")
        return lambda: events.append("wait") or wait()

    def count(q, k, v, window=(None, None), **options):
        rows = q.size(1)
        events.append(rows * (rows + 1) // 2 if window[1] == 0 else rows * k.size(1))
        return attend(q, k, v, window=window, **options)

    with (
        mock.patch.object(Peers, "pass_on", start),
        mock.patch.object(instride, "attention", count),
        mock.patch.object(instride, "explain"),
    ):
        distributed.attention(*randn(world, 3, 1, 16, 2, 16), causal=True)
    kinds = [x if isinstance(x, str) else "work" for x in events]
    order = [kind for kind, _ in itertools.groupby(kinds)]
    assert order == ["start", "work", "wait"] * (world.size - 1) + ["work"], events
    rows = 16 * world.size
    assert sum(x for x in events if isinstance(x, int)) * world.size == rows * (rows + 1) // 2


@on_every_rank
def test_attention_over_no_positions(world):
    qkv, sinks = leaf(randn(world, 3, 2, 0, 2, 16)), leaf(randn(world, 2))
    out, lse = distributed.attention(*qkv, sinks=sinks, causal=True, return_lse=True)
    out.backward(torch.ones_like(out))
    assert (out.shape, lse.shape) == ((2, 0, 2, 16), (2, 2, 0))
    assert qkv.grad.shape == qkv.shape and not sinks.grad.any()


# Experts

EXPERTS, WIDTH, INNER = 3, 64, 32  # The first is for each rank.


def draw_experts(world, dtype, tokens, choices=3, gated=True):
    total, columns = EXPERTS * world.size, INNER * (1 + gated)
    return {
        "x": randn(world, tokens, WIDTH, dtype=dtype),
        "w1": randn(world, total, columns, WIDTH, dtype=dtype, gain=WIDTH**-0.5).mT,
        "w2": randn(world, total, INNER, WIDTH, dtype=dtype, gain=INNER**-0.5),
        "expert_ids": torch.randint(total, (tokens, choices)).to(world.device),
        "expert_weights": randn(world, tokens, choices, dtype=torch.float32).sigmoid(),
        "b1": randn(world, total, columns, dtype=dtype),
        "b2": randn(world, total, WIDTH, dtype=torch.float32),
    }


def part_of(world, whole, counts):
    def mine(name, x):
        sizes = EXPERTS if name in ("w1", "w2", "b1", "b2") else counts
        return x.split(sizes)[world.rank]

    return {name: None if x is None else mine(name, x) for name, x in whole.items()}


def run_experts(function, given, dout, frozen=(), **options):
    floats = [name for name, x in given.items() if x is not None and x.is_floating_point()]
    given = given | {name: leaf(given[name]) for name in floats if name not in frozen}
    out = function(**given, **options)
    out.backward(dout)
    found = {"d" + name: given[name].grad for name in floats if name not in frozen}
    return {"out": out.detach()} | found | {"d" + name: given[name] for name in frozen}


MIXTURES = {
    "plain": {"without": ["b1", "b2"]},
    "one-choice": {"choices": 1, "activation": "geglu"},
    "gpt-oss": {"activation": "swiglu_oai", "interleave": 1, "limit": 1.5, "choices": 5},
    "unweighted": {"activation": "srelu", "without": ["expert_weights"]},
    "skipped-ids": {"ids": lambda ids: torch.where(ids % 3 == 0, (ids - 4) * 2**32 + 1, ids - 2)},
    "every-id-skipped": {"ids": lambda ids: -1 - ids.int()},
    "one-rank-receives-all": {"ids": lambda ids: ids.int() % EXPERTS},
    "a-rank-has-no-tokens": {"counts": [23, 0, 40, 0]},
    "a-rank-neither-sends-nor-receives": {"counts": [9, 0, 0, 5], "ids": lambda ids: ids % EXPERTS},
    "no-rank-has-tokens": {"counts": [0, 0, 0, 0]},
    "precision": {"precision": "mxfp8"},
}


@pytest.mark.parametrize("case", MIXTURES)
@on_every_rank
def test_moe_equals_that_with_all_the_experts(world, case):
    options = dict(MIXTURES[case])
    counts = options.pop("counts", [37, 50, 1, 18])[: world.size]
    choices, without = options.pop("choices", 3), options.pop("without", [])
    change_ids = options.pop("ids", lambda ids: ids)
    # An empty tensor that stands in for a batch seldom requires grad.
    frozen = () if counts[world.rank] else ("x", "expert_weights")

    for dtype, max_tokens in itertools.product(types_of(world), [None, max(counts)]):
        whole = draw_experts(
            world, dtype, sum(counts), choices, options.get("activation") != "srelu"
        )
        whole |= dict.fromkeys(without) | {"expert_ids": change_ids(whole["expert_ids"])}
        dout = randn(world, sum(counts), WIDTH, dtype=dtype)
        given, own_dout = part_of(world, whole, counts), dout.split(counts)[world.rank]
        parts = run_experts(
            distributed.moe, given, own_dout, frozen, max_tokens=max_tokens, **options
        )
        ours = {name: torch.cat(gathered(parts[name])) for name in sorted(parts)}
        if world.rank != 0:
            continue
        with noting((dtype, max_tokens)):
            for name, x in run_experts(instride.moe, whole, dout, **options).items():
                assert_near(name, ours[name], x)
            if "precision" not in options:
                c = dout.new_empty(sum(counts) * choices, whole["w1"].size(2))
                instride.moe(**whole, c=c, **options)
                check_gemm({"out": ours.pop("out")}, instride.moe, **whole, **options)
                check_gemm(ours, instride.moe_backward, dout, **whole, c=c, **options)


@on_every_rank
def test_moe_with_quantised_weights_and_out(world):
    counts = [16] * world.size
    whole = draw_experts(world, torch.bfloat16, sum(counts))
    found = []
    for function, given in (distributed.moe, part_of(world, whole, counts)), (instride.moe, whole):
        w1, out = leaf(given["w1"]), torch.empty_like(given["x"])
        w2 = instride.quantize(given["w2"].mT, "mxfp4").mT
        weights = {"w1": instride.quantize_weight(w1, "mxfp8"), "w2": w2}
        assert function(**given | weights, out=out) is out
        out.backward(given["x"])
        found.append((out.detach(), w1.grad))
    (out, dw1), (whole_out, whole_dw1) = found
    assert_near("out", out, whole_out.split(counts)[world.rank])
    assert_near("dw1", dw1, whole_dw1.split(EXPERTS)[world.rank])


@pytest.mark.parametrize("max_tokens", [None, 3])
@on_every_rank
def test_moe_rounds_no_ranks_sum(world, max_tokens):
    """The first rank's experts give 1024 and 1, and the last's last one gives -1024."""
    last, like = EXPERTS * world.size - 1, {"dtype": torch.bfloat16, "device": world.device}
    eye = torch.eye(WIDTH, **like).expand(EXPERTS, -1, -1)
    x = leaf(torch.ones(2, WIDTH, **like))
    ids = torch.tensor([[0, 1, last]] * 2, device=world.device)
    weights = torch.tensor([[1024.0, 1, -1024]] * 2, device=world.device)
    out = distributed.moe(x, eye, eye, ids, weights, activation="srelu", max_tokens=max_tokens)
    out.backward(torch.ones_like(out))
    assert out.eq(1).all() and x.grad.eq(2).all(), (out, x.grad)


@only(*CPU_WORLDS)
@on_every_rank
def test_a_token_goes_once_to_each_rank_that_it_needs(world):
    counts = [20] * world.size
    given = part_of(world, draw_experts(world, torch.bfloat16, sum(counts), choices=4), counts)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sends:
        distributed.moe(**given)
    there, _back = [
        call.args for call in sends.call_args_list if call.args[1].shape[1:] == (WIDTH,)
    ]
    owners = given["expert_ids"] // EXPERTS
    assert there[3] == [(owners == rank).any(1).sum() for rank in range(world.size)]


# Both


class HostReads(torch.overrides.TorchFunctionMode):
    READS = "item tolist numpy cpu nonzero __bool__ __int__ __index__ __float__"

    def __init__(self):
        self.seen = []

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        if function.__name__ in self.READS.split():
            self.seen.append(function.__name__)
        return function(*args, **kwargs or {})


@only(*CPU_WORLDS, NCCL_WORLD)
@on_every_rank
def test_only_exact_sizes_make_the_host_wait(world):
    counts = [16] * world.size
    given = part_of(world, draw_experts(world, torch.bfloat16, sum(counts)), counts)
    qkv, offsets = leaf(randn(world, 3, 32, 2, 64)), torch.tensor([0, 9, 32], device=world.device)

    def step(max_tokens):
        with HostReads() as reads:
            run_experts(distributed.moe, given, given["x"], max_tokens=max_tokens)
            out = distributed.attention(*qkv, cu_seqlens=offsets, window=(7, 7))
            out.backward(torch.ones_like(out))
        return reads.seen

    assert step(None) == ["tolist"]
    if world.device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        assert step(20) == []
    finally:
        if world.device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@on_every_rank
def test_autocast_casts_before_the_transfers(world):
    counts = [16] * world.size
    given = part_of(world, draw_experts(world, torch.float32, sum(counts)), counts)
    qkv = leaf(shard(randn(world, 3, 1, 16 * world.size, 2, 64, dtype=torch.float32), 2))
    with torch.autocast(world.device, torch.bfloat16):
        out, mixed = distributed.attention(*qkv), distributed.moe(**given)
    out.backward(torch.ones_like(out))
    assert qkv.grad.dtype == torch.float32 and qkv.grad.any()
    assert torch.equal(out, distributed.attention(*qkv.bfloat16()))
    narrow = {name: given[name].bfloat16() for name in ("x", "w1", "w2")}
    assert torch.equal(mixed, distributed.moe(**given | narrow))


@only(CPU_WORLDS[0])
@on_every_rank
def test_a_compiled_function_may_call_them(world):
    counts = [16] * world.size
    given = part_of(world, draw_experts(world, torch.float32, sum(counts)), counts)

    def layer(x):
        heads = (x * 2).view(1, 16, 2, -1)
        x = distributed.attention(heads, heads, heads, causal=True).view(x.shape) + 1
        return unshard(distributed.moe(**given | {"x": x}), 0)

    assert torch.equal(torch.compile(layer, backend="eager")(given["x"]), layer(given["x"]))


@only(CPU_WORLDS[1])
@on_every_rank
def test_groups_work_apart(world):
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    group, place = groups[world.rank % 2], world.rank // 2
    torch.manual_seed(world.rank % 2)
    qkv = leaf(randn(world, 3, 1, 24, 2, 16, dtype=torch.float32))
    out = distributed.attention(*shard(qkv, 2, group=group), causal=True, group=group)
    out, whole = unshard(out, 1, group=group), instride.attention(*qkv, causal=True)
    assert_near("out", out, whole)
    ours, theirs = (torch.autograd.grad(x.square().sum(), qkv)[0] for x in (out, whole))
    assert_near("dqkv", shard(ours, 2, group=group), 2 * shard(theirs, 2, group=group))

    given = draw_experts(world, torch.float32, 10)
    own = {name: given[name].chunk(2)[place] for name in ("w1", "w2", "b1", "b2")}
    assert_near("moe", distributed.moe(**given | own, group=group), instride.moe(**given))
    with pytest.raises(ValueError, match="group does not hold this process"):
        distributed.attention(*qkv, group=groups[1 - world.rank % 2])


@only(CPU_WORLDS[0])
@on_every_rank
def test_bad_calls_are_refused_before_anything_is_sent(world):
    if world.rank != 0:
        return
    q = randn(world, 1, 8, 2, 16)
    e4m3 = q.to(torch.float8_e4m3fn)
    given = draw_experts(world, torch.bfloat16, 8)

    def attend(q=q, k=q, v=q, **options):
        return lambda: distributed.attention(q, k, v, **options)

    def mix(**changes):
        return lambda: distributed.moe(**given | changes)

    for error, words, call in [
        (TypeError, "q must be a torch.Tensor", attend(q=q.float().numpy())),
        (ValueError, "q has 7 positions", attend(*[q[:, :7]] * 3)),
        (instride.Unsupported, "k has 4 positions", attend(q, q[:, :4], q[:, :4])),
        (instride.Unsupported, "k is torch.float8_e4m3fn", attend(q, e4m3, e4m3)),
        (ValueError, "window", attend(window=(-1, 0))),
        (ValueError, "sinks", attend(sinks=torch.zeros(3))),
        (ValueError, "cu_seqlens", attend(cu_seqlens=torch.tensor([0, 16]))),
        (TypeError, "dropout", attend(dropout=0.1)),
        (TypeError, "bias", attend(bias=torch.zeros(1))),
        (ValueError, "multiple of 4", lambda: shard(q[:, :6], 1)),
        (ValueError, "x has 7 positions", lambda: unshard(q[:, :7], 1)),
        (TypeError, "x must be a torch.Tensor", mix(x=instride.quantize(given["x"], "mxfp8"))),
        (ValueError, "max_tokens is 7, but x has 8", mix(max_tokens=7)),
        (TypeError, "max_tokens must be an int", mix(max_tokens=8.0)),
        (ValueError, "expert_ids", mix(expert_ids=given["expert_ids"][:5])),
        (ValueError, "activation", mix(activation="relu")),
        (ValueError, "out", mix(out=given["x"][:5].clone())),
        (TypeError, "'c'", mix(c=given["x"])),
    ]:
        with pytest.raises(error, match=words):
            call()


# FSDP2


def parameter(*shape, fan_in=WIDTH):
    return nn.Parameter(torch.randn(shape) * fan_in**-0.5)


class Layer(nn.Module):
    """Passes parameters as they are, transposed, sliced and quantised."""

    def __init__(self, experts):
        super().__init__()
        self.qkv, self.sinks = parameter(2 * WIDTH, WIDTH), parameter(4, fan_in=1)
        self.router, self.latent = parameter(experts, WIDTH), parameter(2, WIDTH, 512)
        self.w1, self.b1 = parameter(experts, 2 * INNER, WIDTH), parameter(experts, 2 * INNER)
        self.w2, self.b2 = parameter(experts, INNER, WIDTH), parameter(experts, WIDTH)
        self.attend, self.mix = instride.attention, instride.moe

    def forward(self, x, ids):
        qkv = instride.matmul(x.flatten(0, 1), self.qkv.T).view(*x.shape[:2], 8, -1)
        heads = self.attend(
            *qkv.split([4, 2, 2], 2), causal=True, sinks=self.sinks, deterministic=True
        )
        rows, ids = (x + heads.flatten(2)).flatten(0, 1), ids.flatten(0, 1)
        weights = instride.matmul(rows, self.router.T, out_dtype=torch.float32).softmax(1)
        weights = weights.gather(1, ids)
        rows = rows + self.mix(rows, self.w1.mT, self.w2, ids, weights, b1=self.b1, b2=self.b2)
        return rows.view(x.shape)


class WideLayer(Layer):
    def forward(self, x, ids):
        return torch.stack([self.rest(rows) for rows in super().forward(x, ids)])

    def rest(self, x):
        positions = torch.arange(len(x), device=x.device)
        offsets = positions[[5, -1]] + 1
        w1 = instride.quantize_weight(self.w1[1:3].mT, "mxfp8")
        x = x + instride.grouped_mlp(x, w1, self.w2[1:3], offsets, b2=self.b2[1:3])
        latent = instride.grouped_matmul(x, self.latent, offsets)
        indices = (positions[:, None] - positions[:4]).int()
        out = instride.sparse_attention(
            latent[:, None], latent, indices, sinks=self.sinks[1:2], deterministic=True
        )
        return x + instride.matmul(out[:, 0], self.latent[1].T) / 4


class Recomputed(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, *inputs):
        return checkpoint(self.layer, *inputs, use_reentrant=False)


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers, self.head = nn.ModuleList(layers), parameter(WIDTH, 8)

    def forward(self, x, ids):
        for layer in self.layers:
            x = nn.functional.rms_norm(layer(x, ids), (WIDTH,))
        return instride.matmul(x.flatten(0, 1), self.head, out_dtype=torch.float32).square().mean()


def draw_batch(world, dtype, sequences, length):
    ids = torch.rand(sequences, length, EXPERTS * world.size).argsort()[..., :2]
    return randn(world, sequences, length, WIDTH, dtype=dtype), ids.to(world.device)


@pytest.mark.parametrize("recompute", [False, True], ids=["saved", "recomputed"])
@pytest.mark.parametrize("reshard", [False, True], ids=["kept", "resharded"])
@only(*CPU_WORLDS, NCCL_WORLD)
@on_every_rank
def test_fsdp_trains_as_one_process_does(world, reshard, recompute):
    mesh = init_device_mesh(world.device, (world.size,))
    for dtype in [torch.bfloat16, torch.float32][: 1 + (world.device == "cpu")]:
        layers = [WideLayer(EXPERTS * world.size) for _ in range(2)]
        model = Model(map(Recomputed, layers) if recompute else layers).to(world.device)
        alone = copy.deepcopy(model).to(dtype)
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        for module in *model.layers, model:
            fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        for step in range(2):  # The second gathers new values into storage that was freed.
            batches = [draw_batch(world, dtype, 1, 16) for _ in range(world.size)]
            loss = model(*batches[world.rank])
            loss.backward()
            losses = [alone(*batch) for batch in batches]
            gradients = [torch.autograd.grad(x, list(alone.parameters())) for x in losses]
            ours = {name: p.grad.full_tensor() for name, p in model.named_parameters()}
            optimizer.step()
            optimizer.zero_grad()
            alone.load_state_dict({name: p.full_tensor() for name, p in model.state_dict().items()})

            with noting((dtype, step)):
                assert torch.equal(loss, losses[world.rank]), (loss, losses)
                for (name, x), *parts in zip(ours.items(), *gradients, strict=True):
                    assert x.any(), name
                    assert_near(name, x, torch.stack(parts).float().mean(0))


@only(*CPU_WORLDS)
@on_every_rank
def test_fsdp_with_a_ring_and_divided_experts(world):
    alone = Model([Recomputed(Layer(EXPERTS * world.size)) for _ in range(2)])
    model, own = copy.deepcopy(alone), set()
    for layer in (wrapper.layer for wrapper in model.layers):
        layer.attend, layer.mix = distributed.attention, distributed.moe
        del layer.latent
        for name in "w1", "w2", "b1", "b2":
            setattr(
                layer, name, nn.Parameter(leaf(getattr(layer, name).split(EXPERTS)[world.rank]))
            )
            own.add(getattr(layer, name))
    mesh = init_device_mesh(world.device, (world.size,))
    for module in *model.layers, model:
        fully_shard(module, mesh=mesh, ignored_params=own)

    x, ids = draw_batch(world, torch.float32, 2, 8 * world.size)
    loss, whole_loss = model(shard(x, 1), shard(ids, 1)), alone(x, ids)
    loss.backward()
    whole_loss.backward()
    loss = torch.stack(gathered(loss)).mean()
    # FSDP takes the mean over the ranks, and an expert has their sum.
    ours = {
        name: torch.cat(gathered(p.grad)) / world.size if p in own else p.grad.full_tensor()
        for name, p in model.named_parameters()
    }
    assert_near("loss", loss, whole_loss.detach())
    for name, gradient in ours.items():
        assert_near(name, gradient, alone.get_parameter(name).grad)


@only(CPU_WORLDS[0])
@on_every_rank
def test_a_parameter_that_is_still_sharded_is_refused(world):
    layer = fully_shard(Layer(4), mesh=init_device_mesh(world.device, (world.size,)))
    with pytest.raises(TypeError, match="b is a DTensor"):
        instride.matmul(torch.zeros(1, 2 * WIDTH), layer.qkv)
    with pytest.raises(TypeError, match="sinks is a DTensor"):
        distributed.attention(*torch.zeros(3, 1, 2, 4, 16), sinks=layer.sinks)
