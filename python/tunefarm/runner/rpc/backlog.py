"""A runner's open requests, and which device may take which. Any thread may use it."""

import logging
import threading
import time
from collections.abc import Hashable

import msgspec

from tunefarm.protocol.requests import Describe, Measured, Reply
from tunefarm.records.failures import farm_fault
from tunefarm.records.status import Cause
from tunefarm.runner.rpc.link import Link
from tunefarm.runner.rpc.pending import PendingRequest, is_withheld, may_retry
from tunefarm.runner.rpc.roster import ALL_WORK, Roster
from tunefarm.support.errors import SetupError, TunefarmError
from tunefarm.support.text import printable

_CLOSED = "The runner was closed during the measurement."
_MAX_FAULTS = 12

_logger = logging.getLogger("tunefarm")


class Backlog:
    def __init__(self, key: str, retries: int) -> None:
        self._retries = retries
        self.changed = threading.Condition()  # Guards what follows.
        self.roster = Roster(key)
        self.queue: list[PendingRequest] = []
        self.open: set[PendingRequest] = set()  # Queued or being measured.
        self.links: set[Link] = set()
        self.closed = False
        self.scope: Hashable = ALL_WORK  # The latest request's.
        self.waited_seconds = 0.0
        self.trouble = ""  # The latest, for messages about waiting.
        self._on_trial: PendingRequest | None = None  # Suspects go one at a time, or two could end the farm.
        self._warned: set[str] = set()

    def devices(self, pending: PendingRequest | None = None, without: str = "") -> int:
        """How many could take it. Sessions count even while the tracker is away."""
        scope, now = pending.scope if pending else self.scope, time.monotonic()
        with self.changed:
            excluded = {without, *self.roster.excluded(scope, now)}
            linked = sum(link.lease.address not in excluded for link in self.links)
            return max(self.roster.usable(scope, now, [without]), linked)

    def has_untried_device(self, pending: PendingRequest, besides: str = "") -> bool:
        with self.changed:
            return bool(self.roster.usable(pending.scope, time.monotonic(), {*pending.tried, besides}))

    def useless(self) -> frozenset[str]:
        """The devices that could take none of the open requests."""
        with self.changed:
            scopes = {pending.scope for pending in self.open} or {self.scope}
            return frozenset(
                set.intersection(*(self.roster.excluded(each, time.monotonic()) for each in scopes))
            )

    def wants_a_lease(self) -> bool:
        with self.changed:
            held = [link.lease.address for link in self.links]
            unplaced = (not any(self._suits(pending, address) for address in held) for pending in self.queue)
            return len(self.open) > len(held) or any(unplaced)

    def add(self, pending: PendingRequest) -> None:
        with self.changed:
            self.open.add(pending)
            self.scope = self.scope if isinstance(pending.request, Describe) else pending.scope
            self.requeue(pending)

    def requeue(self, pending: PendingRequest, rather_than: str = "") -> None:
        with self.changed:
            self._end_trial(pending)
            if rather_than:
                pending.prefer_another(rather_than, time.monotonic())
            if self.closed:
                self.settle(pending, TunefarmError(_CLOSED))
            elif pending in self.open:
                self.queue.append(pending)
                self.changed.notify_all()

    def take(self, address: str, wait_seconds: float) -> PendingRequest | None:
        def suitable() -> PendingRequest | None:
            fitting = (each for each in self.queue if self._suits(each, address))
            return next((each for each in fitting if not (each.is_suspect and self._on_trial)), None)

        with self.changed:
            self.changed.wait_for(lambda: self.closed or suitable(), wait_seconds)
            while (pending := suitable()) is not None:
                self.queue.remove(pending)
                self.waited_seconds = 0.0
                if not is_withheld(pending, self.devices(pending)):
                    self._on_trial = pending if pending.is_suspect else self._on_trial
                    return pending
                self._give_up(
                    pending,
                    f"It has taken {pending.lost_before + pending.lost_now} device(s) down, and is kept off "
                    "those that are left. To measure it all the same, give --retry-failed.",
                )
            return None

    def settle(self, pending: PendingRequest, outcome: Reply | BaseException) -> None:
        with self.changed:
            self._end_trial(pending)
            if pending not in self.open:
                return
            self.open.remove(pending)
        if isinstance(outcome, BaseException):
            pending.reply.set_exception(outcome)
        else:
            pending.reply.set_result(outcome)

    def fail_all(self, error: BaseException) -> None:
        with self.changed:
            self.queue.clear()
            for pending in list(self.open):
                self.settle(pending, error)
            self.changed.notify_all()

    def close(self) -> None:
        with self.changed:
            self.closed = True
            self.fail_all(TunefarmError(_CLOSED))

    # What devices do with requests

    def served(self, pending: PendingRequest, address: str, reply: Reply) -> None:
        pending.served_by = address
        if not isinstance(pending.request, Describe):
            with self.changed:
                self.roster.served(address, pending.scope)
        self.settle(pending, reply)

    def refused(self, pending: PendingRequest | None, address: str, refusal: SetupError) -> None:
        """With no `pending`, the device can take none."""
        with self.changed:
            if self.roster.leave_out(address, pending.scope if pending else ALL_WORK):
                self.trouble = f"The device at {address} is left out. {refusal}"
                self._warn_once(self.trouble)
                if pending:
                    self.requeue(pending)
            elif pending:
                self.settle(pending, refusal)
            else:
                self.fail_all(refusal)

    def faulted(self, pending: PendingRequest, address: str, reason: str) -> None:
        """The device failed a control while it had `pending`."""
        pending.faults += 1
        if pending.faults < _MAX_FAULTS:
            self.requeue(pending, rather_than=address)
        else:
            message = f"Every device that it was sent to failed a control: {reason}"
            self.settle(pending, Measured(result=farm_fault(Cause.EXCEPTION, message, address)))

    def set_aside(self, address: str, reason: str) -> None:
        with self.changed:
            self.roster.failed_control(address, reason, time.monotonic())
            self.trouble = f"The device at {address} is set aside, since it fails its control: {reason}"
            self._warn_once(self.trouble)

    def lost(self, pending: PendingRequest, address: str, reason: str, *, went_down: bool) -> None:
        with self.changed:
            pending.lost_on.append(address)
            pending.lost_now += went_down
            if went_down:
                self.roster.went_down(address, time.monotonic())
            if may_retry(pending, self._retries, self.devices(pending, without=address)):
                self.requeue(pending, rather_than=address)
            else:
                where = ", then ".join(pending.lost_on)
                self._give_up(pending, f"Lost the device under this candidate at {where}: {reason}")

    def _give_up(self, pending: PendingRequest, message: str) -> None:
        fault = farm_fault(Cause.DEVICE_LOST, message, "".join(pending.lost_on[-1:]))
        if lost := pending.lost_before + pending.lost_now:
            self._warn_once(f"A candidate is not measured, since devices go down under it. {message}")
        self.settle(pending, Measured(result=msgspec.structs.replace(fault, devices_lost=lost)))

    def _suits(self, pending: PendingRequest, address: str) -> bool:
        now = time.monotonic()
        if address in self.roster.excluded(pending.scope, now):
            return False
        return not (
            address in pending.tried and now < pending.detour_until and self.has_untried_device(pending)
        )

    def _end_trial(self, pending: PendingRequest) -> None:
        if self._on_trial is pending:
            self._on_trial = None
            self.changed.notify_all()

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _logger.warning(printable(message))
