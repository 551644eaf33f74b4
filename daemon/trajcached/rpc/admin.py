"""AdminService."""

import grpc

from trajcache.v1 import admin_pb2 as pb
from trajcached.rpc.messages import CallGroup


class AdminCalls(CallGroup):
    def Stats(self, request: pb.StatsRequest, context: grpc.ServicerContext) -> pb.StatsResponse:
        return pb.StatsResponse(**self.parts.monitor.stats())
