"""Importing this registers "instride" as an attention and an experts implementation."""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from ._attention import attention_forward
from ._experts import experts_forward
from ._mask_function import make_mask

AttentionInterface.register("instride", attention_forward)
AttentionMaskInterface.register("instride", make_mask)
ExpertsInterface.register("instride", experts_forward)

__all__: list[str] = []
