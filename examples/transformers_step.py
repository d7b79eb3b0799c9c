"""Times a training step of two transformers models, before and after the one-line change.

The models have the shapes of Llama 3 8B and Qwen3 30B A3B, but only a few layers, and random
bfloat16 weights. The batch is one row of documents packed end to end, which only its position ids
tell apart. A step is forward, loss and backward.
"""

import argparse
import gc
import random
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

import instride.transformers  # noqa: F401
from common import match_cpu_threads, why_no_gpu

MODELS: dict[str, dict[str, Any]] = {
    "Llama 3 8B": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    "Qwen3 30B A3B": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
    },
}
TINY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 32,
    "num_experts": 16,
    "head_dim": 8,
}
WARM_UP = 2


def packed_batch(tokens: int, vocabulary: int, device: str) -> dict[str, Tensor]:
    """Document lengths are log-uniform, from 1/128 to 1/4 of the row."""
    draw, lengths = random.Random(0), list[int]()
    while sum(lengths) < tokens:
        lengths.append(max(1, int(tokens / 2 ** draw.uniform(2, 7))))
    positions = torch.cat([torch.arange(n) for n in lengths])[None, :tokens].to(device)
    ids = torch.randint(vocabulary, (1, tokens), device=device)
    labels = ids.masked_fill(positions == 0, -100)
    return {"input_ids": ids, "position_ids": positions, "labels": labels}


def step(model: Any, batch: dict[str, Tensor]) -> Tensor:
    model.zero_grad()
    loss: Tensor = model(**batch, use_cache=False).loss
    torch.autograd.backward(loss)
    return loss.detach()


def milliseconds(model: Any, batch: dict[str, Tensor]) -> float:
    if model.device.type != "cuda":
        began = time.perf_counter()
        step(model, batch)
        return (time.perf_counter() - began) * 1e3
    event: Any = torch.cuda.Event
    start, end = event(enable_timing=True), event(enable_timing=True)
    start.record()
    step(model, batch)
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def report(name: str, model: Any, batch: dict[str, Tensor], steps: int) -> None:
    on_gpu = model.device.type == "cuda"
    for _ in range(WARM_UP):
        loss = step(model, batch).item()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    median = statistics.median(milliseconds(model, batch) for _ in range(steps))
    peak = f"  peak {torch.cuda.max_memory_allocated() / 2**30:5.1f} GiB" if on_gpu else ""
    print(f"  {name:<18} loss {loss:.4f}  step {median:7.1f} ms{peak}", flush=True)


def compare(name: str, options: argparse.Namespace) -> None:
    shape = MODELS[name]
    if options.tiny:
        shape = {key: TINY.get(key, value) for key, value in shape.items()}
    config = transformers.AutoConfig.for_model(
        **shape, num_hidden_layers=options.layers, max_position_embeddings=options.tokens
    )
    torch.manual_seed(0)
    with torch.device(options.device):
        auto: Any = transformers.AutoModelForCausalLM
        model = auto.from_config(config, dtype=torch.bfloat16).train()
    batch = packed_batch(options.tokens, config.vocab_size, options.device)
    documents = int((batch["position_ids"] == 0).sum())
    print(f"{name}: {options.layers} layers, {options.tokens} tokens, {documents} documents")

    has_experts = "num_experts" in shape
    stock = model.config._attn_implementation
    if has_experts:
        stock += f", {model.config._experts_implementation}"
    report(stock, model, batch, options.steps)
    model.set_attn_implementation("instride")
    if has_experts:
        model.set_experts_implementation("instride")
    report("instride", model, batch, options.steps)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is one")
    parser.add_argument("--tiny", action="store_true", help="narrow models, as always on a CPU")
    parser.add_argument("--tokens", type=int, help="default: 16384, or 256 for narrow models")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=7, help="timed steps")
    options = parser.parse_args(arguments)
    reason = why_no_gpu()
    if options.device == "cuda" and reason:
        parser.error(reason)
    options.device = options.device or ("cpu" if reason else "cuda")
    options.tiny |= options.device == "cpu"
    if options.tokens is None:
        options.tokens = 256 if options.tiny else 16384
    if min(options.tokens - 1, options.layers, options.steps) < 1:
        parser.error("--layers and --steps must be at least 1, and --tokens at least 2")

    if options.device == "cpu":
        match_cpu_threads()
    where = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{where}, PyTorch {torch.__version__}, transformers {transformers.__version__}")
    for name in MODELS:
        compare(name, options)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
