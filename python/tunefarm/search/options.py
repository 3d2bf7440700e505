"""The options of a search, for a kernel or for a model."""

import os
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any

from tunefarm.builder.base import Builder
from tunefarm.runner.base import Runner
from tunefarm.search.results import Progress
from tunefarm.search.strategies import StrategyFactory
from tunefarm.session.journal import LogLike
from tunefarm.support.options import (
    BuildTimeout,
    Cold,
    Flag,
    Force,
    Limits,
    ObjectiveName,
    Portable,
    RunTimeout,
    Sizes,
    StoreFolder,
    Target,
    Threads,
    Trust,
    path_flag,
)

WarmStart = Annotated[
    Sequence[LogLike] | LogLike,
    Flag(
        "Learn from this log, of any device, size or tool; may be repeated.", "LOG", typed=list[Path] | None
    ),
]


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    trials: Annotated[
        int | None, Flag("Stop at this many, counting the log's. Default: 128, or fewer near the roofline.")
    ] = None
    time: Annotated[
        float | None,
        Flag("Stop searching after this long. For a model, the whole command ends by then.", "S"),
    ] = None
    plateau: Annotated[int | None, Flag("Stop after this many trials with no gain.")] = None
    sizes: Sizes = None
    target: Target = None
    threads: Threads = None
    log: Annotated[LogLike | None, path_flag("Resumed if it exists. Default: WORKLOAD.jsonl here.")] = None
    warm_start: WarmStart = ()
    store: StoreFolder = None
    strategy: Annotated[
        str | StrategyFactory,
        Flag("model (the default), random, grid, or metaschedule for only its schedules.", typed=str | None),
    ] = "model"
    seed: Annotated[int, Flag("The search's seed.")] = 0
    cold: Cold = False
    build_timeout: BuildTimeout = None
    run_timeout: RunTimeout = None
    builder: Builder | None = None
    runner: Runner | Sequence[Runner] | None = None
    progress: Callable[[Progress], None] | None = None
    retry_failed: Annotated[bool, Flag("First measure the log's failed trials again.")] = False
    trust: Trust = False
    objective: ObjectiveName = None
    limits: Limits = ()

    @property
    def runners(self) -> Sequence[Runner | None]:
        """One for each kind of device."""
        return (self.runner or [None]) if isinstance(self.runner, Sequence) else [self.runner]


@dataclass(frozen=True)
class ModelOptions(SearchOptions):
    example_inputs: Annotated[
        Any, Flag("For a model: check it on these arrays too.", "FILE.npz", "inputs", Path | None)
    ] = None
    _: KW_ONLY
    output: Annotated[
        str | os.PathLike[str] | None, path_flag("For a model: write the compiled library here.", "FILE.so")
    ] = None
    force: Force = False
    portable: Portable = False
