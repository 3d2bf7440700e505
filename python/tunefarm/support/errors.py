"""Errors for misuse and broken set-ups. A candidate's failure is a result, never an exception."""

import difflib
import math
import numbers
from collections.abc import Iterable


class TunefarmError(Exception):
    """An error whose message names the cause and the fix. The command line exits with 1."""


class InputError(TunefarmError, ValueError):
    """A wrong argument, file or setting. The command line exits with 2."""


class SetupError(TunefarmError, RuntimeError):
    """The machine or the farm cannot do the work, whatever the candidate."""


class InvalidConfig(Exception):
    """The configuration describes no program."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a mistyped name, with the nearest match and the choices."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices) or '(none)'}.")


def require_positive(**values: float | None) -> None:
    """Raises InputError unless each value is None or a finite number above zero."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, numbers.Real) and 0 < value < math.inf):
            raise InputError(f"{name} must be a number above zero, not {value!r}.")
