"""A mask that is described by lengths and offsets."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._frameworks.torch.private import assert_async, has_values, tree_map_only, version_of


def _capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def readable(x: Tensor) -> bool:
    """Whether the host may look at the values of `x`."""
    return has_values(x) and not _capturing(x)


def offsets_of(restarts: Tensor) -> Tensor:
    """cu_seqlens over all rows end to end. `restarts` marks the columns after the first."""
    marks = pad(pad(restarts, (1, 0), value=True).flatten(), (0, 1), value=True)
    if readable(marks) or torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return marks.nonzero()[:, 0]
    return marks.nonzero_static(size=marks.shape[0], fill_value=marks.shape[0] - 1)[:, 0]


class _Division(NamedTuple):
    """The last position ids that a layer has read, and what they divide a mask into."""

    position_ids: Tensor
    version: int | None
    reader: int  # The layer's index in its model, or its `id`.
    mask: "Mask | None"


class Mask:
    """Which keys each query sees, of (B, 1, Sq, Sk). It shares no memory with the caller."""

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self.shape, self.device = shape, device
        self.explicit: Tensor | None = None  # Any mask at all. If it is set, it is the whole mask.
        self._dense: Tensor | None = None
        self.whole: Mask | None = None  # The mask whose last rows it is a view of.

        # Whether it is causal, if a layer's is_causal may overrule that. Else None.
        self.is_causal: bool | None = None
        self.is_pattern = False  # It is no more than its window, padding and offsets.
        self.reversed: Mask | None = None  # For the layers that do overrule it.

        self.window: tuple[int | None, int | None] = (None, None)
        self.diagonal: int | Tensor = 0  # The key that is the first query's own.
        self.padding: Tensor | None = None  # (B, Sk), False at a pad.
        self.offsets: Tensor | None = None  # Of packed documents.
        self.may_be_packed = False  # transformers may not have looked at the position ids.
        self._divided: _Division | None = None

        # The diagonal and the padding, as `attention` takes them.
        self.align = "bottom_right"
        self.used_q: Tensor | None = None
        self.used_k: Tensor | None = None
        # With padding on the left: each row's first query and key, and its number. (B + 1,) each:
        # the last entries are the end of the last row.
        self.first_q: Tensor | None = None
        self.first_k: Tensor | None = None
        self.rows: Tensor | None = None

    @property
    def dense(self) -> Tensor | None:
        """Its values, once the model may have changed them."""
        if self._dense is None and self.whole is not None and self.whole.dense is not None:
            self._dense = self.whole.dense[:, :, -self.shape[2] :]
        return self._dense

    def materialize(self, dtype: torch.dtype) -> None:
        if self.whole is None:
            self._dense = self.additive(dtype)
        else:
            self.whole.materialize(dtype)

    def divided(self, position_ids: Any, layer: object) -> "Mask":
        """With the documents of position ids that only the layers get. This mask stays whole."""
        if not (
            self.may_be_packed
            and isinstance(position_ids, Tensor)
            and position_ids.ndim == 2
            and position_ids.shape[1] == self.shape[2]
        ):
            return self
        if not readable(position_ids):
            mask = self._divide(position_ids)
            return self if mask is None else mask
        version, reader = version_of(position_ids), getattr(layer, "layer_idx", id(layer))
        last = self._divided
        # Not every write changes a version. A layer that comes again begins another forward.
        if (
            last is None
            or last.position_ids is not position_ids
            or last.version != version
            or last.reader == reader
        ):
            last = _Division(position_ids, version, reader, self._divide(position_ids))
            self._divided = last
        return self if last.mask is None else last.mask

    def _divide(self, position_ids: Tensor) -> "Mask | None":
        restarts = position_ids[:, 1:] == position_ids.amin(1, keepdim=True)
        mask = Mask(self.shape, self.device)
        if self.explicit is not None:
            documents = pad(restarts, (1, 0)).cumsum(1)[:, None]
            mask.explicit = self.explicit & (documents[..., None] == documents[:, :, None])
            return mask
        if not readable(restarts):
            assert_async(
                ~restarts.any(),
                "instride: position_ids restart, and this graph has no offsets for them. "
                "Pass cu_seq_lens_q and cu_seq_lens_k, or use_cache=False",
            )
            return None
        mask.window, mask.align = self.window, self.align
        mask.offsets = offsets_of(restarts.expand(self.shape[0], -1))
        return mask if len(mask.offsets) > self.shape[0] + 1 else None

    def kept(self) -> Tensor:
        """The boolean mask, but for `offsets`."""
        if self.explicit is not None:
            return self.explicit
        queries, keys = (torch.arange(size, device=self.device) for size in self.shape[2:])
        own = (queries + self.diagonal)[:, None]
        kept = torch.ones((1, 1, 1, 1), dtype=torch.bool, device=self.device)
        left, right = self.window
        if left is not None:
            kept = kept & (keys >= own - left)
        if right is not None:
            kept = kept & (keys <= own + right)
        return kept if self.padding is None else kept & self.padding[:, None, None]

    def kept_in_documents(self) -> Tensor:
        if self.offsets is None:
            return self.kept()
        return self.kept() & same_document(self.offsets, self.offsets, self.shape[0], self.shape[2])

    def additive(self, dtype: torch.dtype) -> Tensor:
        zeros = torch.zeros(self.shape, dtype=dtype, device=self.device)
        return zeros.masked_fill(~self.kept_in_documents(), torch.finfo(dtype).min)

    def to(self, device: torch.device) -> "Mask":
        moved = copy.copy(self)
        vars(moved).update(tree_map_only(Tensor, lambda x: x.to(device), vars(self)))
        moved.device, moved.reversed, moved._divided, moved.whole = device, None, None, None
        return moved


def same_document(offsets_q: Tensor, offsets_k: Tensor, batch: int, length: int) -> Tensor:
    """(B, 1, S, S), for offsets over all rows end to end."""
    rows = torch.arange(batch * length, device=offsets_q.device).view(batch, 1, length)
    of_query, of_key = (torch.searchsorted(x, rows, right=True) for x in (offsets_q, offsets_k))
    return of_query[..., None] == of_key[:, :, None]
