"""A comparison as plain text."""

from tunefarm.records.naming import time_text
from tunefarm.report.tables import config_text, table
from tunefarm.studies.compare import ComparedSide, Comparison

_VERDICTS = {
    "faster": "B is faster than A",
    "slower": "B is slower than A",
    "same": "B and A are the same, within {margin:.3g}%",
    "inconclusive": "Inconclusive; more --max-pairs or a quieter machine may decide",
}


def comparison_text(found: Comparison, functions: int = 15) -> str:
    low, high = found.interval
    verdict = _VERDICTS[found.verdict].format(margin=100 * found.margin)
    sides = [_side_row("A", found.a, found.b), _side_row("B", found.b, found.a)]
    parts = [
        table(["side", "time", "workload", "answer", "environment"], sides),
        f"{verdict}. B takes {found.ratio:.3f} times as long "
        f"(99% interval {low:.3f} to {high:.3f}, {len(found.pair_ratios)} pairs of processes).",
    ]
    for name, side in (("A", found.a), ("B", found.b)):
        parts += [f"Caveat for {name}: {caveat}" for caveat in side.caveats]
    if found.a.instructions is not None and found.b.instructions is not None:
        rows = [("total", found.a.instructions, found.b.instructions)]
        rows += [(each.function, each.a, each.b) for each in found.functions[:functions]]
        cells = [[f"{b - a:+,.0f}", f"{a:,.0f}", f"{b:,.0f}", name] for name, a, b in rows]
        parts.append(table(["B - A", "A", "B", "instructions per call"], cells, numeric=3))
        if len(found.functions) > functions:
            parts[-1] += f"\n{len(found.functions) - functions} more functions differ; --json has them all."
    return "\n\n".join(parts)


def _side_row(name: str, side: ComparedSide, other: ComparedSide) -> list[str]:
    differing = [
        f"{key} {version}" for key, version in side.packages.items() if other.packages.get(key) != version
    ]
    return [
        name,
        time_text(side.seconds),
        f"{side.workload} {config_text(side.knobs)}",
        "checked" if side.checked else "unchecked",
        ", ".join([f"Python {side.python_version}", *differing]) if side.python else "a stock server",
    ]
