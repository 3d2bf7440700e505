"""Settings files. A key is a flag's name; a table named after a command applies to that command alone."""

import difflib
import pkgutil
from pathlib import Path
from typing import Any

import typer

from tunefarm.support.errors import InputError, unknown_name
from tunefarm.support.text import read_toml

SETTINGS_VERSION = 1
COMMANDS = [module.name for module in pkgutil.iter_modules([str(Path(__file__).with_name("commands"))])]


def defaults_from(path: Path, context: typer.Context) -> dict[str, Any]:
    """The file's values for the command being run, by parameter name."""
    document = read_toml(path)
    version = document.pop("version", SETTINGS_VERSION)
    if version != SETTINGS_VERSION:
        raise InputError(f"{path} has settings version {version!r}; this release reads {SETTINGS_VERSION}.")
    tables = {key: value for key, value in document.items() if key in COMMANDS and type(value) is dict}
    settings = {key: value for key, value in document.items() if key not in tables}
    settings |= tables.get(context.command_path.split()[1], {})

    parameters = {_key_of(parameter): parameter for parameter in context.command.params}
    parameters.pop("config", None)
    defaults = {}
    for key, value in settings.items():
        parameter = parameters.get(key.replace("_", "-"))
        if parameter is None:
            if type(value) is dict and not difflib.get_close_matches(key, ["size"]):
                raise InputError(f"{path}: {unknown_name('table', key, COMMANDS)}")
            raise InputError(f"{path}: {unknown_name('setting', key, parameters)}")
        defaults[str(parameter.name)] = _as_typed(value, parameter, context, f"{path}: {key}")
    return defaults


def _key_of(parameter: Any) -> str:
    flag = next((name for name in parameter.opts if name.startswith("--")), parameter.name)
    return str(flag).removeprefix("--").replace("_", "-")


def _as_typed(value: Any, parameter: Any, context: typer.Context, where: str) -> Any:
    """The value as it would be typed on the command line, so that both are checked alike."""
    typed: str | list[str]
    if not getattr(parameter, "multiple", False) and parameter.nargs == 1:
        if isinstance(value, dict | list):
            raise InputError(f"{where} takes one value, not a list or table.")
        typed = str(value)
    elif isinstance(value, dict):
        typed = [f"{name}={item}" for name, item in value.items()]
    else:
        typed = [str(item) for item in value] if isinstance(value, list) else [str(value)]
    try:
        parameter.process_value(context, typed)
    except typer.BadParameter as error:
        raise InputError(f"{where} = {value!r}: {error.message}") from None
    return typed
