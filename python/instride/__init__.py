"""Transformer kernels that take tensors as they are: no copy, no host round trip, no compiling."""

from . import _core, _frameworks
from ._errors import LayoutWarning, Unsupported
from ._explain import Explanation, explain
from ._ops.attention import attention, attention_backward
from ._ops.cache import append_to_cache, merge_attention, merge_attention_backward
from ._ops.gemm import (
    grouped_glu,
    grouped_glu_backward,
    grouped_matmul,
    grouped_mlp,
    grouped_mlp_backward,
    matmul,
    moe,
    moe_backward,
    preferred_row_stride,
)
from ._ops.quant import Quantized, quantize
from ._ops.sparse import (
    indexer_loss,
    indexer_loss_backward,
    indexer_scores,
    indexer_scores_backward,
    indexer_topk,
    sparse_attention,
    sparse_attention_backward,
    topk,
)
from ._ops.weight import QuantizedWeight, quantize_weight

__version__: str = _core.build_info()["version"]

_frameworks.register()

__all__ = [
    "Explanation",
    "LayoutWarning",
    "Quantized",
    "QuantizedWeight",
    "Unsupported",
    "__version__",
    "append_to_cache",
    "attention",
    "attention_backward",
    "explain",
    "grouped_glu",
    "grouped_glu_backward",
    "grouped_matmul",
    "grouped_mlp",
    "grouped_mlp_backward",
    "indexer_loss",
    "indexer_loss_backward",
    "indexer_scores",
    "indexer_scores_backward",
    "indexer_topk",
    "matmul",
    "merge_attention",
    "merge_attention_backward",
    "moe",
    "moe_backward",
    "preferred_row_stride",
    "quantize",
    "quantize_weight",
    "sparse_attention",
    "sparse_attention_backward",
    "topk",
]
