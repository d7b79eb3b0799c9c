"""The form of an operation's rule, which every adapter with an autograd follows."""

from collections.abc import Callable
from typing import Any, TypeAlias

from .._adapter import Holder
from .._errors import Unsupported
from .._operation import OPERATIONS, Flags, Names, Operation, Values, reorder
from .tensors import Tensors

# Runs an operation for a gradient rule: (operation, tensors, options, the outputs to make).
Run: TypeAlias = Callable[[Operation, Values, Values, Flags], Values]


class Rule:
    """The defaults suit an operation that has no derivative and whose outputs are gradients."""

    # Autocast casts these inputs, and the `addends` too unless they are float32.
    operands: Names = ()
    addends: Names = ()
    # If `has_cache`, it leaves these alone, and the others take their type unless that is E4M3.
    caches: Names = ()
    # Inputs that get no gradient, even if they require one.
    constants: Names = ()

    # The outputs that have no gradient, as those that exist only for backward.
    residuals: Names = ()
    # The outputs to make when a gradient is needed, if those are more than usual.
    wanted: Flags = ()
    # Whether the outputs are always given and only partly written, so that a graph changes them in
    # place. They have no gradient.
    in_place = False
    # Whether an argument may be quantised. The methods then get it whole.
    takes_quantized = False

    def __init__(self, operation: Operation, tensors: Tensors) -> None:
        self.operation, self.tensors = operation, tensors
        self.count = len(operation.outputs)
        self.differentiable = tuple(
            slot for slot, name in enumerate(operation.outputs) if name not in self.residuals
        )
        self._made = tuple(
            name in operation.returns or f"return_{name}" in operation.options
            for name in operation.outputs
        )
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
        """Casts as a framework's own GEMMs do. As there, `out` turns it off."""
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
        return x._typed(dtype) if isinstance(x, Holder) else x

    def check(self, tensors: Values, options: Values) -> None:
        """Refuses the given outputs of a call that needs a gradient, before they are written."""
        for slot, name in enumerate(self.operation.outputs):
            target = tensors[slot]
            if target is None or not self.tensors.needs_gradient(target):
                continue
            if self.tensors.is_leaf(target):
                raise ValueError(f"{name} is a leaf tensor that requires grad, or a view of one")
            if slot not in self.differentiable:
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

    def made(self, tensors: Values, options: Values) -> Flags:
        """The outputs that a traced call makes if they are not given."""
        return self._made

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
        """The gradient of each input, from those of the outputs, which may be None."""
        if self.operation.is_backward:
            raise Unsupported("instride has no second derivative; detach the gradients")
        raise Unsupported(f"{self.operation.name} has no derivative; detach its result")

    def input_gradients(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        """`backward`, unless no output has a gradient."""
        for gradient in incoming:
            if gradient is not None:
                return self.backward(run, saved, options, needs, incoming)
        return (None,) * len(needs)

    def or_zeros(self, gradient: Any, primal: Any) -> Any:
        return self.tensors.zeros(primal, tuple(primal.shape)) if gradient is None else gradient


class Paired(Rule):
    """Differentiated by the operation "<name>_backward", whose arguments are matched by name.

    It saves the inputs and outputs that backward reads, and passes the options on.
    """

    # Backward's names for the outputs' gradients. The default for `x` is `dx`.
    incoming: Names = ()
    # The gradients that backward always writes. It writes the others only if they are needed.
    required: Names = ()

    def __init__(self, operation: Operation, tensors: Tensors) -> None:
        self.pair = pair = OPERATIONS[f"{operation.name}_backward"]
        incoming = self.incoming or tuple(f"d{name}" for name in operation.outputs)
        outputs = zip(operation.outputs, incoming, strict=False)
        self.residuals = tuple(name for name, gradient in outputs if gradient not in pair.inputs)
        super().__init__(operation, tensors)

        own = operation.inputs + operation.outputs
        self.saved = tuple(name for name in pair.inputs if name in own and name not in incoming)
        if any(name in self.saved for name in operation.outputs):
            self.wanted = tuple(x in self.saved + operation.returns for x in operation.outputs)
        self.pick_saved = reorder(own, self.saved)
        self._pick_tensors = reorder(self.saved + incoming, pair.tensors)
        self._pick_options = reorder(operation.options + pair.options, pair.options)
        # Reads a True for all that are required, and then `needs`.
        primals = zip(pair.outputs, pair.likes, strict=True)
        deciding = ["" if name in self.required else primal for name, primal in primals]
        self._pick_wanted = reorder(("", *operation.inputs), deciding)
        self._pick_gradients = reorder(pair.likes, operation.inputs)
        self._refused = tuple(x for x in operation.inputs if x not in pair.likes + self.constants)
        self._pick_refused = reorder(operation.inputs, self._refused)

    def save(self, inputs: Values, outputs: Values, options: Values, needs: Flags) -> Values:
        return self.pick_saved(*inputs, *outputs)

    def backward(
        self, run: Run, saved: Values, options: Values, needs: Flags, incoming: Values
    ) -> Values:
        if True in (refused := self._pick_refused(*needs)):
            name = self._refused[refused.index(True)]
            raise Unsupported(f"{name} requires grad, but it has no gradient; detach it")
        if incoming[0] is None:  # Only the LSE was used.
            incoming = self.or_zeros(None, saved[self.saved.index("out")]), *incoming[1:]
        tensors = self._pick_tensors(*saved, *incoming)
        options = self._pick_options(*options, *self.pair.defaults)
        gradients = run(self.pair, tensors, options, self._pick_wanted(True, *needs))
        return self._pick_gradients(*gradients)
