"""What the transcript formats share: the trail back to the Bundle, and each rollout's judgements."""

from collections import defaultdict
from itertools import pairwise
from typing import Any

from trajcache.bundle.draft import TOOL
from trajcache.bundle.model import Bundle, OutcomeRow
from trajcache.bundle.turns import Rollouts, Turn, bindings_along
from trajcache.bundle.values import as_text, pick, plain


def origin_of(bundle: Bundle, dropped: list[str]) -> dict[str, Any]:
    # As text: Arrow takes a file's types from its first lines, and an empty list there has none.
    omissions = "; ".join(bundle.completeness.material_omissions)
    return {
        "source_trajectory_id": bundle.trajectory_id,
        "adapter": TOOL,
        "completeness": plain(bundle.completeness) | {"material_omissions": omissions},
        "rights": plain(bundle.rights),
        "dropped": dropped,
    }


def place_of(rollout: str, path: list[Turn]) -> dict[str, Any]:
    """Which other rollouts this one goes with: those of its job, of its task, and that share its past."""
    bound = bindings_along(path)
    branches = [turn.node for turn in path if turn.node.kind == "branch"]
    forks = [f"{parent.node_id}@{pick(fork.payload, 'step', int, 0)}" for parent, fork in pairwise(branches)]
    return {
        "rollout": rollout,
        "job": as_text(bound.get("job") or ""),
        "task": as_text(bound.get("task") or ""),
        "root": branches[0].node_id if branches else rollout,
        "forked_from": forks[-1] if forks else "",
        "bindings": bound,
    }


class Judgements:
    """Outcomes, verifier results and rewards by rollout, kept apart and without the superseded ones."""

    def __init__(self, bundle: Bundle, rollouts: Rollouts) -> None:
        self._rewards = rollouts.rewards
        self.outcomes: dict[str, list[OutcomeRow]] = defaultdict(list)
        for outcome in bundle.outcomes:
            if outcome.outcome_id not in rollouts.superseded:
                self.outcomes[outcome.scope].append(outcome)
        self.verdicts = {result.asserted_at_node: result for result in bundle.verifier_results}

    def of(self, rollout: str, path: list[Turn]) -> dict[str, Any]:
        checks = (self.verdicts.get(node.node_id) for turn in path for node in turn.attached)
        branches = {turn.node.node_id for turn in path if turn.node.kind == "branch"}
        of_steps = [
            reward
            for turn in path
            if turn.node.kind == "decision" and turn.node.node_id != rollout
            for reward in self._rewards.get(turn.node.node_id, ())
            # A sibling's credit for a step that the two share is not this rollout's.
            if reward.scope in branches or not branches
        ]
        return {
            "reward": self._reward(rollout),
            "outcomes": plain(self.outcomes.get(rollout, [])),
            "verifier_results": [
                {key: value for key, value in plain(check).items() if key != "output"}
                for check in checks
                if check
            ],
            "rewards": plain([*self._rewards.get(rollout, ()), *of_steps]),
        }

    def _reward(self, rollout: str) -> float | None:
        """The rollout's one number: its only scalar reward, or among several the one called `reward`."""
        scalars = [each for each in self._rewards.get(rollout, ()) if each.signal_type == "scalar"]
        chosen = scalars if len(scalars) == 1 else [each for each in scalars if each.policy == "reward"]
        return (
            float(chosen[0].value) if len(chosen) == 1 and isinstance(chosen[0].value, int | float) else None
        )
