"""A range of sizes: from its sizes' Sessions to the few kernels that serve it, checked across it."""

import math
import statistics
import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from tunefarm.checking.arguments import Argument
from tunefarm.kernels.prepare import arguments_at, refusing_size
from tunefarm.kernels.ranges import Ranges
from tunefarm.kernels.space import Space
from tunefarm.kernels.task import LOAD_TIMEOUT_SECONDS, Job, MeasureInput, Task
from tunefarm.kernels.workload import fixed_to_one_size
from tunefarm.pool import TaskTimeout, WorkerDied
from tunefarm.records.dispatch import (
    Box,
    Dispatch,
    Kept,
    Point,
    Rule,
    SizeTime,
    dispatch_in,
    fewest_close,
    losses,
    partition,
)
from tunefarm.records.failures import CandidateFailure, withdrawn
from tunefarm.records.leaderboard import is_rankable
from tunefarm.records.lines import Trial, fingerprint, trial_id
from tunefarm.records.log import revision_for
from tunefarm.records.naming import sizes_text
from tunefarm.records.results import MeasureResult
from tunefarm.session.columns import Columns, Kernel
from tunefarm.session.examiner import Sets
from tunefarm.session.extents import formula
from tunefarm.session.first_reference import with_first_as_reference
from tunefarm.session.ledger import Ledger
from tunefarm.session.session import Session
from tunefarm.support.errors import InputError, TunefarmError

_FALLBACKS = 12  # Kernels that are tried for a part of the range, beyond those that were timed everywhere.
_LARGEST_TILE = 256
_SOLVED_POINTS = 5000  # At which the space must hold a kernel.
_FURTHER_POINTS, _FURTHER_SECONDS = 1024, 2.0  # For each part that hand-written code serves.


class NoKernel(Exception):
    """Some size of the range has no kernel that is right."""


class RangedSession:
    """`groups` hold the Sessions of sizes that one kernel must serve together, the searched one first."""

    def __init__(self, ranges: Ranges, groups: Sequence[Sequence[Session]]) -> None:
        self._ranges, self._groups = ranges, groups
        self._columns = Columns([each for group in groups for each in group])
        sessions = self._columns.sessions
        self._pipeline, largest = (
            sessions[0].pipeline,
            max(sessions, key=lambda each: math.prod(self._point(each).values())),
        )
        self._task = self._columns.task_of(largest)
        spelt = {
            name: f"{least}..{most}" + f" by {step}" * (step != 1)
            for name, (least, most, step) in ranges.limits.items()
        }
        self.info = msgspec.structs.replace(
            largest.info,
            key=fingerprint([each.info.key for each in sessions]),
            base=fingerprint([each.info.base for each in sessions]),
            sizes=largest.info.sizes | spelt,
            flops=None,
        )
        self._ledger = Ledger(self._pipeline.journal, self.info, resumes=True)
        self._seen = [(self._point(each), self._columns.task_of(each).problem.arguments) for each in sessions]
        self._tried: dict[tuple[Kernel, str], tuple[str, bool]] = {}
        self._require_size_reaches_kernel()

    def choose(self) -> Trial:
        """The range's one trial, which holds the choice. Raises NoKernel."""
        known = self._ledger.trials.get(identity := trial_id(self.info.key, {}))
        if known and (earlier := dispatch_in(known.recipe)) and earlier.grounds == self._grounds():
            return known
        try:
            result, recipe = self._chosen()
        except NoKernel as failure:
            if known:  # What it names is no longer to be handed out.
                self._ledger.revise(identity, withdrawn(str(failure)))
            raise
        trial = Trial(
            version=3,
            id=identity,
            workload=self.info.key,
            config={},
            result=result,
            run=self._ledger.run,
            recipe=recipe,
        )
        self._ledger.write(revision_for(trial) if known else trial)
        return trial

    def _chosen(self) -> tuple[MeasureResult, dict[str, Any]]:
        columns = self._columns
        columns.measure_everywhere(columns.leaders(group[0] for group in self._groups))
        kept = fewest_close(self._group_times())
        for session in columns.sessions:
            session.confirm(
                [
                    trial
                    for each in kept
                    if (trial := columns.trial(session, each)) and is_rankable(trial.result)
                ]
            )
        table = losses(self._group_times())
        labelled = [
            (
                list(map(self._point, group)),
                min(kept or table or [b""], key=lambda each: table.get(each, [0.0] * (at + 1))[at]),
            )
            for at, group in enumerate(self._groups)
        ]
        whole = {name: (least, most) for name, (least, most, _) in self._ranges.limits.items()}
        served = [
            (box, self._server_of(box, kernel)) for box, kernel in partition(whole, labelled, self._snap)
        ]
        kernels = list(dict.fromkeys(kernel for _, kernel in served))
        rules = _joined([Rule(box, kernels.index(kernel)) for box, kernel in served], self._ranges)
        times = []
        for session in columns.sessions:
            number = next(each.kernel for each in rules if each.holds(self._point(session)))
            column = columns.times(session)
            times.append(
                SizeTime(self._point(session), column[kernels[number]], number, min(column.values()))
            )
        homes = [
            self._sessions_in(next(box for box, own in served if own == kernel))[0] for kernel in kernels
        ]
        dispatch = Dispatch(
            kernels=list(map(self._kept, homes, kernels)),
            rules=rules,
            times=sorted(times, key=lambda each: (math.prod(each.sizes.values()), *each.sizes.values())),
            extents=self._extents(),
            checked_sizes=len({tuple(point.items()) for point, _ in self._seen}),
            grounds=self._grounds(),
        )
        results = [each.trial.result for each in dispatch.kernels]
        is_checked = all(
            any(ok for (own, _), (_, ok) in self._tried.items() if own == kernel) for kernel in kernels
        )
        # A limit holds for the range if it holds for every kernel.
        metrics = {
            name: [each.metrics.get(name, math.nan) for each in results] for name in results[0].metrics
        }
        metrics = {name: values for name, values in metrics.items() if all(map(math.isfinite, values))}
        result = MeasureResult(
            metrics={name: statistics.fmean(values) for name, values in metrics.items()},
            metric_intervals={name: (min(values), max(values)) for name, values in metrics.items()},
            seconds=statistics.geometric_mean(each.seconds for each in times),
            checked=is_checked and all(each.seal and not each.doubt for each in results),
            caveats=tuple(
                dict.fromkeys(text for each in results for text in (*each.caveats, each.doubt) if text)
            ),
            lenient=not self._task.problem.strict,
        )
        return result, {"dispatch": msgspec.to_builtins(dispatch)}

    def _point(self, session: Session) -> Point:
        return {name: session.info.sizes[name] for name in self._ranges.spans}

    def _grounds(self) -> str:
        states = [
            (
                each.info.basis,
                each.info.files,
                each.info.objective,
                [(one.id, one.result.ok) for one in each.trials.values()],
            )
            for each in self._columns.sessions
        ]
        return fingerprint([(*state[:3], sorted(state[3])) for state in states], self._task.problem.strict)

    def _group_times(self) -> list[dict[Kernel, float]]:
        """For each group, the kernels that are right at all its sizes, with their mean loss there."""
        tables = (losses(list(map(self._columns.times, group))) for group in self._groups)
        return [
            {each: statistics.fmean(row) for each, row in table.items() if math.isfinite(max(row))}
            for table in tables
        ]

    def _snap(self, name: str, value: float) -> tuple[int, int]:
        at = bisect_right(span := self._ranges.spans[name], value)
        return span[at - 1], span[at]

    def _sessions_in(self, box: Box) -> list[Session]:
        return [each for each in self._columns.sessions if Rule(box, 0).holds(self._point(each))]

    def _server_of(self, box: Box, first: Kernel) -> Kernel:
        """`first`, or else the fastest other kernel that is right throughout `box`."""
        sessions, complaints = self._sessions_in(box), []
        table = losses(list(map(self._columns.times, sessions)))
        others = sorted(table, key=lambda each: statistics.fmean(filter(math.isfinite, table[each])))[
            :_FALLBACKS
        ]
        for kernel in filter(None, dict.fromkeys([first, *others, self._columns.untuned(sessions[0])])):
            self._columns.measure_everywhere([kernel], sessions)
            if not (complaint := self._complaint(kernel, box, sessions)):
                return kernel
            complaints.append(complaint)
        raise NoKernel(f"No kernel is right throughout {Rule(box, 0)}. {''.join(complaints[:1])}".strip())

    def _complaint(self, kernel: Kernel, box: Box, sessions: Sequence[Session]) -> str:
        trials = [self._columns.trial(each, kernel) for each in sessions]
        for session, trial in zip(sessions, trials, strict=True):
            if trial is None:
                raise TunefarmError("The farm lost a measurement. Run the same command again.")
            result = (
                session.measuring.examined(trial) if session is sessions[0] and trial.result.ok else trial
            ).result
            if not result.ok or result.is_known_to_fail or kernel not in self._columns.times(session):
                reason = result.error_msg or "It has no time within the limits."
                return f"At {sizes_text(self._point(session))}: {reason}"
        part, config = self._ranges.within(box), self._columns.config_at(sessions[0], kernel)
        is_untuned = config == self._task.baseline and self.info.kind == "tir"
        points = [] if is_untuned else part.every(_SOLVED_POINTS)
        if point := self._in_worker(refusing_size, self._task.spec, config, points):
            return f"At {sizes_text(point)}, the space does not hold {config}."
        (job,) = (
            sessions[0].measuring.jobs([MeasureInput(self._columns.task_of(sessions[0]), config)]).values()
        )
        for point in self._points_to_check(part, job, config.values()):
            if (key := (kernel, sizes_text(point))) not in self._tried:
                self._tried[key] = self._checked_at(point, job, config)
            if complaint := self._tried[key][0]:
                return f"At {sizes_text(point)}: {complaint}"
        return ""

    def _points_to_check(self, part: Ranges, job: Job, knobs: Iterable[Any]) -> Iterator[Point]:
        """Hand-written code may go wrong at any size, so it meets as many more as there is time for."""
        tiles = [
            each
            for each in knobs
            if isinstance(each, int) and each <= _LARGEST_TILE and not job.program.generated
        ]
        yield from part.checked(max(tiles, default=1))
        deadline = time.monotonic() + _FURTHER_SECONDS
        for point in () if job.program.generated else part.every(_FURTHER_POINTS):
            if time.monotonic() > deadline:
                break
            yield point

    def _checked_at(self, point: Point, job: Job, config: dict[str, Any]) -> tuple[str, bool]:
        """What is wrong, if anything, and whether a wrong answer would have shown."""
        task = self._task_at(point)
        if not job.program.generated:  # An OpenCL program holds its launch sizes.
            build = self._pipeline.builder.submit((candidate := MeasureInput(task, config)).order).result()
            if build.error_no:
                return build.error_msg, False
            if self.info.kind == "c" and candidate.job(build).program != job.program:
                raise fixed_to_one_size("It is compiled anew for each size.", self._ranges.limits)
            job = candidate.job(build)
        job = replace(
            job, problem=task.problem, blobs={**task.blobs, job.program.blob: job.blobs[job.program.blob]}
        )
        with self._pipeline.timing() as runner:
            try:
                failure = self._pipeline.examiner.check(job, None, Sets(), 0.0).failure
                if not job.problem.has_answers:
                    runner.call(job)
            except CandidateFailure as found:
                failure = found.result()
        if failure and failure.farm_fault:
            raise TunefarmError(failure.error_msg)
        return failure.error_msg if failure else "", job.problem.checked

    def _task_at(self, point: Point) -> Task:
        task = self._task
        arguments, blobs = self._in_worker(arguments_at, task.spec, point)
        self._seen.append((point, arguments))
        task = replace(
            task,
            spec=msgspec.structs.replace(task.spec, sizes=task.spec.sizes | point, arguments=arguments),
            problem=msgspec.structs.replace(
                task.problem, arguments=arguments, recipe=None, basis=fingerprint(task.problem.basis, point)
            ),
            blobs=blobs,
            space=Space({name: [value] for name, value in (task.baseline or {}).items()}),
        )
        task = with_first_as_reference(task, self._pipeline, 0.0) if task.is_own_reference else task
        return replace(
            task, space=Space({})
        )  # Whether the space holds a kernel there has been asked already.

    def _in_worker(self, function: Any, *arguments: Any) -> Any:
        try:
            return self._pipeline.examiner.pool.submit(
                self._task.spec.source.preload, function, arguments, LOAD_TIMEOUT_SECONDS
            ).result()
        except (TaskTimeout, WorkerDied) as error:
            raise InputError(
                f"The workload's inputs or reference failed at a size of the range. {error}"
            ) from None

    def _kept(self, session: Session, kernel: Kernel) -> Kept:
        """With all that builds it, which the ledger does not hold."""
        trial = self._columns.trial(session, kernel)
        assert trial is not None
        build = self._pipeline.builder.submit(
            MeasureInput(self._columns.task_of(session), trial.config).order
        ).result()
        return Kept(session.info, msgspec.structs.replace(trial, recipe=build.recipe | trial.recipe))

    def _require_size_reaches_kernel(self) -> None:
        """C has only pointers to its arrays, so a number among its arguments must tell their lengths."""
        scalars = {
            tuple(each.value for each in arguments if each.role == "scalar") for _, arguments in self._seen
        }
        if self.info.kind == "c" and len(scalars) == 1:
            raise fixed_to_one_size(
                "No number among its arguments changes with the size.", self._ranges.limits
            )
        if any(part.strides for _, arguments in self._seen for part in arguments):
            raise fixed_to_one_size("Its arguments have strides.", self._ranges.limits)

    def _extents(self) -> list[list[int | str]]:
        """A float that changes with the size has no entry, and is not checked when it is called."""
        points, extents = [point for point, _ in self._seen], []
        count = sum(each.role != "returned" for each in self._task.problem.arguments)
        for index in range(count - len(self._ranges.spans) * (self.info.kind == "tir")):
            own = [arguments[index] for _, arguments in self._seen]
            rows = list(map(_numbers_of, own))
            found = [formula(points, values) for values in zip(*rows, strict=False)]
            if (
                None in found
                or len({(len(row), each.dtype) for row, each in zip(rows, own, strict=True)}) > 1
            ):
                reason = f"The shape or value of argument {index} is no simple formula of the sizes."
                raise fixed_to_one_size(reason, self._ranges.limits)
            is_steady = len({each.value for each in own}) == 1
            extents.append(
                []
                if not (found or is_steady)
                else [each for each in found if each is not None] or [0] * (own[0].role == "scalar")
            )
        return extents


def _numbers_of(argument: Argument) -> tuple[int, ...]:
    if argument.role != "scalar":
        return argument.shape
    return (argument.value,) if type(argument.value) is int else ()


def _joined(rules: list[Rule], ranges: Ranges) -> list[Rule]:
    """Neighbours that one kernel serves become one rule."""
    joined = rules[:1]
    for rule in rules[1:]:
        last = joined[-1]
        differing = [name for name in rule.box if rule.box[name] != last.box[name]]
        name = differing[0]
        if (
            rule.kernel == last.kernel
            and differing == [name]
            and rule.box[name][0] == last.box[name][1] + ranges.spans[name].step
        ):
            joined[-1] = Rule(last.box | {name: (last.box[name][0], rule.box[name][1])}, rule.kernel)
        else:
            joined.append(rule)
    return joined
