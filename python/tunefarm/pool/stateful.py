"""A process, under any interpreter, that keeps values between calls and exchanges only plain data."""

import functools
import hashlib
import json
import os
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunefarm.guest import plain
from tunefarm.pool import checks, interpreter
from tunefarm.pool.child import Child
from tunefarm.pool.failures import RemoteError, RemoteTraceback, StateLost, TaskTimeout, WorkerDied
from tunefarm.pool.forkserver import ForkServer
from tunefarm.pool.output import Stream
from tunefarm.pool.served import STARTUP_SECONDS, ServedChild
from tunefarm.pool.worker import ProcessOwner
from tunefarm.support.errors import InputError, SetupError

# Valid in every Python, so that an old one can say that it is too old.
_BOOTSTRAP = """\
import sys
if sys.version_info < (3, 8):
    sys.exit("This is Python %d.%d." % sys.version_info[:2])
if "" in sys.path:
    sys.path.remove("")
guest = sys.modules["_tunefarm_guest"] = type(sys)("_tunefarm_guest")
guest.__path__ = [sys.argv.pop()]
from _tunefarm_guest.program import main
main()
"""
_THE_WORKERS: Any = object()
KEY_PACKAGES = ("apache-tvm", "jax", "mkl", "numba", "numpy", "scipy", "torch", "triton", "tunefarm")
_PROBE_SECONDS = 60


@dataclass(frozen=True)
class EnvironmentInfo:
    """What a probe found.

    `packages` has the versions of those KEY_PACKAGES that are installed. `prefixes` are the environment's
    folders, longest first, for taking out of paths. `fingerprint` covers the interpreter's build, every
    installed package, the variables, the thread count and the number of cores, but no location.
    """

    executable: str
    python_version: str
    packages: dict[str, str]
    prefixes: tuple[str, ...]
    fingerprint: str


@dataclass(frozen=True)
class Environment:
    """`python` is an interpreter, a name on PATH, or a venv or conda folder; by default, the caller's own."""

    python: str | os.PathLike[str] | None = None
    env: Mapping[str, str] = field(default_factory=dict, hash=False)
    threads: int | None = None
    cores: Sequence[int] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "python", interpreter.find_interpreter(self.python))
        object.__setattr__(self, "env", checks.variables(self.env))
        object.__setattr__(self, "threads", checks.count("threads", self.threads))
        object.__setattr__(self, "cores", checks.cores(self.cores))

    @property
    def executable(self) -> str:
        return str(self.python)

    def variable_changes(self) -> dict[str, str | None]:
        """What a worker sets, or with None unsets, among the variables that it inherits."""
        return {
            **interpreter.activation_variables(self.executable),
            **interpreter.thread_variables(self.threads),
            **self.env,
        }

    def probe(self) -> EnvironmentInfo:
        """Runs the interpreter the first time, to see what it has. Raises SetupError if it is unfit."""
        variables = tuple(sorted(self.env.items()))
        found = _describe(self.executable, variables)
        packages = found["packages"]
        identity = [found["build"], sorted(packages.items()), variables, self.threads, len(self.cores or ())]
        prefixes = {form for prefix in found["prefixes"] for form in (prefix, os.path.realpath(prefix))}
        return EnvironmentInfo(
            executable=self.executable,
            python_version=found["python_version"],
            packages={name: packages[name] for name in KEY_PACKAGES if name in packages},
            prefixes=tuple(sorted(prefixes, key=lambda prefix: (-len(prefix), prefix))),
            fingerprint=hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16],
        )


@functools.cache
def _describe(executable: str, variables: tuple[tuple[str, str], ...]) -> dict[str, Any]:
    environment = Environment(executable, dict(variables))
    try:
        with StatefulWorker(environment, timeout=_PROBE_SECONDS, startup_timeout=_PROBE_SECONDS) as worker:
            return worker.describe()
    except (RemoteError, StateLost, TaskTimeout) as error:
        raise SetupError(f"Cannot probe {executable}; repair that environment. {error}") from error


class StatefulWorker(ProcessOwner):
    """Holds modules and values by name. A path is a name and then attributes, such as "model.weight.shape".

    The process starts with the first request. Once it has died or timed out, every request raises
    StateLost until `restart`. `output` and `seconds` describe the latest request.
    """

    def __init__(
        self,
        environment: Environment | None = None,
        *,
        timeout: float | None = None,
        memory_limit_bytes: int | None = None,
        command_prefix: Sequence[str | os.PathLike[str]] = (),
        stdout: Stream = None,
        stderr: Stream = None,
        startup_timeout: float | None = STARTUP_SECONDS,
    ) -> None:
        if isinstance(command_prefix, str):
            raise InputError(f"command_prefix is a list of arguments, such as {command_prefix.split()}.")
        self.environment = environment or Environment()
        super().__init__(stdout, stderr, startup_timeout)
        self._timeout = checks.seconds("timeout", timeout)
        self._memory_limit = checks.count("memory_limit_bytes", memory_limit_bytes)
        self._prefix = [os.fspath(argument) for argument in command_prefix]
        if self._prefix and not shutil.which(self._prefix[0]):
            raise SetupError(f"Cannot find the program {self._prefix[0]!r}. Install it, or give its path.")
        self._greeted = False
        self._loss: WorkerDied | None = None

    def start(self) -> None:
        """Begins launching the process, without waiting for it."""
        self._launched()

    def load_file(
        self, path: str | os.PathLike[str], name: str, *, timeout: float | None = _THE_WORKERS
    ) -> None:
        """Runs a Python file and holds it as the module `name`. It may import the files beside it."""
        if not os.path.isfile(path):
            raise InputError(f"{os.fspath(path)} is not a file. Check the path.")
        self._request(["load_file", _name(name), os.path.abspath(path)], timeout)

    def load_source(self, source: str, name: str, *, timeout: float | None = _THE_WORKERS) -> None:
        """Runs Python source and holds it as the module `name`."""
        self._request(["load_source", _name(name), source], timeout)

    def import_module(self, module: str, name: str, *, timeout: float | None = _THE_WORKERS) -> None:
        """Imports an installed module and holds it as `name`."""
        self._request(["import_module", _name(name), module], timeout)

    def call(
        self,
        path: str,
        /,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        store: str | None = None,
        timeout: float | None = _THE_WORKERS,
    ) -> Any:
        """Calls the function at `path`. With `store`, the result stays there under that name."""
        destination = None if store is None else _name(store)
        return self._request(["call", path, list(args), dict(kwargs or {}), destination], timeout)

    def store(self, name: str, value: Any, *, timeout: float | None = _THE_WORKERS) -> None:
        self._request(["store", _name(name), value], timeout)

    def load(self, path: str, *, timeout: float | None = _THE_WORKERS) -> Any:
        """The value, or the attribute, at `path`."""
        return self._request(["load", path], timeout)

    def release(self, *names: str, timeout: float | None = _THE_WORKERS) -> None:
        """Forgets these names and collects the garbage."""
        self._request(["release", list(names)], timeout)

    def describe(self) -> dict[str, Any]:
        """The raw facts behind `Environment.probe`."""
        return dict(self._request(["describe"], _THE_WORKERS))

    def _launched(self) -> Child:
        with self._state:
            self._check_open()
            if self._child is None:
                environment = self.environment
                guest = str(Path(plain.__file__).parent)
                self._server = self._server or ForkServer.shared()
                self._child = ServedChild(
                    self._server,
                    cores=environment.cores,
                    echoes=self._echoes,
                    command=[*self._prefix, environment.executable, "-u", "-c", _BOOTSTRAP, guest],
                    variables=environment.variable_changes(),
                )
                self._greeted, self._loss = False, None
            return self._child

    def _request(self, request: list[Any], timeout: float | None) -> Any:
        timeout = self._timeout if timeout is _THE_WORKERS else checks.seconds("timeout", timeout)
        try:
            message = plain.encode(request)
        except (TypeError, ValueError) as error:
            raise InputError(str(error)) from None
        with self._calling:
            child = self._launched()
            if self._loss is not None:
                raise _lost(self._loss)
            self.output, self.seconds = "", 0.0
            try:
                self.seconds, failure, value = self._exchange(child, message, timeout)
            except BaseException as error:
                self.output = child.end() or getattr(error, "output", "")
                if isinstance(error, WorkerDied):
                    self._loss = error.with_traceback(None)
                    raise _lost(error) from None
                self._loss = WorkerDied(str(error) or "A call was interrupted.", output=self.output)
                raise
            output = self.output = child.take_output()
        if failure is None:
            return value
        remote = RemoteError(f"{failure['kind']}: {failure.pop('message')}", output=output, **failure)
        raise remote from RemoteTraceback("\n" + remote.traceback.rstrip())

    def _exchange(self, child: Child, message: bytes, timeout: float | None) -> Any:
        if not self._greeted:
            self._await_greeting(child)
        child.prepare()
        child.send(message)
        child.receive(self._startup_timeout, self._memory_limit, doing="Sending the request")
        began = time.monotonic()
        try:
            reply = child.receive(timeout, self._memory_limit, doing="The call")
        finally:
            self.seconds = time.monotonic() - began
        return plain.decode(reply)

    def _await_greeting(self, child: Child) -> None:
        try:
            child.receive(self._startup_timeout, doing="Starting")
        except (TaskTimeout, WorkerDied) as error:
            if child.killed_on_request:
                raise
            command = " ".join([*self._prefix, self.environment.executable])
            raise SetupError(
                f"Cannot run a worker under {command}, which must be Python 3.8 or later. {error} "
                f"Its output:\n{error.output.rstrip() or '(none)'}"
            ) from None
        self._greeted = True

    def kill(self) -> None:
        """Ends the process and its descendants. A call in another thread raises StateLost."""
        with self._state:
            child = self._child
        if child is not None:
            child.abort()
            self._if_idle(child.end)

    def restart(self) -> None:
        """Drops the process and all that it holds. The next request starts an empty one."""
        self.kill()
        with self._calling:
            self._discard()

    def close(self) -> None:
        with self._state:
            self._closed = True
        self.restart()
        if self._server is not None:
            self._server.close()


def _name(name: str) -> str:
    if not isinstance(name, str) or not name.isidentifier():
        raise InputError(f"{name!r} cannot name a value in a worker. Use a Python identifier.")
    return name


def _lost(death: WorkerDied) -> StateLost:
    facts = {name: getattr(death, name) for name in ("signal", "exit_code", "out_of_memory", "output")}
    return StateLost(f"{death} All that the worker held is lost: restart it and load that again.", **facts)
