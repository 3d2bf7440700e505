"""An option is defined once, as a Python parameter with a Flag. Its flag and its settings key follow."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Concatenate, ParamSpec, TypeVar

import msgspec

from tunefarm.support.errors import InputError, require_positive

P = ParamSpec("P")
Options = TypeVar("Options")
First = TypeVar("First")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Flag:
    """`typed` is what the command line takes, where that differs. `parse` makes the Python value of it."""

    help: str
    metavar: str | None = None
    name: str | None = None  # If it is not the parameter's.
    typed: Any = None
    parse: Callable[[Any], Any] | None = None
    least: int | None = None


def taking(
    options: Callable[P, Options],
) -> Callable[[Callable[[First, Options], Result]], Callable[Concatenate[First, P], Result]]:
    """Gives `function(first, options)` the parameters of the dataclass `options` in place of its second."""

    def decorate(function: Callable[[First, Options], Result]) -> Callable[Concatenate[First, P], Result]:
        own = inspect.signature(function)
        first = next(iter(own.parameters.values()))
        signature = own.replace(parameters=[first, *inspect.signature(options).parameters.values()])

        @wraps(function)
        def spread(*arguments: Any, **keywords: Any) -> Result:
            given = signature.bind(*arguments, **keywords).arguments
            make: Callable[..., Options] = options
            return function(given.pop(first.name), make(**given))

        vars(spread)["__signature__"] = signature
        return spread

    return decorate


def parse_size_lists(settings: list[str] | None, option: str = "--size") -> dict[str, list[Any]]:
    """`["n=33,70", "m=1..64,dtype=float32"]` as each name's values, with numbers and ranges as such."""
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
            sizes[name].append(_value_of(value, option))
    return sizes


def parse_sizes(settings: list[str] | None, option: str = "--size") -> dict[str, Any]:
    sizes = parse_size_lists(settings, option)
    for name, values in sizes.items():
        if len(values) > 1:
            raise InputError(f"Here {option} takes NAME=VALUE with one value, and {name} has {len(values)}.")
    return {name: values[0] for name, values in sizes.items()}


def _value_of(text: str, option: str) -> Any:
    if option == "--size" and (ends := re.fullmatch(r"(\d{1,18}) *\.\. *(\d{1,18})", text)):
        if int(ends[1]) > int(ends[2]):
            raise InputError(f"The range {text} is empty. Write {ends[2]}..{ends[1]}.")
        return range(int(ends[1]), int(ends[2]) + 1)
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        return text


def knobs_flag(help: str, name: str) -> Flag:
    return Flag(help, "NAME=VALUE", name, list[str] | None, lambda given: parse_sizes(given, f"--{name}"))


def scaled_flag(help: str, name: str, factor: float, typed: Any = float | None) -> Flag:
    """For a flag in other units than its keyword."""

    def parse(given: float) -> float:
        require_positive(**{f"--{name}": given})
        return type(factor)(given * factor)

    return Flag(help, None, name, typed, parse)


def path_flag(help: str, metavar: str = "LOG") -> Flag:
    return Flag(help, metavar, typed=Path | None)


# Those that several functions take.
Sizes = Annotated[dict[str, Any] | None, knobs_flag("Set a size; may be repeated.", "size")]
Target = Annotated[
    str | dict[str, Any] | None,
    Flag('Such as "llvm -mcpu=skylake", or JSON. Default: this CPU.', typed=str | None),
]
Threads = Annotated[int | None, Flag("The kernel's threads. Default: 1.", least=1)]
Cold = Annotated[bool, Flag("Evict the caches before every call.")]
BuildTimeout = Annotated[float | None, Flag("Default: 30, or in a search less for a straggler.", "S")]
RunTimeout = Annotated[float | None, Flag("Default: 10.", "S")]
Trust = Annotated[bool, Flag("Run code from the log that you did not measure, or a file that has changed.")]
Force = Annotated[bool, Flag("Replace an existing file.")]
Portable = Annotated[bool, Flag("The library also serves older CPUs of its architecture.")]
CrossCompiler = Annotated[str | None, Flag("The C compiler for another architecture.", "CC")]
StoreFolder = Annotated[
    str | Path | None,
    Flag(
        "The store of earlier results, or off. Default: TUNEFARM_STORE, else in the cache.",
        "FOLDER",
        typed=str | None,
    ),
]
WORKLOAD_FILE = path_flag("Where the workload's file is, if it has moved.", "FILE.py")
PYTHON = Flag("An interpreter, or a venv or conda folder.", "EXE", typed=str | None)

ObjectiveName = Annotated[str | None, Flag("The metric to minimise, or max:NAME. Default: seconds.", "NAME")]
Limits = Annotated[
    Sequence[str], Flag('Such as "error<=1e-3"; may be repeated.', "LIMIT", "limit", list[str] | None)
]
