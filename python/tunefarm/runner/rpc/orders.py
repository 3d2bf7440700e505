"""Requests waiting for a device, and the policy on trying one again. No I/O."""

from concurrent.futures import Future
from dataclasses import dataclass, field

from tunefarm.checking.arguments import Blobs
from tunefarm.protocol.requests import Measure, Measured, Reply, Work
from tunefarm.records.status import Cause


@dataclass(eq=False)
class Order:
    request: Work
    blobs: Blobs
    reply: Future[Reply] = field(default_factory=Future)
    lost_on: list[str] = field(default_factory=list)  # The devices that went down while they had it.
    doubts: int = 0  # Failures that were set aside as possibly the device's.

    @property
    def stock_seconds(self) -> float:
        """How much of a stock server's session it may need."""
        request = self.request
        linking = 10.0 * sum(program.format != "so" for program in request.programs)
        timeouts = 2 if isinstance(request, Measure) else 2 + len(request.programs)
        return timeouts * request.timing.timeout + request.timing.cooldown_interval + linking + 2


def may_retry(order: Order, retries: int, devices_left: int) -> bool:
    """One loss points at the device. Two point at the candidate, which is kept off the last device."""
    losses = len(order.lost_on)
    return losses <= retries and (losses == 1 or devices_left > 1)


def is_doubtful(order: Order, reply: Reply, *, stalled: bool) -> bool:
    """Whether a bad result may be the device's doing, and so is worth another measurement."""
    if not isinstance(reply, Measured):
        return False
    result = reply.result
    if stalled and (result.lower_bound or result.cause == Cause.TIMEOUT):
        return True
    # Kernels do not send themselves these signals; people and service managers do.
    from_outside = result.cause == Cause.SIGNAL and any(
        name in result.error_msg for name in ("SIGKILL", "SIGTERM")
    )
    return from_outside and order.doubts == 0
