"""Checks a wheel's size, its contents, and what its extension links and exports."""

import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

MAX_BYTES = 40_000_000
SYSTEM_LIBRARY = re.compile(r"(lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)|ld-linux[\w-]*)\.so")


def output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def faults(path: Path) -> Iterator[str]:
    if path.stat().st_size >= MAX_BYTES:
        yield f"is not under {MAX_BYTES} bytes"
    with zipfile.ZipFile(path) as wheel, tempfile.TemporaryDirectory() as folder:
        names = wheel.namelist()
        for name in names:
            if not re.match(r"instride(-[^/]+\.dist-info)?/", name):
                yield f"holds {name}, which is outside the package"
        binaries = [name for name in names if name.endswith((".so", ".a"))]
        if len(binaries) != 1:
            yield f"holds {binaries}, not one extension"
            return
        extension = wheel.extract(binaries[0], folder)
        for library in re.findall(r"NEEDED\s+(\S+)", output_of("objdump", "-p", extension)):
            if not SYSTEM_LIBRARY.match(library):
                yield f"needs {library}"
        for symbol in output_of("nm", "-D", "-j", "--defined-only", extension).split():
            if symbol != "PyInit__core":
                yield f"exports {symbol}"


def main() -> int:
    path = Path(sys.argv[1])
    print(f"{path.name}: {path.stat().st_size / 1e6:.1f} MB")
    found = list(faults(path))
    for fault in found:
        print(f"error: the wheel {fault}", file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
