"""The range analysis against plain integers, and the verifier and the printer."""

import random

import numpy as np
import pytest

from tunefarm.ir.dataflow import Program, Stage
from tunefarm.ir.expressions import Buffer, Const, Load, Op, Read, Var, as_index, binary, rewrite
from tunefarm.ir.interpreter import evaluate
from tunefarm.ir.printer import program_text, statements_text
from tunefarm.ir.ranges import bounds, simplify
from tunefarm.ir.sizes import symbol, value_at
from tunefarm.ir.statements import Body
from tunefarm.ir.verifier import InvalidIr, verify_program, verify_statements

N, M = symbol("n", 1, 6), symbol("m", 0, 4)
AXES = Var("i", N), Var("j", M + N), Var("k", 4)
EXTENTS = [2, 4, 8, N, 4 * N, M + N, (N + 1) // 2]


def random_index(rng, depth):
    if not depth:
        return rng.choice([*AXES, *AXES, as_index(rng.choice([-1, 3, M, N]))])
    op = rng.choice(
        [Op.ADD, Op.ADD, Op.ADD, Op.SUB, Op.MUL, Op.MUL, Op.FLOORDIV, Op.FLOORMOD, Op.MIN, Op.MAX]
    )
    other = (
        rng.choice(EXTENTS)
        if op in (Op.MUL, Op.FLOORDIV, Op.FLOORMOD)
        else random_index(rng, rng.randrange(depth))
    )
    return binary(op, random_index(rng, depth - 1), other)


def test_simplifying_keeps_values_and_bounds_hold_them():
    rng = random.Random(0)
    for _ in range(1500):
        index = random_index(rng, rng.randint(1, 5))
        sizes = {"n": rng.randint(1, 6), "m": rng.randint(0, 4)}
        grid = dict(zip(AXES, np.indices([value_at(axis.extent, sizes) for axis in AXES]), strict=True))
        rules = {Op.SIZE: lambda size, sizes=sizes: Const(value_at(size.detail, sizes))}
        values, simpler = (evaluate(rewrite(each, rules), grid) for each in (index, simplify(index)))
        low, high = bounds(index)
        assert np.all(values == simpler) and low <= values.min() and values.max() <= high, (index, sizes)


def test_a_reshape_of_symbolic_extents_leaves_no_division():
    i, j, k = AXES
    flat = (i * (M + N) + j) * 4 + k
    assert [simplify(each) for each in (flat // 4 // (M + N), flat // 4 % (M + N), flat % 4)] == [i, j, k]


def test_programs_are_printed_and_verified():
    x, y, i = Buffer("x", "float32", (N,)), Buffer("y", "float32", (N,)), AXES[0]
    stage = Stage((y,), (i,), (Load(x, [N - 1 - i]) * 2,))
    assert program_text(verify_program(Program((x, y), (stage,)))) == "y[i < n] = (x[(n - 1 - i)] * 2.0)"
    with pytest.raises(InvalidIr, match="read before"):
        verify_program(Program((y,), (stage,)))


def test_statements_are_printed_and_verified():
    body, x = Body(), Buffer("x", "float32", (8,))
    with body.loop(2, parallel=True) as i:
        body.store(x, i * 4, value := body.let(Read(x, i * 4, 4) + 1))
    lines = ["parallel for i in range(2):", "    t = (x[(i * 4) +: 4] + 1.0)", "    x[(i * 4) +: 4] = t"]
    assert statements_text(body.statements).splitlines() == lines
    verify_statements(body.statements, [x])
    body.store(x, 0, value)
    with pytest.raises(InvalidIr, match="where it has no value: t"):
        verify_statements(body.statements, [x])
