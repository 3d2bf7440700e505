"""`tunefarm tracker`"""

from typing import Annotated

import typer

from tunefarm.cli.options import JsonOption, emit_json, say
from tunefarm.cli.placement import HostOption, ServerTlsOption, SilentOption
from tunefarm.farm.address import LOOPBACK, TRACKER_PORT, format_address


def tracker(
    host: HostOption = LOOPBACK,
    port: Annotated[int, typer.Option(min=0, max=65535, help="Port; 0 takes any free one.")] = TRACKER_PORT,
    port_end: Annotated[
        int | None, typer.Option(min=1, max=65536, help="If --port is taken, try those below this one.")
    ] = None,
    http_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Serve the status page, /metrics and /healthz here.")
    ] = None,
    tls: ServerTlsOption = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Admit anyone, beyond loopback too.")] = False,
    max_connections: Annotated[int, typer.Option(min=1, help="Of devices and clients together.")] = 16_384,
    silent: SilentOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run the tracker, which hands devices out to clients."""
    from tunefarm.farm.events import log_to_stderr
    from tunefarm.farm.tracker.service import run_tracker

    def announce(port: int, http_port: int | None) -> None:
        if as_json:
            emit_json({"host": host, "port": port, "http_port": http_port})
        elif not silent:
            say(f"Tracker listening on {format_address(host, port)}")
            if http_port is not None:
                say(f"Status page at {'https' if tls else 'http'}://{format_address(host, http_port)}/")

    log_to_stderr(silent=silent)
    run_tracker(
        host,
        port,
        port_end=port_end,
        http_port=http_port,
        tls=tls,
        insecure=insecure,
        max_connections=max_connections,
        on_ready=announce,
    )
