"""The shells that a state holds."""

from functools import lru_cache

import msgspec
from msgspec.structs import replace

from trajcache.errors import Damaged, LimitExceeded
from trajcached.sandbox.bash_session import Shell
from trajfs import blobs
from trajfs.objects import Blob
from trajfs.state import MOST_SESSIONS, Session, State
from trajfs.store import Batch, Store

# Their order is bash's own, which depends on the names alone.
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Shell).decode
_MOST_REMEMBERED_BYTES = 64 << 10


def shell_in(store: Store, state: State, name: str) -> Shell | None:
    """Blocks."""
    blob = next((session.shell for session in state.sessions if session.name == name), None)
    if blob is None:
        return None
    return (_read if blob.size > _MOST_REMEMBERED_BYTES else _remembered)(store, blob)


def shell_for(store: Store, state: State, name: str) -> Shell | None:
    """The shell that a step starts from, if it names a session that is open. Blocks."""
    shell = shell_in(store, state, name) if name else None
    if name and not shell and len(state.sessions) >= MOST_SESSIONS:
        raise LimitExceeded(f"a state holds at most {MOST_SESSIONS:,} sessions; use one of those that it has")
    return shell


def with_shell(batch: Batch, state: State, name: str, shell: Shell) -> State:
    others = (session for session in state.sessions if session.name != name)
    sessions = sorted(
        [*others, Session(name, blobs.write(batch, _encode(shell)))], key=lambda each: each.name
    )
    return replace(state, sessions=tuple(sessions))


def _read(store: Store, blob: Blob) -> Shell:
    try:
        return _decode(blobs.read(store, blob))
    except msgspec.DecodeError:
        raise Damaged("a session of this state cannot be read; use another name") from None


_remembered = lru_cache(maxsize=128)(_read)
