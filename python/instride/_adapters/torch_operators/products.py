"""The operators of the matrix products and the MLP."""

from typing import Any

from torch import Tensor

from ..._operation import Values
from .. import Holder
from ..parts import plain_of
from ..rules.products import Product
from ..torch_tensors import empty_like
from .operator import Operator


class _Product(Operator):
    rule: Product

    def stand_ins(self, inputs: Values) -> Values:
        def stand_in(x: Any) -> Any:
            if self.rule.operation.is_backward and isinstance(plain_of(x), Tensor):
                return plain_of(x)
            return x._held().new_empty(x.shape, dtype=self.rule.dtype(inputs))

        return tuple(stand_in(x) if isinstance(x, Holder) else x for x in inputs)


class _Matmul(_Product):
    schema = "float alpha, float beta, ScalarType? out_dtype, str? engine, str? precision"

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        a: Tensor = inputs[0]
        if inputs[2] is not None:
            return empty_like(inputs[2])
        return a.new_empty(self.shape(inputs), dtype=options[2])

    def shape(self, inputs: Values) -> tuple[int, ...]:
        return *inputs[0].shape[:1], *inputs[1].shape[-1:]


class _GroupedMatmul(_Matmul):
    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        return empty_like(inputs[3]) if slot else super().new_output(slot, inputs, options)

    def shape(self, inputs: Values) -> tuple[int, ...]:
        groups = inputs[-1].shape[:1] if inputs[1].dim() == 2 else ()
        return *groups, *super().shape(inputs)


class _Glu(_Product):
    schema = "str activation, SymInt? interleave, float? limit, str? engine, str? precision"

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        x: Tensor = inputs[0]
        halves = 1 if options[0] == "srelu" else 2
        return x.new_empty((*x.shape[:1], *[size // halves for size in inputs[1].shape[-1:]]))


class _GluBackward(_Product):
    schema = _Glu.schema

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        c: Tensor = inputs[-1]
        return c.new_empty(c.shape)


class _Mlp(_Product):
    schema = _Glu.schema

    def new_output(self, slot: int, inputs: Values, options: Values) -> Tensor:
        x: Tensor = inputs[0]
        return x.new_empty((*self.rows(inputs), *inputs[1].shape[-1:]) if slot else x.shape)

    def rows(self, inputs: Values) -> tuple[int, ...]:
        return tuple(inputs[0].shape[:1])


class _Moe(_Mlp):
    def rows(self, inputs: Values) -> tuple[int, ...]:
        return (inputs[-1].numel(),)


class _MlpBackward(_Product):
    schema = _Mlp.schema + ", bool accumulate"


OPERATORS = (
    _Matmul("matmul"),
    _GroupedMatmul("grouped_matmul"),
    _Glu("grouped_glu"),
    _GluBackward("grouped_glu_backward"),
    _Mlp("grouped_mlp"),
    _MlpBackward("grouped_mlp_backward"),
    _Moe("moe"),
    _MlpBackward("moe_backward"),
)
