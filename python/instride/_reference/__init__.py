"""The plain formulas in PyTorch, and the accuracy rule that judges results against them."""

from .checks import check_attention, check_gradients
from .dropout import keep_mask
from .formulas import attention, attention_backward
from .gemm import check_gemm, gemm_formula
from .sparse_checks import check_sparse, check_topk

__all__ = [
    "attention",
    "attention_backward",
    "check_attention",
    "check_gemm",
    "check_gradients",
    "check_sparse",
    "check_topk",
    "gemm_formula",
    "keep_mask",
]
