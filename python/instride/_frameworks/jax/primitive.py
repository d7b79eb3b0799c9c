"""The primitive, and how `vmap` maps it.

Its operands are a call's arrays, and its results `call.results`. `kept` says of each output whether
its old values matter.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from ..._operation import Flags
from ..._ops.attention import BY_SEQUENCE, SHARED_RANKS
from .call import Call
from .lowering import lower

PRIMITIVE: Any = Primitive("instride")
PRIMITIVE.multiple_results = True


def _result_types(*types: Any, call: Call, kept: Flags) -> list[Any]:
    first = types[0]
    whole = first.sharding.update(spec=())
    return [
        first.update(shape=shape, dtype=dtype, weak_type=False, sharding=whole)
        for _, shape, dtype in call.results
    ]


_bind_compiled = jax.jit(PRIMITIVE.bind, static_argnames=("call", "kept"))


def _evaluate(*arrays: Any, **parameters: Any) -> Any:
    with jax.disable_jit(False):
        return _bind_compiled(*arrays, **parameters)


def _map(
    arrays: Sequence[Any], axes: Sequence[int | None], *, call: Call, kept: Flags
) -> tuple[list[Any], list[int]]:
    mapped = {
        at: jnp.moveaxis(arrays[at], axis, 0) for at, axis in enumerate(axes) if axis is not None
    }

    def member(own: dict[int, Any]) -> Any:
        return PRIMITIVE.bind(
            *[own.get(at, x) for at, x in enumerate(arrays)], call=call, kept=kept
        )

    batched = _places_to_fold(call, arrays, mapped)
    if batched is None:
        return jax.lax.map(member, mapped), [0] * len(call.results)
    size, folded = len(next(iter(mapped.values()))), list(arrays)
    for at in batched:
        x = mapped[at] if at in mapped else jax.lax.broadcast(arrays[at], (size,))
        folded[at] = jax.lax.collapse(x, 0, 2)
    longer = tuple((slot, (size * n[0], *n[1:]), dtype) for slot, n, dtype in call.results)
    results = PRIMITIVE.bind(*folded, call=dataclasses.replace(call, results=longer), kept=kept)
    results = [x.reshape(size, *n) for x, (_, n, _) in zip(results, call.results, strict=True)]
    return results, [0] * len(results)


def _places_to_fold(call: Call, arrays: Sequence[Any], mapped: dict[int, Any]) -> set[int] | None:
    """The arrays whose batch takes in the mapped axis, if one call can then serve all members."""
    places, seed = call.spread(range(len(arrays)))
    names = call.operation.tensors
    # Dropout depends on a sequence's index.
    if call.operation.name not in ("attention", "attention_backward") or seed is not None:
        return None
    named = {name: at for name, at in zip(names, places, strict=True) if at is not None}
    if any(named[name] not in mapped for name in "qkv"):
        return None
    by_sequence = set(BY_SEQUENCE)
    if named.get("bias") in mapped:
        bias, q = mapped[named["bias"]], mapped[named["q"]]
        if bias.ndim == q.ndim and bias.shape[1] == q.shape[1]:
            by_sequence |= {"bias", "dbias"}
    for name in named.keys() - by_sequence:
        shape = arrays[named[name]].shape
        rank = len(shape) - (name == "bias" and shape[:1] == (1,))
        if named[name] in mapped or rank > SHARED_RANKS.get(name, -1):
            return None
    if any(names[slot] not in by_sequence for slot, _, _ in call.results):
        return None
    return {at for name, at in named.items() if name in by_sequence}


PRIMITIVE.def_abstract_eval(_result_types)
PRIMITIVE.def_impl(_evaluate)
batching.primitive_batchers[PRIMITIVE] = _map
for _platform in ("cpu", "cuda"):
    # A cached rule would not see the operations that made its operands.
    mlir.register_lowering(
        PRIMITIVE, functools.partial(lower, _platform), _platform, cacheable=False
    )
