"""The adapter for PyTorch in eager mode."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from .. import _core
from .._errors import Unsupported, warn_of_layouts
from .arguments import Gradients, Options, Tensors, is_dense


def empty_like(tensor: Tensor) -> Tensor:
    """In the layout that autograd wants for the gradient of `tensor`, so that it makes no copy."""
    if tensor.is_contiguous() or is_dense(tensor.shape, tensor.stride()):
        return torch.empty_like(tensor)
    return tensor.new_empty(tensor.shape)


def draw_seed(like: Tensor) -> Tensor:
    return torch.randint(2**63 - 1, (1,), dtype=torch.int64, device=like.device)


def make_framework(exchange: object) -> _core.Framework:
    return _core.Framework(
        Tensor,
        empty=Tensor.new_empty,
        empty_float32=functools.partial(Tensor.new_empty, dtype=torch.float32),
        empty_like=empty_like,
        draw_seed=draw_seed,
        # Unlike `__dlpack__`, this neither orders streams nor minds the current device.
        export_tensor=lambda tensor: (to_dlpack(tensor), False),
        current_stream=lambda index: torch.cuda.current_stream(index).cuda_stream,
        exchange=exchange,
    )


FRAMEWORK = make_framework(getattr(Tensor, "__dlpack_c_exchange_api__", None))

_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})
_is_negated = Tensor.is_neg
_WRITTEN_BY_BACKWARD = Gradients._fields[2:]


def attention(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[Any, ...]:
    # Every call pays for these tests, so they only find out whether there is more to do.
    if forward_ad._current_level >= 0 or _is_any_autocast_enabled():
        return _attention_in_full(Tensors(*tensors), Options(*options))
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN_TYPES
            or _is_negated(tensor)
            or (tensor.requires_grad and is_grad_enabled())
        ):
            return _attention_in_full(Tensors(*tensors), Options(*options))
    if tensors[0] is None:
        return _core.attention(FRAMEWORK, tensors, options)
    return run_attention(tensors, options)


def run_attention(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[Any, ...]:
    """For plain tensors, with no autocast and no derivative."""
    results = _core.attention(FRAMEWORK, tensors, options)
    if tensors[0] is not None:
        increment_version(tensors[0])
    return results


def _attention_in_full(tensors: Tensors, options: Options) -> tuple[Any, ...]:
    if type(tensors.q) not in _PLAIN_TYPES and torch.compiler.is_exporting():
        from . import torch_traced

        return torch_traced.attention(tensors, options)
    tensors = _prepare(tensors)
    if not _is_differentiated(tensors):
        return run_attention(tensors, options)

    target = tensors.out
    # A bad `return_lse` is left for the extension to refuse.
    with_lse = options if options.return_lse != 0 else options._replace(return_lse=True)
    out, lse, seed, fallback = _core.attention(FRAMEWORK, tensors, with_lse)
    tensors, options = tensors._replace(out=out, lse=lse), options._replace(seed=seed)
    if not options.return_lse:
        return *_record(target, ("out",), tensors, options), None, seed, fallback
    if target is None or target._base is None:
        return *_record(target, ("out", "lse"), tensors, options), seed, fallback
    # A node that writes a view may have only one output, so lse gets a node of its own.
    (out,) = _record(target, ("out",), tensors, options)
    (lse,) = _record(None, ("lse",), tensors._replace(lse=lse.detach()), options)
    return out, lse, seed, fallback


def attention_backward(tensors: Tensors, gradients: Gradients, options: Options) -> tuple[Any, ...]:
    options = _prepare_backward(tensors, gradients, options)
    results = _core.attention_backward(FRAMEWORK, tensors, gradients, options)
    increment_version([x for x in gradients[2:] if x is not None])
    if _is_differentiated((*tensors, *gradients)):
        inputs = [x for x in (*tensors, gradients.dout, gradients.dlse) if x is not None]
        for output in (*results[:3], gradients.dsinks, gradients.dbias):
            if output is not None:
                _NoDerivative.apply(output, *inputs)  # type: ignore[no-untyped-call]
    return results


def explain_attention(tensors: Tensors, options: Options) -> tuple[Any, ...]:
    return _core.explain_attention(FRAMEWORK, _prepare(tensors), options)


def explain_attention_backward(
    tensors: Tensors, gradients: Gradients, options: Options
) -> tuple[Any, ...]:
    options = _prepare_backward(tensors, gradients, options)
    return _core.explain_attention_backward(FRAMEWORK, tensors, gradients, options)


def autocast(tensors: Tensors) -> Tensors:
    """Casts q, k and v as PyTorch's attention does. As there, `out` turns it off."""
    device = tensors.q.device.type
    if (
        tensors.out is not None
        or device not in ("cpu", "cuda")
        or not torch.is_autocast_enabled(device)
    ):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    narrow = (torch.bfloat16, torch.float16)

    def cast(x: Any, sources: tuple[torch.dtype, ...]) -> Any:
        return x.to(dtype) if isinstance(x, Tensor) and x.dtype in sources else x

    return tensors._replace(
        q=cast(tensors.q, (*narrow, torch.float32)),
        k=cast(tensors.k, (*narrow, torch.float32)),
        v=cast(tensors.v, (*narrow, torch.float32)),
        # These are served in float32 as they are.
        sinks=cast(tensors.sinks, narrow),
        bias=cast(tensors.bias, narrow),
        alibi_slopes=cast(tensors.alibi_slopes, narrow),
    )


def output_gradient(dout: Tensor | None, out: Tensor) -> Tensor:
    """When only lse was used, one row of zeros stands for all of `dout`."""
    return out.new_zeros(out.shape[-1]).expand(out.shape) if dout is None else dout


def refuse_slopes_gradient() -> NoReturn:
    raise Unsupported("alibi_slopes requires grad, but it has no gradient; detach it")


def _prepare(tensors: Tensors) -> Tensors:
    _check(Tensors._fields, tensors, ("out",))
    return autocast(tensors) if _is_any_autocast_enabled() else tensors


def _prepare_backward(tensors: Tensors, gradients: Gradients, options: Options) -> Options:
    _check(Tensors._fields + Gradients._fields, (*tensors, *gradients), _WRITTEN_BY_BACKWARD)
    if torch.are_deterministic_algorithms_enabled():
        return options._replace(deterministic=True)
    return options


def _check(names: Sequence[str], tensors: tuple[Any, ...], written: Sequence[str]) -> None:
    """Refuses tensors for reasons that DLPack does not show."""
    for name, tensor in zip(names, tensors, strict=True):
        if tensor is None or not isinstance(tensor, Tensor):
            continue  # Absent, or left for the extension to refuse.
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(
                f"{name} is a {type(tensor).__name__}, a subclass that defines its own operators; "
                "pass the plain tensor that holds its values"
            )
        if tensor.is_neg():
            raise ValueError(f"{name} is a lazily negated view; pass {name}.resolve_neg()")
        if name in written and is_grad_enabled():
            # Autograd would refuse it too, but only after it had been written.
            base = tensor if tensor._base is None else tensor._base
            if base.requires_grad and base.is_leaf:
                raise ValueError(f"{name} is a leaf tensor that requires grad, or a view of one")


def _is_differentiated(tensors: tuple[Any, ...]) -> bool:
    return forward_ad._current_level >= 0 or (
        is_grad_enabled()
        and any(isinstance(x, Tensor) and x.requires_grad for x in tensors if x is not None)
    )


def _record(target: Tensor | None, outputs: tuple[str, ...], t: Tensors, options: Options) -> Any:
    inputs = t.q, t.k, t.v, t.sinks, t.bias, t.alibi_slopes
    return _Attention.apply(target, *inputs, outputs, t, options)  # type: ignore[no-untyped-call]


class _Function(torch.autograd.Function):
    @staticmethod
    def jvp(_ctx: Any, *_tangents: Any) -> NoReturn:
        raise Unsupported("instride has no forward-mode derivative; pass the primal tensors")


class _Attention(_Function):
    """Records a call that has already run. `target` is the caller's `out`, or None."""

    @staticmethod
    def forward(ctx: Any, target: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
        *_inputs, ctx.outputs, tensors, ctx.options = arguments
        if target is not None:
            ctx.mark_dirty(target)
        seed = ctx.options.seed
        ctx.save_for_backward(seed if isinstance(seed, Tensor) else None, *tensors)
        ctx.set_materialize_grads(False)
        return tuple(getattr(tensors, name) for name in ctx.outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        wants_target, _, _, _, wants_sinks, wants_bias, wants_slopes, *_ = ctx.needs_input_grad
        if wants_slopes:
            refuse_slopes_gradient()
        seed, *saved = ctx.saved_tensors
        tensors = Tensors(*saved)
        options = ctx.options if seed is None else ctx.options._replace(seed=seed)
        given = dict(zip(ctx.outputs, incoming, strict=True))
        gradients = Gradients(
            output_gradient(given.get("out"), tensors.out),
            given.get("lse"),
            dsinks=empty_like(tensors.sinks) if wants_sinks else None,
            dbias=empty_like(tensors.bias) if wants_bias else None,
        )
        dq, dk, dv, fallback = attention_backward(tensors, gradients, options)
        if fallback is not None:
            warn_of_layouts(fallback[0], fallback[2])
        # The old values of `out` were overwritten. None would drop the gradient of a view's base.
        dtarget = output_gradient(None, tensors.out) if wants_target else None
        return dtarget, dq, dk, dv, gradients.dsinks, gradients.dbias, None, None, None, None


class _NoDerivative(_Function):
    """Records in place that an output depends on the inputs, so no gradient goes missing unseen."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, *_inputs: Tensor) -> Tensor:
        ctx.mark_dirty(output)
        return output

    @staticmethod
    def backward(_ctx: Any, *_gradients: Any) -> NoReturn:
        raise Unsupported("instride has no second derivative; detach the gradients")
