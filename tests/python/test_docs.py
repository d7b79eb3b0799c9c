"""Runs the Python, C and C++ examples of the README and of docs/.

A Python block that imports a framework starts a program, and the blocks after it continue that.
A C or C++ block is a whole program.
"""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\S*)\n(.*?)^```$", re.M | re.S)
FRAMEWORK = re.compile(r"^import (torch|paddle|jax|cupy|numpy)$", re.M)
PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(example LANGUAGES C CXX)
find_package(instride REQUIRED)
add_executable(example example.{language})
target_compile_options(example PRIVATE -Wall -Werror)
target_include_directories(example SYSTEM PRIVATE "{dlpack}")
target_link_libraries(example PRIVATE instride::{library})
"""


def programs(language):
    """Blank lines stand for the prose, so that an error has the page's line number."""
    found = []
    for page in PAGES:
        text, sources = page.read_text(), {}
        for block in BLOCK.finditer(text):
            if block[1] != language:
                continue
            line = text.count("\n", 0, block.start(2))
            if not sources or language != "python" or FRAMEWORK.search(block[2]):
                name = f"{page.name}:{line}"
            before = sources.get(name, "")
            sources[name] = before + "\n" * (line - before.count("\n")) + block[2]
        for name, source in sources.items():
            marks = [pytest.mark.gpu] if "cupy" in FRAMEWORK.findall(source) else []
            found.append(pytest.param(language, source, id=name, marks=marks))
    return found


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=900, **options)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_example_escapes(page):
    text = page.read_text()
    languages = [language for language, _ in BLOCK.findall(text)]
    assert 2 * len(languages) == text.count("```")
    assert set(languages) <= {"python", "c", "cpp", "sh", "cmake", "text", ""}


@pytest.mark.parametrize(("language", "source"), programs("python"))
def test_python_example(language, source, tmp_path):
    modules = set(re.findall(r"^(?:import|from) (\w+)", source, re.M))
    for module in sorted(modules):
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"needs {module}")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    if "cupy" not in modules:
        environment |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    elif not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    launcher = []
    if ranks := re.search(r"^# torchrun (--nproc-per-node) (\d+)", source, re.M):
        launcher = ["-m", "torch.distributed.run", *ranks.groups(), "--local-addr=127.0.0.1"]
        launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]

    (tmp_path / "example.py").write_text(source)
    done = run(sys.executable, *launcher, tmp_path / "example.py", env=environment)
    if done.returncode and re.search(r"^OSError: .*huggingface\.co", done.stderr, re.M):
        pytest.skip("cannot download the model")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("language", "source"), programs("c") + programs("cpp"))
def test_compiled_example(language, source, tmp_path):
    prefix = os.environ.get("INSTRIDE_TEST_PREFIX")
    if not prefix:
        pytest.skip("INSTRIDE_TEST_PREFIX does not name an installed tree; `make test` sets it")
    dlpack = Path(torch.__file__).parent / "include" / "ATen"
    library = "c" if language == "c" else "instride"
    project = PROJECT.format(language=language, dlpack=dlpack, library=library)
    (tmp_path / "CMakeLists.txt").write_text(project)
    (tmp_path / f"example.{language}").write_text(source)
    configure = ["cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={Path(prefix).resolve()}"]
    for command in (configure, ["cmake", "--build", "build"], ["build/example"]):
        done = run(*command, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
