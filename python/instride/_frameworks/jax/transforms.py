"""Runs a call so that `jit`, `grad` and `shard_map` can follow it."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from ..._errors import Unsupported
from ..._operation import Flags, Operation, Values
from ..._ops import make_rules
from ..._ops.parts import plain_of
from ..._ops.tensors import Tensors
from .call import Call, platform_of
from .primitive import PRIMITIVE


class _Tensors(Tensors):
    type = jax.Array
    bfloat16, float16, float32 = map(jnp.dtype, ("bfloat16", "float16", "float32"))

    def is_on_cpu(self, tensor: Any) -> bool:
        return platform_of([tensor]) == "cpu"

    def cast(self, tensor: Any, dtype: Any) -> Any:
        return tensor.astype(dtype)

    def detach(self, tensor: Any) -> Any:
        return lax.stop_gradient(tensor)

    def zeros(self, like: Any, shape: tuple[int, ...]) -> Any:
        return jnp.broadcast_to(jnp.zeros(shape[-1:], like.dtype), shape)

    def int32_vector(self, like: Any, value: int) -> Any:
        return jnp.full((1,), value, jnp.int32)

    def scatter(self, values: Any, indices: Any, width: int) -> Any:
        rows = jnp.zeros((indices.shape[0], width), values.dtype)
        if width == 0:
            return rows
        place = jnp.arange(indices.shape[0])[:, None], jnp.where(indices < 0, width, indices)
        return rows.at[place].add(values, mode="drop")

    def draw_seed(self, like: Any) -> NoReturn:
        raise ValueError("seed is None; in JAX dropout needs one: an integer or a PRNG key")

    def needs_gradient(self, value: Any) -> bool:
        return value is True  # `_forward` passes flags for the given outputs.


RULES = make_rules(_Tensors())

# A call is inlined then, so that lowering sees how the caller made each operand.
_WHILE_TRACING = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


def run(operation: Operation, tensors: Values, options: Values, wanted: Flags = ()) -> Values:
    call, arrays = Call.of(operation, tensors, options, wanted)
    call = call.checked(arrays)
    RULES[operation.name].prepare(tensors, options)
    return call.outputs(tensors, _compiled(call, *arrays))


@functools.partial(jax.jit, static_argnums=0, inline=_WHILE_TRACING)
def _compiled(call: Call, *given: Any) -> list[Any]:
    rule, arrays = RULES[call.operation.name], _vary_alike(call, given)
    places, _ = call.spread(range(len(arrays)))
    for slot, name in enumerate(call.operation.tensors):
        is_overwritten = slot < rule.count and not rule.keeps_values(slot, call.options)
        if not rule.differentiable or is_overwritten or name in rule.constants:
            for at in jax.tree.leaves(places[slot]):
                arrays[at] = lax.stop_gradient(arrays[at])
    results = _differentiable(call, *arrays)
    return [
        x if slot in rule.differentiable else lax.stop_gradient(x)
        for (slot, _, _), x in zip(call.results, results, strict=True)
    ]


def _vary_alike(call: Call, arrays: Sequence[Any]) -> list[Any]:
    """In `shard_map`, this is what sums the gradient of a replicated array over the shards."""
    types = [jax.typeof(x) for x in arrays]
    if any(axis is not None for x in types for axis in x.sharding.spec):
        raise Unsupported(
            f"an argument of {call.operation.name} is sharded over an explicit mesh axis; call it "
            "inside jax.shard_map"
        )
    varying = [
        x.manual_axis_type.varying if hasattr(x, "manual_axis_type") else x.vma for x in types
    ]
    every = frozenset().union(*varying)
    cast = getattr(lax, "pcast", None)
    vary = functools.partial(cast, to="varying") if cast else vars(lax)["pvary"]
    return [
        x if own == every else vary(x, tuple(sorted(every - own, key=str)))
        for x, own in zip(arrays, varying, strict=True)
    ]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(call: Call, *arrays: Any) -> list[Any]:
    rule = RULES[call.operation.name]
    kept = tuple([rule.in_place or rule.keeps_values(s, call.options) for s in range(rule.count)])
    return list(PRIMITIVE.bind(*arrays, call=call, kept=kept))


def _forward(call: Call, *primals: Any) -> tuple[list[Any], Values]:
    rule, arrays = RULES[call.operation.name], [_as_array(x.value) for x in primals]
    (tensors, seed), count = call.spread(arrays), rule.count
    moved = [x.perturbed and jnp.issubdtype(x.value.dtype, jnp.floating) for x in primals]
    needs = tuple([plain_of(x) is True for x in call.spread(moved)[0]])
    options = call.options_with(seed)
    rule.check(needs[:count] + tensors[count:], options)
    outputs = run(call.operation, tensors, options, call.wanted or rule.wanted)
    slots = {slot for slot, _, _ in call.results}
    results = [x for slot, x in call.written(outputs) if slot in slots]
    # JAX keeps one structure of residuals for a traced call, whichever gradients it asks for later.
    # So those travel in the shape of an empty array, which also stands for what they do not need.
    saved, most = (
        rule.save(tensors[count:], outputs, options, asked[count:])
        for asked in (needs, (True,) * len(needs))
    )
    dropped = [x is None and y is not None for x, y in zip(saved, most, strict=True)]
    note = jnp.zeros((0, _to_bits(needs), _to_bits(dropped)))
    return results, ([note if no else x for x, no in zip(saved, dropped, strict=True)], note)


def _backward(call: Call, residuals: Values, arrived: list[Any]) -> Values:
    rule, (held, note) = RULES[call.operation.name], jax.tree.map(_as_array, residuals)
    _, needed, dropped = note.shape
    needs = tuple([needed >> slot & 1 == 1 for slot in range(len(call.operation.tensors))])
    saved = tuple([None if dropped >> at & 1 else x for at, x in enumerate(held)])
    incoming: list[Any] = list(rule.no_outputs)
    for (slot, _, _), gradient in zip(call.results, arrived, strict=True):
        if slot in rule.differentiable and not isinstance(gradient, SymbolicZero):
            incoming[slot] = _as_array(gradient)
    new = rule.input_gradients(run, saved, call.options, needs[rule.count :], tuple(incoming))
    old = [None if x is None else x * rule.decay(call.options) for x in incoming]
    gradients: list[Any] = [None] * (max(call.places) + 1)
    places, _ = call.spread(range(len(gradients)))
    for place, gradient, is_needed in zip(places, (*old, *new), needs, strict=True):
        if is_needed:
            gradients[plain_of(place)] = gradient
    return tuple(gradients)


def _to_bits(flags: Sequence[bool]) -> int:
    return sum(flag << at for at, flag in enumerate(flags))


def _as_array(value: Any) -> Any:
    """JAX passes a constant on as NumPy's."""
    return value if isinstance(value, jax.Array) else jnp.asarray(value)


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)
