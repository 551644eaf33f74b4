"""A folder as a tar stream, for a daemon that cannot see this machine's files."""

import os
import stat
import sys
import tarfile
from collections.abc import Iterator

from trajcache.client.host_files import chunks, naming_errors, walk
from trajcache.client.options import decoded
from trajcache.errors import Refused

_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
    stat.S_IFCHR: tarfile.CHRTYPE,
    stat.S_IFBLK: tarfile.BLKTYPE,
}


def folder_tar(top: bytes, rootfs: bool) -> Iterator[bytes]:
    """Keeps nanoseconds, hard links and, on Linux, extended attributes. A tar cannot hold sockets."""
    first_links: dict[tuple[int, int], str] = {}
    for path, relative, status in walk(os.path.realpath(top)):
        if stat.S_ISSOCK(status.st_mode):
            continue
        if not relative and not stat.S_ISDIR(status.st_mode):
            relative = os.path.basename(top)  # a file is the only member of its tar
        with naming_errors(path):
            header = _header(path, relative, status, rootfs)
        if status.st_nlink > 1 and not header.isdir():
            first = first_links.setdefault((status.st_dev, status.st_ino), header.name)
            if first != header.name:
                header.type, header.linkname, header.size = tarfile.LNKTYPE, first, 0
        yield header.tobuf(tarfile.PAX_FORMAT, "utf-8")
        if header.size:
            sent = 0
            for chunk in chunks(path):
                sent += len(chunk)
                yield chunk
            if sent != header.size:
                raise Refused(f"{os.fsdecode(path)} changed while it was being read")
            yield bytes(-sent % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _header(path: bytes, relative: bytes, status: os.stat_result, rootfs: bool) -> tarfile.TarInfo:
    header = tarfile.TarInfo("./" + decoded(relative))
    header.type, header.mode = _TYPES[stat.S_IFMT(status.st_mode)], stat.S_IMODE(status.st_mode)
    header.uid = 0 if not rootfs and status.st_uid == os.geteuid() else status.st_uid
    header.gid = 0 if not rootfs and status.st_gid == os.getegid() else status.st_gid
    header.devmajor, header.devminor = os.major(status.st_rdev), os.minor(status.st_rdev)
    header.size = status.st_size if header.isreg() else 0
    if header.issym():
        header.linkname = decoded(os.readlink(path))
    seconds, nanoseconds = divmod(abs(status.st_mtime_ns), 10**9)
    records = {"mtime": f"{'-' * (status.st_mtime_ns < 0)}{seconds}.{nanoseconds:09}"}
    for name in os.listxattr(path, follow_symlinks=False) if sys.platform == "linux" else ():
        # GNU tar's escaping, as "=" ends a key.
        key = "SCHILY.xattr." + decoded(os.fsencode(name)).replace("%", "%25").replace("=", "%3D")
        records[key] = decoded(os.getxattr(path, name, follow_symlinks=False))
    header.pax_headers = records
    return header
