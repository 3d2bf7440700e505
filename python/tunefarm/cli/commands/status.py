"""`tunefarm status`"""

from pathlib import Path
from typing import Annotated

import typer

from tunefarm.cli.options import ConfigOption, JsonOption, emit_json, say


def status(
    tracker: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Default: TVM_TRACKER_HOST and _PORT, or 127.0.0.1:9190."),
    ] = None,
    tls: Annotated[Path | None, typer.Option(metavar="FOLDER", help="This member's certificates.")] = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a farm's devices, queues, throughput and recent failures."""
    from tunefarm.farm.address import parse_address, tracker_address
    from tunefarm.farm.client import TrackerClient
    from tunefarm.farm.status_text import describe

    with TrackerClient(*(parse_address(tracker) if tracker else tracker_address()), tls=tls) as client:
        farm = client.status()
    if as_json:
        emit_json(farm)
    else:
        say(describe(farm, client.address))
