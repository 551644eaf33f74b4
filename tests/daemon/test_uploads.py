import stat
import subprocess
import sys

from tests.unprivileged import unprivileged, user_folder

PUT = """
import sys
from pathlib import Path
from trajcached.uploads import Upload, write_uploads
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
