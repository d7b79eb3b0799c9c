"""Other libraries' attention."""

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .._errors import Unsupported
from .attention_inputs import Inputs, Shape
from .timing import Call


def installed(device: str) -> list[str]:
    if device == "cpu":
        return ["pytorch"]
    has_fa3 = importlib.util.find_spec("flash_attn_interface") is not None
    return ["cudnn", "fa2", *["fa3"] * has_fa3, "efficient"]


def among(peers: Sequence[str], shape: Shape) -> list[str]:
    """FlashAttention takes no bias, so PyTorch's memory-efficient kernel then has its place."""
    left_out = ("fa2", "fa3") if shape.bias else ("efficient",)
    return [peer for peer in peers if peer in PEERS and peer not in left_out]


def witness(x: Inputs) -> Call:
    """The peer that needs no plan for a new shape."""
    if x.q.device.type == "cpu":
        return _pytorch(x)
    return PEERS["efficient"](x) if x.shape.bias else _fa2(x)


def _sdpa(x: Inputs, q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    shape = x.shape
    if q.dim() == 3 or shape.window_left is not None:
        raise Unsupported("scaled_dot_product_attention has no varlen batches or windows")
    return partial(
        scaled_dot_product_attention,
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        attn_mask=x.bias,
        dropout_p=shape.dropout,
        is_causal=shape.causal,
        enable_gqa=shape.heads != shape.kv_heads,
    )


def _sdpa_call(x: Inputs, backend: SDPBackend) -> Call:
    return Call(_sdpa(x, x.q, x.k, x.v), partial(sdpa_kernel, backend), _sequence_major)


def _sequence_major(out: Tensor) -> Tensor:
    return out.transpose(1, 2)


def _pytorch(x: Inputs) -> Call:
    if x.cu_seqlens is None:
        return Call(_sdpa(x, x.q, x.k, x.v), output=_sequence_major)
    # The backward of one split is one copy, where each slice's would fill a whole tensor.
    sequences = (t[None].split_with_sizes(list(x.shape.lengths), dim=1) for t in (x.q, x.k, x.v))
    runs = [_sdpa(x, q, k, v) for q, k, v in zip(*sequences, strict=True)]
    return Call(
        lambda: [run() for run in runs],
        output=lambda outs: torch.cat([_sequence_major(out).squeeze(0) for out in outs]),
    )


def _fa2(x: Inputs) -> Call:
    shape = x.shape
    if x.q.shape[-1] != x.v.shape[-1]:
        raise Unsupported("FlashAttention-2 needs equal head sizes")
    if x.cu_seqlens is None and shape.window_left is None:
        return _sdpa_call(x, SDPBackend.FLASH_ATTENTION)
    longest = max(shape.key_lengths)
    left, right = _window(shape)
    # The operator behind torch.nn.attention.varlen, which also takes dense batches.
    run = partial(
        torch.ops.aten._flash_attention_forward.default,
        *(x.q, x.k, x.v, x.cu_seqlens, x.cu_seqlens, longest, longest),
        dropout_p=shape.dropout,
        is_causal=shape.causal,
        return_debug_mask=False,
        window_size_left=left,
        window_size_right=right,
    )
    return Call(run, output=_first)


def _fa3(x: Inputs) -> Call:
    if x.shape.dropout:
        raise Unsupported("FlashAttention-3 has no dropout")
    fa3 = importlib.import_module("flash_attn_interface")
    run = partial(fa3.flash_attn_func, x.q, x.k, x.v)
    if x.cu_seqlens is not None:
        longest = max(x.shape.lengths)
        sequences = (x.cu_seqlens, x.cu_seqlens, longest, longest)
        run = partial(fa3.flash_attn_varlen_func, x.q, x.k, x.v, *sequences)
    run = partial(
        run,
        causal=x.shape.causal,
        window_size=_window(x.shape),
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )
    return Call(run, output=_first)


def _window(shape: Shape) -> tuple[int, int]:
    return (-1, -1) if shape.window_left is None else (shape.window_left, 0)


def _first(outputs: Tensor | tuple[Tensor, ...]) -> Tensor:
    return outputs if isinstance(outputs, Tensor) else outputs[0]


PEERS: dict[str, Callable[[Inputs], Call]] = {
    "pytorch": _pytorch,
    "cudnn": partial(_sdpa_call, backend=SDPBackend.CUDNN_ATTENTION),
    "fa2": _fa2,
    "fa3": _fa3,
    "efficient": partial(_sdpa_call, backend=SDPBackend.EFFICIENT_ATTENTION),
}
