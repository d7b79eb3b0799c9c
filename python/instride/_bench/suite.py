"""Turns the command's options into settings and workloads, and runs them."""

import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch

from .. import _core
from . import (
    attention,
    attention_peers,
    formats,
    gemm,
    gemm_peers,
    humming_peer,
    quantized,
    report,
    serving,
    sparse,
    sweep,
)
from .harness import Result, Settings, UsageError, Workload, measure

# Each family of operations lists its workloads here.
_FAMILIES = {
    "attention": attention.workloads,
    "products": gemm.workloads,
    "formats": formats.workloads,
    "quantized": quantized.workloads,
    "sparse": sparse.workloads,
    "serving": serving.workloads,
    "sweep": sweep.workloads,
}
_USUAL = [family for family in _FAMILIES if family != "sweep"]


def why_no_gpu() -> str | None:
    if reason := _core.why_no_gpu():
        return reason
    if not any(device["compute_capability"] >= 80 for device in _core.devices()[1:2]):
        return "instride sees no GPU of compute capability 8.0 or later"
    if not torch.cuda.is_available():
        return "the installed PyTorch cannot use the GPU"
    return None


def settings_for(
    device: str | None,
    dtype: str | None,
    engines: Sequence[str] | None,
    layouts: Sequence[str] | None,
    peers: Sequence[str] | None,
    direction: str,
    deterministic: bool,
    chosen_formats: Sequence[str] | None = None,
    modes: Sequence[str] | None = None,
) -> Settings:
    """Fills in the defaults for each None."""
    if device is None:
        device = "cpu" if why_no_gpu() or set(engines or ()) == {"cpu"} else "cuda"
    elif device == "cuda" and (reason := why_no_gpu()):
        raise UsageError(f"--device is cuda, but {reason}")
    for engine in engines or ():
        if (engine == "cpu") != (device == "cpu"):
            raise UsageError(f"--engine {engine} does not run on the device, which is {device}")
    of_families = attention_peers.installed(device) + gemm_peers.installed(device)
    installed = dict.fromkeys([*of_families, *humming_peer.installed(device), sparse.PEERS[device]])
    for peer in peers or ():
        if peer not in (*installed, "none"):
            raise UsageError(
                f"--peer is {peer}; on {device} choose from {', '.join(installed)}, none"
            )
    return Settings(
        torch.device(device),
        getattr(torch, dtype or ("bfloat16" if device == "cuda" else "float32")),
        tuple(dict.fromkeys(engines)) if engines else (None,),
        tuple(dict.fromkeys(layouts or ["compact"])),
        tuple(peer for peer in installed if not peers or peer in peers),
        ("forward", "backward") if direction == "both" else (direction,),
        deterministic,
        dtype is not None,
        tuple(chosen_formats or ()),
        tuple(modes or ()),
    )


def workloads_for(settings: Settings, names: Sequence[str]) -> list[Workload]:
    """A family's name stands for its usual workloads, and no name for all but the sweep's."""
    known = {
        workload.name: replace(workload, family=family)
        for family, listed in _FAMILIES.items()
        for workload in listed(settings)
    }
    chosen: dict[str, Workload] = {}
    for name in names or _USUAL:
        if name in _FAMILIES:
            chosen |= {w.name: w for w in known.values() if w.family == name and w.by_default}
        elif matches := {w.name: w for w in known.values() if fnmatchcase(w.name, name)}:
            chosen |= matches
        else:
            usual = (w.name for w in known.values() if w.family in _USUAL)
            choices = ", ".join([*usual, *_FAMILIES, "or a row of `sweep --list`"])
            raise UsageError(f"WORKLOAD is {name}; on {settings.device} choose from {choices}")
    return list(chosen.values())


def match_cpu_threads() -> None:
    """Gives PyTorch as many threads as the `cpu` engine has."""
    torch.set_num_threads(_core.devices()[0]["processors"])


def run(workloads: Sequence[Workload], settings: Settings) -> Iterator[Result]:
    """Shows its progress, and prints the sweep's rows as they come."""
    if settings.device.type == "cpu":
        match_cpu_threads()
    start = time.monotonic()
    for number, workload in enumerate(workloads, 1):
        progress = f"[{number}/{len(workloads)}] {workload.name}"
        if workload.family == "sweep":
            print(f"{progress}, at {time.monotonic() - start:.1f} s", flush=True)
            results = list(_results(workload, settings))
            print(*(f"  {line}" for line in report.duels(results)), sep="\n", flush=True)
            yield from results
            continue
        print(progress, end="", file=sys.stderr, flush=True)
        for result in _results(workload, settings):
            yield result
            if not result.peer:
                taken = result.microseconds
                outcome = result.status if taken is None else f"{taken:.1f} µs"
                print(f"  {outcome}", end="", file=sys.stderr, flush=True)
        print(file=sys.stderr)


def _results(workload: Workload, settings: Settings) -> Iterator[Result]:
    try:
        for case in workload.cases():
            yield from measure(workload, case, settings.device)
    except Exception as error:  # Such as too little memory. The other workloads' rows still count.
        direction = settings.directions[0]
        result = Result(
            workload.family, workload.name, workload.what, direction, "", "inputs", False
        )
        result.fail(error)
        yield result


def describe(settings: Settings) -> dict[str, Any]:
    """The hardware and software that the figures belong to."""
    on_gpu = settings.device.type == "cuda"
    device = _core.devices()[1 if on_gpu else 0]
    return {
        "device": device["name"],
        "multiprocessors" if on_gpu else "threads": device["processors"],
        "dtype": str(settings.dtype).removeprefix("torch."),
        **({"backward": "deterministic"} if settings.deterministic else {}),
        "instride": _core.build_info()["version"],
        "torch": str(torch.__version__),
    }
