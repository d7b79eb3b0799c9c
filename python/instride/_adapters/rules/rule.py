"""The form of an operation's rule, which every adapter with an autograd follows."""

from collections.abc import Callable
from typing import Any, TypeAlias

from ..._errors import Unsupported
from ..._operation import OPERATIONS, Operation, Values
from ..._quant import QuantizedWeight
from .. import Holder
from .tensors import Tensors

Flags: TypeAlias = tuple[bool, ...]

# Runs an operation for a gradient rule: (operation, tensors, options, the outputs to make).
Run: TypeAlias = Callable[[Operation, Values, Values, Flags], Values]


class Rule:
    """The defaults suit an operation that has no derivative and whose outputs are gradients."""

    # Autocast casts these inputs, and the `addends` too unless they are float32.
    operands: tuple[str, ...] = ()
    addends: tuple[str, ...] = ()
    # If `has_cache`, it leaves these alone, and the others take their type unless that is E4M3.
    caches: tuple[str, ...] = ()
    # Inputs that get no gradient, even if they require one.
    constants: tuple[str, ...] = ()

    # How many of the first outputs are made when they are not given.
    made = 1
    # The outputs to make when a gradient is needed, if those are more.
    wanted: Flags = ()
    # How many of the last outputs have no gradient, as those that exist only for backward.
    residuals = 0
    # Whether the outputs are always given and only partly written, so that a graph changes them in
    # place. They have no gradient.
    in_place = False
    # Whether an argument may be quantised. The methods then get it whole.
    takes_quantized = False

    def __init__(self, name: str, tensors: Tensors) -> None:
        self.operation = operation = OPERATIONS[name]
        self.tensors = tensors
        self.count = len(operation.outputs)
        self.differentiable = range(self.count - self.residuals)
        self.no_outputs: Values = (None,) * self.count
        self._floats = tensors.bfloat16, tensors.float16, tensors.float32
        casts = enumerate(map(self._cast_types, operation.tensors))
        self._casts = tuple((slot, sources) for slot, sources in casts if sources)
        self._cache_slots = tuple(operation.tensors.index(name) for name in self.caches)

    def _cast_types(self, name: str) -> Values:
        if name in self.operands:
            return self._floats
        return self._floats[:2] if name in self.addends else ()

    def has_cache(self, inputs: Values) -> bool:
        return bool(self.caches)

    def autocast(self, tensors: Values, dtype: Any) -> Values:
        """Casts as a framework's own products do. As there, `out` turns it off."""
        if tensors[0] is not None and not self.in_place:
            return tensors
        kept = self._cache_slots if self.has_cache(tensors[self.count :]) else ()
        cache: Any = tensors[kept[0]] if kept else None
        if isinstance(cache, self.tensors.type) and cache.dtype in self._floats:
            dtype = cache.dtype
        cast = list(tensors)
        for slot, sources in self._casts:
            if cast[slot] is not None and slot not in kept:
                cast[slot] = self._cast(cast[slot], sources, dtype)
        return tuple(cast)

    def _cast(self, x: Any, sources: Values, dtype: Any) -> Any:
        if isinstance(x, self.tensors.type):
            return self.tensors.cast(x, dtype) if x.dtype != dtype and x.dtype in sources else x
        if isinstance(x, Holder):
            x = x._typed(dtype)
        # The weight only takes a gradient, which may be float32.
        weight = x.weight if isinstance(x, QuantizedWeight) else None
        if weight is not None and weight.dtype != self.tensors.float32:
            x.weight = self.tensors.cast(weight, dtype)
        return x

    def check(self, tensors: Values, options: Values) -> None:
        """Refuses the given outputs of a call that needs a gradient, before they are written."""
        for slot, name in enumerate(self.operation.outputs):
            target = tensors[slot]
            if target is None or not self.tensors.needs_gradient(target):
                continue
            if self.tensors.is_leaf(target):
                raise ValueError(f"{name} is a leaf tensor that requires grad, or a view of one")
            if slot >= self.count - self.residuals:
                raise Unsupported(f"{name} requires grad, but it has no gradient; detach it")

    def detach_constants(self, inputs: Values) -> Values:
        """Backward would walk and free the graph behind an input whose gradient is only None."""
        kind, detach = self.tensors.type, self.tensors.detach
        return tuple(
            detach(x) if name in self.constants and isinstance(x, kind) else x
            for name, x in zip(self.operation.inputs, inputs, strict=True)
        )

    def prepare(self, tensors: Values, options: Values) -> Values:
        """The options of a call that will be recorded or traced."""
        return options

    def count_made(self, inputs: Values, options: Values) -> int:
        """`made`, where that depends on the call."""
        return self.made

    def decay(self, options: Values) -> Any:
        """The factor on the old values of an output that is given."""
        return 0

    def keeps_values(self, slot: int, options: Values) -> bool:
        """Whether the old values of this output matter."""
        return bool(self.decay(options) != 0)

    def save(self, inputs: Values, outputs: Values, options: Values, needs: Flags) -> Values:
        """The tensors that `backward` gets. `needs` says which inputs need a gradient."""
        return ()

    def backward(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        """The gradients of the first inputs, from those of the outputs, which may be None."""
        if self.operation.is_backward:
            raise Unsupported("instride has no second derivative; detach the gradients")
        raise Unsupported(f"{self.operation.name} has no derivative; detach its result")

    def input_gradients(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        """`backward`, with an entry for every input."""
        gradients: Values = ()
        for gradient in incoming:
            if gradient is not None:
                gradients = self.backward(run, saved, options, needs, incoming)
                break
        return gradients + (None,) * (len(needs) - len(gradients))

    def or_zeros(self, gradient: Any, primal: Any) -> Any:
        return self.tensors.zeros(primal, tuple(primal.shape)) if gradient is None else gradient


def replaced(values: Values, slot: int, value: Any) -> Values:
    return (*values[:slot], value, *values[slot + 1 :])
