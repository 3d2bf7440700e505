"""A compiler's flags as a function of knobs and sizes."""

import contextlib
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import msgspec

from tunefarm.kernels.input_recipe import code_hash
from tunefarm.kernels.space import Space
from tunefarm.kernels.workload import Spec, call_with_known, fixed_to_one_size
from tunefarm.support.errors import InputError, InvalidConfig, unknown_name
from tunefarm.support.mistakes import blamed_on_user, mistake, place_of, users_code

_SAMPLED_VALUES = 64  # Of each knob.


class FlagFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @property
    def identity(self) -> object:
        return list(inspect.signature(self._function).parameters), code_hash(self._function)

    def __call__(self, values: dict[str, Any]) -> list[str]:
        """A list among the flags stands for its items, and empty text for no flag."""
        try:
            given = call_with_known(self._function, values)
        except Exception as error:
            raise InvalidConfig(str(blamed_on_user(error, "flags= failed", self._function))) from None
        if isinstance(given, list | tuple):
            flags = [flag for each in given for flag in (each if isinstance(each, list | tuple) else [each])]
            if all(isinstance(flag, str) and "\0" not in flag for flag in flags):
                return list(filter(None, flags))
        raise InvalidConfig(f"flags= must return a list of text, such as ['-O2'], not {given!r}.")

    def samples(self, spec: Spec) -> list[list[str]]:
        """Its flags as each knob in turn takes its values. They show the headers and CPUs that it names."""
        parameters = inspect.signature(self._function).parameters
        if spec.ranges and any(
            name in spec.ranges or each.kind is each.VAR_KEYWORD for name, each in parameters.items()
        ):
            raise fixed_to_one_size("Its flags depend on the size.", spec.ranges)
        space = spec.source.load().space
        with users_code("space= failed", space):
            space = call_with_known(space, spec.sizes) if callable(space) else space
        knobs = space.knobs if isinstance(space, Space) else {}
        for name, each in parameters.items():
            is_needed = each.default is each.empty and each.kind not in (
                each.VAR_KEYWORD,
                each.VAR_POSITIONAL,
            )
            if is_needed and name not in knobs and name not in spec.sizes:
                unknown = unknown_name("knob or size", name, [*knobs, *spec.sizes])
                raise mistake(place_of(self._function), f"flags= takes its arguments by name. {unknown}")
        first = {name: values[0] for name, values in knobs.items()}
        changes = (
            {name: value} for name in knobs for value in itertools.islice(knobs[name], _SAMPLED_VALUES)
        )
        found = []
        for change in changes:
            with contextlib.suppress(InvalidConfig):  # The space's constraints may leave it out.
                found.append(self(spec.sizes | msgspec.json.decode(msgspec.json.encode(first | change))))
        try:
            return found or [self(spec.sizes | first)]
        except InvalidConfig as error:
            raise InputError(str(error)) from None
