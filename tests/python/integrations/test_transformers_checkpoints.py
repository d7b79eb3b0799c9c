"""Quantised checkpoints against their dequantised twins in stock transformers."""

import copy
import functools

import pytest
import torch

import instride
from instride.transformers import from_quantized
from integrations.test_transformers_models import calls, device, tokens  # noqa: F401
from integrations.test_transformers_support import assert_as_accurate, transformers
from support.model_files import WRITERS, block_fp8, gpt_oss_mxfp4, int4, write
from support.observers import capture

# ruff: noqa: F811

FAMILIES = {
    "qwen2": {},  # It has biases.
    "qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 128},
    "mixtral": {"num_local_experts": 3},
    "gpt_oss": {"num_local_experts": 3},
}
DESC_ACT = functools.partial(int4, method="gptq", desc_act=True)


def small(family, **changes):
    """Every token goes to every expert, so that rounding changes no route."""
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 64}
    shape.update(num_attention_heads=4, num_key_value_heads=2, num_experts_per_tok=3)
    shape.update(vocab_size=128, pad_token_id=0, eos_token_id=1, bos_token_id=2)
    config = transformers.AutoConfig.for_model(family, **{**shape, **FAMILIES[family], **changes})
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            torch.nn.init.normal_(parameter, std=1 / 16)
    return model.bfloat16()


def twin(path, dtype):
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": dtype}
    return transformers.AutoModelForCausalLM.from_pretrained(path.parent / "plain", **options)


@torch.no_grad()
def check(model, path, device):
    """A prompt, and a few rows as in decoding."""

    def logits(model):
        sizes = [(2, 48), (3, 1)]
        return {size: model.to(device)(tokens(device, *size)).logits for size in sizes}

    assert_as_accurate(*map(logits, (model, twin(path, torch.bfloat16), twin(path, torch.float64))))


def load(path, **options):
    model, report = from_quantized(path, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
@pytest.mark.parametrize("kind", WRITERS)
def test_each_format(device, kind, family, tmp_path, calls):
    path = write(tmp_path, small(family), WRITERS[kind])
    model = load(path)
    check(model, path, device)
    counts = {name: len(made) // 2 for name, made in calls.items()}
    assert counts == {"attention": 1} | (
        {"matmul": 4, "moe": 1} if "moe" in family else {"matmul": 7}
    )
    held = sum(x.nbytes for x in model.state_dict().values())
    assert held < 1.05 * (path / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("family", "writer", "chosen"),
    [
        ("gpt_oss", gpt_oss_mxfp4, r"experts\.\w+_proj$"),
        ("mixtral", WRITERS["awq"], r"w[123]\.weight$"),
        ("qwen2", DESC_ACT, r"(_proj|lm_head)\.weight$"),
        ("qwen3_moe", block_fp8, r"(embed_tokens|down_proj)\.weight$"),
    ],
    ids=[
        "gpt-oss",
        "renamed experts",
        "desc_act and the head",
        "an embedding and half of the experts",
    ],
)
def test_other_checkpoints(device, family, writer, chosen, tmp_path):
    path = write(tmp_path, small(family), writer, chosen)
    check(load(path), path, device)


@pytest.mark.parametrize("writer", [WRITERS["awq"], DESC_ACT], ids=["awq", "desc_act"])
def test_casts_and_copies_keep_a_weight(writer, tmp_path):
    path = write(tmp_path, small("qwen2"), writer)
    model, plain = load(path), twin(path, torch.float32)
    model(tokens("cpu"))
    ours, stock = (m.model.layers[0].mlp.up_proj for m in (copy.deepcopy(model), plain))
    assert torch.equal(ours.to(torch.float8_e5m2).to(torch.float32).weight, stock.weight)
    other = model.model.layers[0].mlp.gate_proj
    ours.load_state_dict(other.state_dict(), assign=True)
    assert torch.equal(ours.weight, plain.model.layers[0].mlp.gate_proj.weight)


def test_generation_gives_the_twins_tokens(tmp_path):
    path = write(tmp_path, small("gpt_oss"), gpt_oss_mxfp4, r"experts\.\w+_proj$")
    models = load(path, dtype=torch.float32), twin(path, torch.float32)
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    assert torch.equal(*(model.generate(tokens("cpu"), **options) for model in models))


def test_gradients_reach_the_embedding(tmp_path):
    path = write(tmp_path, small("qwen3_moe"), WRITERS["gptq"])
    models = load(path, dtype=torch.float32), twin(path, torch.float32)
    for model in models:
        model(tokens("cpu"), labels=tokens("cpu")).loss.backward()
    torch.testing.assert_close(*(model.get_input_embeddings().weight.grad for model in models))


@torch.no_grad()
def test_a_step_is_one_graph(device, tmp_path):
    model = load(write(tmp_path, small("qwen3_moe"), WRITERS["awq"])).to(device)
    ids = tokens(device, 4, 1)

    def step():
        return model(ids, use_cache=False).logits

    if device == "cpu":
        torch.compiler.reset()
        logits = torch.compile(step, backend="aot_eager", fullgraph=True)()
    else:
        graph, logits = capture(step)
        ids -= 1
        graph.replay()
    assert torch.equal(logits, step())


@pytest.mark.parametrize(("limit", "block"), [(None, (128, 128)), (0.5, (128, 128)), (None, None)])
def test_transformers_own_fp8_experts(device, limit, block, calls):
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    model = small("qwen3_moe", swiglu_limit=limit)
    config = transformers.FineGrainedFP8Config(weight_block_size=block)
    plain = model.model.layers[0].mlp.experts
    replace_with_fp8_linear(model, ["self_attn", "lm_head"], config)
    experts = model.model.layers[0].mlp.experts.to_empty(device="cpu")
    for name in "gate_up_proj", "down_proj":
        data, scales = (getattr(experts, name + suffix).data for suffix in ("", "_scale_inv"))
        data.copy_(torch.randn(data.shape))
        scales.uniform_(1 / 32, 1 / 8)
        for axis in 1, 2:
            scales = scales.repeat_interleave(data.shape[axis] // scales.shape[axis], axis)
        getattr(plain, name).data = data.float() * scales
    experts.to(device).config._experts_implementation = "instride"
    x, weights = torch.randn(5, 256).bfloat16(), torch.rand(5, 3).bfloat16()
    ours = experts(*(t.to(device) for t in (x, torch.arange(3).expand(5, 3), weights)))

    def formula(dtype):
        rows = x.to(dtype) @ plain.gate_up_proj.data.to(dtype).mT
        rows = torch.stack([experts._apply_gate(c) for c in rows])
        rows = rows @ plain.down_proj.data.to(dtype).mT
        return {"out": (rows * weights.T[..., None]).sum(0)}

    assert_as_accurate({"out": ours.cpu()}, formula(torch.bfloat16), formula(torch.float64))
    assert list(calls) == ["moe"]


UP = "model.layers.0.mlp.experts.1.up_proj."


def without(*names):
    return lambda tensors, _: [tensors.pop(UP + name) for name in names]


def setting(**changes):
    return lambda _, config: config.update(changes)


def ones(_):
    return torch.ones(128, 1)


def replacing(name, change):
    return lambda tensors, _: tensors.update({UP + name: change(tensors.get(UP + name)).clone()})


@pytest.mark.parametrize(
    ("kind", "edit", "error", "pattern"),
    [
        ("awq", setting(version="gemv"), instride.Unsupported, "version is 'gemv'"),
        ("gptq", setting(bits=8), instride.Unsupported, "bits is 8"),
        ("gptq", setting(quant_method="hqq"), instride.Unsupported, "quant_method is 'hqq'"),
        ("gptq", setting(quant_method="awq"), ValueError, "cannot load .*: (data|scales) has"),
        ("fp8", setting(weight_block_size=[96, 96]), instride.Unsupported, "weight_block_size"),
        ("W4A16", setting(transform_config={"a": 1}), instride.Unsupported, "transform_config"),
        ("fp8", without("weight_scale_inv"), ValueError, "gate_up_proj: it has no scales"),
        ("fp8", without("weight", "weight_scale_inv"), ValueError, "5 quantised matrices, not 6"),
        ("fp8", replacing("weight_scale_inv", torch.Tensor.half), instride.Unsupported, "alike"),
        ("fp8", replacing("weight", lambda x: x[:64]), ValueError, "64 outputs, but .* 128"),
        ("gptq", replacing("g_idx", lambda x: x.roll(1)), instride.Unsupported, "desc_act"),
        ("W8A8", replacing("weight_zero_point", ones), instride.Unsupported, "zero points"),
        ("awq", replacing("bias", ones), ValueError, "it has a bias"),
        ("awq", replacing("act.scales", ones), instride.Unsupported, "act has scales"),
        ("gptq", replacing("g_idx", torch.zeros_like), instride.Unsupported, "groups of 64"),
        (
            "fp8",
            replacing("pre_quant_scale", ones),
            instride.Unsupported,
            "pre_",
        ),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(kind, edit, error, pattern, tmp_path):
    path = write(tmp_path, small("qwen3_moe"), WRITERS[kind], edit=edit)
    with pytest.raises(error, match=pattern):
        from_quantized(path)


def test_a_plain_checkpoint_is_refused(tmp_path):
    small("qwen2").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no quantised tensor"):
        from_quantized(tmp_path)
