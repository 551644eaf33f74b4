"""Keeping an eye on the cache: tools, verification, quarantine, events and shutdown."""

import os
import threading
from collections.abc import Iterator

import grpc
from msgspec.structs import asdict

from trajcache.errors import InvalidInput
from trajcache.v1 import trajcache_pb2 as pb
from trajcached.operations.audit import Check
from trajcached.rpc.bridge import Emit
from trajcached.rpc.messages import CallGroup

_VERDICTS = {"agreed": pb.VERDICT_AGREED, "diverged": pb.VERDICT_DIVERGED, "skipped": pb.VERDICT_SKIPPED}
_DEFAULT_SAMPLE = 20
_EVENTS_PER_RESPONSE = 500


class OversightCalls(CallGroup):
    def GetTools(self, request: pb.GetToolsRequest, context: grpc.ServicerContext) -> pb.GetToolsResponse:
        toolbox = self.parts.tool_file.current()
        return pb.GetToolsResponse(annotations_json=toolbox.to_json(), quarantined=sorted(toolbox.distrusted))

    def Verify(self, request: pb.VerifyRequest, context: grpc.ServicerContext) -> Iterator[pb.VerifyResponse]:
        auditor = self.parts.auditor
        plan = self.resolved_recipe(request.recipe) if request.HasField("recipe") else None
        if plan:
            keys = self.parts.recipes.step_keys(plan)
        elif request.target:
            keys = auditor.keys_of(request.target)
        else:
            keys = auditor.sample_keys(request.sample or _DEFAULT_SAMPLE)

        async def check_all(emit: Emit) -> None:
            for key in dict.fromkeys(keys):
                if check := await auditor.check_key(key):
                    emit(_verify_response(check))
            if plan:
                emit(_verify_response(await auditor.check_spelling(plan)))

        yield from self.caller(context).follow(check_all)

    def Quarantine(
        self, request: pb.QuarantineRequest, context: grpc.ServicerContext
    ) -> pb.QuarantineResponse:
        quarantine = self.parts.quarantine
        quarantine.lift(set(request.lift))
        return pb.QuarantineResponse(
            tools=[pb.QuarantinedTool(**asdict(each)) for each in quarantine.offences()]
        )

    def Watch(self, request: pb.WatchRequest, context: grpc.ServicerContext) -> Iterator[pb.WatchResponse]:
        log, cursor, end = self.parts.events, request.after, self.parts.ledger.sequence
        if cursor > end:
            raise InvalidInput(
                f"the cursor {cursor} is past the newest event, {end}; is it from another store?"
            )
        counts_missed, waker = request.HasField("after"), threading.Event()
        context.add_callback(waker.set)
        while context.is_active() and (request.follow or cursor < end):
            missed, events = log.read(cursor, _EVENTS_PER_RESPONSE)
            if events:
                yield pb.WatchResponse(
                    missed=missed if counts_missed else 0,
                    events=[pb.Event(**asdict(each)) for each in events],
                )
                cursor, counts_missed = events[-1].sequence, True
            else:
                waker.clear()
                log.wake_after(cursor, waker)
                if context.is_active():
                    waker.wait()

    def Shutdown(self, request: pb.ShutdownRequest, context: grpc.ServicerContext) -> pb.ShutdownResponse:
        self.bridge.token.run_sync_soon(self.parts.stopping.set)
        return pb.ShutdownResponse(pid=os.getpid())


def _verify_response(check: Check) -> pb.VerifyResponse:
    return pb.VerifyResponse(
        verdict=_VERDICTS[check.verdict], step=check.step, parent=check.parent, report=check.report
    )
