"""A log's winner put to use: written as a shared library, or loaded as a Python callable."""

import hashlib
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from tunefarm.apply.by_shape import KernelsByShape, are_sizes_of_one
from tunefarm.apply.loaded import LoadedKernel
from tunefarm.apply.rebuild import Rebuilder
from tunefarm.apply.shipping import verdict_on
from tunefarm.builder.local import LocalBuilder
from tunefarm.checking.arguments import Argument, Role
from tunefarm.kernels.candidates import logged
from tunefarm.kernels.opencl_library import library_of
from tunefarm.kernels.spec import WorkloadLike
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.protocol import description
from tunefarm.protocol.opencl_program import FORMAT, OpenCLProgram
from tunefarm.protocol.requests import Problem, Program
from tunefarm.records.log import Best, Log
from tunefarm.records.naming import Target, label
from tunefarm.records.output import refuse_overwriting
from tunefarm.records.results import Config
from tunefarm.session.journal import LogLike, as_log
from tunefarm.support import machine
from tunefarm.support.errors import InputError, TunefarmError
from tunefarm.support.files import whole_file
from tunefarm.tvm_api import targets

EXPORT_VERSION = 1
BUILD_SECONDS = 600.0  # It has been built once, so this only has to catch a hang.
_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".cl", ".h", ".hpp", ".cuh", ".py")


class Parameter(msgspec.Struct, frozen=True, kw_only=True):
    dtype: str
    shape: tuple[int, ...] | None  # None for a scalar.
    written: bool  # True also where that is not known.


def _as_argument(parameter: Parameter) -> Argument:
    role: Role = "scalar" if parameter.shape is None else "inout" if parameter.written else "input"
    return Argument(role=role, dtype=parameter.dtype, shape=parameter.shape or ())


class Export(msgspec.Struct, frozen=True, kw_only=True):
    """The JSON file beside an exported library."""

    version: int = msgspec.field(default=EXPORT_VERSION, name="tunefarm_export")
    library: str
    sha256: str
    entry: str = "main"
    arguments: list[Parameter]
    workload: str
    key: str
    kind: str
    sizes: dict[str, Any]
    target: dict[str, Any]
    cpu_features: tuple[str, ...]
    id: str  # The trial's.
    config: Config
    seconds: float
    interval: tuple[float, float] | None
    confirmed: bool
    checked: bool
    caveats: tuple[str, ...] = ()
    repacks_weights: bool  # In every call, which `seconds` does not include.
    recipe: dict[str, Any]  # The trace and its steps as Python, or the compiler's flags.
    tvm: str


def export(
    log: LogLike,
    output: str | os.PathLike[str],
    workload: str | None = None,
    target: Target | None = None,
    *,
    workload_file: WorkloadLike | None = None,
    cross_compiler: str | None = None,
    force: bool = False,
) -> Export:
    """Writes the winner to `output`, and how it was made to the same name with .json added."""
    log, library = as_log(log), Path(output)
    if library.name in ("", "-", ".."):
        raise InputError(f"Cannot export to {library}. Name a file, such as kernel.so.")
    if library.suffix.lower() in _SOURCE_SUFFIXES:
        raise InputError(
            f"{library} is a source file's name, and export writes a shared library. "
            f"Name one, such as {library.with_suffix('.so')}."
        )
    description = library.with_name(f"{library.name}.json")
    for path in (library, description):
        refuse_overwriting(path, [log.path], force)
    best = _winner(log, workload, target)
    if best.workload.kind == "python":
        raise InputError(
            f"{label(best.workload)!r} is Python code, so it has no library. Its best knobs are "
            f"{best.trial.config}, and tunefarm.load_best gives the callable."
        )
    rebuilder = Rebuilder(best.workload, workload_file)
    sources = [each for each in (workload_file, best.workload.source) if isinstance(each, str | os.PathLike)]
    if best.workload.kind != "tir":
        sources += rebuilder.task.spec.files
    for path in (library, description):
        refuse_overwriting(path, map(Path, sources), force)
    data, exported = _built(best, library.name, rebuilder, cross_compiler)
    with whole_file(description) as description_file, whole_file(library) as library_file:
        description_file.write(msgspec.json.format(msgspec.json.encode(exported)) + b"\n")
        description_file.flush()  # A full disk must show before either file takes its name.
        library_file.write(data)
    return exported


def load_best(
    log: LogLike,
    workload: str | None = None,
    target: Target | None = None,
    *,
    workload_file: WorkloadLike | None = None,
) -> Callable[..., Any]:
    """The winner, loaded into this process. It takes all its arguments, and writes outputs in place.

    If the log holds the workload at several sizes, each call picks the winner for its arguments' shapes.
    """
    log = as_log(log)
    winners = log.winners(workload, target)
    if are_sizes_of_one(winners):
        return KernelsByShape(winners, lambda best: _loaded(best, workload_file))
    return _loaded(_winner(log, workload, target), workload_file)


def _loaded(best: Best, workload_file: WorkloadLike | None) -> Callable[..., Any]:
    info = best.workload
    if info.kind == "python":
        order = logged(task := Rebuilder(info, workload_file).task, best.trial).order
        kernel: Any = task.spec.source.load().kernel
        make = kernel.maker_of(order.code, order.config) if order.code else kernel.make
        made: Callable[..., Any] = make(**best.trial.config)
        return made
    _require_runnable_here(best, ())
    data, exported = _built(best, None, Rebuilder(info, workload_file), None)
    _require_runnable_here(best, exported.cpu_features)
    is_opencl = "launches" in exported.recipe
    program = Program(
        blob=exported.sha256, format=FORMAT if is_opencl else "so", generated=info.kind == "tir"
    )
    arguments = tuple(map(_as_argument, exported.arguments))
    return LoadedKernel(
        data, program, Problem(key="", arguments=arguments, **targets.requirements_of(info.target))
    )


def _winner(log: Log, workload: str | None, target: Target | None) -> Best:
    log.check_choice(workload, target)
    if (best := log.best(workload, target)) is None:
        raise TunefarmError(f"No trial in {log.path} succeeded. `tunefarm log failures` says why.")
    return best


def _require_runnable_here(best: Best, features: tuple[str, ...]) -> None:
    built_for = targets.machine_of(best.workload.target)
    needs = Problem(key="", arguments=(), machine=built_for, cpu_features=features)
    here = machine.architecture(platform.machine())
    if description.mismatch(needs, platform.node(), here, machine.cpu_features()):
        raise InputError(
            f"{label(best.workload)!r} was tuned for {' with '.join([built_for, *features[-1:]])}, which "
            "this machine cannot run. Choose another target of the log's, or export it for its own machine."
        )


def _built(
    best: Best, name: str | None, rebuilder: Rebuilder, cross_compiler: str | None
) -> tuple[bytes, Export]:
    """The library to be called `name`, or with no name, the artifact as a device loads it."""
    info = best.workload
    no_linker = InputError(
        f"No linker for {targets.machine_of(info.target)} was found. Name one with --cross-compiler."
    )
    with LocalBuilder(BUILD_SECONDS, 1, cross_compiler=cross_compiler) as builder:
        build = builder.submit(rebuilder.order(best.trial, as_timed=False)).result()
        if build.filename is None:
            raise TunefarmError(f"The winner no longer builds: {build.error_msg}\n{build.output}".strip())
        if not build.filename.endswith((".so", f".{FORMAT}")):
            raise no_linker
        data = Path(build.filename).read_bytes()
        verdict = verdict_on(best, build, rebuilder)
    recipe = build.recipe | {
        key: best.trial.recipe[key] for key in ("name", "code") if key in best.trial.recipe
    }
    if interface := recipe.pop("interface", None):
        features = interface.cpu_features
        parameters = [
            Parameter(
                dtype=dtype, shape=shape, written=interface.outputs is None or index in interface.outputs
            )
            for index, (dtype, shape) in enumerate(interface.signature)
        ]
    else:
        features = rebuilder.task.problem.cpu_features
        parameters = [
            Parameter(
                dtype=each.dtype,
                shape=None if each.role == "scalar" else each.shape,
                written=each.role not in ("input", "scalar"),
            )
            for each in rebuilder.task.problem.arguments
        ]
    if build.filename.endswith(FORMAT):
        program = OpenCLProgram.read(data)
        recipe |= msgspec.to_builtins(program)
        if name:
            if (compiler := Toolchain(cross_compiler=cross_compiler).compiler(info.target)) is None:
                raise no_linker
            data = library_of(program, list(map(_as_argument, parameters)), compiler)
    return data, Export(
        library=name or "",
        sha256=hashlib.sha256(data).hexdigest(),
        arguments=parameters,
        workload=info.name,
        key=info.key,
        kind=info.kind,
        sizes=info.sizes,
        target=info.target,
        cpu_features=features,
        id=best.trial.id,
        config=best.trial.config,
        seconds=best.seconds,
        interval=best.interval,
        confirmed=best.confirmed,
        checked=verdict.checked,
        caveats=verdict.caveats,
        repacks_weights=bool(interface and interface.layouts),
        recipe=recipe,
        tvm=machine.package_version("apache-tvm"),
    )
