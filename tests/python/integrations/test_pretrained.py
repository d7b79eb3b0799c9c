"""Q, K and V as the views that pretrained models make of real text.

The models come from the Hugging Face hub. For a machine with no network, write the views with
`python -m integrations.test_pretrained FILE` in tests/python elsewhere, and name
the file in INSTRIDE_TEST_VIEWS.
"""

import functools
import io
import os
import sys

import pytest
import torch

# Each model's type, and the layers that are kept.
MODELS = {
    "openai-community/gpt2": (torch.float16, [0, 4, 7, 11]),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (torch.bfloat16, [0, 3, 11, 18, 24, 29]),
}

TEXT = """\
A canal lock lifts a boat without any engine. It is a short stretch of water with a pair of \
gates at each end, and the gates point upstream, so that the weight of the water presses them \
shut. A boat that is going uphill enters at the lower level, and the crew closes the gates \
behind it. They then wind up the paddles, which are small shutters near the bottom of the upper \
gates. Water runs in, the boat rises, and after five or ten minutes the two levels match. Only \
then will the upper gates move, because a difference of even two inches holds them with more \
force than a person has.

Every passage sends one lockful of water downhill: about 25,000 gallons in a narrow lock, and \
twice that in a broad one. The highest stretch of a canal therefore loses water at both ends, \
and it must be fed from reservoirs or by pumps. In a dry summer the keepers ask boats to wait \
and share a lock, or to take turns, one going up and then one going down, so that no lockful is \
wasted.

Why not build a single deep lock in place of ten shallow ones? The deep lock would be quicker, \
but it would use ten times as much water for each boat, and its lower gates would be too heavy \
to open by hand. Builders who faced a steep hill chose a flight of locks, with a pond beside \
each to hold the water that came down from above. A crew that knows its work sends one person \
ahead to prepare the next lock, and climbs the whole hill before lunch."""


def capture_views(model_name):
    """The arguments of the kept layers' attention calls."""
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    dtype, layers = MODELS[model_name]
    captured = []

    def record(module, query, key, value, *args, **options):
        if module.layer_idx in layers:
            q, k, v = (x.transpose(1, 2) for x in (query, key, value))
            captured.append({"q": q, "k": k, "v": v, "scale": options.get("scaling")})
        return sdpa_attention_forward(module, query, key, value, *args, **options)

    transformers.AttentionInterface.register("record", record)
    model = transformers.AutoModel.from_pretrained(
        model_name, dtype=dtype, attn_implementation="record"
    )
    tokens = transformers.AutoTokenizer.from_pretrained(model_name)(TEXT, return_tensors="pt")
    with torch.no_grad():
        model(tokens["input_ids"], use_cache=False)
    return captured


@functools.cache
def views(model_name, device):
    """torch.load moves whole storages, so the views keep their strides and offsets."""
    path = os.environ.get("INSTRIDE_TEST_VIEWS")
    if path:
        return torch.load(path, map_location=device)[model_name]
    pytest.importorskip("transformers")
    saved = io.BytesIO()
    try:
        torch.save(capture_views(model_name), saved)
    except OSError as error:
        pytest.skip(f"cannot download {model_name}, and INSTRIDE_TEST_VIEWS is unset: {error}")
    saved.seek(0)
    return torch.load(saved, map_location=device)


@pytest.mark.parametrize("model_name", MODELS)
def test_views_of_a_pretrained_model(engine, model_name):
    layers = views(model_name, engine.device)
    assert len(layers) == len(MODELS[model_name][1])
    for layer in layers:
        q, k, v = layer["q"], layer["k"], layer["v"]
        if "gpt2" in model_name:
            assert q.stride(1) == v.stride(1) == 3 * 768, "slices of one fused projection"
        engine.check(q, k, v, causal=True, scale=layer["scale"])
        engine.check(q[:, -1:], k, v, causal=True, scale=layer["scale"])


if __name__ == "__main__":
    torch.save({name: capture_views(name) for name in MODELS}, sys.argv[1])
