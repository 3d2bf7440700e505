"""Options and output that every command shares."""

import dataclasses
import inspect
import operator
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from tunefarm.cli.settings import defaults_from
from tunefarm.support.options import Flag, Limits, ObjectiveName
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


@dataclasses.dataclass(frozen=True)
class FlagsOf:
    """Marks a command's parameter as the keywords for those parameters of `function` that have a Flag."""

    function: Callable[..., Any]
    without: tuple[str, ...] = ()

    def flags(self) -> dict[str, tuple[inspect.Parameter, Flag]]:
        return {
            (flag.name or name).replace("-", "_"): (each, flag)
            for name, each in inspect.signature(self.function).parameters.items()
            for flag in getattr(each.annotation, "__metadata__", ())
            if isinstance(flag, Flag) and name not in self.without
        }

    def options(self) -> dict[str, inspect.Parameter]:
        return {name: _option(name, *each) for name, each in self.flags().items()}

    def keywords(self, values: dict[str, Any]) -> dict[str, Any]:
        """Those that were not given keep the function's own defaults."""
        return {
            parameter.name: flag.parse(values[name]) if flag.parse else values[name]
            for name, (parameter, flag) in self.flags().items()
            if values[name] is not None and values[name] != []
        }


def _option(name: str, parameter: inspect.Parameter, flag: Flag) -> inspect.Parameter:
    option = typer.Option(f"--{name.replace('_', '-')}", help=flag.help, metavar=flag.metavar, min=flag.least)
    typed, default = (
        (flag.typed, None) if flag.typed else (parameter.annotation.__origin__, parameter.default)
    )
    return inspect.Parameter(
        name, parameter.KEYWORD_ONLY, default=default, annotation=Annotated[typed, option]
    )


def add_command(app: typer.Typer, command: Callable[..., None]) -> None:
    """Gives it --config. A parameter stands for several options if it has FlagsOf, or is a dataclass."""
    options, build = _expanded(command)
    keyword = inspect.Parameter.KEYWORD_ONLY
    options["config"] = inspect.Parameter("config", keyword, default=None, annotation=ConfigOption)

    def run(**values: Any) -> None:
        build(values)

    vars(run)["__signature__"] = inspect.Signature([each.replace(kind=keyword) for each in options.values()])
    app.command(command.__name__, help=inspect.getdoc(command))(run)


def _expanded(
    function: Callable[..., Any],
) -> tuple[dict[str, inspect.Parameter], Callable[[dict[str, Any]], Any]]:
    """Its options, and what calls it with their values."""
    options: dict[str, inspect.Parameter] = {}
    readers: dict[str, Callable[[dict[str, Any]], Any]] = {}
    for name, each in inspect.signature(function).parameters.items():
        mark = getattr(each.annotation, "__metadata__", [None])[0]
        if isinstance(mark, FlagsOf):
            own, readers[name] = mark.options(), mark.keywords
        elif isinstance(each.annotation, type) and dataclasses.is_dataclass(each.annotation):
            own, readers[name] = _expanded(each.annotation)
        else:
            own = {name: _option(name, each, mark) if isinstance(mark, Flag) else each}
            readers[name] = operator.itemgetter(name)
        options |= own
    return options, lambda values: function(**{name: read(values) for name, read in readers.items()})


def emit_json(value: object) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.encode(value, enc_hook=str) + b"\n")
    sys.stdout.buffer.flush()


def say(text: str) -> None:
    encoding = sys.stdout.encoding
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def warn(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


Keywords = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class ChoiceOptions:
    """Which of a log's winners is meant."""

    key: Annotated[str | None, Flag("The farm key of the devices that measured it.")] = None
    objective: ObjectiveName = None
    limits: Limits = ()
