"""`Client`, and its calls that find or make a state by name. Its base classes have the others.

`aio` wraps it for asyncio and trio; `trajcache.connection` says how to add a service.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from msgspec.structs import replace

from trajcache.actions import Reuse
from trajcache.client import results
from trajcache.client.auditing import AuditCalls
from trajcache.client.branches import BranchCalls
from trajcache.client.forking import reuse_number
from trajcache.client.importing import OnProgress
from trajcache.client.mounts import MountCalls
from trajcache.client.options import (
    ActionOptions,
    OnOutput,
    Target,
    Word,
    named_path,
    set_command,
    set_options,
    target_text,
)
from trajcache.client.realizing import (
    OnStep,
    RecipeSource,
    follow_realize,
    load_recipe,
    recipe_message,
    recipe_or_target,
)
from trajcache.client.results import Lookup, Realized, trusted
from trajcache.client.services import OtherServices
from trajcache.connection import Connection, error_of
from trajcache.endpoint import Endpoint
from trajcache.errors import InvalidInput, NotFound
from trajcache.names import ProvenanceName, StateId
from trajcache.recipe import Recipe
from trajcache.v1 import trajcache_pb2 as pb

if TYPE_CHECKING:
    from trajcache.images import Builder
    from trajcache.tools import Toolbox

_BATCH = 20_000


class Client(BranchCalls, MountCalls, AuditCalls, OtherServices):
    """Talks to the daemon at `address`, or to the user's own on `store`, which starts on first use.

    With neither, the environment decides. Threads may share one client, and a pickled one connects afresh.
    """

    def __init__(
        self,
        address: str | None = None,
        store: str | os.PathLike[str] | None = None,
        token: str | None = None,
        *,
        tls_ca: str | os.PathLike[str] | None = None,
        tls_cert: str | os.PathLike[str] | None = None,
        tls_key: str | os.PathLike[str] | None = None,
    ) -> None:
        self.connection = Connection(Endpoint(address, store), token, tls_ca, tls_cert, tls_key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel the calls that are under way. The daemon, its branches and its mounts stay."""
        self.connection.close()

    def name(
        self, recipe: RecipeSource, *, base: Target | None = None, secrets: Mapping[str, str] | None = None
    ) -> ProvenanceName:
        """Runs no step, but imports the recipe's base if that is a path or an image."""
        return self._name(recipe, base, secrets, False).name

    def explain(
        self, recipe: RecipeSource, *, base: Target | None = None, secrets: Mapping[str, str] | None = None
    ) -> results.Explanation:
        """The name, and each canonicalization rule's work."""
        return self._name(recipe, base, secrets, True)

    def lookup(
        self, query: RecipeSource, *, base: Target | None = None, secrets: Mapping[str, str] | None = None
    ) -> Lookup:
        """Look up a name or a recipe. Text is a recipe's path if it ends in .json or starts with ., / or ~."""
        if isinstance(subject := recipe_or_target(query), str):
            return results.lookup_of(self._look_up(pb.LookupRequest(name=subject)))
        with self._sending(subject, base, secrets) as (_, message):
            return results.lookup_of(self._look_up(pb.LookupRequest(recipe=message)))

    def lookup_many(self, queries: Iterable[RecipeSource]) -> list[StateId | None]:
        """The state of each name or recipe, or None for a miss. Provenance names are the quick form."""
        if isinstance(queries, str):
            raise InvalidInput("lookup_many takes a list; use lookup for one name")
        pending = list(queries)
        states: list[StateId | None] = []
        for start in range(0, len(pending), _BATCH):
            states += self._lookup_batch(pending[start : start + _BATCH])
        return states

    def lookup_step(
        self,
        target: Target,
        argv: Sequence[Word] | None = None,
        *,
        tool: str | None = None,
        args: Mapping[str, Any] | None = None,
        runtime: str = "",
        reuse: Reuse | None = None,
        **options: Unpack[ActionOptions],
    ) -> Lookup:
        """Look one step up without running it. `runtime` labels a sandbox of your own; see `commit_step`."""
        request = pb.LookupRequest()
        step = request.step
        step.target, step.runtime, step.reuse = target_text(target), runtime, reuse_number(reuse)
        set_command(step.action, argv, tool, args)
        set_options(step.action, options)
        response = self._look_up(request)
        found = results.lookup_of(response)
        if found.result and response.output_truncated:
            stdout, stderr = self.output(found.result.execution_id)
            return replace(found, result=replace(found.result, stdout=stdout, stderr=stderr))
        return found

    def build(
        self,
        folder: Word,
        *,
        dockerfile: Word | None = None,
        tag: str | None = None,
        builder: "Builder | None" = None,
        force: bool = False,
        on_log: Callable[[bytes], object] | None = None,
    ) -> StateId:
        """Build a Dockerfile on this machine and store the image, unless the store has one of the same files."""
        from trajcache import images

        context = Path(os.fsdecode(named_path(folder)))
        path = context / "Dockerfile" if dockerfile is None else Path(os.fsdecode(dockerfile))
        state = images.built(
            self, images.Build(path, context, builder), "always" if force else "never", on_log
        )
        if tag:
            self.tag(tag, state)
        return state

    def realize(
        self,
        recipe: RecipeSource,
        *,
        base: Target | None = None,
        tag: str | None = None,
        secrets: Mapping[str, str] | None = None,
        on_step: OnStep | None = None,
        on_output: OnOutput | None = None,
        on_progress: OnProgress | None = None,
    ) -> Realized:
        """Get a recipe's state, running only what cannot be reused. Raises StepFailed at a step that fails.

        `base` stands in for the recipe's own. Secrets that are not given come from the environment.
        """
        with self._sending(recipe, base, secrets, on_progress) as (loaded, message):
            request = pb.RealizeRequest(recipe=message, tag=tag or "")
            with closing(self.connection.stream("Realize", request, pb.RealizeResponse)) as responses:
                return follow_realize(responses, loaded.source, on_step, on_output)

    def tag(self, tag: str, target: Target) -> StateId:
        """Name a target's present state, which is then never evicted."""
        if not (text := target_text(target)):
            raise InvalidInput("the target is empty")
        return StateId(
            self.connection.unary("Tag", pb.TagRequest(tag=tag, target=text), pb.TagResponse).state
        )

    def untag(self, tag: str) -> None:
        self.connection.unary("Tag", pb.TagRequest(tag=tag), pb.TagResponse)

    def tags(self) -> dict[str, StateId]:
        tags = self.connection.unary("ListTags", pb.ListTagsRequest(), pb.ListTagsResponse).tags
        return {tag: StateId(tags[tag]) for tag in sorted(tags)}

    def toolbox(self) -> "Toolbox":
        """The daemon's tools and their annotations. Those in quarantine are `distrusted`."""
        from trajcache.tools import Toolbox

        response = self.connection.unary("GetTools", pb.GetToolsRequest(), pb.GetToolsResponse)
        toolbox = Toolbox.from_json(response.annotations_json, "the daemon's annotations")
        return toolbox.distrusting(frozenset(response.quarantined))

    def shutdown(self) -> bool:
        """Stop the daemon and wait until it is gone. Returns False, and starts none, if none was running."""
        from trajcache.client.shutdown import shut_down

        return shut_down(self.connection)

    def _look_up(self, request: pb.LookupRequest) -> pb.LookupResponse:
        if responses := self.connection.exchange(pb.PipeRequest(lookup=request)):
            return responses[0].lookup
        return self.connection.unary("Lookup", request, pb.LookupResponse)

    @contextmanager
    def _sending(
        self,
        source: RecipeSource,
        base: Target | None,
        secrets: Mapping[str, str] | None,
        on_progress: OnProgress | None = None,
    ) -> Iterator[tuple[Recipe, pb.Recipe]]:
        recipe = load_recipe(source)
        message = recipe_message(self.connection, recipe, base, secrets, on_progress)
        try:
            yield recipe, message
        except InvalidInput:
            # The daemon does not know the file's name, so prefer our own account of the fault.
            recipe.check(self.toolbox())
            raise
        except NotFound as error:
            if base is None and repr(recipe.base) in str(error):
                hint = "a path starts with ./, and an image with docker://"
                raise NotFound(f"{recipe.source}: field 'base': {error}; {hint}") from None
            raise

    def _name(
        self, recipe: RecipeSource, base: Target | None, secrets: Mapping[str, str] | None, explain: bool
    ) -> results.Explanation:
        with self._sending(recipe, base, secrets) as (_, message):
            response = self.connection.unary(
                "Name", pb.NameRequest(recipe=message, explain=explain), pb.NameResponse
            )
        return results.Explanation(ProvenanceName(response.name), list(response.explanation))

    def _lookup_batch(self, queries: list[Any]) -> list[StateId | None]:
        quick = [isinstance(query, str) and len(query) == 66 and query[:2] == "p-" for query in queries]
        request = pb.BatchLookupRequest(
            names=[query for query, is_name in zip(queries, quick, strict=True) if is_name]
        )
        for query in (query for query, is_name in zip(queries, quick, strict=True) if not is_name):
            if isinstance(subject := recipe_or_target(query), str):
                request.lookups.add(name=subject)
            else:
                request.lookups.add(recipe=recipe_message(self.connection, subject, None, None))
        response = self.connection.unary("BatchLookup", request, pb.BatchLookupResponse)
        for found in response.lookups:
            if found.HasField("failure"):
                raise error_of(found.failure)
        named = iter(response.states[:])
        others = (found.state if found.hit else "" for found in response.lookups)
        states = [next(named if is_name else others) for is_name in quick]
        return [trusted(StateId, state) if state else None for state in states]
