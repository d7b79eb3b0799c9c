"""The `instride` command."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _core

if TYPE_CHECKING:
    from ._bench.harness import Result


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 if a result of instride's is wrong or missing, 2 on bad usage."""
    options = _parser().parse_args(arguments)
    return _info() if options.command == "info" else _bench(options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="instride", description="Transformer kernels.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the devices, the engines built and what they serve")
    bench = commands.add_parser(
        "bench",
        help="check and time the workloads beside the installed peers",
        description="Checks each result, then times it beside the installed peers.",
    )
    bench.add_argument(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help="names from --list, patterns such as 'matmul/*', or a family: attention, products, "
        "formats, quantized, sparse, serving or sweep (default: all but sweep)",
    )
    bench.add_argument("--list", action="store_true", help="list the device's workloads and exit")
    bench.add_argument(
        "--device", choices=["cuda", "cpu"], help="default: cuda if instride and PyTorch can use it"
    )
    bench.add_argument(
        "--direction",
        choices=["forward", "backward", "both"],
        default="both",
        help="backward is the backward call alone, but for an MLP forward and backward "
        "together (default: both)",
    )
    bench.add_argument(
        "--deterministic",
        action="store_true",
        help="ask every backward for the same bits on each run",
    )
    bench.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="default: the workload's own, else bfloat16 on cuda and float32 on cpu",
    )
    bench.add_argument(
        "--engine",
        action="append",
        choices=["sm90", "sm80", "cpu"],
        help="repeatable (default: the fastest that serves each workload)",
    )
    bench.add_argument(
        "--layout",
        action="append",
        choices=["compact", "fused", "head-major"],
        help="how attention's inputs are stored; repeatable (default: compact)",
    )
    bench.add_argument(
        "--format",
        action="append",
        choices=list(_core.FORMATS),
        help="keeps only the quantised rows in this format; repeatable (default: all)",
    )
    bench.add_argument(
        "--mode",
        action="append",
        choices=["both", "weights", "precision", "reused"],
        help="keeps only the quantised GEMMs with both operands already quantised, with the "
        "weights alone, with precision=, or with that and reused weights; repeatable "
        "(default: all)",
    )
    bench.add_argument(
        "--peer",
        action="append",
        metavar="NAME",
        help="cudnn, fa2, fa3, efficient, cublas, grouped_mm or topk on cuda, pytorch on cpu, or "
        "none; repeatable (default: all that are installed)",
    )
    bench.add_argument("--json", type=_new_file, metavar="FILE", help="also write the results")
    bench.add_argument(
        "--plot",
        type=_new_file,
        metavar="FILE",
        help="a .png, .svg or .pdf chart of the speed-ups or, with no peer, of the rates",
    )
    bench.add_argument(
        "--load",
        action="append",
        type=Path,
        metavar="FILE",
        help="report the results that --json saved, and run nothing; repeatable",
    )
    return parser


def _new_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in an existing folder")
    return path


def _info() -> int:
    build = _core.build_info()
    print(f"instride {build['version']}")
    print(f"CUDA targets: {build['cuda_targets'] or 'none'}")
    print("Devices:")
    for device in _core.devices():
        major, minor = divmod(device["compute_capability"], 10)
        count = device["processors"]
        facts = f"{count} thread{'s' * (count != 1)}"
        if major:
            facts = f"compute capability {major}.{minor}, {count} SMs"
        print(f"  {device['device']:<7} {device['name']}, {facts}")
    if reason := _core.why_no_gpu():
        print(f"  No GPU: {reason}")
    print("Engines, fastest first:")
    for engine, serves in build["engines"].items():
        print(f"  {engine:<7} {serves}")
    return 0


def _refuse(message: str) -> int:
    print(f"instride bench: error: {message}", file=sys.stderr)
    return 2


def _missing(*packages: str) -> str | None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            return f"{package} is not installed; run: pip install {package}"
    return None


def _bench(options: argparse.Namespace) -> int:
    if options.plot and options.plot.suffix not in (".png", ".svg", ".pdf"):
        return _refuse(f"--plot is {options.plot}, but must end in .png, .svg or .pdf")
    if reason := _missing("torch", *["matplotlib"] * bool(options.plot)):
        return _refuse(reason)
    from ._bench import harness, report, suite

    try:
        if options.load:
            return _report(options, *report.read_json(options.load, options.workloads))
        settings = suite.settings_for(
            options.device,
            options.dtype,
            options.engine,
            options.layout,
            options.peer,
            options.direction,
            options.deterministic,
            options.format,
            options.mode,
        )
        workloads = suite.workloads_for(settings, options.workloads)
    except harness.UsageError as error:
        return _refuse(str(error))
    if options.list:
        for workload in workloads:
            print(f"{workload.name:<7} {workload.what}")
        return 0
    if any(w.family == "formats" for w in workloads) and (reason := _missing("ml_dtypes")):
        return _refuse(reason)

    setup, results = suite.describe(settings), []
    try:
        for result in suite.run(workloads, settings):
            results.append(result)
    except KeyboardInterrupt:
        print("\nInterrupted. These are the results so far.", file=sys.stderr)
        return _report(options, results, setup) or 1
    return _report(options, results, setup)


def _report(options: argparse.Namespace, results: Sequence["Result"], setup: dict[str, Any]) -> int:
    from ._bench import report

    print(report.table(results, setup), flush=True)
    try:
        if options.json:
            report.write_json(results, setup, options.json)
        if options.plot:
            from ._bench import chart

            chart.write(results, setup, options.plot)
    except OSError as error:
        return _refuse(str(error))
    return 0 if all(result.status == "ok" for result in results if not result.peer) else 1
