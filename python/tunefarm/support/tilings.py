"""The ways to split a loop."""

from functools import cache


@cache
def tilings(extent: int, levels: int, max_innermost: int) -> list[list[int]]:
    """Every way to write `extent` as a product of `levels` factors. A limit of -1 is no limit."""
    if levels == 1:
        return [[extent]] if max_innermost < 0 or extent <= max_innermost else []
    small = [factor for factor in range(1, int(extent**0.5) + 1) if extent % factor == 0]
    divisors = sorted({*small, *(extent // factor for factor in small)})
    return [
        [outer, *rest] for outer in divisors for rest in tilings(extent // outer, levels - 1, max_innermost)
    ]
