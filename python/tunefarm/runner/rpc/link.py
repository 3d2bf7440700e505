"""One session on one leased device, seen from the host. Every step has a deadline."""

import asyncio
import math
import socket
import time
from collections.abc import Callable
from typing import Any, TypeVar

from tunefarm.farm import net, wire
from tunefarm.farm.client import Lease
from tunefarm.farm.tls import Folder, client_context
from tunefarm.pool import TaskTimeout, Worker, WorkerDied
from tunefarm.protocol.client import DeviceClient
from tunefarm.protocol.requests import Describe, Description
from tunefarm.runner import local
from tunefarm.runner.rpc import client
from tunefarm.runner.rpc.failures import DeviceLost, last_line
from tunefarm.support import machine
from tunefarm.support.errors import SetupError

T = TypeVar("T")
_STOCK_GRACE_SECONDS = 5.0


def new_worker() -> Worker:
    return Worker(preload=["tunefarm.runner.rpc.preload"], env=local.ENVIRONMENT)


class Link:
    """Lasts until its worker is killed. A stock server ends it after `seconds`, to stop hung kernels."""

    def __init__(self, worker: Worker, lease: Lease, seconds: float, tls: Folder | None) -> None:
        self.lease = lease
        self.seconds = seconds
        self.device = DeviceClient(self._exchange)
        self._worker, self._tls = worker, tls
        self._described: dict[str, Description] = {}
        self._expires = time.monotonic() + seconds
        limit = math.ceil(seconds)
        self.is_stock = self._call(client.CONNECT_SECONDS, client.connect, lease, limit, tls)

    @property
    def seconds_left(self) -> float:
        return self._expires - time.monotonic()

    def describe(self) -> Description:
        """What the device is. Raises SetupError if it runs another release of TVM than this host."""
        device = self.device.ask(Describe(), {})
        assert isinstance(device, Description)
        here = machine.package_version("apache-tvm")
        if device.tvm and device.tvm.split(".")[:2] != here.split(".")[:2]:
            raise SetupError(
                f"The device at {self.lease.address} runs TVM {device.tvm}, and this host {here}. "
                "Install the same release on both."
            )
        return device

    def with_accelerator(self, device: Description, device_type: str) -> Description:
        """`device`, with the model of its accelerator of this type."""
        if device_type != "cpu" and not self.is_stock and device_type not in self._described:
            reply = self.device.ask(Describe(device_type=device_type), {})
            assert isinstance(reply, Description)
            self._described[device_type] = reply
        return self._described.get(device_type, device)

    def renew(self, measured: int) -> wire.Renewed:
        if self.is_stock:
            return wire.Renewed(wire.Demand.NONE, stalled=False)
        return self._call(client.CONNECT_SECONDS, client.renew, measured)

    def server_survives(self) -> bool:
        """Whether its server is still there, which tells a dead session from a dead server."""
        time.sleep(0.3)  # A server that is being killed loses its children first.
        try:
            if not self.is_stock:  # Ours answers even while busy, unless it is frozen.
                asyncio.run(net.knock(self.lease.host, self.lease.port, client_context(self._tls), 1.5))
                return True
            with socket.create_connection((self.lease.host, self.lease.port), 3) as connection:
                connection.sendall(wire.greeting(f"client:{wire.KNOCK_KEY}"))
        except (OSError, EOFError):
            return False
        return True

    def _exchange(self, message: bytes, seconds: float) -> bytes:
        limit = max(self.seconds_left, 0) + _STOCK_GRACE_SECONDS if self.is_stock else seconds
        return self._call(limit, client.ask, message, seconds)

    def _call(self, seconds: float, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return self._worker.call(function, *arguments, timeout=seconds)
        except (SetupError, DeviceLost):
            raise
        except TaskTimeout:
            raise DeviceLost(f"it did not answer within {seconds:.0f} s") from None
        except WorkerDied as death:
            frozen = death.exit_code == client.UNRESPONSIVE_EXIT_CODE
            raise DeviceLost("it stopped answering" if frozen else f"TVM's client failed: {death}") from None
        except Exception as error:
            raise DeviceLost(last_line(error)) from None
