"""SpaceService."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import grpc
from msgspec.structs import asdict

from trajcache.errors import NotFound
from trajcache.names import BranchId, StateId
from trajcache.v1 import space_pb2 as pb
from trajcache.v1 import space_pb2_grpc
from trajcache.wire import PIECE_BYTES
from trajcached.node import Node
from trajcached.rpc.bridge import Bridge, Emit
from trajcached.rpc.failures import exposed
from trajcached.rpc.messages import CallGroup
from trajcached.space import inspection
from trajcached.space.collector import Order, compact
from trajcached.space.fsck import Fsck, Problem
from trajcached.space.marks import Marks
from trajcached.space.pace import Pace
from trajcached.space.plan import Plan
from trajcached.space.removal import Doomed, remove
from trajcached.space.retention import Retention
from trajcached.space.survey import Survey
from trajcached.space.usage import measure
from trajcached.space.warden import Warden
from trajcached.waiting import in_thread
from trajfs import reach

T = TypeVar("T")
Context = grpc.ServicerContext


def register(node: Node, bridge: Bridge, server: grpc.Server) -> str:
    """Returns the service's full name, for health checks and reflection."""
    calls = SpaceCalls(node, bridge, Warden.of(node))
    space_pb2_grpc.add_SpaceServiceServicer_to_server(exposed(calls), server)
    return str(pb.DESCRIPTOR.services_by_name["SpaceService"].full_name)


class SpaceCalls(CallGroup):
    def __init__(self, node: Node, bridge: Bridge, warden: Warden) -> None:
        super().__init__(node, bridge)
        self._warden = warden

    def Usage(self, request: pb.UsageRequest, context: Context) -> pb.UsageResponse:
        def protected(pace: Pace) -> int:
            return Plan(self.node, self._warden.notes, self._survey(pace), pace).protected_bytes

        estimate = self._alone(context, protected) if request.survey else None
        usage = measure(self.node)
        sizes = (
            "objects",
            "ledger",
            "anchors",
            "caches",
            "used",
            "on_disk",
            "budget",
            "limit",
            "filesystem_free",
        )
        return pb.UsageResponse(
            **{name: getattr(usage, name) for name in sizes},
            protected_bytes=None if estimate is None else min(estimate, usage.objects),
            refusal=self._warden.refusal,
        )

    def Holders(self, request: pb.HoldersRequest, context: Context) -> pb.HoldersResponse:
        node, state = self.node, self.node.targets.resolve(request.target).state

        def look(pace: Pace) -> pb.HoldersResponse:
            record, marks = node.graph.record(state), Marks(node.store, pace)
            size = (
                marks.outline(record.state) if record.evicted else marks.whole(reach.of_state(record.state))
            )
            holders = [
                each.encode(errors="replace").decode()
                for each in self._survey(pace, state).holders[state.raw]
            ]
            return pb.HoldersResponse(state=state, holders=holders, evicted=record.evicted, size=size)

        return self._alone(context, look)

    def Collect(self, request: pb.CollectRequest, context: Context) -> pb.CollectResponse:
        down_to = request.down_to if request.HasField("down_to") else None
        order = Order(down_to, evict_rebuildable=request.evict_rebuildable)
        report = self._alone(context, lambda pace: self._warden.collect(order, pace))
        return pb.CollectResponse(
            used_before=report.before.used, used_after=report.after.used, **report.counts
        )

    def Pin(self, request: pb.PinRequest, context: Context) -> pb.PinResponse:
        node, graph = self.node, self.node.graph
        state = self._pinned(request.target) if request.unpin else node.targets.resolve(request.target).state
        with graph.holding(state):
            if not request.unpin:
                self.caller(context).wait(lambda: node.engine.make_present(state))
            with node.ledger.change() as change:
                if request.unpin:
                    change.delete(graph.pins, state.raw)
                else:
                    change.put(graph.pins, state.raw, state)
                node.events.emit(change, "unpinned" if request.unpin else "pinned", state=state)
        node.ledger.flush()
        return pb.PinResponse(state=state)

    def ListPins(self, request: pb.ListPinsRequest, context: Context) -> pb.ListPinsResponse:
        return pb.ListPinsResponse(states=[state for _, state in self.node.graph.pins.scan()])

    def Remove(self, request: pb.RemoveRequest, context: Context) -> pb.RemoveResponse:
        node = self.node
        doomed = [Doomed.of(node, text) for text in request.targets]

        async def work() -> list[list[str]]:
            await node.rollouts.release([each.id for each in doomed if isinstance(each.id, BranchId)])
            return await self._warden.alone(lambda pace: remove(node, self._warden, doomed, pace))

        outcomes = zip(doomed, self.caller(context).wait(work), strict=True)
        return pb.RemoveResponse(
            removals=[pb.Removal(id=each.id, holders=holders) for each, holders in outcomes]
        )

    def Compact(self, request: pb.CompactRequest, context: Context) -> pb.CompactResponse:
        before = measure(self.node).on_disk
        self._alone(context, lambda pace: compact(self.node, pace))
        return pb.CompactResponse(before=before, after=measure(self.node).on_disk)

    def Fsck(self, request: pb.FsckRequest, context: Context) -> Iterator[pb.FsckResponse]:
        async def work(emit: Emit) -> None:
            def report(problem: Problem | None) -> None:
                problems = [pb.Problem(**asdict(problem))] if problem else []
                emit(
                    pb.FsckResponse(
                        objects=fsck.objects, size=fsck.size, states=fsck.states, problems=problems
                    )
                )

            fsck = Fsck(self.node, self._warden.notes, report, repair=request.repair)
            await in_thread(lambda stop: fsck.rehash(Pace(stop)))
            await self._warden.alone(fsck.check)
            report(None)

        yield from self.caller(context).follow(work)

    def Inspect(self, request: pb.InspectRequest, context: Context) -> Iterator[pb.InspectResponse]:
        show = inspection.stored_bytes if request.raw else inspection.as_json
        data = show(self.node, request.kind, request.key)
        for at in range(0, len(data), PIECE_BYTES):
            yield pb.InspectResponse(data=data[at : at + PIECE_BYTES])

    def _alone(self, context: Context, work: Callable[[Pace], T]) -> T:
        return self.caller(context).wait(lambda: self._warden.alone(work))

    def _survey(self, pace: Pace, *asked: StateId) -> Survey:
        notes = self._warden.notes
        return Survey(self.node, notes, Retention(self.node, notes, pace), pace, asked)

    def _pinned(self, text: str) -> StateId:
        # A pin outlives a state that a repair has deleted, and then only its full id finds it.
        state = StateId(text) if StateId.spelling.fullmatch(text) else self.node.targets.resolve(text).state
        if state.raw not in self.node.graph.pins:
            raise NotFound(f"state {state[:12]} is not pinned")
        return state
