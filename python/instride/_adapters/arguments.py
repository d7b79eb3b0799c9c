"""The tuples that the extension takes, with names for their entries.

A forward call builds plain tuples, which is faster. Only code that has more to do names them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Tensors(NamedTuple):
    out: Any = None
    q: Any = None
    k: Any = None
    v: Any = None
    cu_seqlens_q: Any = None
    cu_seqlens_k: Any = None
    seqlens_q: Any = None
    seqlens_k: Any = None
    sinks: Any = None
    bias: Any = None
    alibi_slopes: Any = None
    lse: Any = None
    workspace: Any = None


class Gradients(NamedTuple):
    dout: Any = None
    dlse: Any = None
    dq: Any = None
    dk: Any = None
    dv: Any = None
    dsinks: Any = None
    dbias: Any = None


class Options(NamedTuple):
    causal: Any
    scale: Any
    window: Any
    align: Any
    page_table: Any
    softcap: Any
    dropout: Any
    seed: Any
    deterministic: Any
    return_lse: Any
    engine: Any


def is_dense(shape: Sequence[int], strides: Sequence[int], unit: int = 1) -> bool:
    """Whether some order of the axes is compact. `unit` is the stride of adjacent elements."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    while axes:
        innermost = next((at for at, (_, stride) in enumerate(axes) if stride == unit), None)
        if innermost is None:
            return False
        unit = unit * axes.pop(innermost)[0]
    return True
