"""A model's tasks in one pipeline, searched within one budget and reported as one."""

import math
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from time import monotonic

from tunefarm.kernels.task import Task
from tunefarm.kernels.tir.generated import is_generated, methods_in
from tunefarm.models.allocation import ROUND_TRIALS, TRIVIAL_SHARE, WORTH_A_RACE, Account, spend, trials_of
from tunefarm.models.parts import Network, Part
from tunefarm.models.results import TaskResult
from tunefarm.models.worker import CompilerProcess
from tunefarm.records.leaderboard import is_rankable
from tunefarm.records.lines import trial_id
from tunefarm.records.results import Config
from tunefarm.runner.local import LocalTransport
from tunefarm.search.loop import Budget, Stop
from tunefarm.search.planner import SearchPlanner
from tunefarm.search.results import Progress
from tunefarm.session.session import Session
from tunefarm.support.errors import InputError, TunefarmError
from tunefarm.tvm_api.targets import Target

DEFAULT_SECONDS = 300.0
DEFAULT_PLATEAU = 48  # So that a small model does not take all of the default time.
_LOADING_SHARE = 0.3  # Of the time that is left, beyond which no further task is loaded.
_MOST_LOADING = 2  # At once. Each holds its arguments and its reference.
_CLOSE_RATIO = 1.12  # Of a task's best time alone.
# What is held back from the search: the usual seconds for a task, and the largest share of the time.
_CONFIRMING, _CHECKING = (2.5, 0.2), (8.0, 0.6)


class ModelSearch:
    """`deadline` is when the command must end. It may be moved forward to leave time for later stages."""

    def __init__(self, name: str, planner: SearchPlanner, began: float) -> None:
        trials, time, plateau = planner.options.trials, planner.options.time, planner.options.plateau
        self._is_thrifty = trials is None and time is None and plateau is None
        if self._is_thrifty:
            time, plateau = DEFAULT_SECONDS, DEFAULT_PLATEAU
        self._name, self._planner, self._trials, self._plateau = name, planner, trials, plateau
        self.deadline = self._end = began + (time or math.inf)
        # With no budget, only what wins inside the model is worth a deep check, and nothing a confirmation.
        self._only_screens = self._is_thrifty and isinstance(planner.pipeline.runner, LocalTransport)
        self._profile: Mapping[str, float] = {}
        self._parts: list[Part] = []
        self._accounts: dict[Part, Account] = {}
        self._reasons: dict[Part, str] = {}  # Why it has no account.
        self._began, self._trials_at_start = monotonic(), 0

    def admit(
        self,
        network: Network,
        profile: Mapping[str, float],
        compiler: CompilerProcess,
        target: Target,
        *,
        with_rivals: bool,
        warm: bool,
    ) -> None:
        """Loads the costliest tasks that the budget can reach, and those that the log has results for."""
        pipeline = self._planner.pipeline
        costs = {part: part.weight * profile.get(part.name, part.flops) for part in network.parts}
        self._profile, self._parts = profile, sorted(costs, key=lambda part: -costs[part])
        log = pipeline.journal.log
        has_lines = log and log.path.exists() and log.path.stat().st_size  # An interrupt may leave it empty.
        logged = {each.name for each in log.workloads()} if log and has_lines else set()
        store = self._planner.store if self._trials != 0 else None
        known = {part.name for part in self._parts if store and store.knows(part.name)}
        room = math.inf if self._trials is None or (warm and self._trials) else self._trials / ROUND_TRIALS
        until = monotonic() + _LOADING_SHARE * (self.deadline - monotonic())
        least = TRIVIAL_SHARE * max(costs.values(), default=0)
        least = WORTH_A_RACE * sum(costs.values()) if self._is_thrifty else least
        wanted: list[Part] = []
        for part in self._parts:
            if part.name not in logged and not warm and costs[part] < least:
                self._reasons[part] = "too small to matter"
            elif part.name not in logged and len(wanted) >= room and part.name not in known:
                self._reasons[part] = self._why_unsearched()
            else:
                wanted.append(part)

        def load(part: Part) -> Task | str:
            if part.name not in logged and monotonic() > until:
                return "the budget ran out"
            try:
                task = pipeline.load(part.workload(with_rivals=with_rivals), target=target)
            except InputError as error:  # Such as a function whose shapes depend on the data.
                return str(error)
            return replace(task, packer=partial(compiler.with_packed_constants, part))

        tasks: dict[Part, Task] = {}
        if wanted:
            self.report("loading tasks")
        with ThreadPoolExecutor(_MOST_LOADING) as threads:
            for part, loaded in zip(wanted, threads.map(load, wanted), strict=True):
                if isinstance(loaded, str):
                    self._reasons[part] = loaded
                else:
                    tasks[part] = loaded
        tuners = (
            self._planner.tuners(list(tasks.values()), lambda each: self.report(each.stage)) if tasks else []
        )
        for part, tuner in zip(tasks, tuners, strict=True):
            tuner.session.measuring.checks_leaders = not self._only_screens
            untuned = None if profile else tuner.session.untuned_seconds()
            bound = tuner.bound if self._is_thrifty else None
            self._accounts[part] = Account(tuner, part.weight, untuned, profile.get(part.name), bound=bound)

    def search(self) -> str:
        accounts, pipeline = list(self._accounts.values()), self._planner.pipeline
        self._began, self._trials_at_start = monotonic(), trials_of(accounts)
        left = self.deadline - monotonic()
        seconds, share = _CHECKING if self._only_screens else _CONFIRMING
        left -= min(seconds * len(accounts), share * left)
        if self._trials == 0 or left <= 0:
            return (Stop.TRIALS if self._trials == 0 else Stop.TIME).value
        budget = Budget(self._trials, left if math.isfinite(left) else None, self._plateau)
        width = max(pipeline.builder.n_parallel, pipeline.runner.n_parallel)
        return spend(accounts, budget, width, thrifty=self._is_thrifty).value

    def finish(self) -> tuple[list[TaskResult], dict[str, Config]]:
        """The tasks, costliest first, and the configurations that beat their analytic ones alone."""
        tasks, choices = [], {}
        for part in self._parts:
            task = TaskResult(part.name, part.weight, None, None, False, self._reasons.get(part, ""))
            if account := self._accounts.get(part):
                result = account.tuner.finish(confirm=not self._only_screens and monotonic() < self.deadline)
                untuned = result.baseline_seconds or account.baseline_seconds or _analytic_seconds(account)
                best, reason = result.best, ""
                is_other = best and best.config != account.tuner.task.baseline
                # However small its lead alone, it may be large inside the model, where that is decided.
                if best and is_other and (untuned is None or best.seconds < untuned):
                    choices[part.name] = best.config
                elif best:
                    reason = "no faster than untuned"
                elif result.trials or result.farm_faults:
                    reason = result.diagnosis or "no candidate succeeded"
                else:
                    reason = "near its roofline" if account.is_near_bound else self._why_unsearched()
                task = TaskResult(part.name, part.weight, untuned, result, not reason, reason)
            tasks.append(replace(task, flops=part.flops))
        tried = [
            each.tuning for each in tasks if each.tuning and (each.tuning.trials or each.tuning.farm_faults)
        ]
        if tried and not any(result.best for result in tried):
            causes = [result.diagnosis for result in tried] + [kind.message for kind in tried[0].failures]
            raise TunefarmError(f"No candidate of any task succeeded. {next(filter(None, causes), '')}")
        return tasks, choices

    def runners_up(self) -> dict[str, list[Config]]:
        """For each task, the best configuration of each method that came close, the fastest first.

        A task is timed alone, with warm caches and drawn weights, and the model may rank methods otherwise.
        """
        found = {}
        for part, account in self._accounts.items():
            results = ((each.result, each.config) for each in account.tuner.session.trials.values())
            timed = [
                (result.seconds, config)
                for result, config in results
                if is_rankable(result) and result.seconds
            ]
            by_method: dict[str, Config] = {}
            for seconds, config in sorted(timed, key=lambda each: each[0]):
                if seconds <= _CLOSE_RATIO * (account.seconds or 0) and is_generated(config):
                    by_method.setdefault(str(methods_in(config)), config)
            found[part.name] = [each for each in by_method.values() if each != account.tuner.task.baseline]
        return found

    def objection(self, name: str, config: Config) -> str:
        """Why it may not be shipped, unless it passes the whole check. Once the time is up, none is begun."""
        session = self._session(name)
        trial = session.trials[trial_id(session.info.key, config)]
        if monotonic() < self._end:
            trial = session.measuring.examined(trial)
        if not is_rankable(trial.result):
            return "it failed the deep check"
        return (
            ""
            if trial.result.seal.startswith(f"{session.info.basis}:")
            else "it could not be checked in time"
        )

    def with_verdicts(self, task: TaskResult) -> TaskResult:
        """Its winner may have been checked, or refused, since `finish`."""
        if task.tuning is None:
            return task
        return replace(task, tuning=replace(task.tuning, best=self._session(task.name).winner))

    def _session(self, name: str) -> Session:
        return next(each.tuner.session for part, each in self._accounts.items() if part.name == name)

    def _why_unsearched(self) -> str:
        if self._is_thrifty and monotonic() < self.deadline:
            return "little to gain"
        return "no search was asked for" if self._trials == 0 else "the budget ran out"

    @property
    def statuses(self) -> dict[str, int]:
        total: Counter[str] = Counter()
        for account in self._accounts.values():
            total.update(account.tuner.tally.statuses)
        return dict(total)

    def report(self, stage: str) -> None:
        if not self._accounts:
            self._planner.progress(Progress(self._name, stage))
            return
        trials, elapsed = trials_of(list(self._accounts.values())), monotonic() - self._began
        estimates = [self.deadline - monotonic()] if math.isfinite(self.deadline) else []
        if self._trials and trials > self._trials_at_start:
            estimates.append((self._trials - trials) * elapsed / (trials - self._trials_at_start))
        left = max(min(estimates), 0) if estimates else None
        latency = sum(
            (self._accounts[each].cost or 0)
            if each in self._accounts
            else each.weight * self._profile.get(each.name, 0)
            for each in self._parts
        )
        self._planner.progress(
            Progress(self._name, stage, trials, self._trials, self.statuses, latency, left)
        )


def _analytic_seconds(account: Account) -> float | None:
    session, config = account.tuner.session, account.tuner.task.baseline
    trial = session.trials.get(trial_id(session.info.key, config)) if config is not None else None
    return trial.result.seconds if trial else None
