"""`tunefarm tune`"""

import itertools
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from tunefarm.cli.options import JsonOption, emit_json, parse_size_lists, parse_sizes, say, warn
from tunefarm.cli.placement import KeyOption, TlsOption, TrackerOption, open_builder, open_runner
from tunefarm.support.errors import InputError, TunefarmError, require_positive


def _option(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar)


def tune(
    workload: Annotated[
        str, typer.Argument(help="A workload file, a model (.onnx or .pt2), or a built-in such as matmul.")
    ],
    trials: Annotated[
        int | None, _option("Stop at this many, counting the log's. Default: 128, but none for a model.")
    ] = None,
    time: Annotated[
        float | None,
        _option("Stop searching after this long. For a model, the whole command ends by then.", "S"),
    ] = None,
    plateau: Annotated[int | None, _option("Stop after this many trials with no gain.")] = None,
    size: Annotated[
        list[str] | None, _option("Set a size; may be repeated. n=33,70 tunes both.", "NAME=VALUE")
    ] = None,
    target: Annotated[
        str | None, _option('Such as "llvm -mcpu=skylake", or JSON. Default: this CPU.')
    ] = None,
    threads: Annotated[int | None, _option("The kernel's threads. Default: 1.")] = None,
    log: Annotated[Path | None, _option("Resumed if it exists. Default: WORKLOAD.jsonl here.")] = None,
    warm_start: Annotated[
        list[Path] | None, _option("Learn from this log of other sizes first.", "LOG")
    ] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="First measure the log's failed trials again.")
    ] = False,
    strategy: Annotated[
        str, _option("model, random, grid, or metaschedule for only its schedules.")
    ] = "model",
    seed: Annotated[int, _option("The search's seed.")] = 0,
    cold: Annotated[bool, typer.Option("--cold", help="Evict the caches before every call.")] = False,
    build_timeout: Annotated[float | None, _option("Default: 30, or less for a straggler.", "S")] = None,
    run_timeout: Annotated[float | None, _option("Default: 10.", "S")] = None,
    number: Annotated[int | None, _option("Calls in a sample; switches adaptive timing off.")] = None,
    repeat: Annotated[int | None, _option("Samples; switches adaptive timing off.")] = None,
    min_repeat_ms: Annotated[float | None, _option("Shortest sample; switches adaptive timing off.")] = None,
    cutoff: Annotated[float | None, _option("Stop a call at this multiple of the incumbent's time.")] = None,
    memory_limit_mib: Annotated[int | None, _option("Limit on a running candidate's memory.")] = None,
    cores: Annotated[str | None, _option("Time on these local cores, such as 2-3.", "LIST")] = None,
    gpu: Annotated[int, _option("Time on this local GPU.")] = 0,
    tracker: TrackerOption = None,
    key: KeyOption = None,
    priority: Annotated[int, _option("On the farm; the larger goes first.")] = 1,
    tls: TlsOption = None,
    build_workers: Annotated[int | None, _option("Builds at a time. Default: one a core.")] = None,
    cross_compiler: Annotated[str | None, _option("The C compiler for another architecture.")] = None,
    dask: Annotated[str | None, _option("Build on this Dask cluster.", "ADDRESS")] = None,
    output: Annotated[Path | None, _option("For a model: write the compiled library here.")] = None,
    inputs: Annotated[Path | None, _option("For a model: check it on these arrays too.", "FILE.npz")] = None,
    as_json: JsonOption = False,
) -> None:
    """Search for a workload's fastest configuration. The same command resumes an interrupted run."""
    from tunefarm.report.progress import ProgressDisplay

    require_positive(**{"--run-timeout": run_timeout, "--build-timeout": build_timeout})
    # XGBoost imports scikit-learn wherever that is installed: seconds, for a part that we never use.
    sys.modules.setdefault("sklearn", None)  # type: ignore[arg-type]
    is_model = workload.lower().endswith((".onnx", ".pt2"))
    if output and not is_model:
        raise InputError(
            "--output is for ONNX models and .pt2 files. For a kernel, run tunefarm export on the log."
        )
    if inputs and not is_model:
        raise InputError("--inputs is for models. A workload file gives its own with inputs=.")
    log = log or Path(f"{Path(workload).stem}.jsonl")
    try:
        with ExitStack() as stack:
            runner = open_runner(
                tracker,
                key,
                tls,
                priority=priority,
                cores=cores,
                gpu=gpu,
                timeout=run_timeout,
                number=number,
                repeat=repeat,
                min_repeat_ms=min_repeat_ms,
                enable_cpu_cache_flush=cold,
                cutoff=cutoff,
                memory_limit_bytes=None if memory_limit_mib is None else memory_limit_mib << 20,
            )
            options: dict[str, Any] = {"runner": stack.enter_context(runner), "build_timeout": build_timeout}
            if cross_compiler or dask or build_workers is not None:
                options["builder"] = stack.enter_context(
                    open_builder(build_timeout, cross_compiler, dask, build_workers)
                )
            options |= {
                "trials": trials,
                "time": time,
                "plateau": plateau,
                "strategy": strategy,
                "seed": seed,
            }
            options |= {"target": target, "threads": threads}
            options |= {
                "log": log,
                "retry_failed": retry_failed,
                "warm_start": warm_start or [],
                "progress": stack.enter_context(ProgressDisplay()),
            }
            summary, text, failure = (
                _model(workload, output, options | {"sizes": parse_sizes(size), "example_inputs": inputs})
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
    from tunefarm.report.tuning import tuning_json, tuning_text
    from tunefarm.search import tuning

    results = []
    for values in itertools.product(*sizes.values()):
        results.append(tuning.tune(workload, sizes=dict(zip(sizes, values, strict=True)), **options))
        if results[-1].best and options["log"] not in options["warm_start"]:
            options = options | {"warm_start": [*options["warm_start"], options["log"]]}
    nothing = f"No candidate succeeded. See why with: tunefarm log failures {options['log']}"
    failures = [each.diagnosis or ("" if each.best else nothing) for each in results]
    summaries = list(map(tuning_json, results))
    summary = summaries[0] if len(results) == 1 else {"results": summaries}
    return summary, "\n\n".join(map(tuning_text, results)), next(filter(None, failures), "")


def _model(workload: str, output: Path | None, options: dict[str, Any]) -> tuple[dict[str, Any], str, str]:
    from tunefarm.models.tuning import tune_model
    from tunefarm.report.network import network_json, network_text

    result = tune_model(workload, output=output, **options)
    return network_json(result), network_text(result), ""
