"""`instride bench`. Its modules need PyTorch, so nothing else in the package imports them."""
