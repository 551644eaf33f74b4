import stat
import subprocess
import sys

import pytest

from tests.unprivileged import unprivileged, user_folder
from trajcache.errors import InvalidInput
from trajcache.v1 import trajcache_pb2 as pb

PUT = """
import sys
from pathlib import Path
from trajcached.execution.uploads import Upload, write_uploads
from trajfs.objects import new_directory
from trajfs.state import RunConfig, State, Tree

uploads = [Upload(b"a", 0o40000, mtime_ns=7), Upload(b"a/b", 0o40555), Upload(b"a/b/c", pieces=[b"text"])]
write_uploads(Path(sys.argv[1]), State(Tree(new_directory(b"")), RunConfig("image")), uploads)
"""


def test_an_ordinary_user_fills_read_only_folders():
    with user_folder() as root:
        subprocess.run(unprivileged(sys.executable, "-c", PUT, root), check=True)
        assert (root / "a/b/c").read_bytes() == b"text"
        assert [stat.S_IMODE((root / path).stat().st_mode) for path in ("a", "a/b")] == [0, 0o555]
        assert (root / "a").stat().st_mtime_ns == 7


def test_the_times_of_a_stored_state_cannot_be_ignored(shared_daemon, tmp_path):
    client = shared_daemon.client()
    requests = [pb.ImportRequest(target=client.import_path(tmp_path), ignore_times=True)]
    with pytest.raises(InvalidInput, match="keeps its times"):
        list(client.connection.upload("Import", requests, pb.ImportResponse))


def test_folders_that_exist_keep_their_modes_and_new_ones_get_the_sources(shared_daemon, tmp_path):
    client = shared_daemon.client()
    (branch,) = client.branch(client.empty())
    branch.sh("mkdir -m 2550 /tmp/old /tmp/linked && ln -s linked /tmp/link")
    for name in ("old", "new", "link"):
        (tmp_path / name).mkdir(0o700)
        (tmp_path / name / "file").write_text(name)
    branch.put(tmp_path, "/tmp")
    modes = {name: client.stat(branch, f"/tmp/{name}").mode & 0o7777 for name in ("", "old", "new", "linked")}
    assert modes == {"": 0o1777, "old": 0o2550, "new": 0o700, "linked": 0o2550}
    assert branch.read_file("/tmp/old/file") == b"old"


def test_a_folder_that_is_named_after_its_file_still_gets_its_mode(shared_daemon):
    client = shared_daemon.client()
    files = [pb.FileInfo(path=b"late/file"), pb.FileInfo(path=b"late", mode=0o40750)]
    pieces = [pb.FilePiece(file=file) for file in files]
    requests = [pb.PutFilesRequest(target=client.empty(), pieces=pieces, last=True)]
    (response,) = client.connection.upload("PutFiles", requests, pb.PutFilesResponse)
    assert client.stat(response.result.state, "late").mode == 0o40750


@pytest.mark.parametrize("path", ["/dev/shm/note", "etc/../etc/resolv.conf"])
def test_a_file_that_no_step_would_see_is_refused(shared_daemon, tmp_path, path):
    client = shared_daemon.client()
    [branch] = client.branch(client.import_path(tmp_path, rootfs=True))
    with pytest.raises(InvalidInput, match="write it with a step"):
        client.write_files(branch, {"/other": "a", path: "b"})
    assert branch.log() == branch.files("/") == []
