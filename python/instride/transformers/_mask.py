"""The mask function. It runs once a forward, and describes the mask by lengths and offsets."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import causal_mask_function, sdpa_mask

from ._pattern import recognise


def _capturing(x: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling() and x.is_cuda and torch.cuda.is_current_stream_capturing()
    )


def _readable(x: Tensor) -> bool:
    """Whether the host may look at the values of `x`."""
    return not torch.compiler.is_compiling() and not _capturing(x)


def _offsets(restarts: Tensor) -> Tensor:
    """cu_seqlens over all rows end to end. `restarts` marks the columns after the first."""
    marks = pad(pad(restarts, (1, 0), value=True).flatten(), (0, 1), value=True)
    if _capturing(marks):
        return marks.nonzero_static(size=len(marks), fill_value=len(marks) - 1)[:, 0]
    return marks.nonzero()[:, 0]


class Mask:
    """What the layers get in place of a (B, 1, Sq, Sk) tensor.

    Code that uses it as a tensor gets the additive mask of eager attention.
    """

    ndim = 4

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        # Any mask at all. If it is set, nothing below is.
        self.explicit: Tensor | None = None

        self.window: tuple[int | None, int | None] = (None, None)
        self.diagonal: int | Tensor = 0  # The key that is the first query's own.
        self.padding: Tensor | None = None  # (B, Sk), False at a pad.
        self.offsets: Tensor | None = None  # Of packed documents.
        self.may_be_packed = False  # transformers may not have looked at the position ids.
        self.position_ids: Tensor | None = None  # Those that a layer has looked at.

        # The diagonal and the padding, as `attention` takes them.
        self.align = "bottom_right"
        self.used_q: Tensor | None = None
        self.used_k: Tensor | None = None
        # With padding on the left: each row's first query and key, and its number. (B + 1,) each.
        self.first_q: Tensor | None = None
        self.first_k: Tensor | None = None
        self.rows: Tensor | None = None

    def find_documents(self, position_ids: Any) -> None:
        """For the models and calls in which only the layers get the position ids."""
        batch, _, length, _ = self.shape
        if not (
            self.may_be_packed
            and isinstance(position_ids, Tensor)
            and position_ids is not self.position_ids
            and position_ids.ndim == 2
            and position_ids.shape[1] == length
        ):
            return
        restarts = position_ids[:, 1:] == position_ids.amin(1, keepdim=True)
        if not _readable(restarts):
            torch._assert_async(
                ~restarts.any(),
                "instride: position_ids restart, and this graph has no offsets for them. "
                "Pass cu_seq_lens_q and cu_seq_lens_k, or use_cache=False",
            )
            return
        offsets = _offsets(restarts.expand(batch, -1))
        self.offsets = offsets if len(offsets) > batch + 1 else None
        self.position_ids = position_ids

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

    def to(self, *args: Any, **options: Any) -> Any:
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **options)
        if like.dtype != self.dtype:
            return self.additive().to(like)
        if like.device == self.device:
            return self
        moved = copy.copy(self)
        vars(moved).update(tree_map_only(Tensor, lambda x: x.to(like.device), vars(self)))
        moved.device = like.device
        return moved

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Mask, Mask.additive, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.additive(), name)


def _forward_operator(name: str) -> None:
    setattr(Mask, f"__{name}__", lambda mask, *args: getattr(mask.additive(), f"__{name}__")(*args))


for _name in ("getitem", "eq", "ne", "lt", "le", "gt", "ge", "add", "radd", "rsub", "mul", "rmul"):
    _forward_operator(_name)


def same_document(offsets_q: Tensor, offsets_k: Tensor, batch: int, length: int) -> Tensor:
    """(B, 1, S, S), for offsets over all rows end to end."""
    rows = torch.arange(batch * length, device=offsets_q.device).view(batch, 1, length)
    of_query, of_key = (torch.searchsorted(x, rows, right=True) for x in (offsets_q, offsets_k))
    return of_query[..., None] == of_key[:, :, None]


def _describe_rows(mask: Mask, padding: Tensor | None) -> bool:
    """Sets the lengths and first rows. Returns False if there are none that give this mask."""
    batch, _, queries, keys = mask.shape
    left, right = mask.window
    banded = left is not None or right is not None
    known = not isinstance(mask.diagonal, Tensor)
    # From the top left, the diagonal does not depend on how many keys are used.
    from_start = not banded or (known and mask.diagonal == 0)
    end = mask.diagonal + queries if right == 0 else keys  # Of the keys that a query may see.
    if not from_start and (right != 0 or (known and not 0 <= end <= keys)):
        return False
    mask.align = "top_left" if from_start else "bottom_right"
    spare_keys = not from_start and not (known and end == keys)

    if padding is None:
        if spare_keys:
            mask.used_k = torch.zeros(batch, dtype=torch.int64, device=mask.device) + end
        return True

    columns = torch.arange(keys, device=mask.device)
    tokens = padding & (columns < end)
    used = tokens.sum(1)
    first = torch.where(tokens, columns, keys).amin(1)
    last = torch.where(tokens, columns + 1, 0).amax(1) if from_start else end
    irregular = ((last - first != used) & (used > 0)).any()
    padded = on_left = True
    if _readable(padding):
        flags = torch.stack([irregular, (used != end).any(), (first > 0).any()])
        has_holes, padded, on_left = flags.tolist()
        if has_holes:
            return False
    else:
        torch._assert_async(
            ~irregular,
            "instride: in a graph, the tokens of each row of attention_mask must be one run, "
            "which with a cache ends at the last query. Pass a 4-D mask",
        )
    if padded:
        mask.padding = padding
    if padded or spare_keys:
        mask.used_k = used
    if on_left:
        mask.rows = torch.arange(batch + 1, device=mask.device)
        mask.first_k = pad(first, (0, 1))
        mask.first_q = mask.rows * queries
        if banded and from_start:
            skipped = first.clamp(max=queries)
            mask.first_q, mask.used_q = mask.first_q + pad(skipped, (0, 1)), queries - skipped
    return True


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> Mask:
    if isinstance(attention_mask, Mask):  # With a static cache, `generate` has made it already.
        return attention_mask
    blank = (batch_size, 1, q_length, kv_length), dtype, torch.device(device)

    # A model's own functions come with use_vmap.
    pattern = None if use_vmap else recognise(mask_function)
    if pattern is not None and (pattern.documents is None or q_length == kv_length):
        mask = Mask(*blank)
        mask.window, mask.diagonal = (pattern.left, pattern.right), q_offset - kv_offset
        padding = None
        if attention_mask is not None:
            padding = attention_mask[:, kv_offset : kv_offset + kv_length].bool()
            padding = pad(padding, (0, kv_length - padding.shape[1])).expand(batch_size, -1)
        if _describe_rows(mask, padding):
            if pattern.documents is not None:
                mask.offsets = _offsets(pattern.documents[:, 1:] != pattern.documents[:, :-1])
            elif padding is None and pattern.right == 0 and mask.align == "top_left":
                mask.may_be_packed = q_length == kv_length and q_length > 1
            return mask

    mask = Mask(*blank)
    mask.explicit = sdpa_mask(
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,  # type: ignore[arg-type]
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        allow_is_causal_skip=False,
        use_vmap=use_vmap,
        device=device,
    )
    return mask
