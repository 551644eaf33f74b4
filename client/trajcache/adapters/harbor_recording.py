"""Records a Harbor trial: its model's calls as they are made, and its rewards when it ends."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from harbor.llms.base import BaseLLM, LLMResponse
from harbor.llms.chat import Chat
from harbor.trial.hooks import TrialEvent, TrialHookEvent
from harbor.trial.trial import Trial

from trajcache import bundle
from trajcache.adapters.recording import ModelCall, Recorder, calling_objects, chat_message, tokens
from trajcache.adapters.rollout import Phase, Rollout
from trajcache.client.threads import in_thread
from trajcache.errors import TrajCacheError
from trajcache.history import Owner
from trajcache.text.documents import MOST_TRAJECTORY_BYTES, parse, read_bytes

_log = logging.getLogger(__name__)


class TrialRecording:
    """Call `begin` once the trial's rollout exists."""

    def __init__(self, trial: Trial, phase: Callable[[], Phase]) -> None:
        self._trial, self._phase = trial, phase
        self._running: tuple[Rollout, Recorder] | None = None
        # For each run of the agent, the last step before it and its own last step.
        self._runs: list[tuple[int, int]] = []
        self._is_verifying = False
        self._calls_before = 0
        models = _held(trial.agent, BaseLLM)
        self._sees_calls = bool(models)
        for model in models:
            model.call = self._recorded(model.call)
        for event in TrialEvent:
            trial.add_hook(event, self._on_event)

    @classmethod
    def of_caller(cls, phase: Callable[[], Phase]) -> "TrialRecording | None":
        """For the environment that a trial is making."""
        trial = next((each for each in calling_objects() if isinstance(each, Trial)), None)
        return trial and cls(trial, phase)

    @property
    def agent(self) -> Any:
        return self._trial.agent

    @property
    def job(self) -> str:
        config = self._trial.config
        return config.trials_dir.resolve().name + (f"/{config.job_id.hex[:8]}" if config.job_id else "")

    @property
    def task(self) -> str:
        return self._trial.task.name

    def begin(self, rollout: Rollout) -> None:
        self._running = rollout, Recorder(rollout)

    def owner(self, phase: Phase) -> Owner:
        if phase != "agent":
            return "verifier" if self._is_verifying else "harness"
        # Terminus looks at its terminal before it first asks the model.
        unasked = self._sees_calls and self._running and self._running[1].calls == self._calls_before
        return "harness" if unasked else "agent"

    def _recorded(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """Terminus's own trajectory holds its reading of each reply, and not the reply."""

        async def recorded(prompt: str, *arguments: Any, **options: Any) -> LLMResponse:
            history = options.get("message_history", arguments[0] if arguments else ())
            messages = [chat_message(dict(each)) for each in [*history, {"role": "user", "content": prompt}]]
            chats = _held(self.agent, Chat)
            aside = bool(chats) and not any(isinstance(each, Chat) for each in calling_objects())
            response = await call(prompt, *arguments, **options)
            if self._running and self._phase() == "agent":
                rollout, recorder = self._running
                said = {"role": "assistant", "content": response.content}
                reply = chat_message(said | {"reasoning_content": response.reasoning_content or None})
                ids = tokens(response.prompt_token_ids, response.completion_token_ids, response.logprobs)
                # To ask for a format, Harbor may rewrite the prompt.
                rewritten = options.get("response_format") is not None
                made = ModelCall(rollout.steps, messages, reply, None, ids, rewritten, aside)
                await in_thread(lambda: recorder.answered(made))
            return response

        return recorded

    async def _on_event(self, happened: TrialHookEvent) -> None:
        if not self._running:
            return
        rollout, recorder = self._running
        match happened.event:
            case TrialEvent.AGENT_START:
                self._is_verifying, self._calls_before = False, recorder.calls
                self._runs.append((rollout.steps, rollout.steps))
            case TrialEvent.AGENT_END:
                self._runs[-1] = (self._runs[-1][0], rollout.steps)
                await in_thread(recorder.end_turn)
            case TrialEvent.VERIFICATION_START:
                self._is_verifying = True
            case TrialEvent.END:
                await in_thread(lambda: self._finish(rollout, recorder, happened.result))

    def _finish(self, rollout: Rollout, recorder: Recorder, result: Any) -> None:
        paths, agent = self._trial.paths, result.agent_info
        folders = [
            paths.step_agent_dir(each.step_name) for each in result.step_results or () if each.agent_execution
        ]
        for folder, (start, end) in zip(
            folders or [paths.agent_dir], [] if recorder.calls else self._runs, strict=False
        ):
            own = [step for step in rollout.agent_steps if start < step <= end]
            try:
                for call in _calls_in(folder / "trajectory.json", start, own[-1] - 1 if own else start):
                    recorder.answered(call)
            except TrajCacheError as error:
                _log.warning("TrajCache could not record the agent's turns: %s", error)
            recorder.end_turn(end)
        recorder.bind(
            harness={"name": agent.name, "version": agent.version},
            model=self._trial.config.agent.model_name,
            task_checksum=result.task_checksum,
        )
        failure = next(iter(result.recorded_exceptions()), None)
        recorder.ended(
            "harbor", *(("failed", failure.exception_type) if failure else ("completed", "finished"))
        )
        if result.verifier_result:
            rewards = result.verifier_result.rewards if result.reward_valid else {}
            recorder.scored("harbor", result.task_checksum, rewards)


def _held(agent: Any, kind: type) -> list[Any]:
    return [each for each in vars(agent).values() if isinstance(each, kind)]


def _calls_in(trajectory: Path, start: int, before_last_step: int) -> Iterator[ModelCall]:
    """The turns of an agent that calls its model out of sight, as from inside the sandbox.

    Which step each caused is not known. All but the first go with the last step, which an earlier fork lacks.
    """
    if not trajectory.exists():
        return
    data = read_bytes(trajectory, MOST_TRAJECTORY_BYTES)
    imported = bundle.from_atif(data, bundle.Rights.default_and(["training"]))
    # Token ids would spell out whatever the import has masked.
    steps = [] if imported.disclosure.redacted_fields else parse(data, str(trajectory))["steps"]
    numbers = {node.node_id: node.payload["step"] for node in imported.nodes if node.kind == "decision"}
    after = start
    for line in bundle.to_chat(imported):
        messages = [chat_message(each) for each in line["messages"]]
        for entry in (each for each in line["trajcache"]["transitions"] if each["target"]):
            metrics = (steps and steps[numbers[entry["node_id"]] - 1].get("metrics")) or {}
            ids = tokens(*map(metrics.get, ("prompt_token_ids", "completion_token_ids", "logprobs")))
            at = entry["message"]
            yield ModelCall(after, messages[:at], messages[at], line.get("tools"), ids, reconstructed=True)
            after = before_last_step
