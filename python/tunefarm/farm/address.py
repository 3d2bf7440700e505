"""Addresses as people type them."""

import ipaddress
import os

from tunefarm.support.errors import InputError

LOOPBACK = "127.0.0.1"
TRACKER_PORT = 9190


def parse_address(text: str) -> tuple[str, int]:
    """`HOST:PORT` or `[IPV6]:PORT` as a host and a port."""
    host, colon, port = text.strip().rpartition(":")
    if host.startswith("[") and host.endswith("]"):
        host = host[1:-1]
    elif ":" in host:
        host = ""
    if not (colon and is_host(host) and _is_port(port)):
        raise InputError(
            f"{text[:300]!r} is not an address. Write HOST:PORT with a port from 1 to 65535, "
            f"such as {LOOPBACK}:{TRACKER_PORT} or [::1]:{TRACKER_PORT}."
        )
    return host, int(port)


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def tracker_address(host: str | None = None, port: int | None = None) -> tuple[str, int]:
    """Fills in what is missing from TVM_TRACKER_HOST and TVM_TRACKER_PORT, then from the defaults."""
    host = host or os.environ.get("TVM_TRACKER_HOST", "").strip() or LOOPBACK
    typed = str(port) if port is not None else os.environ.get("TVM_TRACKER_PORT", "").strip()
    if typed and not _is_port(typed):
        source = "TVM_TRACKER_PORT" if port is None else "The tracker's port"
        raise InputError(f"{source} is {typed!r}. Give a number from 1 to 65535.")
    if not is_host(host):
        raise InputError(f"The tracker's host is {host!r}. Give a host name or an IP address, with no port.")
    return host, int(typed or TRACKER_PORT)


def is_host(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        labels = text.removesuffix(".").split(".")
        return len(text) <= 253 and all(
            0 < len(label) < 64 and label.replace("-", "a").replace("_", "a").isalnum() for label in labels
        )
    return True


def _is_port(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 5 and 0 < int(text) < 65536
