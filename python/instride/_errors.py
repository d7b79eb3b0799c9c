"""The package's exception and its warnings."""

import contextlib
import re
import sys
import warnings
from collections.abc import Iterable


class Unsupported(NotImplementedError):
    """A valid request that no engine serves."""

    __module__ = "instride"


class LayoutWarning(UserWarning):
    """A slower engine ran because a faster one cannot address an operand's layout."""

    __module__ = "instride"


_warned: set[tuple[str, str]] = set()


def warn_of_layouts(engine: str, declined: Iterable[tuple[str, str, str]]) -> None:
    """Warns the caller of a public function, once for each operand and kind of reason."""
    for faster, operand, reason in declined:
        # Reasons of one kind differ only in their figures.
        kind = (operand, re.sub(r"-?\d+(, -?\d+)*", "", reason))
        if operand and kind not in _warned:
            _warned.add(kind)
            message = f"{engine} runs this call because {faster} cannot address {operand}: {reason}"
            warnings.warn(message, LayoutWarning, stacklevel=_levels_to_caller())


def warn_of_old_copies() -> None:
    message = (
        "this call quantises a QuantizedWeight's weight again, because the weight has changed or "
        "its changes cannot be seen; call update() after a change, or pass a weight that never "
        "changes as QuantizedWeight(None, w.forward, w.backward)"
    )
    warnings.warn(message, RuntimeWarning, stacklevel=_levels_to_caller())


def _levels_to_caller() -> int:
    level = 1
    with contextlib.suppress(ValueError):  # The stack has ended.
        while sys._getframe(level).f_globals.get("__name__", "").startswith("instride."):
            level += 1
    return level
