"""Small checkpoints of whole models, in the tensors that each quantisation tool writes.

A writer takes a weight (N, K), and returns its tensors by name, the values that they stand for, and
the checkpoint's `quantization_config`.
"""

import functools
import json
import re
import types

import pytest
import torch
from safetensors.torch import load_file, save_file

from instride._reference.checkpoints import AS_AWQ, IN_ORDER, to_words


def int4(weight, method, size=64, desc_act=False, **settings):
    lines, length = weight.shape
    groups = torch.arange(length) // size
    groups = groups[torch.randperm(length)] if desc_act else groups
    quants, zeros = (
        torch.randint(16, (length, lines)),
        torch.randint(7, 10, (-(-length // size), lines)),
    )
    scales = (weight.std() / 4 * (0.5 + torch.rand(zeros.shape))).half()
    if method == "awq":
        tensors = {"qweight": to_words(quants, 1, AS_AWQ), "qzeros": to_words(zeros, 1, AS_AWQ)}
    else:
        stored = zeros if settings.get("checkpoint_format") == "gptq_v2" else zeros - 1
        tensors = {
            "qweight": to_words(quants, 0, IN_ORDER),
            "qzeros": to_words(stored, 1, IN_ORDER),
            "g_idx": groups.int(),
        }
    config = {"quant_method": method, "bits": 4, "group_size": size, **settings}
    return (
        {**tensors, "scales": scales},
        ((quants - zeros[groups]) * scales[groups].float()).T,
        config,
    )


def block_fp8(weight):
    """By transformers' own quantiser."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = FineGrainedFP8Config()
    quantizer = Fp8Quantize(types.SimpleNamespace(quantization_config=config))
    made = quantizer.convert({"x.weight": [weight]})
    data, scales = made["x.weight"], made["x.weight_scale_inv"]
    values = data.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return {"weight": data, "weight_scale_inv": scales}, values, config


def compressed_tensors(weight, preset):
    """By that library's own compressor."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors.base import compress_module, decompress_module
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = library.quantization.preset_name_to_scheme(preset, ["Linear"])
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=torch.bfloat16)
    layer.requires_grad_(False).weight.copy_(weight)
    library.quantization.initialize_module_for_quantization(layer, scheme)
    rows, columns = (*layer.weight_scale.shape, 1)[:2]
    blocks = layer.weight.view(rows, weight.shape[0] // rows, columns, -1)
    overall = getattr(layer, "weight_global_scale", None)
    if overall is not None:
        overall.copy_(generate_gparam(weight.min(), weight.max()))
    found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, overall)
    for parameter, x in zip((layer.weight_scale, layer.weight_zero_point), found, strict=True):
        parameter.copy_(x.view_as(parameter))
    compress_module(layer)
    tensors = {name: x.clone() for name, x in layer.state_dict().items()}
    decompress_module(layer)
    groups = {"group_0": json.loads(scheme.model_dump_json())}
    return tensors, layer.weight, {"quant_method": "compressed-tensors", "config_groups": groups}


def modelopt_nvfp4(weight):
    """Its tensor scale multiplies, where that of compressed-tensors divides."""
    tensors, values, _ = compressed_tensors(weight, "NVFP4A16")
    renamed = {"weight": tensors["weight_packed"], "weight_scale": tensors["weight_scale"]}
    renamed.update(weight_scale_2=1 / tensors["weight_global_scale"][0], input_scale=torch.ones(()))
    return renamed, values, {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def gpt_oss_mxfp4(weights):
    """Of all experts, (E, K, N). The values are those of transformers' own dequantiser."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, length, lines = weights.shape
    blocks = torch.randint(256, (experts, lines, length // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales).cpu()
    return {"blocks": blocks, "scales": scales}, values, {"quant_method": "mxfp4"}


PRESETS = ("W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4")
WRITERS = {
    "awq": functools.partial(int4, method="awq", version="GEMM"),
    "gptq": functools.partial(int4, method="gptq"),
    "gptq_v2": functools.partial(int4, method="gptq", checkpoint_format="gptq_v2"),
    "ragged groups": functools.partial(int4, method="gptq", size=160),
    "fp8": block_fp8,
    "modelopt": modelopt_nvfp4,
    **{
        preset: functools.partial(compressed_tensors, preset=preset)
        for preset in (*PRESETS, "MXFP4A16", "MXFP8A16")
    },
}


def write(folder, model, writer, chosen=r"(_proj|w[123])\.weight$", edit=None):
    """Saves the model in `folder / "quantised"`, and its dequantised twin in `folder / "plain"`."""
    torch.manual_seed(0)
    model.save_pretrained(folder / "plain")
    plain, stored = load_file(folder / "plain/model.safetensors"), {}
    for key, weight in plain.items():
        if not re.search(chosen, key):
            stored[key] = weight
            continue
        tensors, values, settings = writer(weight.float())
        prefix = key.removesuffix("weight") if key.endswith(".weight") else f"{key}_"
        stored.update({prefix + name: x.contiguous() for name, x in tensors.items()})
        plain[key] = values.float().contiguous()
    config = json.loads((folder / "plain/config.json").read_text())
    config["quantization_config"] = settings
    if edit is not None:
        edit(stored, settings)
    (folder / "quantised").mkdir()
    (folder / "quantised/config.json").write_text(json.dumps(config))
    save_file(stored, folder / "quantised/model.safetensors", {"format": "pt"})
    save_file({k: x.clone() for k, x in plain.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "plain/model.safetensors")
    return folder / "quantised"
