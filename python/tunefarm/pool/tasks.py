"""A worker's own program, and the messages that it exchanges with its owner.

The first message is a `Launch`. After it each task is two messages, a `Context` (empty if unchanged) and
the call. The worker answers with an empty message once the call is unpickled, which starts the owner's
clock, and then with a `Reply`.
"""

import contextlib
import importlib
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import cloudpickle

from tunefarm.pool import processes
from tunefarm.pool.channel import Channel

CHANNEL_VARIABLE = "TUNEFARM_CHANNEL_FD"


class Launch(NamedTuple):
    """What a new process changes about itself. With a `command` it then becomes that program."""

    variables: dict[str, str | None]
    cores: list[int]
    folder: str | None
    command: list[str] | None


class Context(NamedTuple):
    folder: str | None
    import_path: list[str]

    @classmethod
    def current(cls) -> "Context":
        try:
            folder = os.getcwd()
        except OSError:
            folder = None
        return cls(folder, [entry for entry in sys.path if isinstance(entry, str)])

    def enter(self) -> None:
        _change_folder(self.folder)
        sys.path[:] = self.import_path


class Reply(NamedTuple):
    """With a `traceback`, `value` is a pickled exception, to be unpickled apart in case that fails."""

    seconds: float
    traceback: str | None
    value: Any


def _change_folder(folder: str | None) -> None:
    if folder is not None:
        with contextlib.suppress(OSError):
            os.chdir(folder)


def become_worker(channel_descriptor: int, stdout: int, stderr: int, temporary: str) -> int:
    """Runs in a process that the server has just forked."""
    for source, target in ((stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    channel = Channel(channel_descriptor)
    with contextlib.suppress(EOFError, BrokenPipeError):
        launch: Launch = pickle.loads(channel.receive())
        _settle(launch, temporary)
        os.set_inheritable(channel_descriptor, launch.command is not None)
        if launch.command is not None:
            os.environ[CHANNEL_VARIABLE] = str(channel_descriptor)
            _become_program(launch.command)
        os.register_at_fork(after_in_child=channel.close)
        _serve(channel)
    return 1


def _settle(launch: Launch, temporary: str) -> None:
    for name, value in launch.variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    os.environ["TMPDIR"] = tempfile.tempdir = temporary
    os.sched_setaffinity(0, launch.cores)
    _change_folder(launch.folder)
    # When the machine runs out of memory, the kernel should choose a worker before its owner.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as score:
        score.write(b"800")
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def _become_program(command: list[str]) -> NoReturn:
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        raise SystemExit(127) from None


def _serve(channel: Channel) -> NoReturn:
    worker = os.getpid()
    context = Context.current()
    while True:
        if changed := channel.receive():
            context = pickle.loads(changed)
            context.enter()
        reply = _perform(channel, context)
        processes.flush_streams()
        if os.getpid() != worker:  # A child that the task forked has returned here.
            os._exit(0)
        channel.send(reply)
        del reply


def _perform(channel: Channel, context: Context) -> bytes:
    request = channel.receive()
    try:
        function, args, kwargs = _unpickle_call(request, context)
    except Exception as error:
        channel.send(b"")
        error.add_note("The worker could not unpickle the task.")
        return _failure(error, 0.0)
    del request
    channel.send(b"")
    began = time.perf_counter()
    try:
        value = function(*args, **kwargs)
    except SystemExit:
        raise
    except BaseException as error:
        return _failure(error, time.perf_counter() - began)
    seconds = time.perf_counter() - began
    try:
        return bytes(cloudpickle.dumps(tuple(Reply(seconds, None, value))))
    except Exception as error:
        message = (
            f"The task's result, a {type(value).__name__}, cannot be pickled: {error}. Return plain data."
        )
        return _failure(pickle.PicklingError(message), seconds)


def _unpickle_call(request: bytes, context: Context) -> Any:
    try:
        return pickle.loads(request)
    except ImportError:
        # The module may be newer than the finders' listings, or an earlier task may have moved away.
        context.enter()
        importlib.invalidate_caches()
        return pickle.loads(request)


def _failure(error: BaseException, seconds: float) -> bytes:
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    text = "".join(traceback.format_exception(type(error), error, frames))
    return pickle.dumps(tuple(Reply(seconds, text, _pickle_exception(error))))


def _rebuild(kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


class _Rebuilt:
    """Unpickles as an exception without calling its constructor, whose parameters may not be its `args`."""

    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._parts


def _pickle_exception(error: BaseException) -> bytes:
    """The most faithful form that comes back from a round trip with the same message."""
    forms: list[Callable[[], object]] = [
        lambda: error,
        lambda: _Rebuilt(type(error), error.args, vars(error)),
        lambda: _Rebuilt(type(error), error.args, {}),
        lambda: _Rebuilt(type(error), (str(error),), {}),
    ]
    survivor = None
    for form in forms:
        with contextlib.suppress(Exception):
            pickled = bytes(cloudpickle.dumps(form()))
            if str(pickle.loads(pickled)) == str(error):
                return pickled
            survivor = survivor or pickled
    summary = "".join(traceback.format_exception_only(error)).strip()
    return survivor or pickle.dumps(RuntimeError(f"The task raised an unpicklable exception: {summary}"))
