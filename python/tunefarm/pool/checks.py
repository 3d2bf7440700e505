"""Checks of the pool's arguments, made in the caller so that a mistake is not blamed on a task."""

import contextlib
import numbers
import operator
import os
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from tunefarm.support.errors import InputError


def seconds(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if not isinstance(value, numbers.Real) or not float(value) > 0:
        raise InputError(f"{name} must be a number of seconds above 0, or None for no limit, not {value!r}.")
    return float(value)


def count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if not isinstance(value, numbers.Real) or not float(value).is_integer() or float(value) < 1:
        raise InputError(f"{name} must be a whole number of at least 1, or None, not {value!r}.")
    return int(float(value))


def modules(preload: Iterable[str]) -> tuple[str, ...]:
    names = (preload,) if isinstance(preload, str) else tuple(preload)
    for name in names:
        if not isinstance(name, str) or not name:
            raise InputError(f"preload takes the names of modules, such as 'tvm', not {name!r}.")
    return names


def variables(env: Mapping[str, str] | None) -> dict[str, str]:
    checked = dict(env or {})
    for name, value in checked.items():
        texts = isinstance(name, str) and isinstance(value, str)
        if not texts or not name or "=" in name or "\0" in name + value:
            raise InputError(
                f"{name!r}: {value!r} cannot be an environment variable. "
                "Give both as text, with no NUL, and no '=' in the name."
            )
    return checked


def cores(wanted: Iterable[int] | None) -> tuple[int, ...] | None:
    if wanted is None:
        return None
    try:
        chosen = {operator.index(core) for core in wanted}
    except TypeError:
        chosen = set()
    if not chosen:
        raise InputError(f"cores must list CPU numbers, such as [0, 1], or be None, not {wanted!r}.")
    if not chosen <= os.sched_getaffinity(0) and not chosen <= (usable := _usable_cores()):
        raise InputError(f"Cannot run on cores {sorted(chosen - usable)}. Choose from {sorted(usable)}.")
    return tuple(sorted(chosen))


def _usable_cores() -> set[int]:
    """Workers may use cores that the caller is pinned away from, so a spare thread asks for all."""
    usable: set[int] = set()

    def widen() -> None:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
        usable.update(os.sched_getaffinity(0))

    thread = threading.Thread(target=widen)
    thread.start()
    thread.join()
    return usable
