import itertools
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunefarm import InputError, Space
from tunefarm.kernels.space import config_key
from tunefarm.support.tilings import tilings
from tunefarm.tvm_api.targets import buildable_target, machine_of

values = st.lists(st.integers(0, 20), min_size=1, max_size=10, unique=True)
knob_sets = st.dictionaries(st.sampled_from("abc"), values)


def admitted(config):
    return sum(config.values()) % 3 != 1


@given(knob_sets, st.integers())
def test_every_walk_gives_each_admitted_configuration_once(knobs, seed):
    space = Space(knobs, where=admitted)
    every = (dict(zip(knobs, chosen, strict=True)) for chosen in itertools.product(*knobs.values()))
    expected = list(filter(admitted, every))
    assert list(space) == expected
    assert sorted(map(config_key, space.sample(10**6, seed))) == sorted(map(config_key, expected))


@given(knob_sets, st.integers())
def test_moves_change_one_knob_and_stay_inside(knobs, seed):
    space = Space(knobs, where=admitted)
    for config in space.sample(3, seed):
        assert space.nearest(config) == config
        for moved in filter(None, [*space.neighbours(config), space.mutate(config, random.Random(seed))]):
            assert moved in space and sum(moved[name] != config[name] for name in knobs) == 1


def test_a_huge_space_is_never_enumerated():
    space = Space({f"k{n}": range(10**15) for n in range(8)}, where=lambda c: c["k0"] % 2 == 0)
    configs = space.sample(50, seed=1)
    assert space.size == 10**120 and len(set(map(config_key, configs))) == 50
    assert configs == space.sample(50, seed=1) and all(config in space for config in configs)
    assert {**configs[0], "k1": "text"} not in space
    assert space.nearest({"k1": 7.2}) == {**dict.fromkeys(space.knobs, 0), "k1": 7}
    assert space.neighbours({**configs[0], "k1": [2, 4]})


def test_values_read_as_they_will_from_a_log():
    assert Space({"a": np.array([1, 1, 2]), "b": [(2, 4)]}).knobs == {"a": [1, 2], "b": [[2, 4]]}


@pytest.mark.parametrize(
    "knobs",
    [[1], {"a": 4}, {"a": "xy"}, {"a": []}, {1: [1]}, {"a": [len]}, {"a": [np.inf]}, {"a": range(10**30)}],
)
def test_bad_knobs_are_refused(knobs):
    with pytest.raises(InputError):
        Space(knobs)


def test_a_mistake_in_where_has_its_line():
    with pytest.raises(InputError, match=r"test_space.py:\d+: where= failed.*KeyError.*spelling"):
        list(Space({"a": [1]}, where=lambda c: c["b"]))


@given(st.integers(1, 40))
def test_tilings_are_all_the_factorings(extent):
    every = itertools.product(range(1, extent + 1), repeat=3)
    assert tilings(extent, 3, 4) == [[a, b, c] for a, b, c in every if a * b * c == extent and c <= 4]


def test_targets_in_every_spelling():
    wanted = {"kind": "llvm", "mattr": ["+a", "+b"], "num-cores": 2}
    assert (
        buildable_target("llvm -mattr=+a,+b -num-cores=2")
        == buildable_target(str(wanted).replace("'", '"'))
        == wanted
    )
    assert machine_of({"kind": "cuda", "host": "llvm -mtriple=arm64-linux-gnu"}) == "aarch64"
    for wrong in ("", "{", "vulkan", "llvm -mcpu", "llvm '"):
        with pytest.raises(InputError):
            buildable_target(wrong)


def test_the_few_that_a_tight_restriction_admits_are_all_found():
    n = 65536
    space = Space({"a": range(1, n + 1), "b": range(1, n + 1)}, lambda c: n % (c["a"] * c["b"]) == 0)
    wanted = sorted((1 << i, 1 << j) for i in range(17) for j in range(17 - i))
    assert sorted((c["a"], c["b"]) for c in space.sample(1000, seed=0)) == wanted
    assert sorted((c["a"], c["b"]) for c in space) == wanted


def test_conditions_are_met_one_after_another():
    knobs = {name: range(1, 1001) for name in "abcdef"}
    space = Space(knobs, lambda c: c["a"] + c["b"] == 777 and c["c"] * c["d"] == 360 and c["e"] == c["f"] + 9)
    found = space.sample(20, seed=1)
    assert len({tuple(each.values()) for each in found}) == 20
    assert all(each in space for each in found)


def test_a_tile_from_another_size_is_rounded_down():
    space = Space({"tile": [[512 // inner, inner] for inner in (1, 2, 4, 8, 16)]})
    assert space.nearest({"tile": [64, 6]}) == {"tile": [128, 4]}


def test_a_refusal_names_the_misspelt_knob_or_the_restriction():
    space = Space({"TILE": [8, 16], "UNROLL": [1]}, lambda c: c["TILE"] > 8)
    assert "UNROLL" in space.refusal({"TILE": 16, "UNROL": 1})
    assert "where=" in space.refusal({"TILE": 8, "UNROLL": 1})
    assert space.refusal({"TILE": 64, "UNROLL": 1}) is None
