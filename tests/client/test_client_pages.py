"""The manual's commands and code, and the examples, run as they are written."""

import json
import re
import shutil
import subprocess
import sys

import click
import pytest

from tests import pages
from tests.client.client_support import environment
from tests.support import CHECKOUT, require_programs
from trajcache.cli.commands import COMMANDS
from trajcache.cli.frame import trajctl as trajctl_root


@pytest.fixture
def run(trajctl, tmp_path):
    require_programs("make")
    shutil.copytree(CHECKOUT / "examples", tmp_path / "examples")

    def run(*command, env=trajctl.env):
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def blocks(page, language):
    return "\n".join(pages.blocks(page, language))


def examples_in_help(command, context):
    yield command.examples
    names = [name for section in COMMANDS.values() for name in section] if command is trajctl_root else None
    for name in names or getattr(command, "commands", ()):
        yield from examples_in_help(command.get_command(context, name), context)


def test_every_command_that_is_shown_has_the_options_that_it_is_given():
    """Also those that no test can run, as they need a bucket, systemd or a second machine."""
    context = click.Context(trajctl_root)
    texts = [page.read_text() for page in (CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md"))]
    shown = "\n".join([*texts, *examples_in_help(trajctl_root, context)]).replace("\\\n", " ")
    lines = re.findall(r"(?m)(?:^ *|[`(|&!$] ?|sudo )trajctl ([a-z][^`|()#;\n]*)", shown)
    assert len(lines) > 200
    for line in lines:
        command, words = trajctl_root, re.sub("'[^']*'", "''", line).partition(" -- ")[0].split()
        while isinstance(command, click.Group) and words and re.fullmatch("[a-z]+", words[0]):
            command = command.get_command(context, words.pop(0))
            assert command, line
        known = {name for each in command.get_params(context) for name in each.opts + each.secondary_opts}
        given = {word.partition("=")[0] for word in words if re.match("--?[a-zA-Z]", word)}
        assert given <= known or command.name == "serve", line


def test_the_architecture_page_names_only_files_that_exist():
    named = re.findall(r"`([\w./]+(?:\.py|/))`", (CHECKOUT / "docs/architecture.md").read_text())
    found = (
        path
        for top in ("client", "daemon", "fusefs", "proto", "tests", "benchmarks")
        for path in CHECKOUT.glob(f"{top}/**/*")
    )
    paths = "\n".join(f"{path}{'/' * path.is_dir()}" for path in found)
    assert len(named) > 30 and [name for name in named if f"/{name}" not in paths] == []


def test_the_pages_on_recipes_annotations_and_entropy(run, tmp_path):
    shutil.copytree(tmp_path / "examples/project", tmp_path / "repo")
    listed = {"name": "peek", "inputSchema": {}, "annotations": {"readOnlyHint": True}}
    (tmp_path / "mcp-tools.json").write_text(json.dumps({"tools": [listed]}))
    script = "\n".join(blocks(page, "sh") for page in ("recipes.md", "annotations.md", "filesystem.md"))
    # Another base, so that the other pages still find their set-up unbuilt.
    (tmp_path / "examples/project/README.md").write_text("another project")
    output = run("bash", "-euxc", re.sub("(?m)^trajcached .*", "", script))
    assert "no contradictions" in output and len(re.findall(r"(?m)^\w{64}\.\w{32}$", output)) == 5
    assert json.loads((tmp_path / "tools.json").read_text())["tools"]["peek"]["mutates"] is False


def test_the_command_line_page(run, tmp_path):
    output = run("bash", "-euxc", blocks("cli.md", "sh"))
    assert "not built yet" in output and "exit code 2" in output and "M solver.py\n" in output
    assert sorted(re.findall("^(pass|fail) b-", output, re.MULTILINE)) == ["fail", "fail", "pass", "pass"]
    assert (tmp_path / "table/distances.txt").exists()


def test_the_python_page(run):
    assert "('added', b'notes/plan.txt')" in run(sys.executable, "-c", blocks("python.md", "python"))


def test_the_demo_cleans_up_after_itself(run, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    output = run(sys.executable, "examples/demo.py", env=environment(TMPDIR=scratch))
    assert "no process started" in output
    assert "3 of the 8 fixes pass" in output
    assert list(scratch.iterdir()) == []
