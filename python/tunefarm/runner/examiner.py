"""The host's part of the deep check: it makes each problem's input sets once, and remembers verdicts."""

import contextlib
import logging
import pickle
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import msgspec

from tunefarm.checking.arguments import Argument, Blobs, InputSet, blob_name
from tunefarm.checking.check import as_array
from tunefarm.checking.input_sets import PLAN, InputSets, Made
from tunefarm.checking.stress import NEAR_COPIES
from tunefarm.kernels.input_recipe import InputRecipe
from tunefarm.kernels.spec import WORKER_ENVIRONMENT
from tunefarm.kernels.task import LOAD_TIMEOUT_SECONDS, Job
from tunefarm.pool import ForkServer, TaskTimeout, Worker, WorkerDied
from tunefarm.protocol.requests import Check, Checked, Measured, Problem, Refused, Reply, Work
from tunefarm.records.results import MeasureResult
from tunefarm.support.allocator import keep_freed_memory
from tunefarm.timing.settings import Timing

# A candidate that only leads for now gets as much of the check as fits in this. A winner gets it all.
GENERATED_SECONDS, HAND_WRITTEN_SECONDS = 0.04, 3.0
_MAKING_SECONDS = 6.0  # Of processor time for one problem's sets, after which no more are begun.
_PROBLEM_BYTES = 192 << 20
_KEPT_BYTES = 768 << 20

_logger = logging.getLogger("tunefarm")


@dataclass(frozen=True)
class Verdict:
    """With a `failure`, the program is wrong, or (as a farm fault) no device could be had."""

    failure: MeasureResult | None = None
    caveats: tuple[str, ...] = ()
    seal: str = ""  # Job.seal, if it went through the whole check.

    def applied_to(self, result: MeasureResult) -> MeasureResult:
        if self.failure is None:
            return msgspec.structs.replace(result, caveats=self.caveats, seal=self.seal)
        kept = ("all_cost", "build_seconds", "device", "environment", "basis")
        return msgspec.structs.replace(self.failure, **{name: getattr(result, name) for name in kept})


@dataclass
class _Sets:
    sets: list[InputSet] = field(default_factory=list)
    blobs: dict[str, bytes] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(map(len, self.blobs.values()))


class Examiner:
    def __init__(self) -> None:
        self._making = threading.Lock()
        self._sets: OrderedDict[object, _Sets] = OrderedDict()
        self._verdicts: dict[str, Verdict] = {}
        self._hurried: dict[str, Verdict] = {}  # Another hurried check would only try the same sets again.
        self._warned = False
        self._expected: set[str] = set()

    def expecting(self, job: Job) -> contextlib.AbstractContextManager[object]:
        """Around a problem's first measurement: imports what its sets need while the device starts up."""
        recipe = job.problem.recipe
        if recipe is None or not job.problem.has_answers or recipe in self._expected:
            return contextlib.nullcontext()
        self._expected.add(recipe)
        return ForkServer.shared(pickle.loads(job.blobs[recipe]).preload, WORKER_ENVIRONMENT)

    def check(
        self, job: Job, timing: Timing, deliver: Callable[[Work, Blobs], Reply], *, whole: bool
    ) -> Verdict:
        if not job.problem.has_answers:
            return Verdict()
        if job.seal in self._verdicts:
            return self._verdicts[job.seal]
        if not whole and job.seal in self._hurried:
            return self._hurried[job.seal]
        made = self._sets_of(job.problem, job.blobs, job.program.generated)
        blobs = {**made.blobs, **job.blobs}
        hurried = GENERATED_SECONDS if job.program.generated else HAND_WRITTEN_SECONDS
        request = Check(
            problem=job.problem,
            program=job.program,
            timing=Timing(timeout=timing.timeout, memory_limit_bytes=timing.memory_limit_bytes),
            input_sets=tuple(_repacked(each, job, blobs) for each in made.sets),
            seconds=None if whole else hurried,
        )
        reply = deliver(request, blobs)
        if isinstance(reply, Refused):
            if not self._warned:
                _logger.warning(
                    "The deep check cannot run, so no winner is called checked. %s", reply.message
                )
            self._warned = True
            return Verdict()
        if isinstance(reply, Measured):
            verdict = Verdict(failure=msgspec.structs.replace(reply.result, basis=job.problem.basis))
            is_final = not reply.result.farm_fault
        else:
            assert isinstance(reply, Checked)
            verdict = Verdict(caveats=reply.caveats, seal=job.seal if reply.complete else "")
            is_final = reply.complete
            if not is_final:
                self._hurried[job.seal] = verdict
        if is_final:
            self._verdicts[job.seal] = verdict
        return verdict

    def _sets_of(self, problem: Problem, blobs: Blobs, generated: bool) -> _Sets:
        if problem.recipe is None:
            return _Sets()
        key = (problem.recipe, problem.arguments, generated)
        with self._making:
            if key not in self._sets:
                while sum(each.size for each in self._sets.values()) > _KEPT_BYTES:
                    self._sets.popitem(last=False)
                self._sets[key] = _make_sets(blobs[problem.recipe], problem.arguments, generated)
            self._sets.move_to_end(key)
            return self._sets[key]


def _make_sets(recipe: bytes, arguments: Sequence[Argument], generated: bool) -> _Sets:
    """In a worker, since the reference is the user's code. One that dies on a set has refused that set."""
    made, spent = _Sets(), 0.0
    with Worker(preload=pickle.loads(recipe).preload, env=WORKER_ENVIRONMENT) as worker:
        for position, step in enumerate(PLAN):
            if generated and step in NEAR_COPIES:  # Those seek state, and it has none.
                continue
            if spent > _MAKING_SECONDS or made.size > _PROBLEM_BYTES:
                break
            limit = LOAD_TIMEOUT_SECONDS if position == 0 else 10 * (spent + _MAKING_SECONDS)
            try:
                seconds, found = worker.call(_make_set, recipe, arguments, position, timeout=limit)
            except (TaskTimeout, WorkerDied):
                seconds, found = 0.0, None
            if found:
                made.sets.append(found[0])
                made.blobs.update(found[1])
            spent += seconds
    return made


def _make_set(recipe: bytes, arguments: tuple[Argument, ...], position: int) -> tuple[float, Made | None]:
    maker, began = _maker(recipe, arguments), time.process_time()
    found = maker.make(position)
    return time.process_time() - began, found


@lru_cache(maxsize=1)
def _maker(recipe: bytes, arguments: tuple[Argument, ...]) -> InputSets:
    keep_freed_memory()
    loaded: InputRecipe = pickle.loads(recipe)
    return loaded.input_sets(arguments)


def _repacked(inputs: InputSet, job: Job, blobs: dict[str, bytes]) -> InputSet:
    """The set with its weights laid out as the job's program wants them. Adds those to `blobs`."""
    arguments = list(inputs.arguments)
    for layout in job.layouts:
        argument = arguments[layout.index]
        assert argument.initial is not None
        packed = layout.repack(as_array(blobs[argument.initial], argument))
        data = packed.tobytes()
        blobs[name := blob_name(data)] = data
        arguments[layout.index] = msgspec.structs.replace(
            argument, shape=layout.shape, dtype=packed.dtype.name, initial=name
        )
    return msgspec.structs.replace(inputs, arguments=tuple(arguments))
