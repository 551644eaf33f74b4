"""The plain-folder backend. It isolates nothing: commands run on the host as the caller."""

import os
import shutil
import signal
import stat
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from trajfs.backends.protocol import Box, File, Limit, Ran
from trajfs.importing.xattrs import read_xattrs
from trajfs.trees import join

_PIECE_BYTES = 64 << 10
_ZEROS = bytes(_PIECE_BYTES)
_ENV = {b"PATH": b"/usr/local/bin:/usr/bin:/bin", b"LC_ALL": b"C.UTF-8", b"TZ": b"UTC"}


class FolderBox:
    """Any folder of this machine, a mount included."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def list(self) -> Iterator[File]:
        waiting = [b""]
        while waiting:
            parent = waiting.pop()
            for name in os.listdir(self._real(parent)):
                path = join(parent, name)
                real = self._real(path)
                status = os.lstat(real)
                if stat.S_ISDIR(status.st_mode):
                    waiting.append(path)
                yield File(
                    path,
                    status.st_mode,
                    status.st_size,
                    status.st_mtime_ns,
                    0 if status.st_uid == os.geteuid() else status.st_uid,
                    0 if status.st_gid == os.getegid() else status.st_gid,
                    os.readlink(real) if stat.S_ISLNK(status.st_mode) else b"",
                    b"%d:%d" % (status.st_dev, status.st_ino) if status.st_nlink > 1 else b"",
                    status.st_rdev,
                    read_xattrs(real),
                )

    def read(self, path: bytes) -> Iterator[bytes]:
        with open(os.open(self._real(path), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", 0) as file:
            while piece := file.read(_PIECE_BYTES):
                yield piece

    def write(self, file: File, data: Iterable[bytes]) -> None:
        real = self._real(file.path)
        if file.link:
            os.link(self._real(file.link), real, follow_symlinks=False)
            return
        if stat.S_ISDIR(file.mode):
            with suppress(FileExistsError):
                os.mkdir(real)
            os.chmod(real, 0o700)
        elif stat.S_ISLNK(file.mode):
            os.symlink(file.target, real)
        elif stat.S_ISREG(file.mode):
            with open(os.open(real, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as output:
                for piece in data:
                    if piece == _ZEROS:
                        output.seek(len(piece), os.SEEK_CUR)
                    else:
                        output.write(piece)
                output.truncate()
        else:
            os.mknod(real, file.mode, file.device)
        # In this order: a new owner clears capabilities and setuid, and a read-only file takes no xattrs.
        os.lchown(real, file.uid or os.geteuid(), file.gid or os.getegid())
        for name, _ in read_xattrs(real):
            os.removexattr(real, name, follow_symlinks=False)
        for name, value in file.xattrs:
            os.setxattr(real, name, value, follow_symlinks=False)
        if not stat.S_ISLNK(file.mode):
            os.chmod(real, stat.S_IMODE(file.mode))
        os.utime(real, ns=(file.mtime_ns, file.mtime_ns), follow_symlinks=False)

    def remove(self, file: File) -> None:
        (os.rmdir if stat.S_ISDIR(file.mode) else os.unlink)(self._real(file.path))

    def run(
        self, argv: Sequence[bytes], env: Mapping[bytes, bytes], stdin: bytes, timeout: float | None
    ) -> Ran:
        # Files, not pipes, so that a process left behind cannot hold the step open.
        with (
            tempfile.TemporaryFile() as given,
            tempfile.TemporaryFile() as out,
            tempfile.TemporaryFile() as err,
        ):
            given.write(stdin)
            given.seek(0)
            try:
                process = subprocess.Popen(
                    argv,
                    stdin=given,
                    stdout=out,
                    stderr=err,
                    cwd=self.folder,
                    env={**_ENV, **env},
                    umask=0o022,
                    start_new_session=True,
                )
            except OSError as error:
                code = 127 if isinstance(error, FileNotFoundError) else 126
                return Ran(code, stderr=argv[0] + f": {error.strerror}\n".encode())
            timed_out = killed = False
            try:
                process.wait(timeout)
            except subprocess.TimeoutExpired:
                timed_out = True
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                    killed = True
                code = process.wait()
            out.seek(0)
            err.seek(0)
            return Ran(code if code >= 0 else 128 - code, out.read(), err.read(), timed_out, killed)

    def destroy(self) -> None:
        for parent, folders, _ in os.walk(self.folder):
            for name in folders:
                if not os.path.islink(path := os.path.join(parent, name)):
                    os.chmod(path, 0o700)
        shutil.rmtree(self.folder)

    def _real(self, path: bytes) -> bytes:
        return bytes(self.folder) + b"/" + path


class _PrivateBox(FolderBox):
    """Inside a private folder, so that no other user can reach a setuid file even if a command opens the box."""

    def __init__(self, parent: Path | None) -> None:
        super().__init__(Path(tempfile.mkdtemp(prefix="trajcache-box-", dir=parent), "box"))
        self.folder.mkdir()

    def destroy(self) -> None:
        FolderBox(self.folder.parent).destroy()


class FolderBackend:
    """Each box is a new folder under `parent`, which is the temporary folder by default."""

    runtime = "folder"
    offline = False

    def __init__(self, parent: Path | None = None) -> None:
        self._parent = parent

    def create(self) -> Box:
        return _PrivateBox(self._parent)

    @cached_property
    def limits(self) -> frozenset[Limit]:
        """These depend on the caller's privileges and on the filesystem, so they are tried."""
        trials = {
            Limit.OWNERS: File(b"owner", stat.S_IFREG | 0o644, uid=1234, gid=1234),
            Limit.DEVICES: File(b"device", stat.S_IFCHR | 0o644, device=os.makedev(1, 3)),
            Limit.XATTRS: File(b"xattr", stat.S_IFREG | 0o644, xattrs=((b"user.trial", b"1"),)),
        }
        box, refused = self.create(), set()
        try:
            for limit, file in trials.items():
                try:
                    box.write(file, ())
                except OSError:
                    refused.add(limit)
        finally:
            box.destroy()
        return frozenset(refused)
