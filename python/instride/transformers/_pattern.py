"""Finds out what a mask function keeps, by calling it on symbols in place of indices.

transformers describes a mask as a function of (batch, head, query, key). The symbols implement only
the operations of its causal, windowed, packed and block masks. This reads no tensor, and Dynamo
traces it.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class _OtherPattern(Exception):
    pass


def _tighter(a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b is None else min(a, b)


def _either(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    if a is not None and b is not None:
        raise _OtherPattern
    return b if a is None else a


class Pattern:
    """Keeps a window around the diagonal, within the runs of equal values of `documents`."""

    device = None

    def __init__(
        self,
        left: int | None = None,
        right: int | None = None,
        documents: Tensor | None = None,
        by_position: bool = False,
        blocks: Tensor | None = None,
    ) -> None:
        self.left, self.right, self.documents = left, right, documents
        self.by_position = by_position  # The window counts position ids, not rows.
        # Tokens of one id, unless it is negative, see each other too. Without any, it is a pattern.
        self.blocks = blocks

    def to(self, device: None) -> "Pattern":
        return self

    def __and__(self, other: Any) -> Any:
        if isinstance(other, _InBlocks) and other.table is self.documents:
            return other
        if not isinstance(other, Pattern):
            raise _OtherPattern
        return Pattern(
            _tighter(self.left, other.left),
            _tighter(self.right, other.right),
            _either(self.documents, other.documents),
            self.by_position or other.by_position,
            _either(self.blocks, other.blocks),
        )

    def __or__(self, other: Any) -> "Pattern":
        if not isinstance(other, _InBlocks):
            raise _OtherPattern
        blocks = _either(self.blocks, other.table)
        return Pattern(self.left, self.right, self.documents, self.by_position, blocks)


class _InBlocks:
    """Keeps a key only for the queries whose entry of `table` is not negative."""

    def __init__(self, table: Tensor) -> None:
        self.table = table

    def to(self, device: None) -> "_InBlocks":
        return self


class _Nothing:
    """The start of a union."""

    device = None

    def __or__(self, other: Any) -> Any:
        return other


class _Symbol:
    """An index less `shift`. With a `table`, that table's entry at the index stands for it."""

    def __init__(self, axis: str, table: Tensor | None = None, shift: int = 0) -> None:
        self.axis, self.table, self.shift = axis, table, shift

    def _require(self, axis: str, other: Any, other_axis: str) -> None:
        if not (
            isinstance(other, _Symbol)
            and (self.axis, other.axis, self.shift) == (axis, other_axis, 0)
            and self.table is other.table
        ):
            raise _OtherPattern

    def _window(self, left: int | None, right: int | None) -> Pattern:
        if (left is not None and left < 0) or (right is not None and right < 0):
            raise _OtherPattern
        return Pattern(left, right, by_position=self.table is not None)

    def new_ones(self, *args: Any, **options: Any) -> Pattern:
        return Pattern()

    def new_zeros(self, *args: Any, **options: Any) -> _Nothing:
        return _Nothing()

    def __sub__(self, other: Any) -> "_Symbol":
        if isinstance(other, int):
            return _Symbol(self.axis, self.table, self.shift + other)
        self._require("query", other, "key")
        return _Symbol("difference", self.table, -other.shift)

    def __abs__(self) -> "_Symbol":
        self._require("difference", self, "difference")
        return _Symbol("distance", self.table)

    def __le__(self, other: Any) -> Pattern:
        if self.axis == "distance" and isinstance(other, int):
            return self._window(other + self.shift, other + self.shift)
        self._require("key", other, "query")
        return self._window(None, -other.shift)

    def __gt__(self, other: Any) -> Pattern:
        self._require("key", other, "query")
        return self._window(other.shift - 1, None)

    def __ge__(self, other: Any) -> Pattern | _InBlocks:
        if not isinstance(other, int) or other + self.shift > 0:
            raise _OtherPattern
        self._require("query", self, "query")
        if self.table is not None and other != 0:
            raise _OtherPattern
        return self._window(None, None) if self.table is None else _InBlocks(self.table)

    def __eq__(self, other: Any) -> Pattern:  # type: ignore[override]
        self._require("query", other, "key")
        if self.table is None or other.shift != 0:
            raise _OtherPattern
        return Pattern(documents=self.table)


class _Lookups(TorchFunctionMode):
    """Serves `table[batch, index]`, and no other operation on a tensor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(args) != 2 or not isinstance(args[1], tuple) or len(args[1]) != 2:
            raise _OtherPattern
        table, (batch, index) = args
        if batch.axis != "batch" or index.table is not None or index.shift != 0:
            raise _OtherPattern
        return _Symbol(index.axis, table)


def recognise(mask_function: Callable[..., Any]) -> Pattern | None:
    """None for a function that is not a pattern."""
    try:
        with _Lookups():
            found = mask_function(*(_Symbol(axis) for axis in ("batch", "head", "query", "key")))
    except Exception:  # A model's own function may fail on a symbol in any way.
        return None
    # Position ids rise by one a row only within a document.
    if not isinstance(found, Pattern) or (found.by_position and found.documents is None):
        return None
    return found
