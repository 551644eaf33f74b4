"""The calls of `Client` that move files in and out of states."""

import os
import stat
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import IO, Literal

from trajcache.client import results
from trajcache.client.forking import label_text
from trajcache.client.host_files import pieces_of, replacing, write_pieces
from trajcache.client.importing import OnProgress, import_request, run_import
from trajcache.client.options import Target, Word, decoded, encoded, named_path, target_text
from trajcache.client.results import Change, FileInfo, Imported, Result
from trajcache.connection import Connection
from trajcache.errors import InvalidInput
from trajcache.history import Owner
from trajcache.names import StateId
from trajcache.recipe import Times
from trajcache.v1 import trajcache_pb2 as pb
from trajcache.wire import PIECE_BYTES, owner_number

ExportFormat = Literal["tar", "oci", "bundle", "episode", "atif", "chat", "stdout", "stderr"]


class FileCalls:
    connection: Connection

    def import_path(
        self,
        path: Word,
        *,
        rootfs: bool = False,
        tag: str | None = None,
        entropy: Mapping[str, str] | None = None,
        times: Times = "keep",
        on_progress: OnProgress | None = None,
    ) -> StateId:
        """Store a folder, a tar, an OCI layout or a docker-archive. `entropy` maps paths to policies."""
        request = import_request(entropy, tag, rootfs, times)
        return run_import(self.connection, request, on_progress, path).state

    def import_image(
        self,
        reference: str,
        *,
        tag: str | None = None,
        entropy: Mapping[str, str] | None = None,
        on_progress: OnProgress | None = None,
    ) -> Imported:
        """Pull an image, such as "debian:12". The result is a target, and has the reference pinned by digest."""
        request = import_request(entropy, tag)
        request.reference = "docker://" + reference.removeprefix("docker://")
        return run_import(self.connection, request, on_progress)

    def empty(self, *, tag: str | None = None) -> StateId:
        """A workspace with no files."""
        return run_import(self.connection, import_request(None, tag), None).state

    def declare_entropy(
        self, target: Target, entropy: Mapping[str, str], *, tag: str | None = None
    ) -> StateId:
        """The same state with more entropy regions."""
        request = import_request(entropy, tag)
        request.target = target_text(target)
        return run_import(self.connection, request, None).state

    def put(self, target: Target, source: Word, destination: Word, *, owner: Owner | None = None) -> Result:
        """Copy a file or folder of this machine to exactly that path, as one step."""
        return self._put(target, lambda: pieces_of(os.fsencode(source), encoded(destination)), owner)

    def write_files(
        self,
        target: Target,
        files: Mapping[str, str | bytes] | Mapping[bytes, bytes],
        *,
        mode: int = 0,
        owner: Owner | None = None,
    ) -> Result:
        """Write all the files or none, as one step. With no `mode`, a file keeps its own or gets 0o644."""

        def pieces() -> Iterator[pb.FilePiece]:
            for path, contents in files.items():
                yield pb.FilePiece(file=pb.FileInfo(path=encoded(path), mode=mode))
                data = encoded(contents)
                for start in range(0, len(data), PIECE_BYTES):
                    yield pb.FilePiece(data=data[start : start + PIECE_BYTES])

        return self._put(target, pieces, owner)

    def write_file(
        self, target: Target, path: Word, contents: str | bytes, *, mode: int = 0, owner: Owner | None = None
    ) -> Result:
        return self.write_files(target, {decoded(path): contents}, mode=mode, owner=owner)

    def get(self, target: Target, source: Word, destination: Word) -> list[bytes]:
        """Copy a file or folder to exactly that path on this machine. Returns the special files left out."""
        return write_pieces(self._pieces(target, source, None, False), named_path(destination))

    def read_chunks(self, target: Target, path: Word) -> Iterator[bytes]:
        """A file's contents, piece by piece."""
        for piece in self._pieces(target, path, 0, False):
            if piece.HasField("file") and not stat.S_ISREG(piece.file.mode):
                what = "is a folder" if stat.S_ISDIR(piece.file.mode) else "is not a regular file"
                raise InvalidInput(f"{os.fsdecode(path)} {what}")
            yield piece.data

    def read_file(self, target: Target, path: Word) -> bytes:
        return b"".join(self.read_chunks(target, path))

    def stat(self, target: Target, path: Word) -> FileInfo:
        """What a path leads to, with symlinks followed."""
        (piece,) = self._pieces(target, path, 0, True)
        piece.file.path = encoded(path)
        return results.file_of(piece.file)

    def ls(self, target: Target, path: Word = "", *, recursive: bool = False) -> list[FileInfo]:
        """A folder's entries, with paths relative to it; or the one entry of a file."""
        top, *entries = self._pieces(target, path, None if recursive else 1, True)
        top.file.path = encoded(path)
        return [results.file_of(piece.file) for piece in (entries if stat.S_ISDIR(top.file.mode) else [top])]

    def diff(self, old: Target, new: Target, *, times: bool = False) -> list[Change]:
        """With `times`, also the paths that differ only in their mtime."""
        request = pb.DiffRequest(old_target=target_text(old), new_target=target_text(new), times=times)
        responses = self.connection.stream("Diff", request, pb.DiffResponse)
        return [results.change_of(change) for response in responses for change in response.changes]

    def patch_chunks(
        self,
        old: Target,
        new: Target,
        folder: Word = "",
        *,
        exclude: Iterable[Word] = (),
        text_only: bool = False,
        on_note: Callable[[str], object] | None = None,
    ) -> Iterator[bytes]:
        """A patch for `git apply`, piece by piece. `on_note` is told what it leaves out.

        Its paths are relative to `folder`, by default the repository that holds the working directory.
        """
        request = pb.PatchRequest(
            old_target=target_text(old),
            new_target=target_text(new),
            folder=encoded(folder),
            exclude=map(encoded, [exclude] if isinstance(exclude, str | bytes) else exclude),
            text_only=text_only,
        )
        for response in self.connection.stream("Patch", request, pb.PatchResponse):
            if response.data:
                yield response.data
            if on_note:
                for note in response.notes:
                    on_note(note)

    def patch(
        self,
        old: Target,
        new: Target,
        folder: Word = "",
        *,
        exclude: Iterable[Word] = (),
        text_only: bool = False,
        on_note: Callable[[str], object] | None = None,
    ) -> bytes:
        """All of `patch_chunks`."""
        return b"".join(
            self.patch_chunks(old, new, folder, exclude=exclude, text_only=text_only, on_note=on_note)
        )

    def export(
        self,
        target: Target | None,
        file: Word | IO[bytes],
        *,
        format: ExportFormat = "tar",
        tree: bool = False,
        rights: Iterable[str] = (),
        reconstruct_views: bool = False,
        patches: bool = False,
        job: str = "",
        task: str = "",
        on_note: Callable[[str], object] = warnings.warn,
        on_progress: Callable[[int], object] | None = None,
    ) -> int:
        """Write to a path, whole or not at all, or to an open file. Returns the number of bytes.

        With no target, `job` and `task` choose the rollouts. `on_note` is told what training data leaves out.
        """
        if (name := f"EXPORT_FORMAT_{format.upper()}") not in pb.ExportFormat.keys():  # noqa: SIM118
            raise InvalidInput(f"{format!r} is not an export format")
        request = pb.ExportRequest(
            target="" if target is None else target_text(target),
            job=label_text(job),
            task=label_text(task),
            format=pb.ExportFormat.Value(name),
            tree=tree,
            rights=[rights] if isinstance(rights, str) else rights,
            reconstruct_views=reconstruct_views,
            patches=patches,
        )
        size, notes = 0, list[str]()
        with replacing(file) if isinstance(file, str | bytes | os.PathLike) else nullcontext(file) as output:
            for response in self.connection.stream("Export", request, pb.ExportResponse):
                output.write(data := response.data)
                size += len(data)
                if on_progress:
                    on_progress(size)
                notes += response.notes
        for note in notes:
            on_note(note)
        return size

    def _pieces(self, target: Target, path: Word, depth: int | None, listing: bool) -> Iterator[pb.FilePiece]:
        request = pb.GetFilesRequest(
            target=target_text(target), path=encoded(path), depth=depth, list_only=listing
        )
        for response in self.connection.stream("GetFiles", request, pb.GetFilesResponse):
            yield from response.pieces

    def _put(
        self, target: Target, pieces: Callable[[], Iterable[pb.FilePiece]], owner: Owner | None
    ) -> Result:
        text, whose = target_text(target), owner_number(owner)

        def requests() -> Iterator[pb.PutFilesRequest]:
            request, size = pb.PutFilesRequest(target=text, owner=whose), 0
            for piece in pieces():
                request.pieces.append(piece)
                size += len(piece.data) + len(piece.file.path) + 64
                if size >= PIECE_BYTES:
                    yield request
                    request, size = pb.PutFilesRequest(), 0
            request.last = True
            yield request

        (response,) = self.connection.upload("PutFiles", requests(), pb.PutFilesResponse)
        return results.result_of(response.result)
