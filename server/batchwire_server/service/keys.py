"""The keys folder: the server's own certificate, and the tokens that it accepts."""

import datetime
import errno
import hashlib
import os
import secrets
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from batchwire._core.addresses import PINNED_NAME, TOKEN_PATTERN
from batchwire._core.text import unknown_name
from batchwire_server.core import tables
from batchwire_server.errors import SetupError, cannot_read
from batchwire_server.state import written_atomically

FORMAT_VERSION = 1
DEFAULT_TOKEN = "default"
MOST_SHARE = 1000
_LEAST_SECRET_LENGTH = 16
_PEM = serialization.Encoding.PEM


@dataclass(frozen=True)
class Token:
    secret: str = field(repr=False)
    datasets: list[str] | None = None
    """None means all of them, and the server's statistics too."""
    share: Annotated[int, msgspec.Meta(ge=1, le=MOST_SHARE)] | None = None
    """Its weight when workers are short. None means 1."""


def _certificate_and_key() -> tuple[bytes, bytes]:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, PINNED_NAME)])
    # Valid always: trust comes from the pin, and neither expiry nor a wrong clock may end a job.
    always = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 12, 31)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *always)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(PINNED_NAME)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return certificate.public_bytes(_PEM), key.private_bytes(_PEM, *plain)


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise cannot_read(path, error) from None


class Keys:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.certificate, self.key = folder / "certificate.pem", folder / "key.pem"
        self._tokens = folder / "tokens.toml"

    def create_if_missing(self) -> None:
        """All at once, so that replicas that start together end up with the same keys."""
        try:
            if self.folder.exists() and any(self.folder.iterdir()):
                return
            self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            draft = Keys(Path(tempfile.mkdtemp(dir=self.folder.parent, prefix=".keys-")))
            try:
                for path, content in zip(
                    (draft.certificate, draft.key), _certificate_and_key(), strict=True
                ):
                    with written_atomically(path) as file:
                        file.write(content)
                draft._write({DEFAULT_TOKEN: Token(secrets.token_hex(24))})
                draft.folder.rename(self.folder)
            finally:
                shutil.rmtree(draft.folder, ignore_errors=True)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise self._cannot_write(error) from None

    def pin(self) -> str:
        try:
            certificate = x509.load_pem_x509_certificate(read_file(self.certificate))
        except ValueError:
            raise SetupError(f"{self.certificate} is not a PEM certificate") from None
        return hashlib.sha256(certificate.public_bytes(serialization.Encoding.DER)).hexdigest()

    def tokens(self) -> dict[str, Token]:
        try:
            table = msgspec.toml.decode(read_file(self._tokens).decode("utf-8-sig"))
            if table.pop("version", FORMAT_VERSION) != FORMAT_VERSION:
                raise ValueError(f"this server reads only version {FORMAT_VERSION}")
            entries = table.pop("tokens", {})
            if table or not isinstance(entries, dict):
                raise ValueError("expected only `version` and tables named [tokens.NAME]")
            tokens = {name: _token(name, entry) for name, entry in entries.items()}
            if len({token.secret for token in tokens.values()}) < len(tokens):
                raise ValueError("two tokens have the same secret")
        except (ValueError, msgspec.DecodeError) as error:
            raise SetupError(f"{self._tokens}: {error}") from None
        return tokens

    def token(self, name: str) -> Token:
        tokens = self.tokens()
        if name not in tokens:
            raise SetupError(unknown_name("token", name, tokens))
        return tokens[name]

    def add_token(self, name: str, datasets: list[str] | None, share: int | None) -> None:
        tokens = self.tokens()
        if name in tokens:
            raise SetupError(f"there is a token named {name!r} already; revoke it first")
        self._write({**tokens, name: Token(secrets.token_hex(24), datasets, share)})

    def revoke_token(self, name: str) -> None:
        self.token(name)
        self._write({other: token for other, token in self.tokens().items() if other != name})

    def _write(self, tokens: dict[str, Token]) -> None:
        entries = {
            name: {key: value for key, value in vars(token).items() if value is not None}
            for name, token in tokens.items()
        }
        try:
            with written_atomically(self._tokens) as file:
                file.write(msgspec.toml.encode({"version": FORMAT_VERSION, "tokens": entries}))
        except OSError as error:
            raise self._cannot_write(error) from None

    def _cannot_write(self, error: OSError) -> SetupError:
        return SetupError(
            f"cannot write the keys in {self.folder} as user id {os.getuid()}: {error.strerror}"
        )


def _token(name: str, entry: Any) -> Token:
    secret = entry.get("secret") if isinstance(entry, dict) else None
    is_text = isinstance(secret, str) and TOKEN_PATTERN.fullmatch(secret)
    if not is_text or len(secret or "") < _LEAST_SECRET_LENGTH:
        raise ValueError(
            f"[tokens.{name}] needs a secret of at least {_LEAST_SECRET_LENGTH} letters and digits"
        )
    try:
        return tables.convert(entry, Token)
    except ValueError as error:
        raise ValueError(f"[tokens.{name}]: {error}") from None
