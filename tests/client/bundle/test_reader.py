"""A Bundle is untrusted: each fault is refused with its path and section, and nothing else goes wrong."""

import contextlib
import copy
import json
import os
import random
import sys

import pytest
from msgspec.structs import replace

from tests.client.bundle.histories import Judged, as_json, compact, sealed, transcript
from tests.support import reference_file
from trajcache import bundle as bundles
from trajcache.bundle.formats import FORMATS
from trajcache.bundle.times import normal_time, time_of
from trajcache.errors import InvalidInput, TrajCacheError
from trajcache.records import Reward
from trajcache.tree import html_page, read_tree, terminal_lines

FUZZ_ROUNDS = int(os.environ.get("TRAJCACHE_FUZZ_ROUNDS", 250))
GONE = object()


def put(document, path, value):
    *above, last = (int(part) if part.isdigit() else part for part in path.split(" "))
    for part in above:
        document = document[part]
    if value is GONE:
        del document[last]
    else:
        document[last] = value


def refusal(data, **options):
    first = bundles.validate(data, **options).errors[0]
    assert str(first).isprintable() and len(str(first)) < 600
    return first.path, first.section


def test_p38_the_digest_is_over_the_named_canonical_form(judged):
    written = as_json(judged.whole())
    assert json.loads(sealed(written))["integrity"] == written["integrity"]


def test_a_digest_that_does_not_name_its_form_is_refused(judged):
    written = as_json(judged.whole())
    del written["integrity"]["canonicalization"]
    assert refusal(json.dumps(written).encode()) == ("$.integrity.canonicalization", "14")


def test_floats_and_times_are_spelled_as_the_reference_spells_them(judged):
    numbers = [3.4e35, 1e16, 1e15, 1e-5, 1e-7, 1.0, -0.0]
    judged.add(judged.good, Reward("p", "1", numbers, (judged.results[judged.good],), signal_type="vector"))
    data = bundles.dumps(judged.whole())
    assert b"[3.4e+35,1e+16,1000000000000000.0,0.00001,1e-7,1.0,-0.0]" in data
    assert bundles.validate(json.dumps(json.loads(data)).encode()).valid
    assert [time_of(ns)[17:] for ns in (0, 10**8, 120_000, 1)] == [
        "00Z",
        "00.100Z",
        "00.000120Z",
        "00.000000001Z",
    ]
    assert normal_time("2027-01-01t00:30:00.5000+01:00") == "2026-12-31T23:30:00.500Z"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_spelling_and_key_order_do_not_matter(judged, encoding):
    bundle = judged.whole()
    text = json.dumps(as_json(bundle), indent=2, sort_keys=True).replace("\n", "\r\n")
    assert bundles.dumps(bundles.load(text.encode(encoding))) == bundles.dumps(bundle)


def test_a_digest_over_payloads_in_file_order_is_accepted(judged):
    written = as_json(judged.whole())
    written["nodes"][0]["payload"] = {"z": 1, "a": 2}
    assert bundles.validate(sealed(written)).valid


@pytest.mark.parametrize(
    ("where", "value", "path", "section"),
    [
        ("spec_version", "0.2", "$.spec_version", "14"),
        ("spec_version", GONE, "$.spec_version", "14"),
        ("profiles", [], "$.profiles", "6.1"),
        ("profiles 1", "AT-Core", "$.profiles[1]", "7.1"),
        ("edges", GONE, "$.edges", "4.4"),
        ("surprise", 1, "$.surprise", "6.1"),
        ("nodes 3 surprise\x1b", 1, "$.nodes[3].surprise\x1b", "4.4"),
        ("nodes 3 kind", GONE, "$.nodes[3].kind", "4.4"),
        ("nodes 3 sequence", -1, "$.nodes[3].sequence", "4.4"),
        ("nodes 3 timestamp", "2027-02-30T00:00:00Z", "$.nodes[3]", "4.4"),
        ("nodes 3 state_before", "nowhere", "$.nodes[3].state_before", "8.3"),
        ("nodes 3 state_after", "nowhere", "$.nodes[3].state_after", "8.3"),
        ("nodes 3 kind", "replay", "$.nodes[3]", "7.3"),
        ("states 0 source_event_id", "nothing", "$.states[0].source_event_id", "8.3"),
        ("states 0 context_id", "elsewhere", "$.states[0].context_id", "6.2"),
        ("edges 2 from", "nowhere", "$.edges[2].from", "7.3"),
        ("edges 2 to", "nowhere", "$.edges[2].to", "7.3"),
        ("outcomes 0 asserted_at_node", "nowhere", "$.outcomes[0].asserted_at_node", "10.1"),
        ("verifier_results 0 status", "great", "$.verifier_results[0].status", "10.2"),
        ("reward_records 0 sources 0", "nothing", "$.reward_records[0].sources[0]", "10.3"),
        ("reward_records 0 sources", [], "$.reward_records[0].sources", "10.3"),
        ("completeness status", "nearly", "$.completeness.status", "6.2"),
        ("bindings model", ["a", "a"], "$.bindings.model[1]", "7.1"),
        ("extensions x.org/y", {"required": True}, '$.extensions["x.org/y"]', "14"),
    ],
)
def test_each_fault_is_refused_with_its_path_and_section(judged, where, value, path, section):
    written = as_json(judged.whole())
    put(written, where, value)
    written["extensions"] = dict(sorted(written["extensions"].items()))
    assert refusal(sealed(written)) == (path, section)


@pytest.mark.parametrize(
    "name", ["states", "nodes", "edges", "outcomes", "verifier_results", "reward_records"]
)
def test_duplicate_ids_are_refused(judged, name):
    written = as_json(judged.whole())
    written[name].append(written[name][0])
    assert refusal(sealed(written)) == (
        f"$.{name}[{len(written[name]) - 1}].{next(iter(written[name][0]))}",
        "7.1",
    )


def test_a_cycle_is_refused_at_an_edge_that_is_on_it(judged):
    written = as_json(judged.whole())
    edges = written["edges"]
    edges.insert(0, {"edge_id": "back", "from": edges[2]["to"], "to": edges[2]["from"], "relation": "novel"})
    assert refusal(sealed(written)) in {("$.edges[0]", "3.3"), ("$.edges[3]", "3.3")}


def test_a_cycle_of_rewards_is_refused(judged):
    written = as_json(judged.whole())
    written["reward_records"][1]["sources"] = [written["reward_records"][1]["reward_id"]]
    assert refusal(sealed(written)) == ("$.reward_records[1].sources", "10.3")


@pytest.mark.parametrize(
    ("old", "new", "path"),
    [
        (b"1 failed", b"0 failed", "$.integrity.digest"),
        (b'"hosted_evaluation":false', b'"hosted_evaluation":true', "$.integrity.digest"),
        (
            b'"hosted_evaluation":false',
            b'"hosted_evaluation":true,"hosted_evaluation":false',
            "$.rights.hosted_evaluation",
        ),
        (b'"stdout":"ok', b'"stdout":"other","stdout":"ok', "$.nodes[4].payload.stdout"),
        (b'"algorithm":"sha256"', b'"algorithm":"md5"', "$.integrity"),
        (b'"digest_provided"', b'"not_provided"', "$.integrity.digest"),
        (b"1 failed", b"\xff", "$.nodes[9]"),
        (b'"exit_code":1,"std', b'"exit_code":1e999,"std', "$.nodes[9].payload"),
    ],
)
def test_a_changed_file_is_refused(judged, old, new, path):
    assert refusal(bundles.dumps(judged.whole()).replace(old, new, 1))[0].startswith(path)


def test_widened_rights_are_refused_even_with_a_fresh_digest(judged):
    source = judged.whole(None)
    derived = as_json(bundles.redact(source, content=["outputs"]))
    assert bundles.validate(sealed(derived), source=source).valid
    derived["rights"]["training"] = True
    assert refusal(sealed(derived)) == ("$.rights.training", "13.3")
    derived["extensions"]["dev.trajcache/v1"]["derived_from"]["rights"]["training"] = True
    assert refusal(sealed(derived), source=source) == ("$.rights.training", "13.3")
    assert refusal(sealed(derived), source=judged.of(judged.good))[1] == "13.1"


def test_a_profile_without_its_data_is_refused(past):
    empty = past.of(past.fork())
    for profile, section in ("AT-Evaluation", "5.2"), ("AT-Training", "5.3"):
        assert refusal(bundles.dumps(replace(empty, profiles=["AT-Core", profile])))[1] == section


@pytest.mark.parametrize("depth", [150, 200_000])
@pytest.mark.parametrize("where", ["nodes 0 payload", "extensions deep", "profiles"])
def test_deep_nesting_is_refused(judged, where, depth):
    for written in as_json(judged.whole()), compact() | {"extensions": {}}:
        put(written, where, "HERE")
        assert (
            refusal(json.dumps(written).encode().replace(b'"HERE"', b"[" * depth + b"]" * depth))[1] == "16"
        )


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(1 << 40)
    assert refusal(tmp_path / "huge.json") == refusal(b"{}" * 6, max_bytes=10) == ("$", "16")


def test_a_flood_of_tiny_values_is_refused_before_it_is_decoded():
    assert refusal(b"[" + b"0," * 60_000_000) == ("$", "16")


@pytest.mark.parametrize("data", [b"", b"[]", b"null", b"{", b"\xff\xfe\x00", b'{"spec_version": "0.1"} x'])
def test_what_is_not_a_json_object_is_refused(data):
    assert refusal(data)[0] == "$"


@pytest.mark.parametrize(
    ("where", "value", "path"),
    [
        ("rights training", False, "$.rights.training"),
        ("transitions", [], "$.transitions"),
        ("reward_refs", GONE, "$.reward_refs"),
        ("transitions 0 reward_refs", ["x"], "$.transitions[0].reward_refs[0]"),
        ("transitions 1 state_view loss", "included", "$.transitions[1].state_view"),
        ("transitions 1 environment_outputs 0 loss", "included", "$.transitions[1].environment_outputs[0]"),
    ],
)
def test_episodes_are_checked_too(judged, where, value, path):
    written = as_json(bundles.to_episode(judged.whole()))
    assert bundles.validate(sealed(written), source=judged.whole()).valid
    put(written, where, value)
    assert refusal(sealed(written))[0] == path


def test_the_loose_form_is_valid_and_nothing_in_it_is_lost():
    bundle = bundles.load(json.dumps(compact()).encode())
    assert bundle.nodes[0].payload == {"action": {"run": "ls"}} and bundle.bindings == {"model": ["m"]}
    assert bundle.extensions["dev.trajcache/other-fields"] == {
        "source": {"cursor": 7},
        "scope": {"goals": ["goal"]},
    }
    assert bundle.reward_records[0].policy_version == bundles.UNAVAILABLE
    (transition,) = bundles.to_episode(bundles.redact(bundle)).transitions
    assert (transition.state_view.value, transition.reward_refs) == ("s1", ["w"])
    assert bundles.validate(bundles.dumps(bundle)).valid


def test_the_specifications_own_example_is_valid():
    assert bundles.validate(reference_file("spec/appendix_b_example.json")).errors == []


def test_c2_a_right_that_is_not_plainly_given_is_not_assumed():
    for value in GONE, None, "yes", 1:
        written = compact()
        put(written, "rights training", value)
        assert refusal(json.dumps(written).encode()) == ("$.rights.training", "13.3")


def test_c7_an_unknown_profile_is_refused_before_anything_else():
    assert refusal(b'{"spec_version": "0.1", "profiles": ["AT-Core", "AT-Other"]}') == ("$.profiles[1]", "14")


def use_in_every_way(bundle):
    tree = read_tree(bundle)
    assert html_page(tree) and list(terminal_lines(tree))
    for format in FORMATS:
        with contextlib.suppress(TrajCacheError):
            data = b"".join(bundles.convert(bundle, format, reconstruct_views=True))
            assert format in ("atif", "chat") or bundles.validate(data).errors == []
    for content in ["paths"], ["outputs", "commands", "views", "bindings"]:
        assert bundles.validate(bundles.dumps(bundles.redact(bundle, content=content))).errors == []


def test_c8_nothing_in_a_bundle_is_run_opened_or_fetched(tmp_path):
    bait = f"file://{tmp_path}/bait"
    written = compact()
    written["nodes"][0] |= {"action": {"$ref": bait, "argv": ["touch", bait]}, "signature": "trust me"}
    data, events, listening = json.dumps(written).encode(), [], [True]
    use_in_every_way(bundles.load(data))  # Imports and caches are loaded before the listening starts.
    sys.addaudithook(lambda event, details: listening and events.append((event, str(details))))
    use_in_every_way(bundles.load(data))
    listening.clear()
    assert any(event == "open" for event, _ in events)
    assert not [
        e for e in events if "bait" in e[1] or e[0].startswith(("socket", "subprocess", "exec", "os.sys"))
    ]


def places(value):
    members = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    for key, member in members:
        yield value, key
        yield from places(member)


def mutated(dice, document):
    document = copy.deepcopy(document)
    spots = list(places(document))
    oddities = [None, True, -1, 2**70, 1e300, "", "[REDACTED]", "\x1b[2J", [], {}, [[]], {"base64": "é"}]
    for _ in range(dice.randint(1, 3)):
        (holder, key), (other, other_key) = dice.choices(spots, k=2)
        with contextlib.suppress(LookupError):
            alike = [each[key] for each, name in spots if name == key]
            if (roll := dice.random()) < 0.2:
                del holder[key]
            else:
                choices = oddities if roll < 0.6 else alike if roll < 0.9 else [other[other_key]]
                holder[key] = copy.deepcopy(dice.choice(choices))
    return document


def test_fuzzed_structure_is_refused_or_safe_to_use():
    dice, judged, accepted = random.Random(6), Judged(), 0
    imported = bundles.from_atif(json.dumps(transcript()).encode(), judged.whole().rights)
    seeds = [as_json(judged.of(judged.bad, judged.whole().rights)), as_json(imported), compact()]
    for _ in range(FUZZ_ROUNDS):
        document = mutated(dice, dice.choice(seeds)) | {"integrity": {"status": "not_provided"}}
        report = bundles.validate(json.dumps(document).encode())
        assert all(str(problem).isprintable() for problem in report.errors)
        if report.valid:
            accepted += 1
            use_in_every_way(report.document)
    assert FUZZ_ROUNDS / 10 < accepted < FUZZ_ROUNDS * 0.9


def test_fuzzed_bytes_never_pass_for_other_content(judged):
    dice, data = random.Random(7), bundles.dumps(judged.whole())
    for _ in range(FUZZ_ROUNDS * 2):
        at = dice.randrange(len(data))
        noise = dice.choice(
            [dice.randbytes(dice.randint(0, 2)), b'"', b"\\", b"[", b"}", b",", b"\\ud800", b" "]
        )
        report = bundles.validate(data[:at] + noise + data[at + dice.choice([0, 1, 1, 30]) :])
        assert not report.valid or bundles.dumps(report.document) == data


def test_fuzzed_atif_is_refused_or_gives_a_valid_bundle():
    dice = random.Random(8)
    for _ in range(FUZZ_ROUNDS):
        try:
            imported = bundles.from_atif(json.dumps(mutated(dice, transcript())).encode())
        except InvalidInput:
            continue
        assert bundles.validate(bundles.dumps(imported)).errors == []


@pytest.mark.parametrize(
    ("value", "warned"), [("n/a", 1), (None, 1), (True, 1), (1e20, 0), ("[REDACTED]", 0)]
)
def test_a_scalar_reward_that_is_no_number_draws_a_warning(value, warned):
    written = compact()
    written["reward_records"][0]["value"] = value
    paths = [each.path for each in bundles.validate(json.dumps(written).encode()).warnings]
    assert paths == ["$.integrity", *["$.reward_records[0].value"] * warned]
