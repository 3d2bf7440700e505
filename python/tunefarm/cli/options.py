"""Options and output that every command shares."""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from tunefarm.cli.settings import defaults_from
from tunefarm.support.errors import InputError
from tunefarm.support.text import printable


def _apply_config(context: typer.Context, path: Path | None) -> Path | None:
    if path is not None:
        context.default_map = defaults_from(path, context)
    return path


ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config",
        callback=_apply_config,
        is_eager=True,
        metavar="FILE.toml",
        help="Settings file. Flags override it.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
SizeOption = Annotated[
    list[str] | None, typer.Option("--size", metavar="NAME=VALUE", help="Set a size; may be repeated.")
]


def add_command(app: typer.Typer, command: Callable[..., None]) -> None:
    """Gives it --config. A parameter whose type is a dataclass stands for an option for each field."""
    own = inspect.signature(command).parameters
    groups = {
        name: inspect.signature(each.annotation).parameters
        for name, each in own.items()
        if isinstance(each.annotation, type) and dataclasses.is_dataclass(each.annotation)
    }

    def run(**values: Any) -> None:
        for name, fields in groups.items():
            values[name] = own[name].annotation(**{field: values[field] for field in fields})
        command(**{name: values[name] for name in own})

    keyword = inspect.Parameter.KEYWORD_ONLY
    options = {key: each for name in own for key, each in groups.get(name, {name: own[name]}).items()}
    options["config"] = inspect.Parameter("config", keyword, default=None, annotation=ConfigOption)
    vars(run)["__signature__"] = inspect.Signature([each.replace(kind=keyword) for each in options.values()])
    app.command(command.__name__, help=inspect.getdoc(command))(run)


def parse_size_lists(settings: list[str] | None, option: str = "--size") -> dict[str, list[Any]]:
    """`["n=33,70", "m=64,dtype=float32"]` as each name's values, with numbers as numbers."""
    sizes: dict[str, list[Any]] = {}
    for text in settings or ():
        name = ""
        for setting in text.split(","):
            value, equals, after = (part.strip() for part in setting.partition("="))
            if equals:
                name, value = value, after
                sizes[name] = []
            if not (name and value):
                raise InputError(f"{option} takes NAME=VALUE, such as n=512, not {setting!r}.")
            try:
                sizes[name].append(msgspec.json.decode(value))
            except msgspec.DecodeError:
                sizes[name].append(value)
    return sizes


def parse_sizes(settings: list[str] | None, option: str = "--size") -> dict[str, Any]:
    sizes = parse_size_lists(settings, option)
    for name, values in sizes.items():
        if len(values) > 1:
            raise InputError(f"Here {option} takes NAME=VALUE with one value, and {name} has {len(values)}.")
    return {name: values[0] for name, values in sizes.items()}


def emit_json(value: object) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.encode(value, enc_hook=str) + b"\n")
    sys.stdout.buffer.flush()


def say(text: str) -> None:
    encoding = sys.stdout.encoding
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def warn(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
