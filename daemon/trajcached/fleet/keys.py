"""This store's signing key, and the keys whose signatures it accepts."""

import re
import threading
from typing import TYPE_CHECKING

from msgspec import Struct

from trajcache.errors import Damaged, InvalidInput, NotFound
from trajcache.names import StateId
from trajcached.cache.database import Database
from trajcached.tables.ledger import Table
from trajfs.host_files import replace_file

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

PREFIX = "ed25519-"
KEY = re.compile(PREFIX + "[0-9a-f]{64}")
_MOST_KEYS = 10_000


class HeardTag(Struct, frozen=True, array_like=True):
    """A tag that was set on the word of other stores."""

    state: StateId
    vouchers: tuple[str, ...]


def key_of(text: str) -> str:
    key = text.strip("\ufeff \t\r\n").lower()
    if not KEY.fullmatch(key):
        # The text is not shown, in case it is a private key.
        raise InvalidInput(f"a key is {PREFIX} and 64 hex digits, as `trajctl key` prints it")
    return key


def public_text(private: "Ed25519PrivateKey") -> str:
    return PREFIX + private.public_key().public_bytes_raw().hex()


def has_signed(key: str, data: bytes, signature: bytes) -> bool:
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    try:
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(key.removeprefix(PREFIX))).verify(signature, data)
    except InvalidSignature:
        return False
    return True


class Keys:
    def __init__(self, db: Database, *, has_remote: bool) -> None:
        self._db, self._path = db, db.store.folder / "fleet.key"
        self._trusted: Table[bool] = db.ledger.table("trusted keys", bool)
        self.heard_tags: Table[HeardTag] = db.ledger.table("heard tags", HeardTag)
        self._private: Ed25519PrivateKey | None = None
        self._lock = threading.Lock()
        # What this store has pushed may come back after an eviction.
        self._own = {self.public} if has_remote else set()
        self._refresh()

    @property
    def private(self) -> "Ed25519PrivateKey":
        """Made on first use."""
        with self._lock:
            self._private = self._private or self._load()
            return self._private

    @property
    def public(self) -> str:
        return public_text(self.private)

    def trusted(self) -> list[str]:
        return [key.decode() for key, _ in self._trusted.scan()]

    def change(self, add: list[str], remove: list[str]) -> None:
        """All of it or none, durably."""
        db, add, remove = self._db, list(map(key_of, add)), list(map(key_of, remove))
        with db.ledger.change() as change:
            if unknown := [key for key in remove if key.encode() not in self._trusted]:
                raise NotFound(f"the key {unknown[0]} is not trusted")
            if len(db.index.trusted) + len(add) > _MOST_KEYS:
                raise InvalidInput(f"a store trusts at most {_MOST_KEYS:,} keys")
            for key in add:
                change.put(self._trusted, key.encode(), True)
                db.events.emit(change, "trusted", key=key)
            for key in remove:
                change.delete(self._trusted, key.encode())
                db.events.emit(change, "distrusted", key=key)
            left = db.index.trusted.union(add).difference(remove) | self._own
            for tag, heard in self.heard_tags.scan() if remove else ():
                if left.isdisjoint(heard.vouchers):
                    change.delete(self.heard_tags, tag)
                    if db.graph.tags.get(tag) == heard.state:
                        change.delete(db.graph.tags, tag)
                        db.events.emit(change, "untagged", tag=tag.decode())
            change.afterwards(self._refresh)
        db.ledger.flush()

    def _refresh(self) -> None:
        self._db.index.trust(frozenset({*self._own, *self.trusted()}))

    def _load(self) -> "Ed25519PrivateKey":
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives import serialization as pem
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        if not self._path.exists():
            new = Ed25519PrivateKey.generate()
            replace_file(
                self._path, new.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
            )
        try:
            key = pem.load_pem_private_key(self._path.read_bytes(), password=None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PrivateKey):
            raise Damaged(
                f"{self._path} is not an unencrypted Ed25519 key in PEM; remove it to get a new key"
            )
        return key
