"""Requests waiting for a device, and the policy on trying one again. No I/O."""

import signal
from concurrent.futures import Future
from dataclasses import dataclass, field

from tunefarm.checking.arguments import Blobs
from tunefarm.protocol.requests import Check, Describe, Measure, Measured, Reply, Request
from tunefarm.records.status import Cause

_LINK_SECONDS = 10.0  # For a device to link a program, or to compile our probe.


@dataclass(eq=False)
class PendingRequest:
    request: Request
    blobs: Blobs
    reply: Future[Reply] = field(default_factory=Future)
    lost_on: list[str] = field(default_factory=list)  # The devices that went down while they had it.
    doubts: int = 0  # Failures that were set aside as possibly the device's.

    @property
    def stock_seconds(self) -> float:
        """How much of a stock server's session it may need."""
        request = self.request
        if isinstance(request, Describe):
            return _LINK_SECONDS
        linking = _LINK_SECONDS * sum(program.format != "so" for program in request.programs)
        brief = isinstance(request, Measure) or (isinstance(request, Check) and request.seconds is not None)
        timeouts = 2 if brief else 2 + len(request.programs)
        return timeouts * request.timing.timeout + request.timing.cooldown_interval + linking + 2


def may_retry(pending: PendingRequest, retries: int, devices_left: int) -> bool:
    """One loss points at the device. Two point at the candidate, which is kept off the last device."""
    losses = len(pending.lost_on)
    return losses <= retries and (losses == 1 or devices_left > 1)


def is_doubtful(pending: PendingRequest, reply: Reply, *, stalled: bool) -> bool:
    """Whether a bad result may be the device's doing, and so is worth another measurement."""
    if not isinstance(reply, Measured):
        return False
    result = reply.result
    if stalled and (result.lower_bound or result.cause == Cause.TIMEOUT):
        return True
    # Kernels do not send themselves these signals; people and service managers do.
    return result.signal in (signal.SIGKILL, signal.SIGTERM) and pending.doubts == 0
