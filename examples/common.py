"""What the examples share: the choice of a device, and generated text to train on."""

import os
import random

import torch

import instride

# One word of each line, in this order, makes a sentence.
_GRAMMAR = (
    "The A Each Every Another That One No",
    "old small quiet heavy narrow yellow patient distant clever restless wooden northern",
    "miller sailor teacher barge engine heron farmer weaver doctor painter badger keeper",
    "often rarely slowly always gladly never sometimes quickly",
    "carries watches follows mends paints weighs finds counts leaves crosses opens remembers",
    "the a some her his their this our",
    "basket ladder letter bridge garden lantern barrel window anchor blanket orchard wagon",
    "near behind under beside beyond above outside past",
    "the",
    "river. market. harbour. meadow. chapel. station. forest. village. quarry. tower.",
)


def why_no_gpu() -> str | None:
    if not torch.cuda.is_available():
        return "PyTorch sees no GPU"
    x = torch.empty(1, 1, 1, 64, device="cuda", dtype=torch.bfloat16)
    try:
        instride.explain(instride.attention, x, x, x)
    except (RuntimeError, ValueError) as error:
        return f"instride cannot use the GPU: {error}"
    return None


def match_cpu_threads() -> None:
    """Gives PyTorch as many threads as the `cpu` engine takes."""
    chosen = os.environ.get("INSTRIDE_NUM_THREADS", "")
    count = int(chosen) if chosen.isdecimal() else 0
    torch.set_num_threads(count or len(os.sched_getaffinity(0)))


def paragraphs() -> list[bytes]:
    """A thousand, each of 2 to 8 sentences, and the same on every machine."""
    chance = random.Random(0)  # Only its `random` keeps one sequence in every version of Python.
    lines = [line.split() for line in _GRAMMAR]

    def below(count: int) -> int:
        return int(chance.random() * count)

    return [
        " ".join(words[below(len(words))] for words in lines * (2 + below(7))).encode()
        for _ in range(1000)
    ]
