"""Who is incumbent, finalist and winner of one workload, in a live run and in a log. No I/O."""

import bisect
import math
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec

from tunefarm.records.lines import Confirmation, Finalist, Line, Revision, Trial
from tunefarm.records.objective import FASTEST, SECONDS, Objective, Reading
from tunefarm.records.results import MeasureResult

PROMOTION_RATIO = 0.92
FINALISTS = 8
FINALIST_RATIO = 1.12


def is_rankable(result: MeasureResult) -> bool:
    has_value = result.seconds is not None or bool(result.metrics)
    return result.ok and has_value and not (result.lower_bound or result.is_known_to_fail)


def replaces_incumbent(result: MeasureResult, incumbent_seconds: float | None) -> bool:
    """Only a win beyond doubt does. Later records inherit its error, so lucky wins would compound."""
    if result.seconds is None or result.lower_bound:
        return False
    at_worst = result.interval[1] if result.interval else result.seconds
    return incumbent_seconds is None or at_worst < incumbent_seconds * PROMOTION_RATIO


def reading_of(timed: MeasureResult | Finalist) -> Reading:
    if timed.seconds is None:
        return Reading(timed.metrics, timed.metric_intervals)
    interval = timed.interval or (timed.seconds, timed.seconds)
    return Reading({**timed.metrics, SECONDS: timed.seconds}, {**timed.metric_intervals, SECONDS: interval})


@dataclass(frozen=True)
class Place:
    """If `confirmed`, the time is from paired rounds and not from the trial's first timing."""

    trial: Trial
    seconds: float
    interval: tuple[float, float] | None
    metrics: dict[str, float]
    confirmed: bool = False
    tied: bool = False  # Could not be told apart from the winner.


class Leaderboard:
    """Keeps the `size` best trials, the incumbent, and the finalists of the confirmation that stands.

    A kernel that is known to fail, or that breaks a limit, has no place. One with caveats has a place only
    behind all others, once any kernel has passed the whole check without them.
    """

    def __init__(self, size: int = 8 * FINALISTS, objective: Objective = FASTEST) -> None:
        self.objective = objective
        self.incumbent: Trial | None = (
            None  # The last clear winner on time. The fastest may only have been lucky.
        )
        self.confirmation: Confirmation | None = None  # The one that stands, less the disqualified.
        self._size = size
        self._best: list[Trial] = []
        self._kept: dict[str, Trial] = {}
        self._confirmations: list[Confirmation] = []
        self._disqualified: set[str] = set()
        self._revised: dict[str, MeasureResult] = {}
        self._with_caveats: set[str] = set()
        self._has_clean = self._has_overflowed = False
        self._latest_trial_at = 0.0

    def __contains__(self, trial_id: str) -> bool:
        return trial_id in self._kept

    def tell(self, line: Line) -> None:
        """Takes any line of the workload's."""
        if isinstance(line, Trial):
            self._latest_trial_at = max(self._latest_trial_at, line.result.timestamp)
            self._add(line)
        elif isinstance(line, Confirmation):
            bisect.insort(self._confirmations, line, key=lambda each: each.timestamp)
            self._choose_confirmation()
        elif isinstance(line, Revision):
            self._revise(line.trial, line.result)

    def exclude(self, trial_id: str) -> None:
        """For a trial that this run may not or cannot run."""
        self._disqualified.add(trial_id)
        self._drop(trial_id)
        self._choose_confirmation()

    @property
    def kept(self) -> list[Trial]:
        return [*self._kept.values(), *filter(None, [self.incumbent])]

    @property
    def missing(self) -> set[str]:
        """Confirmed finalists that were too slow to keep when they came. `restore` takes them."""
        return {each.trial for each in self._confirmed}.difference(self._kept)

    def restore(self, trial: Trial) -> None:
        if is_rankable(result := self._revised.get(trial.id, trial.result)):
            self._kept.setdefault(trial.id, msgspec.structs.replace(trial, result=result))

    def refill(self, trials: Iterable[Trial]) -> None:
        """Reads `trials` only if it has lost so many leaders that those it has forgotten may matter."""
        if self._has_overflowed and len(self._best) < min(2 * FINALISTS, self._size):
            self._has_overflowed = False
            for trial in trials:
                self._add(trial)

    @property
    def is_confirmed(self) -> bool:
        """Whether a confirmation has seen every trial, and none of its finalists has failed since."""
        standing = self.confirmation
        if standing is None or standing not in self._confirmations or standing.objective != self.objective:
            return False
        return standing.timestamp >= self._latest_trial_at

    @property
    def challenger(self) -> Trial | None:
        """A trial that came after the confirmation and clearly beat its winner. It leads until they meet."""
        trial, standing = self.incumbent, self.confirmation
        if trial is None or standing is None or trial.result.timestamp <= standing.timestamp:
            return None
        met = any(each.trial == trial.id for each in standing.finalists)
        return trial if not met and replaces_incumbent(trial.result, standing.finalists[0].seconds) else None

    @property
    def winner(self) -> Place | None:
        return next(iter(self.ranking(1)), None)

    def ranking(self, count: int) -> list[Place]:
        """By time: a challenger, then confirmed finalists in their order, then the fastest others."""
        by_rounds = (
            self.objective.is_time and self.confirmation and self.confirmation.objective == self.objective
        )
        entries: dict[str, tuple[Trial, MeasureResult | Finalist]] = {}
        if by_rounds and (challenger := self.challenger):
            entries[challenger.id] = (challenger, challenger.result)
        entries |= {
            each.trial: (self._kept[each.trial], each) for each in self._confirmed if each.trial in self._kept
        }
        for trial in self._best:
            entries.setdefault(trial.id, (trial, trial.result))
        admitted = [each for each in entries.values() if self.objective.admits(reading_of(each[1]))]
        admitted.sort(
            key=lambda each: (self._is_behind(each[0].id), () if by_rounds else self._cost(each[1]))
        )
        return [_place(*each, ties=bool(by_rounds)) for each in admitted[:count]]

    @property
    def finalists(self) -> list[Trial]:
        """Those that may be the best, one for each program, the incumbent and the confirmed winner."""
        programs: dict[str, Trial] = {}
        for trial in self._best:
            if len(programs) < FINALISTS and self._is_close(trial.result) and not self._is_behind(trial.id):
                programs.setdefault(trial.program, trial)
        # All of those may turn out to be just beyond a limit.
        if self.objective.limits and (sure := self._best_admitted()):
            programs.setdefault(sure.program, sure)
        if self.objective.is_time and self.incumbent and (held := self._kept.get(self.incumbent.id)):
            programs.setdefault(held.program, held)
        for trial in filter(None, (self._kept.get(each.trial) for each in self._confirmed[:1])):
            programs[trial.program] = trial
        return [each for each in programs.values() if not self._is_behind(each.id)]

    def would_be_finalist(self, result: MeasureResult) -> bool:
        if not self._has_place(result) or len(finalists := self.finalists) < FINALISTS:
            return self._has_place(result) and self._is_close(result)
        return self._cost(result) <= max(self._cost(each.result) for each in finalists)

    def would_lead(self, result: MeasureResult) -> bool:
        """Whether it would be the incumbent, or the choice of a caller who takes the best first timing."""
        if not self._has_place(result):
            return False
        is_first = not self._best or self._cost(result) < self._cost(self._best[0].result)
        return is_first or (self.objective.is_time and self._would_promote(result))

    def _has_place(self, result: MeasureResult) -> bool:
        """A first timing is rough, so a limit that it only just breaks is left to the confirmation."""
        if not is_rankable(result):
            return False
        values, intervals = reading_of(result)
        return self.objective.name in values and all(
            any(limit.holds(Reading({limit.name: values[limit.name] * factor}, {})) for factor in factors)
            for limit in self.objective.limits
            for factors in [
                ()
                if limit.name not in values
                else (1 / FINALIST_RATIO, FINALIST_RATIO)
                if limit.name in intervals
                else (1,)
            ]
        )

    def _best_admitted(self) -> Trial | None:
        return next((each for each in self._best if self.objective.admits(reading_of(each.result))), None)

    def _is_close(self, result: MeasureResult) -> bool:
        """On a noisy machine the lowest of many times is far too low, so it cannot set the bar alone."""
        if (admitted := self._best_admitted()) is None:
            return True
        sure = admitted.result
        lowest, is_measured = self._cost(sure)[0], self.objective.name in reading_of(sure).intervals
        bar = lowest + abs(lowest) * (FINALIST_RATIO - 1) * is_measured
        if self.objective.is_time and self.incumbent:
            bar = max(bar, self.incumbent.result.seconds or 0)
        return self._cost(result)[0] <= bar

    def _cost(self, timed: MeasureResult | Finalist) -> tuple[float, float]:
        """Of equals, the faster is the better."""
        seconds = math.inf if timed.seconds is None else timed.seconds
        return seconds if self.objective.is_time else self.objective.cost(reading_of(timed)), seconds

    def _is_behind(self, trial_id: str) -> bool:
        return self._has_clean and trial_id in self._with_caveats

    def _order(self, trial: Trial) -> tuple[bool, tuple[float, float]]:
        return self._is_behind(trial.id), self._cost(trial.result)

    def _would_promote(self, result: MeasureResult) -> bool:
        return replaces_incumbent(result, self.incumbent.result.seconds if self.incumbent else None)

    @property
    def _confirmed(self) -> list[Finalist]:
        return self.confirmation.finalists if self.confirmation else []

    def _add(self, trial: Trial) -> None:
        result = trial.result
        if result.is_known_to_fail:
            self.exclude(trial.id)
        if not is_rankable(result) or trial.id in self._disqualified:
            return
        self._note_caveats(trial.id, result)
        has_place = self._has_place(result)
        if (
            (has_place or not self.objective.is_time)
            and not self._is_behind(trial.id)
            and self._would_promote(result)
        ):
            self.incumbent = trial
        if not has_place:
            return
        if earlier := self._kept.get(trial.id):  # Joined logs can hold a candidate twice; it takes one place.
            if earlier in self._best and self._cost(earlier.result) <= self._cost(result):
                return
            self._best = [each for each in self._best if each is not earlier]
        self._kept[trial.id] = trial
        bisect.insort(self._best, trial, key=self._order)
        if len(self._best) > self._size:
            self._has_overflowed, worst = True, self._best.pop()
            if worst is not self.incumbent and all(each.trial != worst.id for each in self._confirmed):
                del self._kept[worst.id]

    def _note_caveats(self, trial_id: str, result: MeasureResult) -> None:
        (self._with_caveats.add if result.caveats else self._with_caveats.discard)(trial_id)
        if result.seal and not (result.caveats or self._has_clean):
            self._has_clean = True
            self._best.sort(key=self._order)
            if self.incumbent and self._is_behind(self.incumbent.id):
                self._replace_incumbent()

    def _drop(self, trial_id: str) -> Trial | None:
        self._best = [each for each in self._best if each.id != trial_id]
        if self.incumbent and self.incumbent.id == trial_id:
            self._replace_incumbent()
        return self._kept.pop(trial_id, None)

    def _replace_incumbent(self) -> None:
        self.incumbent = next((each for each in self._best if not self._is_behind(each.id)), None)

    def _revise(self, trial_id: str, result: MeasureResult) -> None:
        if (kept := self._kept.get(trial_id)) and kept.result.timestamp > result.timestamp:
            return  # A reader gives each trial its latest result, and then still passes the earlier ones.
        self._revised[trial_id] = result
        if not is_rankable(result):
            self.exclude(trial_id)
            return
        was_incumbent = self.incumbent is not None and self.incumbent.id == trial_id
        self._disqualified.discard(trial_id)
        self._latest_trial_at = max(self._latest_trial_at, result.timestamp)
        self._note_caveats(trial_id, result)
        if kept:
            self._drop(trial_id)
            self._add(revised := msgspec.structs.replace(kept, result=result))
            if was_incumbent and result.seconds == kept.result.seconds and not self._is_behind(trial_id):
                self.incumbent = revised
        self._choose_confirmation()

    def _choose_confirmation(self) -> None:
        """A later one stands if it met the earlier winner. Otherwise, as in merged logs, the faster does."""
        self.confirmation = None
        for later in self._confirmations:
            finalists = [
                each
                for each in later.finalists
                if each.trial not in self._disqualified
                if each.trial not in self._revised or self._revised[each.trial].timestamp <= later.timestamp
            ]
            standing: Confirmation | None = self.confirmation
            earlier = next(iter(self._confirmed), None)
            if finalists and (
                earlier is None
                or (standing and standing.objective != self.objective)
                or (
                    later.objective == self.objective
                    and (
                        (earlier.trial in self._with_caveats and finalists[0].trial not in self._with_caveats)
                        or not self.objective.is_time
                        or finalists[0].seconds <= earlier.seconds
                        or any(each.trial == earlier.trial for each in finalists)
                    )
                )
            ):
                self.confirmation = msgspec.structs.replace(later, finalists=finalists)


def _place(trial: Trial, timed: MeasureResult | Finalist, ties: bool) -> Place:
    is_confirmed = isinstance(timed, Finalist)
    tied = ties and isinstance(timed, Finalist) and timed.tied
    return Place(
        trial, timed.seconds or 0.0, timed.interval, dict(reading_of(timed).values), is_confirmed, tied
    )
