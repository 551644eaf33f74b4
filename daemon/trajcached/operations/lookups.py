"""Whether a name or a step is a hit, here or on the remote. Nothing is run, and every method blocks."""

from functools import partial

from trajcache.errors import NotFound
from trajcache.history import Execution
from trajcache.names import ProvenanceName
from trajcached.cache.calls import Call
from trajcached.cache.database import Database
from trajcached.cache.derivations import REUSABLE
from trajcached.cache.remote import Remote
from trajcached.execution.engine import Engine
from trajcached.operations.rollouts import Rollouts
from trajcached.operations.targets import Target, Targets


class Lookups:
    def __init__(
        self, db: Database, targets: Targets, engine: Engine, rollouts: Rollouts, remote: Remote
    ) -> None:
        self._index, self._derivations = db.index, db.derivations
        self._targets, self._engine, self._rollouts, self._remote = targets, engine, rollouts, remote

    def name(self, text: str) -> tuple[str | None, str]:
        """The state of a provenance name or any other target, and why it is or is not a hit."""
        try:
            if not (len(text) == 66 and text.startswith("p-")):
                return self._targets.resolve(text).state, "the state is in the store"
        except NotFound as error:
            return None, str(error)
        if known := self._derivations.states_of([text])[0]:
            return known, REUSABLE
        name = ProvenanceName(text)
        answer = self._remote.judge_name(name, partial(self._derivations.find, name))
        return answer.derivation.state if answer.derivation else None, answer.reason

    def step(self, target: Target, call: Call) -> tuple[Execution | None, str]:
        key = self._engine.key(target.state, call)
        judgement = self._rollouts.judge(target, call, key)
        if judgement.variant is None:
            call = self._engine.with_plainness(target.state, call)
            judgement = self._remote.judge_step(key, partial(self._rollouts.judge, target, call, key))
        if judgement.cause == "new":
            fingerprint = self._engine.fingerprint(target.state)
            return None, self._index.with_near_match(judgement.reason, call, target.state, fingerprint)
        if judgement.variant is None:
            return None, judgement.reason
        execution = self._index.executions.get(judgement.variant.execution_id.encode())
        if execution is None:
            return None, "the recorded result has just been evicted"
        self._engine.offer_for_audit(target.state, call, judgement)
        return execution, judgement.reason
