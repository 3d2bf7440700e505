"""`tunefarm doctor`"""

from typing import Annotated

import typer

from tunefarm.cli.options import JsonOption, emit_json, say
from tunefarm.cli.placement import TlsOption
from tunefarm.support.errors import InputError


def doctor(
    tracker: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Try a round trip to each of this farm's devices instead."),
    ] = None,
    key: Annotated[str | None, typer.Option(help="Only the devices under this key.")] = None,
    tls: TlsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check the compiler, linker, TVM, cache and cores, or a farm, and say how to mend each."""
    from tunefarm.cli.doctor import examine, examine_farm
    from tunefarm.farm.address import parse_address

    if tracker is None and (key or tls):
        raise InputError("--key and --tls are for a farm. Give --tracker HOST:PORT too.")
    findings = []
    for finding in examine() if tracker is None else examine_farm(*parse_address(tracker), key, tls):
        findings.append(finding)
        if not as_json:
            say(str(finding))
    healthy = all(finding.state != "failed" for finding in findings)
    if as_json:
        emit_json({"ok": healthy, "checks": findings})
    if not healthy:
        raise typer.Exit(1)
