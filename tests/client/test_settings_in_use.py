"""A daemon that is already running never ignores a setting in silence."""

import json
import shutil

import pytest

from tests.client.client_support import Trajctl, environment
from tests.support import CHECKOUT, eventually
from trajcache import Client, Refused

TOOLS = {"tools": {"greet": {"run": ["echo", "hello"]}, "part": {"run": ["echo", "bye"]}}}


@pytest.fixture
def own(tmp_path):
    trajctl = Trajctl(tmp_path / "store")
    yield trajctl
    trajctl("shutdown")


@pytest.fixture
def tools(tmp_path):
    (path := tmp_path / "my tools.json").write_text(json.dumps(TOOLS))
    return path


def test_annotations_start_a_daemon_that_follows_an_edit_and_refuses_another_file(own, tools, tmp_path):
    examples = shutil.copytree(CHECKOUT / "examples", tmp_path / "examples", ignore=lambda *_: ["node"])
    option = ("--annotations", "examples/agent-tools.json")
    said = own(*option, "run", "examples/setup.json", "--twice", cwd=tmp_path).stderr
    assert b"run 1: executed" in said and b"run 2: hit" in said and b"speedup: " in said
    line = own.refuses("tag", "--annotations", tools)
    assert "other annotations" in line and tools.name in line and "trajctl shutdown" in line
    shutil.copy(tools, examples / "agent-tools.json")
    assert b"greet" in own(*option, "annotations", cwd=tmp_path).stdout


def test_each_variable_is_compared(own, tmp_path):
    (config := tmp_path / "config.toml").write_text('reuse = "first"')
    env = own.env | {"TRAJCACHE_CONFIG": str(config), "TRAJCACHE_DRIVER": "fuse"}
    own("tag", env=env)
    own("tag", env=env | {"TRAJCACHE_DRIVER": "auto"})
    own("tag", env=env | {"TRAJCACHE_CONFIG": "config.toml"}, cwd=tmp_path)
    for name, value in {"TRAJCACHE_DRIVER": "overlay", "TRAJCACHE_REMOTE": f"file://{tmp_path}/r"}.items():
        assert name in own.refuses("branch", "any", env=env | {name: value})
    config.write_text('reuse = "never"')
    assert "TRAJCACHE_CONFIG" in own.refuses("tag", env=env)


def test_a_daemon_started_by_hand_is_asked_for_its_tools(start_daemon, tools, monkeypatch):
    daemon = start_daemon(annotations=tools)
    tools.write_text(json.dumps({"tools": dict(reversed(TOOLS["tools"].items()))}, indent=2), "utf-8-sig")
    env = environment(TRAJCACHE_STORE=daemon.store, TRAJCACHE_ANNOTATIONS=tools, TRAJCACHE_DRIVER="auto")
    daemon.trajctl("tag", env=env)
    monkeypatch.setenv("TRAJCACHE_ANNOTATIONS", str(tools))
    assert (at_work := daemon.client()).tags() == {}
    (other := tools.with_name("other.json")).write_text(json.dumps(TOOLS).replace("hello", "hi"))
    monkeypatch.setenv("TRAJCACHE_ANNOTATIONS", str(other))
    with Client(daemon.address) as late, pytest.raises(Refused, match="other annotations"):
        late.tags()
    shutil.copy(other, tools)
    assert at_work.tags() == daemon.client().tags() == {}


def test_serve_becomes_the_daemon(own, tools, tmp_path):
    with own.start(
        "--annotations", tools, "serve", "--driver", "fuse", "--store", tmp_path / "store"
    ) as daemon:
        try:
            eventually((tmp_path / "store/address").exists, "it serves")
            assert b"greet" in own("annotations").stdout
        finally:
            daemon.terminate()
        assert b"with the fuse driver" in daemon.communicate()[1] and daemon.returncode == 0
