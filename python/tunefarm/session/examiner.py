"""The host's part of the deep check: it makes each problem's input sets once, and remembers verdicts."""

import contextlib
import pickle
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import lru_cache

import msgspec

from tunefarm.builder.local import BuildPool
from tunefarm.checking.arguments import Argument, Blobs, InputSet
from tunefarm.checking.check import as_array
from tunefarm.checking.input_sets import PLAN, InputSets, Made
from tunefarm.kernels.input_recipe import InputRecipe
from tunefarm.kernels.task import LOAD_TIMEOUT_SECONDS, Job
from tunefarm.pool import TaskTimeout, WorkerDied
from tunefarm.protocol.requests import Check, Checked, Measured, Problem
from tunefarm.records.lines import digest
from tunefarm.records.results import MeasureResult
from tunefarm.runner.base import Runner
from tunefarm.support.allocator import keep_freed_memory
from tunefarm.support.errors import TunefarmError
from tunefarm.timing.subject import Timing

_MAKING_SECONDS = 6.0  # Of processor time for one problem's sets, after which no more are begun.
_PROBLEM_BYTES = 192 << 20
_KEPT_BYTES = 768 << 20
_KEPT_VERDICTS = 4096


@dataclass(frozen=True)
class Verdict:
    """With a `failure`, the program is wrong, or (as a farm fault) no device could be had."""

    failure: MeasureResult | None = None
    caveats: tuple[str, ...] = ()
    seal: str = ""  # Job.seal, if it went through the whole check.
    doubt: str = ""

    def applied_to(self, result: MeasureResult) -> MeasureResult:
        if self.failure is None:
            checked = result.checked and not self.doubt
            return msgspec.structs.replace(
                result, caveats=self.caveats, seal=self.seal, doubt=self.doubt, checked=checked
            )
        kept = ("all_cost", "build_seconds", "device", "environment", "basis", "lenient")
        return msgspec.structs.replace(self.failure, **{name: getattr(result, name) for name in kept})


@dataclass
class Sets:
    sets: list[InputSet] = field(default_factory=list)
    blobs: dict[str, bytes] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(map(len, self.blobs.values()))

    @property
    def is_full(self) -> bool:
        return self.size > _PROBLEM_BYTES

    def add(self, made: Made | None) -> None:
        if made:
            self.sets.append(made[0])
            self.blobs.update(made[1])


class Examiner:
    """Any thread may use it. The reference is the user's code, so sets are made in a worker of `pool`."""

    def __init__(self, runner: Runner) -> None:
        self.pool = BuildPool(1)
        self._runner = runner
        self._lock = threading.Lock()
        self._sets: OrderedDict[object, Future[Sets]] = OrderedDict()
        self._verdicts: OrderedDict[object, Verdict] = OrderedDict()
        self._makers: list[threading.Thread] = []
        self._closed = False

    def sets_of(self, problem: Problem, blobs: Blobs, made: Sets | None = None) -> "Future[Sets]":
        """Begins to make them, unless they have been `made`."""
        key = (problem.recipe, problem.basis, problem.has_answers)
        with self._lock:
            if made or key not in self._sets:
                while sum(each.result().size for each in self._sets.values() if each.done()) > _KEPT_BYTES:
                    self._sets.popitem(last=False)
                future = self._sets[key] = Future()
                if made or problem.recipe is None or not problem.has_answers:
                    future.set_result(made or Sets())
                else:
                    arguments = (future, blobs[problem.recipe], problem.arguments)
                    maker = threading.Thread(
                        target=self._make, args=arguments, name="tunefarm-sets", daemon=True
                    )
                    self._makers = [*filter(threading.Thread.is_alive, self._makers), maker]
                    maker.start()
            self._sets.move_to_end(key)
            return self._sets[key]

    def check(
        self, job: Job, timing: Timing | None = None, sets: Sets | None = None, seconds: float | None = None
    ) -> Verdict:
        """As much of the check as fits in `seconds`, or else all of it.

        While `pool` is paused, give `sets`.
        """
        if not job.problem.has_answers:
            return Verdict()
        key, timing = (job.seal, job.problem.strict), timing or self._runner.timing
        if (known := self._verdicts.get(key)) and (known.seal or known.failure or seconds is not None):
            return known
        sets = sets or self.sets_of(job.problem, job.blobs).result()
        blobs = {**sets.blobs, **job.blobs}
        request = Check(
            problem=job.problem,
            program=job.program,
            timing=Timing(timeout=timing.timeout, memory_limit_bytes=timing.memory_limit_bytes),
            input_sets=tuple(_repacked(each, job, blobs) for each in sets.sets),
            seconds=seconds,
        )
        reply = self._runner.deliver(request, blobs)
        if isinstance(reply, Measured):
            verdict = Verdict(
                msgspec.structs.replace(reply.result, basis=job.problem.basis, lenient=not job.problem.strict)
            )
        else:
            assert isinstance(reply, Checked)
            verdict = Verdict(None, reply.caveats, job.seal if reply.complete else "", reply.doubt)
        if not (verdict.failure and verdict.failure.farm_fault):
            with self._lock:
                self._verdicts[key] = verdict
                if len(self._verdicts) > _KEPT_VERDICTS:
                    self._verdicts.popitem(last=False)
        return verdict

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self.pool.close()
        for maker in self._makers:
            maker.join()

    def _make(self, future: "Future[Sets]", recipe: bytes, arguments: Sequence[Argument]) -> None:
        """A reference that dies on a set has refused that set."""
        made, spent, preload = Sets(), 0.0, pickle.loads(recipe).preload
        try:
            for position in range(len(PLAN)):
                limit = LOAD_TIMEOUT_SECONDS if position == 0 else 10 * (spent + _MAKING_SECONDS)
                with self._lock:
                    if self._closed:
                        raise TunefarmError("The session was closed during the check.")
                    if spent > _MAKING_SECONDS or made.is_full:
                        break
                    making = self.pool.submit(preload, _make_set, (recipe, arguments, position), limit)
                with contextlib.suppress(TaskTimeout, WorkerDied):
                    seconds, found = making.result()
                    made.add(found)
                    spent += seconds
        except BaseException as error:
            with self._lock:
                self._sets = OrderedDict(each for each in self._sets.items() if each[1] is not future)
            future.set_exception(error)
        else:
            future.set_result(made)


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
        blobs[name := digest(data)] = data
        arguments[layout.index] = msgspec.structs.replace(
            argument, shape=layout.shape, dtype=packed.dtype.name, initial=name
        )
    return msgspec.structs.replace(inputs, arguments=(*arguments, *job.program.packed))
