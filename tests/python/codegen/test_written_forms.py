"""Functions written by hand as loops either give the untuned answer, or are refused."""

import numpy as np
import pytest
from tvm.script import tirx as T

from codegen.loop_cases import te, topi
from codegen.test_loop_nests import HOST, run
from tunefarm.codegen.spaces import match


def rows():
    return T.Buffer((21, 37), "float32")


def column():
    return T.Buffer((21,), "float32")


@T.prim_func
def softmax_with_variables(x: rows(), y: rows()):
    for i in range(21):
        top = x[i, 0]
        for k in range(1, 37):
            if x[i, k] > top:
                top = x[i, k]
        total = T.float32(0)
        for k in range(37):
            power = T.exp(x[i, k] - top)
            y[i, k] = power
            total = total + power
        for k in range(37):
            y[i, k] = y[i, k] / total


@T.prim_func(s_tir=True)
def blocks_under_one_loop(x: rows(), y: rows()):
    squares = T.sblock_alloc_buffer((21,))
    for i in range(21):
        for k in range(37):
            with T.sblock("squares"):
                row, step = T.axis.remap("SR", [i, k])
                with T.init():
                    squares[row] = T.float32(0)
                term: T.let = x[row, step]
                squares[row] = squares[row] + term * term
        for j in range(37):
            with T.sblock("scaled"):
                row, place = T.axis.remap("SS", [i, j])
                y[row, place] = x[row, place] * T.rsqrt(squares[row])


@T.prim_func
def product_in_place(x: rows(), w: rows(), y: T.Buffer((21, 21), "float32")):
    for i, j in T.grid(21, 21):
        y[i, j] = T.float32(0)
    for i in range(21):
        for k, j in T.grid(37, 21):
            y[i, j] += x[i, k] * w[j, k]
        for j in range(21):
            y[i, j] = T.max(y[i, j], T.float32(0))


@T.prim_func
def reused_row(x: rows(), y: rows()):
    row = T.alloc_buffer((37,), "float32")
    for i in range(21):
        for j in range(37):
            row[j] = T.tanh(x[i, j])
        for j in range(37):
            if j < 20:
                y[i, j] = row[36 - j]
            else:
                y[i, j] = row[j]


@T.prim_func
def moving_average(x: rows(), y: rows()):
    for i in range(21):
        y[i, 0] = x[i, 0]
        for k in range(1, 37):
            y[i, k] = y[i, k - 1] * T.float32(0.75) + x[i, k] * x[i, k - 1]


@T.prim_func
def reads_a_partial_total(x: rows(), y: rows()):
    for i in range(21):
        total = T.float32(0)
        for k in range(37):
            total = total + x[i, k]
            y[i, k] = total


@T.prim_func
def reads_the_turn_before(x: column(), y: column()):
    before = T.float32(0)
    for i in range(21):
        y[i] = x[i] - before
        before = x[i]


@T.prim_func
def overwrites_what_it_reads(x: column(), y: column()):
    for i in range(21):
        y[i] = x[i]
    for i in range(21):
        y[i] = y[i] + y[20 - i]


@T.prim_func
def reads_another_turn(x: column(), y: column(), z: column()):
    for i in range(21):
        y[i] = x[i]
        z[i] = y[20 - i]


@T.prim_func
def resets_its_total(x: column(), y: T.Buffer((1,), "float32")):
    y[0] = T.float32(1)
    for i in range(21):
        y[0] = y[0] + x[i]
        y[0] = y[0] * x[i]


@T.prim_func
def keeps_the_last_turn(x: rows(), y: column()):
    for i, k in T.grid(21, 37):
        y[i] = x[i, k]


@T.prim_func
def writes_some(x: column(), y: column()):
    for i in range(21):
        if x[i] > 0:
            y[i] = x[i]


def assert_as_untuned(function, threads=1):
    target, rng = {**HOST, "num-cores": threads}, np.random.default_rng(0)
    arrays = [
        (rng.standard_normal(tuple(map(int, p.shape))) * 2).astype(str(p.dtype)) for p in function.params
    ]
    space = match(function, target)
    config = space.first | dict.fromkeys({"parallel"} & set(space.knobs), 1)
    expected = run(function, target, arrays)
    np.testing.assert_allclose(run(space.build(config), target, arrays), expected, rtol=2e-5, atol=2e-5)
    return space


@pytest.mark.parametrize(
    "function", [softmax_with_variables, blocks_under_one_loop, reused_row, moving_average]
)
def test_loops_are_understood(function):
    assert_as_untuned(function)


def test_a_product_written_in_place_is_a_contraction():
    assert "method" in assert_as_untuned(product_in_place).knobs


@pytest.mark.parametrize(
    "function",
    [
        *(reads_a_partial_total, reads_the_turn_before, overwrites_what_it_reads, reads_another_turn),
        *(resets_its_total, keeps_the_last_turn, writes_some),
    ],
)
def test_turns_that_depend_on_each_other_are_refused(function):
    assert match(function, HOST) is None


@pytest.mark.parametrize(
    ("shape", "axis", "exclusive", "dtype", "threads"),
    [
        ((5, 9, 37), 1, False, "float32", 1),
        ((3, 7, 301), 2, True, "int32", 2),
        ((61, 3, 50), 0, True, "float64", 3),
        ((7, 9, 2), 1, False, "float16", 1),
        ((4, 5, 6), None, False, "float32", 1),
    ],
)
def test_scans_between_other_stages(shape, axis, exclusive, dtype, threads):
    x = te.placeholder(shape, dtype)
    y = topi.abs(topi.cumsum(topi.negative(x), axis, exclusive=exclusive))
    assert_as_untuned(te.create_prim_func([x, y]), threads)
