"""Test parameters for every row of attention's kernel table."""

import re
from pathlib import Path

import pytest

from support.harness import engines

_TABLES = (Path(__file__).parents[3] / "src/attention/common/kernel_table.hpp").read_text()


def rows_of(table, *engine_names):
    """(engine, kernel, head size, value head size), for a table such as "kSm90Forward"."""
    body = re.search(rf"{table}\[\] = {{(.*?)\n}};", _TABLES, re.DOTALL)[1]
    rows = re.findall(r'{"(\w+)", (\d+), (\d+),', body)
    assert rows
    return [
        pytest.param(name, kernel, int(d), int(dv), marks=param.marks, id=f"{name}-{kernel}")
        for name, param in zip(engine_names, engines(*engine_names), strict=True)
        for kernel, d, dv in rows
    ]


def forward_rows(*, kv_cache):
    rows = rows_of("kSm90Forward", "sm90") + rows_of("kSm80Forward", "sm80")
    return [row for row in rows if ("kvcache" in row.id) == kv_cache]
