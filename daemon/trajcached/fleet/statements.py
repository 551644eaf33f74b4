"""What one store tells others: an in-toto statement in a DSSE envelope, at SUBJECT/KEY on the remote.

The statement names its subject, so an envelope that is copied elsewhere says nothing there.
"""

import re
from typing import ClassVar, Generic, Literal, TypeVar

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec import Struct, field

from trajcache.actions import Action
from trajcache.errors import Damaged, InvalidInput
from trajcache.hashing import Domain, encode
from trajcache.history import Execution, Output
from trajcache.names import ProvenanceName, StateId
from trajcached.cache.adoption import Candidate
from trajcached.cache.derivations import NameRecord
from trajcached.cache.reuse import Evidence, Variant
from trajcached.fleet.keys import has_signed, public_text
from trajcached.fleet.packs import PackName
from trajfs.objects import Blob

MOST_ENVELOPE_BYTES = 64 << 20

_PAYLOAD_TYPE = "application/vnd.in-toto+json"
_STATEMENT_TYPE: Literal["https://in-toto.io/Statement/v1"] = "https://in-toto.io/Statement/v1"
_TAG = Domain("tag")
_EXECUTION_ID = re.compile("[0-9a-f]{32}")
_LARGEST_PID = 1 << 22
_MOST_PARTS = 8
_encode_json = msgspec.json.Encoder(enc_hook=str).encode


class StepStatement(Struct, frozen=True):
    """A store's own evidence for one step key, with a receipt for each variant. `packs` hold the long outputs."""

    kind: ClassVar[str] = "step"
    action: Action
    evidence: Evidence
    receipts: tuple[Execution, ...]
    candidates: tuple[Candidate, ...]
    packs: tuple[PackName, ...]

    @property
    def states(self) -> list[StateId]:
        return [variant.state for variant in self.evidence.variants]

    @property
    def is_coherent(self) -> bool:
        evidence = self.evidence
        return (
            len(evidence.variants) == len(self.receipts) <= _MOST_PARTS
            and self.action.digest() == evidence.action_digest
            and not self.action.secrets
            and all(map(self._matches, evidence.variants, self.receipts))
        )

    def _matches(self, variant: Variant, receipt: Execution) -> bool:
        return (
            (variant.execution_id, variant.state, self.evidence.parent)
            == (receipt.id, receipt.state, receipt.parent)
            and bool(_EXECUTION_ID.fullmatch(receipt.id))
            and receipt.ending == "exited"
            and receipt.volatile == Output()
            and 0 <= receipt.last_pid <= _LARGEST_PID
            and 0 <= receipt.exit_code <= 128
            and variant.succeeded == (receipt.exit_code == 0)
            and variant.networked >= receipt.networked
            and 0 < len(variant.witnesses) <= _MOST_PARTS
            and all(each.blob or each.size == len(each.inline) for each in (receipt.stdout, receipt.stderr))
        )


class NameStatement(Struct, frozen=True):
    """The chains of steps that realized a name. They count only while their steps' evidence does."""

    kind: ClassVar[str] = "name"
    record: NameRecord

    @property
    def states(self) -> list[StateId]:
        return [each.state for each in self.record.derivations]

    @property
    def is_coherent(self) -> bool:
        chains = self.record.derivations
        ends_well = all(each.links[-1].state == each.state for each in chains if each.links)
        keys = (link.key for each in chains for link in each.links)
        return len(chains) <= _MOST_PARTS and ends_well and all(len(key) == 32 for key in keys)


class TagStatement(Struct, frozen=True):
    kind: ClassVar[str] = "tag"
    is_coherent: ClassVar[bool] = True
    tag: str
    state: StateId

    @property
    def states(self) -> list[StateId]:
        return [self.state]


C = TypeVar("C", StepStatement, NameStatement, TagStatement)


class _Subject(Struct):
    name: str
    digest: dict[str, str]


class _InToto(Struct, Generic[C], rename="camel"):
    type: Literal["https://in-toto.io/Statement/v1"] = field(name="_type")
    subject: list[_Subject]
    predicate_type: str
    predicate: C


class _Signature(Struct):
    sig: bytes
    keyid: str = ""


class _Envelope(Struct, rename="camel"):
    payload_type: str
    payload: bytes
    signatures: list[_Signature]


def step_subject(key: bytes) -> str:
    return f"steps/{key.hex()}"


def name_subject(name: ProvenanceName) -> str:
    return f"names/{name}"


def tag_subject(tag: str) -> str:
    return f"tags/{_TAG.of(tag).hex()}"


def long_outputs(receipts: tuple[Execution, ...]) -> list[Blob]:
    streams = (each for receipt in receipts for each in (receipt.stdout, receipt.stderr))
    return [Blob(each.blob, each.size) for each in streams if each.blob]


def seal(private: Ed25519PrivateKey, subject: str, statement: C) -> bytes:
    in_toto = _InToto(
        _STATEMENT_TYPE, _subjects(subject, statement), _predicate_type(statement.kind), statement
    )
    payload = _encode_json(in_toto)
    signature = _Signature(private.sign(_signed_bytes(payload)), public_text(private))
    return _encode_json(_Envelope(_PAYLOAD_TYPE, payload, [signature]))


def unseal(data: bytes, signer: str, subject: str, kind: type[C]) -> C:
    """Raises Damaged unless this key signed this statement about this subject."""
    where = f"{subject}/{signer} on the remote"
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
        [signature] = envelope.signatures
        if not has_signed(signer, _signed_bytes(envelope.payload, envelope.payload_type), signature.sig):
            raise Damaged(f"{where} was not signed by that key")
        shape = _InToto[kind]  # type: ignore[valid-type]
        in_toto = msgspec.json.decode(envelope.payload, type=shape, dec_hook=lambda name, text: name(text))
        statement: C = in_toto.predicate
        # JSON holds numbers that the store cannot.
        encode(msgspec.to_builtins(statement, enc_hook=str))
        types = envelope.payload_type, in_toto.predicate_type
        if types != (_PAYLOAD_TYPE, _predicate_type(kind.kind)) or not statement.is_coherent:
            raise ValueError
    except (ValueError, InvalidInput, OverflowError, RecursionError):
        raise Damaged(f"{where} is malformed") from None
    if in_toto.subject != _subjects(subject, statement):
        raise Damaged(f"{where} was signed for something else")
    return statement


def _subjects(subject: str, statement: C) -> list[_Subject]:
    # A statement of no state, such as a divergence alone, must still name its subject.
    return [
        _Subject(subject, {"trajcacheState": state}) for state in list(map(str, statement.states)) or [""]
    ]


def _predicate_type(kind: str) -> str:
    return f"urn:trajcache:{kind}:v1"


def _signed_bytes(payload: bytes, payload_type: str = _PAYLOAD_TYPE) -> bytes:
    """DSSE's pre-authentication encoding."""
    label = payload_type.encode()
    return b"DSSEv1 %d %b %d %b" % (len(label), label, len(payload), payload)
