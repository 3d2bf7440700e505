"""A sweep as a picture: time, throughput and peak memory by size."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullLocator

from tunefarm.records.naming import time_text
from tunefarm.report.plots import _ACCENT, _FAILED, _INK, _POINT, styled_figure
from tunefarm.report.suite import bytes_text
from tunefarm.studies.scale import ScaleResult
from tunefarm.support.errors import InputError
from tunefarm.support.files import whole_file
from tunefarm.support.text import printable

FORMATS = ("png", "svg", "pdf")
_CHOSEN = "#16884a"


def plot_format(path: Path) -> str:
    if path.suffix[1:].lower() not in FORMATS:
        raise InputError(
            f"Cannot tell the format of the plot {path}. End its name in .{', .'.join(FORMATS)}."
        )
    return path.suffix[1:].lower()


def write_plot(found: ScaleResult, path: Path) -> None:
    def throughput(size: float) -> float | None:
        seconds = found.time.at(size)
        return size / seconds if seconds else None

    with styled_figure(11.5, 3.9, dpi=120) as figure:
        figure.suptitle(printable(found.workload)[:100], x=0.01, ha="left", fontsize=12)
        time, rate, memory = figure.subplots(1, 3, sharex=True)
        _panel(time, found, "Time", "seconds", found.time.at)
        _panel(rate, found, "Throughput, per second", "throughput", throughput)
        _panel(memory, found, "Peak memory", "peak_memory_bytes", found.memory.at)
        _level(time, found.latency_limit_seconds, "limit", _FAILED)
        _level(memory, found.memory_limit_bytes, "limit", _FAILED)
        _level(rate, found.throughput_ceiling, "predicted ceiling", _INK)
        _value_axis(time, 10, time_text)
        _value_axis(memory, 2, bytes_text, 1 << 20)
        rate.set_ylim(0, rate.get_ylim()[1] * 1.08)
        rate.yaxis.set_major_formatter(EngFormatter())
        entries: dict[str, Any] = {}
        for axes in (time, rate, memory):
            handles, labels = axes.get_legend_handles_labels()
            entries.update(zip(labels, handles, strict=True))
        figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=len(entries))
        with whole_file(path) as file:
            figure.savefig(file, format=plot_format(path))


def _panel(
    axes: Axes, found: ScaleResult, title: str, field: str, curve: Callable[[float], float | None]
) -> None:
    ran = [point for point in found.points if point.seconds]
    asked = [*found.predictions, *filter(None, [found.recommended])]
    later = [*found.rejected, *(each.measured for each in found.predictions if each.measured)]
    every = [point.size for point in (*found.points, *later)] + [each.size for each in asked]
    withheld = curve(ran[0].size) is None
    axes.set_title(title + " (prediction withheld)" * withheld, loc="left", fontsize=10)
    axes.set_xlabel(printable(found.parameter))
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(
        FuncFormatter(lambda size, _: f"{size:,.0f}" if size < 1e5 else f"{size:.1e}")
    )
    stretches = [
        (ran[0].size, ran[-1].size, "-", "fit"),
        (ran[-1].size, max(every) * 1.5, "--", "extrapolated"),
    ]
    stretches += [(min(every), ran[0].size, "--", "extrapolated")]
    for low, high, style, label in [] if withheld else stretches:
        sizes = np.geomspace(low, high, 60)
        axes.plot(sizes, [curve(size) or 0 for size in sizes], style, color=_POINT, linewidth=2, label=label)
    chosen = [found.recommended.measured] if found.recommended and found.recommended.measured else []
    marks: list[tuple[Any, str, dict[str, Any]]] = [
        (ran, "measured", {"marker": "o", "color": _ACCENT}),
        (later, "run after the fit", {"marker": "o", "color": _ACCENT, "markerfacecolor": "white"}),
        (chosen, "recommended", {"marker": "*", "color": _CHOSEN, "markersize": 13}),
    ]
    for points, label, look in marks:
        if shown := [(point.size, getattr(point, field)) for point in points if getattr(point, field)]:
            axes.plot(*zip(*shown, strict=True), linestyle="", label=label, **look)
    if failed := [point.size for point in (*found.points, *later) if not point.seconds]:
        axes.plot(
            failed,
            [0.96] * len(failed),
            "x",
            color=_FAILED,
            transform=axes.get_xaxis_transform(),
            label="failed",
        )


def _level(axes: Axes, value: float | None, label: str, color: str) -> None:
    if value:
        axes.axhline(value, color=color, linestyle=":", linewidth=1.5, label=label)


def _value_axis(axes: Axes, base: int, spelt: Callable[[float], str], unit: float = 1.0) -> None:
    """Logarithmic, unless the values are too close for that: then from zero, in round `unit`s."""
    low, high = axes.dataLim.intervaly
    if high > 8 * low > 0:
        axes.set_yscale("log", base=base)
        between = (1, 2, 5) if base == 10 and high < 300 * low else (1,)
        axes.yaxis.set_major_locator(LogLocator(base, subs=between))
        axes.yaxis.set_minor_locator(NullLocator())
    elif high > 0:
        axes.set_yticks([tick * unit for tick in MaxNLocator(6).tick_values(0, 1.05 * high / unit)])
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: spelt(value)))
