"""Causal attention on views of a fused QKV projection, in the shapes of a Llama 3 8B layer."""

import torch

import instride
from instride._bench.suite import match_cpu_threads, why_no_gpu
from instride._bench.timing import Call, median_times
from instride._reference import check_attention

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128


def main() -> None:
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

    out, lse = instride.attention(q, k, v, causal=True, return_lse=True)

    print(f"Device:  {where}")
    print(f"Inputs:  q {tuple(q.shape)}, k and v {tuple(k.shape)}, strides {q.stride()}, {dtype}")
    print(f"Engine:  {instride.explain(instride.attention, q, k, v, causal=True).engine}")
    errors = check_attention(out, lse, q, k, v, causal=True)
    print(f"Largest error against float64:\n  out {errors.out}\n  lse {errors.lse}", flush=True)

    def pytorch() -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True, enable_gqa=True
        )

    pytorch()  # Its first call may compile.
    ours, theirs = median_times(
        [Call(lambda: instride.attention(q, k, v, causal=True)), Call(pytorch)], device
    )
    operations = 2 * batch * HEADS * tokens * (tokens + 1) * HEAD_SIZE
    print("Speed:")
    for name, microseconds in (("instride", ours), ("PyTorch", theirs)):
        print(f"  {name:<9}{microseconds:10.0f} µs  {operations / microseconds / 1e6:6.3g} TFLOP/s")
    print(f"  instride runs at {theirs / ours:.2f} times PyTorch's speed")


if __name__ == "__main__":
    main()
