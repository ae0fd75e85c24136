"""The keys in a side's folder. They are outside its manifest, so that each device can have its own."""

from __future__ import annotations

import hashlib
import re
import ssl
from pathlib import Path

from gcodec.runtime.errors import BundleError

AUTHORITY = "authority.pem"
CREDENTIALS = "credentials.pem"
REVOKED = "revoked.txt"


def fingerprint(certificate: bytes) -> str:
    """Of a certificate in DER."""
    return hashlib.sha256(certificate).hexdigest()


def edge_name(authority: bytes) -> str:
    """What the edge's certificate calls it, whatever its address. It also tells the edge which authority to use."""
    return f"{fingerprint(authority)[:32]}.gcodec"


def strict_context(is_server: bool) -> ssl.SSLContext:
    """Trusts nobody until it is given an authority."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
    if is_server:
        context.num_tickets = 0  # a resumed session would skip the certificates
    return context


def open_credentials(folder: Path, is_server: bool) -> tuple[str, ssl.SSLContext]:
    """The edge's name, and a context that trusts the bundle's authority alone."""
    context, path = strict_context(is_server), folder / AUTHORITY
    try:
        context.load_verify_locations(path)
        (authority,) = context.get_ca_certs(binary_form=True)
        path = folder / CREDENTIALS
        context.load_cert_chain(path, password="")
    except (OSError, ValueError) as error:
        is_damaged = isinstance(error, (ssl.SSLError, ValueError))
        problem = "is damaged" if is_damaged else f"cannot be read ({getattr(error, 'strerror', error)})"
        raise BundleError(f"{path} {problem}; copy the whole folder again, as the user who runs it") from None
    return edge_name(authority), context


def read_revoked(folder: Path) -> set[str]:
    """The fingerprints in a folder's list. Any other text in it is a comment."""
    if not (folder / REVOKED).exists():
        return set()
    return {word.decode().lower() for word in re.findall(rb"\b[0-9a-fA-F]{64}\b", (folder / REVOKED).read_bytes())}
