"""A driver for each framework, so that one test serves all. Values come and go as CPU tensors."""

import importlib
import importlib.util
import os
import subprocess
import sys
import textwrap
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch

from support.harness import engines

# Types that NumPy lacks, with the integers that carry their bits.
_EXTRA = {
    torch.bfloat16: (ml_dtypes.bfloat16, torch.uint16),
    torch.float8_e4m3fn: (ml_dtypes.float8_e4m3fn, torch.uint8),
}


def to_numpy(x):
    if x.dtype not in _EXTRA:
        return x.numpy().copy()
    dtype, bits = _EXTRA[x.dtype]
    return x.view(bits).numpy().view(dtype).copy()


def from_numpy(array):
    array = np.array(array, order="C")
    for ours, (theirs, _) in _EXTRA.items():
        if array.dtype == theirs:
            return torch.from_numpy(array.view(f"u{array.itemsize}")).view(ours)
    return torch.from_numpy(array)


class Driver:
    module_name = ""
    has_autograd = False
    is_immutable = False

    def __init__(self, on_gpu):
        self.on_gpu = on_gpu
        # Paddle's import changes the environment that other tests' processes would inherit.
        with mock.patch.dict(os.environ):
            self.module = importlib.import_module(self.module_name)

    def put(self, x):
        """Also each tensor of a tuple or dict. Anything else stays."""
        if isinstance(x, dict):
            return {name: self.put(item) for name, item in x.items()}
        if isinstance(x, tuple):
            return tuple(map(self.put, x))
        return self._put(x) if isinstance(x, torch.Tensor) else x

    def get(self, x):
        """The inverse of `put`, for results. It checks their framework and device."""
        if isinstance(x, dict):
            return {name: self.get(item) for name, item in x.items()}
        if isinstance(x, tuple):
            return tuple(map(self.get, x))
        assert self._is_own(x), f"{type(x)} is not {self.module_name}'s, or is on another device"
        return self._get(x)

    def dtype(self, dtype):
        return self.put(torch.zeros(1, dtype=dtype)).dtype

    def written(self, returned, *given):
        """A call's results, and then the other outputs that it was given."""
        if self.is_immutable:
            return returned
        return (*returned, *given) if isinstance(returned, tuple) else (returned, *given)

    def gradients(self, function, inputs, douts):
        """Of each of the `inputs`, by name. `function` gives a tuple, as long as `douts`."""
        raise NotImplementedError


class Torch(Driver):
    module_name, has_autograd = "torch", True

    def _put(self, x):
        return x.to("cuda" if self.on_gpu else "cpu", copy=True)

    def _is_own(self, x):
        return isinstance(x, torch.Tensor) and x.is_cuda == self.on_gpu

    def _get(self, x):
        return x.detach().cpu()

    def gradients(self, function, inputs, douts):
        leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
        torch.autograd.backward(function(**leaves), douts)
        return {name: x.grad for name, x in leaves.items()}


class NumPy(Driver):
    module_name = "numpy"
    _put, _get = staticmethod(to_numpy), staticmethod(from_numpy)

    def _is_own(self, x):
        return isinstance(x, np.ndarray)


class CuPy(Driver):
    """Copies go as integers, and need no kernel that CuPy would have to compile."""

    module_name = "cupy"

    def _put(self, x):
        array = to_numpy(x)
        return self.module.asarray(array.view(f"u{array.itemsize}")).view(array.dtype)

    def _is_own(self, x):
        return isinstance(x, self.module.ndarray)

    def _get(self, x):
        bits = x.view(f"i{x.itemsize}")
        host = bits.get() if x.flags.c_contiguous else torch.from_dlpack(bits).cpu().numpy()
        return from_numpy(host.view(x.dtype))


class Paddle(Driver):
    module_name, has_autograd = "paddle", True

    def _put(self, x):
        array, name = to_numpy(x), str(x.dtype).removeprefix("torch.")
        if x.dtype not in _EXTRA:
            return self.module.to_tensor(array, place="cpu")
        return self.module.to_tensor(array.view(f"i{array.itemsize}"), place="cpu").view(name)

    def _is_own(self, x):
        return isinstance(x, self.module.Tensor) and x.place.is_cpu_place()

    def _get(self, x):
        dtype = getattr(torch, str(x.dtype).removeprefix("paddle."))
        return from_numpy(x.numpy()).view(dtype)

    def gradients(self, function, inputs, douts):
        leaves = {name: x.detach() for name, x in inputs.items()}
        for x in leaves.values():
            x.stop_gradient = False
        self.module.autograd.backward(list(function(**leaves)), list(douts))
        return {name: x.grad for name, x in leaves.items()}


class Jax(Driver):
    module_name, has_autograd, is_immutable = "jax", True, True

    def __init__(self, on_gpu):
        super().__init__(on_gpu)
        if on_gpu and self.module.default_backend() != "gpu":
            pytest.skip("this JAX has no CUDA")
        self.device = self.module.devices("gpu" if on_gpu else "cpu")[0]

    def _put(self, x):
        return self.module.device_put(to_numpy(x), self.device)

    def _is_own(self, x):
        return isinstance(x, self.module.Array) and x.devices() == {self.device}

    _get = staticmethod(from_numpy)

    def gradients(self, function, inputs, douts):
        _, pull = self.module.vjp(lambda named: tuple(function(**named)), inputs)
        return pull(douts)[0]


def _param(kind, on_gpu):
    name = kind.module_name
    marks = list(engines("sm80" if on_gpu else "cpu")[0].marks)
    if importlib.util.find_spec(name) is None:
        marks.append(pytest.mark.skip(reason=f"{name} is not installed"))
    return pytest.param((kind, on_gpu), marks=marks, id=f"{name}-{'gpu' if on_gpu else 'cpu'}")


ALL = [_param(kind, False) for kind in (Torch, NumPy, Paddle, Jax)]
ALL += [_param(kind, True) for kind in (Torch, CuPy, Jax)]
WITH_AUTOGRAD = [param for param in ALL if param.values[0][0].has_autograd]


def only(kind):
    return [param for param in ALL if param.values[0][0] is kind]


def start(request):
    """The driver for a fixture's parameter. Paddle's `numel` raises while the test runs."""
    kind, on_gpu = request.param
    driver = kind(on_gpu)
    if kind is Paddle:
        monkeypatch = request.getfixturevalue("monkeypatch")
        for owner in (driver.module.Tensor, driver.module, driver.module._C_ops):
            monkeypatch.setattr(owner, "numel", _refuse_numel)
    return driver


def _refuse_numel(*_arguments):
    raise AssertionError("numel is a device operation in Paddle")


def output_of(code):
    """The words that a new process prints. Frameworks may write to its stderr."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def randn(*shape, dtype=torch.bfloat16, scale=1.0, seed=0):
    generator = torch.Generator().manual_seed(hash((seed, *shape)) % 2**32)
    return (torch.randn(shape, generator=generator) * scale).to(dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)
