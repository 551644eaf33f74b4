"""The main job: name, look up, realize, branch and exec. Hits are answered in the caller's thread."""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from itertools import zip_longest

import grpc
from msgspec.structs import replace

from trajcache import wire
from trajcache.errors import InvalidInput, LimitExceeded, TrajCacheError
from trajcache.history import Execution
from trajcache.v1 import trajcache_pb2 as pb
from trajcached.cache.calls import Call
from trajcached.cache.outputs import Transcript, read_output, stream_output
from trajcached.execution.rollout import StepOutcome
from trajcached.operations.forks import ForkOrder
from trajcached.operations.recipes import Progress, Realized
from trajcached.operations.resolved_recipes import ResolvedRecipe
from trajcached.operations.rollouts import Taken
from trajcached.operations.targets import Target
from trajcached.rpc.bridge import Caller, Emit
from trajcached.rpc.failures import failure_of
from trajcached.rpc.messages import CallGroup, reuse_of, step_result, taken_result
from trajcached.tables.graph import check_tag
from trajcached.tables.jobs import Membership

_MOST_LOOKUPS = 20_000


class _RecipeProgress(Progress):
    """Emits, for each piece of news, a function that turns it into responses in the caller's own thread."""

    def __init__(self, calls: "StepCalls", emit: Emit) -> None:
        self._calls, self._emit = calls, emit

    def starting(self, number: int, call: Call) -> Callable[[Transcript], None]:
        self._emit(lambda: [pb.RealizeResponse(step=number, started=True)])
        return lambda transcript: self._emit(partial(self._output, number, _pieces_so_far(transcript)))

    def finished(self, number: int, outcome: StepOutcome, transcript: Transcript) -> None:
        execution = outcome.execution
        if outcome.status == "executed" or execution.exit_code:
            self._emit(lambda: self._output(number, self._calls.pieces_from(execution, transcript.taken)))
        result = step_result(execution, outcome.status, outcome.reason)
        self._emit(lambda: [pb.RealizeResponse(step=number, step_result=result)])

    @staticmethod
    def _output(number: int, pieces: Iterator[tuple[bytes, bytes]]) -> Iterator[pb.RealizeResponse]:
        return (pb.RealizeResponse(step=number, stdout=stdout, stderr=stderr) for stdout, stderr in pieces)


def _pieces_so_far(transcript: Transcript) -> Iterator[tuple[bytes, bytes]]:
    return iter(transcript.take, (b"", b""))


class StepCalls(CallGroup):
    def Name(self, request: pb.NameRequest, context: grpc.ServicerContext) -> pb.NameResponse:
        plan = self.resolved_recipe(request.recipe)
        return pb.NameResponse(name=plan.whole.name, explanation=plan.explain() if request.explain else ())

    def Lookup(self, request: pb.LookupRequest, context: grpc.ServicerContext) -> pb.LookupResponse:
        return self.lookup(request)

    def BatchLookup(
        self, request: pb.BatchLookupRequest, context: grpc.ServicerContext
    ) -> pb.BatchLookupResponse:
        if len(request.names) + len(request.lookups) > _MOST_LOOKUPS:
            raise LimitExceeded(f"one batch holds at most {_MOST_LOOKUPS} lookups")
        response = pb.BatchLookupResponse(states=self.parts.derivations.states_of(request.names[:]))
        room = wire.PIECE_BYTES
        for lookup in request.lookups:
            try:
                answer = self.lookup(lookup, room // 2)
            except TrajCacheError as error:
                answer = pb.LookupResponse(failure=failure_of(error))
            room -= len(answer.stdout) + len(answer.stderr)
            response.lookups.append(answer)
        return response

    def Realize(
        self, request: pb.RealizeRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.RealizeResponse]:
        self.refuse_if_stopping()
        if request.tag:
            check_tag(request.tag)
        recipes, plan = self.parts.recipes, self.resolved_recipe(request.recipe)
        realized = recipes.try_hit(plan)
        if realized is None:
            job = self.caller(context).follow(lambda emit: recipes.realize(plan, _RecipeProgress(self, emit)))
            for responses in job:
                yield from responses()
            realized = job.result
        if request.tag and not realized.failed_step:
            self.parts.labels.tag_present(request.tag, realized.state)
        yield pb.RealizeResponse(result=_realize_result(plan, realized))

    def Branch(self, request: pb.BranchRequest, context: grpc.ServicerContext) -> pb.BranchResponse:
        return self.branch(request, self.caller(context))

    def Exec(self, request: pb.ExecRequest, context: grpc.ServicerContext) -> Iterator[pb.ExecResponse]:
        yield from self.exec(request, self.caller(context))

    def Step(self, step: pb.StepRequest, context: grpc.ServicerContext) -> pb.StepResponse:
        request = step.exec
        parts, (target, call) = self.parts, self._step_of(request)
        taken = parts.rollouts.try_hit(target, call) or self.caller(context).run_eagerly(
            lambda: parts.rollouts.exec(target, call, parts.engine.transcript(call.secrets))
        )
        stdout, stderr = taken[0].execution.stdout, taken[0].execution.stderr
        return pb.StepResponse(
            result=taken_result(taken),
            stdout=read_output(parts.store, stdout, 0, wire.PIECE_BYTES),
            stderr=read_output(parts.store, stderr, 0, wire.PIECE_BYTES),
            output_truncated=max(stdout.size, stderr.size) > wire.PIECE_BYTES,
        )

    def Interrupt(self, request: pb.InterruptRequest, context: grpc.ServicerContext) -> pb.InterruptResponse:
        branch = self.parts.targets.branch(request.branch)
        return pb.InterruptResponse(
            interrupted=self.parts.rollouts.interrupt(branch.record.id, request.call_id)
        )

    def Checkpoint(
        self, request: pb.CheckpointRequest, context: grpc.ServicerContext
    ) -> pb.CheckpointResponse:
        self.refuse_if_stopping()
        target = self.parts.targets.locate(request.target)
        return pb.CheckpointResponse(
            state=self.caller(context).run_eagerly(lambda: self.parts.rollouts.checkpoint(target))
        )

    def Release(self, request: pb.ReleaseRequest, context: grpc.ServicerContext) -> pb.ReleaseResponse:
        ids = [self.parts.targets.branch(text).record.id for text in request.branches]
        self.caller(context).run_eagerly(lambda: self.parts.rollouts.release(ids))
        return pb.ReleaseResponse()

    def pieces_from(self, execution: Execution, taken: list[int]) -> Iterator[tuple[bytes, bytes]]:
        """The stored output that a follower of its transcript has not had."""
        if execution.stdout.blob or execution.stderr.blob:
            with self.parts.graph.reading.holding(execution):
                stdout = stream_output(self.parts.store, execution.stdout, taken[0])
                stderr = stream_output(self.parts.store, execution.stderr, taken[1])
                yield from zip_longest(stdout, stderr, fillvalue=b"")
        else:
            yield execution.stdout.inline[taken[0] :], execution.stderr.inline[taken[1] :]

    def exec(self, request: pb.ExecRequest, caller: Caller) -> Iterator[pb.ExecResponse]:
        parts, sent, (target, call) = self.parts, [0, 0], self._step_of(request)
        taken = parts.rollouts.try_hit(target, call)
        if taken is None and not request.live_output:
            taken = caller.run_eagerly(
                lambda: parts.rollouts.exec(target, call, parts.engine.transcript(call.secrets))
            )
        elif taken is None:
            transcript = parts.engine.transcript(call.secrets)

            def work(emit: Emit) -> Awaitable[Taken]:
                transcript.notify = emit
                return parts.rollouts.exec(target, call, transcript)

            job = caller.follow(work)
            for _ in job:
                for stdout, stderr in _pieces_so_far(transcript):
                    yield pb.ExecResponse(stdout=stdout, stderr=stderr)
            taken, sent = job.result, transcript.taken
        # The result rides on the last piece, so a short step is one message.
        response = None
        for stdout, stderr in self.pieces_from(taken[0].execution, sent):
            if response is not None:
                yield response
            response = pb.ExecResponse(stdout=stdout, stderr=stderr)
        response = response or pb.ExecResponse()
        response.result.CopyFrom(taken_result(taken))
        yield response

    def branch(self, request: pb.BranchRequest, caller: Caller) -> pb.BranchResponse:
        self.refuse_if_stopping()
        forks, target = self.parts.forks, self.parts.targets.resolve(request.target)
        order = ForkOrder(
            target.point,
            request.count or 1,
            reuse_of(request.reuse),
            request.lifetime_seconds,
            request.accept_inexact,
            request.files_only,
            Membership(request.job, request.task),
            request.checkpoints,
            target.branch is not None,
        )
        cohort = forks.try_plain(order) or caller.run_eagerly(lambda: forks.fork_live(order))
        prefix, record = cohort.prefix, cohort.first.record
        response = pb.BranchResponse(
            prefix=prefix, count=cohort.count, state=record.head, inexact=record.inexact
        )
        if not request.prefix_only:
            response.branches.extend([f"{prefix}{number:04x}" for number in range(cohort.count)])
        return response

    def lookup(self, request: pb.LookupRequest, room: int = wire.PIECE_BYTES) -> pb.LookupResponse:
        match request.WhichOneof("query"):
            case "name":
                state, reason = self.parts.lookups.name(request.name)
            case "recipe":
                state, reason = self.parts.recipes.lookup(self.resolved_recipe(request.recipe))
            case "step":
                return self._lookup_step(request.step, room)
            case _:
                raise InvalidInput("the lookup has no recipe, name or step")
        return pb.LookupResponse(hit=state is not None, state=state or "", reason=reason)

    def _step_of(self, request: pb.ExecRequest) -> tuple[Target, Call]:
        self.refuse_if_stopping()
        target = self.parts.targets.locate(request.target)
        call = self.call_of(request.action, reuse_of(request.reuse) or target.reuse)
        if request.owner or request.call_id:
            call = replace(call, owner=wire.owner_of(request.owner), call_id=request.call_id)
        return target, call

    def _lookup_step(self, query: pb.StepQuery, room: int) -> pb.LookupResponse:
        parts, target = self.parts, self.parts.targets.locate(query.target)
        call = self.call_of(query.action, reuse_of(query.reuse) or target.reuse, query.runtime)
        execution, reason = parts.lookups.step(target, call)
        if execution is None:
            return pb.LookupResponse(reason=reason)
        return pb.LookupResponse(
            hit=True,
            state=execution.state,
            reason=reason,
            result=step_result(execution, "hit", reason),
            stdout=read_output(parts.store, execution.stdout, 0, room),
            stderr=read_output(parts.store, execution.stderr, 0, room),
            output_truncated=max(execution.stdout.size, execution.stderr.size) > room,
        )


def _realize_result(plan: ResolvedRecipe, realized: Realized) -> pb.RealizeResult:
    return pb.RealizeResult(
        state=realized.state,
        content=realized.state.content,
        status=wire.STATUS["executed" if realized.executed else "hit"],
        reason=realized.reason,
        name=plan.whole.name,
        executed_steps=realized.executed,
        failed_step=realized.failed_step,
        exit_code=realized.exit_code,
    )
