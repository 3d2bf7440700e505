"""Failures, typed where they happen: the candidate's own, or its surroundings'."""

from collections.abc import Iterable

from tunefarm.records.lines import Trial
from tunefarm.records.results import BuildResult, MeasureResult
from tunefarm.records.status import Cause, MeasureErrorNo, Stage

STRICT_ADVICE = "If such inputs never come, allow this with Workload(strict=False)."


class CandidateFailure(Exception):
    """The candidate's own fault. It ends as a result, not as an error."""

    def __init__(
        self, error_no: MeasureErrorNo, stage: Stage, cause: Cause, message: str, output: str = ""
    ) -> None:
        super().__init__(message)
        self.signal: int | None = None
        self.error_no, self.stage, self.cause, self.output = error_no, stage, cause, output

    @classmethod
    def of(cls, result: MeasureResult | BuildResult) -> "CandidateFailure":
        stage, cause = Stage(result.stage or Stage.RUN), Cause(result.cause or Cause.EXCEPTION)
        failure = cls(result.error_no, stage, cause, result.error_msg, result.output)
        failure.signal = result.signal if isinstance(result, MeasureResult) else None
        return failure

    def result(self) -> MeasureResult:
        return MeasureResult(
            error_no=self.error_no,
            error_msg=str(self),
            stage=self.stage.value,
            cause=self.cause.value,
            signal=self.signal,
            output=self.output,
        )


def timed_out(limit_seconds: float, output: str = "") -> CandidateFailure:
    message = (
        f"TIMEOUT: still running after the limit of {limit_seconds:g} s. "
        "If it needs longer, raise --run-timeout (the runner's timeout)."
    )
    return CandidateFailure(MeasureErrorNo.RUN_TIMEOUT, Stage.RUN, Cause.TIMEOUT, message, output)


def farm_fault(cause: Cause, message: str, device: str = "") -> MeasureResult:
    """The result of an attempt that says nothing about the candidate."""
    return MeasureResult(
        error_no=MeasureErrorNo.UNKNOWN_ERROR,
        error_msg=message,
        stage=Stage.FARM.value,
        cause=cause.value,
        device=device,
    )


def artifact_gone(error: OSError) -> MeasureResult:
    return farm_fault(Cause.EXCEPTION, f"The artifact cannot be read ({error}). Build it again.")


def withdrawn(reason: str) -> MeasureResult:
    """The result of a candidate that its workload no longer has."""
    return CandidateFailure(
        MeasureErrorNo.INSTANTIATION_ERROR, Stage.INSTANTIATE, Cause.WITHDRAWN, reason
    ).result()


def stress_failure(trials: Iterable[Trial]) -> str:
    """Why there is no winner, if that is because candidates fail on stress inputs."""
    for result in (each.result for each in trials):
        if result.is_known_to_fail or STRICT_ADVICE in result.error_msg:
            return f"There is no winner. {result.error_msg or ' '.join([*result.caveats, STRICT_ADVICE])}"
    return ""
