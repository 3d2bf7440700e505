"""Turning an exception in a user's code into a message with its file, its line and a fix."""

import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tunefarm.support.errors import InputError, SetupError

_NOT_THE_USERS = (
    str(Path(__file__).parents[1]) + "/",
    *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")},
    "<frozen",
)
_FIXES: list[tuple[type[BaseException], str]] = [
    (SyntaxError, "Mend the syntax."),
    (ImportError, "Install that package in this environment, or mend the import."),
    (NameError, "Define or import that name."),
    (KeyError, "Check the spelling of that key against the knobs' names."),
    (OSError, "Check the path."),
    (SystemExit, 'Put code that should not run on loading under if __name__ == "__main__".'),
    (BaseException, "Mend that line, then try it with tunefarm check."),
]


class LocatedError(InputError):
    """A mistake whose message begins with its file and line."""


def is_the_users(filename: str) -> bool:
    return not filename.startswith(_NOT_THE_USERS)


def place_of(function: object) -> str:
    """`file:line` of a function's definition, or nothing."""
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""


def mistake(place: str, message: str) -> InputError:
    return LocatedError(f"{place}: {message}") if place else InputError(message)


def blamed_on_user(error: BaseException, doing: str, function: object = None) -> InputError:
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename.endswith((".py", ">")) and is_the_users(frame.filename)
    ]
    place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else place_of(function)
    if isinstance(error, InputError):
        return mistake(place, str(error))
    text = str(error)
    if isinstance(error, SyntaxError) and error.filename:
        place, text = f"{error.filename}:{error.lineno or 1}", error.msg
    fix = next(fix for kind, fix in _FIXES if isinstance(error, kind))
    return mistake(place, f"{doing}: {type(error).__name__}: {text.rstrip('.')}. {fix}")


@contextmanager
def users_code(doing: str, function: object = None) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except (Exception, SystemExit) as error:
        raise blamed_on_user(error, doing, function) from None
