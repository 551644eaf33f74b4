"""Mount, commit and unmount."""

import os
from pathlib import Path

import grpc

from trajcache import wire
from trajcache.errors import InvalidInput, TrajCacheError
from trajcache.v1 import trajcache_pb2 as pb
from trajcached.operations.user_mounts import ExternalStep, UserMount
from trajcached.rpc.messages import CallGroup, host_path, require_local, reuse_of
from trajcached.sandbox import Finish
from trajcached.tables.graph import check_tag


class MountCalls(CallGroup):
    def Mount(self, request: pb.MountRequest, context: grpc.ServicerContext) -> pb.MountResponse:
        require_local(context)
        target = self.parts.targets.resolve(request.target)
        path = self._mount_point(request.host_path, context) if request.host_path else None
        owner = (request.uid, request.gid)
        mounted = self.caller(context).wait(lambda: self.parts.user_mounts.mount(target, path, owner))
        return pb.MountResponse(mount=self._info(mounted))

    def Commit(self, request: pb.CommitRequest, context: grpc.ServicerContext) -> pb.CommitResponse:
        path = self._mount_point(request.host_path, context)
        try:
            if request.tag:
                check_tag(request.tag)
            step = self._external(request.step) if request.HasField("step") else None
        except TrajCacheError:
            if path in self.parts.user_mounts.by_path:
                self.caller(context).wait(lambda: self.parts.user_mounts.note_bad_commit(path))
            raise
        state, reason = self.caller(context).wait(
            lambda: self.parts.user_mounts.commit(path, step, request.tag)
        )
        if request.tag:
            self.parts.labels.tag_present(request.tag, state)
        return pb.CommitResponse(state=state, content=state.content, reason=reason)

    def Unmount(self, request: pb.UnmountRequest, context: grpc.ServicerContext) -> pb.UnmountResponse:
        path = self._mount_point(request.host_path, context)
        self.caller(context).wait(lambda: self.parts.user_mounts.unmount(path, discard=request.discard))
        return pb.UnmountResponse()

    def ListMounts(
        self, request: pb.ListMountsRequest, context: grpc.ServicerContext
    ) -> pb.ListMountsResponse:
        require_local(context)
        return pb.ListMountsResponse(mounts=map(self._info, list(self.parts.user_mounts.by_path.values())))

    def _mount_point(self, raw: bytes, context: grpc.ServicerContext) -> Path:
        path = host_path(raw, context)
        # A known mount is not looked at, since its server may be gone.
        return path if path in self.parts.user_mounts.by_path else Path(os.path.realpath(path))

    def _external(self, step: pb.ExternalStep) -> ExternalStep:
        if not step.runtime:
            raise InvalidInput("a step that you ran yourself needs a runtime label, such as podman-4.3")
        if step.action.session:
            raise InvalidInput("a step that you ran yourself cannot be in a session")
        ending = wire.ENDING_OF.get(step.ending or pb.ENDING_EXITED)
        if ending is None:
            raise InvalidInput(f"{step.ending} is not an ending")
        finish = Finish(step.exit_code, ending, step.action.network, step.processes_left)
        call = self.call_of(step.action, None, step.runtime)
        return ExternalStep(call, finish, step.stdout, step.stderr, step.duration_ns, reuse_of(step.reuse))

    def _info(self, mounted: UserMount) -> pb.MountInfo:
        return pb.MountInfo(
            host_path=bytes(mounted.path),
            state=mounted.state,
            branch=mounted.branch or "",
            driver=mounted.mount.arrangement.partition("+")[0],
        )
