"""What the tests of the transformers integration share, and tests of its comparison."""

import collections
import copy

import pytest
import torch

import instride
from support.harness import engines

transformers = pytest.importorskip("transformers")

import instride.transformers  # noqa: E402

DEVICES = engines("cpu", "sm80")
DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}
EXPERTS, CHOICES = 4, 2
WINDOWS = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "gemma2": {**WINDOWS, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 48},
    "gemma3_text": {**WINDOWS, "query_pre_attn_scalar": 48},
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 64, "norm_topk_prob": True},
    "gpt_oss": {**WINDOWS, "num_local_experts": EXPERTS},
}


def on_each_device(request):
    """Any GPU that sm80 runs on. Calls choose their own engine."""
    return "cpu" if request.param == "cpu" else "cuda"


def record_calls(monkeypatch):
    """The arguments of every call that reaches instride, by function."""
    recorded = collections.defaultdict(list)

    def record(name, function):
        def recorder(*args, **options):
            recorded[name].append((args, options))
            return function(*args, **options)

        monkeypatch.setattr(instride, name, recorder)

    for name in ("attention", "moe", "grouped_matmul", "matmul"):
        record(name, getattr(instride, name))
    return recorded


def padding(lengths, width, side):
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    return (mask.flip(1) if side == "left" else mask).long()


def _note_routes(embedding, args):
    """Each token's experts follow from its id, so that rounding cannot change them."""
    ids = args[0].reshape(-1, 1)
    steps = torch.arange(CHOICES, device=ids.device) * (1 + ids // EXPERTS % (EXPERTS - 1))
    for router in embedding.routers:
        router.routes = (ids + steps) % EXPERTS


def _follow_routes(router, args, output):
    logits, scores, _ = output
    return logits, logits.gather(1, router.routes).softmax(1).to(scores.dtype), router.routes


def _keep_mask_finite(layer, args, options):
    """Eager attention takes its softmax in float32, where float64's least value is -inf."""
    mask = options["attention_mask"]
    if isinstance(mask, torch.Tensor) and mask.dtype == torch.float64:
        return args, {**options, "attention_mask": mask.clamp(min=-1e30)}


def causal_model(family, device="cpu", **changes):
    """Eager and float64, with weights large enough for attention to be far from uniform."""
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
    shape.update(num_attention_heads=4, num_key_value_heads=2, num_experts_per_tok=CHOICES)
    shape.update(vocab_size=128, pad_token_id=0, eos_token_id=1, bos_token_id=2)
    config = transformers.AutoConfig.for_model(family, **{**shape, **FAMILIES[family], **changes})
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            size = 1 if "sinks" in name else 1 / 8
            parameter.data = (torch.randn_like(parameter) * size).bfloat16().float()
    embedding = model.get_input_embeddings()
    embedding.routers = [m for m in model.modules() if type(m).__name__.endswith("Router")]
    embedding.register_forward_pre_hook(_note_routes)
    for router in embedding.routers:
        router.register_forward_hook(_follow_routes)
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(_keep_mask_finite, with_kwargs=True)
    return model.to(device, torch.float64)


def switched(model, dtype):
    model = copy.deepcopy(model).to(dtype)
    model.set_attn_implementation("instride")
    if model.get_input_embeddings().routers:
        model.set_experts_implementation("instride")
    return model


def assert_as_accurate(results, baseline, exact, dtype=None):
    """Each largest error may be three times the baseline's, plus a rounding of the largest value.

    The largest error of a tensor of a few elements is often small by luck, so the baseline's
    counts as at least its median over all the tensors, relative to their largest values.
    """
    assert results.keys() == exact.keys()
    if dtype is None:
        dtype = min((x.dtype for x in baseline.values()), key=lambda t: t.itemsize)

    def errors(found):
        return {
            name: float((found[name].double() - x).abs().max() / x.abs().max())
            for name, x in exact.items()
        }

    ours, stock = errors(results), errors(baseline)
    typical = float(torch.tensor(list(stock.values())).median())
    wrong = {
        name: f"{ours[name]:.3g}, stock {stock[name]:.3g}"
        for name, x in exact.items()
        if not ours[name]
        <= 3 * max(stock[name], typical if x.numel() <= 64 else 0) + torch.finfo(dtype).eps
    }
    assert not wrong, f"errors relative to the largest value: {wrong}"


@pytest.mark.parametrize("fault", [1e-3, float("nan")])
def test_the_comparison_sees_one_wrong_element(fault):
    exact = torch.linspace(-1, 1, 1000, dtype=torch.float64)
    result = exact.float()
    result[500] += fault
    with pytest.raises(AssertionError, match="errors relative"):
        assert_as_accurate({"x": result}, {"x": exact.float()}, {"x": exact})
