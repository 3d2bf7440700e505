"""What the measuring routine needs of a loaded candidate, wherever that runs."""

from typing import Protocol, runtime_checkable


class CutOff(Exception):
    """The first call was stopped at its cut-off, after running for at least `seconds`."""

    def __init__(self, seconds: float) -> None:
        super().__init__(seconds)
        self.seconds = seconds


class Subject(Protocol):
    """One candidate with its arguments. Any method may raise CandidateFailure."""

    predictable: bool  # It always returns, and loads in about the time of a fork.
    checked: bool  # `start` compares its answer with a reference.
    flush: str | None  # How it empties the caches; known once it has started.

    def start(self, cutoff_seconds: float | None) -> float:
        """Loads it, calls it once, checks the answer, and gives that call's seconds. May raise CutOff."""

    def sample(self, calls: int, warm_up: bool) -> float:
        """Mean seconds of `calls` calls, after one untimed call if `warm_up`."""

    def close(self) -> None: ...


@runtime_checkable
class Recheckable(Protocol):
    def check_again(self) -> None:
        """Poisons the outputs, calls it once more in the process that was timed, and checks the answer."""
