"""Patches are judged by git itself. TRAJCACHE_TEST_SEEDS makes the seeded tests long."""

import os
import random
import stat
import subprocess
import sys

import pytest
from msgspec.structs import replace

from tests.fusefs.archive_support import imported
from tests.support import require_programs
from trajcache.errors import InvalidInput, LimitExceeded, NotFound
from trajcache.text.hunks import hunks
from trajfs import git_patch
from trajfs.git_patch import Patch
from trajfs.objects import CHUNK_BYTES

SEEDS = range(int(os.environ.get("TRAJCACHE_TEST_SEEDS", "30")))
NAMES = [
    *(b"a", b"b", b"c.py", b"two words", b" lead", b"trail ", b"tab\t", b"line\nfeed", b"cr\r", b'quo"te'),
    *(
        b"back\\slash",
        "café 日".encode(),
        b"\xff\xfe",
        b"-dash",
        b"a b",
        b"dev",
        b"null",
        b"x\x1b[0m",
        b"\x7f",
    ),
    *(b".gitignore", b"n 2020-01-01 10:00:00 +0000", "\u2028".encode()),
]
LINES = [
    b"",
    b"x",
    b"y",
    b"  z  ",
    b"\r",
    b"w\r",
    b"--- a/b",
    b"++ b",
    b"@@ -1 +1 @@",
    b"\\ No",
    b"\xff\x0c",
    b"- ",
]


def contents(rng, old=b""):
    kind = rng.randrange(12)
    if kind == 0:
        return b""
    if kind == 1:
        return b"\0" + rng.randbytes(rng.choice([0, 51, 300]))
    if kind == 2 or len(old) > CHUNK_BYTES:
        data = bytearray(old if len(old) > CHUNK_BYTES else rng.randbytes(99) * 1500 + bytes(CHUNK_BYTES * 2))
        data[rng.randrange(len(data))] = 7
        return bytes(data[: rng.choice([None, -5, CHUNK_BYTES * 2])]) + rng.choice([b"", b"more"])
    lines = old.split(b"\n")
    for _ in range(rng.choice([1, 2, 8, 90])):
        at = rng.randint(0, len(lines))
        fresh = [rng.choice([*LINES, b"%d" % rng.randrange(999)]) for _ in range(rng.choice([0, 1, 9]))]
        lines[at : at + rng.choice([0, 1, 3])] = fresh
    return b"\n".join(lines) + rng.choice([b"", b"\n"])


def edited(rng, old, depth=0):
    """A folder is a dict, and anything else its mode and bytes."""
    new = dict(old)
    for name in rng.sample(NAMES, 3) + rng.sample(sorted(old), (len(old) + 1) // 2):
        was, choice = new.pop(name, None), rng.randrange(9)
        data = was[1] if isinstance(was, tuple) else b""
        if choice < 2 and depth < 2:
            new[name] = edited(rng, was if isinstance(was, dict) else {}, depth + 1)
        elif choice == 2:
            # No loops: git cannot put a folder in the place of one, whoever made the patch.
            new[name] = stat.S_IFLNK, rng.choice([*(each for each in NAMES if each > name), b"../nowhere"])
        elif choice > 3:
            new[name] = rng.choice([0o644, 0o755]), data if choice == 4 else contents(rng, data)
    return {name: each for name, each in new.items() if each}


def write(folder, tree):
    os.makedirs(folder)
    for name, each in tree.items():
        path = os.path.join(os.fsencode(folder), name)
        if isinstance(each, dict):
            write(path, each)
        elif each[0] == stat.S_IFLNK:
            os.symlink(each[1], path)
        else:
            with open(path, "wb") as file:
                file.write(each[1])
            os.chmod(path, each[0])
    return folder


def read(path):
    if os.path.islink(path):
        return stat.S_IFLNK, os.readlink(path)
    if os.path.isdir(path):
        return {entry.name: read(entry.path) for entry in os.scandir(os.fsencode(path))}
    with open(path, "rb") as file:
        return 0o755 if os.stat(path).st_mode & 0o100 else 0o644, file.read()


def apply(folder, patch, *options):
    require_programs("git")
    env = {"PATH": os.environ["PATH"], "GIT_CEILING_DIRECTORIES": str(folder.parent)}
    done = subprocess.run(["git", "apply", *options], input=patch, cwd=folder, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr
    return read(folder)


@pytest.fixture
def states(store, tmp_path):
    return lambda old, new, **options: [
        imported(store, write(tmp_path / name, tree), **options)
        for name, tree in (("old", old), ("new", new))
    ]


@pytest.mark.parametrize("seed", SEEDS)
def test_git_applies_any_patch_and_gets_the_new_files(store, states, tmp_path, seed):
    rng = random.Random(seed)
    old = edited(rng, edited(rng, {b"first": (0o644, b"1\n")})) | {b"last": (0o644, b"1\n")}
    new = edited(rng, old) | {b"last": (0o644, b"2\n")}
    before, after = states(old, new)
    patch = Patch(store, before, after)
    assert apply(tmp_path / "old", b"".join(patch)) == new and patch.notes() == []
    assert apply(tmp_path / "new", b"".join(Patch(store, after, before))) == old


def test_a_small_change_to_a_large_binary_is_a_small_patch_that_can_be_undone(store, states, tmp_path):
    data = random.Random(0).randbytes(40 * CHUNK_BYTES)
    old, new = ({b"f": (0o644, each)} for each in (data, data[:70_000] + b"edit" + data[70_004:]))
    patch = b"".join(Patch(store, *states(old, new)))
    assert len(patch) < 3 * CHUNK_BYTES
    assert (apply(tmp_path / "old", patch), apply(tmp_path / "old", patch, "--reverse")) == (new, old)


def test_an_edit_reads_as_git_would_write_it(store, states, tmp_path):
    text = b"".join(b"  line %d\n" % number for number in range(40))
    old = {b"a b": (0o644, text), b"gone": (0o644, b""), b"link": (stat.S_IFLNK, b"x")}
    new = {
        b"a b": (0o755, text.replace(b"ne 5", b"n").replace(b"e 12", b"").replace(b"  line 30\n", b"")[:-1])
    }
    patch = b"".join(Patch(store, *states(old, new)))
    git = ["git", f"--git-dir={tmp_path}/git", "--work-tree=."]
    for folder, *words in [("old", "init"), ("old", "add", "."), ("new", "diff", "--full-index")]:
        done = subprocess.run([*git, *words], cwd=tmp_path / folder, capture_output=True, check=True)
    assert patch == done.stdout


def test_paths_start_at_the_folder_and_what_is_left_out_is_said(store, states, tmp_path):
    one, two = (0o644, b"1\n"), (0o644, b"2\n")
    old = {b"app": {b".git": {b"index": one}, b"a": one, b"key": one}, b"log": one}
    app = {b".git": {b"index": two}, b"a": two, b"key": (0o600, b"1\n"), b"new": {}, b"c": {b"a.pyc": two}}
    before, after = states(old, {b"app": app | {b".GIT ": one}, b"log": two}, rootfs=True)
    patch = Patch(store, before, after, b"/app", exclude=[b"*.pyc"])
    assert apply(tmp_path / "old/app", b"".join(patch)) == old[b"app"] | {b"a": two}
    assert patch.notes() == [
        "left out 1 path: git holds no owner, link count or attribute, and one bit of a mode",
        "left out 1 path: git holds no empty folder",
        "left out the changes outside '/app', such as '/log'; the folder / has all",
    ]
    assert b"diff --git a/log b/log\n" in b"".join(Patch(store, before, after))
    for cwd, path in (b"/app/c", b"c/a.pyc"), (b"/app", b"c/a.pyc"), (b"/", b"app/c/a.pyc"):
        inside = replace(after, config=replace(after.config, cwd=cwd))
        assert b"+++ b/%s\n" % path in b"".join(Patch(store, before, inside))
    with pytest.raises(NotFound, match="'/ap' is in neither"):
        Patch(store, before, after, b"ap")
    with pytest.raises(InvalidInput, match="'/log' is not a folder"):
        Patch(store, before, after, b"log")


def test_long_files_go_as_binary_or_are_refused(store, states, tmp_path, monkeypatch):
    monkeypatch.setattr(git_patch, "MAX_TEXT_BYTES", 5)
    before, after = states({b"f": (0o644, b"1\n")}, new := {b"f": (0o644, b"longer\n")})
    assert b"literal 7" in (patch := b"".join(Patch(store, before, after)))
    assert apply(tmp_path / "old", patch) == new
    assert b"".join(Patch(store, before, after, binary=False)).endswith(b"Binary files a/f and b/f differ\n")
    monkeypatch.setattr(git_patch, "MAX_FILE_BYTES", 5)
    with pytest.raises(LimitExceeded, match="'f' is over"):
        list(Patch(store, before, after))


def test_only_what_changed_is_read(store, tmp_path, monkeypatch):
    many = {b"%d" % folder: {b"%d" % file: (0o644, b"x") for file in range(10)} for folder in range(100)}
    before = imported(store, write(tmp_path / "old", many))
    (tmp_path / "old/7/7").write_text("y")
    after, reads, node = imported(store, tmp_path / "old"), [], store.node
    monkeypatch.setattr(store, "node", lambda digest: reads.append(digest) or node(digest))
    patch = Patch(store, before, after)
    assert b"".join(patch).count(b"diff --git") == 1 and patch.notes() == []
    assert len(set(reads)) <= 12


def lines_run(work):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return count


@pytest.mark.parametrize("kinds", [2, 50, 10**9])
def test_work_grows_with_the_lines_even_where_nothing_lines_up(kinds):
    def cost(size):
        rng = random.Random(0)
        lines = [b"%d\n" % rng.randrange(kinds) for _ in range(size)]
        return lines_run(lambda: list(hunks(b"".join(lines), b"".join(rng.sample(lines, size)))))

    assert cost(4000) < 16 * cost(500)  # where a square would be 64


def test_many_scattered_edits_stay_separate_hunks():
    old = [b"%d\n" % number for number in range(20_000)]
    new = [b"edited\n" if number % 20 == 10 else line for number, line in enumerate(old)]
    assert [hunk.count(b"\n") for hunk in hunks(b"".join(old), b"".join(new))] == [9] * 1000
