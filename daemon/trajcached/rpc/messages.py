"""What every group of calls shares: checked requests in, and the engine's results out."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TypeVar

import grpc
from google.protobuf.message import Message

from trajcache import wire
from trajcache.actions import Reuse
from trajcache.errors import Forbidden, InvalidInput, LimitExceeded, Unavailable
from trajcache.history import Execution, Status
from trajcache.v1 import trajcache_pb2 as pb
from trajcache.v1.fleet_pb2 import AttachMemoryRequest
from trajcached.cache.calls import Call
from trajcached.operations.resolved_recipes import ResolvedRecipe
from trajcached.operations.rollouts import Taken
from trajcached.rpc.bridge import STOPPING, Bridge, Caller
from trajcached.rpc.parts import Parts
from trajfs.pieces import grouped

R = TypeVar("R", pb.ImportRequest, pb.PutFilesRequest, AttachMemoryRequest)
M = TypeVar("M", bound=Message)


class CallGroup:
    """RPC methods are capitalized, run in gRPC's threads, and are generators if they stream their response."""

    def __init__(self, parts: Parts, bridge: Bridge) -> None:
        self.parts, self.bridge = parts, bridge

    def caller(self, context: grpc.ServicerContext) -> Caller:
        return Caller(self.bridge, context)

    def refuse_if_stopping(self) -> None:
        if self.bridge.is_draining:
            raise Unavailable(STOPPING)

    def call_of(
        self, message: pb.Action, reuse: Reuse | None, runtime: str = "", *, in_recipe: bool = False
    ) -> Call:
        if message.background:
            raise InvalidInput("a step cannot run in the background; start it with ProcessService")
        secrets = {each.name.decode(errors="replace"): each.value for each in message.secrets}
        action = wire.action_of(message, self.parts.calls.hash_secrets(secrets) if secrets else {})
        return self.parts.calls.prepare(action, reuse, secrets, runtime, in_recipe=in_recipe)

    def resolved_recipe(self, recipe: pb.Recipe) -> ResolvedRecipe:
        if len(recipe.steps) > (most := self.parts.config.limits.recipe_steps):
            raise LimitExceeded(
                f"the recipe has {len(recipe.steps)} steps, and limits.recipe_steps is {most}"
            )
        reuse = reuse_of(recipe.reuse) or ("first" if recipe.keep_processes else None)
        asked = ((step.action, reuse_of(step.reuse) or reuse) for step in recipe.steps)
        steps = ((self.call_of(action, setting, in_recipe=True), setting) for action, setting in asked)
        as_sent = recipe.SerializeToString()
        return self.parts.recipes.resolve(recipe.base, steps, reuse, recipe.keep_processes, as_sent)


def reuse_of(number: "pb.Reuse.ValueType") -> Reuse | None:
    try:
        return wire.REUSE_OF[number]
    except KeyError:
        raise InvalidInput(f"{number} is not a reuse policy") from None


def require_local(context: grpc.ServicerContext) -> None:
    if not context.peer().startswith("unix"):
        raise Forbidden(
            "host paths and mounts are offered over the Unix socket only; upload the files instead"
        )


def host_path(path: bytes, context: grpc.ServicerContext) -> Path:
    require_local(context)
    if not path.startswith(b"/") or 0 in path:
        raise InvalidInput(f"the host path {os.fsdecode(path)!r} is not absolute")
    return Path(os.fsdecode(path))


def step_result(execution: Execution, status: Status, reason: str) -> pb.StepResult:
    return pb.StepResult(
        state=execution.state,
        content=execution.state[:64],
        status=wire.STATUS[status],
        reason=reason,
        exit_code=execution.exit_code,
        ending=wire.ENDING[execution.ending],
        duration_ns=execution.duration_ns,
        execution_id=execution.id,
    )


def taken_result(taken: Taken) -> pb.StepResult:
    outcome, branch = taken
    result = step_result(outcome.execution, outcome.status, outcome.reason)
    result.branch, result.index, result.live = branch.record.id, outcome.index, outcome.live
    result.lost_processes = outcome.lost_processes
    return result


def to_the_last(first: R, rest: Iterator[R]) -> Iterator[R]:
    for request in chain([first], rest):
        yield request
        if request.last:
            return
    raise InvalidInput("the upload ended without a request that sets `last`")


def in_batches(messages: Iterable[M]) -> Iterator[list[M]]:
    """Lists of about one piece's size."""
    return grouped(messages, lambda message: message.ByteSize() + 8, wire.PIECE_BYTES)
