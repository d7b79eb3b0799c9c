from collections.abc import Callable
from typing import Any, TypeAlias, TypedDict

class _BuildInfo(TypedDict):
    version: str
    cuda_targets: str
    engines: dict[str, str]

class _DeviceInfo(TypedDict):
    device: str
    name: str
    compute_capability: int
    processors: int

# The engine, its workspace in bytes, and (engine, operand or "", reason) for each that declined.
_Choice: TypeAlias = tuple[str, int, list[tuple[str, str, str]], dict[str, float]]

# The order of the tuples that the attention functions take.
ATTENTION_TENSORS: tuple[str, ...]
ATTENTION_GRADIENTS: tuple[str, ...]
ATTENTION_OPTIONS: tuple[str, ...]

class Framework:
    def __init__(
        self,
        tensor_type: type,
        # (like, *shape): a compact tensor on the device of `like`, of its type or of float32.
        empty: Callable[..., Any],
        empty_float32: Callable[..., Any],
        # A tensor for the gradient of this one.
        empty_like: Callable[[Any], Any],
        # A random seed for dropout beside this tensor: an integer, or a tensor that holds one.
        draw_seed: Callable[[Any], Any],
        # A DLPack capsule, and whether the integers in it stand for bfloat16.
        export_tensor: Callable[[Any], tuple[object, bool]],
        # The current stream of the CUDA device with this index.
        current_stream: Callable[[int], int] | None = None,
        # The type's `__dlpack_c_exchange_api__`, which replaces the two above.
        exchange: object = None,
    ) -> None: ...

def build_info() -> _BuildInfo: ...
def devices() -> list[_DeviceInfo]: ...

# Gives out, lse or None, the seed, and the choice if an engine declined a layout.
def attention(
    framework: Framework, tensors: tuple[Any, ...], options: tuple[Any, ...], /
) -> tuple[Any, Any, Any, _Choice | None]: ...
def explain_attention(
    framework: Framework, tensors: tuple[Any, ...], options: tuple[Any, ...], /
) -> _Choice: ...

# Gives dq, dk, dv, and the choice if an engine declined a layout.
def attention_backward(
    framework: Framework,
    tensors: tuple[Any, ...],
    gradients: tuple[Any, ...],
    options: tuple[Any, ...],
    /,
) -> tuple[Any, Any, Any, _Choice | None]: ...
def explain_attention_backward(
    framework: Framework,
    tensors: tuple[Any, ...],
    gradients: tuple[Any, ...],
    options: tuple[Any, ...],
    /,
) -> _Choice: ...
