"""A suite's results as plain text and as CSV."""

import csv
import io
from collections.abc import Callable
from typing import Any

from tunefarm.records.convert import csv_cell
from tunefarm.records.naming import time_text
from tunefarm.report.tables import config_text, counted, table
from tunefarm.studies.gate import Gate, Regression
from tunefarm.studies.suite import CaseResult, SuiteResult
from tunefarm.support.text import printable


def bytes_text(count: float) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= scale:
            return f"{count / scale:.4g} {unit}"
    return f"{count:.0f} B"


_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "seconds": ("latency", time_text),
    "speedup": ("speed-up", "{:.2f}x".format),
    "relative_error": ("error", "{:.2g}".format),
    "peak_memory_bytes": ("memory", bytes_text),
    "gflops": ("GFLOP/s", "{:.3g}".format),
    "gigabytes_per_second": ("GB/s", "{:.3g}".format),
    "compile_seconds": ("compile", time_text),
    "instructions": ("instructions", "{:,.0f}".format),
}
_METER_TEXT = {"time": time_text, "memory": bytes_text, "instructions": _COLUMNS["instructions"][1]}


def suite_text(found: SuiteResult) -> str:
    shown = [key for key in _COLUMNS if any(getattr(case, key) is not None for case in found.cases)]
    rows = [
        ["-" if (value := getattr(case, key)) is None else _COLUMNS[key][1](value) for key in shown]
        + [case.status.replace("_", " "), case.case]
        for case in found.cases
    ]
    parts = [table([*(_COLUMNS[key][0] for key in shown), "status", "case"], rows, numeric=len(shown))]
    failures = [
        f"{case.case} failed ({counted(case.attempts, 'attempt')}): {case.message}"
        for case in found.cases
        if case.status != "ok"
    ]
    failures += [
        f"{case.case} has a caveat: {case.message}"
        for case in found.cases
        if case.status == "ok" and case.message
    ]
    parts += ["\n".join(failures), _gate_text(found.gate) if found.gate else ""]
    return "\n\n".join(filter(None, parts))


def _gate_text(gate: Gate) -> str:
    lines = [f"Gate {'passed' if gate.passed else 'FAILED'} against run {gate.run}."]
    lines += [f"  regressed  {each.case}: {_regression_text(each)}" for each in gate.regressions]
    lines += [f"  added      {case}" for case in gate.added]
    return "\n".join([*lines, *(f"  missing    {case}" for case in gate.missing)])


def _regression_text(regression: Regression) -> str:
    if regression.before is None or regression.after is None:
        return "it used to succeed"
    spelt, change = _METER_TEXT[regression.meter], regression.ratio and f" ({regression.ratio - 1:+.1%})"
    return f"{regression.meter} from {spelt(regression.before)} to {spelt(regression.after)}{change or ''}"


def suite_csv(found: SuiteResult) -> str:
    fields = [name for name in CaseResult.__struct_fields__ if name not in ("interval", "output")]
    text = io.StringIO()
    csv.writer(text).writerows(
        [fields, *([_cell(getattr(case, name)) for name in fields] for case in found.cases)]
    )
    return text.getvalue()


def _cell(value: Any) -> Any:
    value = config_text(value) if isinstance(value, dict) else value
    return csv_cell(printable(value)) if isinstance(value, str) else value
