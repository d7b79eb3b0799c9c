"""The experts function: `moe` where it has the module's activation, else two grouped GEMMs."""

from typing import Any

import torch
from torch import Tensor
from transformers import activations

import instride

from .._torch_arguments import autocast_dtype, beside
from ._log import say_once
from ._quantized import QuantizedMatrix
from ._stored import Stored, check_config

_SILU = (activations.SiLUActivation, torch.nn.SiLU)
_TANH_GELU = (activations.GELUTanh, activations.NewGELUActivation)


# The gates of transformers' own classes. These clamp gate and up before SwiGLU, or gpt-oss's gate.
_CLAMPED = ("DeepseekV4Experts", "FP8Experts", "Glm5NextTextExperts", "HYV4Experts")
_OAI = ("FP8Experts", "GptOssExperts", "MiniMaxM3VLExperts", "OpenAIPrivacyFilterExperts")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _gate_of(kind: Any) -> str:
    """The class that defines it. Dynamo cannot read a function's name."""
    return str(kind._apply_gate.__qualname__).removesuffix("._apply_gate")


def _setting(module: Any, *names: str) -> Any:
    return next((x for name in names if (x := getattr(module, name, None)) is not None), None)


def _fused_activation(module: Any) -> dict[str, Any] | None:
    """The options with which `moe` computes what the module does between its GEMMs."""
    if getattr(module, "has_post_expert_norm", False) or "_apply_gate" in module.__dict__:
        return None
    function = getattr(module, "act_fn", torch.nn.functional.silu)
    if not module.has_gate:
        squared = type(function) is activations.ReLUSquaredActivation
        return {"activation": "srelu"} if squared else None
    gate, limit = _gate_of(type(module)), None
    if gate != "_default_apply_gate":
        if _setting(module, "gate_softcap") or _setting(module, "limit_after_act"):
            return None
        limit = _setting(module, "limit", "swiglu_limit")
        alpha = _setting(module, "alpha", "swiglu_alpha")
        if gate in _OAI and alpha == 1.702:
            interleave = 1 if gate == "GptOssExperts" else None
            return {"activation": "swiglu_oai", "interleave": interleave, "limit": limit}
        if gate not in _CLAMPED or alpha is not None or (limit is not None and limit <= 0):
            return None
    if type(function) in _SILU or function is torch.nn.functional.silu:
        return {"activation": "swiglu", "limit": limit}
    return {"activation": "geglu"} if type(function) in _TANH_GELU and limit is None else None


def _projection(module: Any, name: str, length: int) -> tuple[Any, Tensor | None]:
    """The weight as (G, K, N), and the bias. A parametrised one is computed at each access."""
    weight = getattr(module, name)
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    if isinstance(weight, QuantizedMatrix):
        return weight.operand(), bias
    if weight.element_size() == 1:  # transformers' own FP8 experts.
        check_config({"weight_block_size": module.block_size and list(module.block_size)})
        scales, lines = getattr(module, f"{name}_scale_inv").detach(), weight.shape[1]
        if module.block_size is None:  # Gate and up have a scale each.
            scales = scales.flatten(1).repeat_interleave(lines // scales[0].numel(), 1)
        return Stored({"weight": weight, "scale_inv": scales}, lines, length, {}).matrix.mT, bias
    return weight if module.is_transposed else weight.mT, bias


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """An id that is no local expert's, as expert parallelism gives, is skipped."""
    x = hidden_states
    w1, b1 = _projection(module, "gate_up_proj" if module.has_gate else "up_proj", x.shape[-1])
    w2, b2 = _projection(module, "down_proj", w1.shape[2] // (2 if module.has_gate else 1))
    if isinstance(w2, Tensor) and not autocast_dtype(x):
        x = x.to(w2.dtype)
    b1, b2 = beside(x, b1), beside(x, b2)
    if (options := _fused_activation(module)) is not None:
        weights = beside(x, top_k_weights)
        out: Tensor = instride.moe(x, w1, w2, top_k_index, weights, b1=b1, b2=b2, **options)
        return out.type_as(hidden_states)

    say_once(f"{type(module).__name__} has a gate or norm that moe lacks, so it runs unfused")
    experts, (tokens, choices) = w1.shape[0], top_k_index.shape
    skipped = (top_k_index < 0) | (top_k_index >= experts)
    ids, order = top_k_index.masked_fill(skipped, experts).flatten().sort(stable=True)
    offsets = torch.searchsorted(ids, torch.arange(experts, device=ids.device), right=True)
    # Each entry is read once, so backward sums a token's gradients in float32.
    rows = x[:, None].expand(-1, choices, -1)[order // choices, order % choices]
    rows = instride.grouped_matmul(rows, w1, offsets, bias=b1)
    rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
    rows = instride.grouped_matmul(rows, w2, offsets, bias=b2)
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, ids.clamp(max=experts - 1))
    rows = torch.empty_like(rows).index_copy(0, order, rows).view(tokens, choices, w2.shape[2])
    out = (rows * top_k_weights.float().masked_fill(skipped, 0)[..., None]).sum(1)
    return out.type_as(hidden_states)
