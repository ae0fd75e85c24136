"""The certificate authority behind a bundle's mutual TLS. Its key never leaves the workstation."""

import hashlib
import os
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote, unquote

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from gcodec.runtime.errors import GcodecError
from gcodec.runtime.files import locked, write_whole
from gcodec.runtime.link.credentials import AUTHORITY, CREDENTIALS, REVOKED, edge_name, fingerprint, read_revoked
from gcodec.targets.schema import quoted, suggestion

OWN_FOLDER = "authority"
POINTER = "authority-path.txt"  # in a bundle that shares another folder's
BUNDLE_DEVICE = "device"  # the name on the credentials in a bundle's own device folder
_KEY_FILE = "authority-key.pem"
# A Pi has no clock battery, so its date may be anything. RFC 5280 reserves the second for "no expiry".
_VALIDITY = datetime(1950, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)
_KEY_USES = (
    *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment", "key_agreement"),
    *("key_cert_sign", "crl_sign", "encipher_only", "decipher_only"),
)


def choose_authority(bundle: Path, given: Path | None = None) -> Path:
    """The folder that was given, or else the one that this bundle's last compile used, or else the bundle's own."""
    if given:
        given = given.resolve()
        if any(given.is_relative_to(bundle.resolve() / side) for side in ("device", "edge")):
            raise GcodecError(f"--authority {given} would be copied to a machine with its key; choose another folder")
        if (given / "device" / AUTHORITY).is_file():  # another bundle
            return choose_authority(given).resolve()
        return bundle / OWN_FOLDER if given == (bundle / OWN_FOLDER).resolve() else given
    if not (bundle / POINTER).is_file():
        return bundle / OWN_FOLDER
    shared = Path(os.fsdecode((bundle / POINTER).read_bytes().rstrip(b"\r\n")))
    if not (shared / _KEY_FILE).is_file():
        raise GcodecError(f"{bundle / POINTER} names the authority {shared}, which is gone; compile with --authority")
    return shared


class Authority:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / _KEY_FILE).is_file():
            raise GcodecError(f"{folder / _KEY_FILE} is missing; use the folder that `compile` wrote, or recompile")
        self._key, self._certificate = _read(folder / _KEY_FILE)
        self.certificate = self._certificate.public_bytes(Encoding.PEM)

    @classmethod
    def open_or_create(cls, folder: Path, say: Callable[[str], None]) -> Authority:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with locked(folder):
            if not (folder / _KEY_FILE).exists():
                if any(path.name != ".gitignore" or path.read_bytes() != b"*\n" for path in folder.iterdir()):
                    raise GcodecError(f"{folder} has other files, and no {_KEY_FILE}; give --authority a new folder")
                write_whole(folder / ".gitignore", b"*\n")
                write_whole(folder / _KEY_FILE, _issue("gcodec authority", None, []), 0o600)
                say(f"Created a new authority in {folder}. Keep that folder private, and do not copy it to a machine.")
        return cls(folder)

    @property
    def revoked(self) -> bytes:
        return (self.folder / REVOKED).read_bytes() if (self.folder / REVOKED).exists() else b""

    def bundle_files(self, say: Callable[[str], None]) -> dict[str, bytes]:
        """By their path in a bundle."""
        with locked(self.folder):
            if self._is_revoked(path := self._device_path(BUNDLE_DEVICE)):
                path.unlink()
                say("The device folder's credentials were revoked, so it has new ones.")
        name = x509.SubjectAlternativeName([x509.DNSName(edge_name(self._certificate.public_bytes(Encoding.DER)))])
        edge = self._kept(
            self.folder / "edge.pem", "edge", [name, x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])]
        )
        files = {f"edge/{REVOKED}": self.revoked}
        for side, credentials in (("device", self.device(BUNDLE_DEVICE)), ("edge", edge)):
            own = {AUTHORITY: self.certificate, CREDENTIALS: credentials, ".gitignore": f"{CREDENTIALS}\n".encode()}
            files |= {f"{side}/{name}": content for name, content in own.items()}
        return files

    def device(self, name: str) -> bytes:
        """A device's key and certificate, made when they are first asked for."""
        if self._is_revoked(path := self._device_path(name)):
            raise GcodecError(f"its credentials were revoked; to trust it again with new ones, delete {path}")
        return self._kept(path, name, [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])])

    def revoke(self, name: str) -> None:
        with locked(self.folder):
            if not (path := self._device_path(name)).exists():
                names = [unquote(path.stem) for path in sorted(path.parent.glob("*.pem"))]
                raise GcodecError(f"{self.folder} gave no credentials to {quoted(name)}; {suggestion(name, names)}")
            if not self._is_revoked(path):
                write_whole(self.folder / REVOKED, self.revoked + f"\n{_fingerprint(path)} {path.stem}\n".encode())

    def _device_path(self, name: str) -> Path:
        stem = quote(os.fsencode(name), safe="@")
        return self.folder / "devices" / f"{stem if len(stem) < 200 else hashlib.sha1(stem.encode()).hexdigest()}.pem"

    def _is_revoked(self, path: Path) -> bool:
        return path.exists() and _fingerprint(path) in read_revoked(self.folder)

    def _kept(self, path: Path, name: str, extensions: list[x509.ExtensionType]) -> bytes:
        with locked(self.folder):
            if not path.exists():
                path.parent.mkdir(0o700, exist_ok=True)
                write_whole(path, _issue(name, (self._key, self._certificate), extensions), 0o600)
        _read(path)
        return path.read_bytes()


_Identity = tuple[ec.EllipticCurvePrivateKey, x509.Certificate]


def _issue(name: str, issuer: _Identity | None, extensions: list[x509.ExtensionType]) -> bytes:
    """A new key and its certificate, in PEM. With no issuer, it is an authority's."""
    key, serial = ec.generate_private_key(ec.SECP256R1()), x509.random_serial_number()
    label = name if issuer else f"{name} {serial:x}"  # two authorities of one name would be taken for each other
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, label.encode("ascii", "replace").decode()[:64])])
    signer, issuer_name = (issuer[0], issuer[1].subject) if issuer else (key, subject)
    builder = x509.CertificateBuilder(issuer_name, subject, key.public_key(), serial)
    builder = builder.not_valid_before(_VALIDITY[0]).not_valid_after(_VALIDITY[1])
    use = "digital_signature" if issuer else "key_cert_sign"
    builder = builder.add_extension(x509.KeyUsage(**{each: each == use for each in _KEY_USES}), critical=True)
    builder = builder.add_extension(x509.BasicConstraints(not issuer, None if issuer else 0), critical=True)
    for extension in (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
        *extensions,
    ):
        builder = builder.add_extension(extension, critical=False)
    certificate = builder.sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM)
    return certificate + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def _read(path: Path) -> _Identity:
    try:
        key = load_pem_private_key(path.read_bytes(), None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise ValueError
        return key, x509.load_pem_x509_certificate(path.read_bytes())
    except ValueError, TypeError:
        raise GcodecError(f"{path} is damaged; restore it, or compile with a new --authority folder") from None


def _fingerprint(path: Path) -> str:
    return fingerprint(_read(path)[1].public_bytes(Encoding.DER))
