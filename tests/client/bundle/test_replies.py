"""Training data holds what the model said, and nothing else."""

import json
import random

import pytest
from msgspec.structs import replace

from tests.client.bundle.histories import TRAIN, sh, transcript
from trajcache import bundle as bundles
from trajcache.bundle import REDACTED, LeftOut
from trajcache.bundle.formats import FORMATS
from trajcache.bundle.literals import Literals
from trajcache.errors import InvalidInput, Refused
from trajcache.messages import tool_call
from trajcache.records import Decision
from trajcache.tree.lanes import read_tree

ASK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Fix it."}]
TOOLS = [{"type": "function", "function": {"name": "bash", "parameters": {"z": 1, "a": 2}}}]


def calling(*commands, **more):
    calls = [tool_call(f"id-{each}", "bash", f'{{"z":1,  "command":"{each}"}}') for each in commands]
    return {"role": "assistant", "content": f" é {commands}\n", "tool_calls": calls, **more}


def answers(reply):
    return [{"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in reply["tool_calls"]]


def taken_by(past, branch, owner, *arguments, **options):
    step = past.step(branch, *arguments, **options)
    past.taken[branch][-1] = replace(step, owner=owner)


def saved(past, branch):
    return bundles.load(bundles.dumps(past.family(branch, TRAIN)))


def without(message, *keys):
    return {key: value for key, value in message.items() if key not in keys}


def in_chat(bundle, **options):
    lines = bundles.to_chat(bundle, **options)
    return [without(each, "weight") for line in lines for each in line["messages"] if each.get("weight")]


def in_episode(bundle):
    return [each.action_target.value.get("reply") for each in bundles.to_episode(bundle).transitions]


def through_atif(bundle, rollout=None):
    return in_chat(bundles.from_atif(json.dumps(bundles.to_atif(bundle, rollout)).encode()))


def test_the_last_turn_is_not_made_up_from_its_action(past):
    branch, view, replies = past.fork(), ASK, [calling("ls"), calling("make"), calling("test")]
    for reply in replies:
        past.step(branch, sh("the harness's spelling"), b"ok")
        past.add(branch, Decision(view=view, message=reply["content"]))
        view = [*view, reply, *answers(reply)]
    bundle, left_out = saved(past, branch), LeftOut()
    assert in_chat(bundle, left_out=left_out) == in_episode(bundle) == through_atif(bundle) == replies[:2]
    (note,) = left_out.notes()
    assert "not recorded: 1" in note and "--reply" in note
    assert next(bundles.to_chat(bundle))["trajcache"]["left_out"] == note
    assert b"spelling" not in b"".join([*bundles.convert(bundle, "chat"), *bundles.convert(bundle, "atif")])
    past.add(branch, Decision(view=view, steps=0), step=4)
    assert in_chat(saved(past, branch)) == replies


def test_a_history_with_no_reply_has_nothing_to_train_on(past):
    branch = past.fork()
    past.step(branch, "tmux -V", b"3.3")
    with pytest.raises(Refused, match="reply was not recorded: 1"):
        bundles.to_chat(saved(past, branch), reconstruct_views=True)
    (listed,), (marked,) = (bundles.to_atif(past.of(branch, rights))["steps"] for rights in (None, TRAIN))
    assert listed["llm_call_count"] == 0 and listed["tool_calls"][0]["arguments"] == {"command": "tmux -V"}
    assert marked["is_copied_context"] and "is_copied_context" not in listed
    # As the first release wrote it.
    old = bundles.to_atif(past.of(branch, TRAIN))
    old["steps"] = [
        {"step_id": 1, "source": "user", "message": "Go."},
        without(marked, "llm_call_count", "is_copied_context"),
    ]
    with pytest.raises(Refused, match="no turn of the model's"):
        in_chat(bundles.from_atif(json.dumps(old).encode()))


def test_the_harness_and_the_verifier_reach_no_prompt_and_no_target(past):
    branch = past.fork()
    taken_by(past, branch, "harness", "tmux -V", b"printed by tmux")
    past.step(branch, "ls", b"a.py")
    past.add(branch, Decision(view=ASK, reply="ls"))
    taken_by(past, branch, "verifier", "/tests/test.sh", b"printed by the tests", {b"/tests/hidden": "1"})
    past.add(branch, Decision("judge", view=ASK, reply="the judge's opinion"))
    past.step(branch, "pwd", b"/")
    past.add(branch, Decision(reply="pwd"))
    bundle = saved(past, branch)
    assert [each["content"] for each in in_chat(bundle, reconstruct_views=True)] == ["ls", "pwd"]
    assert len(bundles.to_episode(bundle, reconstruct_views=True).transitions) == 1
    for format in FORMATS[1:]:
        data = b"".join(bundles.convert(bundle, format, reconstruct_views=True))
        assert not [word for word in (b"tmux", b"printed by", b"/tests", b"opinion") if word in data]
    assert [cell.command for cell in read_tree(bundle).lanes[0].cells][::2] == [
        "[harness] tmux -V",
        "[verifier] /tests/test.sh",
    ]
    hidden = bundles.redact(bundle, content=["commands"])
    assert b"printed by" not in b"".join(bundles.convert(hidden, "atif"))


@pytest.mark.parametrize("seed", range(25))
def test_any_conversation_comes_out_as_it_was_recorded(past, seed):
    """Replies with no step or several, summaries, views that continue others, and steps of the harness."""
    dice, branch = random.Random(seed), past.fork()
    view, shown, earlier, said = ASK, 0, "", []
    for turn in range(dice.randint(1, 8)):
        commands = [f"c{turn}-{at}" for at in range(dice.choice([0, 1, 1, 3]))]
        reply = calling(*commands, reasoning_content=f"think {turn}")
        reply = reply if commands else without(reply, "tool_calls")
        if dice.random() < 0.3:
            taken_by(past, branch, "harness", "housekeeping")
        first = past.known[branch].length + 1
        for command in commands:
            past.step(branch, command, b"raw")
        if dice.random() < 0.5:
            earlier, shown = "", 0
        seen = {"messages": view[shown:], "tools": TOOLS}
        tokens = {"token_ids": (turn, 7), "logprobs": (-0.25, -1e-7)}
        decision = Decision(view=seen, reply=reply, steps=len(commands), continues=earlier, **tokens)
        earlier, shown = past.add(branch, decision, step=first), len(view)
        said.append((view, reply))
        view = [*view, reply, *(answers(reply) if commands else [{"role": "user", "content": "Go on."}])]
        if dice.random() < 0.2:
            view, shown, earlier = [{"role": "user", "content": f"Summary {turn}"}], 0, ""
    bundle, replies, left_out = saved(past, branch), [reply for _, reply in said], LeftOut()
    lines = list(bundles.to_chat(bundle, left_out=left_out))
    found = [(line, entry) for line in lines for entry in line["trajcache"]["transitions"]]
    for turn, ((view, reply), (line, entry)) in enumerate(zip(said, found, strict=True)):
        assert [without(each, "weight") for each in line["messages"][: entry["message"] + 1]] == [
            *view,
            reply,
        ]
        assert json.dumps(line["tools"]) == json.dumps(TOOLS)
        assert (entry["token_ids"], entry["logprobs"]) == ([turn, 7], [-0.25, -1e-7])
    assert len(lines) == len({json.dumps(view[0]) for view, _ in said}) and not left_out.notes()
    assert in_chat(bundle) == in_episode(bundle) == through_atif(bundle) == replies
    transitions = bundles.validate(b"".join(bundles.convert(bundle, "episode"))).document.transitions
    assert [each.state_view.value["messages"] for each in transitions] == [view for view, _ in said]
    again = bundles.from_atif(json.dumps(bundles.to_atif(bundle)).encode())
    assert [line["messages"] for line in bundles.to_chat(again)] == [line["messages"] for line in lines]
    assert len(read_tree(bundle).lanes[0].cells) == past.known[branch].length


def test_a_reply_that_the_harness_rewrote_is_trained_on_as_the_model_wrote_it(past):
    branch, thought = past.fork(), calling("ls", reasoning_content="Look first.")
    stripped = [*ASK, without(thought, "reasoning_content"), *answers(thought)]
    for view, reply in (ASK, thought), (stripped, calling("make")):
        past.step(branch, "work")
        past.add(branch, Decision(view=view, reply=reply))
    first, second = bundles.to_chat(saved(past, branch))
    assert first["messages"][2] == thought | {"weight": 1}
    assert second["messages"][2] == stripped[2] | {"weight": 0} and second["messages"][-1]["weight"] == 1


def test_a_fork_keeps_the_turns_that_it_shares_and_not_its_parents_later_ones(past):
    trunk, shared = past.fork(job="run", task="fix"), calling("ls")
    past.step(trunk, "ls")
    past.add(trunk, Decision(view=ASK, reply=shared))
    view, fork = [*ASK, shared, *answers(shared)], past.fork(trunk)
    for branch in trunk, fork:
        past.add(branch, Decision(view=view, reply=f"Done by {branch}.", steps=0), step=2)
    lines = list(bundles.to_chat(saved(past, trunk)))
    assert [line["messages"][-1]["content"] for line in lines] == [f"Done by {trunk}.", f"Done by {fork}."]
    about = lines[1]["trajcache"]
    assert [about[key] for key in ("job", "task", "root", "forked_from")] == [
        "run",
        "fix",
        trunk,
        f"{trunk}@1",
    ]
    assert [entry["branch"] for entry in about["transitions"]] == [trunk, fork]
    assert len(in_episode(saved(past, trunk))) == 3


def test_arguments_given_as_an_object_keep_their_order(past):
    branch, call = (
        past.fork(),
        {"id": "1", "function": {"name": "edit", "arguments": {"old": "a", "new": "b"}}},
    )
    past.step(branch, "edit")
    past.add(branch, Decision(view=ASK, reply={"content": None, "tool_calls": [call], "refusal": None}))
    for (reply,) in in_chat(saved(past, branch)), through_atif(saved(past, branch)):
        assert reply["tool_calls"][0]["function"]["arguments"] == '{"old": "a", "new": "b"}'
        assert (reply["content"], len(reply)) == ("", 3)


def test_token_ids_go_wherever_their_text_is_masked(past):
    branch, tokens = past.fork(), {"prompt_token_ids": (4711,), "token_ids": (4712,)}
    earlier = ""
    for added in ASK, [{"role": "user", "content": "API_KEY=hunter2-hunter2"}], ASK[1:]:
        past.step(branch, "work")
        earlier = past.add(branch, Decision(view=added, reply="Yes.", continues=earlier, **tokens))
    bundle = saved(past, branch)
    kept = [node.payload["tokens"] for node in bundle.nodes if node.kind == "decision_context"]
    assert kept == [{"prompt_token_ids": [4711], "token_ids": [4712]}, REDACTED, REDACTED]
    assert b"[4711]" not in bundles.dumps(bundles.redact(bundle, texts=["Be brief"]))


@pytest.mark.parametrize(("content", "gone"), [("outputs", b"printed"), ("commands", b"typed")])
def test_redaction_reaches_the_copies_in_a_conversation(past, content, gone):
    branch, reply = past.fork(), calling("typed")
    past.step(branch, "typed", b"printed")
    earlier = past.add(branch, Decision(view=ASK, reply=reply))
    added = [reply, {"role": "tool", "tool_call_id": "id-typed", "content": "printed"}]
    past.add(branch, Decision(view=added, continues=earlier, reply="Done.", steps=0), step=2)
    data = bundles.dumps(bundles.redact(saved(past, branch), content=[content])).replace(b"id-typed", b"")
    assert gone not in data and b"Fix it." in data


def test_a_view_that_continues_a_redacted_one_is_no_prompt(past):
    branch, earlier = past.fork(), [""]
    for added in ASK, ASK[1:]:
        past.step(branch, "work")
        earlier.append(past.add(branch, Decision(view=added, reply="Yes.", continues=earlier[-1])))
    with pytest.raises(Refused, match="masked"):
        bundles.to_chat(bundles.redact(saved(past, branch), nodes=[earlier[1]]))


def test_atif_keeps_subagents_and_copied_context_through_a_round_trip():
    document = transcript()
    document["steps"][0]["is_copied_context"] = True
    references = [{"trajectory_id": "sub", "session_id": "s", "extra": {"why": "summary"}}]
    document["steps"][2]["observation"]["results"].append({"subagent_trajectory_ref": references})
    embedded = transcript() | {"trajectory_id": "sub", "steps": transcript()["steps"][:1]}
    document |= {"subagent_trajectories": [embedded], "continued_trajectory_ref": "next.json"}
    document["agent"]["tool_definitions"] = TOOLS
    again = bundles.to_atif(bundles.load(bundles.dumps(bundles.from_atif(json.dumps(document).encode()))))
    for key in "subagent_trajectories", "continued_trajectory_ref", "agent":
        assert again[key] == document[key]
    for key in "is_copied_context", "observation":
        assert [step.get(key) for step in again["steps"]] == [step.get(key) for step in document["steps"]]


@pytest.mark.parametrize("other", [{"messages": ASK}, ASK, {"trajectory": []}])
def test_an_import_of_another_format_says_that_it_expects_atif(other):
    with pytest.raises(InvalidInput, match="expected ATIF"):
        bundles.from_atif(json.dumps(other).encode())
    with pytest.raises(InvalidInput, match="expected ATIF"):
        bundles.from_atif(f"{json.dumps(other)}\n".encode() * 2)


def test_credentials_that_end_alike_are_found_without_trying_each():
    class Counting(bytes):
        looks = 0

        def __getitem__(self, place):
            Counting.looks += 1
            return super().__getitem__(place)

        def find(self, *arguments):
            Counting.looks += 1
            return super().find(*arguments)

    literals, secrets = Literals(), [b"%04d-and-the-same-long-ending" % number for number in range(2000)]
    for secret in secrets:
        literals.add(secret)
    text = Counting(b" ".join(secrets[:100]))
    assert [bytes(text)[start:end] for start, end in literals.spans(text)] == secrets[:100]
    assert Counting.looks <= 300
