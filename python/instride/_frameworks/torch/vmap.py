"""How `torch.vmap` maps an operator: as one call with more rows, or else member by member."""

from collections.abc import Callable, Mapping, Set
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..._errors import Unsupported
from ..._operation import Values
from ..._ops.attention import BY_SEQUENCE, SHARED_RANKS
from ..._ops.rule import Rule
from .arguments import by_name

# Gives the tensors whose first axes count independent rows or sequences, from one member's call.
_Rows: TypeAlias = Callable[[Mapping[str, Any]], set[str]]


def _attention(call: Mapping[str, Any]) -> set[str]:
    # Dropout depends on a sequence's index.
    if call["dropout"]:
        return set()
    names = set(BY_SEQUENCE)
    bias, slopes = call["bias"], call["alibi_slopes"]
    if bias is not None and bias.dim() == 4 and bias.shape[0] != 1:
        names |= {"bias", "dbias"}
    if slopes is not None and slopes.dim() == 2:
        names.add("alibi_slopes")
    # Any other tensor, such as offsets or a page table, describes one member's batch.
    given = {name for name, x in call.items() if isinstance(x, Tensor)}
    return names if given <= names | SHARED_RANKS.keys() | {"seed"} else set()


def _merge(call: Mapping[str, Any]) -> set[str]:
    return set(call) if call["out_a"].dim() == 4 else set()


def _matmul(call: Mapping[str, Any]) -> set[str]:
    # A format's scales may span rows.
    is_plain = isinstance(call["a"], Tensor) and call["precision"] is None
    return {"out", "a", "layout"} if is_plain else set()


def _always(*names: str) -> _Rows:
    return lambda _call: set(names)


_INDEXER = "q", "weights", "starts", "ends", "q_scales"

_ROWS: dict[str, _Rows] = {
    "attention": _attention,
    "attention_backward": _attention,
    "merge_attention": _merge,
    "merge_attention_backward": _merge,
    "matmul": _matmul,
    "sparse_attention": _always("out", "lse", "q", "indices", "lengths"),
    "indexer_scores": _always("out", *_INDEXER),
    "indexer_topk": _always("values", "indices", *_INDEXER),
    "topk": _always("values", "indices", "scores", "lengths"),
}


def map_operator(
    rule: Rule, overload: Any, info: Any, axes: Values, *arguments: Any
) -> tuple[list[Tensor] | None, int | None]:
    """The rule for `torch.library.register_vmap`. `axes` has the mapped axis of each argument."""
    operation, members = rule.operation, info.batch_size
    if members == 0:
        raise Unsupported(f"{operation.name} cannot be mapped over an axis of size 0")
    if rule.in_place:
        for name, axis in zip(operation.outputs, axes, strict=False):
            if axis is None:
                raise ValueError(f"{name} is not mapped, so every member would write it")
        for index in range(members):
            overload(*_member(arguments, axes, index))
        return None, None
    if (rows := _rows_to_fold(rule, arguments, axes)) is not None:
        folded = [
            x.movedim(axis, 0).flatten(0, len(rows)) if isinstance(axis, int) else x
            for x, axis in zip(arguments, axes, strict=True)
        ]
        return [x.unflatten(0, (members, *rows)) for x in overload(*folded)], 0
    results = [overload(*_member(arguments, axes, index)) for index in range(members)]
    return [torch.stack(each) for each in zip(*results, strict=True)], 0


def _member(value: Any, axis: Any, index: int) -> Any:
    if isinstance(axis, (tuple, list)):
        return type(value)([_member(x, own, index) for x, own in zip(value, axis, strict=True)])
    return value if axis is None else value.select(axis, index)


def _is_mapped(axis: Any) -> bool:
    return any(map(_is_mapped, axis)) if isinstance(axis, (tuple, list)) else axis is not None


def _rows_to_fold(rule: Rule, arguments: Values, axes: Values) -> tuple[int, ...] | None:
    """The shape of a member's rows, if every result has them and just those tensors are mapped."""
    operation = rule.operation
    if operation.name not in _ROWS or _is_mapped(axes[len(operation.tensors) :]):
        return None
    call = by_name(rule, _member(arguments, axes, 0))
    mapped = {name for name, axis in zip(operation.tensors, axes, strict=False) if axis is not None}
    rows: Set[str] = _ROWS[operation.name](call)
    given = {name for name in operation.tensors if name in rows and call[name] is not None}
    if mapped != given or not call["made"] <= rows:
        return None
    # Every axis of matmul's a counts rows but the last, so a vector has none.
    rank = call["a"].dim() - 1 if operation.name == "matmul" else 1
    first, *others = (tuple(call[name].shape[:rank]) for name in given)
    return first if len(first) == rank and all(other == first for other in others) else None
