import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunefarm.metaschedule.scale import CHAMPION, contenders, settle


def test_only_close_rivals_contend():
    assert contenders({0: 2.0, 1: 1.05, 2: 1.0}, None) == [2, 1]
    assert contenders({0: 2.0, 1: 1.05, 2: 1.0}, 0.5) == []


def test_the_first_paired_rounds_set_the_scale():
    winner, times = settle({0: 1.0, 1: 1.1, 2: 5.0}, [(1, 2.0), (0, 2.2)], None)
    assert winner == 1
    assert times == pytest.approx({0: 2.2, 1: 2.0, 2: 10.0}, rel=0.01)


def test_a_winner_on_a_machine_that_has_slowed_still_outranks_the_champion():
    assert settle({0: 0.95}, [(0, 1.8), (CHAMPION, 2.0)], 1.0) == (0, {0: pytest.approx(0.9)})


def test_a_win_within_the_noise_takes_the_lead_but_does_not_drag_the_scale_down():
    winner, times = settle({0: 0.95, 1: 0.9}, [(0, 1.9), (1, 1.95), (CHAMPION, 2.0)], 1.0, champion_tied=True)
    assert winner == 0
    assert 0.998 < times[0] < 1.0 and times[0] < times[1]


def test_a_lucky_first_timing_does_not_outrank_the_champion():
    assert settle({0: 0.8}, [(CHAMPION, 0.5), (0, 0.6)], 1.0) == (CHAMPION, {0: pytest.approx(1.2)})


seconds = st.floats(0.5, 2.0)


@given(st.lists(seconds, min_size=1, max_size=12), st.none() | seconds, st.data())
def test_the_lowest_time_reported_is_always_the_winners(firsts, champion, data):
    first = dict(enumerate(firsts))
    field = contenders(first, champion)
    field += [CHAMPION] if champion and field else []
    met = data.draw(st.permutations(field))[: data.draw(st.integers(0, len(field)))]
    fresh = [(index, data.draw(seconds)) for index in met]
    winner, times = settle(first, fresh, champion, champion_tied=data.draw(st.booleans()))
    assert set(times) == set(first)
    assert winner == CHAMPION or winner in field
    everything = times | ({CHAMPION: champion} if champion else {})
    assert all(everything[winner] < time for index, time in everything.items() if index != winner)
