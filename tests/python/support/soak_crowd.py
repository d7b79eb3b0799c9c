"""Runs calls at once from several threads, and on a GPU beside a kernel that holds most of it."""

import contextlib
import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from support.observers import ask_driver

# It counts naps, not time, because other processes take turns on the card.
_SOURCE = b"""
extern "C" __global__ void occupy(int naps, int spread) {
  for (int left = naps + blockIdx.x % 8 * spread; left > 0; --left) __nanosleep(1000);
}
"""
_GATE_NAPS = 2500  # Long enough for the threads to queue their calls.


def compile_competitor(major, minor):
    from cuda.bindings import nvrtc

    (program,) = ask_driver(nvrtc.nvrtcCreateProgram, _SOURCE, b"occupy.cu", 0, [], [])
    ask_driver(nvrtc.nvrtcCompileProgram, program, 1, [f"-arch=sm_{major}{minor}".encode()])
    image = bytes(*ask_driver(nvrtc.nvrtcGetCUBINSize, program))
    ask_driver(nvrtc.nvrtcGetCUBIN, program, image)
    return image


class _Competitor:
    """Each of its blocks takes half or all of a multiprocessor's shared memory."""

    def __init__(self):
        from cuda.bindings import driver

        self._driver, self._stream = driver, torch.cuda.Stream()
        torch.zeros(1, device="cuda")  # Makes PyTorch's context current.
        card = torch.cuda.get_device_properties()
        self._multiprocessors = card.multi_processor_count
        self._shared_bytes = card.shared_memory_per_block_optin
        (module,) = ask_driver(driver.cuModuleLoadData, compile_competitor(card.major, card.minor))
        (self._kernel,) = ask_driver(driver.cuModuleGetFunction, module, b"occupy")
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        ask_driver(driver.cuFuncSetAttribute, self._kernel, limit, self._shared_bytes)

    def _launch(self, stream, blocks, shared_bytes, naps, spread=0):
        grid = (blocks, 1, 1, 32, 1, 1, shared_bytes, self._driver.CUstream(stream.cuda_stream))
        arguments = ((naps, spread), (ctypes.c_int, ctypes.c_int))
        ask_driver(self._driver.cuLaunchKernel, self._kernel, *grid, arguments, 0)

    def start(self, rng, streams):
        """Holds back `streams` until it starts. Returns the event of its end."""
        self._stream.wait_stream(torch.cuda.current_stream())
        self._launch(self._stream, 1, 0, _GATE_NAPS)
        gate, head_start = self._stream.record_event(), rng.choice([0, 30, 30, 30])
        spared = rng.choice([0, 1, 2, 8, rng.randrange(self._multiprocessors)])
        blocks = max(self._multiprocessors - spared, 1)
        shared_bytes = self._shared_bytes // rng.choice([1, 1, 2])
        self._launch(self._stream, blocks, shared_bytes, rng.randint(100, 800), rng.choice([0, 40]))
        for stream in streams:
            stream.wait_event(gate)
            self._launch(stream, 1, 0, head_start)
        return self._stream.record_event()


class Crowd:
    def __init__(self, size, on_gpu):
        self._pool = ThreadPoolExecutor(size)
        self._streams = [torch.cuda.Stream() if on_gpu else None for _ in range(size)]
        self._competitor = _Competitor() if on_gpu else None

    def run(self, rng, calls):
        """Returns whether all were queued before the competitor ended, or None on the CPU."""
        together = threading.Barrier(len(calls) + 1)

        def work(call, stream):
            with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
                together.wait()
                call()

        futures = [self._pool.submit(work, *x) for x in zip(calls, self._streams, strict=True)]
        try:
            end = self._competitor and self._competitor.start(rng, self._streams)
        finally:
            together.wait()
        errors = [future.exception() for future in futures]
        in_time = None if end is None else not end.query()
        if end is not None:
            torch.cuda.synchronize()
        for error in filter(None, errors):
            raise error
        return in_time
