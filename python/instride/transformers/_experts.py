"""The experts function: `moe` where it has the module's activation, else two grouped GEMMs."""

from typing import Any

import torch
from torch import Tensor
from transformers import activations

import instride

from .._torch_arguments import autocast_dtype, beside

_SILU = (activations.SiLUActivation, torch.nn.SiLU)
_TANH_GELU = (activations.GELUTanh, activations.NewGELUActivation)


def _fused_activation(module: Any) -> dict[str, Any] | None:
    """The options with which `moe` computes what the module does between its GEMMs."""
    if getattr(module, "has_post_expert_norm", False) or "_apply_gate" in module.__dict__:
        return None
    function = getattr(module, "act_fn", None)
    if not module.has_gate:
        squared = type(function) is activations.ReLUSquaredActivation
        return {"activation": "srelu"} if squared else None
    gate = type(module)._apply_gate.__qualname__
    if gate == "GptOssExperts._apply_gate" and module.alpha == 1.702:
        return {"activation": "swiglu_oai", "interleave": 1, "limit": module.limit}
    if gate == "_default_apply_gate":
        if type(function) in _SILU or function is torch.nn.functional.silu:
            return {"activation": "swiglu"}
        if type(function) in _TANH_GELU:
            return {"activation": "geglu"}
    return None


def _projection(module: Any, name: str) -> tuple[Tensor, Tensor | None]:
    """The weight as (G, K, N), and the bias. A parametrised one is computed at each access."""
    weight = getattr(module, name)
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    return weight if module.is_transposed else weight.mT, bias


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """An id that is no local expert's, as expert parallelism gives, is skipped."""
    w1, b1 = _projection(module, "gate_up_proj" if module.has_gate else "up_proj")
    w2, b2 = _projection(module, "down_proj")
    x = hidden_states if autocast_dtype(hidden_states) else hidden_states.to(w2.dtype)
    b1, b2 = beside(x, b1), beside(x, b2)
    if (options := _fused_activation(module)) is not None:
        weights = beside(x, top_k_weights)
        out: Tensor = instride.moe(x, w1, w2, top_k_index, weights, b1=b1, b2=b2, **options)
        return out.type_as(hidden_states)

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
