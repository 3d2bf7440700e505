"""An OpenCL program behind an entry point, which is called like any other, on the host's arrays."""

from collections.abc import Iterable, Sequence

import numpy as np

from tunefarm.checking.arguments import Argument
from tunefarm.checking.check import numpy_dtype
from tunefarm.device.arena import memory_bytes
from tunefarm.protocol.opencl_program import OpenCLProgram, Operand
from tunefarm.shipping.entry import Launch

_TYPES = """
struct Launch { const char *function; uint32_t operand_count, axes; size_t global_size[3], local_size[3]; };
/* With no bytes, the buffer at `index`. Otherwise a constant, or else the scalar argument at `index`. */
struct Operand { size_t index, bytes; const void *constant; };
"""


def launch_of(program: OpenCLProgram, arguments: Sequence[Argument]) -> Launch:
    declarations = _TYPES + _tables(program, arguments) + '#include "opencl_launcher.h"'
    return Launch(declarations, "return run_on_device(arguments, ARGUMENTS);", takes_turns=True)


def _tables(program: OpenCLProgram, arguments: Sequence[Argument]) -> str:
    def operand(each: Operand) -> str:
        if each.kind == "constant":
            data = np.array(each.value, each.dtype).tobytes()
            return _braced([0, len(data), f"(const unsigned char[]){_braced(data)}"])
        if each.kind == "scratch":
            return _braced([len(arguments) + each.value])
        argument = arguments[int(each.value)]
        if argument.role == "alias":
            return _braced([argument.same_as])
        return _braced([each.value, numpy_dtype(argument.dtype).itemsize * (argument.role == "scalar")])

    sizes = [memory_bytes(each) * each.has_memory for each in arguments]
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
        "size_t buffer_bytes": [*sizes, *program.scratch_bytes],
        "int is_written": [int(each.role != "input") for each in arguments],
        "struct Launch launches": launches,
        "struct Operand operands": [operand(each) for launch in program.launches for each in launch.operands],
    }
    return "".join(f"static const {name}[] = {_braced(rows)};\n" for name, rows in tables.items())


def _braced(values: Iterable[object]) -> str:
    return f"{{{','.join(map(str, values))}}}"
