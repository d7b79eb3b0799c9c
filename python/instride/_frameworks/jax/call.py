"""Splits a call into its arrays, which JAX follows, and the rest, which is static."""

import dataclasses
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import tree_util

from ..._errors import Unsupported
from ..._operation import Flags, Operation, Values, replaced
from ..._ops.quant import Quantized
from . import pytrees  # noqa: F401
from .seeds import seed_words
from .stand_ins import FRAMEWORK, StandIn

_LARGEST_INTEGER = 2**63 - 1


class Foresight(NamedTuple):
    choice: Values
    # Stand-ins by slot, with the outputs that are made filled in.
    tensors: Values
    seed: StandIn | None


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """It can be hashed once it is `checked`."""

    operation: Operation
    # Of `(tensors, seed)`.
    tree: Any
    # For each leaf, the position of its array; or a leaf that is no array, in a list.
    places: tuple[Any, ...]
    options: Values
    wanted: Flags
    # Set by `checked`. For each array that is written: its slot, its shape and its type.
    results: tuple[tuple[int, tuple[int, ...], Any], ...] = ()

    @staticmethod
    def of(
        operation: Operation, tensors: Values, options: Values, wanted: Flags
    ) -> tuple["Call", list[Any]]:
        """What is bad stays as it is, for the extension to refuse."""
        seed: Any = None
        if "seed" in operation.options:
            slot = operation.options.index("seed")
            seed = seed_words(options[slot])
            options = options if seed is None else replaced(options, slot, None)
        leaves, tree = tree_util.tree_flatten((tensors, seed))
        arrays: list[Any] = []
        places: list[Any] = []
        # The engines know a quantised operand's offsets for the call's own by their address.
        vectors: dict[int, int] = {}
        for leaf in leaves:
            if not isinstance(leaf, jax.Array) and leaf is not seed:
                places.append([leaf])
                continue
            place = len(arrays)
            if leaf.ndim == 1 and jnp.issubdtype(leaf.dtype, jnp.signedinteger):
                place = vectors.setdefault(id(leaf), place)
            if place == len(arrays):
                arrays.append(leaf)
            places.append(place)
        return Call(operation, tree, tuple(places), options, wanted), arrays

    def spread(self, arrays: Sequence[Any]) -> tuple[Values, Any]:
        """The tensors by slot and the seed, with these values in place of the arrays."""
        leaves = [arrays[at] if isinstance(at, int) else at[0] for at in self.places]
        tensors, seed = self.tree.unflatten(leaves)
        return tensors, seed

    def options_with(self, seed: Any) -> Values:
        if seed is None:
            return self.options
        return replaced(self.options, self.operation.options.index("seed"), seed)

    def foresee(self, views: Sequence[StandIn], platform: str) -> Foresight:
        """Asks the extension about this call on these views of the arrays, or raises its error."""
        is_cuda = platform != "cpu"
        tensors, seed = self.spread(
            [
                StandIn(x.dtype, x.shape, x.strides, x.offset, place, is_cuda)
                for place, x in enumerate(views)
            ]
        )
        if seed is not None:
            seed.dtype, seed.shape = np.dtype(np.int64), (1,)
        core = self.operation.core
        choice, made = core.foresee(FRAMEWORK, tensors, self.options_with(seed), self.wanted)
        for slot, new in enumerate(made):
            if new is not None:
                tensors = replaced(tensors, slot, StandIn(np.dtype(new[0]), new[1], new[2]))
        return Foresight(choice, tensors, seed)

    def checked(self, arrays: Sequence[Any]) -> "Call":
        """A trace does not know its platform, so it refuses only what neither would serve."""
        views, platform = [StandIn.of(x) for x in arrays], platform_of(arrays)
        try:
            tensors = self.foresee(views, platform).tensors
        except Unsupported as error:
            if platform == "cpu" or not _are_traced(arrays):
                raise
            try:
                tensors = self.foresee(views, "cpu").tensors
            except Unsupported:
                raise error from None
        results = tuple((slot, x.shape, x.dtype) for slot, x in self.written(tensors))
        options = tuple(map(_plain_option, self.operation.kinds, self.options))
        return dataclasses.replace(self, options=options, results=results)

    def written(self, tensors: Values) -> list[tuple[int, Any]]:
        """The slot and the array of each result."""
        found = []
        for slot, output in enumerate(tensors[: len(self.operation.outputs)]):
            if isinstance(output, (tuple, list)):
                found += [(slot, x) for q in output if q is not None for x in (q.data, q.scales)]
            elif output is not None:
                found.append((slot, output))
        return found

    def outputs(self, tensors: Values, results: Sequence[Any]) -> Values:
        """The results by slot. It undoes `written`."""
        slots, rest = {slot for slot, _, _ in self.results}, iter(results)

        def refill(q: Quantized | None) -> Quantized | None:
            return q and q._with((next(rest), next(rest), *q._buffers()[2:]), q.dtype)

        def take(slot: int) -> Any:
            if isinstance(tensors[slot], (tuple, list)):
                return tuple([refill(q) for q in tensors[slot]])
            return next(rest) if slot in slots else None

        return tuple([take(slot) for slot in range(len(self.operation.outputs))])

    def __repr__(self) -> str:
        named = zip(self.operation.options, self.options, strict=True)
        options = ", ".join(f"{name}={value!r}" for name, value in named if value is not None)
        return f"{self.operation.name}({options})"


def platform_of(arrays: Sequence[Any]) -> str:
    """Where a call on these will run. Of traced ones it is a guess."""
    if not _are_traced(arrays):
        for array in arrays:
            if getattr(array, "committed", False):
                return str(next(iter(array.devices())).platform)
    config: Any = jax.config
    device = config.jax_default_device or jax.default_backend()
    return str(getattr(device, "platform", device))


def _are_traced(arrays: Sequence[Any]) -> bool:
    return any(isinstance(array, jax.core.Tracer) for array in arrays)


def _plain_option(kind: str, value: Any) -> Any:
    """A valid option as one of Python's own values. Integers fit 64 bits."""
    if value is None:
        return None
    if kind == "optional_dtype":
        return np.dtype(value).name
    if isinstance(value, (tuple, list)):
        return tuple([side if side is None else min(int(side), _LARGEST_INTEGER) for side in value])
    if isinstance(value, (Integral, np.bool_)) and abs(int(value)) <= _LARGEST_INTEGER:
        return int(value)
    return float(value) if isinstance(value, Real) else value
