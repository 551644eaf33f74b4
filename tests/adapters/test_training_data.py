"""With no code of the user's, each framework's job leaves as what its model was asked and what it said."""

import json
import shutil

import pytest

from tests.adapters.conftest import INSIDE
from tests.adapters.model_server import serving
from tests.support import CHECKOUT
from trajcache import bundle as bundles

MINI = ["python", "-m", "trajcache.adapters.minisweagent"]
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
FIX = "sed -i 's/total=$number/total=$((total + number))/' /app/total.sh"


def prose(number):
    return f'  Reply {number}: café \N{SNOWMAN}\t"quoted" \\ {"long " * 40}\r\n'


def calling(number, *commands):
    """Arguments are spaced as no library would write them."""
    calls = [
        {"id": f"call-{number}-{at}", "type": "function", "function": {"name": "bash", "arguments": text}}
        for at, text in enumerate(f'{{ "command":{json.dumps(command)}}}' for command in commands)
    ]
    said = {"content": prose(number), "reasoning_content": f"Thought {number}."}
    return said | {"tool_calls": calls} if calls else said


def turn_of(messages):
    return sum(message["role"] == "assistant" for message in messages)


def exported(user, job, format="chat"):
    done = user.run("trajctl", "export", "--job", job, "--format", format, "--rights", "training")
    assert done.stderr == ""
    return [json.loads(line) for line in done.stdout.splitlines()]


def trained(line):
    """Each trained message, with its prompt and its tokens."""
    weighted = [at for at, message in enumerate(line["messages"]) if message.get("weight")]
    entries = line["trajcache"]["transitions"]
    assert weighted == [entry["message"] for entry in entries]
    messages = [{key: item for key, item in each.items() if key != "weight"} for each in line["messages"]]
    return [(messages[entry["message"]], messages[: entry["message"]], entry) for entry in entries]


def check_calls(server, lines, numbers, *, exact=True):
    """The trained turns are these calls of the server, with their prompts, and no others."""
    found = set()
    for line in lines:
        for reply, prompt, entry in trained(line):
            (number,) = (at for at, (_, choice) in enumerate(server.calls) if choice["message"] == reply)
            request, choice = server.calls[number]
            assert (line["trajcache"]["rollout"], number) not in found
            found.add((line["trajcache"]["rollout"], number))
            assert [each["role"] for each in prompt] == [each["role"] for each in request["messages"]]
            for ours, sent in zip(prompt, request["messages"], strict=True):
                assert ours["role"] == "assistant" or ours["content"] == sent["content"]
            for tool in request.get("tools", ()):
                tool["function"].pop("strict", None)  # Inspect's provider adds it, for the server.
            assert line.get("tools") == request.get("tools")
            assert entry["view"] == ("exact" if exact else "reconstructed")
            if exact:
                assert (entry["prompt_token_ids"], entry["token_ids"]) == ([1, 2, number], [number])
                assert entry["logprobs"] == [choice["logprobs"]["content"][0]["logprob"]]
    assert sorted({number for _, number in found}) == list(numbers)


def check_other_formats(user, job, lines, *hidden):
    replies = {reply["content"] for line in lines for reply, _, _ in trained(line)}
    (episode,), documents = exported(user, job, "episode"), exported(user, job, "atif")
    assert {each["action_target"]["value"]["reply"]["content"] for each in episode["transitions"]} == replies
    steps = [step for document in documents for step in document["steps"]]
    own = [step for step in steps if step["source"] == "agent" and not step.get("is_copied_context")]
    assert {step["message"] for step in own} == replies
    (bundle,) = exported(user, job, "bundle")
    assert "AT-Training" in bundles.load(json.dumps(bundle).encode()).profiles
    for text in hidden:
        assert text in json.dumps(bundle)
        assert text not in json.dumps([[line["messages"] for line in lines], episode, steps])


def statuses(user, line):
    return [
        step.result.status for step in user.client.log(line["trajcache"]["rollout"]) if step.owner == "agent"
    ]


def about(lines, key):
    return [line["trajcache"][key] for line in lines]


def test_a_batch_of_mini_swe_agent(user, tiny_rootfs):
    (tiny_rootfs / "unique").write_text(str(user.folder))
    image = f"localhost/{user.folder.name}:1"
    user.client.import_path(tiny_rootfs, rootfs=True, tag=f"image/{image}")
    rows = [{"instance_id": name, "problem_statement": f"Do {name}.", "image_name": image} for name in "ab"]
    user.write("data/test.jsonl", "\n".join(map(json.dumps, rows)))

    def script(messages, number):
        if number == 1:
            return calling(number)  # No call, which the agent answers with a complaint.
        return calling(number, *[["echo one > f", "cat f"], [SUBMIT]][turn_of(messages)])

    job = user.folder.name
    with serving(script) as server:
        settings = {"api_base": server.url, "api_key": "unused"}
        model = {
            "model_name": "hosted_vllm/small",
            "cost_tracking": "ignore_errors",
            "model_kwargs": settings,
        }
        config = user.write("batch.yaml", {"model": model, "environment": {"reuse": "first"}})
        options = ["--split=test", "-c", "swebench.yaml", "-c", config, "-o", job]
        user.run(*MINI, "swebench", "--subset", user.folder / "data", *options)
        user.run(*MINI, "continue", f"{job}/b/b.traj.json", "--turn=1")
    report = user.write("report.json", {"resolved_ids": ["b"], "unresolved_ids": ["a"], "error_ids": []})
    assert user.run(*MINI, "rewards", job, report).stdout == "a 0\nb 1\n"
    lines = exported(user, job)
    check_calls(server, lines, range(6))
    # The reply that the agent dropped ends the first line, since the model never saw it again.
    assert about(lines, "task") == ["a", "a", "b", "b"] and about(lines, "reward") == [0, 0, 1, None]
    parent, fork = lines[2:]
    assert statuses(user, parent) == ["hit"] * 3
    assert fork["trajcache"]["forked_from"] == parent["trajcache"]["rollout"] + "@2"
    assert trained(fork)[0] == trained(parent)[0] and trained(fork)[1] != trained(parent)[1]
    check_other_formats(user, job, lines)


ONE_AGENT = """
import sys
from minisweagent.agents.default import DefaultAgent
from minisweagent.models.test_models import DeterministicResponseAPIToolcallModel, make_response_api_output
from trajcache.adapters.minisweagent import Environment

turns = enumerate(["echo hello", sys.argv[2]])
outputs = [make_response_api_output(f"Turn {n}.", [{"command": each, "tool_call_id": f"c{n}"}]) for n, each in turns]
environment = Environment(state=sys.argv[1], job=sys.argv[3], interpreter=["sh", "-c"])
model = DeterministicResponseAPIToolcallModel(outputs=outputs)
DefaultAgent(model, environment, system_template="Be brief.", instance_template="{{task}}").run("Greet.")
assert environment.verify("echo scoring; exit 3")["returncode"] == 3
"""


def test_one_agent_of_mini_swe_agent_on_the_responses_api_with_its_own_check(user):
    user.run("python", "-c", ONE_AGENT, user.client.empty(), SUBMIT, job := user.folder.name)
    (line,) = exported(user, job)
    assert [each["role"] for each in line["messages"]] == ["system", "user", "assistant", "tool", "assistant"]
    assert [reply["content"] for reply, _, _ in trained(line)] == ["Turn 0.", "Turn 1."]
    assert line["messages"][2]["tool_calls"][0]["function"]["arguments"] == '{"command": "echo hello"}'
    assert line["messages"][1]["content"] == "Greet." and "hello" in line["messages"][3]["content"]
    assert line["trajcache"]["reward"] == 0 and line["trajcache"]["completeness"]["status"] == "complete"


def test_an_eval_of_inspect(user):
    def script(messages, number):
        # Inspect runs the calls of one reply at the same time, so only the first turn is sure to hit.
        turns = [["echo one >> notes"], [f"echo {'two ' * 40} >> notes", "cat notes"], []]
        return calling(number, *([] if "judge" in str(messages) else turns[turn_of(messages)]))

    def evaluate(folder, *options):
        sandbox = user.write("trajcache.json", {"reuse": "first", "env": {"RUN": str(user.folder)}})
        model = ["--model", "openai-api/scripted/small", "--log-model-api", "--max-samples=1"]
        where = ["--sandbox", f"trajcache:{sandbox}", "--log-dir", folder, "--log-format=json"]
        user.run("inspect", "eval", INSIDE / "served_task.py", *model, *where, *options)
        (path,) = (user.folder / folder).glob("*_served_*.json")
        log = user.read(path)
        assert log["status"] == "success", log.get("error")
        scores = [{"C": 1, "I": 0}[sample["scores"]["graded"]["value"]] for sample in log["samples"]]
        return path, f"served/{log['eval']['task_id']}", scores

    with serving(script) as server:
        user.env |= {"SCRIPTED_BASE_URL": server.url, "SCRIPTED_API_KEY": "unused"}
        path, job, scores = evaluate("first", "--epochs=2")
        _, again, score = evaluate("again", "-T", f"log={path}")
    lines, (fork,) = exported(user, job), exported(user, again)
    # Every fourth call was the scorer's.
    check_calls(server, lines, [0, 1, 2, 4, 5, 6])
    check_calls(server, [fork], [0, 8, 9])
    assert about([*lines, fork], "reward") == [*scores, *score] == [1, 0, 1]
    assert about([*lines, fork], "task") == ["served/one"] * 3 and statuses(user, lines[1])[0] == "hit"
    assert fork["trajcache"]["root"] == lines[0]["trajcache"]["rollout"]
    check_other_formats(user, job, lines, "hidden answer", "set up >")


def harbor(user, job, agent, *options):
    """The framework's reward for each rollout, and the folder of each."""
    job = f"{user.folder.name}-{job}"
    where = ["-p", "task", "--job-name", job, "--env", "trajcache.adapters.harbor:Environment", "-n1"]
    user.run("harbor", "run", *where, "--agent", agent, "--model=openai/gpt-4o", *options)
    trials = {}
    for path in (user.folder / "jobs" / job).glob("*/result.json"):
        result, record = user.read(path), user.read(path.with_name("trajcache.json"))
        assert not result["exception_info"], result["exception_info"]["exception_traceback"]
        trials[record["branch"]] = result["verifier_result"]["rewards"]["reward"]
    lines = exported(user, job)
    assert dict(zip(about(lines, "rollout"), about(lines, "reward"), strict=True)) == trials
    return job, lines


@pytest.fixture
def task(user):
    task = shutil.copytree(CHECKOUT / "examples/harbor-task", user.folder / "task")
    user.env["OPENAI_API_KEY"] = "unused"
    return task


def test_a_job_of_harbor(user, task, tiny_rootfs):
    (tiny_rootfs / "app").mkdir()
    (tiny_rootfs / "unique").write_text(str(user.folder))
    shutil.copy(task / "environment/total.sh", tiny_rootfs / "app")
    state = user.client.import_path(tiny_rootfs, rootfs=True)

    def script(messages, number):
        command = ["cat /app/total.sh", FIX if number < 3 else "true", "done"][turn_of(messages)]
        return {"content": f"{command}\n{prose(number)}"} | (
            {"reasoning_content": "Hm."} if number < 6 else {}
        )

    with serving(script) as server:
        options = [f"--ak=url={server.url}", "--ek=reuse=first"]
        job, lines = harbor(user, "first", "asking_agent:InProcess", *options, f"--ek=state={state}", "-k2")
        check_calls(server, lines, range(6))
        assert about(lines, "reward") == [1, 0] and statuses(user, lines[1]) == ["hit", "executed"]
        assert len(set(about(lines, "task"))) == 1
        check_other_formats(user, job, lines, "test.sh", "installing")

        steps = user.client.log(parent := lines[0]["trajcache"]["rollout"])
        assert [step.owner for step in steps if b"test.sh" in b"".join(step.action.argv)][-1] == "verifier"
        point = f"{parent}@{[step.result.index for step in steps if step.owner == 'agent'][-1]}"
        _, (inherited, own) = harbor(user, "fork", "asking_agent:OutOfSight", *options, f"--ek=state={point}")
    check_calls(server, [inherited], [0, 1])
    check_calls(server, [own], [6, 7, 8], exact=False)
    assert (own["trajcache"]["forked_from"], own["trajcache"]["reward"]) == (point, 1)


def test_terminus_is_trained_on_its_replies_and_not_on_its_reading_of_them(user, task, debian):
    def script(messages, number):
        keys = [{"keystrokes": f"echo {number}\n", "duration": 0.1}]
        reply = {"analysis": prose(number), "plan": "", "commands": keys, "task_complete": number > 1}
        return {"content": "No JSON here." if number == 1 else json.dumps(reply, indent=3)}

    with serving(script) as server:
        options = [f"--ak=api_base={server.url}", "--ak=record_terminal_session=false"]
        options += ["--ak=collect_rollout_details=true", f"--ek=state={debian}"]
        job, lines = harbor(user, "typed", "terminus-2", *options)
    check_calls(server, lines, range(4))
    check_other_formats(user, job, lines, "tmux -V", "/tests/test.sh")
