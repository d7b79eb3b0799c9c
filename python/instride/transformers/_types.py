"""Element types of the tensors that go beside a call's operands."""

import torch
from torch import Tensor


def computed_in(operand: Tensor) -> torch.dtype:
    """The type that `operand` has once autocast has seen it."""
    device = operand.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else operand.dtype


def beside(operand: Tensor, x: Tensor | None) -> Tensor | None:
    """Biases, sinks and weights are read in float32 or in the operand's type."""
    if x is None or not x.is_floating_point() or x.dtype == computed_in(operand):
        return x
    return x.float()
