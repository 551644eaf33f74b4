"""The model's calls that led to where a continued rollout starts, read back from the records."""

from typing import NamedTuple

from trajcache.adapters.recording import ASIDE
from trajcache.client.blocking import Client
from trajcache.messages import Message, assistant_message, messages_in
from trajcache.records import Decision


class PastCall(NamedTuple):
    """`step` is the first that it caused."""

    step: int
    messages: list[Message]
    reply: Message


def calls_around_fork(client: Client, fork: str) -> tuple[PastCall | None, PastCall | None]:
    """The last call that the fork inherits, and the one that came right after the step that it was made from."""
    info = client.describe(fork).branch
    assert info
    forked_at = inherited = info.forked_at
    following = None
    while info and info.parent:
        inherited = min(inherited, info.forked_at)
        decisions = {
            record.id: (record.step, record.body)
            for record in client.records.list(info.parent, kinds=("decision",))
            if isinstance(record.body, Decision)
        }
        calls = [
            (step, body)
            for step, body in decisions.values()
            if body.reply is not None and body.runtime_view != ASIDE and messages_in(body.view) is not None
        ]
        if inherited == forked_at and not following:
            following = next((_whole(*call, decisions) for call in calls if call[0] == forked_at + 1), None)
        if past := [call for call in calls if call[0] <= inherited]:
            return _whole(*past[-1], decisions), following
        info = client.describe(info.parent).branch
    return None, following


def _whole(step: int, last: Decision, decisions: dict[str, tuple[int, Decision]]) -> PastCall:
    chain = [last]
    while chain[-1].continues:
        chain.append(decisions[chain[-1].continues][1])
    messages = [message for each in reversed(chain) for message in messages_in(each.view) or ()]
    return PastCall(step, messages, assistant_message(last.reply))
