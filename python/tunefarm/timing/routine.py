"""The one measuring routine: screen, race, confirm. The rules that it follows are in timing.rules."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Generic, TypeVar

import msgspec

from tunefarm.records.failures import CandidateFailure, timed_out
from tunefarm.records.leaderboard import replaces_incumbent
from tunefarm.records.results import MeasureResult
from tunefarm.records.status import Depth
from tunefarm.timing import rules
from tunefarm.timing.rounds import Rounds
from tunefarm.timing.standings import Standing, on_scale_of, rank
from tunefarm.timing.statistics import Estimate, median_estimate, paired_ratio
from tunefarm.timing.subject import CutOff, Sampler, Subject, Timing

Key = TypeVar("Key")
Failures = dict[int, MeasureResult]
INCUMBENT_FRESH_SECONDS = 0.25  # The machine's speed drifts within seconds.
_CANDIDATE, _INCUMBENT = 0, 1


class _IncumbentLost(Exception):
    pass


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
        candidate = self._sampler(key, timing)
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
            field = {
                at: stack.enter_context(closing(self._sampler(key, timing))) for at, key in enumerate(keys)
            }
            failures = self._enter(field)
            while field := {at: each for at, each in field.items() if at not in failures}:
                standings, failed = self._standings(field, timing.timeout)
                failures |= failed
                if failed:  # Others may have been judged against it.
                    continue
                try:
                    return on_scale_of(self._deployed(keys[standings[0].index], timing), standings), failures
                except CandidateFailure as failure:
                    failures[standings[0].index] = failure.result()
            return (), failures

    def meet(
        self, keys: Sequence[Key], timing: Timing, seconds: float, keep_first: bool = False
    ) -> dict[int, MeasureResult]:
        """Times every key in the same rounds. Their `seconds` keep the paired ratio to the first.

        A failure ends the meeting, and is then the only result.
        """
        kept, began = self._take_kept(keys[0] if keep_first else None, timing), self._clock()
        field = {0: kept} if kept else {}
        try:
            for at in range(len(field), len(keys)):
                field[at] = self._sampler(keys[at], timing)
                if failures := self._enter({at: field[at]}, warm=at > 0):
                    return failures
            results = self._paired(field, seconds, self._clock() - began, timing.timeout)
            if keep_first and (0 not in results or results[0].ok):
                self._kept.append(field.pop(0))
            return results
        finally:
            for sampler in field.values():
                sampler.close()

    def close(self) -> None:
        while self._kept:
            self._kept.pop().close()

    def _sampler(self, key: Key, timing: Timing) -> Sampler:
        return Sampler(partial(self._open, key, timing), timing, key)

    def _rounds(self, field: Mapping[int, Sampler]) -> Rounds[int]:
        return Rounds({at: each.sample for at, each in field.items()}, self._clock, self._random)

    def _enter(self, field: Mapping[int, Sampler], warm: bool = False) -> Failures:
        """The first to start warms the core for all, unless it is `warm` already."""
        failures, seconds = {}, max(rules.CONFIRM_WARM_UP_SECONDS / len(field), rules.WARM_UP_SECONDS)
        for at, sampler in field.items():
            try:
                sampler.start()
                sampler.calibrate()
                if warm or sampler.subject.interpreted:
                    sampler.settle(seconds)
                else:
                    sampler.warm_up()
                warm = True
            except CandidateFailure as failure:
                failures[at] = failure.result()
        return failures

    def _paired(
        self, field: Mapping[int, Sampler], seconds: float, start_seconds: float, limit_seconds: float
    ) -> dict[int, MeasureResult]:
        alone = len(field) == 1

        def is_over(rounds: Rounds[int]) -> bool:
            return (
                bool(rounds.failures)
                or (alone and rules.solo_is_over(rounds.rows[0], rounds.seconds))
                or rules.meeting_is_over(rounds.count, rounds.seconds, seconds, start_seconds)
            )

        rounds = self._rounds(field).until(is_over, limit_seconds)
        if not rounds.failures:
            rounds.each(lambda at: field[at].check_again())
        if rounds.failures:
            return _failures_of(rounds)
        first, results = median_estimate(rounds.times[0]), {}
        for at, own in rounds.times.items():
            estimate = paired_ratio(own, rounds.times[0]).scaled(first.value) if at else first
            result = _timed(Depth.FULL if alone else Depth.RACED, own, estimate, noisy=rules.is_noisy(own))
            results[at] = msgspec.structs.replace(
                result, checked=field[at].subject.checked, calls=field[at].calls
            )
        return results

    def _take_kept(self, key: Key | None, timing: Timing) -> Sampler | None:
        """Closes all others."""
        if sampler := next((kept for kept in self._kept if kept.identity == (key, timing)), None):
            self._kept.remove(sampler)
        self.close()
        return sampler

    def _incumbent(self, key: Key | None, timing: Timing) -> Sampler | None:
        sampler = self._take_kept(key, timing)
        if key is None:
            return None
        try:
            self._kept.append(sampler := sampler or self._sampler(key, timing))
            if not sampler.recent:
                sampler.start()
                sampler.calibrate()
                sampler.settle()
            if self._clock() - sampler.sampled_at > INCUMBENT_FRESH_SECONDS:
                sampler.recent = [sampler.sample() for _ in range(3 if sampler.calls > 1 else 1)]
                sampler.sampled_at = self._clock()
        except BaseException as error:
            self.close()
            if isinstance(error, CandidateFailure):
                return None
            raise
        return sampler

    def _time(
        self, candidate: Sampler, incumbent: Sampler | None, to_beat: float | None, timing: Timing
    ) -> MeasureResult:
        if incumbent is None or to_beat is None:
            candidate.start()
            if timing.once:
                return _timed(
                    Depth.SCREENED, [first := candidate.first_seconds], Estimate(first, first, first)
                )
            return self._solo(candidate) if timing.adaptive else self._fixed(candidate, timing)
        try:
            return self._challenge(candidate, incumbent, to_beat, timing)
        except _IncumbentLost:
            self.close()
            return self._solo(candidate)

    def _solo(self, candidate: Sampler) -> MeasureResult:
        first = candidate.calibrate()
        candidate.warm_up()
        long = [first] if first >= rules.WARM_UP_SECONDS else []  # Such a call was its own warm-up.
        rounds = self._rounds({_CANDIDATE: candidate})
        _raise_failure(rounds.until(lambda _: rules.solo_is_over(long + rounds.rows[0], rounds.seconds)))
        samples, candidate.sampled_at = long + rounds.rows[0], self._clock()
        noisy = rules.is_noisy(samples) or not candidate.settled
        return _timed(Depth.FULL, samples, median_estimate(samples), noisy=noisy)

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
        if rules.is_beyond_drift(seen, present_seconds):
            return screened(samples)
        if rules.is_clear_loser(seen, present_seconds):  # Unless the machine has just slowed down.
            fresh = _raise_failure(self._rounds({_INCUMBENT: incumbent}).until(lambda _: True))
            if rules.is_clear_loser(seen, fresh.rows[0][0]):
                return screened(samples)
        candidate.settle()
        return self._race(candidate, incumbent, recorded_seconds, timing.timeout)

    def _race(
        self, candidate: Sampler, incumbent: Sampler, recorded_seconds: float, limit_seconds: float
    ) -> MeasureResult:
        def is_over(rounds: Rounds[int]) -> bool:
            return bool(rounds.failures) or rules.race_is_over(rounds.rows[0], rounds.rows[1], rounds.seconds)

        usual_seconds = statistics.median(incumbent.recent)
        race = self._rounds({_CANDIDATE: candidate, _INCUMBENT: incumbent}).until(is_over, limit_seconds)
        own, rival = _raise_failure(race).rows
        candidate.sampled_at = incumbent.sampled_at = self._clock()
        if len(rival) == 1:  # Time ran out, perhaps since the machine stood still in the incumbent's turn.
            rival = [min(rival[0], usual_seconds)]
        ratio = paired_ratio(own, rival)
        noisy = not candidate.settled or rules.is_noisy(ratio.ordered)
        return _timed(Depth.RACED, own, ratio.scaled(recorded_seconds), rival, noisy)

    def _standings(
        self, field: Mapping[int, Sampler], limit_seconds: float
    ) -> tuple[tuple[Standing, ...], Failures]:
        """Selection drops the beaten as it goes. Its samples chose the winner, so they do not time it."""
        beaten: dict[int, tuple[Estimate, list[float]]] = {}

        def is_selected(rounds: Rounds[int]) -> bool:
            indices, rows = list(rounds.times), rounds.rows
            for place in set(range(len(rows))).difference(rules.survivors(rows)):
                beaten[indices[place]] = (
                    paired_ratio(rows[place], rows[rules.leader(rows)]),
                    rounds.times.pop(indices[place]),
                )
            return rules.selection_is_over(rounds.rows, rounds.seconds) or self._move(rounds, field)

        def is_timed(rounds: Rounds[int]) -> bool:
            return rules.fresh_rounds_are_over(rounds.rows, rounds.seconds) or self._move(rounds, field)

        left = list(field)
        if len(field) > 1:
            selection = self._rounds(field).until(is_selected, limit_seconds)
            if selection.failures:
                return (), _failures_of(selection)
            left = [list(selection.times)[rules.leader(selection.rows)], *selection.times]
        # Selection looks after every round, so an equal often drops out by chance. Unless its whole
        # interval is well behind, it takes part in the fresh rounds too.
        close = [at for at, (ratio, _) in beaten.items() if ratio.low < 1 + 3 * rules.RESOLUTION]
        fresh = self._rounds({at: field[at] for at in [*left, *close]})
        self._move(fresh, field)
        fresh.until(is_timed, limit_seconds).each(lambda at: field[at].check_again())
        standings = rank(fresh.times, {at: entry for at, entry in beaten.items() if at not in close})
        return standings, _failures_of(fresh)

    def _move(self, rounds: Rounds[int], field: Mapping[int, Sampler]) -> bool:
        """Where a kernel's memory lies can be worth several percent, so rounds share out that luck.

        True if one of them has failed.
        """
        due = rounds.count % rules.ROUNDS_PER_PLACEMENT == 0
        if due and self._move_arguments and all(field[at].movable for at in rounds.times):
            for at in rounds.times:
                field[at].close()
            self._move_arguments()
            rounds.each(lambda at: field[at].restart())
        return bool(rounds.failures)

    def _deployed(self, key: Key, timing: Timing) -> list[float]:
        """Samples of a winner that runs alone. None if the device cannot load it as a user's program will."""
        samples: list[float] = []
        for _ in range(rules.DEPLOYED_PROCESSES):
            if (subject := self._open_deployed(key, timing)) is None:
                break
            with closing(Sampler(lambda: subject, timing)) as sampler:
                sampler.start()
                sampler.calibrate()
                # Where its arrays happen to lie is luck, which several processes share out if they are cheap.
                processes = rules.DEPLOYED_PROCESSES if sampler.movable else 1
                sampler.warm_up(
                    rules.CONFIRM_WARM_UP_SECONDS
                    if subject.interpreted
                    else rules.WARM_UP_SECONDS / processes
                )
                count = math.ceil(rules.deployed_sample_count(sampler.recent[-1]) / processes)
                rounds = self._rounds({_CANDIDATE: sampler}).until(lambda each: each.count >= count)  # noqa: B023
                samples += _raise_failure(rounds).rows[0]
                sampler.check_again()
            if processes == 1:
                break
        return samples


def _raise_failure(rounds: Rounds[int]) -> Rounds[int]:
    if rounds.failures:
        raise rounds.failures.get(_CANDIDATE) or _IncumbentLost
    return rounds


def _failures_of(rounds: Rounds[int]) -> Failures:
    return {at: failure.result() for at, failure in rounds.failures.items()}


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
