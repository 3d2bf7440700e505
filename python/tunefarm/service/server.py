"""Runs the service: a session for each workload, on one pipeline, behind uvicorn."""

import os
import secrets
import signal
import socket
import ssl
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import uvicorn

from tunefarm.farm import net
from tunefarm.farm.tls import CERTIFICATE_FILE, KEY_FILE
from tunefarm.kernels.snapshot import with_snapshot
from tunefarm.kernels.task import Task
from tunefarm.service.admission import Limits
from tunefarm.service.routes import build_service
from tunefarm.session.pipeline import Pipeline
from tunefarm.session.session import Session
from tunefarm.support.errors import InputError

_GRACE_SECONDS = 30  # On SIGTERM or Ctrl-C, for the requests under way.


def take_token() -> str:
    """TUNEFARM_TOKEN, or a new one. It leaves the environment, which candidates would inherit."""
    token = os.environ.pop("TUNEFARM_TOKEN", "").strip() or secrets.token_hex(16)
    if not (token.isascii() and token.isprintable()):
        raise InputError("TUNEFARM_TOKEN must fit an HTTP header. Use letters, digits and punctuation.")
    return token


def listen(host: str, port: int, tls: Path | None, insecure: bool) -> socket.socket:
    """Raises at once for a taken port or bad certificates, before any workload is loaded."""
    if tls:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tls / CERTIFICATE_FILE, tls / KEY_FILE, password="")
        except OSError as error:
            raise InputError(
                f"--tls takes a folder with {CERTIFICATE_FILE} and {KEY_FILE}, such as `tunefarm certs` "
                f"makes for a tracker. {tls} gives: {error}."
            ) from None
    listener = net.listen(host, port, None, secured=bool(tls) or insecure)
    # An answer goes out in two writes, and the second must not wait for the first one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def open_sessions(pipeline: Pipeline, tasks: Iterable[Task]) -> dict[str, Session]:
    by_name: dict[str, Task] = {}
    for task in tasks:
        if by_name.setdefault(task.info.name, task) is not task:
            raise InputError(f"Two workloads are called {task.info.name!r}. Rename one, or serve it apart.")
    sessions = {name: Session.on(pipeline, with_snapshot(task)) for name, task in by_name.items()}
    for session in sessions.values():
        session.measuring.resume()
    return sessions


def run(
    listener: socket.socket,
    sessions: dict[str, Session],
    token: str,
    limits: Limits,
    tls: Path | None,
    on_ready: Callable[[], None],
) -> None:
    """Until SIGTERM or Ctrl-C."""
    config = uvicorn.Config(
        build_service(sessions, token, limits),
        loop="asyncio",
        ws="none",
        lifespan="off",
        log_level="warning",
        timeout_graceful_shutdown=_GRACE_SECONDS,
        ssl_certfile=tls and tls / CERTIFICATE_FILE,
        ssl_keyfile=tls and tls / KEY_FILE,
    )
    # Uvicorn raises the signal again once it has stopped, and the workers are still to be closed then.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    on_ready()
    uvicorn.Server(config).run([listener])
