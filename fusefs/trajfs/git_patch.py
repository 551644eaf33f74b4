"""The difference between a folder of two states, as a patch that `git apply` takes."""

import base64
import hashlib
import re
import stat
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from trajcache.errors import InvalidInput, LimitExceeded, NotFound
from trajcache.text.display import counted
from trajcache.text.hunks import hunks, is_text
from trajfs import blobs, diff, trees
from trajfs.objects import CHUNK_BYTES, Blob, Entry
from trajfs.pieces import split
from trajfs.state import State
from trajfs.store import Reader

# A longer file goes as binary, which is never held in memory.
MAX_TEXT_BYTES = 32 << 20
# Git reads no patch that is longer.
MAX_FILE_BYTES = 1 << 30

_LINE_BYTES = 52
_LENGTH_LETTERS = b" ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
_MOST_INSERTED = 127
# Git refuses to write these, under any of the names that Windows would give them.
_GIT_FOLDER = re.compile(rb"(^|[/\\])(\.git|git~1)[. ]*(\Z|[/\\:])", re.IGNORECASE)
_GIT_MODULES = re.compile(rb"(^|[/\\])(\.gitmodules|gitmod~[1-4]|gi7eba~[1-9])[. ]*(\Z|[/:])", re.IGNORECASE)


def is_gits_own(path: bytes) -> bool:
    return bool(_GIT_FOLDER.search(path))


class Patch:
    """Iterate once for the bytes. Afterwards `notes` says what the patch leaves out.

    Paths are relative to `folder`. By default that is the git repository which holds the new state's working
    directory, or else its workspace, or else that directory. `exclude` has globs for a path or any name in it.
    """

    def __init__(
        self,
        reader: Reader,
        old: State,
        new: State,
        folder: bytes = b"",
        *,
        exclude: Sequence[bytes] = (),
        binary: bool = True,
    ) -> None:
        self._reader, self._old, self._new = reader, old, new
        self._exclude, self._binary = [pattern.rstrip(b"/") for pattern in exclude], binary
        self._left_out: Counter[str] = Counter()
        new_path = self._locate(new, folder)
        old_path = new_path if old.config.kind == new.config.kind else self._locate(old, folder)
        self._old_path, self._before = trees.resolve(reader, old.tree.root, old_path)
        self._new_path, self._after = trees.resolve(reader, new.tree.root, new_path)
        self._shown = trees.show(b"/" + self._new_path)
        if folder and not (self._before or self._after):
            raise NotFound(f"{self._shown} is in neither target")
        if any(entry and entry.listing is None for entry in (self._before, self._after)):
            raise InvalidInput(f"{self._shown} is not a folder; name the folder that holds it")

    def __iter__(self) -> Iterator[bytes]:
        for change in diff.changes(self._reader, self._before, self._after):
            if change.path and change.in_content and not self._is_excluded(change.path):
                yield from self._change(*change)

    def notes(self) -> list[str]:
        notes = [f"left out {counted(count, 'path')}: {why}" for why, count in self._left_out.items()]
        if outside := next(self._outside(), None):
            example = trees.show(b"/" + outside)
            notes.append(
                f"left out the changes outside {self._shown}, such as {example}; the folder / has all"
            )
        return notes

    def _locate(self, state: State, folder: bytes) -> bytes:
        if folder:
            return state.locate(folder) if folder.strip(b"/") else b""
        path = start = trees.resolve(self._reader, state.tree.root, state.locate(b""))[0]
        while not trees.lookup(self._reader, state.tree.root, trees.join(path, b".git")):
            if not path:
                return state.shown or start
            path = path.rpartition(b"/")[0]
        return path

    def _outside(self) -> Iterator[bytes]:
        if self._new_path and self._old_path == self._new_path:
            for change in diff.changes(self._reader, self._old.tree.root, self._new.tree.root):
                is_file = any(entry and entry.listing is None for entry in (change.old, change.new))
                if is_file and change.in_content and not change.path.startswith(self._new_path + b"/"):
                    yield change.path

    def _is_excluded(self, path: bytes) -> bool:
        return is_gits_own(path) or any(
            fnmatchcase(b"/%s/" % path, b"*/%s/*" % pattern) for pattern in self._exclude
        )

    def _change(self, path: bytes, old: Entry | None, new: Entry | None) -> Iterator[bytes]:
        before, after = _git_mode(path, old), _git_mode(path, new)
        if any(each and not mode and each.listing is None for each, mode in ((old, before), (new, after))):
            self._left_out["git holds no such special file"] += 1
        if not before and not after:
            if not (old and new) and any(
                each and each.listing and not each.listing.names for each in (old, new)
            ):
                self._left_out["git holds no empty folder"] += 1
        elif old and new and stat.S_IFMT(before) == stat.S_IFMT(after):
            if before == after and (old.blob, old.target) == (new.blob, new.target):
                self._left_out["git holds no owner, link count or attribute, and one bit of a mode"] += 1
            else:
                yield from self._file(path, old, new)
        else:
            yield from self._file(path, old, None) if before else ()
            yield from self._file(path, None, new) if after else ()

    def _file(self, path: bytes, old: Entry | None, new: Entry | None) -> Iterator[bytes]:
        names = _quoted(b"a/" + path), _quoted(b"b/" + path)
        before, after = _git_mode(path, old), _git_mode(path, new)
        head = b"diff --git %s %s\n" % names
        if not old or not new:
            head += b"%s file mode %o\n" % (b"new" if new else b"deleted", before or after)
        elif before != after:
            head += b"old mode %o\nnew mode %o\n" % (before, after)
        if old and new and (old.blob, old.target) == (new.blob, new.target):
            yield head
            return
        sides = names[0] if old else b"/dev/null", names[1] if new else b"/dev/null"
        old_text, new_text = self._text(old), self._text(new)
        if (old_text is None or new_text is None) and not self._binary:
            yield head + b"Binary files %s and %s differ\n" % sides
            return
        if max(_blob(old).size, _blob(new).size) > MAX_FILE_BYTES:
            raise LimitExceeded(f"{trees.show(path)} is over 1 GiB, which git cannot apply; exclude it")
        ids = self._object_id(old, old_text), self._object_id(new, new_text)
        yield head + b"index %s..%s%s\n" % (*ids, b" %o" % after if before == after else b"")
        if old_text is None or new_text is None:
            yield b"GIT binary patch\n"
            yield from self._binary_hunk(_blob(old), _blob(new))
            yield from self._binary_hunk(_blob(new), _blob(old))
        elif old_text != new_text:
            # A tab ends a name that has spaces.
            yield b"--- %s\n+++ %s\n" % tuple(side + b"\t" * (b" " in side) for side in sides)
            yield from hunks(old_text, new_text)

    def _text(self, entry: Entry | None) -> bytes | None:
        if entry is None or entry.blob is None:
            return entry.target if entry else b""
        if entry.blob.size > MAX_TEXT_BYTES or not is_text(blobs.read(self._reader, entry.blob, 0, 8000)):
            return None
        return data if is_text(data := blobs.read(self._reader, entry.blob)) else None

    def _object_id(self, entry: Entry | None, text: bytes | None) -> bytes:
        if entry is None:
            return b"0" * 40
        size = _blob(entry).size if text is None else len(text)
        digest = hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)
        for piece in blobs.stream(self._reader, _blob(entry)) if text is None else [text]:
            digest.update(piece)
        return digest.hexdigest().encode()

    def _binary_hunk(self, old: Blob, new: Blob) -> Iterator[bytes]:
        """A delta that copies the whole chunks which stayed in place, if any did."""
        before, after = (dict(blobs.chunk_digests(self._reader, blob)) for blob in (old, new))
        whole_chunks = range(min(old.size, new.size) // CHUNK_BYTES)
        kept = {number for number in whole_chunks if before.get(number) == after.get(number)}
        if not kept:
            yield b"literal %d\n" % new.size
            yield from _packed(blobs.stream(self._reader, new))
            return

        def delta() -> Iterator[bytes]:
            yield _varint(old.size) + _varint(new.size)
            for start in range(0, new.size, CHUNK_BYTES):
                if start // CHUNK_BYTES in kept:
                    yield b"\xff" + start.to_bytes(4, "little") + CHUNK_BYTES.to_bytes(3, "little")
                else:
                    pieces = split(blobs.read(self._reader, new, start, CHUNK_BYTES), _MOST_INSERTED)
                    yield b"".join(bytes([len(piece)]) + piece for piece in pieces)

        yield b"delta %d\n" % sum(map(len, delta()))
        yield from _packed(delta())


def _blob(entry: Entry | None) -> Blob:
    return (entry and entry.blob) or Blob()


def _git_mode(path: bytes, entry: Entry | None) -> int:
    """0 for what git does not hold."""
    if entry and entry.blob:
        return 0o100755 if entry.mode & stat.S_IXUSR else 0o100644
    return stat.S_IFLNK if entry and entry.target and not _GIT_MODULES.search(path) else 0


def _quoted(name: bytes) -> bytes:
    # Git cannot tell two names apart unless they are quoted, if a folder's name ends in a space.
    if name.decode(errors="surrogateescape").isprintable() and not re.search(rb'["\\]| /', name):
        return name
    return b'"%s"' % re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%03o" % found[0][0], name)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _packed(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Deflated, as lines of base 85 that each start with their length."""

    def lines(data: bytes) -> bytes:
        return b"".join(
            b"%c%s\n" % (_LENGTH_LETTERS[len(line)], base64.b85encode(line, pad=True))
            for line in split(data, _LINE_BYTES)
        )

    deflater, waiting = zlib.compressobj(1), b""
    for piece in pieces:
        waiting += deflater.compress(piece)
        whole = len(waiting) - len(waiting) % _LINE_BYTES
        yield lines(waiting[:whole])
        waiting = waiting[whole:]
    yield lines(waiting + deflater.flush()) + b"\n"
