"""AdminService."""

import grpc

from trajcache.v1 import admin_pb2 as pb
from trajcached.admin.savings import SavingsCount, Work
from trajcached.rpc.messages import CallGroup
from trajcached.tables.jobs import Membership


class AdminCalls(CallGroup):
    def Stats(self, request: pb.StatsRequest, context: grpc.ServicerContext) -> pb.StatsResponse:
        return pb.StatsResponse(**self.parts.monitor.stats())

    def RolloutStats(
        self, request: pb.RolloutStatsRequest, context: grpc.ServicerContext
    ) -> pb.RolloutStatsResponse:
        until_ns = request.until_ns if request.HasField("until_ns") else None
        count = SavingsCount(self.parts, context.is_active)
        found = count.count(Membership(request.job, request.task), request.since_ns, until_ns)
        return pb.RolloutStatsResponse(
            rollouts=found.rollouts,
            executed=_work(found.executed),
            hits=_work(found.hits),
            setup_skipped=_work(found.setup),
            inherited=_work(found.inherited),
            incomplete=sorted(found.gaps),
        )


def _work(work: Work) -> pb.Work:
    return pb.Work(steps=work.steps, seconds=work.duration_ns / 1e9)
