"""Says what a call would do, without doing it."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from . import _core
from ._adapters import adapter_for
from ._attention import attention, pack


@dataclasses.dataclass(frozen=True)
class Explanation:
    """The engine that serves a call, its workspace, and why each faster engine does not."""

    engine: str
    workspace_bytes: int
    declined: dict[str, str]

    def __str__(self) -> str:
        lines = [f"{self.engine} runs this call, with {self.workspace_bytes} bytes of workspace"]
        lines += [f"  {engine} declined: {reason}" for engine, reason in self.declined.items()]
        return "\n".join(lines)


def explain(fn: Callable[..., Any], /, *args: Any, **options: Any) -> Explanation:
    """Says which engine would run `fn(*args, **options)`, or raises what that call would.

    It reads no tensor's values, allocates no tensor and launches nothing.
    """
    if fn is not attention:
        raise TypeError(f"fn must be instride.attention, not {fn!r}")
    arguments = inspect.signature(fn).bind(*args, **options).arguments
    adapter = adapter_for(arguments["q"], "q")
    tensors, settings = pack(arguments)
    adapter.check(_core.ATTENTION_TENSORS, tensors)
    engine, workspace_bytes, declined = _core.explain_attention(
        adapter.FRAMEWORK, tensors, settings
    )
    return Explanation(engine, workspace_bytes, {name: reason for name, _, reason in declined})
