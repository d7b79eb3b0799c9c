"""PyTorch's GEMMs, and the MLP made of them."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, silu

from .._frameworks.torch.private import allowing_graphs
from .gemm_inputs import Inputs, Shape
from .timing import Call

# On the CPU the activation's share of the time is small, and compiling it needs a C++ compiler.
_COMPILES_ON = ("cuda",)
_MOST_GRAPHS = 64  # Past its own limit of 8 shapes, torch.compile would stop compiling.


def installed(device: str) -> list[str]:
    return ["pytorch"] if device == "cpu" else ["cublas", "grouped_mm"]


def name_for(shape: Shape, device: str) -> str | None:
    if shape.function == "moe":
        return None
    return installed(device)[0 if shape.function == "matmul" else -1]


def call(x: Inputs, any_shape: bool = False) -> Call:
    """With `any_shape` the activation is compiled once for all shapes, and may be slower."""
    if x.shape.function == "matmul":
        return Call(partial(torch.matmul, x.x, *x.weights))
    if x.shape.function == "grouped_matmul":
        return Call(partial(grouped_mm, x.x, *x.weights, offs=x.groups))
    if x.x.device.type not in _COMPILES_ON:
        return Call(partial(_mlp, _swiglu, x))
    run = partial(_mlp, _compiled_swiglu(any_shape), x)
    return Call(run, partial(allowing_graphs, _MOST_GRAPHS))


def _mlp(activation: Callable[[Tensor, Tensor], Tensor], x: Inputs) -> Tensor:
    w1, w2 = x.weights
    c = grouped_mm(x.x, w1, offs=x.groups)
    return grouped_mm(activation(c, x.probs), w2, offs=x.groups)


def _swiglu(c: Tensor, probs: Tensor) -> Tensor:
    gate, up = c.chunk(2, dim=1)
    return (silu(gate) * up * probs[:, None]).to(c.dtype)


@cache
def _compiled_swiglu(dynamic: bool) -> Callable[[Tensor, Tensor], Tensor]:
    # A pool of compiler processes would start while host times are being taken.
    return torch.compile(_swiglu, fullgraph=True, dynamic=dynamic, options={"compile_threads": 1})
