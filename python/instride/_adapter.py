"""What the public functions ask of a framework, and how they find its adapter."""

from collections.abc import Callable
from typing import Any, Protocol

from ._operation import Operation, Values
from ._origins import Origin


class Adapter(Protocol):
    """Each framework's module is one, or has one as `ADAPTER`. It knows no operation."""

    # Whether tensors cannot be written, so that `run` returns the new value of each given output.
    IMMUTABLE: bool

    def run(self, operation: Operation, tensors: Values, options: Values) -> Values:
        """Checks the tensors, calls the extension, and keeps the framework's own records."""

    def explain(self, operation: Operation, tensors: Values, options: Values) -> Values: ...

    def is_tracing(self, *tensors: Any) -> bool:
        """Whether these only stand for other tensors, so that `explain` cannot be asked."""

    def watch(self, weight: Any) -> Origin | None:
        """Notes the state of a `QuantizedWeight`'s tensor, unless that cannot change."""

    def dtype_or_float32(self, dtype: Any) -> Any:
        """The framework's own object for a type that the extension has accepted, or for None."""

    def strides(self, tensor: Any) -> tuple[int, ...]:
        """In the framework's own unit."""

    def empty_bytes(self, like: Any, *shape: int) -> Any:
        """A new compact uint8 tensor on the device of `like`."""

    def as_bytes(self, tensor: Any) -> Any:
        """A uint8 view of a tensor of any one-byte type."""

    def ask(self, question: str, like: Any, *sizes: int) -> int:
        """Calls the extension's function of this name, which needs only a type and a device."""


class Holder:
    """An argument that is no tensor, but holds some."""

    def _held(self) -> Any:
        """One of them, which tells the framework."""
        raise NotImplementedError

    def _typed(self, dtype: Any) -> "Holder":
        """The same, but that its values are of this type."""
        raise NotImplementedError


class Loaders:
    """Set by `_frameworks`, whose adapters depend on the modules that call `adapter_for`."""

    # Takes a tensor's type, and its name for errors.
    for_type: Callable[[type, str], Adapter]
    for_dynamo: Callable[[], Adapter]
    # PyTorch's, once that is imported. Dynamo must not see `sys.modules`, which grows as it traces.
    is_dynamo_compiling: Callable[[], bool] = bool


_by_type: dict[type, Adapter] = {}


def adapter_for(tensor: object, name: str) -> Adapter:
    if Loaders.is_dynamo_compiling():
        # It would compile again whenever the cache below grew.
        return Loaders.for_dynamo()
    adapter = _by_type.get(type(tensor))
    if adapter is None:
        if isinstance(tensor, Holder):
            return adapter_for(tensor._held(), name)
        # Paddle's static converter would take `_by_type` for a local if an item were assigned.
        adapter = _by_type.setdefault(type(tensor), Loaders.for_type(type(tensor), name))
    return adapter
