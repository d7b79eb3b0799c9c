"""The plain formulas in PyTorch, and the accuracy rule that judges results against them."""

from .checks import check_attention, check_gradients
from .dropout import keep_mask
from .formulas import attention, attention_backward
from .products import check_product, product
from .sparse_checks import check_sparse, check_topk

__all__ = [
    "attention",
    "attention_backward",
    "check_attention",
    "check_gradients",
    "check_product",
    "check_sparse",
    "check_topk",
    "keep_mask",
    "product",
]
