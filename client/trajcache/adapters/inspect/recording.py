"""Records Inspect's samples: each reply of the model as it comes, and the scores at the end."""

import json
import math
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from inspect_ai.event import ModelEvent
from inspect_ai.hooks import Hooks, SampleEnd, SampleEvent, SampleInit, TaskEnd, TaskStart, hooks
from inspect_ai.log import EvalSpec, transcript
from inspect_ai.model import ChatMessage
from inspect_ai.scorer import CORRECT, INCORRECT, NOANSWER, PARTIAL, value_to_float
from inspect_ai.tool import ToolInfo

from trajcache.adapters.recording import ModelCall, Recorder, chat_message, tokens, tokens_in
from trajcache.adapters.rollout import Rollout
from trajcache.client.threads import in_thread
from trajcache.messages import Message, json_value, tool_call, tool_calls_of

SOURCE = "trajcache"
_WORDS_FOR_NUMBERS = (CORRECT, INCORRECT, NOANSWER, PARTIAL, "yes", "no", "true", "false")
_ATTACHED = "attachment://"
_DECODING = {"temperature", "top_p", "top_k", "max_tokens", "seed", "reasoning_effort", "reasoning_tokens"}


@dataclass
class SampleRecording:
    """`steps` follows the transcript, whose events may be delivered after later steps have run."""

    spec: EvalSpec
    job: str
    task: str
    recorder: Recorder | None = None
    steps: int = 0
    # The last step before each model event, by the event's id.
    turns: dict[str, int] = field(default_factory=dict)

    def begin(self, rollout: Rollout) -> None:
        """An attempt after an error has a rollout of its own."""
        self.recorder, self.steps = Recorder(rollout), rollout.steps


current_sample: ContextVar[SampleRecording | None] = ContextVar("trajcache sample", default=None)


@hooks(name="trajcache", description="Records the samples that run in TrajCache sandboxes")
class Recording(Hooks):
    def __init__(self) -> None:
        self._specs: dict[str, EvalSpec] = {}
        self._samples: dict[str, SampleRecording] = {}

    def needs_full_sample(self) -> bool:
        return False

    async def on_task_start(self, data: TaskStart) -> None:
        self._specs[data.eval_id] = data.spec

    async def on_task_end(self, data: TaskEnd) -> None:
        self._specs.pop(data.eval_id, None)

    async def on_sample_init(self, data: SampleInit) -> None:
        spec = self._specs[data.eval_id]
        # The id ends the name of the log's file, and a retry keeps it.
        sample = SampleRecording(spec, f"{spec.task}/{spec.task_id}", f"{spec.task}/{data.summary.id}")
        current_sample.set(self._samples.setdefault(data.sample_id, sample))

    async def on_sample_event(self, data: SampleEvent) -> None:
        sample, event = self._samples.get(data.sample_id), data.event
        if not (sample and (recorder := sample.recorder)):
            return
        if event.event == "info" and event.source == SOURCE:
            sample.steps = max(sample.steps, int(event.data["point"].partition("@")[2]))
        elif event.event == "model" and event.origin == "agent":
            # An event is delivered again whenever Inspect updates it, as when it adds the raw answer.
            call = _call(event, sample.turns.get(event.uuid, sample.steps))
            if call and event.uuid not in sample.turns:
                sample.turns[event.uuid] = call.after
                await in_thread(lambda: recorder.answered(call))
            elif call and event.uuid == next(reversed(sample.turns)):
                await in_thread(lambda: recorder.correct(call))

    async def on_sample_end(self, data: SampleEnd) -> None:
        if (sample := self._samples.pop(data.sample_id, None)) and (recorder := sample.recorder):
            await in_thread(lambda: _finish(recorder, sample.spec, data.sample))


def _finish(recorder: Recorder, spec: EvalSpec, sample: Any) -> None:
    harness = {"name": "inspect", "version": version("inspect_ai")}
    decoding = spec.model_generate_config.model_dump(include=_DECODING, exclude_none=True)
    recorder.bind(harness=harness, model=spec.model, decoding=decoding, epoch=sample.epoch)
    if sample.error:
        recorder.ended("inspect", "failed", sample.error.message[:200])
    else:
        recorder.ended("inspect", "completed", f"{sample.limit.type} limit" if sample.limit else "finished")
    for name, score in (sample.scores or {}).items():
        parts = score.value.items() if isinstance(score.value, dict) else ()
        values = {f"{name}/{key}": value for key, value in parts} or {name: score.value}
        rewards = {key: _reward(value) for key, value in values.items()}
        recorder.scored(name, str(spec.task_version), rewards, score.explanation)


def _reward(value: Any) -> Any:
    """As Inspect's metrics read a score, except that a word which they do not know stays a word."""
    if isinstance(value, str):
        number = json_value(value)
        is_known = (
            value in _WORDS_FOR_NUMBERS or value.lower() in _WORDS_FOR_NUMBERS or type(number) in (int, float)
        )
        return value_to_float()(value) if is_known else value
    if isinstance(value, list | tuple):
        return [None if isinstance(each, float) and not math.isfinite(each) else each for each in value]
    return float(value) if isinstance(value, bool) else value


def _call(event: ModelEvent, after: int) -> ModelCall | None:
    """None if the model gave no reply, or if Inspect has not kept what it wrote."""
    if event.error or event.output.error or not event.output.choices:
        return None
    choice, response = event.output.choices[0], event.call and event.call.response
    reply, written = _message(choice.message), _arguments_in(response)
    for parsed, call in zip(choice.message.tool_calls or (), tool_calls_of(reply), strict=True):
        if parsed.id in written and (
            parsed.parse_error or json_value(written[parsed.id]) == parsed.arguments
        ):
            call["function"]["arguments"] = written[parsed.id]
        elif parsed.parse_error:
            return None
    logprobs = [token.logprob for token in choice.logprobs.content] if choice.logprobs else None
    found = tokens_in(response) or tokens(None, None, logprobs)
    return ModelCall(
        after, list(map(_message, event.input)), reply, list(map(_tool, event.tools)) or None, found
    )


def _arguments_in(response: Any) -> dict[str, str]:
    """Each call's own text, where Inspect has kept a chat completion."""
    choices = response.get("choices") if isinstance(response, dict) else None
    calls = tool_calls_of(choices[0].get("message") or {}) if choices else []
    written = {call.get("id", ""): call["function"].get("arguments") for call in calls}
    # A long text has been moved out of the event.
    texts = {
        name: transcript().attachments.get(text.removeprefix(_ATTACHED))
        if text.startswith(_ATTACHED)
        else text
        for name, text in written.items()
        if isinstance(text, str)
    }
    return {name: text for name, text in texts.items() if text is not None}


def _message(message: ChatMessage) -> Message:
    parts = [] if isinstance(message.content, str) else message.content
    thoughts = [part for part in parts if part.type == "reasoning"]
    visible = [_part(part) for part in parts if part.type != "reasoning"]
    made: Message = {
        "role": message.role,
        "content": visible if any(part["type"] != "text" for part in visible) else message.text,
        "reasoning_content": "\n".join(each.reasoning for each in thoughts if not each.redacted) or None,
    }
    if message.role == "tool":
        made["tool_call_id"] = message.tool_call_id
        if message.error:
            made["content"] = f"Error: {message.error.message}"
    elif message.role == "assistant":
        # Spelled as Inspect sends them back to the model.
        calls = message.tool_calls or ()
        made["tool_calls"] = [tool_call(each.id, each.function, json.dumps(each.arguments)) for each in calls]
    return chat_message(made)


def _part(part: Any) -> dict[str, Any]:
    if part.type == "image":
        return {"type": "image_url", "image_url": {"url": part.image}}
    if part.type == "text":
        return {"type": "text", "text": part.text}
    return part.model_dump(mode="json", exclude_none=True)


def _tool(tool: ToolInfo) -> dict[str, Any]:
    parameters = tool.parameters.model_dump(mode="json", exclude_none=True)
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }
