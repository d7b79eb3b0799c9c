"""The handler's side of XLA's binary interface."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import instride
from support.jax_calls import jax, jnp

# Each of our structs: XLA's name for it, and for each member.
STRUCTS = {
    "Version": ("Api_Version", "major=major_version minor=minor_version"),
    "Metadata": ("Metadata", "version=api_version traits=traits"),
    "MetadataExtension": ("Metadata_Extension", "base.kind=extension_base.type metadata=metadata"),
    "Buffer": ("Buffer", "type=dtype data=data rank=rank shape=dims"),
    "Buffers": ("Args", "size=size buffers=args"),
    "String": ("ByteSpan", "data=ptr size=len"),
    "Scalar": ("Scalar", "type=dtype value=value"),
    "Array": ("Array", "type=dtype size=size data=data"),
    "Dictionary": ("Attrs", "size=size kinds=types names=names values=attrs"),
    "NewError": ("Error_Create_Args", "message=message code=errc"),
    "Question<void*>": ("Stream_Get_Args", "context=ctx answer=stream"),
    "Question<int>": ("DeviceOrdinal_Get_Args", "context=ctx answer=device_ordinal"),
    "Api": (
        "Api",
        "make_error=XLA_FFI_Error_Create get_stream=XLA_FFI_Stream_Get "
        "get_device=XLA_FFI_DeviceOrdinal_Get",
    ),
    "CallFrame": (
        "CallFrame",
        "header.extensions=extension_start api=api context=ctx operands=args results=rets "
        "results.size=rets.size results.buffers=rets.rets attributes=attrs",
    ),
}

CONSTANTS = """
    kMajorVersion=API_MAJOR kCapturable=HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE
    ExtensionKind::metadata=Extension_Metadata
    AttributeKind::array=AttrType_ARRAY AttributeKind::dictionary=AttrType_DICTIONARY
    AttributeKind::scalar=AttrType_SCALAR AttributeKind::string=AttrType_STRING
    ErrorCode::invalid_argument=Error_Code_INVALID_ARGUMENT ErrorCode::internal=Error_Code_INTERNAL
    ErrorCode::resource_exhausted=Error_Code_RESOURCE_EXHAUSTED
    ErrorCode::unimplemented=Error_Code_UNIMPLEMENTED
    ElementType::int32=DataType_S32 ElementType::int64=DataType_S64
    ElementType::uint32=DataType_U32 ElementType::float16=DataType_F16
    ElementType::float32=DataType_F32 ElementType::float64=DataType_F64
    ElementType::bfloat16=DataType_BF16
"""


@pytest.mark.skipif(shutil.which("c++") is None, reason="needs a C++ compiler")
def test_the_declarations_match_the_header_of_jaxlib():
    lines = ['#include "bindings/xla/ffi.hpp"', '#include "xla/ffi/api/c_api.h"']
    lines.append("using namespace instride::xla::ffi;")
    for ours, (theirs, members) in STRUCTS.items():
        for pair in members.split():
            sides = list(zip((ours, f"XLA_FFI_{theirs}"), pair.split("="), strict=True))
            for measure in "offsetof({}, {})", "sizeof({}{{}}.{})":
                left, right = (measure.format(*side) for side in sides)
                lines.append(f"static_assert({left} == {right});")
    for pair in CONSTANTS.split():
        lines.append("static_assert(int({}) == XLA_FFI_{});".format(*pair.split("=")))
    folders = Path(__file__).parents[3] / "src", jax.ffi.include_dir()
    command = "c++", "-std=c++20", "-fsyntax-only", "-fpermissive", "-w", "-xc++", "-"
    done = subprocess.run(
        [*command, *[f"-I{folder}" for folder in folders]],
        input="\n".join(lines),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


class Attribute(np.ndarray):
    """`ffi_call` hashes and compares what a dictionary holds."""

    __hash__, __eq__ = object.__hash__, object.__eq__


def view(buffer, offset=0, rows=4):
    return np.array([buffer, 2, 32, offset, rows, 4, 4, 1], np.int64).view(Attribute)


@pytest.mark.parametrize(
    ("message", "operation", "a"),
    [
        ("transmogrify", "transmogrify", view(0)),
        ("out has shape", "matmul", view(0, rows=3)),
        ("a names no buffer", "matmul", view(3)),
        ("a reaches outside its buffer", "matmul", view(0, offset=1)),
        ("a is of the wrong kind", "matmul", "rows"),
    ],
)
def test_a_refused_custom_call_is_an_error_of_xla(message, operation, a):
    x = jax.device_put(np.eye(4, dtype=np.float32), jax.devices("cpu")[0])
    assert (instride.matmul(x, x) == x).all()  # This registers the handler.
    results = [jax.ShapeDtypeStruct((4, 4), jnp.float32), jax.ShapeDtypeStruct((2**24,), jnp.uint8)]
    call = jax.ffi.ffi_call("instride", results)
    arguments = {"a": a, "b": view(0), "out": view(1)}
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(call(x, operation=operation, arguments=arguments))
