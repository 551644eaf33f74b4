"""RecordService."""

from collections.abc import Iterator

import grpc

from trajcache.errors import InvalidInput, LimitExceeded
from trajcache.record_wire import body_of, record_message
from trajcache.records import VerifierResult
from trajcache.v1 import records_pb2 as pb
from trajcached.records.book import Place
from trajcached.rpc.messages import CallGroup, in_batches

MOST_RECORD_BYTES = 16 << 20


class RecordCalls(CallGroup):
    def AddRecord(self, request: pb.AddRecordRequest, context: grpc.ServicerContext) -> pb.AddRecordResponse:
        self.refuse_if_stopping()
        if request.record.ByteSize() > MOST_RECORD_BYTES:
            raise LimitExceeded(f"a record holds at most {MOST_RECORD_BYTES >> 20} MiB; cite larger values")
        if request.record.verifier_result.HasField("run"):
            raise InvalidInput("only the daemon can give a verifier a receipt; let it run the verifier")
        record = self.parts.records.add(
            self._place(request.target), body_of(request.record), request.record.supersedes
        )
        return pb.AddRecordResponse(record=record_message(record))

    def RunVerifier(
        self, request: pb.RunVerifierRequest, context: grpc.ServicerContext
    ) -> pb.RunVerifierResponse:
        self.refuse_if_stopping()
        place = self._place(request.target)
        named = {name: getattr(request, name) for name in ("verifier", "version", "checked_property")}
        if blank := [name for name, text in named.items() if not text.strip()]:
            raise InvalidInput(f"a verifier's result needs its {blank[0]}")
        result = VerifierResult(**named, status="indeterminate")
        call, verifiers = self.call_of(request.action, "never"), self.parts.verifiers
        record = self.caller(context).wait(lambda: verifiers.run(place, call, result, request.supersedes))
        return pb.RunVerifierResponse(record=record_message(record))

    def ListRecords(
        self, request: pb.ListRecordsRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.ListRecordsResponse]:
        records = self.parts.records.of(self.parts.targets.branch(request.branch).record.id)
        known = [field.name for field in pb.Record.DESCRIPTOR.oneofs_by_name["body"].fields]
        if unknown := [kind for kind in request.kinds if kind not in known]:
            raise InvalidInput(f"{unknown[0][:40]!r} is not a kind of record; choose from {', '.join(known)}")
        wanted = (record for record in records if record.kind in (request.kinds or known))
        for batch in in_batches(map(record_message, wanted)):
            yield pb.ListRecordsResponse(records=batch)

    def _place(self, target: str) -> Place:
        branch, step = self.parts.targets.split(target)
        return Place(branch.record.id, step)
