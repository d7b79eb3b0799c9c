"""Turns a call into an operator's arguments, and back.

An operator takes the operation's tensors, its flattened options and which outputs to make. A
GEMM's quantised arguments come in parts, which follow its tensors. It returns the outputs that
are given or made, and then the data and the scales of each quantised copy that it fills.
"""

import functools
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ..._operation import Flags, Names, Values
from ..._ops.parts import put_together, take_apart
from ..._ops.rule import Rule

_PARTS = "Tensor[] buffers", "SymInt[] lengths", "str forms"

# The arguments that stand for an option of each kind.
_SCHEMAS = {
    "flag": "bool {0}",
    "real": "float {0}",
    "optional_real": "float? {0}",
    "count": "SymInt {0}",
    "optional_integer": "SymInt? {0}",
    "word": "str {0}",
    "optional_word": "str? {0}",
    "optional_dtype": "ScalarType? {0}",
    "window": "SymInt? {0}_left, SymInt? {0}_right",
    "seed": "Tensor? {0}_tensor, SymInt? {0}",
}


def schema_of(rule: Rule) -> str:
    written = rule.operation.outputs if rule.in_place else ()
    tensors = [f"Tensor({name}!)? {name}" for name in written]
    tensors += [f"Tensor? {name}" for name in rule.operation.tensors[len(written) :]]
    tensors += _PARTS if rule.takes_quantized else ()
    options = zip(rule.operation.options, rule.operation.kinds, strict=True)
    arguments = tensors + [_SCHEMAS[kind].format(name) for name, kind in options]
    returned = "()" if written else "Tensor[]"
    # `torch.jit.trace` cannot record a list of bool.
    return f"({', '.join(arguments)}, int[] made) -> {returned}"


def to_arguments(rule: Rule, tensors: Values, options: Values, wanted: Flags) -> Values:
    made = [int(flag) for flag in wanted or rule.made(tensors, options)]
    parts: Values = ()
    buffers: list[Any] = []
    if rule.takes_quantized:
        tensors, buffers, lengths, forms = take_apart(tensors)
        # An operator's list holds no None, so the text begins by saying which buffers exist.
        present = "".join(["0" if buffer is None else "1" for buffer in buffers])
        text = ";".join([present] + [" ".join([f"{word}" for word in form]) for form in forms])
        buffers = [buffer for buffer in buffers if buffer is not None]
        # Under `torch.jit.trace` a size is a tensor, which it cannot record in a list.
        parts = buffers, [int(n) if isinstance(n, Tensor) else n for n in lengths], text
    named = zip(rule.operation.tensors, tensors, strict=True)
    check_tensors([*named, *[("a quantised buffer", buffer) for buffer in buffers]])
    return *tensors, *parts, *_flatten(rule.operation.kinds, options), made


def _flatten(kinds: Names, options: Values) -> list[Any]:
    """Operators take no pair, no union, and integers of only 64 bits."""
    flat: list[Any] = []
    for kind, value in zip(kinds, options, strict=True):
        if kind == "window":
            left, right = [None if side is None else min(side, 2**62) for side in value]
            flat += [left, right]
        elif kind != "seed":
            flat.append(value)
        elif value is None or isinstance(value, Tensor):
            flat += [value, None]
        else:
            is_foreign = isinstance(value, Integral) and not isinstance(value, int)
            flat += [None, ((int(value) if is_foreign else value) + 2**63) % 2**64 - 2**63]
    return flat


def _unflatten(kinds: Names, flat: Values) -> Values:
    options, rest = [], iter(flat)
    for kind in kinds:
        value = next(rest)
        if kind in ("window", "seed"):
            second = next(rest)
            value = (value, second) if kind == "window" else second if value is None else value
        options.append(value)
    return tuple(options)


def check_tensors(named: list[tuple[str, Any]]) -> None:
    """Refuses what the dispatcher would not bring to the extension's own checks."""
    meta, real = None, None
    for name, tensor in named:
        if tensor is None:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{name} must be a torch.Tensor in this call, not {type(tensor).__name__}"
            )
        if type(tensor).__name__ == "DTensor":
            raise TypeError(
                f"{name} is a DTensor, for which instride has no sharding rule; pass "
                f"{name}.to_local(), or wrap the call in local_map"
            )
        if tensor.is_meta:
            meta = name
        else:
            real = name
    if meta is not None and real is not None:
        raise TypeError(f"{meta} is on device meta, but {real} is not")


def from_arguments(rule: Rule, arguments: Values) -> tuple[Values, Values, Flags]:
    """The tensors, the options and which outputs to make."""
    size = len(rule.operation.tensors)
    tensors, rest = arguments[:size], arguments[size:-1]
    if rule.takes_quantized:
        (buffers, lengths, text), rest = rest[: len(_PARTS)], rest[len(_PARTS) :]
        if buffers:
            (present, *forms), remaining = text.split(";"), iter(buffers)
            spread = tuple([next(remaining) if flag == "1" else None for flag in present])
            tensors = put_together(tensors, spread, lengths, tuple(map(_read_form, forms)))
    return tensors, _unflatten(rule.operation.kinds, rest), tuple(map(bool, arguments[-1]))


@functools.cache
def _read_form(text: str) -> Values:
    slot, *words, dtype = text.split()
    return int(slot), *words, getattr(torch, dtype.removeprefix("torch."))


def by_name(rule: Rule, arguments: Values) -> dict[str, Any]:
    """The tensors and options, and under "made" the names of the outputs that are returned."""
    operation, (tensors, options, _) = rule.operation, from_arguments(rule, arguments)
    named = dict(zip(operation.tensors + operation.options, tensors + options, strict=True))
    returned = zip(operation.outputs, arguments[-1], arguments, strict=False)
    return named | {"made": {name for name, is_made, x in returned if is_made or x is not None}}


def by_slot(results: Sequence[Any], arguments: Values) -> Values:
    """An operator's results, with None for each output that is absent or is quantised."""
    remaining = list(results)
    return tuple(
        remaining.pop(0) if is_made or arguments[slot] is not None else None
        for slot, is_made in enumerate(arguments[-1])
    )


def copies_in(outputs: Values) -> list[Any]:
    pairs = [pair for pair in outputs if isinstance(pair, (tuple, list))]
    return [q for pair in pairs for q in pair if q is not None]


def buffers_in(outputs: Values) -> list[Tensor]:
    return [x for q in copies_in(outputs) for x in (q.data, q.scales) if x is not None]
