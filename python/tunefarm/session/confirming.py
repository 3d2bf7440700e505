"""Choosing one workload's finalists, and having them meet the untuned kernel in fresh paired rounds."""

import contextlib
import statistics
import threading
import time
from collections.abc import Sequence

import msgspec

from tunefarm.kernels.task import MeasureInput
from tunefarm.records.failures import CandidateFailure
from tunefarm.records.leaderboard import FINALISTS, is_rankable
from tunefarm.records.lines import Confirmation, Finalist, Trial
from tunefarm.records.objective import FASTEST
from tunefarm.session.measuring import Measuring
from tunefarm.session.metrics import with_metrics
from tunefarm.timing.standings import Standing

_CLOSE_UNTUNED_RATIO = 10  # Beyond this speed-up, one rough sample of the untuned kernel is enough.
_QUICK_SECONDS = 0.01
_UNRACED_FINALISTS = 3
_SOUGHT_WITHOUT_CAVEATS = 16  # How far down the ranking a kernel without caveats is looked for.


class Confirming:
    """Any thread may use it. Confirmations take turns, while candidates go on arriving."""

    def __init__(self, measuring: Measuring) -> None:
        task = measuring.task
        self._measuring, self._pipeline, self._ledger = measuring, measuring.pipeline, measuring.ledger
        self._board, self._trials = self._ledger.board, self._ledger.trials
        self._untuned = None if task is None or task.baseline is None else MeasureInput(task, task.baseline)
        self._untuned_seconds: float | None = None
        self._turn = threading.Lock()

    def untuned_seconds(self) -> float | None:
        """From the confirmation that stands; else a rough time, outside the log, as it may be very slow."""
        if (standing := self._board.confirmation) and standing.baseline_seconds:
            return standing.baseline_seconds
        if self._untuned_seconds is None and self._untuned:
            seconds = self._rough_seconds(repeat=1)
            # One sample of a quick kernel is mostly the machine's noise, and more of them cost little.
            self._untuned_seconds = self._rough_seconds(repeat=9) if 0 < seconds < _QUICK_SECONDS else seconds
        return self._untuned_seconds or None

    def confirm(self, finalists: Sequence[Trial] | None) -> None:
        """One that fails in the rounds or in the deep check gives way to the next best."""
        self._measuring.wait()
        with self._turn:
            self._ledger.recall()
            met: list[Trial] = []
            while self._has_leader() and (finalists is not None or met or not self._is_settled()):
                with self._ledger.lock:
                    chosen_at = time.time()
                    field = [each for each in finalists or met if each.id in self._board]
                    field = field or self._finalists()
                has_met = self._meet(field, chosen_at, widen=finalists is None)
                # The next ones may share a fault, and a check that fails costs less than a meeting.
                while (leader := self._leader()) and (not has_met or self._board.objective != FASTEST):
                    if is_rankable(self._measuring.examined(leader[0]).result):
                        break
                if has_met and (met or finalists is not None or not (met := self._next_field(field))):
                    break

    def _finalists(self) -> list[Trial]:
        """Unraced times are on no rival's scale, so one that broke a limit gets no second chance."""
        if self._measuring.races or not (places := self._board.ranking(_UNRACED_FINALISTS)):
            return self._board.finalists
        is_safe = self._measuring.has_margin(places[0].trial.result)
        return [each.trial for each in places[: 1 if is_safe else None]]

    def _next_field(self, field: list[Trial]) -> list[Trial]:
        """If all of `field` have turned out to break a limit: they, and the next best."""
        with self._ledger.lock:
            count = FINALISTS if self._measuring.races else 2 * _UNRACED_FINALISTS
            places = self._board.ranking(count) if self._board.objective.limits else []
        return [*field, *(each.trial for each in places)] if places and not places[0].confirmed else []

    def _has_leader(self) -> bool:
        """If every candidate has failed, here or before, the workload's own kernel leads."""
        if self._trials and not self._leader() and self._untuned and self.untuned_seconds():
            self._measuring.submit(self._untuned).result()
        return self._leader() is not None

    def _rough_seconds(self, repeat: int) -> float:
        """Of the untuned kernel; zero if it fails."""
        timing = msgspec.structs.replace(
            self._pipeline.runner.timing, number=1, repeat=repeat, min_repeat_ms=0.5
        )
        jobs = list(self._measuring.jobs([self._untuned]).values())
        with self._pipeline.timing() as runner:
            results = [runner.measure(job, timing) for job in jobs]
        return sum(statistics.median(each.costs) if each.costs else each.seconds or 0 for each in results)

    def _leader(self) -> tuple[Trial, float] | None:
        with self._ledger.lock:
            self._measuring.vet_leaders()
            place = self._board.winner
        return (place.trial, place.seconds) if place else None

    def _is_settled(self) -> bool:
        """Whether the confirmation stands, and its winner's verdict with it."""
        if not (self._board.is_confirmed and (leader := self._leader())):
            return False
        before = leader[0].result
        after = self._measuring.examined(leader[0]).result
        return after.ok and after.caveats == before.caveats and before.seal.rpartition(":")[2] in after.seal

    def _has_clean_rival(self, winner: Trial) -> bool:
        """Whether a kernel without caveats now leads in its place, slower though it is."""
        with self._ledger.lock:
            ranked = [each.trial for each in self._board.ranking(_SOUGHT_WITHOUT_CAVEATS)]
            found = any(
                _is_clean(self._measuring.examined(each)) for each in ranked if not each.result.caveats
            )
        if not found and self._untuned and self.untuned_seconds():
            untuned = self._measuring.submit(self._untuned).result()
            found = untuned.result.ok and _is_clean(self._measuring.examined(untuned))
        with self._ledger.lock:
            return found and all(each.id != winner.id for each in self._board.finalists)

    def _meet(self, field: list[Trial], chosen_at: float, widen: bool) -> bool:
        """Logs the confirmation of `field`, or else its failures. False if they must meet again."""
        measuring, untuned, leader = self._measuring, self._untuned, self._leader()
        untuned_id = measuring.id_of(untuned) if untuned else ""
        untuned_seconds = self.untuned_seconds()
        known = self._trials.get(untuned_id)
        entrants = list(map(measuring.candidate, field))
        if leader and untuned_seconds and untuned_seconds < leader[1] * _CLOSE_UNTUNED_RATIO:
            fit = known is None or _is_clean(known) or known in field
            entrants.append(untuned if fit else None)
        jobs = measuring.jobs(entrants)
        with self._pipeline.timing() as runner:
            met = runner.confirm(list(jobs.values()))
        ids = list(jobs)
        failed = {ids[index]: result for index, result in met.failures.items() if ids[index] in self._trials}
        for identity, result in failed.items():
            problem = jobs[identity].problem
            for twin in self._ledger.twins(identity):
                measuring.revise(
                    twin, msgspec.structs.replace(result, basis=problem.basis, lenient=not problem.strict)
                )
        standings = {ids[each.index]: each for each in met.standings}
        if failed or not standings:
            return not failed
        if untuned and untuned.task.info.kind == "tir":
            standings = _led_by(untuned_id, standings)
        if untuned and known is None and next(iter(standings)) == untuned_id:
            result = measuring.submit(untuned).result().result  # A winner needs a record of its own.
            if not result.ok:
                return result.farm_fault
        if self._board.objective == FASTEST and (best := self._trials.get(next(iter(standings)))):
            result = measuring.examined(best).result
            if not is_rankable(result) or (widen and result.caveats and self._has_clean_rival(best)):
                return False
        baseline = standings[untuned_id].seconds if untuned_id in standings else untuned_seconds
        finalists = [_finalist(*each) for each in standings.items() if each[0] in self._trials]
        if (task := measuring.task) and task.metrics:
            with self._pipeline.timing() as runner, contextlib.suppress(CandidateFailure):
                finalists = [
                    with_metrics(each, task, self._trials[each.trial].config, jobs[each.trial], runner)
                    for each in finalists
                ]
        self._write(finalists, baseline, chosen_at)
        return True

    def _write(self, finalists: list[Finalist], baseline: float | None, chosen_at: float) -> None:
        with self._ledger.lock:
            # A finalist that came meanwhile has not been met, which an earlier timestamp records.
            missed = any(
                each.result.timestamp > chosen_at and all(each.id != own.trial for own in finalists)
                for each in self._board.finalists
            )
            self._ledger.write(
                Confirmation(
                    workload=self._ledger.info.key,
                    finalists=finalists,
                    objective=self._board.objective,
                    baseline_seconds=baseline,
                    run=self._ledger.run,
                    timestamp=chosen_at if missed else time.time(),
                )
            )


def _is_clean(trial: Trial) -> bool:
    return trial.result.ok and not trial.result.caveats


def _finalist(identity: str, standing: Standing) -> Finalist:
    return Finalist(
        trial=identity,
        seconds=standing.seconds,
        interval=standing.interval,
        costs=standing.costs,
        tied=standing.tied,
    )


def _led_by(untuned_id: str, standings: dict[str, Standing]) -> dict[str, Standing]:
    """A leader keeps its place in a tie, but never with a longer time than the untuned kernel's."""
    leader_id, leader = next(iter(standings.items()))
    if untuned_id not in standings or standings[untuned_id].seconds >= leader.seconds:
        return standings
    first = msgspec.structs.replace(standings[untuned_id], tied=False)
    others = {name: each for name, each in standings.items() if name != untuned_id}
    return {untuned_id: first, **others, leader_id: msgspec.structs.replace(leader, tied=True)}
