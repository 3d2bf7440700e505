"""A real `tunefarm serve` on loopback, and a client for it."""

import http.client
import json
import os
import ssl
import subprocess
from pathlib import Path
from typing import Any, Self

import psutil

from benchkit import TUNEFARM

RIVALS = Path(__file__).resolve().parents[1] / "configs" / "rivals"
FAULTS = {"typo": "compile_error", "crash": "signal", "short": "unwritten_output"}


def variant(kind: str, number: int) -> str:
    """One of the rival sources, made into a program of its own."""
    return f"{(RIVALS / f'{kind}.c').read_text()}const int variant = {number};\n"


class Service:
    """A restart keeps the port and the token."""

    def __init__(self, *arguments: object, environment: dict[str, str] | None = None) -> None:
        self._command = [*TUNEFARM, "serve", *map(str, arguments), "--host", "127.0.0.1", "--json"]
        self._environment = {**os.environ, "TUNEFARM_TOKEN": "", **(environment or {})}
        self.port = 0
        self.start()

    def start(self) -> None:
        command = [*self._command, "--port", str(self.port)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, env=self._environment)
        assert self.process.stdout
        with self.process.stdout as output:
            self.announced = json.loads(output.readline())
        self.port, self.token = self.announced["port"], self.announced["token"]
        self._environment["TUNEFARM_TOKEN"] = self.token

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def resident_mib(self) -> float:
        return psutil.Process(self.process.pid).memory_info().rss / (1 << 20)

    def connect(self, tls: ssl.SSLContext | None = None) -> http.client.HTTPConnection:
        if tls:
            return http.client.HTTPSConnection("127.0.0.1", self.port, timeout=240, context=tls)
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=240)

    def send(self, connection: http.client.HTTPConnection, route: str, body: Any = None) -> None:
        """A dict goes as JSON, anything else as it is, and no body makes it a GET."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        method, headers = "GET" if body is None else "POST", {"Authorization": f"Bearer {self.token}"}
        connection.request(method, route, data, headers)

    def ask(
        self, route: str, body: Any = None, connection: http.client.HTTPConnection | None = None
    ) -> tuple[int, Any]:
        """The status and the JSON of the answer."""
        used = connection or self.connect()
        try:
            self.send(used, route, body)
            reply = used.getresponse()
            return reply.status, json.loads(reply.read())
        finally:
            if connection is None:
                used.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait()
