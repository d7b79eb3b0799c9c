"""Notices a change to a PyTorch weight, in eager calls and inside a compiled program."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..._ops.weight import QuantizedWeight
from ..._origins import UNRECORDED, Origin, checksum
from .private import base_of, version_of, without_torch_function

# By the storage and the offset of each copy's data, which is all that an operator is told of them.
_BY_COPY: "weakref.WeakKeyDictionary[Any, dict[int, TorchOrigin]]" = weakref.WeakKeyDictionary()


class TorchOrigin(Origin):
    def renew(self, made: QuantizedWeight) -> None:
        super().renew(made)
        self.base = weakref.ref(base_of(made.weight))
        self.storage = weakref.ref(made.weight.untyped_storage())
        for q in (made.forward, made.backward):
            if q is not None:
                _BY_COPY.setdefault(q.data.untyped_storage(), {})[q.data.storage_offset()] = self
        _follow_optimizers()

    def stamp_of(self, weight: Tensor, counter: Tensor | None = None) -> object:
        """`counter` has the weight's version, if the weight itself does not."""
        if _reads_values(weight):
            return _stamp_by_value(weight)
        version = version_of(weight if counter is None else counter)
        if version is None:
            return None
        return weakref.ref(weight.untyped_storage()), weight.storage_offset(), version


def _reads_values(weight: Tensor) -> bool:
    """Reading a weight on a GPU would take a launch and a round trip."""
    return weight.is_cpu


def _stamp_by_value(weight: Tensor) -> object:
    """This also sees a write through `data` or NumPy, which no version counts."""
    with without_torch_function():
        if weight.untyped_storage().nbytes() == 0 and weight.numel() > 0:
            return None  # It was freed, and quantising it reports that.
        address, size = weight.data_ptr(), weight.element_size()
        strides = [stride * size for stride in weight.stride()]
        return address, checksum(address, weight.shape, strides, size)


def looked_up(value: Any) -> Any:
    """An operator's argument with copies that are current, if it is a weight."""
    if not isinstance(value, QuantizedWeight) or value._origin != UNRECORDED:
        return value
    data = value.forward.data
    origin = _BY_COPY.get(data.untyped_storage(), {}).get(data.storage_offset())
    # A program's own view of the weight has another version counter. If the program has changed
    # the weight, it passes another tensor or has counted the change in advance.
    if origin is not None and origin.stamp is not None and (base := origin.base()) is not None:
        is_current = origin.stamp == origin.stamp_of(value.weight, base)
    else:
        is_current = False
    return value if is_current else value._current()


@functools.cache
def _follow_optimizers() -> None:
    register_optimizer_step_pre_hook(_forget_stepped)


def _forget_stepped(optimizer: torch.optim.Optimizer, *_arguments: Any) -> None:
    """Fused optimisers, and those that write through `data`, leave the version as it is."""
    if torch.compiler.is_compiling() or not _BY_COPY:
        return
    stepped = {
        parameter.untyped_storage()
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.requires_grad and parameter.layout == torch.strided
    }
    for origins in list(_BY_COPY.values()):
        for origin in origins.values():
            if origin.storage() in stepped:
                origin.stamp = None
