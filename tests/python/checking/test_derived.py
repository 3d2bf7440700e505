"""Inputs for a function that comes with none."""

import numpy as np
import pytest

from tunefarm.checking.derived import DerivedInputs, Uses


def test_integer_weights_are_bell_shaped_and_other_integers_are_even():
    inputs = DerivedInputs([("int8", (10_000,))] * 2, Uses(opaque=False), None, weights=[1])
    other, weights = inputs(np.random.default_rng(0))
    assert (other.std(), weights.std()) == (pytest.approx(74, abs=2), pytest.approx(32, abs=2))
    assert abs(weights.mean()) < 2
