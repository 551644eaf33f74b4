"""What this machine lacks, and how to fix it. Nothing here needs a daemon or changes a store."""

import os
import re
import resource
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct

from trajcache.errors import TrajCacheError
from trajcache.text.display import size_text
from trajcached.sandbox import Command, Sandboxes
from trajcached.sandbox.criu import Criu, try_checkpoint
from trajfs.importing.filesystems import mount_of
from trajfs.mounts.kernel import mount_overlay
from trajfs.objects import FORMAT_VERSION
from trajfs.state import WORKSPACE_FOLDERS

_OLDEST_LINUX = (5, 12)
_LOW_SPACE_BYTES = 5 << 30
_NO_SPACE_BYTES = 100 << 20
_SHARED_FILESYSTEMS = re.compile(r"nfs4?|cifs|smb3|9p|ceph|lustre|gpfs|virtiofs|fuse(\..*)?|vboxsf")
_ELSEWHERE = "choose a folder on a local disk with --store or TRAJCACHE_STORE"


class Finding(Struct, frozen=True):
    """A `warn` costs one feature or some speed. After a `fail`, TrajCache does not work."""

    check: str
    outcome: Literal["pass", "warn", "fail"]
    detail: str = ""
    fix: str = ""


class Machine:
    """`root` is where /dev, /proc and /etc are read."""

    def __init__(
        self, store: Path, root: Path = Path("/"), uid: int | None = None, criu: str = "criu"
    ) -> None:
        self._store, self._criu = store, criu
        self._root = root
        self._is_root = (os.geteuid() if uid is None else uid) == 0

    def findings(self) -> Iterator[Finding]:
        yield self.kernel()
        yield self.fuse_device()
        yield self.fuse_library()
        yield self.fusermount()
        yield self.other_users()
        yield self.overlayfs()
        yield _program("bubblewrap", "bwrap", "fail", "no step can run")
        yield self.user_namespaces()
        yield self.sandbox()
        yield self.step_network()
        yield self.checkpoints()
        yield _program("skopeo", "skopeo", "warn", "docker:// images cannot be imported")
        yield self.store_folder()
        yield self.store_filesystem()
        yield self.free_space()
        yield self.address_space()

    def kernel(self) -> Finding:
        release = self._read("proc/sys/kernel/osrelease")
        if tuple(map(int, re.findall(r"\d+", release)[:2])) < _OLDEST_LINUX:
            return Finding(
                "Linux", "fail", f"{release} is too old", "use Linux {}.{} or later".format(*_OLDEST_LINUX)
            )
        return Finding("Linux", "pass", release)

    def fuse_device(self) -> Finding:
        try:
            os.close(os.open(self._root / "dev/fuse", os.O_RDWR))
        except OSError as error:
            on_host = "chmod 666 /dev/fuse" if isinstance(error, PermissionError) else "modprobe fuse"
            fix = f"run `{on_host}` as root; start a container with --device /dev/fuse --cap-add SYS_ADMIN"
            return Finding("FUSE device", "fail", f"/dev/fuse: {error.strerror}", fix)
        return Finding("FUSE device", "pass")

    def fuse_library(self) -> Finding:
        done = subprocess.run([sys.executable, "-P", "-c", "import pyfuse3"], capture_output=True)
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            fix = "apt install libfuse3-dev pkg-config, then pip install --force-reinstall pyfuse3"
            return Finding("pyfuse3", "fail", cause, fix)
        return Finding("pyfuse3", "pass")

    def fusermount(self) -> Finding:
        found = _program(
            "fusermount3", "fusermount3", "warn" if self._is_root else "fail", "only root can mount", "fuse3"
        )
        if found.outcome != "pass" or self._is_root:
            return found
        if not os.stat(found.detail).st_mode & stat.S_ISUID:
            return Finding(
                "fusermount3", "fail", "it is not setuid", f"run `chmod u+s {found.detail}` as root"
            )
        if re.search(r"NoNewPrivs:\s*1", self._read("proc/self/status")):
            fix = "turn off NoNewPrivileges in the service, or no-new-privileges in the container"
            return Finding("fusermount3", "fail", "this process may not run setuid programs", fix)
        return found

    def other_users(self) -> Finding:
        name = "mounts for other users"
        if self._is_root or re.search(r"(?m)^\s*user_allow_other\b", self._read("etc/fuse.conf")):
            return Finding(name, "pass")
        detail = "other users, and Docker, cannot enter your mounts"
        return Finding(name, "warn", detail, "add the line user_allow_other to /etc/fuse.conf")

    def overlayfs(self) -> Finding:
        slower = "so the slower fuse driver is used"
        if not self._is_root:
            return Finding("overlayfs", "warn", f"only root may mount it, {slower}", "run the daemon as root")
        # Asking for a filesystem makes the kernel load its module. This mount has no layers, so it fails.
        with tempfile.TemporaryDirectory() as folder, suppress(OSError):
            mount_overlay("trial", Path(folder), 0, "")
        if "overlay" not in self._read("proc/filesystems").split():
            return Finding("overlayfs", "warn", f"the kernel cannot load it, {slower}", "modprobe overlay")
        return Finding("overlayfs", "pass")

    def user_namespaces(self) -> Finding:
        name = "user namespaces"
        if self._is_root:
            return Finding(name, "pass", "root needs none")
        for setting, blocking, wanted, cause in (
            ("user.max_user_namespaces", "0", "15000", "they are switched off"),
            ("kernel.unprivileged_userns_clone", "0", "1", "only root may make them"),
            ("kernel.apparmor_restrict_unprivileged_userns", "1", "0", "AppArmor restricts them"),
        ):
            if self._read("proc/sys/" + setting.replace(".", "/")) == blocking:
                # An AppArmor profile may exempt us, and the trial sandbox has the last word.
                outcome: Literal["warn", "fail"] = "warn" if "apparmor" in setting else "fail"
                return Finding(name, outcome, cause, f"run `sysctl -w {setting}={wanted}` as root")
        return Finding(name, "pass")

    def sandbox(self) -> Finding:
        """Runs one real command."""
        name, fix = "a trial sandbox", "fix the faults above; give a container the options in docs/deploy.md"
        with tempfile.TemporaryDirectory(prefix="trajcache-doctor-") as scratch:
            for folder in WORKSPACE_FOLDERS:
                Path(scratch, "root", os.fsdecode(folder)).mkdir(parents=True)
            try:
                with closing(Sandboxes(Path(scratch, "sandboxes"))) as sandboxes:
                    sandbox = sandboxes.open(Path(scratch, "root"), "workspace")
                    code = sandbox.run(Command([b"true"]), lambda *_: None).exit_code
                    sandbox.close()
            except (TrajCacheError, OSError) as error:
                return Finding(name, "fail", str(error), fix)
        return Finding(name, "fail", f"`true` exited with {code}", fix) if code else Finding(name, "pass")

    def step_network(self) -> Finding:
        found = _program("slirp4netns", "slirp4netns", "warn", "steps cannot ask for the network")
        if found.outcome == "pass" and not os.access(self._root / "dev/net/tun", os.R_OK | os.W_OK):
            fix = "run `modprobe tun` as root; start a container with --device /dev/net/tun"
            return Finding(
                "slirp4netns", "warn", "it cannot open /dev/net/tun, so steps have no network", fix
            )
        return found

    def checkpoints(self) -> Finding:
        """Dumps and restores one real server."""
        try:
            with (
                closing(Criu(self._criu)) as criu,
                tempfile.TemporaryDirectory(prefix="trajcache-doctor-") as scratch,
            ):
                criu.prepare()
                with closing(Sandboxes(Path(scratch, "sandboxes"))) as sandboxes:
                    try_checkpoint(criu, sandboxes, Path(scratch))
                return Finding("checkpoints", "pass", criu.program)
        except (TrajCacheError, OSError) as error:
            fix = "run the daemon as root, with a CRIU no older than the kernel; see docs/checkpoints.md"
            return Finding("checkpoints", "warn", f"running processes cannot be forked: {error}", fix)

    def store_folder(self) -> Finding:
        name, nearest = "store folder", self._nearest()
        if not nearest.is_dir() or not os.access(nearest, os.R_OK | os.W_OK | os.X_OK):
            return Finding(name, "fail", f"{nearest} is not a folder that you can write to", _ELSEWHERE)
        if nearest != self._store:
            return Finding(name, "pass", f"{self._store} will be made on first use")
        found = self._read(self._store / "format")
        if found not in ("", str(FORMAT_VERSION)):
            detail = f"it has format {found[:20]}, and this release reads format {FORMAT_VERSION}"
            return Finding(name, "fail", detail, "upgrade TrajCache, or use another store")
        return Finding(name, "pass", str(self._store))

    def store_filesystem(self) -> Finding:
        name = "store filesystem"
        fd = os.open(self._nearest(), os.O_PATH)
        try:
            kind = mount_of(fd, self._root)[0].decode()
        finally:
            os.close(fd)
        if _SHARED_FILESYSTEMS.fullmatch(kind):
            return Finding(name, "fail", f"LMDB is not safe on {kind}", _ELSEWHERE)
        if kind in ("tmpfs", "ramfs"):
            return Finding(name, "warn", f"{kind} is emptied at every boot", _ELSEWHERE)
        if kind == "overlay":
            fix = "put the store on a volume"
            return Finding(name, "warn", "the overlay driver cannot write to another overlay", fix)
        return Finding(name, "pass", kind)

    def free_space(self) -> Finding:
        free = shutil.disk_usage(self._nearest()).free
        if free >= _LOW_SPACE_BYTES:
            return Finding("free space", "pass", size_text(free))
        fix = "make room on that disk, run `trajctl gc` and `trajctl compact`, or use another store"
        return Finding(
            "free space", "fail" if free < _NO_SPACE_BYTES else "warn", f"only {size_text(free)}", fix
        )

    def address_space(self) -> Finding:
        if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
            return Finding(
                "address space", "fail", "a limit keeps the store from being mapped", "ulimit -v unlimited"
            )
        return Finding("address space", "pass")

    def _nearest(self) -> Path:
        return next(path for path in (self._store, *self._store.parents) if os.path.exists(path))

    def _read(self, path: str | Path) -> str:
        try:
            return (self._root / path).read_text(errors="replace").strip()
        except OSError:
            return ""


def _program(
    name: str, program: str, outcome: Literal["warn", "fail"], cost: str, package: str = ""
) -> Finding:
    if found := shutil.which(program):
        return Finding(name, "pass", found)
    return Finding(name, outcome, f"{program} is not on PATH, so {cost}", f"apt install {package or name}")
