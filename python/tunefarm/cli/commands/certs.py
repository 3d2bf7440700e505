"""`tunefarm certs`"""

from pathlib import Path
from typing import Annotated

import typer

from tunefarm.cli.options import JsonOption, emit_json, say


def certs(
    folder: Annotated[Path, typer.Argument(help="Where the farm's authority and its members' folders go.")],
    member: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="A member to add; may be repeated. Default: tracker, device, client."
        ),
    ] = None,
    host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A name of the status page's host, for browsers; may be repeated."),
    ] = None,
    days: Annotated[int, typer.Option(min=1, max=7300, help="How long the certificates last.")] = 825,
    as_json: JsonOption = False,
) -> None:
    """Make a farm's certificates for mutual TLS, or add members to it."""
    from tunefarm.farm.certs import AUTHORITY_FOLDER, DEFAULT_MEMBERS, make_certificates

    made = make_certificates(folder, member or DEFAULT_MEMBERS, hosts=host or (), days=days)
    if as_json:
        emit_json({"authority": folder / AUTHORITY_FOLDER, "members": {path.name: path for path in made}})
        return
    say("Copy each of these folders to its machine, and pass it there as --tls:")
    for path in made:
        say(f"  {path}")
    say(f"Keep {folder / AUTHORITY_FOLDER} to yourself: whoever has it can add members.")
