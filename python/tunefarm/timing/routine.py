"""The one measuring routine: screen, race, confirm. The rules that it follows are in timing.rules."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Generic, TypeVar

import msgspec

from tunefarm.records.failures import CandidateFailure, timed_out
from tunefarm.records.leaderboard import replaces_incumbent
from tunefarm.records.results import MeasureResult
from tunefarm.records.status import Depth
from tunefarm.timing import rules
from tunefarm.timing.sampler import Sampler, deployed_samples
from tunefarm.timing.settings import Timing
from tunefarm.timing.standings import Standing as Standing
from tunefarm.timing.standings import on_scale_of, rank
from tunefarm.timing.statistics import Estimate, median_estimate, paired_ratio
from tunefarm.timing.subject import CutOff, Subject

Key = TypeVar("Key")
Failures = dict[int, MeasureResult]

INCUMBENT_FRESH_SECONDS = 0.25  # The machine's speed drifts within seconds.


class _Field(dict[int, Sampler]):
    """The rivals that are still in a meeting, by their index, and how the others failed."""

    def __init__(self) -> None:
        super().__init__()
        self.failures: Failures = {}

    def enter(self, index: int, sampler: Sampler, rivals: int = 1) -> None:
        try:
            sampler.start()
            sampler.calibrate()
            if not (
                sampler.predictable and self
            ):  # Generated code has no state, so one warms the core for all.
                sampler.warm_up(max(rules.CONFIRM_WARM_UP_SECONDS / rivals, rules.WARM_UP_SECONDS))
            self[index] = sampler
        except CandidateFailure as failure:
            self.failures[index] = failure.result()


class _IncumbentLost(Exception):
    pass


def _rival_sample(incumbent: Sampler) -> float:
    try:
        return incumbent.sample()
    except CandidateFailure:
        raise _IncumbentLost from None


class Routine(Generic[Key]):
    """Measures candidates one after another, keeping the incumbent loaded between them.

    A key is whatever `open_subject` needs to load a candidate.
    """

    def __init__(
        self,
        open_subject: Callable[[Key, Timing], Subject],
        clock: Callable[[], float] = time.monotonic,
        move_arguments: Callable[[], None] | None = None,
        open_deployed: Callable[[Key, Timing], Subject | None] = lambda key, timing: None,
    ) -> None:
        """On a device that can, `move_arguments` makes the next subjects use other memory, and
        `open_deployed` loads a candidate as a user's program will.
        """
        self._open_deployed = open_deployed
        self._move_arguments = move_arguments
        self._open = open_subject
        self._clock = clock
        self._random = random.Random(0)
        self._kept: list[Sampler] = []  # The incumbent, and the candidate that may have just replaced it.

    def measure(self, key: Key, timing: Timing, incumbent: tuple[Key, float] | None = None) -> MeasureResult:
        """`incumbent` is the rival's key and its recorded seconds, which set the scale of the result."""
        began = self._clock()
        rival = self._incumbent(incumbent[0] if incumbent and timing.adaptive else None, timing)
        candidate = Sampler(self._open, key, timing)
        to_beat = incumbent[1] if incumbent else None
        keep = False
        try:
            result = self._time(candidate, rival, to_beat, timing)
            if result.depth not in (Depth.CUT, Depth.SCREENED):
                candidate.check_again()
            keep = result.depth in (Depth.FULL, Depth.RACED) and replaces_incumbent(result, to_beat)
        except CandidateFailure as failure:
            result = failure.result()
        finally:
            if keep:
                self._kept.append(candidate)
            else:
                candidate.close()
        return msgspec.structs.replace(
            result,
            all_cost=self._clock() - began,
            checked=candidate.subject.checked and result.ok and not result.lower_bound,
            calls=candidate.calls,
            flush=candidate.subject.flush,
        )

    def confirm(self, keys: Sequence[Key], timing: Timing) -> tuple[tuple[Standing, ...], Failures]:
        """Picks the fastest in paired rounds, then times it and its close rivals in fresh ones.

        The standings have the winner first. Those that failed this time are left out of them.
        """
        self.close()
        with ExitStack() as stack:
            field = _Field()
            for index, key in enumerate(keys):
                field.enter(index, stack.enter_context(closing(Sampler(self._open, key, timing))), len(keys))
            while True:
                entered = len(field)
                standings = self._standings(field, timing.timeout)
                if len(field) < entered:  # One died, and others may have been judged against it.
                    continue
                if not standings:
                    return standings, field.failures
                first = standings[0]
                try:
                    samples = deployed_samples(
                        partial(self._open_deployed, keys[first.index], timing), timing
                    )
                    return on_scale_of(samples, standings), field.failures
                except CandidateFailure as failure:
                    field.failures[first.index] = failure.result()
                    del field[first.index]

    def meet(
        self, keys: Sequence[Key], timing: Timing, seconds: float, keep_first: bool = False
    ) -> dict[int, MeasureResult]:
        """Times every key in the same shuffled rounds. Their `seconds` keep the paired ratio to the first.

        A failure ends the meeting, and is then the only result.
        """
        opened = [each for each in self._kept if keep_first and each.identity == (keys[0], timing)]
        self._kept = [each for each in self._kept if each not in opened]
        self.close()
        field, began = _Field(), self._clock()
        field.update(enumerate(opened))
        try:
            for index in range(len(opened), len(keys)):
                opened.append(Sampler(self._open, keys[index], timing))
                field.enter(index, opened[index])
                if field.failures:
                    break
            results = field.failures or self._paired(field, seconds, self._clock() - began, timing.timeout)
            if keep_first and 0 in field:
                self._kept.append(opened.pop(0))
            return results
        finally:
            for sampler in opened:
                sampler.close()

    def _paired(
        self, field: _Field, seconds: float, start_seconds: float, limit_seconds: float
    ) -> dict[int, MeasureResult]:
        times: dict[int, list[float]] = {index: [] for index in field}
        began, spent = self._clock(), 0.0
        alone = len(field) == 1
        while not times[0] or not (
            spent > limit_seconds
            or (alone and rules.solo_is_over(times[0], spent))
            or rules.meeting_is_over(len(times[0]), spent, seconds, start_seconds)
        ):
            self._each(field, times, lambda index: times[index].append(field[index].sample()))
            if field.failures:
                return field.failures
            spent = self._clock() - began
        self._each(field, times, lambda index: field[index].check_again())
        if field.failures:
            return field.failures
        first, results = median_estimate(times[0]), {}
        for index, own in times.items():
            estimate = paired_ratio(own, times[0]).scaled(first.value) if index else first
            result = _timed(Depth.FULL if alone else Depth.RACED, own, estimate, noisy=rules.is_noisy(own))
            results[index] = msgspec.structs.replace(
                result, checked=field[index].subject.checked, calls=field[index].calls
            )
        return results

    def close(self) -> None:
        while self._kept:
            self._kept.pop().close()

    def _incumbent(self, key: Key | None, timing: Timing) -> Sampler | None:
        sampler = next((kept for kept in self._kept if kept.identity == (key, timing)), None)
        if sampler:
            self._kept.remove(sampler)
        self.close()
        if key is None:
            return None
        try:
            self._kept.append(sampler := sampler or Sampler(self._open, key, timing))
            if not sampler.recent:
                sampler.start()
                sampler.calibrate()
                if not sampler.predictable:
                    sampler.warm_up()
            if self._clock() - sampler.sampled_at > INCUMBENT_FRESH_SECONDS:
                sampler.recent = [sampler.sample() for _ in range(3 if sampler.calls > 1 else 1)]
                sampler.sampled_at = self._clock()
        except CandidateFailure:
            self.close()
            return None
        except BaseException:
            self.close()
            raise
        return sampler

    def _time(
        self, candidate: Sampler, incumbent: Sampler | None, to_beat: float | None, timing: Timing
    ) -> MeasureResult:
        if incumbent is None or to_beat is None:
            candidate.start()
            return self._solo(candidate) if timing.adaptive else self._fixed(candidate, timing)
        try:
            return self._challenge(candidate, incumbent, to_beat, timing)
        except _IncumbentLost:
            self.close()
            return self._solo(candidate)

    def _solo(self, candidate: Sampler) -> MeasureResult:
        first = candidate.calibrate()
        candidate.warm_up()
        began = self._clock()
        samples = [first if first >= rules.WARM_UP_SECONDS else candidate.sample()]
        while not rules.solo_is_over(samples, self._clock() - began):
            samples.append(candidate.sample())
        candidate.sampled_at = self._clock()
        return _timed(
            Depth.FULL,
            samples,
            median_estimate(samples),
            noisy=rules.is_noisy(samples) or not candidate.settled,
        )

    def _fixed(self, candidate: Sampler, timing: Timing) -> MeasureResult:
        began = self._clock()
        candidate.calls = timing.number or 1
        wanted_seconds = (timing.min_repeat_ms or 0) / 1000
        samples: list[float] = []
        while len(samples) < (timing.repeat or 1):
            batch_began = self._clock()
            if batch_began - began > timing.timeout:
                raise timed_out(timing.timeout)
            seconds = max(candidate.subject.sample(candidate.calls, warm_up=False), 1e-12)
            # Evictions count towards a cold batch's length, or a short kernel would need minutes.
            batch_seconds = self._clock() - batch_began if timing.cold else seconds * candidate.calls
            if batch_seconds < wanted_seconds:
                candidate.calls = rules.raised_number(candidate.calls, batch_seconds, wanted_seconds)
            else:
                samples.append(seconds)
        estimate = Estimate(statistics.fmean(samples), min(samples), max(samples))
        return _timed(Depth.FIXED, samples, estimate, noisy=rules.is_noisy(samples))

    def _challenge(
        self, candidate: Sampler, incumbent: Sampler, recorded_seconds: float, timing: Timing
    ) -> MeasureResult:
        present_seconds = statistics.median(incumbent.recent)
        drift = recorded_seconds / present_seconds
        # Hand-written code may never return, and only waiting for the timeout tells that from slowness.
        factor = timing.cutoff or (rules.CUTOFF_FACTOR if candidate.predictable else None)
        try:
            candidate.start(rules.cutoff_seconds(present_seconds, factor) if factor else None)
        except CutOff as cut:
            seconds = cut.seconds * drift
            return MeasureResult(
                costs=(cut.seconds,), seconds=seconds, depth=Depth.CUT.value, lower_bound=True
            )

        def screened(samples: list[float]) -> MeasureResult:
            estimate = Estimate(min(samples), min(samples), max(samples)).scaled(drift)
            return _timed(Depth.SCREENED, samples, estimate, incumbent.recent)

        if candidate.predictable and rules.is_hopeless(candidate.first_seconds, present_seconds):
            return screened([candidate.first_seconds])
        samples = [candidate.calibrate()]
        seen = [*samples, candidate.first_seconds]
        if rules.is_clear_loser(seen, present_seconds) and (
            rules.is_beyond_drift(seen, present_seconds)
            or rules.is_clear_loser(seen, _rival_sample(incumbent))
        ):
            return screened(samples)
        if not candidate.predictable:
            candidate.warm_up()
        return self._race(candidate, incumbent, recorded_seconds, timing.timeout)

    def _race(
        self, candidate: Sampler, incumbent: Sampler, recorded_seconds: float, limit_seconds: float
    ) -> MeasureResult:
        began, usual_seconds = self._clock(), statistics.median(incumbent.recent)
        own: list[float] = []
        rival: list[float] = []
        while not own or not (
            rules.race_is_over(own, rival, self._clock() - began) or self._clock() - began > limit_seconds
        ):
            candidate_first = len(own) % 2 == 1
            if candidate_first:
                own.append(candidate.sample())
            rival.append(_rival_sample(incumbent))
            if not candidate_first:
                own.append(candidate.sample())
        candidate.sampled_at = incumbent.sampled_at = self._clock()
        if len(rival) == 1:  # Time ran out, perhaps since the machine stood still in the incumbent's turn.
            rival = [min(rival[0], usual_seconds)]
        noisy = not candidate.settled or rules.is_noisy(
            [mine / theirs for mine, theirs in zip(own, rival, strict=True)]
        )
        return _timed(Depth.RACED, own, paired_ratio(own, rival).scaled(recorded_seconds), rival, noisy)

    def _standings(self, field: _Field, limit_seconds: float) -> tuple[Standing, ...]:
        """Selection drops the beaten as it goes. Its samples chose the winner, so they do not time it."""
        began = self._clock()
        times: dict[int, list[float]] = {index: [] for index in field}
        beaten: dict[int, tuple[Estimate, list[float]]] = {}
        while times and not rules.selection_is_over(list(times.values()), self._clock() - began):
            self._round(field, times, just_started=not any(times.values()))
            if not times or self._clock() - began > limit_seconds:
                break
            indices, rows = list(times), list(times.values())
            best = rows[rules.leader(rows)]
            for position in set(range(len(rows))).difference(rules.survivors(rows)):
                beaten[indices[position]] = (paired_ratio(rows[position], best), times.pop(indices[position]))
        if len(times) > 1:
            winner = list(times)[rules.leader(list(times.values()))]
            times = {winner: times[winner], **times}
        # Selection looks after every round, so an equal often drops out by chance. Unless its whole
        # interval is well behind, it takes part in the fresh rounds too.
        close = [index for index, (ratio, _) in beaten.items() if ratio.low < 1 + 3 * rules.RESOLUTION]
        fresh: dict[int, list[float]] = {index: [] for index in [*times, *close]}
        began = self._clock()
        while fresh and not rules.fresh_rounds_are_over(list(fresh.values()), self._clock() - began):
            self._round(field, fresh)
            if self._clock() - began > limit_seconds:
                break
        self._each(field, fresh, lambda index: field[index].check_again())
        return rank(fresh, {index: entry for index, entry in beaten.items() if index not in close})

    def _round(self, field: _Field, times: dict[int, list[float]], just_started: bool = False) -> None:
        # Where a kernel's memory happens to lie can be worth several percent, so rounds share out that luck.
        due = not just_started and len(next(iter(times.values()))) % rules.ROUNDS_PER_PLACEMENT == 0
        if due and self._move_arguments and all(field[index].movable for index in times):
            for index in times:
                field[index].close()
            self._move_arguments()
            self._each(field, times, lambda index: field[index].restart())
        self._each(field, times, lambda index: times[index].append(field[index].sample()))

    def _each(self, field: _Field, times: dict[int, list[float]], step: Callable[[int], None]) -> None:
        """In random order. One that fails leaves the field."""
        for index in self._random.sample(list(times), len(times)):
            try:
                step(index)
            except CandidateFailure as failure:
                field.failures[index] = failure.result()
                del times[index], field[index]


def _timed(
    depth: Depth,
    samples: list[float],
    estimate: Estimate,
    incumbent_samples: list[float] | None = None,
    noisy: bool = False,
) -> MeasureResult:
    return MeasureResult(
        costs=tuple(samples),
        seconds=estimate.value,
        interval=estimate.interval if len(samples) > 1 else None,
        depth=depth.value,
        noisy=noisy,
        incumbent_costs=tuple(incumbent_samples or ()),
    )
