"""Each operation as an operator: its schema and its new outputs, in one module a family."""

from . import attention, cache, products, quant, sparse
from .operator import Operator

OPERATORS: dict[str, Operator] = {
    each.rule.operation.name: each
    for family in (attention, cache, products, quant, sparse)
    for each in family.OPERATORS
}
