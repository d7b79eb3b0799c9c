"""Every private PyTorch API that the package uses, so that a new release is checked in one file."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _get_deterministic_algorithms,
    _increment_version,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._compile import _disable_dynamo
from torch._functorch.utils import enable_single_level_autograd_function
from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.functional_tensor import (
    CppFunctionalizeAPI,
    FunctionalTensorMode,
    mb_unwrap_functional_tensor,
)
from torch.autograd import forward_ad, profiler
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointPolicy

__all__ = ["FunctionalTensorMode", "TorchDispatchMode", "tree_map_only"]

is_transformed = _are_functorch_transforms_active
is_deterministic = _get_deterministic_algorithms
is_any_autocast_enabled = _is_any_autocast_enabled
assert_async = torch._assert_async
get_sdpa_priority = torch._C._get_sdp_priority_order
set_sdpa_priority = torch._C._set_sdp_priority_order
FLASH_FORWARD, FLASH_BACKWARD = "_flash_attention_forward", "_flash_attention_backward"
# A decorator, which unlike `torch.compiler.disable` imports the compiler only when it is called.
never_compiled: Callable[[Callable[..., Any]], Callable[..., Any]] = _disable_dynamo
# A Function that records at one level of a transform, as an operator's autograd kernel must. It is
# applied inside `at_this_level`.
SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction
at_this_level = enable_single_level_autograd_function
# Hides from torch function modes and subclasses what is asked of a tensor.
without_torch_function = torch._C.DisableTorchFunction

_count_pre_dispatch_modes: Callable[[], int] = torch._ops._len_torch_dispatch_stack_pre_dispatch


def is_watched() -> object:
    """True-ish if anything but a functorch transform must see this thread's calls as operators."""
    return (
        _len_torch_dispatch_stack()
        or _is_tracing()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
        # Tracing ahead of the dispatcher has a stack of its own, and always a torch function mode.
        or (_is_torch_function_mode_enabled() and _count_pre_dispatch_modes())
    )


# The same tests for a `Screen`, which must find every watched call unusual. It knows a
# `torch.jit.trace` by sizes that are tensors, since `_is_tracing` would add 4% to a small call.
WATCH_PROBES = _len_torch_dispatch_stack, _is_torch_function_mode_enabled
WATCH_FLAGS = (
    (vars(profiler), "_is_profiler_enabled", False),
    (vars(forward_ad), "_current_level", -1),
)


def is_only_profiled() -> bool:
    others = _len_torch_dispatch_stack() or may_have_tangents() or is_traced()
    return profiler._is_profiler_enabled and not others


def is_traced() -> bool:
    """Whether calls are being recorded for later, or transformed."""
    return _is_tracing() or is_transformed() or get_proxy_mode() is not None


def may_have_tangents() -> bool:
    return forward_ad._current_level >= 0


def is_stand_in(tensor: Tensor) -> bool:
    """Whether its values are elsewhere or nowhere, so that only the dispatcher can serve it."""
    return (
        type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        or tensor.is_meta
        or is_functorch_wrapped_tensor(tensor)
    )


@contextlib.contextmanager
def with_real_tensors() -> Iterator[None]:
    """New tensors are plain ones inside it, under any mode or transform."""
    with _disable_current_modes(), torch._C._DisableFuncTorch():
        yield


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def traced_base_of(tensor: Tensor) -> Tensor:
    """`base_of` in a `FunctionalTensorMode`, which follows views in inference mode too."""
    base: Tensor | None = get_base(tensor)  # type: ignore[no-untyped-call]
    return tensor if base is None else base


def version_of(tensor: Tensor) -> int | None:
    """How often it was changed in place. An inference tensor keeps no count."""
    return None if tensor.is_inference() else tensor._version


def increment_version(tensor: Tensor) -> None:
    """As `torch.autograd.graph.increment_version`, with less to do for one tensor."""
    _increment_version((tensor,))


def below_autograd(operator: Any, keys: Any, arguments: Sequence[Any]) -> Any:
    """Passes a call on from the operator's autograd kernel."""
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def write_functionally(operator: Any, count: int, arguments: tuple[Any, ...]) -> None:
    """For `torch.func.functionalize`: runs it on clones of the first `count`, which it writes."""
    api = CppFunctionalizeAPI()
    inner = api.unwrap_tensors(arguments)
    with api.redispatch_to_next():
        clones = tuple([x.clone() for x in inner[:count]])
        operator(*clones, *inner[count:])
    for target, clone in zip(arguments[:count], clones, strict=True):
        target.copy_(clone)


def draw_only_once(seed: Tensor) -> None:
    """Tells the compiler, if it is tracing, that backward must get this tensor's forward value.

    To meet a memory budget its partitioner repeats any operator in backward, a random one too,
    unless that is marked as saved. A budget of 0 saves nothing, whatever is marked. The generator's
    state is then restored for an operator that is marked as repeated.
    """
    mode = get_proxy_mode()
    found = mode and get_proxy_slot(mb_unwrap_functional_tensor(seed), mode.tracer, None)
    if not found:
        return
    from torch._functorch import config

    saves = config.activation_memory_budget > 0
    policy = CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE
    pending, seen = [found.proxy.node], set()
    while pending:
        node = pending.pop()
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            node.meta["recompute"] = policy
        elif node not in seen:
            seen.add(node)
            pending += node.all_input_nodes


def has_values(tensor: Tensor) -> bool:
    """Whether the host can read its values, with no tracer to fix what it does with them."""
    return not (torch.compiler.is_compiling() or is_traced() or is_stand_in(tensor))


def scaled_mm(a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor, out_dtype: torch.dtype) -> Tensor:
    return torch._scaled_mm(a, b, of_a, of_b, out_dtype=out_dtype)


def allowing_graphs(count: int) -> Any:
    """A context in which one function may be compiled that many times."""
    return torch._dynamo.config.patch(recompile_limit=count)
