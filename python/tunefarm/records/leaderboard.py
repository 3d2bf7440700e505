"""Who is incumbent, finalist and winner of one workload, in a live run and in a log. No I/O."""

import bisect
import math
from dataclasses import dataclass

import msgspec

from tunefarm.records.lines import Confirmation, Finalist, Line, Revision, Trial
from tunefarm.records.results import MeasureResult

PROMOTION_RATIO = 0.92
FINALISTS = 8
FINALIST_RATIO = 1.12


def is_rankable(result: MeasureResult) -> bool:
    return result.ok and result.seconds is not None and not result.lower_bound


def replaces_incumbent(result: MeasureResult, incumbent_seconds: float | None) -> bool:
    """Only a win beyond doubt does. Later records inherit its error, so lucky wins would compound."""
    if result.seconds is None or result.lower_bound:
        return False
    at_worst = result.interval[1] if result.interval else result.seconds
    return incumbent_seconds is None or at_worst < incumbent_seconds * PROMOTION_RATIO


@dataclass(frozen=True)
class Place:
    """If `confirmed`, the time is from paired rounds and not from the trial's first timing."""

    trial: Trial
    seconds: float
    interval: tuple[float, float] | None
    confirmed: bool = False
    tied: bool = False  # Could not be told apart from the winner.


class Leaderboard:
    """Keeps the `size` fastest trials, the incumbent, and the finalists of the confirmation that stands."""

    def __init__(self, size: int = 8 * FINALISTS) -> None:
        self.incumbent: Trial | None = None  # The last clear winner. The fastest may only have been lucky.
        self.confirmation: Confirmation | None = None  # The one that stands, less the disqualified.
        self._size = size
        self._fastest: list[Trial] = []
        self._kept: dict[str, Trial] = {}
        self._confirmations: list[Confirmation] = []
        self._disqualified: set[str] = set()
        self._revised: dict[str, MeasureResult] = {}
        self._with_caveats: set[str] = set()
        self._latest_trial_at = 0.0

    def __contains__(self, trial_id: str) -> bool:
        return trial_id in self._kept

    def tell(self, line: Line) -> None:
        """Takes any line of the workload's."""
        if isinstance(line, Trial):
            self._latest_trial_at = max(self._latest_trial_at, line.result.timestamp)
            self._forget_if_superseded(line)
            self._add(line)
        elif isinstance(line, Confirmation):
            bisect.insort(self._confirmations, line, key=lambda each: each.timestamp)
            self._choose_confirmation()
        elif isinstance(line, Revision):
            self._revise(line.trial, line.result)

    @property
    def missing(self) -> set[str]:
        """Confirmed finalists that were too slow to keep when they came. `restore` takes them."""
        return {each.trial for each in self._confirmed}.difference(self._kept)

    def restore(self, trial: Trial) -> None:
        if (result := self._revised.get(trial.id, trial.result)).ok:
            self._kept.setdefault(trial.id, msgspec.structs.replace(trial, result=result))

    @property
    def is_confirmed(self) -> bool:
        """Whether a confirmation has seen every trial, and none of its finalists has failed since."""
        standing = self.confirmation
        if standing is None or standing not in self._confirmations:
            return False
        return standing.timestamp >= self._latest_trial_at

    @property
    def challenger(self) -> Trial | None:
        """A trial that came after the confirmation and clearly beat its winner. It leads until they meet."""
        trial, standing = self.incumbent, self.confirmation
        if trial is None or standing is None or trial.result.timestamp <= standing.timestamp:
            return None
        met = any(each.trial == trial.id for each in standing.finalists)
        if trial.result.caveats and standing.finalists[0].trial not in self._with_caveats:
            return None
        return trial if not met and replaces_incumbent(trial.result, standing.finalists[0].seconds) else None

    @property
    def winner(self) -> Place | None:
        return next(iter(self.ranking(1)), None)

    def ranking(self, count: int) -> list[Place]:
        """A challenger if there is one, then confirmed finalists in their order, then the fastest others."""
        places = {trial.id: _first_timing(trial) for trial in filter(None, [self.challenger])}
        for each in self._confirmed:
            if each.trial in self._kept:
                places[each.trial] = Place(
                    self._kept[each.trial], each.seconds, each.interval, True, each.tied
                )
        for trial in self._fastest[:count]:
            places.setdefault(trial.id, _first_timing(trial))
        return list(places.values())[:count]

    @property
    def finalists(self) -> list[Trial]:
        """Those that may be the fastest, one for each program, the incumbent and the confirmed winner."""
        programs: dict[str, Trial] = {}
        for trial in self._fastest:
            if len(programs) < FINALISTS and _seconds(trial) <= self._bar:
                programs.setdefault(trial.recipe.get("program") or trial.id, trial)
        if self.incumbent and (held := self._kept.get(self.incumbent.id)):
            programs.setdefault(held.recipe.get("program") or held.id, held)
        for trial in filter(None, (self._kept.get(each.trial) for each in self._confirmed[:1])):
            programs[trial.recipe.get("program") or trial.id] = trial
        return list(programs.values())

    def would_be_finalist(self, result: MeasureResult) -> bool:
        if not is_rankable(result) or not (finalists := self.finalists):
            return is_rankable(result)
        times = sorted(map(_seconds, finalists))
        return (result.seconds or 0) <= (times[-1] if len(times) >= FINALISTS else self._bar)

    @property
    def _bar(self) -> float:
        """On a noisy machine the lowest of many times is far too low, so it cannot set the bar alone."""
        lowest = _seconds(self._fastest[0]) if self._fastest else math.inf
        return max(lowest * FINALIST_RATIO, _seconds(self.incumbent) if self.incumbent else 0)

    @property
    def _confirmed(self) -> list[Finalist]:
        return self.confirmation.finalists if self.confirmation else []

    def _forget_if_superseded(self, trial: Trial) -> None:
        """A candidate that is measured again, by other standards or from other files, starts afresh."""
        earlier = self._kept.get(trial.id)
        result = earlier.result if earlier else self._revised.get(trial.id)
        other_files = earlier and earlier.recipe.get("includes") != trial.recipe.get("includes")
        rebuilt = earlier is None and "includes" in trial.recipe
        if result and (result.basis != trial.result.basis or other_files or rebuilt):
            self._drop(trial.id)
            self._revise(trial.id, trial.result)

    def _add(self, trial: Trial) -> None:
        if trial.result.caveats:
            self._with_caveats.add(trial.id)
        if not is_rankable(trial.result) or trial.id in self._disqualified:
            return
        if replaces_incumbent(trial.result, _seconds(self.incumbent) if self.incumbent else None):
            self.incumbent = trial
        if earlier := self._kept.get(trial.id):  # Joined logs can hold a candidate twice; it takes one place.
            if _seconds(earlier) <= _seconds(trial):
                return
            self._drop(trial.id)
        self._kept[trial.id] = trial
        bisect.insort(self._fastest, trial, key=_seconds)
        if len(self._fastest) > self._size:
            slowest = self._fastest.pop()
            if slowest is not self.incumbent and all(each.trial != slowest.id for each in self._confirmed):
                del self._kept[slowest.id]

    def _drop(self, trial_id: str) -> Trial | None:
        self._fastest = [each for each in self._fastest if each.id != trial_id]
        return self._kept.pop(trial_id, None)

    def _revise(self, trial_id: str, result: MeasureResult) -> None:
        trial, self._revised[trial_id] = self._drop(trial_id), result
        (self._with_caveats.add if result.caveats else self._with_caveats.discard)(trial_id)
        if self.incumbent and self.incumbent.id == trial_id:
            self.incumbent = None
        if not is_rankable(result):
            self._disqualified.add(trial_id)
        else:
            self._disqualified.discard(trial_id)
            if trial:
                self._add(msgspec.structs.replace(trial, result=result))
        self.incumbent = self.incumbent or next(iter(self._fastest), None)
        self._choose_confirmation()

    def _choose_confirmation(self) -> None:
        """A later one stands if it met the earlier winner. Otherwise, as in merged logs, the faster does."""
        self.confirmation = None
        for later in self._confirmations:
            finalists = [each for each in later.finalists if each.trial not in self._disqualified]
            earlier = next(iter(self._confirmed), None)
            if finalists and (
                earlier is None
                or (earlier.trial in self._with_caveats and finalists[0].trial not in self._with_caveats)
                or finalists[0].seconds <= earlier.seconds
                or any(each.trial == earlier.trial for each in finalists)
            ):
                self.confirmation = msgspec.structs.replace(later, finalists=finalists)


def _seconds(trial: Trial) -> float:
    return trial.result.seconds or 0.0


def _first_timing(trial: Trial) -> Place:
    return Place(trial, _seconds(trial), trial.result.interval)
