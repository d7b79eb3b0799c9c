"""What differentiating and casting each operation takes, in any framework. One module a family."""

from . import attention, cache, products, quant, sparse
from .rule import Flags, Rule, Run, replaced
from .tensors import Tensors

__all__ = ["Flags", "Rule", "Run", "Tensors", "make_rules", "replaced"]


def make_rules(tensors: Tensors) -> dict[str, Rule]:
    """One framework's rules, by the operation's name."""
    kinds = attention.RULES | cache.RULES | products.RULES | quant.RULES | sparse.RULES
    return {name: kind(name, tensors) for name, kind in kinds.items()}
