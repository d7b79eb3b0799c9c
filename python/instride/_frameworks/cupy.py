"""The adapter for CuPy."""

import ctypes
from typing import Any

import cupy

from .._errors import Unsupported
from .arrays import ArrayAdapter

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

# Of the pointer to the strides in a DLTensor.
_STRIDES_OFFSET = 32


class _CuPy(ArrayAdapter):
    # CuPy allocates from the pool of the current device, for that device's current stream.
    def empty(self, dtype: Any, like: Any, *shape: int) -> Any:
        with like.device:
            _check_pool()
            return cupy.empty(shape, dtype)

    def empty_like(self, array: Any) -> Any:
        with array.device:
            _check_pool()
            return cupy.empty_like(array, order="K")

    def capsule(self, array: Any) -> object:
        # The work goes on CuPy's own stream, and -1 asks for no ordering.
        capsule = array.__dlpack__(stream=-1)
        if not array.flags.c_contiguous:
            _correct_strides(capsule, array)
        return capsule


def _check_pool() -> None:
    """A graph keeps an address after its array has gone back to the pool, as a workspace does."""
    stream = cupy.cuda.get_current_stream()
    # The legacy default stream, which has two handles, cannot capture.
    if stream.ptr in (0, 1) or not stream.is_capturing():
        return
    if getattr(cupy.cuda.get_allocator(), "__self__", None) is cupy.get_default_memory_pool():
        raise Unsupported(
            "a graph that is captured with CuPy's default pool would share this call's memory with "
            "later arrays; capture under cupy.cuda.using_allocator(pool.malloc), with a MemoryPool "
            "that nothing else uses and that lives as long as the graph"
        )


def _correct_strides(capsule: object, array: Any) -> None:
    """CuPy 14 divides strides by the element's size as unsigned numbers, and drops a remainder."""
    size = array.itemsize
    for axis, stride in enumerate(array.strides):
        if stride % size != 0 and array.shape[axis] > 1:
            raise BufferError(f"its stride of {stride} bytes is no multiple of its element's size")
        if stride < 0:
            field = _capsule_pointer(capsule, b"dltensor") + _STRIDES_OFFSET
            ctypes.POINTER(ctypes.c_int64).from_address(field)[axis] = stride // size


def _current_stream(index: int) -> int:
    stream: int = cupy.cuda.get_current_stream(index).ptr
    return stream


ADAPTER = _CuPy(cupy.ndarray, _current_stream)
