"""`tunefarm tune`"""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from tunefarm.cli.options import FlagsOf, JsonOption, Keywords, emit_json, say, warn
from tunefarm.cli.placement import Placement, open_builder
from tunefarm.runner.base import Runner
from tunefarm.search.options import ModelOptions, SearchOptions
from tunefarm.search.results import TuneResult
from tunefarm.support.errors import InputError, SetupError, TunefarmError
from tunefarm.support.options import CrossCompiler, Flag, parse_size_lists, parse_sizes
from tunefarm.support.text import identifier


def tune(
    workload: Annotated[
        str,
        typer.Argument(help="A workload file, a T1 problem, a model (.onnx, .pt2) or a built-in (matmul)."),
    ],
    *,
    size: Annotated[
        list[str] | None,
        Flag("Set a size; may be repeated. n=33,70 tunes both, and n=1..512 every one.", "NAME=VALUE"),
    ] = None,
    options: Annotated[Keywords, FlagsOf(ModelOptions, without=("sizes",))],
    timing: Annotated[Keywords, FlagsOf(Runner)],
    placement: Placement,
    build_workers: Annotated[int | None, Flag("Builds at a time. Default: one a core.")] = None,
    cross_compiler: CrossCompiler = None,
    dask: Annotated[str | None, Flag("Build on this Dask cluster.", "ADDRESS")] = None,
    as_json: JsonOption = False,
) -> None:
    """Search for a workload's fastest configuration. The same command resumes an interrupted run."""
    from tunefarm.report.progress import ProgressDisplay

    # XGBoost imports scikit-learn wherever that is installed: seconds, for a part that we never use.
    sys.modules.setdefault("sklearn", None)  # type: ignore[arg-type]
    is_model = workload.lower().endswith((".onnx", ".pt2"))
    if not is_model:
        if flag := next((name for name in ("output", "force", "portable") if options.get(name)), None):
            raise InputError(
                f"--{flag} is for ONNX models and .pt2 files. For a kernel, run tunefarm export on the log."
            )
        if "example_inputs" in options:
            raise InputError("--inputs is for models. A workload file gives its own with inputs=.")
        options = {each.name: options[each.name] for each in fields(SearchOptions) if each.name in options}
    log = options.setdefault("log", Path(f"{Path(workload).stem}.jsonl"))
    try:
        with ExitStack() as stack:
            own: Keywords = {name: options.pop(name) for name in ("run_timeout", "cold") if name in options}
            kinds = placement.each_kind()
            runners = [stack.enter_context(each.open_runner({**options, **own}, **timing)) for each in kinds]
            options["runner"] = runners[0] if len(runners) == 1 else runners
            if cross_compiler or dask or build_workers is not None:
                builder = open_builder(options.get("build_timeout"), cross_compiler, dask, build_workers)
                options["builder"] = stack.enter_context(builder)
            options["progress"] = stack.enter_context(ProgressDisplay())
            summary, text, failure = (
                _model(workload, options | {"sizes": parse_sizes(size)})
                if is_model
                else _kernel(workload, parse_size_lists(size), options)
            )
    except KeyboardInterrupt:
        warn(f"Interrupted. Every finished trial is in {log}; the same command resumes.")
        raise typer.Exit(130) from None
    if as_json:
        emit_json(summary)
    else:
        say(text)
    if failure:
        raise TunefarmError(failure)


def _kernel(
    workload: str, sizes: dict[str, list[Any]], options: dict[str, Any]
) -> tuple[dict[str, Any], str, str]:
    from tunefarm.report.tuning import kinds_text, tuning_json, tuning_text
    from tunefarm.search import tuning

    results: list[TuneResult] = []
    texts, compromises = [], []
    for values in itertools.product(*sizes.values()):
        result = tuning.tune(workload, sizes=dict(zip(sizes, values, strict=True)), **options)
        results += result.results or [result]
        texts += (
            [*map(tuning_text, result.results), kinds_text(result)]
            if result.results
            else [tuning_text(result)]
        )
        compromises.append(result.compromise)
        if result.best and options["log"] not in options.setdefault("warm_start", []):
            options = options | {"warm_start": [*options["warm_start"], options["log"]]}
    nothing = f"No candidate succeeded. See why with: tunefarm log failures {options['log']}"
    failures = [each.diagnosis or ("" if each.best else nothing) for each in results]
    summaries = list(map(tuning_json, results))
    summary = summaries[0] if len(results) == 1 else {"results": summaries, "compromise": compromises[-1]}
    return summary, "\n\n".join(texts), next(filter(None, failures), "")


def _model(workload: str, options: dict[str, Any]) -> tuple[dict[str, Any], str, str]:
    """For several kinds of device, each has a library of its own, named after its key."""
    from tunefarm.models.tuning import tune_model
    from tunefarm.report.network import network_json, network_text

    if not isinstance(options["runner"], list):
        result = tune_model(workload, **options)
        return network_json(result), network_text(result), ""

    def tuned(runner: Runner) -> tuple[dict[str, Any], str, str]:
        output = options.get("output") and options["output"].with_stem(
            f"{options['output'].stem}_{identifier(runner.key)}"
        )
        try:
            summary, text, _ = _model(workload, options | {"runner": runner, "output": output})
        except SetupError as error:
            return {"key": runner.key, "diagnosis": str(error)}, f"{runner.key}: {error}", str(error)
        return summary | {"key": runner.key}, f"{runner.key}: {text}", ""

    threads = ThreadPoolExecutor(len(options["runner"]))
    try:
        summaries, texts, failures = zip(*threads.map(tuned, options["runner"]), strict=True)
    finally:
        threads.shutdown(wait=False)  # After Ctrl-C, closing the runners ends them.
    return {"results": summaries}, "\n\n".join(texts), next(filter(None, failures), "")
