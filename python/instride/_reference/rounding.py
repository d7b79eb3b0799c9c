"""How far the roundings of a plain formula can move each element of its results.

A result with few elements is a small sample of the formula's error, so the formula can be nearly
exact by luck. Here it is evaluated in float64 several times, with a random error of the size of a
rounding after each operation. The spread of those results is what its error is without luck.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_TRIALS = 16
_SUMS = {"mm", "sum"}
_OTHERS = {"add", "mul", "index_add", "sigmoid", "sigmoid_backward", "gelu", "gelu_backward"}


def rounding_spread(
    formula: Callable[[], Mapping[str, Tensor]],
    exact: Mapping[str, Tensor],
    dtype: torch.dtype,
    sum_error: float = 0,
) -> dict[str, Tensor]:
    """Each element's root-mean-square error, if `formula` rounded to `dtype`.

    A GEMM also errs by up to `sum_error` times the root of the sum of its squared terms.
    """
    squares = {name: torch.zeros_like(x) for name, x in exact.items()}
    errors = _RandomErrors(dtype, sum_error, next(iter(exact.values())).device)
    for _ in range(_TRIALS):
        with errors:
            results = formula()
        for name, total in squares.items():
            total += (results[name] - exact[name]).square()
    return {name: (total / _TRIALS).sqrt() for name, total in squares.items()}


class _RandomErrors(TorchDispatchMode):
    """Sees the operations of autograd too."""

    def __init__(self, dtype: torch.dtype, sum_error: float, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.info, self.sum_error = torch.finfo(dtype), sum_error
        self.generator = torch.Generator(device).manual_seed(0)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__.rstrip("_")
        if name not in _SUMS | _OTHERS or not result.is_floating_point():
            return result
        binade = result.abs().clamp(min=self.info.tiny).log2().floor().exp2()
        last_place = (self.info.eps * binade).masked_fill(result == 0, 0)
        if name in _SUMS:  # A float32 sum errs by the size of its terms, even if they cancel.
            sizes = [x.abs() if isinstance(x, Tensor) else x for x in args]
            last_place += torch.finfo(torch.float32).eps * operator(*sizes, **(kwargs or {}))
        if name == "mm" and self.sum_error:
            last_place += 2 * self.sum_error * operator(*(x.square() for x in args)).sqrt()
        error = torch.empty_like(result).uniform_(-0.5, 0.5, generator=self.generator)
        return result.add_(error * last_place)
