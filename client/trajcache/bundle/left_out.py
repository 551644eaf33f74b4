"""What training data leaves out, said so that the user can record it next time."""

from collections import Counter
from typing import Literal

from trajcache.errors import Refused

Gap = Literal["reply", "prompt", "masked", "rollout"]

_EXPLANATIONS: dict[Gap, str] = {
    "reply": (
        "steps left out because the model's reply was not recorded: {}; record it with "
        "`trajctl record decision --reply`, or give a step that no model chose `--owner harness`"
    ),
    "prompt": (
        "turns left out because their State View was not recorded: {}; record it with "
        "`trajctl record decision --view`, or pass --reconstruct-views"
    ),
    "masked": "turns not trained on because a credential or other text is masked in them: {}",
    "rollout": "rollouts left out because they have no turn to write: {}",
}


class LeftOut(Counter[Gap]):
    def notes(self) -> list[str]:
        return [text.format(self[gap]) for gap, text in _EXPLANATIONS.items() if self[gap]]

    def refusal(self) -> Refused:
        return Refused("; ".join(["there is no turn of the model's to train on", *self.notes()[:1]]))
