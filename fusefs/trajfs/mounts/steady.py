"""Read a plain file that a program may be writing."""

import fcntl
import os
import signal

from msgspec.structs import replace

from trajcache.errors import Refused
from trajfs import blobs
from trajfs.mounts import kernel
from trajfs.mounts.changes import Intake, Processes, SideBatch
from trajfs.mounts.upper_watch import Inode, through, version_of
from trajfs.objects import Blob, Entry
from trajfs.store import Batch
from trajfs.trees import show

_MOST_READS, _MOST_BYTES_READ_AGAIN = 8, 32 << 20
_SECOND_NS = 10**9


def is_older(status: os.stat_result, clock_ns: int) -> bool:
    """Whether a change after this reading of the file clock gets another ctime. Some disks keep whole seconds."""
    return status.st_ctime_ns + (0 if status.st_ctime_ns % _SECOND_NS else _SECOND_NS) < clock_ns


def may_have_writer(located: int, processes: Processes) -> bool:
    """The kernel refuses a lease on a file that is open for writing. A running program could stumble over one."""
    if processes != "frozen":
        return processes == "running"
    with open(through(located), "rb", buffering=0) as file:
        try:
            # The default signal for a broken lease would end this process.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except OSError:
            return True
    return False


def with_content(
    intake: Intake,
    inode: Inode,
    status: os.stat_result,
    entry: Entry,
    path: bytes,
    *,
    has_writer: bool,
    is_old: bool,
    must_be_whole: bool,
) -> tuple[Entry, bool]:
    """The entry with its bytes, and whether any later change is sure to alter the times in `status`."""
    if intake.skims:
        return entry, False
    batch, version = intake.batch_for(path), version_of(status)
    blob, lasting = intake.recall(version), True
    if blob is None:
        fd = inode.fd if inode.is_open else os.open(through(inode.fd), os.O_RDONLY)
        try:
            lasting = is_old and (not has_writer or kernel.watch_mapped_writes(fd))
            if intake.processes == "running":
                status, blob, is_whole = _read_at_one_moment(batch, fd)
                if not is_whole and must_be_whole:
                    raise Refused(
                        f"{show(path)} keeps changing while it is read; pause what writes to it and try again"
                    )
                lasting = lasting and is_whole and version_of(status) == version
                entry = replace(entry, mtime_ns=status.st_mtime_ns, ctime_ns=status.st_ctime_ns)
            else:
                blob = blobs.write_file(batch, fd, status.st_size)
        finally:
            if not inode.is_open:
                os.close(fd)
    if lasting:
        intake.learn(version, blob, path)
    return replace(entry, blob=blob), lasting


def _read_at_one_moment(batch: Batch, fd: int) -> tuple[os.stat_result, Blob, bool]:
    """Also says whether that succeeded. If not, the bytes are what `cp` would have got."""
    unstored = SideBatch(batch, keeps=False)
    earlier: tuple[os.stat_result, Blob] | None = None
    for _ in range(max(2, min(_MOST_READS, _MOST_BYTES_READ_AGAIN // (os.fstat(fd).st_size + 1)))):
        status = os.fstat(fd)
        blob = blobs.write_file(batch, fd, status.st_size)
        after = os.fstat(fd)
        if version_of(after) == version_of(status):
            # Times miss writes through a mapping.
            if blob == blobs.write_file(unstored, fd, blob.size):
                return status, blob, True
        elif (
            # A log never rests, but it only grows.
            earlier
            and earlier[1].size < blob.size < after.st_size
            and earlier[1] == blobs.write_file(unstored, fd, earlier[1].size)
        ):
            return *earlier, True
        earlier = status, blob
    return status, blob, False
