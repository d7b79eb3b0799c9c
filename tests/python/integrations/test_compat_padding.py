"""`bert_padding`, and the used lengths that go with it."""

import pytest
import torch

from instride import compat
from instride.compat.bert_padding import (
    index_first_axis_residual,
    pad_input,
    unpad_input,
    unpad_input_for_concatenated_sequences,
)
from integrations.test_compat import one_sequence

ROWS = torch.arange(1.0, 9).view(2, 4, 1)


def listed(results):
    return [x.flatten().tolist() if isinstance(x, torch.Tensor) else x for x in results]


def test_unpadding_and_back():
    mask, x = torch.tensor([[0, 1, 1, 1], [1, 0, 1, 0]]), ROWS.clone().requires_grad_()
    results = unpad_input(x, mask)
    assert listed(results) == [[2, 3, 4, 5, 7], [1, 2, 3, 4, 6], [0, 3, 5], 3, [3, 2]]
    assert results[2].dtype == results[4].dtype == torch.int32
    back = pad_input(*results[:2], 2, 4)
    assert torch.equal(back, x * mask[..., None])
    assert torch.equal(torch.autograd.grad(back, x, ROWS)[0], back)
    with pytest.raises(ValueError, match=r"^attention_mask has shape \(2, 3\)"):
        unpad_input(x, mask[:, :3])


def test_unused_rows_keep_their_place():
    mask, unused = torch.tensor([[[1, 0, 0, 0], [1, 1, 0, 0]], [[0, 1, 1, 0], [0, 0, 0, 0]]]).bool()
    assert listed(unpad_input(ROWS, mask, unused))[1:] == [[0, 1, 2, 4, 5], [0, 3, 5], 3, [1, 2]]


def test_several_sequences_in_a_row():
    results = unpad_input_for_concatenated_sequences(
        ROWS, torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    )
    assert listed(results)[1:] == [[0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4]


def test_a_residual_has_both_gradients():
    x = torch.zeros(3, 1, requires_grad=True)
    sum(y.sum() for y in index_first_axis_residual(x, torch.tensor([2]))).backward()
    assert x.grad.flatten().tolist() == [1, 1, 2]


@pytest.mark.parametrize("is_paged", [False, True])
def test_used_lengths(is_paged):
    q, k, v = torch.randn(3, 16, 2, 8)
    offsets, used_q, used_k = map(torch.tensor, ([0, 8, 16], [8, 2], [3, 5]))
    options = {"causal": True, "seqused_q": used_q, "seqused_k": used_k}
    keys = (k, v, offsets, offsets)
    if is_paged:
        keys = (k.view(4, 4, 2, 8), v.view(4, 4, 2, 8), offsets, None)
        options["block_table"] = torch.arange(4).view(2, 2)
    out = compat.flash_attn_varlen_func(q, *keys, 8, 8, **options)
    torch.testing.assert_close(out[:8], one_sequence(q[:8], k[:3], v[:3], causal=True)[0])
    torch.testing.assert_close(out[8:10], one_sequence(q[8:10], k[8:13], v[8:13], causal=True)[0])
    assert not out[10:].any()
