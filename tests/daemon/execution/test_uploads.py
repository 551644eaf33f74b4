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
