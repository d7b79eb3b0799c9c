"""`append_to_cache`, to the bit. Each check also compares all that surrounds the new rows."""

import ml_dtypes
import numpy as np
import pytest
import torch

import instride
from instride._reference import cache
from support.harness import same_bits
from support.observers import INT32_MAX
from support.reference import check_attention
from support.serving import LAYOUTS, NAN_CODE, Append, on_host

LENGTHS = [(1, 77), (40, 100), (0, 9), (5, 5), (17, 33)]
types = pytest.mark.parametrize("e4m3", [None, "each"], ids=["16-bit", "E4M3"])
caches = pytest.mark.parametrize("page_size", [16, None], ids=["paged", "unpaged"])


@types
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("page_size", [None, 1, 3, 16, 100])
def test_page_sizes(engine, page_size, packed, e4m3):
    Append(engine, LENGTHS, page_size=page_size, packed=packed, e4m3=e4m3).check()
    options = {"gap": 2, "index": torch.int64, "dtype": torch.float16}
    Append(engine, LENGTHS, page_size=page_size, packed=packed, e4m3=e4m3, **options).check()


@types
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(engine, layout, e4m3):
    Append(engine, LENGTHS, layout=layout, e4m3=e4m3).check()
    Append(engine, LENGTHS, new_layout=layout, packed=False, e4m3=e4m3).check()


@types
@pytest.mark.parametrize(
    ("kv_heads", "d", "dv"), [(1, 1, 1), (3, 72, 35), (8, 192, 128), (1, 576, 512), (40, 8, 24)]
)
def test_head_shapes(engine, kv_heads, d, dv, e4m3):
    Append(engine, LENGTHS, kv_heads=kv_heads, d=d, dv=dv, e4m3=e4m3).check()


@pytest.mark.parametrize("e4m3", [None, "no", "one"])
def test_float32_and_fewer_scales(engine, e4m3):
    Append(engine, LENGTHS, dtype=torch.float32, e4m3=e4m3).check()


def test_many_sequences(engine):
    Append(engine, [(i % 3, 2 + i % 7) for i in range(1500)], page_size=4, d=8).check()


@pytest.mark.parametrize("scale", [1.0, 0.3, 700.0])
def test_every_16_bit_value_is_rounded_and_saturated(engine, dtype, scale):
    new = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(1, 512, 2, 64)
    with np.errstate(all="ignore"):
        quotient = (new.float().numpy() / np.float32(scale)).clip(-448, 448)
    expected = torch.from_numpy(quotient.astype(ml_dtypes.float8_e4m3fn).view(np.uint8))
    k, v = (torch.zeros(new.shape, dtype=torch.uint8, device=engine.device) for _ in "kv")
    scales = dict.fromkeys(["k_scale", "v_scale"], engine.floats([scale]))
    float8 = (x.view(torch.float8_e4m3fn) for x in (k, v))
    x = new.to(engine.device)
    instride.append_to_cache(x, x, *float8, engine.ints([512]), engine=engine.name, **scales)
    for codes in (k.cpu(), v.cpu(), cache.encode(new, torch.tensor([scale]))):
        assert torch.equal(codes[new.isfinite()], expected[new.isfinite()])
        assert (codes[~new.isfinite()] % 128 == NAN_CODE).all()


@caches
def test_rows_outside_the_room_are_dropped(engine, page_size):
    call = Append(engine, [(6, 30)] * 6, page_size=page_size, index=torch.int64)
    before = call.buffers()
    call.arguments["seqlens_k"].copy_(
        engine.ints([0, -1, 38, 2**32 + 9, -(2**63), 2**63 - 1], torch.int64)
    )
    call.check()
    assert same_bits(call.buffers(), before)
    call.arguments["seqlens_k"].copy_(engine.ints([2, 34, 37, 32, 6, 1]))
    call.check()
    assert not same_bits(call.buffers(), before)


def test_rows_whose_entry_names_no_page_are_dropped(engine):
    call = Append(engine, [(40, 45)] * 2, index=torch.int64)
    table, pages = call.arguments["page_table"], len(call.arguments["k_cache"])
    table[0, 0], table[0, 2], table[1, 0], table[1, 1] = -1, pages, 2**32 + 1, -(2**63)
    call.check()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("cu_seqlens_q", [-5, 3, 20, INT32_MAX]),
        ("cu_seqlens_q", [INT32_MAX] * 4),
        ("cu_seqlens_q", [4, 4, 9, 10]),
        ("seqlens_q", [-1, 11, INT32_MAX]),
    ],
    ids=str,
)
def test_corrupt_offsets_and_counts_append_nan(engine, name, values):
    call = Append(engine, [(10, 40)] * 3)
    call.arguments[name] = engine.ints(values)
    call.check()


@caches
def test_nothing_to_write_or_nowhere_to_write_it(engine, page_size):
    call = Append(engine, [(0, 5), (0, 0)], page_size=page_size)
    call.check()
    call = Append(engine, [(3, 5)], page_size=page_size)
    before = call.buffers()
    call.run(**{name: call.arguments[name][:, :0] for name in ("k_cache", "v_cache")})
    assert same_bits(call.buffers(), before)


def test_slices_of_a_fused_projection_go_into_one_pool(engine):
    _, k, v = engine.randn(2, 3, 8, 64).split([4, 2, 2], dim=2)
    pool = torch.zeros(4, 2, 2, 2, 64, dtype=k.dtype, device=engine.device)
    table = engine.ints([[3, 1], [0, 2]])
    options = {"page_table": table, "engine": engine.name}
    instride.append_to_cache(k, v, *pool.unbind(1), engine.ints([3, 4]), **options)
    stored = pool[table.long()].transpose(1, 2).flatten(2, 3)  # (B, k or v, keys, Hk, D)
    new = torch.stack([k, v], 1)
    assert torch.equal(stored[0, :, :3], new[0]) and torch.equal(stored[1, :, 1:], new[1])
    assert not stored[0, :, 3].any() and not stored[1, :, 0].any()


@types
def test_attention_reads_what_was_appended_chunk_by_chunk(engine, e4m3):
    call = Append(engine, [(90, 90)], packed=False, page_size=3, e4m3=e4m3)
    given, q = call.arguments, engine.randn(1, 90, 4, 64)
    shared = {name: given.get(name) for name in ("page_table", "k_scale", "v_scale")}
    outs = []
    for first, end in [(0, 80), (80, 81), (81, 85), (85, 90)]:
        lengths = engine.ints([end])
        call.run(seqlens_k=lengths, **{x: given[x][:, first:end] for x in "kv"})
        tensors = q[:, first:end], given["k_cache"], given["v_cache"]
        outs.append(engine.run(*tensors, causal=True, seqlens_k=lengths, **shared)[0])
    k, v = given["k"], given["v"]
    if e4m3:
        k, v = cache.encode(k, shared["k_scale"]), cache.encode(v, shared["v_scale"])
    del shared["page_table"]
    check_attention(*on_host((torch.cat(outs, 1), None, q, k, v)), causal=True, **on_host(shared))


def by_slots(call, index):
    """The arguments of a packed, paged `Append`, with a slot for each row. Unused rows have -1."""
    x = dict(call.arguments)
    names = "page_table", "cu_seqlens_q", "seqlens_q", "seqlens_k"
    table, starts, counts, ends = (x.pop(name).tolist() for name in names)
    size, slots = x["k_cache"].shape[1], [-1] * len(x["k"])
    for pages, start, count, end in zip(table, starts, counts, ends, strict=False):
        for row, key in enumerate(range(end - count, end), start):
            slots[row] = pages[key // size] * size + key % size
    return x | {"slot_mapping": call.engine.ints(slots, index), "engine": call.engine.name}


@types
@pytest.mark.parametrize("index", [torch.int32, torch.int64])
@pytest.mark.parametrize(("page_size", "layout"), [(16, "head-major"), (3, "shifted")])
def test_slots_write_what_the_table_does(engine, page_size, layout, index, e4m3):
    call = Append(engine, LENGTHS, page_size=page_size, layout=layout, gap=2, e4m3=e4m3)
    expected, x = call.expected(), by_slots(call, index)
    unused = (x["slot_mapping"] < 0).nonzero()[:3, 0]
    outside = [x["k_cache"][..., 0, 0].numel(), torch.iinfo(index).max, torch.iinfo(index).min]
    x["slot_mapping"][unused] = engine.ints(outside, index)
    instride.append_to_cache(**x)
    assert same_bits(call.buffers(), expected)


def test_slots_under_torch_compile(engine):
    call = Append(engine, LENGTHS, gap=1)
    expected, x = call.expected(), by_slots(call, torch.int64)
    torch.compile(lambda: instride.append_to_cache(**x), backend="aot_eager", fullgraph=True)()
    assert same_bits(call.buffers(), expected)


def test_slots_refuse_what_contradicts_them(engine):
    call = Append(engine, LENGTHS, gap=1)
    x = by_slots(call, torch.int32)
    for name in ("seqlens_k", "page_table", "cu_seqlens_q", "seqlens_q"):
        with pytest.raises(ValueError, match=f"slot_mapping.*{name}"):
            instride.append_to_cache(**x | {name: call.arguments[name]})
    with pytest.raises(ValueError, match="slot_mapping has shape"):
        instride.append_to_cache(**x | {"slot_mapping": x["slot_mapping"][1:]})
    with pytest.raises(TypeError, match="seqlens_k"):
        instride.append_to_cache(**x | {"slot_mapping": None})
