"""A workload with a PythonKernel, whose inputs and reference are made by this interpreter's own packages."""

from __future__ import annotations

import importlib
import inspect
import pickle
from typing import Any

from .code import Code, UsersMistake, as_list, exported, mistake, run_file

INPUT_SEED = 0  # As in kernels/prepare.py, which cannot be imported here.


def _call_with_known(function: Any, values: dict[str, Any], *arguments: Any) -> Any:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return function(*arguments, **{name: values[name] for name in values if takes_all or name in parameters})


def _overridden(kind: str, defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    for name in set(given).difference(defaults):
        raise UsersMistake(f"Unknown {kind} {name!r}. Choose from: {', '.join(defaults) or '(none)'}.")
    return {**defaults, **given}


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
        self.knobs = _overridden("knob", {} if space is None else next(iter(space), {}), order["knobs"])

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

    def expected(self) -> dict[str, Any] | None:
        workload = self._workload
        if workload.reference is None:
            return None
        parameters = inspect.signature(workload.reference).parameters.values()
        wanted = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
        copies = [each.copy() if hasattr(each, "copy") else each for each in self.arguments]
        answer = workload.reference(*copies, **{n: self._sizes[n] for n in wanted if n in self._sizes})
        answers = list(answer) if isinstance(answer, (list, tuple)) else as_list(answer)
        arrays = [exported(each) for each in answers]
        if not arrays or None in arrays:
            raise mistake(workload.reference, "The reference must return an array for each output.")
        sizes = [each.size for each in self.arguments if isinstance(getattr(each, "size", None), int)]
        return {
            "arrays": arrays,
            "rtol": workload.rtol,
            "atol": workload.atol,
            "largest_input": max(sizes, default=1),
        }
