"""Compiling a TIR kernel's GPU code without the CUDA driver.

TVM then packs the CUDA source into the library and leaves it to whoever loads that, which takes TVM's
compiler and nvcc on the device. We put the binary in its place, as TVM does when it uses the driver.
"""

import re
import struct

from tunefarm.support.errors import SetupError

_SYMBOL = "__tvm_ffi__library_bin"


def _sized(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


def with_binary(packed: bytes, source: bytes, binary: bytes) -> bytes:
    """TVM's packed imports are their size, then records. The last is a format, signatures and code."""
    body = packed[8:]
    for match in re.finditer(re.escape(_sized(b"cuda")), body):
        record = body[match.end() + 8 :]
        is_last = body[match.end() :] == _sized(record)
        if is_last and record.startswith(_sized(b"cuda")) and record.endswith(_sized(source)):
            signatures = record.removeprefix(_sized(b"cuda")).removesuffix(_sized(source))
            return _sized(body[: match.end()] + _sized(_sized(b"cubin") + signatures + _sized(binary)))
    raise SetupError("This release of TVM packs CUDA code in an unknown way. Install apache-tvm 0.27.")


def c_source(packed: bytes, source: str, binary: bytes) -> str:
    """The C file that holds the packed imports, with `binary` in place of `source`."""
    data = with_binary(packed, source.encode(), binary)
    return f"const unsigned char {_SYMBOL}[] = {{{','.join(map(str, data))}}};\n"
