import json
from random import Random

import jsonschema
import pytest

from tests.client.naming_support import damaged
from trajcache.actions import Action, Limits
from trajcache.cli.schemas import json_schema
from trajcache.errors import InvalidInput
from trajcache.recipe import MOST_STEPS, Recipe, RecipeStep
from trajcache.tools import Toolbox

SCHEMA = jsonschema.Draft202012Validator(json_schema("recipe"))
FULL = {
    "base": "./repo",
    "rootfs": True,
    "times": "ignore",
    "entropy": {"/etc/id": "random:16"},
    "reuse": "never",
    "steps": [
        {"tool": "sh", "args": {"command": "é"}, "network": True, "reuse": "first", "secrets": ["TOKEN"]},
        {"argv": ["a", ""], "cwd": "sub", "env": {"A": "1"}, "stdin": "in", "user": 0, "merge_stderr": True},
        {
            "argv": ["b"],
            "timeout": 5,
            "memory_bytes": 1,
            "processes": 2,
            "written_bytes": 3,
            "output_bytes": 4,
        },
    ],
}


@pytest.fixture
def load(tmp_path):
    (tmp_path / "repo").mkdir()

    def load(content, encoding="utf-8"):
        path = tmp_path / "recipe.json"
        path.write_text(
            content if isinstance(content, str) else json.dumps(content, ensure_ascii=False), encoding
        )
        return Recipe.load(path)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_field(load, tmp_path, encoding):
    SCHEMA.validate(FULL)
    recipe = load(FULL, encoding)
    assert (recipe.base, recipe.base_path, recipe.rootfs) == ("./repo", tmp_path / "repo", True)
    assert (recipe.times, recipe.entropy, recipe.reuse) == ("ignore", {"/etc/id": "random:16"}, "never")
    assert recipe.steps == [
        RecipeStep(Action("sh", {"command": "é"}, network=True), "first", ("TOKEN",)),
        RecipeStep(
            Action(argv=(b"a", b""), cwd=b"sub", env={b"A": b"1"}, stdin=b"in", user="0", merge_stderr=True)
        ),
        RecipeStep(Action(argv=(b"b",), limits=Limits(5.0, 1, 2, 3, 4))),
    ]


@pytest.mark.parametrize(
    ("base", "is_path"),
    [
        (".", True),
        ("repo/", True),
        ("a.tar", True),
        ("repo", False),
        ("team/tag", False),
        ("docker://a/b", False),
    ],
)
def test_a_base_is_a_path_only_when_spelled_as_one(load, tmp_path, base, is_path):
    (tmp_path / "a.tar").touch()
    assert load({"base": base, "steps": []}).base_path == (tmp_path / base if is_path else None)


def test_a_sibling_needs_no_base(load):
    recipe = load({"steps": []})
    with pytest.raises(InvalidInput, match=r"recipe\.json: field 'base': missing"):
        recipe.require_base()


@pytest.mark.parametrize(
    ("step", "message", "schema_knows"),
    [
        ({"argv": ["a"], "netwrok": True}, "field 'netwrok': unknown; did you mean 'network'?", True),
        ({"argv": "ls -l"}, "field 'argv': not a list of words", True),
        ({"argv": ["a", 1]}, "field 'argv[1]': expected string, got integer", True),
        ({"argv": []}, "field 'argv'", True),
        ({}, "field 'tool': missing", True),
        ({"tool": "exec"}, "field 'argv': missing", True),
        ({"tool": "sh", "argv": ["a"]}, "field 'argv'", True),
        ({"argv": ["a"], "args": {"a": 1}}, "field 'args'", True),
        ({"argv": ["a"], "env": {"A": "", "JOBS": 4}}, "field 'env.JOBS': expected string", True),
        ({"argv": ["a"], "timeout": 0}, "field 'timeout'", True),
        ({"argv": ["a"], "network": "yes"}, "field 'network': expected boolean", True),
        (
            {"argv": ["a"], "reuse": "always"},
            "field 'reuse': 'always' is not one of confirmed, first, never, safe",
            True,
        ),
        ("make", "a step is an object", True),
        ({"copy": {"from": "repo"}}, "field 'copy.to': missing", True),
        ({"copy": {"from": "repo", "to": "a"}, "user": "a"}, "field 'user': does not go with copy", True),
        ({"copy": {"from": "repo", "to": "a"}, "set": {"cwd": "a"}}, "field 'set': does not go with", True),
        ({"copy": {"from": "absent", "to": "a"}}, "absent' does not exist; paths start from", False),
        ({"copy": {"from": "/dev/null", "to": "a"}}, "neither a file nor a folder", False),
        ({"set": {}}, "field 'set': sets nothing", True),
        ({"set": {"cdw": "a"}}, "field 'set.cdw': unknown; did you mean 'cwd'?", True),
        ({"set": {"env": {"A": 1}}}, "field 'set.env.A': expected string", True),
        ({"set": {"env": {"A=1": ""}}}, "field 'set.env': 'A=...' cannot be", False),
        ({"set": {"user": "a\0"}}, "field 'set.user': holds a NUL", False),
        ({"argv": ["a\0"]}, "field 'argv': holds a NUL", False),
        ({"argv": ["a"], "secrets": ["K=hunter2"]}, "field 'secrets': 'K=...' cannot be", False),
        ({"argv": ["a"], "secrets": ["K"], "env": {"K": ""}}, "field 'secrets': 'K' is also in env", False),
        ({"tool": "t", "args": {"n": float("nan")}}, "field 'args.n': a number must be finite", False),
        ({"tool": "t", "args": {"n": 2**64}}, "field 'args.n': a number must be finite", False),
        ({"tool": "t", "args": {"n": json.loads("[" * 99 + "]" * 99)}}, "nested deeper than 64", False),
    ],
)
def test_a_bad_step_names_the_file_the_step_and_the_field(load, step, message, schema_knows):
    recipe = {"base": "tag", "steps": [{"argv": ["true"]}, step]}
    with pytest.raises(InvalidInput, match=r"recipe\.json: step 2: ") as caught:
        load(recipe)
    assert message in str(caught.value)
    assert SCHEMA.is_valid(recipe) != schema_knows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"steps": [] x}', "line 1, column 14"),
        ("[]", "a recipe is an object"),
        ('{"base": "x"}', "field 'steps': missing"),
        ('{"step": []}', "did you mean 'steps'?"),
        ('{"steps": {}}', "field 'steps': expected array"),
        ('{"steps": [], "steps": []}', "field 'steps': given twice"),
        ('{"steps": [{"argv": ["a"], "env": {"A": "", "A": ""}}]}', "step 1: field 'env.A': given twice"),
        ('{"steps": [{"argv": ["\\ud800"]}]}', "step 1: field 'argv[0]': holds half of a surrogate"),
        ('{"base": "./gone", "steps": []}', "gone' does not exist"),
        ('{"base": "tag", "times": "ignore", "steps": []}', "field 'times': applies only"),
        ('{"steps": [{"tool": "sh", "command": "ls"}]}', "field 'command': unknown; a command line is"),
        ('{"steps": [{"argv": ["a"], "timeout": "10m"}]}', "field 'timeout': expected a number of seconds"),
        ('{"steps": [{"argv": ["a"]},]}', "trailing comma"),
        ('{"steps": [], \n}', "trailing comma"),
        ('{// why\n"steps": []}', "JSON has no comments"),
        (" \n", "is empty"),
        ('{"base": "tag", "rootfs": true, "steps": []}', "field 'rootfs': applies only"),
        ('{"base": ".", "entropy": {"id": "dice"}, "steps": []}', "field 'entropy.id': 'dice' is not one of"),
        ('{"a\\nb": 1, "steps": []}', "unknown"),
        ('{"steps": [' + "0," * MOST_STEPS + "0]}", "more than the limit"),
        ("[" * 100_000, "nested deeper"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_gets_one_line(load, text, message):
    with pytest.raises(InvalidInput, match=r"recipe\.json: ") as caught:
        load(text)
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


def test_files_that_cannot_be_read(tmp_path):
    (tmp_path / "latin").write_bytes(b'{"base": "\xe9"}')
    with (tmp_path / "huge").open("wb") as huge:
        huge.truncate(1 << 30)
    for name, message in {
        "gone": "No such file",
        "": "a folder",
        "latin": "utf-8",
        "huge": "64 MiB",
    }.items():
        with pytest.raises(InvalidInput, match=message):
            Recipe.load(tmp_path / name)


def test_tools_are_checked_by_step(load):
    recipe = load({"steps": [{"argv": ["a"]}, {"tool": "sh", "args": {"cmd": "ls"}}]})
    with pytest.raises(InvalidInput, match=r"recipe\.json: step 2: tool 'sh': field 'args\.cmd': unknown"):
        recipe.check(Toolbox.load(None))


def test_any_damage_gives_a_recipe_or_one_line(load):
    random, refused = Random(8), 0
    for _ in range(600):
        document = damaged(FULL, random)
        try:
            load(json.dumps(document)).check(Toolbox.load(None))
        except InvalidInput as error:
            refused += 1
            assert "recipe.json: " in str(error)
        else:
            assert SCHEMA.is_valid(document)
    assert 100 < refused < 590
