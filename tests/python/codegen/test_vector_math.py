"""Each vector function against a wider type, over every magnitude and the special values."""

import math

import numpy as np
import pytest

from codegen.loop_cases import te
from codegen.test_loop_nests import HOST, run
from tunefarm.codegen.spaces import match

MOST_UNITS_IN_THE_LAST_PLACE = 8
SPECIAL = {"sigmoid": lambda x: 1 / (1 + np.exp(-x)), "erf": np.vectorize(math.erf), "atan": np.arctan}
NARROW = ("exp", "log", "log2", "log10", "erf", "tanh", "sigmoid", "sinh", "cosh", "atan", "sin", "cos")
WIDE = ("exp", "log", "tanh", "sigmoid")


@pytest.mark.parametrize(
    ("name", "dtype"), [*((n, "float32") for n in NARROW), *((n, "float64") for n in WIDE)]
)
def test_error_and_special_values(name, dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    any_bits = np.frombuffer(rng.bytes(4000 * limits.bits // 8), dtype)
    usual = rng.standard_normal((4, 4000)) * [[0.1], [1], [10], [limits.maxexp / 2]]
    special = [0.0, -0.0, 1, np.inf, -np.inf, np.nan, limits.max, limits.min, limits.smallest_subnormal]
    x = te.placeholder((4000 * 5 + len(special),), dtype)
    space = match(te.create_prim_func([x, te.compute(x.shape, lambda i: getattr(te, name)(x[i]))]), HOST)
    with np.errstate(all="ignore"):
        values = np.concatenate([any_bits, usual.ravel(), special]).astype(dtype)
        got = run(space.build(space.first), HOST, [values, values])
        exact = (SPECIAL.get(name) or getattr(np, name))(values.astype(np.longdouble))
        rounded = exact.astype(dtype)
        # As in the plain formula, a sigmoid is 0 once its exponential overflows.
        floor = limits.smallest_normal if name == "sigmoid" else 0
        units = np.abs(got - exact) / np.maximum(np.spacing(np.abs(rounded)), floor)
    is_finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~is_finite], rounded[~is_finite])
    assert units[is_finite].max() <= MOST_UNITS_IN_THE_LAST_PLACE
