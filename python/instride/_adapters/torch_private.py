"""Every private PyTorch API that the package uses, so that a new release is checked in one file."""

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _get_deterministic_algorithms,
    _is_any_autocast_enabled,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

__all__ = ["TorchDispatchMode", "tree_map_only"]

is_transformed = _are_functorch_transforms_active
is_deterministic = _get_deterministic_algorithms
is_any_autocast_enabled = _is_any_autocast_enabled
assert_async = torch._assert_async


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: Tensor) -> int | None:
    """How often it was changed in place. An inference tensor keeps no count."""
    return None if tensor.is_inference() else tensor._version
