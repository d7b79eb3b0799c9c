"""What `instride::append_to_cache` becomes when a compiler makes its graph functional.

Inductor mishandles an operator that writes views. Of two in one buffer it clones the second, and it
can lose or repeat a view's offset. So each cache gets a call of its own, which writes the tensor
that the graph took the view of, and takes the view again as it runs.
"""

from typing import Any

import torch
from torch import Tensor

from ..._operation import OPERATIONS, Values, reorder
from .direct import run_unrecorded
from .private import FunctionalTensorMode, traced_base_of

_APPEND = OPERATIONS["append_to_cache"]
_NAMES: tuple[str, ...] = "k_cache", "v_cache", "k", "v", "k_scale", "v_scale"
_NAMES += "seqlens_k", "page_table", "cu_seqlens_q", "seqlens_q", "slot_mapping"
_to_tensors = reorder(_NAMES, _APPEND.tensors)
_from_arguments = reorder((*_APPEND.tensors, *_APPEND.options, "made"), (*_NAMES, "engine"))


@torch.library.custom_op(
    "instride::append_to_view", mutates_args=("base",), tags=(torch.Tag.needs_exact_strides,)
)
def _append_to_view(
    base: Tensor,
    shape: list[int],
    strides: list[int],
    offset: int,
    is_v: bool,
    rows: Tensor,
    seqlens_k: Tensor | None,
    page_table: Tensor | None,
    cu_seqlens_q: Tensor | None,
    seqlens_q: Tensor | None,
    slot_mapping: Tensor | None,
    scale: Tensor | None,
    engine: str | None,
) -> None:
    cache = base.as_strided(shape, strides, base.storage_offset() + offset)
    # The other cache and its rows have a head size of 0.
    pairs = (cache, cache[..., :0]), (rows, rows[..., :0]), (scale, None)
    caches, new, scales = (pair[::-1] if is_v else pair for pair in pairs)
    batch = seqlens_k, page_table, cu_seqlens_q, seqlens_q, slot_mapping
    tensors = _to_tensors(*caches, *new, *scales, *batch)
    run_unrecorded(_APPEND, tensors, (engine,), ())


def _take_apart(mode: Any, _operator: Any, _types: Any, arguments: Values, _options: Any) -> None:
    k_cache, v_cache, k, v, k_scale, v_scale, *batch, engine = _from_arguments(*arguments)
    if any(x is None for x in (k_cache, v_cache, k, v)):
        raise TypeError("k, v, k_cache and v_cache must all be tensors, not None")
    with mode:
        for is_v, cache, rows, scale in (False, k_cache, k, k_scale), (True, v_cache, v, v_scale):
            base = traced_base_of(cache)
            offset = cache.storage_offset() - base.storage_offset()
            view = base, cache.shape, cache.stride(), offset
            _append_to_view(*view, is_v, rows, *batch, scale, engine)


def register(operator: Any) -> None:
    torch.library.register_torch_dispatch(operator, FunctionalTensorMode, _take_apart)
