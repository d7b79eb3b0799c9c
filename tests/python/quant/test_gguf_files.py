"""`Quantized.from_gguf` on files that the gguf package writes, and `to`."""

import numpy as np
import pytest
import torch

import instride
from instride import Quantized
from instride._reference.gguf import BLOCKS, random_lines, type_name
from support.precision import gguf_values

gguf = pytest.importorskip("gguf")


def write(path, tensors, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    for format, data in tensors.items():
        writer.add_tensor(format, data, raw_dtype=gguf.GGMLQuantizationType[type_name(format)])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def lines(format, *shape):
    return random_lines(format, torch.ones(shape), 512, torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def tensors(tmp_path_factory):
    stacks = {format: lines(format, 2, 5).numpy() for format in BLOCKS}
    plain = {"f32": np.ones((2, 3), np.float32)}
    return write(tmp_path_factory.mktemp("gguf") / "model.gguf", stacks | plain)


def test_every_block_type_that_the_package_decodes_is_served():
    def decodes(kind):
        elements, size = gguf.GGML_QUANT_SIZES[kind]
        try:
            return elements > 1 and gguf.dequantize(np.zeros((1, size), np.uint8), kind).size > 0
        except NotImplementedError:
            return False

    known = {kind.name for kind in gguf.GGMLQuantizationType if decodes(kind)}
    assert known == {type_name(format) for format in BLOCKS}


@pytest.mark.parametrize("format", BLOCKS)
def test_a_tensor_is_read_where_it_lies_and_moves_to_pytorch(tensors, engine, format):
    q, expected = Quantized.from_gguf(tensors[format]), gguf_values(lines(format, 2, 5), format)
    assert (q.format, q.shape) == (format, (2, 5, 512))
    assert np.shares_memory(q.data, tensors[format].data)
    assert np.array_equal(q.dequantize(), expected)
    moved = q.mT.to(engine.device)
    assert moved.data.stride() == q.mT.data.strides and moved.dtype == torch.float32
    assert torch.equal(moved.dequantize(engine=engine.name).cpu(), expected.mT)
    assert torch.equal(moved.to("cpu").dequantize(), expected.mT)


@pytest.mark.parametrize("name", ["jax", "paddle"])
def test_a_tensor_moves_to_other_frameworks(tensors, name):
    framework, q = pytest.importorskip(name), Quantized.from_gguf(tensors["q4_k"]).mT
    device = framework.devices("cpu")[0] if name == "jax" else framework.CPUPlace()
    values = q.to(device).to(device).dequantize()
    assert type(values).__module__.startswith(name) and np.array_equal(values, q.dequantize())


def test_bad_tensors_and_devices(tensors, tmp_path):
    with pytest.raises(instride.Unsupported, match=r"'f32' has GGUF's type F32; .*IQ1_M"):
        Quantized.from_gguf(tensors["f32"])
    with pytest.raises(TypeError, match=r"^tensor must be a gguf.ReaderTensor, not memmap"):
        Quantized.from_gguf(tensors["q4_0"].data)
    swapped = write(
        tmp_path / "big.gguf", {"q8_0": lines("q8_0", 2).numpy()}, endianess=gguf.GGUFEndian.BIG
    )
    with pytest.raises(instride.Unsupported, match="big-endian"):
        Quantized.from_gguf(swapped["q8_0"])
    with pytest.raises(TypeError, match=r"^device must be .*, not int"):
        Quantized.from_gguf(tensors["q4_0"]).to(0)
