"""`client.fleet`: push and pull through the daemon's remote, choose whom to trust, and keep memory images."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping

from msgspec import Struct

from trajcache.client.host_files import chunks, replacing
from trajcache.client.options import Target, Word, target_text
from trajcache.client.realizing import RecipeSource, recipe_message, recipe_or_target
from trajcache.client.results import OfState
from trajcache.connection import Connection
from trajcache.names import StateId
from trajcache.v1 import fleet_pb2 as pb

# Called with the bytes that have moved, and with how many are due if that is known.
OnTransfer = Callable[[int, int | None], object]


class Listing(Struct, frozen=True):
    """What a push would send. `private_paths` is the first of the `private_count` files in /tmp and $HOME."""

    state: StateId
    private_paths: tuple[bytes, ...]
    private_count: int
    notes: tuple[str, ...]


class Transfer(OfState, frozen=True):
    """`requests` and `bytes` count all of the daemon's traffic with the remote meanwhile."""

    requests: int
    bytes: int


class MemoryInfo(Struct, frozen=True):
    """`obstacles` says why the host cannot restore the image, and is empty if it can."""

    size: int
    restore_class: dict[str, str]
    obstacles: tuple[str, ...]


class Fleet:
    """Text is a recipe's path if it ends in .json or starts with ., / or ~, and otherwise a target."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def listing(self, subject: Target | RecipeSource, *, base: Target | None = None) -> Listing:
        """What `push` would send. Nothing leaves the machine."""
        request = pb.PushRequest(dry_run=True)
        self._set_subject(request, subject, base)
        return _listing(self._connection.unary("FleetService/Push", request, pb.PushResponse).listing)

    def push(
        self,
        subject: Target | RecipeSource,
        *,
        base: Target | None = None,
        repair: bool = False,
        on_listing: Callable[[Listing], object] | None = None,
        on_progress: OnTransfer | None = None,
    ) -> Transfer:
        """Send what the remote lacks. With `repair`, send everything."""
        request = pb.PushRequest(repair=repair)
        self._set_subject(request, subject, base)
        for response in self._connection.stream("FleetService/Push", request, pb.PushResponse):
            if on_listing and response.HasField("listing"):
                on_listing(_listing(response.listing))
            if on_progress and response.sent_bytes:
                on_progress(response.sent_bytes, None)
        return _transfer(response.done)

    def pull(
        self,
        subject: Target | RecipeSource,
        *,
        base: Target | None = None,
        lazy: bool = False,
        on_progress: OnTransfer | None = None,
    ) -> Transfer:
        """Fetch what this store lacks. With `lazy`, the files' bytes wait until they are read."""
        request = pb.PullRequest(lazy=lazy)
        self._set_subject(request, subject, base)
        for response in self._connection.stream("FleetService/Pull", request, pb.PullResponse):
            if on_progress and response.due_bytes:
                on_progress(response.received_bytes, response.due_bytes)
        return _transfer(response.done)

    def key(self) -> str:
        """This store's public key."""
        return self._connection.unary("FleetService/GetKey", pb.GetKeyRequest(), pb.GetKeyResponse).key

    def trust(self, *keys: str) -> list[str]:
        """Accept these stores' results. Returns all the trusted keys."""
        return self._trust(keys, ())

    def distrust(self, *keys: str) -> list[str]:
        """Withdraw all that these stores vouched for. Returns the keys that are left."""
        return self._trust((), keys)

    def trusted(self) -> list[str]:
        return self._trust((), ())

    def attach_memory(
        self, target: Target, image: Word, restore_class: Mapping[str, str] | None = None
    ) -> StateId:
        """A state with the target's files and the memory image in this file.

        The restore class is the daemon's architecture, CPU features, kernel and page size, and what is given.
        """
        first = pb.AttachMemoryRequest(target=target_text(target), restore_class=restore_class)

        def requests() -> Iterator[pb.AttachMemoryRequest]:
            yield first
            yield from (pb.AttachMemoryRequest(data=data) for data in chunks(os.fsencode(image)))
            yield pb.AttachMemoryRequest(last=True)

        (response,) = self._connection.upload(
            "FleetService/AttachMemory", requests(), pb.AttachMemoryResponse
        )
        return StateId(response.state)

    def memory(self, target: Target, host: Mapping[str, str] | None = None) -> MemoryInfo:
        """Describe a state's memory image, and check it against the daemon's machine and `host`."""
        request = pb.ReadMemoryRequest(target=target_text(target), host=host, describe_only=True)
        return _memory_info(self._connection.unary("FleetService/ReadMemory", request, pb.ReadMemoryResponse))

    def restore_memory(
        self, target: Target, destination: Word, host: Mapping[str, str] | None = None
    ) -> MemoryInfo:
        """Write the memory image to a file. Raises Refused if the host cannot restore it."""
        request = pb.ReadMemoryRequest(target=target_text(target), host=host)
        responses = self._connection.stream("FleetService/ReadMemory", request, pb.ReadMemoryResponse)
        info = _memory_info(next(responses))
        with replacing(destination) as file:
            file.writelines(response.data for response in responses)
        return info

    def _trust(self, add: Iterable[str], remove: Iterable[str]) -> list[str]:
        request = pb.TrustRequest(add=add, remove=remove)
        return list(self._connection.unary("FleetService/Trust", request, pb.TrustResponse).keys)

    def _set_subject(
        self, request: pb.PushRequest | pb.PullRequest, subject: Target | RecipeSource, base: Target | None
    ) -> None:
        if isinstance(chosen := recipe_or_target(subject), str):
            request.target = chosen
        else:
            request.recipe.CopyFrom(recipe_message(self._connection, chosen, base, None))


def _listing(message: pb.PushListing) -> Listing:
    return Listing(
        StateId(message.state), tuple(message.private_paths), message.private_count, tuple(message.notes)
    )


def _transfer(message: pb.Transfer) -> Transfer:
    return Transfer(StateId(message.state), message.requests, message.bytes)


def _memory_info(message: pb.ReadMemoryResponse) -> MemoryInfo:
    return MemoryInfo(message.size, dict(sorted(message.restore_class.items())), tuple(message.obstacles))
