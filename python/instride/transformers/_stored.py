"""Reads one layer's tensors, under the names that quantisation tools give them, as a matrix."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .. import Quantized, Unsupported

METHODS = ("awq", "compressed-tensors", "fbgemm_fp8", "fp8", "gptq", "modelopt", "mxfp4", "mxfp8")

_NAMES = {
    "data": ("weight", "weight_packed", "qweight", "blocks"),
    "scales": ("weight_scale", "weight_scale_inv", "scale_inv", "scales", "scale"),
    "zeros": ("weight_zero_point", "qzeros"),
    "tensor_scale": ("weight_global_scale", "weight_scale_2"),
    "g_idx": ("g_idx", "weight_g_idx"),
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names}
# Activations stay in 16 bits, so their scales are not needed.
_UNREAD = (
    *("weight_shape", "activation_scale", "input_scale", "input_global_scale"),
    *("input_zero_point", "output_scale", "k_scale", "v_scale"),
)

# Settings that no tensor's shape is sure to show, and the values that are served.
_SETTINGS = {
    "bits": (4,),
    "num_bits": (4, 8),
    "weight_block_size": ([128, 128], [1, 128], [1, 32]),
    "block_structure": ([128, 128],),
    "checkpoint_format": ("gptq", "gptq_v2", "gemm"),
    "transform_config": (),
}


def _settings(config: Any) -> Iterator[tuple[str, Any]]:
    """Those of the weights, at any depth."""
    for name, value in config.items() if isinstance(config, Mapping) else ():
        if not name.endswith(("activations", "kv_cache_scheme")):
            yield name, value
            yield from _settings(value)


def check_config(config: Mapping[str, Any]) -> None:
    def refuse(name: str, value: object, served: object) -> None:
        raise Unsupported(f"the checkpoint's {name} is {value!r}; instride serves {served}")

    method = config.get("quant_method", "modelopt")
    if method not in METHODS:
        refuse("quant_method", method, ", ".join(METHODS))
    if method == "awq" and (config.get("version") or "gemm").lower() != "gemm":
        refuse("version", config["version"], "AWQ's gemm")
    for name, value in _settings(config):
        if value and name in _SETTINGS and value not in _SETTINGS[name]:
            refuse(name, value, " and ".join(map(str, _SETTINGS[name])) or "none")


def is_quantized(tensors: Mapping[str, Tensor]) -> bool:
    return any(
        name in _NAMES["data"] and (x.dtype == torch.int32 or x.element_size() == 1)
        for name, x in tensors.items()
    )


def has_only_scales(tensors: Mapping[str, Tensor]) -> bool:
    """As an activation that AWQ has scaled, or a weight in a sparse format."""
    return tensors.keys().isdisjoint(_NAMES["data"]) and bool(
        {"scales", "weight_scale"} & {*tensors}
    )


class Stored:
    """A weight of `lines` outputs and `length` inputs, or a stack of them, in its tensors' memory.

    Attributes:
        buffers: By `Quantized`'s names, each with the lines on its second axis from the end.
        form: `Quantized`'s other arguments.
        order: The inputs in the order of their groups, where GPTQ's `desc_act` has scattered those.
        is_offset: Whether each byte of data is 128 more than its int8.
    """

    def __init__(
        self, tensors: Mapping[str, Tensor], lines: int, length: int, config: Mapping[str, Any]
    ) -> None:
        if unknown := tensors.keys() - {*_ROLES, *_UNREAD, "bias"}:
            raise Unsupported(f"its tensor {min(unknown)} belongs to no format that is served")
        buffers: dict[str, Any] = {_ROLES[name]: x for name, x in tensors.items() if name in _ROLES}
        if "scales" not in buffers:
            raise ValueError("it has no scales")
        groups = buffers.pop("g_idx", None)
        self.buffers, self.is_offset = buffers, False
        self.form: dict[str, Any] = {"length": length}
        data = buffers["data"]
        if "qweight" in tensors:
            self._as_awq_or_gptq(config)
        elif data.dtype == torch.int32 and data.shape[-1] > math.ceil(length / 8):
            buffers["data"], self.is_offset = data.view(torch.int8)[..., :length], True
            self._as_8_bits(lines, length)
        elif data.dtype == torch.int32:
            self.form["format"] = "int4"
        elif "blocks" in tensors or (not data.is_floating_point() and data.shape[-1] < length):
            self._as_4_bit_floats(tensors)
        else:
            self._as_8_bits(lines, length)
        if self.form["format"].startswith(("int", "fp8")) and "axis" not in self.form:
            count = buffers["scales"].shape[-1]
            sizes = [x for name, x in _settings(config) if name == "group_size" and x and x > 0]
            sizes = [size for size in sizes if math.ceil(length / size) == count > 1]
            self.form["group_size"] = min(sizes, default=None)
        self.matrix = Quantized(**buffers, **self.form)
        self.shape = self.matrix.shape
        if self.shape[-2] != lines:
            raise ValueError(f"it has {self.shape[-2]} outputs, but the model has {lines}")
        self.order = None if groups is None else self._order_of(groups, length)
        if "tensor_scale" in buffers:
            buffers["tensor_scale"] = buffers["tensor_scale"].reshape(-1, 1)

    def _as_awq_or_gptq(self, config: Mapping[str, Any]) -> None:
        method = config.get("quant_method")
        if method not in ("awq", "gptq"):
            raise Unsupported(f"it has a qweight, but quant_method is {method!r}, not awq or gptq")
        is_second = "gptq_v2" in (config.get("checkpoint_format"), config.get("format"))
        self.form["format"] = "int4" if is_second else f"int4_{method}"
        self.buffers.update({role: x.mT for role, x in self.buffers.items()})

    def _as_4_bit_floats(self, tensors: Mapping[str, Tensor]) -> None:
        if "blocks" in tensors:
            self.buffers["data"] = tensors["blocks"].flatten(-2)
        nvfp4 = "nvfp4_modelopt" if "weight_scale_2" in tensors else "nvfp4"
        self.form["format"] = nvfp4 if "tensor_scale" in self.buffers else "mxfp4"

    def _as_8_bits(self, lines: int, length: int) -> None:
        data, scales = self.buffers["data"], self.buffers["scales"]
        if data.dtype not in (torch.int8, torch.float8_e4m3fn):
            raise Unsupported(f"it is {data.dtype}; 8-bit weights must be int8 or float8_e4m3fn")
        # Some tools store the zero points of a symmetric weight.
        if "zeros" in self.buffers and self.buffers.pop("zeros").float().any():
            raise Unsupported(
                "it has zero points, which are served only with packed 4-bit integers"
            )
        stack, format = data.shape[:-2], "int8" if data.dtype == torch.int8 else "fp8"
        if scales.numel() == math.prod(stack) or scales.dim() < data.dim():
            # A scale for each line lets gate and up be joined.
            self.buffers["scales"] = scales.reshape(*stack, -1, 1).expand(*stack, lines, 1)
        elif scales.shape[-2] != lines:
            format, self.form["axis"] = format.replace("fp8", "fp8_block"), (-2, -1)
        elif format == "fp8" and scales.shape[-1] > math.ceil(length / 128):
            format = "mxfp8"
        self.form["format"] = format

    def _order_of(self, groups: Tensor, length: int) -> Tensor | None:
        size = self.form.get("group_size") or math.ceil(length / self.buffers["scales"].shape[-1])
        wanted = torch.arange(length, dtype=groups.dtype, device=groups.device) // size
        ordered, order = groups.sort(stable=True)
        if not torch.equal(ordered, wanted) or self.is_offset:
            raise Unsupported(
                f"its g_idx does not make 4-bit groups of {size} from {length} inputs"
            )
        return None if torch.equal(groups, wanted) else order
