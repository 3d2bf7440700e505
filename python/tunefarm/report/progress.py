"""Tuning progress on standard error: a live line on a terminal, plain lines elsewhere."""

import sys
import time
from collections.abc import Callable
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tunefarm.records.naming import time_text
from tunefarm.search.results import Progress
from tunefarm.support.text import printable

PLAIN_INTERVAL_SECONDS = 5.0
LIVE_INTERVAL_SECONDS = 0.2


def progress_text(progress: Progress) -> str:
    parts = [f"{printable(progress.name)}: {progress.stage}"]
    if progress.statuses is not None:
        parts.append(f"{progress.trials}/{progress.total}" if progress.total else f"{progress.trials} trials")
        parts.append(", ".join(f"{count} {name.lower()}" for name, count in progress.statuses.items()))
    if progress.best_seconds:
        parts.append(f"best {time_text(progress.best_seconds)}")
    if progress.seconds_left is not None and progress.stage == "searching":
        parts.append(f"{progress.seconds_left:.0f} s left")
    return " | ".join(parts)


class ProgressDisplay:
    """It draws only when told something, since a refreshing thread would run beside the timing."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        console = Console(stderr=True)
        on_terminal = sys.stderr.isatty() and not console.is_dumb_terminal
        self._live = (
            Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
            if on_terminal
            else None
        )
        self._clock, self._shown_at, self._stage = clock, float("-inf"), ""

    def __call__(self, progress: Progress) -> None:
        interval = LIVE_INTERVAL_SECONDS if self._live else PLAIN_INTERVAL_SECONDS
        if progress.stage == self._stage and self._clock() - self._shown_at < interval:
            return
        self._shown_at, self._stage = self._clock(), progress.stage
        if self._live is None:
            print(progress_text(progress), file=sys.stderr, flush=True)
            return
        row = Table.grid(padding=(0, 1))
        bar = [ProgressBar(progress.total, progress.trials, width=16)] if progress.total else []
        row.add_row(*bar, Text(progress_text(progress)))
        self._live.update(row, refresh=True)

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()
