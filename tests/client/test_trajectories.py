"""Reading other programs' trajectories."""

import json
import subprocess
from random import Random

import pytest

from tests.client.naming_support import call, damaged, run, toolbox_of
from tests.daemons import BIN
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


def keystrokes(line):
    return json.dumps({"plan": "{", "commands": [{"keystrokes": f"{line}\n", "duration": 1}]})


def atif(*steps, **fields):
    opening = {"source": "user", "message": "task\nCurrent terminal state:\nroot@1f2e:/#"}
    return {"schema_version": "ATIF-v1.8", "steps": [opening, *steps], **fields}


def atif_step(line, **fields):
    return {
        "source": "agent",
        "tool_calls": [{"function_name": "bash", "arguments": {"command": line}}],
        **fields,
    }


def atif_in_text(write):
    turns = [("ls", "a"), ("rm a", "Previous response had parsing errors: no plan"), ("pwd", "/")]
    return atif(
        {"source": "user", "message": write("an example")},
        *(
            {"source": "agent", "message": write(line), "observation": {"results": [{"content": output}]}}
            for line, output in turns
        ),
    )


def delegating(*references):
    return {"source": "system", "observation": {"results": [{"subagent_trajectory_ref": references}]}}


def claude(role, content, **fields):
    return {"type": role, "message": {"role": role, "content": content}, **fields}


def claude_call(key, name, arguments, **fields):
    return claude("assistant", [{"type": "tool_use", "id": key, "name": name, "input": arguments}], **fields)


def claude_result(key, content, **fields):
    return claude("user", [{"type": "tool_result", "tool_use_id": key, "content": content, **fields}])


def codex(kind, **fields):
    return {"type": "response_item", "payload": {"type": kind, **fields}}


def commands(trajectory):
    return [each.action.args["command"] for each in trajectory.calls]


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
    "another key": ("OpenAI messages", {"reward": 1, "traj": OPENAI}, None),
    "chat as trajectory": ("OpenAI messages", {"trajectory": OPENAI}, None),
    "prompt and completion": ("OpenAI messages", {"completion": OPENAI[1:], "prompt": OPENAI[:1]}, None),
    "swe history": (
        "SWE-agent",
        {
            "history": [
                {"role": "assistant", "action": "shown", "is_demo": True},
                TASK,
                {"role": "assistant", "action": "ls\n", "tool_calls": [function("1", "list", {})]},
                {"role": "tool", "content": "a"},
                {"role": "assistant", "action": "pwd"},
                {"role": "user", "content": "/"},
            ]
        },
        None,
    ),
    "atif json": ("ATIF", atif_in_text(lambda line: f"So:\n{keystrokes(line)}\nDone."), None),
    "atif xml": (
        "ATIF",
        atif_in_text(lambda line: f'<commands><keystrokes duration="1">{line}\n</keystrokes></commands>'),
        None,
    ),
    "atif function": (
        "ATIF",
        atif_in_text(
            lambda line: f"<function=execute_bash>\n<parameter=command>{line}</parameter>\n</function>"
        ),
        None,
    ),
    "chat json": (
        "OpenAI messages",
        [
            TASK,
            {"role": "assistant", "content": keystrokes("ls")},
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": keystrokes("rm a")},
            {"role": "user", "content": "Previous response had parsing errors: no plan"},
            {"role": "assistant", "content": keystrokes("pwd")},
            {"role": "user", "content": "/"},
        ],
        None,
    ),
    "claude code": (
        "Claude Code",
        [
            {"type": "summary", "summary": "Earlier"},
            claude("user", "A caveat", isMeta=True),
            claude("user", "task"),
            claude_call("0", "TodoWrite", {}),
            *[claude_call("1", "Bash", {"command": "ls", "description": "List"}, uuid="twice")] * 2,
            claude_call("2", "Bash", {"command": "rm a"}),
            claude_call("3", "Bash", PWD.args),
            claude_result("1", "a"),
            claude_result("2", "The user doesn't want to proceed with this tool use.", is_error=True),
            claude_result("3", "/"),
        ],
        None,
    ),
    "codex": (
        "Codex",
        [
            {"type": "session_meta", "payload": {"id": "1"}},
            codex(
                "message", role="user", content=[{"text": "<environment_context>/app</environment_context>"}]
            ),
            codex("message", **TASK),
            {"type": "event_msg", "payload": {"type": "user_message", "message": "task"}},
            codex("reasoning", content=None, summary=[]),
            codex("function_call", call_id="1", name="shell", arguments='{"command": "ls"}'),
            codex(
                "function_call_output", call_id="1", output='{"output": "a", "metadata": {"exit_code": 0}}'
            ),
            codex("custom_tool_call", call_id="2", name="apply_patch", input="*** Begin Patch"),
            codex("custom_tool_call_output", call_id="2", output="patch rejected by user"),
            codex("function_call", call_id="3", name="exec_command", arguments='{"cmd": "pwd"}'),
            codex(
                "function_call_output",
                call_id="3",
                output=[
                    {"text": "Chunk ID: 1\nWall time: 1 seconds\nProcess exited with code 0\nOutput:\n/"}
                ],
            ),
        ],
        0,
    ),
}
RECORDS["evaluation"] = "OpenHands events", {"history": RECORDS["events"][1]}, 0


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
        (json.dumps({"chosen": OPENAI, "rejected": OPENAI}), "holds chats under 'chosen' and 'rejected'"),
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


def measured(*paths):
    done = subprocess.run([BIN / "trajctl", "measure", "--json", *paths], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (report,) = json.loads(done.stdout)["reports"]
    return report["rollouts"], report["calls"], done.stderr


def test_an_atif_rollout_that_spans_files_counts_once(tmp_path):
    copied, helper = atif_step("1", is_copied_context=True), {"extra": {"parent_session_id": "main"}}
    elsewhere = (
        {"trajectory_path": path} for path in ("summary.json", "sub.json", "../other.json", "absent")
    )
    files = {
        "trial/trajectory.json": atif(
            atif_step("1"),
            delegating(*elsewhere, {"trajectory_id": "inner"}),
            atif_step("4"),
            subagent_trajectories=[atif(atif_step("3"), trajectory_id="inner")],
            continued_trajectory_ref="cont.json",
        ),
        "trial/summary.json": atif(copied, agent=helper),
        "trial/unreferenced.json": atif(copied, agent=helper),
        "trial/sub.json": atif(copied, atif_step("2")),
        "trial/cont.json": atif(copied, atif_step("5"), continued_trajectory_ref="cont.json"),
        "other.json": atif(atif_step("outside")),
    }
    (tmp_path / "trial").mkdir()
    for name, record in files.items():
        (tmp_path / name).write_text(json.dumps(record))
    (trajectory,) = read_trajectories(tmp_path / "trial/trajectory.json")
    assert commands(trajectory) == list("12345")
    assert trajectory.missing == ("../other.json", "absent")
    assert measured(tmp_path / "trial")[:2] == (1, 5)
    with pytest.raises(InvalidInput, match="part of another rollout"):
        read_trajectories(tmp_path / "trial/summary.json")


def test_a_missing_continuation_is_reported(tmp_path):
    file = tmp_path / "trajectory.json"
    file.write_text(json.dumps(atif(atif_step("1"), continued_trajectory_ref="cont.json")))
    assert f"read only part of 1 rollout: {file} refers to 'cont.json'" in measured(file)[2]


def test_the_subagents_of_claude_code_join_their_session_in_order_of_time(tmp_path):
    (tmp_path / "session/subagents").mkdir(parents=True)
    for name, times in (("session.jsonl", "13"), ("session/subagents/agent-1.jsonl", "2")):
        lines = (claude_call(time, "Bash", {"command": time}, timestamp=time) for time in times)
        (tmp_path / name).write_text("\n".join(map(json.dumps, lines)))
    assert commands(*read_trajectories(tmp_path / "session.jsonl")) == list("123")
    assert measured(tmp_path)[:2] == (1, 3)


def test_a_command_that_the_user_rejected_was_not_run(read):
    def reply(*lines):
        return {
            "role": "assistant",
            "extra": {"actions": [{"command": each, "tool_call_id": each} for each in lines]},
        }

    def cut_short(line):
        extra = {"raw_output": "", "returncode": -1, "exception_info": "action was not executed"}
        return {"role": "tool", "tool_call_id": line, "extra": extra}

    rejection = {"role": "user", "content": "Commands not executed. The user rejected your commands"}
    second = [reply("rm a", "rm b"), cut_short("rm a"), cut_short("rm b"), rejection]
    second += [reply("submit", "never"), cut_short("submit"), cut_short("never")]
    first = [
        {"role": "assistant", "content": "```bash\nrm a\n```"},
        {"role": "user", "content": "Command not executed. Switching to human mode"},
        {"role": "assistant", "content": "```bash\nsubmit\n```"},
    ]
    for messages in (first, second):
        (trajectory,) = read({"trajectory_format": "mini-swe-agent-1", "messages": [TASK, *messages]})
        assert trajectory.calls == [ToolCall(call("sh", command="submit"))]


def test_the_other_forms_of_codex(read):
    def ran(command, **fields):
        item = {"type": "command_execution", "command": command, "aggregated_output": "a", **fields}
        return [{"type": kind, "item": item} for kind in ("item.started", "item.completed")]

    (streamed,) = read([{"type": "thread.started"}, *ran("ls", exit_code=1), *ran("rm a", status="declined")])
    assert streamed.calls == [ToolCall(LS, "a", 1)]
    items = [
        {"type": "local_shell_call", "action": {"command": ["ls"], "working_directory": "/app"}},
        {"type": "custom_tool_call", "name": "apply_patch", "input": "*** Begin Patch"},
    ]
    (oldest,) = read([{"id": "1"}, {"record_type": "state"}, *items])
    assert [each.action for each in oldest.calls] == [
        Action(argv=(b"ls",), cwd=b"/app"),
        Action(argv=(b"apply_patch", b"*** Begin Patch")),
    ]


def test_the_file_tools_of_claude_code_can_be_run(read, tmp_path):
    edit = {"file_path": "d/f.py", "old_string": "b", "new_string": "c"}
    calls = [
        ("Write", {"file_path": "d/f.py", "content": "a\nb\nb\n"}, b""),
        ("Edit", edit, b""),
        ("Read", {"file_path": "d/f.py"}, b"a\nb\nb\n"),
        ("Edit", edit | {"replace_all": True}, b""),
        ("Glob", {"pattern": "**/*.py"}, b"./d/f.py\n"),
        (
            "Grep",
            {"pattern": "C|x", "path": "d", "-i": True, "-n": True, "output_mode": "content"},
            b"d/f.py:2:c\nd/f.py:3:c\n",
        ),
    ]
    (trajectory,) = read([claude_call(None, name, arguments) for name, arguments, _ in calls])
    printed = [run(each.action, Toolbox.load(None), tmp_path).stdout for each in trajectory.calls]
    assert printed == [output for _, _, output in calls]


def test_a_rollout_without_a_recognized_call_is_named(tmp_path):
    (tmp_path / "talk.json").write_text(json.dumps([TASK, {"role": "assistant", "content": "RUN ls"}]))
    (tmp_path / "work.json").write_text(json.dumps({"task_id": 0, "traj": OPENAI}))
    rollouts, calls, notes = measured(tmp_path)
    assert (rollouts, calls) == (2, 2)
    assert f"was recognized in 1 rollout, such as {tmp_path}/talk.json" in notes
    assert read_trajectories(tmp_path / "work.json")[0].task == "0"


@pytest.mark.parametrize("name", [name for name in RECORDS if isinstance(RECORDS[name][1], dict)])
def test_a_tasks_id_outranks_its_opening_messages_in_every_format(read, name):
    (trajectory,) = read(RECORDS[name][1] | {"instance_id": "django-1"})
    assert trajectory.task == "django-1"


def test_an_atif_call_gets_its_own_results_and_all_of_them(read):
    calls = [{"function_name": "bash", "arguments": {"command": "ls"}}] * 2
    calls.append(calls[0] | {"tool_call_id": "c"})
    results = [{"content": "screen"}, *({"source_call_id": "c", "content": text} for text in "ab")]
    (trajectory,) = read(atif({"source": "agent", "tool_calls": calls, "observation": {"results": results}}))
    assert [each.output for each in trajectory.calls] == [None, None, "a\nb"]
