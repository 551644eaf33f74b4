"""Files in and out: import, put, get, diff and export."""

import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import grpc

from trajcache import wire
from trajcache.bundle.left_out import LeftOut
from trajcache.errors import InvalidInput, LimitExceeded, NotFound
from trajcache.names import StateId
from trajcache.v1 import trajcache_pb2 as pb
from trajcached.cache.comparison import shown_path
from trajcached.cache.outputs import stream_output
from trajcached.execution.uploads import Upload
from trajcached.operations.imports import ImportOrder
from trajcached.rpc.bridge import Emit
from trajcached.rpc.messages import CallGroup, host_path, in_batches, taken_result, to_the_last
from trajcached.tables.jobs import Membership
from trajfs import blobs, diff, exporting, trees
from trajfs.git_patch import Patch
from trajfs.objects import Entry
from trajfs.pieces import grouped, split
from trajfs.state import State

_PROGRESS_SECONDS = 0.1
_EMPTY_TAR = bytes(1024)
_HISTORY_FORMATS = {
    pb.EXPORT_FORMAT_BUNDLE: "bundle",
    pb.EXPORT_FORMAT_EPISODE: "episode",
    pb.EXPORT_FORMAT_ATIF: "atif",
    pb.EXPORT_FORMAT_CHAT: "chat",
}


class FileCalls(CallGroup):
    def Import(
        self, requests: Iterator[pb.ImportRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.ImportResponse]:
        first = next(requests, None) or pb.ImportRequest()
        with ExitStack() as cleanup:
            source: Path | StateId | str
            label = None
            match first.WhichOneof("source"):
                case "host_path":
                    source = host_path(first.host_path, context)
                case "reference":
                    source = first.reference
                case "target":
                    source = self.parts.targets.resolve(first.target).state
                case _:
                    file = cleanup.enter_context(tempfile.NamedTemporaryFile(dir=self.parts.scratch))
                    for request in to_the_last(first, requests):
                        self._spool(file, request.data)
                    file.write(b"" if file.tell() else _EMPTY_TAR)
                    file.flush()
                    source, label = Path(file.name), "the upload"
            regions = {region.path: region.policy for region in first.entropy}
            order = ImportOrder(
                source, first.rootfs, first.ignore_times, regions, first.tag, label, first.plain_files
            )
            job = self.caller(context).follow(lambda emit: self.parts.imports.run(order, _now_and_then(emit)))
            yield from job
        state_id, pinned = job.result
        listing = self.parts.graph.state(state_id).tree.root.listing
        assert listing is not None
        yield pb.ImportResponse(
            entries=listing.entries,
            size=listing.size,
            state=state_id,
            content=state_id.content,
            pinned_reference=pinned,
        )

    def PutFiles(
        self, requests: Iterator[pb.PutFilesRequest], context: grpc.ServicerContext
    ) -> pb.PutFilesResponse:
        first = next(requests, None) or pb.PutFilesRequest()
        target, owner = self.parts.targets.locate(first.target), wire.owner_of(first.owner)
        # Everything is received first, so that a slow or vanishing client never holds a branch half-written.
        with tempfile.SpooledTemporaryFile(wire.PIECE_BYTES, dir=str(self.parts.scratch)) as spool:
            headers: list[tuple[pb.FileInfo, int]] = []
            for request in to_the_last(first, requests):
                for piece in request.pieces:
                    if piece.HasField("file"):
                        header = pb.FileInfo()
                        header.CopyFrom(piece.file)  # a copy, so that the request's data can be freed
                        headers.append((header, spool.tell()))
                    elif not headers:
                        raise InvalidInput("the first piece has no `file`")
                    self._spool(spool, piece.data)
            ends = [*(start for _, start in headers[1:]), spool.tell()]
            uploads = (
                _upload(header, _slice(spool, start, end))
                for (header, start), end in zip(headers, ends, strict=False)
            )
            taken = self.caller(context).wait(lambda: self.parts.rollouts.put(target, uploads, owner))
        return pb.PutFilesResponse(result=taken_result(taken))

    def GetFiles(
        self, request: pb.GetFilesRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.GetFilesResponse]:
        with self._readable(request.target, context, contents=not request.list_only) as state:
            path = state.locate(request.path) if request.path else state.shown
            _, entry = trees.resolve(self.parts.store, state.tree.root, path)
            if entry is None:
                raise NotFound(f"{trees.show(request.path)} is not in {request.target}")
            depth = request.depth if request.HasField("depth") else None
            for pieces in in_batches(self._pieces(b"", entry, depth, request.list_only)):
                yield pb.GetFilesResponse(pieces=pieces)

    def Diff(self, request: pb.DiffRequest, context: grpc.ServicerContext) -> Iterator[pb.DiffResponse]:
        with (
            self._readable(request.old_target, context, contents=False) as old,
            self._readable(request.new_target, context, contents=False) as new,
        ):
            changes = (
                pb.FileChange(
                    path=shown_path(new if change.new else old, change.path),
                    old=_file_info(b"", change.old) if change.old else None,
                    new=_file_info(b"", change.new) if change.new else None,
                    times_only=not change.in_content,
                )
                for change in diff.changes(self.parts.store, old.tree.root, new.tree.root)
                if change.in_content or (request.times and change.in_mtime)
            )
            for batch in in_batches(changes):
                yield pb.DiffResponse(changes=batch)

    def Patch(self, request: pb.PatchRequest, context: grpc.ServicerContext) -> Iterator[pb.PatchResponse]:
        with (
            self._readable(request.old_target, context) as old,
            self._readable(request.new_target, context) as new,
        ):
            patch = Patch(
                self.parts.store,
                old,
                new,
                request.folder,
                exclude=request.exclude,
                binary=not request.text_only,
            )
            yield from (pb.PatchResponse(data=piece) for piece in _even_pieces(patch))
            yield pb.PatchResponse(notes=patch.notes())

    def Export(self, request: pb.ExportRequest, context: grpc.ServicerContext) -> Iterator[pb.ExportResponse]:
        store, chosen, left_out = self.parts.store, Membership(request.job, request.task), LeftOut()
        if chosen and (request.target or request.format not in _HISTORY_FORMATS):
            raise InvalidInput(
                "a job or a task takes the place of a target, in bundle, episode, atif or chat"
            )
        if request.patches and request.format != pb.EXPORT_FORMAT_BUNDLE:
            raise InvalidInput("only a bundle holds patches; `trajctl diff -p` prints one")
        with ExitStack() as cleanup:
            match request.format:
                case pb.EXPORT_FORMAT_UNSPECIFIED | pb.EXPORT_FORMAT_TAR | pb.EXPORT_FORMAT_OCI:
                    write = exporting.oci if request.format == pb.EXPORT_FORMAT_OCI else exporting.tar
                    pieces = write(store, cleanup.enter_context(self._readable(request.target, context)))
                case pb.EXPORT_FORMAT_STDOUT | pb.EXPORT_FORMAT_STDERR:
                    execution = self.parts.index.executions.get(request.target.encode()[:64] or b"?")
                    if execution is None:
                        raise NotFound(f"no execution has the id {request.target[:64]!r}")
                    cleanup.enter_context(self.parts.graph.reading.holding(execution))
                    is_stdout = request.format == pb.EXPORT_FORMAT_STDOUT
                    pieces = stream_output(store, execution.stdout if is_stdout else execution.stderr)
                case number if number in _HISTORY_FORMATS:
                    pieces = self.parts.exporter.export(
                        chosen or request.target,
                        _HISTORY_FORMATS[number],
                        request.rights,
                        context.is_active,
                        tree=request.tree,
                        reconstruct_views=request.reconstruct_views,
                        patches=request.patches,
                        left_out=left_out,
                    )
                case _:
                    raise InvalidInput(f"{request.format} is not an export format")
            yield from (pb.ExportResponse(data=piece) for piece in _even_pieces(pieces))
        if notes := left_out.notes():
            yield pb.ExportResponse(notes=notes)

    @contextmanager
    def _readable(
        self, text: str, context: grpc.ServicerContext, *, contents: bool = True
    ) -> Iterator[State]:
        parts = self.parts
        state_id = parts.rollouts.files_now(parts.targets.locate(text))
        with parts.graph.holding(state_id):
            record = parts.graph.record(state_id)
            if contents and record.evicted:
                self.caller(context).wait(lambda: parts.engine.make_present(state_id))
            yield record.state

    def _pieces(
        self, path: bytes, entry: Entry, depth: int | None, list_only: bool
    ) -> Iterator[pb.FilePiece]:
        store, stack = self.parts.store, [(path, entry, 0)]
        while stack:
            path, entry, level = stack.pop()
            data = blobs.stream(store, entry.blob) if entry.blob and not list_only else iter(())
            yield pb.FilePiece(file=_file_info(path, entry), data=next(data, b""))
            yield from (pb.FilePiece(data=piece) for piece in data)
            if entry.listing and level != depth:
                inside = sorted(trees.entries(store, entry.listing), reverse=True)
                stack += [(trees.join(path, name), child, level + 1) for name, child in inside]

    def _spool(self, file: IO[bytes], data: bytes) -> None:
        if file.tell() + len(data) > (most := self.parts.config.limits.written_bytes):
            raise LimitExceeded(f"the upload is larger than limits.written_bytes, which is {most}")
        file.write(data)


def _even_pieces(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes in pieces that fit a response, with short ones joined."""
    for group in grouped(pieces, len, wire.PIECE_BYTES // 16):
        yield from split(b"".join(group), 2 * wire.PIECE_BYTES)


def _now_and_then(emit: Emit) -> Callable[[int, int], None]:
    due = time.monotonic() + _PROGRESS_SECONDS

    def report(entries: int, size: int) -> None:
        nonlocal due
        if time.monotonic() > due:
            due = time.monotonic() + _PROGRESS_SECONDS
            emit(pb.ImportResponse(entries=entries, size=size))

    return report


def _slice(file: IO[bytes], start: int, end: int) -> Iterator[bytes]:
    file.seek(start)
    for at in range(start, end, wire.PIECE_BYTES):
        yield file.read(min(wire.PIECE_BYTES, end - at))


def _upload(header: pb.FileInfo, pieces: Iterable[bytes]) -> Upload:
    uid, gid, mtime_ns = (
        getattr(header, field) if header.HasField(field) else None for field in ("uid", "gid", "mtime_ns")
    )
    return Upload(header.path, header.mode, uid, gid, mtime_ns, header.symlink_target, pieces)


def _file_info(path: bytes, entry: Entry) -> pb.FileInfo:
    return pb.FileInfo(
        path=path,
        mode=entry.mode,
        uid=entry.uid,
        gid=entry.gid,
        mtime_ns=max(-(2**63), min(entry.mtime_ns, 2**63 - 1)),
        size=entry.blob.size if entry.blob else len(entry.target),
        symlink_target=entry.target,
    )
