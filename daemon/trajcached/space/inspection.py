"""Stored objects and records as JSON. Seeds and keys are never shown."""

from collections.abc import Callable
from typing import Any

import msgspec

from trajcache.errors import Damaged, InvalidInput, NotFound
from trajcached.cache.database import Database
from trajcached.operations.targets import Targets
from trajfs.objects import DIGEST_BYTES, Kind
from trajfs.store import shown_key

_KINDS = {kind.name.lower(): kind for kind in Kind}
_DIGEST_FIELDS = frozenset(
    {"digest", "node", "content", "links", "blob", "key", "step_key", "action_digest", "outcome"}
    | {"fingerprint", "seed_mark", "witnesses", "relied_on", "secrets"}
)


def stored_bytes(db: Database, kind: str, digest: str) -> bytes:
    if kind not in _KINDS:
        raise InvalidInput(f"only an object has stored bytes to print: {', '.join(_KINDS)}")
    key = _KINDS[kind].letter + _digest(digest)
    if (data := db.store.peek(key)) is None:
        raise NotFound(f"{shown_key(key)} is not in the store")
    return data


def as_json(db: Database, targets: Targets, kind: str, key: str) -> bytes:
    records: dict[str, Callable[[], object]] = {
        "state": lambda: db.graph.record(targets.resolve(key).state),
        "branch": lambda: targets.branch(key).record,
        "name": lambda: db.derivations.names.get(targets.provenance_name(key).raw),
        "evidence": lambda: db.index.evidence.get(_digest(key)),
        "execution": lambda: db.index.executions.get(key.encode()[:64] or b"?"),
        "action": lambda: db.index.actions.get(_digest(key)),
    }
    if kind not in records and kind not in _KINDS:
        raise InvalidInput(f"{kind[:40]!r} is not one of {', '.join([*_KINDS, *records])}")
    found = records[kind]() if kind in records else _decoded(db, kind, key)
    if found is None:
        raise NotFound(f"there is no {kind} {key[:80]!r}")
    return msgspec.json.encode(_plain(found))


def _decoded(db: Database, kind: str, digest: str) -> object:
    data = stored_bytes(db, kind, digest)
    if _KINDS[kind].digest(data) != _digest(digest):
        raise Damaged(f"{kind} {digest} does not match its digest; --raw prints it as it is")
    match _KINDS[kind]:
        case Kind.TREE:
            return db.store.node(_digest(digest))
        case Kind.INDEX:
            return [data[at : at + DIGEST_BYTES].hex() for at in range(0, len(data), DIGEST_BYTES)]
        case Kind.LINKS:
            return msgspec.msgpack.decode(data)
    return data


def _digest(text: str) -> bytes:
    if len(text) != 2 * DIGEST_BYTES or text.lower().strip("0123456789abcdef"):
        raise InvalidInput(f"{text[:80]!r} is not a digest of 64 hex digits")
    return bytes.fromhex(text)


def _plain(value: Any, *, in_hex: bool = False) -> Any:
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.asdict(value)
        return {name: _plain(each, in_hex=name in _DIGEST_FIELDS) for name, each in fields.items()}
    if isinstance(value, dict):
        return {_plain(name): _plain(each, in_hex=in_hex) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, in_hex=in_hex) for each in value]
    if isinstance(value, bytes):
        return value.hex() if in_hex else value.decode(errors="backslashreplace")
    return str(value) if isinstance(value, str) else value
