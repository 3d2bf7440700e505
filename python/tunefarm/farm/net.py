"""Listening, accepting and dialling, with the limits that both servers share."""

import asyncio
import contextlib
import errno
import ipaddress
import os
import socket
import ssl
from collections.abc import Callable, Coroutine
from typing import Any

from tunefarm.farm import events, wire
from tunefarm.farm.address import format_address
from tunefarm.support.errors import InputError, SetupError

_BACKLOG = 4096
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
    listener: socket.socket, limit: int, serve: Callable[[socket.socket, str], Coroutine[Any, Any, None]]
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
            if len(tasks) >= limit:
                connection.close()
                events.warning("peer_refused", peer=peer[0], reason=f"over the limit of {limit} connections")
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
