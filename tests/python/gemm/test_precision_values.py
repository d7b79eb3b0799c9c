"""Every code and every scale, read through a GEMM with the identity matrix."""

import pytest
import torch

import instride
from instride._reference import gguf
from instride._reference.formats import COLUMNS, FORMATS, ROWS
from support.harness import NAN
from support.precision import GGUF, MADE, Operand, gguf_values

pytestmark = pytest.mark.usefixtures("both_weight_only_kernels")
MX = ["mxfp8", "mxfp8_e5m2", "mxfp4"]
sides = pytest.mark.parametrize("side", ["a", "b", "b-stored_across"])


def read(engine, buffers, format, side, dtype):
    """The values of buffers whose lines are rows, as that operand of a GEMM reads them."""
    name, *words = side.split("-")
    operand = Operand("-".join([format, *words]), ROWS)
    length = Operand(format, ROWS).values(buffers, None).shape[1]
    q = operand.wrap(engine, buffers, length, dtype)
    identity = torch.eye(length, dtype=dtype)
    options = {"out_dtype": torch.float32, "engine": engine.name}
    if name == "b":
        return instride.matmul(identity.to(engine.device), q.T, **options).T.cpu()
    # sm90 needs a quantised b, and two operands in fp8_block take its FP8 kernel.
    partner = "fp8_block" if format == "fp8_block" else "mxfp8"
    ones = {"data": identity.to(torch.float8_e4m3fn).view(torch.uint8)}
    ones["scales"] = unit_scales(partner, length, length)
    identity = Operand(partner, COLUMNS).wrap(engine, turned(ones), length, dtype)
    return instride.matmul(q, identity, **options).cpu()


def turned(buffers):
    return {name: x.T for name, x in buffers.items()}


def unit_scales(format, lines, length):
    shape = lines, -(-length // FORMATS[format].block)
    if format == "fp8_block":
        return torch.ones(shape)
    return torch.full(shape, 0x38 if format == "nvfp4" else 127, dtype=torch.uint8)


def buffers_of(format, codes, scales):
    if FORMATS[format].element.per_byte == 2:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    buffers = {"data": codes, "scales": scales}
    return buffers | {"tensor_scale": torch.tensor(3.7)} if format == "nvfp4" else buffers


def every_code_under(format, scales, dtype):
    """A line for each scale. 0 stands in for a value that is not finite, which spoils its line."""
    count = 16 if FORMATS[format].element.per_byte == 2 else 256
    codes = ((torch.arange(256) + torch.arange(len(scales))[:, None]) % count).byte()
    scales = scales[:, None].repeat(1, 256 // FORMATS[format].block)
    values = Operand(format, ROWS).values(buffers_of(format, codes, scales), None)
    return buffers_of(format, codes * values.to(dtype).isfinite(), scales)


def assert_reads(result, values, dtype, exactly):
    """Within a last place of the rounded values, or `exactly` where the type holds them."""
    info, rounded = torch.finfo(dtype), values.to(dtype).double()
    limit = info.eps * rounded.abs().clamp(min=info.tiny).log2().floor().exp2()
    if exactly:
        limit = limit.masked_fill(rounded == values, 0)
    wrong = ~((result - rounded).abs() <= limit)
    if wrong.any():
        line, at = wrong.nonzero()[0].tolist()
        lines = wrong.any(1).nonzero().flatten().tolist()
        pytest.fail(
            f"{int(wrong.sum())} values are wrong, in lines {lines}; element {at} of line {line} "
            f"is {result[line, at].item()}, not {values[line, at].item()}"
        )


def check_codes(engine, format, scales, side, dtype):
    buffers = every_code_under(format, scales, dtype)
    values = Operand(format, ROWS).values(buffers, None)
    assert values.any(1).float().mean() > 0.5
    assert_reads(read(engine, buffers, format, side, dtype), values, dtype, format in MX)


@sides
@pytest.mark.parametrize("format", MADE)
def test_every_code_under_ordinary_scales(engine, dtype, format, side):
    steps = torch.arange(-4, 4)
    if format == "fp8_block":
        scales = 1.37**steps / 448
    else:
        scales = (steps + (0x38 if format == "nvfp4" else 127)).byte()
    check_codes(engine, format, scales, side, dtype)


@sides
@pytest.mark.parametrize("format", MADE)
def test_every_code_under_every_scale(engine, dtype, format, side):
    """In the MX formats, line e has the scale byte e."""
    scales = torch.arange(255).byte()
    if format == "fp8_block":
        scales = (2.001 ** torch.arange(-126.0, 127).double()).float()
    elif format == "nvfp4":
        scales = scales[scales != 0x7F]
    check_codes(engine, format, scales, side, dtype)


@sides
def test_ones_under_the_scale_bytes_0_and_255(engine, side):
    codes = torch.full((2, 32), 0x38, dtype=torch.uint8)
    buffers = buffers_of("mxfp8", codes, torch.tensor([[0], [255]], dtype=torch.uint8))
    least, nan = read(engine, buffers, "mxfp8", side, torch.bfloat16)
    assert (least == 2.0**-127).all() and nan.isnan().all()


@pytest.mark.parametrize("side", ["a", "b"])
@pytest.mark.parametrize(
    ("format", "part", "bits"),
    [
        *((format, "data", code) for format in ("mxfp8", "fp8_block") for code in (0x7F, 0xFF)),
        *(("mxfp8_e5m2", "data", code) for code in (0x7C, 0xFC, 0x7D, 0xFF)),
        *((format, "scales", 0xFF) for format in (*MX, "nvfp4")),
        ("nvfp4", "scales", 0x7F),
        ("fp8_block", "scales", NAN),
    ],
)
def test_nan_and_infinity_reach_their_own_line_alone(engine, dtype, side, format, part, bits):
    buffers = buffers_of(format, torch.full((40, 256), 2).byte(), unit_scales(format, 40, 256))
    expected = read(engine, buffers, format, side, dtype)
    buffers[part][17, 1] = bits
    result = read(engine, buffers, format, side, dtype)
    values = Operand(format, ROWS).values(buffers, None)
    special = ~values.isfinite()
    torch.testing.assert_close(result[special], values[special], equal_nan=True)
    others = torch.arange(40) != 17
    assert special.any() and expected.all() and torch.equal(result[others], expected[others])


@pytest.mark.parametrize("format", GGUF)
def test_every_value_of_every_byte_of_a_gguf_block(engine, dtype, format):
    """But for its scales, whose sizes run from subnormal ones up."""
    block = gguf.BLOCKS[format]
    sizes = torch.logspace(-4, 2, 256)
    data = gguf.random_lines(format, sizes, 512, torch.Generator().manual_seed(0))
    places = torch.arange(data.shape[1])
    is_field = torch.isin(places % block.size // 2 * 2, torch.tensor([*block.fields]))
    is_field |= torch.isin(places % block.size, torch.tensor([*block.other_scales]))
    data = data.where(is_field, ((torch.arange(256)[:, None] + 37 * places) % 256).byte())
    result = read(engine, {"data": data}, format, "b", dtype)
    assert_reads(result, gguf_values(data, format), dtype, exactly=False)
