"""Mutual TLS from a member's certificate folder. A peer is admitted if the farm's authority signed it."""

import os
import ssl
from pathlib import Path

from tunefarm.support.errors import InputError

AUTHORITY_FILE = "ca.pem"
CERTIFICATE_FILE = "cert.pem"
KEY_FILE = "key.pem"

Folder = str | os.PathLike[str]
# Some builds of Python, such as Debian 12's, report a hang-up as an orderly end of TLS.
TLS_HANG_UPS = (ssl.SSLEOFError, ssl.SSLZeroReturnError)


def server_context(folder: Folder | None) -> ssl.SSLContext | None:
    if folder is None:
        return None
    context = _context(ssl.PROTOCOL_TLS_SERVER, Path(folder))
    context.num_tickets = 0
    return context


def client_context(folder: Folder | None) -> ssl.SSLContext | None:
    return None if folder is None else _context(ssl.PROTOCOL_TLS_CLIENT, Path(folder))


def _context(protocol: int, folder: Path) -> ssl.SSLContext:
    folder = folder.expanduser()
    for name in (AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE):
        try:
            os.stat(folder / name)
        except PermissionError:
            raise InputError(
                f"This user may not read {folder / name}. Make it the owner of the certificate folder."
            ) from None
        except OSError:
            members = sorted(str(path.parent) for path in folder.glob(f"*/{CERTIFICATE_FILE}"))
            fix = f"Name one of: {', '.join(members)}." if members else "Make one with `tunefarm certs`."
            raise InputError(
                f"{folder} is not a member's certificate folder: it has no {name}. {fix}"
            ) from None
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    # Boards change address, and the authority signs nothing but this farm, so names would add little.
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    try:
        context.load_verify_locations(folder / AUTHORITY_FILE)
        context.load_cert_chain(folder / CERTIFICATE_FILE, folder / KEY_FILE, password="")
    except OSError as error:
        raise InputError(
            f"Cannot use the certificates in {folder}: {error}. "
            "Check that this user may read them, or copy the folder again."
        ) from None
    return context


def explain(error: BaseException, *, tls: bool) -> str:
    """Why a connection failed, with the likely fix where the symptom points at one."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"its certificate was not accepted ({error.verify_message}); "
            "both ends need current folders from the same `tunefarm certs`, and correct clocks"
        )
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, ConnectionRefusedError):
        return "nothing is listening there"
    if isinstance(error, (ConnectionResetError, BrokenPipeError, EOFError, *TLS_HANG_UPS)):
        hint = "may not use TLS, or not accept this certificate" if tls else "may require --tls"
        return f"it hung up; it may have stopped, or {hint}"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason}); both ends need --tls with the same farm's certificates"
    return str(getattr(error, "strerror", None) or error or type(error).__name__)
