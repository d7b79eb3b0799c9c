"""FlashAttention's `bert_padding`: between a padded batch and its tokens end to end."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._arguments import check_shape

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows that `indices` names."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Those rows, and all of `input`."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows, which are 0 but for those that `indices` names."""
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the pads."""
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return torch.unflatten(rows, 0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Drops the pads of (B, S, ...). `unused_mask` marks those that keep their row.

    Returns:
        The rows, their places in the flattened batch, `cu_seqlens`, the most rows of a sequence,
        and each sequence's count of tokens.
    """
    kept = tokens = check_shape("attention_mask", attention_mask, *hidden_states.shape[:2]) != 0
    if unused_mask is not None:
        kept = tokens | (check_shape("unused_mask", unused_mask, *tokens.shape) != 0)
    return *_packed(hidden_states, kept, kept.sum(1)), tokens.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The first four of those, where each row of the mask lists its sequences' lengths, then 0s."""
    batch, width = hidden_states.shape[:2]
    lengths = check_shape("attention_mask_in_length", attention_mask_in_length, batch, width)
    kept = torch.arange(width, device=lengths.device) < lengths.sum(1, keepdim=True)
    return _packed(hidden_states, kept, lengths[lengths != 0])


def _packed(x: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    places, lengths = kept.flatten().nonzero()[:, 0], pad(lengths, (1, 0))
    offsets = lengths.cumsum(0, dtype=torch.int32)
    return index_first_axis(x.flatten(0, 1), places), places, offsets, int(lengths.max())
