import gzip
import io
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.daemons import Daemon
from tests.support import eventually
from trajcache import Client
from trajcache.errors import LimitExceeded
from trajcache.wire import MAX_MESSAGE_BYTES

LIMITS = """
[limits]
running_steps = 1
timeout_seconds = "5m"
memory_bytes = "64 MiB"
processes = 20
written_bytes = "4 MB"
output_bytes = "10 kB"
recipe_steps = 3
live_branches = 1
import_entries = 1000
import_bytes = "1 MB"
"""


@pytest.fixture(scope="module")
def client():
    with Daemon(config=LIMITS) as daemon:
        client = daemon.client()
        client.empty(tag="base")
        yield client


@pytest.mark.parametrize(
    ("command", "options", "ending", "words"),
    [
        ("sleep 100", {"timeout": 0.1}, "timeout", "ran out of time"),
        ("head -c 500M /dev/zero | tail", {}, "memory", "ran out of memory"),
        ("head -c 6M /dev/urandom > big; sleep 100", {}, "disk", "limit of bytes written"),
        ("head -c 6M /dev/urandom > big", {}, "disk", "limit of bytes written"),
        ("yes", {}, "output", "limit of output"),
    ],
)
def test_a_step_that_passes_a_limit_is_ended_and_never_reused(client, command, options, ending, words):
    result = client.sh("base", command, reuse="first", **options)
    assert result.ending == ending and result.exit_code and words in result.reason
    assert len(result.stdout) <= 10_000
    assert not client.lookup_step("base", tool="sh", args={"command": command}, reuse="first", **options)
    assert client.sh("base", "true", reuse="never").ok


@pytest.mark.parametrize("option", ["timeout", "memory_bytes", "processes", "written_bytes", "output_bytes"])
def test_a_step_cannot_ask_for_more_than_the_daemon_allows(client, option):
    with pytest.raises(LimitExceeded, match=f"raise limits.{option}"):
        client.sh("base", "true", **{option: 10**9})


def test_a_wide_fork_does_not_starve_a_later_caller(client):
    def queued(count):
        eventually(lambda: client.admin.stats().queued_steps == count, f"{count} steps are queued")

    holder, before = Client(client.connection.endpoint.address), client.admin.stats()
    with ThreadPoolExecutor(8) as pool:
        pool.submit(holder.sh, "base", "sleep 200")
        eventually(lambda: client.admin.stats().running_steps, "the only turn is taken")
        wide = [pool.submit(branch.sh, "date +%s%N") for branch in client.branch("base", 6)]
        queued(6)
        late = pool.submit(client.sh, "base", "date +%s%N")
        queued(7)
        assert client.admin.stats().running_steps == 1 and client.admin.stats().misses == before.misses
        holder.close()
    order = sorted(int(step.result().stdout) for step in (*wide, late))
    assert order.index(int(late.result().stdout)) == 1


def test_live_branches(client):
    first, second = client.branch("base", 2)
    with first:
        assert first.sh("sleep 200 &").live
        with pytest.raises(LimitExceeded, match=r"limits\.live_branches is 1"):
            second.sh("sleep 200 &")
    assert second.sh("true").ok


def test_requests_and_recipes(client):
    with pytest.raises(LimitExceeded, match=r"4 steps, and limits\.recipe_steps is 3"):
        client.realize({"base": "base", "steps": [{"argv": ["true"]}] * 4})
    with pytest.raises(LimitExceeded, match=f"{MAX_MESSAGE_BYTES}|64 MiB"):
        client.sh("base", "cat", stdin=bytes(MAX_MESSAGE_BYTES))
    with pytest.raises(LimitExceeded, match=r"larger than limits\.written_bytes"):
        client.write_file("base", "big", bytes(5_000_000))
    assert client.lookup("base")


@pytest.mark.parametrize(
    ("members", "complaint"),
    [
        ({"big": b"x" * 20_000_000}, "1,?000,?000|1 MB"),
        ({f"{number}": b"" for number in range(1500)}, "1,?000 entries"),
        ({"d/" * 300 + "file": b""}, "more than 256 folders deep"),
    ],
    ids=["bytes", "entries", "depth"],
)
def test_an_archive_that_expands_too_far_stores_no_state(client, tmp_path, members, complaint):
    with gzip.open(tmp_path / "a.tar.gz", "wb", 1) as file, tarfile.open(fileobj=file, mode="w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    with pytest.raises(LimitExceeded, match=complaint):
        client.import_path(tmp_path / "a.tar.gz", tag="expanded")
    assert "expanded" not in client.tags()


def test_a_step_that_nests_too_deep_leaves_its_branch_as_it_was(client):
    [branch] = client.branch("base")
    with pytest.raises(LimitExceeded, match="more than 256 folders deep"):
        branch.sh("mkdir -p " + "d/" * 300)
    assert branch.log() == [] and branch.sh("true").ok
