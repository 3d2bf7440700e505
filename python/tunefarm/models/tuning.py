"""tune_model(): from a model to a checked library, and its latency before and after."""

import importlib.util
import os
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any

from tunefarm.builder.base import Builder
from tunefarm.kernels.spec import COMPILER_PRELOAD, WORKER_ENVIRONMENT
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.models.allocation import Account, is_trivial, spend, trials_of
from tunefarm.models.end_to_end import latencies, maker_of, require_working
from tunefarm.models.parts import Choice, Part
from tunefarm.models.results import ModelResult, TaskResult
from tunefarm.models.worker import load_network, tuned_library
from tunefarm.pool import ForkServer
from tunefarm.records.output import refuse_overwriting
from tunefarm.runner.base import Runner
from tunefarm.search.loop import Budget
from tunefarm.search.planner import SearchPlanner
from tunefarm.search.results import Progress
from tunefarm.search.strategies import StrategyFactory
from tunefarm.search.tuning import DEFAULT_TRIALS
from tunefarm.session.journal import LogLike
from tunefarm.support.errors import InputError, TunefarmError, require_positive
from tunefarm.support.files import whole_file
from tunefarm.timing.rules import RESOLUTION
from tunefarm.tvm_api.targets import Target, buildable_target
from tunefarm.tvm_api.values import is_module


def tune_model(
    model: Any,
    *,
    trials: int | None = None,
    time: float | None = None,
    plateau: int | None = None,
    sizes: dict[str, Any] | None = None,
    target: str | Target | None = None,
    threads: int | None = None,
    log: LogLike | None = None,
    output: str | os.PathLike[str] | None = None,
    warm_start: Sequence[LogLike] | LogLike = (),
    strategy: str | StrategyFactory = "model",
    seed: int = 0,
    cold: bool = False,
    build_timeout: float | None = None,
    run_timeout: float | None = None,
    builder: Builder | None = None,
    runner: Runner | None = None,
    progress: Callable[[Progress], None] | None = None,
    retry_failed: bool = False,
) -> ModelResult:
    """Tunes an ONNX file or a Relax module, resuming from `log`, and writes its library to `output`.

    The options are tune()'s. `trials` and `time` cover all tasks together, `plateau` applies to each,
    and `sizes` gives the inputs' dynamic dimensions.
    """
    unbounded = trials is None and time is None and plateau is None
    budget = Budget(DEFAULT_TRIALS if unbounded else trials, time, plateau)
    name, source = _source_of(model)
    wanted = _cpu_target(target, threads)
    toolchain = builder.toolchain if builder else Toolchain()
    planner = SearchPlanner(
        log=log,
        seed=seed,
        strategy=strategy,
        builder=builder,
        runner=runner,
        build_timeout=build_timeout,
        run_timeout=run_timeout,
        cold=cold,
        warm_start=warm_start,
        progress=progress,
        retry_failed=retry_failed,
    )
    with planner.pipeline as pipeline, ForkServer.shared(COMPILER_PRELOAD, WORKER_ENVIRONMENT):
        log_path = pipeline.journal.log.path if pipeline.journal.log else None
        if output is not None:
            _check_output(
                Path(output), [Path(each) for each in (source, log_path) if isinstance(each, str | Path)]
            )
        planner.progress(Progress(name, "loading"))
        pipeline.runner.start()
        network = load_network(source, sizes or {}, wanted, toolchain)
        run = _Run(name, planner, budget)
        # Now, so that a model that cannot run, or not within the timeout, costs no search.
        require_working(pipeline.runner, network.problem, network.blobs, "untuned", maker_of(network.library))
        run.admit(network.parts, wanted)
        stopped = run.search()
        tasks, choices = run.finish()

        run.report("compiling")
        library = tuned_library(network, choices, toolchain) if choices else network.library
        run.report("confirming")
        makers = {"untuned": maker_of(network.library)} | ({"tuned": maker_of(library)} if choices else {})
        timed = latencies(pipeline.runner, network.problem, network.blobs, makers)
    if "tuned" in timed and timed["tuned"].interval[0] > timed["untuned"].interval[1]:
        # Tasks are timed alone, with warm caches, so their winners can lose together.
        reason = f"the model took {timed.pop('tuned').seconds / timed['untuned'].seconds:.2f} times as long"
        tasks = [replace(task, applied=False, reason=task.reason or reason) for task in tasks]
        library = network.library
    if output is not None:
        with whole_file(Path(output)) as file:
            file.write(library)
    errors = sum((Counter(task.tuning.errors) for task in tasks if task.tuning), Counter[int]())
    return ModelResult(
        model=name,
        target=network.target,
        trials=errors.total(),
        statuses=run.statuses,
        errors=dict(sorted(errors.items())),
        baseline=timed["untuned"],
        best=timed.get("tuned", timed["untuned"]),
        tasks=tasks,
        stopped=stopped,
        log=str(log_path) if log_path else None,
        output=None if output is None else str(output),
    )


class _Run:
    """A model's tasks in one pipeline, reported as one."""

    def __init__(self, name: str, planner: SearchPlanner, budget: Budget) -> None:
        self._name, self._planner, self._budget = name, planner, budget
        self._parts: list[Part] = []
        self._accounts: list[Account] = []
        self._unloaded: list[TaskResult] = []
        self._began, self._trials_at_start = monotonic(), 0

    def admit(self, parts: Sequence[Part], target: Target) -> None:
        tasks = []
        for part in parts:
            try:
                tasks.append(self._planner.pipeline.load(part.workload, target=target))
            except InputError as error:  # Such as a function whose shapes depend on the data.
                self._unloaded.append(TaskResult(part.names[0], part.weight, None, None, False, str(error)))
            else:
                self._parts.append(part)
        tuners = self._planner.tuners(tasks, lambda progress: self.report(progress.stage))
        for part, tuner in zip(self._parts, tuners, strict=True):
            self._accounts.append(Account(tuner, part.weight, tuner.session.untuned_seconds()))

    def search(self) -> str:
        if not self._accounts:
            reasons = "".join(f" {each.name}: {each.reason}" for each in self._unloaded[:3])
            raise InputError(f"The model has no function that can be tuned.{reasons}")
        self._began, self._trials_at_start = monotonic(), trials_of(self._accounts)
        width = self._planner.pipeline.builder.n_parallel
        return spend(self._accounts, self._budget, max(width, self._planner.pipeline.runner.n_parallel)).value

    def finish(self) -> tuple[list[TaskResult], list[Choice]]:
        tasks, choices = [], []
        for part, account in zip(self._parts, self._accounts, strict=True):
            result = account.tuner.finish()
            untuned = result.baseline_seconds or account.baseline_seconds
            if result.best and (untuned is None or result.best.seconds < untuned * (1 - RESOLUTION)):
                choices.append(Choice(part.names, account.tuner.task.spec, result.best.config))
                reason = ""
            elif result.best:
                reason = "no faster than untuned"
            elif result.trials or result.farm_faults:
                reason = result.diagnosis or "no candidate succeeded"
            else:
                reason = (
                    "too small to matter" if is_trivial(account, self._accounts) else "the budget ran out"
                )
            tasks.append(TaskResult(part.names[0], part.weight, untuned, result, not reason, reason))
        tried = [
            task.tuning for task in tasks if task.tuning and (task.tuning.trials or task.tuning.farm_faults)
        ]
        if tried and not any(result.best for result in tried):
            causes = [result.diagnosis for result in tried] + [kind.message for kind in tried[0].failures]
            raise TunefarmError(f"No candidate of any task succeeded. {next(filter(None, causes), '')}")
        tasks.sort(key=lambda task: -task.weight * (task.baseline_seconds or 0))
        return tasks + self._unloaded, choices

    @property
    def statuses(self) -> dict[str, int]:
        total: Counter[str] = Counter()
        for account in self._accounts:
            total.update(account.tuner.tally.statuses)
        return dict(total)

    def report(self, stage: str) -> None:
        budget, trials, elapsed = self._budget, trials_of(self._accounts), monotonic() - self._began
        estimates = [budget.time - elapsed] if budget.time else []
        if budget.trials and trials > self._trials_at_start:
            estimates.append((budget.trials - trials) * elapsed / (trials - self._trials_at_start))
        left = max(min(estimates), 0) if estimates else None
        latency = sum(account.cost or 0 for account in self._accounts)
        self._planner.progress(
            Progress(self._name, stage, trials, budget.trials, self.statuses, latency, left)
        )


def _source_of(model: Any) -> tuple[str, str | bytes]:
    """Its name, and its path or its pickle."""
    if isinstance(model, str | os.PathLike):
        if not os.path.isfile(model):
            raise InputError(f"There is no file {model}. Check the path.")
        if importlib.util.find_spec("onnx") is None:
            raise InputError("Reading an ONNX model needs the onnx extra: pip install 'tunefarm[onnx]'")
        return Path(model).stem, str(model)
    if is_module(model):
        return "model", pickle.dumps(model)
    raise InputError(f"Give an ONNX file's path or a Relax IRModule, not {type(model).__name__}.")


def _cpu_target(given: str | Target | None, threads: int | None) -> Target:
    require_positive(threads=threads)
    target = buildable_target(given or "llvm")
    if target["kind"] != "llvm":
        raise InputError(
            f"A whole model needs an llvm target, not {target['kind']!r}. Tune its kernels singly."
        )
    return {**target, "num-cores": threads or target.get("num-cores") or 1}


def _check_output(output: Path, inputs: list[Path]) -> None:
    if output.suffix != ".so":
        raise InputError(f"The output {output} must end in .so, or TVM will not load it.")
    if output.resolve() in [path.resolve() for path in inputs]:  # A new log does not exist yet.
        raise InputError(f"The output {output} is also an input. Name another file.")
    refuse_overwriting(output, inputs, force=True)
