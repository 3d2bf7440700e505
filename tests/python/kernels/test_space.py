import itertools
import json
import math
import pickle
import random

import numpy as np
import pytest
from hypothesis import given, settings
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


atoms = st.sampled_from(["a", "b", "c", "d", "n", "0", "1", "2", "6", "2.5", "2**60"])
sums = st.recursive(
    atoms,
    lambda parts: (
        st.builds("({} {} {})".format, parts, st.sampled_from([*"+-***/%%", "//"]), parts)
        | st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), parts, parts)
    ),
    max_leaves=4,
)
relations = st.sampled_from(["==", "==", "!=", "<", "<=", ">", ">="])
conditions = st.recursive(
    st.builds("{} {} {}".format, sums, relations, sums)
    | st.builds("{} % ({} * {}) == 0".format, atoms, atoms, atoms)
    | st.builds("{} * {} * {} {} {}".format, atoms, atoms, atoms, relations, sums)
    | st.builds("{} < {} <= {}".format, sums, sums, sums)
    | st.builds("{} not in ({}, {})".format, sums, sums, atoms),
    lambda parts: (
        st.builds("({} {} {})".format, parts, st.sampled_from(["and", "or", "and not"]), parts)
        | st.builds("({} if {} else {})".format, parts, parts, parts)
    ),
    max_leaves=3,
)
small = st.lists(st.integers(1, 12), min_size=1, max_size=4, unique=True)
awkward = st.lists(st.sampled_from([-3, 0, 1, 2, 0.5, 2**60 + 1]), min_size=1, max_size=4, unique=True)


@settings(max_examples=300)
@given(st.fixed_dictionaries(dict.fromkeys("abcd", small | awkward)), st.lists(conditions, max_size=3))
def test_solved_constraints_agree_with_brute_force(knobs, where):
    code = compile(" and ".join(f"({each})" for each in ["True", *where]), "", "eval")

    def holds(config):
        try:
            return eval(code, {"n": 12}, config)
        except ZeroDivisionError:
            return False

    every = (dict(zip(knobs, chosen, strict=True)) for chosen in itertools.product(*knobs.values()))
    expected = list(filter(holds, every))
    for space in (Space(knobs, where).for_sizes({"n": 12}), Space(knobs, holds)):
        assert (list(space), space.count) == (expected, len(expected))
        assert sorted(map(config_key, space.sample(10**6, 1))) == sorted(map(config_key, expected))
        for config in expected[:2]:
            assert all(each in expected and each != config for each in space.neighbours(config))


def test_text_and_lists_in_constraints():
    knobs = {"order": ["ij", "ji"], "tile": [(1, 4), (2, 2), (4, 1)]}
    space = Space(knobs, ["order == 'ij' or tile[0] > 2", "tile != (2, 2)"])
    assert [(c["order"], c["tile"][0]) for c in space] == [("ij", 1), ("ij", 4), ("ji", 4)]


def test_a_product_of_wide_knobs_is_counted_sampled_evenly_and_moved_in():
    space = Space(dict.fromkeys("abcd", range(1, 1025)), ["a * b * c * d == 1024"])
    assert space.count == math.comb(13, 3)
    # 66 of the 286 have a == 1, where choosing one knob after another would give one in 11.
    assert 0.17 < np.mean([space.sample(1, seed)[0]["a"] == 1 for seed in range(400)]) < 0.29
    middle = {"a": 4, "b": 8, "c": 8, "d": 4}
    moves = [*space.neighbours(middle), *(space.mutate(middle, random.Random(seed)) for seed in range(9))]
    assert len(moves) > 16 and all(each in space and each != middle for each in moves)
    assert space.nearest(middle | {"d": 5}) == middle


def test_groups_that_share_no_knob_are_counted_without_being_listed():
    names = [f"{kind}{number}" for kind in "xy" for number in range(12)]
    space = Space(dict.fromkeys(names, range(1, 65)), [f"x{number} % y{number} == 0" for number in range(12)])
    assert space.count == sum(64 // y for y in range(1, 65)) ** 12
    assert [(c["x11"], c["y11"]) for c in itertools.islice(space, 3)] == [(1, 1), (2, 1), (2, 2)]
    assert all(each in space for each in space.sample(20, 0))


def test_a_set_too_large_to_solve_is_still_sampled_and_says_that_it_has_no_count():
    space = Space({"a": range(1, 10**12), "b": range(1, 9)}, ["b % 4 == 0", "a % b == 0"])
    assert space.count is None and next(iter(space)) == {"a": 4, "b": 4}
    assert all(each in space for each in space.sample(20, 0))


def test_a_sparse_function_is_solved_by_what_it_reads():
    knobs = dict.fromkeys("abcdef", range(1, 65))
    space = Space(knobs, lambda c: c["f"] * c["e"] == 64 and c["a"] * c["b"] == 49 and c["c"] == c["d"] + 62)
    assert space.count == 7 * 3 * 2
    assert next(iter(space)) == {"a": 1, "b": 49, "c": 63, "d": 1, "e": 1, "f": 64}


@pytest.mark.parametrize("where", [lambda c: "2" in json.dumps(c), lambda c: (lambda a, b: a + b == 2)(**c)])
def test_a_function_may_treat_its_argument_as_any_dict(where):
    assert list(Space({"a": [0, 2], "b": [0]}, where)) == [{"a": 2, "b": 0}]


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("__import__('os').getpid()", "not allowed"),
        ("a.__class__", "not allowed"),
        ("a = 1", "cannot be read"),
        ("", "empty"),
        ("a % tile == 0", "Unknown knob or size 'tile'"),
        ("a < 'x'", "TypeError"),
        ("a < 9 ** 9 ** 9", "bits"),
        ("'x' * 10 ** 12", "not both numbers"),
        ("a in range(10 ** 12)", "1,000,000 values"),
        ("[[0 for j in range(999999)] for i in range(999999)]", "not allowed"),
        pytest.param("-" * 5000 + "a", "nested", id="deep"),
    ],
)
def test_bad_expressions_are_refused(text, hint):
    with pytest.raises(InputError, match=hint):
        list(Space({"a": [1]}, [text]))


def test_a_pickle_does_not_change_with_use():
    space = Space({"a": [1, 2]}, ["a > 1"])
    before = pickle.dumps(space)
    assert space.neighbours({"a": 1}) == list(space) and pickle.dumps(space) == before
    assert list(pickle.loads(before)) == [{"a": 2}]
