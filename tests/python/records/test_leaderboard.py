"""Who leads: on the board itself, and as a log's readers see it."""

import random

from hypothesis import given
from hypothesis import strategies as st

from support import ROOT
from tunefarm import Log, MeasureErrorNo, MeasureResult
from tunefarm.records import convert
from tunefarm.records.leaderboard import Leaderboard
from tunefarm.records.lines import Confirmation, Finalist, Revision, Trial, WorkloadInfo

INFO = WorkloadInfo(key="k", name="w", kind="c", target={"kind": "c"})
WRONG = MeasureResult(error_no=MeasureErrorNo.WRONG_ANSWER, cause="mismatch", timestamp=9.0)


def trial(name, seconds, at=0.0, program=None):
    result = MeasureResult(costs=(seconds,), seconds=seconds, timestamp=at)
    recipe = {"program": program} if program else {}
    return Trial(id=name, workload="k", config={"name": name}, result=result, recipe=recipe)


def confirmation(at, **times):
    finalists = [Finalist(trial=name, seconds=each, interval=(each, each)) for name, each in times.items()]
    return Confirmation(workload="k", finalists=finalists, timestamp=at)


def board_of(*lines, size=64):
    board = Leaderboard(size)
    for line in lines:
        board.tell(line)
    return board


def log_of(path, *lines):
    log = Log(path)
    for line in (INFO, *lines):
        log.write(line)
    return log


def test_finalists_are_close_distinct_programs_and_the_confirmed_winner():
    board = board_of(trial("old", 2.0), confirmation(1, old=2.0), trial("a", 1.0, 2, "p"))
    for line in (trial("twin", 1.0, 2, "p"), trial("b", 1.1, 2), trial("far", 1.5, 2)):
        board.tell(line)
    assert [each.id for each in board.finalists] == ["a", "b", "old"]
    assert not board.is_confirmed


@given(st.integers(1, 20))
def test_lucky_times_never_keep_the_incumbent_from_the_final(count):
    lucky = MeasureResult(costs=(2.0,), seconds=0.5, interval=(0.2, 4.0))
    others = [Trial(id=str(each), workload="k", config={}, result=lucky) for each in range(count)]
    board = board_of(trial("slow", 2.0), trial("best", 1.0), trial("close", 0.95), *others, size=10)
    finalists = [each.id for each in board.finalists]
    assert finalists[-1] == "best" and ("close" in finalists) == (count < 8) and "slow" not in finalists


def test_a_later_confirmation_stands_only_if_it_met_the_winner_or_is_faster():
    lines = [trial("a", 1.0), trial("b", 1.05), confirmation(1, a=1.0)]
    assert board_of(*lines, confirmation(2, b=5.0)).winner.trial.id == "a"
    assert board_of(*lines, confirmation(2, b=5.0, a=6.0)).winner.trial.id == "b"
    assert board_of(*lines, confirmation(2, b=0.5)).winner.trial.id == "b"


def test_a_clear_winner_that_came_after_the_confirmation_leads_unconfirmed(tmp_path):
    lines = [trial("a", 5.0), confirmation(1, a=5.0), trial("lucky", 4.9, 2)]
    assert board_of(*lines).winner.trial.id == "a"
    log = log_of(tmp_path / "log.jsonl", *lines, trial("b", 1.0, 3))
    assert (log.best().trial.id, log.best().confirmed) == ("b", False)
    assert log.summary().workloads[0].best_seconds == 1.0


def test_a_disqualified_winner_gives_way_everywhere(tmp_path):
    lines = [trial("a", 1.0), trial("b", 3.0), confirmation(1, a=1.0)]
    lines.append(Revision(workload="k", trial="a", result=WRONG))
    board = board_of(*lines)
    assert (board.winner.trial.id, board.incumbent.id, board.is_confirmed) == ("b", "b", False)
    log = log_of(tmp_path / "log.jsonl", *lines)
    assert (log.best().trial.id, log.confirmation("k"), log.summary().errors) == ("b", None, {0: 1, 5: 1})
    assert [(each.cause, each.example.id) for each in log.failures()] == [("mismatch", "a")]


def test_merging_keeps_the_faster_winner_in_either_order(tmp_path):
    fast = log_of(tmp_path / "a.jsonl", trial("a", 1.0), confirmation(1, a=1.0))
    slow = log_of(tmp_path / "b.jsonl", trial("b", 5.0, 2), confirmation(3, b=5.0))
    for logs in ([fast, slow], [slow, fast]):
        convert.merge(logs, tmp_path / "merged.jsonl", force=True)
        best = Log(tmp_path / "merged.jsonl").best()
        assert (best.trial.id, best.confirmed) == ("a", True)


def test_the_version_2_sample_opens():
    log = Log(ROOT / "tests/python/samples/log-v2.jsonl", strict=True)
    assert log.best().trial.id == "b"
    assert [each.result.error_no for each in log.trials()] == [MeasureErrorNo.WRONG_ANSWER, 0]


@given(
    st.lists(st.floats(1, 9), min_size=1, max_size=20), st.integers(1, 5), st.randoms(use_true_random=False)
)
def test_a_small_board_ranks_as_a_large_one_does(times, size, rng: random.Random):
    trials = [trial(str(index), seconds) for index, seconds in enumerate(times)]
    chosen = rng.sample(trials, min(2, len(trials)))
    lines = [*trials, confirmation(1, **{each.id: each.result.seconds for each in chosen})]
    small = board_of(*lines, size=size)
    for each in trials:
        if each.id in small.missing:
            small.restore(each)
    assert small.ranking(size) == board_of(*lines).ranking(size)
