"""A recipe that is sent again is not checked again, and is still a hit only while it should be."""

import json

from tests.daemon.support import workspace
from tests.support import eventually


def known_hit(client, recipe, **options):
    state = client.realize(recipe, **options).state
    assert [client.lookup(recipe, **options).state for _ in range(2)] == [state] * 2
    return state


def touch(base):
    return {"base": base, "reuse": "first", "steps": [{"argv": ["touch", "made"]}]}


def test_a_tag_that_has_moved_is_another_base(shared_daemon):
    client = shared_daemon.client()
    client.tag("moving", first := workspace(client))
    state = known_hit(client, touch("moving"))
    client.tag("moving", workspace(client))
    assert not client.lookup(touch("moving"))
    client.tag("moving", first)
    assert client.lookup(touch("moving")).state == state


def test_a_removed_result_is_a_miss(client):
    recipe = touch(workspace(client))
    client.space.remove(known_hit(client, recipe))
    assert not client.lookup(recipe)


def test_a_plain_command_lapses_with_the_date(daemon, client):
    recipe = {"base": workspace(client), "steps": [{"argv": ["sh", "-c", "ls -l"]}]}
    known_hit(client, recipe)
    daemon.skip(86_400)
    assert not client.lookup(recipe)


def test_an_edited_tool_is_another_step(start_daemon):
    def tools(name):
        return {"tools": {"make": {"args": {}, "run": ["touch", name], "deterministic": True}}}

    daemon = start_daemon(annotations=tools("old"))
    client = daemon.client()
    recipe = {"base": workspace(client), "steps": [{"tool": "make"}]}
    known_hit(client, recipe)
    (daemon.folder / "tools.json").write_text(json.dumps(tools("newer")))
    eventually(lambda: not client.lookup(recipe), "the tools have been read again")
    assert client.read_file(client.realize(recipe).state, "newer") == b""
