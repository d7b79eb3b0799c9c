"""The adapter for PyTorch under `torch.compile` and `torch.export`.

It presents each operation as an operator whose body is the eager adapter. An operator costs tens of
microseconds a call, so eager calls never come here.

An operator takes the operation's tensors, its flattened options and which outputs to make. It
returns the outputs that are given or made. One with a derivative cannot write its arguments, so a
given output is only a model for a new one, which is then copied into it. The operator of an
`in_place` rule does write them, and returns nothing.

A product's quantised arguments come in parts, which follow its tensors. The data and the scales of
each quantised copy that it fills follow its other results.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._errors import Unsupported
from .._operation import Operation, Values
from . import torch as eager
from . import torch_append
from .parts import Forms, plain_of, put_together, take_apart
from .rules import Flags, Rule
from .torch_operators import OPERATORS
from .torch_operators.operator import Operator
from .torch_tensors import RULES, empty_like, needs_gradient

IMMUTABLE = False


def _made(rule: Rule, tensors: Values, options: Values, wanted: Flags) -> list[bool]:
    if wanted:
        return list(wanted)
    made = rule.count_made(tensors[rule.count :], options)
    return [slot < made for slot in range(rule.count)]


def _spread(results: Sequence[Any], tensors: Values, made: Sequence[bool]) -> Values:
    """An operator's results by slot, with None for each output that is absent."""
    remaining = list(results)
    return tuple(
        remaining.pop(0) if is_made or tensors[slot] is not None else None
        for slot, is_made in enumerate(made)
    )


def _parts_to_arguments(buffers: list[Any], lengths: list[int], forms: Forms) -> Values:
    """An operator's list holds no None, so the text begins by saying which buffers exist."""
    present = "".join(["0" if buffer is None else "1" for buffer in buffers])
    text = ";".join([present] + [" ".join([f"{word}" for word in form]) for form in forms])
    return [buffer for buffer in buffers if buffer is not None], lengths, text


def _parts_from_arguments(buffers: list[Tensor], lengths: list[int], text: str) -> Values:
    (present, *forms), rest = text.split(";"), iter(buffers)
    spread = tuple([next(rest) if flag == "1" else None for flag in present])
    return spread, lengths, tuple(map(_read_form, forms))


@functools.cache
def _read_form(text: str) -> Values:
    slot, *words, dtype = text.split()
    return int(slot), *words, getattr(torch, dtype.removeprefix("torch."))


def _copies_in(outputs: Values) -> list[Any]:
    pairs = [pair for pair in outputs if isinstance(pair, (tuple, list))]
    return [q for pair in pairs for q in pair if q is not None]


def _buffers_in(outputs: Values) -> list[Tensor]:
    return [x for q in _copies_in(outputs) for x in (q.data, q.scales) if x is not None]


def _define(described: Operator) -> Any:
    rule = described.rule
    operation, count = rule.operation, rule.count
    size = len(operation.tensors)
    parts = ["Tensor[] buffers", "SymInt[] lengths", "str forms"] if rule.takes_quantized else []

    def split(arguments: Values) -> tuple[Values, Values, Flags]:
        tensors = arguments[:size]
        if parts and arguments[size]:
            given = _parts_from_arguments(*arguments[size : size + len(parts)])
            tensors = put_together(tensors, *given)
        options = described.unflatten(arguments[size + len(parts) : -1])
        return tensors, options, tuple(arguments[-1])

    def compute(*arguments: Any) -> list[Tensor]:
        tensors, options, made = split(arguments)
        targets = [empty_like(x) if isinstance(x, Tensor) else x for x in tensors[:count]]
        for slot, target in enumerate(targets):
            if isinstance(target, Tensor) and rule.keeps_values(slot, options):
                target.copy_(tensors[slot])
        for q in _copies_in(tensors[:count]):
            q.data, q.scales = (x if x is None else empty_like(x) for x in (q.data, q.scales))
        outputs = eager.run_unrecorded(operation, (*targets, *tensors[count:]), options, made)
        return [x for x in outputs if isinstance(x, Tensor)] + _buffers_in(outputs)

    def foresee(*arguments: Any) -> list[Tensor]:
        tensors, options, made = split(arguments)
        inputs = described.stand_ins(tensors[count:])
        return [
            described.new_output(slot, inputs, options) if given is None else empty_like(given)
            for slot, given in enumerate(arguments[:count])
            if given is not None or made[slot]
        ] + [empty_like(x) for x in _buffers_in(tensors[:count])]

    def save(ctx: Any, inputs: Values, output: list[Tensor]) -> None:
        tensors, ctx.options, made = split(inputs)
        outputs = _spread(output, inputs, made)
        ctx.present = [x is not None for x in outputs]
        ctx.mark_non_differentiable(*output[sum(ctx.present[: count - rule.residuals]) :])
        needs = ctx.needs_input_grad[count:size]
        eager.save_parts(ctx, rule.save(tensors[count:], outputs, ctx.options, needs))
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, arrived: list[Tensor | None]) -> Values:
        needs, options = ctx.needs_input_grad, ctx.options
        incoming = _spread(arrived, (None,) * count, ctx.present)
        gradients = rule.input_gradients(
            _call, eager.saved_parts(ctx), options, needs[count:size], incoming
        )
        decay = rule.decay(options)
        old = [
            gradient * decay if is_needed and gradient is not None and decay != 0 else None
            for gradient, is_needed in zip(incoming, needs, strict=False)
        ]
        rest = [[None] * len(need) if isinstance(need, list) else None for need in needs[size:]]
        return *old, *gradients, *rest

    def write(*arguments: Any) -> None:
        eager.run_unrecorded(operation, *split(arguments))

    written = operation.outputs if rule.in_place else ()
    tensors = [f"Tensor({name}!)? {name}" for name in written]
    tensors += [f"Tensor? {name}" for name in operation.tensors[len(written) :]] + parts
    returned = "()" if written else "Tensor[]"
    defined = torch.library.custom_op(
        f"instride::{operation.name}",
        write if written else compute,
        mutates_args=written,
        schema=f"({', '.join(tensors)}, {described.schema}, bool[] made) -> {returned}",
        # With any other tag the compiler could change a layout, and with it the engine and the
        # strides of the gradients.
        tags=(torch.Tag.needs_exact_strides,),
    )
    if not written:
        defined.register_fake(foresee)
        defined.register_autograd(differentiate, setup_context=save)
    return defined


_OPERATORS = {name: _define(described) for name, described in OPERATORS.items()}
torch_append.register(_OPERATORS["append_to_cache"])


def operator_arguments(
    operation: Operation, tensors: Values, options: Values, wanted: Flags = ()
) -> Values:
    rule = RULES[operation.name]
    if rule.takes_quantized:
        plain, buffers, lengths, forms = take_apart(tensors)
        tensors = *plain, *_parts_to_arguments(buffers, lengths, forms)
    for name, tensor in zip(operation.tensors, tensors, strict=False):
        if tensor is not None and not isinstance(tensor, Tensor):
            raise TypeError(f"{name} cannot be this {type(tensor).__name__}")
    flattened = OPERATORS[operation.name].flatten(options)
    return *tensors, *flattened, _made(rule, tensors, options, wanted)


def _call(operation: Operation, tensors: Values, options: Values, wanted: Flags) -> Values:
    """The outputs by slot. It fills the quantised copies, and gives None for them."""
    arguments = operator_arguments(operation, tensors, options, wanted)
    results = _OPERATORS[operation.name](*arguments)
    targets = _buffers_in(tensors[: len(operation.outputs)])
    for target, result in zip(targets, results[len(results) - len(targets) :], strict=True):
        target.copy_(result)
    return _spread(results, arguments, arguments[-1])


def run(operation: Operation, tensors: Values, options: Values) -> Values:
    rule = RULES[operation.name]
    tensors = eager.autocast(rule, tensors)
    if rule.constants:
        tensors = *tensors[: rule.count], *rule.detach_constants(tensors[rule.count :])
    wanted: Flags = ()
    if needs_gradient(*map(plain_of, tensors)):
        rule.check(tensors, options)
        wanted = rule.wanted
    if rule.in_place:
        _OPERATORS[operation.name](*operator_arguments(operation, tensors, options))
        return tensors[: rule.count]
    outputs = _call(operation, tensors, rule.prepare(tensors, options), wanted)
    return tuple(
        target.copy_(output) if isinstance(target, Tensor) else output
        for output, target in zip(outputs, tensors, strict=False)
    )


def explain(operation: Operation, tensors: Values, options: Values) -> NoReturn:
    raise Unsupported("explain needs real tensors; call it outside the compiled function")


def is_tracing() -> bool:
    return True


dtype_or_float32, strides = eager.dtype_or_float32, eager.strides
empty_bytes, as_bytes = eager.empty_bytes, eager.as_bytes


def ask(question: str, like: Any, *sizes: int) -> int:
    fixed = [operator.index(size) for size in sizes]
    answer: int = _answer(question, like.device, like.dtype, *fixed)
    return answer


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _answer(question: str, device: torch.device, dtype: torch.dtype, *sizes: int) -> int:
    return eager.ask(question, torch.empty(0, device=device, dtype=dtype), *sizes)
