"""Turns each kind of seed into data, so that a new one needs no compilation."""

from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def seed_words(seed: Any) -> Any:
    """The 64 bits as two uint32, low first, since JAX may lack int64. None for what is no seed."""
    if isinstance(seed, Integral) and not isinstance(seed, bool):
        return np.array([int(seed) % 2**64], "<u8").view("<u4")
    if not isinstance(seed, jax.Array):
        return None
    if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key) and seed.shape == ():
        return jax.random.bits(seed, (2,), jnp.uint32)
    if seed.dtype == jnp.uint32 and seed.shape == (2,):
        return seed
    if not jnp.issubdtype(seed.dtype, jnp.integer) or seed.size != 1:
        raise TypeError(
            f"seed has dtype {seed.dtype} and shape {seed.shape}; an array must hold one integer "
            "or one PRNG key"
        )
    return _split_integer(seed)


@jax.jit
def _split_integer(seed: Any) -> Any:
    # The high word of a narrower integer is its sign.
    high = seed >> 32 if seed.dtype.itemsize == 8 else -(seed < 0).astype(jnp.int32)
    return jnp.stack([word.reshape(()).astype(jnp.uint32) for word in (seed, high)])
