"""Context-parallel attention and expert-parallel `moe`, on torch.distributed."""

from ._attention import attention
from ._chunks import shard, unshard
from ._moe import moe

__all__ = ["attention", "moe", "shard", "unshard"]
