"""A log's winner put to use: written as a shared library, or loaded as a Python callable."""

import contextlib
import hashlib
import itertools
import os
import platform
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Unpack

import msgspec

from tunefarm.apply.by_shape import KernelsByShape, are_sizes_of_one
from tunefarm.apply.header import MARK, knobs_header
from tunefarm.apply.portable import with_older_levels
from tunefarm.apply.ranged import KernelsBySize, opencl_by_size, ranged_order
from tunefarm.apply.rebuild import Rebuilder
from tunefarm.apply.vetting import Vetted, vetted
from tunefarm.builder.local import LocalBuilder
from tunefarm.checking.arguments import Argument
from tunefarm.device.arena import ALIGNMENT
from tunefarm.kernels.recorded import recorded_arguments
from tunefarm.kernels.spec import CandidateOrder, WorkloadLike
from tunefarm.kernels.tir.generated import CONSTANTS, PACKS
from tunefarm.pool import Scratch
from tunefarm.protocol.opencl_program import FORMAT, OpenCLProgram
from tunefarm.protocol.requests import Problem, Program, mismatch
from tunefarm.records import naming
from tunefarm.records.dispatch import dispatch_in
from tunefarm.records.lines import WorkloadInfo, digest
from tunefarm.records.log import Best, Choice, Log
from tunefarm.records.naming import Target, label
from tunefarm.records.output import refuse_overwriting
from tunefarm.records.results import ALIGNMENT_CAVEAT, BuildResult, Config
from tunefarm.session.journal import LogLike, as_log
from tunefarm.session.pipeline import Pipeline
from tunefarm.shipping import entry
from tunefarm.shipping.constants import with_constants
from tunefarm.shipping.files import Destination
from tunefarm.shipping.interface import Interface, Parameter
from tunefarm.shipping.kernels import LibraryOrder
from tunefarm.shipping.loading import Library, LoadedKernel, open_library
from tunefarm.shipping.on_device import DeviceCall
from tunefarm.support import cpu, machine
from tunefarm.support.errors import InputError, TunefarmError
from tunefarm.support.files import whole_file
from tunefarm.support.options import WORKLOAD_FILE, CrossCompiler, Force, Portable, Trust
from tunefarm.support.text import identifier
from tunefarm.tvm_api import targets

EXPORT_VERSION = 1
_PATIENCE_SECONDS = 600.0  # It has been built and timed once, so this only has to catch a hang.
_LEADERS = 16  # Tried in turn, where a log's run ended before they had the whole check.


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
    workload_file: Annotated[WorkloadLike | None, WORKLOAD_FILE] = None,
    cross_compiler: CrossCompiler = None,
    force: Force = False,
    trust: Trust = False,
    portable: Portable = False,
    **choice: Unpack[Choice],
) -> Export:
    """Writes the winner to `output`, its header beside it, and how it was made to the same name with .json
    added. If `output` ends in .h, it gets the winning knobs alone.
    """
    log = as_log(log)
    leaders = _leaders(log, workload, target, choice)
    info = leaders[0].workload
    named = [each for each in (workload_file, info.source) if isinstance(each, str | os.PathLike)]
    inputs = [*map(Path, [log.path, *named, *info.files, *info.kernel.get("sources", ())])]
    if Path(output).suffix == ".h":
        return _export_header(leaders, Path(output), inputs, force, workload_file, trust)
    if info.kind in ("python", "command"):
        raise InputError(
            f"{label(info)!r} is {'Python code' if info.kind == 'python' else 'a program'}, "
            "so it has no library. "
            f"Its best knobs are {leaders[0].trial.config}. Export them with -o NAME.h"
            + (", or call it through tunefarm.load_best." if info.kind == "python" else ".")
        )
    dispatch = dispatch_in(leaders[0].trial.recipe)
    if dispatch and info.kind == "opencl":
        raise InputError(
            f"{label(info)!r} works out its launch sizes in Python, so only load_best serves its range."
        )
    if not info.kernel and (task := _rebuilder(leaders, workload_file, trust).task):
        inputs += map(Path, task.spec.files)
    destination = Destination(output, f"{log.path.resolve()} {info.key}", inputs, force, described=True)
    with _pipeline(cross_compiler) as pipeline, Scratch() as scratch:
        winners = _winners(leaders, workload_file, trust, pipeline)
        orders = [_library_order(destination.name, *each) for each in winners]
        if portable:
            if dispatch and info.kind == "tir":
                raise InputError(
                    "A range's generated kernels are checked for one CPU. Tune it with an older --target."
                )
            orders = [
                with_older_levels(order, own.best.trial, rebuilder, pipeline)
                for order, (own, rebuilder) in zip(orders, winners, strict=True)
            ]
        order = ranged_order(info, dispatch, orders) if dispatch else orders[0]
        winner = _as_one(leaders[0], [each for each, _ in winners])
        destination.seal(library := Path(shutil.copy(_built(order, pipeline), scratch.path)))
        exported = _description(winner, order, destination.library.name, library.read_bytes())
        beside = {
            destination.description: msgspec.json.format(msgspec.json.encode(exported)) + b"\n",
            destination.header: entry.header(destination.name, order.interface).encode(),
        }
        destination.write(library, beside)
    return exported


def load_best(
    log: LogLike,
    workload: str | None = None,
    target: Target | None = None,
    *,
    workload_file: WorkloadLike | None = None,
    trust: bool = False,
    **choice: Unpack[Choice],
) -> Callable[..., Any]:
    """The winner, loaded into this process. It takes all its arguments, and writes outputs in place.

    If the log holds the workload at several sizes, each call picks the winner for its arguments' shapes.
    """
    log = as_log(log)
    winners = naming.for_this_machine(log.winners(workload, target, **choice), lambda each: each.workload)
    if are_sizes_of_one(winners):
        return KernelsByShape(
            winners,
            lambda best: _loaded(_leaders(log, best.workload.key, None, choice), workload_file, trust),
        )
    return _loaded(_leaders(log, workload, target, choice), workload_file, trust)


def _export_header(
    leaders: Sequence[Best],
    path: Path,
    inputs: list[Path],
    force: bool,
    workload_file: WorkloadLike | None,
    trust: bool,
) -> Export:
    is_ours = path.is_file() and path.read_bytes().startswith(MARK.encode())
    refuse_overwriting(path, [each for each in inputs if not is_ours], force or is_ours)
    best = leaders[0]
    checked, caveats = best.trial.result.checked, best.trial.result.caveats
    if checked and not (
        best.trial.result.seal or best.workload.ranges
    ):  # Its run ended before the whole check.
        with _pipeline(None) as pipeline:
            winner = vetted(leaders, _rebuilder(leaders, workload_file, trust), pipeline)
        best, checked, caveats = winner.best, winner.checked, winner.caveats
    data = knobs_header(identifier(path.stem), best).encode()
    with whole_file(path) as file:
        file.write(data)
    return _description(Vetted(best, BuildResult(), checked, caveats), None, path.name, data)


def _winners(
    leaders: Sequence[Best], workload_file: WorkloadLike | None, trust: bool, pipeline: Pipeline
) -> list[tuple[Vetted, Rebuilder]]:
    """The one winner, or each kernel of a range."""
    fields = [leaders]
    if dispatch := dispatch_in(leaders[0].trial.recipe):
        fields = [
            [msgspec.structs.replace(leaders[0], workload=each.workload, trial=each.trial)]
            for each in dispatch.kernels
        ]
    rebuilders = [_rebuilder(each, workload_file, trust) for each in fields]
    return [(vetted(field, each, pipeline), each) for field, each in zip(fields, rebuilders, strict=True)]


def _as_one(best: Best, winners: Sequence[Vetted]) -> Vetted:
    """A range was checked with the very bytes that its trials name."""
    if not best.workload.is_whole_range:
        return winners[0]
    return Vetted(
        best,
        BuildResult(),
        best.trial.result.checked and all(each.is_as_timed for each in winners),
        best.trial.result.caveats,
    )


def _loaded(leaders: Sequence[Best], workload_file: WorkloadLike | None, trust: bool) -> Callable[..., Any]:
    info, dispatch = leaders[0].workload, dispatch_in(leaders[0].trial.recipe)
    if info.kind == "command":
        raise InputError(f"{label(info)!r} is a program. Its best knobs are {leaders[0].trial.config}.")
    _require_runnable_here(info, info.kernel.get("cpu_features", ()))
    with _pipeline(None) as pipeline:
        winners = _winners(leaders, workload_file, trust, pipeline)
        if info.kind == "python" and not dispatch:
            return _python_callable(*winners[0])
        orders = [_library_order("kernel", *each) for each in winners]
        order = ranged_order(info, dispatch, orders) if dispatch else orders[0]
        _require_runnable_here(info, order.launch.levels[0])
        if info.kind != "python" and info.target["kind"] not in targets.ACCELERATORS:
            return LoadedKernel(_built(order, pipeline))
        checks = _built(replace(order, choices=(), launch=entry.Launch()), pipeline)
        if not dispatch:
            return LoadedKernel(checks, _device_call(info, winners[0][0].build, order.arguments))
        library = Library(*open_library(checks))
        if info.kind == "python":
            callables = list(itertools.starmap(_python_callable, winners))
            return KernelsBySize(library, dispatch, lambda number, _: callables[number])
        return opencl_by_size(
            library, dispatch, [(each.best.trial, own.required_task) for each, own in winners]
        )


def _python_callable(winner: Vetted, rebuilder: Rebuilder) -> Callable[..., Any]:
    candidate = rebuilder.order(winner.best.trial)
    assert isinstance(candidate, CandidateOrder)
    kernel: Any = candidate.spec.source.load().kernel
    make = kernel.maker_of(candidate.code, candidate.config) if candidate.code else kernel.make
    made: Callable[..., Any] = make(**winner.best.trial.config)
    return made


def _device_call(info: WorkloadInfo, build: BuildResult, arguments: Sequence[Argument]) -> DeviceCall:
    data = (artifact := Path(build.filename or "")).read_bytes()
    program = Program(blob=digest(data), format=artifact.suffix[1:], generated=info.kind == "tir")
    return DeviceCall(
        data, program, Problem(key="", arguments=tuple(arguments), **targets.requirements_of(info.target))
    )


def _leaders(log: Log, workload: str | None, target: Target | None, choice: Choice) -> list[Best]:
    log.check_choice(workload, target, choice.get("key"))
    if leaders := log.top(_LEADERS, workload, target, **choice):
        return leaders
    raise TunefarmError(log.why_no_winner(workload, target, **choice))


def _rebuilder(leaders: Sequence[Best], workload_file: WorkloadLike | None, trust: bool) -> Rebuilder:
    return Rebuilder(
        leaders[0].workload, workload_file, trust, max(each.trial.result.timestamp for each in leaders)
    )


@contextlib.contextmanager
def _pipeline(cross_compiler: str | None) -> Iterator[Pipeline]:
    with (
        LocalBuilder(_PATIENCE_SECONDS, 1, cross_compiler=cross_compiler) as builder,
        Pipeline("export", None, builder, run_timeout=_PATIENCE_SECONDS) as pipeline,
    ):
        yield pipeline


def _require_runnable_here(info: WorkloadInfo, features: Sequence[str]) -> None:
    built_for = targets.requirements_of(info.target)["machine"]
    needs = Problem(key="", arguments=(), machine=built_for, cpu_features=tuple(features))
    if mismatch(needs, platform.node(), cpu.this_machine(), cpu.here()):
        lacking = sorted(set(features).difference(cpu.here()))
        raise InputError(
            f"{label(info)!r} was tuned for {' with '.join([built_for, *lacking[:1]])}, which "
            "this machine cannot run. Choose another target of the log's, or export it for its own machine."
        )


def _library_order(name: str, winner: Vetted, rebuilder: Rebuilder) -> LibraryOrder:
    info, order = rebuilder.info, rebuilder.order(winner.best.trial, as_timed=False)
    arguments, features = recorded_arguments(info), info.kernel.get("cpu_features", ())
    if tir := winner.build.recipe.get("interface"):
        features = tir.cpu_features
        arguments = tuple(
            Argument(
                role="inout" if tir.outputs is None or index in tir.outputs else "input",
                dtype=dtype,
                shape=shape,
            )
            for index, (dtype, shape) in enumerate(tir.signature)
        )
    elif rebuilder.task:
        arguments, features = rebuilder.task.problem.arguments, rebuilder.task.problem.cpu_features
    arguments = tuple(each for each in arguments if each.role != "returned")
    takes_any_address = info.kind == "c" and winner.checked and ALIGNMENT_CAVEAT not in winner.caveats
    device_type = "cuda" if info.target["kind"] == "cuda" else "cpu"
    launch = entry.Launch(
        machine=targets.machine_of(info.target),
        levels=(features,),
        alignment=1 if takes_any_address or device_type != "cpu" else ALIGNMENT,
        threads=int(info.target.get("num-cores", 1)),
        device_type=device_type,
    )
    interface, packs = (
        Interface(parameters=tuple(map(Parameter.of, arguments))),
        winner.build.recipe.get(PACKS, ()),
    )
    interface = with_constants(interface, info.kernel.get(CONSTANTS, ()), packs)
    return LibraryOrder(name, interface, launch, info.target, [("1", order)], order.preload, arguments, packs)


def _built(order: LibraryOrder, pipeline: Pipeline) -> Path:
    if (build := pipeline.builder.submit(order).result()).filename is None:
        raise TunefarmError(f"The winner's library does not build: {build.error_msg}\n{build.output}".strip())
    return Path(build.filename)


def _description(winner: Vetted, order: LibraryOrder | None, name: str, data: bytes) -> Export:
    best, info, artifact = winner.best, winner.best.workload, Path(winner.build.filename or "")
    recipe = winner.build.recipe | {
        key: best.trial.recipe[key] for key in ("name", "code") if key in best.trial.recipe
    }
    if dispatch := dispatch_in(best.trial.recipe):
        recipe = {
            "kernels": [each.trial.config for each in dispatch.kernels],
            "rules": msgspec.to_builtins(dispatch.rules),
        }
    tir = recipe.pop("interface", None)
    if artifact.suffix == f".{FORMAT}":
        recipe |= msgspec.to_builtins(OpenCLProgram.read(artifact.read_bytes()))
    return Export(
        library=name,
        sha256=hashlib.sha256(data).hexdigest(),
        arguments=list(order.interface.parameters) if order else [],
        workload=info.name,
        key=info.key,
        kind=info.kind,
        sizes=info.sizes,
        target=info.target,
        cpu_features=tuple(order.launch.levels[-1]) if order else (),
        id=best.trial.id,
        config=best.trial.config,
        seconds=best.seconds,
        interval=best.interval,
        confirmed=best.confirmed,
        checked=winner.checked,
        caveats=winner.caveats,
        repacks_weights=bool(tir and tir.layouts),
        recipe=recipe,
        tvm=machine.package_version("apache-tvm"),
    )
