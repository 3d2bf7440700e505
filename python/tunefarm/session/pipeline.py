"""The builder, runner and journal that a run's sessions share, and the turns that they take on the cores."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import msgspec

from tunefarm.builder.base import DEFAULT_TIMEOUT_SECONDS, Builder
from tunefarm.builder.local import BuildPool, LocalBuilder
from tunefarm.device.cores import CoreLease, split_cores, usable_cores
from tunefarm.kernels.spec import WORKER_ENVIRONMENT, Source, WorkloadLike
from tunefarm.kernels.task import Task, load_task
from tunefarm.pool import ForkServer
from tunefarm.records.lines import DeviceKind, Trial, WorkloadInfo
from tunefarm.records.objective import Objective
from tunefarm.records.results import BuildResult, MeasureResult
from tunefarm.records.status import Cause
from tunefarm.runner.base import MAX_DEVICES, Runner
from tunefarm.runner.local import LocalTransport
from tunefarm.session.examiner import Examiner, Sets
from tunefarm.session.journal import Journal, LogLike
from tunefarm.support.closing import Closable
from tunefarm.support.errors import InputError, TunefarmError, require_positive
from tunefarm.tvm_api.targets import Target, buildable_target, device_type_of

# Where builds and timing share cores, this is the longest that a built candidate waits for other builds.
TURN_SECONDS = 0.5
_LOOK_SECONDS = 0.05  # How soon a device that has joined, or a job that has come, is noticed.
_CLOSED = "The session has been closed. Make a new one."


@dataclass(eq=False)
class Attempt:
    """A candidate on its way. `work` is given the build, and the fault if no device can be had."""

    building: "Future[BuildResult]"
    sets: "Future[Sets]"
    work: Callable[[BuildResult, MeasureResult | None], Trial]
    future: "Future[Trial]"  # Can be cancelled until its timing begins.


class Pipeline(Closable):
    """Closes what it opens; a builder or runner that it is given stays the caller's."""

    def __init__(
        self,
        command: str,
        log: LogLike | None = None,
        builder: Builder | None = None,
        runner: Runner | None = None,
        *,
        cold: bool = False,
        build_timeout: float | None = None,
        run_timeout: float | None = None,
        settings: dict[str, Any] | None = None,
        trust: bool = False,
        objective: str | None = None,
        limits: Sequence[str] = (),
        beside: "Pipeline | None" = None,
    ) -> None:
        require_positive(build_timeout=build_timeout, run_timeout=run_timeout)
        if runner and (run_timeout or (cold and not runner.timing.cold)):
            raise InputError("With runner=, give it timeout= and enable_cpu_cache_flush= instead.")
        timeout: dict[str, Any] = {"timeout": run_timeout} if run_timeout else {}
        self.objective: Objective = beside.objective if beside else Objective.parse(objective, limits)
        self._stack = contextlib.ExitStack()
        self.runner = runner or self._stack.enter_context(
            LocalTransport(enable_cpu_cache_flush=cold, **timeout)
        )
        self._beside = beside
        self.journal: Journal = (
            beside.journal
            if beside
            else Journal(log, {**(settings or {}), **msgspec.structs.asdict(self.runner.timing)}, command)
        )
        if beside is None:
            self._stack.callback(self.journal.close)
        self.examiner = self._stack.enter_context(contextlib.closing(Examiner(self.runner)))
        self.trust = trust  # Whether to run code from the log that this user has not measured.
        self.threads = 1  # The most that any of its kernels uses.
        self._builder, self._build_timeout = builder, build_timeout or DEFAULT_TIMEOUT_SECONDS
        self._own_pool: BuildPool | None = None
        self._usable = usable_cores()
        self._siblings: list[Pipeline] = []
        self._splits: dict[int, tuple[Collection[int], list[int]]] = {}  # By the number of threads.
        self._turn = threading.RLock()  # Held by whoever has the cores, where they are shared.
        self._changed = threading.Condition()  # Guards what follows.
        self._building: set[Attempt] = set()
        self._built: deque[Attempt] = deque()
        self._timed: set[Attempt] = set()
        self._thread: threading.Thread | None = None
        self._closed = False

    def load(
        self,
        workload: WorkloadLike,
        sizes: dict[str, Any] | None = None,
        target: str | Target | None = None,
        threads: int | None = None,
        ranges: dict[str, tuple[int, int, int]] | None = None,
    ) -> Task:
        # Held open, so that the builders fork from the server that has already imported TVM.
        source, parsed = Source.of(workload), buildable_target(target) if target else {}
        self._stack.enter_context(ForkServer.shared(source.preload, WORKER_ENVIRONMENT))
        self.runner.start()
        device = None if parsed else self.runner.describe()
        if "arch" not in parsed and (source.is_cuda or parsed.get("kind") == "cuda"):
            device = self.runner.device("cuda")
        cold = self.runner.timing.cold
        return load_task(
            source, sizes=sizes, target=target, threads=threads, cold=cold, device=device, ranges=ranges
        )

    def on(self, runner: Runner) -> "Pipeline":
        """For another kind of device, with the same log and builder. It closes with this one."""
        if runner is self.runner:
            return self
        other = Pipeline("", runner=runner, trust=self.trust, beside=self)
        self._siblings.append(other)
        return other

    def place(self, info: WorkloadInfo, former_key: str = "") -> WorkloadInfo:
        """`info` for the kind of device that times it."""
        device = self.runner.device(device_type_of(info.target))
        kind = DeviceKind(device.model if device else "", self.runner.key)
        return self.journal.place(
            msgspec.structs.replace(info, objective=self.objective), kind, device, former_key
        )

    @property
    def builder(self) -> Builder:
        with self._changed:
            if self._closed:
                raise TunefarmError(_CLOSED)
            if self._builder is None and self._beside:
                self._builder = self._beside.builder
            if self._builder is None:
                cores = split_cores(self.threads)[0]
                self._builder = self._stack.enter_context(LocalBuilder(self._build_timeout, cores=cores))
            return self._builder

    @property
    def build_pool(self) -> BuildPool:
        """Local workers that have the compiler loaded, even if the builds go elsewhere."""
        if isinstance(builder := self.builder, LocalBuilder):
            return builder.build_pool
        self._own_pool = self._own_pool or self._stack.enter_context(contextlib.closing(BuildPool()))
        return self._own_pool

    @property
    def overlaps(self) -> bool:
        """Whether building and thinking can go on during timing without disturbing it."""
        return bool(self._cores()[1])

    def _cores(self) -> tuple[Collection[int], list[int]]:
        """Those that timing takes, and the rest."""
        if self.threads not in self._splits:
            taken = self.runner.timing_cores(self.threads)
            self._splits[self.threads] = taken, [core for core in self._usable if core not in taken]
        return self._splits[self.threads]

    @property
    def builds_under_way(self) -> int:
        with self._changed:
            return sum(not each.building.done() for each in self._building)

    def submit(self, attempt: Attempt) -> None:
        with self._changed:
            if self._closed:
                raise TunefarmError(_CLOSED)
            self._building.add(attempt)
            if self._thread is None:
                self._thread = threading.Thread(target=self._time_all, name="tunefarm-timing", daemon=True)
                self._thread.start()
        attempt.future.add_done_callback(lambda _: self._withdraw(attempt))
        attempt.building.add_done_callback(lambda _: self._queue(attempt))
        attempt.sets.add_done_callback(lambda _: self._queue(attempt))

    @contextlib.contextmanager
    def timing(self, alone: bool = True) -> Iterator[Runner]:
        """The runner, with its cores cleared for it. `alone`, it has all of this machine if it times here."""
        with self._turn, contextlib.ExitStack() as stack:
            builds = self._builder.build_pool if isinstance(self._builder, LocalBuilder) else self._own_pool
            for pool in filter(None, [self.examiner.pool, builds]):
                stack.callback(pool.clear, ())
                taken = self._cores()[0]
                pool.clear(pool.cores if alone and taken else taken)
            yield self.runner

    @contextlib.contextmanager
    def thinking(self) -> Iterator[None]:
        """Keeps a planner's own work away from timing."""
        home, cores = os.sched_getaffinity(0), self._cores()[1] or self._usable
        with contextlib.nullcontext() if self.overlaps else self._turn, CoreLease(cores, shared=True):
            os.sched_setaffinity(0, cores)
            try:
                yield
            finally:
                os.sched_setaffinity(0, home)

    def close(self) -> None:
        """Gives up what is under way. It may be repeated."""
        for other in self._siblings:
            other.close()
        with self._changed:
            self._closed = True
            waiting = [*self._building, *self._built]
            self._changed.notify_all()
        for attempt in waiting:
            attempt.future.cancel()
        while (thread := self._thread) and thread.is_alive() and thread is not threading.current_thread():
            if self._timed:
                self.runner.close()
            thread.join(0.05)
        self._stack.close()

    def _queue(self, attempt: Attempt) -> None:
        with self._changed:
            if attempt in self._building and _is_ready(attempt):
                self._building.remove(attempt)
                self._built.append(attempt)
                self._changed.notify_all()

    def _withdraw(self, attempt: Attempt) -> None:
        if not attempt.future.cancelled():
            return
        with self._changed:
            if attempt in self._building or attempt in self._built:
                self._building.discard(attempt)
                self._built = deque(each for each in self._built if each is not attempt)
                attempt.future.set_running_or_notify_cancel()  # Wakes concurrent.futures.wait.
                self._changed.notify_all()
        attempt.building.cancel()

    def _time_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._built or not self._building)
                if not self.overlaps:
                    self._changed.wait_for(lambda: self._closed or not self._building, TURN_SECONDS)
                if self._closed or not (self._built or self._building):
                    self._thread = None
                    return
                if not self._built:
                    continue
            try:
                with self.timing(alone=False):
                    self._spread()
            except BaseException as error:  # A broken set-up, which no waiting candidate would escape.
                with self._changed:
                    failed, self._timed = [*self._timed, *self._built], set()
                    self._built.clear()
                for attempt in failed:
                    with contextlib.suppress(InvalidStateError):  # Cancelled meanwhile.
                        attempt.future.set_exception(TunefarmError(_CLOSED) if self._closed else error)

    def _spread(self) -> None:
        """Takes an attempt whenever a device is free, so that each meets the latest incumbent."""
        running: set[Future[None]] = set()
        with ThreadPoolExecutor(max(MAX_DEVICES, self.runner.n_parallel)) as threads:
            try:
                while True:
                    while len(running) < self.runner.width() and (attempt := self._take()):
                        running.add(threads.submit(self._work, attempt))
                    if not running:
                        return
                    done, running = wait(running, _LOOK_SECONDS, FIRST_COMPLETED)
                    for future in done:
                        future.result()
            finally:
                while wait(running, 0.01).not_done:
                    self.runner.close()

    def _take(self) -> Attempt | None:
        with self._changed:
            while self._built and not self._closed:
                if (attempt := self._built.popleft()).future.set_running_or_notify_cancel():
                    self._timed.add(attempt)
                    return attempt
        return None

    def _work(self, attempt: Attempt | None) -> None:
        outage = None
        while attempt:
            trial = attempt.work(attempt.building.result(), outage)
            self._timed.discard(attempt)
            attempt.future.set_result(trial)
            # The rest would only wait for the same answer.
            outage = outage or (trial.result if trial.result.cause == Cause.NO_DEVICE else None)
            attempt = self._take() if outage else None


def _is_ready(attempt: Attempt) -> bool:
    """Sets are not made during timing, so a candidate that may need them waits for them."""
    building = attempt.building
    return building.done() and bool(
        attempt.sets.done() or building.cancelled() or building.exception() or building.result().error_no
    )
