"""FleetService."""

import tempfile
from collections.abc import Awaitable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import grpc
from msgspec.structs import asdict

from trajcache.errors import LimitExceeded, Refused
from trajcache.v1 import fleet_pb2 as pb
from trajcached.rpc.bridge import Emit
from trajcached.rpc.messages import CallGroup, to_the_last
from trajfs import blobs
from trajfs.importing import ImportLimits

if TYPE_CHECKING:
    from trajcached.fleet.transfers import RecipeResolver, Transfer, Transfers

_MOST_LISTED_PATHS = 1000


class FleetCalls(CallGroup):
    def Push(self, request: pb.PushRequest, context: grpc.ServicerContext) -> Iterator[pb.PushResponse]:
        transfers = self._transfers()

        def push(emit: Emit) -> Awaitable["Transfer | None"]:
            return transfers.push(
                *self._subject(request),
                lambda *listing: emit(_listing_response(*listing)),
                lambda sent: emit(pb.PushResponse(sent_bytes=sent)),
                dry_run=request.dry_run,
                repair=request.repair,
            )

        yield from (job := self.caller(context).follow(push))
        if job.result:
            yield pb.PushResponse(done=pb.Transfer(**asdict(job.result)))

    def Pull(self, request: pb.PullRequest, context: grpc.ServicerContext) -> Iterator[pb.PullResponse]:
        transfers = self._transfers()

        def pull(emit: Emit) -> Awaitable["Transfer"]:
            return transfers.pull(
                *self._subject(request),
                lambda done, due: emit(pb.PullResponse(received_bytes=done, due_bytes=due)),
                lazy=request.lazy,
            )

        yield from (job := self.caller(context).follow(pull))
        yield pb.PullResponse(done=pb.Transfer(**asdict(job.result)))

    def GetKey(self, request: pb.GetKeyRequest, context: grpc.ServicerContext) -> pb.GetKeyResponse:
        return pb.GetKeyResponse(key=self.parts.keys.public)

    def Trust(self, request: pb.TrustRequest, context: grpc.ServicerContext) -> pb.TrustResponse:
        self.parts.keys.change(request.add[:], request.remove[:])
        return pb.TrustResponse(keys=self.parts.keys.trusted())

    def AttachMemory(
        self, requests: Iterator[pb.AttachMemoryRequest], context: grpc.ServicerContext
    ) -> pb.AttachMemoryResponse:
        self.refuse_if_stopping()
        parts, first = self.parts, next(requests, None) or pb.AttachMemoryRequest()
        restore_class = parts.memory_images.host(first.restore_class)
        parent, most = parts.targets.resolve(first.target).state, ImportLimits().data_bytes
        parts.admission.check()
        with parts.graph.holding(parent), tempfile.TemporaryFile(dir=parts.scratch) as spool:
            for request in to_the_last(first, requests):
                spool.write(request.data)
                if spool.tell() > most:
                    raise LimitExceeded(f"a memory image holds at most {most >> 30} GiB")
            state = self.caller(context).wait(
                lambda: parts.memory_images.attach(parent, spool, restore_class)
            )
        return pb.AttachMemoryResponse(state=state)

    def ReadMemory(
        self, request: pb.ReadMemoryRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.ReadMemoryResponse]:
        parts = self.parts
        state_id = parts.targets.resolve(request.target).state
        with parts.graph.holding(state_id):
            image = parts.memory_images.of(state_id)
            found = parts.memory_images.obstacles(state_id, request.host)
            if image.checkpoint and not request.describe_only:
                raise Refused(
                    f"{state_id[:12]} is a checkpoint, which only a daemon restores; make a branch of it"
                )
            if found and not request.describe_only:
                raise Refused(f"this host cannot restore the memory of {state_id[:12]}: {'; '.join(found)}")
            restore_class = dict(image.restore_class)
            yield pb.ReadMemoryResponse(size=image.blob.size, restore_class=restore_class, obstacles=found)
            for data in () if request.describe_only else blobs.stream(parts.store, image.blob):
                yield pb.ReadMemoryResponse(data=data)

    def _transfers(self) -> "Transfers":
        self.refuse_if_stopping()
        if self.parts.transfers is None:
            raise Refused(
                "the daemon has no remote; set TRAJCACHE_REMOTE, or `remote` in its settings, and restart it"
            )
        return self.parts.transfers

    def _subject(self, request: pb.PushRequest | pb.PullRequest) -> tuple[str, "RecipeResolver | None"]:
        if request.HasField("recipe"):
            return request.recipe.base, partial(self.resolved_recipe, request.recipe)
        return request.target, None


def _listing_response(state: str, paths: list[bytes], notes: list[str]) -> pb.PushResponse:
    shown = paths[:_MOST_LISTED_PATHS]
    listing = pb.PushListing(state=state, private_count=len(paths), private_paths=shown, notes=notes)
    return pb.PushResponse(listing=listing)
