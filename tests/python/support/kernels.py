"""Sends calls to named kernels, so that a test reaches them on any GPU."""

import contextlib

from instride import _core


@contextlib.contextmanager
def forcing(*names):
    """Inside it these kernels run wherever they serve, whether or not they would win."""
    _core.force_kernels(*names)
    try:
        yield
    finally:
        _core.force_kernels()


@contextlib.contextmanager
def running(call, *names):
    """`forcing`, for a call that all of these kernels must serve."""
    with forcing(*names):
        explanation = call.explain()
        assert set(names) <= set(explanation.kernels), explanation
        yield
