import io
import os
import random
import stat
import tarfile

import pytest

from trajcache.client.folder_tar import folder_tar
from trajcache.client.host_files import pieces_of, replacing, write_pieces
from trajcache.errors import InvalidInput
from trajcache.v1 import trajcache_pb2 as pb


def folder(path):
    return pb.FilePiece(file=pb.FileInfo(path=path, mode=stat.S_IFDIR | 0o755))


def file(path, data=b"new", mode=0o644):
    return pb.FilePiece(file=pb.FileInfo(path=path, mode=stat.S_IFREG | mode), data=data)


def link(path, target):
    return pb.FilePiece(file=pb.FileInfo(path=path, mode=stat.S_IFLNK | 0o777, symlink_target=bytes(target)))


@pytest.fixture
def outside(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_text("kept")
    yield outside
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"kept": "kept"}
    assert {path.name for path in tmp_path.iterdir()} <= {"outside", "out"}


@pytest.mark.parametrize(
    "path", [b"../outside/kept", b"..", b"a/../../x", b"./x", b"a//x", b"a\0", b"absent/x"]
)
def test_a_path_cannot_leave_the_destination(tmp_path, outside, path):
    with pytest.raises(InvalidInput, match="the path"):
        write_pieces([folder(b""), folder(b"a"), file(path)], bytes(tmp_path / "out"))


def test_an_absolute_path_is_refused(tmp_path, outside):
    with pytest.raises(InvalidInput, match="would leave"):
        write_pieces([folder(b""), file(bytes(outside / "kept"))], bytes(tmp_path / "out"))


def test_no_order_of_links_and_files_writes_outside(tmp_path, outside):
    choices = [link(b"a", outside), link(b"a", outside / "kept"), folder(b"a"), file(b"a"), file(b"a/kept")]
    choices += [link(b"a/kept", outside / "kept"), folder(b"a/kept"), link(b"", outside)]
    chance, refusals = random.Random(1), 0
    for number in range(300):
        (tmp_path / "out").mkdir(exist_ok=True)
        try:
            write_pieces([folder(b""), *chance.choices(choices, k=4)], bytes(tmp_path / "out" / str(number)))
        except InvalidInput:
            refusals += 1
    assert 0 < refusals < 300


def test_links_already_in_the_destination_are_replaced_and_not_followed(tmp_path, outside):
    (out := tmp_path / "out").mkdir()
    (out / "soft").symlink_to(outside / "kept")
    (out / "hard").hardlink_to(outside / "kept")
    (out / "folder").symlink_to(outside)
    write_pieces([folder(b""), file(b"soft"), file(b"hard", mode=0o4755)], bytes(out))
    assert (out / "soft").read_text() == (out / "hard").read_text() == "new"
    assert stat.S_IMODE((out / "hard").stat().st_mode) == 0o755
    with pytest.raises(InvalidInput, match="out/folder"):
        write_pieces([folder(b""), folder(b"folder"), file(b"folder/kept")], bytes(out))


def test_special_files_are_left_out_and_holes_are_kept(tmp_path):
    device = pb.FilePiece(file=pb.FileInfo(path=b"null", mode=stat.S_IFCHR | 0o666))
    pieces = [folder(b""), device, file(b"sparse", b"x"), *[pb.FilePiece(data=bytes(1 << 20))] * 4]
    assert write_pieces(pieces, bytes(tmp_path / "out")) == [b"null"]
    (sparse,) = (tmp_path / "out").iterdir()
    assert sparse.read_bytes() == b"x" + bytes(4 << 20)
    assert sparse.stat().st_blocks < 1000


def test_a_failed_write_leaves_what_was_there(tmp_path):
    (path := tmp_path / "file").write_text("old")
    path.chmod(0o600)
    with pytest.raises(KeyboardInterrupt), replacing(path) as output:
        output.write(b"half")
        raise KeyboardInterrupt
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]
    with replacing(path) as output:
        output.write(b"new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", 0o600)


def test_a_fifo_in_a_folder_cannot_be_put(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(InvalidInput, match="fifo: only files"):
        list(pieces_of(bytes(tmp_path), b"x"))


def test_an_uploaded_folder_keeps_times_links_and_odd_names(tmp_path):
    (first := tmp_path / os.fsdecode(b"caf\xe9")).write_bytes(b"x" * 513)
    (tmp_path / "second").hardlink_to(first)
    (tmp_path / "soft").symlink_to("nowhere")
    os.utime(first, ns=(0, -1_000_000_001))
    with tarfile.open(fileobj=io.BytesIO(b"".join(folder_tar(bytes(tmp_path), False)))) as archive:
        top, one, second, soft = archive.getmembers()
        assert archive.extractfile(one).read() == b"x" * 513
    assert top.isdir() and os.fsencode(one.name) == b"./caf\xe9"
    assert (one.pax_headers["mtime"], one.uid) == ("-1.000000001", 0)
    assert (second.islnk(), second.linkname, soft.linkname) == (True, one.name, "nowhere")
