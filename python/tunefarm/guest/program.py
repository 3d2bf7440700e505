"""Holds named values and answers requests: an empty message once one has arrived, then the reply."""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.util
import os
import struct
import sys
import time
import traceback
from importlib.util import decode_source
from typing import Any

from . import plain, standin
from .code import run_file

_HEADER = struct.Struct("<Q")  # As in pool/channel.py, which cannot be imported here.


class _Guest:
    """Each public method is a request."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}

    def load_file(self, name: str, path: str) -> None:
        with open(path, "rb") as file:
            source = file.read()
        text = (
            source.decode("utf-16")
            if source.startswith((b"\xff\xfe", b"\xfe\xff"))
            else decode_source(source)
        )
        importlib.invalidate_caches()
        # The prefix keeps a file called json.py from replacing the real module.
        self._values[name] = run_file(text, path, f"_tunefarm_loaded_{name}")

    def load_source(self, name: str, source: str) -> None:
        # Tracebacks, TorchScript and Triton all read a function's source from its file.
        path = os.path.join(os.environ["TMPDIR"], f"source_{name}_{time.monotonic_ns()}.py")
        with open(path, "w", encoding="utf-8", newline="") as file:
            file.write(source)
        self.load_file(name, path)

    def import_module(self, name: str, module: str) -> None:
        self._values[name] = importlib.import_module(module, __package__)

    def call(self, path: str, args: list[Any], kwargs: dict[str, Any], store: str | None) -> Any:
        result = self.load(path)(*args, **kwargs)
        if store is None:
            return result
        self._values[store] = result
        return None

    def store(self, name: str, value: Any) -> None:
        self._values[name] = value

    def load(self, path: str) -> Any:
        name, *attributes = path.split(".")
        self._require(name)
        value = self._values[name]
        for attribute in attributes:
            value = getattr(value, attribute)
        return value

    def release(self, names: list[str]) -> None:
        for name in names:
            self._require(name)
        for name in set(names):
            del self._values[name]
            sys.modules.pop(f"_tunefarm_loaded_{name}", None)
        gc.collect()

    def describe(self) -> dict[str, Any]:
        import platform
        import sysconfig
        from importlib import metadata

        packages: dict[str, str] = {}
        for distribution in metadata.distributions():
            with contextlib.suppress(Exception):  # A half-removed package has no readable metadata.
                about = distribution.metadata
                packages.setdefault(about["Name"].lower().replace("_", "-"), str(about["Version"]))
        folders = [sysconfig.get_path(kind) for kind in ("purelib", "platlib", "stdlib")]
        return {
            "python_version": platform.python_version(),
            "build": " ".join([platform.python_implementation(), platform.machine(), sys.version]),
            "packages": packages,
            "prefixes": [*folders, sys.prefix, sys.base_prefix],
        }

    def _require(self, name: str) -> None:
        if name not in self._values:
            held = ", ".join(sorted(self._values)) or "nothing"
            raise NameError(f"The worker holds nothing called {name!r}. It holds: {held}.")


def _failure(error: BaseException) -> dict[str, Any]:
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(frames)]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        places.append((error.filename, error.lineno))
    try:
        message = str(error)
    except Exception:
        message = "(its message cannot be printed)"
    text = "".join(traceback.format_exception(type(error), error, frames))
    return {"kind": type(error).__name__, "message": message, "traceback": text, "places": places}


def _answer(guest: _Guest, request: bytes) -> bytes:
    began = time.perf_counter()
    try:
        method, *arguments = plain.decode(request, guest.load)
        began = time.perf_counter()
        value = getattr(guest, method)(*arguments)
        return plain.encode([time.perf_counter() - began, None, value])
    except SystemExit:
        raise
    except BaseException as error:
        return plain.encode([time.perf_counter() - began, _failure(error), None])


def _send(descriptor: int, message: bytes) -> None:
    rest = memoryview(_HEADER.pack(len(message)) + message)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def main() -> None:
    descriptor = int(os.environ.pop("TUNEFARM_CHANNEL_FD"))
    os.set_inheritable(descriptor, False)
    real = importlib.util.find_spec("tunefarm")
    if real is None or real.origin is None:  # With no origin it is just a folder of that name.
        sys.modules["tunefarm"] = standin
    guest, pid = _Guest(), os.getpid()
    _send(descriptor, b"")
    with open(descriptor, "rb") as requests:
        while header := requests.read(_HEADER.size):
            request = requests.read(_HEADER.unpack(header)[0])
            _send(descriptor, b"")
            reply = _answer(guest, request)
            if os.getpid() != pid:  # A child that the call forked has returned here.
                os._exit(0)
            _send(descriptor, reply)
            del request, reply
