"""Runs a function that was generated for a 64-bit Arm CPU under qemu."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tunefarm.tvm_api.modules import tvm
from tunefarm.tvm_api.runtime import NATIVE

CROSS, QEMU = shutil.which("aarch64-linux-gnu-gcc"), shutil.which("qemu-aarch64")
needs_qemu = pytest.mark.skipif(not (CROSS and QEMU), reason="needs aarch64-linux-gnu-gcc and qemu-aarch64")


def run_on_arm(function, target, arrays, folder):
    """The bytes of every array after the call, end to end."""
    tvm.tirx.build(function, tvm.target.Target(target)).write_to_file(str(folder / "kernel.o"))
    sources = [Path(__file__).with_name("aarch64_driver.c"), folder / "kernel.o"]
    subprocess.run([CROSS, "-static", f"-I{NATIVE}", *sources, "-lm", "-o", folder / "driver"], check=True)
    given = b""
    for array in arrays:
        code = {"i": 0, "u": 1, "f": 2, "b": 4}[array.dtype.name[0]]
        given += np.array([code, 8 * array.itemsize, array.ndim, *array.shape]).tobytes() + array.tobytes()
    return subprocess.run(
        [QEMU, folder / "driver"], input=given, stdout=subprocess.PIPE, check=True, timeout=60
    ).stdout
