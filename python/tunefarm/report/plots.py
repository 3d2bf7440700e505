"""A report's charts, each as inline SVG. Users' text is never read as a formula or as markup."""

import contextlib
import io
import math
import statistics
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from tunefarm.records.naming import time_text
from tunefarm.records.roofline import Bound
from tunefarm.report.analysis import KnobEffect
from tunefarm.support.text import printable

MAX_POINTS = 2000
_ACCENT, _POINT, _FAILED, _INK, _RULE = "#1d5fd1", "#8fa9d3", "#cf3f35", "#475166", "#e4e8ef"
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tunefarm",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "text.color": _INK,
    "axes.labelcolor": _INK,
    "axes.edgecolor": _RULE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": _RULE,
    "xtick.color": _INK,
    "ytick.color": _INK,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
}
_T = TypeVar("_T")


def thinned(items: Sequence[_T], limit: int = MAX_POINTS) -> Sequence[_T]:
    """Evenly spaced items, so that a huge log still makes a small file."""
    return items[:: math.ceil(len(items) / limit) or 1]


def convergence(times: Sequence[float | None], failed: Sequence[int]) -> str:
    """`times` has one entry a trial, None where there is no time; `failed` holds trial numbers from 1."""
    timed = [(number, seconds) for number, seconds in enumerate(times, 1) if seconds is not None]
    steps = [timed[0]]
    for point in timed:
        if point[1] < steps[-1][1]:
            steps.append(point)
    with _chart(10.4, 3.0) as (axes, svg):
        numbers, shown = zip(*thinned(timed), strict=True)
        axes.scatter(numbers, shown, s=12, color=_POINT, linewidths=0, label="candidate")
        line = [*steps, (len(times), steps[-1][1])]
        axes.step(*zip(*line, strict=True), where="post", color=_ACCENT, linewidth=2, label="best so far")
        if marks := thinned(failed, 500):
            along_top = axes.get_xaxis_transform()
            axes.plot(marks, [0.98] * len(marks), "|", color=_FAILED, transform=along_top, label="failed")
        axes.margins(x=0.01, y=0.1)
        axes.set_xlabel("trial")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        _time_axis(axes)
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.99), ncols=3, borderpad=0)
    return svg.getvalue()


def intervals(rows: Sequence[tuple[float, tuple[float, float] | None, bool]]) -> str:
    """Each row is a time, its interval and whether it was confirmed."""
    with _chart(4.9, 2.7) as (axes, svg):
        for rank, (seconds, interval, confirmed) in enumerate(rows, 1):
            if interval:
                axes.plot(interval, [rank, rank], color=_POINT, linewidth=3, solid_capstyle="round")
            axes.plot(seconds, rank, "o", color=_ACCENT, markerfacecolor=_ACCENT if confirmed else "white")
        axes.set_yticks(range(1, len(rows) + 1), [f"#{rank}" for rank in range(1, len(rows) + 1)])
        axes.set_ylim(len(rows) + 0.6, 0.4)
        axes.grid(axis="y", visible=False)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: time_text(seconds)))
    return svg.getvalue()


def prediction(scores: Sequence[float], times: Sequence[float]) -> str:
    with _chart(4.9, 2.7) as (axes, svg):
        axes.scatter(scores, times, s=12, color=_ACCENT, alpha=0.5, linewidths=0)
        axes.set_xlabel("predicted score (higher means faster)")
        axes.set_ylabel("measured")
        _time_axis(axes)
    return svg.getvalue()


def front(
    names: Sequence[str], others: Sequence[tuple[float, ...]], best: Sequence[tuple[float, ...]]
) -> str:
    """Two metrics of every candidate, with those on the Pareto front marked."""
    with _chart(4.9, 2.7) as (axes, svg):
        for points, area, color in ((np.array(thinned(others)), 12, _POINT), (np.array(best), 24, _ACCENT)):
            axes.scatter(points[:, 0], points[:, 1], s=area, color=color, linewidths=0)
        for name, axis, scale, values in zip(
            names,
            (axes.xaxis, axes.yaxis),
            (axes.set_xscale, axes.set_yscale),
            zip(*others, strict=True),
            strict=True,
        ):
            if min(values) > 0 and max(values) > 30 * min(values):
                scale("log")
            axis.set_label_text(printable(name))
            axis.set_minor_locator(NullLocator())
            axis.set_major_formatter(
                FuncFormatter(
                    lambda value, _, name=name: time_text(value) if name == "seconds" else f"{value:.3g}"
                )
            )
    return svg.getvalue()


def by_size(name: str, points: Sequence[tuple[int, float, int]]) -> str:
    """Each point is a size, its time, and the number of the kernel that serves it."""
    with _chart(10.4, 3.0) as (axes, svg):
        axes.plot(
            [size for size, _, _ in points], [seconds for _, seconds, _ in points], color=_RULE, zorder=1
        )
        for kernel in sorted({number for _, _, number in points}):
            own = np.array([(size, seconds) for size, seconds, number in points if number == kernel])
            axes.scatter(own[:, 0], own[:, 1], s=30, linewidths=0, label=f"kernel {kernel + 1}")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: f"{size:,.0f}"))
        axes.set_xlabel(printable(name))
        _time_axis(axes)
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.99), ncols=6, borderpad=0)
    return svg.getvalue()


def roofline(bound: Bound, times: Sequence[float]) -> str:
    """The trials all do the same work on the same bytes, so they stand in one column."""
    intensity, peak = bound.flops / bound.bytes, bound.peak_flops_per_second / 1e9
    ridge = bound.peak_flops_per_second / bound.peak_bytes_per_second
    span = [min(intensity, ridge) / 8, ridge, max(intensity, ridge) * 8]
    rates = [bound.flops / seconds / 1e9 for seconds in thinned(times, 200)]
    best = (bound.share or 0) * bound.flops / bound.seconds / 1e9
    with _chart(4.9, 2.7) as (axes, svg):
        axes.loglog(span, [peak * span[0] / ridge, peak, peak], color=_INK, label="bound")
        axes.scatter([intensity] * len(rates), rates, s=12, color=_POINT, linewidths=0, label="candidate")
        axes.plot(intensity, best, "o", color=_ACCENT, label="best")
        axes.set(xlabel="operations per byte", ylabel="GFLOP/s")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(LogLocator(subs=(1, 3), numticks=12))
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axis.set_minor_locator(NullLocator())
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.99), ncols=3, borderpad=0)
    return svg.getvalue()


def knob(effect: KnobEffect, limits: tuple[float, float]) -> str:
    """Times by the knob's value, with each value's median. `limits` keeps the panels comparable."""
    jitter = np.random.default_rng(0)
    with _chart(3.3, 2.0) as (axes, svg):
        for position, (_, times) in enumerate(effect.levels):
            shown = thinned(times, 40)
            places = position + jitter.uniform(-0.25, 0.25, len(shown))
            axes.scatter(places, shown, s=8, color=_POINT, linewidths=0)
            axes.hlines(
                statistics.median(times), position - 0.35, position + 0.35, color=_ACCENT, linewidth=2
            )
        names = [_tick(name) for name, _ in effect.levels]
        slant: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
        crowded = max(map(len, names)) * len(names) > 34
        axes.set_xticks(range(len(names)), names, fontsize=8, **(slant if crowded else {}))
        axes.grid(axis="x", visible=False)
        axes.set_yscale("log")
        axes.set_ylim(limits[0] / 1.2, limits[1] * 1.2)
        _time_axis(axes)
    return svg.getvalue()


def _tick(text: str) -> str:
    text = printable(" ".join(text.split()))
    return text if len(text) <= 14 else f"{text[:4]}\N{HORIZONTAL ELLIPSIS}{text[-9:]}"


def _time_axis(axes: Axes) -> None:
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    decades = math.log10(high / low)
    if decades < 0.8:
        axes.yaxis.set_major_locator(MaxNLocator(5))
    else:
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 2.3 else (1,), numticks=8))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda seconds, _: time_text(seconds)))


@contextlib.contextmanager
def styled_figure(width: float, height: float, dpi: int | None = None) -> Iterator[Figure]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A browser draws SVG text with its own fonts.
        yield Figure(figsize=(width, height), dpi=dpi, layout="constrained")


@contextlib.contextmanager
def _chart(width: float, height: float) -> Iterator[tuple[Axes, io.StringIO]]:
    """Axes to draw on, and a buffer that holds the SVG once the block ends."""
    with styled_figure(width, height) as figure:
        svg, document = io.StringIO(), io.StringIO()
        yield figure.add_subplot(), svg
        figure.savefig(document, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    text = document.getvalue()
    svg.write(text[text.index("<svg") :])
