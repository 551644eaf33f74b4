"""What a state keeps from one step to the next, on both drivers."""

import io
import os
import tarfile

import pytest

from tests.daemon.support import workspace
from tests.support import require_root
from trajcache.errors import InvalidInput, NotFound, Refused

COMMIT = "git -c user.name=test -c user.email=test@example.invalid commit -q"

# Each case is steps that set a trap, and a last step whose output shows whether it sprang.
CASES = {
    "a deletion lasts": (["touch stays goes", "rm goes"], "echo *", "stays"),
    "a remade folder is empty": (
        ["mkdir -p lib/x; touch lib/x/old", "rm -r lib; mkdir -p lib/x; touch lib/x/new"],
        "find lib -type f",
        "lib/x/new",
    ),
    "an inherited folder can be renamed": (
        ["mkdir -p a/b; echo in >a/b/c", 'python3 -c \'import os; os.rename("a", "z")\''],
        "echo *; cat z/b/c",
        "z\nin",
    ),
    "hard links stay joined and copies apart": (
        ["echo a >one; ln one two; cp one copy", "echo b >>one"],
        "cat two copy; stat -c %h two",
        "a\nb\na\n2",
    ),
    "make sees an edit and then nothing to do": (
        ["printf 'o: i\\n\\tcp i o\\n' >Makefile; echo 1 >i; make -s", "sleep 0.05; echo 2 >i", "make -s"],
        "cat o; make -q; echo $?",
        "2\n0",
    ),
    "git's index still matches": (
        [f"git init -q; echo 1 >f; git add f; {COMMIT} -m 1", "echo 2 >f; git diff >p; git checkout -q f"],
        "git apply --index p && cat f",
        "2",
    ),
    "git sees a same-size replacement": (
        [
            f"git init -q; echo 1 >c; echo 2 >n; touch -d @1500000000 c n; git add c; {COMMIT} -m 1",
            "sleep 1.1; mv n c",
        ],
        f"{COMMIT} -am 2; git show HEAD:c",
        "2",
    ),
    "xattrs and capabilities last": (
        ["touch t; setfattr -n user.k -v v t; setcap cap_chown=p t"],
        "getfattr --only-values -n user.k t; echo; getcap t",
        "v\nt cap_chown=p",
    ),
    "owners and special bits last": (
        ["touch s; chown 77:78 s; chmod 4711 s; mkdir -m 1777 d"],
        "stat -c '%a %u %g' s d",
        "4711 77 78\n1777 0 0",
    ),
    "holes stay holes": (
        ["truncate -s 32M h; printf x >>h", "printf y >>h"],
        "tail -c 2 h; echo; [ $(stat -c %b h) -lt 2048 ] && echo small",
        "xy\nsmall",
    ),
    "a read after an edit is not the old read": (
        ["echo old >f", "cat f", "sed -i s/old/new/ f"],
        "cat f",
        "new",
    ),
    "odd names and kinds last": (
        ["touch $'\\xff\\n'; mkfifo p; ln -s nowhere l; mkdir e"],
        "ls -b | tr '\\n' ' '; stat -c %F p e; readlink l",
        "e l p \\377\\n fifo\ndirectory\nnowhere",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_step_finds_what_the_last_one_left(each_driver, case):
    require_root()
    steps, probe, expected = CASES[case]
    client = each_driver.client()
    [branch] = client.branch(client.empty(), reuse="first")
    for step in steps:
        result = branch.exec(["bash", "-ec", step])
        assert result.ok, result.stderr
    assert branch.exec(["bash", "-c", probe]).stdout.decode().strip() == expected


def test_both_drivers_give_the_same_files_one_content_name(shared_daemons):
    require_root()
    names = set()
    for driver in ("overlay", "fuse"):
        client = shared_daemons(driver).client()
        [branch] = client.branch(client.empty())
        for number, (case, (steps, _, _)) in enumerate(CASES.items()):
            for step in steps if "git" not in case else ():
                assert branch.exec(["bash", "-ec", f"mkdir -p {number}; cd {number}; {step}"]).ok
        names.add(branch.head().content)
    assert len(names) == 1


@pytest.mark.parametrize("command", ["ls -R; cat unique", "touch /tmp/t t; rm /tmp/t t", ": >>unique"])
def test_a_step_that_leaves_no_trace_returns_its_own_state(each_driver, command):
    client = each_driver.client()
    base = workspace(client)
    assert client.sh(base, command).state == base


def test_touch_alone_is_a_change_of_stamp(each_driver):
    client = each_driver.client()
    base = workspace(client)
    touched = client.sh(base, "sleep 0.02; touch unique").state
    assert touched != base
    assert touched.content == base.content


def test_two_spellings_of_one_edit_converge(each_driver):
    client = each_driver.client()
    base = workspace(client, {"f": "old\n"})
    one = client.sh(base, "sleep 0.02; echo new >f", reuse="first").state
    assert client.sh(base, "sed -i s/old/new/ f", reuse="first").state == one
    assert client.write_file(base, "f", "new\n").state == one


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("echo 1 >a; sleep 0.03; echo 1 >b", "echo 1 >b; sleep 0.03; echo 1 >a"),
        ("echo 1 >a", "echo 1 >a; touch -d @5 a"),
        ("echo 1 >a; touch -d @5 a", "echo 1 >a"),
        ("echo 1 >a", "echo 1 >a; sleep 0.02; touch b"),
    ],
)
def test_a_state_is_not_adopted_when_its_times_mean_something_else(each_driver, first, second):
    client = each_driver.client()
    base = workspace(client, {"a": "", "b": ""})
    one, other = (client.sh(base, command, reuse="first").state for command in (first, second))
    assert one.content == other.content
    assert one != other


def test_eight_mounts_have_one_name_and_eight_machine_ids(each_driver, tmp_path):
    client = each_driver.client()
    (tmp_path / "id").write_text("0" * 32)
    base = client.import_path(tmp_path, entropy={"id": "machine-id"})
    mounts = [client.mount(base) for _ in range(8)]
    ids = {(mount.path / "id").read_text() for mount in mounts}
    assert {client.commit(mount.path).state for mount in mounts} == {base}
    for mount in mounts:
        client.unmount(mount.path)
    assert len(ids) == 8


def test_a_commit_advances_its_branch_unless_that_has_moved(each_driver):
    client = each_driver.client()
    [branch] = client.branch(workspace(client))
    with client.mount(branch) as mount:
        (mount.path / "a").write_text("1")
        with pytest.raises(Refused, match="uncommitted"):
            client.unmount(mount.path)
        assert client.commit(mount.path).state == branch.head()
        moved = branch.sh("echo 2 >b").state
        (mount.path / "c").write_text("3")
        with pytest.raises(Refused, match="has moved") as refusal:
            client.commit(mount.path)
    assert branch.head() == moved
    assert client.read_file(str(refusal.value).split()[5].rstrip(","), "c") == b"3"


def test_a_put_cannot_leave_the_state(each_driver, tmp_path):
    client = each_driver.client()
    [branch] = client.branch(workspace(client))
    branch.sh(f"ln -s {tmp_path} out; ln -s ../../../etc up; mkfifo pipe")
    client.write_file(branch, "out/f", "inside")
    assert os.listdir(tmp_path) == []
    assert branch.sh(f"cat {tmp_path}/f").stdout == b"inside"
    head = branch.head()
    for path in ("up/passwd", "/etc/passwd", "pipe", "unique/f"):
        with pytest.raises(InvalidInput, match="cannot put"):
            client.write_files(branch, {"fine": "", path: ""})
    assert branch.head() == head


def test_targets_are_found_by_every_spelling(shared_daemon):
    client = shared_daemon.client()
    base = workspace(client)
    [branch] = client.branch(base)
    later = branch.sh("sleep 0.02; touch unique").state
    client.tag(tag := f"v/{base[:8]}", later)
    spellings = {base: base, base.content: base, base[:16]: base, later[:75]: later, tag: later}
    spellings |= {branch.id: later, branch.id[:20]: later, f"{branch.id}@0": base}
    assert {text: client.describe(text).state for text in spellings} == spellings
    with pytest.raises(InvalidInput, match="ambiguous"):
        client.describe(base.content + ".")
    with pytest.raises(InvalidInput, match="ambiguous"):
        client.describe(client.branch(base, 2)[0].id[:-1])
    for unknown in ("no-such-tag", "0" * 64, "b-0000", "p-0000", f"{branch.id}@2"):
        with pytest.raises(NotFound):
            client.describe(unknown)


@pytest.mark.parametrize("driver", ["overlay", "fuse"])
def test_everything_is_there_after_a_restart(start_daemon, driver):
    require_root()
    daemon = start_daemon(driver=driver)
    client = daemon.client()
    client.tag("start", base := workspace(client))
    recipe = {"base": "start", "reuse": "first", "steps": [{"argv": ["touch", "built"]}]}
    realized = client.realize(recipe)
    taken, idle = client.branch(realized, 2)
    result = taken.sh("seq 2000 | tee numbers", reuse="first")
    history, newest = client.log(taken), list(client.events())[-1].sequence
    daemon.restart()
    assert client.tags() == {"start": base}
    assert client.lookup(realized.name).state == realized.state
    assert client.log(taken) == history
    again = idle.sh("seq 2000 | tee numbers", reuse="first")
    assert (again.status, again.state, again.stdout) == ("hit", result.state, result.stdout)
    assert [event.sequence for event in client.events(after=newest)] == [newest + 1]
    client.export(idle, archive := io.BytesIO())
    with tarfile.open(fileobj=io.BytesIO(archive.getvalue())) as tar:
        assert {os.path.normpath(name) for name in tar.getnames()} >= {"built", "numbers"}


def test_a_hidden_host_folder_is_empty_in_a_workspace(shared_daemon, start_daemon):
    hiding = start_daemon(hidden_folders=["/usr/include"])
    for daemon, is_shown in ((shared_daemon, True), (hiding, False)):
        client = daemon.client()
        assert client.exec(client.empty(), ["test", "-e", "/usr/include/stdio.h"]).ok == is_shown


@pytest.mark.parametrize("tag", ["base.json", "deadbeef", "p-abcd", "two words", "-x"])
def test_a_tag_that_would_be_taken_for_something_else_is_refused(client, tag):
    with pytest.raises(InvalidInput, match="cannot be a tag"):
        client.tag(tag, client.empty())
