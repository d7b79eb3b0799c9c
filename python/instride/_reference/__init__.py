"""The plain formulas in PyTorch, and the accuracy rule that judges results against them.

They cover the calls that `instride bench` makes. tests/python/support extends them to the rest.
"""

from .gemm import check_gemm, gemm_formula
from .sparse_checks import check_sparse, check_topk

__all__ = ["check_gemm", "check_sparse", "check_topk", "gemm_formula"]
