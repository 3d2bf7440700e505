"""A Skyline entry file's iteration, broken down by operator."""

import msgspec

from tunefarm.records.failures import CandidateFailure
from tunefarm.studies.candidates import CodeCandidate, StudyCandidate
from tunefarm.studies.study import Study


class Operator(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    place: str
    forward_seconds: float
    backward_seconds: float
    weight_bytes: int
    activation_bytes: int


def is_skyline(candidate: StudyCandidate) -> bool:
    return isinstance(candidate, CodeCandidate) and candidate.order["kind"] == "skyline"


def operators_of(study: Study, candidate: StudyCandidate) -> tuple[Operator, ...]:
    try:
        operators = msgspec.convert(study.read(candidate, "operators"), tuple[Operator, ...])
    except CandidateFailure as failure:  # The sweep stands without it.
        study.emit("warning", message=f"The iteration could not be broken down by operator: {failure}")
        return ()
    study.emit("operators", operators=operators)
    return operators
