"""Says what a call would do, without doing it."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from ._adapters import adapter_for
from ._attention import attention, attention_backward, pack


@dataclasses.dataclass(frozen=True)
class Explanation:
    """The engine that serves a call, its workspace, and why each faster engine does not."""

    engine: str
    workspace_bytes: int
    declined: dict[str, str]
    # Microseconds by algorithm, the chosen one first, if the engine has a cost model.
    estimates: dict[str, float]

    def __str__(self) -> str:
        lines = [f"{self.engine} runs this call, with {self.workspace_bytes} bytes of workspace"]
        lines += [f"  {engine} declined: {reason}" for engine, reason in self.declined.items()]
        for rank, (algorithm, time) in enumerate(self.estimates.items()):
            lines.append(f"  {algorithm}: about {time:.0f} µs{'' if rank else ', chosen'}")
        return "\n".join(lines)


def explain(fn: Callable[..., Any], /, *args: Any, **options: Any) -> Explanation:
    """Says which engine would run `fn(*args, **options)`, or raises what that call would.

    It reads no tensor's values. Autocast's casts aside, it allocates and launches nothing.
    """
    if fn is not attention and fn is not attention_backward:
        raise TypeError(f"fn must be instride.attention or instride.attention_backward, not {fn!r}")
    arguments = inspect.signature(fn).bind(*args, **options).arguments
    adapter = adapter_for(arguments["q"], "q")
    tensors, gradients, settings = pack(arguments)
    engine, workspace_bytes, declined, estimates = (
        adapter.explain_attention(tensors, settings)
        if fn is attention
        else adapter.explain_attention_backward(tensors, gradients, settings)
    )
    reasons = {name: reason for name, _, reason in declined}
    return Explanation(engine, workspace_bytes, reasons, estimates)
