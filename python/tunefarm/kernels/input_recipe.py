"""How a worker makes further inputs for a problem, and the hash of all that its verdicts rest on."""

import logging
import pickle
import re
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import cloudpickle
import msgspec
import numpy as np

from tunefarm.checking.arguments import Argument, Blobs
from tunefarm.checking.input_sets import Draw, InputSets
from tunefarm.checking.layout import flattened
from tunefarm.checking.problem import Checking, describe_arguments
from tunefarm.protocol.requests import Problem
from tunefarm.records.lines import digest, fingerprint
from tunefarm.support.mistakes import is_the_users

Maker = Callable[[], tuple[Draw, Checking]]
_logger = logging.getLogger("tunefarm")


@dataclass(frozen=True)
class InputRecipe:
    """The maker stays pickled, so that the host can read `preload` and import nothing of the user's."""

    preload: tuple[str, ...]
    maker: bytes

    def input_sets(self, arguments: Sequence[Argument]) -> InputSets:
        draw, checking = cloudpickle.loads(self.maker)()
        return InputSets(draw, checking, arguments)

    def drawn(self, rng: np.random.Generator) -> tuple[tuple[Argument, ...], Blobs]:
        return describe_arguments(cloudpickle.loads(self.maker)()[0](rng), Checking())


def with_recipe(
    problem: Problem, blobs: Blobs, maker: Maker, preload: tuple[str, ...], *grounds: object
) -> tuple[Problem, Blobs]:
    """`problem`, ready for the deep check. `grounds` are what else, as plain data, its verdicts rest on."""
    # Allowed errors are left out: they follow from the rest, but how closely depends on the machine's speed.
    values = [(each.role, each.initial, each.value, each.expected) for each in flattened(problem.arguments)]
    problem = msgspec.structs.replace(problem, basis=fingerprint(values, False, *grounds))  # Logs hold it so.
    try:
        data = pickle.dumps(InputRecipe(preload, cloudpickle.dumps(maker)))
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        _logger.warning(
            "The reference cannot be sent to a worker (%s), so only one set of inputs is tried.", error
        )
        return problem, blobs
    return msgspec.structs.replace(problem, recipe=digest(data)), {**blobs, digest(data): data}


def code_hash(function: Any, depth: int = 4) -> object:
    """Plain data that follows what a function does, and not where in its file it stands."""
    if isinstance(function, partial):
        return [code_hash(function.func, depth), _plain((function.args, function.keywords), depth)]
    if not isinstance(function, types.FunctionType):
        return getattr(function, "__qualname__", type(function).__qualname__)
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    named = [function.__globals__.get(name) for name in names_in(function.__code__)]
    return _plain([function.__code__, function.__defaults__, function.__kwdefaults__, cells, named], depth)


def names_in(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in names_in(each))]


def _plain(value: Any, depth: int) -> object:
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, _plain(value.co_consts, depth)]
    if isinstance(value, types.FunctionType | partial):
        return code_hash(value, depth - 1) if depth else None
    if isinstance(value, list | tuple):
        return [_plain(each, depth) for each in value[:1000]]
    if isinstance(value, dict):
        return _plain(list(value.items()), depth - 1) if depth else None
    if isinstance(value, int | float | str | bytes):
        return repr(value)
    return digest(value.tobytes()) if type(value).__module__ == "numpy" and hasattr(value, "flat") else None


def is_only_code(value: Any, settings: tuple[type, ...] = (), seen: frozenset[int] = frozenset()) -> bool:
    """Whether a function refers to no data, beyond values of the types `settings`."""
    if not isinstance(value, types.FunctionType):
        return isinstance(value, (types.ModuleType, types.BuiltinFunctionType, np.ufunc, *settings))
    if id(value) in seen or not is_the_users(value.__code__.co_filename):
        return id(value) in seen or not value.__closure__
    cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
    named = [value.__globals__[name] for name in names_in(value.__code__) if name in value.__globals__]
    defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    held = [
        *cells,
        *named,
        *vars(value).values(),
        *(each for each in defaults if not isinstance(each, int | None)),
    ]
    return all(is_only_code(each, settings, seen | {id(value)}) for each in held)


def may_be_private(inputs: Any) -> bool:
    """Whether an inputs function may give the user's own data, and not only what it draws."""
    names = names_in(inputs.__code__) if isinstance(inputs, types.FunctionType) else []
    reads_files = any(re.search("load|open|read|fromfile|fromtxt|memmap", name) for name in names)
    return reads_files or not is_only_code(inputs, (int, float, str, type, np.dtype, tuple))
