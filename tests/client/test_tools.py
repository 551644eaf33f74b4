import ast
import json
import os
import shutil
from pathlib import Path
from random import Random

import jsonschema
import pytest

import trajcache.annotations
from tests.client.naming_support import EXAMPLE_TOOLS, call, damaged, run, toolbox_of
from tests.support import CHECKOUT, require_programs
from trajcache.actions import Action
from trajcache.cli.schemas import MODELS, json_schema
from trajcache.errors import InvalidInput
from trajcache.tools import Toolbox

SHIPPED = Toolbox.load(None)
HOSTILE = "-n $(touch pwned) `touch pwned`; 'a' \"b\" {path} *\né"
MCP_TOOLS = [
    {
        "name": "fetch",
        "inputSchema": {
            "type": "object",
            "properties": {"url": {"maximum": 1e308}, "raw": {}},
            "required": ["url"],
        },
        "annotations": {"readOnlyHint": True, "openWorldHint": True},
    },
    {"name": "save", "inputSchema": {}, "annotations": {"readOnlyHint": False, "idempotentHint": True}},
    {"name": "read_file", "description": None, "inputSchema": {"type": "object"}},
]


def test_the_annotation_model_imports_nothing_of_the_project():
    nodes = list(ast.walk(ast.parse(Path(trajcache.annotations.__file__).read_text())))
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {"." * node.level + (node.module or "") for node in nodes if isinstance(node, ast.ImportFrom)}
    assert imported == {"collections.abc", "typing", "msgspec"}


@pytest.mark.parametrize("kind", MODELS)
def test_the_published_schema_is_current(kind):
    published = json.loads((CHECKOUT / "schemas" / f"{kind}.schema.json").read_bytes())
    jsonschema.Draft202012Validator.check_schema(published)
    assert published == json_schema(kind), f"trajctl annotations schema {kind} > schemas/{kind}.schema.json"


def test_the_example_fits_the_schema_and_survives_the_trip_to_a_client():
    toolbox = Toolbox.load(EXAMPLE_TOOLS)
    assert toolbox.claims.contradictions == []
    for data in (EXAMPLE_TOOLS.read_bytes(), toolbox.to_json()):
        jsonschema.validate(json.loads(data), json_schema("annotations"))
        assert Toolbox.from_json(data, "copy").definitions == toolbox.definitions


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows(encoding):
    data = EXAMPLE_TOOLS.read_text().replace("\n", "\r\n").encode(encoding)
    assert Toolbox.from_json(data, "copy").definitions == Toolbox.load(EXAMPLE_TOOLS).definitions


def test_arguments_are_data(tmp_path):
    path = f"{HOSTILE}/{HOSTILE}"
    assert run(call("write_file", path=path, content=HOSTILE + "\0"), SHIPPED, tmp_path).returncode == 0
    assert run(call("read_file", path=path), SHIPPED, tmp_path).stdout == (HOSTILE + "\0").encode()
    assert [each.name for each in tmp_path.rglob("*")] == [HOSTILE, HOSTILE]


@pytest.mark.parametrize(
    ("path", "why"),
    [
        ("missing", "no such file"),
        (".", "regular"),
        ("pipe", "regular"),
        ("dice", "regular"),
        ("clock", "kernel"),
    ],
)
def test_read_file_refuses_what_is_not_in_the_state(tmp_path, path, why):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "dice").symlink_to("/dev/urandom")
    (tmp_path / "clock").symlink_to("/proc/uptime")
    result = run(call("read_file", path=path), SHIPPED, tmp_path)
    assert (result.returncode, result.stdout) == (1, b"")
    assert why in result.stderr.decode()


def test_write_file_keeps_modes_and_refuses_a_pipe(tmp_path):
    (tmp_path / "script").touch(0o700)
    os.mkfifo(tmp_path / "pipe")
    assert run(call("write_file", path="script", content="new"), SHIPPED, tmp_path).returncode == 0
    assert ((tmp_path / "script").stat().st_mode & 0o777, (tmp_path / "script").read_text()) == (0o700, "new")
    assert run(call("write_file", path="pipe", content=""), SHIPPED, tmp_path).returncode == 1


@pytest.mark.parametrize("path", ["link", "folder-link/file", "hard"])
def test_put_file_refuses_a_second_name_for_a_file(tmp_path, path):
    (tmp_path / "file").write_text("old")
    (tmp_path / "link").symlink_to("file")
    (tmp_path / "folder-link").symlink_to(".")
    if path == "hard":
        (tmp_path / "hard").hardlink_to(tmp_path / "file")
    assert (
        run(call("put_file", path=path, content="new"), Toolbox.load(EXAMPLE_TOOLS), tmp_path).returncode == 1
    )
    assert (tmp_path / "file").read_text() == "old"


def test_sh_is_bash_where_there_is_one(tmp_path):
    require_programs("bash")
    result = run(Action("sh", {"command": "echo {a,b} $#; cat; exit 3"}, stdin=b"in"), SHIPPED, tmp_path)
    assert (result.returncode, result.stdout) == (3, b"a b 0\nin")
    no_bash = Action("sh", {"command": "echo $0"}, env={b"PATH": bytes(tmp_path)})
    assert run(no_bash, SHIPPED, tmp_path).stdout == b"sh\n"
    (tmp_path / "bash").symlink_to(shutil.which("bash"))
    assert run(no_bash, SHIPPED, tmp_path).stdout == b"bash\n"


def test_no_word_of_a_list_is_taken_for_the_command_line_of_sh():
    toolbox = toolbox_of(sh={"run": SHIPPED.tools["sh"].run, "args": {"command": "list"}})
    assert toolbox.resolve(call("sh", command=["nproc", "ls"])).script is None


def test_each_type_of_argument_reaches_the_program():
    parameters = {
        "n": "integer",
        "on": "boolean",
        "many": "list",
        "body": "json",
        "mode": {"default": "fast"},
    }
    toolbox = toolbox_of(
        t={
            "run": ["t", "{n}", "{many}", "{maybe}", "{}", "${n}", "{mode}"],
            "args": parameters | {"maybe": {"required": False}},
            "env": {"ON": "{on}", "FIXED": "1", "MAYBE": "{maybe}"},
            "stdin": "{body}",
        }
    )
    invocation = toolbox.resolve(call("t", n=3, on=True, many=["a b", ""], body={"b": 1, "a": None}))
    assert invocation.argv == (b"t", b"3", b"a b", b"", b"{}", b"${n}", b"fast")
    assert invocation.env == {b"ON": b"true", b"FIXED": b"1"}
    assert invocation.stdin == b'{"a":null,"b":1}'


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (call("bsh"), "unknown tool 'bsh'; did you mean 'sh'?"),
        (call("sh"), "tool 'sh': field 'args.command': missing"),
        (call("sh", comand="ls"), "'args.comand': unknown; did you mean 'command'?"),
        (call("sh", command=["ls"]), """'args.command': expected a string, got ["ls"]"""),
        (call("sh", command="a\0"), "'args.command': holds a NUL"),
        (call("sh", command="a" * 200_000), "'args.command': longer than"),
        (call("read_file", path=""), "'args.path': expected a path"),
        (call("install", package="../x"), "'args.package': '../x' does not match"),
        (Action(), "'argv': missing"),
        (Action("sh", {"command": "ls"}, (b"ls",)), "'argv': only exec takes argv"),
        (Action(args={"a": 1}, argv=(b"ls",)), "'args.a': unknown"),
        (Action("write_file", {"path": "a", "content": ""}, stdin=b"x"), "'stdin'"),
    ],
)
def test_bad_calls(action, message):
    with pytest.raises(InvalidInput) as caught:
        Toolbox.load(EXAMPLE_TOOLS).resolve(action)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("tool", "message"),
    [
        ({"mutate": False}, "'mutate': unknown; did you mean 'mutates'?"),
        ({"mutates": "no"}, "'mutates': expected boolean, got string"),
        ({"reuse": "always"}, "'reuse': 'always' is not one of confirmed, first, never, safe"),
        ({"run": "ls -l"}, "'run': expected array, got string"),
        ({"run": ["ls", "{path}"]}, "'run[1]': 'path' is not in args"),
        ({"run": ["sh", "-c", "cat {p}"], "args": {"p": "path"}}, "'run[2]': an argument is never pasted"),
        ({"args": {"a": "path", "b": "text"}}, "'args.b': 'text' is not one of"),
        ({"args": {"a": {}, "b": {"requird": True}}}, "'args.b.requird': unknown; did you mean 'required'?"),
        ({"args": {"a": {"type": "integer", "default": "1"}}}, "'args.a.default': expected an integer"),
        ({"args": {"a": {"pattern": "("}}}, "'args.a.pattern': not a regular expression"),
        ({"volatile": ["("]}, "'volatile[0]': not a regular expression"),
        ({"volatile": [{"path": "~/.cache"}]}, "'volatile[0].path': is not expanded"),
        ({"env": {"A": "1", "B": 2}}, "'env.B': expected string"),
        ({"env": {"A=": ""}}, "'env': 'A=' cannot be"),
        ({"commutes_with": ["raed_file"]}, "unknown tool 'raed_file'; did you mean 'read_file'?"),
        ({"commutes_with": {"sh": True, "exec": None, "t": "yes"}}, "'commutes_with.t': expected"),
        ({"commutes_with": {"t": {"different": "path"}}}, "this tool has no argument 'path'"),
        ({"args": {"a": "path"}, "inverse_of": {"sh": {"same": "a"}}}, "sh has no argument 'a'"),
        ({"inverse_of": {"t": {"same": {"a": 1}}}}, "'inverse_of.t.same.a': expected string"),
        ([], "expected object"),
    ],
)
def test_bad_definitions_name_the_file_the_tool_and_the_field(tool, message):
    with pytest.raises(InvalidInput, match=r"^tools\.json: tool 't': ") as caught:
        toolbox_of(t=tool)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not JSON"),
        ("3", "expected object"),
        ("{}", "'tools': missing"),
        ('{"tool": {}}', "did you mean 'tools'"),
        ('{"tools": {"a": {}, "a": {}}}', "'tools.a': given twice"),
        ('{"tools": {"a": {"mutates": true, "mutates": false}}}', "tool 'a': field 'mutates': given twice"),
        ('{"tools": {"exec": {"run": ["x"]}}}', "exec always runs"),
        ('{"tools": {"\\ud800": {}}}', "printable"),
        ('{"tools": [{"name": "a", "mutates": false}]}', "object keyed by name"),
        ('[{"name": "a", "inputSchema": {}}, {"name": "a", "inputSchema": {}}]', "given twice"),
        ("[" * 100_000, "nested deeper"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_files(text, message):
    with pytest.raises(InvalidInput, match=r"^f\.json: ") as caught:
        Toolbox.from_json(text.encode(), "f.json")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "document",
    [MCP_TOOLS, {"tools": MCP_TOOLS, "nextCursor": "x"}, {"id": 1, "result": {"tools": MCP_TOOLS}}],
)
def test_mcp_lists(document):
    listed = Toolbox.from_json(json.dumps(document).encode(), "mcp.json")
    toolbox = Toolbox.from_json(listed.to_json(), "the daemon")
    assert toolbox.definitions == listed.definitions
    claims = [
        (tool.mutates, tool.idempotent, tool.deterministic)
        for tool in map(toolbox.tools.get, ("fetch", "save", "read_file"))
    ]
    assert claims == [(False, None, None), (True, True, None), (None, None, None)]
    assert toolbox.describe(call("fetch", url="x")).argv == ()
    with pytest.raises(InvalidInput, match="no `run`"):
        toolbox.resolve(call("fetch", url="x"))


def test_distrust_removes_claims_but_not_warnings():
    toolbox = toolbox_of(
        good={"run": ["a"], "deterministic": True, "mutates": False, "reuse": "never"},
        dice={"run": ["b"], "deterministic": False},
    )
    wary = toolbox.distrusting(frozenset({"good", "dice", "gone"}))
    before, after = toolbox.resolve(call("good")), wary.resolve(call("good"))
    assert (before.deterministic, before.mutates, after.deterministic, after.mutates) == (
        True,
        False,
        None,
        None,
    )
    assert (after.argv, after.definition, after.reuse) == (before.argv, before.definition, "never")
    assert wary.resolve(call("dice")).deterministic is False
    assert wary.distrusting(frozenset()).resolve(call("good")) == before


def test_volatile_patterns_mask_only_what_they_match():
    mask = Toolbox.load(EXAMPLE_TOOLS).resolve(call("run_tests")).volatile.mask
    assert mask(b"\xff Ran 3 tests in 0.01s\nOK\n") == mask(b"\xff Ran 3 tests in 12.5s\nOK\n")
    assert mask(b"Ran 3 tests in 0.01s\nOK\n") != mask(b"Ran 2 tests in 0.01s\nOK\n")


def test_an_amendment_adds_to_the_shipped_patterns_and_a_fault_is_placed_in_the_users_own_list():
    def mask(patterns, output):
        return toolbox_of(sh={"volatile": patterns}).resolve(call("sh", command="x")).volatile.mask(output)

    assert mask(["took .*"], b"Ran 3 tests in 0.01s\ntook 4") == b"Ran 3 tests in \n"
    assert mask([], b"Ran 3 tests in 0.01s") == b"Ran 3 tests in 0.01s"
    assert mask(["x"], b"the benchmark finished in 0.01s") == b"the benchmark finished in 0.01s"
    for fault in ("(", {"path": "./build"}):
        with pytest.raises(InvalidInput, match=r"volatile\[0\]"):
            mask([fault], b"")


def test_a_read_that_can_be_undone_is_a_contradiction():
    claims = toolbox_of(look={"mutates": False}, undo={"inverse_of": "look"}).claims
    assert "look claims to change nothing" in str(claims.contradictions[0])
    assert "look" not in claims.shaping


def test_any_damage_gives_a_toolbox_or_one_line():
    random, example, refused = Random(7), json.loads(EXAMPLE_TOOLS.read_bytes()), 0
    for _ in range(600):
        data = json.dumps(damaged(random.choice([example, example, MCP_TOOLS]), random)).encode()
        try:
            toolbox = Toolbox.from_json(data, "f.json")
        except InvalidInput as error:
            refused += 1
            assert str(error).startswith("f.json: ")
        else:
            assert Toolbox.from_json(toolbox.to_json(), "copy").definitions == toolbox.definitions
    assert 100 < refused < 590
