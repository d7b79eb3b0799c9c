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

# The engine, its workspace in bytes, (engine, operand or "", reason) for each that declined, the
# estimates, the kernels, and the reason of each kernel that declined.
_Choice: TypeAlias = tuple[
    str, int, list[tuple[str, str, str]], dict[str, float], tuple[str, ...], dict[str, str]
]

class Framework:
    def __init__(
        self,
        tensor_type: type,
        # (like, *shape): a compact tensor on the device of `like`, of its type or of float32.
        empty: Callable[..., Any],
        empty_float32: Callable[..., Any],
        # Gives such a function for the type of this name. Only here may the shape be empty.
        empty_typed: Callable[[str], Callable[..., Any]],
        # A tensor with the shape, type, device and strides of this dense one.
        empty_like: Callable[[Any], Any],
        # A random seed for dropout beside this tensor: an integer, or a tensor that holds one.
        draw_seed: Callable[[Any], Any],
        # The name of a dtype, as "float32", or None for any other object.
        name_dtype: Callable[[Any], str | None],
        # A DLPack capsule, and whether the integers in it stand for bfloat16.
        export_tensor: Callable[[Any], tuple[object, bool]],
        # Is told of each of the caller's outputs once it has been written.
        note_write: Callable[[Any], None] | None = None,
        # A view's offset in elements, if storage can be freed under it. Asked of low addresses.
        storage_offset: Callable[[Any], Any] | None = None,
        # The current stream of the CUDA device with this index.
        current_stream: Callable[[int], int] | None = None,
        # The type's `__dlpack_c_exchange_api__`. It replaces `export_tensor` and `current_stream`.
        exchange: object = None,
    ) -> None: ...

_Values: TypeAlias = tuple[Any, ...]

class Operation:
    """`tensors` are the outputs and then the inputs. `wanted` is empty, or says of each optional
    output whether to make it if it is None."""

    # Each has its name; the input whose gradient it is, if that is present; and the option that
    # gives its type.
    @property
    def outputs(self) -> tuple[tuple[str, str | None, str | None], ...]: ...
    @property
    def inputs(self) -> tuple[str, ...]: ...
    # Each has its name, its kind and its default.
    @property
    def options(self) -> tuple[tuple[str, str, Any], ...]: ...

    # The shape of a new output that is no gradient, and its type unless that is the first input's.
    # It reads only each tensor's `shape`. Sizes and integer options may be a tracer's symbols.
    def new_output(
        self, slot: int, tensors: _Values, options: _Values, /
    ) -> tuple[list[Any], str | None]: ...
    # Gives the outputs, with None for those that are absent.
    def run(
        self, framework: Framework, tensors: _Values, options: _Values, wanted: tuple[bool, ...], /
    ) -> _Values: ...
    # As `run`, in this float32 vector unless it is None, as a C++ caller would. For tests.
    def run_in(
        self, framework: Framework, tensors: _Values, options: _Values, workspace: Any, /
    ) -> _Values: ...
    def explain(
        self, framework: Framework, tensors: _Values, options: _Values, wanted: tuple[bool, ...], /
    ) -> _Choice: ...
    # As `explain`, and the type, shape and strides of each output that `run` would make.
    def foresee(
        self, framework: Framework, tensors: _Values, options: _Values, wanted: tuple[bool, ...], /
    ) -> tuple[_Choice, tuple[tuple[str, tuple[int, ...], tuple[int, ...]] | None, ...]]: ...

class Screen:
    """Finds out whether a call needs more than the extension. `scan` gives a sum of flags."""

    # `is_tracking()`, and a tensor's `tracked_attribute`.
    TRACKED: int
    # An argument is of `holder_type`.
    HELD: int
    # Given alone: a probe or a flag is raised, an argument has another type or `is_unusual`, or
    # there is no tensor whose `size_of` is an `int`.
    UNUSUAL: int

    def __init__(
        self,
        probes: tuple[Callable[[], object], ...],
        # A module's variables, the name of one, and the very object that this usually is.
        flags: tuple[tuple[dict[str, Any], str, object], ...],
        tensor_type: type,
        parameter_type: type,
        holder_type: type,
        is_unusual: Callable[[Any], bool],
        is_tracking: Callable[[], bool],
        tracked_attribute: str,
        size_of: Callable[[Any], object],
    ) -> None: ...
    def scan(self, tensors: _Values, /) -> int: ...

OPERATIONS: dict[str, Operation]

class _Format(TypedDict):
    elements: int  # These three are of the least unit of the data.
    size: int  # Along a line, in bytes or in words.
    lines: int
    is_gguf: bool
    has_tensor_scale: bool
    has_float_scales: bool
    can_quantize: bool
    allows_squares: bool
    allows_groups: bool

FORMATS: dict[str, _Format]

def build_info() -> _BuildInfo: ...
def devices() -> list[_DeviceInfo]: ...
def force_kernels(*names: str) -> None: ...
def why_no_gpu() -> str | None: ...
def preferred_row_stride(framework: Framework, like: Any, columns: int, /) -> int: ...
def xla_handlers(minor_version: int, /) -> dict[str, object]: ...
def describe_tensor(
    is_cuda: bool,
    address: int,
    code: int,
    bits: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    /,
) -> object: ...
