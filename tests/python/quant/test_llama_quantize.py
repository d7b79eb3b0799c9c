"""Files as llama.cpp's own quantiser makes them, in the mixes that people download."""

import shutil
import subprocess

import numpy as np
import pytest
import torch

import instride

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama-quantize")

# A row of 576 is no multiple of 256, so each mix also has the types that it falls back to.
WIDTH, HIDDEN, TOKENS = 576, 512, 32
MATRICES = {
    "token_embd": (TOKENS, WIDTH), "output": (TOKENS, WIDTH),
    "blk.0.attn_q": (WIDTH, WIDTH), "blk.0.attn_k": (64, WIDTH), "blk.0.attn_v": (64, WIDTH),
    "blk.0.attn_output": (WIDTH, WIDTH), "blk.0.ffn_gate": (HIDDEN, WIDTH),
    "blk.0.ffn_up": (HIDDEN, WIDTH), "blk.0.ffn_down": (WIDTH, HIDDEN),
}  # fmt: skip
MIXES = ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_K_S", "Q4_0", "Q3_K_M", "Q2_K", "IQ4_XS", "IQ4_NL",
         "IQ3_M", "IQ3_XXS", "IQ2_M", "IQ2_XXS", "IQ1_M", "TQ2_0"]  # fmt: skip


def finish(writer, tensors):
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a model of one layer, and the importance matrix that the smallest types need."""
    path, chance = tmp_path_factory.mktemp("llama"), np.random.default_rng(0)
    model = gguf.GGUFWriter(path / "model.gguf", "llama")
    model.add_block_count(1)
    model.add_context_length(64)
    model.add_embedding_length(WIDTH)
    model.add_feed_forward_length(HIDDEN)
    model.add_head_count(9)
    model.add_head_count_kv(1)
    model.add_layer_norm_rms_eps(1e-5)
    weights = {name: chance.standard_normal(shape, np.float32) for name, shape in MATRICES.items()}
    finish(model, {f"{name}.weight": values / 20 for name, values in weights.items()})

    importance = gguf.GGUFWriter(path / "importance.gguf", "imatrix")
    importance.add_array("imatrix.datasets", ["none"])
    importance.add_uint32("imatrix.chunk_count", 1)
    importance.add_uint32("imatrix.chunk_size", 1)
    ones = {
        f"{name}.weight.{part}": np.ones((1, count), np.float32)
        for name, (_, k) in MATRICES.items()
        for part, count in [("in_sum2", k), ("counts", 1)]
    }
    finish(importance, ones)
    return path


@pytest.mark.parametrize("mix", MIXES)
def test_every_matrix_of_a_mix_is_served(folder, any_layout_engine, mix):
    engine = any_layout_engine
    made = folder / f"{mix}.gguf"
    if not made.exists():
        command = ["llama-quantize", "--imatrix", "importance.gguf", "model.gguf", made, mix]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    tensors = gguf.GGUFReader(made).tensors
    assert len(tensors) == len(MATRICES)
    for tensor in (t for t in tensors if t.tensor_type != gguf.GGMLQuantizationType.F16):
        expected = torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type))
        w = instride.Quantized.from_gguf(tensor).to(engine.device)
        assert torch.equal(w.dequantize(engine=engine.name).cpu(), expected), tensor.name
        x = torch.randn(3, w.shape[1], generator=torch.Generator().manual_seed(0)).bfloat16()
        out = instride.matmul(x.to(engine.device), w.T, engine=engine.name).cpu().double()
        exact = x.double() @ expected.double().T
        plain = (x @ expected.bfloat16().T).double()
        assert (out - exact).abs().max() <= 2 * (plain - exact).abs().max(), tensor.name
