"""MetaSchedule's JSON database, from any TVM release: a file of workloads and a file of records."""

import os
import re
from pathlib import Path
from typing import Any

import msgspec

from tunefarm.records.codec import BadRecord
from tunefarm.records.foreign.common import Record, add_knob, result_of, tensor_text, unused_name
from tunefarm.records.lines import WorkloadInfo, fingerprint
from tunefarm.records.results import Config
from tunefarm.support.errors import InputError

FORMAT = "metaschedule"
WORKLOAD_FILE = "database_workload.json"
RECORD_FILE = "database_tuning_record.json"
_WORKLOAD_START = re.compile(rb'\[\s*"')
_GET_BLOCK = ("GetBlock", "GetSBlock")

_Instruction = tuple[str, list[Any], list[Any], list[str]]
_Trace = tuple[list[_Instruction], list[tuple[int, Any]]]
_Stored = tuple[int, tuple[_Trace, list[float] | None, dict[str, Any] | None, list[list[Any]] | None]]


def starts_workload(data: bytes) -> bool:
    return bool(_WORKLOAD_START.match(data))


def sibling(path: Path, own: str, other: str) -> Path | None:
    """The database's other file, whose name has `other` in the place of `own`."""
    name = path.name.removesuffix(".gz").replace(own, other)
    found = [path.parent / (name + suffix) for suffix in ("", ".gz")] if own in path.name else []
    return next((each for each in found if os.path.isfile(each)), None)


def record_file_in(folder: Path) -> Path:
    try:
        found = sorted(path for path in folder.iterdir() if "tuning_record" in path.name)
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. Check the path.") from None
    usual = [path for path in found if path.name in (RECORD_FILE, RECORD_FILE + ".gz")]
    if not usual and len(found) != 1:
        raise InputError(
            f"{folder} is a folder without {RECORD_FILE}, so it is no MetaSchedule database. Name a log file."
        )
    return (usual or found)[0]


class Database:
    """Links records to workloads, which they name by position."""

    def __init__(self) -> None:
        self._modules: list[tuple[str, str] | None] = []
        self._infos: dict[tuple[int, str], WorkloadInfo] = {}
        self._has_records = False

    def add_workload(self, value: Any) -> None:
        """None holds the place of a damaged line."""
        module = None if value is None else msgspec.convert(value, tuple[str, str])
        if self._has_records:  # Another database has been joined on.
            self._modules, self._infos, self._has_records = [], {}, False
        self._modules.append(module)

    def has_workloads(self) -> bool:
        return any(self._modules)

    def read(self, value: list[Any]) -> Record:
        index, (trace, run_times, target, arguments) = msgspec.convert(value, _Stored)
        if index < 0:
            raise BadRecord(f"it refers to workload {index}")
        self._has_records = True
        module = self._modules[index] if index < len(self._modules) else None
        target = {"kind": "unknown"} | (target or {})
        # Without its module, a workload's arguments help to tell it from another database's.
        variant = fingerprint(target, None if module else arguments)
        if (index, variant) not in self._infos:
            tensors = msgspec.convert(
                [each[1:] for each in arguments or () if each[:1] == ["TENSOR"]], list[tuple[str, list[int]]]
            )
            self._infos[index, variant] = WorkloadInfo(
                key=fingerprint(FORMAT, module or index, variant),
                name=" ".join([_name(trace[0]) or f"workload{index}", *(tensor_text(*t) for t in tensors)]),
                kind="tir",
                target=target,
                arguments=tensors,
                module=module,
            )
        result = result_of(run_times or ())
        return Record(self._infos[index, variant], knobs_of(trace), result, {"trace": value[1][0]})


def _chosen(instructions: list[_Instruction]) -> list[_Instruction]:
    """The instructions that the search chose, without those that post-processing added."""
    names = [instruction[0] for instruction in instructions]
    return instructions[: names.index("EnterPostproc")] if "EnterPostproc" in names else instructions


def _name(instructions: list[_Instruction]) -> str:
    blocks = (attributes[0] for name, _, attributes, _ in _chosen(instructions) if name in _GET_BLOCK)
    return "+".join(list(dict.fromkeys(str(block) for block in blocks if block != "root"))[:4])


def knobs_of(trace: _Trace) -> Config:
    """Each decision under the name of the block it concerns and of what it is used for."""
    instructions, decisions = trace
    subjects: dict[str, str] = {}  # The block that each variable belongs to.
    loops: dict[str, int] = {}
    uses: dict[str, str] = {}
    for name, inputs, attributes, outputs in instructions:
        variables = [each for each in inputs if isinstance(each, str)]
        subject = subjects.get(variables[0], "") if variables else ""
        use = str(attributes[0]).removeprefix("meta_schedule.") if name == "Annotate" else name.lower()
        for variable in variables[1:]:
            uses.setdefault(variable, f"{subject}.{use}")
        if name in _GET_BLOCK:
            subject = str(attributes[0])
        elif name in ("CacheRead", "CacheWrite"):
            subject += f".{attributes[-1]}{attributes[0]}"
        elif name == "GetLoops":
            loops.update((loop, position) for position, loop in enumerate(outputs))
        subjects.update(dict.fromkeys(outputs, subject))

    config: Config = {"sketch": fingerprint(_chosen(instructions))[:8]}
    for position, decision in decisions:
        name, inputs, attributes, outputs = instructions[position]
        subject = subjects[outputs[0]]
        if name == "SampleCategorical":
            knob, decision = uses.get(outputs[0], "choice"), attributes[0][decision]
        elif name == "SampleComputeLocation":
            knob = f"{subject}.compute_at"
        else:
            knob = f"{subject}.tile{loops.get(inputs[0], '')}"
        add_knob(config, unused_name(config, knob.lstrip(".")), decision)
    return config
