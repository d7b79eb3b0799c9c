"""Makes pytrees of `Quantized` and `QuantizedWeight`."""

from typing import Any

from jax import tree_util

from ..._operation import Values
from ..._ops.quant import Quantized, blank
from ..._ops.weight import QuantizedWeight, blank_weight


def _register(kind: type, blank: Any, children: tuple[str, ...], static: tuple[str, ...]) -> None:
    """JAX rebuilds a pytree around any objects, so that this must not call the constructor."""

    def flatten(x: Any) -> tuple[list[Any], Values]:
        keyed = [(tree_util.GetAttrKey(name), getattr(x, name)) for name in children]
        return keyed, tuple([getattr(x, name) for name in static])

    def unflatten(fixed: Values, values: Any) -> Any:
        x = blank()
        vars(x).update(zip(static + children, (*fixed, *values), strict=True))
        return x

    tree_util.register_pytree_with_keys(kind, flatten, unflatten)


_register(
    Quantized,
    blank,
    ("data", "scales", "tensor_scale", "offsets", "zeros"),
    ("format", "_axis", "_length", "scale_layout", "dtype", "group_size"),
)
_register(QuantizedWeight, blank_weight, ("weight", "forward", "backward"), ())
