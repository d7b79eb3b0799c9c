"""The form of an operation's rule, which the eager and the traced adapter both follow."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..._errors import Unsupported
from ..._operation import OPERATIONS, Operation, Values

Flags: TypeAlias = tuple[bool, ...]

# Runs an operation for a gradient rule: (operation, tensors, options, the outputs to make).
Run: TypeAlias = Callable[[Operation, Values, Values, Flags], Values]

_NARROW = (torch.bfloat16, torch.float16)
FLOATS = (*_NARROW, torch.float32)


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

    # The operator's arguments that `flatten` gives.
    schema: str
    # Whether an argument may be quantised. The methods then get it whole.
    takes_quantized = False

    def __init__(self, name: str) -> None:
        self.operation = operation = OPERATIONS[name]
        self.count = len(operation.outputs)
        self.no_outputs: Values = (None,) * self.count
        self.casts = tuple(self._cast_types(name) for name in operation.tensors)
        self.cache_slots = tuple(operation.tensors.index(name) for name in self.caches)

    def _cast_types(self, name: str) -> tuple[torch.dtype, ...]:
        if name in self.operands:
            return FLOATS
        return _NARROW if name in self.addends else ()

    def has_cache(self, inputs: Values) -> bool:
        return bool(self.caches)

    def check(self, tensors: Values, options: Values) -> None:
        """Refuses the given outputs of a call that needs a gradient, before they are written."""
        for slot, name in enumerate(self.operation.outputs):
            target = tensors[slot]
            if target is None or not needs_gradient(target):
                continue
            if (target if target._base is None else target._base).is_leaf:
                raise ValueError(f"{name} is a leaf tensor that requires grad, or a view of one")
            if slot >= self.count - self.residuals:
                raise Unsupported(f"{name} requires grad, but it has no gradient; detach it")

    def detach_constants(self, inputs: Values) -> Values:
        """Backward would walk and free the graph behind an input whose gradient is only None."""
        return tuple(
            x.detach() if name in self.constants and isinstance(x, Tensor) else x
            for name, x in zip(self.operation.inputs, inputs, strict=True)
        )

    def prepare(self, tensors: Values, options: Values) -> Values:
        """The options of a call that will be recorded or traced."""
        return options

    def decay(self, options: Values) -> Any:
        """The factor on the old values of an output that is given."""
        return 0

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

    # Only tracing uses the rest.

    def count_made(self, inputs: Values, options: Values) -> int:
        """`made`, where that depends on the call."""
        return self.made

    def stand_ins(self, inputs: Values) -> Values:
        """The inputs for `new_output`, with a tensor in place of each that is quantised."""
        return inputs

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        """What the extension would make. A bad rank is left for the real call to report."""
        return empty_like(inputs[slot])

    def keeps_values(self, slot: int, options: Values) -> bool:
        """Whether the old values of this output matter."""
        return bool(self.decay(options) != 0)

    def flatten(self, options: Values) -> Values:
        return options

    def unflatten(self, arguments: Sequence[Any]) -> Values:
        return tuple(arguments)


def empty_like(tensor: Tensor) -> Tensor:
    """In the layout that autograd wants for the gradient of `tensor`, so that it makes no copy."""
    if tensor.is_contiguous() or _is_dense(tensor):
        return torch.empty_like(tensor)
    return tensor.new_empty(tensor.shape)


def _is_dense(tensor: Tensor) -> bool:
    """Whether some order of the axes is compact."""
    axes = [axis for axis in zip(tensor.shape, tensor.stride(), strict=True) if axis[0] != 1]
    extent = 1
    while axes:
        innermost = next((at for at, (_, stride) in enumerate(axes) if stride == extent), None)
        if innermost is None:
            return False
        extent = extent * axes.pop(innermost)[0]
    return True


def zeros_for(tensor: Tensor) -> Tensor:
    """One row of zeros that stands for all of a gradient."""
    return tensor.new_zeros(tensor.shape[-1:]).expand(tensor.shape)


def draw_seed(like: Tensor) -> Tensor:
    return torch.randint(2**63 - 1, (1,), dtype=torch.int64, device=like.device)


def replaced(values: Values, slot: int, value: Any) -> Values:
    return (*values[:slot], value, *values[slot + 1 :])


def needs_gradient(*tensors: Any) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and isinstance(tensor, Tensor) and tensor.requires_grad:
                return True
    return False
