"""Says what a call would do, without doing it."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from ._adapter import adapter_for
from ._operation import operation_of, pack


@dataclasses.dataclass(frozen=True)
class Explanation:
    """The engine and kernels that serve a call, its workspace, and why faster ones do not."""

    engine: str
    workspace_bytes: int
    declined: dict[str, str]
    # Microseconds by algorithm, the chosen one first, if the engine has a cost model.
    estimates: dict[str, float]
    # The engine's main kernels, in the order of launch.
    kernels: tuple[str, ...] = ()
    declined_kernels: dict[str, str] = dataclasses.field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle that was made before kernels had names lacks both fields."""
        vars(self).update({"kernels": (), "declined_kernels": {}} | state)

    def __str__(self) -> str:
        lines = [f"{self.engine} runs this call, with {self.workspace_bytes} bytes of workspace"]
        if self.kernels:
            lines.append(f"  kernels: {', '.join(self.kernels)}")
        declined = self.declined | self.declined_kernels
        lines += [f"  {name} declined: {reason}" for name, reason in declined.items()]
        for rank, (algorithm, time) in enumerate(self.estimates.items()):
            lines.append(f"  {algorithm}: about {time:.0f} µs{'' if rank else ', chosen'}")
        return "\n".join(lines)


def explain(fn: Callable[..., Any], /, *args: Any, **options: Any) -> Explanation:
    """Says which kernels would run `fn(*args, **options)`, or raises what that call would.

    It reads no tensor's values. Autocast's casts aside, it allocates and launches nothing.
    """
    operation = operation_of(fn)
    if inspect.ismethod(fn):
        args = fn.__self__, *args
        fn = fn.__func__
    _, tensors, packed = pack(fn, inspect.signature(fn).bind(*args, **options).arguments)
    adapter = adapter_for(tensors[len(operation.outputs)], operation.inputs[0])
    engine, workspace_bytes, declined, *rest = adapter.explain(operation, tensors, packed)
    reasons = {name: reason for name, _, reason in declined}
    return Explanation(engine, workspace_bytes, reasons, *rest)
