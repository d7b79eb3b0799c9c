"""What PyTorch needs to know of each operation, in one module a family."""

from . import attention, cache, products, quant, sparse
from .rule import Rule

RULES: dict[str, Rule] = {
    rule.operation.name: rule
    for rule in (*attention.RULES, *cache.RULES, *products.RULES, *quant.RULES, *sparse.RULES)
}
