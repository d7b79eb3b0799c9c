"""Whole transformers models against their own eager attention and experts."""

import copy
import re

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import instride
from integrations.test_transformers_support import (
    DEVICES,
    DTYPES,
    WINDOWS,
    assert_as_accurate,
    causal_model,
    on_each_device,
    padding,
    record_calls,
    switched,
    transformers,
)
from support.harness import load_example

FAMILIES = ["llama", "gemma2", "gemma3_text", "qwen3_moe", "gpt_oss"]
LENGTH = 48
DOCUMENTS = [[20, 1, 27], [5, 43]]

calls = pytest.fixture(record_calls, name="calls")
device = pytest.fixture(on_each_device, name="device", params=DEVICES, ids=["cpu", "gpu"])


def tokens(device, batch=2, length=LENGTH):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(3, 128, (batch, length), generator=generator).to(device)


def batches(layout, device):
    """What instride gets, and the same with a mask that the stock model cannot mistake."""
    ids = tokens(device)
    if layout in ("left", "right"):
        mask = padding([LENGTH - 17, LENGTH - 3], LENGTH, layout).to(device)
        # A row's first token is predicted from a pad.
        scored = (mask * mask.roll(1, 1)).bool()
        batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.where(scored, -100)}
        return batch, batch
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in DOCUMENTS])
    positions = positions.to(device)
    labels = ids.masked_fill(positions == 0, -100)
    batch = {"input_ids": ids, "position_ids": positions, "labels": labels}
    if layout == "offsets":
        offsets = torch.tensor([0, *DOCUMENTS[0], *DOCUMENTS[1]], device=device).cumsum(0).int()
        batch.update(cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)

    # Each document gets a row of its own.
    lengths = [n for row in DOCUMENTS for n in row]
    apart = {
        name: torch.nn.utils.rnn.pad_sequence(x.flatten().split(lengths), True, fill)
        for name, x, fill in [("input_ids", ids, 0), ("labels", labels, -100)]
    }
    return batch, {**apart, "attention_mask": padding(lengths, max(lengths), "right").to(device)}


def step(model, batch, forward=None):
    model.zero_grad()
    output = (model if forward is None else forward)(**batch)
    output.loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    # The mean is judged with its terms: alone, the baseline's error in it is often 0 by luck.
    labels = batch["labels"][:, 1:]
    logits = output.logits.detach()[:, :-1][labels != -100].double()
    terms = torch.nn.functional.cross_entropy(logits, labels[labels != -100], reduction="none")
    return {"losses": torch.cat([output.loss.detach()[None], terms]), **gradients}


def check_step(model, device, ours, stock, prepare=lambda model: model):
    """`model` is float64, with weights that bfloat16 holds exactly."""
    exact = step(model, stock)
    baseline = step(copy.deepcopy(model).to(DTYPES[device]), stock)
    model = switched(model, DTYPES[device])
    assert_as_accurate(step(model, ours, prepare(model)), baseline, exact)


@pytest.mark.parametrize("layout", ["left", "right", "positions", "offsets"])
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients(device, family, layout, calls):
    ours, stock = batches(layout, device)
    check_step(causal_model(family, device).train(), device, {**ours, "use_cache": False}, stock)
    assert len(calls["attention"]) == 2
    assert len(calls["moe"]) == 2 * (family in ("qwen3_moe", "gpt_oss"))
    for (_, k, _), options in calls["attention"]:
        assert options["bias"] is None
        assert k.shape[-2] == 2, "KV heads are not repeated"


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_packed_rows_beside_a_new_cache(device, family):
    """transformers then gives the position ids to the layers alone."""
    ours, stock = batches("positions", device)
    check_step(causal_model(family, device).train(), device, {**ours, "use_cache": True}, stock)


@pytest.mark.parametrize("layout", ["left", "positions"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, layout, reentrant, calls):
    def prepare(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    check_step(causal_model("gpt_oss", device).train(), device, *batches(layout, device), prepare)
    assert len(calls["attention"]) == 4


@pytest.mark.parametrize(
    ("family", "layout", "fullgraph"),
    [
        ("gpt_oss", "left", True),
        ("gpt_oss", "offsets", True),
        ("qwen3_moe", "positions", True),
        ("gemma3_text", "positions", False),
    ],
)
def test_compile(family, layout, fullgraph):
    def prepare(model):
        torch.compiler.reset()
        return torch.compile(model, backend="aot_eager", fullgraph=fullgraph)

    ours, stock = batches(layout, "cpu")
    check_step(causal_model(family).train(), "cpu", {**ours, "use_cache": False}, stock, prepare)


def test_a_graph_refuses_what_it_cannot_describe():
    model = switched(causal_model("llama", num_hidden_layers=1), torch.float32)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    holes = torch.ones(2, LENGTH, dtype=torch.int64)
    holes[0, 5] = 0
    with pytest.raises(RuntimeError, match="must be one run"):
        compiled(tokens("cpu"), attention_mask=holes)
    with pytest.raises(RuntimeError, match="position_ids restart"):
        compiled(**batches("positions", "cpu")[0], use_cache=True)


def test_autocast_over_float32_weights(device):
    def under_autocast(model):
        return torch.autocast(device, torch.bfloat16)(model.forward)

    model, (batch, _) = causal_model("qwen3_moe", device).train(), batches("left", device)
    exact = step(model, batch)
    ours, stock = switched(model, torch.float32), model.float()
    baseline = step(stock, batch, under_autocast(stock))
    assert_as_accurate(step(ours, batch, under_autocast(ours)), baseline, exact, torch.bfloat16)


@pytest.mark.parametrize("side", ["left", "right", None])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_generation(device, family, cache, side, calls):
    """The prompt is shorter than the window, and the continuation passes it."""
    ids, new = tokens(device, 3, 8), 8
    mask = padding([8, 3, 6] if side else [8] * 3, 8, side).to(device)
    forced = tokens(device, 3, 8 + new)

    def logits(model):
        output = model.generate(
            ids,
            attention_mask=mask,
            max_new_tokens=new,
            do_sample=False,
            prefix_allowed_tokens_fn=lambda row, so_far: [int(forced[row, len(so_far)])],
            cache_implementation=cache,
            disable_compile=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return {"logits": torch.stack(output.logits)}

    model = causal_model(family, device).eval()
    exact, baseline = logits(model), logits(copy.deepcopy(model).to(DTYPES[device]))
    assert_as_accurate(logits(switched(model, DTYPES[device])), baseline, exact)
    if side != "right":  # There, the pads become a hole.
        assert all(options["bias"] is None for _, options in calls["attention"])


@pytest.mark.parametrize("search", ["beams", "static beams", "assistant", "lookup"])
def test_searches_that_reorder_or_crop_the_cache(search):
    """Prompt and continuation both pass the window."""
    model, batch = causal_model("gemma3_text").float().eval(), 2 if "beams" in search else 1
    inputs = {
        "input_ids": tokens("cpu", batch, 5).repeat(1, 3),
        "attention_mask": padding([13, 15][:batch], 15, "left"),
        "max_new_tokens": 8,
        "do_sample": False,
        "disable_compile": True,
    }

    # transformers 5.17 cannot crop an assistant's own sliding cache.
    assistant = switched(causal_model("llama"), torch.float32).eval()
    options = {
        "beams": {"num_beams": 3},
        "static beams": {"num_beams": 3, "cache_implementation": "static"},
        "assistant": {"assistant_model": assistant},
        "lookup": {"prompt_lookup_num_tokens": 3},
    }[search]

    def generate(model):
        output = model.generate(
            **inputs, **options, output_logits=True, return_dict_in_generate=True
        )
        return output.sequences, torch.stack(output.logits)

    torch.testing.assert_close(generate(switched(model, torch.float32)), generate(model))


def test_compiled_decoding_reuses_one_graph(device):
    model = switched(causal_model("llama", device), DTYPES[device]).eval()
    inputs = {
        "input_ids": tokens(device, 3, 8),
        "attention_mask": padding([8, 3, 6], 8, "left").to(device),
        "max_new_tokens": 6,
        "cache_implementation": "static",
        "disable_compile": True,
    }
    expected, graphs = model.generate(**inputs), []
    torch.compiler.reset()
    compiled = torch.compile(
        model.forward, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )

    def decode_in_a_graph(module, args, output):
        module.forward = compiled

    model.register_forward_hook(decode_in_a_graph)
    assert torch.equal(model.generate(**inputs), expected)
    assert len(graphs) == 1
    assert "as_strided" in graphs[0].code, "the cache is read in place"


OTHER_MODELS = {
    "bert": {},
    "modernbert": {"local_attention": 8, "global_attn_every_n_layers": 2},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 32},
    "t5": {"d_kv": 8, "d_ff": 32},  # A position bias.
    "llama4_text": {"attention_chunk_size": 8, "intermediate_size_mlp": 32, "moe_layers": []},
    "bloom": {},  # Its own attention adds the mask to the scores.
    "doge": {},  # It computes with the mask before it passes it on.
    # The causal layers of these two say that they are not.
    "pegasus_x": {
        "decoder_layers": 1,
        "decoder_ffn_dim": 32,
        "encoder_ffn_dim": 32,
        "block_size": 4,
    },
    "nllb-moe": {"decoder_layers": 1, "decoder_ffn_dim": 32, "encoder_ffn_dim": 32},
}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", OTHER_MODELS)
def test_other_kinds_of_model(family, side):
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 128}
    shape.update(num_attention_heads=4, num_key_value_heads=4, pad_token_id=0)
    mask = padding([11, 20], 20, side)
    inputs = {"input_ids": tokens("cpu", 2, 20), "attention_mask": mask}
    outputs = []
    for implementation in ("eager", "instride"):
        config = transformers.AutoConfig.for_model(family, **shape, **OTHER_MODELS[family])
        torch.manual_seed(0)
        model = transformers.AutoModel.from_config(config, attn_implementation=implementation)
        if config.is_encoder_decoder:
            inputs["decoder_input_ids"] = tokens("cpu", 2, 7)
        hidden = model.eval()(**inputs).last_hidden_state
        outputs.append(hidden if config.is_encoder_decoder else hidden[mask.bool()])
    torch.testing.assert_close(outputs[1], outputs[0])


SMALL = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TEXT = {**SMALL, "vocab_size": 128, "pad_token_id": 0}


def small_model(family, implementation, kind=transformers.AutoModel, **settings):
    """The same weights for every implementation."""
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation=implementation).eval()
    for parameter in model.parameters():
        if parameter.dim() == 2:
            torch.nn.init.normal_(parameter, std=1 / 6)
    return model


def packing(*lengths):
    offsets = torch.tensor([0, *lengths]).cumsum(0).int()
    return {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}


@pytest.mark.parametrize("tower", ["clip_vision_model", "siglip_vision_model"])
@pytest.mark.parametrize("lengths", [(19, 25), (17, 17)], ids=["longer", "as long as the patches"])
def test_the_texts_offsets_do_not_divide_images(tower, lengths):
    vision = {**SMALL, "model_type": tower, "image_size": 16, "patch_size": 4, "vocab_size": 128}
    settings = {"vision_config": vision, "text_config": {**TEXT, "model_type": "llama"}}
    settings.update(image_token_index=2, vision_feature_layer=-1)
    settings["vision_feature_select_strategy"] = "default" if "clip" in tower else "full"
    positions = torch.cat([torch.arange(n) for n in lengths])[None]
    inputs = {"input_ids": tokens("cpu", 1, sum(lengths)).masked_fill(positions < 16, 2)}
    inputs.update(pixel_values=torch.randn(2, 3, 16, 16), position_ids=positions, use_cache=False)
    ours, stock = (
        small_model("llava", name, **settings)(**inputs, **packing(*lengths)).last_hidden_state
        for name in ("instride", "sdpa")
    )
    torch.testing.assert_close(ours, stock)


def test_offsets_divide_an_encoder_of_text():
    ids, positions = tokens("cpu", 1, 12), torch.cat([torch.arange(5), torch.arange(7)])[None]
    ours = small_model("bert", "instride", **TEXT)(ids, position_ids=positions, **packing(5, 7))
    stock = small_model("bert", "sdpa", **TEXT)
    apart = [stock(part).last_hidden_state for part in ids.split([5, 7], 1)]
    torch.testing.assert_close(ours.last_hidden_state, torch.cat(apart, 1))


def test_the_texts_offsets_do_not_divide_cross_attention():
    from transformers.models.mllama import MllamaTextConfig, MllamaTextModel

    config = MllamaTextConfig(**TEXT, num_key_value_heads=2, cross_attention_layers=[1])
    model = MllamaTextModel(config).eval()
    torch.nn.init.ones_(model.layers[1].cross_attn_attn_gate)
    inputs = {"position_ids": torch.arange(12)[None] % 6, "use_cache": False, **packing(6, 6)}
    inputs["cross_attention_states"] = 9 * torch.randn(1, 12, 32)
    outputs = []
    for name in "instride", "eager":
        model.set_attn_implementation(name)
        outputs.append(model(tokens("cpu", 1, 12), **inputs).last_hidden_state)
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("family", ["bart", "t5"])
def test_offsets_are_refused_between_an_encoder_and_a_decoder(family):
    model, ids = (
        small_model(family, "instride", **TEXT, **OTHER_MODELS[family]),
        tokens("cpu", 1, 12),
    )
    with pytest.raises(instride.Unsupported, match="attends to an encoder"):
        model(ids, decoder_input_ids=ids, **packing(5, 7))


@pytest.mark.parametrize(("family", "causal"), [("llama", False), ("bert", True)])
def test_layers_overrule_the_models_causality(family, causal, calls):
    """sdpa follows them only in a batch with no pads, so it gets each row alone."""
    ours, stock = (small_model(family, name, **TEXT) for name in ("instride", "sdpa"))
    ids, lengths = tokens("cpu", 2, 12), [7, 12]
    before = stock(ids).last_hidden_state
    for layer in (*ours.modules(), *stock.modules()):
        if hasattr(layer, "is_causal"):
            layer.is_causal = causal
    expected = stock(ids).last_hidden_state
    assert not torch.allclose(expected, before, atol=0.01)
    torch.testing.assert_close(ours(ids).last_hidden_state, expected)
    padded = ours(ids, attention_mask=padding(lengths, 12, "right")).last_hidden_state
    for row, n in enumerate(lengths):
        torch.testing.assert_close(padded[row, :n], stock(ids[row, None, :n]).last_hidden_state[0])
    assert all(options["bias"] is None for _, options in calls["attention"])
    torch.compiler.reset()
    graph = torch.compile(ours, backend="eager", fullgraph=True)
    torch.testing.assert_close(graph(ids, use_cache=False).last_hidden_state, expected)


def test_an_edited_mask_gives_eagers_logits():
    outputs = []
    for name in "instride", "eager":
        model, ids = small_model("llama", name, **TEXT), tokens("cpu", 2, 12)
        mask = transformers.masking_utils.create_causal_mask(
            model.config, model.embed_tokens(ids), None, None
        )
        mask[:, :, :4, :4].zero_()
        outputs.append(model(ids, attention_mask=mask).last_hidden_state)
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_models_that_select_keys(family):
    settings = {**TEXT, "q_lora_rank": 16, "kv_lora_rank": 16, "first_k_dense_replace": 9}
    settings.update(qk_nope_head_dim=16, qk_rope_head_dim=8, v_head_dim=16, num_key_value_heads=4)
    settings.update(index_n_heads=16, index_head_dim=16, index_topk=5)
    mask = padding([14, 20], 20, "left")
    ours, stock = (
        small_model(family, name, **settings)(tokens("cpu", 2, 20), mask).last_hidden_state
        for name in ("instride", "eager")
    )
    torch.testing.assert_close(ours[mask.bool()], stock[mask.bool()])


@pytest.mark.parametrize("has_image", [False, True])
def test_gemma_3_has_a_dense_mask_only_for_images(has_image, calls):
    vision = {**SMALL, "image_size": 16, "patch_size": 4}
    text = {**TEXT, "head_dim": 8, "sliding_window": 8, "layer_types": WINDOWS["layer_types"]}
    settings = {"vision_config": vision, "text_config": text, "mm_tokens_per_image": 4}
    types = torch.zeros(2, 20, dtype=torch.int64)
    types[1, 3:7] = int(has_image)
    ours, stock = (
        small_model("gemma3", name, **settings)(tokens("cpu", 2, 20), token_type_ids=types)[0]
        for name in ("instride", "eager")
    )
    torch.testing.assert_close(ours, stock)
    assert [options["bias"] is not None for _, options in calls["attention"]] == [has_image] * 2


def test_gemma_4_shares_keys_with_no_dense_mask(calls):
    settings = {**TEXT, "num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 8}
    settings.update(layer_types=2 * WINDOWS["layer_types"], head_dim=8, global_head_dim=16)
    settings.update(vocab_size_per_layer_input=128, hidden_size_per_layer_input=8)
    options = {"attention_mask": padding([14, 20], 20, "left"), "max_new_tokens": 4}
    options.update(do_sample=False, return_dict_in_generate=True, output_logits=True)
    ours, stock = (
        small_model("gemma4_text", name, transformers.AutoModelForCausalLM, **settings)
        .generate(tokens("cpu", 2, 20), **options)
        .logits
        for name in ("instride", "eager")
    )
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-4)
    assert all(options["bias"] is None for _, options in calls["attention"])


def test_deepseek_v4_extends_its_mask_and_fuses_its_gate(calls):
    settings = {**TEXT, "head_dim": 32, "q_lora_rank": 16, "o_lora_rank": 16, "o_groups": 2}
    settings.update(n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    settings.update(sliding_window=8, index_n_heads=2, index_head_dim=16, index_topk=3)
    settings["layer_types"] = ["compressed_sparse_attention", "sliding_attention"]
    ours, stock = (
        small_model("deepseek_v4", name, swiglu_limit=0.05, **settings)
        for name in ("instride", "eager")
    )
    ours.set_experts_implementation("instride")
    torch.testing.assert_close(*(model(tokens("cpu", 2, 20))[0] for model in (ours, stock)))
    assert [options["limit"] for _, options in calls["moe"]] == [0.05] * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_mask_survives_checkpointing_under_saved_tensor_hooks(reentrant, calls):
    """BERT passes its mask by position, so that a checkpoint saves it."""
    gradients = []
    for name in "instride", "sdpa":
        dropouts = {"attention_probs_dropout_prob": 0, "hidden_dropout_prob": 0}
        model = small_model("bert", name, **TEXT, **dropouts).train()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x):
            output = model(tokens("cpu", 2, 12), attention_mask=padding([7, 12], 12, "right"))
        output.pooler_output.sum().backward()
        gradients.append(model.embeddings.word_embeddings.weight.grad)
    torch.testing.assert_close(*gradients)
    assert [options["bias"] for _, options in calls["attention"]] == [None] * 4


def test_left_pads_in_a_mask_of_the_least_value_give_eagers_gradients(device):
    """A pad's row lies wholly under that value, and the last pad's logits are scored."""
    ids, dtype = tokens(device, 1, 256), DTYPES[device]
    kept = torch.ones(1, 1, 256, 256, dtype=torch.bool, device=device).tril()
    kept[..., :8] = False
    mask = torch.zeros_like(kept, dtype=dtype).masked_fill(~kept, torch.finfo(dtype).min)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.where(kept[0, 0, -1], -100)}
    stock, norms = causal_model("llama", device, num_hidden_layers=4).to(dtype).train(), []
    for model in switched(stock, dtype), stock:
        model(**batch).loss.backward()
        norms.append(torch.cat([p.grad.flatten() for p in model.parameters()]).double().norm())
    torch.testing.assert_close(*norms, rtol=max(4 * torch.finfo(dtype).eps, 1e-5), atol=0)


def jit_trace(function, *inputs):
    return torch.jit.trace(function, tuple(x[:1, :5] for x in inputs))


def fx_trace(function, *inputs):
    return make_fx(function)(*inputs)


def export(function, *inputs):
    module = torch.nn.Module()
    module.forward = function
    return torch.export.export(module, inputs, strict=False).module()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("trace", [jit_trace, fx_trace, export])
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_trace_serves_other_padding(family, trace):
    ours, stock = (small_model(family, name, **TEXT) for name in ("instride", "eager"))
    ours.requires_grad_(False)
    ids = tokens("cpu", 2, 12)
    traced = trace(
        lambda ids, mask: ours(ids, attention_mask=mask, use_cache=False).last_hidden_state,
        ids.flip(1),
        torch.ones_like(ids),
    )
    masks = [padding([7, 11], 12, side) for side in ("left", "right")]
    for mask in masks + [masks[0] ^ masks[1]] * (trace is not export):
        expected = stock(ids, attention_mask=mask).last_hidden_state
        torch.testing.assert_close(traced(ids, mask)[mask.bool()], expected[mask.bool()])


def test_a_compiled_checkpoint_keeps_the_fast_variant():
    """BERT passes its mask by position, so that the compiler shows it the checkpoint."""
    model, graphs = small_model("bert", "instride", **{**TEXT, "num_hidden_layers": 1}), []
    inputs = {"input_ids": tokens("cpu", 2, 12), "attention_mask": padding([7, 12], 12, "right")}
    expected = model(**inputs).last_hidden_state
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    model.encoder.layer[0].training = True
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    torch.testing.assert_close(compiled(**inputs).last_hidden_state, expected)
    code = graphs[0].print_readable(print_output=False)
    assert "checkpoint" in code and "masked_fill" not in code


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained_logits_and_greedy_tokens(name, side, calls):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="instride"
        )
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = ["A canal lock lifts a boat without any engine, because", "The water"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")

    @torch.no_grad()
    def run():
        logits = model(**inputs).logits[inputs["attention_mask"].bool()]
        return logits, model.generate(**inputs, max_new_tokens=6, do_sample=False)

    logits, greedy = run()
    assert len(calls["attention"]) > model.config.num_hidden_layers
    model.set_attn_implementation("sdpa")
    stock_logits, stock_greedy = run()
    torch.testing.assert_close(logits, stock_logits, rtol=0, atol=1e-5 * stock_logits.abs().max())
    assert torch.equal(greedy, stock_greedy)


@pytest.mark.parametrize("layout", ["left", "right", "positions", "offsets"])
def test_no_layer_reads_a_value(device, layout):
    class NoReads(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args, kwargs=None):
            assert not re.search("nonzero|local_scalar|unique|masked_select", str(func))
            return func(*args, **kwargs or {})

    def watch(forward):
        def watched(*args, **options):
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("error")
            try:
                with NoReads():
                    return forward(*args, **options)
            finally:
                if device == "cuda":
                    torch.cuda.set_sync_debug_mode("default")

        return watched

    model = switched(causal_model("qwen3_moe", device), DTYPES[device])
    for layer in model.model.layers:
        layer.forward = watch(layer.forward)
    assert model(**batches(layout, device)[0], use_cache=False).loss.isfinite()


def test_attention_weights_are_refused():
    model = switched(causal_model("llama"), torch.float32)
    with pytest.raises(instride.Unsupported, match="output_attentions"):
        model(tokens("cpu"), output_attentions=True)


def test_example(monkeypatch, capsys, calls):
    example = load_example("transformers_step", monkeypatch)
    example.main(["--device", "cpu", "--tokens", "64", "--layers", "1", "--steps", "1"])
    losses = [float(x) for x in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert len(losses) == 4
    assert losses[1::2] == pytest.approx(losses[::2], abs=0.005)
    assert (len(calls["attention"]), len(calls["moe"])) == (6, 3)
