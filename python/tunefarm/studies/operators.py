"""A Skyline entry file's iteration, broken down by operator."""

import msgspec

from tunefarm.records.failures import CandidateFailure
from tunefarm.studies.session import Session
from tunefarm.studies.subjects import PythonSubject, Subject


class Operator(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    place: str
    forward_seconds: float
    backward_seconds: float
    weight_bytes: int
    activation_bytes: int


def is_skyline(subject: Subject) -> bool:
    return isinstance(subject, PythonSubject) and subject.order["kind"] == "skyline"


def operators_of(session: Session, subject: Subject) -> tuple[Operator, ...]:
    assert isinstance(subject, PythonSubject)
    try:
        with session.lease(session.cores, subject.threads) as lease, subject.running(lease.cores) as process:
            operators = msgspec.convert(process.call("code.operators"), tuple[Operator, ...])
    except CandidateFailure as failure:  # The sweep stands without it.
        session.emit("warning", message=f"The iteration could not be broken down by operator: {failure}")
        return ()
    session.emit("operators", operators=operators)
    return operators
