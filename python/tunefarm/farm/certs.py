"""Makes a farm's certificate authority and its members' folders."""

import ipaddress
import os
import re
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import pkcs12
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from tunefarm.farm.address import is_host
from tunefarm.farm.tls import AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE, Folder
from tunefarm.support.errors import InputError

DEFAULT_MEMBERS = ("tracker", "device", "client")
AUTHORITY_FOLDER = "authority"
_AUTHORITY_KEY_FILE = "ca-key.pem"
_BROWSER_FILE = "browser.p12"
_AUTHORITY_DAYS = 20 * 365
_PEM = serialization.Encoding.PEM

_Key = ec.EllipticCurvePrivateKey


def make_certificates(
    folder: Folder, members: Sequence[str] = DEFAULT_MEMBERS, *, hosts: Sequence[str] = (), days: int = 825
) -> list[Path]:
    """Makes the authority if `folder` has none, then a folder for each member. Nothing is overwritten.

    `hosts` are the names under which browsers and Prometheus reach the status page.
    """
    root = Path(folder).expanduser()
    members = list(dict.fromkeys(members))
    names = [_subject_name(host) for host in ("localhost", "127.0.0.1", "::1", *hosts)]
    for member in members:
        if member == AUTHORITY_FOLDER or not re.fullmatch(r"[A-Za-z0-9][\w.@-]{0,63}", member, re.ASCII):
            raise InputError(f"{member!r} cannot name a member. Use up to 64 letters, digits and ._@-")
        if os.path.exists(root / member):
            raise InputError(f"{root / member} exists. Remove it to renew it, or add another with --member.")
    try:
        authority, authority_key = _authority(root / AUTHORITY_FOLDER)
        for member in members:
            key = ec.generate_private_key(ec.SECP256R1())
            usages = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
            certificate = (
                _draft(_name(member), key, authority.subject, authority_key, days, is_authority=False)
                .add_extension(x509.SubjectAlternativeName(names), critical=False)
                .add_extension(x509.ExtendedKeyUsage(usages), critical=False)
                .sign(authority_key, hashes.SHA256())
            )
            bundle = pkcs12.serialize_key_and_certificates(
                member.encode(), key, certificate, [authority], serialization.NoEncryption()
            )
            files = {
                AUTHORITY_FILE: authority.public_bytes(_PEM),
                CERTIFICATE_FILE: certificate.public_bytes(_PEM),
                KEY_FILE: _key_bytes(key),
                _BROWSER_FILE: bundle,
            }
            _write_private(root / member, files)
    except OSError as error:
        raise InputError(f"Cannot use {error.filename}: {error.strerror}. Choose another folder.") from None
    return [root / member for member in members]


def _authority(folder: Path) -> tuple[x509.Certificate, _Key]:
    if not folder.exists():
        key = ec.generate_private_key(ec.SECP256R1())
        name = _name(f"tunefarm authority {secrets.token_hex(4)}")
        made = _draft(name, key, name, key, _AUTHORITY_DAYS, is_authority=True).sign(key, hashes.SHA256())
        _write_private(
            folder, {AUTHORITY_FILE: made.public_bytes(_PEM), _AUTHORITY_KEY_FILE: _key_bytes(key)}
        )
    try:
        certificate = x509.load_pem_x509_certificate((folder / AUTHORITY_FILE).read_bytes())
        loaded = serialization.load_pem_private_key((folder / _AUTHORITY_KEY_FILE).read_bytes(), None)
    except (ValueError, TypeError):
        loaded = None
    if not isinstance(loaded, _Key):
        raise InputError(f"The authority in {folder} is damaged. Restore it, or start in a new folder.")
    return certificate, loaded


def _draft(
    subject: x509.Name, key: _Key, issuer: x509.Name, issuer_key: _Key, days: int, *, is_authority: bool
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))  # Boards' clocks lag.
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), critical=False
        )
    )


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _subject_name(host: str) -> x509.GeneralName:
    if not (is_host(host) and host.isascii()):
        raise InputError(f"--host takes an ASCII host name or an IP address, not {host!r}.")
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _key_bytes(key: _Key) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _write_private(folder: Path, files: dict[str, bytes]) -> None:
    folder.mkdir(mode=0o700, parents=True)
    for name, data in files.items():
        with open(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
