"""The calls of `Client` that check on what the daemon reuses."""

from collections.abc import Iterable, Iterator, Mapping

from trajcache.client import results
from trajcache.client.options import (
    Target,
)
from trajcache.client.realizing import (
    RecipeSource,
    recipe_message,
    recipe_or_target,
)
from trajcache.connection import Connection
from trajcache.errors import InvalidInput
from trajcache.v1 import trajcache_pb2 as pb


class AuditCalls:
    connection: Connection

    def verify(
        self,
        subject: Target | RecipeSource | None = None,
        *,
        sample: int = 0,
        secrets: Mapping[str, str] | None = None,
    ) -> Iterator[results.Verdict]:
        """Run again the steps of a branch, a provenance name or a recipe; or `sample` of those being reused."""
        request = pb.VerifyRequest(sample=sample)
        chosen = None if subject is None else recipe_or_target(subject)
        if chosen == "":
            raise InvalidInput("the subject is empty")
        if isinstance(chosen, str):
            request.target = chosen
        elif chosen is not None:
            request.recipe.CopyFrom(recipe_message(self.connection, chosen, None, secrets))
        for found in self.connection.stream("Verify", request, pb.VerifyResponse):
            verdict = pb.Verdict.Name(found.verdict).removeprefix("VERDICT_").lower()
            yield results.Verdict(verdict, found.step, found.parent, list(found.report))

    def quarantine(self, *, lift: Iterable[str] = ()) -> list[results.QuarantinedTool]:
        """The tools that broke a claim, after lifting those named."""
        request = pb.QuarantineRequest(lift=[lift] if isinstance(lift, str) else lift)
        tools = self.connection.unary("Quarantine", request, pb.QuarantineResponse).tools
        return [results.QuarantinedTool(tool.tool, list(tool.report), tool.time_ns) for tool in tools]

    def events(self, *, after: int | None = None, follow: bool = False) -> Iterator[results.Event]:
        """Events in order, from the oldest kept or after a sequence number. `follow` waits for new ones."""
        request = pb.WatchRequest(after=after, follow=follow)
        missed = 0
        for response in self.connection.stream("Watch", request, pb.WatchResponse):
            missed += response.missed
            for event in response.events:
                details = dict(sorted(event.details.items()))
                yield results.Event(event.sequence, event.time_ns, event.kind, details, missed)
                missed = 0
