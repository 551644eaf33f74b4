"""`diff -p` and `show`, through a daemon."""

import json
import subprocess

import pytest
import trio

from tests.support import require_programs
from trajcache import AsyncClient
from trajcache.errors import InvalidInput


@pytest.fixture
def branch(shared, base):
    branch = shared.branch(base)[0]
    branch.sh("echo world >>src/main.txt; printf '\\0\\1' >data; echo 1 >/tmp/scratch")
    branch.sh("echo out\necho err >&2; mv data src; exit 3", env={"A": "b"})
    return branch


def test_a_rollouts_patch_applies_to_the_folder_that_it_started_from(shared, branch, trajctl, tmp_path):
    require_programs("git")
    done = trajctl("diff", "-p", branch.id, "--exit-code", status=1)
    assert b"outside '/workspace', such as '/tmp/scratch'" in done.stderr
    subprocess.run(["git", "apply"], input=done.stdout, cwd=tmp_path / "base", check=True)
    assert shared.patch(branch, shared.import_path(tmp_path / "base")) == b""
    assert (tmp_path / "base/src/data").read_bytes() == b"\0\1"

    async def awaited():
        async with AsyncClient(store=shared.connection.endpoint.store) as client:
            chunks = [chunk async for chunk in client.patch_chunks(branch.at(0), branch)]
            return await client.patch(branch.at(0), branch), b"".join(chunks)

    assert trio.run(awaited) == (done.stdout, done.stdout)
    inside = json.loads(trajctl("diff", branch.id, "--folder", "src", "--exclude", "data", "--json").stdout)
    assert inside["patch"].startswith("diff --git a/main.txt") and inside["patch"].endswith(
        " hello\n+world\n"
    )
    assert b"Binary files /dev/null and b/src/data differ" in trajctl.on_terminal("diff", "-p", branch.id)
    assert "holds no times" in trajctl.refuses("diff", "-p", "--times", branch.id)


def test_paths_start_at_the_repository_that_holds_the_working_directory(shared, base):
    files = shared.write_files(base, {"repo/.git/HEAD": "", "repo/lib/a": "1\n"}).state
    state = shared.realize({"steps": [{"set": {"cwd": "repo/lib"}}]}, base=files).state
    edited = shared.write_file(state, "a", "2\n").state
    folders = {"": b"lib/a", ".": b"a", "..": b"lib/a", "/": b"workspace/repo/lib/a"}
    for folder, path in folders.items():
        assert shared.patch(state, edited, folder).startswith(b"diff --git a/%s " % path)


def test_a_patch_may_be_longer_than_a_message(shared, base):
    line = b"x" * 999 + b"\n"
    assert shared.patch(base, shared.write_file(base, "big", line * 6000).state).count(line) == 6000


def test_show_prints_a_step_also_one_that_was_inherited(shared, branch, trajctl):
    fork = branch.fork()[0]
    fork.sh("true")
    facts, _, rest = trajctl("show", fork.at(2)).stdout.decode().partition("\n\n")
    assert {f"step\t{branch.id}@2", "exit\t3", "step's env\tA=b"} < set(facts.splitlines())
    assert rest == (
        "command:\necho out\necho err >&2; mv data src; exit 3\n\nstdout:\nout\n\nstderr:\nerr\n\n"
        "changes:\nD data\nA src/data\n"
    )
    first = json.loads(trajctl("show", fork.at(1), "-p", "--json").stdout)
    assert first["state"] == first["step"]["result"]["state"] and len(first["changes"]) == 3
    assert trajctl("diff", "-p", fork.at(1)).stdout.decode() == first["patch"]
    assert trajctl("show", f"{fork.id}@last").stdout.endswith(b"command:\ntrue\n\nno file changed\n")
    assert "only a step has a patch" in trajctl.refuses("show", "-p", fork.at(0))
    assert [step.result.index for step in shared.log(fork, last=2)] == [2, 3]
    with pytest.raises(InvalidInput, match="negative"):
        shared.log(fork, last=-1)


def test_patches_in_a_bundle_and_on_the_page_hold_no_secret(shared, base, trajctl, tmp_path):
    key = (
        "-----BEGIN PRIVATE KEY-----\n"
        + "".join(f"keyline{n}\n" for n in range(20))
        + "-----END PRIVATE KEY-----\n"
    )
    branch = shared.branch(
        shared.write_files(base, {"key.pem": key, ".env": "DB_PASSWORD=Tr0ub4dor99\n"}).state
    )[0]
    branch.sh(
        'echo "plain $GIVEN" >saved; printf %s "$GIVEN" | base64 >>saved', secrets={"GIVEN": "walrus-and-co"}
    )
    branch.sh("sed -i '11s/$/x/' key.pem; echo A=1 >>.env; cut -sd= -f2 .env >copy; printf '\\0' >binary")
    trajctl("tree", branch.id, "--html", tmp_path / "tree.html")
    trajctl("export", branch.id, "--format", "bundle", "--patches", "-o", tmp_path / "all.json")
    trajctl("bundle", "validate", tmp_path / "all.json")
    for text in (tmp_path / "tree.html").read_text(), (tmp_path / "all.json").read_text():
        assert "+plain [REDACTED" in text and "+A=1" in text
        assert not [word for word in ("walrus", "d2FscnVz", "keyline", "Tr0ub4dor") if word in text]
    for content in "outputs", "commands", "paths":
        assert (
            b"+plain" not in trajctl("bundle", "redact", tmp_path / "all.json", "--content", content).stdout
        )
    assert b"+plain" not in trajctl("export", branch.id, "--format", "bundle").stdout
    assert "only a bundle" in trajctl.refuses("export", branch.id, "--patches")
