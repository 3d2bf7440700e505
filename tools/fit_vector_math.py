"""Fits the coefficients in codegen/vector_math.py, and prints them with each fit's relative error."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]


def fit(
    name: str, function: Callable[[float], float], low: float, high: float, above: int, below: int = 0
) -> None:
    """P/Q of degrees `above` and `below`, with Q(0) = 1 and P(0) exact, by Lawson's reweighting."""
    x = (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(4000) + 0.5) / 4000)
    wanted, at_zero = np.array([function(each) for each in x]), function(1e-30)
    reach = max(abs(low), abs(high))
    powers = np.vander(x / reach, max(above, below) + 1, increasing=True)[:, 1:]
    system = np.hstack([powers[:, :above], -wanted[:, None] * powers[:, :below]])
    weights, denominator = np.ones_like(x), np.ones_like(x)
    for _ in range(300):
        scale = np.sqrt(weights) / (wanted * denominator)
        found = np.linalg.lstsq(system * scale[:, None], (wanted - at_zero) * scale, rcond=None)[0]
        denominator = 1 + powers[:, :below] @ found[above:]
        error = np.abs((at_zero + powers[:, :above] @ found[:above]) / denominator / wanted - 1)
        weights *= error / (weights * error).mean()

    def listed(first: float, rest: Values) -> str:
        unscaled = [first, *(rest / reach ** np.arange(1, len(rest) + 1))]
        return "(" + ", ".join(str(np.float32(each)) for each in unscaled) + ")"

    ratio = f", {listed(1, found[above:])}" if below else ""
    print(f"{name} = {listed(at_zero, found[:above])}{ratio}  # {error.max():.1e}")


def over_root(function: Callable[[float], float]) -> Callable[[float], float]:
    """An odd function f as g, where f(x) = x g(x * x)."""
    return lambda square: function(math.sqrt(square)) / math.sqrt(square)


if __name__ == "__main__":
    half = math.log(2) / 2
    fit("_EXP", math.exp, -half, half, 5)
    fit("_EXP2", math.exp2, -0.5, 0.5, 5)
    fit("_LOG", lambda f: math.log1p(f) / f, 0.5**0.5 - 1, 2**0.5 - 1, 8)
    fit("_ERF", over_root(math.erf), 0, 3.9**2, 5, 5)
    fit("_TANH", over_root(math.tanh), 0, 9.0**2, 4, 4)
    fit("_SIN", over_root(math.sin), 0, 1.6**2, 4)
    fit("_ATAN", over_root(math.atan), 0, 1, 8)
