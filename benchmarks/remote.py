"""Push and pull an image, and a one-file change to it, against sending a zstd tar to the same S3 server.

    python -m benchmarks.remote ROOTFS

The server is the tests' SeaweedFS on loopback. The baseline streams `tar | zstd -T0` into a multipart upload,
and a download into `zstd -d | tar`, which it then syncs, because a pull is durable too. A tar has no smaller
form for a small change, so one baseline serves both rows.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import obstore

from benchmarks.harness import timed
from tests.daemon.fleet.servers import BUCKET, S3Server, s3_env
from tests.daemons import Daemon
from trajcache.client.services.fleet import Transfer

_PIECE_BYTES = 1 << 20
_CHANGES = 5


def _send_tar(server: S3Server, rootfs: Path) -> None:
    command = ["tar", "--xattrs", "-I", "zstd -T0", "-cf", "-", "-C", str(rootfs), "."]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as tar:
        assert tar.stdout is not None
        obstore.put(server.store(), "image.tar.zst", iter(partial(tar.stdout.read, _PIECE_BYTES), b""))
    assert tar.returncode == 0


def _fetch_tar(server: S3Server, folder: str) -> None:
    with subprocess.Popen(
        ["tar", "--xattrs", "-I", "zstd", "-xf", "-", "-C", folder], stdin=subprocess.PIPE
    ) as tar:
        assert tar.stdin is not None
        for piece in obstore.get(server.store(), "image.tar.zst").stream(_PIECE_BYTES):
            tar.stdin.write(piece)
    assert tar.returncode == 0
    subprocess.run(["sync", "--file-system", folder], check=True)


def measure(rootfs: Path) -> dict[str, float]:
    """Seconds, unless the name says otherwise. The one-file times are medians."""
    found: dict[str, float] = {}

    def count(name: str, transfer: Transfer) -> None:
        found.update({f"{name}_requests": transfer.requests, f"{name}_bytes": transfer.bytes})

    with S3Server() as server:
        env = s3_env(server.port) | {"TRAJCACHE_REMOTE": f"s3://{BUCKET}/benchmark"}
        with Daemon(env=env) as first, Daemon(env=env) as second, tempfile.TemporaryDirectory() as folder:
            sender, receiver = first.client(), second.client()
            state = sender.import_path(rootfs, rootfs=True)
            for name, work in (
                ("tar_push", partial(_send_tar, server, rootfs)),
                ("push", lambda: count("push", sender.fleet.push(state))),
                ("tar_pull", partial(_fetch_tar, server, folder)),
                ("pull", lambda: count("pull", receiver.fleet.pull(state))),
            ):
                # Nobody pays for the writes of the one before.
                subprocess.run(["sync"], check=True)
                found[name] = timed(work)
            found["tar_bytes"] = obstore.head(server.store(), "image.tar.zst")["size"]
            pushes, pulls = [], []
            for number in range(_CHANGES):
                changed = sender.write_file(state, "/usr/share/doc/change.txt", f"change {number}\n").state
                pushes.append(timed(partial(sender.fleet.push, changed)))
                pulls.append(timed(partial(receiver.fleet.pull, changed)))
    return found | {"one_file_push": statistics.median(pushes), "one_file_pull": statistics.median(pulls)}


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(json.dumps(measure(Path(sys.argv[1])), indent=2))
