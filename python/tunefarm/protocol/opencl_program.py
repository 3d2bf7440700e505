"""The artifact of an OpenCL candidate: source for the device to compile, and one call's launches."""

from pathlib import Path
from typing import Literal

import msgspec

FORMAT = "opencl"


class Operand(msgspec.Struct, frozen=True, array_like=True):
    """`value` is the position of an argument or of a scratch buffer, or a constant of type `dtype`."""

    kind: Literal["argument", "scratch", "constant"]
    value: int | float
    dtype: str = ""


class Launch(msgspec.Struct, frozen=True, kw_only=True):
    function: str
    operands: tuple[Operand, ...]
    global_size: tuple[int, ...]  # In work-items.
    local_size: tuple[int, ...] | None  # None leaves it to the driver.


class OpenCLProgram(msgspec.Struct, frozen=True, kw_only=True):
    source: str
    options: tuple[str, ...] = ()
    scratch_bytes: tuple[int, ...] = ()
    launches: tuple[Launch, ...]

    def write(self, folder: Path) -> Path:
        (path := folder / f"kernel.{FORMAT}").write_bytes(msgspec.json.encode(self))
        return path

    @classmethod
    def read(cls, data: bytes) -> "OpenCLProgram":
        return msgspec.json.decode(data, type=cls)
