"""SWE-agent, which records each step twice: in `trajectory`, and as messages in `history`."""

from itertools import pairwise
from typing import Any

from msgspec import Struct

from trajcache.text.documents import convert
from trajcache.trajectories.recorded import Rollout, Said, shell_call, task_of, text_of


class _Step(Struct):
    action: str
    observation: str | None = None


class _Message(Said):
    action: str | None = None


class _Run(Struct):
    trajectory: list[_Step] | None = None
    history: list[_Message] = []


def read_swe_agent(record: Any, where: str) -> Rollout:
    run = convert(record, _Run, where)
    steps = run.trajectory or [
        _Step(message.action, text_of(answer.content) if answer.role in ("user", "tool") else None)
        for message, answer in pairwise([*run.history, _Message()])
        if message.action and not message.is_demo
    ]
    calls = [shell_call(step.action.rstrip(), step.observation) for step in steps if step.action]
    return Rollout(task_of(run.history), calls)
