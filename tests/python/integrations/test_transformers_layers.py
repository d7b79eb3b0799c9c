"""The registered mask, attention and experts functions, called as a model calls them."""

import copy
import functools
import math
import random

import pytest
import torch
from transformers import masking_utils as masks
from transformers.activations import ACT2FN
from transformers.integrations.moe import use_experts_implementation

import instride
from integrations.test_compat import compiled
from integrations.test_transformers_support import (
    DEVICES,
    DTYPES,
    assert_as_accurate,
    on_each_device,
    padding,
    record_calls,
    transformers,
)
from support.harness import Operators
from support.observers import capture

attend = transformers.AttentionInterface()["instride"]
make_mask = transformers.AttentionMaskInterface()["instride"]
calls = pytest.fixture(record_calls, name="calls")
device = pytest.fixture(on_each_device, name="device", params=DEVICES, ids=["cpu", "gpu"])


def operands(batch, queries, keys, head_major=True, device="cpu"):
    torch.manual_seed(0)
    shapes = [(batch, queries, 4, 16), (batch, keys, 2, 16), (batch, keys, 2, 8)]
    drawn = [torch.randn(shape).to(device, DTYPES[device]).transpose(1, 2) for shape in shapes]
    return [x.contiguous() if head_major else x for x in drawn]


def formula(q, k, v, kept, bias=0):
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    scores = (q @ k.mT / 4 + bias).masked_fill(~kept, -math.inf)
    return (scores.softmax(-1).nan_to_num(0) @ v).transpose(1, 2)


def rounding(v):
    """The error from rounding the weights and the result once each, or that of float32 sums."""
    return max(torch.finfo(v.dtype).eps, 1e-6) * float(v.abs().max())


def stock_mask(**arguments):
    return masks.sdpa_mask(**arguments, allow_is_causal_skip=False)


def random_mask_arguments(draw, device):
    batch, queries = draw.randint(1, 3), draw.choice([1, 5, 12])
    past, spare = draw.choice([0, 0, 7]), draw.choice([0, 0, 4])
    forgotten = draw.randint(0, past)
    seen = past + queries
    mask = torch.ones(batch, seen, dtype=torch.bool)
    pads = draw.choice(["none", "absent", "left", "left", "right", "both", "holes"])
    for row in mask:
        row[: draw.randint(0, seen) * (pads in ("left", "both"))] = False
        row[seen - draw.randint(0, seen) * (pads in ("right", "both")) :] = False
        row[draw.randrange(seen)] &= pads != "holes"
    window = draw.randint(1, 9)
    functions = {
        "causal": masks.causal_mask_function,
        "window": masks.sliding_window_causal_mask_function(window),
        "all": masks.bidirectional_mask_function,
        "band": masks.sliding_window_bidirectional_mask_function(window),
        "chunks": masks.chunked_causal_mask_function(window, torch.arange(batch, device=device)),
        "images": masks.or_masks(
            masks.causal_mask_function,
            masks.blockwise_overlay(torch.arange(30, device=device).expand(batch, -1) // 4 % 3 - 1),
        ),
    }
    kind = draw.choice(["causal", "window", *functions])
    arguments = {
        "batch_size": batch,
        "q_length": queries,
        "kv_length": seen - forgotten + spare,
        "q_offset": torch.tensor(past, device=device) if draw.random() < 0.3 else past,
        "kv_offset": forgotten,
        "mask_function": functions[kind],
        "attention_mask": None if pads == "absent" else mask.to(device),
        "device": device,
    }
    return arguments, kind, pads


def test_random_masks(device, calls):
    for seed in range(400 if device == "cpu" else 150):
        draw = random.Random(seed)
        arguments, kind, pads = random_mask_arguments(draw, device)
        kept, mask = stock_mask(**arguments), make_mask(**arguments)
        assert torch.equal(mask == 0, kept), seed
        batch, _, queries, keys = kept.shape
        inputs = operands(batch, queries, keys, draw.random() < 0.5, device)
        bias = torch.randn(1, 4, queries, keys, device=device) if draw.random() < 0.2 else None
        out = attend(None, *inputs, mask, position_bias=bias)[0]
        exact = formula(*(x.double() for x in inputs), kept, 0 if bias is None else bias)
        if kind == "band" and pads in ("left", "both"):  # Queries before the first token may be 0.
            real = arguments["attention_mask"].cumsum(1)[:, -queries:] > 0
            out, exact = out[real], exact[real]
        limit = rounding(inputs[2])
        torch.testing.assert_close(out.double(), exact, rtol=0, atol=limit, msg=f"{seed=}")
        if kind in ("causal", "window", "all") and pads in ("none", "absent", "left"):
            assert bias is not None or calls["attention"][-1][1]["bias"] is None, seed


@pytest.mark.parametrize(
    ("side", "head_major", "training"),
    [("left", True, False), ("left", False, True), ("right", True, True), ("right", False, True)],
)
def test_padded_operands_are_not_copied(side, head_major, training, calls):
    queries = 9 if training else 1
    inputs = [x.requires_grad_(training) for x in operands(3, queries, 9, head_major)]
    mask = make_mask(3, queries, 9, 9 - queries, attention_mask=padding([4, 9, 1], 9, side))
    attend(None, *inputs, mask)
    [(passed, options)] = calls["attention"]
    assert [x.data_ptr() for x in passed] == [x.data_ptr() for x in inputs]
    assert options["bias"] is None


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_a_cuda_graph_replays_with_another_mask(device, layout, monkeypatch):
    """The CPU takes the branches of a capture, and calls again in place of a replay."""
    inputs = operands(2, 12, 12, device=device)
    tokens = torch.ones(2, 12, dtype=torch.bool, device=device)
    arguments = {"batch_size": 2, "q_length": 12, "kv_length": 12, "device": device}
    if layout == "padded":
        arguments["attention_mask"] = tokens
    else:
        documents = masks.packed_sequence_mask_function(tokens)  # Pads are a document too.
        arguments["mask_function"] = masks.and_masks(masks.causal_mask_function, documents)

    def call():
        return attend(None, *inputs, make_mask(**arguments))[0]

    if device == "cuda":
        graph, out = capture(call)
    tokens.copy_(padding([5, 9], 12, "left"))
    if device == "cuda":
        graph.replay()
    else:
        monkeypatch.setattr("instride.transformers._mask._capturing", lambda x: True)
        out = call()
    exact = formula(*(x.double() for x in inputs), stock_mask(**arguments))
    torch.testing.assert_close(out.double(), exact, rtol=0, atol=rounding(inputs[2]))


@pytest.mark.parametrize("additive", [False, True])
def test_a_users_mask_is_the_whole_mask(additive):
    inputs, kept = operands(2, 6, 6), torch.rand(2, 1, 6, 6) < 0.6
    kept |= torch.eye(6, dtype=torch.bool)
    mask = torch.where(kept, 0, torch.finfo().min) if additive else kept
    out, _ = attend(None, *inputs, mask, is_causal=True, sliding_window=2)
    torch.testing.assert_close(out, formula(*inputs, kept))


def test_a_models_own_mask_function():
    def even(batch, head, query, key):
        return (query - key) % 2 == 0

    function = masks.and_masks(masks.causal_mask_function, even)
    arguments = {"batch_size": 2, "q_length": 6, "kv_length": 6, "mask_function": function}
    inputs = operands(2, 6, 6)
    for use_vmap in (False, True):
        out, _ = attend(None, *inputs, make_mask(**arguments, use_vmap=use_vmap))
        torch.testing.assert_close(out, formula(*inputs, stock_mask(**arguments)))


@pytest.mark.parametrize(
    ("options", "left", "right"),
    [
        ({}, 9, 0),
        ({"is_causal": False}, 9, 9),
        ({"sliding_window": 3}, 2, 0),
        ({"is_causal": False, "sliding_window": 3}, 2, 2),
        ({"is_causal": False, "sliding_window": (1, -1)}, 1, 9),
    ],
)
def test_no_mask(options, left, right):
    module, inputs = torch.nn.Module(), operands(2, 7, 7)
    module.is_causal = True
    kept = torch.ones(7, 7, dtype=torch.bool).triu(-left).tril(right)
    torch.testing.assert_close(attend(module, *inputs, None, **options)[0], formula(*inputs, kept))


def test_offsets_with_padding_and_a_position_bias():
    inputs, bias = operands(1, 9, 9), torch.randn(1, 4, 9, 9)
    offsets = torch.tensor([0, 4, 9], dtype=torch.int32)
    mask = make_mask(1, 9, 9, attention_mask=padding([7], 9, "right"))
    kept = torch.block_diag(torch.ones(4, 4), torch.ones(5, 5)).tril().bool()
    kept[:, 7:] = False
    packing = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    out, _ = attend(None, *inputs, mask, position_bias=bias, **packing)
    torch.testing.assert_close(out, formula(*inputs, kept, bias))


def two_documents(first, second):
    """Their position ids, and the causal mask that keeps them apart."""
    ids = torch.cat([torch.arange(first), torch.arange(second)])[None]
    return ids, torch.block_diag(torch.ones(first, first), torch.ones(second, second)).tril().bool()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_is_used_again_keeps_no_documents(mode):
    inputs, causal = operands(2, 9, 9), two_documents(9, 0)[1]
    with mode():
        mask, (ids, kept) = make_mask(2, 9, 9), two_documents(4, 5)
        out, _ = attend(None, *inputs, mask, position_ids=ids)
        torch.testing.assert_close(out, formula(*inputs, kept))
        torch.testing.assert_close(attend(None, *inputs, mask)[0], formula(*inputs, causal))
        assert torch.equal((mask == 0)[0, 0], causal)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_sees_position_ids_that_were_overwritten(mode):
    inputs, layers = operands(2, 9, 9), [torch.nn.Module() for _ in range(3)]
    with mode():
        mask, ids = make_mask(2, 9, 9), torch.arange(9)[None]
        for first in (4, 2, 9):
            values, kept = two_documents(first, 9 - first)
            (ids.data if first == 2 else ids).copy_(values)
            with Operators() as operators:
                outs = [attend(layer, *inputs, mask, position_ids=ids)[0] for layer in layers]
            torch.testing.assert_close(outs, [formula(*inputs, kept)] * len(layers))
            assert [name for name, _ in operators.seen].count("nonzero") == 1


@pytest.mark.parametrize("causal", [False, True])
def test_position_ids_divide_a_causal_mask_of_another_pattern(causal):
    module, inputs, (ids, kept) = torch.nn.Module(), operands(2, 9, 9), two_documents(4, 5)
    module.is_causal = causal
    chunks = masks.chunked_causal_mask_function(6, torch.zeros(2, dtype=torch.int64))
    arguments = {"batch_size": 2, "q_length": 9, "kv_length": 9, "mask_function": chunks}
    exact = formula(*inputs, stock_mask(**arguments) & (kept | (not causal)))
    for function in attend, compiled(attend, "eager"):
        out, _ = function(module, *inputs, make_mask(**arguments), position_ids=ids)
        torch.testing.assert_close(out, exact)


def test_offsets_skip_the_unused_rows_of_a_static_cache():
    q, k, v = operands(2, 9, 14)
    offsets = torch.tensor([0, 4, 9, 13, 18], dtype=torch.int32)
    packing = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    out, _ = attend(None, q, k, v, make_mask(2, 9, 14), **packing)
    torch.testing.assert_close(out, formula(q, k[:, :, :9], v[:, :, :9], two_documents(4, 5)[1]))


EDITS = {
    "slice": lambda mask: mask[:, :, :4, :4].zero_(),
    "last rows": lambda mask: mask[:, :, -9:, :][..., :4].zero_(),
    "assignment": lambda mask: mask.__setitem__((..., slice(4)), 0),
    "method": lambda mask: mask.masked_fill_(torch.arange(9) < 4, 0),
    "operator": lambda mask: mask.__imul__(torch.arange(9) >= 4),
    "out": lambda mask: torch.mul(mask, torch.arange(9) >= 4, out=mask),
    "data": lambda mask: mask.data[..., :4].zero_(),
    "new data": lambda mask: setattr(mask, "data", mask * (torch.arange(9) >= 4)),
    "alias": lambda mask: mask.detach().to("cpu").contiguous().mT[:, :, :4].fill_(0),
    "numpy": lambda mask: mask.numpy()[..., :4].fill(0),
    "dlpack": lambda mask: torch.from_dlpack(mask)[..., :4].zero_(),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_a_mask_reaches_the_layers(edit, mode):
    inputs, kept = operands(2, 9, 9), torch.ones(9, 9, dtype=torch.bool).tril()
    with mode():
        mask = make_mask(2, 9, 9)
        torch.testing.assert_close(attend(None, *inputs, mask)[0], formula(*inputs, kept))
        EDITS[edit](mask)
        kept[:, :4] = True
        assert torch.equal((mask == 0)[1, 0], kept)
        torch.testing.assert_close(attend(None, *inputs, mask)[0], formula(*inputs, kept))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("count", [1, 4, 20])
def test_the_last_rows_of_a_mask_are_a_view(side, count):
    (q, k, v), tokens = operands(2, 9, 9), padding([6, 9], 9, side).bool()
    q, kept = q[:, :, -count:], torch.ones(9, 9, dtype=torch.bool).tril() & tokens[:, None, None]
    mask = make_mask(2, 9, 9, attention_mask=tokens)
    view = mask[:, :, -count:, :]
    for _ in range(2):
        assert torch.equal(view == 0, kept[:, :, -count:])
        torch.testing.assert_close(attend(None, q, k, v, view)[0], formula(q, k, v, view == 0))
        mask[..., 4].zero_()
        kept[..., 4] = True


def test_an_edit_in_a_graph_reaches_the_layers():
    inputs, kept = operands(2, 9, 9), torch.ones(9, 9, dtype=torch.bool).tril()
    kept[:, :4] = True

    def call(mask=None):
        mask = make_mask(2, 9, 9) if mask is None else mask
        assert isinstance(mask, torch.Tensor)
        mask[:, :, :4, :4].zero_()
        return attend(None, *inputs, mask)[0]

    for arguments in (), (make_mask(2, 9, 9),):
        torch.testing.assert_close(compiled(call, "aot_eager")(*arguments), formula(*inputs, kept))


def test_a_mask_keeps_the_padding_that_it_was_made_from():
    inputs, tokens = operands(2, 9, 9), padding([4, 9], 9, "left").bool()
    arguments = {"batch_size": 2, "q_length": 9, "kv_length": 9, "attention_mask": tokens}
    mask, kept = make_mask(**arguments), stock_mask(**arguments)
    tokens.fill_(True)
    assert torch.equal(mask == 0, kept)
    torch.testing.assert_close(attend(None, *inputs, mask)[0], formula(*inputs, kept))


def test_a_layer_that_is_not_causal_overrules_a_causal_mask():
    for seed in range(200):
        arguments, kind, pads = random_mask_arguments(random.Random(seed), "cpu")
        if kind != "causal":
            continue
        queries = arguments["q_length"]
        kept = stock_mask(**arguments)[:, :, -1:]  # The last query sees every key in use.
        inputs = operands(len(kept), queries, kept.shape[3])
        out, _ = attend(None, *inputs, make_mask(**arguments), is_causal=False)
        torch.testing.assert_close(out, formula(*inputs, kept), msg=f"{seed=} {pads=}")

    inputs, arguments = operands(2, 9, 9), {"batch_size": 2, "q_length": 9, "kv_length": 9}
    mask = make_mask(**arguments, mask_function=masks.sliding_window_causal_mask_function(3))
    band = torch.ones(9, 9, dtype=torch.bool).triu(-2).tril(2)
    for causal, kept in (False, band), (True, band.tril()):
        torch.testing.assert_close(
            attend(None, *inputs, mask, is_causal=causal)[0], formula(*inputs, kept)
        )
    chunks = masks.chunked_causal_mask_function(6, torch.zeros(2, dtype=torch.int64))
    with pytest.raises(instride.Unsupported, match="is_causal=False"):
        attend(
            None,
            *inputs,
            make_mask(**arguments, mask_function=chunks, local_size=6),
            is_causal=False,
        )


@pytest.mark.parametrize("offsets", [[0, 2, 6, 4, 9], [0, 2, 10]])
def test_bad_offsets_beside_a_bias_give_nan(offsets):
    packing = dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor(offsets))
    out, _ = attend(None, *operands(1, 9, 9), torch.zeros(1, 1, 9, 9), **packing)
    assert out[:, :2].isfinite().all() and out[:, 2:].isnan().all()


def test_a_masks_size_needs_no_tensor():
    mask = make_mask(2**20, 2**20, 2**20)
    assert (mask.dim(), mask.size(), mask.size(-3)) == (4, (2**20, 1, 2**20, 2**20), 1)


def test_inductor_reads_a_cache_that_is_a_view():
    q, k, _ = operands(2, 1, 9)
    cache = torch.stack([k, k.flip(2), k.flip(3)])
    arguments = {"batch_size": 2, "q_length": 1, "kv_length": 9, "q_offset": 8}
    arguments["attention_mask"] = padding([4, 9], 9, "left").bool()

    def decode(cache, mask):
        return attend(None, q, cache[1], cache[2], mask)[0]

    out = compiled(decode)(cache, make_mask(**arguments))
    torch.testing.assert_close(out, formula(q, *cache[1:], stock_mask(**arguments)))


def test_dropout():
    q, k, v = operands(2, 64, 64)
    v = torch.ones_like(v)
    first, second = (attend(None, q * 0, k, v, None, dropout=0.5)[0] for _ in range(2))
    assert not torch.equal(first, second)
    # Each row is twice the share of its 64 equal weights that were kept.
    assert float(first.mean()) == pytest.approx(1, abs=0.03)
    assert float(first.std()) == pytest.approx(1 / 8, abs=0.02)


@pytest.mark.parametrize("name", ["block_indices", "sinks", "block_table", "head_mask"])
def test_what_is_not_served_raises(name):
    with pytest.raises(instride.Unsupported, match=name):
        attend(None, *operands(1, 4, 4), None, **{name: torch.zeros(1)})


def test_bad_input():
    inputs, offsets = operands(1, 4, 6), torch.tensor([0, 4])
    with pytest.raises(ValueError, match="must be 4-D"):
        attend(None, *inputs, torch.ones(1, 6))
    with pytest.raises(ValueError, match="together"):
        attend(None, *inputs, None, cu_seq_lens_q=offsets)
    with pytest.raises(ValueError, match="bias"):
        attend(None, *inputs, make_mask(1, 4, 5))
    with pytest.raises(instride.Unsupported, match="as many queries as keys"):
        attend(None, *inputs, torch.ones(1, 1, 4, 6), cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)


def test_a_mask_moves_to_another_device():
    mask = make_mask(2, 4, 4, attention_mask=padding([2, 4], 4, "left"))
    moved = mask.to("meta", non_blocking=True)
    held = [moved, *vars(moved.described).values()]
    assert {x.device.type for x in held if torch.is_tensor(x)} == {"meta"}
    assert (mask == 0).device.type == "cpu"


def experts_module(activation, has_gate=True, is_transposed=False, has_bias=False, **methods):
    """Four experts, whose eager forward is the formula."""
    first = "gate_up_proj" if has_gate else "up_proj"

    def __init__(self, config):
        torch.nn.Module.__init__(self)
        self.act_fn = ACT2FN[activation]
        for name, k, n in [(first, 32, 48 if has_gate else 24), ("down_proj", 24, 32)]:
            weight = torch.randn((4, k, n) if is_transposed else (4, n, k)) / k**0.5
            setattr(self, name, torch.nn.Parameter(weight))
            if has_bias:
                setattr(self, f"{name}_bias", torch.nn.Parameter(torch.randn(4, n)))

    def forward(self, x, ids, weights):
        def project(name, rows, e):
            weight = getattr(self, name)[e]
            rows = rows @ (weight if is_transposed else weight.T)
            return rows + getattr(self, f"{name}_bias")[e] if has_bias else rows

        out = 0
        for e in range(4):
            rows = (self._apply_gate if has_gate else self.act_fn)(project(first, x, e))
            rows = project("down_proj", rows, e)
            if "_apply_post_expert_norm" in methods:
                rows = self._apply_post_expert_norm(rows, ids.new_full((len(x),), e))
            out = out + rows * (weights * (ids == e)).sum(1, keepdim=True)
        return out

    members = {"__init__": __init__, "forward": forward, **methods}
    layout = {"has_gate": has_gate, "is_transposed": is_transposed, "has_bias": has_bias}
    kind = use_experts_implementation(type("Experts", (torch.nn.Module,), members), **layout)
    module = kind(transformers.PreTrainedConfig())
    module.has_post_expert_norm = "_apply_post_expert_norm" in methods
    return module


def gpt_oss_experts(**changes):
    """Its eager forward is replaced, as older ones fail on the id of another rank's expert."""
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    gate = GptOssExperts._apply_gate
    module = experts_module("silu", is_transposed=True, has_bias=True, _apply_gate=gate)
    vars(module).update({"alpha": 1.702, "limit": 7.0, **changes})
    module.gate_up_proj.data *= 4  # The clamps act.
    return module


def with_gate_of(family, name, **settings):
    models = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    module = experts_module("silu", _apply_gate=getattr(models, name)._apply_gate)
    vars(module).update(settings)
    return module


def up_first(self, c):
    return c[:, :24] * c[:, 24:].sigmoid()


def scale_by_expert(self, rows, ids):
    return (rows + 1) * (1 + ids[:, None])


EXPERTS = {
    "swiglu": ("moe", lambda: experts_module("silu")),
    "transposed": ("moe", lambda: experts_module("swish", is_transposed=True)),
    "geglu": ("moe", lambda: experts_module("gelu_pytorch_tanh", has_bias=True)),
    "ungated": ("moe", lambda: experts_module("relu2", has_gate=False, has_bias=True)),
    "gpt-oss": ("moe", gpt_oss_experts),
    "another limit": ("moe", lambda: gpt_oss_experts(limit=2.0)),
    **{
        family: ("moe", functools.partial(with_gate_of, family, name, **settings))
        for family, name, settings in [
            ("deepseek_v4", "DeepseekV4Experts", {"limit": 1.0}),
            ("glm5_next", "Glm5NextTextExperts", {"swiglu_limit": 1.0}),
            ("hy_v4", "HYV4Experts", {"swiglu_limit": 1.0}),
            ("minimax_m3_vl", "MiniMaxM3VLExperts", {"swiglu_limit": 1.0, "swiglu_alpha": 1.702}),
            ("openai_privacy_filter", "OpenAIPrivacyFilterExperts", {"limit": 1.0, "alpha": 1.702}),
        ]
    },
    "another alpha": ("grouped_matmul", lambda: gpt_oss_experts(alpha=1.0)),
    "exact gelu": ("grouped_matmul", lambda: experts_module("gelu", has_bias=True)),
    "ungated silu": ("grouped_matmul", lambda: experts_module("silu", has_gate=False)),
    "own gate": ("grouped_matmul", lambda: experts_module("silu", _apply_gate=up_first)),
    "norm": (
        "grouped_matmul",
        lambda: experts_module("silu", _apply_post_expert_norm=scale_by_expert),
    ),
}


@pytest.mark.parametrize("kind", EXPERTS)
def test_experts(device, kind, calls):
    torch.manual_seed(0)
    function, make = EXPERTS[kind]
    module = make().to(device, torch.bfloat16)
    x, dout = torch.randn(2, 200, 32).to(device, torch.bfloat16)
    weights = torch.rand(200, 2).to(device, torch.bfloat16)
    ids = torch.randint(5, (200, 2)).to(device)  # 4 stands for an expert of another rank.

    def run(implementation, dtype):
        layer = copy.deepcopy(module).to(dtype)
        layer.config._experts_implementation = implementation
        inputs = {"x": x.to(dtype, copy=True), "weights": weights.to(dtype, copy=True)}
        out = layer(inputs["x"].requires_grad_(), ids, inputs["weights"].requires_grad_())
        out.backward(dout.to(dtype))
        tensors = {**inputs, **dict(layer.named_parameters())}
        return {"out": out.detach(), **{name: t.grad for name, t in tensors.items()}}

    ours = run("instride", DTYPES[device])
    assert_as_accurate(ours, run("eager", DTYPES[device]), run("eager", torch.float64))
    assert list(calls) == [function]
    assert not ours["weights"][ids == 4].any()


def test_a_parametrised_weight_is_computed_once():
    """As an adapter such as LoRA makes it."""
    module, seen = experts_module("silu"), []
    adapter = torch.nn.Identity()
    torch.nn.utils.parametrize.register_parametrization(module, "down_proj", adapter)
    adapter.register_forward_hook(lambda *_: seen.append("down_proj"))
    module.config._experts_implementation = "instride"
    module(torch.randn(5, 32), torch.randint(4, (5, 2)), torch.rand(5, 2))
    assert seen == ["down_proj"]
