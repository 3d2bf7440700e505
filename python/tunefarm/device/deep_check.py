"""The deep check: one program, called many times, on other values, at other addresses and under stress."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle

from tunefarm.checking.arguments import Blobs, InputSet
from tunefarm.checking.check import wrong_answer
from tunefarm.device.arena import ALIGNMENT, Arena
from tunefarm.device.backends.base import Backend, Probe
from tunefarm.device.fences import FencedBuffer, Placement
from tunefarm.protocol.requests import Check, Checked, Measured
from tunefarm.records.failures import STRICT_ADVICE, CandidateFailure
from tunefarm.records.results import ALIGNMENT_CAVEAT, STRESS_CAVEAT
from tunefarm.records.status import Cause, MeasureErrorNo

# As a float of any width, each is a huge finite number, which fmax and fmin do not pass over as they do NaN.
_HUGE, _HUGE_NEGATIVE = 0x7B, 0xFB
_BURST_SECONDS, _BURST_CALLS = 0.03, 100_000
_LEAK_SECONDS, _LEAK_CALLS, _LEAK_BURSTS = 0.01, 1000, 12
_REPEATS, _REPEAT_SECONDS = 128, 0.1
_RACE_REPEATS, _RACE_SECONDS = 400, 0.3
# A kernel that does this much less work on values that it has just seen is not computing their answer.
_RECALL_FACTOR, _RECALL_SECONDS, _RECALL_SETS = 4.0, 2e-5, 4
_MEMORY_FAULTS, _FROM_OUTSIDE = (signal.SIGSEGV, signal.SIGBUS), (signal.SIGKILL, signal.SIGTERM)
_FRESH_RUNS, _USUAL_RUN_SECONDS = 2, 0.1  # Of a whole program.
_UNFENCED_DOUBT = (
    "The device has no C compiler, so the kernel was not tried against forbidden pages or at other "
    "alignments. Install one there for the whole check."
)
_NEEDED_STEPS = 3  # For hand-written code, however slow. It also meets every draw.


class DeepCheck:
    """Runs once. Code that was compiled from TIR keeps no state, so it is spared the steps that seek it."""

    def __init__(
        self, request: Check, blobs: Blobs, backend: Backend, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._request, self._blobs, self._backend, self._clock = request, blobs, backend, clock
        problem, program = request.problem, request.program
        self._first = InputSet(name="the first inputs", arguments=request.first_arguments)
        self._draws = [each for each in request.input_sets if not each.stress]
        self._fenced = backend.moves_arguments(program)
        self._arena = Arena.holding(
            problem, self._first.arguments, blobs, FencedBuffer if self._fenced else None
        )
        self._probe: Probe | None = None
        self._placement: Placement = "end"
        self._caveats: list[str] = []
        lacks_fences = problem.device_type == "cpu" and not (self._fenced or problem.command)
        self._doubt = _UNFENCED_DOUBT if lacks_fences else ""
        self._call_seconds = 0.0
        self._recalls: list[bool] = []

    def run(self) -> Checked | Measured:
        began, limit = self._clock(), self._request.seconds
        needed = 1 if self._request.program.generated else max(_NEEDED_STEPS, 1 + len(self._draws))
        if self._request.problem.command:  # Each of its timed runs has been checked already.
            needed, self._call_seconds = 0, _USUAL_RUN_SECONDS
        try:
            for done, step in enumerate(self._steps()):
                if (
                    limit is not None
                    and done >= needed
                    and self._clock() - began + self._call_seconds > limit
                ):
                    return Checked(caveats=tuple(self._caveats), complete=False, doubt=self._doubt)
                step()
        except CandidateFailure as failure:
            return Measured(result=failure.result())
        finally:
            self._end_process()
        return Checked(caveats=tuple(self._caveats), complete=True, doubt=self._doubt)

    def _steps(self) -> Iterator[Callable[[], object]]:
        if self._request.problem.command:
            yield from [self._run_afresh] * _FRESH_RUNS
            return
        first, draws, written_by_hand = self._first, self._draws, not self._request.program.generated
        yield lambda: self._must_pass(first, "in a fresh process")
        for draw in draws:
            yield lambda: self._must_pass(draw, "put into the same buffers", fill=None, new=True)  # noqa: B023
        other = draws[0] if draws else first
        yield lambda: self._must_pass(
            first, "in a later call, with huge numbers in the outputs", _HUGE, "start"
        )
        if written_by_hand:
            yield lambda: self._must_pass(other, "with huge negative numbers in the outputs", _HUGE_NEGATIVE)
            yield self._other_alignments
        for each in self._request.input_sets:
            if each.stress and (written_by_hand or not each.near_copy):
                yield lambda: self._stress(each)  # noqa: B023
        if written_by_hand:
            yield self._timed_calls
            yield self._leaks
        yield self._repeats
        yield self._races

    def _run_afresh(self) -> None:
        """A whole program has no arguments to vary. Its output may still depend on the clock or on chance."""
        with self._blamed("a later run"):
            self._process().sample(1, warm_up=False)
        self._end_process()

    def _must_pass(
        self,
        inputs: InputSet,
        situation: str,
        fill: int | None = -1,
        placement: Placement = "end",
        new: bool = False,
    ) -> None:
        with self._blamed(f"{inputs.name}, {situation}"):
            self._call(inputs, fill, placement, new)

    def _other_alignments(self) -> None:
        """An aligned load faults, which is a limit to know of. A wrong number is a wrong answer."""
        if not self._fenced:
            return
        with self._blamed("the first inputs, aligned only as their elements need"):
            try:
                self._call(self._first, placement="odd")
            except CandidateFailure as failure:
                if failure.error_no is MeasureErrorNo.WRONG_ANSWER:
                    raise
                self._end_process()
                self._caveats.append(ALIGNMENT_CAVEAT)
                return
        if any(each.size % ALIGNMENT for each in self._arena.buffers.values()):
            self._must_pass(self._first, "in a later call", placement="flush")

    def _timed_calls(self) -> None:
        self._must_pass(self._first, "in a later call")
        calls = min(max(int(_BURST_SECONDS / max(self._call_seconds, 1e-9)), 2), _BURST_CALLS)
        with self._blamed(f"the first inputs, after {calls} timed calls"):
            self._process().sample(calls, warm_up=False)
            if self._fenced:  # Otherwise timed calls leave their results in the device's own memory.
                self._arena.verify()
        self._must_pass(self._draws[-1] if self._draws else self._first, f"after {calls} timed calls")

    def _leaks(self) -> None:
        if self._call_seconds * _LEAK_BURSTS < self._request.timing.timeout:
            calls = min(max(int(_LEAK_SECONDS / max(self._call_seconds, 1e-9)), 1), _LEAK_CALLS)
            with self._blamed("the first inputs, in many calls"):
                self._process().ask("seek_leak", calls)

    def _races(self) -> None:
        self._must_pass(self._first, "in a later call")
        self._doubt += self._backend.seek_races(
            self._arena, self._request.program, self._request.timing, self._blobs
        )

    def _repeats(self) -> None:
        """For faults that show now and then: a race, or work that is skipped in every nth call."""
        threads = self._process().ask("uses_threads")
        if self._request.program.generated and not threads:
            return
        most, seconds = (_RACE_REPEATS, _RACE_SECONDS) if threads else (_REPEATS, _REPEAT_SECONDS)
        why = "(earlier ones were right; its threads may race)" if threads else "(earlier ones were right)"
        deadline = time.process_time() + seconds  # A busy machine must not mean fewer calls.
        for count, inputs in zip(range(1, most + 1), cycle([self._first, *self._draws])):
            self._must_pass(inputs, f"in repeated call {count} {why}")
            deadline -= self._call_seconds
            if time.process_time() > deadline:
                break

    def _stress(self, inputs: InputSet) -> None:
        if inputs.near_copy:
            self._must_pass(self._first, "in a later call")
        try:
            self._call(inputs, None if inputs.near_copy else -1, new=not inputs.near_copy)
        except CandidateFailure as failure:
            self._end_process()
            with self._blamed(inputs.name):
                if failure.cause is Cause.KEEPS_STATE or failure.signal in _FROM_OUTSIDE:
                    raise
                if failure.cause is not Cause.TIMEOUT and self._passes(inputs):
                    raise wrong_answer(
                        Cause.KEEPS_STATE,
                        f"It is right in a fresh process, but not after other calls. {failure}",
                    ) from None
                if self._request.problem.strict:
                    failure.args = (f"{failure} {STRICT_ADVICE}",)
                    raise
            self._caveats.append(f"{STRESS_CAVEAT} {inputs.name}. {str(failure).splitlines()[0]}")

    def _passes(self, inputs: InputSet) -> bool:
        try:
            self._call(inputs)
        except CandidateFailure:
            return False
        finally:
            self._end_process()  # A process restores in-place arguments to the values that it began with.
        return True

    def _call(
        self, inputs: InputSet, fill: int | None = -1, placement: Placement = "end", new: bool = False
    ) -> None:
        """`fill` is a byte for the outputs: -1 for the poison, None to leave the last call's answer there."""
        self._placement = placement
        for buffer in self._arena.buffers.values():
            if isinstance(buffer, FencedBuffer):
                buffer.move(placement)
            buffer.hold(inputs.arguments[buffer.index], self._blobs)
            buffer.reset(keep=fill is None and buffer.initial is None)
            if fill not in (None, -1) and buffer.initial is None:
                buffer.data.fill(fill)
        seconds = self._call_seconds = self._process().call()
        self._arena.verify()
        if new and all(self._recalls) and self._fenced and not self._request.program.generated:
            self._time_again(seconds)

    def _time_again(self, seconds: float) -> None:
        """As in timed calls, the outputs still hold the answer. An interruption gets a second try."""
        again = math.inf
        for _ in range(2):
            if seconds <= _RECALL_FACTOR * again + _RECALL_SECONDS:
                for buffer in self._arena.buffers.values():
                    buffer.reset(keep=buffer.initial is None)
                again = min(again, self._process().call())
                self._arena.verify()
        self._recalls.append(seconds > _RECALL_FACTOR * again + _RECALL_SECONDS)
        if len(self._recalls) >= _RECALL_SETS and all(self._recalls):
            raise wrong_answer(
                Cause.KEEPS_STATE,
                f"It remembers answers: new values take {seconds / max(again, 1e-9):.0f} times as long as "
                "values that it has just seen, so its timing is not that of the work.",
            )

    def _process(self) -> Probe:
        if self._probe is None:
            request = self._request
            self._probe = self._backend.probe(self._arena, request.program, request.timing, self._blobs)
        return self._probe

    def _end_process(self) -> None:
        probe, self._probe = self._probe, None
        if probe is not None:
            probe.close()

    @contextmanager
    def _blamed(self, occasion: str) -> Iterator[None]:
        """Whatever goes wrong in a kernel that has passed its first call is a wrong answer."""
        try:
            yield
        except CandidateFailure as failure:
            cause, message = failure.cause, f"On {occasion}: {failure}"
            if cause is Cause.SIGNAL and self._fenced and failure.signal in _MEMORY_FAULTS:
                side = "begins" if self._placement == "start" else "ends"
                cause = Cause.OUT_OF_BOUNDS
                message += f" Each array {side} at a forbidden page, so it probably went out of bounds."
            if cause in (Cause.TIMEOUT, Cause.OUT_OF_MEMORY) or failure.signal in _FROM_OUTSIDE:
                raise
            found = wrong_answer(cause, message)
            found.output = failure.output
            raise found from None
