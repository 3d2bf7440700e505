"""For a workload with no reference: its first configuration's outputs are the right answer."""

import contextlib
import itertools
import logging
import pickle
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from tunefarm.checking.arguments import Argument, Blobs
from tunefarm.checking.check import as_array, numpy_dtype
from tunefarm.checking.input_sets import PLAN, InputSets
from tunefarm.checking.layout import values_of
from tunefarm.checking.problem import Checking, describe_arguments
from tunefarm.checking.sweeps import Stop
from tunefarm.kernels.input_recipe import InputRecipe
from tunefarm.kernels.task import LOAD_TIMEOUT_SECONDS, Job, MeasureInput, Task
from tunefarm.records.failures import CandidateFailure
from tunefarm.records.lines import digest
from tunefarm.records.status import Cause
from tunefarm.session.examiner import Sets
from tunefarm.session.pipeline import Pipeline
from tunefarm.support.errors import InputError

_CONFIGURATIONS = 8  # Tried in turn, until one runs.
_MAKING_SECONDS = 2.0


def with_first_as_reference(task: Task, pipeline: Pipeline, seconds: float | None = None) -> Task:
    """`task` itself if it has answers, or if no configuration gives the same ones twice.

    `seconds` bounds the check of that.
    """
    command = task.problem.command  # Its check= or its metrics may want answers, even if none is compared.
    needs_none = command.expected if command else task.problem.has_answers or not task.has_outputs
    if needs_none or task.baseline is None:
        return task
    others = (each for each in task.space if each != task.baseline)
    for config in itertools.islice(itertools.chain([task.baseline], others), _CONFIGURATIONS):
        candidate = MeasureInput(task, config)
        if (build := pipeline.builder.submit(candidate.order).result()).error_no:
            continue
        with contextlib.suppress(CandidateFailure, InputError):
            if command:
                answered, sets = _with_outputs_of(task, candidate.job(build), pipeline), Sets()
                if not command.compared:
                    return answered
            else:
                answered, sets = _answered(task, _OnDevice(candidate.job(build), pipeline), pipeline)
            with pipeline.timing():
                failure = pipeline.examiner.check(
                    MeasureInput(answered, config).job(build), None, sets, seconds
                ).failure
            if failure is None:
                pipeline.examiner.sets_of(answered.problem, answered.blobs, sets)
                return answered
            if failure.cause in (
                Cause.MISMATCH,
                Cause.NOT_A_NUMBER,
                Cause.KEEPS_STATE,
                Cause.UNWRITTEN_OUTPUT,
            ):
                logging.getLogger("tunefarm").warning(
                    "Answers are not checked: there is no reference=, and %s does not repeat its own.",
                    task.info.name,
                )
                break
    return task


def _with_outputs_of(task: Task, job: Job, pipeline: Pipeline) -> Task:
    """For a whole program."""
    assert job.problem.command is not None
    with pipeline.timing() as runner:
        outputs = [data for _, _, data in runner.call(job).returned]
    command = msgspec.structs.replace(job.problem.command, expected=tuple(map(digest, outputs)))
    return replace(
        task,
        is_own_reference=not command.check,
        problem=msgspec.structs.replace(task.problem, command=command),
        blobs={**task.blobs, **dict(zip(command.expected, outputs, strict=True))},
    )


class _OnDevice:
    """A built configuration as a reference: it takes the arguments, and returns what the call leaves."""

    def __init__(self, job: Job, pipeline: Pipeline) -> None:
        self._job, self._pipeline = job, pipeline
        began = time.monotonic()
        with pipeline.timing() as runner:
            called = runner.call(job)
        self.call_seconds = time.monotonic() - began
        roles = [each.role for each in job.problem.arguments]
        are_listed = "input" in roles or "inout" in roles
        self.outputs = [
            at
            for at, role in enumerate(roles)
            if role in ("free", "inout") and (are_listed or at in called.changed)
        ]
        self.returns = bool(called.returned) and not self.outputs

    def __call__(self, *values: Any) -> list[Any]:
        job = self._job
        given = [
            numpy_dtype(own.dtype).type(value) if own.role == "scalar" else value
            for own, value in zip(job.problem.arguments, values, strict=True)
        ]
        arguments, blobs = describe_arguments(given, Checking())
        if [each.dtype for each in arguments] != [each.dtype for each in job.problem.arguments]:
            raise TypeError("It was built for other types.")
        problem = msgspec.structs.replace(job.problem, arguments=arguments)
        with self._pipeline.timing() as runner:
            called = runner.call(replace(job, problem=problem, blobs={**job.blobs, **blobs}))
        if self.returns:
            return [
                np.frombuffer(data, numpy_dtype(dtype)).reshape(shape)
                for dtype, shape, data in called.returned
            ]
        return [
            as_array(called.changed[at], arguments[at]) if at in called.changed else given[at]
            for at in self.outputs
        ]


def _answered(task: Task, reference: _OnDevice, pipeline: Pipeline) -> tuple[Task, Sets]:
    problem, values = task.problem, values_of(task.problem.arguments, task.blobs)
    if not (reference.outputs or reference.returns):
        return task, Sets()
    checking = Checking(
        outputs=None if reference.returns else reference.outputs,
        reference=reference,
        rtol=task.tolerances[0],
        atol=task.tolerances[1],
        may_return=reference.returns,
        # Compiled code cannot refuse an index that is out of range, as a reference in NumPy does.
        structural=[
            at
            for at, each in enumerate(values)
            if each.dtype.kind not in "fc" and "float" not in each.dtype.name
        ],
        private=any(part.private for each in problem.arguments for part in each.parts),
    )
    arguments, blobs = describe_arguments(values, checking)
    answered = replace(
        task,
        is_own_reference=True,
        problem=msgspec.structs.replace(problem, arguments=arguments),
        blobs={**task.blobs, **blobs},
    )
    sets = Sets()
    if problem.recipe is not None:
        recipe = task.blobs[problem.recipe]

        def draw(rng: np.random.Generator) -> Sequence[Any]:
            drawing = pipeline.examiner.pool.submit(
                task.spec.source.preload, _drawn, (recipe, rng), LOAD_TIMEOUT_SECONDS
            )
            return values_of(*drawing.result())

        maker, deadline = InputSets(draw, checking, arguments), time.monotonic() + _MAKING_SECONDS
        for position, step in enumerate(PLAN):
            # Nothing says where this reference leaves its domain, so no sweep can tell who is right.
            if not (isinstance(step, Stop) or sets.is_full or (position and time.monotonic() > deadline)):
                sets.add(maker.make(position))
    return answered, sets


def _drawn(recipe: bytes, rng: np.random.Generator) -> tuple[tuple[Argument, ...], Blobs]:
    loaded: InputRecipe = pickle.loads(recipe)
    return loaded.drawn(rng)
