"""`scaled_dot_product_attention`, against PyTorch's own."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from instride import Unsupported
from instride.compat import scaled_dot_product_attention as sdpa
from integrations.test_compat import (
    assert_accurate,
    assert_step_is_accurate,
    compiled,
    on_each_device,
    on_gpu,
    step,
)
from support.harness import INF, Operators, same_bits

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:dynamo_pgo")

L, S, E = 19, 27, 32


def theirs(*tensors, **options):
    """PyTorch's plain formula, evaluated in the input type."""
    widens = not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(*tensors, **options)
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(not widens)


def qkv(e, q=(2, 4), k=None, v=None, rows=L, keys=S, **options):
    """The arguments are the leading axes."""
    k = q if k is None else k
    shapes = (*q, rows, E), (*k, keys, E), (*(k if v is None else v), keys, 48)
    return [e.randn(*shape, **options) for shape in shapes]


def check(*tensors, keep=None, **options):
    ours, formula = partial(sdpa, **options), partial(theirs, **options)
    if keep is not None:
        ours, formula = partial(ours, attn_mask=keep), partial(formula, attn_mask=keep.cpu())
    assert_step_is_accurate(ours, formula, *tensors)


SHAPES = [
    [()],
    [(3,)],
    [(3,), ()],
    [(1,), (3,)],
    [(2, 4)],
    [(2, 4), (2, 1)],
    [(2, 1), (2, 4)],
    [(2, 4), (1, 4), (2, 1)],
    [(1, 4), (4,), (2, 4)],
    [(), (2, 4)],
    [(2, 3, 4)],
    [(2, 1, 4), (3, 1)],
    [(2, 1, 2, 2), (1, 3, 2, 2), (2,)],
    [(0, 4)],
]
GROUPED = [
    [(4,), (2,)],
    [(2, 6), (2, 2)],
    [(2, 6), (1, 3), (2, 1)],
    [(2, 6), (2, 2), (2, 3)],
    [(2, 8), (2, 2), (2, 4)],
    [(2, 3, 4), (3, 2)],
]


@on_each_device
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_batch_axes_broadcast(engine, shapes):
    check(*qkv(engine, *shapes), is_causal=True)


@on_each_device
@pytest.mark.parametrize("shapes", GROUPED, ids=str)
def test_grouped_heads(engine, shapes):
    check(*qkv(engine, *shapes), enable_gqa=True, scale=0.3)


@on_each_device
@pytest.mark.parametrize(("rows", "keys"), [(1, 9), (150, 70), (0, 9), (9, 0)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_lengths(engine, rows, keys, is_causal):
    tensors = qkv(engine, rows=rows, keys=keys, dtype=torch.float16)
    if (rows, is_causal) == (1, True):  # The one row sees the first key alone.
        assert torch.equal(sdpa(*tensors, is_causal=True), tensors[2][:, :, :1])
    else:
        check(*tensors, is_causal=is_causal)


MASKS = [
    ((), (L, S)),
    ((3,), (S,)),
    ((3,), (3, 1, S)),
    ((2, 4), (L, S)),
    ((2, 4), (4, L, S)),
    ((2, 4), (2, 1, 1, S)),
    ((2, 4), (2, 4, L, S)),
    ((2, 3, 2), (2, L, S)),
    ((2, 3, 2), (2, 1, 1, L, S)),
    ((2, 3, 2), (3, 2, 1, S)),
]


@on_each_device
@pytest.mark.parametrize(("leading", "shape"), MASKS, ids=str)
def test_masks(engine, leading, shape):
    """Where the mask has rows, the third hides every key."""
    tensors, keep = qkv(engine, leading), engine.keep_mask(*shape)
    if shape[-2:] == (L, S):
        keep[..., 2, :] = False
        assert not sdpa(*tensors, keep)[..., 2, :].any()
    check(*tensors, keep=keep)
    check(*tensors, engine.randn(*shape).masked_fill(~keep, -INF))


@on_each_device
def test_a_mask_of_the_lowest_float_weighs_a_hidden_row_evenly(engine):
    tensors, keep = qkv(engine), engine.keep_mask(L, S)
    keep[2] = False
    tensors.append((~keep).bfloat16() * torch.finfo(torch.bfloat16).min)
    exact, plain = (
        theirs(*(x.cpu().to(t) for x in tensors)) for t in (torch.double, torch.bfloat16)
    )
    assert_accurate([sdpa(*tensors)], [exact], [plain])


@on_each_device
def test_a_mask_and_is_causal_both_apply(engine):
    keep = engine.keep_mask(L, S)
    ours = partial(sdpa, attn_mask=keep, is_causal=True)
    assert_step_is_accurate(ours, partial(theirs, attn_mask=keep.tril().cpu()), *qkv(engine))


@on_each_device
@pytest.mark.parametrize(
    ("make", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, S - L)]
)
def test_causal_bias(engine, make, diagonal):
    formula = partial(theirs, attn_mask=torch.ones(L, S, dtype=torch.bool).tril(diagonal))
    for function in sdpa, compiled(sdpa, "aot_eager"):
        assert_step_is_accurate(partial(function, attn_mask=make(L, S)), formula, *qkv(engine))


@on_each_device
def test_dropout(engine):
    """With the identity for values, the result shows the weights."""
    q, k, _ = qkv(engine, rows=64, keys=64)
    v = torch.eye(64).to(q).expand(2, 4, 64, 64).contiguous()
    ours = partial(sdpa, dropout_p=0.25)
    kept = step(ours, q, k, v)[0][0].cpu() != 0
    assert abs(kept.float().mean() - 0.75) < 0.01

    def formula(q, k, v):
        return ((q @ k.mT * E**-0.5).softmax(-1) * kept / 0.75) @ v

    assert_step_is_accurate(ours, formula, q, k, v)
    check(q, k, v, dropout_p=1.0)


@on_each_device
@pytest.mark.parametrize("leading", [(2,), (2, 3)], ids=str)
def test_the_usual_layer_copies_nothing(engine, leading):
    fused = engine.randn(*leading, L, 8, E)
    q, k, v = fused.transpose(-2, -3).split([4, 2, 2], -3)
    with Operators() as operators:
        out = sdpa(q, k, v, is_causal=True, enable_gqa=True)
    views = {"transpose", "unsqueeze", "expand", "view", "_unsafe_view", "_reshape_alias"}
    assert {name for name, _ in operators.seen} <= {"empty", "new_empty", *views}
    assert out.transpose(-2, -3).is_contiguous()
    assert sdpa(*qkv(engine, (3,))).is_contiguous()


@on_each_device
def test_autocast(engine):
    tensors = [*qkv(engine, dtype=torch.float32), engine.randn(L, S, dtype=torch.float32)]
    with torch.autocast(engine.device.type, torch.bfloat16):
        out, expected = sdpa(*tensors), F.scaled_dot_product_attention(*tensors)
    assert out.dtype == expected.dtype
    assert same_bits(out, sdpa(*(x.bfloat16() for x in tensors[:3]), tensors[3]))


@on_each_device
@pytest.mark.parametrize(
    ("shapes", "backend"),
    [([(2, 4), (2, 2)], "inductor"), ([(2, 3, 4), (3, 2)], "aot_eager"), ([(3,), ()], "aot_eager")],
    ids=str,
)
def test_compiles_once(engine, shapes, backend):
    def function(*tensors):
        return sdpa(*tensors, enable_gqa=len(shapes[1]) > 0)

    graph = compiled(function, backend, dynamic=True)
    for index, (rows, keys) in enumerate([(L, S), (40, 9)]):
        tensors = *qkv(engine, *shapes, rows=rows, keys=keys), engine.randn(rows, keys)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_step_is_accurate(graph, partial(theirs, enable_gqa=len(shapes[1]) > 0), *tensors)


@on_gpu
def test_float32_on_a_gpu_is_unsupported(engine):
    with pytest.raises(Unsupported, match=r"query .*float32"):
        sdpa(*qkv(engine, dtype=torch.float32))


def test_float32_on_the_cpu_is_served(cpu):
    tensors = qkv(cpu, dtype=torch.float32)
    torch.testing.assert_close(sdpa(*tensors), F.scaled_dot_product_attention(*tensors))


def nested(x):
    return torch.nested.nested_tensor_from_jagged(x[0, 0], torch.tensor([0, 5, L]))


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (Unsupported, "query has dtype float64", lambda q, k, v: sdpa(q.double(), k, v)),
        (Unsupported, "query is nested", lambda q, k, v: sdpa(nested(q), k, v)),
        (Unsupported, "value has head size 0", lambda q, k, v: sdpa(q, k, v[..., :0])),
        (TypeError, "key must be", lambda q, k, v: sdpa(q, None, v)),
        (TypeError, "value has dtype", lambda q, k, v: sdpa(q, k, v.half())),
        (ValueError, "query has shape", lambda q, k, v: sdpa(q[0, 0, 0], k, v)),
        (ValueError, "key has head size 8", lambda q, k, v: sdpa(q, k[..., :8], v)),
        (ValueError, "value has 5 rows", lambda q, k, v: sdpa(q, k, v[:, :, :5])),
        (ValueError, "enable_gqa", lambda q, k, v: sdpa(q, k[:, :2], v[:, :2])),
        (ValueError, "heads", lambda q, k, v: sdpa(q, k[:, :3], v[:, :3], enable_gqa=True)),
        (ValueError, "value has 3 heads", lambda q, k, v: sdpa(q, k, v[:, :3], enable_gqa=True)),
        (ValueError, "dropout_p", lambda *x: sdpa(*x, dropout_p=1.5)),
        (TypeError, "is_causal", lambda *x: sdpa(*x, is_causal=None)),
        (TypeError, "attn_mask", lambda *x: sdpa(*x, torch.ones(L, S).long())),
        (ValueError, "attn_mask", lambda *x: sdpa(*x, torch.ones(S, L))),
        (ValueError, "attn_mask has rank 5", lambda *x: sdpa(*x, torch.ones(1, 1, 1, L, S))),
        (ValueError, "attn_mask", lambda q, k, v: sdpa(q[0], k[0], v[0], torch.ones(3, L, S))),
        (ValueError, "attn_mask", lambda *x: sdpa(*x, causal_lower_right(L, S + 1))),
        (ValueError, "is_causal", lambda *x: sdpa(*x, causal_upper_left(L, S), is_causal=True)),
    ],
)
def test_a_bad_argument_is_named(cpu, error, message, call):
    with pytest.raises(error, match=message):
        call(*qkv(cpu))
