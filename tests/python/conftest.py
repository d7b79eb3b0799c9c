import os

import pytest
import torch

from support.harness import Engine, directed_engines, engines

# The reference works on small tensors, where PyTorch's threads only wait for one another.
torch.set_num_threads(1)

# JAX would take most of the card from the other frameworks.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    config.addinivalue_line("markers", "small: every kernel path in seconds, for compute-sanitizer")


@pytest.fixture(params=engines("cpu", "sm80", "sm90"))
def engine(request):
    """Each engine in turn."""
    return Engine(request.param)


@pytest.fixture(params=engines("sm80", "sm90"))
def gpu_engine(request):
    return Engine(request.param)


@pytest.fixture(params=engines("cpu", "sm80"))
def any_layout_engine(request):
    """The engines that serve every layout, and head sizes up to 512."""
    return Engine(request.param)


@pytest.fixture(params=engines("sm90"))
def sm90(request):
    return Engine(request.param)


@pytest.fixture(params=directed_engines("cpu", "sm80", "sm90", forward=False))
def backward(request):
    """Each engine in turn, with calls that go backward."""
    return Engine(*request.param)


@pytest.fixture(params=directed_engines("sm80", "sm90", forward=False))
def gpu_backward(request):
    return Engine(*request.param)


@pytest.fixture(params=directed_engines("cpu", "sm80", forward=False))
def any_layout_backward(request):
    return Engine(*request.param)


@pytest.fixture
def cpu():
    return Engine("cpu")


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
def dtype(request):
    return request.param


@pytest.fixture
def gives_memory_back():
    """Other test processes may share the card."""
    yield
    torch.cuda.empty_cache()


@pytest.fixture
def nothing_warned_yet(monkeypatch):
    monkeypatch.setattr("instride._errors._warned", set())
