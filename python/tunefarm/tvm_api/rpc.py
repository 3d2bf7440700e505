"""Both ends of TVM's RPC protocol, on its runtime alone."""

import contextlib
import socket
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from tunefarm.tvm_api.libraries import ffi, function, load_library
from tunefarm.tvm_api.runtime import DEVICE_TYPES, L2_SIZE_ATTRIBUTE

FLUSH_ALL_BUT_FIRST = "cache_flush_cpu_non_first_arg"  # A stock server's `before_call`.
_SERVER = "tvm.rpc.server."
_SESSION_MASK = 128  # A remote device's type is its own plus this times one more than the session's index.


class Remote:
    """A connection to a device's server, which ends it after `seconds`. Its calls have no deadline."""

    def __init__(self, host: str, port: int, key: str, seconds: int) -> None:
        # The C++ and Android servers stop on a timeout that is not a whole number.
        self._session = function("rpc.Connect")(host, port, f"{key} -timeout={seconds:d}", False)
        self._functions: dict[str, Any] = {}

    def function(self, name: str) -> Any:
        """Raises AttributeError if the server has none of that name."""
        if name not in self._functions:
            self._functions[name] = self._session.get_function(name)
        return self._functions[name]

    def has(self, name: str) -> bool:
        try:
            return bool(self.function(name))
        except AttributeError:
            return False

    def has_stock_functions(self) -> bool:
        """Whether the server offers what this release of TVM does, and understands our calls."""
        needed = ("runtime.RPCTimeEvaluator", f"{_SERVER}upload", f"{_SERVER}workpath")
        return all(map(self.has, needed)) and self.path_of("echo-of-a-name").endswith("echo-of-a-name")

    def path_of(self, name: str) -> str:
        return str(self.function(f"{_SERVER}workpath")(name))

    def download(self, name: str) -> bytes:
        return bytes(self.function(f"{_SERVER}download")(name))

    def upload(self, name: str, data: bytes) -> None:
        self.function(f"{_SERVER}upload")(name, bytearray(data))

    def load_module(self, name: str, data: bytes) -> Any:
        self.upload(name, data)
        return function("rpc.LoadRemoteModule")(self._session, name)

    def device(self, device_type: str) -> Any:
        offset = (function("rpc.SessTableIndex")(self._session) + 1) * _SESSION_MASK
        return ffi().device(DEVICE_TYPES[device_type] + offset, 0)

    def l2_bytes(self, device_type: str) -> int:
        return int(self.function("runtime.GetDeviceAttr")(DEVICE_TYPES[device_type], 0, L2_SIZE_ATTRIBUTE))


def prepare_server() -> None:
    """Loads what stock clients ask for. None of it starts CUDA or TVM's thread pool."""
    ffi()
    with contextlib.suppress(OSError):
        load_library("tvm_runtime_cuda")


def error_packet(text: str) -> bytes:
    """The packet that raises `text` in a client."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        function("rpc.ReturnException")(theirs.fileno(), text)
        return ours.recv(1 << 16)


def error_in(packet: bytes) -> str:
    """The text of an error packet, given without its length. Nothing for any other."""
    head = _error_head()
    return packet[len(head) + 8 :].decode(errors="replace") if packet.startswith(head) else ""


@cache
def _error_head() -> bytes:
    return error_packet("")[8:-8]  # Between the packet's length and the text's.


def serve(stream: socket.socket, files: object, own: Mapping[str, Callable[..., Any]]) -> None:
    """Answers one client until it leaves. `files` has the stock file functions as its methods."""
    stock = ("workpath", "upload", "listdir", "load_module", "download_linked_module")
    for name, offered in {**{_SERVER + name: getattr(files, name) for name in stock}, **own}.items():
        ffi().register_global_func(name, offered, override=True)
    _run_hook("start")
    with contextlib.suppress(RuntimeError):  # How the loop reports a client that left without a goodbye.
        function("rpc.ServerLoop")(stream.detach())
    _run_hook("shutdown")


def _run_hook(name: str) -> None:
    """A library that the server has loaded may have set one."""
    if hook := ffi().get_global_func(_SERVER + name, allow_missing=True):
        hook()
