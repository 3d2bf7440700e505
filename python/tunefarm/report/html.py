"""The report: one HTML file with no script and nothing to fetch."""

import contextlib
import math
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import msgspec

from tunefarm._version import __version__
from tunefarm.records import naming
from tunefarm.records.code import has_code, knobs_of
from tunefarm.records.leaderboard import is_rankable, reading_of
from tunefarm.records.lines import Confirmation, Trial, WorkloadInfo
from tunefarm.records.log import Log
from tunefarm.records.naming import Target, time_text
from tunefarm.records.output import refuse_overwriting
from tunefarm.records.pareto import pareto_front
from tunefarm.records.queries import Best, Summary, group_failures
from tunefarm.records.roofline import bound_of
from tunefarm.report import analysis, columns, plots
from tunefarm.report.markup import Markup, bar, card, element, figure, note, numeral, table
from tunefarm.report.tables import (
    bound_text,
    config_text,
    counted,
    failure_text,
    interval_text,
    metric_text,
    summary_counts,
)
from tunefarm.search.evaluation import held_out_scores, pairwise_accuracy
from tunefarm.support.files import whole_file

MAX_DETAILED_WORKLOADS = 6
_TOP = 10
_KNOB_PANELS = 9
_FEWEST_TO_ANALYSE = 10
_TITLE = "<title>tunefarm report: "
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    """content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">"""
    '<link rel="icon" href="data:,">'
)


class WrittenReport(msgspec.Struct, frozen=True, kw_only=True):
    output: str
    records: int
    workloads: int
    detailed: list[str]  # Keys of the workloads that have charts.


def write_report(
    log: Log,
    output: str | Path,
    *,
    workload: str | None = None,
    target: Target | None = None,
    force: bool = False,
) -> WrittenReport:
    """Reports on the workloads that match, the largest in detail. An earlier report is replaced."""
    output = Path(output)
    refuse_overwriting(output, [log.path], force or _is_report(output))
    log.check_choice(workload, target)
    summary = log.summary()
    known = {info.key: info for info in log.workloads()}
    infos = {each.key: known.get(each.key) or naming.unknown_workload(each.key) for each in summary.workloads}
    chosen = [each for each in summary.workloads if naming.matches(infos[each.key], workload, target)]
    chosen.sort(key=lambda each: -each.records)
    trials: dict[str, list[Trial]] = {
        each.key: []
        for each in chosen[:MAX_DETAILED_WORKLOADS]
        if each.records and not infos[each.key].is_whole_range
    }
    for line in log.lines():
        if isinstance(line, Trial) and line.workload in trials:
            trials[line.workload].append(msgspec.structs.replace(line, recipe={}))
    winners = log.winners(None, target, _TOP)
    winners += [best for key in trials if infos[key].ranges for best in log.top(_TOP, key)]

    sections = [
        _workload(
            infos[key], own, [best for best in winners if best.workload.key == key], log.confirmation(key)
        )
        for key, own in trials.items()
    ]
    name = "standard input" if str(log.path) == "-" else log.path.absolute().name
    shown = msgspec.structs.replace(summary, workloads=chosen)
    overview = _overview(shown, list(trials)) if len(chosen) != len(trials) or len(chosen) > 1 else None
    style = Markup(resources.files("tunefarm.report").joinpath("report.css").read_text())
    page = element(
        "html",
        element("head", _HEAD, element("title", f"tunefarm report: {name}"), element("style", style)),
        element(
            "body",
            _banner(name, summary),
            element(
                "main",
                overview,
                *columns.cards(log, [infos[each.key] for each in chosen], winners),
                *sections,
            ),
            element("footer", f"Written by tunefarm {__version__}"),
        ),
        lang="en",
    )
    with whole_file(output) as file:
        file.write(f"<!doctype html>\n{page}\n".encode())
    records = sum(each.records for each in chosen)
    return WrittenReport(output=str(output), records=records, workloads=len(chosen), detailed=list(trials))


def _is_report(path: Path) -> bool:
    head = b""
    with contextlib.suppress(OSError):
        if path.is_file():
            with open(path, "rb") as file:
                head = file.read(1024)
    return head.startswith(b"<!doctype html>") and _TITLE.encode() in head


def _banner(name: str, summary: Summary) -> Markup:
    facts = [f"{summary.format} log", *summary_counts(summary)]
    return element("header", element("h1", name), element("p", " \N{MIDDLE DOT} ".join(facts)))


def _overview(summary: Summary, detailed: list[str]) -> Markup:
    rows = []
    for each in summary.workloads:
        name = f"{each.name} {config_text(each.sizes)}".strip() + f" on {each.device}" * (
            len({own.device for own in summary.workloads}) > 1
        )
        rows.append(
            [
                element("a", name, href=f"#{each.key}") if each.key in detailed else name,
                element("code", each.target),
                numeral(f"{each.records:,}"),
                numeral(f"{each.failures:,}"),
                numeral("none" if each.best_seconds is None else time_text(each.best_seconds)),
            ]
        )
    more = any(each.records and each.key not in detailed for each in summary.workloads)
    return card(
        "Workloads",
        table(["Workload", "Target", "Records", "Failed", "Best"], rows),
        note(f"The {len(detailed)} largest are shown below. Choose another with --workload.")
        if more
        else None,
        wide=True,
    )


def _workload(
    info: WorkloadInfo, trials: list[Trial], top: list[Best], confirmation: Confirmation | None
) -> Markup:
    times = [analysis.seconds_of(trial) for trial in trials]
    timed = [seconds for seconds in times if seconds is not None]
    cards = [_convergence(trials, times) if len(timed) > 1 else None, _time_spent(trials), _failures(trials)]
    if len(timed) > 1:
        cards += [_intervals(top), _prediction(trials, times)]
    cards += [_front(info, trials)]
    if top and timed and (bound := bound_of(info, top[0].seconds)) and bound.share:
        chart = figure(plots.roofline(bound, timed), "The trials beneath the device's peaks")
        cards.append(card("How much is left", note(f"{bound_text(bound)}."), chart))
    cards += [_top(top) if top else None, _knobs(trials, timed) if len(timed) >= _FEWEST_TO_ANALYSE else None]
    return element(
        "article",
        element("h2", naming.label(info)),
        element("p", element("code", naming.target_text(info.target)), class_="target"),
        _headline(info, trials, top[0] if top else None, confirmation),
        *(note(f"Caveat: {caveat}") for best in top[:1] for caveat in best.trial.result.caveats),
        element("div", *cards, class_="cards"),
        id=info.key,
    )


def _headline(
    info: WorkloadInfo, trials: list[Trial], best: Best | None, confirmation: Confirmation | None
) -> Markup:
    tiles = [("none", "no trial succeeded")]
    if best is not None:
        tiles = [(time_text(best.seconds), "best, confirmed" if best.confirmed else "best")]
        if best.seconds > 0 and confirmation and confirmation.baseline_seconds:
            speed_up = confirmation.baseline_seconds / best.seconds
            tiles.append((f"{speed_up:,.1f}\N{MULTIPLICATION SIGN}", "as fast as untuned"))
        if best.seconds > 0 and info.flops:
            tiles.append((f"{info.flops / best.seconds / 1e9:,.1f}", "GFLOP/s"))
    tiles += [(f"{len(trials):,}", "trials"), (f"{sum(not trial.result.ok for trial in trials):,}", "failed")]
    return element(
        "div",
        *(element("div", element("strong", value), meaning) for value, meaning in tiles),
        class_="tiles",
    )


def _convergence(trials: list[Trial], times: list[float | None]) -> Markup:
    fastest = min(filter(None, times))
    close = next(number for number, seconds in enumerate(times, 1) if seconds and seconds <= 1.05 * fastest)
    failed = [number for number, trial in enumerate(trials, 1) if not trial.result.ok]
    text = f"Within 5% of the fastest timing by trial {close:,} of {len(trials):,}."
    if cut := sum(trial.result.ok and trial.result.lower_bound for trial in trials):
        text += f" Not drawn: {counted(cut, 'slow candidate')} cut short."
    chart = figure(plots.convergence(times, failed), "Each trial's time, and the best so far")
    return card("Convergence", note(text), chart, wide=True)


def _time_spent(trials: list[Trial]) -> Markup:
    parts = analysis.time_spent(trials)
    total = sum(parts.values())
    if not 0 < total < math.inf:
        return card("Where the time went", note("This log does not record how long its trials took."))
    rows = [[name, numeral(time_text(seconds)), bar(seconds / total)] for name, seconds in parts.items()]
    remark = note(f"{time_text(total)} in all, summed over trials; parallel work counts in full.")
    return card("Where the time went", remark, table(["Activity", "Time", "Share"], rows))


def _failures(trials: list[Trial]) -> Markup:
    rows = []
    for group in group_failures(trials):
        result = group.example.result
        example = "\n".join(
            [
                config_text(group.example.config, group.example.name),
                result.error_msg[:2000],
                result.output[-2000:],
            ]
        )
        cause = element("details", element("summary", failure_text(group)), element("pre", example.strip()))
        rows.append([cause, numeral(f"{group.count:,}"), bar(group.count / len(trials), "failed")])
    if not rows:
        return card("Failures by cause", note("No trial failed."))
    remark = note("Open a cause to see its first example.")
    return card("Failures by cause", remark, table(["Cause", "Trials", "Share of all"], rows))


def _front(info: WorkloadInfo, trials: list[Trial]) -> Markup | None:
    if not (front := pareto_front(trials, info.objective)):
        return None
    names = list(front[0].metrics)
    readings = [reading_of(each.result).values for each in trials if is_rankable(each.result)]
    others = [(each[names[0]], each[names[1]]) for each in readings if each.keys() >= set(names)]
    chart = plots.front(names[:2], others, [tuple(each.metrics.values())[:2] for each in front])
    rows = [
        [
            *(numeral(metric_text(*metric)) for metric in each.metrics.items()),
            element("code", config_text(each.config)),
            "" if each.within_limits else "beyond a limit",
        ]
        for each in plots.thinned(front, 40)
    ]
    remark = note(
        f"The objective is {info.objective}. "
        "No other candidate matches one of these in all and beats it in one."
    )
    return card("Pareto front", remark, figure(chart, "The Pareto front"), table([*names, "Knobs", ""], rows))


def _spread(best: Best) -> tuple[float, float] | None:
    """The recorded interval or, in logs that have none, the range of the samples."""
    costs = best.trial.result.costs
    return best.interval or ((min(costs), max(costs)) if len(costs) > 1 else None)


def _intervals(top: Sequence[Best]) -> Markup:
    text = "Filled points were confirmed in paired rounds."
    if not any(best.confirmed for best in top):
        text = "First timings; none was confirmed in paired rounds."
    if any(_spread(best) and not best.interval for best in top):
        text += " With no recorded interval, a bar spans the samples."
    chart = plots.intervals([(best.seconds, _spread(best), best.confirmed) for best in top])
    return card("How close the leaders are", note(text), figure(chart, "The best times with intervals"))


def _top(top: Sequence[Best]) -> Markup:
    first = top[0].trial.config
    rows = []
    for rank, best in enumerate(top, 1):
        config = best.trial.config
        changed = {name: value for name, value in config.items() if rank == 1 or first.get(name) != value}
        changed |= {
            name: "(unset)" for name in knobs_of(first) if name not in config and not has_code(config)
        }
        status = "tied" if best.tied and rank > 1 else "confirmed" if best.confirmed else ""
        rows.append(
            [
                numeral(f"#{rank}"),
                numeral(time_text(best.seconds)),
                numeral(interval_text(_spread(best))) if _spread(best) else "",
                element("span", status, class_="badge") if status else "",
                element("code", config_text(changed, best.trial.name) or "(the same knobs)"),
            ]
        )
    header = ["Rank", "Time", "Interval", "Status", "Knobs (after the first, those that differ from it)"]
    return card("Top candidates", table(header, rows), wide=True)


def _prediction(trials: list[Trial], times: list[float | None]) -> Markup:
    title, source = "Predicted against measured", "Scores that the model gave before measuring."
    scores = [trial.predicted for trial in trials]
    if all(score is None for score in scores) and len(list(filter(None, times))) >= _FEWEST_TO_ANALYSE:
        source = "The log holds no predictions, so each trial was scored by a model that had not seen it."
        trials, times = list(plots.thinned(trials)), list(plots.thinned(times))
        scores = held_out_scores(trials)
    pairs = [(s, seconds) for s, seconds in zip(scores, times, strict=True) if s is not None and seconds]
    if len(pairs) < 2:
        return card(title, note("Too few trials have both a prediction and a time."))
    scored, measured = zip(*plots.thinned(pairs), strict=True)
    accuracy = pairwise_accuracy(scored, measured)
    if accuracy is not None:
        source += f" {accuracy:.0%} of pairs are in the right order; chance gives 50%."
    return card(title, note(source), figure(plots.prediction(scored, measured), title))


def _knobs(trials: list[Trial], timed: list[float]) -> Markup:
    effects = analysis.knob_effects(trials)
    if not effects:
        return card("Effect of each knob", note("No knob varies among the timed trials."), wide=True)
    limits = (min(timed), max(timed))
    panels = [
        element(
            "figure",
            element("figcaption", element("code", effect.name), f" {effect.explained:.0%}"),
            figure(plots.knob(effect, limits), f"Time by the value of {effect.name}"),
        )
        for effect in effects[:_KNOB_PANELS]
    ]
    rest = [[element("code", effect.name), bar(effect.explained)] for effect in effects[_KNOB_PANELS:]]
    others = element(
        "details", element("summary", counted(len(rest), "weaker knob")), table(["Knob", "Explains"], rest)
    )
    remark = note(
        "Bars are medians. The percentage is the share of the variance in log time that the knob explains "
        "alone. The search chose these trials, so knobs that moved together share the credit."
    )
    panel_grid = element("div", *panels, class_="panels")
    return card("Effect of each knob", remark, panel_grid, others if rest else None, wide=True)
