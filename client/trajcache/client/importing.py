"""Getting folders, archives and images into the store."""

import os
from collections.abc import Callable, Iterator, Mapping

from trajcache.client.host_files import chunks
from trajcache.client.options import Word, encoded, host_path
from trajcache.client.results import Imported, state_and_content
from trajcache.connection import Connection
from trajcache.errors import InvalidInput
from trajcache.v1 import trajcache_pb2 as pb
from trajcache.wire import PIECE_BYTES

# Called with the entries and the bytes stored so far.
OnProgress = Callable[[int, int], object]


def import_request(
    entropy: Mapping[str, str] | None, tag: str | None = None, rootfs: bool = False, times: str = "keep"
) -> pb.ImportRequest:
    if times not in ("keep", "ignore"):
        raise InvalidInput(f"times: {times!r} is not one of keep, ignore")
    regions = [pb.EntropyRegion(path=encoded(path), policy=how) for path, how in (entropy or {}).items()]
    return pb.ImportRequest(rootfs=rootfs, ignore_times=times == "ignore", entropy=regions, tag=tag or "")


def run_import(
    connection: Connection,
    request: pb.ImportRequest,
    on_progress: OnProgress | None,
    path: Word | None = None,
) -> Imported:
    """Import `path`, or else the source that the request names. A file is an archive, unless `plain_files` is set."""
    upload = None
    if path is not None:
        try:
            os.stat(path)
        except OSError as error:
            name = os.fsdecode(path)
            hint = "; an image is docker://NAME, and other URLs are not fetched" if ":" in name else ""
            raise InvalidInput(f"{name}: {error.strerror}{hint}") from None
        source = host_path(path)
        # A pipe, or a name such as /dev/stdin, means something to this process alone.
        real = os.path.realpath(source)
        if connection.is_local and (
            os.path.isdir(real) or (os.path.isfile(real) and not request.plain_files)
        ):
            request.host_path = real
        else:
            upload = source

    def requests() -> Iterator[pb.ImportRequest]:
        yield request
        if upload is not None:
            yield from (pb.ImportRequest(data=data) for data in _archive(upload, request))
        if request.WhichOneof("source") is None:
            yield pb.ImportRequest(last=True)

    for response in connection.upload("Import", requests(), pb.ImportResponse):
        if on_progress:
            on_progress(response.entries, response.size)
    return Imported(*state_and_content(response), response.pinned_reference)


def _archive(path: bytes, request: pb.ImportRequest) -> Iterator[bytes]:
    from trajcache.client.folder_tar import folder_tar

    pending = bytearray()
    for data in (
        folder_tar(path, request.rootfs) if request.plain_files or os.path.isdir(path) else chunks(path)
    ):
        pending += data
        if len(pending) >= PIECE_BYTES:
            yield bytes(pending)
            pending.clear()
    yield bytes(pending)
