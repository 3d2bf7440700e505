"""What the tests of accelerators share: which devices there are, and the stand-in for CUDA."""

import functools
import subprocess
from pathlib import Path

import pytest

from tunefarm import SetupError
from tunefarm.device.accelerator_worker import list_devices
from tunefarm.kernels.cuda import find_nvcc

HERE = Path(__file__).parent
needs_nvcc = pytest.mark.skipif(not find_nvcc(), reason="nvcc is not installed")


@functools.cache
def why_absent(kind):
    try:
        list_devices(kind)
    except SetupError as error:
        return str(error)
    return None


def require(kind):
    if reason := why_absent(kind):
        pytest.skip(reason)


def build_stand_in(folder):
    """One library under the names of CUDA's runtime, its driver and NVML, for LD_LIBRARY_PATH."""
    (folder / "versions").write_text("libcudart.so.13 { global: cuda*; __cuda*; };")
    command = [
        *(find_nvcc(), "-x", "c", "-shared", "-cudart", "none", "-Xcompiler", "-fPIC,-Wall,-Werror", "-O2"),
        *("-Xlinker", f"--version-script={folder / 'versions'},-soname=libcudart.so.13"),
        *(HERE / "stand_in.c", "-o", folder / "libcudart.so.13"),
    ]
    subprocess.run(command, check=True)
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        (folder / name).symlink_to("libcudart.so.13")
