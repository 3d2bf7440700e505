"""A workload with a PythonKernel, whose inputs and reference are made by this interpreter's own packages."""

from __future__ import annotations

import copy
import importlib
import inspect
import pickle
from typing import Any

from . import arrays
from .code import Code, UsersMistake, mistake, run_file

INPUT_SEED = 0  # As in checking/problem.py, which cannot be imported here.


def _call_with_known(function: Any, values: dict[str, Any], *arguments: Any) -> Any:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return function(*arguments, **{name: values[name] for name in values if takes_all or name in parameters})


def _overridden(kind: str, defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    for name in set(given).difference(defaults):
        raise UsersMistake(f"Unknown {kind} {name!r}. Choose from: {', '.join(defaults) or '(none)'}.")
    return {**defaults, **given}


def _is_array(value: Any) -> bool:
    return hasattr(value, "dtype") and hasattr(value, "__setitem__")


def _like(original: Any, array: Any) -> Any:
    return original.new_tensor(array) if hasattr(original, "new_tensor") else array


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


class WorkloadCode(Code):
    def __init__(self, order: dict[str, Any]) -> None:
        self._random = importlib.import_module("numpy.random")
        if order["pickled"]:
            workload = pickle.loads(order["pickled"])
        else:
            workload = getattr(run_file(order["text"], order["path"]), "workload", None)
        if getattr(getattr(workload, "kernel", None), "kind", None) != "python":
            raise UsersMistake(
                f"{order['path']} does not define `workload` with a PythonKernel. "
                "End it with: workload = Workload(name=..., kernel=PythonKernel(make), inputs=...)."
            )
        self._workload = workload
        self.name, self.size_defaults = workload.name, workload.sizes
        self._sizes = _overridden("size", self.size_defaults, order["sizes"])
        space = workload.space
        space = _call_with_known(space, self._sizes) if callable(space) else space
        is_given = space is None or set(space.knobs) <= set(order["knobs"])
        first = (
            dict.fromkeys(space.knobs if space else ())
            if is_given
            else next(iter(space.for_sizes(self._sizes)), {})
        )
        self.knobs = _overridden("knob", first, order["knobs"])

    def describe(self) -> dict[str, Any]:
        flops = self._workload.flops
        flops = _call_with_known(flops, self._sizes) if callable(flops) else flops
        return {**super().describe(), "flops": flops and float(flops), "threads": self._workload.threads}

    def set_up(self) -> None:
        workload = self._workload
        self.arguments = _call_with_known(workload.inputs, self._sizes, self._random.default_rng(INPUT_SEED))
        if not isinstance(self.arguments, (list, tuple)):
            found, self.arguments = type(self.arguments).__name__, ()
            raise mistake(workload.inputs, f"inputs must return a list of arguments, not {found}.")
        self._pristine = {index: self.arguments[index].copy() for index in workload.inplace or ()}
        self.restore = self._restore if self._pristine else None
        self.function = workload.kernel.make(**self.knobs)

    def _restore(self) -> None:
        for index, pristine in self._pristine.items():
            self.arguments[index][...] = pristine

    def outputs(self) -> list[Any]:
        written = self._workload.outputs or self._workload.inplace
        return [self.arguments[index] for index in written] if written else super().outputs()

    def checking(self) -> dict[str, Any] | None:
        workload = self._workload
        if workload.reference is None and workload.outputs is None:
            return None
        settings = {name: getattr(workload, name) for name in ("outputs", "inplace", "rtol", "atol")}
        return {**settings, "reference": workload.reference is not None, "may_return": True}

    def array_arguments(self) -> list[Any]:
        return [each if _is_array(each) else None for each in self.arguments]

    def returned_values(self) -> list[Any]:
        return _listed(self.returned)

    def overwrite(self, indices: list[int], paths: list[str | None]) -> None:
        for index, array in zip(indices, arrays.take(paths)):  # noqa: B905
            self.arguments[index][...] = _like(self.arguments[index], array)

    def reference(self, paths: list[str | None]) -> list[Any]:
        """The reference's answer for the checker's arrays, and copies of our own other arguments."""
        reference = self._workload.reference
        values = [
            _like(own, array) if _is_array(own) and array.shape == own.shape else copy.copy(own)
            for own, array in zip(self.arguments, arrays.take(paths))  # noqa: B905
        ]
        parameters = inspect.signature(reference).parameters.values()
        wanted = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
        return _listed(reference(*values, **{n: self._sizes[n] for n in wanted if n in self._sizes}))
