"""tune_model(): from a model to a checked library, and its latency before and after."""

import os
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from time import monotonic
from typing import Any

from tunefarm.kernels.spec import COMPILER_PRELOAD, WORKER_ENVIRONMENT
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.models.libraries import Libraries
from tunefarm.models.results import ModelResult
from tunefarm.models.searching import ModelSearch
from tunefarm.models.sources import source_of
from tunefarm.models.worker import CompilerProcess
from tunefarm.pool import ForkServer, Scratch
from tunefarm.search.options import ModelOptions
from tunefarm.search.planner import SearchPlanner
from tunefarm.shipping.entry import header
from tunefarm.shipping.files import Destination
from tunefarm.support.errors import InputError, require_positive
from tunefarm.support.options import taking
from tunefarm.tvm_api.targets import Target, buildable_target, default_for


@taking(ModelOptions)
def tune_model(model: Any, options: ModelOptions) -> ModelResult:
    """Tunes a model, resuming from `log`, and writes its library to `output`.

    `model` is an .onnx or .pt2 file, a PyTorch module or ExportedProgram, or a Relax module. It is also
    checked on `example_inputs`: a tuple, a dict by name or an .npz file. A PyTorch module needs them.
    The options are tune()'s. `time` bounds the whole call, `trials` covers all tasks together and may be 0,
    `plateau` applies to each task, and `sizes` gives each dynamic dimension of the inputs a value or a range.
    """
    began, trials, time, plateau = monotonic(), options.trials, options.time, options.plateau
    target, threads, output, builder = options.target, options.threads, options.output, options.builder
    require_positive(trials=trials or None, time=time, plateau=plateau, threads=threads)
    wanted = _cpu_target(target or "llvm", threads)
    if len(options.runners) > 1:
        raise InputError("tune_model takes one runner, since it makes one library. Call it for each.")
    planner = SearchPlanner(options)
    with ExitStack() as stack:
        folder, pipeline = stack.enter_context(Scratch()).path, stack.enter_context(planner.pipeline)
        stack.enter_context(ForkServer.shared(COMPILER_PRELOAD, WORKER_ENVIRONMENT))
        log_path = pipeline.journal.log.path if pipeline.journal.log else None
        source = source_of(model, options.example_inputs, options.sizes or {}, folder)
        destination = None if output is None else _destination(Path(output), model, options, log_path)
        search = ModelSearch(source.name, planner, began)
        search.report("importing")
        pipeline.runner.start()
        if target is None:
            wanted = _cpu_target(default_for("llvm", pipeline.runner.describe()), threads)
        compiler = stack.enter_context(CompilerProcess(builder.toolchain if builder else Toolchain(), folder))
        network = compiler.load(source, wanted, destination.name if destination else "model")
        libraries = Libraries(source, network, compiler, pipeline, folder, search.report, options.portable)
        profile = libraries.start()  # Now, so that a model that is wrong or cannot run costs no search.
        search.deadline -= libraries.finishing_seconds
        with_rivals = options.strategy == "metaschedule"
        search.admit(
            network, profile, compiler, wanted, with_rivals=with_rivals, warm=bool(options.warm_start)
        )
        stopped = search.search()
        tasks, library, timed = libraries.finish(*search.finish(), search.runners_up(), search.objection)
        tasks = list(map(search.with_verdicts, tasks))
        if destination:
            destination.seal(library)
            destination.write(
                library, {destination.header: header(destination.name, network.interface).encode()}
            )
    errors = sum((Counter(task.tuning.errors) for task in tasks if task.tuning), Counter[int]())
    return ModelResult(
        model=source.name,
        target=network.target,
        trials=errors.total(),
        statuses=search.statuses,
        errors=dict(sorted(errors.items())),
        baseline=timed[0].baseline,
        best=timed[0].best,
        tasks=tasks,
        stopped=stopped,
        log=str(log_path) if log_path and log_path.exists() else None,
        output=None if output is None else str(output),
        reference=network.reference,
        onnxruntime=timed[0].onnxruntime,
        by_size=sorted(timed, key=lambda each: list(each.sizes.values())) if network.interface.sizes else [],
        sizes={name: list(span) for name, span in network.interface.sizes.items()},
    )


def _cpu_target(given: str | Target, threads: int | None) -> Target:
    target = buildable_target(given)
    if target["kind"] != "llvm":
        raise InputError(
            f"A whole model needs an llvm target, not {target['kind']!r}. Tune its kernels singly."
        )
    return {**target, "num-cores": threads or target.get("num-cores") or 1}


def _destination(output: Path, model: Any, options: ModelOptions, log: Path | None) -> Destination:
    """A library of the same model may be written again. A model in memory is known by its class."""
    inputs = [
        Path(each) for each in (model, options.example_inputs, log) if isinstance(each, str | os.PathLike)
    ]
    if output.suffix != ".so":
        raise InputError(f"The output {output} must end in .so, or TVM will not load it.")
    if output.resolve() in [path.resolve() for path in inputs]:  # A new log does not exist yet.
        raise InputError(f"The output {output} is also an input. Name another file.")
    origin = os.path.realpath(model) if isinstance(model, str | os.PathLike) else repr(type(model))
    return Destination(output, origin, inputs, options.force)
