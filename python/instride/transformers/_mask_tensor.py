"""The tensor that a model gets as its mask. Its values are computed only if the model uses them."""

import math
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.utils.checkpoint import checkpoint

from .. import Unsupported
from .._frameworks.torch.private import has_values, tree_map_only, version_of
from ._describe import last_rows
from ._mask import Mask

# The functions and properties of a tensor that describe its memory, which torch.compile checks.
_MEMORY = ("stride", "storage_offset", "is_contiguous", "untyped_storage", "_base", "_is_view")
# Those that depend on none of its values, as the predicates do but for is_nonzero.
_METADATA = (
    *("shape", "size", "ndim", "dim", "numel", "__len__", "dtype", "element_size", "layout"),
    *("device", "get_device", "requires_grad", "grad", "grad_fn"),
)
# Those that read the values, and neither write them nor return their memory.
_READS = (
    *("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "radd", "rsub", "rmul", "repr"),
    *("cat", "pad", "where", "masked_fill", "clone", "equal", "sum", "min", "max", "any", "all"),
)

_BY_STORAGE: WeakKeyDictionary[UntypedStorage, Mask] = WeakKeyDictionary()


class MaskTensor(Tensor):
    """Acts as the additive (B, 1, Sq, Sk) mask of eager attention, and stores one element, a NaN.

    A use that could change the values, at once or through a view, computes and keeps them. From
    then on they are the mask.
    """

    described: Mask

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is checkpoint:
            # torch.compile shows the call. Its function gets the masks, and may use them.
            masks = {key: x for key, x in kwargs.items() if isinstance(x, MaskTensor)}
            others = {key: x for key, x in kwargs.items() if key not in masks}
            return func(lambda **rest: args[0](*args[1:], **masks, **rest), **others)

        name = func.__name__
        if args and isinstance(mask := args[0], MaskTensor):
            is_lazy = mask.described.dense is None
            # Checkpointing detaches its inputs, and sets requires_grad to what it was.
            if name == "__get__" or (name == "__set__" and args[1] is False):
                name = func.__self__.__name__  # type: ignore[attr-defined]
            if name in _MEMORY or (is_lazy and _is_metadata(name)):
                return super().__torch_function__(func, (cls,), args, kwargs)  # type: ignore[no-untyped-call]
            if name == "data_ptr":
                raise Unsupported("instride's mask stores no values; take those of mask.clone()")
            if is_lazy and name in ("contiguous", "detach"):
                return mask
            if is_lazy and name == "__getitem__" and (count := _rows_at_end(mask, args[1])):
                return as_tensor(last_rows(mask.described, count), mask.dtype)
            if is_lazy and name == "to" and not kwargs.get("copy"):
                like = torch.empty(0, dtype=mask.dtype, device=mask.device).to(*args[1:], **kwargs)
                if (like.dtype, like.device) == (mask.dtype, mask.device):
                    return mask
                if like.is_floating_point():
                    return as_tensor(mask.described.to(like.device), like.dtype)

        keeps = name.removeprefix("__").removesuffix("__") not in _READS or "out" in kwargs
        args, kwargs = tree_map_only(MaskTensor, lambda x: _values(x, keeps), (args, kwargs))
        return func(*args, **kwargs)


def _is_metadata(name: str) -> bool:
    return name in _METADATA or (name.startswith("is_") and name != "is_nonzero")


def _rows_at_end(mask: MaskTensor, index: Any) -> int:
    """n for `[:, :, -n:, :]` of a pattern, which Gemma 4's layers that share keys get. Else 0."""
    described = mask.described
    if torch.compiler.is_compiling() or not described.is_pattern or described.offsets is not None:
        return 0
    match index:
        case tuple([slice() as a, slice() as b, slice(start=int(n)) as rows, slice() as c]):
            if a == b == c == slice(None) and rows == slice(n, None) and n < 0:
                return min(-n, described.shape[2])
    return 0


def _values(mask: MaskTensor, keeps: bool) -> Tensor:
    described = mask.described
    if keeps and described.dense is None:
        described.materialize(mask.dtype)
    return described.additive(mask.dtype) if described.dense is None else described.dense


def as_tensor(described: Mask, dtype: torch.dtype) -> Tensor:
    element = torch.full((), math.nan, dtype=dtype, device=described.device)
    if type(element) is not Tensor:
        # A fake tensor takes no subclass. Its values cost nothing, and its version shows an edit.
        with torch.inference_mode(False):
            values = described.additive(dtype)
        vars(values).update(described=described, version=version_of(values))
        return values
    mask = element.expand(described.shape).as_subclass(MaskTensor)
    mask.described = described
    if has_values(element):
        _BY_STORAGE[element.untyped_storage()] = described
    return mask


def resolved(mask: Tensor | None) -> Mask | Tensor | None:
    """The description of a mask that still has one, else its values."""
    if isinstance(mask, MaskTensor):
        described = mask.described
    elif mask is not None and type(mask) is not Tensor and "described" in vars(mask):
        return vars(mask)["described"] if vars(mask)["version"] == version_of(mask) else mask
    elif mask is not None and has_values(mask) and mask.untyped_storage() in _BY_STORAGE:
        # A checkpoint's input that went through saved-tensor hooks comes back as a plain tensor.
        described = _BY_STORAGE[mask.untyped_storage()]
    else:
        return mask
    return described if described.dense is None else described.dense
