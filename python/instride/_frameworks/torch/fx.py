"""The adapter for `torch.fx.symbolic_trace`, whose proxies have no shapes or types.

A call becomes one node, which makes the call when the graph runs.
"""

import operator
from typing import Any, NoReturn

from torch.fx import Proxy
from torch.fx.node import has_side_effect

from ..._adapter import Holder, adapter_for
from ..._errors import Unsupported
from ..._operation import OPERATIONS, Operation, Values

IMMUTABLE = False


@has_side_effect  # It may write a given output.
def call(name: str, tensors: Values, options: Values) -> Values:
    operation = OPERATIONS[name]
    adapter = adapter_for(tensors[len(operation.outputs)], operation.inputs[0])
    return adapter.run(operation, tuple(tensors), tuple(options))


def run(operation: Operation, tensors: Values, options: Values) -> Values:
    if any(isinstance(x, Holder) for x in tensors):
        _refuse()
    tracer = next(x for x in tensors if isinstance(x, Proxy)).tracer
    outputs = tracer.create_proxy("call_function", call, (operation.name, tensors, options), {})
    return tuple(operator.getitem(outputs, slot) for slot in range(len(operation.outputs)))


def _refuse(*_arguments: Any) -> NoReturn:
    raise Unsupported(
        "torch.fx.symbolic_trace knows no shapes, which this call needs; use torch.export, or keep "
        "the tracer out of the calling function with torch.fx.wrap"
    )


explain = is_tracing = watch = dtype_or_float32 = strides = empty_bytes = as_bytes = ask = _refuse
