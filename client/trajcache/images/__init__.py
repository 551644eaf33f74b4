"""Images that are pulled or built once per store, however many rollouts ask at the same moment."""

import fcntl
import os
import re
import stat
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from blake3 import blake3
from msgspec import Struct

from trajcache.client.host_files import chunks, walk
from trajcache.errors import InvalidInput, NotFound
from trajcache.hashing import Domain
from trajcache.images.builders import Builder as Builder
from trajcache.images.builders import OnLog, build_archive, ignore_rules, pause
from trajcache.names import StateId
from trajcache.text.documents import read_bytes

if TYPE_CHECKING:
    from trajcache.client.blocking import Client

# Whether to make an image that the store has. "once" is once for all the rollouts of this process.
Refresh = Literal["never", "once", "always"]

# Version 1 built in the OCI format, which drops SHELL.
_KEY = Domain("adapter image", 2)
_BYTECODE = re.compile(rb"(^|/)__pycache__(/|$)")
_made: set[str] = set()


def pulled(client: "Client", reference: str, refresh: Refresh) -> StateId:
    """As with Docker, a reference that has been pulled is not looked up again."""
    reference = reference.removeprefix("docker://")
    tag = "image/" + reference.replace("@", "+")
    return _once(client, tag, refresh, lambda: client.import_image(reference, tag=tag).state)


class Build(Struct, frozen=True):
    """Changes to the paths of the context that match `ignored` do not call for a new build."""

    dockerfile: Path
    context: Path
    builder: Builder | None = None
    ignored: bytes = b""

    @property
    def tag(self) -> str:
        """Unlike Harbor's own hash of a task, this covers modes, symlinks and `.git`."""
        if not self.context.is_dir():
            raise InvalidInput(f"{self.context} is not a folder, so it cannot be a build's context")
        text, entries = read_bytes(self.dockerfile), []
        for path, relative, status in walk(bytes(self.context)):
            if not (_BYTECODE.search(relative) or re.fullmatch(self.ignored, relative)):
                entries.append((relative, status.st_mode, _contents(path, status)))
        return "build/" + _KEY.of(text, ignore_rules(self.dockerfile, self.context), entries).hex()[:32]


def _contents(path: bytes, status: os.stat_result) -> bytes:
    if not stat.S_ISREG(status.st_mode):
        return os.readlink(path) if stat.S_ISLNK(status.st_mode) else b""
    # A file that was written a moment ago may be written again without its times moving.
    settled = time.time_ns() - status.st_ctime_ns > 2 * 10**9
    return (_remembered_digest if settled else _digest)(path, status.st_ino, status.st_ctime_ns)


def _digest(path: bytes, *version: int) -> bytes:
    digest = blake3()
    for chunk in chunks(path):
        digest.update(chunk)
    return digest.digest()


_remembered_digest = lru_cache(100_000)(_digest)


def built(client: "Client", order: Build, refresh: Refresh, on_log: OnLog | None = None) -> StateId:
    tag = order.tag

    def build() -> StateId:
        with tempfile.TemporaryDirectory(prefix="trajcache-build-") as folder:
            archive = build_archive(
                order.dockerfile, order.context, order.builder, Path(folder), refresh != "never", on_log
            )
            return client.import_path(archive, tag=tag)

    return _once(client, tag, refresh, build)


def _once(client: "Client", tag: str, refresh: Refresh, make: Callable[[], StateId]) -> StateId:
    def found() -> StateId | None:
        with suppress(NotFound):
            if refresh == "never" or (refresh == "once" and tag in _made):
                return client.describe(tag).state
        return None

    if state := found():
        return state
    locks = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trajcache/locks"
    locks.mkdir(parents=True, exist_ok=True)
    with (locks / _KEY.of(tag).hex()).open("w") as lock:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            pause()
        state = found() or make()
        _made.add(tag)
        return state
