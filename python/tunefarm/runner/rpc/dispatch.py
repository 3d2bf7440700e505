"""Spreads requests over a farm: one thread per device, each holding a lease while there is work for it."""

import contextlib
import logging
import math
import os
import platform
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from tunefarm.checking.arguments import Blobs
from tunefarm.farm.client import Lease, TrackerClient, TrackerError
from tunefarm.farm.tls import Folder
from tunefarm.farm.wire import Demand
from tunefarm.pool import Worker, WorkerDied
from tunefarm.protocol.requests import Describe, Description, Measured, Reply, Request
from tunefarm.records.failures import farm_fault
from tunefarm.records.status import Cause
from tunefarm.runner.rpc import client
from tunefarm.runner.rpc.attempt import Attempts
from tunefarm.runner.rpc.backlog import Backlog
from tunefarm.runner.rpc.failures import DeviceLost
from tunefarm.runner.rpc.link import Link, new_worker
from tunefarm.runner.rpc.pending import PendingRequest
from tunefarm.support import surroundings
from tunefarm.support.errors import SetupError, unknown_name
from tunefarm.support.surroundings import MachineFault
from tunefarm.support.text import printable

_KEY_GRACE_SECONDS = 5.0  # For devices that were started together with the job.
_SURVEY_SECONDS = 1.0
_SILENT_WAIT_SECONDS = 10.0  # Any longer with no word, and waiting for a device looks like a hang.
_LINGER_SECONDS = 10.0  # How long an idle lease that nobody else wants is kept for the next batch.
_LINGER_FACTOR = 5  # Or so many times its longest request, if that is more.
_STOCK_TURN_SECONDS = 3.0
_STOCK_LINGER_SECONDS = 0.25
_PAUSE_SECONDS = 0.25
_MOST_DESCRIBED = 5


@dataclass(frozen=True)
class Farm:
    host: str
    port: int
    key: str
    priority: int
    max_devices: int
    tls: Folder | None
    wait_seconds: float
    retries: int

    def tracker(self, timeout: float = 10.0) -> TrackerClient:
        return TrackerClient(self.host, self.port, tls=self.tls, timeout=timeout)


class Dispatcher:
    def __init__(self, farm: Farm) -> None:
        self._farm = farm
        self._client = f"{platform.node()[:100]}/{os.getpid()}-{secrets.token_hex(2)}"
        self._backlog = Backlog(farm.key, farm.retries)
        self._attempts = Attempts(self._backlog)
        self._changed = self._backlog.changed  # Guards what follows.
        self._workers: list[Worker] = []
        self._threads: list[threading.Thread] = []
        self._ready_since = math.inf  # Until a worker has imported TVM, the delay is ours, not the farm's.
        self._failing_seconds = 0.0  # How long requests have waited while every device failed its control.
        self._described: dict[str, Description] = {}
        self._spawn(self._manage)

    @property
    def width(self) -> int:
        """How many requests can be under way at once."""
        return max(1, min(self._backlog.devices(), self._farm.max_devices))

    def submit(self, request: Request, blobs: Blobs, devices_lost: int = 0) -> Future[Reply]:
        """`devices_lost` went down under its program in earlier runs."""
        self._backlog.add(pending := PendingRequest(request, blobs, lost_before=devices_lost))
        return pending.reply

    def describe(self, device_type: str) -> Description | None:
        """The commonest kind among a few devices, so that an odd one does not choose the run's target.

        From then on, devices of another model are left out.
        """
        seen: dict[str, Description] = {}
        while device_type not in self._attempts.kinds and len(seen) < min(
            _MOST_DESCRIBED, self._farm.max_devices
        ):
            pending = PendingRequest(Describe(device_type=device_type), {})
            for address in seen:
                pending.prefer_another(address, time.monotonic())
            if seen and not self._backlog.has_untried_device(pending):
                break
            self._backlog.add(pending)
            if not isinstance(reply := pending.reply.result(), Description) or pending.served_by in seen:
                break
            seen[pending.served_by] = reply
        if seen:
            kinds = Counter((each.model, each.cpu_features) for each in seen.values())
            self._attempts.kinds[device_type] = max(
                seen.values(),
                key=lambda each: (
                    kinds[each.model, each.cpu_features],
                    len(each.cpu_features),
                    each.fingerprint,
                ),
            )
        return self._attempts.kinds.get(device_type)

    def close(self) -> None:
        with self._changed:
            self._backlog.close()
            workers = list(self._workers)
        for worker in workers:
            worker.close()
        deadline = time.monotonic() + 1  # One that is stuck on a frozen tracker ends at its own deadline.
        for thread in list(self._threads):
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))

    # The manager: follows the farm's size, and holds the deadlines on waiting

    def _spawn(self, target: Callable[..., None], *arguments: object) -> None:
        self._threads.append(
            threading.Thread(target=target, args=arguments, daemon=True, name="tunefarm-rpc")
        )
        self._threads[-1].start()

    def _manage(self) -> None:
        backlog, seen, began = self._backlog, False, None
        with self._farm.tracker(timeout=5) as tracker:
            while not backlog.closed:
                with self._changed:
                    self._changed.wait_for(lambda: backlog.closed or backlog.open)
                before = time.monotonic()
                began = began or before
                try:
                    seen = self._survey(tracker, required=not seen) or seen
                except SetupError as error:
                    backlog.trouble = str(error)
                    if not seen and before - began >= min(_KEY_GRACE_SECONDS, self._farm.wait_seconds):
                        backlog.fail_all(error)
                        began = None
                with self._changed:
                    while seen and not backlog.closed and len(self._workers) < self.width:
                        self._workers.append(new_worker())
                        self._spawn(self._serve_leases, self._workers[-1])
                    self._changed.notify_all()  # Rests and detours end with time, not with an event.
                    self._changed.wait_for(
                        lambda: backlog.closed, _SURVEY_SECONDS if seen else _PAUSE_SECONDS
                    )
                    if seen:
                        self._count_waiting(max(time.monotonic() - max(before, self._ready_since), 0))

    def _survey(self, tracker: TrackerClient, *, required: bool) -> bool:
        status, key = tracker.status(), self._farm.key
        with self._changed:
            self._backlog.roster.survey(status)
        if required and not (key in status.queues and status.queues[key].total):
            keys = [name for name, other in status.queues.items() if other.total]
            cause = unknown_name("device key", key, keys) if keys else "The tracker has no devices."
            raise SetupError(
                f"{cause} To offer one, run: tunefarm device --tracker {tracker.address} --key {key}"
            )
        return True

    def _count_waiting(self, seconds: float) -> None:
        backlog, farm = self._backlog, self._farm
        failing = backlog.roster.failing_everywhere(backlog.scope)
        self._failing_seconds = self._failing_seconds + seconds if failing else 0.0
        waited = max(self._failing_seconds, backlog.waited_seconds + seconds)
        has_lasted = self._failing_seconds > 2 * surroundings.LASTING_SECONDS
        if failing and (has_lasted or waited > farm.wait_seconds):
            self._failing_seconds = backlog.waited_seconds = 0.0
            backlog.fail_all(
                SetupError(
                    f"No device with key {farm.key!r} can run a known-good program. {failing} "
                    "No candidate was blamed; the same command resumes."
                )
            )
        if backlog.queue and not backlog.links:
            if backlog.waited_seconds < _SILENT_WAIT_SECONDS <= backlog.waited_seconds + seconds:
                logging.getLogger("tunefarm").warning(printable(self._waiting_notice()))
            backlog.waited_seconds += seconds
        if backlog.waited_seconds > farm.wait_seconds:
            backlog.waited_seconds = 0.0  # The next batch gets a whole wait of its own.
            message = (
                f"No device with key {farm.key!r} could be had in {farm.wait_seconds:g} s. "
                f"See `tunefarm status`, or raise the runner's wait_timeout. {backlog.trouble}"
            )
            while backlog.queue:
                backlog.settle(
                    backlog.queue.pop(), Measured(result=farm_fault(Cause.NO_DEVICE, message.strip()))
                )

    def _waiting_notice(self) -> str:
        farm = self._farm
        why = "none is free" if self._backlog.devices() else "none is on offer"
        return (
            f"Waiting up to {farm.wait_seconds:g} s for a device with key {farm.key!r}: {why}. "
            f"See `tunefarm status`. {self._backlog.trouble}"
        ).strip()

    # A device's thread

    def _serve_leases(self, worker: Worker) -> None:
        backlog = self._backlog
        with self._farm.tracker(timeout=5) as tracker:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: backlog.closed or backlog.wants_a_lease())
                if backlog.closed:
                    return
                try:
                    if lease := self._lease(worker, tracker):
                        self._hold(lease, worker, tracker)
                except TrackerError as error:
                    backlog.trouble = str(error)
                    time.sleep(_PAUSE_SECONDS)
                except Exception as error:  # A broken set-up or a bug: the caller must hear of either.
                    backlog.fail_all(error)

    def _lease(self, worker: Worker, tracker: TrackerClient) -> Lease | None:
        backlog, farm = self._backlog, self._farm
        with contextlib.suppress(WorkerDied):  # Killed from outside; the next call starts another.
            worker.call(client.ready)  # A granted device does not wait long for its client.
        with self._changed:
            self._ready_since = min(self._ready_since, time.monotonic())
        useless = backlog.useless()
        return (
            None
            if backlog.closed
            else tracker.lease(
                farm.key,
                wait_seconds=max(farm.wait_seconds, 1),
                priority=farm.priority,
                client=self._client,
                cancelled=lambda: backlog.closed or not backlog.open or backlog.useless() != useless,
                avoid=useless,
            )
        )

    def _hold(self, lease: Lease, worker: Worker, tracker: TrackerClient) -> None:
        backlog, address = self._backlog, lease.address
        with self._changed:
            seconds = max((each.stock_seconds for each in backlog.open), default=0) + _STOCK_TURN_SECONDS
        link, failure, failed_control, measured = None, None, False, 0
        try:
            link = Link(worker, lease, seconds, self._farm.tls)
            if address not in backlog.useless():  # A stock tracker grants those too.
                # A stock server compiles a probe to answer, so ask it only once.
                device = self._described[address] = (
                    link.is_stock and self._described.get(address)
                ) or link.describe()
                with self._changed:
                    backlog.links.add(link)
                measured = self._serve(link, device)
        except DeviceLost as loss:
            failure = str(loss)
            backlog.trouble = f"The device at {address} failed: {failure}"
            self._described.pop(address, None)
        except MachineFault as fault:
            failure, failed_control = str(fault), True
            backlog.set_aside(address, failure)
        except SetupError as refusal:
            backlog.refused(None, address, refusal)
        finally:
            with self._changed:
                backlog.links.discard(link)
                self._changed.notify_all()
            # Before the session ends, or the device could be granted again first.
            if not backlog.closed and (failure or measured):
                with contextlib.suppress(TrackerError):
                    tracker.report(address, failure=failure, measured=measured, failed_control=failed_control)
            worker.kill()
        if failure or address in backlog.useless():
            time.sleep(_PAUSE_SECONDS)

    def _serve(self, link: Link, device: Description) -> int:
        """Works until the lease should go back. Counts the candidates that the device will not report."""
        backlog, measured, busy_at = self._backlog, 0, time.monotonic()
        linger = _STOCK_LINGER_SECONDS if link.is_stock else _LINGER_SECONDS
        while not backlog.closed:
            if (pending := backlog.take(link.lease.address, _PAUSE_SECONDS)) is None:
                if time.monotonic() - busy_at > linger or link.lease.address in backlog.useless():
                    break
                if link.renew(0).demand is not Demand.NONE:
                    break
                continue
            # A session's first request does not pay for connecting, or a slow board would never get one.
            if link.is_stock and pending.stock_seconds > (link.seconds_left if measured else link.seconds):
                backlog.requeue(pending)
                break
            began = time.monotonic()
            goes_on = self._attempts.make(pending, link, device)
            if not link.is_stock:  # A new session would have to be sent large arguments again.
                linger = max(linger, _LINGER_FACTOR * (time.monotonic() - began))
            measured += link.is_stock and not isinstance(pending.request, Describe)
            busy_at = time.monotonic()
            if not goes_on:
                break
        return measured
