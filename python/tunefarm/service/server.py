"""Runs the service: a session for each workload, on one pipeline."""

import os
import secrets
import socket
import ssl
from collections.abc import Callable, Iterable
from pathlib import Path

from aiohttp import web

from tunefarm.farm import net
from tunefarm.farm.tls import CERTIFICATE_FILE, KEY_FILE
from tunefarm.kernels.task import Task
from tunefarm.service.routes import Limits, Service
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
        _context(tls)
    return net.listen(host, port, None, secured=bool(tls) or insecure)


def open_sessions(pipeline: Pipeline, tasks: Iterable[Task]) -> dict[str, Session]:
    by_name: dict[str, Task] = {}
    for task in tasks:
        if by_name.setdefault(task.info.name, task) is not task:
            raise InputError(f"Two workloads are called {task.info.name!r}. Rename one, or serve it apart.")
    sessions = {name: Session.on(pipeline, task, takes_sources=True) for name, task in by_name.items()}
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
    app = Service(sessions, token, limits).application()
    web.run_app(
        app,
        sock=listener,
        ssl_context=_context(tls) if tls else None,
        shutdown_timeout=_GRACE_SECONDS,
        access_log=None,
        print=lambda _: on_ready(),
    )


def _context(tls: Path) -> ssl.SSLContext:
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tls / CERTIFICATE_FILE, tls / KEY_FILE, password="")
    except OSError as error:
        raise InputError(
            f"--tls takes a folder with {CERTIFICATE_FILE} and {KEY_FILE}, such as `tunefarm certs` "
            f"makes for a tracker. {tls} gives: {error}."
        ) from None
    return context
