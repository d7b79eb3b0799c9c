"""JAX: calls become one primitive, which XLA runs through the C API."""
