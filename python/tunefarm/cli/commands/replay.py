"""`tunefarm replay`"""

from pathlib import Path
from typing import Annotated

import typer

from tunefarm.cli.options import JsonOption, emit_json, say


def replay(
    path: Annotated[Path, typer.Argument(help="A log in any known format.")],
    strategy: Annotated[str, typer.Option(help="model, random or grid.")] = "model",
    workload: Annotated[str | None, typer.Option(help="A key or a name. Default: the largest.")] = None,
    target: Annotated[str | None, typer.Option(help="Only workloads for this target.")] = None,
    repeats: Annotated[int, typer.Option(help="How many seeds to average over.")] = 10,
    seed: Annotated[int, typer.Option(help="The first seed.")] = 0,
    trials: Annotated[
        int | None, typer.Option(help="Stop each repeat here. Default: on reaching the best.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Run a search strategy against a log in place of hardware, beside random search."""
    from tunefarm.report.tuning import replay_json, replay_text
    from tunefarm.search import replay as replaying

    result = replaying.replay(
        path, strategy=strategy, workload=workload, target=target, repeats=repeats, seed=seed, trials=trials
    )
    if as_json:
        emit_json(replay_json(result))
    else:
        say(replay_text(result, strategy))
