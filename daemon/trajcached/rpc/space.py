"""SpaceService."""

from collections.abc import Iterator

import grpc
from msgspec.structs import asdict

from trajcache.names import StateId
from trajcache.v1 import space_pb2 as pb
from trajcache.wire import PIECE_BYTES
from trajcached.rpc.messages import CallGroup
from trajcached.space import inspection
from trajcached.space.collector import Order
from trajcached.space.fsck import Fsck, Problem
from trajcached.space.removal import RemovalTarget

Context = grpc.ServicerContext

_SIZES = "objects ledger anchors caches used on_disk budget limit filesystem_free"


class SpaceCalls(CallGroup):
    def Usage(self, request: pb.UsageRequest, context: Context) -> pb.UsageResponse:
        maintenance = self.parts.maintenance
        self.caller(context).wait(maintenance.finish_removals)
        estimate = self.caller(context).wait(maintenance.protected_bytes) if request.survey else None
        usage = maintenance.usage()
        return pb.UsageResponse(
            **{name: getattr(usage, name) for name in _SIZES.split()},
            protected_bytes=None if estimate is None else min(estimate, usage.objects),
            refusal=self.parts.admission.refusal,
        )

    def Holders(self, request: pb.HoldersRequest, context: Context) -> pb.HoldersResponse:
        state = self.parts.targets.resolve(request.target).state
        usage = self.caller(context).wait(lambda: self.parts.maintenance.usage_of(state))
        holders = [each.encode(errors="replace").decode() for each in usage.holders]
        return pb.HoldersResponse(state=state, holders=holders, evicted=usage.evicted, size=usage.size)

    def Collect(self, request: pb.CollectRequest, context: Context) -> pb.CollectResponse:
        down_to = request.down_to if request.HasField("down_to") else None
        order = Order(down_to, evict_rebuildable=request.evict_rebuildable)
        report = self.caller(context).wait(lambda: self.parts.maintenance.collect(order))
        return pb.CollectResponse(
            used_before=report.before.used, used_after=report.after.used, **report.counts
        )

    def Pin(self, request: pb.PinRequest, context: Context) -> pb.PinResponse:
        # A pin outlives a state that a repair has deleted, and then only its full id finds it.
        is_whole_id = request.unpin and StateId.spelling.fullmatch(request.target)
        state = StateId(request.target) if is_whole_id else self.parts.targets.resolve(request.target).state
        if request.unpin:
            self.parts.labels.unpin(state)
        else:
            self.caller(context).wait(lambda: self.parts.labels.pin(state))
        return pb.PinResponse(state=state)

    def ListPins(self, request: pb.ListPinsRequest, context: Context) -> pb.ListPinsResponse:
        return pb.ListPinsResponse(states=[state for _, state in self.parts.graph.pins.scan()])

    def Remove(self, request: pb.RemoveRequest, context: Context) -> pb.RemoveResponse:
        targets = [RemovalTarget.of(self.parts.targets, text) for text in request.targets]
        holders = self.caller(context).wait(lambda: self.parts.maintenance.remove(targets))
        return pb.RemoveResponse(
            removals=[
                pb.Removal(id=each.id, holders=left) for each, left in zip(targets, holders, strict=True)
            ]
        )

    def Compact(self, request: pb.CompactRequest, context: Context) -> pb.CompactResponse:
        maintenance = self.parts.maintenance
        before = maintenance.usage().on_disk
        self.caller(context).wait(maintenance.compact)
        return pb.CompactResponse(before=before, after=maintenance.usage().on_disk)

    def Fsck(self, request: pb.FsckRequest, context: Context) -> Iterator[pb.FsckResponse]:
        yield from self.caller(context).follow(
            lambda emit: self.parts.maintenance.fsck(
                lambda fsck, problem: emit(_fsck_response(fsck, problem)), repair=request.repair
            )
        )

    def Inspect(self, request: pb.InspectRequest, context: Context) -> Iterator[pb.InspectResponse]:
        if request.raw:
            data = inspection.stored_bytes(self.parts, request.kind, request.key)
        else:
            data = inspection.as_json(self.parts, self.parts.targets, request.kind, request.key)
        for at in range(0, len(data), PIECE_BYTES):
            yield pb.InspectResponse(data=data[at : at + PIECE_BYTES])


def _fsck_response(fsck: Fsck, problem: Problem | None) -> pb.FsckResponse:
    problems = [pb.Problem(**asdict(problem))] if problem else []
    return pb.FsckResponse(objects=fsck.objects, size=fsck.size, states=fsck.states, problems=problems)
