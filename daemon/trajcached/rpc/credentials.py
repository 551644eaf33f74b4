"""The certificate and the tokens of a TCP listener. A file that changes is read again, with no restart."""

import hashlib
import hmac
import logging
import os
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Generic, NoReturn, TypeVar

import grpc

from trajcache.errors import InvalidInput, TrajCacheError
from trajcache.text import documents
from trajcached.base.config import Config
from trajcached.sandbox.host import survey

T = TypeVar("T")

_log = logging.getLogger(__name__)
_LEAST_TOKEN_BYTES = 16
_MOST_FILE_BYTES = 16 << 20


class _Watched(Generic[T]):
    """What `read` makes of some files. While changed files are faulty, the last good value stands."""

    def __init__(self, read: Callable[[], T], *paths: Path | None) -> None:
        self._read, self._paths = read, list(filter(None, paths))
        self._seen = self._versions()
        self._value = read()

    def get(self) -> T:
        if (versions := self._versions()) != self._seen:
            try:
                self._value = self._read()
            except TrajCacheError as error:
                _log.error("%s; the earlier contents stay in use", error)
            self._seen = versions
        return self._value

    def _versions(self) -> list[tuple[int, int, int]] | None:
        try:
            return [(each.st_ino, each.st_size, each.st_ctime_ns) for each in map(os.stat, self._paths)]
        except OSError:
            return None


class Credentials:
    """Raises InvalidInput unless callers would be both encrypted and authenticated."""

    def __init__(self, config: Config) -> None:
        tls = self._tls = config.tls
        if not (tls.certificate and tls.key):
            raise InvalidInput("listening on TCP needs TLS; set certificate and key under [tls]")
        if not (tls.token_file or tls.client_ca):
            raise InvalidInput("listening on TCP needs token_file or client_ca under [tls]")
        self._pair = tls.certificate, tls.key
        self._identity = _Watched(self._read_identity, *self._pair, tls.client_ca)
        token_file = tls.token_file
        self._tokens = _Watched(lambda: _read_tokens(token_file), token_file) if token_file else None
        if self._tokens and not self._tokens.get():
            raise InvalidInput(f"{token_file} holds no token; make one with `openssl rand -hex 32`")
        for secret in filter(None, (tls.key, token_file)):
            check_private(secret, config.store)

    def for_grpc(self) -> grpc.ServerCredentials:
        return grpc.dynamic_ssl_server_credentials(
            self._identity.get(), self._identity.get, require_client_authentication=bool(self._tls.client_ca)
        )

    def accepts(self, authorization: str) -> bool:
        if self._tokens is None:
            return True
        scheme, _, token = authorization.partition(" ")
        # Digests have one length, and every one is compared, so the time taken tells nothing.
        offered = hashlib.sha256(token.strip().encode(errors="replace")).digest()
        matches = sum(hmac.compare_digest(offered, known) for known in self._tokens.get())
        return bool(matches) and scheme.lower() == "bearer"

    def _read_identity(self) -> grpc.ServerCertificateConfiguration:
        (certificate, key), authority = self._pair, self._tls.client_ca
        pair = (_read(key), _read(certificate))
        roots = _read(authority) if authority else None

        def encrypted() -> NoReturn:
            raise InvalidInput(f"{key} has a passphrase; remove it with `openssl pkey`")

        # gRPC would only say that it cannot bind.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(certificate, key, encrypted)
        except OSError:
            raise InvalidInput(f"{certificate} and {key} are not a PEM certificate and its key") from None
        try:
            if authority:
                context.load_verify_locations(authority)
        except OSError:
            raise InvalidInput(f"{authority} is not a PEM certificate") from None
        return grpc.ssl_server_certificate_configuration([pair], roots)


def _read(path: Path) -> bytes:
    return documents.read_bytes(path, _MOST_FILE_BYTES)


def _read_tokens(path: Path) -> list[bytes]:
    digests = []
    for number, line in enumerate(_read(path).decode("utf-8-sig", "replace").splitlines(), 1):
        if (token := line.strip()) and not token.startswith("#"):
            if len(token) < _LEAST_TOKEN_BYTES or not (token.isascii() and token.isprintable()):
                raise InvalidInput(
                    f"{path}:{number}: a token is at least {_LEAST_TOKEN_BYTES} printable ASCII characters; "
                    "make one with `openssl rand -hex 32`"
                )
            digests.append(hashlib.sha256(token.encode()).digest())
    return digests


def check_private(path: Path, store: Path) -> None:
    real, view = path.resolve(), survey([store])
    shown = [folder for folder, _ in view.shown.values()]
    if any(map(real.is_relative_to, shown)) and not any(map(real.is_relative_to, view.hidden)):
        raise InvalidInput(f"steps could read {real}; move it to a folder such as /etc/trajcache")
    if real.stat().st_mode & 0o004:
        _log.warning("%s is readable by every user who can reach its folder; run `chmod o-r` on it", path)
