"""What a decision's node holds: the view, the reply and its tokens, with credentials masked."""

from typing import Any

from trajcache.bundle.credentials import Scrubber
from trajcache.bundle.model import REDACTED, UNAVAILABLE
from trajcache.messages import assistant_message, json_text, messages_in, with_text_arguments
from trajcache.records import Decision

TOKENS = ("prompt_token_ids", "token_ids", "logprobs")


class DecisionPayloads:
    """Give it decisions oldest first."""

    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber
        self._masked: set[str] = set()

    def of(self, record_id: str, body: Decision, has_masked_step: bool) -> dict[str, Any]:
        seen = {"view": _view(body), "read_set": body.read_set}
        reply = body.reply is not None and with_text_arguments(assistant_message(body.reply))
        said = {"message": body.message, "reasoning_summary": body.reasoning_summary, "reply": reply}
        kind = "unavailable" if body.view is None else "reconstructed" if body.reconstructed else "exact"
        payload = {
            "agent_visible": {key: value for key, value in seen.items() if value != ()},
            "view_is": kind,
            "model_output": {key: value for key, value in said.items() if value},
        }
        if body.runtime_view is not None:
            payload["runtime_only"] = body.runtime_view
        before = self._scrubber.masked
        masked: dict[str, Any] = self._scrubber.mask(payload)
        if self._scrubber.masked != before or body.continues in self._masked:
            self._masked.add(record_id)
        if tokens := {name: list(values) for name in TOKENS if (values := getattr(body, name))}:
            # Token ids spell their text out, so they stay only beside text that is known to be clean.
            unchecked = (body.prompt_token_ids and body.view is None) or not (reply or body.message)
            spells_action = not reply and (has_masked_step or self._is_masked(body.proposal))
            withhold = unchecked or spells_action or record_id in self._masked
            masked["tokens"] = self._scrubber.withheld() if withhold else tokens
        return masked

    def _is_masked(self, value: Any) -> bool:
        before = self._scrubber.masked
        self._scrubber.mask(value)
        return self._scrubber.masked != before


def _view(body: Decision) -> Any:
    """A Bundle sorts the keys of objects, so those whose order the model saw are written as text."""
    if (messages := messages_in(body.view)) is None:
        return UNAVAILABLE if body.view is None else body.view
    messages = [with_text_arguments(message) for message in messages]
    if not (body.continues or isinstance(body.view, dict)):
        return messages
    view = (body.view if isinstance(body.view, dict) else {}) | {"messages": messages}
    if view.get("tools") is not None:
        view["tools"] = json_text(view["tools"])
    if body.continues:
        view["continues"] = body.continues
    return view


def without_tokens(payload: Any) -> Any:
    return payload | {"tokens": REDACTED} if isinstance(payload, dict) and "tokens" in payload else payload
