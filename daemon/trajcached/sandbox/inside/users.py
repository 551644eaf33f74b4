"""Finds a user in the sandbox's own files. The C library is no help: it would load the image's modules."""

import os
import stat
from functools import lru_cache

from . import linux

_MOST_BYTES = 64 << 20
_NO_ID = 2**32 - 1


class UnknownUser(Exception):
    pass


class User:
    def __init__(self, uid: int, gid: int, groups: list[int], home: bytes) -> None:
        self.uid, self.gid, self.groups, self.home = uid, gid, groups, home

    def has_ids_of(self, other: "User") -> bool:
        return (self.uid, self.gid, self.groups) == (other.uid, other.gid, other.groups)


ROOT = User(0, 0, [0], b"/root")


def resolve(spelling: bytes) -> User:
    """Takes what Docker's USER does: a name or a uid, and optionally a colon and a group or gid. Empty is uid 0."""
    return _resolve(spelling, _text("/etc/passwd"), _text("/etc/group"))


@lru_cache(1)
def _resolve(spelling: bytes, passwd_text: bytes, group_text: bytes) -> User:
    name, _, group = spelling.partition(b":")
    account = _find(_rows(passwd_text, 6), name or b"0")
    if account and _is_id(account[3]):
        uid, gid, home = int(account[2]), int(account[3]), account[5] or b"/"
    elif name in (b"", b"0", b"root"):
        uid, gid, home = ROOT.uid, ROOT.gid, ROOT.home
    elif _is_id(name):
        uid, gid, home = int(name), 0, b"/"
    else:
        raise UnknownUser(f"there is no user {_quoted(name)} in the sandbox's /etc/passwd")

    groups = _rows(group_text, 4)
    if not group:
        joined = {int(row[2]) for row in groups if account and account[0] in row[3].split(b",")}
        return User(uid, gid, sorted({gid, *joined}), home)
    if row := _find(groups, group):
        group = row[2]
    elif not _is_id(group):
        raise UnknownUser(f"there is no group {_quoted(group)} in the sandbox's /etc/group")
    return User(uid, int(group), [int(group)], home)


def _quoted(name: bytes) -> str:
    return repr(name.decode(errors="replace"))


def _is_id(text: bytes) -> bool:
    return text.isdigit() and len(text) <= 10 and int(text) < _NO_ID


def _find(table: list[list[bytes]], name: bytes) -> list[bytes] | None:
    return next(
        (row for row in table if (int(row[2]) == int(name) if _is_id(name) else row[0] == name)), None
    )


def _text(path: str) -> bytes:
    try:
        file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(file)
            return os.read(file, min(status.st_size, _MOST_BYTES)) if stat.S_ISREG(status.st_mode) else b""
        finally:
            os.close(file)
    except OSError as error:
        linux.raise_if_fault(error)
        return b""


def _rows(text: bytes, columns: int) -> list[list[bytes]]:
    rows = (line.strip().split(b":") for line in text.splitlines() if b"\0" not in line)
    return [row for row in rows if len(row) >= columns and _is_id(row[2]) and not row[0].startswith(b"#")]
