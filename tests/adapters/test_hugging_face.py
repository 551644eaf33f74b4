"""The chat export, as a trainer reads it."""

import json
import os
import subprocess
import sys

from tests.adapters import outside
from tests.adapters.conftest import INSIDE
from tests.client.bundle.histories import TRAIN, Past
from trajcache import bundle as bundles
from trajcache.messages import tool_call
from trajcache.records import Binding, Decision, Outcome, Reward

ASK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Fix it."}]


def libraries():
    """TRL is there for the chat templates that it ships, so it needs no torch."""

    def make(folder):
        uv = [sys.executable, "-m", "uv"]
        outside.run(*uv, "venv", "--python", outside.new_python(), folder)
        outside.run(*uv, "pip", "install", "--python", folder, "datasets", "transformers", "jinja2")
        outside.run(*uv, "pip", "install", "--python", folder, "--no-deps", "trl")

    return outside.cached("hugging-face", make) / "bin/python"


def tool(name, parameter):
    schema = {"type": "object", "properties": {parameter: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "description": "Use it.", "parameters": schema}}


def unlike_rollouts():
    """The first ones lack all that the later ones have."""
    past = Past()
    trunk = past.fork()
    plain, calling, labelled = past.fork(trunk, 3)
    past.add(plain, Decision(view=ASK, reply="Nothing to do.", steps=0), step=1)
    for branch, name, parameter, value in (
        (calling, "bash", "command", 0.5),
        (labelled, "edit", "path", "good"),
    ):
        past.add(branch, Binding({"task": name, "model": {"name": "m"} if name == "bash" else "m"}))
        call = tool_call("c1", name, f'{{"{parameter}":  "é"}}')
        reply = {"content": None, "reasoning_content": "Look first.", "tool_calls": [call]}
        past.step(branch, "work")
        view = {"messages": ASK, "tools": [tool(name, parameter)]}
        first = past.add(branch, Decision(view=view, reply=reply, token_ids=(1,), logprobs=(-0.5,)))
        added = [{"role": "assistant"} | reply, {"role": "tool", "tool_call_id": "c1", "content": "it ran"}]
        past.add(branch, Decision(view=added, continues=first, reply="Fixed.", steps=0), step=2)
        ended = past.add(branch, Outcome("completed", "runtime", budget={name: 1}))
        past.add(
            branch, Reward("tests", "1", value, (ended,), signal_type="scalar" if name == "bash" else "label")
        )
    return past.family(trunk, TRAIN)


def rollouts_of_one_job():
    """As an adapter records them. Only the last has a fork, a masked credential, a gap and no reward."""
    past = Past()
    whole = past.fork(job="run", task="a")
    past.step(whole, "work")
    past.add(whole, Decision(view={"messages": ASK, "tools": [tool("bash", "command")]}, reply="Done."))
    past.add(whole, Outcome("completed", "runtime", reason="finished"))
    past.add(whole, Reward("tests", "1", 1, (past.verify(whole),)))
    yield past.of(whole, TRAIN)
    past.step(fork := past.fork(whole), "export API_KEY=hunter2-hunter2")
    yield past.of(fork, TRAIN)


def test_the_chat_export_loads_in_datasets_and_passes_through_a_chat_template(tmp_path):
    unlike, alike = tmp_path / "unlike.jsonl", tmp_path / "alike.jsonl"
    unlike.write_bytes(b"".join(bundles.convert(unlike_rollouts(), "chat")))
    alike.write_bytes(
        b"".join(line for each in rollouts_of_one_job() for line in bundles.convert(each, "chat"))
    )
    env = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [libraries(), INSIDE / "load_for_training.py", unlike, alike]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *both_ways, of_job = map(json.loads, done.stdout.splitlines())
    assert [row["trajcache"]["reward"] for row in of_job] == [1, None]
    assert [bool(row["trajcache"]["left_out"]) for row in of_job] == [False, True]
    lines = list(map(json.loads, unlike.read_text().splitlines()))
    for rows in both_ways:
        assert [row["messages"] for row in rows] == [line["messages"] for line in lines]
        assert [row["trajcache"]["reward"] for row in rows] == [None, 0.5, None]
        assert "<tools>" not in rows[0]["text"] and "Nothing to do." in rows[0]["text"]
        for row, name, parameter in (rows[1], "bash", "command"), (rows[2], "edit", "path"):
            assert f"<tools>\n{json.dumps(tool(name, parameter))}\n</tools>" in row["text"]
            assert f'<tool_call>\n{{"name": "{name}", "arguments": {{"{parameter}":  "é"}}}}\n' in row["text"]
            assert "Look first." in row["text"] and "<tool_response>\nit ran" in row["text"]
