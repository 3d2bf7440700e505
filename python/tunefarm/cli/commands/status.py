"""`tunefarm status`"""

from tunefarm.cli.options import JsonOption, emit_json, say
from tunefarm.cli.placement import AddressOption, TlsOption


def status(
    tracker: AddressOption = None,
    tls: TlsOption = None,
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
