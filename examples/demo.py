"""Causal attention on views of a fused QKV projection, in the shapes of a Llama 3 8B layer."""

import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import instride
from common import match_cpu_threads, why_no_gpu

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
CHECKED_ROWS = 64


def last_rows_in_float64(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The plain formula, for the queries that see the most keys."""
    k, v = (x.double().repeat_interleave(HEADS // KV_HEADS, dim=2) for x in (k, v))
    logits = torch.einsum("bqhd,bkhd->bhqk", q[:, -CHECKED_ROWS:].double(), k) * HEAD_SIZE**-0.5
    keys = torch.arange(k.shape[1], device=k.device)
    logits.masked_fill_(keys > keys[-CHECKED_ROWS:, None], -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", logits.softmax(-1), v)


def median_microseconds(call: Callable[[], Tensor], on_gpu: bool) -> float:
    """A GPU gets its calls in batches, so that the host's time hides behind them."""
    batch, times = 20 if on_gpu else 1, []
    for _ in range(7):
        start = time.perf_counter()
        for _ in range(batch):
            call()
        if on_gpu:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / batch * 1e6)
    return statistics.median(times)


def main() -> int:
    if reason := why_no_gpu():
        device, dtype, batch, tokens = torch.device("cpu"), torch.float32, 1, 1024
        where = f"the CPU, because {reason}"
        match_cpu_threads()
    else:
        device, dtype, batch, tokens = torch.device("cuda"), torch.bfloat16, 2, 4096
        where = torch.cuda.get_device_name()

    torch.manual_seed(0)
    qkv = torch.randn(batch, tokens, HEADS + 2 * KV_HEADS, HEAD_SIZE, device=device, dtype=dtype)
    q, k, v = qkv.split_with_sizes([HEADS, KV_HEADS, KV_HEADS], dim=2)  # Views: nothing is copied.

    def ours() -> Tensor:
        out: Tensor = instride.attention(q, k, v, causal=True)
        return out

    def theirs() -> Tensor:
        by_head = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out = scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2)

    print(f"Device:  {where}")
    print(f"Inputs:  q {tuple(q.shape)}, k and v {tuple(k.shape)}, strides {q.stride()}, {dtype}")
    print(f"Engine:  {instride.explain(instride.attention, q, k, v, causal=True)}", flush=True)

    exact = last_rows_in_float64(q, k, v)
    operations = 2 * batch * HEADS * tokens * (tokens + 1) * HEAD_SIZE
    errors, times = [], []
    print(f"Speed, and the largest error against float64 in the last {CHECKED_ROWS} rows:")
    for name, call in (("instride", ours), ("PyTorch", theirs)):
        errors.append((call()[:, -CHECKED_ROWS:] - exact).abs().max().item())
        times.append(median_microseconds(call, device.type == "cuda"))
        rate = operations / times[-1] / 1e6
        print(f"  {name:<9}{times[-1]:10.0f} µs  {rate:6.3g} TFLOP/s  error {errors[-1]:.1e}")
    print(f"  instride runs at {times[1] / times[0]:.2f} times PyTorch's speed")
    one_rounding = torch.finfo(dtype).eps * exact.abs().max().item()
    return 0 if errors[0] <= 2 * errors[1] + one_rounding else 1


if __name__ == "__main__":
    sys.exit(main())
