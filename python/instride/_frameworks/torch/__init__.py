"""PyTorch. `eager` serves plain calls, and hands the rest to `traced`, which calls the operators
of `library`. Both paths end in `direct`."""
