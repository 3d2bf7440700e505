"""Spreads requests over a farm: one thread per device, each holding a lease while there is work for it."""

import contextlib
import logging
import math
import os
import platform
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

import msgspec

from tunefarm.checking.arguments import Blobs
from tunefarm.farm.client import TrackerClient, TrackerError
from tunefarm.farm.tls import Folder
from tunefarm.farm.wire import Demand
from tunefarm.pool import Worker
from tunefarm.protocol import description
from tunefarm.protocol.requests import Describe, Description, Measured, Met, Reply, Request
from tunefarm.records.failures import farm_fault
from tunefarm.records.results import MeasureResult
from tunefarm.records.status import Cause, MeasureErrorNo, Stage
from tunefarm.runner.rpc import client
from tunefarm.runner.rpc.failures import DeviceLost, StockSessionEnded
from tunefarm.runner.rpc.link import Link, new_worker
from tunefarm.runner.rpc.pending import PendingRequest, is_doubtful, may_retry
from tunefarm.support.errors import InputError, SetupError, TunefarmError, unknown_name
from tunefarm.support.text import printable

_KEY_GRACE_SECONDS = 5.0  # For devices that were started together with the job.
_SURVEY_SECONDS = 1.0
_SILENT_WAIT_SECONDS = 10.0  # Any longer with no word, and waiting for a device looks like a hang.
_LINGER_SECONDS = 10.0  # How long an idle lease that nobody else wants is kept for the next batch.
_STOCK_TURN_SECONDS = 3.0
_STOCK_LINGER_SECONDS = 0.25
_PAUSE_SECONDS = 0.25
_MAX_DOUBTS = 3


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
        self._changed = threading.Condition()  # Guards what follows.
        self._queue: list[PendingRequest] = []
        self._open: set[PendingRequest] = set()  # Queued or being measured.
        self._links: set[Link] = set()
        self._workers: list[Worker] = []
        self._threads: list[threading.Thread] = []
        self._closed = False
        self._devices = 0  # Usable ones under our key, as last seen.
        self._waited_seconds = 0.0
        self._ready_since = math.inf  # Until a worker has imported TVM, the delay is ours, not the farm's.
        self._trouble = ""
        self._described: dict[str, Description] = {}
        self._spawn(self._manage)

    @property
    def width(self) -> int:
        """How many requests can be under way at once."""
        return max(1, min(max(self._devices, len(self._links)), self._farm.max_devices))

    def submit(self, request: Request, blobs: Blobs) -> Future[Reply]:
        pending = PendingRequest(request, blobs)
        with self._changed:
            self._open.add(pending)
            self._requeue(pending)
        return pending.reply

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._fail_all(TunefarmError("The runner was closed during the measurement."))
            workers = list(self._workers)
        for worker in workers:
            worker.close()
        deadline = time.monotonic() + 1  # One that is stuck on a frozen tracker ends at its own deadline.
        for thread in list(self._threads):
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))

    # The queue

    def _requeue(self, pending: PendingRequest) -> None:
        with self._changed:
            if self._closed:
                self._settle(pending, TunefarmError("The runner was closed during the measurement."))
            elif pending in self._open:
                self._queue.append(pending)
                self._changed.notify_all()

    def _settle(self, pending: PendingRequest, outcome: Reply | BaseException) -> None:
        with self._changed:
            if pending not in self._open:
                return
            self._open.remove(pending)
        if isinstance(outcome, BaseException):
            pending.reply.set_exception(outcome)
        else:
            pending.reply.set_result(outcome)

    def _fail_all(self, error: BaseException) -> None:
        with self._changed:
            self._queue.clear()
            for pending in list(self._open):
                self._settle(pending, error)
            self._changed.notify_all()

    def _take(self, link: Link) -> PendingRequest | None:
        def suitable() -> PendingRequest | None:
            alone = len(self._links) == 1
            return next(
                (each for each in self._queue if alone or link.lease.address not in each.lost_on[-1:]), None
            )

        with self._changed:
            self._changed.wait_for(lambda: self._closed or suitable(), _PAUSE_SECONDS)
            if (pending := suitable()) is not None:
                self._queue.remove(pending)
                self._waited_seconds = 0.0
            return pending

    # The manager: follows the farm's size, and holds the deadline on waiting

    def _spawn(self, target: Callable[..., None], *arguments: object) -> None:
        self._threads.append(
            threading.Thread(target=target, args=arguments, daemon=True, name="tunefarm-rpc")
        )
        self._threads[-1].start()

    def _manage(self) -> None:
        seen, began = False, None
        with self._farm.tracker(timeout=5) as tracker:
            while not self._closed:
                with self._changed:
                    self._changed.wait_for(lambda: self._closed or self._open)
                before = time.monotonic()
                began = began or before
                try:
                    seen = self._survey(tracker, required=not seen) or seen
                except SetupError as error:
                    self._trouble = str(error)
                    if not seen and before - began >= min(_KEY_GRACE_SECONDS, self._farm.wait_seconds):
                        self._fail_all(error)
                        began = None
                with self._changed:
                    while seen and not self._closed and len(self._workers) < self.width:
                        self._workers.append(new_worker())
                        self._spawn(self._serve_leases, self._workers[-1])
                    self._changed.wait_for(lambda: self._closed, _SURVEY_SECONDS if seen else _PAUSE_SECONDS)
                    if seen:
                        self._count_waiting(max(time.monotonic() - max(before, self._ready_since), 0))

    def _survey(self, tracker: TrackerClient, *, required: bool) -> bool:
        status, key = tracker.status(), self._farm.key
        queue = status.queues.get(key)
        aside = sum(each.key == key and each.state in ("set_aside", "draining") for each in status.devices)
        self._devices = queue.total - aside if queue else 0
        if required and not (queue and queue.total):
            keys = [name for name, other in status.queues.items() if other.total]
            cause = unknown_name("device key", key, keys) if keys else "The tracker has no devices."
            raise SetupError(
                f"{cause} To offer one, run: tunefarm device --tracker {tracker.address} --key {key}"
            )
        return True

    def _count_waiting(self, seconds: float) -> None:
        if self._queue and not self._links:
            if self._waited_seconds < _SILENT_WAIT_SECONDS <= self._waited_seconds + seconds:
                logging.getLogger("tunefarm").warning(printable(self._waiting_notice()))
            self._waited_seconds += seconds
        if self._waited_seconds > self._farm.wait_seconds:
            self._waited_seconds = 0.0  # The next batch gets a whole wait of its own.
            message = (
                f"No device with key {self._farm.key!r} could be had in {self._farm.wait_seconds:g} s. "
                f"See `tunefarm status`, or raise the runner's wait_timeout. {self._trouble}"
            )
            while self._queue:
                self._settle(self._queue.pop(), Measured(result=farm_fault(Cause.NO_DEVICE, message.strip())))

    def _waiting_notice(self) -> str:
        farm = self._farm
        why = "none is free" if self._devices else "none is on offer"
        return (
            f"Waiting up to {farm.wait_seconds:g} s for a device with key {farm.key!r}: {why}. "
            f"See `tunefarm status`. {self._trouble}"
        ).strip()

    # A device's thread

    def _serve_leases(self, worker: Worker) -> None:
        with self._farm.tracker(timeout=5) as tracker:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._closed or len(self._open) > len(self._links))
                if self._closed:
                    return
                try:
                    self._lease_and_serve(worker, tracker)
                except TrackerError as error:
                    self._trouble = str(error)
                    time.sleep(_PAUSE_SECONDS)
                except Exception as error:  # A broken set-up or a bug: the caller must hear of either.
                    self._fail_all(error)

    def _lease_and_serve(self, worker: Worker, tracker: TrackerClient) -> None:
        farm = self._farm
        worker.call(client.ready)  # A granted device does not wait long for its client.
        with self._changed:
            self._ready_since = min(self._ready_since, time.monotonic())
        lease = tracker.lease(
            farm.key,
            wait_seconds=max(farm.wait_seconds, 1),
            priority=farm.priority,
            client=self._client,
            cancelled=lambda: self._closed or not self._open,
        )
        if lease is None:
            return
        with self._changed:
            seconds = max((pending.stock_seconds for pending in self._open), default=0) + _STOCK_TURN_SECONDS
        link, failure, measured = None, None, 0
        try:
            link = Link(worker, lease, seconds, farm.tls)
            # A stock server compiles a probe to answer, so ask it only once.
            device = (link.is_stock and self._described.get(lease.address)) or link.describe()
            self._described[lease.address] = device
            with self._changed:
                self._links.add(link)
            measured = self._serve(link, device)
        except DeviceLost as loss:
            failure = str(loss)
            self._trouble = f"The device at {lease.address} failed: {failure}"
            self._described.pop(lease.address, None)
        finally:
            worker.kill()
            with self._changed:
                self._links.discard(link)
                self._changed.notify_all()
        if not self._closed and (failure or measured):
            with contextlib.suppress(TrackerError):
                tracker.report(lease.address, failure=failure, measured=measured)
        if failure:
            time.sleep(_PAUSE_SECONDS)

    def _serve(self, link: Link, device: Description) -> int:
        """Works until the lease should go back. Counts the candidates that the device will not report."""
        measured, busy_at = 0, time.monotonic()
        while not self._closed:
            if (pending := self._take(link)) is None:
                linger = _STOCK_LINGER_SECONDS if link.is_stock else _LINGER_SECONDS
                if time.monotonic() - busy_at > linger or link.renew(0).demand is not Demand.NONE:
                    break
                continue
            # A session's first request does not pay for connecting, or a slow board would never get one.
            if link.is_stock and pending.stock_seconds > (link.seconds_left if measured else link.seconds):
                self._requeue(pending)
                break
            goes_on = self._attempt(pending, link, device)
            measured += link.is_stock and not isinstance(pending.request, Describe)
            busy_at = time.monotonic()
            if not goes_on:
                break
        return measured

    def _attempt(self, pending: PendingRequest, link: Link, device: Description) -> bool:
        """Settles the request or puts it back. True if the session may take another."""
        address = link.lease.address
        if isinstance(pending.request, Describe):
            self._settle(pending, device)
            return True
        if device.machine and (
            reason := description.mismatch(
                pending.request.problem, address, device.machine, device.cpu_features
            )
        ):
            raise SetupError(reason)
        try:
            reply = link.device.ask(pending.request, pending.blobs)
            renewed = link.renew(int(isinstance(reply, Measured | Met)))
        except (InputError, SetupError) as refusal:  # Of this request. The others may yet be served.
            self._settle(pending, refusal)
            return False
        except DeviceLost as loss:
            if isinstance(loss, StockSessionEnded) and link.server_survives():
                self._settle(pending, Measured(result=_crashed_stock_session(address)))
                return False
            self._lost(pending, address, str(loss))
            raise
        if is_doubtful(pending, reply, stalled=renewed.stalled):
            pending.doubts += 1
            if pending.doubts < _MAX_DOUBTS:
                self._requeue(pending)
                return renewed.demand is not Demand.URGENT
            reply = Measured(result=farm_fault(Cause.DEVICE_LOST, "The device kept stalling.", address))
        sound = True
        if isinstance(reply, Measured):
            result = reply.result
            sound = result.ok or not link.is_stock  # There, a bad kernel may have damaged the session.
            where = f"{address} ({result.device})" if result.device else address
            reply = Measured(
                result=msgspec.structs.replace(
                    result, device=where, environment=result.environment or device.fingerprint
                )
            )
        elif isinstance(reply, Met):
            sound = not link.is_stock or all(each.ok for each in reply.results.values())
        self._settle(pending, reply)
        return sound and renewed.demand is not Demand.URGENT

    def _lost(self, pending: PendingRequest, address: str, reason: str) -> None:
        pending.lost_on.append(address)
        if may_retry(pending, self._farm.retries, max(self._devices, len(self._links)) - 1):
            self._requeue(pending)
            return
        message = f"Lost the device under this candidate at {', then '.join(pending.lost_on)}: {reason}"
        self._settle(pending, Measured(result=farm_fault(Cause.DEVICE_LOST, message, address)))


def _crashed_stock_session(address: str) -> MeasureResult:
    return MeasureResult(
        error_no=MeasureErrorNo.RUNTIME_DEVICE,
        error_msg=f"The kernel ended its process on {address}. A stock server does not say how, and the "
        "Python one must now be restarted; `tunefarm device` survives this.",
        stage=Stage.RUN.value,
        cause=Cause.SIGNAL.value,
        device=address,
    )
