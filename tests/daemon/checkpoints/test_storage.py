"""A checkpoint is stored, named, evicted, checked and shared like any other state, except when it must not be."""

import msgspec
import pytest
from msgspec.structs import replace

from tests import criu_support
from tests.daemon.checkpoints.programs import SHELL, in_background, out
from tests.daemon.fleet.machines import recipe_of
from trajcache.errors import InvalidInput, NotFound, Refused
from trajcached.fleet.remote_packs import Manifest, manifest_path


def test_a_recipe_that_keeps_its_processes_is_set_up_once(daemon):
    client = daemon.client()
    recipe = recipe_of(client.empty(), "echo $SRANDOM >file", SHELL.start, SHELL.read, keep_processes=True)
    assert not client.lookup(recipe).hit
    first, again = client.realize(recipe), client.realize(recipe)
    assert (first.executed_steps, again.executed_steps) == (3, 0)
    assert again.state == first.state == client.lookup(recipe).state
    [value] = {SHELL.value(branch) for branch in client.branch(first.state, 2)}

    plain = client.realize({**recipe, "keep_processes": False, "reuse": "first"})
    assert plain.name != first.name and not client.describe(client.branch(plain.state)[0]).branch.live
    longer = client.realize(recipe_of(first.state, SHELL.adding("_more"), keep_processes=True))
    assert SHELL.value(client.branch(longer.state)[0]) == f"{value}_more"
    assert client.realize({**recipe, "reuse": "never"}).state != first.state
    with pytest.raises(InvalidInput, match="`first` or `never`"):
        client.realize({**recipe, "reuse": "confirmed"})
    with pytest.raises(Refused, match=r"keep_processes, but no checkpoint was taken: .* is listing"):
        listing = (
            "python3 -Sc 'import os, time; next(x := os.scandir(\"/tmp\")); os.fork() or time.sleep(99)'"
        )
        client.realize(recipe_of(client.empty(), f"touch /tmp/a /tmp/b; {listing}", keep_processes=True))


def test_a_recipe_in_which_the_kernel_killed_a_process_is_not_named(daemon):
    client = daemon.client()
    recipe = recipe_of(
        client.empty(), f"python3 -Sc 'bytearray(200 << 20)'; {SHELL.start}", keep_processes=True
    )
    recipe["steps"][0]["memory_bytes"] = 100 << 20
    assert SHELL.value(client.branch(client.realize(recipe).state)[0])
    assert not client.lookup(recipe).hit


def test_a_recipe_whose_processes_read_an_entropy_region_is_not_named(daemon):
    client = daemon.client()
    base = client.declare_entropy(client.empty(), {"id": "uuid"})
    recipe = recipe_of(base, f"cat id >/dev/null; {SHELL.start}", keep_processes=True)
    assert SHELL.value(client.branch(client.realize(recipe).state)[0])
    assert not client.lookup(recipe).hit


def test_later_checkpoints_cost_their_new_pages_and_eviction_spares_those_in_use():
    with criu_support.daemon(config="retention_days = 0") as daemon:
        client = daemon.client()
        branch = SHELL.on(client)
        in_background(branch, "import os; ballast = os.urandom(16 << 20)")
        sizes, states = [client.space.usage().objects], []
        for word in "abc":
            SHELL.add(branch, word)
            states.append(branch.checkpoint())
            sizes.append(client.space.usage().objects)
        assert sizes[1] - sizes[0] > 16 << 20 and sizes[3] - sizes[1] < 3 << 20
        value = SHELL.value(branch)
        client.tag("last", states[-1])
        branch.release()
        daemon.restart()
        client.space.gc(0)
        with pytest.raises(NotFound):
            client.branch(states[0])
        assert client.space.fsck().is_clean
        [restored] = client.branch("last")
        assert SHELL.value(restored) == value

        restored.release()
        client.untag("last")
        client.space.gc(0)
        assert client.space.usage().objects < sizes[0] + (4 << 20)


def test_a_checkpoint_is_pushed_only_by_name_and_restored_only_with_leave(tmp_path):
    def machine(config=""):
        return criu_support.daemon(config=f'remote = "file://{tmp_path}"\nauto_push = true\n{config}')

    def remote_bytes():
        return sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())

    with machine() as maker:
        client = maker.client()
        key, recipe = client.fleet.key(), recipe_of(client.empty(), SHELL.start, keep_processes=True)
        state = client.realize(recipe).state
        [branch] = client.branch(state, checkpoints=True)
        value = out(branch, f"echo note >file; {SHELL.read}")
        files = client.fleet.push(branch).state
        assert files != branch.head() and "push" in client.fleet.listing(branch).notes[0]
        maker.restart()  # it sends all that was waiting
        assert remote_bytes() < 100_000
        assert client.fleet.push(recipe).state == state and remote_bytes() > 500_000
        assert "it needs keeper=" in client.fleet.memory(state, {"keeper": "another"}).obstacles[0]
        with pytest.raises(Refused, match="make a branch of it"):
            client.fleet.restore_memory(state, tmp_path / "image")

    with machine() as stranger:
        client = stranger.client()
        client.fleet.trust(key)
        assert client.read_file(files, "file") == b"note\n"
        with pytest.raises(Refused, match="not in the setting `checkpoint_keys`"):
            client.branch(state)
        own = client.realize(recipe_of(client.empty(), SHELL.start, keep_processes=True))
        assert own.state != state and client.lookup(recipe).state == own.state

    # Whoever can write to the remote can put a state there, but cannot sign it.
    manifest = msgspec.msgpack.decode((tmp_path / manifest_path(state)).read_bytes(), type=Manifest)
    forged = replace(manifest.state, config=replace(manifest.state.config, cwd=b"/tmp"))
    (tmp_path / manifest_path(forged.id)).parent.mkdir(exist_ok=True)
    (tmp_path / manifest_path(forged.id)).write_bytes(msgspec.msgpack.encode(replace(manifest, state=forged)))

    with machine(f'checkpoint_keys = ["{key}"]') as friend:
        client = friend.client()
        client.fleet.trust(key)
        assert client.realize(recipe_of(client.empty(), SHELL.start, keep_processes=True)).state == state
        assert SHELL.value(client.branch(state)[0]) == value
        with pytest.raises(Refused, match="its signature is wrong"):
            client.branch(forged.id)
        assert client.space.fsck().is_clean


def test_a_step_that_changes_no_file_still_starts_its_processes_in_a_recipe_that_keeps_them():
    tools = {"serve": {"args": {}, "run": ["sh", "-c", "sleep 999 >/dev/null 2>&1 &"], "mutates": False}}
    with criu_support.daemon(annotations={"tools": tools}) as daemon:
        client = daemon.client()
        recipe = recipe_of(client.empty(), "touch file", reuse="first")
        client.realize(recipe)
        recipe |= {"steps": [*recipe["steps"], {"tool": "serve"}], "keep_processes": True}
        assert not client.lookup(recipe).hit
        realized = client.realize(recipe)
        assert realized.executed_steps == 1 and client.describe(client.branch(realized.state)[0]).branch.live
