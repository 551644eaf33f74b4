"""`client.space`: measure, free and check the store."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from google.protobuf.message import Message
from msgspec import Struct

from trajcache.client.options import Target, target_text
from trajcache.client.results import copied
from trajcache.connection import Connection
from trajcache.errors import InvalidInput
from trajcache.names import StateId
from trajcache.v1 import space_pb2 as pb

M = TypeVar("M", bound=Message)


class Usage(Struct, frozen=True):
    """Bytes. `used` is the sum of the first four. `refusal` says why new work is refused, if it is."""

    objects: int
    ledger: int
    anchors: int
    caches: int
    used: int
    on_disk: int
    budget: int
    limit: int
    filesystem_free: int
    protected_bytes: int | None
    refusal: str


class Holders(Struct, frozen=True):
    """`size` counts objects that other states share. With no `holders`, the state may be evicted."""

    state: StateId
    holders: tuple[str, ...]
    evicted: bool
    size: int


class Collected(Struct, frozen=True):
    """An evicted state is rebuilt on demand. A deleted one has become a miss."""

    used_before: int
    used_after: int
    evicted_states: int
    deleted_states: int
    deleted_branches: int
    deleted_objects: int


class Removal(Struct, frozen=True):
    """With no `holders`, the state or branch is gone."""

    id: str
    holders: tuple[str, ...]


class Compacted(Struct, frozen=True):
    before: int
    after: int


class Problem(Struct, frozen=True):
    """`kind` is object, state, output or record. Nothing is served from what has been `repaired`."""

    kind: str
    id: str
    cause: str
    repaired: bool


class Checked(Struct, frozen=True):
    objects: int
    size: int
    states: int
    problems: tuple[Problem, ...]

    @property
    def is_clean(self) -> bool:
        return all(problem.repaired for problem in self.problems)


class Space:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def usage(self, *, survey: bool = False) -> Usage:
        """With `survey`, also how much is protected, which takes a walk through the store."""
        response = self._call("Usage", pb.UsageRequest(survey=survey), pb.UsageResponse)
        return copied(Usage, response, protected_bytes=response.protected_bytes if survey else None)

    def holders(self, target: Target) -> Holders:
        response = self._call("Holders", pb.HoldersRequest(target=target_text(target)), pb.HoldersResponse)
        return copied(Holders, response, state=StateId(response.state), holders=tuple(response.holders))

    def gc(self, down_to: int | None = None, *, rebuildable: bool = False) -> Collected:
        """Delete garbage, and evict down to this many bytes or to the limit.

        With `rebuildable`, also evict every unprotected state that can be rebuilt.
        """
        if down_to is not None and not 0 <= down_to < 2**63:
            raise InvalidInput(f"{down_to} is not a size that a store can have")
        request = pb.CollectRequest(down_to=down_to, evict_rebuildable=rebuildable)
        return copied(Collected, self._call("Collect", request, pb.CollectResponse))

    def pin(self, target: Target) -> StateId:
        """Keep the target's present state from eviction. An evicted one is rebuilt first."""
        return StateId(self._call("Pin", pb.PinRequest(target=target_text(target)), pb.PinResponse).state)

    def unpin(self, target: Target) -> StateId:
        request = pb.PinRequest(target=target_text(target), unpin=True)
        return StateId(self._call("Pin", request, pb.PinResponse).state)

    def pins(self) -> list[StateId]:
        return list(map(StateId, self._call("ListPins", pb.ListPinsRequest(), pb.ListPinsResponse).states))

    def remove(self, *targets: Target) -> list[Removal]:
        """Delete branches, states, and tags with their states. What is still held goes when it no longer is."""
        response = self._call(
            "Remove", pb.RemoveRequest(targets=map(target_text, targets)), pb.RemoveResponse
        )
        return [Removal(each.id, tuple(each.holders)) for each in response.removals]

    def compact(self) -> Compacted:
        """Return the store's free pages to the filesystem."""
        return copied(Compacted, self._call("Compact", pb.CompactRequest(), pb.CompactResponse))

    def fsck(
        self, *, repair: bool = False, on_progress: Callable[[int, int], object] | None = None
    ) -> Checked:
        """Rehash and check everything. `on_progress` gets the objects and bytes so far."""
        problems: list[Problem] = []
        response = pb.FsckResponse()
        for response in self._connection.stream(
            "SpaceService/Fsck", pb.FsckRequest(repair=repair), pb.FsckResponse
        ):
            problems += (copied(Problem, each) for each in response.problems)
            if on_progress:
                on_progress(response.objects, response.size)
        return copied(Checked, response, problems=tuple(problems))

    def inspect(self, kind: str, key: Target) -> Any:
        """An object or record, decoded. docs/store-format.md lists the kinds."""
        return json.loads(self._inspect(pb.InspectRequest(kind=kind, key=target_text(key))))

    def read_object(self, kind: str, digest: str) -> bytes:
        """An object's bytes as they are stored, unchecked."""
        return self._inspect(pb.InspectRequest(kind=kind, key=target_text(digest), raw=True))

    def _inspect(self, request: pb.InspectRequest) -> bytes:
        pieces = self._connection.stream("SpaceService/Inspect", request, pb.InspectResponse)
        return b"".join(piece.data for piece in pieces)

    def _call(self, method: str, request: Message, reply: type[M]) -> M:
        return self._connection.unary(f"SpaceService/{method}", request, reply)
