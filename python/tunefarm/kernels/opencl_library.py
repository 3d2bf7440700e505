"""An OpenCL artifact as a shared library, which is called like any exported kernel, on the host's arrays."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from tunefarm.checking.arguments import Argument
from tunefarm.checking.check import numpy_dtype
from tunefarm.kernels.toolchain import run_tool
from tunefarm.pool import Scratch
from tunefarm.protocol.opencl_program import OpenCLProgram, Operand
from tunefarm.tvm_api.entry_point import c_type, entry_source, unpacked
from tunefarm.tvm_api.runtime import NATIVE

_TYPES = """
#include <stddef.h>
struct Launch { const char *function; uint32_t operand_count, axes; size_t global_size[3], local_size[3]; };
/* With no bytes, the buffer at `index`. Otherwise a constant, or else the scalar argument at `index`. */
struct Operand { size_t index, bytes; const void *constant; };
"""


def library_of(program: OpenCLProgram, arguments: Sequence[Argument], compiler: str) -> bytes:
    values = [
        f"&({c_type(each)}){{{expression}}}" if each.role == "scalar" else expression
        for each, expression in zip(arguments, unpacked(arguments), strict=True)
    ]
    declarations = _TYPES + _tables(program, arguments) + (NATIVE / "opencl_launcher.h").read_text()
    body = f"if (tunefarm_launch((void *[]){_braced(values)}, {len(values)})) return -1;"
    with Scratch() as scratch:
        (scratch.path / "kernel.c").write_text(entry_source(arguments, declarations, body))
        run_tool(compiler, "-O1", "-shared", "-fPIC", "kernel.c", "-ldl", "-o", "kernel.so", cwd=scratch.path)
        return (scratch.path / "kernel.so").read_bytes()


def _tables(program: OpenCLProgram, arguments: Sequence[Argument]) -> str:
    def operand(each: Operand) -> str:
        if each.kind == "constant":
            data = np.array(each.value, each.dtype).tobytes()
            return _braced([0, len(data), f"(const unsigned char[]){_braced(data)}"])
        if each.kind == "scratch":
            return _braced([len(arguments) + each.value])
        argument = arguments[int(each.value)]
        return _braced([each.value, numpy_dtype(argument.dtype).itemsize * (argument.role == "scalar")])

    sizes = [
        0 if each.role == "scalar" else math.prod(each.shape) * numpy_dtype(each.dtype).itemsize
        for each in arguments
    ]
    launches = [
        _braced(
            [
                *(f'"{each.function}"', len(each.operands), len(each.global_size)),
                *(_braced(each.global_size), _braced(each.local_size or [0])),
            ]
        )
        for each in program.launches
    ]
    tables: dict[str, Iterable[object]] = {
        "unsigned char source": program.source.encode() + b"\0",
        "unsigned char options": " ".join(program.options).encode() + b"\0",
        "size_t sizes": [*sizes, *program.scratch_bytes],
        "int is_written": [int(each.role != "input") for each in arguments],
        "struct Launch launches": launches,
        "struct Operand operands": [operand(each) for launch in program.launches for each in launch.operands],
    }
    return "".join(f"static const {name}[] = {_braced(rows)};\n" for name, rows in tables.items())


def _braced(values: Iterable[object]) -> str:
    return f"{{{','.join(map(str, values))}}}"
