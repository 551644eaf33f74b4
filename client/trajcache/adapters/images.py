"""Images that are pulled or built once per store, however many rollouts ask at the same moment."""

import fcntl
import os
import re
import shutil
import stat
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal, get_args

from blake3 import blake3
from msgspec import Struct

from trajcache.client.blocking import Client
from trajcache.client.host_files import chunks, walk
from trajcache.connection import current_scope
from trajcache.errors import NotFound, Refused
from trajcache.hashing import Domain
from trajcache.names import StateId
from trajcache.text.documents import read_bytes

Builder = Literal["buildah", "podman", "docker"]
_KEY = Domain("adapter image")
_BYTECODE = re.compile(rb"(^|/)__pycache__(/|$)")
_POLL_SECONDS = 0.05
# What this process has made, so that a forced build is done once for all its rollouts.
_made: set[str] = set()


def pulled(client: Client, reference: str, *, force: bool = False) -> StateId:
    """As with Docker, a reference that has been pulled is not looked up again."""
    reference = reference.removeprefix("docker://")
    tag = "image/" + reference.replace("@", "+")
    return _once(client, tag, force, lambda: client.import_image(reference, tag=tag).state)


class Build(Struct, frozen=True):
    """Changes to the paths of the context that match `ignored` do not call for a new build."""

    dockerfile: Path
    context: Path
    builder: Builder | None = None
    ignored: bytes = b""

    def key(self) -> str:
        """Unlike Harbor's own hash of a task, this covers modes, symlinks and `.git`."""
        entries = []
        for path, relative, status in walk(bytes(self.context)):
            if not (_BYTECODE.search(relative) or re.fullmatch(self.ignored, relative)):
                entries.append((relative, status.st_mode, _contents(path, status)))
        return _KEY.of(read_bytes(self.dockerfile), entries).hex()[:32]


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


def built(client: Client, order: Build, *, force: bool = False) -> StateId:
    dockerfile, context, builder = order.dockerfile, order.context, order.builder
    tag = f"build/{order.key()}"

    def build() -> StateId:
        program = next(filter(shutil.which, [builder] if builder else get_args(Builder)), None)
        if program is None:
            raise Refused(f"building {dockerfile} needs {builder or 'buildah, podman or docker'}")
        name = f"localhost/trajcache-build:{os.urandom(8).hex()}"
        with tempfile.TemporaryDirectory(prefix="trajcache-build-") as folder:
            archive = f"{folder}/image.tar"
            save = ["save", "-o", archive, name]
            if program == "buildah":
                save = ["push", name, f"docker-archive:{archive}"]
            fresh = ["--no-cache"] * force
            _run(
                dockerfile,
                program,
                "build",
                *fresh,
                "-t",
                name,
                "-f",
                dockerfile.absolute(),
                context.absolute(),
            )
            try:
                _run(dockerfile, program, *save)
            finally:
                subprocess.run([program, "rmi", name], capture_output=True)
            return client.import_path(archive, tag=tag)

    return _once(client, tag, force, build)


def _once(client: Client, tag: str, force: bool, make: Callable[[], StateId]) -> StateId:
    def found() -> StateId | None:
        with suppress(NotFound):
            if not force or tag in _made:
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
            _pause()
        state = found() or make()
        _made.add(tag)
        return state


def _pause() -> None:
    """Raises if the framework has cancelled the task that this thread works for."""
    time.sleep(_POLL_SECONDS)
    if scope := current_scope.get():
        scope.watch(None)


def _run(dockerfile: Path, *argv: str | Path) -> None:
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        try:
            while process.poll() is None:
                _pause()
        finally:
            process.terminate()
        if process.returncode:
            log.seek(max(0, log.tell() - 4000))
            tail = log.read().decode(errors="replace").strip()
            last_line = tail.rpartition("\n")[2]
            failure = Refused(f"{dockerfile}: {argv[0]} {argv[1]} failed: {last_line}")
            failure.add_note(tail)
            raise failure
