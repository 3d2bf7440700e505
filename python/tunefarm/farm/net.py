"""Listening, accepting and dialling, with the limits that both servers share."""

import array
import asyncio
import contextlib
import errno
import ipaddress
import os
import socket
import ssl
import struct
from collections.abc import Callable, Coroutine
from typing import Any

from tunefarm.farm import events, wire
from tunefarm.farm.address import format_address
from tunefarm.support.errors import InputError, SetupError

_BACKLOG = 4096
_SOCK_DIAG, _BY_FAMILY = 4, 20
_TLS_HANDSHAKE = b"\x16"


def listen(host: str, port: int, port_end: int | None, *, secured: bool) -> socket.socket:
    """A socket on the first free port in [port, port_end). Beyond loopback it must be `secured`."""
    try:
        family, _, _, _, address = socket.getaddrinfo(
            host or None, 0, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot resolve --host {host!r}: {error}. Give an address of this machine."
        ) from None
    if not (secured or ipaddress.ip_address(address[0]).is_loopback):
        raise InputError(
            f"Listening on {host!r} would let anyone who reaches it run code on the farm's devices. "
            "Add --tls FOLDER (see `tunefarm certs`), or --insecure on a network that you trust."
        )
    if port_end is not None and port_end <= port:
        raise InputError(f"--port-end is {port_end}, but must be above --port, which is {port}.")
    for candidate in range(port, port_end or port + 1):
        try:
            listener = socket.create_server(
                (address[0], candidate, *address[2:]), family=family, backlog=_BACKLOG
            )
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise SetupError(
                    f"Cannot listen on {format_address(host, candidate)}: {os.strerror(error.errno or 0)}. "
                    "Check --host and --port."
                ) from None
        else:
            listener.setblocking(False)
            return listener
    taken = f"Ports {port} to {port_end - 1} are" if port_end and port_end > port + 1 else f"Port {port} is"
    raise SetupError(f"{taken} in use on {host}. Stop what listens there, or choose another port.")


def stranger(connection: socket.socket) -> str:
    """Why a loopback peer is not served, if it is another user's."""
    try:
        uid = _owner(connection.family, connection.getpeername(), connection.getsockname())
    except OSError:
        return "its user cannot be told"
    return "" if uid == os.geteuid() else f"it is user {uid}; to serve all users, start with --insecure"


def _owner(family: int, local: tuple[Any, ...], remote: tuple[Any, ...]) -> int:
    """The user of the socket that has these two ends, from the kernel's sock_diag."""
    addresses = [socket.inet_pton(family, each[0]).ljust(16, b"\0") for each in (local, remote)]
    identity = struct.pack("!HH16s16sI", local[1], remote[1], *addresses, 0) + b"\xff" * 8
    query = struct.pack("=BBBxi", family, socket.IPPROTO_TCP, 0, -1) + identity
    with (
        contextlib.suppress(OSError),
        socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _SOCK_DIAG) as kernel,
    ):
        kernel.send(struct.pack("=IHHII", 16 + len(query), _BY_FAMILY, 1, 0, 0) + query)
        if struct.unpack_from("=H", reply := kernel.recv(1024), 4)[0] == _BY_FAMILY:
            uid, inode = struct.unpack_from("=II", reply, 80)
            if not inode:  # A socket that has been closed shows as root's.
                raise ConnectionResetError
            return int(uid)
    # Some kernels and emulators lack it. This list takes time in proportion to all of the machine's sockets.
    ends = [
        "".join(f"{word:08X}" for word in array.array("I", socket.inet_pton(family, each[0])))
        + f":{each[1]:04X}"
        for each in (local, remote)
    ]
    with open("/proc/net/tcp" if family == socket.AF_INET else "/proc/net/tcp6") as table:
        for fields in map(str.split, table):
            if fields[1:3] == ends and fields[9] != "0":
                return int(fields[7])
    raise ConnectionResetError


def tune_socket(connection: Any) -> None:
    """Sends small messages at once, and notices a vanished peer within about half a minute."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 10), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 4)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def acknowledge_now(connection: socket.socket) -> None:
    """Stock peers write a message in pieces, and each piece waits 40 ms for a delayed ACK. This sends it."""
    with contextlib.suppress(OSError, AttributeError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)


async def accept_forever(
    listener: socket.socket,
    limit: int,
    serve: Callable[[socket.socket, str], Coroutine[Any, Any, None]],
    own_user_only: bool = False,
) -> None:
    """Runs `serve(connection, peer_host)` for at most `limit` connections at once. Cancelling ends them."""
    loop = asyncio.get_running_loop()
    tasks: set[asyncio.Task[None]] = set()
    try:
        while True:
            try:
                connection, peer = await loop.sock_accept(listener)
            except OSError as error:  # Out of descriptors, most likely.
                events.warning("accept_failed", reason=error.strerror)
                await asyncio.sleep(0.1)
                continue
            crowded = f"over the limit of {limit} connections" * (len(tasks) >= limit)
            if reason := crowded or (own_user_only and stranger(connection)):
                connection.close()
                events.warning("peer_refused", peer=peer[0], reason=reason)
                await asyncio.sleep(0)
                continue
            with contextlib.suppress(OSError):
                tune_socket(connection)
            task = loop.create_task(serve(connection, peer[0]))
            tasks.add(task)
            task.add_done_callback(tasks.discard)
    finally:
        listener.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def readable(descriptor: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


async def adopt(
    connection: socket.socket, protocol: asyncio.BaseProtocol, tls: ssl.SSLContext | None
) -> None:
    """Joins an accepted connection to its protocol, after the TLS handshake if there is one."""
    if tls is not None:
        try:
            # A plain greeting is shorter than a TLS header, so both ends would wait for each other.
            async with asyncio.timeout(wire.HANDSHAKE_SECONDS):
                await readable(connection.fileno())
            if connection.recv(1, socket.MSG_PEEK) != _TLS_HANDSHAKE:
                raise wire.ProtocolError("it does not use TLS")
        except BaseException:
            connection.close()
            raise
    await asyncio.get_running_loop().connect_accepted_socket(
        lambda: protocol, connection, ssl=tls, ssl_handshake_timeout=wire.HANDSHAKE_SECONDS if tls else None
    )


async def knock(host: str, port: int, tls: ssl.SSLContext | None, seconds: float) -> None:
    """Raises unless a device server answers there. It is shown a wrong key, so no session starts."""
    async with asyncio.timeout(seconds):
        reader, writer = await asyncio.open_connection(host, port, ssl=tls)
        try:
            writer.write(wire.greeting(f"client:{wire.KNOCK_KEY}"))
            if await reader.readexactly(4) != wire.WRONG_KEY:
                raise wire.ProtocolError("what answers there is not a device server")
        finally:
            writer.transport.abort()
