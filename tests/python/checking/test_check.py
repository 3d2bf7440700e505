"""Roles, tolerances and verdicts, with NumPy standing in for the kernel."""

import numpy as np
import pytest

from tunefarm.checking.check import Answer, numpy_dtype
from tunefarm.checking.layout import as_arguments
from tunefarm.checking.precision import in_blocks
from tunefarm.checking.problem import Checking, describe_arguments
from tunefarm.device.arena import Arena
from tunefarm.protocol.requests import Problem
from tunefarm.records.failures import CandidateFailure


def verdict(values, reference, kernel, **checking):
    arguments, blobs = describe_arguments(
        as_arguments(values, None), Checking(reference=reference, **checking)
    )
    arena = Arena.allocate(Problem(key="", arguments=arguments), blobs)
    arena.reset()
    kernel(*(buffer.array for buffer in arena.buffers.values()))
    try:
        arena.verify()
    except CandidateFailure as failure:
        return f"{failure.cause}: {failure}"
    return "right"


@pytest.mark.parametrize("shape", [(), (5,), (2, 3)])
@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "float32", "float64", "complex64", "int8", "uint64", "bool"]
)
def test_every_dtype_and_rank(dtype, shape):
    values = [np.ones(shape, numpy_dtype(dtype)), np.zeros(shape, numpy_dtype(dtype))]

    def judged(kernel):
        return verdict(values, lambda x, y: [x], kernel).split(":")[0]

    assert judged(lambda x, y: np.copyto(y, x)) == "right"
    assert judged(lambda x, y: None) == "unwritten_output"
    assert judged(lambda x, y: y.fill(0)) == "mismatch"
    assert judged(lambda x, y: (np.copyto(y, x), x.fill(0))) == "altered_input"


def test_the_message_has_the_first_bad_index_and_both_values():
    x = np.arange(6.0).reshape(2, 3)
    message = verdict([x, x.copy()], lambda x, y: [x], lambda x, y: np.copyto(y, np.where(x > 3, 9, x)))
    assert "Argument 1 is wrong at [1, 1]: got 9.0, expected 4.0" in message and "2 of 6" in message


def test_expected_infinities_and_nans_must_match():
    x = np.array([np.inf, np.nan, 1.0])
    assert verdict([x, x.copy()], lambda x, y: [x], lambda x, y: np.copyto(y, x)) == "right"
    assert "[0]" in verdict([x, x.copy()], lambda x, y: [x], lambda x, y: np.copyto(y, [1e300, np.nan, 1]))


@pytest.mark.parametrize(
    ("dtype", "k"), [("float32", 16), ("float32", 4096), ("float16", 64), ("float64", 4096)]
)
def test_a_reduction_may_round_but_not_drop_a_term(dtype, k):
    rng = np.random.default_rng(0)
    values = [rng.uniform(-1, 1, shape).astype(dtype) for shape in [(16, k), (k, 16), (16, 16)]]

    def judged(terms, **checking):
        def kernel(a, b, c):
            total = np.zeros(c.shape, np.promote_types(dtype, "float32"))
            for term in range(terms):
                total += np.outer(a[:, term], b[term])
            c[:] = total

        return verdict(values, lambda a, b, c: [a.astype("float64") @ b], kernel, **checking)

    assert judged(k) == "right"
    assert judged(k - 1).startswith("mismatch")
    assert judged(k - 1, atol=2.0) == "right"


@pytest.mark.parametrize("update", [lambda y: y + 1, lambda y: np.where(y > 0, y, 0)])
def test_working_in_place_is_noticed_even_if_it_swallows_nan(update):
    values = [np.array([-1.0, 2.0])]
    assert verdict(values, lambda y: [update(y)], lambda y: np.copyto(y, update(y))) == "right"
    assert verdict(values, lambda y: [update(y)], lambda y: y.fill(0)).startswith("mismatch")


def test_a_reference_that_returns_doubles_asks_for_the_inputs_precision():
    x = np.random.default_rng(0).random(99, "float32")

    def kernel(x, returned):
        returned[:] = np.exp(x)

    assert verdict([x], lambda x: np.exp(x.astype("float64")), kernel, may_return=True) == "right"


def test_arguments_can_lie_as_on_a_heap():
    arguments, blobs = describe_arguments(list(np.ones((3, 1024), "float32")), Checking())
    for as_on_heap, offsets in ((False, [0, 0, 0]), (True, [0, 128, 256])):
        arena = Arena.allocate(Problem(key="", arguments=arguments), blobs, as_on_heap)
        assert [each.address % 4096 for each in arena.buffers.values()] == offsets


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("step", "accepted"), [(1, False), (16, True), (64, True)])
def test_a_short_sum_may_not_be_rounded_to_16_bits_at_every_term(dtype, step, accepted):
    rng, dtype = np.random.default_rng(0), numpy_dtype(dtype)
    a, b = (rng.standard_normal((64, 64)).astype(dtype) for _ in range(2))
    checking = Checking(reference=lambda a, b: a.astype("float64") @ b.astype("float64"), may_return=True)
    arguments, blobs = describe_arguments([a, b], checking)
    total = np.zeros_like(a)
    for k in range(0, 64, step):
        part = a[:, k : k + step].astype("float32") @ b[k : k + step].astype("float32")
        total = (total + part).astype(dtype)
    assert Answer.of(arguments[-1], blobs).accepts(total) == accepted


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (129, 257)])
def test_work_in_blocks_equals_work_on_the_whole(shape):
    first, second = np.random.default_rng(0).random((2, *shape[::-1])).transpose(0, *range(len(shape), 0, -1))
    np.testing.assert_array_equal(in_blocks(np.greater, first, second), first > second, strict=True)
