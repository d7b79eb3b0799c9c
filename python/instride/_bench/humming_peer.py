"""Humming's kernels for quantised weights, which it repacks once, before the clock starts."""

import json
from functools import partial
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from .. import Quantized
from .timing import Call

NAME = "humming"
# Humming's words for each format.
_CONFIGS: dict[str, dict[str, Any]] = {
    "mxfp4": {"quant_method": "mxfp4"},
    "nvfp4": {
        "dtype": "float4e2m1",
        "scale_dtype": "float8e4m3",
        "group_size": 16,
        "scale_2_type": "tensor",
    },
    "fp8_block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "int4_awq": {"quant_method": "awq", "bits": 4, "group_size": 128},
}


def installed(device: str) -> list[str]:
    return [NAME] if device == "cuda" and find_spec(NAME) is not None else []


def serves(a: Tensor | Quantized, b: Tensor | Quantized) -> bool:
    return isinstance(a, Tensor) and isinstance(b, Quantized) and b.format in _CONFIGS


def call(a: Tensor, b: Quantized) -> Call:
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    k, n = b.shape
    layer = HummingLayer(n, k, dict(_CONFIGS[b.format]), torch_dtype=a.dtype).to(a.device)
    stored = b if b.format == "int4_awq" else b.T
    inverse = None if stored.tensor_scale is None else 1 / stored.tensor_scale
    buffers = [x for x in (stored.data, stored.scales, stored.zeros, inverse) if x is not None]
    for parameter, buffer in zip(layer.parameters(), buffers, strict=True):
        parameter.data = buffer.reshape(-1).view(parameter.dtype).view(parameter.shape).clone()
    layer.transform()
    # Left to itself, it compiles a kernel for every range of rows.
    ranges = get_heuristics_config(layer.humming_config)
    tuning = [entry for entry in ranges if entry[0] < len(a) <= entry[1]]
    return Call(partial(layer, a, tuning_config=json.dumps(tuning)))
