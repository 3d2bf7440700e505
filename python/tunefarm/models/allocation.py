"""Sharing one budget among a model's tasks."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tunefarm.records.roofline import Bound, is_near
from tunefarm.search.loop import Budget, Stop
from tunefarm.search.tuner import Tuner

ROUND_TRIALS = 8
TRIVIAL_SHARE = 0.01  # Of the costliest task's time.
_RECALLING_TRIALS = 2  # For a kernel that was tuned before: the analytic choice, and that run's winner.
_RECENT_SHARE = 0.5  # How much of a round's gain the next is expected to repeat.
_USUAL_GAIN = 0.1  # Of a task's time, in its first round.
_WORTH_A_ROUND = 0.005  # Of the model's time.
WORTH_A_RACE = 0.01  # The share of the model's time from which a task's close calls are tried.


@dataclass
class Account:
    """One task's claim on the budget."""

    tuner: Tuner
    weight: int
    baseline_seconds: float | None  # None if that was not timed.
    profiled_seconds: float | None = None  # Its time inside the whole model, less its gains since.
    recent_gain: float = 0.0  # The share of its time that its last round saved.
    retired: Stop | None = None
    bound: Bound | None = None

    @property
    def cost(self) -> float | None:
        """The seconds that it now adds to the model's latency."""
        seconds = self.profiled_seconds or self.seconds
        return self.weight * seconds if seconds else None

    @property
    def seconds(self) -> float | None:
        """Its best time alone."""
        known = [each for each in (self.baseline_seconds, self.tuner.tally.best_seconds) if each]
        return min(known, default=None)

    @property
    def is_near_bound(self) -> bool:
        return is_near(self.bound, self.profiled_seconds or self.seconds)

    @property
    def opening(self) -> int:
        """The trials of a short first round, if one is due. Its gain will not come twice."""
        if self.tuner.tally.trials:
            return 0
        if self.tuner.earlier_trials >= ROUND_TRIALS:
            return _RECALLING_TRIALS
        return self.tuner.close_calls and 1 + self.tuner.close_calls

    def is_worth_a_round(self, total_cost: float, largest_cost: float) -> bool:
        if self.is_near_bound:
            return False
        if self.opening and (self.cost or 0) >= WORTH_A_RACE * total_cost:
            return True
        return self.promise(largest_cost, thrifty=True) >= _WORTH_A_ROUND * total_cost

    def promise(self, largest_cost: float, *, thrifty: bool = False) -> float:
        """The seconds that another round may save. That falls with its trials, and rises after a gain.

        If `thrifty`, it is what a round usually saves: the first ones try methods, the rest only tiles.
        """
        trials = self.tuner.tally.trials
        hope = ROUND_TRIALS / (ROUND_TRIALS + trials + (self.tuner.earlier_trials if trials else 0))
        # One that has no time goes first, and then counts as the costliest, so that it cannot take all.
        cost = self.cost or (largest_cost if trials else math.inf)
        return cost * ((_USUAL_GAIN * hope**3 if thrifty else hope) + _RECENT_SHARE * self.recent_gain)


def trials_of(accounts: Sequence[Account]) -> int:
    return sum(account.tuner.tally.trials for account in accounts)


def is_trivial(account: Account, accounts: Sequence[Account]) -> bool:
    return (account.cost or math.inf) < TRIVIAL_SHARE * max(each.cost or 0 for each in accounts)


def spend(
    accounts: Sequence[Account],
    budget: Budget,
    width: int = 1,
    clock: Callable[[], float] = time.monotonic,
    *,
    thrifty: bool = False,
) -> Stop:
    """Gives each round to the most promising task. `trials` and `time` are shared; `plateau` is each's.

    If `thrifty`, only rounds that are expected to pay are given.
    """
    deadline = clock() + (budget.time or math.inf)
    while True:
        room, seconds = (budget.trials or math.inf) - trials_of(accounts), deadline - clock()
        if room <= 0:
            return Stop.TRIALS
        if seconds <= 0:
            return Stop.TIME
        claimants = [each for each in accounts if not each.retired and not is_trivial(each, accounts)]
        if not claimants:
            reasons = {each.retired for each in accounts}
            otherwise = Stop.LITTLE_LEFT if thrifty and not accounts else Stop.EXHAUSTED
            return next((stop for stop in (Stop.FAILING, Stop.PLATEAU) if stop in reasons), otherwise)
        largest_cost = max(each.cost or 0 for each in accounts) or 1
        if thrifty:
            total_cost = sum(each.cost or 0 for each in accounts)
            claimants = [each for each in claimants if each.is_worth_a_round(total_cost, largest_cost)]
            if not claimants:
                return Stop.LITTLE_LEFT
        account = max(claimants, key=lambda each: each.promise(largest_cost))
        before, done, opening = account.seconds, account.tuner.tally.trials, account.opening
        count = int(min(opening or max(ROUND_TRIALS, width, done // 4), room))
        stop = account.tuner.search(Budget(done + count, seconds if budget.time else None, budget.plateau))
        account.recent_gain = max(1 - account.seconds / before, 0) if before and account.seconds else 0.0
        if account.profiled_seconds:
            account.profiled_seconds *= 1 - account.recent_gain
        account.recent_gain *= not opening
        if stop not in (Stop.TRIALS, Stop.TIME):
            account.retired = stop
