import json
import os

from tests.adapters.conftest import INSIDE
from tests.support import eventually

SCRIPT = ["echo one >> notes", "echo two >> notes", "echo three >> notes"]


def command(user, folder, sandbox, *options, **plan):
    task = [f"{INSIDE}/scripted_task.py", "-T", f"plan={user.write('plan.json', plan)}"]
    return ["inspect", "eval", *task, "--sandbox", sandbox, "--log-dir", folder, *options]


def evaluate(user, folder, sandbox, *options, **plan):
    """The log's path and its samples."""
    user.run(*command(user, folder, sandbox, "--log-format=json", *options, **plan))
    (path,) = (user.folder / folder).glob("*_scripted_*.json")
    log = user.read(path)
    assert log["status"] == "success", log.get("error")
    return str(path), log["samples"]


def answers(samples):
    return [sample["scores"]["notes"]["answer"].splitlines() for sample in samples]


def steps(sample):
    notes = [event["data"] for event in sample["events"] if event.get("source") == "trajcache"]
    return [note for note in notes if "phase" in note]


def test_the_conformance_suite_passes(user, debian):
    # Root may read and write any file, and some checks expect to be refused.
    home = user.client.sh(debian, "useradd -m someone").state
    config = user.write("trajcache.json", {"state": home, "user": "someone", "cwd": "/home/someone"})
    outcomes = json.loads(user.run("python", INSIDE / "self_check.py", config).stdout)
    assert len(outcomes) >= 50
    assert {name: outcome for name, outcome in outcomes.items() if outcome != "passed"} == {}


def test_set_up_runs_once_and_scorers_every_time_and_any_turn_can_be_continued(user):
    config = user.write("trajcache.json", {"reuse": "first", "env": {"RUN": str(user.folder)}})
    sandbox = f"trajcache:{config}"
    log, samples = evaluate(user, "first", sandbox, "--epochs=4", "--max-samples=1", script=SCRIPT)
    assert answers(samples) == [["given", "set up", "one", "two", "three"]] * 4
    for sample in samples[1:]:
        statuses = [(step["phase"], step["status"]) for step in steps(sample)]
        # A command and a read, once by score() in the solver and once at the end.
        assert statuses[-7:] == [("agent", "hit")] * 3 + [("checking", "executed")] * 4
        assert set(statuses[:-7]) == {("setup", "hit")}

    other = ["not run", "echo other >> notes"]
    _, forks = evaluate(user, "forks", sandbox, "--epochs=3", script=other, log=log, turn=1)
    assert answers(forks) == [["given", "set up", "one", "other"]] * 3
    branches = [user.client.describe(steps(fork)[-1]["point"].partition("@")[0]).branch for fork in forks]
    assert len({branch.id for branch in branches}) == 3
    assert all(branch.released for branch in branches)
    assert {branch.parent for branch in branches} == {steps(samples[0])[0]["point"].partition("@")[0]}


def test_a_run_that_was_killed_resumes_and_the_agent_has_the_default_policy(user):
    marked = [f"echo one >> notes # {user.folder}", "echo two >> notes"]
    with user.doomed(*command(user, "crashed", "trajcache", script=[*marked, "HANG"])) as harness:
        eventually(lambda: (user.folder / "hanging").exists() or harness.poll() is not None, "it hangs")
    (log,) = (user.folder / "crashed").glob("*.eval")
    script = ["not run", "not run", "echo after >> notes; printf '\\xff'", "echo \0"]
    _, (sample,) = evaluate(user, "resumed", "trajcache", script=script, log=str(log))
    assert answers([sample]) == [["given", "set up", "one", "two", "after"]]
    replies = [message for message in sample["messages"] if message["role"] == "tool"]
    assert replies[2]["content"] == "\ufffd"
    assert "null byte" in replies[3]["error"]["message"]
    branch = steps(sample)[-1]["point"].partition("@")[0]
    (own,) = [entry for entry in user.client.log(branch) if marked[0].encode() in entry.action.argv]
    again = user.client.lookup_step(f"{branch}@{own.result.index - 1}", own.action.argv, timeout=60)
    assert "not a plain command" in again.reason


def test_a_compose_file_is_built_and_injected_tools_work(user, debian, builders):
    entrypoint = json.dumps(["sh", "-c", 'echo "built $WHO $*" > /built; exec "$@"', "start"])
    user.write("image/Dockerfile", f"FROM debian:bookworm-slim\nENTRYPOINT {entrypoint}\n")
    builds = user.client.tags().keys()
    service = {"build": "image", "working_dir": "/new", "environment": ["WHO=me"], "network_mode": "none"}
    compose = user.write("compose.yaml", {"services": {"default": service | {"command": "sleep infinity"}}})
    _, samples = evaluate(
        user,
        "image/logs",
        f"trajcache:{compose}",
        "--epochs=2",
        "--max-samples=1",
        script=['echo "$(</built) $WHO $PWD" >> notes'],
    )
    assert answers(samples) == [["given", "set up", "built me sleep infinity me /new"]] * 2
    assert len(user.client.tags().keys() - builds) == 1

    edit = {"command": "str_replace", "path": "/notes", "old_str": "given", "new_str": "edited"}
    _, samples = evaluate(user, "edited", f"trajcache:{debian}", script=[edit])
    assert answers(samples) == [["edited", "set up"]]


def test_a_compose_file_such_as_those_of_inspect_evals_is_followed(user, debian):
    user.client.tag("image/evals/task:1", debian)
    user.write("agent.env", "FILED=file\nBOTH=file\n")
    own, other = ("amd64", "arm64") if os.uname().machine == "x86_64" else ("arm64", "amd64")
    service = {
        "image": "evals/task:1",
        "platform": f"linux/{own}",
        "x-default": True,
        "entrypoint": [],
        "runtime": "runc",
        "command": ["sleep", "infinity"],
        "env_file": ["agent.env"],
        "environment": {"BOTH": "listed"},
        "deploy": {"resources": {"limits": {"memory": "1.5gb", "cpus": 0.5}}},
        "pids_limit": 200,
    }
    compose = user.write("compose.yaml", {"services": {"target": service}})
    _, (sample,) = evaluate(user, "own", f"trajcache:{compose}", script=["echo $FILED $BOTH >> notes"])
    assert answers([sample]) == [["given", "set up", "file listed"]]
    limits = user.client.log(steps(sample)[-1]["point"])[-1].action.limits
    assert (limits.memory_bytes, limits.processes, limits.cpus) == (1536 << 20, 200, 0.5)

    user.write("compose.yaml", {"services": {"target": service | {"platform": f"linux/{other}/v8"}}})
    user.run(*command(user, "other", f"trajcache:{compose}", "--log-format=json", script=[]), check=False)
    (log,) = (user.folder / "other").glob("*_scripted_*.json")
    assert f"linux/{other}/v8 is asked for" in user.read(log)["error"]["message"]


def test_a_command_calls_a_sandbox_service_and_outlives_one_that_is_cancelled(user, debian):
    options = ["--sandbox", f"trajcache:{debian}", "--log-dir=logs", "--log-format=json"]
    user.run("inspect", "eval", f"{INSIDE}/service_task.py", *options)
    log = user.read(next((user.folder / "logs").glob("*_service_*.json")))
    assert log["status"] == "success", log.get("error")
    (sample,) = log["samples"]
    assert sample["metadata"] == {"sum": "5\n", "partial": "kept\n", "polling": 0.2}
    history = user.client.log(steps(sample)[-1]["point"])
    (doomed,) = [step for step in history if step.action.argv and b"sleep 600" in step.action.argv[-1]]
    assert doomed.result.ending == "cancelled"


REFUSED = {
    "two-compose.yaml": ({"services": {"a": {"image": "a"}, "b": {"image": "b"}}}, "has 2 services"),
    "volume-compose.yaml": ({"services": {"a": {"image": "a", "volumes": ["/x:/y"]}}}, "uses volumes"),
    "server-compose.yaml": ({"services": {"a": {"image": "a", "command": "nginx"}}}, "more than wait"),
    "variable-compose.yaml": ({"services": {"a": {"image": "${IMAGE}"}}}, "substitution"),
    "gpu-compose.yaml": (
        {"services": {"a": {"deploy": {"resources": {"reservations": {"devices": [{"count": 1}]}}}}}},
        "uses a GPU",
    ),
    "entry-compose.yaml": ({"services": {"a": {"entrypoint": "a 'b"}}}, "cannot be split"),
    "size-compose.yaml": ({"services": {"a": {"mem_limit": "much"}}}, "not a number: 'much'"),
    "files-compose.yaml": ({"services": {"a": {"env_file": "absent"}}}, "absent does not exist"),
    "unknown-compose.yaml": ({"services": {"a": {"dns": "a"}}}, "at services.a: Value error, Unknown field"),
    "cut-compose.yaml": ("services: [", "cut-compose.yaml: while parsing"),
    "typo.json": ({"sate": "base"}, "typo.json: field 'sate'"),
    "blank.json": ({"state": ""}, "field 'state'"),
    "list.json": ([], "list.json"),
    "cut.json": ('{"state": ', "cut.json"),
}


def test_what_cannot_be_provided_is_refused_in_one_line(user):
    probe = (
        "import sys\nfrom trajcache import TrajCacheError\nfrom trajcache.adapters.inspect.config import config_of\n"
        "for path in sys.argv[1:]:\n"
        "    try: print(config_of(path))\n"
        "    except TrajCacheError as error: print(error)\n"
    )
    paths = [user.write(name, written) for name, (written, _) in REFUSED.items()]
    lines = user.run("python", "-c", probe, *paths).stdout.splitlines()
    for line, (_, complaint) in zip(lines, REFUSED.values(), strict=True):
        assert complaint in line
