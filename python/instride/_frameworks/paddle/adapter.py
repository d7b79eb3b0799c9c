"""The adapter for Paddle in dynamic mode."""

import functools
import itertools
from typing import Any, NoReturn

import paddle

from ... import _core
from ..._adapter import Holder
from ..._errors import Unsupported
from ..._operation import Flags, Operation, Values
from ..._ops.parts import plain_of, put_together, take_apart, with_current_weights
from ..._ops.quant import Quantized
from ..._ops.rule import Rule
from ..._ops.weight import QuantizedWeight
from ..._origins import Origin, checksum
from .private import before_backward, increment_version, never_translated
from .tensors import RULES, TENSORS, empty, empty_like

IMMUTABLE = False

_EXCHANGE = getattr(paddle.Tensor, "__dlpack_c_exchange_api__", None)
if _EXCHANGE is None:
    raise ImportError(f"instride needs Paddle 3.3 or later, not {paddle.__version__}")


def _name_dtype(dtype: Any) -> str | None:
    """Paddle's own functions take a type's name too."""
    return str(dtype).removeprefix("paddle.") if isinstance(dtype, paddle.dtype | str) else None


def _refuse_export(_tensor: Any) -> NoReturn:
    raise Unsupported(f"the DLPack exchange API of Paddle {paddle.__version__} is not version 1")


FRAMEWORK = _core.Framework(
    paddle.Tensor,
    empty=lambda like, *shape: empty(like.dtype, like, *shape),
    empty_float32=functools.partial(empty, paddle.float32),
    empty_typed=lambda name: functools.partial(empty, name),
    empty_like=empty_like,
    draw_seed=TENSORS.draw_seed,
    name_dtype=_name_dtype,
    export_tensor=_refuse_export,
    note_write=increment_version,
    exchange=_EXCHANGE,
)


@never_translated
def run(operation: Operation, tensors: Values, options: Values, wanted: Flags = ()) -> Values:
    """Only gradient rules pass `wanted`, and their calls are not autocast."""
    rule = RULES[operation.name]
    is_recorded = _check(operation, tensors, options)
    if not wanted:
        if QuantizedWeight in map(type, tensors):
            tensors = with_current_weights(tensors)
        tensors = _autocast(rule, tensors)
    if is_recorded:
        return _run_recorded(rule, tensors, options, wanted)
    return operation.run(FRAMEWORK, tensors, options, wanted)


def explain(operation: Operation, tensors: Values, options: Values) -> Values:
    rule = RULES[operation.name]
    wanted: Flags = ()
    if _check(operation, tensors, options):
        _check_targets(rule, tensors, options)
        wanted = rule.wanted
    return operation.core.explain(FRAMEWORK, _autocast(rule, tensors), options, wanted)


def is_tracing(*_tensors: Any) -> bool:
    return False


class _Origin(Origin):
    """Paddle's optimisers and `set_value` leave a tensor's version as it is."""

    def stamp_of(self, weight: Any) -> object:
        if not weight.is_dense() or not TENSORS.is_on_cpu(weight):
            return None
        address, size = weight.data_ptr(), weight.element_size()
        strides = [stride * size for stride in weight.strides]
        return (address, checksum(address, weight.shape, strides, size)) if address else None


@never_translated
def watch(weight: Any) -> Origin:
    return _Origin(weight)


def dtype_or_float32(dtype: Any) -> Any:
    return getattr(paddle, _name_dtype(dtype) or "float32")


def strides(tensor: Any) -> tuple[int, ...]:
    _check_tensor("w", tensor)
    return tuple(tensor.strides)


empty_bytes = functools.partial(empty, paddle.uint8)


def as_bytes(tensor: Any) -> Any:
    return tensor if tensor.dtype == paddle.uint8 else tensor.view(paddle.uint8)


def ask(question: str, like: Any, *sizes: int) -> int:
    _check_tensor("like", like)
    answer: int = getattr(_core, question)(FRAMEWORK, like, *sizes)
    return answer


def _check(operation: Operation, tensors: Values, options: Values) -> bool:
    """Checks each tensor, and returns whether the call needs a gradient."""
    is_tracked = False
    for name, value in zip(operation.tensors, tensors, strict=True):
        if value is not None:
            _check_tensor(name, value)
            is_tracked = is_tracked or TENSORS.needs_gradient(plain_of(value))
    if "seed" in operation.options:
        _check_tensor("seed", options[operation.options.index("seed")])
    return is_tracked


def _check_tensor(name: str, value: Any) -> None:
    """Paddle's exchange API takes any tensor for a dense one, and would crash on another."""
    if isinstance(value, paddle.Tensor):
        if not value.is_dense():
            raise TypeError(
                f"{name} is a sparse, distributed or cleared tensor; pass a dense one that holds "
                "its values"
            )
    elif isinstance(value, Quantized):
        for buffer in value._buffers():
            _check_tensor(name, buffer)
    elif isinstance(value, QuantizedWeight):
        _check_tensor(name, (value.weight, value.forward, value.backward))
    elif isinstance(value, tuple | list):
        for item in value:
            _check_tensor(name, item)
    elif isinstance(value, paddle.pir.Value | paddle.static.Variable):
        raise Unsupported(
            f"{name} belongs to a static graph, which cannot call instride; use dynamic mode, or "
            "paddle.jit.to_static with full_graph=False"
        )


def _autocast(rule: Rule, tensors: Values) -> Values:
    """As in Paddle's own GEMMs, tensors on the CPU stay as they are."""
    if not paddle.is_autocast_enabled():
        return tensors
    first = tensors[rule.count]
    if TENSORS.is_on_cpu(first._held() if isinstance(first, Holder) else first):
        return tensors
    return rule.autocast(tensors, getattr(paddle, paddle.get_autocast_dtype()))


def _check_targets(rule: Rule, tensors: Values, options: Values) -> None:
    rule.check(tensors, options)
    # Paddle would not pass a gradient from a tensor to the view of it that was written.
    for slot in rule.differentiable:
        if tensors[slot] is not None:
            name = rule.operation.outputs[slot]
            raise Unsupported(
                f"{name} is given in a call that needs a gradient, which Paddle cannot record; "
                "leave it out, or call under paddle.no_grad()"
            )


def _run_recorded(rule: Rule, tensors: Values, options: Values, wanted: Flags) -> Values:
    """Runs the call and then records it, so that a refused one leaves no trace in the graph."""
    _check_targets(rule, tensors, options)
    options = rule.prepare(tensors, options)
    outputs = rule.operation.run(FRAMEWORK, tensors, options, wanted or rule.wanted)
    inputs = rule.detach_constants(tensors[rule.count :])
    call = _Call(rule, inputs, outputs, options)
    if call.slots and True in call.needs:
        needed = [plain_of(x) for x, need in zip(inputs, call.needs, strict=True) if need]
        for output in _Instride.apply(call, needed):
            before_backward(output, call.refuse_repeat)
    return outputs


class _Call:
    """A call that has run. Paddle would take the tensors in a tuple for the layer's inputs."""

    def __init__(self, rule: Rule, inputs: Values, outputs: Values, options: Values) -> None:
        self.rule, self.options = rule, options
        self.needs = tuple([TENSORS.needs_gradient(plain_of(x)) for x in inputs])
        self.slots = [at for at in rule.differentiable if outputs[at] is not None]
        self.inputs, self.outputs = inputs, outputs
        self.is_spent = False

    def refuse_repeat(self, _gradient: Any) -> None:
        """Paddle frees a layer after its backward, even under `retain_graph`, and then crashes."""
        if self.is_spent:
            raise Unsupported(
                f"Paddle can run backward through {self.rule.operation.name} only once; call it "
                "again, or sum the losses"
            )


class _Instride(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Records a call as the source of the outputs in its `slots`.

    The inputs go in one list. Of separate ones, `paddle.grad` refuses a gradient for each that it
    was not asked about, and does not say which those are.
    """

    @staticmethod
    def forward(ctx: Any, call: _Call, needed: list[Any]) -> Values:
        # A node that held its own outputs would never be freed.
        inputs, outputs, call.inputs, call.outputs = call.inputs, call.outputs, (), ()
        detached = tuple([x.detach() if isinstance(x, paddle.Tensor) else x for x in outputs])
        plain, buffers, *ctx.parts = take_apart(
            call.rule.save(inputs, detached, call.options, call.needs)
        )
        # `copy_` and `set_value` count no change, and buffers of offsets are often filled again.
        saved = tuple([x.clone() if _is_metadata(x) else x for x in (*plain, *buffers)])
        ctx.call, ctx.count, ctx.versions = call, len(plain), _versions(saved)
        ctx.forms = [(x.shape, x.dtype, x.place) for x in needed]
        ctx.save_for_backward(*[x for x in saved if x is not None])
        ctx.set_materialize_grads(False)
        return tuple([outputs[slot] for slot in call.slots])

    @staticmethod
    def backward(ctx: Any, *arrived: Any) -> Values:
        call: _Call = ctx.call
        rule, kept = call.rule, iter(ctx.saved_tensor() or ())
        saved = tuple([None if version is None else next(kept) for version in ctx.versions])
        # Hooks that pack saved tensors may give back new ones, whose version is 0.
        if any(
            now and now != then for now, then in zip(_versions(saved), ctx.versions, strict=True)
        ):
            raise RuntimeError(
                f"a tensor that the gradient of {rule.operation.name} needs was changed in place"
            )
        incoming = list(rule.no_outputs)
        for slot, gradient in zip(call.slots, arrived, strict=True):
            incoming[slot] = gradient
        values = put_together(saved[: ctx.count], saved[ctx.count :], *ctx.parts)
        gradients = rule.input_gradients(run, values, call.options, call.needs, tuple(incoming))
        call.is_spent = True
        # Some of Paddle's own nodes crash on a gradient that is None.
        filled = [
            paddle.zeros(shape, dtype, device=place) if x is None else x
            for x, (shape, dtype, place) in zip(
                itertools.compress(gradients, call.needs), ctx.forms, strict=True
            )
        ]
        return (filled,)


def _is_metadata(tensor: Any) -> bool:
    return tensor is not None and tensor.dtype in (paddle.int32, paddle.int64)


def _versions(tensors: Values) -> list[int | None]:
    """A layer does not check these itself."""
    return [None if x is None else x.inplace_version for x in tensors]
