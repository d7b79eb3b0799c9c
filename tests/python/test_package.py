"""The package as a whole: what imports what, and what old pickles need."""

import ast
import graphlib
import importlib.util
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import instride

ROOT = Path(__file__).parents[2]
PACKAGE = Path(instride.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports(path, package):
    """The dotted names that a file imports anywhere, or holds as relative names for importlib."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"(\.\w+)+", str(node.value)):
            yield from {package + node.value} & MODULES.keys()


def test_no_modules_import_each_other():
    graph = {}
    for name, path in MODULES.items():
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        found = {x for x in imports(path, package) if not x.startswith("instride._core")}
        graph[name] = {x if x in MODULES else x.rpartition(".")[0] for x in found} & MODULES.keys()
        graph[name].discard(name)
    assert "instride._frameworks.torch.eager" in graph["instride._frameworks"]
    assert "instride._frameworks.torch.traced" in graph["instride._frameworks.torch.eager"]
    graphlib.TopologicalSorter(graph).prepare()


def test_no_bindings_include_each_other():
    graph = {}
    for folder in (ROOT / "src" / "bindings").iterdir():
        text = "".join(path.read_text() for path in folder.iterdir())
        graph[folder.name] = set(re.findall(r'#include "bindings/(\w+)/', text)) - {folder.name}
    assert "xla" in graph["python"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda x: x.name)
def test_examples_use_nothing_private(path):
    used = [*imports(path, "examples"), *re.findall(r"instride[.\w]+", path.read_text())]
    assert any(name.startswith("instride") for name in used)
    assert not [name for name in used if re.match(r"instride\b.*\._(?!_)", name)]


def unpickled(module, name, state):
    """What a pickle of that class gives, if it recorded this state."""
    built = pickle.dumps(state, protocol=2).removesuffix(pickle.STOP)
    new = f"c{module}\n{name}\n".encode() + pickle.EMPTY_TUPLE + pickle.NEWOBJ
    return pickle.loads(built[:2] + new + built[2:] + pickle.BUILD + pickle.STOP)


class TestPicklesOfTheFirstRelease:
    @staticmethod
    def quantized(q):
        state = {"data": q.data, "scales": q.scales, "tensor_scale": None, "offsets": None}
        state |= {"format": "mxfp8", "_axis": "column", "_length": 64, "scale_layout": "plain"}
        return unpickled("instride", "Quantized", state | {"dtype": np.dtype(np.float32)})

    def test_quantized_and_quantized_weight(self):
        w = np.random.default_rng(0).standard_normal((64, 8), np.float32)
        q = instride.quantize(w, "mxfp8", axis=-2)
        assert np.array_equal(self.quantized(q).dequantize(), q.dequantize())
        state = {"weight": w, "forward": self.quantized(q), "backward": None}
        weight = unpickled("instride", "QuantizedWeight", state)
        assert np.array_equal(instride.matmul(w.T, weight), instride.matmul(w.T, q))

    def test_explanation(self):
        state = {"engine": "cpu", "workspace_bytes": 0, "declined": {}, "estimates": {}}
        explanation = unpickled("instride._explain", "Explanation", state)
        assert explanation == instride.Explanation(**state)
        assert str(explanation) == "cpu runs this call, with 0 bytes of workspace"


def test_an_explanation_prints_its_kernels():
    explanation = instride.Explanation(
        "sm80", 16, {"sm90": "no Hopper"}, {}, ("first", "second"), {"third": "too few rows"}
    )
    assert str(explanation).splitlines() == [
        "sm80 runs this call, with 16 bytes of workspace",
        "  kernels: first, second",
        "  sm90 declined: no Hopper",
        "  third declined: too few rows",
    ]
