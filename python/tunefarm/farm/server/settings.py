"""What one `tunefarm device` offers, and within which limits."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tunefarm.farm.address import LOOPBACK, is_host
from tunefarm.farm.tls import Folder
from tunefarm.farm.wire import check_key
from tunefarm.support.errors import InputError

MAX_CONNECTIONS = 64  # Per offered device, of which one is served and the rest are in their handshake.
_PORTS_TRIED = 100


class Share(NamedTuple):
    """The part of a machine that is offered as one device."""

    cores: tuple[int, ...]
    gpu: int | None = None


@dataclass(frozen=True, kw_only=True)
class DeviceSettings:
    key: str
    tracker: tuple[str, int] | None
    shares: Sequence[Share]
    host: str = LOOPBACK
    port: int = 9090
    port_end: int | None = None
    custom_addr: str | None = None
    libraries: Sequence[Path] = ()
    tls: Folder | None = None
    insecure: bool = False
    max_lease_seconds: float = 3600.0
    max_upload_bytes: int = 1 << 30
    drain_seconds: float = 60.0

    def __post_init__(self) -> None:
        check_key(self.key)
        if self.custom_addr is not None and not is_host(self.custom_addr):
            raise InputError(f"--custom-addr takes a host name or IP address, not {self.custom_addr!r}.")

    @property
    def last_port(self) -> int:
        """The port after the last one to try."""
        return self.port_end or min(self.port + _PORTS_TRIED, 65536)


def shares_of(core_sets: Sequence[Sequence[int]], gpus: Sequence[int], usable: Sequence[int]) -> list[Share]:
    """One share per core set or GPU. Where there are several of both, they pair up in order."""
    allowed = os.sched_getaffinity(0)
    if absent := sorted({core for cores in core_sets for core in cores} - allowed):
        raise InputError(f"--cores names {absent[:8]}, but this process may use only {sorted(allowed)}.")
    if len(set(gpus)) < len(gpus):
        raise InputError("--gpu names a GPU twice. Two clients on one GPU would spoil each other's times.")
    sets = [tuple(cores) for cores in core_sets] or [tuple(usable)]
    if not gpus:
        return [Share(cores) for cores in sets]
    if len(sets) not in (1, len(gpus)):
        raise InputError(f"Give --cores once, or once for each --gpu: not {len(sets)} for {len(gpus)}.")
    return [Share(sets[index % len(sets)], gpu) for index, gpu in enumerate(gpus)]
