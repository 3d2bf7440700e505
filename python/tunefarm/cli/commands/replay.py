"""`tunefarm replay`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tunefarm.cli.options import FlagsOf, JsonOption, Keywords, emit_json, say
from tunefarm.search import replay as replaying


def replay(
    path: Annotated[Path, typer.Argument(help="A log in any known format.")],
    *,
    options: Annotated[Keywords, FlagsOf(replaying.replay)],
    as_json: JsonOption = False,
) -> None:
    """Run a search strategy against a log in place of hardware, beside random search."""
    from tunefarm.report.tuning import replay_json, replay_text

    # XGBoost imports scikit-learn wherever that is installed: seconds, for a part that we never use.
    sys.modules.setdefault("sklearn", None)  # type: ignore[arg-type]
    result = replaying.replay(path, **options)
    if as_json:
        emit_json(replay_json(result))
    else:
        say(replay_text(result, options.get("strategy", "model")))
