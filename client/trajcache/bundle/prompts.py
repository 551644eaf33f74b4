"""State Views as lists of messages. A conversation's prompts share one list, so they cost what its last does."""

from dataclasses import dataclass
from typing import Any

from trajcache.bundle.model import REDACTED, Node
from trajcache.bundle.values import member, pick
from trajcache.messages import Message, json_value, messages_in


@dataclass(frozen=True, slots=True, eq=False)
class Prompt:
    """The first `length` of `shared`."""

    shared: list[Message]
    length: int = 0
    tools: Any = None

    def messages(self, start: int = 0) -> list[Message]:
        return self.shared[start : self.length]

    def up_to(self, length: int) -> "Prompt":
        return Prompt(self.shared, length, self.tools)

    def followed_by(self, added: list[Message], tools: Any = None) -> "Prompt":
        shared = self.shared if len(self.shared) == self.length else self.messages()
        shared += added
        return Prompt(shared, len(shared), self.tools if tools is None else tools)

    def extends(self, earlier: "Prompt") -> bool:
        if self.length < earlier.length:
            return False
        return self.shared is earlier.shared or self.shared[: earlier.length] == earlier.messages()


def tidied(message: Message) -> Message:
    """Clients write null for what a message lacks, and chat templates expect text or nothing."""
    return {"content": ""} | {key: value for key, value in message.items() if value is not None}


class Prompts:
    """Each decision's prompt, worked out once. A view may hold only what follows the view that it `continues`."""

    def __init__(self, contexts: dict[str, Node]) -> None:
        self._contexts = contexts
        self._known: dict[str, Prompt | None] = {}

    def of(self, context: Node) -> Prompt | None:
        """None if the view is not one of messages, or rests on one that is gone."""
        chain, name = [], context.node_id
        while name in self._contexts and name not in self._known:
            self._known[name] = None
            view = member(member(self._contexts[name].payload, "agent_visible"), "view")
            chain.append((name, view))
            name = pick(view, "continues", str, "")
        prompt = self._known.get(name) if name else Prompt([])
        for name, view in reversed(chain):
            added, tools = messages_in(view), member(view, "tools")
            if prompt and added is not None and tools != REDACTED:
                prompt = prompt.followed_by([tidied(message) for message in added], json_value(tools))
            else:
                prompt = None
            self._known[name] = prompt
        return self._known.get(context.node_id)
