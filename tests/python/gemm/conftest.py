import pytest

from support.kernels import forcing

LARGE = ("gemm_fp8", "gemm_dequant", "gemm_dequant_gguf", "gemm_dequant_int")


def pytest_generate_tests(metafunc):
    if (
        "both_weight_only_kernels" in metafunc.fixturenames
        and "precision" not in metafunc.fixturenames
    ):
        kernels = [
            pytest.param((), id="chosen"),
            pytest.param(LARGE, id="large", marks=pytest.mark.gpu),
        ]
        metafunc.parametrize("both_weight_only_kernels", kernels, indirect=True)


@pytest.fixture
def both_weight_only_kernels(request):
    """A test's few rows take a decode kernel, so it runs again on the kernels for many."""
    with forcing(*getattr(request, "param", ())):
        yield


def pytest_collection_modifyitems(items):
    """The second run is for a GPU and a 16-bit a."""

    def repeats(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return params.get("both_weight_only_kernels") and (params.get("a") or "cpu" in item.name)

    items[:] = [item for item in items if not repeats(item)]
