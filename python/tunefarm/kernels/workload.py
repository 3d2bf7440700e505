"""A workload: a kernel, its knobs, its inputs and the answer that it must give."""

import inspect
import numbers
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import Any, ClassVar, Protocol

from tunefarm.checking.arguments import Argument
from tunefarm.checking.problem import Checking
from tunefarm.kernels.space import SearchSpace, Space
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.records.code import Code
from tunefarm.records.results import Config
from tunefarm.support.errors import InputError, InvalidConfig, require_positive
from tunefarm.support.tools import Command

Sizes = dict[str, Any]
Target = dict[str, Any]
# Where a candidate's code seems to lie. It is the same for every name, so that equal code builds equal bytes.
CODE_FOLDER = "/tunefarm/candidate"


@dataclass(frozen=True)
class Objects:
    """A candidate that is compiled and not yet linked, for a library to be shipped."""

    files: tuple[Path, ...]
    symbol: str = "__tvm_ffi_main"  # Any other is a plain C function.
    link_options: tuple[str, ...] = ()
    links_libraries: bool = False  # Of the user's, which may keep state.
    linker: Command = ()  # If it is not the target's C compiler.


@dataclass(frozen=True)
class Plan:
    """How to build one candidate. `make(folder)` gives the artifact.

    Equal keys mean equal artifacts, for as long as the files that `make` has `read` stay the same.
    """

    key: str
    make: Callable[[Path], Path]
    recipe: dict[str, Any] = field(default_factory=dict)
    compile: Callable[[Path], Objects] | None = None
    read: Callable[[Path], Iterable[str]] = lambda folder: ()


@dataclass(frozen=True)
class Analysis:
    """What a kernel knows of itself. The workload's own settings override it."""

    identity: object  # Plain data that changes whenever the kernel does.
    files: dict[str, bytes] = field(default_factory=dict)  # Sources and headers, by absolute path.
    space: SearchSpace | None = None
    baseline: Config | None = None  # The untuned kernel, if that is not the space's first configuration.
    inputs: Callable[..., Sequence[Any]] | None = None
    checking: Checking = field(
        default_factory=Checking
    )  # With its outputs and its own reference, if it has one.
    flops: float | None = None
    module: tuple[str, str] | None = None
    cpu_features: tuple[str, ...] = ()
    record: dict[str, Any] = field(default_factory=dict)  # With `files`, all that builds it again.
    logs_files: bool = True  # Not if they may be the user's own data.


class Origin(Protocol):
    """Where a workload came from: a file's text, a pickle, or neither for a built-in."""

    @property
    def text(self) -> str | None: ...
    @property
    def pickled(self) -> bytes | None: ...
    def load(self) -> "Workload": ...
    def siblings(self) -> list[ModuleType]: ...


class Spec(Protocol):
    """What a kernel may read of a BuildSpec."""

    @property
    def source(self) -> Origin: ...
    @property
    def sizes(self) -> Sizes: ...
    @property
    def ranges(self) -> dict[str, tuple[int, int, int]]: ...
    @property
    def target(self) -> Target: ...
    @property
    def arguments(self) -> tuple[Argument, ...]: ...
    @property
    def files(self) -> dict[str, bytes]: ...


class Kernel(ABC):
    """A kind of kernel. Its methods run in workers."""

    kind: ClassVar[str]
    default_target: ClassVar[str]

    def require_takes(self, arguments: Sequence[Argument], config: Config) -> None:  # noqa: B027
        """Raises InputError, by name, for an argument or a knob that this kind of kernel cannot take."""

    def size_functions(self) -> list[Callable[..., Any]]:
        """Its functions whose keyword arguments are sizes."""
        return []

    def own_sizes(self, given: Sizes) -> Sizes:
        """The defaults of sizes that no function names. One that has none is known once it is `given`."""
        return {}

    def complete_target(self, target: Target) -> Target:
        return target

    @abstractmethod
    def analyse(self, spec: Spec) -> Analysis: ...

    def analyse_inputs(self, spec: Spec) -> Analysis:
        """Just the `inputs` and `checking` of its analysis."""
        return Analysis(None)

    @abstractmethod
    def plan(self, spec: Spec, config: Config, toolchain: Toolchain) -> Plan: ...

    def plan_code(self, spec: Spec, code: Code, config: Config, toolchain: Toolchain) -> Plan:
        """As `plan`, with a candidate's own code in place of the kernel's. Its files go in CODE_FOLDER."""
        raise InvalidConfig(f"A {type(self).__name__} takes knob values, and no source.")


class Workload:
    """A kernel to tune or time. `space` and `flops` may be functions of the sizes."""

    metrics: Mapping[str, Callable[..., float]] = MappingProxyType({})  # Also of one that an old log holds.

    def __init__(
        self,
        name: str,
        kernel: Kernel,
        space: Space | Callable[..., Space] | None = None,
        inputs: Callable[..., Sequence[Any]] | None = None,
        outputs: Sequence[int] | None = None,
        reference: Callable[..., Any] | None = None,
        *,
        inplace: Sequence[int] | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        flops: float | Callable[..., float] | None = None,
        target: str | Target | None = None,
        threads: int | None = None,
        strict: bool = True,
        metrics: Mapping[str, Callable[..., float]] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise InputError(f"A workload's name must be text, not {name!r}.")
        if not isinstance(kernel, Kernel):
            raise InputError(
                "kernel= takes a TirKernel, CKernel, CommandKernel, CudaKernel, "
                "OpenCLKernel or PythonKernel, "
                f"not {type(kernel).__name__}."
            )
        if not (space is None or isinstance(space, Space) or callable(space)):
            raise InputError(f"space= takes a Space, not {type(space).__name__}. Write Space({{...}}).")
        if inputs is None and kernel.kind not in ("tir", "command"):
            raise InputError("This kernel needs inputs=, a function inputs(rng) that returns its arguments.")
        for option, function in (("inputs", inputs), ("reference", reference)):
            if function is not None and not callable(function):
                raise InputError(f"{option}= takes a function, not {type(function).__name__}.")
        for option, indices in (("outputs", outputs), ("inplace", inplace)):
            if indices is not None and not (
                isinstance(indices, Sequence) and all(isinstance(index, int) for index in indices)
            ):
                raise InputError(
                    f"{option}= takes a list of argument positions, such as [1], not {indices!r}."
                )
        for option, tolerance in (("rtol", rtol), ("atol", atol)):
            if tolerance is not None and not (isinstance(tolerance, numbers.Real) and float(tolerance) >= 0):
                raise InputError(
                    f"{option}= takes a number of zero or more, such as 1e-4, not {tolerance!r}."
                )
        if threads is not None and not (isinstance(threads, int) and threads > 0):
            raise InputError(f"threads= takes a whole number above zero, not {threads!r}.")
        if not isinstance(strict, bool):
            raise InputError(f"strict= takes True or False, not {strict!r}.")
        require_positive(flops=None if callable(flops) else flops or None)
        self.name, self.kernel, self.space = name, kernel, space
        self.inputs, self.outputs, self.reference, self.inplace = inputs, outputs, reference, inplace
        self.rtol, self.atol, self.flops, self.target, self.threads = rtol, atol, flops, target, threads
        self.strict, self.metrics = strict, _checked_metrics({} if metrics is None else metrics)

    @property
    def sizes(self) -> Sizes:
        """The sizes and their defaults."""
        functions = [*self.kernel.size_functions(), *filter(None, [self.inputs])]
        return self.kernel.own_sizes({}) | {
            name: parameter.default
            for function in reversed(functions)
            for name, parameter in inspect.signature(function).parameters.items()
            if isinstance(parameter.default, int | float | str | tuple | list)
        }


def fixed_to_one_size(reason: str, ranges: Mapping[str, tuple[int, int, int]]) -> InputError:
    name, (least, most, _) = next(iter(ranges.items()))
    return InputError(
        f"{reason} So its code is fixed to one size, and cannot serve a range. "
        f"Tune a list of sizes instead, as in --size {name}={least},{most}."
    )


def _checked_metrics(metrics: object) -> dict[str, Callable[..., float]]:
    if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
        raise InputError(
            'metrics= takes functions by name, such as {"error": lambda outputs, expected: ...}.'
        )
    for name in metrics:
        if not (
            isinstance(name, str) and re.fullmatch(r"[^<>=:,\s]([^<>=:,]*[^<>=:,\s])?", name)
        ) or name in ("seconds", "time"):
            raise InputError(
                f"A metric cannot be called {name!r}. Avoid < > = : , and the names seconds and time."
            )
    return dict(metrics)


def call_with_known(function: Callable[..., Any], values: dict[str, Any], *arguments: Any) -> Any:
    """Calls `function` with those of `values` that it takes."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return function(
        *arguments, **{name: value for name, value in values.items() if takes_all or name in parameters}
    )
