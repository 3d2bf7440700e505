"""One workload's Sessions at several sizes, or on several kinds of device, as the columns of one table."""

import statistics
from collections.abc import Iterable, Sequence
from concurrent.futures import Future

import msgspec

from tunefarm.kernels.task import MeasureInput, Task
from tunefarm.kernels.tir.generated import is_generated
from tunefarm.records.code import has_code, is_only_knobs
from tunefarm.records.dispatch import TYPICAL
from tunefarm.records.leaderboard import is_rankable, reading_of
from tunefarm.records.lines import Trial, trial_id
from tunefarm.records.results import BuildResult, Config
from tunefarm.session.session import Session

Kernel = bytes  # A configuration as JSON, the same in every column.
LEADERS = 2  # Of each column, that the others time too.


class Columns:
    def __init__(self, sessions: Sequence[Session]) -> None:
        self.sessions = list(sessions)
        self._builds: dict[Kernel, Future[BuildResult]] = {}

    @staticmethod
    def task_of(session: Session) -> Task:
        assert session.task is not None
        return session.task

    def leaders(self, sessions: Iterable[Session]) -> list[Kernel]:
        kernels = []
        for session in sessions:
            programs: dict[str, Config] = {}
            for trial in (each.trial for each in session.ranking() if is_only_knobs(each.trial.config)):
                programs.setdefault(trial.program, trial.config)
            kernels += [self._kernel(session, each) for each in list(programs.values())[:LEADERS]]
        return list(dict.fromkeys(kernels))

    def untuned(self, session: Session) -> Kernel:
        baseline = self.task_of(session).baseline
        return b"" if baseline is None else self._kernel(session, baseline)

    def measure_everywhere(self, kernels: Sequence[Kernel], sessions: Sequence[Session] = ()) -> None:
        """A column at a time, so that its device keeps its arguments and its incumbent."""
        for session in sessions or self.sessions:
            candidates = {
                each: MeasureInput(self.task_of(session), self.config_at(session, each)) for each in kernels
            }
            # A program that was generated for a range is the same at every size, and is dear to generate.
            shared = {
                kernel
                for kernel, each in candidates.items()
                if session.info.ranges and is_generated(each.config) and not self.trial(session, kernel)
            }
            self._builds |= {
                each: session.measuring.build(candidates[each]) for each in shared - self._builds.keys()
            }
            futures = [
                session.measuring.submit(
                    each, built=self._builds[kernel].result() if kernel in shared else None
                )
                for kernel, each in candidates.items()
            ]
            for future in futures:
                future.result()

    def config_at(self, session: Session, kernel: Kernel) -> Config:
        config: Config = msgspec.json.decode(kernel)
        return {
            name: value for name, value in config.items() if (name, value) != (TYPICAL, _typical(session))
        }

    def trial(self, session: Session, kernel: Kernel) -> Trial | None:
        return session.trials.get(trial_id(session.info.key, self.config_at(session, kernel)))

    def times(self, session: Session) -> dict[Kernel, float]:
        """Of those that are right and within the limits: from paired rounds, for those that have met."""
        objective = session.board.objective
        trials = [
            each for each in session.trials.values() if is_rankable(each.result) and not has_code(each.config)
        ]
        seconds = {
            each.id: each.result.seconds for each in trials if objective.admits(reading_of(each.result))
        }
        met = [each for each in session.ranking() if each.confirmed and each.trial.id in seconds]
        # The rest keep their distance from those that have met.
        scale = (
            statistics.median(each.seconds / (seconds[each.trial.id] or each.seconds) for each in met)
            if met
            else 1.0
        )
        fresh = {each.trial.id: each.seconds for each in met}
        return {
            self._kernel(session, each.config): fresh.get(each.id) or (seconds[each.id] or 0.0) * scale
            for each in trials
            if seconds.get(each.id)
        }

    def _kernel(self, session: Session, config: Config) -> Kernel:
        typical = {TYPICAL: _typical(session)} if session.info.ranges and is_generated(config) else {}
        return msgspec.json.encode(typical | config, order="sorted")


def _typical(session: Session) -> dict[str, int]:
    return {name: session.info.sizes[name] for name in session.info.ranges}
