"""From a workload's source to a Task. This runs in a worker, since it runs the user's code."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import cloudpickle
import msgspec
import numpy as np

from tunefarm.checking.arguments import Argument, Blobs
from tunefarm.checking.input_sets import Draw
from tunefarm.checking.layout import as_arguments
from tunefarm.checking.problem import INPUT_SEED, Checking, describe_arguments
from tunefarm.kernels.command import CommandKernel
from tunefarm.kernels.input_recipe import code_hash, may_be_private, with_recipe
from tunefarm.kernels.space import SearchSpace, Space
from tunefarm.kernels.spec import BuildSpec, Source, python_digest
from tunefarm.kernels.workload import Analysis, Workload, call_with_known, fixed_to_one_size
from tunefarm.protocol.job import Job
from tunefarm.protocol.requests import Description, Problem
from tunefarm.records.lines import WorkloadInfo, fingerprint
from tunefarm.records.results import Config
from tunefarm.support.errors import InputError, unknown_name
from tunefarm.support.mistakes import LocatedError, mistake, place_of, users_code
from tunefarm.tvm_api import targets


@dataclass(frozen=True, eq=False)
class Task:
    """A workload at fixed sizes for one target, with its inputs and reference answer. See load_task."""

    info: WorkloadInfo
    space: SearchSpace = field(repr=False)
    baseline: Config | None = field(repr=False)  # The untuned kernel.
    spec: BuildSpec = field(repr=False)
    problem: Problem = field(repr=False)
    blobs: Blobs = field(repr=False)
    imports: tuple[str, ...] = ()  # Heavy modules that a Python kernel uses.
    former_key: str = ""  # In logs whose default target was the CPU's name alone.
    tolerances: tuple[float | None, float | None] = (None, None)  # The user's rtol and atol.
    is_own_reference: bool = False  # Its answers are those of its first configuration.
    metrics: Mapping[str, Callable[..., float]] = field(default_factory=dict, repr=False)
    metrics_hash: str = ""  # Changes with what they compute.
    has_outputs: bool = True  # False if the user says that there is nothing to check.
    # Gives a configuration's job its constants in the form that it takes them.
    packer: Callable[[Config, Job], Job] | None = field(default=None, repr=False)


def prepare(
    source: Source,
    sizes: dict[str, Any],
    target: targets.Target | None,
    threads: int | None,
    cold: bool,
    device: Description | None,
    ranges: dict[str, tuple[int, int, int]],
) -> Task:
    workload = source.load()
    if target is None and not workload.target:
        target = targets.default_for(workload.kernel.default_target, device)
    elif target and target["kind"] == "cuda":
        target = targets.default_for("cuda", device) | target
    try:
        return _prepare(workload, source, sizes, target, threads, cold, ranges)
    except InputError as error:
        if source.text is None or isinstance(error, LocatedError):
            raise
        line = next((n for n, text in enumerate(source.text.splitlines(), 1) if "Workload(" in text), 1)
        raise mistake(f"{source.name}:{line}", str(error)) from None


def _prepare(
    workload: Workload,
    source: Source,
    sizes: dict[str, Any],
    target: targets.Target | None,
    threads: int | None,
    cold: bool,
    ranges: dict[str, tuple[int, int, int]],
) -> Task:
    kernel = workload.kernel
    target = target or targets.buildable_target(workload.target or kernel.default_target)
    threads = threads or target.get("num-cores") or workload.threads or 1
    asked = {**target, "num-cores": threads}
    target = kernel.complete_target(asked)
    fitted = kernel.kind == "tir" and target.get("mattr") != asked.get("mattr")
    spec = BuildSpec(
        source=source, sizes=_sizes(workload, sizes), target=target, files=dict(source.files), ranges=ranges
    )
    if ranges and (
        kernel.kind not in ("c", "python", "opencl", "tir")
        or (kernel.kind == "tir" and target["kind"] != "llvm")
    ):
        raise fixed_to_one_size("Its launch is built for its sizes.", ranges)
    analysis = kernel.analyse(spec)
    spec = msgspec.structs.replace(spec, files=analysis.files)

    draw, checking = _inputs_and_checking(workload, analysis, spec)
    arguments, blobs = describe_arguments(list(draw(np.random.default_rng(INPUT_SEED))), checking)
    passed = [argument for argument in arguments if argument.role != "returned"]
    signature = list(map(_signature, passed))

    def key_for(target: targets.Target) -> str:
        return fingerprint(
            kernel.kind, analysis.identity, spec.sizes, target, signature, cold, *[ranges] * bool(ranges)
        )

    key = key_for(target)
    with users_code("flops= failed", workload.flops):
        flops = call_with_known(workload.flops, spec.sizes) if callable(workload.flops) else workload.flops
    space = _space(workload, analysis, spec.sizes)
    baseline = next(iter(space), None) if analysis.baseline is None else analysis.baseline
    kernel.require_takes(arguments, baseline or {})
    problem = Problem(
        key=key,
        arguments=arguments,
        threads=threads,
        cpu_features=analysis.cpu_features,
        strict=workload.strict,
        **targets.requirements_of({"kind": "python"} if kernel.kind == "python" else target),
    )
    reference = code_hash(workload.reference) if problem.has_answers else baseline
    grounds = (reference, code_hash(workload.inputs), workload.rtol, workload.atol)
    problem, all_blobs = with_recipe(problem, blobs, partial(_loaded_again, spec), source.preload, *grounds)
    if isinstance(kernel, CommandKernel):
        problem, all_blobs = kernel.problem(problem, workload, spec, baseline or {})
    helpers = {
        path: held for each in source.siblings() if (held := python_digest(path := str(each.__file__)))
    }
    own = {source.name: python_digest(source.name, source.text) or ""} if source.name and source.text else {}
    record = {
        "sources": {
            name: data.decode("latin-1") for name, data in analysis.files.items() if analysis.logs_files
        },
        **analysis.record,
        "arguments": [msgspec.to_builtins(_outline(each)) for each in passed],
        "machine": problem.machine,
        "cpu_features": list(problem.cpu_features),
    }
    source = msgspec.structs.replace(source, helpers=tuple(helpers.items()))
    return Task(
        info=WorkloadInfo(
            key=key,
            name=workload.name,
            kind=kernel.kind,
            target=target,
            sizes=spec.sizes,
            arguments=[(argument.dtype, list(argument.shape)) for argument in passed],
            flops=float(flops) if flops else analysis.flops,
            cold=cold,
            source=source.name,
            module=analysis.module,
            basis=problem.basis,
            files=own | helpers,
            kernel=record,
            ranges=ranges,
        ),
        space=space,
        baseline=baseline,
        spec=msgspec.structs.replace(spec, source=source, arguments=arguments),
        problem=problem,
        blobs=all_blobs,
        imports=tuple(name for name in ("scipy", "torch") if sys.modules.get(name)),
        former_key=key_for(kernel.complete_target({**asked, "mcpu": target["mcpu"]}))
        if fitted and "mcpu" in target
        else "",
        tolerances=(workload.rtol, workload.atol),
        metrics=_metrics(workload, spec.sizes, baseline or {}),
        metrics_hash=fingerprint({name: code_hash(each) for name, each in workload.metrics.items()})
        if workload.metrics
        else "",
        has_outputs=workload.outputs is None or bool(workload.outputs),
    )


def _metrics(workload: Workload, sizes: dict[str, Any], baseline: Config) -> dict[str, Callable[..., float]]:
    known = ["seconds", "outputs", "expected", *sizes, *baseline]
    for name, function in workload.metrics.items():
        for each in inspect.signature(function).parameters.values():
            is_needed = each.default is each.empty and each.kind not in (
                each.VAR_KEYWORD,
                each.VAR_POSITIONAL,
            )
            if is_needed and each.name not in known and workload.kernel.kind != "tir":
                raise mistake(
                    place_of(function), f"The metric {name!r}: {unknown_name('parameter', each.name, known)}"
                )
        with users_code(f"The metric {name!r} cannot be sent from the worker that loaded it", function):
            cloudpickle.dumps(function)
    return dict(workload.metrics)


def _signature(argument: Argument) -> tuple[object, ...]:
    layout = (argument.strides, argument.role == "alias" and argument.same_as + 1, argument.imaginary)
    return (argument.dtype, argument.shape, argument.value, *(layout if any(layout) else ()))


def _outline(argument: Argument) -> Argument:
    """All that a kernel is built for, and nothing of the contents."""
    kept = ("role", "dtype", "shape", "value", "imaginary", "strides", "same_as")
    return Argument(**{name: getattr(argument, name) for name in kept})


def _inputs_and_checking(workload: Workload, analysis: Analysis, spec: BuildSpec) -> tuple[Draw, Checking]:
    sizes = spec.sizes
    # TIR for a range takes each size once more, as a number after its tensors.
    further = [np.int64(sizes[name]) for name in spec.ranges if workload.kernel.kind == "tir"]
    inputs, own = workload.inputs or analysis.inputs, analysis.checking
    if workload.kernel.kind == "command":
        return lambda rng: [], own
    assert inputs is not None

    def draw(rng: np.random.Generator) -> list[Any]:
        with users_code("inputs(rng, ...) failed", inputs):
            values = call_with_known(inputs, sizes, rng)
        return [*as_arguments(values, inputs), *further]

    reference = _with_sizes(workload.reference, sizes) or own.reference

    return draw, replace(
        own,
        outputs=own.outputs if workload.outputs is None else workload.outputs,
        reference=_Without(reference, len(further)) if reference and further else reference,
        inplace=workload.inplace,
        rtol=workload.rtol,
        atol=workload.atol,
        may_return=workload.kernel.kind == "python",
        private=workload.inputs is not None and may_be_private(workload.inputs),
        overwrites=own.overwrites and workload.reference is None,
        sums_narrowly=own.sums_narrowly and workload.reference is None,
    )


def _loaded_again(spec: BuildSpec) -> tuple[Draw, Checking]:
    workload = spec.source.load()
    return _inputs_and_checking(workload, workload.kernel.analyse_inputs(spec), spec)


def arguments_at(spec: BuildSpec, point: dict[str, int]) -> tuple[tuple[Argument, ...], Blobs]:
    """The inputs and answers at another size of the range."""
    draw, checking = _loaded_again(msgspec.structs.replace(spec, sizes=spec.sizes | point))
    return describe_arguments(list(draw(np.random.default_rng(INPUT_SEED))), checking)


def refusing_size(spec: BuildSpec, config: Config, points: Sequence[dict[str, int]]) -> dict[str, int] | None:
    """The first point at which the workload's space does not hold `config`."""
    space = spec.source.load().space
    for point in points if space is not None else ():
        with users_code("space= failed", space):
            own: Any = call_with_known(space, spec.sizes | point) if callable(space) else space
        own = own.for_sizes(spec.sizes | point)
        if own.refusal(config) or (callable(space) and not own.lists(config)):
            return point
    return None


@dataclass(frozen=True)
class _Without:
    """A reference that is spared the last `count` arguments."""

    function: Callable[..., Any]
    count: int

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments[: -self.count])


def _sizes(workload: Workload, given: dict[str, Any]) -> dict[str, Any]:
    defaults = workload.kernel.own_sizes(given) | workload.sizes
    for name, value in given.items():
        if name not in defaults:
            raise unknown_name("size", name, defaults)
        if isinstance(value, range):
            raise InputError(f"Here the size {name!r} takes one value. Only `tune` takes a range.")
        if type(defaults[name]) is int and not (
            isinstance(value, int | np.integer) and value >= min(defaults[name], 0)
        ):
            raise InputError(f"Size {name!r} takes a whole number, such as {defaults[name]}, not {value!r}.")
    sizes: dict[str, Any] = msgspec.json.decode(
        msgspec.json.encode(defaults | given, enc_hook=lambda n: n.item())
    )
    return sizes


def _with_sizes(reference: Any, sizes: dict[str, Any]) -> Any:
    """The reference, given the sizes that it names as keyword-only parameters."""
    if not inspect.isfunction(reference):
        return reference
    parameters = inspect.signature(reference).parameters.values()
    wanted = {
        each.name: sizes[each.name]
        for each in parameters
        if each.kind is each.KEYWORD_ONLY and each.name in sizes
    }
    return (lambda *arguments: reference(*arguments, **wanted)) if wanted else reference


def _space(workload: Workload, analysis: Analysis, sizes: dict[str, Any]) -> SearchSpace:
    space = workload.space
    if analysis.space is not None:
        if space is not None:
            raise InputError(
                "This TirKernel generates its own space. Drop space=, or give it schedule= to use it."
            )
        return analysis.space
    if callable(space):
        with users_code("space= failed", space):
            space = call_with_known(space, sizes)
    if space is None:
        return Space({})
    if not isinstance(space, Space):
        raise mistake(place_of(workload.space), f"space= must return a Space, not {type(space).__name__}.")
    space = space.for_sizes(sizes)
    if not space.sample(1, seed=0):
        tried = " that was tried" if space.at_most else ""
        raise mistake(place_of(space.where), f"where= refuses every configuration{tried}. Loosen it.")
    with users_code("where= cannot be sent from the worker that loaded it", space.where):
        cloudpickle.dumps(space)
    return space
