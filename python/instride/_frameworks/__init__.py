"""An adapter for each framework, which is imported on first use."""

import contextlib
import importlib
from sys import modules
from typing import Any

from .._adapter import Adapter, Loaders
from .imports import when_imported

# Classes are known by their package and name, since importing a framework would load it.
_MODULES = {
    ("torch", "Tensor"): ".torch.eager",
    ("torch", "Proxy"): ".torch.fx",
    ("paddle", "Tensor"): ".paddle.adapter",
    ("paddle", "Value"): ".paddle.adapter",
    ("paddle", "Variable"): ".paddle.adapter",
    ("jax", "Array"): ".jax.adapter",
    ("jax", "Tracer"): ".jax.adapter",
    ("jaxlib", "ArrayImpl"): ".jax.adapter",
    ("cupy", "ndarray"): ".cupy",
    ("numpy", "ndarray"): ".numpy",
}


def register() -> None:
    Loaders.for_type, Loaders.for_dynamo = _load, _load_traced
    # A saved program names the operators, so they must exist before any call.
    when_imported("torch", _load_operators)


def _load(kind: type, name: str) -> Adapter:
    for base in kind.__mro__:
        module = _MODULES.get((base.__module__.partition(".")[0], base.__name__))
        if module == ".torch.eager" and importlib.import_module("torch").Tensor is not base:
            raise TypeError(
                f"{name} is PyTorch's tensor, but `import torch` now gives another framework, as "
                "under paddle.enable_compat; turn that off for this call"
            )
        if module is not None:
            loaded = importlib.import_module(module, "instride._frameworks")
            adapter: Adapter = getattr(loaded, "ADAPTER", loaded)
            return adapter
    raise TypeError(
        f"{name} must be a torch.Tensor or a tensor of Paddle, JAX, CuPy or NumPy, "
        f"not {kind.__module__}.{kind.__qualname__}".replace("not builtins.", "not ")
    )


def _load_traced() -> Any:
    # Dynamo can follow an import statement, but not importlib.
    from .torch import traced

    return traced


def _load_operators() -> None:
    # Under `paddle.enable_compat`, "torch" may be Paddle, which has no such module.
    if "torch._C" in modules:
        # A release that the adapter cannot serve must still import. A call then gets this error.
        with contextlib.suppress(ImportError):
            importlib.import_module(".torch.library", __package__)
            from torch.nn.attention import register_flash_attention_impl

            from .torch.flash import Activation

            register_flash_attention_impl("instride", register_fn=Activation)
