"""Taking samples of one loaded candidate: their size, its warm-up, and its time as deployed."""

import math
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

from tunefarm.timing import rules
from tunefarm.timing.settings import Timing
from tunefarm.timing.subject import Recheckable, Subject

MAX_COLD_CALLS = 8  # Each costs an eviction, which may take far longer than the call.


class Sampler:
    """A subject, with the size of its samples and its latest ones."""

    def __init__(self, open_subject: Callable[[Any, Timing], Subject], key: object, timing: Timing) -> None:
        self.identity = (key, timing)
        self._open = partial(open_subject, key, timing)
        self.subject = self._open()
        self.predictable = self.subject.predictable
        self.cold = timing.cold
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
        if rules.calls_per_sample(seconds) == 1:
            seconds = self.sample()
            if seconds > rules.WARMING_CALL_SECONDS:
                return seconds
        while True:
            self.calls = min(rules.calls_per_sample(seconds), MAX_COLD_CALLS if self.cold else 1 << 62)
            seconds = self.sample()
            if (
                self.calls * seconds > rules.SAMPLE_SECONDS / 2
                or rules.calls_per_sample(seconds) <= self.calls
            ):
                return seconds
            if self.cold and self.calls == MAX_COLD_CALLS:
                return seconds

    def warm_up(self, least_seconds: float = rules.WARM_UP_SECONDS) -> None:
        """Runs it for `least_seconds`, and on until its time stops falling. Cold timing has no warm-up."""
        samples: list[float] = []
        spent = self.calls * self.recent[-1] if not self.cold else least_seconds
        while spent < least_seconds or (
            not rules.has_settled(samples) and spent < rules.LONGEST_WARM_UP_SECONDS
        ):
            samples.append(self.sample())
            spent += max(self.calls * samples[-1], rules.SAMPLE_SECONDS)
        self.settled = rules.has_settled(samples)

    def sample(self) -> float:
        # A rival has just had the core; only a long call makes the cost of taking it back negligible.
        seconds = max(self.subject.sample(self.calls, warm_up=self.calls > 1), 1e-12)
        self.recent = [*self.recent[-2:], seconds]
        return seconds

    def check_again(self) -> None:
        """Hand-written code may have stopped working at some point in its timed calls."""
        if not self.predictable and isinstance(self.subject, Recheckable):
            self.subject.check_again()

    def close(self) -> None:
        self.subject.close()


def deployed_samples(open_subject: Callable[[], Subject | None], timing: Timing) -> list[float]:
    """Of a winner that runs alone. Empty if the device cannot load it as a user's program will."""
    samples: list[float] = []
    for _ in range(rules.DEPLOYED_PROCESSES):
        if (subject := open_subject()) is None:
            break
        with closing(Sampler(partial(_opened, subject), None, timing)) as sampler:
            sampler.start()
            sampler.calibrate()
            # Where its arrays happen to lie is luck, which several processes share out if they are cheap.
            processes = rules.DEPLOYED_PROCESSES if sampler.movable else 1
            sampler.warm_up(
                rules.DEPLOYED_WARM_UP_SECONDS if sampler.predictable else rules.CONFIRM_WARM_UP_SECONDS
            )
            count = math.ceil(rules.deployed_sample_count(sampler.recent[-1]) / processes)
            samples += [sampler.sample() for _ in range(count)]
            sampler.check_again()
        if processes == 1:
            break
    return samples


def _opened(subject: Subject, key: object, timing: Timing) -> Subject:
    return subject
