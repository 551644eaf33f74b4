"""What the specification asks of a Producer and an Exporter. docs/conformance.md lists these by number."""

import copy
import random

import pytest
from msgspec.structs import replace

from tests.client.bundle.histories import TRAIN, Judged, Past, as_json, links_of, nodes_of, reachable, sh
from trajcache import bundle as bundles
from trajcache.actions import Action, Limits
from trajcache.bundle import REDACTED, UNAVAILABLE, step_nodes
from trajcache.bundle.checks import notes_of
from trajcache.errors import NotFound
from trajcache.history import Output
from trajcache.records import Binding, Decision, Outcome, Reward, VerifierResult


def omitted(bundle, words):
    return any(words in omission for omission in bundle.completeness.material_omissions)


def test_p1_every_top_level_field_is_written_even_when_empty(past):
    written = as_json(past.of(past.fork()))
    assert len(written) == 18 and written["spec_version"] == "0.1"
    assert [written[name] for name in ("edges", "outcomes", "verifier_results", "reward_records")] == [[]] * 4


def test_p2_each_transition_has_states_and_an_actor(judged):
    bundle = judged.whole()
    states = {state.state_id for state in bundle.states}
    effects = [
        node for node in bundle.nodes if node.kind in ("effect_receipt", "replay") and node.topic == "step"
    ]
    assert len(effects) == 4
    assert all({node.state_before, node.state_after} <= states for node in effects)
    assert {(node.actor, node.authority_class) for node in effects} == {("trajcached", "runtime")}
    contexts = nodes_of(bundle, "decision_context").values()
    assert {(node.actor, node.authority_class) for node in contexts} == {("agent-1", "agent")}


def test_p3_edges_are_typed_and_a_missing_outcome_is_declared(past):
    branch = past.fork()
    past.step(branch, "true")
    assert [edge.relation for edge in past.of(branch).edges] == [
        "depends_on",
        "triggered_by",
        *["caused_by"] * 2,
    ]
    assert "no terminal Outcome" in past.of(branch).completeness.reason
    past.release(branch)
    assert omitted(past.of(branch), "no terminal Outcome")


def test_p4_what_is_lost_is_listed_and_never_shown_as_empty(past):
    branch = past.fork()
    gone = past.step(branch, "a", b"text")
    past.step(branch, "b", stdout=Output(5000, blob=b"evicted"))
    del past.receipts[gone.execution_id], past.files[past.step(branch, "c", writes={b"/f": "1"}).state]
    bundle = past.of(branch)
    nodes = nodes_of(bundle)
    assert nodes[f"{branch}/1/observation"].payload == UNAVAILABLE
    assert nodes[f"receipt:{gone.execution_id}"].status == "unavailable"
    assert nodes[f"{branch}/2/observation"].payload == {"exit_code": 0, "stdout": UNAVAILABLE, "stderr": ""}
    assert bundle.states[-1].delta["changes"] == {"status": "unavailable"}
    assert all(omitted(bundle, words) for words in ("receipts", "output that", "write sets", "State View"))


def test_p5_source_events_are_cited_and_the_history_is_untouched(judged):
    before = copy.deepcopy((judged.known, judged.receipts, judged.filed))
    bundle = judged.whole()
    assert (judged.known, judged.receipts, judged.filed) == before
    receipt = nodes_of(bundle)[f"receipt:{judged.first.execution_id}"]
    assert receipt.sequence == judged.first.sequence and judged.first.execution_id in receipt.source_event_id
    assert bundle.source.authority_domain == "store:test"


def test_p6_forks_retries_joins_and_callbacks_differ(past):
    main, delegate = past.fork(n=2)
    past.step(main, "flaky", code=1)
    past.step(main, "flaky")
    fork = past.fork(main, at=1, inexact="the replay differed")
    answer = past.add(delegate, Outcome("succeeded", "agent"))
    joined = past.add(main, Decision(view="v", caused_by=(answer, "webhook:7")), step=3)
    past.step(main, "use it")
    bundle = past.family(main)
    assert links_of(bundle, "retries") == {(f"{main}/1/decision", f"{main}/2/decision")}
    assert links_of(bundle, "forked_from") == {(f"{main}/1/observation", fork)}
    assert links_of(bundle, "joins") == {(answer, joined)}
    assert [parent.source_id for parent in nodes_of(bundle)[joined].external_parents] == ["webhook:7"]
    assert nodes_of(bundle)[fork].payload["inexact"] == "the replay differed"


def test_p7_a_reward_changes_no_fact(judged):
    before = judged.whole()
    judged.add(judged.good, Reward("other", "1", -2, (judged.results[judged.good],)))
    after = judged.whole()
    for name in "states", "nodes", "edges", "outcomes", "verifier_results", "reward_records":
        assert all(row in getattr(after, name) for row in getattr(before, name))


def test_p8_rights_default_to_retention_and_local_evaluation(judged):
    written = as_json(judged.whole(None))
    assert list(written["rights"].values()) == [True, True, False, False, False, False]
    assert written["disclosure"]["private_reasoning"] == "not_collected"


def test_p9_what_only_the_runtime_knew_is_kept_from_the_view(judged):
    bundle = judged.whole()
    context = next(iter(nodes_of(bundle, "decision_context").values())).payload
    assert (context["agent_visible"], context["runtime_only"]) == ({"view": "view 1"}, "hidden answer")
    for format in "episode", "chat":
        assert b"hidden answer" not in b"".join(bundles.convert(bundle, format))


def test_p10_proposal_admission_effect_and_observation_stay_apart(past):
    branch = past.fork()
    past.step(branch, "sleep 9", ending="timeout")
    past.step(branch, Action("put", {"paths": ["a"]}), writes={b"/a": "1"}, kind="put")
    assert [(node.kind, node.status) for node in past.of(branch).nodes[1:]] == [
        ("decision", "proposed"),
        ("admission", "admitted"),
        ("effect_receipt", "failed"),
        ("observation", "observed"),
        ("decision", "proposed"),
        ("admission", "admitted"),
        ("state_transaction", "committed"),
    ]


def test_p11_an_episode_says_how_it_was_chosen_and_ended(judged):
    episode = bundles.to_episode(judged.whole())
    assert episode.selection.startswith("Every decision with a recorded State View")
    assert episode.termination == "complete"
    judged.step(judged.good, "more")
    assert bundles.to_episode(judged.whole()).termination == "open"


def test_p12_source_selection_and_operations_are_named(judged):
    bundle = judged.of(judged.good, until=2)
    assert bundle.source.implementation == "TrajCache" and bundle.source.exporter_version[0].isdigit()
    assert f"steps 0 to 2 of {judged.good}" in bundle.scope.selection
    assert bundle.source.first_sequence == 1 and bundle.scope.event_count == len(bundle.nodes)
    assert bundle.transform.operations == ["causal_projection", "entropy_masking", "credential_masking"]


def test_p13_complete_needs_an_end_and_no_omission(past):
    branch = past.fork()
    past.step(branch, "true")
    statuses = [past.of(branch).completeness.status]
    for body in Outcome("working", "agent", terminal=False), Outcome("done", "runtime"), Decision(view="v"):
        past.add(branch, body)
        statuses.append(past.of(branch).completeness.status)
    past.step(branch, "true")
    assert [*statuses, past.of(branch).completeness.status] == ["open", "open", "partial", "complete", "open"]


def test_p14_unknown_withheld_and_absent_bindings_differ(past):
    branch = past.fork()
    past.add(branch, Binding({"task": "t", "model": None}))
    bindings = bundles.redact(past.of(branch), content=["bindings"]).bindings
    assert [bindings[name] for name in ("task", "model", "harness")] == [[REDACTED], [], [UNAVAILABLE]]


def test_p15_ids_last_and_are_never_reused_for_other_content(judged):
    step = judged.step(judged.good, "later")
    first = judged.whole()
    judged.decide(judged.good, step)
    second = judged.whole()
    assert first.trajectory_id != second.trajectory_id == judged.whole().trajectory_id
    assert nodes_of(first).items() <= nodes_of(second).items()
    assert nodes_of(judged.of(judged.good)).items() <= nodes_of(second).items()


def test_p16_the_hash_behind_each_derived_id_is_named(judged):
    bundle = judged.whole()
    identifiers = notes_of(bundle).identifiers
    assert "BLAKE3" in identifiers["state"] and "struct-order-v1" in identifiers["trajectory"]
    assert bundle.trajectory_id.endswith(bundles.digest(replace(bundle, trajectory_id="at:trajcache")))


def test_p17_siblings_get_no_order(past):
    one, two = past.fork(n=2)
    for branch in one, two, one, two:
        past.step(branch, f"work {branch}")
    bundle = past.family(one)
    assert not reachable(bundle, one) & reachable(bundle, two)
    assert reachable(bundle, one) | reachable(bundle, two) == set(nodes_of(bundle))


def test_p18_a_parent_outside_the_bundle_is_cited(judged):
    advantage = judged.add(judged.bad, Reward("advantage", "1", -0.5, tuple(judged.rewards.values())))
    bundle = judged.of(judged.bad)
    assert (judged.rewards[judged.good], advantage) in links_of(bundle, "derived_from")
    (parent,) = nodes_of(bundle)[judged.results[judged.good]].external_parents
    assert (parent.source_id, parent.availability) == (f"{judged.good}@3", "referenced_outside_scope")
    assert bundles.validate(bundles.dumps(bundle)).valid


def test_p19_a_child_is_never_moved_to_a_grandparent(past):
    first = past.fork()
    past.step(first, "a")
    middle = past.fork(first)
    past.step(middle, "b")
    last = past.fork(middle)
    redacted = bundles.redact(past.of(last), nodes=[f"{middle}/2/observation"])
    assert (f"{middle}/2/observation", last) in links_of(redacted)
    del past.known[middle]
    bundle = bundles.build(past, bundles.select_state(past, past.base))
    assert not any(effect == last for _, effect in links_of(bundle))
    assert nodes_of(bundle)[last].external_parents[0].source_id == f"{middle}@2"
    assert omitted(bundle, "earlier steps")


def test_p20_a_replay_leads_back_to_the_first_intent(judged):
    assert {
        f"receipt:{judged.first.execution_id}",
        f"{judged.bad}/2/replay",
        f"{judged.bad}/2/observation",
    } <= (reachable(judged.whole(), f"{judged.good}/2/decision"))


def test_p21_a_hit_is_a_replay_and_never_a_new_effect(judged):
    original, replay = f"receipt:{judged.first.execution_id}", f"{judged.bad}/2/replay"
    assert links_of(judged.whole(), "replays") == {(original, replay)}
    alone = judged.of(judged.bad)
    node = nodes_of(alone)[replay]
    assert (node.kind, node.status, node.payload["receipt"]) == ("replay", "replayed", original)
    assert [(parent.relation, parent.source_id) for parent in node.external_parents] == [
        ("replays", original)
    ]
    assert original not in nodes_of(alone)
    assert (notes_of(alone).resources["executions"], notes_of(alone).resources["hits"]) == (1, 1)


def test_p22_a_step_can_be_put_together_from_edges_alone(judged):
    bundle = judged.whole()
    links = links_of(bundle, "caused_by") | links_of(bundle, "triggered_by")
    chain = [f"{judged.trunk}/1/decision"]
    for node in chain:
        chain += [effect for cause, effect in links if cause == node]
    kinds = [nodes_of(bundle)[name].kind for name in chain]
    assert kinds == ["decision", "admission", "effect_receipt", "observation"]


def test_p23_a_proposal_that_never_ran_has_no_effect(past):
    branch = past.fork()
    proposal = past.add(branch, Decision(view="v", proposal="rm -rf /"), step=1)
    past.step(branch, "ls")
    past.add(branch, Decision(view="v", reply="ls"))
    bundle = past.of(branch, TRAIN)
    assert reachable(bundle, proposal) == {proposal, f"{proposal}/proposal"}
    assert nodes_of(bundle)[f"{proposal}/proposal"].status == "not_executed"
    assert nodes_of(bundle)[f"{branch}/1/admission"].actor == "trajcached"
    assert b"rm -rf" not in b"".join(bundles.convert(bundle, "chat"))


def test_p24_effects_that_the_daemon_did_not_see_are_declared(past):
    branch = past.fork()
    past.step(branch, sh("curl", network=True), networked=True)
    past.step(branch, Action("commit"), writes={b"/a": "1"}, kind="commit")
    bundle = past.of(branch)
    (receipt,) = nodes_of(bundle, "effect_receipt").values()
    assert receipt.payload["network_effects"] == "no_authoritative_receipt"
    assert nodes_of(bundle)[f"{branch}/2/transaction"].payload["receipt"] == "no_authoritative_receipt"


def test_p25_grants_limits_and_denials_are_recorded(past):
    branch = past.fork()
    denied = past.add(branch, Decision(proposal="git push", denied="no pushes"), step=1)
    past.step(branch, sh("x", network=True, user="dev", limits=Limits(timeout_seconds=5.0)))
    nodes = nodes_of(past.of(branch))
    grant = nodes[f"{branch}/1/admission"].payload
    assert (grant["network"], grant["user"], grant["limits"]) == (True, "dev", {"timeout_seconds": 5.0})
    assert (nodes[f"{denied}/admission"].status, nodes[f"{denied}/admission"].payload) == (
        "denied",
        {"reason": "no pushes"},
    )


def test_p27_an_outcome_is_fully_described(judged):
    old = judged.add(judged.good, Outcome("accepted", "principal", "ticket", evidence=("review:9",)))
    new = judged.add(judged.good, Outcome("rejected", "principal", "ticket"), supersedes=old)
    bundle = judged.whole()
    assert next(row for row in as_json(bundle)["outcomes"] if row["outcome_id"] == old) == {
        "outcome_id": old,
        "scope": judged.good,
        "producer": "ticket",
        "authority_class": "principal",
        "status": "accepted",
        "terminal": True,
        "evidence_refs": ["review:9"],
        "asserted_at_node": old,
        "value": {"termination_reason": UNAVAILABLE},
    }
    assert notes_of(bundle).superseded_by == {old: new} and links_of(bundle, "supersedes") == {(old, new)}


def test_p28_claims_by_different_authorities_are_not_merged(judged):
    judged.add(judged.good, Outcome("failed", "external"))
    outcomes = judged.of(judged.good).outcomes
    assert [(row.authority_class, row.status) for row in outcomes] == [
        ("agent", "succeeded"),
        ("external", "failed"),
    ]


def test_p29_a_verifier_result_cites_its_state_and_receipt(judged):
    bundle = judged.of(judged.good)
    (result,) = bundle.verifier_results
    state, receipt = result.evidence_refs
    assert (result.verifier, result.verifier_version, result.checked_property) == ("tests", "1", "tests pass")
    assert state == judged.known[judged.good].head == nodes_of(bundle)[receipt].state_before
    assert (result.status, result.output["stdout"], result.output["environment"]) == (
        "pass",
        "4 passed\n",
        "01",
    )


def test_p30_overturning_a_result_leaves_it_as_it_was(judged):
    (before,) = judged.of(judged.good).verifier_results
    withdrawn = VerifierResult(
        "audit", "1", "the test is sound", "invalidated", state=before.evidence_refs[0]
    )
    judged.add(judged.good, withdrawn, supersedes=before.verifier_result_id)
    bundle = judged.of(judged.good)
    old, new = bundle.verifier_results
    assert (old, new.status, new.output["scope"]) == (before, "invalidated", f"{judged.good}@3")
    assert [outcome.authority_class for outcome in bundle.outcomes] == ["agent"]


def test_p31_a_reward_is_fully_described(judged):
    (reward,) = as_json(judged.of(judged.good))["reward_records"]
    assert reward.pop("created_at").startswith("2027-01-15T08:00:")
    assert list(reward.values())[1:] == [
        *("tests", "1", [judged.results[judged.good]], judged.good, judged.good),
        *("scalar", 1.0, "none", "caller", "retrospective"),
    ]


def test_p32_a_reasoning_summary_is_only_model_output(past):
    branch = past.fork()
    past.step(branch, "true")
    past.add(branch, Decision(reasoning_summary="The tests pass."))
    (holder,) = [node for node in past.of(branch).nodes if "The tests pass." in str(node.payload)]
    assert holder.authority_class == "agent" and "reasoning_summary" in holder.payload["model_output"]


def test_p33_a_final_reward_is_not_spread_over_steps(judged):
    credit = judged.add(
        judged.good, Reward("p", "1", 0.2, (judged.results[judged.good],), per_step=True), step=2
    )
    episode = bundles.to_episode(judged.of(judged.good, TRAIN))
    assert [transition.reward_refs for transition in episode.transitions] == [[], [credit], []]
    assert set(episode.reward_refs) == {credit, judged.rewards[judged.good]}


def test_p37_our_extension_is_namespaced_and_optional(judged):
    bundle = judged.whole()
    assert list(bundle.extensions) == ["dev.trajcache/v1"]
    bare = bundles.load(bundles.dumps(replace(bundle, extensions={})))
    assert bundles.to_episode(bare).transitions == bundles.to_episode(bundle).transitions


def test_p39_the_same_history_gives_the_same_bytes():
    one, two = Judged(), Judged()
    two.known, two.filed = dict(reversed(two.known.items())), dict(reversed(two.filed.items()))
    assert bundles.dumps(one.whole()) == bundles.dumps(two.family(two.bad, TRAIN))


@pytest.mark.parametrize("lacking", [None, "binding", "outcome", "verifier_result"])
def test_p40_evaluation_is_claimed_only_with_its_data(judged, lacking):
    judged.filed = {name: r for name, r in judged.filed.items() if r.kind not in (lacking, "reward")}
    bundle = judged.whole(None)
    assert bundle.profiles == (["AT-Core"] if lacking else ["AT-Core", "AT-Evaluation"])
    if not lacking:
        assert bundle.outcomes[0].value == {"termination_reason": "submitted", "budget": {"steps": 9}}
        assert (bundle.bindings["task"], bundle.bindings["environment"]) == (["fix"], ["01" * 32])
        assert notes_of(bundle).resources["executed_ns"] == 15 * 10**8


def test_p41_each_change_shows_in_the_bindings(judged):
    judged.add(judged.bad, Binding({"model": "m2"}))
    judged.step(judged.bad, Action(argv=(b"curl",)), fingerprint=b"\2", networked=True)
    good, bad = judged.of(judged.good), judged.of(judged.bad)
    assert {name for name in good.bindings if good.bindings[name] != bad.bindings[name]} == {
        "model",
        "tool",
        "environment",
    }
    assert set(notes_of(bad).uncontrolled) - set(notes_of(good).uncontrolled) == {"the network"}


def test_p42_a_reconstructed_view_is_labelled(past):
    branch = past.fork()
    for decision in Decision(view="seen"), Decision(view="guessed", reconstructed=True), Decision():
        past.step(branch, "true")
        past.add(branch, decision)
    bundle = past.of(branch, TRAIN)
    views = [transition.state_view for transition in bundles.to_episode(bundle).transitions]
    assert [(view.availability, view.value) for view in views] == [
        ("included", "seen"),
        ("reconstructed", "guessed"),
    ]
    last = bundles.to_episode(bundle, reconstruct_views=True).transitions[2].state_view
    assert (last.availability, last.value["follows"]) == ("reconstructed", f"{branch}/2/decision")


def test_p43_each_target_has_its_action_admission_and_result(judged):
    del judged.receipts[judged.taken[judged.trunk][0].execution_id]
    lost, _, fix = bundles.to_episode(judged.of(judged.good, TRAIN)).transitions
    assert fix.action_target.value["actions"] == [{"tool": "sh", "args": {"command": "fix"}}]
    admission, effect, seen = (field.value for field in fix.environment_outputs)
    assert (admission["status"], effect["payload"]["write_set"]["added"]) == ("admitted", ["/a.py"])
    assert seen["payload"]["exit_code"] == 0 and lost.environment_outputs[-1].availability == "unavailable"


def test_p44_training_is_claimed_only_with_the_right_and_a_view(judged):
    bundle = judged.whole()
    assert "AT-Training" in bundle.profiles and "AT-Training" not in judged.whole(None).profiles
    assert (bundle.bindings["model"], bundle.bindings["decoding"]) == (["m1"], ['{"t":0.7}'])
    judged.filed = {name: record for name, record in judged.filed.items() if record.kind != "decision"}
    assert "AT-Training" not in judged.whole().profiles


def test_p45_every_field_of_an_episode_has_a_mask(judged):
    redacted = bundles.redact(judged.whole(), content=["outputs"])
    transition = bundles.to_episode(redacted).transitions[0]
    fields = [transition.state_view, transition.action_target, *transition.environment_outputs]
    assert [(field.role, field.loss, field.availability) for field in fields] == [
        ("model_input", "excluded", "included"),
        ("supervised_target", "included", "included"),
        *[("environment_output", "excluded", "included")] * 2,
        ("environment_output", "excluded", "redacted"),
    ]


def test_a_fork_inherits_steps_but_not_its_parents_future_or_verdict(judged):
    fork = judged.fork(judged.good, at=2)
    bundle = judged.of(fork)
    assert list(nodes_of(bundle, "decision")) == [f"{judged.trunk}/1/decision", f"{judged.good}/2/decision"]
    assert not bundle.outcomes and not bundle.reward_records and bundle.bindings["task"] == ["fix"]
    assert list(nodes_of(judged.of(fork, until=1), "branch")) == [judged.trunk, judged.good]
    with pytest.raises(NotFound, match="only 2 steps"):
        judged.of(fork, until=3)


def test_a_family_takes_in_branches_started_from_its_states_and_no_strangers(past):
    stranger, root = past.fork(), past.fork()
    early = past.fork(state=past.state({b"/a": "1"}))
    made = past.step(root, "make", writes={b"/a": "1"})
    later = past.fork(state=made.state)
    bundle = past.family(root)
    assert list(nodes_of(bundle, "branch")) == [root, later]
    assert links_of(bundle, "starts_from") == {(f"{root}/1/observation", later)}
    everything = nodes_of(bundles.build(past, bundles.select_state(past, past.base)))
    assert stranger in everything and early not in everything


def test_a_tree_that_grows_while_it_is_listed_stays_whole(past):
    root = past.fork()
    listed = past.known[root]
    past.step(root, "a")
    fork = past.fork(root)
    past.step(root, "b")
    past.branches = lambda: [listed, past.known[fork]]
    past.steps = lambda branch: past.taken[branch.id][: branch.length]
    bundle = past.family(root)
    assert links_of(bundle, "forked_from") == {(f"{root}/1/observation", fork)}
    assert list(nodes_of(bundle, "decision")) == [f"{root}/1/decision"]


def test_bytes_that_are_not_text_are_kept_exactly(past):
    branch = past.fork()
    past.step(branch, Action(argv=(b"cat", b"\xff")), b"\xfe\0", {b"/\xfd": "1"})
    decision, _, effect, seen = (
        node.payload for node in bundles.load(bundles.dumps(past.of(branch))).nodes[1:]
    )
    assert decision["actions"][0]["argv"] == ["cat", {"base64": "/w=="}]
    assert (effect["write_set"]["added"], seen["stdout"]) == ([{"base64": "L/0="}], {"base64": "/gA="})


def test_long_output_and_write_sets_are_cut_and_declared(past, monkeypatch):
    monkeypatch.setattr(step_nodes, "MAX_STREAM_BYTES", 10)
    monkeypatch.setattr(step_nodes, "MAX_PATHS", 2)
    branch = past.fork()
    past.step(branch, "x", "é".encode() * 50, dict.fromkeys([b"/a", b"/b", b"/c"], "1"))
    bundle = past.of(branch)
    assert bundle.nodes[-1].payload["stdout"] == "éé\n[OMITTED: 90 bytes]\nééé"
    assert bundle.nodes[-2].payload["write_set"] == {
        "status": "listed",
        "added": ["/a", "/b"],
        "omitted_paths": 1,
    }
    assert omitted(bundle, "streams cut") and omitted(bundle, "sets cut")


@pytest.mark.parametrize("seed", range(12))
def test_any_part_of_any_history_gives_a_valid_bundle(seed):
    dice, past = random.Random(seed), Past()
    branches, steps, facts = [past.fork()], [], []
    for _ in range(60):
        branch = dice.choice(branches)
        record, roll = past.known[branch], dice.random()
        at = dice.randint(record.forked_at, record.length)
        same = [step for step in steps if past.receipts[step.execution_id].parent == record.head]
        if roll < 0.15:
            branches.append(past.fork(branch, at=at) if roll < 0.1 else past.fork(state=record.head))
        elif roll < 0.35 and same:
            past.step(branch, (original := dice.choice(same)).action, hit=original)
        elif roll < 0.7:
            steps.append(past.step(branch, dice.choice("abc"), writes={b"/f": dice.choice(["", "1", "2"])}))
        elif roll < 0.8:
            past.add(branch, Decision(view="v", caused_by=tuple(facts[-1:])), step=record.length + 1)
        elif roll < 0.9 or not facts:
            facts.append(past.verify(branch))
        else:
            facts.append(
                past.add(branch, Reward("p", "1", 1, (dice.choice(facts),), per_step=at % 2 == 0), at)
            )
    selections = [bundles.select_family(past, branch) for branch in branches]
    selections += [bundles.select_state(past, past.known[branch].base) for branch in branches]
    selections += [bundles.select_branch(past, b, dice.randint(0, past.known[b].length)) for b in branches]
    for selection in selections:
        bundle = bundles.build(past, selection, TRAIN)
        assert bundles.validate(bundles.dumps(bundle)).errors == []
        steps_chosen = sum(part.until - part.branch.forked_at for part in selection.parts)
        assert len(nodes_of(bundle, "decision")) == steps_chosen


def test_an_end_with_no_reason_says_so(past):
    branch = past.fork()
    past.add(branch, Outcome("working", "agent", terminal=False))
    past.add(branch, Outcome("failed", "runtime"))
    assert [each.value for each in past.of(branch).outcomes] == [None, {"termination_reason": UNAVAILABLE}]


def test_the_throwaway_branch_of_a_verifier_has_its_receipt_once(past):
    branch = past.fork()
    throwaway = past.fork(branch)
    ran, filed = past.step(throwaway, "pytest"), past.filed[past.verify(branch)]
    run = replace(filed.body.run, execution_id=ran.execution_id)
    past.filed[filed.id] = replace(filed, body=replace(filed.body, run=run))
    assert bundles.validate(bundles.dumps(past.of(throwaway))).errors == []
