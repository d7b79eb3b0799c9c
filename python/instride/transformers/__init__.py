"""Importing this registers "instride" as an attention and an experts implementation."""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
from transformers.integrations.moe import ExpertsInterface

from ._attention import attention_forward
from ._checkpoint import from_quantized
from ._experts import experts_forward
from ._mask_function import make_mask

AttentionInterface.register("instride", attention_forward)
AttentionMaskInterface.register("instride", make_mask)
ExpertsInterface.register("instride", experts_forward)
FP8ExpertsInterface.register("instride", experts_forward)

__all__ = ["from_quantized"]
