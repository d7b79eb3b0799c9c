"""Tells whether a weight is still what it was when its quantised copies were made."""

import ctypes
import zlib
from collections.abc import Sequence
from typing import Any

# In place of an `Origin`, where copies were made in a traced program, or are read by one.
UNRECORDED = "unrecorded"


class Origin:
    """The state in which a `QuantizedWeight` found its weight. Its transposed views share it.

    The default suits a framework that leaves no sign of a write.
    """

    def __init__(self, made: Any) -> None:
        self.renew(made)

    def renew(self, made: Any) -> None:
        self.stamp = self.stamp_of(made.weight)

    def stamp_of(self, weight: Any) -> object:
        """Differs after a write, and is the same for a transposed view. None if it cannot tell."""
        return None

    def is_current(self, weight: Any) -> bool:
        return self.stamp is not None and self.stamp == self.stamp_of(weight)


def checksum(address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> int:
    """Of the host memory that a tensor spans. Its strides are in bytes."""
    if 0 in shape:
        return 0
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    first = address + sum(min(reach, 0) for reach in reaches)
    span = ctypes.c_char * (sum(map(abs, reaches)) + itemsize)
    return zlib.crc32(span.from_address(first))
