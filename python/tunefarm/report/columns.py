"""The report's cards that span workloads: the sizes of a range, and kinds of device side by side."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec

from tunefarm.records.dispatch import TYPICAL, Dispatch, dispatch_in, least_loss
from tunefarm.records.leaderboard import is_rankable
from tunefarm.records.lines import WorkloadInfo
from tunefarm.records.log import Best, Log
from tunefarm.records.naming import label, sizes_text, time_text
from tunefarm.report import plots
from tunefarm.report.markup import Markup, card, element, figure, note, numeral, table
from tunefarm.report.tables import config_text


def cards(log: Log, infos: Sequence[WorkloadInfo], ranked: Sequence[Best]) -> Iterator[Markup]:
    winners = {each.workload.key: each for each in reversed(ranked)}
    kinds: dict[str, list[Best]] = defaultdict(list)
    for best in (winners[info.key] for info in infos if info.key in winners and not info.is_part_of_range):
        if dispatch := dispatch_in(best.trial.recipe):
            yield _range(best.workload, dispatch)
        elif best.workload.device:
            kinds[label(best.workload)].append(best)
    for name, own in kinds.items():
        if len({each.workload.device for each in own}) == len(own) > 1:
            yield _kinds(log, name, own)


def _range(info: WorkloadInfo, dispatch: Dispatch) -> Markup:
    points = [(max(math.prod(each.sizes.values()), 1), each.seconds, each.kernel) for each in dispatch.times]
    chart = plots.by_size(" \N{MULTIPLICATION SIGN} ".join(info.ranges), points)
    kernels = [
        [
            numeral(str(number + 1)),
            dispatch.served_by(number),
            element("code", config_text({k: v for k, v in each.trial.config.items() if k != TYPICAL})),
        ]
        for number, each in enumerate(dispatch.kernels)
    ]
    times = [
        [
            sizes_text(each.sizes),
            numeral(time_text(each.seconds)),
            numeral(f"{each.seconds / each.best_seconds:.2f}"),
            numeral(str(each.kernel + 1)),
        ]
        for each in dispatch.times
    ]
    return card(
        f"Time against size: {label(info)}",
        note(f"Checked at {dispatch.checked_sizes:,} sizes, on {info.device}."),
        figure(chart, "Time against size, by the kernel that serves"),
        table(["Kernel", "Serves", "Knobs"], kernels),
        table(["Size", "Time", "Over the best there", "Kernel"], times),
        wide=True,
    )


def _kinds(log: Log, name: str, winners: Sequence[Best]) -> Markup:
    columns: dict[str, dict[bytes, float]] = {each.workload.key: {} for each in winners}
    for trial in log.trials(name):
        if trial.workload in columns and is_rankable(trial.result) and trial.result.seconds:
            columns[trial.workload][msgspec.json.encode(trial.config, order="sorted")] = trial.result.seconds
    found = least_loss(list(columns.values()))
    rows = [
        [
            str(each.workload.device),
            numeral(time_text(each.seconds)),
            numeral(f"{found[1][at]:.2f}") if found else "",
            element("code", config_text(each.trial.config, each.trial.name)),
        ]
        for at, each in enumerate(winners)
    ]
    text = "No configuration has a time on all of them."
    if found:
        knobs = config_text(msgspec.json.decode(found[0]))
        text = f"One for all, which loses least by its first timings: {knobs}"
    return card(
        f"Kinds of device: {name}",
        note(text),
        table(["Device", "Best", "One for all, over the best", "Winner"], rows),
        wide=True,
    )
