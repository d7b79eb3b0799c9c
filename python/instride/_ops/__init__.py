"""One module a family, with its public functions and their gradient rules.

Names, order, defaults and the shapes of outputs come from the table in src/bindings/calls/.
"""

from .._operation import OPERATIONS
from . import attention, cache, gemm, quant, sparse
from .rule import Rule
from .tensors import Tensors


def make_rules(tensors: Tensors) -> dict[str, Rule]:
    """One framework's rules, by the operation's name."""
    kinds = attention.RULES | cache.RULES | gemm.RULES | quant.RULES | sparse.RULES
    return {name: kinds.get(name, Rule)(each, tensors) for name, each in OPERATIONS.items()}
