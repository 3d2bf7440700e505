import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunefarm.metaschedule.scale import on_one_scale


def test_the_first_paired_rounds_set_the_scale():
    times = on_one_scale({"a": 1.0, "b": 1.1, "c": 5.0}, {"b": 2.0, "a": 2.2}, "b", None)
    assert times == pytest.approx({"a": 2.2, "b": 2.0, "c": 10.0}, rel=0.01)


def test_a_winner_on_a_machine_that_has_slowed_still_outranks_the_champion():
    assert on_one_scale({"a": 0.95}, {"a": 1.8, "old": 2.0}, "a", ("old", 1.0)) == {"a": pytest.approx(0.9)}


def test_a_win_within_the_noise_takes_the_lead_but_does_not_drag_the_scale_down():
    fresh = {"a": 1.9, "b": 1.95, "old": 2.0}
    times = on_one_scale({"a": 0.95, "b": 0.9}, fresh, "a", ("old", 1.0), champion_tied=True)
    assert 0.998 < times["a"] < 1.0 and times["a"] < times["b"]


def test_a_lucky_first_timing_does_not_outrank_the_champion():
    assert on_one_scale({"a": 0.8}, {"old": 0.5, "a": 0.6}, "old", ("old", 1.0)) == {"a": pytest.approx(1.2)}


seconds = st.floats(0.5, 2.0)


@given(st.dictionaries(st.sampled_from("abcdef"), seconds, min_size=1), st.none() | seconds, st.data())
def test_the_lowest_time_reported_is_always_the_winners(first, told, data):
    earlier = {"old": told} if told else {}
    names = st.sampled_from([*first, *earlier])
    fresh, winner = data.draw(st.dictionaries(names, seconds)), data.draw(names)
    champion, tied = next(iter(earlier.items()), None), data.draw(st.booleans())
    times = on_one_scale(first, fresh, winner, champion, champion_tied=tied)
    assert set(times) == set(first)
    everything = times | earlier
    assert all(everything[winner] < time for name, time in everything.items() if name != winner)
