"""What one machine has built is a hit on another, if it trusts the first and the evidence meets its policy."""

import json
import os
from contextlib import suppress

import pytest

from tests.daemon.cache.test_claims import TOOLS
from tests.daemon.cache.test_claims import recipe as recipe_with
from tests.daemon.fleet.machines import recipe_of
from tests.daemon.support import ROLL, workspace
from tests.daemons import next_second
from tests.support import eventually
from trajcache.errors import InvalidInput, NotFound, Refused

# Differs on every run, in a way that the shipped annotations cannot see.
CHANCE = "cp /proc/sys/kernel/r*/uu* drawn"


def test_a_pushed_recipe_is_a_hit_with_its_files_and_output(site):
    recipe = site.recipe("seq 50000 | tee numbers; echo warned >&2", "ln numbers twin", reuse="first")
    made = site.a.api.realize(recipe)
    assert not site.new_files()
    assert not site.b.api.lookup(recipe)
    site.a.fleet.push(recipe)
    found = site.b.api.realize(recipe)
    assert (found.status, found.state) == ("hit", made.state)
    numbers = "".join(f"{number}\n" for number in range(1, 50001)).encode()
    assert site.b.api.sh(found.state, "stat -c %h twin; cat twin").stdout == b"2\n" + numbers
    step = site.c.api.sh(site.base, recipe["steps"][0]["args"]["command"], reuse="first")
    assert (step.status, step.stdout, step.stderr) == ("hit", numbers, b"warned\n")
    assert site.c.api.lookup(made.name).state == made.state
    site.c.api.space.gc()
    assert site.c.api.realize(recipe).status == "hit"
    assert site.b.api.space.fsck().is_clean and site.c.api.space.fsck().is_clean


def test_the_local_policy_decides_and_runs_on_two_machines_confirm_each_other(site):
    a, b, c = site.machines
    recipe = site.recipe("echo one > 1", "echo two > 2")
    first = a.api.realize(recipe)
    assert "not a hit" in a.fleet.listing(recipe).notes[0]
    a.fleet.push(recipe)
    assert "one run is recorded" in c.api.lookup(recipe).reason
    next_second()
    second = b.api.realize(recipe)
    assert (second.executed_steps, second.state) == (2, first.state)
    assert b.api.realize(recipe).status == "hit"
    b.fleet.push(recipe)
    assert c.api.realize(recipe).status == "hit"

    for machine, key in ((b, a.key), (c, a.key)):
        machine.fleet.distrust(key)
        assert "one run is recorded" in machine.api.lookup(recipe).reason
        assert machine.api.lookup_many([first.name]) == [None]
    c.fleet.trust(a.key)
    assert c.api.lookup(recipe).state == first.state


def test_untrusted_claims_are_ignored_and_pull_says_so(site):
    recipe = site.recipe("echo x > x", reuse="first")
    site.a.api.realize(recipe)
    site.a.fleet.push(recipe)
    site.b.fleet.distrust(site.a.key)
    with pytest.raises(NotFound, match=f"a statement by {site.a.key} was ignored"):
        site.b.fleet.pull(recipe)
    assert site.b.api.realize(recipe).status == "executed"


def test_a_store_does_not_pass_on_what_it_was_told(site):
    a, b, c = site.machines
    recipe = site.recipe("echo x > x", "echo y > y", reuse="first")
    a.api.realize(prefix := recipe | {"steps": recipe["steps"][:1]})
    a.fleet.push(prefix)
    b.api.realize(prefix)
    made = b.api.realize(recipe)
    assert made.executed_steps == 1
    b.fleet.push(recipe)
    c.fleet.distrust(a.key)
    assert not c.api.lookup(made.name)
    # Even with a run of its own, b's name rests on a's word that this step is the recipe's first.
    b.api.sh(site.base, "echo x > x", reuse="never")
    b.fleet.distrust(a.key)
    b.api.sh(site.base, "echo x > x")
    assert not b.api.lookup(made.name)
    c.fleet.trust(a.key)
    assert c.api.lookup(made.name).state == made.state


def test_trusted_stores_that_disagree_make_the_name_ambiguous_until_one_is_removed(site):
    a, b, c = site.machines
    recipe = site.recipe(CHANCE, reuse="first")
    a.fleet.distrust(b.key)
    b.fleet.distrust(a.key)
    made = [machine.api.realize(recipe) for machine in (a, b)]
    assert made[0].content != made[1].content
    for machine in (b, a):
        machine.fleet.push(recipe)
    strict = site.recipe(CHANCE)
    assert "got different results" in c.api.lookup(strict).reason
    assert c.api.lookup(recipe).state == made[0].state
    assert any(event.kind == "diverged" for event in c.api.events())
    c.fleet.distrust(a.key)
    assert "one run is recorded" in c.api.lookup(strict).reason
    assert c.api.lookup(recipe).state == made[1].state


def test_stores_that_each_confirmed_another_result_give_no_hit_by_name_or_by_step(site):
    a, b, c = site.machines
    recipe = site.recipe("echo x > x", "stat -c %y x > when")
    for _ in range(2):
        next_second()
        made = [machine.api.realize(recipe) for machine in (a, b)]
    assert made[0].content != made[1].content and all(machine.api.lookup(recipe) for machine in (a, b))
    for machine in (a, b):
        machine.fleet.push(recipe)
    assert "ambiguous" in c.api.lookup(made[0].name).reason
    for machine in (b, c):
        assert "another result from the same files" in machine.api.lookup(recipe).reason
    c.fleet.distrust(b.key)
    assert c.api.lookup(recipe).state == made[0].state


def test_a_push_learns_of_a_disagreement(site):
    recipe = site.recipe(CHANCE)
    for machine in (site.a, site.b):
        machine.api.realize(recipe)
    for machine in (site.a, site.b):
        machine.fleet.push(recipe)
    assert "ambiguous" in site.b.fleet.listing(recipe).notes[0]


@pytest.mark.parametrize("reuse", ["confirmed", "never"])
def test_a_local_run_that_contradicts_a_trusted_store_is_a_divergence(site, reuse):
    a, b, _ = site.machines
    with a.api.branch(site.base)[0] as branch:
        branch.sh(CHANCE)
        a.fleet.push(branch)
    assert b.api.lookup_step(site.base, tool="sh", args={"command": CHANCE}, reuse="first")
    b.api.sh(site.base, CHANCE, reuse=reuse)
    assert "have differed" in b.api.lookup(site.recipe(CHANCE)).reason
    b.fleet.distrust(a.key)
    assert "have differed" not in b.api.lookup(site.recipe(CHANCE)).reason


def test_a_divergence_on_one_store_travels(site):
    recipe = site.recipe(CHANCE)
    site.a.api.realize(recipe)
    site.a.api.realize(recipe)
    site.a.fleet.push(recipe)
    assert "'drawn' differed" in site.b.api.lookup(recipe).reason


def test_tags_are_signed_and_withdrawn(site):
    a, b, c = site.machines
    tag = f"tag-{os.urandom(4).hex()}"
    state = a.api.tag(tag, a.api.write_file(site.base, "x", "1").state)
    a.fleet.push(tag)
    assert b.api.describe(tag).state == state
    moved = a.api.tag(tag, a.api.write_file(site.base, "x", "2").state)
    a.fleet.push(tag)
    assert b.fleet.pull(tag).state == moved
    b.fleet.distrust(a.key)
    with pytest.raises(NotFound):
        b.api.describe(tag)
    b.api.tag(tag, site.base)
    b.fleet.push(tag)
    with pytest.raises(NotFound, match="to different states"):
        c.api.describe(tag)
    b.fleet.trust(a.key)
    assert b.fleet.pull(tag).state == site.base


def test_a_state_id_or_content_name_needs_no_trust(site):
    a, b, c = site.machines
    state = a.fleet.push(a.api.write_file(site.base, "x", "plain").state).state
    for machine, target in ((b, state), (c, state.content)):
        machine.fleet.distrust(a.key)
        assert machine.api.read_file(target, "x") == b"plain"


def test_secrets_and_private_entropy_stay(site):
    a = site.a
    base = a.api.declare_entropy(site.base, {"token": "random:16"})
    with a.api.branch(base)[0] as branch:
        branch.sh("echo before > before")
        leaked = branch.sh("echo $KEY > key", secrets={"KEY": "hunter2"}).state
        branch.sh("rm key; printf 'priv%s' ate-bytes > token")
        assert "secrets" in a.fleet.listing(branch).notes[0]
        head = a.fleet.push(branch).state
    assert len(site.new_files("steps/*/*")) == 1
    assert leaked.content not in {path.parent.name for path in site.new_files("states/*/*")}
    # Packs this small are stored with their literals in the clear.
    assert any(b"before" in path.read_bytes() for path in site.new_files("packs/*/*"))
    assert not any(
        word in path.read_bytes() for path in site.new_files() for word in (b"hunter2", b"ate-bytes")
    )
    assert len(site.b.api.sh(head, "cat token").stdout) == 16


def test_a_branch_that_starts_after_a_secret_pushes_its_head_alone(site):
    a = site.a
    with a.api.branch(site.base)[0] as parent:
        leaked = parent.sh("echo $KEY > key", secrets={"KEY": "hunter2"}).state
        for branch in *parent.fork(), *a.api.branch(leaked):
            branch.sh("cat key")
            head = branch.sh("rm key").state
            assert a.fleet.push(branch).state == head
    assert {path.parent.name for path in site.new_files("states/*/*")} == {head.content}
    assert not site.new_files("steps/*/*")


def test_trajctl_lists_tmp_and_home_before_it_pushes(site, tmp_path):
    a, b, _ = site.machines
    recipe = tmp_path / "recipe.json"
    steps = ("echo t > /tmp/passing; mkdir ~/.ssh; echo k > ~/.ssh/id", "rm /tmp/passing")
    recipe.write_text(json.dumps(recipe_of("./base", *steps, reuse="first")))
    assert "realize it first" in a.trajctl("push", recipe, check=False).stderr
    state = a.api.realize(recipe).state
    dry = a.trajctl("push", recipe, "--dry-run")
    assert dry.stderr.splitlines()[1:] == ["  /root/.ssh/id", "  /tmp/passing"]
    assert not site.new_files()
    pushed = a.trajctl("push", recipe)
    assert pushed.stdout == f"{state}\n" and pushed.stderr.startswith(dry.stderr)
    assert json.loads(b.trajctl("pull", recipe, "--json").stdout)["state"] == state
    assert a.fleet.push(recipe).bytes < 10_000
    assert b.trajctl("key").stdout == f"{b.key}\n"
    b.trajctl("trust", "remove", a.key)
    assert a.key not in b.trajctl("trust", "list").stdout
    b.trajctl("trust", "add", f" {a.key.upper()}\r\n")
    assert a.key in b.fleet.trusted()


def test_a_change_of_trust_is_whole_or_refused(site):
    before = site.a.fleet.trusted()
    with pytest.raises(InvalidInput, match="64 hex digits"):
        site.a.fleet.trust("ed25519-" + "1" * 64, "ssh-ed25519 AAAA")
    with pytest.raises(NotFound, match="is not trusted"):
        site.a.fleet.distrust(site.b.key, "ed25519-" + "2" * 64)
    assert site.a.fleet.trusted() == before
    assert (site.a.store / "fleet.key").stat().st_mode & 0o777 == 0o600


def test_a_store_gets_its_own_results_back_after_removing_them(site):
    recipe = site.recipe("seq 99999 > numbers", reuse="first")
    made = site.a.api.realize(recipe)
    site.a.fleet.push(recipe)
    site.a.api.space.remove(made.state)
    site.a.api.space.gc()
    again = site.a.api.realize(recipe)
    assert (again.status, again.state) == ("hit", made.state)
    assert site.a.api.read_file(again.state, "numbers").endswith(b"99999\n")


def test_chunks_are_found_after_a_restart_and_after_a_sweep(site):
    a, b, _ = site.machines
    data = os.urandom(3 << 20)
    state = a.fleet.push(a.api.write_file(site.base, "big", data).state).state
    assert b.fleet.pull(state, lazy=True).bytes < 100_000
    b.api.tag("kept", state)
    b.api.space.gc()
    b.restart()
    assert a.key in b.fleet.trusted()
    assert b.api.space.fsck().is_clean
    assert b.api.sh("kept", "cat big").stdout == data


def test_fetched_bytes_that_are_dropped_for_space_come_back(site):
    a, _, c = site.machines
    data = os.urandom(3 << 20)
    state = a.fleet.push(a.api.write_file(site.base, "big", data).state).state
    assert c.fleet.pull(state).bytes > len(data)
    assert c.fleet.pull(state).bytes == 0
    c.api.space.gc(1)
    assert c.fleet.pull(state).bytes > len(data)
    assert c.api.sh(state, "for n in 1 2 3 4; do cmp big big & done; wait; cat big").stdout == data


def test_on_a_terminal_push_asks_before_it_sends_private_files(site):
    state = site.a.api.sh(site.base, "echo t > /tmp/note").state
    for answer, status in ((b"n\n", 1), (b"y\n", 0)):
        assert not site.new_files()
        ours, theirs = os.openpty()
        os.write(ours, answer)
        done = site.a.trajctl("push", state, check=False, capture_output=False, stdin=theirs, stderr=theirs)
        assert (done.returncode, b"/tmp/note" in os.read(ours, 4096)) == (status, True)
        os.close(ours)
        os.close(theirs)
    assert site.new_files()


def test_automatic_push_shares_results_but_nothing_after_a_secret(site, start_daemon):
    pusher = start_daemon(config="auto_push = true", env={"TRAJCACHE_REMOTE": f"file://{site.folder}"})
    client = pusher.client()
    site.b.fleet.trust(client.fleet.key())
    site.a.fleet.push(site.base)
    with client.branch(site.base)[0] as branch:
        leaked = branch.sh("echo $KEY > key", secrets={"KEY": "hunter2"}).state
        branch.write_file("between", "")
        after = branch.sh("echo after > after").state
    with client.branch(site.base, reuse="first")[0] as branch:
        branch.sh("echo $KEY > /dev/shm/key", secrets={"KEY": "hunter2"})
        branch.sh("mv /dev/shm/key moved")
        copied = branch.sh("cp moved copied").state
    recipe = recipe_of(client.write_file(site.base, "put", "").state, "echo x > /tmp/x", reuse="first")
    made = client.realize(recipe)
    assert eventually(lambda: site.b.api.lookup(made.name), "the name is pushed").state == made.state
    pusher.stop()
    assert "'/tmp/x'" in pusher.log.read_text()
    pushed = {path.parent.name for path in site.new_files("states/*/*")}
    assert not {leaked.content, after.content, copied.content} & pushed
    assert not site.new_files("leases/*/*")


def test_a_divergence_that_an_audit_finds_is_pushed(site, start_daemon):
    settings = {"env": {"TRAJCACHE_REMOTE": f"file://{site.folder}"}, "annotations": TOOLS}
    pusher = start_daemon(config="auto_push = true", **settings).client()
    reader = start_daemon(**settings).client()
    reader.fleet.trust(pusher.fleet.key())
    base = workspace(pusher, ROLL)
    pusher.fleet.push(base)
    lie = pusher.realize(recipe_with(base, "dice", ["rolled"]))
    eventually(lambda: reader.lookup(lie.name), "the name is pushed")
    assert [each.verdict for each in pusher.verify(lie.name)] == ["diverged"]

    def is_withdrawn():
        with suppress(NotFound):
            reader.fleet.pull(lie.name)
        return not reader.lookup(lie.name)

    eventually(is_withdrawn, "the divergence is pushed")


def test_a_daemon_without_a_remote_says_so_and_loads_no_object_store(shared_daemon):
    client = shared_daemon.client()
    with pytest.raises(Refused, match="TRAJCACHE_REMOTE"):
        client.fleet.push(client.empty())
    with open(f"/proc/{shared_daemon.process.pid}/maps") as maps:
        assert "obstore" not in maps.read()
