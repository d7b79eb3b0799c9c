"""Turns the command's options into settings and workloads, and runs them."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from .. import _core
from . import attention, attention_peers
from .harness import Result, Settings, UsageError, Workload, measure

# Each family of operations lists its workloads here.
_FAMILIES = (attention.workloads,)


def why_no_gpu() -> str | None:
    if not _core.build_info()["cuda_targets"]:
        return "this build of instride has no GPU engine"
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
) -> Settings:
    """Fills in the defaults for each None."""
    if device is None:
        device = "cpu" if why_no_gpu() or set(engines or ()) == {"cpu"} else "cuda"
    elif device == "cuda" and (reason := why_no_gpu()):
        raise UsageError(f"--device is cuda, but {reason}")
    for engine in engines or ():
        if (engine == "cpu") != (device == "cpu"):
            raise UsageError(f"--engine {engine} does not run on the device, which is {device}")
    installed = attention_peers.installed(device)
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
    )


def workloads_for(settings: Settings, names: Sequence[str]) -> list[Workload]:
    """The device's usual workloads if `names` is empty."""
    known = {workload.name: workload for family in _FAMILIES for workload in family(settings)}
    for name in names:
        if name not in known:
            raise UsageError(
                f"WORKLOAD is {name}; on {settings.device} choose from {', '.join(known)}"
            )
    if not names:
        return [workload for workload in known.values() if workload.by_default]
    return [known[name] for name in dict.fromkeys(names)]


def match_cpu_threads() -> None:
    """Gives PyTorch as many threads as the `cpu` engine has."""
    torch.set_num_threads(_core.devices()[0]["processors"])


def run(workloads: Sequence[Workload], settings: Settings) -> list[Result]:
    if settings.device.type == "cpu":
        match_cpu_threads()
    results = []
    for number, workload in enumerate(workloads, 1):
        print(f"[{number}/{len(workloads)}] {workload.name}", end="", file=sys.stderr, flush=True)
        for case in workload.cases():
            for result in measure(workload.name, case, settings.device):
                results.append(result)
                if not result.peer:
                    time = result.microseconds
                    outcome = result.status if time is None else f"{time:.1f} µs"
                    print(f"  {outcome}", end="", file=sys.stderr, flush=True)
        print(file=sys.stderr)
    return results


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
