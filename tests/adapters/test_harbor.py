import json
import re
import shutil

import pytest

from tests import criu_support
from tests.adapters import outside
from tests.adapters.conftest import User
from tests.adapters.model_server import serving
from tests.pages import blocks
from tests.support import CHECKOUT, eventually

TERMINUS = ["--agent=terminus-2", "--model=openai/gpt-4o"]
FIX = "sed -i 's/total=$number/total=$((total + number))/' /app/total.sh"


@pytest.fixture
def task(user):
    task = shutil.copytree(CHECKOUT / "examples/harbor-task", user.folder / "task")
    (task / "environment/unique").write_text(str(user.folder))
    return task


@pytest.fixture
def prebuilt(user, task, tiny_rootfs):
    """The task with a `docker_image` that is already in the store, and no Dockerfile."""
    (task / "environment/Dockerfile").unlink()
    name = f"localhost/{user.folder.name}:1"
    user.client.import_path(tiny_rootfs, rootfs=True, tag=f"image/{name}")
    append(task, f'docker_image = "{name}"\nworkdir = "/app"')
    return task


def append(task, lines):
    with (task / "task.toml").open("a") as file:
        file.write(lines + "\n")


def command(job, *options):
    environment = [] if "-c" in options else ["--env", "trajcache.adapters.harbor:Environment"]
    return ["harbor", "run", "-p", "task", "--job-name", job, *environment, *options]


def scripted(user, **plan):
    return ["--agent", "scripted_agent:Agent", "--ak", f"plan={user.write('plan.json', plan)}"]


def harbor(user, job, *options):
    """Each trial's result with our record and its steps, in the order in which they started."""
    user.run(*command(job, *options))
    trials = []
    for path in (user.folder / "jobs" / job).glob("*/result.json"):
        result = json.loads(path.read_bytes())
        assert not result["exception_info"], result["exception_info"]["exception_traceback"]
        result |= user.read(path.with_name("trajcache.json")) | {"folder": path.parent}
        trials.append(result | {"steps": user.client.log(result["branch"])})
    return sorted(trials, key=lambda trial: trial["environment_setup"]["started_at"])


def rewards(trials):
    return [trial["verifier_result"]["rewards"]["reward"] for trial in trials]


def status_of(trial, text):
    """Of the last command that has this text."""
    commands = [
        step for step in trial["steps"] if step.kind == "exec" and text.encode() in step.action.argv[-1]
    ]
    return commands[-1].result.status


def test_the_oracle_solves_the_example_twice_and_the_second_trial_does_no_set_up(user, task, builders):
    (first,) = harbor(user, "first", "--agent=oracle")
    mark = list(user.client.events())[-1].sequence
    # A second build would now fail.
    user.write("broken/buildah", "#!/bin/sh\nexit 1\n").chmod(0o755)
    user.env["PATH"] = f"{user.folder}/broken:{user.env['PATH']}"
    (second,) = harbor(user, "second", "--agent=oracle")
    assert rewards([first, second]) == [1, 1]
    assert len({user.client.describe(trial["branch"]).branch.base for trial in (first, second)}) == 1
    executed = [event for event in user.client.events(after=mark) if event.kind == "executed"]
    assert {event.details["branch"] for event in executed} == {second["branch"]}
    assert status_of(second, "solve.sh") == status_of(second, "test.sh") == "executed"
    assert user.client.describe(second["branch"]).branch.released


def test_trials_at_once_share_one_build_and_a_changed_mode_is_a_new_one(user, task, builders):
    dockerfile = task / "environment/Dockerfile"
    dockerfile.write_text(dockerfile.read_text() + "RUN echo $(head -c8 /dev/urandom | sed -n l) > drawn\n")
    agent = scripted(user, run=["cat drawn; test -x total.sh && echo executable"])
    trials = harbor(user, "together", *agent, "-k3", "--ek=builder=podman")
    (task / "environment/total.sh").chmod(0o644)
    trials += harbor(user, "changed", *agent)
    seen = [trial["agent_result"]["metadata"]["seen"][0] for trial in trials]
    assert len(set(seen[:3])) == 1 and "executable" in seen[0] and "executable" not in seen[3]
    forced = harbor(user, "forced", *agent, "-k2", "--force-build")
    assert len({trial["agent_result"]["metadata"]["seen"][0] for trial in forced} - set(seen)) == 1
    assert rewards(trials) == [0] * 4


def test_each_phase_has_its_policy(user, prebuilt):
    agent = scripted(user, setup=["echo $RANDOM > /installed"], run=["cat /installed", "touch /done"])
    verifier = "--verifier=scripted_agent:ScopedVerifier"
    eager = harbor(user, "eager", *agent, verifier, "-k3", "-n1", "--ek=reuse=first")
    assert [status_of(trial, "RANDOM") for trial in eager] == ["executed", "hit", "hit"]
    assert [status_of(trial, "cat /installed") for trial in eager] == ["executed", "hit", "hit"]
    for trial in eager:
        after = trial["steps"][int(trial["agent_end"].partition("@")[2]) :]
        assert {step.result.reason for step in after if step.kind == "exec"} == {
            "the reuse policy is `never`"
        }
    # The form in which SkyRL passes an environment.
    config = user.write("job.yaml", blocks("harbor.md", "yaml")[0])
    (default,) = harbor(user, "default", *agent, "-c", config)
    assert [status_of(default, text) for text in ("RANDOM", "cat /installed", "touch")] == [
        "hit",
        "hit",
        "executed",
    ]


def test_a_trial_has_dockers_entrypoint_limits_and_copies(user, task, builders):
    append(task, "cpus = 1")
    entrypoint = ["sh", "-c", 'while :; do echo "$1 $3" > /root/serving; sleep 0.1; done', "start"]
    user.write("base/Dockerfile", f"FROM debian:bookworm-slim\nENTRYPOINT {json.dumps(entrypoint)}\n")
    user.run("buildah", "build", "--format=docker", "-t", "localhost/serving", "base")
    user.write("task/environment/Dockerfile", f"FROM localhost/serving\nLABEL of={user.folder}\n")
    greedy = "(x=$(seq 100000); while :; do x=$x$x; done); echo $? > /logs/verifier/reward.txt"
    user.write("task/tests/test.sh", f"#!/bin/bash\n{greedy}\n")
    given = user.write("given/file", "text\n")
    plan = [
        "until read -r line < /root/serving; do sleep 0.02; done 2>/dev/null; echo $line",
        "cd /sys/fs/cgroup; cat cpu.max cpu/cpu.cfs_quota_us",
        ["upload_dir", str(given.parent), "/tmp"],
        ["upload_file", str(given), "/root"],
        ["upload_file", str(given), "/new/"],
        "cat /tmp/file /root/file /new/file > /tmp/all",
        ["download_file", "/tmp/all", str(given.parent)],
    ]
    (trial,) = harbor(user, "like-docker", *scripted(user, run=plan))
    served, quota, _ = trial["agent_result"]["metadata"]["seen"]
    assert served == "sh sleep infinity\n" and quota.split()[0] == "100000"
    assert given.with_name("all").read_text() == "text\n" * 3
    assert user.client.stat(trial["agent_end"], "/tmp").mode == 0o41777
    # Only the greedy child was killed, so the script could write its exit code.
    assert rewards([trial]) == [137]


def test_an_entrypoint_that_only_prepares_leaves_no_process_and_one_that_ends_fails_the_trial(
    user, task, builders
):
    dockerfile = task / "environment/Dockerfile"
    text = dockerfile.read_text()
    dockerfile.write_text(
        text + """ENTRYPOINT ["sh", "-c", "echo once >> /began; exec \\"$@\\"", "start"]\n"""
    )
    look = scripted(user, run=["cat /began"])
    (first,) = harbor(user, "first", *look)
    (again,) = harbor(user, "again", *look, f"--ek=resume={first['folder']}")
    assert [each["agent_result"]["metadata"]["seen"] for each in (first, again)] == [["once\n"]] * 2
    assert not any(step.result.live for step in again["steps"])

    dockerfile.write_text(text + "ENTRYPOINT exit 3\n")
    user.run(*command("stopped", *look))
    (result,) = (user.folder / "jobs/stopped").glob("*/result.json")
    assert "ended with status 3" in user.read(result)["exception_info"]["exception_message"]


def test_a_killed_trial_resumes_and_any_step_continues_several_ways(user, prebuilt):
    with user.doomed(*command("crashed", *scripted(user, run=["echo 1 >> log", FIX, "HANG"]))) as harness:
        eventually(lambda: (user.folder / "hanging").exists() or harness.poll() is not None, "it hangs")
    (crashed,) = (user.folder / "jobs/crashed").glob("task__*")
    (resumed,) = harbor(user, "resumed", *scripted(user, run=["cat log"]), f"--ek=resume={crashed}")
    assert rewards([resumed]) == [1] and resumed["agent_result"]["metadata"]["seen"] == ["1\n"]

    look = scripted(user, run=["cat log; test -e /tests || echo no tests"])
    (again,) = harbor(user, "again", *look, f"--ek=resume={resumed['folder']}")
    assert again["agent_result"]["metadata"]["seen"] == ["1\nno tests\n"]

    (step,) = [step.result.index for step in resumed["steps"] if b"echo 1 >> log" in step.action.argv]
    forks = harbor(user, "forks", *look, "-k3", f"--ek=state={resumed['branch']}@{step}")
    assert rewards(forks) == [0, 0, 0]
    assert [fork["agent_result"]["metadata"]["seen"] for fork in forks] == [["1\nno tests\n"]] * 3


def test_an_agent_that_runs_out_of_time_is_graded_on_what_it_had_done(user, prebuilt):
    toml = prebuilt / "task.toml"
    toml.write_text(toml.read_text().replace("timeout_sec = 120", "timeout_sec = 5"))
    user.run(*command("late", *scripted(user, run=[f"{FIX}; echo so far > /logs/agent/log; sleep 600"])))
    (trial,) = (user.folder / "jobs/late").glob("task__*")
    result = user.read(trial / "result.json")
    assert result["exception_info"]["exception_type"] == "AgentTimeoutError"
    assert rewards([result]) == [1] and (trial / "agent/log").read_text() == "so far\n"
    assert user.client.read_file(user.read(trial / "trajcache.json")["agent_end"], "/logs/agent/log")


def test_a_separate_verifier_never_starts_from_the_agents_files(user, prebuilt):
    toml = prebuilt / "task.toml"
    text = toml.read_text().replace("[verifier]", '[verifier]\nenvironment_mode = "separate"')
    toml.write_text(text.replace("[agent]", '[agent]\nuser = "agent"'))
    user.write("task/tests/test.sh", "#!/bin/bash\n[ -e /tmp/left ]; echo $? > /logs/verifier/reward.txt\n")
    user.write("task/solution/solve.sh", "#!/bin/bash\nid -u > /tmp/left\n")
    (first,) = harbor(user, "first", "--agent=oracle")
    assert user.client.read_file(first["agent_end"], "/tmp/left") == b"1000\n"
    continued = harbor(user, "continued", "--agent=nop", f"--ek=state={first['agent_end']}")
    assert rewards([first, *continued]) == [1, 1]


@pytest.mark.parametrize("need", ["compose", "GPU"])
def test_compose_and_gpu_tasks_are_refused_at_the_start(user, prebuilt, need):
    if need == "GPU":
        append(prebuilt, "gpus = 1")
    else:
        user.write("task/environment/docker-compose.yaml", "services: {}\n")
    before = len(list(user.client.events()))
    done = user.run(*command("refused", "--agent=oracle"), check=False)
    expected = "task task needs a GPU" if need == "GPU" else "TrajCache runs no compose services"
    assert expected in done.stdout + done.stderr
    assert len(list(user.client.events())) == before


@pytest.fixture
def typing_model():
    """A model that answers Terminus with the keystrokes in its list."""
    pending = []

    def script(messages, _):
        # Keep waiting until the terminal shows what the next keys need.
        keys = pending.pop(0)[1] if pending and pending[0][0] in str(messages[-1]) else ""
        reply = {"analysis": "", "plan": "", "task_complete": not (keys or pending)}
        return {"content": json.dumps(reply | {"commands": [{"keystrokes": keys, "duration": 0.3}]})}

    with serving(script) as server:
        yield server, pending


def test_terminus_works_in_tmux_and_the_verifier_reaches_its_server(user, task, debian, typing_model):
    server, pending = typing_model
    pending += [
        ("", "echo 1 > /srv/answer; python3 -m http.server -b 127.0.0.1 -d /srv 8000\n"),
        ("Serving HTTP", "\n"),
    ]
    user.write(
        "task/tests/test.sh",
        "#!/bin/bash\n(curl -s 127.0.0.1:8000/answer || echo 0) > /logs/verifier/reward.txt\n",
    )
    user.env["OPENAI_API_KEY"] = "unused"
    terminus = [*TERMINUS, f"--ak=api_base={server.url}", "--ak=record_terminal_session=false"]
    (trial,) = harbor(user, "typed", *terminus, f"--ek=state={debian}")
    assert rewards([trial]) == [1] and trial["steps"][-1].result.live
    assert "Serving HTTP" in (trial["folder"] / "agent/terminus_2.pane").read_text()

    pending += [("", "cat /srv/answer /srv/answer | wc -c | sed s/^/size=/\n"), ("size=4", "\n")]
    asked, choice = server.calls[-1]
    server.calls.clear()
    (continued,) = harbor(user, "continued", *terminus, f"--ek=resume={trial['folder']}", "--ek=live=files")
    assert not pending and rewards([continued]) == [0]
    *history, prompt = server.calls[0][0]["messages"]
    assert history == [*asked["messages"], choice["message"]] and "restarted" in prompt["content"]


def test_terminus_has_its_network_between_steps_and_goes_on_in_the_same_tmux(
    tmp_path, debian_rootfs, typing_model
):
    server, pending = typing_model
    # The shell looks for its route while Terminus waits outside, and draws a number that is in no file.
    samples = "n=0; for i in {1..20}; do grep -q ^tap /proc/net/route && ((n++)); sleep 0.03; done"
    pending += [
        ("", f"drawn=$RANDOM$RANDOM; {samples}; echo routes=$n drawn=$drawn.\n"),
        ("routes=20", "drawn=later; echo $drawn > /later; echo now=$drawn\n"),
        ("now=later", "\n"),
    ]
    with criu_support.daemon() as daemon:
        user = User(daemon, tmp_path)
        shutil.copytree(CHECKOUT / "examples/harbor-task", tmp_path / "task")
        user.write("task/task.toml", '[environment]\nnetwork_mode = "public"\n')
        user.write("task/tests/test.sh", "#!/bin/bash\necho 1 > /logs/verifier/reward.txt\n")
        user.env["OPENAI_API_KEY"] = "unused"
        terminus = [*TERMINUS, f"--ak=api_base={server.url}", "--ak=max_turns=30"]
        (image,) = user.client.branch(user.client.import_path(debian_rootfs, rootfs=True))
        image.put(outside.asciinema(), "/usr/lib/python3/dist-packages/asciinema")
        program = "#!/usr/bin/python3\nfrom asciinema.__main__ import main\nmain()\n"
        base = image.write_file("/usr/bin/asciinema", program, mode=0o755).state
        (trial,) = harbor(user, "first", *terminus, f"--ek=state={base}", "--ek=checkpoints=true")
        drawn = re.search(r"drawn=(\d+)\.", (trial["folder"] / "agent/terminus_2.pane").read_text())[1]
        (typed,) = [
            step.result.index for step in trial["steps"] if b"drawn=later" in b"".join(step.action.argv)
        ]

        # The call that typed it is made again, word for word.
        turn = next(at for at, (_, choice) in enumerate(server.calls) if "drawn=later" in str(choice))
        asked = server.calls[turn][0]["messages"]
        server.calls.clear()
        looks = "ls /later /dev/shm; echo kept=$drawn,$ASCIINEMA_REC,${PYTHONPATH-unset}\n"
        pending += [(f"drawn={drawn}.", looks), (f"kept={drawn},1,unset", "\n")]
        (fork,) = harbor(user, "fork", *terminus, f"--ek=state={trial['branch']}@{typed - 1}")
        pane = (fork["folder"] / "agent/terminus_2.pane").read_text()
        assert not pending and "cannot access '/later'" in pane and f"drawn={drawn}." in pane
        assert server.calls[0][0]["messages"] == asked and "trajcache-asciinema\n" not in pane
        assert f"kept={drawn}" in (fork["folder"] / "agent/recording.cast").read_text()
        steps = user.read(fork["folder"] / "agent/trajectory.json")["steps"]
        assert [step["message"] for step in steps[: len(asked)]] == [each["content"] for each in asked]
        export = user.run("trajctl", "export", fork["branch"], "--format=chat", "--rights=training")
        (line,) = map(json.loads, export.stdout.splitlines())
        assert all(each["target"] for each in line["trajcache"]["transitions"])
        made_by = [each["branch"] for each in line["trajcache"]["transitions"]]
        assert made_by == [made_by[0]] * turn + [made_by[-1]] * len(server.calls) and len(set(made_by)) == 2

        # In the middle of a turn, the model is shown what its keys have done, and nothing later.
        server.calls.clear()
        harbor(user, "midway", *terminus, f"--ek=state={trial['branch']}@{typed}")
        *history, reply, prompt = server.calls[0][0]["messages"]
        assert history == asked and "drawn=later" in reply["content"] and "now=later" in prompt["content"]
