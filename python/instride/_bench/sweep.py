"""Many shapes around the other workloads', each measured briefly, to find where a peer wins."""

from dataclasses import replace
from functools import partial

from . import attention, attention_inputs, gemm
from .harness import Settings, Workload
from .sweep_rows import rows


def workloads(settings: Settings) -> list[Workload]:
    settings = replace(settings, brief=True)
    found = []
    for name, shape in rows(settings.device.type).items():
        if isinstance(shape, attention_inputs.Shape):
            # One query is decoding, which has no backward.
            directions = tuple(
                d for d in settings.directions if d == "forward" or shape.queries != 1
            )
            cases = partial(attention.speed, shape, replace(settings, directions=directions))
            found.append(Workload(name, shape.what, cases, bool(directions)))
        else:
            cases = partial(gemm.speed, shape, settings)
            found.append(Workload(name, shape.what, cases, bool(gemm.directions(shape, settings))))
    return found
