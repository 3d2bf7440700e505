"""How a search shares its trials between our own programs and MetaSchedule's."""

import pytest

from tunefarm import CostModel, MeasureResult, Space
from tunefarm.kernels.tir.generated import is_generated
from tunefarm.kernels.tir.space import ScheduleSpace
from tunefarm.search.rivals import TRIALS_TO_JUDGE_BY, model_search

FIRST = {"generator": 1, "a": 4, "b": 4}
SPACE = ScheduleSpace(
    [Space({"sketch": [0], "tile": range(200)})],
    Space({"generator": [1], "a": range(12), "b": range(12)}),
    FIRST,
)


def searched(rival_seconds, rounds, favourites=()):
    model, tried = CostModel(), []
    model.favourites = list(favourites)
    search = model_search(SPACE, model, 0)
    for _ in range(rounds):
        for config in search.ask(8):
            seconds = 1 + config["a"] / 100 if is_generated(config) else rival_seconds
            search.tell(config, MeasureResult(costs=(seconds,), seconds=seconds, all_cost=10.0))
            tried.append(config)
    return tried


def test_the_analytic_choice_comes_first_and_then_its_neighbours():
    first, *others = searched(1, rounds=1)
    assert first == FIRST
    assert all(sum(config[name] != FIRST[name] for name in FIRST) == 1 for config in others[:4])


def test_a_warm_start_keeps_the_analytic_choice_before_its_own_favourites():
    favourite = {"generator": 1, "a": 0, "b": 11}
    assert searched(1, rounds=1, favourites=[favourite])[:2] == [FIRST, favourite]


@pytest.mark.parametrize(("rival_seconds", "least", "most"), [(10, 1, TRIALS_TO_JUDGE_BY), (0.5, 30, 48)])
def test_rivals_get_trials_by_how_well_they_do(rival_seconds, least, most):
    assert least <= sum(not is_generated(config) for config in searched(rival_seconds, rounds=12)) <= most
