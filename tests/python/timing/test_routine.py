"""The routine on a fake clock, with subjects that take scripted times."""

import random
import statistics

import pytest

from bare_jobs import measure_jobs
from tunefarm import LocalRunner
from tunefarm.kernels.task import Job
from tunefarm.protocol.requests import Measured, Problem, Program
from tunefarm.records.failures import CandidateFailure
from tunefarm.records.leaderboard import Leaderboard, replaces_incumbent
from tunefarm.records.lines import Trial
from tunefarm.records.status import Cause, MeasureErrorNo, Stage
from tunefarm.support.errors import SetupError
from tunefarm.timing import rules
from tunefarm.timing.routine import Routine
from tunefarm.timing.subject import CutOff, Timing

PROBLEM = Problem(key="scripted", arguments=())


class Machine:
    """A program's name is its milliseconds a call, with a letter after a dash to tell equals apart."""

    def __init__(self, noise=0.0):
        self.now, self.noise, self.rng = 0.0, noise, random.Random(1)
        self.slowdown = lambda now: 1.0
        self.lives = {}  # How many turns a program survives.
        self.made = []
        self.routine = Routine(self.subject, lambda: self.now)
        self.generated, self.interpreted = set(), False

    def subject(self, name, timing):
        self.made.append(Scripted(self, name))
        return self.made[-1]

    def measure(self, name, against=None, generated=False, **timing):
        self.generated = {name} if generated else set()
        return self.routine.measure(name, Timing(**timing), against and (against, seconds_of(against)))

    def confirm(self, *names):
        standings, self.failures = self.routine.confirm(names, Timing())
        return standings


class Scripted:
    flush, checked = None, False

    def __init__(self, machine, name):
        self.machine, self.name, self.batches, self.closed = machine, name, [], False
        self.predictable, self.interpreted = name in machine.generated, machine.interpreted

    def start(self, cutoff_seconds):
        if cutoff_seconds and seconds_of(self.name) > cutoff_seconds:
            self.machine.now += cutoff_seconds
            raise CutOff(cutoff_seconds)
        return self.run(1)

    def sample(self, calls, warm_up):
        self.batches.append(calls)
        return self.run(calls)

    def check_again(self):
        assert not self.closed

    def run(self, calls):
        machine = self.machine
        assert not self.closed
        machine.lives[self.name] = machine.lives.get(self.name, 1e9) - 1
        if machine.lives[self.name] < 0:
            raise CandidateFailure(MeasureErrorNo.RUNTIME_DEVICE, Stage.RUN, Cause.SIGNAL, "died")
        seconds = (
            seconds_of(self.name) * machine.slowdown(machine.now) * (1 + machine.noise * machine.rng.random())
        )
        machine.now += seconds * calls
        return seconds

    def close(self):
        self.closed = True


class ScriptedRunner(LocalRunner):
    def __init__(self, machine):
        super().__init__()
        self.machine, self.rivals = machine, []

    def results(self, names):
        return measure_jobs(self, [Job(PROBLEM, program(name), {}) for name in names])

    def deliver(self, request, blobs, devices_lost=0):
        self.rivals.append(request.incumbent and (request.incumbent.program.blob, request.incumbent.seconds))
        return Measured(
            result=self.machine.routine.measure(request.program.blob, request.timing, self.rivals[-1])
        )

    def close(self):
        super().close()
        self.machine.routine.close()


def program(name, generated=False):
    return Program(blob=name, format="so", generated=generated)


def seconds_of(name):
    return float(name.split("-")[0]) / 1000


@pytest.fixture
def machine():
    machine = Machine()
    yield machine
    machine.routine.close()
    assert all(subject.closed for subject in machine.made)


def test_a_short_kernel_is_batched(machine):
    result = machine.measure("0.001")
    assert (result.depth, result.seconds, result.checked) == ("full", pytest.approx(1e-6), False)
    assert result.calls >= 100 and len(result.costs) >= 3


@pytest.mark.parametrize(("name", "depth"), [("2.02", "raced"), ("1.5", "raced"), ("20", "screened")])
def test_times_are_on_the_incumbents_scale_after_the_machine_slows(machine, name, depth):
    machine.measure("2")
    machine.now += 60
    machine.slowdown = lambda now: 1.4
    result = machine.measure(name, against="2")
    assert (result.depth, result.seconds) == (depth, pytest.approx(seconds_of(name)))
    assert result.costs[0] == pytest.approx(1.4 * seconds_of(name))
    assert len(machine.made) == 2  # The incumbent stayed loaded.


@pytest.mark.parametrize("noise", [0.05, 0.2, 0.4])
def test_lucky_wins_do_not_drag_a_long_runs_times_down(machine, noise):
    machine.noise = noise
    runner = ScriptedRunner(machine)
    results = runner.results([f"5-{number}" for number in range(1000)])
    assert {name for name, _ in runner.rivals[1:]} == {"5-0"}
    assert statistics.median(each.seconds for each in results) == pytest.approx(results[0].seconds, rel=0.02)


def test_a_large_gain_stands_out_from_luck_on_a_machine_that_is_often_interrupted(machine):
    machine.slowdown = lambda now: machine.rng.uniform(1.5, 4) if machine.rng.random() < 0.3 else 1.0
    gains = [machine.measure(f"0.7-{number}", against="1.6") for number in range(100)]
    equals = [machine.measure(f"1.6-{number}", against="1.6") for number in range(500)]
    assert sum(replaces_incumbent(each, 1.6e-3) for each in gains) >= 90
    assert min(each.seconds for each in equals) > 1.2e-3


def test_five_lucky_rounds_that_agree_do_not_end_a_race():
    assert not rules.race_is_over([0.9] * 5, [1.0] * 5, 1.0)
    assert rules.race_is_over([0.9] * 9, [1.0] * 9, 1.0) and rules.race_is_over([0.5] * 5, [1.0] * 5, 1.0)


def test_small_gains_add_up_to_a_new_incumbent_without_reloading_it(machine):
    runner = ScriptedRunner(machine)
    results = runner.results(["10", "9.7", "9.4", "9", "8.9", "5", "6"])
    assert [each.seconds * 1000 for each in results] == pytest.approx([10, 9.7, 9.4, 9, 8.9, 5, 6])
    assert [name for name, _ in runner.rivals[1:]] == ["10", "10", "10", "9", "9", "5"]
    assert len(machine.made) == len(results)


def test_the_records_alone_tell_a_resumed_run_its_incumbent(machine):
    machine.noise = 0.2
    names = ["9", *(f"5-{number}" for number in range(50))]
    runner, board = ScriptedRunner(machine), Leaderboard()
    for name, result in zip(names, runner.results(names), strict=True):
        board.tell(Trial(id=name, workload="scripted", config={}, result=result))
    runner.results(["5-next"])
    assert (board.incumbent.id, board.incumbent.result.seconds) == runner.rivals[-1]
    assert board.winner.seconds < board.incumbent.result.seconds


@pytest.mark.parametrize("turn", range(45))
def test_a_machine_that_stands_still_once_makes_no_new_incumbent(machine, turn):
    machine.measure("2")
    slowdowns = iter([1.0] * turn + [1e4])
    machine.slowdown = lambda now: next(slowdowns, 1.0)
    assert not replaces_incumbent(machine.measure("2.2", against="2"), 2e-3)


def test_drift_within_a_race_cancels(machine):
    machine.slowdown = lambda now: 1 + 3 * now
    assert machine.measure("1.9", against="2").seconds == pytest.approx(1.9e-3, rel=0.01)


@pytest.mark.parametrize(
    ("options", "depth"), [({"generated": True}, "cut"), ({}, "screened"), ({"cutoff": 3.0}, "cut")]
)
def test_only_generated_code_is_cut_off_unasked(machine, options, depth):
    result = machine.measure("900", against="2", **options)
    assert (result.ok, result.depth, result.lower_bound) == (True, depth, depth == "cut")
    assert 0.002 < result.seconds <= 0.9001


@pytest.mark.parametrize("lives", range(5))
def test_a_lost_incumbent_is_not_held_against_the_candidate(machine, lives):
    machine.lives["2"] = lives
    result = machine.measure("2.01", against="2")
    assert (result.ok, result.depth, result.seconds) == (True, "full", pytest.approx(2.01e-3))


def test_a_candidate_that_dies_in_the_race_is_blamed_alone(machine):
    machine.lives["2-b"] = 3
    assert machine.measure("2-b", against="2").cause == "signal"
    assert machine.measure("2-c", against="2").depth == "raced"


def test_an_incumbent_that_could_not_be_set_up_is_not_kept(machine, monkeypatch):
    def refuse(self, cutoff_seconds):
        raise SetupError("No GPU")

    with monkeypatch.context() as patch, pytest.raises(SetupError):
        patch.setattr(Scripted, "start", refuse)
        machine.measure("3", against="2")
    assert all(subject.closed for subject in machine.made)


def test_a_sudden_slowdown_does_not_screen_out_a_winner(machine):
    machine.measure("9", against="2")
    machine.slowdown = lambda now: 2.0
    result = machine.measure("1.9", against="2")
    assert (result.depth, result.seconds) == ("raced", pytest.approx(0.0019))


def test_a_short_kernel_is_not_screened_out_while_it_warms_up(machine):
    machine.measure("9", against="0.24")
    warming = iter([6.0, 2.7])
    machine.slowdown = lambda now: next(warming, 1.0)
    result = machine.measure("0.2", against="0.24")
    assert (result.depth, result.seconds) == ("raced", pytest.approx(0.0002))
    assert result.calls > 1


def test_number_and_repeat_are_exact_and_switch_racing_off(machine):
    result = machine.measure("50", against="1", number=4, repeat=3)
    assert (result.depth, result.calls, len(result.costs)) == ("fixed", 4, 3)
    assert [subject.batches for subject in machine.made] == [[4, 4, 4]]


def test_min_repeat_ms_raises_number_for_good_and_drops_the_short_batch(machine):
    result = machine.measure("3", number=2, repeat=2, min_repeat_ms=100)
    assert machine.made[0].batches == [2, 34, 34]
    assert result.costs == pytest.approx((0.003, 0.003))


def test_the_timeout_covers_all_repeats(machine):
    assert machine.measure("400", repeat=100, timeout=2.0).error_no is MeasureErrorNo.RUN_TIMEOUT
    assert machine.now < 4


def test_jumpy_samples_are_flagged(machine):
    assert not machine.measure("1").noisy
    machine.noise = 3.0
    assert machine.measure("1", repeat=20).noisy


def test_confirmation_ties_equals_and_separates_the_rest(machine):
    machine.noise, machine.slowdown = 0.01, lambda now: 1 + 0.2 * now
    first, *others = machine.confirm("2.2", "2-a", "3", "2-b")
    assert {first.index, others[0].index} == {1, 3}
    assert [(each.index, each.tied) for each in others[1:]] == [(0, False), (2, False)] and others[0].tied
    assert first.interval[0] <= first.seconds <= first.interval[1] and len(first.costs) >= 8


def test_noise_rarely_sets_a_kernel_apart_from_its_equal(machine):
    machine.noise = 0.15
    assert sum(not machine.confirm("2-a", "2-b")[1].tied for _ in range(200)) <= 4


@pytest.mark.parametrize(
    ("name", "generated", "moves"), [("2", True, True), ("2", False, False), ("90", True, False)]
)
def test_only_short_generated_finalists_move_to_other_memory(machine, name, generated, moves):
    def move():
        assert all(subject.closed for subject in machine.made)
        placements.append(machine.now)

    placements = []
    routine = Routine(machine.subject, lambda: machine.now, move)
    names = [f"{name}-a", f"{name}-b"]
    machine.generated = set(names) if generated else set()
    standings, _ = routine.confirm(names, Timing())
    assert len(standings) == 2
    assert len(placements) >= 2 if moves else not placements
    assert all(subject.closed for subject in machine.made)


def test_the_winner_is_timed_afresh(machine):
    (first, _) = machine.confirm("2", "2.5")
    assert len(first.costs) < len(machine.made[0].batches) - 1


@pytest.mark.parametrize("lives", [0, 1, 4, 9])
def test_a_finalist_that_dies_leaves_the_others_ranked(machine, lives):
    machine.lives["1"] = lives
    standings = machine.confirm("3", "1", "2")
    assert [(each.index, each.seconds) for each in standings] == [(2, 0.002), (0, pytest.approx(0.003))]


def test_a_meeting_keeps_the_ratio_under_drift_and_leaves_nothing_open():
    machine = Machine()
    machine.slowdown = lambda now: 1 + now
    met = machine.routine.meet(["2", "3"], Timing(), 0.15)
    assert met[1].seconds / met[0].seconds == pytest.approx(1.5, rel=0.01)
    assert len(met[0].costs) == len(met[1].costs) > 5 and all(each.closed for each in machine.made)


def test_a_meetings_first_stays_loaded_and_outlives_a_rivals_failure():
    machine = Machine()
    machine.lives["4"] = 6
    meetings = [machine.routine.meet(["2", rival], Timing(), 0.15, keep_first=True) for rival in "345"]
    assert [[(index, each.cause) for index, each in met.items()] for met in meetings] == [
        [(0, None), (1, None)],
        [(1, "signal")],
        [(0, None), (1, None)],
    ]
    assert [(each.name, each.closed) for each in machine.made] == [
        ("2", False),
        ("3", True),
        ("4", True),
        ("5", True),
    ]


def test_a_kernel_is_timed_after_its_slow_start(machine):
    machine.slowdown = lambda now: 1.3 if now < 0.025 else 1.0
    result = machine.measure("0.2")
    assert (result.seconds, result.noisy) == (pytest.approx(2e-4), False)
    began = machine.now
    machine.slowdown = lambda now: 1 + max(0.4 - (now - began), 0)
    machine.interpreted = True
    assert machine.confirm("0.2")[0].seconds == pytest.approx(2e-4)


def test_finalists_keep_their_ratios_on_the_scale_of_the_deployed_winner(machine):
    def deployed(name, timing):
        return machine.subject({"1": "1-dies", "2": "3"}[name], timing)

    machine.lives["1-dies"] = 2
    routine = Routine(machine.subject, lambda: machine.now, open_deployed=deployed)
    standings, failures = routine.confirm(["4", "1", "2"], Timing())
    assert [each.index for each in standings] == [2, 0] and list(failures) == [1]
    assert [each.seconds for each in standings] == pytest.approx([0.003, 0.006])


def test_a_time_that_never_settles_is_noisy(machine):
    machine.slowdown = lambda now: 0.1**now
    assert machine.measure("1").noisy
