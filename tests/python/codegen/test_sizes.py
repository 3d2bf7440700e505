"""Symbolic sizes against plain integers, and in a PrimFunc."""

import itertools
import pickle
import random

import pytest

from tunefarm import InputError
from tunefarm.ir import sizes
from tunefarm.tvm_api import operators
from tunefarm.tvm_api.sizes import from_tir, ranged, shapes_of, sizes_of, specialised, to_tir

RANGES = {"a": range(7), "b": range(1, 6), "c": range(3, 12)}
SYMBOLS = {name: sizes.symbol(name, each[0], each[-1]) for name, each in RANGES.items()}


def formula(rng, depth):
    if not depth:
        return rng.choice([*RANGES, *RANGES, "1", "2", "4", "-3"])
    shape = rng.choice(["({} + {})", "({} - {})", "({} * {})", "min({}, {})", "max({}, {})", "//", "//", "%"])
    if "{" not in shape:
        divisor = rng.choice(["2", "4", "6", "b", "c", "(2 * b)", "(a + b)", "(b * c)", "(2 * c + 2)"])
        return f"({formula(rng, depth - 1)} {shape} {divisor})"
    return shape.format(formula(rng, depth - 1), formula(rng, rng.randrange(depth)))


def test_arithmetic_and_bounds_agree_with_integers():
    rng = random.Random(0)
    points = [dict(zip(RANGES, each, strict=True)) for each in itertools.product(*RANGES.values())]
    for _ in range(400):
        text = formula(rng, rng.randint(1, 4))
        size = eval(text, {"min": sizes.smaller, "max": sizes.larger}, SYMBOLS)
        for point in rng.sample(points, 20):
            value = eval(text, {}, point)
            assert sizes.value_at(size, point) == eval(str(size), {}, point) == value, (text, point)
            assert sizes.least(size) <= value <= sizes.most(size), (text, point)


def test_equal_sizes_have_one_form():
    a, b, c = SYMBOLS.values()
    assert (c - 1) // 2 + 1 == (c + 1) // 2 == -(-c // 2)
    assert ((c + 1) // 2 + 1) // 2 == (c + 3) // 4
    assert c * (a + b) * 64 // (a + b) == c * 64
    assert (b * c - 1) // c == b - 1
    assert pickle.loads(pickle.dumps(a * b)) == from_tir(to_tir(b * a, {}), SYMBOLS)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (operators.matmul, "n"),
        (operators.matmul, "m"),
        (operators.batch_matmul, "k"),
        (operators.dense_bias_relu, "batch"),
        (operators.softmax, "n"),
        (operators.conv2d, "size"),
        (operators.depthwise_conv2d, "channels"),
    ],
)
def test_built_ins_take_a_range(make, name):
    function = ranged(make, {name: sizes.symbol(name, 1, 40, 9)})
    assert sizes_of(function) == [sizes.Symbol(name, 1, 40, 9)]
    assert shapes_of(specialised(function, {name: 7})) == shapes_of(ranged(make, {name: 7}))
    with pytest.raises(InputError, match=name):
        specialised(function, {})


def test_a_size_that_no_shape_gives_is_a_parameter():
    n = sizes.symbol("half", 1, 9)
    assert shapes_of(ranged(operators.softmax, {"n": 2 * n}))[1:] == [(256, 2 * n), n]
