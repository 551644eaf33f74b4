"""What leaves this machine for a target, a recipe or a step, and in which order."""

from contextlib import ExitStack
from dataclasses import dataclass, field

from msgspec.structs import replace

from trajcache.errors import Damaged, NotFound
from trajcache.history import BranchRecord
from trajcache.names import ProvenanceName, StateId
from trajcached.cache import comparison
from trajcached.cache.database import Database
from trajcached.cache.derivations import Derivation, NameRecord
from trajcached.fleet import statements
from trajcached.fleet.keys import Keys
from trajcached.fleet.remote_packs import RemotePacks
from trajcached.fleet.statements import NameStatement, StepStatement, TagStatement
from trajcached.fleet.upload import Upload
from trajcached.operations.recipes import Recipes
from trajcached.operations.resolved_recipes import ResolvedRecipe
from trajcached.operations.targets import Targets
from trajfs import diff, reach, trees
from trajfs.objects import Entry
from trajfs.state import WORKSPACE, WORKSPACE_FOLDERS

_SECRETS = "a step with secrets is not shared, nor are those after it"


@dataclass
class PushSet:
    """Fixed before anything is sent, so that the listing is true. `holds` keeps it all from eviction."""

    holds: ExitStack = field(default_factory=ExitStack)
    state: StateId | None = None
    states: dict[StateId, None] = field(default_factory=dict)
    steps: dict[bytes, StepStatement] = field(default_factory=dict)
    names: dict[ProvenanceName, NameStatement] = field(default_factory=dict)
    tags: list[TagStatement] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Memory may hold anything, so no checkpoint leaves but the one that was asked for by name.
    checkpoint: StateId | None = None


class Publisher:
    """Its methods block. The caller closes a push set's holds."""

    def __init__(self, db: Database, keys: Keys, remote: RemotePacks) -> None:
        self._db, self._keys, self._remote = db, keys, remote

    def add_target(self, push_set: PushSet, targets: Targets, text: str) -> None:
        db = self._db
        point = targets.resolve(text).point
        if point.parent is None:
            push_set.checkpoint = point.state
        elif db.graph.is_checkpoint(point.state):
            push_set.notes.append(f"its processes stay here; to send them too, push {point.state[:12]}")
            with db.ledger.change() as change:
                point = replace(point, state=db.graph.files_of(change, point.state))
        if point.parent is not None:
            self._add_history(push_set, point.parent.record, point.index)
        elif text.startswith("p-") and text.encode() not in db.graph.tags:
            self.add_name(push_set, targets.provenance_name(text))
        self._add_tag(push_set, text)
        self._set_state(push_set, point.state)

    def add_recipe(self, push_set: PushSet, recipes: Recipes, plan: ResolvedRecipe, base: str) -> None:
        db, state = self._db, plan.base
        answer = recipes.by_name(plan)
        hit = answer.derivation
        push_set.checkpoint = hit.state if hit else None
        self._add_state(push_set, plan.base)
        self._add_tag(push_set, base)
        keys = recipes.step_keys(plan)
        for number, key in enumerate(keys, 1):
            if not (variant := db.index.any_run(key)):
                if number == 1 and not hit:
                    raise NotFound("no run of the recipe's first step is recorded; realize it first")
                break
            state = variant.state
        self._add_chain(push_set, keys)
        self.add_name(push_set, plan.whole.name)
        self._set_state(push_set, hit.state if hit else state)
        if not hit:
            push_set.notes.append(f"the recipe is not a hit by name: {answer.reason}")

    def add_name(self, push_set: PushSet, name: ProvenanceName) -> None:
        record = self._db.derivations.names.get(name.raw) or NameRecord()
        chains = tuple(each for each in record.derivations if self._add_derivation(push_set, each))
        if chains:
            push_set.names[name] = NameStatement(NameRecord(chains, record.conflict))

    def add_step(self, push_set: PushSet, key: bytes) -> None:
        """This store's own runs only: it does not pass on what others have told it."""
        db = self._db
        with db.ledger.lock:
            evidence = db.index.evidence.get(key)
            if evidence is None or key in push_set.steps or self.has_secrets(key):
                return
            variants = tuple(variant for variant in evidence.variants if not variant.origin)
            receipts = tuple(db.index.execution(variant.execution_id) for variant in variants)
            for receipt in receipts:
                push_set.holds.enter_context(db.graph.reading.holding(receipt))
            action = db.index.actions[evidence.action_digest]
        if variants or evidence.divergence:
            candidates = tuple(
                candidate
                for variant in variants
                for candidate in db.adoption.offered(evidence.parent, variant.state)
                if candidate.state == variant.state
            )
            own = replace(evidence, variants=variants, unreusable="", disputes=())
            push_set.steps[key] = StepStatement(action, own, receipts, candidates, ())
            for variant in variants:
                self._add_state(push_set, variant.state)

    def has_secrets(self, key: bytes) -> bool:
        """True also if there is no telling."""
        evidence = self._db.index.evidence.get(key) if key else None
        action = evidence and self._db.index.actions.get(evidence.action_digest)
        return not action or bool(action.secrets)

    def is_clean(self, key: bytes) -> bool:
        """Whether neither the step nor any before it had secrets, which may be in its files or output."""
        evidence = self._db.index.evidence.get(key)
        if evidence is None or self.has_secrets(key):
            return False
        states = (evidence.parent, *(variant.state for variant in evidence.variants))
        return not any(map(self._db.graph.saw_secrets, states))

    def private_paths(
        self, push_set: PushSet, listed: dict[bytes, Entry | None] | None = None
    ) -> list[bytes]:
        """The files in the /tmp and home folder of the push set's workspaces.

        `listed` holds those folders as they were last listed. It is kept up to date, and only changes are given.
        """
        store, paths, listed = self._db.store, set[bytes](), {} if listed is None else listed
        for state in filter(lambda state: state.shown, map(self._db.graph.state, push_set.states)):
            for folder in WORKSPACE_FOLDERS.keys() - {WORKSPACE}:
                now = trees.lookup(store, state.tree.root, folder)
                try:
                    changes = list(diff.changes(store, listed.get(folder), now, folder))
                except Damaged:  # the earlier folder has been evicted
                    changes = list(diff.changes(store, None, now, folder))
                files = (each.path for each in changes if each.new and not each.new.listing)
                paths.update(comparison.shown_path(state, path) for path in files)
                listed[folder] = now
        return sorted(paths)

    def send(self, push_set: PushSet, upload: Upload) -> None:
        """Each thing is written after all that it needs."""
        for state_id in push_set.states:
            upload.state(self._db.graph.state(state_id))
        steps = []
        for key, step in push_set.steps.items():
            roots = [ref for blob in statements.long_outputs(step.receipts) for ref in reach.of_blob(blob)]
            steps.append(
                (statements.step_subject(key), replace(step, packs=tuple(sorted(upload.objects(roots)))))
            )
        self._sign(steps)
        self._sign([(statements.name_subject(name), statement) for name, statement in push_set.names.items()])
        self._sign([(statements.tag_subject(statement.tag), statement) for statement in push_set.tags])

    def _sign(self, said: list[tuple[str, statements.C]]) -> None:
        def put(pair: tuple[str, statements.C]) -> None:
            envelope = statements.seal(self._keys.private, *pair)
            self._remote.bucket.put(f"{pair[0]}/{self._keys.public}", envelope)

        self._remote.each(put, said)

    def _add_history(self, push_set: PushSet, record: BranchRecord, last: int) -> None:
        """Up to the first secret, which may lie before the state that the branch started from."""
        db = self._db
        if not (is_cut := db.graph.saw_secrets(record.base)):
            self._add_state(push_set, record.base)
        for step in db.branches.history(record, last=last):
            if step.action.secrets or db.graph.saw_secrets(step.state):
                is_cut = True
                break
            if (key := db.index.key_of(step)) and self.is_clean(key):
                self.add_step(push_set, key)
        if is_cut:
            push_set.notes.append(_SECRETS)

    def _add_derivation(self, push_set: PushSet, derivation: Derivation) -> bool:
        if not derivation.links and self._db.graph.saw_secrets(derivation.state):
            return False  # there is no step to tell by
        trusted = self._db.index.trusted.issuperset(derivation.vouchers)
        whole = trusted and self._add_chain(push_set, [link.key for link in derivation.links])
        return whole and self._add_state(push_set, derivation.state)

    def _add_chain(self, push_set: PushSet, keys: list[bytes]) -> bool:
        for key in keys:
            if self.has_secrets(key):
                if key in self._db.index.evidence and _SECRETS not in push_set.notes:
                    push_set.notes.append(_SECRETS)
                return False
            self.add_step(push_set, key)
        return True

    def _add_tag(self, push_set: PushSet, tag: str) -> None:
        state = self._db.graph.tags.get(tag.encode()) if tag else None
        heard = state and self._keys.heard_tags.get(tag.encode())
        if state and not (heard and heard.state == state) and self._add_state(push_set, state):
            push_set.tags.append(TagStatement(tag, state))

    def _add_state(self, push_set: PushSet, state_id: StateId) -> bool:
        if state_id != push_set.checkpoint and self._db.graph.is_checkpoint(state_id):
            return False
        push_set.holds.enter_context(self._db.graph.holding(state_id))
        if self._db.graph.is_present(state_id):
            push_set.states[state_id] = None
        return state_id in push_set.states

    def _set_state(self, push_set: PushSet, state_id: StateId) -> None:
        if not self._add_state(push_set, state_id):
            raise Damaged(f"state {state_id[:12]} has been evicted; make it again, and then push it")
        push_set.state = state_id
