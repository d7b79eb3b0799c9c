"""Finds the adapter for a tensor's framework, and imports it on first use."""

import contextlib
import importlib
from sys import modules
from typing import Any, Protocol

from .._operation import Operation, Values
from .imports import when_imported
from .origins import Origin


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


# Classes are known by their package and name, since importing a framework would load it.
_MODULES = {
    ("torch", "Tensor"): ".torch",
    ("torch", "Proxy"): ".torch_fx",
    ("paddle", "Tensor"): ".paddle",
    ("paddle", "Value"): ".paddle",
    ("paddle", "Variable"): ".paddle",
    ("jax", "Array"): ".jax",
    ("jax", "Tracer"): ".jax",
    ("jaxlib", "ArrayImpl"): ".jax",
    ("cupy", "ndarray"): ".cupy",
    ("numpy", "ndarray"): ".numpy",
}

_by_type: dict[type, Adapter] = {}


def adapter_for(tensor: object, name: str) -> Adapter:
    # Under `paddle.enable_compat`, "torch" may be Paddle, which has neither of these modules.
    if (
        "torch._dynamo" in modules
        and "torch.compiler" in modules
        and modules["torch.compiler"].is_dynamo_compiling()
    ):
        # The tracer can follow an import statement but not importlib, and it would compile again
        # whenever the cache below grew.
        from . import torch_traced

        return torch_traced
    adapter = _by_type.get(type(tensor))
    if adapter is None:
        if isinstance(tensor, Holder):
            return adapter_for(tensor._held(), name)
        # Paddle's static converter would take `_by_type` for a local if an item were assigned.
        adapter = _by_type.setdefault(type(tensor), _load(type(tensor), name))
    return adapter


def results_of(
    adapter: Adapter, operation: Operation, tensors: Values, options: Values, count: int = 1
) -> Any:
    """Runs a call, and returns its first output or a tuple of the first `count`.

    Where the caller's other outputs cannot be written, their new values follow in one tuple.
    """
    outputs = adapter.run(operation, tensors, options)
    if adapter.IMMUTABLE:
        given = [outputs[at] for at in range(count, len(outputs)) if tensors[at] is not None]
        if given:
            return *outputs[:count], *given
    return outputs[0] if count == 1 else outputs[:count]


def register_operators() -> None:
    """Gives PyTorch the operators once it is imported, since a saved program names them."""
    when_imported("torch", _load_operators)


def _load_operators() -> None:
    # Under `paddle.enable_compat`, "torch" may be Paddle, which has no such module.
    if "torch._C" in modules:
        # A release that the adapter cannot serve must still import. A call then gets this error.
        with contextlib.suppress(ImportError):
            importlib.import_module(".torch_library", __package__)


def _load(kind: type, name: str) -> Adapter:
    for base in kind.__mro__:
        module = _MODULES.get((base.__module__.partition(".")[0], base.__name__))
        if module == ".torch" and importlib.import_module("torch").Tensor is not base:
            raise TypeError(
                f"{name} is PyTorch's tensor, but `import torch` now gives another framework, as "
                "under paddle.enable_compat; turn that off for this call"
            )
        if module is not None:
            loaded = importlib.import_module(module, "instride._adapters")
            adapter: Adapter = getattr(loaded, "ADAPTER", loaded)
            return adapter
    raise TypeError(
        f"{name} must be a torch.Tensor or a tensor of Paddle, JAX, CuPy or NumPy, "
        f"not {kind.__module__}.{kind.__qualname__}".replace("not builtins.", "not ")
    )
