"""Seeded random operations on a mount and on a plain folder must never differ.

TRAJCACHE_MODEL_SEEDS sets how many histories are tried.
"""

import ctypes
import mmap
import os
import random
import shutil
import stat
import struct

import pytest

from tests.fusefs.mounts.rig import BALLAST, sh, survey
from trajfs.objects import CHUNK_BYTES

SEEDS = int(os.environ.get("TRAJCACHE_MODEL_SEEDS", "3"))
NAMES = [b"a", b"b", b"c", b"d", b"\xff \n"]
PLACES = [0, 1, 100, 4096, CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 7, 3 * CHUNK_BYTES - 9]
_libc = ctypes.CDLL(None, use_errno=True)


def acl(*rules):
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *rule) for rule in rules)


ACLS = [
    acl((1, 6, -1), (4, 4, -1), (32, 0, -1)),
    acl((1, 7, -1), (2, 5, 1234), (4, 4, -1), (16, 7, -1), (32, 1, -1)),
]


def write(path, flags, offset, data):
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK | flags, 0o666)
    try:
        os.pwrite(fd, data, offset)
    finally:
        os.close(fd)


def write_mapped(path, offset, data):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        offset %= len(mapped)
        mapped[offset : offset + len(data)] = data[: len(mapped) - offset]


def exchange(first, second):
    if _libc.renameat2(-100, first, -100, second, 2):
        raise OSError(ctypes.get_errno(), "exchange")


def write_after_unlink(path, data):
    with open(path, "r+b", buffering=0) as file:
        os.unlink(path)
        file.write(data)
        return os.pread(file.fileno(), 1 << 20, 0), os.fstat(file.fileno()).st_nlink


def draw_operation(rng, tree):
    """A function of a root folder. Most are valid on the surveyed `tree`, and some are not."""

    def pick(test):
        paths = [path for path, facts in tree.items() if path and test(int(facts[0], 8))]
        return b"/" + rng.choice(paths or [b"missing"])

    def new():
        return (pick(stat.S_ISDIR) if rng.random() < 0.6 else b"") + b"/" + rng.choice(NAMES)

    file, folder, other, old, fresh = pick(stat.S_ISREG), pick(stat.S_ISDIR), pick(bool), pick(bool), new()
    solid = pick(lambda mode: stat.S_ISREG(mode) or stat.S_ISDIR(mode))
    offset, data = rng.choice(PLACES), rng.choice([rng.randbytes, bytes])(rng.choice(PLACES))
    flags = rng.choice([0, 0, os.O_TRUNC, os.O_APPEND, os.O_EXCL])
    mode, owner = rng.choice([0o644, 0o4755, 0o2775, 0o1777, 0]), rng.choice([0, 1234])
    xattr = rng.choice(["user.a", "user.b", "trusted.t"])
    value, some_acl = rng.choice([b"", b"y", b"\0\xff"]), rng.choice(ACLS)
    acl_name = rng.choice(["system.posix_acl_access", "system.posix_acl_default"])
    special = rng.choice([stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFCHR])
    weighted = [
        (5, lambda root: write(root + fresh, flags | os.O_EXCL, offset, data)),
        (5, lambda root: write(root + file, flags, offset, data)),
        (2, lambda root: write_mapped(root + file, offset, data)),
        (3, lambda root: os.truncate(root + file, offset)),
        (5, lambda root: os.mkdir(root + fresh)),
        (5, lambda root: os.link(root + old, root + fresh, follow_symlinks=False)),
        (4, lambda root: os.rename(root + old, root + fresh)),
        (3, lambda root: os.rename(root + folder, root + fresh)),
        (1, lambda root: os.rename(root + old, root + other)),
        (2, lambda root: exchange(root + old, root + other)),
        (3, lambda root: os.unlink(root + old)),
        (1, lambda root: write_after_unlink(root + file, data)),
        (1, lambda root: os.rmdir(root + folder)),
        (1, lambda root: shutil.rmtree(root + folder)),
        (1, lambda root: os.symlink(b"nowhere" + fresh, root + fresh)),
        (1, lambda root: os.mknod(root + fresh, special | 0o666, os.makedev(240, 3))),
        (2, lambda root: os.chmod(root + solid, mode)),
        (2, lambda root: os.chown(root + old, owner, owner, follow_symlinks=False)),
        (1, lambda root: os.utime(root + old, ns=(1, 1 - offset), follow_symlinks=False)),
        (2, lambda root: os.setxattr(root + solid, xattr, value)),
        (1, lambda root: os.removexattr(root + solid, xattr)),
        (1, lambda root: os.setxattr(root + solid, acl_name, some_acl)),
    ]
    weights, operations = zip(*weighted, strict=True)
    return rng.choices(operations, weights)[0]


def outcome(operation, root):
    try:
        return operation(bytes(root))
    except OSError as error:
        return os.strerror(error.errno)
    except ValueError as error:
        return str(error)


def kinds(root):
    found = {}
    for folder, folders, files in os.walk(bytes(root)):
        if b"ballast" in folders:
            folders.remove(b"ballast")
        for path in (os.path.join(folder, name) for name in folders + files):
            found[path[len(bytes(root)) + 1 :]] = [oct(os.lstat(path).st_mode)]
    return dict(sorted(found.items()))


def operate(rng, count, model, *others):
    for _ in range(count):
        operation = draw_operation(rng, kinds(model))
        expected = outcome(operation, model)
        for root in others:
            assert outcome(operation, root) == expected, operation.__code__.co_firstlineno


@pytest.mark.parametrize("arrangement", ["fuse", "overlay", "anchor"])
def test_a_mount_behaves_as_a_plain_folder(make_rig, arrangement):
    rig = make_rig("fuse" if arrangement == "fuse" else "overlay")
    for seed in range(SEEDS):
        print("seed", seed)
        rng, model = random.Random(seed), rig.new_folder()
        operate(rng, 60, model)
        if arrangement == "anchor":
            sh(model, BALLAST)
        state = rig.imported(model)
        if arrangement == "anchor":
            rig.anchor(state)
        stamps = None
        for round in range(8):
            mount = rig.mount(state, at=rig.new_folder() if round % 4 == 3 else None)
            assert ("anchor" in mount.arrangement) == (arrangement == "anchor")
            # Half of the mounts start cold, since a survey fills the kernel's caches.
            if rng.random() < 0.5:
                assert survey(mount.path) == survey(model)
                assert stamps is None or survey(mount.path, stamps=True) == stamps
            for _ in range(rng.choice([1, 1, 3])):
                operate(rng, rng.choice([2, 8, 25]), model, mount.path)
                before, snapshot = state, rig.commit(mount, quiet=rng.random() < 0.5)
                state = snapshot.state
                assert not snapshot.fault
                assert state.id.content == rig.imported(model).id.content
            assert survey(mount.path) == survey(model)
            # A plain copy has stamps of its own.
            stamps = survey(mount.path, stamps=True) if state != before and arrangement != "anchor" else None
            if round == 7:
                operate(rng, 20, model, mount.path)
                rig.restart()
                abandoned, recovered = rig.recovered()
                assert abandoned.state == state
                assert recovered.id.content == rig.imported(model).id.content
                rig.mounter.discard(abandoned)
            mount.close()
