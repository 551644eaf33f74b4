"""Pushes and pulls that a caller asks for. If the caller is cancelled, they stop at their next report of progress."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from trajcache.errors import Damaged, NotFound
from trajcache.names import StateId
from trajcached.base.stop import Stop
from trajcached.base.waiting import Admission, in_thread
from trajcached.cache.database import Database
from trajcached.execution.engine import Engine
from trajcached.fleet.consulting import Consultation
from trajcached.fleet.member import Member
from trajcached.fleet.publishing import PushSet
from trajcached.fleet.upload import Upload
from trajcached.operations.recipes import Recipes
from trajcached.operations.resolved_recipes import ResolvedRecipe
from trajcached.operations.targets import Targets

# Resolves the recipe, whose base may first have to be fetched.
RecipeResolver = Callable[[], ResolvedRecipe]


class Transfer(Struct, frozen=True):
    state: StateId
    requests: int
    bytes: int


class Transfers:
    """`target` is the recipe's base where there is a recipe."""

    def __init__(
        self,
        db: Database,
        member: Member,
        targets: Targets,
        recipes: Recipes,
        engine: Engine,
        admission: Admission,
    ) -> None:
        self._db, self._member, self._targets = db, member, targets
        self._recipes, self._engine, self._admission = recipes, engine, admission

    async def push(
        self,
        target: str,
        recipe: RecipeResolver | None,
        on_listing: Callable[[StateId, list[bytes], list[str]], None],
        on_progress: Callable[[int], None],
        *,
        dry_run: bool,
        repair: bool,
    ) -> Transfer | None:
        """`on_listing` is given the state, the files that go from the /tmp or home folder of a workspace, and notes."""
        db, member, push_set = self._db, self._member, PushSet()

        def push(stop: Stop) -> Transfer | None:
            def progress(sent_bytes: int) -> None:
                stop.check()
                on_progress(sent_bytes)

            if recipe:
                member.publisher.add_recipe(push_set, self._recipes, recipe(), target)
            else:
                member.publisher.add_target(push_set, self._targets, target)
            assert push_set.state is not None
            on_listing(push_set.state, member.publisher.private_paths(push_set), push_set.notes)
            if dry_run:
                return None
            before = replace(member.bucket.traffic)
            member.publisher.send(push_set, Upload(db.store, member.remote, progress, repair))
            member.consultation().compare(list(push_set.steps), list(push_set.names))
            with db.ledger.change() as change:
                db.events.emit(change, "pushed", state=push_set.state)
            now = member.bucket.traffic
            return Transfer(
                push_set.state, now.requests - before.requests, now.sent_bytes - before.sent_bytes
            )

        with push_set.holds:
            if not recipe:
                state = await in_thread(lambda _: self._targets.resolve(target).state)
                push_set.holds.enter_context(db.graph.holding(state))
                await self._engine.make_present(state)
            return await in_thread(push)

    async def pull(
        self,
        target: str,
        recipe: RecipeResolver | None,
        on_progress: Callable[[int, int], None],
        *,
        lazy: bool,
    ) -> Transfer:
        db, member = self._db, self._member
        before = replace(member.bucket.traffic)
        self._admission.check()
        member.contents.forgive()

        def pull(stop: Stop) -> StateId:
            def progress(done: int, due: int) -> None:
                stop.check()
                on_progress(done, due)

            asking = member.consultation()
            state_id = self._find(target, recipe, asking)
            with db.graph.holding(state_id):
                if not asking.state(state_id):
                    raise NotFound(f"state {state_id[:12]} has been evicted, and the remote does not have it")
                if not lazy:
                    member.downloads.complete(db.graph.state(state_id), progress)
            db.ledger.flush()
            return state_id

        state, now = await in_thread(pull), member.bucket.traffic
        return Transfer(state, now.requests - before.requests, now.received_bytes - before.received_bytes)

    def _find(self, target: str, recipe: RecipeResolver | None, asking: Consultation) -> StateId:
        try:
            if target:
                asking.target(target)
            return self._find_recipe(recipe(), asking) if recipe else self._targets.resolve(target).state
        except NotFound as error:
            if asking.faults:
                raise Damaged(asking.faults[0]) from None
            if asking.ignored:
                hint = f"a statement by {min(asking.ignored)} was ignored, as `trajctl trust` does not list that key"
                raise NotFound(f"{error}; {hint}") from None
            raise

    def _find_recipe(self, plan: ResolvedRecipe, asking: Consultation) -> StateId:
        asking.name(plan.whole.name)
        state: StateId | None = plan.base
        for call in () if self._recipes.by_name(plan).derivation else plan.calls:
            if state:
                asking.step(key := call.key(state, plan.fingerprint))
                variant = self._db.index.judge(
                    key, call, drops_entropy_writes=True, must_succeed=True
                ).variant
                state = variant.state if variant else None
        state, reason = self._recipes.lookup(plan)
        if state is None:
            raise NotFound(f"the remote gives no hit for the recipe: {reason}")
        return state
