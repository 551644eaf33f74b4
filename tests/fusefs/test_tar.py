"""Tar in both directions, with GNU tar and `tarfile` as the judges."""

import bz2
import gzip
import io
import lzma
import os
import random
import subprocess
import tarfile
import zipfile

import pytest
import zstandard

from tests.fusefs.archive_support import (
    entry_at,
    files_of,
    fill_awkwardly,
    folder_member,
    hard_link,
    imported,
    member,
    on_disk,
    symlink,
    tar_of,
)
from trajcache.client.folder_tar import folder_tar
from trajcache.errors import InvalidInput, LimitExceeded, Refused
from trajfs import entropy, exporting
from trajfs.importing import FIXED_TIME_NS, ImportLimits, unpack

EXACTLY = ["--xattrs", "--xattrs-include=*", "--numeric-owner"]
SMALL = tar_of(folder_member("d"), member("d/a", random.Random(0).randbytes(3000)), member("b" * 150, b"b"))


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward")
    fill_awkwardly(folder)
    return folder


@pytest.fixture
def load(store, tmp_path):
    def run(data, **options):
        (tmp_path / "in.tar").write_bytes(data)
        return imported(store, tmp_path / "in.tar", **options)

    return run


def gnu_tar(*arguments, data=None):
    return subprocess.run(["tar", *arguments], input=data, capture_output=True, check=True).stdout


@pytest.mark.parametrize("rootfs", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_an_export_extracts_exactly_and_imports_to_the_same_state(store, load, tmp_path, rootfs, seed):
    (tmp_path / "out").mkdir()
    fill_awkwardly(tmp_path / "in", seed)
    state = imported(store, tmp_path / "in", rootfs=rootfs)
    data = b"".join(exporting.tar(store, state))
    gnu_tar("-xpf", "-", *EXACTLY, "-C", tmp_path / "out", data=data)
    assert on_disk(tmp_path / "out") == on_disk(tmp_path / "in")
    assert load(data, rootfs=rootfs).id == state.id
    assert data == b"".join(exporting.tar(store, state))
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        assert archive.extractfile("sparse").read() == (tmp_path / "in/sparse").read_bytes()


def test_an_export_keeps_the_owner_and_mode_of_its_top_folder(store, load):
    top = folder_member("./", uid=7, mode=0o700, pax_headers={"comment": "exported by trajcache"})
    state = load(tar_of(top, member("a", uid=7)))
    assert (entry_at(store, state, b"").mode, entry_at(store, state, b"a").uid) == (0o40700, 7)
    assert load(b"".join(exporting.tar(store, state))).id == state.id


def test_an_entropy_region_is_exported_empty_and_declared_again(store, load):
    def with_regions(data):
        state = load(data, rootfs=True)
        with store.batch() as batch:
            state = entropy.declare(batch, state, entropy.image_defaults(store, state))
            batch.commit()
        return state

    state = with_regions(tar_of(member("etc/machine-id", b"secret"), member("etc/z"), member("etc.d")))
    data = b"".join(exporting.tar(store, state))
    assert gnu_tar("-tf", "-", data=data).split() == [b"./", b"etc/", b"etc/machine-id", b"etc/z", b"etc.d"]
    assert b"secret" not in data
    assert with_regions(data).id == state.id


def test_a_huge_sparse_file_stays_small_both_ways(store, load, tmp_path):
    (tmp_path / "in").mkdir()
    with (tmp_path / "in/disk").open("wb") as file:
        os.pwrite(file.fileno(), b"middle", 50 << 30)
        file.truncate(100 << 30)
    state = imported(store, tmp_path / "in")
    data = b"".join(exporting.tar(store, state))
    assert len(data) < 80_000
    assert load(data).id == state.id
    gnu_tar("-xf", "-", "-C", tmp_path, data=data)
    status = (tmp_path / "disk").stat()
    assert status.st_size == 100 << 30 and status.st_blocks < 1000


def test_an_export_comes_in_small_pieces(store, load):
    state = load(tar_of(member("large", b"x" * (9 << 20))))
    assert max(map(len, exporting.tar(store, state))) <= 2 << 20


@pytest.mark.parametrize(
    "sparse", [[], ["-S"], ["-S", "--sparse-version=0.0"], ["-S", "--sparse-version=0.1"]]
)
def test_a_pax_archive_by_gnu_tar_is_the_same_state_as_its_folder(store, load, awkward, sparse):
    data = gnu_tar("-cf", "-", "--format=pax", *EXACTLY, *sparse, "-C", awkward, ".")
    assert load(data).id == imported(store, awkward).id


@pytest.mark.parametrize("rootfs", [False, True])
def test_a_folder_that_a_client_uploads_is_the_same_state(store, load, awkward, rootfs):
    data = b"".join(folder_tar(bytes(awkward), rootfs))
    assert load(data, rootfs=rootfs).id == imported(store, awkward, rootfs=rootfs).id


@pytest.mark.parametrize("form", ["gnu", "oldgnu"])
def test_gnu_formats_give_what_gnu_tar_extracts(store, load, awkward, tmp_path, form):
    data = gnu_tar("-cSf", "-", f"--format={form}", "--label=x", "-C", awkward, ".")
    (tmp_path / "out").mkdir()
    gnu_tar("-xpf", "-", *EXACTLY, "-C", tmp_path / "out", data=data)
    assert load(data).id == imported(store, tmp_path / "out").id


@pytest.mark.parametrize(("form", "name"), [("v7", "d/f"), ("ustar", "d" * 90 + "/" + "f" * 90)])
def test_old_formats(store, load, tmp_path, form, name):
    (tmp_path / "in" / name).parent.mkdir(parents=True)
    (tmp_path / "in" / name).write_bytes(b"old")
    data = gnu_tar("-cf", "-", f"--format={form}", "-C", tmp_path / "in", ".")
    assert load(data).id.content == imported(store, tmp_path / "in").id.content


def in_two(compress):
    return lambda data: compress(data[:700]) + compress(data[700:])


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress, bz2.compress, lzma.compress])
def test_compression_changes_nothing(load, compress):
    assert load(compress(SMALL)).id == load(in_two(compress)(SMALL)).id == load(SMALL).id


def test_a_first_name_that_looks_like_compression(store, load):
    assert files_of(store, load(tar_of(member("BZh9", b"x")))) == {"BZh9": b"x"}


def test_members_apply_as_in_an_extraction(store, load):
    state = load(
        tar_of(
            member("./implied//deep/f", b"1"),
            member("kept", b"old"),
            hard_link("link", "./kept"),
            member("kept", b"new"),
            member("d/inner"),
            folder_member("d/.", mode=0o700),
            member("d/second"),
            symlink("d/up", "../implied"),
            member("d/up/through", b"2"),
            member(".wh.kept"),
        )
    )
    assert files_of(store, state) == {
        ".wh.kept": b"",
        "d": None,
        "d/inner": b"",
        "d/second": b"",
        "d/up": b"->../implied",
        "implied": None,
        "implied/deep": None,
        "implied/deep/f": b"1",
        "implied/through": b"2",
        "kept": b"new",
        "link": b"old",
    }
    assert entry_at(store, state, b"link").links == 1
    assert entry_at(store, state, b"d").mode == 0o40700
    assert entry_at(store, state, b"implied").mtime_ns == FIXED_TIME_NS


def test_who_made_the_tar_does_not_change_a_workspace(load):
    assert load(tar_of(member("a", uid=501, gid=20))).id == load(tar_of(member("a"))).id


def test_writing_the_tree_out_along_the_way_changes_nothing(store, load, awkward, monkeypatch):
    monkeypatch.setattr(unpack, "_HELD_ENTRIES", 3)
    assert load(gnu_tar("-cf", "-", *EXACTLY, "-C", awkward, ".")).id == imported(store, awkward).id


@pytest.mark.parametrize("rootfs", [False, True])
@pytest.mark.parametrize(
    "members",
    [
        [member("../evil")],
        [member("a/b"), member("a/..")],
        [member("a/../../evil")],
        [symlink("out", ".."), member("out/evil")],
        [symlink("out", "/tmp"), member("out/evil")],
        [symlink("here", "."), symlink("here/out", "here/.."), member("out/tmp/evil")],
        [member("d/a"), symlink("d", "/tmp"), member("d/evil")],
        [hard_link("evil", "../secret")],
        [symlink("out", "/etc"), hard_link("evil", "out/passwd")],
    ],
)
def test_a_tar_that_escapes_its_root_is_refused(load, members, rootfs):
    with pytest.raises(InvalidInput, match=r"in\.tar: the member '.*' escapes the archive's root"):
        load(tar_of(*members), rootfs=rootfs)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([member("/etc/passwd")], "absolute path"),
        ([hard_link("a", "/etc/passwd")], "absolute path"),
        ([hard_link("a", "absent")], "which is not a file"),
        ([folder_member("d"), hard_link("a", "d")], "which is not a file"),
        ([member("f"), member("f/under")], "not a directory"),
        ([symlink("loop", "loop"), member("loop/x")], "too many symlinks"),
        ([member("ok"), symlink("s", "")], "impossible target"),
        ([member("n" * 256)], "not a name"),
        ([member("x", pax_headers={"path": "a\0b"})], "not a name"),
        ([member(".")], "not a name"),
        ([member("x", kind=b"M")], "no kind of file"),
        ([member("x", pax_headers={"uid": "-1"})], "out of range"),
        ([member("x", pax_headers={"mtime": "1e999"})], "time is malformed"),
        ([member("x", b"ab", pax_headers={"GNU.sparse.map": "0,1", "GNU.sparse.size": "9"})], "sparse map"),
        ([member("d/" * 5000 + "f")], "nested more than"),
    ],
)
def test_impossible_members_are_refused(load, members, message):
    with pytest.raises((InvalidInput, LimitExceeded), match=message):
        load(tar_of(*members))


def test_other_files_are_no_tar(load):
    zipped = io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive:
        archive.writestr("a", "x" * 1000)
    for data in (b"hello\n", b"text\n" * 999, zipped.getvalue(), gzip.compress(b"text\n" * 999)):
        with pytest.raises(InvalidInput, match="not a folder, a tar archive or an image"):
            load(data)


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstandard.compress, bz2.compress, lzma.compress])
def test_a_cut_anywhere_is_noticed(load, compress):
    data = compress(SMALL)
    end = len(SMALL.rstrip(b"\0")) + 513 if compress is bytes else len(data)
    for cut in range(512, end, 128):
        with pytest.raises(InvalidInput, match="cut short"):
            load(data[:cut])


@pytest.mark.parametrize(
    "compress",
    [gzip.compress, zstandard.ZstdCompressor(write_checksum=True).compress, bz2.compress, lzma.compress],
)
def test_a_flipped_bit_under_compression_is_refused_or_harmless(load, compress):
    rng, clean, refused = random.Random(1), load(SMALL), 0
    for _ in range(25):
        data = bytearray(compress(SMALL))
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        try:
            assert load(data) == clean
        except InvalidInput:
            refused += 1
    assert refused > 20


def test_a_damaged_header_is_not_taken_for_the_end(load):
    for damage in (b"X", bytes(512)):
        with pytest.raises(InvalidInput, match="corrupt"):
            load(SMALL[:512] + damage + SMALL[512 + len(damage) :])


def test_mangled_headers_with_good_checksums_never_give_a_traceback(load, tmp_path):
    (tmp_path / "in").mkdir()
    with (tmp_path / "in/sparse").open("wb") as file:
        file.truncate(1 << 20)
    os.link(tmp_path / "in/sparse", tmp_path / "in/twin")
    forms = (["--format=gnu"], ["--format=pax"], ["--format=pax", "--sparse-version=0.0"])
    stamps = ["--mtime=@1", "--sort=name", "-b1"]
    clean = [gnu_tar("-cSf", "-", *form, *stamps, "-C", tmp_path / "in", ".") for form in forms]
    rng, refused = random.Random(2), 0
    for _ in range(300):
        data = bytearray(rng.choice(clean))
        at = rng.choice([at for at, byte in enumerate(data) if byte])
        data[at] = rng.choice(b"\0\x80\xff-79 \n/.SxL12")
        start = at - at % 512
        if data[start + 257 : start + 262] == b"ustar":
            data[start + 148 : start + 156] = b" " * 8
            data[start + 148 : start + 155] = b"%06o\0" % sum(data[start : start + 512])
        try:
            load(data)
        except (InvalidInput, LimitExceeded) as error:
            assert "\n" not in str(error)
            refused += 1
    assert refused > 30


def test_an_archive_that_expands_without_end_meets_a_limit(load):
    small = ImportLimits(entries=50, data_bytes=1 << 20, metadata_bytes=10_000)
    header = tar_of(member("x", pax_headers={"comment": "c"}))[:1024]
    for data, message in [
        (tar_of(*[member("same")] * 51), "more than 50 entries"),
        (tar_of(member("zeros", bytes(2 << 20))), "more than 1,048,576 bytes"),
        (SMALL + bytes(2 << 20), "more than 1,048,576 bytes"),
        (tar_of(member("x", pax_headers={"comment": "c" * 20_000})), "limit of 10,000 bytes"),
        (header * 100 + SMALL, "limit of 10,000 bytes"),
    ]:
        with pytest.raises(LimitExceeded, match=message):
            load(gzip.compress(data), limits=small)
    with pytest.raises(LimitExceeded, match="limit for an import"):
        load(tar_of(member("claims a petabyte", pax_headers={"size": str(1 << 50)})))


def test_a_tar_that_is_rewritten_under_the_import_is_refused_even_with_its_old_time(store, tmp_path):
    path = tmp_path / "moving.tar"
    path.write_bytes(SMALL)
    os.utime(path, (1, 1))
    first = path.stat().st_ctime_ns

    def rewrite(*_):
        while path.stat().st_ctime_ns == first:
            path.write_bytes(SMALL)
            os.utime(path, (1, 1))

    with pytest.raises(Refused, match="changed while it was read"):
        imported(store, path, progress=rewrite)
