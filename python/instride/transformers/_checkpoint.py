"""Loads a quantised checkpoint. Its tensors, and not a list of names, say which layers are such."""

import contextlib
import copy
import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .. import Unsupported
from ._experts import experts_forward
from ._log import say_once
from ._quantized import QuantizedLinear, QuantizedMatrix
from ._stored import Stored, check_config, has_only_scales, is_quantized

_HUB_OPTIONS = (
    *("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder"),
    *("token", "trust_remote_code"),
)
_ALL_EXPERTS = re.compile(r"(.*\.experts\.\w+_proj)(?:_(blocks|scales|scale_inv))?")
_ONE_EXPERT = re.compile(r"experts\.(\d+)\.")


def from_quantized(
    name: str | os.PathLike[str], model_class: Any = AutoModelForCausalLM, **options: Any
) -> Any:
    """`model_class.from_pretrained` for a quantised checkpoint, whose weights stay as stored.

    Its linear layers, experts and, unless `attn_implementation` says otherwise, attention run on
    instride. Activations stay in the model's type.

    Raises:
        Unsupported: A format or a layer is not served. The message names it.
        ValueError: No tensor is quantised, or one does not fit the model.
    """
    for option in ("quantization_config", "gguf_file", "distributed_config", "tp_plan", "tp_size"):
        if options.get(option) is not None:
            raise Unsupported(f"from_quantized does not serve {option}")
    hub = {option: options[option] for option in _HUB_OPTIONS if option in options}
    config = copy.deepcopy(options.pop("config", None)) or AutoConfig.from_pretrained(name, **hub)
    owners = config, config.get_text_config(decoder=True)
    found = [vars(owner).pop("quantization_config", None) for owner in owners]
    stored = dict(found[0] or found[1] or {})
    check_config(stored)
    config.quantization_config = {"quant_method": "instride", "stored": stored}
    options.setdefault("attn_implementation", "instride")
    return model_class.from_pretrained(name, config=config, **options)


class _Part(NamedTuple):
    """A weight of the checkpoint, and where it belongs in a parameter of the model."""

    tensors: dict[str, Tensor]
    expert: int | None = None
    half: int = 0
    halves: int = 1


def _weights_in(files: list[str]) -> dict[str, dict[str, Tensor]]:
    """The tensors of each layer, by its weight's name. They are views of the files."""
    weights: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for file in files:
        if not file.endswith(".safetensors"):
            raise Unsupported(f"{os.path.basename(file)} is not in the safetensors format")
        for key, tensor in load_file(file).items():
            if stack := _ALL_EXPERTS.fullmatch(key):
                weights[stack[1]][stack[2] or "weight"] = tensor
            else:
                layer, _, name = key.rpartition(".")
                weights[f"{layer}.weight"][name] = tensor
    return weights


def _parts_of(model: Any, files: list[str]) -> dict[str, list[_Part]]:
    """By the model's name for the parameter, which transformers' own rules give."""
    rules, parameters = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    parts = defaultdict(list)
    for key, tensors in _weights_in(files).items():
        if has_only_scales(tensors) and not any(x.endswith(".scales") for x in parameters):
            layer = key.removesuffix(".weight")
            raise Unsupported(f"{layer} has scales, and no weight in a format that is served")
        if not is_quantized(tensors):
            continue
        prefix = model.base_model_prefix
        target, pattern = rename_source_key(key, renamings, converters, prefix, parameters)
        if target not in parameters and key in parameters:
            target, pattern = key, None
        if target not in parameters:
            # A layer that the model lacks, such as a draft head, is not its concern.
            owner = _ONE_EXPERT.split(target)[0] + "experts."
            if any(name.startswith(owner) for name in parameters):
                raise Unsupported(f"{key} is quantised, and transformers has no rule to load it")
        elif pattern is None:
            parts[target].append(_Part(tensors))
        else:
            rule = next(rule for rule in converters if pattern in rule.source_patterns)
            steps = [(type(step).__name__, getattr(step, "dim", None)) for step in rule.operations]
            sources, expert = rule.source_patterns, _ONE_EXPERT.search(key)
            if not expert or steps != [("MergeModulelist", 0), ("Concatenate", 1)][: len(sources)]:
                raise Unsupported(f"{key} is quantised, and transformers rearranges it to load it")
            parts[target].append(
                _Part(tensors, int(expert[1]), sources.index(pattern), len(sources))
            )
    return parts


def _read(parts: list[_Part], shape: torch.Size, config: Mapping[str, Any]) -> Any:
    """A `Stored`, or those of each expert."""
    *stack, lines, length = shape
    halves = parts[0].halves
    stored = {(x.expert, x.half): Stored(x.tensors, lines // halves, length, config) for x in parts}
    if parts[0].expert is None:
        if stored[None, 0].shape != shape:
            raise ValueError(f"it has shape {stored[None, 0].shape}, not {tuple(shape)}")
        return stored[None, 0]
    if stored.keys() != {(expert, half) for expert in range(stack[0]) for half in range(halves)}:
        raise ValueError(f"it has {len(stored)} quantised matrices, not {stack[0] * halves}")
    return [[stored[expert, half] for half in range(halves)] for expert in range(stack[0])]


@contextlib.contextmanager
def _naming(target: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, Unsupported) as error:
        error.args = (f"cannot load {target}: {error}",)
        raise


@register_quantization_config("instride")
class _Config(QuantizationConfigMixin):
    def __init__(self, stored: dict[str, Any], quant_method: Any = "instride") -> None:
        self.stored, self.quant_method = stored, quant_method


@register_quantizer("instride")
class _Quantizer(HfQuantizer):
    quantization_config: _Config
    requires_calibration = True
    is_trainable = False
    is_compileable = True

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self.matrices: dict[str, QuantizedMatrix] = {}
        self.expanded: set[str] = set()
        for target, parts in _parts_of(model, options["checkpoint_files"] or []).items():
            with _naming(target):
                self.matrices[target] = self._replace(model, target, parts)
        if not self.matrices:
            raise ValueError("the checkpoint has no quantised tensor; use from_pretrained")
        layers = {re.escape(target.rpartition(".")[0]) + r"\." for target in self.matrices}
        for kind, patterns in ("unexpected", layers), ("missing", map(re.escape, self.expanded)):
            name = f"_keys_to_ignore_on_load_{kind}"
            setattr(model, name, {*(getattr(model, name) or ()), *patterns})

    def _replace(self, model: Any, target: str, parts: list[_Part]) -> QuantizedMatrix:
        path, _, name = target.rpartition(".")
        module, shape = model.get_submodule(path), model.get_parameter(target).shape
        if getattr(module, "is_transposed", False) or type(module).__name__ == "Conv1D":
            if "blocks" not in parts[0].tensors:
                raise Unsupported(f"{type(module).__name__} stores its weights transposed")
            shape = shape[0], shape[2], shape[1]
        biases = [part.tensors["bias"] for part in parts if "bias" in part.tensors]
        if getattr(module, "bias", None) is None and any(bias.any() for bias in biases):
            raise ValueError("it has a bias, and the model has no place for one")
        stored = _read(parts, shape, self.quantization_config.stored)
        matrix: QuantizedMatrix
        if type(module) is torch.nn.Linear:
            model.all_tied_weights_keys.pop(target, None)
            model.set_submodule(path, matrix := QuantizedLinear(stored, module, path))
        elif hasattr(module, "has_gate"):
            delattr(module, name)
            module.add_module(name, matrix := QuantizedMatrix(stored))
            module.forward = functools.partial(experts_forward, module)
            module._is_hf_initialized = True
        else:
            say_once(f"the weights of {type(module).__name__} are dequantised as they are loaded")
            matrix = QuantizedMatrix(stored)
            self.expanded.add(target)
        return matrix

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> None:
        for target, matrix in self.matrices.items():
            with _naming(target):
                if target in self.expanded:
                    weight = model.get_parameter(target).detach()
                    matrix.to_empty(device=weight.device).fill()
                    weight.copy_(matrix.dequantize(weight.dtype))
                    matrix.to("meta")
                else:
                    matrix.fill()
        del self.matrices
