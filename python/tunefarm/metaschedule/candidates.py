"""All that can be learnt of a runner's inputs: from TVM's running loop, our Builder's notes, or shapes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunefarm.device.cores import physical_cores, usable_cores
from tunefarm.kernels.tir import standalone
from tunefarm.kernels.tir.interface import Interface
from tunefarm.metaschedule.artifact import Note
from tunefarm.metaschedule.failed_builds import failure_behind
from tunefarm.records.foreign.metaschedule import knobs_of
from tunefarm.records.lines import WorkloadInfo, digest, fingerprint
from tunefarm.records.results import BuildResult, Config
from tunefarm.support.errors import InputError
from tunefarm.tvm_api.compiler import plain
from tunefarm.tvm_api.plug_ins import plain_target

TARGET_KINDS = {"cpu": "llvm", "llvm": "llvm", "cuda": "cuda"}


@dataclass(frozen=True)
class Candidate:
    position: int  # Among the runner's inputs.
    artifact: Path
    note: Note
    trace: Any = None


@dataclass
class Batch:
    """The candidates of one workload."""

    info: WorkloadInfo
    module: Any = None  # Unscheduled; known only inside TVM's loop.
    candidates: list[Candidate] = field(default_factory=list)
    failed_builds: list[tuple[Any, BuildResult]] = field(default_factory=list)  # Each with its trace.


def batches_of(inputs: Sequence[Any], tasks: Sequence[Any], cold: bool) -> list[Batch]:
    """`tasks` are the running loop's records, if there is one."""
    for each in inputs:
        if str(each.device_type) not in TARGET_KINDS:
            raise InputError(
                f"This Runner times CPU and CUDA kernels, not {each.device_type}. Use TVM's own runner there."
            )
    paths = [str(each.artifact_path) for each in inputs]
    for task in tasks:
        # Of the tasks that have been built, the one being sent to us has no futures yet.
        if task.builder_results is not None and task.runner_futures is None:
            built = [str(each.artifact_path) for each in task.builder_results if each.error_msg is None]
            if built == paths:
                return [_batch_of_task(task, cold)]
    batches: dict[str, Batch] = {}
    for position, (path, given) in enumerate(zip(map(Path, paths), inputs, strict=True)):
        note = Note.found_beside(path)
        if note is None or not note.interface.signature:
            note = _guessed_note(given)
        signature = note.interface.signature
        info = WorkloadInfo(
            key=fingerprint("metaschedule", note.interface.likeness, signature, note.target, cold),
            name="main",
            kind="tir",
            target=note.target,
            arguments=[(dtype, list(shape)) for dtype, shape in signature],
            cold=cold,
        )
        batches.setdefault(info.key, Batch(info)).candidates.append(Candidate(position, path, note))
    return list(batches.values())


def config_and_recipe(trace: Any, artifact: Path | None = None) -> tuple[Config, dict[str, Any]]:
    """How the log names a candidate: by its trace's decisions, or else by its machine code."""
    if trace is None:
        data = artifact.read_bytes() if artifact and artifact.is_file() else str(artifact).encode()
        return {"program": digest(data)}, {}
    stored = plain(trace.as_json())
    return knobs_of(stored), {"trace": stored}


def _batch_of_task(task: Any, cold: bool) -> Batch:
    context = task.ctx
    target = plain_target(context.target)
    batch = Batch(standalone.workload_info(context.mod, plain(context.task_name), target, cold), context.mod)
    for candidate, built in zip(task.measure_candidates, task.builder_results, strict=True):
        schedule = candidate.sch
        if built.error_msg is not None:
            batch.failed_builds.append((schedule.trace, failure_behind(plain(built.error_msg))))
            continue
        path = Path(str(built.artifact_path))
        note = Note.found_beside(path) or Note(
            target=target, interface=standalone.interface_of(schedule.mod, target)
        )
        batch.candidates.append(Candidate(len(batch.candidates), path, note, schedule.trace))
    return batch


def _guessed_note(given: Any) -> Note:
    signature = tuple((str(each.dtype), tuple(map(int, each.shape))) for each in given.args_info)
    target: dict[str, Any] = {"kind": TARGET_KINDS[str(given.device_type)]}
    if target["kind"] == "llvm":
        target["num-cores"] = len(physical_cores(usable_cores()))  # As TVM's own runner would take.
    return Note(target=target, interface=Interface(signature=signature))
