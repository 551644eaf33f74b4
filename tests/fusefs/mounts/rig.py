"""A store and a mounter, driven as the daemon drives them."""

import itertools
import os
import stat
import subprocess
import time
from pathlib import Path

from tests.support import eventually
from trajfs import blobs, entropy, trees
from trajfs.importing import import_path
from trajfs.mounts import Mounter, anchors
from trajfs.objects import CHUNK_BYTES, Kind

SEED = b"seed"
_numbers = itertools.count()
_GIT = {
    f"GIT_{who}_{what}": value
    for who in ("AUTHOR", "COMMITTER")
    for what, value in (("NAME", "t"), ("EMAIL", "t@example.invalid"))
}
# Enough files for a state to earn an anchor.
BALLAST = f"mkdir ballast; (cd ballast; touch $(seq {anchors.LIGHTEST_ANCHOR * 2}))"


def sh(folder, script):
    done = subprocess.run(
        ["bash", "-ec", f'cd "$0"; umask 022; {script}', folder],
        env={"PATH": os.environ["PATH"], **_GIT},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout.decode(errors="replace").strip()


class Rig:
    def __init__(self, store, folder, driver):
        self.store, self.folder, self.driver = store, folder, driver
        self.home = folder / f"mounts,of:{driver} {next(_numbers)}"
        self.mounter = Mounter(store, self.home, driver)

    def restart(self):
        self.mounter.close()
        self.mounter = Mounter(self.store, self.home, self.driver)

    def new_folder(self):
        path = self.folder / f"folder {next(_numbers)}"
        path.mkdir(0o755)
        return path

    def imported(self, folder, kind="image"):
        with self.store.batch() as batch:
            state = import_path(batch, folder, rootfs=kind == "image", plain_files=True)
            batch.commit()
        return state

    def state(self, script=":", kind="image", regions=None):
        """What the script makes of an empty folder."""
        folder = self.new_folder()
        sh(folder, script)
        with self.store.batch() as batch:
            state = entropy.declare(batch, self.imported(folder, kind), regions or {})
            batch.commit()
        return state

    def mount(self, state, seed=SEED, **options):
        return self.mounter.mount(state, seed=seed, **options)

    def commit(self, mount, window=None, **options):
        with self.store.batch() as batch:
            snapshot = mount.snapshot(batch, window, **options)
            batch.commit()
        self.is_exact = mount.settle(snapshot.state)
        return snapshot

    def step(self, state, script, **options):
        """Run the script in a mount of its own. Its output is left in `self.output`."""
        mount = self.mount(state, **options)
        self.arrangement = mount.arrangement
        start = time.time_ns()
        self.output = sh(mount.path, script)
        snapshot = self.commit(mount, (start, time.time_ns()), quiet=True)
        mount.close()
        return snapshot

    def run(self, state, *scripts):
        for script in scripts:
            snapshot = self.step(state, script)
            assert not snapshot.fault
            state = snapshot.state
        return state

    def anchor(self, state, unlike=""):
        """Mount the state until it has an anchor, and return that arrangement."""

        def anchored():
            mount = self.mount(state)
            mount.close()
            arrangement = "+".join(mount.arrangement.split("+")[:2])
            return "anchor" in arrangement and arrangement != unlike and arrangement

        return eventually(anchored, "the state has an anchor")

    def recovered(self):
        (abandoned,) = self.mounter.abandoned()
        with self.store.batch() as batch:
            state = abandoned.snapshot(batch)
            batch.commit()
        return abandoned, state

    def entry(self, state, path):
        return trees.lookup(self.store, state.tree.root, path)

    def read(self, state, path):
        return blobs.read(self.store, self.entry(state, path).blob)

    def take_out(self, state, path, replacement=None):
        """Remove or damage a small file's chunk, and return its key and true bytes."""
        key = Kind.CHUNK.letter + self.entry(state, path).blob.digest
        with self.store.writing() as txn:
            data = txn.pop(key, db=self.store.objects)
            if replacement:
                txn.put(key, replacement, db=self.store.objects)
        return key, data

    def paths(self, state):
        return [path for path, _ in trees.walk(self.store, state.tree.root)][1:]

    def replies(self):
        """How many the store's FUSE servers have sent."""
        counters = (Path(f"/proc/{pid}/io").read_text() for pid in self.server_pids())
        return sum(int(text.partition("syscw:")[2].split()[0]) for text in counters)

    def requests(self, mount, script):
        before = self.replies()
        self.output = sh(mount.path, script)
        return self.replies() - before

    def server_pids(self):
        wanted = b"trajfs.mounts.server\0" + bytes(self.store.folder) + b"\0"
        listings = Path("/proc/self/task").glob("*/children")
        pids = [pid for listing in listings for pid in _read_or_nothing(listing).split()]
        return [int(pid) for pid in pids if wanted in _read_or_nothing(Path(f"/proc/{int(pid)}/cmdline"))]


def _read_or_nothing(path):
    try:
        return path.read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return b""


def survey(root, *, skip=b"ballast", stamps=False, mtimes=False):
    """All that a program can learn from a folder. `stamps` adds what differs between two copies."""
    found, first_names = {}, {}
    pending = [b""]
    while pending:
        path = pending.pop()
        full = bytes(root) + b"/" + path
        status = os.lstat(full)
        names = sorted(os.listxattr(full, follow_symlinks=False))
        xattrs = [(name, os.getxattr(full, name, follow_symlinks=False)) for name in names]
        facts = [oct(status.st_mode), status.st_uid, status.st_gid, xattrs]
        if mtimes:
            facts.append(status.st_mtime_ns)
        if stat.S_ISDIR(status.st_mode):
            pending += [trees.join(path, name) for name in sorted(os.listdir(full)) if name != skip]
        else:
            facts += [status.st_nlink, status.st_size, status.st_rdev]
            facts.append(first_names.setdefault((status.st_dev, status.st_ino), path))
            if stat.S_ISLNK(status.st_mode):
                facts.append(os.readlink(full))
            elif stat.S_ISREG(status.st_mode):
                facts.append(hash(Path(os.fsdecode(full)).read_bytes()))
            if stamps:
                facts.append(status.st_mtime_ns)
            # On the overlay driver a sparse file comes from a plain copy, which has an inode of its own.
            if stamps and status.st_size < 8 * CHUNK_BYTES:
                facts += [status.st_ctime_ns, status.st_ino & 0xFFFFFFFF]
        found[path] = facts
    return found
