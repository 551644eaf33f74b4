"""Recognise an OCI layout or a docker-archive, in a folder or a tar, and open the files in it."""

import io
import os
import posixpath
import re
import stat
import tempfile
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path

from trajcache.errors import InvalidInput
from trajfs.importing.job import Job
from trajfs.importing.streams import BUFFER_BYTES, Slice, buffered, decompressed
from trajfs.importing.tar_reader import Member, TarReader

# Any other name is a stranger. An image has a few at most, so a plain tar shows itself in its first members.
_IMAGE_NAME = re.compile(
    r"\.|oci-layout|index\.json|manifest\.json|repositories|ingest|blobs(/\w+)?|.*[0-9a-f]{64}.*|.*\.tar(\.\w+)?"
    r"|(.*/)?(\.DS_Store|\._[^/]*)"  # what macOS adds
)
# Loose, so that an image whose manifest is damaged is refused, and not taken for plain files.
_DOCKER_MANIFEST = re.compile(rb'(?s)[^[{]{0,64}\[(?=.*"Config"\s*:\s*")(?=.*"Layers"\s*:)')
_MAX_STRANGERS = 16
_MAX_STRANGER_BYTES = 1 << 20
_SNIFFED_BYTES = 64 << 10
_MAX_FILES = 100_000
_MAX_LINKS = 8


def is_layout(names: Collection[str]) -> bool:
    return "oci-layout" in names and "index.json" in names


class _Folder:
    def __init__(self, folder: Path, names: Collection[str], excluded: Collection[tuple[int, int]]) -> None:
        self._folder = folder.resolve()
        self._excluded = excluded
        self.names = names

    def open(self, name: str) -> io.BufferedReader:
        path = Path(os.path.realpath(self._folder / _plain(name).replace("\0", "")))
        if path.is_relative_to(self._folder) and path.is_file():
            status = path.stat()
            if (status.st_dev, status.st_ino) not in self._excluded:
                return buffered(io.FileIO(path))
        raise _missing(name)


class _Archive:
    def __init__(self, fd: int, members: dict[str, tuple[int, Member]]) -> None:
        self._fd = fd
        self._members = members
        self.names = members.keys()

    def open(self, name: str) -> io.BufferedReader:
        # Docker writes a layer that an image has twice as a link to the first.
        found = _plain(name)
        for _ in range(_MAX_LINKS):
            if found not in self._members:
                break
            offset, member = self._members[found]
            if not member.link:
                return buffered(Slice(self._fd, offset, member.stored))
            start = posixpath.dirname(found) if stat.S_ISLNK(member.mode) else ""
            found = _plain(posixpath.join(start, os.fsdecode(member.link)))
        raise _missing(name)


ImageFiles = _Folder | _Archive


def in_folder(folder: Path, excluded: Collection[tuple[int, int]] = ()) -> ImageFiles | None:
    if not any((folder / name).exists() for name in ("oci-layout", "manifest.json")):
        return None
    files = _Folder(folder, os.listdir(folder), excluded)
    strangers = sum(not _IMAGE_NAME.fullmatch(name) for name in files.names)
    return files if strangers <= _MAX_STRANGERS and _is_image(files) else None


def in_archive(file: io.BufferedReader, job: Job, cleanup: ExitStack) -> ImageFiles | None:
    """Moves `file`. A compressed image is expanded into a nameless file, because its parts come in any order."""
    source = decompressed(file)
    reader = TarReader(source, job, may_seek=source is file)
    members: dict[str, tuple[int, Member]] = {}
    strangers = 0
    for member in reader.members():
        name = _plain(os.fsdecode(member.name))
        if not _IMAGE_NAME.fullmatch(name):
            strangers += 1
            if strangers > _MAX_STRANGERS or member.stored > _MAX_STRANGER_BYTES:
                return None
        if member.starts_export or len(members) > _MAX_FILES:
            return None
        members[name] = reader.offset, member
    if not is_layout(members) and "manifest.json" not in members:
        return None
    files = _Archive(file.fileno() if source is file else _expanded(file, job, cleanup), members)
    return files if _is_image(files) else None


def _is_image(files: ImageFiles) -> bool:
    if is_layout(files.names):
        return True
    try:
        with files.open("manifest.json") as file:
            return bool(_DOCKER_MANIFEST.match(file.read(_SNIFFED_BYTES)))
    except InvalidInput:
        return False


def _expanded(file: io.BufferedReader, job: Job, cleanup: ExitStack) -> int:
    source = decompressed(cleanup.enter_context(buffered(Slice(file.fileno(), 0, 1 << 62))))
    expanded = cleanup.enter_context(tempfile.TemporaryFile(dir=job.batch.store.folder))  # noqa: SIM115
    while data := source.read(BUFFER_BYTES):
        expanded.write(data)
        job.report()
    expanded.flush()
    return expanded.fileno()


def _plain(name: str) -> str:
    return posixpath.normpath(name.lstrip("/"))


def _missing(name: str) -> InvalidInput:
    return InvalidInput(f"the image lacks its file {name[:200]!r}")
