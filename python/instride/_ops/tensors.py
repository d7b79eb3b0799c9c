"""The little that rules ask of a framework."""

from abc import ABC, abstractmethod
from typing import Any


class Tensors(ABC):
    """Rules also use a tensor's `shape`, `dtype`, `T`, `mT`, `reshape` and `sum`, and index it.

    The defaults suit a framework whose tensors are immutable and have no strides.
    """

    # For `isinstance`.
    type: Any
    # These compare equal to a tensor's `dtype`.
    bfloat16: Any
    float16: Any
    float32: Any

    @abstractmethod
    def is_on_cpu(self, tensor: Any) -> bool: ...

    @abstractmethod
    def cast(self, tensor: Any, dtype: Any) -> Any: ...

    @abstractmethod
    def detach(self, tensor: Any) -> Any: ...

    @abstractmethod
    def zeros(self, like: Any, shape: tuple[int, ...]) -> Any:
        """Of the type and on the device of `like`. They are only read, so rows may be shared."""

    @abstractmethod
    def int32_vector(self, like: Any, value: int) -> Any:
        """Of one element, on the device of `like`."""

    @abstractmethod
    def scatter(self, values: Any, indices: Any, width: int) -> Any:
        """Rows of `width` zeros, with each value in its column. An index of -1 drops its value."""

    @abstractmethod
    def draw_seed(self, like: Any) -> Any:
        """For dropout: an integer, or a tensor beside `like` that holds one."""

    def itemsize(self, tensor: Any) -> int:
        size: int = tensor.dtype.itemsize
        return size

    def is_compact(self, tensor: Any) -> bool:
        return True

    def dense(self, matrix: Any) -> Any:
        """A matrix with the layout of this one's gradient. Its values are not read."""
        return matrix

    def needs_gradient(self, value: Any) -> bool:
        """Asked only of the outputs that a caller gives."""
        return False

    def is_leaf(self, tensor: Any) -> bool:
        """Whether it is a tensor that autograd accumulates a gradient in, or a view of one."""
        return False
