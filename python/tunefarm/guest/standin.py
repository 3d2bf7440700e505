"""Stands in for `tunefarm` where it is not installed, so that a workload file loads.

The classes take the real ones' arguments and hold them under the same names. They check and build nothing.
"""

from __future__ import annotations

import inspect
import itertools
from typing import Any, Iterator  # noqa: UP035

__all__ = [
    "CKernel",
    "CommandKernel",
    "CudaKernel",
    "OpenCLKernel",
    "PythonKernel",
    "Space",
    "TirKernel",
    "Workload",
]


class Workload:
    def __init__(
        self,
        name: str,
        kernel: Any,
        space: Any = None,
        inputs: Any = None,
        outputs: Any = None,
        reference: Any = None,
        *,
        inplace: Any = None,
        rtol: float | None = None,
        atol: float | None = None,
        flops: Any = None,
        target: Any = None,
        threads: int | None = None,
        strict: bool = True,
        metrics: Any = None,
    ) -> None:
        self.name, self.kernel, self.space = name, kernel, space
        self.inputs, self.outputs, self.reference, self.inplace = inputs, outputs, reference, inplace
        self.rtol, self.atol, self.flops, self.target, self.threads = rtol, atol, flops, target, threads

    @property
    def sizes(self) -> dict[str, Any]:
        functions = [*self.kernel.size_functions(), *filter(None, [self.inputs])]
        return {
            name: parameter.default
            for function in reversed(functions)
            for name, parameter in inspect.signature(function).parameters.items()
            if isinstance(parameter.default, (int, float, str, tuple, list))
        }


class Space:
    def __init__(self, knobs: Any, where: Any = None) -> None:
        self.knobs = {name: list(values) for name, values in knobs.items()}
        self.where = where

    def for_sizes(self, sizes: Any) -> Space:
        return self

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self.where and not callable(self.where):
            raise ImportError(
                "tunefarm is not installed under this interpreter, "
                "so the constraints in where= cannot be solved. "
                "Give a value for every knob, write where= as a function, or install tunefarm there."
            )
        for values in itertools.product(*self.knobs.values()):
            config = {name: values[position] for position, name in enumerate(self.knobs)}
            if self.where is None or self.where(dict(config)):
                yield config


class _Kernel:
    def size_functions(self) -> list[Any]:
        return []


class PythonKernel(_Kernel):
    kind = "python"

    def __init__(self, make: Any) -> None:
        self.make = make


class TirKernel(_Kernel):
    kind = "tir"

    def __init__(self, make_func: Any, schedule: Any = None, *, constants: Any = ()) -> None:
        self.make_func, self.schedule = make_func, schedule

    def size_functions(self) -> list[Any]:
        return [self.make_func] if inspect.isfunction(self.make_func) else []


class CKernel(_Kernel):
    kind = "c"

    def __init__(self, path: Any, function: str = "run", **options: Any) -> None:
        vars(self).update(options, path=path, function=function)


class CudaKernel(CKernel):
    kind = "cuda"


class OpenCLKernel(CKernel):
    kind = "opencl"


class CommandKernel(_Kernel):
    kind = "command"

    def __init__(self, run: Any, build: Any = None, depends: Any = (), **options: Any) -> None:
        vars(self).update(options, run=run, build=build, depends=depends)


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    raise ImportError(
        f"tunefarm is not installed under this interpreter, and its stand-in has no {name}, only "
        f"{', '.join(__all__)}. Import {name} where it is used, or install tunefarm there."
    )
