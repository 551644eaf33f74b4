"""What the tar reader and the tar writer agree on.

`tarfile` cannot do their job: it takes a damaged header for the end of the archive, reads times as floats,
keeps every member in memory and cannot write a sparse file. It also spends several times as long on each member.
"""

import stat
import struct
import zlib

BLOCK = 512
# name, mode, uid, gid, size, mtime, checksum, type, link, magic, (user and group names), major, minor, prefix
HEADER = struct.Struct("100s8s8s8s12s12s8sc100s8s64x8s8s155s12x")
USTAR = b"ustar\x0000"
HARD_LINK = b"1"
PAX = b"x"
TYPE_FLAGS = {
    stat.S_IFREG: b"0",
    stat.S_IFLNK: b"2",
    stat.S_IFCHR: b"3",
    stat.S_IFBLK: b"4",
    stat.S_IFDIR: b"5",
    stat.S_IFIFO: b"6",
}
XATTR = b"SCHILY.xattr."
# The pax comment on the top folder of an export. An import then keeps owners and that folder as they are.
EXPORT_COMMENT = b"exported by trajcache"


def checksum(header: bytes) -> int:
    """The sum of a header's bytes, with its own field counted as spaces."""
    # Adler-32's low half is one more than a byte sum, and 256 bytes cannot overflow it.
    halves = (zlib.adler32(header[:256]) & 0xFFFF) + (zlib.adler32(header[256:]) & 0xFFFF) - 2
    return halves - sum(header[148:156]) + 8 * 32


def padding(size: int) -> int:
    return -size % BLOCK
