"""Reads trusted stores' statements and files them beside this store's own evidence. It decides no hit."""

import logging
import re
from contextlib import ExitStack
from functools import partial
from itertools import permutations

from msgspec.structs import replace

from trajcache.errors import Damaged, NotFound
from trajcache.history import Execution
from trajcache.names import ContentName, ProvenanceName, StateId
from trajcached.cache import comparison
from trajcached.cache.database import Database
from trajcached.cache.derivations import Derivation, NameRecord
from trajcached.cache.pooling import store_text
from trajcached.cache.reuse import Evidence, Variant
from trajcached.fleet import statements
from trajcached.fleet.download import Downloads
from trajcached.fleet.keys import KEY, HeardTag, Keys
from trajcached.fleet.remote_packs import RemotePacks
from trajcached.fleet.statements import C, NameStatement, StepStatement, TagStatement
from trajcached.tables.graph import NAME_LIKE
from trajcached.tables.ledger import Change

_log = logging.getLogger(__name__)
_STAMP = re.compile("[0-9a-f]{32}")
_MOST_TRIES = 4
_MOST_CHAINS = 8


class AmbiguousTag(NotFound):
    pass


class Consultation:
    """One question to the remote, in one thread. Its methods block, and raise if the remote fails.

    `changed` says that the local tables have. `ignored` is the untrusted keys that had something to say,
    and `faults` what was passed over as damaged. A `quick` one soon gives up asking who has signed what.
    """

    def __init__(
        self, db: Database, keys: Keys, remote: RemotePacks, downloads: Downloads, quick: bool
    ) -> None:
        self._db, self._keys, self._remote, self._downloads = db, keys, remote, downloads
        self._quick = quick
        self.changed = False
        self.ignored: set[str] = set()
        self.faults: list[str] = []

    def step(self, key: bytes) -> None:
        subject = statements.step_subject(key)
        if not (said := self._ask([subject], StepStatement).get(subject)):
            return
        self._file_step(key, said)
        db = self._db
        evidence, known = db.index.evidence.get(key), db.index.known(key)
        if not (evidence and known and known.variants):
            return
        # Reuse `first` serves the first outcome, and the other policies the last.
        for served in dict.fromkeys((known.variants[0], known.variants[-1])):
            agreeing = [
                t for t in evidence.variants if t.outcome == served.outcome and db.index.is_trusted(t)
            ]
            any(self._state_of(key, variant.state) for variant in [served, *agreeing][:_MOST_TRIES])
        for candidate in (candidate for statement in said.values() for candidate in statement.candidates):
            with db.ledger.change() as change:
                parent, own = (db.graph.states.get(each.raw) for each in (evidence.parent, candidate.state))
                offered = db.adoption.offered(evidence.parent, candidate.state)
                if parent and own and candidate not in offered:
                    db.adoption.offer(change, parent.state, own.state, candidate.window)

    def name(self, name: ProvenanceName) -> None:
        db, subject = self._db, statements.name_subject(name)
        if not (said := self._ask([subject], NameStatement).get(subject)):
            return
        chains = [chain for statement in said.values() for chain in statement.record.derivations]
        keys = {statements.step_subject(link.key): link.key for chain in chains for link in chain.links}
        for step, about_step in self._ask(list(keys), StepStatement).items():
            self._file_step(keys[step], about_step)
        self._file_name(name, said)
        for chain in [chain for chain in chains if self._is_followed(chain)][:_MOST_TRIES]:
            if self._state_of(chain.links[-1].key if chain.links else b"", chain.state):
                db.index.doubt()
                return

    def compare(self, keys: list[bytes], names: list[ProvenanceName]) -> None:
        """File what others say of results that this store has just pushed, so that it sees a disagreement."""
        if not self._db.index.trusted - {"", self._keys.public}:
            return
        steps = {statements.step_subject(key): key for key in keys}
        named = {statements.name_subject(name): name for name in names}
        try:
            for subject, about_step in self._ask(list(steps), StepStatement, ask_self=False).items():
                self._file_step(steps[subject], about_step)
            for subject, about_name in self._ask(list(named), NameStatement, ask_self=False).items():
                self._file_name(named[subject], about_name)
        except Damaged as error:
            self._pass_over(error)

    def target(self, text: str) -> None:
        if StateId.spelling.fullmatch(text):
            self.state(StateId(text))
        elif ProvenanceName.spelling.fullmatch(text):
            self.name(ProvenanceName(text))
        elif ContentName.spelling.fullmatch(text):
            if ContentName(text).raw not in self._db.graph.first_by_content:
                stamps = filter(_STAMP.fullmatch, reversed(self._remote.bucket.names(f"states/{text}")))
                any(self._state_of(b"", StateId(f"{text}.{stamp}")) for stamp in list(stamps)[:_MOST_TRIES])
        elif not NAME_LIKE.fullmatch(text) and "@" not in text:
            self._tag(text)

    def state(self, state_id: StateId, key: bytes = b"") -> bool:
        """Says whether the state is now present. `key` is the step that makes it."""
        db = self._db
        if db.graph.is_present(state_id):
            return True
        with self._downloads.state(state_id) as state:
            if state is None:
                return False
            with db.ledger.change() as change:
                evidence = db.index.evidence.get(key) if key else None
                parent = evidence.parent if evidence and evidence.parent.raw in db.graph.states else None
                db.graph.add(change, state, "remote", parent, key)
                db.events.emit(change, "fetched", state=state_id)
        self.changed = True
        return True

    def _state_of(self, key: bytes, state_id: StateId) -> bool:
        try:
            return self.state(state_id, key)
        except Damaged as error:
            self._pass_over(error)
            return False

    def _ask(self, subjects: list[str], kind: type[C], *, ask_self: bool = True) -> dict[str, dict[str, C]]:
        """The sound statements of trusted keys, by subject and key."""
        bucket, trusted = self._remote.bucket, self._db.index.trusted

        def read(place: tuple[str, str]) -> C | None:
            try:
                data = bucket.get("/".join(place), statements.MOST_ENVELOPE_BYTES, quick=self._quick)
                return None if data is None else statements.unseal(data, place[1], place[0], kind)
            except Damaged as error:
                self._pass_over(error)
                return None

        listed = zip(
            subjects, self._remote.each(partial(bucket.names, quick=self._quick), subjects), strict=True
        )
        signed = [(subject, key) for subject, keys in listed for key in keys if KEY.fullmatch(key)]
        self.ignored.update(key for _, key in signed if key not in trusted)
        places = [
            place for place in signed if place[1] in trusted and (ask_self or place[1] != self._keys.public)
        ]
        said: dict[str, dict[str, C]] = {}
        for (subject, key), statement in zip(places, self._remote.each(read, places), strict=True):
            if statement:
                said.setdefault(subject, {})[key] = statement
        return said

    def _pass_over(self, error: Damaged) -> None:
        _log.warning("%s", error)
        self.faults.append(str(error))

    def _file_step(self, key: bytes, said: dict[str, StepStatement]) -> None:
        db = self._db
        # Oldest first, so that machines which ask later all serve the same run.
        ordered = sorted(said.items(), key=lambda pair: ([r.started_ns for r in pair[1].receipts], pair[0]))
        with ExitStack() as fetched:
            for statement in said.values():
                outputs = statements.long_outputs(statement.receipts)
                fetched.enter_context(self._downloads.outputs(outputs, list(statement.packs)))
            with db.ledger.change() as change:
                first, known = ordered[0][1], db.index.evidence.get(key)
                evidence = known or Evidence(
                    first.evidence.parent, first.evidence.action_digest, first.evidence.runtime
                )
                receipts: dict[str, Execution] = {}
                for signer, statement in ordered:
                    step = statement.evidence.parent, statement.action.digest()
                    if step != (evidence.parent, evidence.action_digest):
                        raise Damaged(
                            f"{store_text(signer)} has signed another step under the key {key.hex()[:12]}"
                        )
                    evidence = self._with_statement(evidence, signer, statement, receipts)
                if evidence == known:
                    return
                was = db.index.known(key)
                change.put(db.index.evidence, key, evidence)
                change.put(db.index.actions, evidence.action_digest, first.action)
                for receipt in receipts.values():
                    db.index.keep_receipt(change, receipt)
                change.afterwards(db.index.doubt)
        self.changed = True
        now = db.index.known(key)
        if now and now.divergence and not (was and was.divergence):
            with db.ledger.change() as change:
                summary, report = comparison.summary(first.action), now.divergence[0]
                db.events.emit(change, "diverged", step=summary, parent=now.parent, report=report)

    def _with_statement(
        self, evidence: Evidence, signer: str, statement: StepStatement, receipts: dict[str, Execution]
    ) -> Evidence:
        """The evidence with this store's variants in place of those that it had signed before."""
        index, variants = self._db.index, []
        others = [variant for variant in evidence.variants if variant.origin != signer]
        taken = {variant.execution_id for variant in others if index.is_trusted(variant)}
        is_echo = signer == self._keys.public and any(not variant.origin for variant in others)
        for variant, receipt in zip(statement.evidence.variants, statement.receipts, strict=True):
            stored = receipts.get(receipt.id) or index.executions.get(receipt.id.encode())
            if stored and replace(stored, origin="") != replace(receipt, origin=""):
                raise Damaged(f"{store_text(signer)} has signed a receipt under the id of another")
            if not is_echo and receipt.id not in taken:
                # Its clock says nothing of how long a caller here has waited.
                variants.append(replace(variant, origin=signer, agreed_ns=min(variant.agreed_ns, 1)))
                receipts[receipt.id] = stored or replace(receipt, origin=signer)
        report = statement.evidence.divergence[:1]
        outcomes = {variant.outcome for variant in statement.evidence.variants}
        if any(variant.origin == signer and variant.outcome not in outcomes for variant in evidence.variants):
            report = report or ("it has signed two different results",)
        disputes = evidence.disputes
        if report and signer not in dict(disputes):
            disputes += ((signer, f"on {store_text(signer)}, {report[0][:300]}"),)
        at = next(
            (at for at, variant in enumerate(evidence.variants) if variant.origin == signer), len(others)
        )
        kept: list[Variant] = [*others[:at], *variants, *others[at:]]
        return replace(evidence, variants=tuple(kept), disputes=disputes)

    def _file_name(self, name: ProvenanceName, said: dict[str, NameStatement]) -> None:
        derivations = self._db.derivations
        with self._db.ledger.change() as change:
            own = (derivations.names.get(name.raw) or NameRecord()).derivations
            known = derivations.heard.get(name.raw) or {}
            heard = dict(known)
            for signer, statement in said.items():
                before = known.get(signer) or NameRecord()
                new = (each for each in statement.record.derivations if each not in own)
                vouched = (replace(each, vouchers=(signer, *each.vouchers)) for each in new)
                chains = tuple(dict.fromkeys((*vouched, *before.derivations)))[:_MOST_CHAINS]
                heard[signer] = NameRecord(chains, before.conflict or statement.record.conflict)
            if heard != known:
                change.put(derivations.heard, name.raw, heard)
                change.afterwards(self._db.index.doubt)
                self.changed = True
            by_store = {signer: record.derivations for signer, record in heard.items()}
            self._dispute_partings(change, {"": own} | by_store)

    def _dispute_partings(self, change: Change, chains: dict[str, tuple[Derivation, ...]]) -> None:
        """Stores that worked apart have different file times, and so different keys, from their second step on.

        Where they got different contents from equal ones, neither step may go on being a hit by its own key.
        """
        index, disputed = self._db.index, dict[bytes, Evidence]()
        signed = [(signer, chain) for signer, said in chains.items() for chain in said]
        for (signer, ours), (rival, theirs) in permutations(signed, 2):
            are_rivals = signer != rival and ours.state.content != theirs.state.content
            if not (are_rivals and ours.spelling == theirs.spelling):
                continue
            one, other = ours.parting(theirs) or (None, None)
            if one and other and one.key != other.key:
                evidence = disputed.get(one.key) or index.evidence.get(one.key)
                if evidence and rival not in dict(evidence.disputes):
                    why = f"{store_text(rival)} got another result from the same files"
                    disputed[one.key] = replace(evidence, disputes=(*evidence.disputes, (rival, why)))
        for key, evidence in disputed.items():
            change.put(index.evidence, key, evidence)
            change.afterwards(index.doubt)
            self.changed = True

    def _is_followed(self, chain: Derivation) -> bool:
        """Whether each of its steps ends where a run that may be served does."""
        for link in chain.links:
            known = self._db.index.known(link.key)
            if not known or all(variant.state != link.state for variant in known.variants):
                return False
        return True

    def _tag(self, tag: str) -> None:
        """A tag that was set here is never moved."""
        db, subject, row = self._db, statements.tag_subject(tag), tag.encode()

        def may_be_set() -> bool:
            heard = self._keys.heard_tags.get(row)
            return db.graph.tags.get(row) in (None, heard and heard.state)

        if not may_be_set():
            return
        said = self._ask([subject], TagStatement).get(subject, {})
        states = {statement.state for statement in said.values()}
        if len(states) > 1:
            raise AmbiguousTag(
                f"trusted stores have given the tag {tag!r} to different states; use a state id"
            )
        for state in states:
            with db.graph.holding(state):
                if not self.state(state):
                    return
                with db.ledger.change() as change:
                    if may_be_set() and not db.index.trusted.isdisjoint(said):
                        if db.graph.tags.get(row) != state:
                            db.graph.tag(change, tag, state)
                            db.events.emit(change, "tagged", tag=tag, state=state)
                        change.put(self._keys.heard_tags, row, HeardTag(state, tuple(said)))
                        self.changed = True
