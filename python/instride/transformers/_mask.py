"""A mask that is described by lengths and offsets, and stands in for a tensor."""

import copy
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from .. import Unsupported


def _capturing(x: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling() and x.is_cuda and torch.cuda.is_current_stream_capturing()
    )


def readable(x: Tensor) -> bool:
    """Whether the host may look at the values of `x`."""
    return not torch.compiler.is_compiling() and not _capturing(x)


def offsets_of(restarts: Tensor) -> Tensor:
    """cu_seqlens over all rows end to end. `restarts` marks the columns after the first."""
    marks = pad(pad(restarts, (1, 0), value=True).flatten(), (0, 1), value=True)
    if _capturing(marks):
        return marks.nonzero_static(size=len(marks), fill_value=len(marks) - 1)[:, 0]
    return marks.nonzero()[:, 0]


class _Division(NamedTuple):
    """The last position ids that a layer has read, and what they divide a mask into."""

    position_ids: Tensor
    version: int | None
    reader: int  # The layer's `id`.
    mask: "Mask | None"


class Mask:
    """What the layers get in place of a (B, 1, Sq, Sk) tensor.

    Code that uses it as a tensor gets the additive mask of eager attention.
    """

    ndim = 4

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        # Any mask at all. If it is set, there is no window, padding or offsets.
        self.explicit: Tensor | None = None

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
        # With padding on the left: each row's first query and key, and its number. (B + 1,) each.
        self.first_q: Tensor | None = None
        self.first_k: Tensor | None = None
        self.rows: Tensor | None = None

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
        version = None if position_ids.is_inference() else position_ids._version
        last = self._divided
        # An inference tensor has no version. A layer that comes again begins another forward.
        if (
            last is None
            or last.position_ids is not position_ids
            or (last.reader == id(layer) if version is None else last.version != version)
        ):
            last = _Division(position_ids, version, id(layer), self._divide(position_ids))
            self._divided = last
        return self if last.mask is None else last.mask

    def _divide(self, position_ids: Tensor) -> "Mask | None":
        restarts = position_ids[:, 1:] == position_ids.amin(1, keepdim=True)
        mask = Mask(self.shape, self.dtype, self.device)
        if self.explicit is not None:
            documents = pad(restarts, (1, 0)).cumsum(1)[:, None]
            mask.explicit = self.explicit & (documents[..., None] == documents[:, :, None])
            return mask
        if not readable(restarts):
            torch._assert_async(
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

    def additive(self) -> Tensor:
        kept = self.kept()
        if self.offsets is not None:
            kept = kept & same_document(self.offsets, self.offsets, self.shape[0], self.shape[2])
        zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        return zeros.masked_fill(~kept, torch.finfo(self.dtype).min)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return torch.Size(self.shape) if dim is None else self.shape[dim]

    def to(self, *args: Any, **options: Any) -> Any:
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **options)
        if like.dtype != self.dtype:
            return self.additive().to(like)
        if like.device == self.device:
            return self
        moved = copy.copy(self)
        vars(moved).update(tree_map_only(Tensor, lambda x: x.to(like.device), vars(self)))
        moved.device, moved._divided = like.device, None
        return moved

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Mask, Mask.additive, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name.endswith("_"):
            return lambda *args, **options: _refuse_change(name)
        return getattr(self.additive(), name)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        _refuse_change("assignment")


def _refuse_change(how: str) -> NoReturn:
    raise Unsupported(
        f'attn_implementation="instride" has masks that cannot be changed in place, as by {how}. '
        "Change mask.clone(), which is a tensor"
    )


def _forward_operator(name: str) -> None:
    setattr(Mask, f"__{name}__", lambda mask, *args: getattr(mask.additive(), f"__{name}__")(*args))


for _name in ("getitem", "eq", "ne", "lt", "le", "gt", "ge", "add", "radd", "rsub", "mul", "rmul"):
    _forward_operator(_name)


def same_document(offsets_q: Tensor, offsets_k: Tensor, batch: int, length: int) -> Tensor:
    """(B, 1, S, S), for offsets over all rows end to end."""
    rows = torch.arange(batch * length, device=offsets_q.device).view(batch, 1, length)
    of_query, of_key = (torch.searchsorted(x, rows, right=True) for x in (offsets_q, offsets_k))
    return of_query[..., None] == of_key[:, :, None]
