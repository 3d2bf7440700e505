"""The supervisor that lives in a pool worker. Importing this is cheap; the worker does the rest."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tunefarm.device.supervisor import Supervisor

PRELOAD = ("tunefarm.device.supervisor",)
ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1"}  # A process that forks should have no threads of its own.

_installed: list["Supervisor"] = []


def install(cores: Sequence[int] | None, gpu: int) -> None:
    from tunefarm.device.supervisor import Supervisor

    _installed[:] = [Supervisor(cores, gpu)]


def handle(message: bytes) -> bytes:
    return _installed[0].handle(message)
