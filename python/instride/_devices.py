"""Moves a buffer to a device of its framework, or from NumPy to that of any framework."""

import ctypes
import importlib
from collections.abc import Sequence
from typing import Any

# The package and the name of a class of devices, and the framework that it belongs to.
_DEVICES = {
    ("torch", "device"): "torch",
    ("paddle", "Place"): "paddle",
    ("jaxlib", "Device"): "jax",
    ("cupy", "Device"): "cupy",
}
_TAKE_STRINGS = "torch", "paddle"


def framework_of(device: object, buffer: object) -> str:
    """The framework that `buffer` has once it is on `device`."""
    own = _package_of(buffer)
    if isinstance(device, str):
        if own != "numpy" and own not in _TAKE_STRINGS:
            raise TypeError(f"device is a string; the buffers need a Device of {own}")
        return "torch" if own == "numpy" else own
    for base in type(device).__mro__:
        framework = _DEVICES.get((base.__module__.partition(".")[0], base.__name__))
        if framework is None:
            continue
        if own not in ("numpy", framework):
            raise TypeError(f"device belongs to {framework}, but the buffers belong to {own}")
        return framework
    raise TypeError(
        "device must be a string or a device of PyTorch, Paddle, JAX or CuPy, "
        f"not {type(device).__name__}"
    )


def dtype_in(framework: str, dtype: Any) -> Any:
    """The framework's object for a type that is its own, or NumPy's."""
    if framework in _TAKE_STRINGS and _package_of(dtype) == "numpy":
        return getattr(importlib.import_module(framework), dtype.name)
    return dtype


def move(buffer: Any, framework: str, device: Any) -> Any:
    """Copies all from the first element to the last, since the strides can decide the engine."""
    module = importlib.import_module(framework)
    if framework == "jax":  # Its arrays have no strides.
        return module.device_put(buffer, device)
    if _package_of(buffer) in ("numpy", "cupy"):
        return _move_array(buffer, module, device)
    if framework == "torch":
        flat = buffer.as_strided([_extent(buffer.shape, buffer.stride())], [1])
        moved = flat.to(module.device(device))
        return buffer if moved is flat else moved.as_strided(buffer.shape, buffer.stride())
    shape, strides = buffer.shape, buffer.strides
    if 0 in shape or buffer.is_contiguous():
        return buffer.to(device)
    flat = module.as_strided(buffer, [_extent(shape, strides)], [1], buffer.offset)
    return module.as_strided(flat.clone().to(device), shape, strides)


def _move_array(array: Any, module: Any, device: Any) -> Any:
    if array.itemsize == 1:  # Few frameworks take the types of ml_dtypes.
        array = array.view("uint8")
    if min(array.strides, default=0) < 0:
        array = array.copy()
    shape, strides = array.shape, [stride // array.itemsize for stride in array.strides]
    flat = _view(array, [_extent(shape, strides)], [1])
    if module.__name__ == "cupy":
        with device:
            return _view(module.asarray(flat), shape, strides)
    if module.__name__ == "paddle":
        if flat.size == 0 or array.flags.c_contiguous:
            return module.to_tensor(array, place=device)
        return module.as_strided(module.to_tensor(flat, place=device), shape, strides)
    # PyTorch has no read-only tensors, so such an array is copied even to the CPU.
    is_read_only = not flat.flags.writeable
    if is_read_only:
        memory = (ctypes.c_char * flat.nbytes).from_address(flat.ctypes.data)
        flat = importlib.import_module("numpy").frombuffer(memory, flat.dtype)
    moved = module.from_numpy(flat).to(module.device(device), copy=is_read_only)
    return moved.as_strided(shape, strides)


def _view(array: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
    tricks = importlib.import_module(f"{_package_of(array)}.lib.stride_tricks")
    return tricks.as_strided(array, tuple(shape), tuple(n * array.itemsize for n in strides))


def _extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _package_of(value: object) -> str:
    """The framework that defines its class, or a base class."""
    for base in type(value).__mro__:
        package = base.__module__.partition(".")[0]
        if package in ("numpy", "jaxlib", *_DEVICES.values()):
            return "jax" if package == "jaxlib" else package
    return ""
