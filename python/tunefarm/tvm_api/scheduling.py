"""From a configuration to a TVM schedule, and from MetaSchedule's sketches to knobs."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunefarm.records.lines import WorkloadInfo
from tunefarm.records.results import Config
from tunefarm.support.errors import InputError, InvalidConfig
from tunefarm.support.mistakes import blamed_on_user
from tunefarm.support.tilings import tilings
from tunefarm.tvm_api.compiler import only_intrinsics_for, plain
from tunefarm.tvm_api.modules import ms, tvm
from tunefarm.tvm_api.targets import Target
from tunefarm.tvm_api.threads import binds_threads

# TVM prints the whole function before it says what is wrong, which would fill a record's message.
_IR_LISTING = re.compile(r"\s*The IR with diagnostic is:.*Error message: ", re.DOTALL)
_INLINE = -2  # SampleComputeLocation's first choice; -1 is the root, and loops count from 0.


@dataclass(frozen=True)
class _Knob:
    name: str
    position: int  # Of the sampling instruction in the sketch.
    values: list[Any]
    by_index: bool  # A categorical decision is an index into its values.


@dataclass(frozen=True)
class _Sketch:
    instructions: list[Any]
    knobs: list[_Knob]


def trace_json(schedule: Any) -> Any:
    """The trace as a MetaSchedule database stores it."""
    return plain(schedule.trace.as_json())


def stored_form(module: Any) -> tuple[str, str]:
    """A module's hash and text, as a MetaSchedule database stores them."""
    stored_hash, stored = plain(ms.database.Workload(module).as_json())
    return stored_hash, stored


def stored_module(info: WorkloadInfo) -> Any:
    """The unscheduled module that a log holds."""
    try:
        return ms.database.Workload.from_json(list(info.module or ())).mod
    except Exception as error:
        raise InputError(
            f"TVM {tvm.__version__} cannot load the program of {info.name!r}, which another release may "
            f"have saved ({str(error).strip()[:200]}). Tune that workload again."
        ) from None


def load_intrinsics(trace: Any, target: Target) -> None:
    """Registers the tensor intrinsics that a stored trace may name."""
    if any(instruction[0] == "Tensorize" for instruction in trace[0]):
        with only_intrinsics_for(target, tensor_cores=target["kind"] == "cuda"):
            pass  # They stay registered.


def replay(module: Any, trace: Any, target: Target) -> Any:
    """The schedule that a stored trace makes of `module`. Raises InvalidConfig."""
    schedule = tvm.s_tir.Schedule(module, seed=1, error_render_level="fast")
    try:
        load_intrinsics(trace, target)
        tvm.s_tir.schedule.Trace.apply_json_to_schedule(trace, schedule)
    except Exception as error:
        raise InvalidConfig(f"The recorded trace cannot be applied: {error}") from None
    return schedule


def store_features(context: Any, candidate: Any) -> NDArray[np.float32]:
    """TVM's per-store features, pooled to a fixed length: the busiest store's, then the others' sum."""
    rows = ms.feature_extractor.PerStoreFeature().extract_from(context, [candidate])[0].numpy()
    if not len(rows):
        return np.zeros(2 * rows.shape[1], np.float32)
    # The first 16 columns are logarithms of the counts of arithmetic operations.
    busiest = int(np.argmax(np.exp2(rows[:, :7]).sum(axis=1) + 1e-3 * np.exp2(rows[:, 7:16]).sum(axis=1)))
    return np.concatenate([rows[busiest], np.delete(rows, busiest, axis=0).sum(axis=0)]).astype(np.float32)


class Scheduler:
    """Schedules one function for one target."""

    def __init__(self, module: Any, target: Target, template: Callable[[Any, Config], object] | None) -> None:
        self.original, self.target, self._template = module, target, template
        self.is_automatic = template is None
        # With this attribute TVM would time a kernel that expects its weights in another layout.
        self.module = tvm.IRModule({"main": module["main"].without_attr("layout_free_buffers")})

    @cached_property
    def context(self) -> Any:
        generator: Any = None if self._template else "post-order-apply"
        dtypes = {str(parameter.dtype) for parameter in self.module["main"].params}
        on_gpu = self.target["kind"] == "cuda"
        tensor_cores = bool(generator) and on_gpu and bool(dtypes & {"float16", "int8"})
        if generator and on_gpu and not tensor_cores:
            generator = ms.space_generator.PostOrderApply(
                sch_rules="cuda", postprocs="cuda", mutator_probs="cuda"
            )
        target = tvm.target.Target(self.target)
        with only_intrinsics_for(self.target, tensor_cores):
            return ms.TuneContext(
                self.module, target=target, space_generator=generator, rand_state=1, num_threads=1
            )

    def knobs(self) -> list[dict[str, list[Any]]] | None:
        """For each sketch, the values of each of its knobs. A template has none of its own."""
        if self._template:
            return None
        if binds_threads(self.module):  # It is scheduled already.
            return []
        try:
            sketches = self._sketches
        except (RuntimeError, ValueError, TypeError):
            if self.target["kind"] != "llvm":  # Only a CPU can run the function with no schedule.
                raise
            sketches = []
        return [
            {"sketch": [number]} | {knob.name: knob.values for knob in sketch.knobs if len(knob.values) > 1}
            for number, sketch in enumerate(sketches)
        ]

    def apply(self, config: Config) -> Any:
        """The finished schedule. Raises InvalidConfig."""
        if self._template:
            schedule = tvm.s_tir.Schedule(self.module, seed=1)
            try:
                self._template(schedule, dict(config))
            except Exception as error:
                message = str(blamed_on_user(error, "The schedule failed", self._template))
                raise InvalidConfig(_IR_LISTING.sub(" ", message)) from None
            return schedule
        schedule = tvm.s_tir.Schedule(self.module, seed=1, error_render_level="fast")
        try:
            sketch = self._sketches[config["sketch"]]
            decisions = [[knob.position, _decision(knob, config)] for knob in sketch.knobs]
            tvm.s_tir.schedule.Trace.apply_json_to_schedule([sketch.instructions, decisions], schedule)
            schedule.enter_postproc()
            postprocs = self.context.space_generator.postprocs
            refusal = next((postproc for postproc in postprocs if not postproc.apply(schedule)), None)
        except Exception as error:
            raise InvalidConfig(f"The schedule cannot be applied: {type(error).__name__}: {error}") from None
        if refusal is not None:
            raise InvalidConfig(f"The schedule was refused by TVM's {type(refusal).__name__} check.")
        return schedule

    def features(self, schedule: Any) -> NDArray[np.float32]:
        return store_features(self.context, ms.MeasureCandidate(schedule, []))

    @cached_property
    def _sketches(self) -> list[_Sketch]:
        return [
            self._sketch(design.trace.simplified(True)) for design in self.context.generate_design_space()
        ]

    def _sketch(self, trace: Any) -> _Sketch:
        schedule = tvm.s_tir.Schedule(self.module, seed=1)
        knobs: list[_Knob] = []
        instructions = trace.as_json()[0]
        positions = iter([place for place, each in enumerate(instructions) if each[0].startswith("Sample")])

        def note(instruction: Any, inputs: Any, attributes: Any, decision: Any) -> Any:
            kind = str(instruction.kind.name)
            if kind.startswith("Sample"):
                position = next(positions)
                name, values = _choices(kind, schedule, inputs, plain(attributes), plain(decision))
                name = name or _use_of(instructions, position)
                repeats = sum(knob.name.split("#")[0] == name for knob in knobs)
                knobs.append(
                    _Knob(
                        f"{name}#{repeats + 1}" if repeats else name,
                        position,
                        values,
                        kind == "SampleCategorical",
                    )
                )
            return decision

        trace.apply_to_schedule(schedule, True, note)
        return _Sketch(instructions, knobs)


def _decision(knob: _Knob, config: Config) -> Any:
    value = config[knob.name] if len(knob.values) > 1 else knob.values[0]
    return knob.values.index(value) if knob.by_index else value


def _choices(
    kind: str, schedule: Any, inputs: Any, attributes: list[Any], decision: Any
) -> tuple[str, list[Any]]:
    """A sampling instruction's name, if its input suggests one, and its possible decisions."""
    if kind == "SampleCategorical":
        return "", list(attributes[0])
    subject = schedule.get(inputs[0])
    if kind == "SampleComputeLocation":
        consumers = schedule.get_consumers(inputs[0]) or [inputs[0]]
        # TVM moves a location that a schedule does not allow to the nearest one that it does.
        return f"at_{subject.name_hint}", list(
            range(_INLINE, max(len(schedule.get_loops(consumers[0])), decision + 1))
        )
    name = f"tile_{subject.loop_var.name}"
    if not isinstance(subject.extent, tvm.tirx.IntImm):
        return name, [decision]
    limit = attributes[1] if kind == "SamplePerfectTile" else -1
    return name, tilings(int(subject.extent), attributes[0], limit)


def _use_of(instructions: list[Any], position: int) -> str:
    """A name for a categorical choice, from the first instruction that uses it."""
    (variable,) = instructions[position][3]
    user = next((each for each in instructions[position + 1 :] if variable in each[1]), None)
    if user is not None and user[0] == "Annotate":
        return str(user[2][0]).rpartition(".")[2].removesuffix("_explicit")
    return str(user[0]).lower() if user else "choice"
