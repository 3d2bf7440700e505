"""The tracker's HTTP side: the status page, /status.json, /metrics and /healthz. It changes nothing."""

import asyncio
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from importlib import resources

import msgspec
from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tunefarm.farm import net, wire
from tunefarm.farm.tls import explain
from tunefarm.farm.tracker.leases import State
from tunefarm.farm.tracker.registry import Registry

MAX_CONNECTIONS = 128
_CONNECTION_SECONDS = wire.HANDSHAKE_SECONDS  # One request each, so this bounds slow senders and readers.
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class _FarmMetrics(Collector):
    def __init__(self, tracker: Registry) -> None:
        self._tracker = tracker

    def collect(self) -> Iterator[Metric]:
        tracker, ledger = self._tracker, self._tracker.ledger
        counts = Counter((device.key, ledger.state(device)) for device in ledger.devices())
        devices = GaugeMetricFamily("tunefarm_devices", "Devices by state.", labels=["key", "state"])
        waiting = GaugeMetricFamily("tunefarm_requests_waiting", "Requests in the queue.", labels=["key"])
        for key, queue in ledger.queues().items():
            waiting.add_metric([key], queue["pending"])
            for state in State:
                devices.add_metric([key, state], counts[key, state])
        yield devices
        yield waiting
        aside = GaugeMetricFamily(
            "tunefarm_device_set_aside",
            "1 for each device that is set aside.",
            labels=["key", "address", "reason"],
        )
        for key, address, reason in {(d.key, d.address, ledger.why_set_aside(d)) for d in ledger.devices()}:
            if reason:
                aside.add_metric([key, address, reason], 1)
        yield aside
        yield GaugeMetricFamily("tunefarm_connections", "Open tracker connections.", len(tracker.peers))
        yield CounterMetricFamily("tunefarm_leases", "Leases granted.", tracker.leases.total)
        yield CounterMetricFamily("tunefarm_candidates", "Candidates measured.", tracker.measured.total)
        yield CounterMetricFamily("tunefarm_device_failures", "Failures of devices.", tracker.failure_count)
        yield CounterMetricFamily("tunefarm_peers_refused", "Connections dropped.", tracker.refusal_count)


def _route(path: str, content_type: str, body: Callable[[], bytes]) -> web.RouteDef:
    async def handle(request: web.Request) -> web.Response:
        response = web.Response(body=body(), headers={**_HEADERS, "Content-Type": content_type})
        response.force_close()
        return response

    return web.get(path, handle)


async def serve_status(tracker: Registry, listener: socket.socket) -> None:
    """Serves until cancelled, under the tracker's TLS settings."""
    registry = CollectorRegistry()
    registry.register(_FarmMetrics(tracker))
    ProcessCollector(registry=registry)
    page = resources.files(__package__)
    app = web.Application(client_max_size=1024)
    app.add_routes(
        [
            _route("/", "text/html; charset=utf-8", (page / "page.html").read_bytes),
            _route("/page.css", "text/css; charset=utf-8", (page / "page.css").read_bytes),
            _route("/page.js", "text/javascript; charset=utf-8", (page / "page.js").read_bytes),
            _route("/status.json", "application/json", lambda: msgspec.json.encode(tracker.status())),
            _route("/metrics", "text/plain; version=0.0.4; charset=utf-8", lambda: generate_latest(registry)),
            _route("/healthz", "text/plain", lambda: b"ok\n"),
        ]
    )
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()

    async def attend(connection: socket.socket, host: str) -> None:
        assert runner.server is not None
        handler = runner.server()
        try:
            await net.adopt(connection, handler, tracker.tls)
            async with asyncio.timeout(_CONNECTION_SECONDS):
                while connection.fileno() >= 0:
                    await asyncio.sleep(0.05)
        except TimeoutError:
            pass
        except OSError as error:
            tracker.note_refusal(host, explain(error, tls=tracker.tls is not None))
        finally:
            if handler.transport is not None:
                handler.transport.abort()

    try:
        await net.accept_forever(listener, MAX_CONNECTIONS, attend)
    finally:
        await runner.cleanup()
