"""The backends, by the device type that a problem names."""

from pathlib import Path

from tunefarm.device.backends.accelerator import AcceleratorBackend
from tunefarm.device.backends.base import Backend
from tunefarm.device.backends.cpu import CpuBackend
from tunefarm.device.drivers.context import DRIVERS


def make_backends(folder: Path, gpu: int = 0, echo: bool = False) -> dict[str, Backend]:
    """None of them starts a driver until it is used."""
    return {
        "cpu": CpuBackend(folder, echo),
        **{kind: AcceleratorBackend(kind, gpu, echo) for kind in DRIVERS},
    }
