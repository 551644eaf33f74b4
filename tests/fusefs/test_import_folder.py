import ctypes
import errno
import mmap
import os
import shutil
import socket
import stat
import subprocess
import zipfile
from contextlib import ExitStack

import pytest

from tests.fusefs.archive_support import entry_at, files_of, fill_awkwardly, imported
from tests.support import require_programs, require_root
from trajcache.errors import LimitExceeded, NotFound, Refused
from trajfs import trees
from trajfs.importing import ImportLimits, folder
from trajfs.importing.filesystems import Filesystem
from trajfs.objects import MAX_DEPTH, Kind, inode_for
from trajfs.state import WORKSPACE_FOLDERS, read_links
from trajfs.store import Store


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source/sub").mkdir(parents=True)
    (tmp_path / "source/a").write_bytes(b"first")
    (tmp_path / "source/sub/b").write_bytes(b"b" * 100_000)
    return tmp_path / "source"


@pytest.fixture
def again(store, source, tmp_path):
    """Imports with a cache, and gives the state and how many bytes were read."""

    def run():
        counts = []
        state = imported(store, source, cache=tmp_path / "cache", progress=lambda *now: counts.append(now))
        return state, counts[-1][1]

    return run


def test_a_folder_becomes_a_workspace(store, source):
    state = imported(store, source)
    assert files_of(store, state) == {"a": b"first", "sub": None, "sub/b": b"b" * 100_000}
    top = {name: stat.S_IMODE(entry.mode) for name, entry in trees.entries(store, state.tree.root.listing)}
    assert top == WORKSPACE_FOLDERS
    assert (state.config.kind, state.config.cwd) == ("workspace", b"/workspace")
    entry = entry_at(store, state, b"a")
    assert entry.ctime_ns == entry.mtime_ns == (source / "a").stat().st_mtime_ns
    assert entry.inode == inode_for(b"workspace/a")


def test_a_copy_has_the_same_state_id_whatever_its_top_folder(store, source, tmp_path):
    fill_awkwardly(source)
    subprocess.run(["cp", "-a", source, tmp_path / "copy"], check=True)
    (tmp_path / "copy").chmod(0o700)
    os.utime(tmp_path / "copy", (1, 1))
    assert imported(store, source).id == imported(store, tmp_path / "copy").id


def test_ignored_times_join_two_checkouts_and_suit_zip(store, source, tmp_path):
    shutil.copytree(source, tmp_path / "copy")
    os.utime(tmp_path / "copy/a", (5, 5))
    one, other = imported(store, source), imported(store, tmp_path / "copy")
    assert one.id.content == other.id.content and one.id != other.id
    state = imported(store, source, ignore_times=True)
    assert state.id == imported(store, tmp_path / "copy", ignore_times=True).id
    os.utime(source / "a", ns=(0, entry_at(store, state, b"a").mtime_ns))
    assert zipfile.ZipInfo.from_file(source / "a").date_time[0] > 1980


def test_hard_links_are_grouped_but_not_equal_files_or_links_from_outside(store, source, tmp_path):
    os.link(source / "a", source / "sub/twin")
    os.link(source / "sub/b", tmp_path / "outside")
    (source / "equal").write_bytes(b"first")
    state = imported(store, source)
    assert read_links(store, state.tree) == ((b"workspace/a", b"workspace/sub/twin"),)
    assert [entry_at(store, state, path).links for path in (b"a", b"sub/b", b"equal")] == [2, 1, 1]
    assert entry_at(store, state, b"a") == entry_at(store, state, b"sub/twin")


def test_a_socket_is_kept_and_a_fifo_is_not_opened(store, source, monkeypatch):
    monkeypatch.chdir(source)
    os.mkfifo("fifo")
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket")
    state = imported(store, source)
    assert stat.S_ISSOCK(entry_at(store, state, b"socket").mode)
    assert stat.S_ISFIFO(entry_at(store, state, b"fifo").mode)


def test_another_users_checkout_is_stored_as_roots_in_a_workspace_only(store, source):
    require_root()
    as_root = imported(store, source)
    subprocess.run(["chown", "-R", "1000:100", source], check=True)
    assert imported(store, source).id == as_root.id
    assert entry_at(store, imported(store, source, rootfs=True), b"a").uid == 1000
    os.chown(source / "a", 33, 100)
    entry = entry_at(store, imported(store, source), b"a")
    assert (entry.uid, entry.gid) == (33, 100)


def test_xattrs_that_describe_the_host_are_left_out(store, source):
    require_root()
    for name in ("security.ima", "trusted.overlay.opaque", "user.kept"):
        os.setxattr(source / "sub", name, b"y")
    assert entry_at(store, imported(store, source), b"sub").xattrs == ((b"user.kept", b"y"),)


def test_a_second_import_reads_only_what_changed(source, again):
    first, read = again()
    assert read == 100_005
    assert again() == (first, 0)
    (source / "a").write_bytes(b"longer now")
    assert again()[1] == 10


def test_an_edit_that_keeps_size_and_mtime_is_seen_at_once(store, source, again):
    for number in range(8):
        (source / "a").write_bytes(b"%5d" % number)
        os.utime(source / "a", (7, 7))
        os.setxattr(source / "sub/b", "user.n", b"%d" % number)
        state = again()[0]
        assert files_of(store, state)["a"] == b"%5d" % number
        assert entry_at(store, state, b"sub/b").xattrs == ((b"user.n", b"%d" % number),)


def test_writes_through_a_memory_map_are_neither_missed_nor_torn(store, source, again, monkeypatch):
    with (source / "sub/b").open("r+b") as file:
        mapped = mmap.mmap(file.fileno(), 0)
    pread, rewrites = os.pread, []

    def racing(fd, size, offset):
        if offset and rewrites:
            mapped[:] = rewrites.pop() * 100_000
        return pread(fd, size, offset)

    monkeypatch.setattr(os, "pread", racing)
    with mapped:
        mapped[:] = b"1" * 100_000
        again()
        rewrites.append(b"2")
        assert files_of(store, again()[0])["sub/b"] == b"2" * 100_000
        mapped[:] = b"3" * 100_000
    assert files_of(store, again()[0])["sub/b"] == b"3" * 100_000


def test_a_new_file_whose_writers_cannot_be_seen_is_not_trusted(again, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EACCES, "as for another user's file")

    monkeypatch.setattr(folder.fcntl, "fcntl", refuse)
    assert again()[1] == again()[1] == 2 * 100_005
    monkeypatch.setattr(folder, "_LONGEST_WRITE_NS", 0)
    assert (again()[1], again()[1]) == (100_005, 0)


def test_a_file_that_is_replaced_after_it_was_opened_ahead_is_read_again(store, source):
    def replace_it(*_):
        if (source / "a").read_bytes() == b"first":
            (source / "new").write_bytes(b"other")
            (source / "new").rename(source / "a")

    assert files_of(store, imported(store, source, progress=replace_it))["a"] == b"other"


def test_a_file_from_the_future_is_never_remembered(again, monkeypatch):
    monkeypatch.setattr(folder.time, "time_ns", lambda: 0)
    assert again()[1] == again()[1] == 100_005


def test_nothing_is_remembered_of_a_filesystem_that_can_fake_times(again, monkeypatch):
    monkeypatch.setattr(folder, "filesystem_of", lambda fd: Filesystem(has_honest_times=False))
    assert again()[1] == again()[1] == 100_005


@pytest.mark.parametrize("kind", [Kind.CHUNK, Kind.INDEX, Kind.TREE])
def test_objects_collected_since_are_stored_again(store, again, kind):
    first = again()[0]
    expected = files_of(store, first)
    with store.writing() as txn:
        for key in list(txn.cursor(store.objects).iternext(values=False)):
            if key.startswith(kind.letter):
                txn.delete(key, db=store.objects)
    store.node.cache_clear()
    assert files_of(store, again()[0]) == expected


@pytest.mark.parametrize(
    "damage", [lambda data: b"junk" * 999, lambda data: data.replace(b"\x05\x00", b"\x04\x00")]
)
def test_a_damaged_cache_only_costs_a_read(again, tmp_path, damage):
    first = again()[0]
    (file,) = (tmp_path / "cache").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    state, read = again()
    assert state == first and read > 0
    again()
    assert again() == (first, 0)


def test_a_file_that_changes_under_the_import_is_read_again_or_reported(store, source, monkeypatch):
    pread, rewrites = os.pread, [b"y", b"x"]

    def racing(fd, size, offset):
        if offset and rewrites:
            (source / "sub/b").write_bytes(rewrites.pop() * 100_000)
        return pread(fd, size, offset)

    monkeypatch.setattr(os, "pread", racing)
    assert files_of(store, imported(store, source))["sub/b"] == b"y" * 100_000
    rewrites += [b"z"] * 100
    with pytest.raises(Refused, match="'sub/b' keeps changing"):
        imported(store, source)


def test_a_file_that_vanishes_under_the_import_is_left_out(store, source):
    state = imported(store, source, progress=lambda *_: (source / "a").unlink(missing_ok=True))
    assert "a" not in files_of(store, state)


def test_the_store_is_never_opened_even_inside_the_folder_or_through_a_link(source):
    store = Store(source / ".store")
    os.link(source / ".store/lock.mdb", source / "disguised")
    assert list(files_of(store, imported(store, source, cache=source / "cache"))) == ["a", "sub", "sub/b"]
    assert list(files_of(store, imported(store, source, exclude=[source / "sub", source / "cache"]))) == ["a"]
    for part in (".store", ".store/data.mdb", "disguised"):
        with pytest.raises(Refused, match="part of the store"):
            imported(store, source / part)
    store.close()


def test_a_huge_directory_read_in_parts_has_the_same_name(store, source, again, monkeypatch):
    for number in range(700):
        (source / str(number)).touch()
    whole = imported(store, source)
    monkeypatch.setattr(folder, "_NAMES_AT_ONCE", 10)
    assert again()[0] == whole
    assert again() == (whole, 0)


def test_a_sparse_file_costs_what_it_holds(store, source, again):
    with (source / "sparse").open("wb") as file:
        os.pwrite(file.fileno(), b"end", 100 << 30)
    state, read = again()
    assert read < 200_000
    assert entry_at(store, state, b"sparse").blob.size == (100 << 30) + 3


def test_progress_can_cancel_inside_a_large_file(store, source):
    (source / "large").write_bytes(b"x" * (20 << 20))

    def progress(entries, size):
        if size > 1 << 20:
            assert size < 10 << 20
            raise KeyboardInterrupt

    before = len(os.listdir("/proc/self/fd"))
    with pytest.raises(KeyboardInterrupt):
        imported(store, source, progress=progress)
    assert len(os.listdir("/proc/self/fd")) <= before


def test_limits_and_missing_paths_get_one_line(store, source):
    assert imported(store, source, limits=ImportLimits(entries=3, data_bytes=100_005))
    with pytest.raises(LimitExceeded, match="more than 2 entries"):
        imported(store, source, limits=ImportLimits(entries=2))
    with pytest.raises(LimitExceeded, match="more than 100,004 bytes"):
        imported(store, source, limits=ImportLimits(data_bytes=100_004))
    with pytest.raises(NotFound, match=r"absent: No such file"):
        imported(store, source / "absent")
    source.joinpath(*"d" * MAX_DEPTH).mkdir(parents=True)
    assert imported(store, source, rootfs=True)
    with pytest.raises(LimitExceeded, match="nested more than"):
        imported(store, source)


@pytest.mark.parametrize("on_tmpfs", [True, False])
@pytest.mark.parametrize("through_overlay", [False, True])
def test_a_write_through_a_map_is_seen_after_its_file_is_closed(
    store, source, again, tmp_path, on_tmpfs, through_overlay
):
    require_root()
    with ExitStack() as mounted:

        def mount(kind, options, place):
            subprocess.run(["mount", "-t", kind, "-o", options, kind, place], check=True)
            mounted.callback(subprocess.run, ["umount", place], check=True)

        beneath = tmp_path / "layers" if through_overlay else source
        beneath.mkdir(exist_ok=True)
        if on_tmpfs:
            mount("tmpfs", "size=1m", beneath)
        if through_overlay:
            for name in ("lower", "upper", "work"):
                (beneath / name).mkdir()
            mount(
                "overlay", f"lowerdir={beneath}/lower,upperdir={beneath}/upper,workdir={beneath}/work", source
            )
        (source / "a").write_bytes(b"first")
        again()
        assert again()[1] == (5 if on_tmpfs else 0)
        with (source / "a").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
            mapped[:] = mapped[:].upper()
        assert files_of(store, again()[0])["a"] == b"FIRST"
        # Python's own maps keep their file open.
        libc = ctypes.CDLL(None)
        libc.mmap.restype = ctypes.c_void_p
        with (source / "a").open("r+b") as file:
            address = libc.mmap(None, 5, mmap.PROT_WRITE, mmap.MAP_SHARED, file.fileno(), None)
        mounted.callback(libc.munmap, ctypes.c_void_p(address), 5)
        for text in (b"11111", b"22222"):
            ctypes.memmove(address, text, 5)
            assert files_of(store, again()[0])["a"] == text


def test_two_disk_images_with_fixed_times_are_told_apart(store, source, tmp_path):
    require_root()
    require_programs("mkfs.ext4", "debugfs")
    disk, place = tmp_path / "disk", tmp_path / "place"
    place.mkdir()
    for text in (b"first", b"other"):
        (source / "a").write_bytes(text)
        os.utime(source / "a", (5, 5))
        subprocess.run(["mkfs.ext4", "-qF", "-d", source, disk, "4M"], check=True)
        subprocess.run(["debugfs", "-w", "-R", "set_inode_field a ctime 1000000", disk], check=True)
        subprocess.run(["mount", "-o", "loop,ro", disk, place], check=True)
        try:
            assert files_of(store, imported(store, place, cache=tmp_path / "cache"))["a"] == text
        finally:
            subprocess.run(["umount", place], check=True)
