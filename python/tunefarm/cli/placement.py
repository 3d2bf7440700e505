"""The options that choose where candidates are built and timed, and what they make."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tunefarm.support.errors import InputError, require_positive
from tunefarm.support.options import Flag

if TYPE_CHECKING:
    from tunefarm.builder.base import Builder
    from tunefarm.runner.base import Runner

TrackerOption = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Time on this farm. Default: TVM_TRACKER_HOST and _PORT."),
]
KeyOption = Annotated[
    str | None,
    typer.Option(help="The devices' key; tune takes several, as a72,x86. Default: TVM_TRACKER_KEY."),
]
TlsOption = Annotated[Path | None, typer.Option(metavar="FOLDER", help="This member's certificates.")]
AddressOption = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Default: TVM_TRACKER_HOST and _PORT, or 127.0.0.1:9190."),
]
HostOption = Annotated[
    str, typer.Option(help="Address to listen on. Beyond loopback it needs --tls or --insecure.")
]
ServerTlsOption = Annotated[
    Path | None, typer.Option(metavar="FOLDER", help="Admit only this farm's members; see `certs`.")
]
SilentOption = Annotated[bool, typer.Option("--silent", help="Log only warnings and errors.")]


@dataclass(frozen=True)
class Placement:
    """Where candidates are timed."""

    cores: Annotated[str | None, Flag("Time on these local cores, such as 2-3.", "LIST")] = None
    gpu: Annotated[int, Flag("Time on this local GPU.")] = 0
    tracker: TrackerOption = None
    key: KeyOption = None
    priority: Annotated[int, Flag("On the farm; the larger goes first.")] = 1
    tls: TlsOption = None

    @property
    def farm_key(self) -> str | None:
        return self.key or os.environ.get("TVM_TRACKER_KEY")

    @property
    def core_list(self) -> list[int] | None:
        from tunefarm.device.cores import parse_cores

        return parse_cores(self.cores) if self.cores else None

    def each_kind(self) -> "list[Placement]":
        return (
            [replace(self, key=key.strip()) for key in dict.fromkeys(self.farm_key.split(","))]
            if self.farm_key
            else [self]
        )

    def open_runner(self, keywords: dict[str, Any], **timing: Any) -> "Runner":
        """A runner on the farm if one is named, else on this machine.

        It takes `run_timeout` and `cold` out of `keywords`, which were for a function's own runner.
        """
        require_positive(
            **{f"--{name.replace('_', '-')}": keywords.get(name) for name in ("run_timeout", "build_timeout")}
        )
        timing["enable_cpu_cache_flush"] = keywords.pop("cold", False)
        if timeout := keywords.pop("run_timeout", None):
            timing["timeout"] = timeout
        if not (self.tracker or self.farm_key):
            from tunefarm.runner.local import LocalTransport

            return LocalTransport(cores=self.core_list, gpu=self.gpu, **timing)
        from tunefarm.farm.address import parse_address, tracker_address
        from tunefarm.runner.rpc.runner import FarmTransport

        if not self.farm_key:
            raise InputError("--tracker needs --key, the key under which the devices are offered.")
        if self.cores or self.gpu:
            raise InputError(
                "--cores and --gpu are for timing on this machine, "
                f"but the farm key {self.farm_key!r} is set "
                "(by --key or TVM_TRACKER_KEY). Drop one or the other."
            )
        host, port = parse_address(self.tracker) if self.tracker else tracker_address()
        return FarmTransport(self.farm_key, host, port, self.priority, tls=self.tls, **timing)


def open_builder(
    timeout: float | None, cross_compiler: str | None, dask: str | None, workers: int | None
) -> "Builder":
    from tunefarm.builder.base import DEFAULT_TIMEOUT_SECONDS

    timeout = DEFAULT_TIMEOUT_SECONDS if timeout is None else timeout
    if dask:
        from tunefarm.builder.dask import DaskBuilder

        return DaskBuilder(dask, timeout, workers, cross_compiler=cross_compiler)
    from tunefarm.builder.local import LocalBuilder

    return LocalBuilder(timeout, workers, cross_compiler=cross_compiler)
