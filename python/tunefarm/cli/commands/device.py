"""`tunefarm device`"""

from pathlib import Path
from typing import Annotated

import typer

from tunefarm.cli.options import JsonOption, emit_json, say
from tunefarm.cli.placement import AddressOption, HostOption, ServerTlsOption, SilentOption
from tunefarm.farm.address import LOOPBACK, parse_address, tracker_address
from tunefarm.support import cpu


def device(
    key: Annotated[
        str, typer.Option(envvar="TVM_TRACKER_KEY", help="The name under which clients ask for this device.")
    ],
    tracker: AddressOption = None,
    no_tracker: Annotated[
        bool, typer.Option("--no-tracker", help="Serve clients that connect directly and give the key.")
    ] = False,
    host: HostOption = LOOPBACK,
    port: Annotated[int, typer.Option(min=0, max=65535, help="First port to try; 0 takes any.")] = 9090,
    port_end: Annotated[
        int | None, typer.Option(min=1, max=65536, help="Try ports below this one. Default: 100 of them.")
    ] = None,
    custom_addr: Annotated[str | None, typer.Option(help="The address that clients should dial.")] = None,
    cores: Annotated[
        list[str] | None,
        typer.Option(metavar="LIST", help="Such as 0-3,8. Repeat it to offer several devices."),
    ] = None,
    gpu: Annotated[
        list[int] | None, typer.Option(min=0, metavar="N", help="Repeat it to offer several devices.")
    ] = None,
    isa: Annotated[
        str | None,
        typer.Option(metavar="LEVEL", help="Offer only an older instruction set, such as x86-64-v2."),
    ] = None,
    load_library: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE.so", help="Load this first; repeat it, or join with ':'."),
    ] = None,
    tls: ServerTlsOption = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Run code for anyone: other users, and beyond loopback.")
    ] = False,
    max_lease: Annotated[int, typer.Option(min=1, metavar="SECONDS", help="The longest session.")] = 3600,
    max_upload_mib: Annotated[
        int, typer.Option(min=1, help="The largest message, and the most that a session's files may hold.")
    ] = 1024,
    drain_timeout: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="How long a session may go on after SIGTERM.")
    ] = 60,
    silent: SilentOption = False,
    as_json: JsonOption = False,
) -> None:
    """Offer this machine, or parts of it, as devices to time kernels on."""
    from tunefarm.device.cores import parse_cores, usable_cores
    from tunefarm.farm.events import log_to_stderr
    from tunefarm.farm.server.device import OfferedDevice
    from tunefarm.farm.server.service import run_devices
    from tunefarm.farm.server.settings import DeviceSettings, shares_of

    if isa:
        cpu.limit_to(isa)
    settings = DeviceSettings(
        key=key,
        tracker=None if no_tracker else parse_address(tracker) if tracker else tracker_address(),
        shares=shares_of([parse_cores(text) for text in cores or ()], gpu or (), usable_cores()),
        host=host,
        port=port,
        port_end=port_end,
        custom_addr=custom_addr,
        libraries=[Path(name) for names in load_library or () for name in names.split(":") if name],
        tls=tls,
        insecure=insecure,
        max_lease_seconds=max_lease,
        max_upload_bytes=max_upload_mib << 20,
        drain_seconds=drain_timeout,
    )

    def announce(devices: list[OfferedDevice]) -> None:
        if as_json:
            offered = [{"port": each.port, **each.share._asdict()} for each in devices]
            emit_json({"key": key, "host": host, "devices": offered})
        elif not silent:
            for each in devices:
                say(f"Device {key} listening on {each.address} ({each.about})")

    log_to_stderr(silent=silent)
    run_devices(settings, announce)
