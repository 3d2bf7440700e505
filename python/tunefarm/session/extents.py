"""How an argument's shape or value follows from the sizes, found from the sizes at which it was made."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from tunefarm.records.dispatch import Point

_HIGHEST_DEGREE, _LARGEST_DIVISOR = 3, 256


def formula(points: Sequence[Point], values: Sequence[int]) -> int | str | None:
    """C that gives every one of `values`: a polynomial in whole numbers, perhaps divided by a constant."""
    if len(set(values)) == 1:
        return values[0]
    for degree in range(1, _HIGHEST_DEGREE + 1):
        terms = [
            each
            for count in range(degree, 0, -1)
            for each in itertools.combinations_with_replacement(points[0], count)
        ]
        rows = [[math.prod(point[name] for name in term) for term in terms] for point in points]
        matrix = np.array([[*row, 1] for row in rows], float)
        scales = np.abs(matrix).max(axis=0) + 1
        slopes = (np.linalg.lstsq(matrix / scales, np.array(values, float), rcond=None)[0] / scales)[:-1]
        for divisor in range(1, _LARGEST_DIVISOR + 1):
            factors = [round(slope * divisor) for slope in slopes]
            rests = [
                value * divisor - sum(map(int.__mul__, factors, row))
                for value, row in zip(values, rows, strict=True)
            ]
            if max(rests) - min(rests) < divisor:
                parts = [
                    " * ".join([str(factor)] * (factor != 1) + list(term))
                    for factor, term in zip(factors, terms, strict=True)
                    if factor
                ]
                text = " + ".join(parts + [str(max(rests))] * bool(max(rests))).replace("+ -", "- ")
                return text if divisor == 1 else f"floordiv({text}, {divisor})"
    return None
