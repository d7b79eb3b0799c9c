"""The form of an operator's description."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._operation import Values
from ..torch_tensors import RULES, empty_like


class Operator:
    """The defaults suit an operation whose outputs are the gradients of its first inputs."""

    # The arguments that `flatten` gives.
    schema: str

    def __init__(self, name: str) -> None:
        self.rule = RULES[name]

    def stand_ins(self, inputs: Values) -> Values:
        """The inputs for `new_output`, with a tensor in place of each that is quantised."""
        return inputs

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        """What the extension would make. A bad rank is left for the real call to report."""
        return empty_like(inputs[slot])

    def flatten(self, options: Values) -> Values:
        return options

    def unflatten(self, arguments: Sequence[Any]) -> Values:
        return tuple(arguments)
