"""Transformer kernels that take tensors as they are: no copy, no host round trip, no compiling."""

from . import _core
from ._attention import attention, attention_backward
from ._errors import LayoutWarning, Unsupported
from ._explain import Explanation, explain

__version__: str = _core.build_info()["version"]

__all__ = [
    "Explanation",
    "LayoutWarning",
    "Unsupported",
    "__version__",
    "attention",
    "attention_backward",
    "explain",
]
