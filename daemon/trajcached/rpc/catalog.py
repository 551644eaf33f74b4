"""What the store holds: targets, histories, branches and tags."""

from collections.abc import Iterator

import grpc
from msgspec.structs import replace

from trajcache import wire
from trajcache.history import Step
from trajcache.v1 import trajcache_pb2 as pb
from trajcached.base import clock
from trajcached.cache.comparison import shown_path
from trajcached.rpc.messages import CallGroup, in_batches, step_result
from trajcached.tables.branches import Branch
from trajcached.tables.graph import check_tag

_MOST_ACTION_BYTES = 2 << 20


class CatalogCalls(CallGroup):
    def Describe(self, request: pb.DescribeRequest, context: grpc.ServicerContext) -> pb.DescribeResponse:
        target = self.parts.targets.resolve(request.target)
        state = self.parts.graph.state(target.state)
        config, listing = state.config, state.tree.root.listing
        assert listing is not None
        return pb.DescribeResponse(
            state=target.state,
            content=target.state.content,
            root_kind=config.kind,
            env=[pb.Variable(name=name, value=value) for name, value in config.env],
            cwd=config.cwd,
            user=config.user,
            entropy=[
                pb.EntropyRegion(path=shown_path(state, region.pattern), policy=region.policy)
                for region in state.regions
            ],
            entries=listing.entries,
            size=listing.size,
            branch=_branch_info(target.branch) if target.branch else None,
            fingerprint=self.parts.fingerprints.parts(config.kind),
        )

    def Log(self, request: pb.LogRequest, context: grpc.ServicerContext) -> Iterator[pb.LogResponse]:
        text, at_step, _ = request.branch.partition("@")
        branch = self.parts.targets.branch(text)
        point = (
            self.parts.targets.resolve(request.branch).point if at_step else self.parts.branches.point(branch)
        )
        assert point.parent is not None
        steps = self.parts.branches.history(point.parent.record, last=point.index)
        for entries in in_batches(map(self._log_entry, steps)):
            yield pb.LogResponse(entries=entries)

    def ListBranches(
        self, request: pb.ListBranchesRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.ListBranchesResponse]:
        now = clock.now_ns()
        kept = (branch for branch in self.parts.branches.all() if not branch.released_ns(now))
        for branches in in_batches(map(_branch_info, kept)):
            yield pb.ListBranchesResponse(branches=branches)

    def Tag(self, request: pb.TagRequest, context: grpc.ServicerContext) -> pb.TagResponse:
        check_tag(request.tag)
        if not request.target:
            self.parts.labels.untag(request.tag)
            return pb.TagResponse()
        state = self.parts.targets.resolve(request.target).state
        self.caller(context).wait(lambda: self.parts.labels.tag(request.tag, state))
        return pb.TagResponse(state=state)

    def ListTags(self, request: pb.ListTagsRequest, context: grpc.ServicerContext) -> pb.ListTagsResponse:
        return pb.ListTagsResponse(tags={tag.decode(): state for tag, state in self.parts.graph.tags.scan()})

    def _log_entry(self, step: Step) -> pb.LogEntry:
        result = step_result(self.parts.index.execution(step.execution_id), step.status, step.reason)
        result.branch, result.index, result.live = step.branch, step.index, step.live
        action = wire.action_message(replace(step.action, stdin=b""))
        if action.ByteSize() > _MOST_ACTION_BYTES:
            action = pb.Action(tool=action.tool)
        return pb.LogEntry(kind=step.kind, action=action, result=result, time_ns=step.time_ns)


def _branch_info(branch: Branch) -> pb.BranchInfo:
    record = branch.record
    return pb.BranchInfo(
        id=record.id,
        base=record.base,
        head=record.head,
        length=record.length,
        parent=record.parent or "",
        forked_at=record.forked_at,
        reuse=wire.REUSE[record.reuse],
        live=branch.live_since is not None,
        released=bool(branch.released_ns(clock.now_ns())),
        inexact=record.inexact,
        created_ns=record.created_ns,
    )
