"""A loaded candidate, wherever it runs: what the user chooses about timing it, and taking its samples."""

from collections.abc import Callable
from typing import Protocol

import msgspec

from tunefarm.timing import rules

NEVER_CUT_OFF = 1e9  # As a `cutoff`: every call is timed to its end, or to the timeout.
MAX_COLD_CALLS = 8  # Each costs an eviction, which may take far longer than the call.


class Timing(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    timeout: float = 10.0
    number: int | None = None
    repeat: int | None = None
    min_repeat_ms: float | None = None
    cooldown_interval: float = 0.0
    cold: bool = False
    cutoff: float | None = None
    memory_limit_bytes: int | None = None
    once: bool = False  # The checked first call is the only sample.

    @property
    def adaptive(self) -> bool:
        return self.number is None and self.repeat is None and self.min_repeat_ms is None


class CutOff(Exception):
    """The first call was stopped at its cut-off, after running for at least `seconds`."""

    def __init__(self, seconds: float) -> None:
        super().__init__(seconds)
        self.seconds = seconds


class Subject(Protocol):
    """One candidate with its arguments. Any method may raise CandidateFailure."""

    predictable: bool  # It always returns, and loads in about the time of a fork.
    interpreted: bool  # It may compile or tune itself during its first calls.
    flush: str | None  # How it empties the caches; known once it has started.

    @property
    def checked(self) -> bool:
        """Whether `start` compares its answer with a reference."""

    def start(self, cutoff_seconds: float | None) -> float:
        """Loads it, calls it once, checks the answer, and gives that call's seconds. May raise CutOff."""

    def sample(self, calls: int, warm_up: bool) -> float:
        """Mean seconds of `calls` calls, after one untimed call if `warm_up`."""

    def check_again(self) -> None:
        """Poisons the outputs, calls it once more in the process that was timed, and checks the answer."""

    def close(self) -> None: ...


class Sampler:
    """A subject, with the size of its samples and its latest ones."""

    def __init__(self, open_subject: Callable[[], Subject], timing: Timing, key: object = None) -> None:
        self.identity = (key, timing)
        self._open, self._cold = open_subject, timing.cold
        self.subject = open_subject()
        self.predictable = self.subject.predictable
        # Each call of a whole program is a new process: none warms the next, and none is too short to time.
        self._starts_afresh: bool = getattr(self.subject, "starts_afresh", False)
        self.calls = 1
        self.first_seconds = 0.0
        self.settled = True
        self.recent: list[float] = []
        self.sampled_at = float("-inf")

    def start(self, cutoff_seconds: float | None = None) -> None:
        self.first_seconds = self.subject.start(cutoff_seconds)

    @property
    def movable(self) -> bool:
        return self.predictable and self.recent[-1] < rules.LONGEST_MOVED_CALL_SECONDS

    def restart(self) -> None:
        self.subject = self._open()
        self.start()

    def calibrate(self) -> float:
        """Sizes the samples from warm calls, since the first call may have been far slower. Gives one."""
        seconds = self.first_seconds
        if self._starts_afresh:
            self.recent = [seconds]
            return seconds if seconds > rules.STEADY_RUN_SECONDS else self.sample()
        if rules.calls_per_sample(seconds) == 1:
            seconds = self.sample()
            if seconds > rules.WARMING_CALL_SECONDS:
                return seconds
        while True:
            self.calls = min(rules.calls_per_sample(seconds), MAX_COLD_CALLS if self._cold else 1 << 62)
            seconds = self.sample()
            if (
                self.calls * seconds > rules.SAMPLE_SECONDS / 2
                or rules.calls_per_sample(seconds) <= self.calls
            ):
                return seconds
            if self._cold and self.calls == MAX_COLD_CALLS:
                return seconds

    def warm_up(self, least_seconds: float = rules.WARM_UP_SECONDS) -> None:
        """Runs it for `least_seconds`, and on until its time stops falling. Cold timing has no warm-up."""
        samples: list[float] = []
        spent = self.calls * self.recent[-1]
        while not (self._cold or self._starts_afresh) and (
            spent < least_seconds
            or (not rules.has_settled(samples) and spent < rules.LONGEST_WARM_UP_SECONDS)
        ):
            samples.append(self.sample())
            spent += max(self.calls * samples[-1], rules.SAMPLE_SECONDS)
        self.settled = rules.has_settled(samples)

    def settle(self, least_seconds: float = rules.WARM_UP_SECONDS) -> None:
        """The warm-up that it needs on a core that is warm already."""
        if not self.predictable:
            self.warm_up(least_seconds if self.subject.interpreted else rules.COMPILED_WARM_UP_SECONDS)

    def sample(self) -> float:
        # A rival has just had the core; only a long call makes the cost of taking it back negligible.
        seconds = max(self.subject.sample(self.calls, warm_up=self.calls > 1), 1e-12)
        self.recent = [*self.recent[-2:], seconds]
        return seconds

    def check_again(self) -> None:
        """Hand-written code may have stopped working at some point in its timed calls."""
        if not self.predictable:
            self.subject.check_again()

    def close(self) -> None:
        self.subject.close()
