"""The adapter for PyTorch under `torch.compile` and `torch.export`.

It presents each direction as an operator whose body is the eager adapter. An operator costs tens of
microseconds a call, so eager calls never come here.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._errors import Unsupported, warn_of_layouts
from . import torch as eager
from .arguments import Gradients, Options, Tensors

# Both operators end with these arguments: the tensors, then the rest.
_SHARED = (
    "Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seqlens_q, "
    "Tensor? seqlens_k, Tensor? sinks, Tensor? bias, Tensor? alibi_slopes, Tensor? page_table, "
    "Tensor? seed_tensor, SymInt? seed, bool causal, float? scale, SymInt? window_left, "
    "SymInt? window_right, str align, float? softcap, float dropout, bool deterministic, "
    "str? engine"
)
_TENSOR_COUNT = _SHARED.count("Tensor")
_INPUTS = Tensors._fields[1:-2]

# With any other tag the compiler could change a layout, and with it the engine and the strides of
# the gradients.
_TAGS = (torch.Tag.needs_exact_strides,)


def _flatten(tensors: Tensors, o: Options) -> tuple[Any, ...]:
    seed_tensor = o.seed if isinstance(o.seed, Tensor) else None
    # Operators take integers of 64 bits.
    seed = None if o.seed is None or seed_tensor is not None else (o.seed + 2**63) % 2**64 - 2**63
    left, right = [None if side is None else min(side, 2**62) for side in o.window]
    # fmt: off
    return (*tensors[1:-2], o.page_table, seed_tensor, seed, o.causal, o.scale, left, right,
            o.align, o.softcap, o.dropout, o.deterministic, o.engine)
    # fmt: on


def _unflatten(shared: Sequence[Any]) -> tuple[Tensors, Options]:
    *inputs, page_table, seed_tensor = shared[:_TENSOR_COUNT]
    seed, causal, scale, left, right, align, softcap, dropout, *last = shared[_TENSOR_COUNT:]
    deterministic, engine = last
    seed = seed if seed_tensor is None else seed_tensor
    # fmt: off
    return Tensors(None, *inputs), Options(
        causal, scale, (left, right), align, page_table, softcap, dropout, seed, deterministic,
        True, engine,
    )
    # fmt: on


@torch.library.custom_op(
    "instride::attention", mutates_args=(), schema=f"({_SHARED}) -> (Tensor, Tensor)", tags=_TAGS
)
def _forward(*shared: Any) -> tuple[Tensor, Tensor]:
    out, lse, _, fallback = eager.run_attention(*_unflatten(shared))
    if fallback is not None:
        warn_of_layouts(fallback[0], fallback[2])
    return out, lse


@_forward.register_fake
def _forward_results(q: Tensor, _k: Tensor, v: Tensor, *_rest: Any) -> tuple[Tensor, Tensor]:
    # Slices accept any rank, which leaves a bad one for the real call to report.
    lse_shape = (*q.shape[:-3], *q.shape[-2:-1], *q.shape[-3:-2])
    return q.new_empty((*q.shape[:-1], *v.shape[-1:])), q.new_empty(lse_shape, dtype=torch.float32)


# Returns dq, dk, dv, then those of dsinks and dbias that are wanted.
@torch.library.custom_op(
    "instride::attention_backward",
    mutates_args=(),
    schema="(Tensor dout, Tensor? dlse, Tensor out, Tensor lse, bool wants_dsinks, "
    f"bool wants_dbias, {_SHARED}) -> Tensor[]",
    tags=_TAGS,
)
def _backward(*arguments: Any) -> list[Tensor]:
    tensors, gradients, options = _backward_call(*arguments)
    fallback = eager.attention_backward(tensors, gradients, options)[-1]
    if fallback is not None:
        warn_of_layouts(fallback[0], fallback[2])
    return [x for x in gradients[2:] if x is not None]


@_backward.register_fake
def _backward_results(*arguments: Any) -> list[Tensor]:
    return [x for x in _backward_call(*arguments)[1][2:] if x is not None]


def _backward_call(
    dout: Tensor,
    dlse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    wants_dsinks: bool,
    wants_dbias: bool,
    *shared: Any,
) -> tuple[Tensors, Gradients, Options]:
    """Allocates for the real operator and the fake one alike, so that their strides agree."""
    t, options = _unflatten(shared)
    primals = t.q, t.k, t.v, t.sinks if wants_dsinks else None, t.bias if wants_dbias else None
    gradients = [None if x is None else eager.empty_like(x) for x in primals]
    return t._replace(out=out, lse=lse), Gradients(dout, dlse, *gradients), options


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSOR_COUNT])
    ctx.scalars = inputs[_TENSOR_COUNT:]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    wants = Tensors(None, *ctx.needs_input_grad[: len(_INPUTS)])
    if wants.alibi_slopes:
        eager.refuse_slopes_gradient()
    out, lse, *inputs = ctx.saved_tensors
    dout = eager.output_gradient(dout, out)
    results = _backward(dout, dlse, out, lse, wants.sinks, wants.bias, *inputs, *ctx.scalars)
    by_name = _by_name(results, wants.sinks, wants.bias)
    return *(by_name.get(name) for name in _INPUTS), *[None] * (2 + len(ctx.scalars))


def _by_name(results: list[Tensor], has_dsinks: bool, has_dbias: bool) -> dict[str, Tensor]:
    names = ["q", "k", "v"] + ["sinks"] * has_dsinks + ["bias"] * has_dbias
    return dict(zip(names, results, strict=True))


_forward.register_autograd(_differentiate, setup_context=_save)


def _deliver(result: Tensor, target: Tensor | None, name: str) -> Tensor:
    """An operator with a derivative cannot write its arguments, so here a target costs a copy."""
    if target is None:
        return result
    if target.dtype != result.dtype:
        raise TypeError(f"{name} has dtype {target.dtype}; it must be {result.dtype}")
    if target.shape != result.shape:
        raise ValueError(f"{name} has shape {target.shape}; it must be {result.shape}")
    return target.copy_(result)


def attention(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[Any, ...]:
    t, o = eager.autocast(Tensors(*tensors)), Options(*options)
    if o.seed is None and o.dropout > 0:
        o = o._replace(seed=eager.draw_seed(t.q))
    out, lse = _forward(*_flatten(t, o))
    return _deliver(out, t.out, "out"), lse if o.return_lse else None, o.seed, None


def attention_backward(tensors: Tensors, gradients: Gradients, options: Options) -> tuple[Any, ...]:
    g = gradients
    wanted = g.dsinks is not None, g.dbias is not None
    if (wanted[0] and tensors.sinks is None) or (wanted[1] and tensors.bias is None):
        raise ValueError("dsinks needs sinks, and dbias needs bias")
    results = _backward(
        g.dout, g.dlse, tensors.out, tensors.lse, *wanted, *_flatten(tensors, options)
    )
    written = [
        _deliver(result, getattr(g, "d" + name), "d" + name)
        for name, result in _by_name(results, *wanted).items()
    ]
    return *written[:3], None


def explain_attention(*_arguments: Any, **_named: Any) -> NoReturn:
    raise Unsupported("explain needs real tensors; call it outside the compiled function")


explain_attention_backward = explain_attention
