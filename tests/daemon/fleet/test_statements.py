import base64
import json
import random

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from trajcache.actions import Action, Limits
from trajcache.errors import Damaged
from trajcache.history import Execution, Output
from trajcache.names import StateId
from trajcached.cache import reuse
from trajcached.cache.pooling import pooled
from trajcached.cache.reuse import Evidence
from trajcached.fleet.keys import public_text
from trajcached.fleet.statements import NameStatement, StepStatement, seal, unseal

PRIVATE = Ed25519PrivateKey.from_private_bytes(bytes(32))
KEY, SUBJECT = public_text(PRIVATE), "steps/00"
PARENT, STATE = (StateId.from_raw(bytes([number]) * 48) for number in (1, 2))
ACTION = Action("t", {"a": [1.0, 2, None, {"é": True}]}, env={b"\xff": b"\xfe"}, limits=Limits(5.0))
RECEIPT = Execution(
    "0" * 32, PARENT, STATE, 0, Output(1, b"\xff"), Output(), 1, 1, "exited", False, b"s", "fuse", b"f"
)
EVIDENCE = Evidence(PARENT, ACTION.digest(), variants=(reuse.variant_of(RECEIPT, b"outcome", False, "", 0),))
CLAIM = StepStatement(ACTION, EVIDENCE, (RECEIPT,), (), ())


def test_an_envelope_is_dsse_around_an_in_toto_statement():
    data = seal(PRIVATE, SUBJECT, CLAIM)
    assert unseal(data, KEY, SUBJECT, StepStatement) == CLAIM
    envelope = json.loads(data)
    payload = base64.b64decode(envelope["payload"])
    signed = b"DSSEv1 28 application/vnd.in-toto+json " + str(len(payload)).encode() + b" " + payload
    PRIVATE.public_key().verify(base64.b64decode(envelope["signatures"][0]["sig"]), signed)
    statement = json.loads(payload)
    assert statement["_type"] == "https://in-toto.io/Statement/v1"
    assert statement["subject"] == [{"name": SUBJECT, "digest": {"trajcacheState": STATE}}]
    with pytest.raises(Damaged):
        unseal(data, KEY, SUBJECT, NameStatement)


def test_no_flipped_bit_changes_what_is_read():
    data = seal(PRIVATE, SUBJECT, CLAIM)
    chance, refused = random.Random(0), 0
    for at in range(len(data)):
        flipped = data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :]
        try:
            assert unseal(flipped, KEY, SUBJECT, StepStatement) == CLAIM
        except Damaged:
            refused += 1
    assert refused > 0.9 * len(data)


@pytest.mark.parametrize(
    "change",
    [
        {"exit_code": 1},
        {"state": PARENT},
        {"ending": "timeout"},
        {"networked": True},
        {"started_ns": 1 << 70},
    ],
    ids=str,
)
def test_a_signed_receipt_that_does_not_bear_out_its_track_is_refused(change):
    statement = replace(CLAIM, receipts=(replace(RECEIPT, **change),))
    with pytest.raises(Damaged, match="malformed"):
        unseal(seal(PRIVATE, SUBJECT, statement), KEY, SUBJECT, StepStatement)


def run(outcome, seed, second, arrangement="fuse"):
    receipt = replace(RECEIPT, seed_mark=seed, started_ns=second * 10**9, arrangement=arrangement)
    return reuse.variant_of(receipt, outcome, False, "", 0)


def cause(evidence, trusted, policy="confirmed"):
    return reuse.judge(pooled(evidence, trusted, bool), policy, bool, 10**9).cause


@pytest.mark.parametrize(
    "theirs, expected",
    [
        (run(b"x", b"2", 2), "confirmed"),
        (run(b"x", b"1", 2), "unconfirmed"),
        (run(b"x", b"2", 1), "unconfirmed"),
        (run(b"x", b"2", 86_401), "lapsed"),
        (run(b"y", b"2", 2), "diverged"),
        (run(b"y", b"2", 2, "overlay"), "diverged"),
    ],
)
def test_two_stores_are_judged_as_two_runs(theirs, expected):
    evidence = replace(EVIDENCE, variants=(run(b"x", b"1", 1), replace(theirs, origin="other")))
    assert cause(evidence, {"", "other"}) == expected
    assert cause(evidence, {""}) == "unconfirmed"


@pytest.mark.parametrize("seed", range(20))
def test_a_removed_key_leaves_the_evidence_as_if_it_had_never_spoken(seed):
    chance = random.Random(seed)
    mixed = alone = replace(EVIDENCE, variants=())
    for _ in range(8):
        variant = run(
            chance.choice([b"x"] * 4 + [b"y"]), chance.randbytes(1), chance.randrange(3), chance.choice("ab")
        )
        if chance.random() < 0.4:
            mixed = replace(mixed, variants=(*mixed.variants, replace(variant, origin="other")))
        else:
            mixed, alone = (reuse.with_run(each, variant, bool, 5)[0] for each in (mixed, alone))
    assert pooled(mixed, {""}, bool) == alone
