"""`client.records`: add what only the caller knows to a branch's history, and run verifiers."""

import builtins
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from trajcache.client.options import ActionOptions, Target, Word, set_command, set_options, target_text
from trajcache.client.results import Result
from trajcache.connection import Connection
from trajcache.errors import InvalidInput
from trajcache.record_wire import body_message, record_of
from trajcache.records import Body, Record
from trajcache.v1 import records_pb2 as pb
from trajcache.wire import MAX_MESSAGE_BYTES


def _place(target: Target) -> str:
    # A result stands for its step here, not for its state, which other rollouts may share.
    return f"{target.branch}@{target.index}" if isinstance(target, Result) else target_text(target)


class Records:
    """A target is a branch, the result of one of its steps, or BRANCH@N, BRANCH@last or BRANCH@next."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def add(self, target: Target, body: Body, *, supersedes: str = "") -> Record:
        """File a Binding, Decision, Outcome, VerifierResult or Reward from `trajcache.records`."""
        request = pb.AddRecordRequest(target=_place(target), record=body_message(body, supersedes))
        if request.ByteSize() > MAX_MESSAGE_BYTES:
            raise InvalidInput("the record is too large; store large values elsewhere and cite them")
        return record_of(
            self._connection.unary("RecordService/AddRecord", request, pb.AddRecordResponse).record
        )

    def run_verifier(
        self,
        target: Target,
        argv: Sequence[Word] | None = None,
        *,
        verifier: str,
        version: str,
        checked_property: str,
        tool: str | None = None,
        args: Mapping[str, Any] | None = None,
        supersedes: str = "",
        **options: Unpack[ActionOptions],
    ) -> Record:
        """Run a command on a throwaway fork, never from the cache. The record's body is a VerifierResult."""
        request = pb.RunVerifierRequest(
            target=_place(target),
            verifier=verifier,
            version=version,
            checked_property=checked_property,
            supersedes=supersedes,
        )
        set_command(request.action, argv, tool, args)
        set_options(request.action, options)
        response = self._connection.unary("RecordService/RunVerifier", request, pb.RunVerifierResponse)
        return record_of(response.record)

    def list(self, branch: Target, *, kinds: Sequence[str] = ()) -> builtins.list[Record]:
        """The branch's own records, oldest first, with those that were superseded. `kinds` picks among them."""
        request = pb.ListRecordsRequest(
            branch=target_text(branch), kinds=[kinds] if isinstance(kinds, str) else kinds
        )
        responses = self._connection.stream("RecordService/ListRecords", request, pb.ListRecordsResponse)
        return [record_of(record) for response in responses for record in response.records]
