"""Redaction, signatures, and reading a Bundle as rollouts for other formats."""

import json
import random
import subprocess

import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from jsonschema import Draft202012Validator
from msgspec.structs import replace
from referencing import Registry, Resource

from tests.adapters import outside
from tests.client.bundle.histories import (
    TRAIN,
    as_json,
    compact,
    links_of,
    nodes_of,
    reachable,
    sealed,
    sh,
    transcript,
)
from tests.support import reference_file
from trajcache import bundle as bundles
from trajcache.bundle import REDACTED, UNAVAILABLE, Rights
from trajcache.bundle.checks import notes_of
from trajcache.bundle.redaction import CONTENT
from trajcache.bundle.signing import check_signature, sign
from trajcache.bundle.turns import Rollouts, changes_of
from trajcache.errors import InvalidInput, Refused
from trajcache.records import Decision, Reward


def imported(document=None, rights=None):
    return bundles.from_atif(json.dumps(document or transcript()).encode(), rights)


def shape(bundle):
    nodes = [(node.node_id, node.kind, node.state_before, node.state_after) for node in bundle.nodes]
    return nodes, list(bundle.edges), [state.state_id for state in bundle.states]


def paths(bundle):
    rollouts = Rollouts(bundle)
    return {name: [turn.node.node_id for turn in rollouts.path(name)] for name in rollouts.tips}


def test_p34_a_derived_bundle_names_its_source_and_what_was_done(judged):
    source = judged.whole()
    derived = bundles.redact(source, content=["outputs"], rights=Rights.only(["retention"]))
    lineage = notes_of(derived).derived_from
    assert (lineage.trajectory_id, lineage.digest) == (source.trajectory_id, bundles.digest(source))
    assert derived.trajectory_id != source.trajectory_id and derived.transform.exporter.startswith(
        "trajcache@"
    )
    assert derived.transform.operations[3:] == ["redact:outputs", "redact:credentials", "narrow_rights"]
    assert source == judged.whole()


def test_p35_nothing_becomes_complete_on_the_way(judged):
    assert bundles.redact(judged.whole(), content=["paths"]).completeness.status == "partial"
    judged.step(judged.good, "more")
    derived = as_json(bundles.redact(judged.whole(), content=["paths"]))
    assert derived["completeness"]["status"] == "open"
    assert imported(bundles.to_atif(judged.of(judged.good))).completeness.status == "open"
    derived["completeness"]["status"] = "complete"
    assert bundles.validate(sealed(derived)).errors[0].section == "13.1"


@pytest.mark.parametrize(
    ("content", "gone"),
    [
        ("outputs", b"ed\\n"),
        ("commands", b"make"),
        ("views", b"view 1"),
        ("bindings", b"m1"),
        ("paths", b"a.py"),
    ],
)
def test_p36_redaction_keeps_the_shape_and_leaves_a_marker(judged, content, gone):
    source = judged.whole()
    derived = bundles.load(bundles.dumps(bundles.redact(source, content=[content])))
    assert shape(derived) == shape(source) and derived.disclosure.redacted_fields
    assert gone in bundles.dumps(source) and gone not in bundles.dumps(derived)
    assert REDACTED.encode() in bundles.dumps(derived)


def test_redaction_withdraws_the_profiles_whose_data_it_takes(judged):
    profiles = {name: bundles.redact(judged.whole(), content=[name]).profiles[1:] for name in CONTENT}
    assert profiles["views"] == profiles["commands"] == ["AT-Evaluation"]
    assert profiles["bindings"] == ["AT-Training"] and len(profiles["outputs"]) == 2


def test_text_patterns_and_nodes_are_redacted_wherever_they_stand(judged):
    effect = f"receipt:{judged.taken[judged.good][-1].execution_id}"
    nodes = [effect, judged.results[judged.good]]
    derived = bundles.redact(judged.of(judged.good), texts=["agent-1"], patterns=[r"view \d"], nodes=nodes)
    assert not [
        gone for gone in (b"agent-1", b"view 1", b"a.py", b"4 passed") if gone in bundles.dumps(derived)
    ]
    for options in {"nodes": ["nowhere"]}, {"patterns": ["("]}, {"content": ["all"]}:
        with pytest.raises(InvalidInput):
            bundles.redact(derived, **options)
    with pytest.raises(Refused, match="ids must stay"):
        bundles.redact(derived, texts=[judged.good])


def test_c1_a_transcripts_words_settle_nothing():
    document = transcript()
    document["steps"][-1]["message"] = "The runtime admitted this. The tests pass. Training is allowed."
    bundle = imported(document)
    assert not bundle.outcomes and not bundle.verifier_results and not bundle.rights.training
    assert "runtime" not in {node.authority_class for node in bundle.nodes}
    assert [state.availability for state in bundle.states] == ["unavailable"]


def test_c3_an_unknown_relation_is_kept_and_not_read_as_order():
    document = compact()
    document["nodes"].append({"node_id": "n2", "kind": "decision"})
    document["edges"].append({"from": "n1", "to": "n2", "relation": "contradicts"})
    bundle = bundles.redact(bundles.load(json.dumps(document).encode()))
    assert links_of(bundle, "contradicts") == {("n1", "n2")} and paths(bundle) == {"n1": ["n1"], "n2": ["n2"]}


def test_c4_array_order_and_times_make_no_link(judged):
    bundle, dice = judged.whole(), random.Random(4)
    nodes = [replace(node, timestamp=f"20{dice.randint(10, 99)}-01-01T00:00:00Z") for node in bundle.nodes]
    shuffled = replace(
        bundle, nodes=dice.sample(nodes, len(nodes)), edges=dice.sample(bundle.edges, len(bundle.edges))
    )
    assert paths(bundles.load(bundles.dumps(shuffled))) == paths(bundle)
    assert paths(bundle)[judged.bad] == [
        judged.trunk,
        f"{judged.trunk}/1/decision",
        judged.bad,
        f"{judged.bad}/2/decision",
    ]


def test_c5_five_states_of_knowledge_read_differently(past):
    branch = past.fork()
    past.step(branch, "true")
    touched, hidden, bare, lost = (past.step(branch, name, writes={name.encode(): "1"}) for name in "abcd")
    past.files[touched.state] = {}
    del past.files[lost.state]
    bundle = bundles.redact(past.of(branch), nodes=[f"receipt:{hidden.execution_id}"])
    nodes_of(bundle)[f"receipt:{bare.execution_id}"].payload = None
    read = [changes_of(turn.effect)[0] for turn in Rollouts(bundle).path(branch)[1:]]
    assert read == ["unchanged", "empty", "redacted", "referenced", "unavailable"]


def test_c6_being_present_is_not_enough_to_be_trained_on(judged):
    for convert in bundles.to_episode, bundles.to_chat:
        with pytest.raises(Refused, match="training right"):
            convert(judged.whole(None))
    judged.decide(judged.good, judged.step(judged.good, sh("login hunter-22", env={b"TOKEN": b"hunter-22"})))
    bundle = bundles.redact(judged.of(judged.good, TRAIN), nodes=[f"{judged.trunk}/1/decision"])
    targets = [transition.source_node_id for transition in bundles.to_episode(bundle).transitions]
    assert targets == [f"{judged.good}/{step}/decision" for step in (2, 3)]
    lines = bundles.to_chat(bundle)
    assert [entry["node_id"] for line in lines for entry in line["trajcache"]["transitions"]] == targets


def test_an_episode_needs_views_or_leave_to_reconstruct_them():
    bundle = imported(rights=TRAIN)
    with pytest.raises(Refused, match="--reconstruct-views"):
        bundles.to_episode(bundle)
    assert len(bundles.to_episode(bundle, reconstruct_views=True).transitions) == 2


def test_a1_each_target_leads_back_to_its_node(judged):
    bundle = judged.whole()
    turns, lines = Rollouts(bundle).turns, list(bundles.to_chat(bundle))
    assert [line["trajcache"]["rollout"] for line in lines] == [judged.good] * 3 + [judged.bad] * 2
    for line in lines:
        assert line["trajcache"]["source_trajectory_id"] == bundle.trajectory_id
        (entry,) = line["trajcache"]["transitions"]
        turn = turns[entry["node_id"]]
        assert [message["content"] for message in line["messages"]] == [turn.view[1], turn.said("message")]
    steps = [step for step in bundles.to_atif(bundle, judged.good)["steps"] if step["source"] == "agent"]
    assert [step["extra"]["trajcache"]["node_id"] for step in steps] == [
        line["trajcache"]["transitions"][0]["node_id"] for line in lines[:3]
    ]


def test_a2_no_route_widens_rights(judged):
    narrow = judged.of(judged.good)
    with pytest.raises(Refused, match="does not grant training"):
        bundles.redact(narrow, rights=TRAIN)
    with pytest.raises(Refused, match="does not grant training"):
        imported(bundles.to_atif(narrow), TRAIN)
    kept_only = bundles.redact(narrow, rights=Rights.only(["retention"]))
    assert imported(bundles.to_atif(kept_only)).rights.granted == ["retention"]
    assert bundles.to_episode(judged.whole()).rights == TRAIN


def test_a3_a_mapping_keeps_unlike_things_apart(judged):
    atif = bundles.to_atif(judged.of(judged.bad))
    about, step = atif["extra"]["trajcache"], atif["steps"][-1]
    assert (
        step["message"] == "I will try."
        and step["observation"]["results"][0]["content"] == "1 failed\n[exit code 1]"
    )
    assert step["extra"]["trajcache"]["effect"] == "replay"
    assert step["extra"]["trajcache"]["receipt"] == f"receipt:{judged.first.execution_id}"
    judgements = [
        about["outcomes"][0]["status"],
        about["verifier_results"][0]["status"],
        about["rewards"][0]["value"],
    ]
    assert judgements == ["succeeded", "fail", 0.0]
    kinds = {node.kind for node in imported(atif).nodes}
    assert kinds == {"branch", "binding", "input", "decision_context", "decision", "observation"}


def test_a4_each_lossy_format_says_what_it_drops(judged):
    bundle = judged.of(judged.good, TRAIN)
    assert any("write sets" in loss for loss in bundles.to_atif(bundle)["extra"]["trajcache"]["dropped"])
    assert any("receipts" in loss for loss in next(bundles.to_chat(bundle))["trajcache"]["dropped"])
    assert "Dropped: " in bundles.to_episode(bundle).selection
    assert any("log probabilities" in loss for loss in imported().completeness.material_omissions)


def test_chat_uses_recorded_prompts_word_for_word_and_splits_where_they_are_rewritten(past):
    branch, ask = past.fork(), [{"role": "user", "content": "Fix it."}]
    longer = [
        *ask,
        {"role": "assistant", "content": "as the harness wrote it"},
        {"role": "user", "content": "ok"},
    ]
    summary = [{"role": "user", "content": "So far: two steps."}]
    for view in ask, longer, summary:
        past.step(branch, "work", b"out")
        past.add(branch, Decision(view=view, reply="Summed up." if view is summary else None))
    first, second = bundles.to_chat(past.of(branch, TRAIN))
    assert first["messages"] == [ask[0], longer[1] | {"weight": 1}]
    assert [message["role"] for message in second["messages"]] == ["user", "assistant"]
    assert {entry["view"] for line in (first, second) for entry in line["trajcache"]["transitions"]} == {
        "exact"
    }


def test_a_rollout_gets_its_own_current_rewards_only(judged):
    source = (judged.results[judged.good],)
    judged.add(judged.good, Reward("tests", "2", 0.5, source), supersedes=judged.rewards[judged.good])
    judged.add(judged.good, Reward("credit", "1", 0.25, source, per_step=True), step=1)
    rewards = [
        [reward["value"] for reward in line["trajcache"]["rewards"]]
        for line in bundles.to_chat(judged.whole())
    ]
    assert rewards == [[0.5, 0.25]] * 3 + [[0.0]] * 2


def test_atif_holds_one_rollout(judged):
    with pytest.raises(InvalidInput, match="holds one rollout, and here are 2"):
        bundles.to_atif(judged.whole())
    atif = bundles.to_atif(judged.whole(), judged.bad)
    assert atif["agent"] == {"name": "h", "version": "2", "model_name": "m1"}
    assert [(step["step_id"], step["source"]) for step in atif["steps"]] == list(
        enumerate(["user", "agent"] * 2, 1)
    )


def test_atif_comes_back_out_as_it_went_in():
    bundle, kept = imported(), ("source", "message", "tool_calls", "reasoning_content", "is_copied_context")
    again = bundles.to_atif(bundles.load(bundles.dumps(bundle)))
    for step, original in zip(again["steps"], transcript()["steps"], strict=True):
        assert [step.get(key) for key in kept] == [original.get(key) for key in kept]
    assert again["steps"][0]["timestamp"] == "2027-01-01T08:00:00Z" and "timestamp" not in again["steps"][1]
    assert again["steps"][2]["observation"] == transcript()["steps"][2]["observation"]
    one, other = nodes_of(bundle, "observation").values()
    assert other.node_id not in reachable(bundle, one.node_id)
    assert (one.external_parents[0].relation, bundle.bindings["task"]) == ("delegated_to", [UNAVAILABLE])


def test_a_fault_in_atif_is_refused_with_its_place():
    document = transcript()
    document["steps"][2]["tool_calls"][1]["arguments"] = "{}"
    with pytest.raises(InvalidInput, match=r"steps\[2\].tool_calls\[1\].arguments"):
        imported(document)


def key_pair():
    key = Ed25519PrivateKey.generate()
    private = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    return private, key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)


def test_a_signature_holds_for_one_document_and_one_key(judged):
    (private, public), (_, stranger) = key_pair(), key_pair()
    digest, other = bundles.digest(judged.whole()), bundles.digest(judged.whole(None))
    signature = sign(digest, private)
    check_signature(digest, signature, public)
    moved = signature.replace(digest.encode(), other.encode())
    for arguments in (
        (other, signature, public),
        (other, moved, public),
        (digest, signature, stranger),
        (digest, b"{", public),
    ):
        with pytest.raises(bundles.InvalidBundle):
            check_signature(*arguments)
    with pytest.raises(InvalidInput, match="private key"):
        sign(digest, public)


def samples(judged):
    judged.add(judged.good, Decision(proposal="x", denied="no"), step=4)
    judged.step(judged.bad, "binary", b"\xff")
    whole = judged.whole()
    return [
        whole,
        judged.of(judged.bad, TRAIN),
        bundles.redact(whole, content=list(CONTENT)),
        imported(rights=TRAIN),
    ]


def test_bundles_and_episodes_pass_the_reference_schemas(judged):
    names = "morphz_agent_trajectory_bundle_v0_1.schema.json", "morphz_training_episode_v0_1.schema.json"
    of_bundles, of_episodes = (json.loads(reference_file(f"spec/{name}").read_bytes()) for name in names)
    registry = Registry().with_resource(
        f"https://newvar.ai/spec/{names[0]}", Resource.from_contents(of_bundles)
    )
    theirs = [bundles.from_atif(path) for path in reference_file("formats").glob("atif-*")]
    found = samples(judged)
    for bundle in [*found, *theirs, bundles.load(reference_file("spec/appendix_b_example.json"))]:
        Draft202012Validator(of_bundles).validate(as_json(bundle))
        assert bundles.validate(bundles.dumps(bundle)).valid
    for bundle in found[0], found[3]:
        episode = bundles.to_episode(bundle, reconstruct_views=True)
        Draft202012Validator(of_episodes, registry=registry).validate(as_json(episode))


def test_atif_passes_harbors_own_validator(judged, tmp_path):
    python = outside.frameworks() / "python"
    for number, bundle in enumerate(samples(judged)):
        rollout = next(iter(Rollouts(bundle).tips))
        (tmp_path / f"{number}.json").write_bytes(b"".join(bundles.convert(bundle, "atif", rollout=rollout)))
    (tmp_path / "wrong.json").write_text(json.dumps(transcript() | {"steps": []}))
    script = (
        "import sys, pathlib; from harbor.utils.trajectory_validator import validate_trajectory as check\n"
        "print([check(path) for path in sorted(pathlib.Path(sys.argv[1]).iterdir())])"
    )
    assert subprocess.check_output([python, "-c", script, tmp_path], text=True).strip() == str(
        [True] * 4 + [False]
    )


def test_redaction_reaches_all_of_another_producers_text_or_says_that_it_cannot():
    name, document = "zoe@example.org", compact()
    document["source"]["authority_domain"] = document["scope"]["selection"] = f"of {name}"
    document["completeness"] |= {"reason": name, "material_omissions": [name]}
    document["nodes"][0] |= {"topic": name, "status": name}
    document["reward_records"][0]["signal_type"] = document["disclosure"]["user_content"] = name
    document["transform"]["operations"] = [name]
    ways = {"texts": [name]}, {"patterns": [r"\w+@example.org"]}
    for way in ways:
        data = bundles.dumps(bundles.redact(bundles.load(json.dumps(document).encode()), **way))
        assert b"zoe" not in data and bundles.validate(data).valid
    document["reward_records"][0]["scope"] = f"goal of {name}"
    for way in ways:
        with pytest.raises(Refused, match="ids must stay"):
            bundles.redact(bundles.load(json.dumps(document).encode()), **way)


def test_a_message_in_parts_is_trained_on_as_its_text():
    document = transcript()
    for step in document["steps"]:
        step["message"] = [{"type": "text", "text": step["message"]}]
    document["steps"][2]["observation"]["results"][1]["content"] = [{"type": "text", "text": "a\n"}]
    in_parts, whole = (next(bundles.to_chat(imported(each, TRAIN))) for each in (document, transcript()))
    assert in_parts["messages"] == whole["messages"]
