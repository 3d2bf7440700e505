"""A model's libraries before and after the search: building, checking, profiling and timing them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic

from tunefarm.models.end_to_end import ModelFailure, latencies, maker_of, require_working
from tunefarm.models.onnx_runtime import under_onnxruntime
from tunefarm.models.parts import Network
from tunefarm.models.profiling import profiles
from tunefarm.models.results import Latency, TaskResult
from tunefarm.models.sources import Source
from tunefarm.models.worker import CompilerProcess
from tunefarm.records.results import Config
from tunefarm.runner.local import LocalTransport
from tunefarm.session.pipeline import Pipeline

_PROFILE_SECONDS = 0.5
_COMPARING_SECONDS = 3.0
_TIMING_SECONDS = 1.0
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
    ) -> None:
        self._source, self._network, self._compiler = source, network, compiler
        self._pipeline, self._folder, self._report = pipeline, folder, report
        self._is_local = isinstance(pipeline.runner, LocalTransport)
        self._untuned = folder / "untuned.so"
        self._profile: dict[str, float] = {}
        self.finishing_seconds = 0.0

    def start(self) -> dict[str, float]:
        """Builds and checks the untuned model. Gives its profile, if it can run on this machine."""
        began = monotonic()
        for part in self._network.parts:
            self._report("compiling")
            self._compiler.compile(part)
        compiled = monotonic()
        self._compiler.build({}, self._untuned)
        self._require_working("untuned", self._untuned)
        if self._network.runs_here:
            self._report("profiling")
            (self._profile,) = profiles(self._network, [self._untuned], _PROFILE_SECONDS)
        # Some kernels are compiled again; two more libraries are linked, and each is run a few times.
        share = min(_MOST_TUNED / max(len(self._network.parts), 1), 0.7)
        self.finishing_seconds = (
            (compiled - began) * share + (monotonic() - compiled) * 3 + _COMPARING_SECONDS
        )
        return self._profile

    def finish(
        self, tasks: list[TaskResult], choices: dict[str, Config]
    ) -> tuple[list[TaskResult], Path, dict[str, Latency]]:
        """The tasks as they are in the library to keep, that library, and the times of all that met."""
        tuned, profile, refused = self._tuned(choices)
        timed = self._timed(tuned)
        if "tuned" in timed and timed["tuned"].interval[0] > timed["untuned"].interval[1]:
            ratio = timed.pop("tuned").seconds / timed["untuned"].seconds
            refused = dict.fromkeys(choices, f"the model took {ratio:.2f} times as long") | refused
            tuned, profile = None, self._profile
        tasks = [replace(task, profiled_seconds=profile.get(task.name)) for task in tasks]
        tasks = [replace(n, applied=False, reason=refused[n.name]) if n.name in refused else n for n in tasks]
        tasks.sort(key=lambda task: -task.weight * (task.profiled_seconds or task.baseline_seconds or 0))
        return tasks, tuned or self._untuned, timed

    def _tuned(self, choices: dict[str, Config]) -> tuple[Path | None, dict[str, float], dict[str, str]]:
        """Tasks are timed alone, with warm caches, so a winner must win again inside the model."""
        if not choices:
            return None, self._profile, {}
        self._report("compiling")
        library, profile, refused = self._compiler.build(choices, self._folder / "all.so"), self._profile, {}
        if self._is_local:
            self._report("profiling")
            before, after = profiles(self._network, [self._untuned, library], _COMPARING_SECONDS)
            refused = {name: "slower inside the model" for name in choices if after[name] > before[name]}
            profile = after | {name: before[name] for name in refused}
        if len(refused) == len(choices):
            return None, profile, refused
        if refused:
            self._report("compiling")
            library.unlink()
            kept = {name: config for name, config in choices.items() if name not in refused}
            library = self._compiler.build(kept, self._folder / "tuned.so")
        self._require_working("tuned", library)
        return library, profile, refused

    def _require_working(self, name: str, library: Path) -> None:
        self._report("checking")
        with self._pipeline.timing() as runner:
            require_working(runner, self._network.cases, name, maker_of(library, runner))

    def _timed(self, tuned: Path | None) -> dict[str, Latency]:
        self._report("timing")
        case = self._network.cases[0]
        with self._pipeline.timing() as runner:
            makers = {"untuned": maker_of(self._untuned, runner)}
            if tuned:
                makers["tuned"] = maker_of(tuned, runner)
            if self._is_local and self._network.reference == "onnxruntime":
                rival = partial(under_onnxruntime, self._source.path, case.problem.threads)
                try:
                    return latencies(runner, case, makers | {"onnxruntime": rival}, _TIMING_SECONDS)
                except ModelFailure as failure:  # By default, its 8-bit products can saturate.
                    if failure.name != "onnxruntime":
                        raise
            return latencies(runner, case, makers, _TIMING_SECONDS)
