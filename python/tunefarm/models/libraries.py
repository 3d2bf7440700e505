"""A model's libraries before and after the search: building, checking, profiling and timing them."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic

from tunefarm.models.end_to_end import ModelFailure, latencies, maker_of, require_working
from tunefarm.models.onnx_runtime import under_onnxruntime
from tunefarm.models.parts import Case, Network
from tunefarm.models.profiling import profiles
from tunefarm.models.results import Latencies, Latency, TaskResult
from tunefarm.models.sources import Source
from tunefarm.models.worker import CompilerProcess
from tunefarm.records.results import Config
from tunefarm.runner.local import LocalTransport
from tunefarm.session.pipeline import Pipeline

_PROFILE_SECONDS = 0.5
_COMPARING_SECONDS = 2.0
_MOST_RACES = 3
_LEAST_GAIN = 0.01  # Of a task's time. A smaller one is noise.
_LEAST_MODEL_GAIN = 0.001  # Of the model's time. A smaller one is not worth its check.
_TIMING_SECONDS = 1.0
_LARGEST_FOR_THREE = 1 << 30  # Bytes. Two larger libraries are timed without onnxruntime's third copy.
_MOST_TUNED = 30  # About how many tasks a search of some minutes improves.


class Libraries:
    """`finishing_seconds` is what `finish` may take, judging by `start`."""

    def __init__(
        self,
        source: Source,
        network: Network,
        compiler: CompilerProcess,
        pipeline: Pipeline,
        folder: Path,
        report: Callable[[str], None],
        portable: bool = False,
    ) -> None:
        self._source, self._network, self._compiler = source, network, compiler
        self._pipeline, self._folder, self._report = pipeline, folder, report
        self._is_local = isinstance(pipeline.runner, LocalTransport)
        self._levels = range(len(network.levels) if portable else 1)
        self._untuned = folder / "untuned.so"
        self._profile: dict[str, float] = {}
        self.finishing_seconds = 0.0

    def start(self) -> dict[str, float]:
        """Builds and checks the untuned model. Gives its profile, if it can run on this machine."""
        began = monotonic()
        self._compile(0)
        compiled = monotonic()
        self._checked("untuned", {}, self._untuned)
        if self._network.runs_here:
            self._report("profiling")
            (self._profile,) = profiles(self._network, [self._untuned], _PROFILE_SECONDS)
        # Some kernels are compiled again; more libraries are linked and raced, and one is checked.
        share = min(_MOST_TUNED / max(len(self._network.parts), 1), 0.7)
        self.finishing_seconds = (
            (compiled - began) * share + (monotonic() - compiled) * 2 + _MOST_RACES * _COMPARING_SECONDS
        )
        self.finishing_seconds += _TIMING_SECONDS * len(self._network.timed)
        for level in self._levels[1:]:  # Alone, since this CPU would never choose it.
            self._compile(level)
            self._checked(self._network.levels[level], {}, self._folder / "older.so", [level]).unlink()
        return self._profile

    def finish(
        self,
        tasks: list[TaskResult],
        winners: dict[str, Config],
        runners_up: dict[str, list[Config]],
        objection: Callable[[str, Config], str],
    ) -> tuple[list[TaskResult], Path, list[Latencies]]:
        """The tasks as they are in the library to keep, that library, and the times at each timed size."""
        refused = dict.fromkeys(winners, "no faster inside the model")

        def passes(name: str, config: Config) -> bool:
            refused[name] = objection(name, config)
            return not refused[name]

        if self._is_local:
            choices, profile = self._raced(winners, runners_up, passes)
        else:
            choices, profile = (
                {name: each for name, each in winners.items() if passes(name, each)},
                self._profile,
            )
        refused = {name: reason for name, reason in refused.items() if name not in choices}
        tuned = self._checked("tuned", choices, self._folder / "tuned.so") if choices else None
        timed = [self._timed(case, tuned) for case in self._network.timed]
        if tuned and (ratio := _slowdown(timed)):
            refused = dict.fromkeys(choices, f"the model took {ratio:.2f} times as long") | refused
            tuned, profile, timed = None, self._profile, [replace(each, best=each.baseline) for each in timed]
        library = tuned or self._untuned
        if len(self._levels) > 1:
            kept = {name: config for name, config in choices.items() if name not in refused}
            library = self._checked("portable", kept, self._folder / "portable.so", self._levels)
        tasks = [replace(task, profiled_seconds=profile.get(task.name)) for task in tasks]
        tasks = [
            replace(n, applied=True, reason="", config=choices[n.name]) if n.name in choices else n
            for n in tasks
        ]
        tasks = [
            replace(n, applied=False, config=None, reason=refused[n.name]) if n.name in refused else n
            for n in tasks
        ]
        tasks.sort(key=lambda task: -task.weight * (task.profiled_seconds or task.baseline_seconds or 0))
        return tasks, library, timed

    def _compile(self, level: int) -> None:
        for part in self._network.parts:
            self._report("compiling")
            self._compiler.compile(part, level)

    def _raced(
        self,
        winners: dict[str, Config],
        runners_up: dict[str, list[Config]],
        passes: Callable[[str, Config], bool],
    ) -> tuple[dict[str, Config], dict[str, float]]:
        """The configurations that are fastest inside the model, and its profile with them.

        Each race is of the untuned model and one in which every task has its next contender.
        """
        fields = {
            name: [
                *filter(None, [winners.get(name)]),
                *(each for each in others if each != winners.get(name)),
            ]
            for name, others in runners_up.items()
        }
        shares: dict[str, list[tuple[float, Config]]] = defaultdict(list)  # Of the untuned kernel's time.
        for turn in range(_MOST_RACES):
            if not (entrants := {name: field[turn] for name, field in fields.items() if turn < len(field)}):
                break
            self._report("compiling")
            library = self._compiler.build(entrants, self._folder / "contenders.so")
            self._report("profiling")
            before, after = profiles(self._network, [self._untuned, library], _COMPARING_SECONDS)
            library.unlink()
            for name, config in entrants.items():
                shares[name].append((after[name] / before[name] if before[name] else 1.0, config))
        weights = {part.name: part.weight for part in self._network.parts}
        profile = dict(self._profile)
        least = _LEAST_MODEL_GAIN * sum(weights[name] * seconds for name, seconds in profile.items())

        def saving(name: str, share: float) -> float:
            return (1 - share) * weights[name] * profile[name]

        def best(name: str) -> tuple[float, Config] | None:
            gaining = (n for n in shares[name] if n[0] < 1 - _LEAST_GAIN and saving(name, n[0]) >= least)
            return next((n for n in sorted(gaining, key=lambda n: n[0]) if passes(name, n[1])), None)

        # The largest gains go first, in case the time runs out.
        names = sorted(shares, key=lambda name: -saving(name, min(share for share, _ in shares[name])))
        self._report("checking")
        kept = {name: each for name in names if (each := best(name))}
        gained = {name: profile[name] * share for name, (share, _) in kept.items()}
        return {name: config for name, (_, config) in kept.items()}, profile | gained

    def _checked(
        self, name: str, choices: dict[str, Config], library: Path, levels: Sequence[int] = (0,)
    ) -> Path:
        self._report("compiling")
        self._compiler.build(choices, library, levels)
        self._report("checking")
        if self._network.runs_here and (failure := self._compiler.failure(library, choices, levels)):
            raise ModelFailure(name, failure)
        if not (self._network.runs_here and self._is_local):
            for path, cases in self._compiler.cases(library, choices, levels):
                with self._pipeline.timing() as runner:
                    require_working(runner, cases, name, maker_of(path, runner))
        return library

    def _timed(self, case: Case, tuned: Path | None) -> Latencies:
        self._report("timing")
        seconds, timed = _TIMING_SECONDS / len(self._network.timed), dict[str, Latency]()
        with self._pipeline.timing() as runner:
            makers = {"untuned": maker_of(self._untuned, runner)}
            if tuned:
                makers["tuned"] = maker_of(tuned, runner)
            has_room = not tuned or tuned.stat().st_size < _LARGEST_FOR_THREE
            if has_room and self._is_local and self._network.reference == "onnxruntime":
                rival = partial(under_onnxruntime, self._source.path, case.problem.threads)
                try:
                    timed = latencies(runner, case, makers | {"onnxruntime": rival}, seconds)
                except ModelFailure as failure:  # By default, its 8-bit products can saturate.
                    if failure.name != "onnxruntime":
                        raise
            timed = timed or latencies(runner, case, makers, seconds)
        return Latencies(
            case.sizes, timed["untuned"], timed.get("tuned", timed["untuned"]), timed.get("onnxruntime")
        )


def _slowdown(timed: list[Latencies]) -> float | None:
    """How many times as long the tuned model takes over all the sizes, if it is measurably slower."""
    if statistics.geometric_mean(each.best.interval[0] / each.baseline.interval[1] for each in timed) <= 1:
        return None
    return statistics.geometric_mean(each.best.seconds / each.baseline.seconds for each in timed)
