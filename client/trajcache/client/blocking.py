"""The client. `aio` wraps it for asyncio and trio; `trajcache.connection` says how to add a service."""

import io
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from msgspec.structs import replace

from trajcache import wire
from trajcache.actions import Reuse
from trajcache.client import results
from trajcache.client.files import FileCalls
from trajcache.client.forking import branch_request, label_text, reuse_number
from trajcache.client.handles import Branch, Branches, Mount
from trajcache.client.importing import OnProgress
from trajcache.client.options import (
    ActionOptions,
    OnOutput,
    StartOptions,
    StepOptions,
    Target,
    Word,
    host_path,
    named_path,
    set_command,
    set_options,
    target_text,
)
from trajcache.client.realizing import (
    OnStep,
    RecipeSource,
    follow_realize,
    load_recipe,
    recipe_message,
    recipe_or_target,
    take_output,
)
from trajcache.client.results import Committed, Lookup, Realized, Result, trusted
from trajcache.client.services import OtherServices
from trajcache.connection import Connection, error_of
from trajcache.endpoint import Endpoint
from trajcache.errors import InvalidInput, NotFound
from trajcache.history import Ending
from trajcache.names import ProvenanceName, StateId
from trajcache.recipe import Recipe
from trajcache.v1 import trajcache_pb2 as pb

if TYPE_CHECKING:
    from trajcache.client.ports import Forward
    from trajcache.client.processes import Process
    from trajcache.images import Builder
    from trajcache.tools import Toolbox

_BATCH = 20_000


class Client(FileCalls, OtherServices):
    """Talks to the daemon at `address`, or to the user's own on `store`, which starts on first use.

    With neither, the environment decides. Threads may share one client, and a pickled one connects afresh.
    """

    def __init__(
        self,
        address: str | None = None,
        store: str | os.PathLike[str] | None = None,
        token: str | None = None,
        *,
        tls_ca: str | os.PathLike[str] | None = None,
        tls_cert: str | os.PathLike[str] | None = None,
        tls_key: str | os.PathLike[str] | None = None,
    ) -> None:
        self.connection = Connection(Endpoint(address, store), token, tls_ca, tls_cert, tls_key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel the calls that are under way. The daemon, its branches and its mounts stay."""
        self.connection.close()

    def name(
        self, recipe: RecipeSource, *, base: Target | None = None, secrets: Mapping[str, str] | None = None
    ) -> ProvenanceName:
        """Runs no step, but imports the recipe's base if that is a path or an image."""
        return self._name(recipe, base, secrets, False).name

    def explain(
        self, recipe: RecipeSource, *, base: Target | None = None, secrets: Mapping[str, str] | None = None
    ) -> results.Explanation:
        """The name, and each canonicalization rule's work."""
        return self._name(recipe, base, secrets, True)

    def lookup(
        self, query: RecipeSource, *, base: Target | None = None, secrets: Mapping[str, str] | None = None
    ) -> Lookup:
        """Look up a name or a recipe. Text is a recipe's path if it ends in .json or starts with ., / or ~."""
        if isinstance(subject := recipe_or_target(query), str):
            return results.lookup_of(self._look_up(pb.LookupRequest(name=subject)))
        with self._sending(subject, base, secrets) as (_, message):
            return results.lookup_of(self._look_up(pb.LookupRequest(recipe=message)))

    def lookup_many(self, queries: Iterable[RecipeSource]) -> list[StateId | None]:
        """The state of each name or recipe, or None for a miss. Provenance names are the quick form."""
        if isinstance(queries, str):
            raise InvalidInput("lookup_many takes a list; use lookup for one name")
        pending = list(queries)
        states: list[StateId | None] = []
        for start in range(0, len(pending), _BATCH):
            states += self._lookup_batch(pending[start : start + _BATCH])
        return states

    def lookup_step(
        self,
        target: Target,
        argv: Sequence[Word] | None = None,
        *,
        tool: str | None = None,
        args: Mapping[str, Any] | None = None,
        runtime: str = "",
        reuse: Reuse | None = None,
        **options: Unpack[ActionOptions],
    ) -> Lookup:
        """Look one step up without running it. `runtime` labels a sandbox of your own; see `commit_step`."""
        request = pb.LookupRequest()
        step = request.step
        step.target, step.runtime, step.reuse = target_text(target), runtime, reuse_number(reuse)
        set_command(step.action, argv, tool, args)
        set_options(step.action, options)
        response = self._look_up(request)
        found = results.lookup_of(response)
        if found.result and response.output_truncated:
            stdout, stderr = self.output(found.result.execution_id)
            return replace(found, result=replace(found.result, stdout=stdout, stderr=stderr))
        return found

    def build(
        self,
        folder: Word,
        *,
        dockerfile: Word | None = None,
        tag: str | None = None,
        builder: "Builder | None" = None,
        force: bool = False,
        on_log: Callable[[bytes], object] | None = None,
    ) -> StateId:
        """Build a Dockerfile on this machine and store the image, unless the store has one of the same files."""
        from trajcache import images

        context = Path(os.fsdecode(named_path(folder)))
        path = context / "Dockerfile" if dockerfile is None else Path(os.fsdecode(dockerfile))
        state = images.built(
            self, images.Build(path, context, builder), "always" if force else "never", on_log
        )
        if tag:
            self.tag(tag, state)
        return state

    def realize(
        self,
        recipe: RecipeSource,
        *,
        base: Target | None = None,
        tag: str | None = None,
        secrets: Mapping[str, str] | None = None,
        on_step: OnStep | None = None,
        on_output: OnOutput | None = None,
        on_progress: OnProgress | None = None,
    ) -> Realized:
        """Get a recipe's state, running only what cannot be reused. Raises StepFailed at a step that fails.

        `base` stands in for the recipe's own. Secrets that are not given come from the environment.
        """
        with self._sending(recipe, base, secrets, on_progress) as (loaded, message):
            request = pb.RealizeRequest(recipe=message, tag=tag or "")
            responses = self.connection.stream("Realize", request, pb.RealizeResponse)
            try:
                return follow_realize(responses, loaded.source, on_step, on_output)
            finally:
                responses.close()

    def branch(
        self,
        target: Target,
        n: int = 1,
        *,
        reuse: Reuse | None = None,
        lifetime: float | None = None,
        accept_inexact: bool = False,
        files_only: bool = False,
        checkpoints: bool = False,
        job: str = "",
        task: str = "",
    ) -> Branches[Branch]:
        """Start `n` rollouts, to be released after `lifetime` seconds. A branch passes its history on."""
        request = branch_request(target_text(target), n, reuse, accept_inexact, lifetime)
        request.job, request.task = label_text(job), label_text(task)
        request.files_only, request.checkpoints = files_only, checkpoints
        return Branches(self.connection.unary("Branch", request, pb.BranchResponse), self.attach)

    def attach(self, branch: Target) -> Branch:
        """A handle on a branch that exists, given its whole id. Makes no call."""
        return Branch(self, target_text(branch))

    def exec(self, target: Target, argv: Sequence[Word], **options: Unpack[StepOptions]) -> Result:
        """Run or reuse one step. A branch advances. A command that fails is a result, not an error."""
        return self._step(target, argv, None, None, options)

    def sh(self, target: Target, command: str, **options: Unpack[StepOptions]) -> Result:
        return self._step(target, None, "sh", {"command": command}, options)

    def start(
        self,
        branch: Target,
        command: str | Sequence[Word],
        *,
        tty: bool | tuple[int, int] = False,
        on_output: OnOutput | None = None,
        **options: Unpack[StartOptions],
    ) -> "Process":
        """Run an argv or a command line beside the branch's steps. `tty` may give rows and columns."""
        from trajcache.client.processes import Process, start_message

        return Process(
            self.connection, start_message(target_text(branch), command, tty, **options), on_output
        )

    def forward(self, branch: Target, port: int, *, local_port: int = 0) -> "Forward":
        """An address on this machine's loopback that leads to the branch's `port`."""
        from trajcache.client.ports import Forward

        info = self.describe(branch).branch
        if info is None or info.released or "@" in target_text(branch):
            raise InvalidInput(f"{target_text(branch)} is not a branch that is open, so it has no ports")
        return Forward(self.connection, info.id, port, local_port)

    def call(
        self, target: Target, tool: str, args: Mapping[str, Any] | None = None, **options: Unpack[StepOptions]
    ) -> Result:
        """A step by one of the daemon's declared tools."""
        return self._step(target, None, tool, args, options)

    def output(self, execution_id: str) -> tuple[bytes, bytes]:
        """The stdout and stderr of a recorded execution."""
        stdout, stderr = io.BytesIO(), io.BytesIO()
        self.export(execution_id, stdout, format="stdout")
        self.export(execution_id, stderr, format="stderr")
        return stdout.getvalue(), stderr.getvalue()

    def interrupt(self, branch: Target, *, call_id: str = "") -> bool:
        """End the branch's running commands, or the one with `call_id`. Each is "cancelled", and keeps its files."""
        request = pb.InterruptRequest(branch=target_text(branch), call_id=call_id)
        return self.connection.unary("Interrupt", request, pb.InterruptResponse).interrupted

    def checkpoint(self, branch: Target) -> StateId:
        """A state with the branch's files and its running processes. Branches that start there have both."""
        request = pb.CheckpointRequest(target=target_text(branch))
        return StateId(self.connection.unary("Checkpoint", request, pb.CheckpointResponse).state)

    def release(self, *branches: Target) -> None:
        """End branches and their processes. They can be exported and forked for the retention period."""
        request = pb.ReleaseRequest(branches=map(target_text, branches))
        self.connection.unary("Release", request, pb.ReleaseResponse)

    def mount(self, target: Target, path: Word | None = None, *, discard: bool = False) -> Mount:
        """A writable folder. Leaving a `with` block unmounts it; `discard` lets that drop uncommitted changes."""
        folder = host_path(path) if path else b""
        request = pb.MountRequest(
            target=target_text(target), host_path=folder, uid=os.geteuid(), gid=os.getegid()
        )
        return Mount(self, self.connection.unary("Mount", request, pb.MountResponse).mount, discard)

    def mounts(self) -> list[Mount]:
        response = self.connection.unary("ListMounts", pb.ListMountsRequest(), pb.ListMountsResponse)
        return [Mount(self, info) for info in response.mounts]

    def commit(self, path: Word, *, tag: str | None = None) -> Committed:
        """Store what a mount holds now. The mount stays, and a mounted branch advances."""
        return self._commit(pb.CommitRequest(host_path=host_path(path), tag=tag or ""))

    def commit_step(
        self,
        path: Word,
        argv: Sequence[Word] | None = None,
        *,
        runtime: str,
        exit_code: int,
        stdout: bytes = b"",
        stderr: bytes = b"",
        tool: str | None = None,
        args: Mapping[str, Any] | None = None,
        ending: Ending = "exited",
        processes_left: bool = False,
        duration: float = 0,
        reuse: Reuse | None = None,
        tag: str | None = None,
        **options: Unpack[ActionOptions],
    ) -> Committed:
        """Commit, and record for `lookup_step` the one step that you ran there in a sandbox of your own."""
        step = pb.ExternalStep(
            runtime=runtime,
            exit_code=exit_code,
            stdout=stdout,
            stderr=stderr,
            ending=wire.ENDING[ending],
            processes_left=processes_left,
            duration_ns=int(duration * 1e9),
            reuse=reuse_number(reuse),
        )
        set_command(step.action, argv, tool, args)
        set_options(step.action, options)
        return self._commit(pb.CommitRequest(host_path=host_path(path), step=step, tag=tag or ""))

    def unmount(self, path: Word, *, discard: bool = False) -> None:
        """Raises Refused if the mount is in use, or has uncommitted changes and `discard` is not set."""
        request = pb.UnmountRequest(host_path=host_path(path), discard=discard)
        self.connection.unary("Unmount", request, pb.UnmountResponse)

    def describe(self, target: Target) -> results.Description:
        request = pb.DescribeRequest(target=target_text(target))
        return results.description_of(self.connection.unary("Describe", request, pb.DescribeResponse))

    def log(self, branch: Target, *, output: bool = True, last: int = 0) -> list[results.LogEntry]:
        """A branch's steps, oldest first, with those that it inherited; or only the `last` few.

        `output=False` skips what they printed.
        """
        if last < 0:
            raise InvalidInput(f"last is {last}, and must not be negative")
        request = pb.LogRequest(branch=target_text(branch), output=output, last=last)
        responses = self.connection.stream("Log", request, pb.LogResponse)
        entries = [entry for response in responses for entry in response.entries]
        for entry in entries:
            if entry.output_truncated:
                entry.stdout, entry.stderr = self.output(entry.result.execution_id)
        return [results.log_entry_of(entry) for entry in entries]

    def branches(self, *, job: str = "", task: str = "") -> list[results.BranchInfo]:
        """The branches that have not been released, or all those of a job, a task or both."""
        request = pb.ListBranchesRequest(job=label_text(job), task=label_text(task))
        responses = self.connection.stream("ListBranches", request, pb.ListBranchesResponse)
        return [results.branch_of(info) for response in responses for info in response.branches]

    def jobs(self) -> list[results.JobInfo]:
        """The jobs that still have branches, by name."""
        responses = self.connection.stream("ListJobs", pb.ListJobsRequest(), pb.ListJobsResponse)
        return [results.copied(results.JobInfo, job) for response in responses for job in response.jobs]

    def tag(self, tag: str, target: Target) -> StateId:
        """Name a target's present state, which is then never evicted."""
        if not (text := target_text(target)):
            raise InvalidInput("the target is empty")
        return StateId(
            self.connection.unary("Tag", pb.TagRequest(tag=tag, target=text), pb.TagResponse).state
        )

    def untag(self, tag: str) -> None:
        self.connection.unary("Tag", pb.TagRequest(tag=tag), pb.TagResponse)

    def tags(self) -> dict[str, StateId]:
        tags = self.connection.unary("ListTags", pb.ListTagsRequest(), pb.ListTagsResponse).tags
        return {tag: StateId(tags[tag]) for tag in sorted(tags)}

    def toolbox(self) -> "Toolbox":
        """The daemon's tools and their annotations. Those in quarantine are `distrusted`."""
        from trajcache.tools import Toolbox

        response = self.connection.unary("GetTools", pb.GetToolsRequest(), pb.GetToolsResponse)
        toolbox = Toolbox.from_json(response.annotations_json, "the daemon's annotations")
        return toolbox.distrusting(frozenset(response.quarantined))

    def verify(
        self,
        subject: Target | RecipeSource | None = None,
        *,
        sample: int = 0,
        secrets: Mapping[str, str] | None = None,
    ) -> Iterator[results.Verdict]:
        """Run again the steps of a branch, a provenance name or a recipe; or `sample` of those being reused."""
        request = pb.VerifyRequest(sample=sample)
        chosen = None if subject is None else recipe_or_target(subject)
        if chosen == "":
            raise InvalidInput("the subject is empty")
        if isinstance(chosen, str):
            request.target = chosen
        elif chosen is not None:
            request.recipe.CopyFrom(recipe_message(self.connection, chosen, None, secrets))
        for found in self.connection.stream("Verify", request, pb.VerifyResponse):
            verdict = pb.Verdict.Name(found.verdict).removeprefix("VERDICT_").lower()
            yield results.Verdict(verdict, found.step, found.parent, list(found.report))

    def quarantine(self, *, lift: Iterable[str] = ()) -> list[results.QuarantinedTool]:
        """The tools that broke a claim, after lifting those named."""
        request = pb.QuarantineRequest(lift=[lift] if isinstance(lift, str) else lift)
        tools = self.connection.unary("Quarantine", request, pb.QuarantineResponse).tools
        return [results.QuarantinedTool(tool.tool, list(tool.report), tool.time_ns) for tool in tools]

    def events(self, *, after: int | None = None, follow: bool = False) -> Iterator[results.Event]:
        """Events in order, from the oldest kept or after a sequence number. `follow` waits for new ones."""
        request = pb.WatchRequest(after=after, follow=follow)
        missed = 0
        for response in self.connection.stream("Watch", request, pb.WatchResponse):
            missed += response.missed
            for event in response.events:
                details = dict(sorted(event.details.items()))
                yield results.Event(event.sequence, event.time_ns, event.kind, details, missed)
                missed = 0

    def shutdown(self) -> bool:
        """Stop the daemon and wait until it is gone. Returns False, and starts none, if none was running."""
        from trajcache.client.shutdown import shut_down

        return shut_down(self.connection)

    def _step(
        self,
        target: Target,
        argv: Sequence[Word] | None,
        tool: str | None,
        args: Mapping[str, Any] | None,
        options: StepOptions,
    ) -> Result:
        request = pb.ExecRequest(target=target_text(target))
        set_command(request.action, argv, tool, args)
        if options:
            set_options(request.action, options)
            request.reuse = reuse_number(options.get("reuse"))
            request.owner = wire.owner_number(options.get("owner"))
            request.call_id = options.get("call_id") or ""
        if options.get("on_output") or options.get("keep_output") is False:
            return self._follow_step(request, options)
        if pieces := self.connection.exchange(pb.PipeRequest(exec=request)):
            stdout = b"".join(piece.exec.stdout for piece in pieces)
            stderr = b"".join(piece.exec.stderr for piece in pieces)
            return results.result_of(pieces[-1].exec.result, stdout, stderr)
        response = self.connection.unary("Step", pb.StepRequest(exec=request), pb.StepResponse)
        if response.output_truncated:
            return results.result_of(response.result, *self.output(response.result.execution_id))
        return results.result_of(response.result, response.stdout, response.stderr)

    def _follow_step(self, request: pb.ExecRequest, options: StepOptions) -> Result:
        on_output = options.get("on_output")
        request.live_output = on_output is not None
        stdout: MutableSequence[bytes] = []
        stderr: MutableSequence[bytes] = []
        if options.get("keep_output") is False:
            stdout = stderr = deque(maxlen=0)
        with closing(self.connection.stream("Exec", request, pb.ExecResponse)) as pieces:
            for piece in pieces:
                take_output(piece, stdout, stderr, on_output)
        return results.result_of(piece.result, b"".join(stdout), b"".join(stderr))

    def _look_up(self, request: pb.LookupRequest) -> pb.LookupResponse:
        if responses := self.connection.exchange(pb.PipeRequest(lookup=request)):
            return responses[0].lookup
        return self.connection.unary("Lookup", request, pb.LookupResponse)

    @contextmanager
    def _sending(
        self,
        source: RecipeSource,
        base: Target | None,
        secrets: Mapping[str, str] | None,
        on_progress: OnProgress | None = None,
    ) -> Iterator[tuple[Recipe, pb.Recipe]]:
        recipe = load_recipe(source)
        message = recipe_message(self.connection, recipe, base, secrets, on_progress)
        try:
            yield recipe, message
        except InvalidInput:
            # The daemon does not know the file's name, so prefer our own account of the fault.
            recipe.check(self.toolbox())
            raise
        except NotFound as error:
            if base is None and repr(recipe.base) in str(error):
                hint = "a path starts with ./, and an image with docker://"
                raise NotFound(f"{recipe.source}: field 'base': {error}; {hint}") from None
            raise

    def _name(
        self, recipe: RecipeSource, base: Target | None, secrets: Mapping[str, str] | None, explain: bool
    ) -> results.Explanation:
        with self._sending(recipe, base, secrets) as (_, message):
            response = self.connection.unary(
                "Name", pb.NameRequest(recipe=message, explain=explain), pb.NameResponse
            )
        return results.Explanation(ProvenanceName(response.name), list(response.explanation))

    def _lookup_batch(self, queries: list[Any]) -> list[StateId | None]:
        quick = [isinstance(query, str) and len(query) == 66 and query[:2] == "p-" for query in queries]
        request = pb.BatchLookupRequest(
            names=[query for query, is_name in zip(queries, quick, strict=True) if is_name]
        )
        for query in (query for query, is_name in zip(queries, quick, strict=True) if not is_name):
            if isinstance(subject := recipe_or_target(query), str):
                request.lookups.add(name=subject)
            else:
                request.lookups.add(recipe=recipe_message(self.connection, subject, None, None))
        response = self.connection.unary("BatchLookup", request, pb.BatchLookupResponse)
        for found in response.lookups:
            if found.HasField("failure"):
                raise error_of(found.failure)
        named = iter(response.states[:])
        others = (found.state if found.hit else "" for found in response.lookups)
        states = [next(named if is_name else others) for is_name in quick]
        return [trusted(StateId, state) if state else None for state in states]

    def _commit(self, request: pb.CommitRequest) -> Committed:
        response = self.connection.unary("Commit", request, pb.CommitResponse)
        return Committed(*results.state_and_content(response), response.reason)
