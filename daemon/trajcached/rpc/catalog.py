"""What the store holds: targets, histories, branches and tags."""

from collections.abc import Iterator

import grpc
from msgspec.structs import replace

from trajcache import wire
from trajcache.history import Step
from trajcache.v1 import trajcache_pb2 as pb
from trajcached.base import clock
from trajcached.cache.comparison import shown_path
from trajcached.cache.outputs import read_output
from trajcached.rpc.messages import CallGroup, in_batches, step_result
from trajcached.tables.branches import Branch
from trajcached.tables.graph import check_tag
from trajcached.tables.jobs import Membership

_MOST_ACTION_BYTES = 2 << 20
_MOST_OUTPUT_BYTES = 256 << 10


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
            entrypoint=config.entrypoint,
            command=config.command,
            entropy=[
                pb.EntropyRegion(path=shown_path(state, region.pattern), policy=region.policy)
                for region in state.regions
            ],
            sessions=[session.name for session in state.sessions],
            entries=listing.entries,
            size=listing.size,
            branch=self._branch_info(target.branch) if target.branch else None,
            fingerprint=self.parts.fingerprints.parts(config.kind),
        )

    def Log(self, request: pb.LogRequest, context: grpc.ServicerContext) -> Iterator[pb.LogResponse]:
        point = self.parts.branches.point(*self.parts.targets.step(request.branch))
        assert point.parent is not None
        after = max(0, point.index - request.last) if request.last else 0
        steps = self.parts.branches.history(point.parent.record, after, point.index)
        for entries in in_batches(self._log_entry(step, request.output) for step in steps):
            yield pb.LogResponse(entries=entries)

    def ListBranches(
        self, request: pb.ListBranchesRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.ListBranchesResponse]:
        now, chosen = clock.now_ns(), Membership(request.job, request.task)
        kept = (branch for branch in self.parts.branches.all() if not branch.released_ns(now))
        for branches in in_batches(
            map(self._branch_info, self.parts.branches.of(chosen) if chosen else kept)
        ):
            yield pb.ListBranchesResponse(branches=branches)

    def ListJobs(
        self, request: pb.ListJobsRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.ListJobsResponse]:
        for jobs in in_batches(map(self._job_info, self.parts.branches.jobs.names())):
            yield pb.ListJobsResponse(jobs=jobs)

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

    def _job_info(self, name: str) -> pb.JobInfo:
        records = [branch.record for branch in self.parts.branches.of(Membership(name))]
        return pb.JobInfo(
            name=name,
            branches=len(records),
            tasks=len({record.task for record in records} - {""}),
            created_ns=min((record.created_ns for record in records), default=0),
        )

    def _branch_info(self, branch: Branch) -> pb.BranchInfo:
        record = branch.record
        return pb.BranchInfo(
            id=record.id,
            base=record.base,
            head=record.head,
            length=record.length,
            parent=record.parent or "",
            forked_at=record.forked_at,
            reuse=wire.REUSE[record.reuse],
            live=self.parts.rollouts.is_live(branch),
            released=bool(branch.released_ns(clock.now_ns())),
            inexact=record.inexact,
            created_ns=record.created_ns,
            job=record.job,
            task=record.task,
        )

    def _log_entry(self, step: Step, with_output: bool) -> pb.LogEntry:
        execution = self.parts.index.execution(step.execution_id)
        result = step_result(execution, step.status, step.reason)
        result.branch, result.index, result.live = step.branch, step.index, step.live
        result.lost_processes = step.lost_processes
        action = wire.action_message(replace(step.action, stdin=b""))
        if action.ByteSize() > _MOST_ACTION_BYTES:
            action = pb.Action(tool=action.tool)
        entry = pb.LogEntry(
            kind=step.kind, action=action, result=result, time_ns=step.time_ns, owner=wire.OWNER[step.owner]
        )
        if with_output:
            entry.stdout = read_output(self.parts.store, execution.stdout, 0, _MOST_OUTPUT_BYTES)
            entry.stderr = read_output(self.parts.store, execution.stderr, 0, _MOST_OUTPUT_BYTES)
            entry.output_truncated = max(execution.stdout.size, execution.stderr.size) > _MOST_OUTPUT_BYTES
        return entry
