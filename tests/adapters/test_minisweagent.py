import json
import re
import shutil

from tests.adapters import outside
from tests.fusefs.test_images import registry  # noqa: F401
from tests.support import eventually, reference_file

OURS = "trajcache.adapters.minisweagent.Environment"
RUNNER = ["python", "-m", "trajcache.adapters.minisweagent"]
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && "


def model(*turns):
    """The deterministic test model. A turn is one command or a list of them."""
    actions = [[{"command": each} for each in ([turn] if isinstance(turn, str) else turn)] for turn in turns]
    outputs = [
        {"role": "assistant", "content": "go", "extra": {"actions": each, "cost": 0}} for each in actions
    ]
    return {"model_class": "deterministic", "model_name": "deterministic", "outputs": outputs}


def command(user, name, turns, environment_class=OURS, /, **environment):
    config = user.write(f"{name}.yaml", {"model": model(*turns), "environment": environment})
    options = [
        "--environment-class",
        environment_class,
        "-c",
        "mini.yaml",
        "-c",
        config,
        "-o",
        f"{name}.traj.json",
    ]
    return ["mini", "-y", "--exit-immediately", "-t", "Do it.", *options]


def mini(user, name, turns, /, *arguments, **environment):
    user.run(*command(user, name, turns, *arguments, **environment))
    return user.read(f"{name}.traj.json")


def observations(trajectory):
    extras = [message.get("extra", {}) for message in trajectory["messages"]]
    return [
        extra
        for extra in extras
        if "raw_output" in extra and extra["exception_info"] != "action was not executed"
    ]


def outputs(trajectory):
    return [(extra["returncode"], extra["raw_output"]) for extra in observations(trajectory)]


def both_ways(user, source, turns, **environment):
    """What the agent saw and submitted in its local environment, and in ours."""
    local = shutil.copytree(source, user.folder / "local", symlinks=True)
    state = user.client.import_path(source)
    runs = (
        mini(user, "local", turns, "local", cwd=str(local), **environment),
        mini(user, "ours", turns, state=state, interpreter=["sh", "-c"], **environment),
    )
    return [
        [
            (code, text.replace(str(local), "/workspace"))
            for code, text in [*outputs(run), (0, run["info"]["submission"])]
        ]
        for run in runs
    ]


def test_the_recorded_django_trajectory_gives_the_outputs_of_the_local_environment(user):
    recorded = json.loads(reference_file("formats/mini-swe-agent-django-16255.traj.json").read_bytes())
    replies = [message["content"] for message in recorded["messages"] if message["role"] == "assistant"]
    turns = [re.search(r"(?s)```\w*\n(.*?)```", reply)[1] for reply in replies]
    env = {
        "PATH": "/usr/bin:/bin",
        "PYTHONPATH": ".:.deps",
        "LC_ALL": "C.UTF-8",
        "DJANGO_TEST_PROCESSES": "1",
    }
    local, ours = (
        [(code, re.sub(r"in \d+\.\d+s", "in TIME", text)) for code, text in run]
        for run in both_ways(user, outside.django(), turns, env=env, timeout=200)
    )
    assert ours == local
    assert len(ours) == len(turns) and {code for code, _ in ours} == {0}
    assert "Caught expected ValueError" in ours[3][1] and "Success!" in ours[6][1]
    assert re.search(r"Ran \d\d tests in TIME\s+OK", ours[-3][1])
    assert "+            except (TypeError, ValueError):" in ours[-1][1]


def test_awkward_commands_give_the_outputs_of_the_local_environment(user):
    source = user.write("source/file", "text\n").parent
    turns = [
        "for n in 1 2 3; do echo out $n; echo err $n >&2; done; exit 3",
        r"printf 'a\r\nb\rc\377'",
        "cd /; export GONE=1",
        "echo $GONE; cat file; cat",
        "echo partial; exec sleep 60",
        "echo \0",
        f"{SUBMIT}false",
        f"echo; {SUBMIT}cat file",
    ]
    local, ours = both_ways(user, source, turns, timeout=3)
    assert ours == local
    assert ours[0] == (3, "out 1\nerr 1\nout 2\nerr 2\nout 3\nerr 3\n")
    assert ours[4:] == [
        (-1, "partial\n"),
        (-1, ""),
        (1, "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT\n"),
        (0, "text\n"),
    ]
    assert "timed out after 3 seconds" in observations(user.read("ours.traj.json"))[4]["exception_info"]


def test_policies_and_credentials(user):
    user.write("project/name", str(user.folder))
    recipe = user.write(
        "recipe.json", {"base": "./project", "steps": [{"argv": ["sh", "-c", "date +%N > made"]}]}
    )
    user.env |= {"SOME_TOKEN": "0123456789abcdef", "PLAIN": "seen"}
    program = f"""
import json
from minisweagent.exceptions import Submitted
from trajcache.adapters.minisweagent import Environment

for reuse in (None, None, "first", "first"):
    env = Environment(recipe={str(recipe)!r}, reuse=reuse, setup=["echo $RANDOM >> made"],
                      forward_env=["SOME_TOKEN", "PLAIN"], env={{"DB_PASSWORD": "part-of-the-task"}})
    runs = [env.execute({{"command": "cat made"}}), env.verify("echo $SOME_TOKEN $PLAIN $DB_PASSWORD")]
    try:
        env.execute({{"command": "{SUBMIT}echo patch"}})
    except Submitted as end:
        statuses = [entry.result.status for entry in env.branch.log()[1:]]
        print(json.dumps([env.branch.id, statuses, [run["output"] for run in runs], end.messages[0]["content"]]))
"""
    branches, statuses, seen, patches = zip(
        *map(json.loads, user.run("python", "-c", program).stdout.splitlines()), strict=True
    )
    assert statuses == (["executed"] * 3,) * 2 + (["hit", "executed", "hit"],) * 2
    assert seen == ([seen[0][0], "[secret] seen part-of-the-task\n"],) * 4
    assert patches == ("patch\n",) * 4
    assert all(user.client.describe(branch).branch.released for branch in branches)
    assert "0123456789abcdef" not in repr(user.client.log(branches[0]))


def test_any_turn_continues_several_ways(user):
    turns = ["echo 1 >> log", ["echo 2a >> log", "echo 2b >> log"], "echo 3 >> log", f"{SUBMIT}cat log"]
    original = mini(user, "run", turns, state=user.client.empty())
    other = user.write("other.yaml", {"model": model("echo new >> log", f"{SUBMIT}cat log")})
    printed = user.run(*RUNNER, "continue", "run.traj.json", "--turn=2", "-n3", "-c", other).stdout
    assert printed.splitlines() == [f"run.{number}.traj.json Submitted" for number in (1, 2, 3)]
    forks = [user.read(f"run.{number}.traj.json") for number in (1, 2, 3)]
    assert len({fork["info"]["trajcache"]["branch"] for fork in forks}) == 3
    for fork in forks:
        assert fork["info"]["submission"] == "1\n2a\n2b\nnew\n"
        assert fork["messages"][:7] == original["messages"][:7] and len(fork["messages"]) == 11
        assert fork["info"]["model_stats"]["api_calls"] == 4
    assert user.read("run.traj.json") == original

    user.run(*RUNNER, "continue", "run.2.traj.json", "--turn=0")
    assert user.read("run.2.1.traj.json")["info"]["submission"] == "new\n"
    for arguments, complaint in [
        (["run.traj.json", "--turn=9"], "has no finished turn 9; its last is 3"),
        ([other], "is not a trajectory"),
        ([user.write("cut.json", '{"info"')], "cut.json"),
    ]:
        (line,) = user.run(*RUNNER, "continue", *arguments, check=False).stderr.splitlines()
        assert complaint in line


def test_a_killed_run_resumes_with_its_server(user):
    serve = "mkfifo /tmp/pipe; while :; do echo served > /tmp/pipe; done > /dev/null 2>&1 &"
    turns = ["echo 1 >> log", "test -p /tmp/pipe", "/sleep 600"]
    with user.doomed(*command(user, "run", turns, state=user.client.empty(), setup=[serve])):
        saved = user.folder / "run.traj.json"
        eventually(
            lambda: saved.exists() and saved.read_text().count('"raw_output"') == 2, "two turns are saved"
        )
        eventually(lambda: saved.read_text().endswith("\n}"), "the file is whole")
    rest = user.write("rest.yaml", {"model": model(f"{SUBMIT}cat log && head -n1 /tmp/pipe")})
    assert "set `live` to inexact" in user.run(*RUNNER, "continue", saved, "-c", rest, check=False).stderr
    user.run(*RUNNER, "continue", saved, "-c", rest, "-c", "environment.live=inexact")
    assert user.read("run.1.traj.json")["info"]["submission"] == "1\nserved\n"
    user.client.release(user.read("run.traj.json")["info"]["trajcache"]["branch"])


def test_the_manual(user):
    assert "run.4.traj.json Submitted" in (printed := user.follow("mini-swe-agent"))
    assert "Submitted 0\n" in printed


def test_an_image_is_pulled_once(user, tiny_rootfs, registry):  # noqa: F811
    host, server = registry
    archive = user.folder / "image.tar"
    user.client.export(user.client.import_path(tiny_rootfs, rootfs=True), archive, format="oci")
    user.run("skopeo", "copy", "--dest-tls-verify=false", f"oci-archive:{archive}", f"{host}/app:v1")
    for _ in range(2):
        run = mini(
            user, "run", [f"{SUBMIT}id -un"], image=f"{host.removeprefix('docker://')}/app:v1", user="agent"
        )
        assert run["info"]["submission"] == "agent\n"
        server.kill()


def test_a_batch_gives_each_instance_its_image_and_resumes(user, debian):
    names = ["first", "second"]
    for name in names:
        venv = (
            f"python3 -m venv --without-pip /opt/{name} && echo '. /opt/{name}/bin/activate' > /root/.bashrc"
        )
        # No registry is asked for an image that has this tag.
        user.client.tag(f"image/localhost/{name}:1", user.client.sh(debian, venv))
    rows = [
        {"instance_id": name, "problem_statement": "Do it.", "image_name": f"localhost/{name}:1"}
        for name in names
    ]
    user.write("data/test.jsonl", "\n".join(map(json.dumps, rows)))

    def batch(*turns):
        config = {"model": model(*turns), "run": {"env_startup_command": "echo {{instance_id}} > log"}}
        options = ["-c", "swebench.yaml", "-c", user.write("batch.yaml", config), "-o", "out", "-w2"]
        return [*RUNNER, "swebench", "--subset", user.folder / "data", "--split=test", *options]

    with user.doomed(
        *batch("python -c 'import os, sys; print(sys.prefix, os.getcwd())' >> log", "/sleep 600")
    ) as harness:
        saved = [user.folder / f"out/{name}/unfinished.json" for name in names]
        eventually(
            lambda: all(path.exists() for path in saved) or harness.poll() is not None, "a turn is saved"
        )
    user.run(*batch(f"{SUBMIT}cat log"))
    patches = {name: entry["model_patch"] for name, entry in user.read("out/preds.json").items()}
    assert patches == {name: f"{name}\n/opt/{name} /testbed\n" for name in names}
    assert not any(path.exists() for path in saved)
