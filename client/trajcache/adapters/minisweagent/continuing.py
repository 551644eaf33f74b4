"""Going on from a saved trajectory, with its conversation and its files as they were after one turn."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from minisweagent.agents.default import DefaultAgent
from minisweagent.models import get_model
from minisweagent.utils.serialize import recursive_merge
from msgspec import Struct

from trajcache.adapters.minisweagent.environment import Environment
from trajcache.client.host_files import replacing
from trajcache.errors import InvalidInput
from trajcache.messages import Message
from trajcache.text.documents import MOST_TRAJECTORY_BYTES, load


class Past(Struct, frozen=True):
    """A trajectory up to the end of a turn."""

    messages: list[Message]
    point: str
    origin: str
    config: dict[str, Any]

    @classmethod
    def load(cls, path: Path, turn: int | None = None) -> "Past":
        """A turn is a reply with commands, counted from 1. By default, the last whose commands all ran."""
        saved = load(path, MOST_TRAJECTORY_BYTES)
        try:
            info, messages = saved["info"], saved["messages"]
            origin, config = info["trajcache"]["origin"], info["config"]
            ends = _turn_ends(messages, origin)
            config = {
                "agent": {key: value for key, value in config["agent"].items() if key != "output_path"},
                "environment": dict(config["environment"]),
                "model": config["model"] | {"model_class": config["model_type"]},
            }
        except (KeyError, TypeError, AttributeError):
            raise InvalidInput(
                f"{path} is not a trajectory of mini-swe-agent in a TrajCache environment"
            ) from None
        if turn is not None and turn not in ends:
            raise InvalidInput(f"{path} has no finished turn {turn}; its last is {max(ends)}")
        length, point = ends[max(ends) if turn is None else turn]
        return cls(messages[:length], point, origin, config)

    def environment(self, options: Mapping[str, Any]) -> Environment:
        environment = Environment(**{**options, "state": self.point})
        environment.origin, environment.recording.inherited = self.origin, len(self.messages)
        return environment


def _turn_ends(messages: list[Message], origin: str) -> dict[int, tuple[int, str]]:
    """For each finished turn, the number of messages up to its end and the target for its files."""
    ends = {0: (0, origin)}
    turn = waiting = 0
    for length, message in enumerate(messages, 1):
        extra = message.get("extra", {})
        if extra.get("actions"):
            turn, waiting = turn + 1, len(extra["actions"])
        elif "trajcache" in extra:
            if not (waiting := waiting - 1):
                ends[turn] = (length, extra["trajcache"]["point"])
        elif turn == 0 and message.get("role") != "exit":
            ends[0] = (length, origin)
    return ends


class ContinuingAgent(DefaultAgent):
    """Takes up `past`, if there is one, in place of the opening messages. Its calls count against the limits."""

    def __init__(self, *arguments: Any, past: Past | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._past = past

    def query(self) -> Message:
        if past := self._past:
            self._past, self.messages = None, list(past.messages)
            costs = [each["extra"]["cost"] for each in self.messages if "cost" in each.get("extra", {})]
            self.n_calls, self.cost = len(costs), sum(costs)
        return super().query()

    def _render_template(self, template: str) -> str:
        # The opening messages are about to be replaced, and their variables may no longer be known.
        return "" if self._past else super()._render_template(template)

    def save(self, path: Path | None, *extra: dict[str, Any]) -> dict[str, Any]:
        """Whole or not at all, so that a crash leaves a trajectory to resume from."""
        data = self.serialize(*extra)
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(json.dumps(data, indent=2).encode())
        return data


def continued(
    trajectory: str | os.PathLike[str],
    turn: int | None = None,
    *,
    config: Mapping[str, Any] | None = None,
    model: Any = None,
) -> ContinuingAgent:
    """An agent on a new branch, ready to `run()`. `config` is merged over the trajectory's own."""
    past = Past.load(Path(trajectory), turn)
    merged = recursive_merge(past.config, dict(config or {}))
    merged["environment"].pop("environment_class", None)
    model = model or get_model(config=merged["model"])
    return ContinuingAgent(model, past.environment(merged["environment"]), past=past, **merged["agent"])
