"""The main job: name, look up, realize, branch and exec. Hits are answered in the caller's thread."""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from itertools import zip_longest

import grpc

from trajcache import wire
from trajcache.errors import InvalidInput, LimitExceeded, NotFound, TrajCacheError
from trajcache.history import Execution
from trajcache.names import ProvenanceName
from trajcache.v1 import trajcache_pb2 as pb
from trajcached.calls import Call
from trajcached.derivations import REUSABLE
from trajcached.graph import check_tag
from trajcached.hurry import about_to_wait
from trajcached.outputs import Transcript, read_output, stream_output
from trajcached.recipes import Plan, Progress, Realized
from trajcached.rollout import Outcome
from trajcached.rollouts import Taken
from trajcached.rpc.bridge import Caller, Emit
from trajcached.rpc.failures import failure_of
from trajcached.rpc.messages import CallGroup, reuse_of, step_result, taken_result

_MOST_LOOKUPS = 20_000
_MOST_QUICK_IDS = 2000
_MOST_QUICK_STEPS = 32


class _RecipeProgress(Progress):
    """Emits, for each piece of news, a function that turns it into responses in the caller's own thread."""

    def __init__(self, calls: "StepCalls", emit: Emit) -> None:
        self._calls, self._emit = calls, emit

    def starting(self, number: int, call: Call) -> Callable[[Transcript], None]:
        self._emit(lambda: [pb.RealizeResponse(step=number, started=True)])
        return lambda transcript: self._emit(partial(self._output, number, _pieces_so_far(transcript)))

    def finished(self, number: int, outcome: Outcome, transcript: Transcript) -> None:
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
        plan = self.plan_of(request.recipe)
        return pb.NameResponse(
            name=plan.whole.name, explanation=plan.naming.explain() if request.explain else ()
        )

    def Lookup(self, request: pb.LookupRequest, context: grpc.ServicerContext) -> pb.LookupResponse:
        return self.lookup(request)

    def BatchLookup(
        self, request: pb.BatchLookupRequest, context: grpc.ServicerContext
    ) -> pb.BatchLookupResponse:
        if len(request.names) + len(request.lookups) > _MOST_LOOKUPS:
            raise LimitExceeded(f"one batch holds at most {_MOST_LOOKUPS} lookups")
        response = pb.BatchLookupResponse(states=self.node.derivations.states_of(request.names[:]))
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
        recipes, plan = self.node.recipes, self.plan_of(request.recipe)
        realized = recipes.try_hit(plan)
        if realized is None:
            job = self.caller(context).follow(lambda emit: recipes.realize(plan, _RecipeProgress(self, emit)))
            for responses in job:
                yield from responses()
            realized = job.result
        if request.tag and not realized.failed_step:
            self.node.tag(request.tag, realized.state)
        yield pb.RealizeResponse(result=_realize_result(plan, realized))

    def Branch(self, request: pb.BranchRequest, context: grpc.ServicerContext) -> pb.BranchResponse:
        return self.branch(request, self.caller(context))

    def Exec(self, request: pb.ExecRequest, context: grpc.ServicerContext) -> Iterator[pb.ExecResponse]:
        yield from self.exec(request, self.caller(context))

    def Interrupt(self, request: pb.InterruptRequest, context: grpc.ServicerContext) -> pb.InterruptResponse:
        branch = self.node.targets.branch(request.branch)
        return pb.InterruptResponse(interrupted=self.node.rollouts.interrupt(branch.record.id))

    def Release(self, request: pb.ReleaseRequest, context: grpc.ServicerContext) -> pb.ReleaseResponse:
        ids = [self.node.targets.branch(text).record.id for text in request.branches]
        self.caller(context).wait(lambda: self.node.rollouts.release(ids))
        return pb.ReleaseResponse()

    def pieces_from(self, execution: Execution, taken: list[int]) -> Iterator[tuple[bytes, bytes]]:
        """The stored output that a follower of its transcript has not had."""
        if execution.stdout.blob or execution.stderr.blob:
            with self.node.graph.reading.holding(execution):
                stdout = stream_output(self.node.store, execution.stdout, taken[0])
                stderr = stream_output(self.node.store, execution.stderr, taken[1])
                yield from zip_longest(stdout, stderr, fillvalue=b"")
        else:
            yield execution.stdout.inline[taken[0] :], execution.stderr.inline[taken[1] :]

    def exec(self, request: pb.ExecRequest, caller: Caller) -> Iterator[pb.ExecResponse]:
        self.refuse_if_stopping()
        node, sent = self.node, [0, 0]
        target = node.targets.resolve(request.target)
        call = self.call_of(request.action, reuse_of(request.reuse) or target.reuse)
        taken = node.rollouts.try_hit(target, call)
        if taken is None:
            about_to_wait()
            transcript = node.engine.transcript(call.secrets)

            def work(emit: Emit) -> Awaitable[Taken]:
                transcript.notify = emit if request.live_output else None
                return node.rollouts.exec(target, call, transcript)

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
        node, target = self.node, self.node.targets.resolve(request.target)
        if request.count > _MOST_QUICK_IDS and not request.prefix_only:
            about_to_wait()
        how = (request.count or 1, reuse_of(request.reuse), request.lifetime_seconds)
        if target.point.live_since is None:
            cohort = node.rollouts.fork_plain(node.branches.plan(target.point, *how))
        else:
            cohort = caller.wait(lambda: node.rollouts.fork_live(target, *how, request.accept_inexact))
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
                state, reason = self._lookup_name(request.name)
            case "recipe":
                if len(request.recipe.steps) > _MOST_QUICK_STEPS:
                    about_to_wait()
                state, reason = self.node.recipes.lookup(self.plan_of(request.recipe))
            case "step":
                return self._lookup_step(request.step, room)
            case _:
                raise InvalidInput("the lookup has no recipe, name or step")
        return pb.LookupResponse(hit=state is not None, state=state or "", reason=reason)

    def _lookup_name(self, text: str) -> tuple[str | None, str]:
        derivations = self.node.derivations
        try:
            if not (len(text) == 66 and text.startswith("p-")):
                return self.node.targets.resolve(text).state, "the state is in the store"
        except NotFound as error:
            return None, str(error)
        if known := derivations.states_of([text])[0]:
            return known, REUSABLE
        name = ProvenanceName(text)
        self.node.engine.remote.find_name(name)
        answer = derivations.find(name)
        return answer.derivation.state if answer.derivation else None, answer.reason

    def _lookup_step(self, query: pb.StepQuery, room: int) -> pb.LookupResponse:
        node, target = self.node, self.node.targets.resolve(query.target)
        call = self.call_of(query.action, reuse_of(query.reuse) or target.reuse, query.runtime)
        key = node.engine.key(target.state, call)
        verdict = node.rollouts.judge(target, call, key)
        if verdict.runs_needed and node.engine.remote.find_step(key):
            verdict = node.rollouts.judge(target, call, key)
        if verdict.track is None:
            return pb.LookupResponse(reason=verdict.reason)
        execution = node.index.executions.get(verdict.track.execution_id.encode())
        if execution is None:
            return pb.LookupResponse(reason="the recorded result has just been evicted")
        node.engine.serving(execution, target.state, call)
        return pb.LookupResponse(
            hit=True,
            state=execution.state,
            reason=verdict.reason,
            result=step_result(execution, "hit", verdict.reason),
            stdout=read_output(node.store, execution.stdout, 0, room),
            stderr=read_output(node.store, execution.stderr, 0, room),
            output_truncated=max(execution.stdout.size, execution.stderr.size) > room,
        )


def _realize_result(plan: Plan, realized: Realized) -> pb.RealizeResult:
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
