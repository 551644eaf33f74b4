"""trajctl measure and trajctl annotations, and names as a daemon gives them."""

import json
import math
import re
import subprocess
import uuid
from itertools import permutations

import pytest

from tests.client.client_support import Trajctl
from tests.client.naming_support import EXAMPLE_TOOLS, call
from tests.daemons import Daemon
from tests.pages import blocks
from tests.support import CHECKOUT
from trajcache.cli.schemas import json_schema
from trajcache.measure.density import Divergence, Rules, measure_density
from trajcache.measure.workloads import WORKLOADS
from trajcache.tools import Toolbox
from trajcache.trajectories import ToolCall, Trajectory

EXAMPLE = Toolbox.load(EXAMPLE_TOOLS)


def density(*rollouts, tasks=None):
    tasks = tasks or [""] * len(rollouts)
    trajectories = [
        Trajectory("", "", task, [*map(ToolCall, each)]) for task, each in zip(tasks, rollouts, strict=True)
    ]
    return measure_density("test", trajectories, EXAMPLE, synthetic=False)


def save(path, *rollouts):
    """Rollouts of shell commands and actions, as OpenAI messages."""
    lines = []
    for rollout in rollouts:
        actions = [call("bash", command=each) if isinstance(each, str) else each for each in rollout]
        calls = [{"function": {"name": each.tool, "arguments": each.args}} for each in actions]
        lines.append(
            json.dumps([{"role": "user", "content": "task"}, {"role": "assistant", "tool_calls": calls}])
        )
    path.write_text("\n".join(lines))
    return path


@pytest.fixture
def offline(tmp_path):
    """trajctl, which must start no daemon."""
    yield Trajctl(tmp_path / "store")
    assert not (tmp_path / "store").exists()


@pytest.fixture(scope="module")
def served():
    with Daemon(annotations=EXAMPLE_TOOLS) as daemon:
        yield daemon


@pytest.fixture
def state(served, tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / "unique").write_text(str(uuid.uuid4()))
    return served.client().import_path(tmp_path / "base")


def test_each_rule_gets_its_share():
    install, folder = call("install", package="a"), {"path": "x"}
    actions = [
        install,
        call("list_files"),
        install,
        call("make_folder", **folder),
        call("remove_folder", **folder),
    ]
    report = density([*actions, call("sh", command="ls"), call("click"), call("read_file", file="unfit")])
    assert (report.calls, report.canonical_calls, report.canonical_length) == (8, 4, 0.5)
    assert report.rules == Rules(read=1 / 8, repeat=1 / 8, inverse=2 / 8, reorder=0)
    assert (report.annotated_share, report.undeclared_tools) == (5 / 8, {"sh": 1, "click": 1, "read_file": 1})


def test_orders_diverge_and_meet_again_within_a_task():
    orders = list(permutations(call("install", package=name) for name in "abc"))
    report = density(*orders)
    assert report.divergence == [Divergence(1, 3, 3), Divergence(2, 6, 3), Divergence(3, 6, 1)]
    assert (report.log10_orderings, report.widest_round) == (pytest.approx(math.log10(6)), 3)
    assert density(*orders, tasks="xxxyyy").names == 2


def test_rollouts_with_no_calls():
    report = density([], [])
    assert (report.calls, report.canonical_length, report.histories, report.names) == (0, 1, 1, 1)


def test_built_in_workloads_are_marked_synthetic(offline):
    reports = {each["name"]: each for each in json.loads(offline("measure", "--json").stdout)["reports"]}
    assert list(reports) == list(WORKLOADS)
    assert all(report["synthetic"] for report in reports.values())
    assert (reports["shell"]["canonical_length"], reports["sql"]["names"]) == (1, 1)
    assert offline("measure").stdout.count(b"synthetic") == 4


def test_a_folder_of_trajectories(offline, tmp_path):
    (tmp_path / "runs" / "one").mkdir(parents=True)
    (tmp_path / "runs" / "config.json").write_text("{}")
    file = save(tmp_path / "runs" / "one" / "run.jsonl", ["ls", call("list_files")], ["ls"])
    done = offline("measure", tmp_path / "runs", file, "--annotations", EXAMPLE_TOOLS, "--json")
    (report,) = json.loads(done.stdout)["reports"]
    assert [report[field] for field in ("synthetic", "rollouts", "histories", "names")] == [False, 2, 2, 1]
    assert b"config.json" in done.stderr
    assert "holds no trajectory" in offline.refuses("measure", tmp_path / "runs" / "config.json")
    assert "No such file" in offline.refuses("measure", tmp_path / "gone")


def replay(served, state, *options):
    done = served.trajctl("measure", "--replay", state, "--json", *options)
    return [report["replay"] for report in json.loads(done.stdout)["reports"]]


def test_replay_finds_hits_that_exact_prefixes_miss_and_starts_cold(served, state, tmp_path):
    file = save(
        tmp_path / "runs.jsonl",
        ["ls", "cat unique", "cat unique; ls"],
        ["pwd", "cat unique", call("click"), "never run"],
        ["ls", "cat unique", "cat unique; ls"],
    )
    for _ in range(2):
        (report,) = replay(served, state, file, "--reuse", "first")
        assert [report[field] for field in ("steps", "hits", "prefix_hits", "prefix_wrong")] == [8, 4, 3, 0]
        assert 0 < report["seconds_saved"] < report["seconds"]
        assert [(cause[:20], calls) for cause, calls in report["not_run"].items()] == [
            ("unknown tool 'click'", 2)
        ]
    assert served.client().branches() == []


def test_replay_counts_the_wrong_answers_of_exact_prefixes(served, state, tmp_path):
    (report,) = replay(served, state, save(tmp_path / "runs.jsonl", *[["od -N16 /dev/urandom"]] * 3))
    assert [report[field] for field in ("hits", "prefix_hits", "prefix_wrong")] == [0, 2, 2]


@pytest.mark.parametrize(
    ("tool", "whole", "parts"),
    [
        ("Read", {"file_path": "unique"}, [{"limit": 9}, {"offset": 9, "limit": 9}]),
        ("Grep", {"pattern": "a", "path": "unique"}, [{"head_limit": 1}, {"type": "py"}]),
        ("file_editor", {"command": "view", "path": "unique"}, [{"view_range": [1, n]} for n in (2, 3)]),
    ],
)
def test_reading_another_part_of_a_file_is_no_hit(served, state, tmp_path, tool, whole, parts):
    calls = [call(tool, **whole, **part) for part in [{}, *parts, parts[0]]]
    (report,) = replay(
        served, state, save(tmp_path / "runs.jsonl", *([each] for each in calls)), "--reuse", "first"
    )
    assert [report[field] for field in ("steps", "hits", "prefix_hits")] == [4, 1, 1]


def test_a_calls_own_folder_is_relative_to_that_of_the_replay(served, tmp_path):
    (tmp_path / "base/app/src").mkdir(parents=True)
    check = {"function": {"name": "bash", "arguments": {"command": "true", "workdir": "src"}}}
    chat = [
        {"role": "assistant", "tool_calls": [check]},
        {"role": "tool", "content": "<returncode>0</returncode>"},
    ]
    (tmp_path / "run.json").write_text(json.dumps(chat))
    state = served.client().import_path(tmp_path / "base")
    (report,) = replay(served, state, tmp_path / "run.json", "--cwd", "app")
    assert (report["steps"], report["exit_codes_unlike_recorded"]) == (1, 0)


def test_a_call_that_the_daemon_refuses_ends_only_its_own_rollout(served, state, tmp_path):
    file = save(tmp_path / "runs.jsonl", [call("bash", command="ls", workdir="a\0"), "pwd"], ["ls"])
    (report,) = replay(served, state, file)
    assert (report["steps"], sum(report["not_run"].values())) == (1, 2)


def test_the_commands_of_the_page_on_measuring(served, state, tmp_path):
    (tmp_path / "runs").mkdir()
    save(tmp_path / "runs" / "run.jsonl", ["ls"], ["ls"])
    (tmp_path / "examples").symlink_to(CHECKOUT / "examples")
    script = "".join(blocks("measure.md", "sh")).replace("--replay base", f"--replay {state}")
    printed = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, env=served.env, text=True)
    assert (printed.count("recorded"), printed.count("synthetic")) == (3, 4)
    assert re.search(r"TrajCache hits +1\n", printed)


def test_a_tool_that_the_daemon_lacks_keeps_its_determinism(served, state, tmp_path):
    (tmp_path / "tools.json").write_text('{"tools": {"look": {"run": ["ls"], "deterministic": true}}}')
    file = save(tmp_path / "runs.jsonl", [call("look")], [call("look")])
    assert replay(served, state, file, "--annotations", tmp_path / "tools.json")[0]["hits"] == 1


def test_every_workload_replays(served, state):
    for report in replay(served, state, "--rollouts", "2"):
        assert report["prefix_hits"] > 0
        assert (report["not_run"], report["prefix_wrong"], report["exit_codes_unlike_recorded"]) == ({}, 0, 0)


def test_annotations_show_the_daemons_tools(served):
    rows = [line.split("\t") for line in served.trajctl("annotations").stdout.splitlines()]
    assert ["put_file", "yes", "yes", "yes", "put_file (different path)", "-", ""] in rows
    shown = served.trajctl("annotations", "show", "--json").stdout
    assert Toolbox.from_json(shown.encode(), "shown").definitions == EXAMPLE.definitions


def test_annotations_check(offline, tmp_path):
    assert b"no contradictions" in offline("annotations", "check", EXAMPLE_TOOLS).stdout
    file = tmp_path / "tools.json"
    file.write_text('{"tools": {"on": {"idempotent": true}, "off": {"inverse_of": "on"}}}')
    assert b"off: it claims to undo on" in offline("annotations", "check", file, status=1).stdout
    file.write_text('{"tools": {"on": {"idempotant": true}}}')
    assert "did you mean 'idempotent'" in offline.refuses("annotations", "check", file)
    assert json.loads(offline("annotations", "schema", "recipe").stdout) == json_schema("recipe")


def test_all_orders_of_commuting_calls_execute_once(served, state):
    steps = [{"tool": "add_requirement", "args": {"requirement": name}} for name in "abc"]
    client = served.client()
    results = [client.realize({"base": state, "steps": list(order)}) for order in permutations(steps)]
    assert [result.executed_steps for result in results] == [3, 0, 0, 0, 0, 0]
    assert client.call(results[-1], "read_file", {"path": "requirements.txt"}).stdout == b"a\nb\nc\n"


def test_the_manuals_examples_work(served):
    amended, counting, timed = (
        Toolbox.from_json(text.encode(), "page") for text in blocks("annotations.md", "json")
    )
    assert "write_file" in amended.claims.commuting
    assert timed.resolve(call("sh", command="make")).volatile.mask(b"Build took 3 s") == b"Build took "
    assert counting.resolve(call("count", text="a")).argv[-2:] == (b"a", b"README.md")
    recipe = json.loads(blocks("recipes.md", "json")[0]) | {"base": str(CHECKOUT / "examples" / "project")}
    client = served.client()
    assert client.call(client.realize(recipe), "read_file", {"path": "notes.txt"}).stdout == b"ready\n"
