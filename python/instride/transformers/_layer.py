"""What kind of layer is calling. transformers hands a model's keywords to all of its layers."""

import functools
import sys

import torch
from transformers import PreTrainedModel

from .. import Unsupported

# Their is_causal contradicts the mask that their own model makes for them.
_MISLABELLED = (
    "Aimv2Attention",
    "LightGlueAttention",
    "PegasusXAttention",
    "Phi4MultimodalAudioAttention",
    "Phi4MultimodalVisionAttention",
    "VideoPrismAttention",
)
# The settings of a tower for images or sound, or of a Q-Former. Some have a vocab_size too.
_TOWER_SETTINGS = ("image_size", "num_mel_bins", "conv_dim", "cross_attention_frequency")


@functools.cache
def _is_labelled(kind: type) -> bool:
    """Goes by the models that transformers defines beside the layer's class, or a base of it."""
    for base in kind.__mro__:
        models = [
            x
            for x in getattr(sys.modules.get(base.__module__), "__dict__", {}).values()
            if isinstance(x, type) and issubclass(x, PreTrainedModel)
            if x.__module__ == base.__module__
        ]
        if models and base.__module__.startswith("transformers"):
            reads_it = any(x._supports_sdpa or x._supports_flash_attn for x in models)
            return reads_it and base.__name__ not in _MISLABELLED
    return True


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def knows_if_causal(kind: type) -> bool:
    """Eager attention never reads is_causal, so a model that has no other may leave it wrong."""
    return _is_labelled(kind)


def attends_within_text(layer: object, causal: bool) -> bool:
    """Whether cu_seq_lens_q and cu_seq_lens_k, which divide the text, are this layer's."""
    config, name = getattr(layer, "config", None), type(layer).__name__
    if config is None:
        return True
    if (
        "Cross" in name
        or getattr(layer, "is_cross_attention", False)
        or (getattr(layer, "is_decoder", False) and not causal)
    ):
        flags = ("is_encoder_decoder", "is_decoder", "add_cross_attention")
        if any(getattr(config, flag, False) for flag in flags):
            raise Unsupported(
                f"cu_seq_lens_q reached {name}, which attends to an encoder. One pair of offsets "
                "cannot divide both the encoder's tokens and the decoder's"
            )
        return False
    is_text = (
        hasattr(config, "vocab_size")
        and "Vision" not in type(config).__name__
        and not any(hasattr(config, setting) for setting in _TOWER_SETTINGS)
    )
    if causal and not is_text:
        raise Unsupported(
            f"cu_seq_lens_q reached {name}, a causal layer that does not read text, so the offsets "
            "may not be its own. Pack by position_ids, or pass a 4-D mask"
        )
    return is_text
