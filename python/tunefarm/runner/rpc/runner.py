"""Timing on a farm's devices, through a tracker."""

import os
import threading
import weakref
from typing import Any

from tunefarm.checking.arguments import Blobs
from tunefarm.farm.address import tracker_address
from tunefarm.farm.tls import Folder, client_context
from tunefarm.farm.wire import check_key
from tunefarm.protocol.requests import Description, Reply, Work
from tunefarm.runner.base import MAX_DEVICES, Runner
from tunefarm.runner.rpc.dispatch import Dispatcher, Farm
from tunefarm.support.errors import InputError, require_positive


class FarmTransport(Runner):
    """Times candidates on the devices that the tracker at `host`:`port` offers under `key`.

    Those three default to TVM_TRACKER_KEY, _HOST and _PORT. It uses up to `n_parallel` devices, following
    the farm as they come and go. A candidate whose device is lost is tried again up to `retries` times.
    When those run out, or no device can be had for `wait_timeout` seconds, its result has the stage "farm".
    `tls` is this member's certificate folder. The timing options are LocalRunner's.
    """

    def __init__(
        self,
        key: str | None = None,
        host: str | None = None,
        port: int | None = None,
        priority: int = 1,
        n_parallel: int | None = None,
        *,
        tls: Folder | None = None,
        wait_timeout: float = 300.0,
        retries: int = 2,
        **timing: Any,
    ) -> None:
        super().__init__(**timing)
        require_positive(n_parallel=n_parallel, wait_timeout=wait_timeout)
        for name, value in {"priority": priority, "n_parallel": n_parallel or 1, "retries": retries}.items():
            if not isinstance(value, int) or (name == "retries" and value < 0):
                raise InputError(f"{name} must be a whole number, not {value!r}.")
        if not (key := key or os.environ.get("TVM_TRACKER_KEY")):
            raise InputError(
                "Name the devices' key (--key), or set TVM_TRACKER_KEY. `tunefarm status` lists them."
            )
        client_context(tls)  # A wrong folder is better named now than by a thread.
        self.key = check_key(key)
        self.host, self.port = tracker_address(host, port)
        self.n_parallel = n_parallel or 1
        folder = None if tls is None else os.path.abspath(os.path.expanduser(tls))
        self._farm = Farm(
            self.host, self.port, self.key, priority, n_parallel or MAX_DEVICES, folder, wait_timeout, retries
        )
        self._dispatcher: Dispatcher | None = None
        self._starting = threading.Lock()

    def device(self, device_type: str) -> Description | None:
        return self._started().describe(device_type)

    def close(self) -> None:
        with self._starting:
            dispatcher, self._dispatcher = self._dispatcher, None
        if dispatcher is not None:
            self._finalizer()

    def width(self) -> int:
        self.n_parallel = self._started().width
        return self.n_parallel

    def _started(self) -> Dispatcher:
        with self._starting:
            if self._dispatcher is None:
                self._dispatcher = Dispatcher(self._farm)
                self._finalizer = weakref.finalize(self, self._dispatcher.close)
            return self._dispatcher

    def deliver(self, request: Work, blobs: Blobs, devices_lost: int = 0) -> Reply:
        reply = (dispatcher := self._started()).submit(request, blobs, devices_lost).result()
        self.n_parallel = dispatcher.width
        return reply
