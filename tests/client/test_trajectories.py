"""Reading other programs' trajectories."""

import json
from random import Random

import pytest

from tests.client.naming_support import call, damaged, run, toolbox_of
from tests.support import reference_file
from trajcache.actions import Action
from trajcache.errors import InvalidInput
from trajcache.tools import Toolbox
from trajcache.trajectories import ToolCall, read_trajectories

LS, PWD = call("sh", command="ls"), call("sh", command="pwd")
TASK = {"role": "user", "content": [{"type": "text", "text": "task"}]}


def function(key, name, arguments):
    return {"id": key, "function": {"name": name, "arguments": json.dumps(arguments)}}


def asking(*calls):
    return [{"role": "assistant", "content": None, "tool_calls": list(calls)}]


OPENAI = [
    TASK,
    *asking(function("1", "bash", {"command": "ls"}), function("2", "Bash", {"command": "pwd"})),
    {"role": "tool", "tool_call_id": "2", "content": "/"},
    {"role": "tool", "tool_call_id": "1", "content": "a"},
    {"role": "assistant", "content": "Now try\n```bash\nrm a\n```"},
]
RECORDS = {
    "chat": ("OpenAI messages", OPENAI, None),
    "request": ("OpenAI messages", {"model": "m", "messages": OPENAI}, None),
    "responses": (
        "OpenAI messages",
        [
            TASK,
            {"type": "function_call", "call_id": "1", "name": "shell", "arguments": '{"command": "ls"}'},
            {"type": "function_call", "call_id": "2", "name": "exec_command", "arguments": '{"cmd": "pwd"}'},
            {"type": "function_call_output", "call_id": "1", "output": "a"},
            {"type": "function_call_output", "call_id": "2", "output": "/"},
        ],
        None,
    ),
    "blocks": (
        "OpenAI messages",
        [
            TASK,
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "bash", "input": LS.args}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": [{"text": "a"}]}],
            },
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "2", "name": "bash", "input": PWD.args}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "2", "content": "/"}]},
        ],
        None,
    ),
    "atif": (
        "ATIF",
        {
            "schema_version": "ATIF-v1.8",
            "steps": [
                {"source": "user", "message": "task"},
                {
                    "tool_calls": [
                        {"tool_call_id": "0", "function_name": "think", "arguments": {}},
                        {
                            "tool_call_id": "1",
                            "function_name": "execute_bash",
                            "arguments": {"command": "ls"},
                        },
                    ],
                    "observation": {"results": [{"source_call_id": "1", "content": "a"}]},
                },
                {
                    "tool_calls": [{"function_name": "bash_command", "arguments": {"keystrokes": "pwd\n"}}],
                    "observation": {"results": [{"content": "/"}]},
                },
            ],
        },
        None,
    ),
    "mini 1": (
        "mini-swe-agent",
        {
            "trajectory_format": "mini-swe-agent-1",
            "messages": [
                {"role": "system", "content": "```bash\nexample\n```"},
                TASK,
                {"role": "assistant", "content": "```bash\none\n```\n```bash\ntwo\n```"},
                {"role": "user", "content": "Exactly one block, please."},
                {"role": "assistant", "content": "THOUGHT\r\n```bash\r\nls\r\n```"},
                {"role": "user", "content": "<returncode>0</returncode>\n<output>\na</output>"},
                {"role": "assistant", "content": "```mswea_bash_command\npwd\n```"},
                {"role": "user", "content": "<returncode>0</returncode>\n<output>\n/</output>"},
            ],
        },
        0,
    ),
    "mini 2": (
        "mini-swe-agent",
        {
            "trajectory_format": "mini-swe-agent-1.1",
            "messages": [
                TASK,
                {"role": "assistant", "extra": {"actions": [{"command": "ls", "tool_call_id": "1"}]}},
                {
                    "role": "tool",
                    "tool_call_id": "1",
                    "content": "cut",
                    "extra": {"raw_output": "a", "returncode": 0},
                },
                {"role": "assistant", "extra": {"actions": [{"command": "pwd"}]}},
                {"role": "user", "content": "cut", "extra": {"raw_output": "/", "returncode": 0}},
                {"role": "exit", "content": ""},
            ],
        },
        0,
    ),
    "swe": (
        "SWE-agent",
        {
            "history": [TASK],
            "trajectory": [{"action": "ls\n", "observation": "a"}, {"action": "pwd", "observation": "/"}],
        },
        None,
    ),
    "events": (
        "OpenHands events",
        [
            {"id": 0, "source": "user", "action": "message", "args": {"content": "task"}},
            {"id": 1, "source": "agent", "action": "run", "args": {"command": "ls", "thought": "hm"}},
            {"id": 2, "source": "agent", "action": "run", "args": {"command": "pwd", "cwd": None}},
            {"cause": 2, "observation": "run", "content": "/", "extras": {"metadata": {"exit_code": 0}}},
            {"cause": 1, "observation": "run", "content": "a", "extras": {"metadata": {"exit_code": 0}}},
            {"id": 5, "source": "agent", "action": "finish", "args": {}},
        ],
        0,
    ),
}


@pytest.fixture
def read(tmp_path):
    def read(content, toolbox=None, encoding="utf-8"):
        path = tmp_path / "run.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding)
        return read_trajectories(path, toolbox)

    return read


@pytest.mark.parametrize("name", RECORDS)
def test_every_format_gives_the_same_calls(read, name):
    kind, record, exit_code = RECORDS[name]
    (trajectory,) = read(record)
    assert (trajectory.format, trajectory.task) == (kind, "task")
    assert trajectory.calls == [ToolCall(LS, "a", exit_code), ToolCall(PWD, "/", exit_code)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_several_in_one_file(read, encoding):
    records = [record for _, record, _ in RECORDS.values()]
    for content in (records, "\r\n\r\n".join(map(json.dumps, records))):
        assert [len(each.calls) for each in read(content, encoding=encoding)] == [2] * len(records)
    assert [len(each.calls) for each in read("\n".join(map(json.dumps, OPENAI)), encoding=encoding)] == [2]


def test_a_defined_tool_keeps_its_name_and_others_are_translated(read):
    chat = asking(
        function("1", "bash", {"command": "ls", "security_risk": "LOW"}),
        function("2", "shell", {"command": ["ls", "-l"], "workdir": "/app"}),
        function("3", "execute_bash", {"command": "y", "is_input": "true"}),
        {"id": "4", "function": {"name": "click", "arguments": "{broken"}},
    )
    (trajectory,) = read(chat, toolbox_of(bash={"args": {"command": "string"}}))
    assert [each.action for each in trajectory.calls] == [
        call("bash", command="ls"),
        Action(argv=(b"ls", b"-l"), cwd=b"/app"),
        call("execute_bash", command="y", is_input="true"),
        call("click", unparsed="{broken"),
    ]


def test_editor_calls_can_be_run(read, tmp_path):
    edits = [
        {"command": "create", "file_text": "a\r\nb\nb\n"},
        {"command": "str_replace", "old_str": "a", "new_str": "$x"},
        {"command": "str_replace", "old_str": "b", "new_str": "twice"},
        {"command": "insert", "insert_line": 0, "new_str": "top"},
        {"command": "view"},
    ]
    (trajectory,) = read(
        asking(*(function(None, "str_replace_editor", edit | {"path": "f"}) for edit in edits))
    )
    results = [run(each.action, Toolbox.load(None), tmp_path) for each in trajectory.calls]
    assert [result.returncode for result in results] == [0, 0, 1, 0, 0]
    assert results[-1].stdout == b"top\n$x\r\nb\nb\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no trajectory"),
        ("[]", "holds no trajectory"),
        ('{"steps": []}', "holds no trajectory in a known format"),
        ('{"messages": []}\n{"messages": [', "line 2"),
        ('{"messages": []}\n7', "trajectory 2: not a trajectory"),
        (
            '{"messages": [{"tool_calls": [{"function": {}}]}]}',
            "'messages[0].tool_calls[0].function.name': missing",
        ),
        ('{"messages": [{"content": [{"content": 1}]}]}', "'messages[0].content[0].content': expected"),
        ('{"messages": [{"from": "gpt", "value": "ls"}]}', "'messages[0].role': missing"),
        ('{"trajectory": [{"action": "\\ud800"}]}', "call 1: field 'arguments.command'"),
        ('[{"source": "agent", "action": 1}]', "'[0].action': expected string"),
        ("[" * 100_000, "nested deeper"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_files(read, text, message):
    with pytest.raises(InvalidInput, match=r"run\.json: ") as caught:
        read(text)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("name", "tools", "first_output"),
    [
        ("atif-openhands.trajectory.json", ["write_file"], "File created"),
        ("atif-terminus2.trajectory.json", ["sh"] * 3, "New Terminal Output"),
        ("mini-swe-agent-django-16255.traj.json", ["sh"] * 17, "django/contrib/sitemaps:\n"),
        ("mini-swe-agent-hello.traj.json", ["sh"] * 3, ""),
        ("openhands-events.json", ["sh"], "Created /app/hello.txt"),
        ("swe-agent-humanevalfix.traj", ["sh"] * 5, ".\n..\n"),
    ],
)
def test_real_files(name, tools, first_output):
    (trajectory,) = read_trajectories(reference_file(f"formats/{name}"))
    assert [each.action.tool for each in trajectory.calls] == tools
    assert trajectory.calls[0].output.startswith(first_output)


def test_a_shared_demonstration_or_preamble_is_not_the_task(read):
    demonstration = [
        {"role": "user", "content": "demo", "is_demo": True},
        {"role": "assistant", "is_demo": True},
    ]
    history = [
        {"role": "system", "content": "rules"},
        *demonstration,
        {"role": "User", "content": "cwd"},
        TASK,
    ]
    (trajectory,) = read({"trajectory": [], "history": [*history, {"role": "assistant"}, TASK]})
    assert trajectory.task == "cwd\ntask"


def test_any_damage_gives_calls_or_one_line(read):
    random, refused = Random(6), 0
    for _ in range(600):
        record = damaged(random.choice([*RECORDS.values()])[1], random)
        try:
            read(record)
        except InvalidInput as error:
            refused += 1
            assert "run.json" in str(error)
    assert 100 < refused < 500


def test_an_openhands_edit_with_no_command_is_not_taken_for_a_read(read):
    events = [{"source": "agent", "action": name, "args": {"path": "a"}} for name in ("read", "edit")]
    (trajectory,) = read(events)
    assert [each.action.tool for each in trajectory.calls] == ["read_file", "str_replace_editor"]
