"""A real dump and restore. `criu check` passes on machines where neither works."""

import tempfile
from contextlib import closing
from pathlib import Path

from trajcached.sandbox.criu.dump import dump
from trajcached.sandbox.criu.program import Criu, NotExact
from trajcached.sandbox.criu.restore import restore
from trajcached.sandbox.inside.walls import WORKSPACE_FOLDERS
from trajcached.sandbox.pool import Sandboxes
from trajcached.sandbox.sandbox import Sandbox
from trajcached.sandbox.steps import Caps, Command

# Some releases of CRIU fail only on TCP sockets. Perl is the one language that every distribution has.
_SERVER = b"""perl -MIO::Socket::INET -e '
    $server = IO::Socket::INET->new(LocalAddr => "127.0.0.1:7000", Listen => 1) or die;
    $word = $ARGV[0]; fork and exit; $server->accept->print($word)' remembered
"""
_CLIENT = b"exec 3</dev/tcp/127.0.0.1/7000 && cat <&3"


def try_checkpoint(criu: Criu, sandboxes: Sandboxes, scratch: Path) -> None:
    """Raises NotExact unless a copy of a server answers from its memory."""
    criu.prepare()
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        root = Path(folder)
        for name in WORKSPACE_FOLDERS:
            (root / name).mkdir()
        with closing(sandboxes.open(root, "workspace")) as parent:
            if complaint := _output(parent, _SERVER):
                raise NotExact(f"the trial's server did not start: {complaint}")
            image, fresh = dump(criu, parent, frozenset), lambda: sandboxes.without_root("workspace")
            with closing(restore(criu, fresh, lambda each: each.take_root(root), image, Caps())) as copy:
                if (answer := _output(copy, _CLIENT)) != "remembered":
                    raise NotExact(f"a restored server did not answer: {answer}")


def _output(sandbox: Sandbox, script: bytes) -> str:
    pieces: list[bytes] = []
    sandbox.run(Command([b"bash", b"-c", script]), lambda _, data: pieces.append(data))
    return b"".join(pieces).decode(errors="replace").strip()
