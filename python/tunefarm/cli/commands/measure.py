"""`tunefarm measure`"""

from pathlib import Path
from typing import Annotated

import typer

from tunefarm.cli.options import FlagsOf, JsonOption, Keywords, emit_json, say
from tunefarm.cli.placement import Placement
from tunefarm.session.session import Session
from tunefarm.support.errors import TunefarmError
from tunefarm.support.text import read_text

_QUICK_SECONDS = 0.05


def measure(
    workload: Annotated[str, typer.Argument(help="A workload file, or a built-in such as matmul.")],
    files: Annotated[list[Path], typer.Argument(help="Sources that stand in for the workload's kernel.")],
    *,
    keywords: Annotated[Keywords, FlagsOf(Session)],
    placement: Placement,
    as_json: JsonOption = False,
) -> None:
    """Check and race rival sources of one workload, and rank them."""
    from tunefarm.apply.remeasure import MAX_PAIRED
    from tunefarm.kernels.candidates import MAX_NAME_CHARACTERS, MAX_SOURCE_BYTES
    from tunefarm.report.rivals import rivals_text
    from tunefarm.service.answers import best_answer, trial_answer
    from tunefarm.support.text import printable

    for path in files:  # A misspelt name is told at once.
        read_text(path, MAX_SOURCE_BYTES)
    are_distinct = len({path.name for path in files}) == len(set(files))
    names = [printable(path.name if are_distinct else str(path))[-MAX_NAME_CHARACTERS:] for path in files]
    log = keywords.get("log")
    with placement.open_runner(keywords) as runner, Session(workload, runner=runner, **keywords) as session:
        futures = [session.submit(source=path, name=name) for path, name in zip(files, names, strict=True)]
        trials = [future.result() for future in futures]
        # Clear losers were only screened, and paired rounds give them intervals too.
        quick = [each.trial for each in session.ranking() if each.seconds < _QUICK_SECONDS]
        if len(quick) > 1 and not any(each.result.caveats for each in quick):
            session.confirm(quick[:MAX_PAIRED])
        best = best_answer(session)
        places = {place.trial.id: place for place in session.ranking()}
        answers = [  # The confirmation may have revised them.
            trial_answer(session.trials.get(trial.id, trial), name, places.get(trial.id))
            for trial, name in zip(trials, names, strict=True)
        ]
    if as_json:
        emit_json({"workload": session.info.name, "trials": answers, "best": best, "log": log})
    else:
        say(rivals_text(session.info, answers, best) + (f"\n\nLog: {log}" if log else ""))
    if all(each.error_no for each in answers):
        raise TunefarmError("No file succeeded.")
