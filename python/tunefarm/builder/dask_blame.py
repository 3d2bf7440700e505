"""Whether a build that failed on a Dask worker is the candidate's fault. Plain logic that is told the time.

A failure stands only if that worker then builds a candidate that is known to be good. Until one is known, the
control is a small C function, which proves less, so other workers give their opinions too.
"""

from collections.abc import Collection
from dataclasses import dataclass

from tunefarm.support import surroundings

_OPINIONS = 3  # The most workers that a candidate's failure is tried on.
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 2.0, 300.0


@dataclass(frozen=True)
class _Sickness:
    reason: str
    lasts_at: float  # From then on, it is no passing fault.
    rest_seconds: float
    due_at: float  # For another control.


class Workers:
    """The cluster's workers by address, and those of them that are set aside."""

    def __init__(self, threads: dict[str, int]) -> None:
        self.threads = threads
        self._sick: dict[str, _Sickness] = {}

    def is_aside(self, address: str) -> bool:
        return address in self._sick

    def places(self, tried: Collection[str] = ()) -> set[str] | None:
        """Where a build may go: to healthy workers, and new ones for choice. None means anywhere."""
        healthy = self.threads.keys() - self._sick.keys()
        chosen = healthy.difference(tried) or healthy
        return None if chosen == self.threads.keys() else chosen

    def failed_control(self, address: str, reason: str, now: float, may_pass: bool) -> None:
        """A fault that `may_pass`, such as a full disk, is waited for if no other worker is healthy."""
        lasts_at, rest = now + may_pass * surroundings.LASTING_SECONDS, _FIRST_REST_SECONDS
        if before := self._sick.get(address):
            lasts_at = before.lasts_at
            rest = min(2 * before.rest_seconds, _LONGEST_REST_SECONDS) if now > lasts_at else rest
        self._sick[address] = _Sickness(reason, lasts_at, rest, now + rest)

    def passed_control(self, address: str) -> None:
        self._sick.pop(address, None)

    def due(self, now: float) -> list[str]:
        """Those that have rested, and get another control."""
        return [each for each in self.threads if each in self._sick and now >= self._sick[each].due_at]

    def lasting_fault(self, now: float) -> str | None:
        """If every worker is set aside and none is likely to recover: one of them, and why."""
        if not self.threads or any(
            each not in self._sick or now < self._sick[each].lasts_at for each in self.threads
        ):
            return None
        return f"At {(address := min(self.threads))}: {self._sick[address].reason}"

    def stands(self, tried: list[str], is_result: bool, had_known_good: bool) -> bool:
        """Whether a failure stands, on workers that have `tried` it and then passed their controls.

        What is not a result would end the run, so every worker is asked first.
        """
        untried = self.threads.keys() - self._sick.keys() - set(tried)
        if is_result:
            return had_known_good or not untried or len(tried) >= _OPINIONS
        return not untried and len(tried) > 1
