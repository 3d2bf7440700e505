"""Requests waiting for a device, and the policy on trying one again. No I/O."""

from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field

from tunefarm.checking.arguments import Blobs
from tunefarm.protocol.requests import Check, Describe, Measure, Measured, Read, Reply, Request, elements_of
from tunefarm.records.status import Cause
from tunefarm.runner.rpc.roster import ALL_WORK

_LINK_SECONDS = 10.0  # For a device to link a program, or to compile our probe.
_SLOWEST_TRANSFER = 1e6  # Elements a second, to a stock server and back.
_DETOUR_SECONDS = 5.0  # How long a request waits for another device than those that it has tried.
_MOST_DEVICES_LOST = 2  # A candidate that has taken more down is sent to no other.


@dataclass(eq=False)
class PendingRequest:
    request: Request
    blobs: Blobs
    reply: Future[Reply] = field(default_factory=Future)
    lost_on: list[str] = field(default_factory=list)  # The devices whose session ended while they had it.
    doubts: int = 0  # Failures that were set aside as possibly the device's.
    lost_before: int = 0  # Devices that went down under it in earlier runs.
    lost_now: int = 0  # Those of `lost_on` whose server went with the session.
    faults: int = 0  # How often its device failed a control.
    tried: set[str] = field(default_factory=set)
    detour_until: float = 0.0
    served_by: str = ""

    @property
    def scope(self) -> Hashable:
        """The same for requests that a device will either all take or all refuse."""
        request = self.request
        if isinstance(request, Describe):
            return ALL_WORK
        problem, formats = request.problem, frozenset(program.format for program in request.programs)
        kind = request.meter if isinstance(request, Read) else ""
        return problem.key, problem.machine, frozenset(problem.cpu_features), formats, kind

    @property
    def is_suspect(self) -> bool:
        """Whether it may take its next device down."""
        return bool(self.lost_before or self.lost_now)

    @property
    def stock_seconds(self) -> float:
        """How much of a stock server's session it may need."""
        request = self.request
        if isinstance(request, Describe):
            return _LINK_SECONDS
        linking = _LINK_SECONDS * sum(program.format != "so" for program in request.programs)
        brief = isinstance(request, Measure) or (isinstance(request, Check) and request.seconds is not None)
        steps = 2 if brief else 2 + len(request.programs)
        if isinstance(request, Check):  # The server compiles the harness.
            linking, steps = linking + _LINK_SECONDS, steps + (not brief) * (len(request.input_sets) + 12)
        step_seconds = request.timing.timeout + elements_of(request.problem) / _SLOWEST_TRANSFER
        return steps * step_seconds + request.timing.cooldown_interval + linking + 2

    def prefer_another(self, address: str, now: float) -> None:
        self.tried.add(address)
        self.detour_until = now + _DETOUR_SECONDS


def may_retry(pending: PendingRequest, retries: int, devices_left: int) -> bool:
    """One loss points at the device. Two point at the candidate, which is kept off the last device."""
    losses = len(pending.lost_on) + pending.lost_before
    return losses <= retries and (losses == 1 or devices_left > 1)


def is_withheld(pending: PendingRequest, devices: int) -> bool:
    """Whether it has taken too many devices down to be given one of `devices`."""
    if not pending.lost_before and pending.lost_now < 2:
        return False
    return devices <= 1 or pending.lost_before > _MOST_DEVICES_LOST


def is_doubtful(reply: Reply, *, stalled: bool) -> bool:
    """Whether a time limit may have run out because the device stood still."""
    if not (stalled and isinstance(reply, Measured)):
        return False
    return reply.result.lower_bound or reply.result.cause == Cause.TIMEOUT
