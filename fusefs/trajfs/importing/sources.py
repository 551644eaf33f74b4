"""Tell what a path holds, and import it."""

import errno
import io
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from trajcache.errors import Forbidden, InvalidInput, LimitExceeded, NotFound, Refused, TrajCacheError
from trajfs.importing import image_files
from trajfs.importing.folder import identities, read_folder
from trajfs.importing.image import read_image
from trajfs.importing.job import DEFAULT_LIMITS, ImportLimits, Job, Progress
from trajfs.importing.stat_cache import signature
from trajfs.importing.streams import Slice, buffered, decompressed, reporting_damage
from trajfs.importing.unpack import Unpacker
from trajfs.state import RootKind, State
from trajfs.store import Batch

_REFUSALS: dict[int | None, type[TrajCacheError]] = {
    errno.ENOENT: NotFound,
    errno.EACCES: Forbidden,
    errno.EPERM: Forbidden,
    errno.ENOSPC: LimitExceeded,
}


def import_path(
    batch: Batch,
    source: Path,
    *,
    rootfs: bool,
    ignore_times: bool = False,
    cache: Path | None = None,
    exclude: Sequence[Path] = (),
    limits: ImportLimits = DEFAULT_LIMITS,
    progress: Progress | None = None,
    label: str | None = None,
    plain_files: bool = False,
) -> State:
    """A folder or a tar as a workspace, or with `rootfs` as an image. A container image is always an image.

    With `plain_files`, no container image is looked for.
    `cache` is a folder in which to remember what was read. The store and `cache` are always excluded.
    `progress(entries, bytes)` may raise to cancel. Errors call the source `label`, or else by its path.
    """

    def job(kind: RootKind) -> Job:
        return Job(batch, kind, ignore_times, limits, progress)

    plain = job("image" if rootfs else "workspace")
    with naming_errors(label or str(source)), ExitStack() as cleanup:
        # Opening one of LMDB's files in its own process would drop the store's locks.
        excluded = identities([batch.store.folder, *exclude])
        status = source.stat()
        if (status.st_dev, status.st_ino) in excluded:
            raise Refused("it is part of the store")
        if stat.S_ISDIR(status.st_mode):
            if not plain_files and (image := image_files.in_folder(source, excluded)):
                return read_image(job("image"), image)
            return plain.finish(read_folder(plain, source, cache, excluded))
        if not stat.S_ISREG(status.st_mode):
            raise InvalidInput("it is neither a folder nor a regular file")
        file = cleanup.enter_context(buffered(io.FileIO(source)))
        fd = file.fileno()
        with reporting_damage():
            looking = Job(batch, "image", limits=limits, progress=progress and (lambda *_: progress(0, 0)))
            if not plain_files and (image := image_files.in_archive(file, looking, cleanup)):
                return read_image(job("image"), image)
            unpacker = Unpacker(plain)
            unpacker.add(decompressed(buffered(Slice(fd, 0, status.st_size))))
        if signature(os.fstat(fd)) != signature(status):
            raise Refused("it changed while it was read; import it again when it is complete")
        return plain.finish(unpacker.finish())


@contextmanager
def naming_errors(source: str) -> Iterator[None]:
    start = f"cannot import {source if source.isprintable() else repr(source)}"
    try:
        yield
    except (InvalidInput, LimitExceeded, Forbidden, Refused) as error:
        raise type(error)(f"{start}: {error}") from error
    except OSError as error:
        raise _REFUSALS.get(error.errno, InvalidInput)(f"{start}: {error.strerror}") from error
