"""The entry point: gathers the commands and turns errors into messages and exit codes."""

import errno
import importlib
import os
import sys
from typing import Annotated

import typer

from tunefarm._version import __version__
from tunefarm.cli import commands
from tunefarm.cli.options import add_command, warn
from tunefarm.cli.settings import COMMANDS
from tunefarm.support.errors import InputError, TunefarmError

# Faults of the machine, which any library may meet. Any other OSError is a bug, and keeps its traceback.
_FIXES = {
    errno.EACCES: "Check its owner and permissions.",
    errno.EROFS: "Use a writable place.",
    errno.ENOSPC: "Free some space.",
}


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tunefarm {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Build, check and time compute kernels, here or on a farm of devices."""


def build_app(only: str | None = None) -> typer.Typer:
    """The application. Given a command's name it loads that one alone, which starts sooner."""
    app = typer.Typer(
        name="tunefarm",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in [only] if only in COMMANDS else COMMANDS:
        command = getattr(importlib.import_module(f"{commands.__name__}.{name}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            add_command(app, command)
    return app


def main() -> None:
    try:
        build_app(sys.argv[1] if len(sys.argv) > 1 else None)(prog_name="tunefarm")
    except TunefarmError as error:
        warn(f"error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except BrokenPipeError:
        # The reader went away; keep the interpreter's last flush from complaining too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        if error.filename is None or error.errno not in _FIXES:
            raise
        warn(f"error: Cannot use {error.filename}: {error.strerror}. {_FIXES[error.errno]}")
        sys.exit(1)
