"""Sharing a budget among tasks, with tuners that follow a script."""

from types import SimpleNamespace

from tunefarm.models.allocation import Account, spend, trials_of
from tunefarm.records.roofline import Bound
from tunefarm.search.loop import Budget, Stop


class ScriptedTuner:
    def __init__(self, seconds_after, trials=0, size=10**6, earlier_trials=0, close_calls=0):
        self.earlier_trials, self.close_calls = earlier_trials, close_calls
        self.tally = SimpleNamespace(trials=trials, best_seconds=seconds_after(trials) if trials else None)
        self._seconds_after, self._size = seconds_after, size

    def search(self, budget):
        self.tally.trials = min(budget.trials, self._size)
        self.tally.best_seconds = self._seconds_after(self.tally.trials)
        return Stop.TRIALS if self.tally.trials == budget.trials else Stop.EXHAUSTED


def steady(seconds, weight=1, **options):
    return Account(ScriptedTuner(lambda _: seconds, **options), weight, seconds)


def shares(accounts, trials):
    assert spend(accounts, Budget(trials)) is Stop.TRIALS
    assert trials_of(accounts) == trials
    return [account.tuner.tally.trials for account in accounts]


def test_trials_follow_weighted_time_and_skip_trivial_tasks():
    often, once, trivial = shares([steady(1, weight=4), steady(1), steady(0.001)], 203)
    assert often > 2 * once > 0 == trivial


def test_a_task_that_is_gaining_gets_the_next_round():
    gaining = Account(ScriptedTuner(lambda _: 1.0), 1, 10.0)
    assert shares([steady(1.2, trials=8), gaining], 24) == [8, 16]


def test_a_task_with_no_time_goes_first_but_cannot_take_everything():
    assert shares([steady(1), steady(None)], 8) == [0, 8]
    assert shares([steady(1), steady(None)], 64) == [32, 32]


def test_with_no_budget_only_rounds_that_may_pay_are_given():
    at_bound, costly, small = accounts = [steady(1.0), steady(1.0), steady(0.05)]
    at_bound.bound = Bound(0.95, "arithmetic", 1, 1, 1, 1)
    assert spend(accounts, Budget(), thrifty=True) is Stop.LITTLE_LEFT
    assert at_bound.tuner.tally.trials == small.tuner.tally.trials == 0 < costly.tuner.tally.trials < 100


def test_with_no_budget_a_small_task_still_races_its_close_calls():
    accounts = [steady(1.0), steady(0.02, close_calls=2), steady(0.02), steady(0.0102, close_calls=2)]
    assert spend(accounts, Budget(), thrifty=True) is Stop.LITTLE_LEFT
    assert [each.tuner.tally.trials for each in accounts[1:]] == [3, 0, 0]


def test_the_logs_trials_count():
    assert shares([steady(1, trials=30), steady(1, trials=10)], 43) == [30, 13]


def test_it_stops_when_spaces_or_time_run_out():
    accounts = [steady(1, size=3), Account(ScriptedTuner(lambda _: None, size=5), 1, None)]
    assert (spend(accounts, Budget(100)), trials_of(accounts)) == (Stop.EXHAUSTED, 8)
    accounts = [steady(1)]
    assert spend(accounts, Budget(time=20), clock=lambda: trials_of(accounts)) is Stop.TIME
    assert trials_of(accounts) == 24


def test_a_kernel_that_was_tuned_before_only_has_its_winner_measured():
    known, new = steady(1.0, earlier_trials=64), steady(1.0)
    spend([known, new], Budget(trials=34))
    assert (known.tuner.tally.trials, new.tuner.tally.trials) == (2, 32)
