"""Reads int4, int8, FP8 and NVFP4 as checkpoints store them, and refuses a wrong layout."""

import copy
import pickle

import pytest
import torch

from instride import Quantized, Unsupported, matmul
from instride._reference.formats import COLUMNS, ROWS
from support.checkpoints import STORED, StoredOperand
from support.formats import DTYPES, assert_same, each_engine


def words(*values):
    return torch.tensor(values).int()


def made(engine, kind, *shape, axis=ROWS):
    operand = StoredOperand(kind, axis)
    x = operand.turned(torch.randn(shape, generator=torch.Generator().manual_seed(0)))
    buffers = operand.encode(x, None, False, 0)
    return operand.wrap(engine, buffers, shape[-1], None), operand.values(buffers, None)


@each_engine
@pytest.mark.parametrize("kind", STORED)
@pytest.mark.parametrize("layout", ["compact", "strided-scales_strided", "stored_across"])
def test_every_value_has_the_bits_of_the_formula(engine, kind, layout):
    for shape, axis in [((136, 300), ROWS), ((3, 136, 256), ROWS), ((3, 8, 300), COLUMNS)]:
        q, values = made(engine, f"{kind}-{layout}", *shape, axis=axis)
        assert q.shape == values.shape and q.mT.shape == values.mT.shape
        for dtype in DTYPES:
            assert_same("out", q.dequantize(dtype, engine=engine.name).cpu(), values.to(dtype))
        assert_same("out", q.mT.dequantize(engine=engine.name).cpu(), values.mT)


# Each of these holds the value that its owner's own dequantiser gives.


def test_awq_has_the_even_columns_first():
    qweight, qzeros = words([0x76543210]), words([0x22221111])
    scales = torch.full((1, 8), 0.5).half()
    q = Quantized(qweight, scales, zeros=qzeros, format="int4_awq", axis=-2)
    assert q.dequantize().tolist() == [[-0.5, 1, 0, 1.5, 0.5, 2, 1, 2.5]]


@pytest.mark.parametrize(("format", "more"), [("int4_gptq", 1), ("int4", 0)])
def test_gptq_has_words_along_k_and_zeros_along_n(format, more):
    qweight, qzeros = words([0x76543210] * 8), words([0x01234567])
    q = Quantized(qweight, torch.ones(1, 8).half(), zeros=qzeros, format=format, axis=-2)
    assert q.dequantize().tolist() == [[k - (7 - n + more) for n in range(8)] for k in range(8)]


def test_compressed_tensors_is_offset_by_8():
    q = Quantized(words([0x7654F980]), torch.tensor([[2.0]]).bfloat16(), format="int4")
    assert q.dequantize().tolist() == [[-16, 0, 2, 14, -8, -6, -4, -2]]


@pytest.mark.parametrize(
    ("data", "scales", "spread"),
    [((4, 300), (), (1, 1)), ((4, 300), (1,), (1, 1)), ((4, 300), (4,), (4, 1)),
     ((2, 4, 300), (2,), (2, 1, 1)), ((2, 4, 300), (2, 4), (2, 4, 1)), ((2, 4, 9), (1, 1), (1,))],
)  # fmt: skip
def test_scales_of_a_lower_rank(data, scales, spread):
    data, scales = torch.randint(-128, 128, data, dtype=torch.int8), torch.rand(scales)
    q = Quantized(data, scales, format="int8")
    assert torch.equal(q.dequantize(), data * scales.view(spread))
    assert torch.equal(q.mT.dequantize(), q.dequantize().mT)


def gptq(k=256, n=16, groups=2):
    buffers = {"data": torch.zeros(k // 8, n).int(), "scales": torch.ones(groups, n).half()}
    return buffers | {"zeros": torch.zeros(groups, n // 8).int(), "format": "int4_gptq", "axis": -2}


def test_g_idx_must_be_in_order():
    in_order = torch.arange(256).int() // 128
    assert Quantized(**gptq(), g_idx=in_order).shape == (256, 16)
    assert Quantized(**gptq(groups=1), group_size=-1, g_idx=0 * in_order).shape == (256, 16)
    with pytest.raises(Unsupported, match=r"^g_idx is not sorted into groups of 128.*desc_act"):
        Quantized(**gptq(), g_idx=in_order.roll(1))
    with pytest.raises(ValueError, match=r"^g_idx has 255 entries"):
        Quantized(**gptq(), g_idx=in_order[1:])


BYTES = torch.zeros(16, 256, dtype=torch.uint8)
NVFP4 = {"data": BYTES.expand(3, -1, -1), "scales": BYTES[:, :32].expand(3, -1, -1)}


@pytest.mark.parametrize(
    ("error", "pattern", "arguments"),
    [
        (ValueError, r"^scales has shape \(2, 16\)", gptq() | {"format": "int4_awq"}),
        (ValueError, r"^scales has shape \(2, 16\)", gptq() | {"data": torch.zeros(256, 2).int()}),
        (ValueError, r"^scales has shape \(2, 16\)", gptq() | {"axis": -1}),
        (ValueError, r"^scales has shape \(16, 2\)", gptq() | {"scales": torch.ones(16, 2)}),
        (ValueError, r"^scales has shape \(3, 16\).*Give group_size", gptq(288, groups=3)),
        (ValueError, r"^scales has shape \(2, 16\)", gptq() | {"group_size": 64}),
        (ValueError, r"^scales has shape \(1, 16\)", gptq(groups=1) | {"group_size": 128}),
        (ValueError, r"^group_size is 16; .*multiple of 32", gptq(groups=16) | {"group_size": 16}),
        (ValueError, r"^zeros is missing; int4_gptq", gptq() | {"zeros": None}),
        (ValueError, r"^zeros has shape \(2, 16\)", gptq() | {"zeros": torch.zeros(2, 16).int()}),
        (TypeError, r"^zeros has dtype", gptq() | {"zeros": torch.zeros(2, 2).byte()}),
        (TypeError, r"^data has dtype uint8", gptq() | {"data": torch.zeros(128, 16).byte()}),
        (TypeError, r"^scales has dtype uint8", gptq() | {"scales": torch.ones(2, 16).byte()}),
        (ValueError, r"^zeros is given; int8 has none",
         {"data": BYTES, "scales": torch.ones(16), "zeros": words([0], [0]), "format": "int8"}),
        (ValueError, r"^scales has shape \(256,\)",
         {"data": BYTES, "scales": torch.ones(256), "format": "int8"}),
        (ValueError, r"^scales has shape \(16, 4\)",
         {"data": BYTES, "scales": torch.ones(16, 4), "format": "fp8"}),
        (ValueError, r"^group_size is 64; fp8 has blocks of 128",
         {"data": BYTES, "scales": torch.ones(16, 4), "format": "fp8", "group_size": 64}),
        (ValueError, r"^tensor_scale has shape \(2,\)",
         NVFP4 | {"format": "nvfp4", "tensor_scale": torch.ones(2)}),
        (ValueError, r"^tensor_scale has shape \(3, 4\)",
         NVFP4 | {"format": "nvfp4_modelopt", "tensor_scale": torch.ones(3, 4)}),
        (ValueError, r"^scales is missing; mxfp4 .* is gguf_mxfp4",
         {"data": BYTES[:, :34], "format": "MXFP4"}),
    ],
)  # fmt: skip
def test_a_buffer_in_the_wrong_layout_is_refused_by_name(error, pattern, arguments):
    with pytest.raises(error, match=pattern):
        Quantized(**arguments)


def test_copies_and_pickles_keep_zeros_and_the_group_size(cpu):
    q, values = made(cpu, "int4_awq-g96-compact", 16, 300)
    for other in (copy.deepcopy(q), pickle.loads(pickle.dumps(q)), q.to("cpu")):
        assert torch.equal(other.dequantize(), values)


def test_a_pickle_with_neither_member_still_reads(cpu):
    q, values = made(cpu, "nvfp4-per_matrix-compact", 16, 300)
    del q.zeros, q.group_size
    assert torch.equal(pickle.loads(pickle.dumps(q)).dequantize(), values)


@pytest.mark.parametrize("dynamic", [False, True])
def test_under_torch_compile(cpu, dynamic):
    def layer(x, w):
        return matmul(x, w.T), w.dequantize()

    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for kind in ["int4_awq-g96", "int4_awq-g64", "int8-line"]:
        x, (q, values) = torch.randn(3, 300), made(cpu, kind, 16, 300)
        assert all(map(torch.equal, compiled(x, q), (matmul(x, q.T), values)))


def test_under_jax_jit(cpu):
    jax = pytest.importorskip("jax")
    q, values = made(cpu, "int4_gptq-g96-float16", 16, 300)
    parts = {name: getattr(q, name).numpy() for name in ("data", "scales", "zeros")}
    w = Quantized(**parts, format=q.format, length=300, group_size=96).to(jax.devices("cpu")[0])
    x = torch.randn(3, 300)
    out, read = jax.jit(lambda x, w: (matmul(x, w.T), w.dequantize()))(x.numpy(), w)
    assert out.tolist() == matmul(x, q.T).tolist() and read.tolist() == values.tolist()
