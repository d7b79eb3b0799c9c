"""Calls of PyTorch's operators, without the public functions."""

from instride._frameworks.torch.arguments import to_arguments
from instride._frameworks.torch.tensors import RULES


def operator_arguments(operation, tensors, options, wanted=()):
    return to_arguments(RULES[operation.name], tensors, options, wanted)
