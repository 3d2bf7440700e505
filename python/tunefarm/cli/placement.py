"""The options that choose where candidates are built and timed, and what they make."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tunefarm.support.errors import InputError

if TYPE_CHECKING:
    from tunefarm.builder.base import Builder
    from tunefarm.runner.base import Runner

TrackerOption = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Time on this farm. Default: TVM_TRACKER_HOST and _PORT."),
]
KeyOption = Annotated[str | None, typer.Option(help="The devices' key. Default: TVM_TRACKER_KEY.")]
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
TargetOption = Annotated[str | None, typer.Option(help='Such as "llvm -mcpu=skylake". Default: this CPU.')]
ThreadsOption = Annotated[int | None, typer.Option(help="The kernel's threads. Default: 1.")]
ColdOption = Annotated[bool, typer.Option("--cold", help="Evict the caches before every call.")]
BuildTimeoutOption = Annotated[float | None, typer.Option(metavar="S", help="Default: 30.")]
RunTimeoutOption = Annotated[float | None, typer.Option(metavar="S", help="Default: 10.")]
CoresOption = Annotated[
    str | None, typer.Option(metavar="LIST", help="Time on these local cores, such as 2-3.")
]


def open_runner(
    tracker: str | None,
    key: str | None,
    tls: Path | None,
    *,
    priority: int = 1,
    cores: str | None = None,
    gpu: int = 0,
    **timing: Any,
) -> "Runner":
    """A runner on the farm if one is named, else on this machine. Options that are None are left out."""
    timing = {name: value for name, value in timing.items() if value is not None}
    key = key or os.environ.get("TVM_TRACKER_KEY")
    if not (tracker or key):
        from tunefarm.device.cores import parse_cores
        from tunefarm.runner.local import LocalRunner

        return LocalRunner(cores=parse_cores(cores) if cores else None, gpu=gpu, **timing)
    from tunefarm.farm.address import parse_address, tracker_address
    from tunefarm.runner.rpc.runner import RPCRunner

    if not key:
        raise InputError("--tracker needs --key, the key under which the devices are offered.")
    if cores or gpu:
        raise InputError(
            f"--cores and --gpu are for timing on this machine, but the farm key {key!r} is set "
            "(by --key or TVM_TRACKER_KEY). Drop one or the other."
        )
    host, port = parse_address(tracker) if tracker else tracker_address()
    return RPCRunner(key, host, port, priority, tls=tls, **timing)


@contextlib.contextmanager
def study_placement(
    tracker: str | None, key: str | None, tls: Path | None, cores: str | None
) -> Iterator[dict[str, Any]]:
    """A study's `runner=` if a farm is named, or else its `cores=`."""
    from tunefarm.device.cores import parse_cores

    if tracker or key or os.environ.get("TVM_TRACKER_KEY"):
        with open_runner(tracker, key, tls, cores=cores) as runner:
            yield {"runner": runner}
    else:
        yield {"cores": parse_cores(cores) if cores else None}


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
