"""Export one long conversation and import ATIF, each at two sizes, against `json` on the same document.

    python -m benchmarks.transcripts [TURNS]

All figures are CPU time. The larger size is eight times the smaller, so a growth of 8 is linear.
"""

import json
import random
import sys
import time
from collections.abc import Callable

from tests.client.bundle.histories import TRAIN, Past
from trajcache import bundle
from trajcache.messages import tool_call
from trajcache.records import Decision

GROWTH = 8
_SOURCE = "def check(value):\n    return value\n" * 70

Work = Callable[[], bytes]


def export(turns: int, format: str) -> Work:
    past, earlier, added = Past(), "", [{"role": "user", "content": "Fix it."}]
    branch = past.fork()
    for turn in range(turns):
        reply = {
            "role": "assistant",
            "tool_calls": [tool_call(str(turn), "bash", {"command": f"cat {turn}"})],
        }
        past.step(branch, f"cat {turn}", _SOURCE.encode())
        earlier = past.add(branch, Decision(view=added, continues=earlier, reply=reply))
        added = [reply, {"role": "tool", "tool_call_id": str(turn), "content": _SOURCE}]
    return lambda: b"".join(bundle.convert(past.of(branch, TRAIN), format))


def import_with_credentials(turns: int) -> Work:
    """Every step prints a new credential, and they all end alike."""
    dice = random.Random(0)
    printed = (
        f"SESSION_TOKEN={dice.randbytes(6).hex()}.staging.example.org\n{_SOURCE}" for _ in range(turns)
    )
    steps = [
        {"step_id": number, "source": "agent", "message": "", "observation": {"results": [{"content": text}]}}
        for number, text in enumerate(printed, 1)
    ]
    data = json.dumps({"agent": {"name": "a", "version": "1"}, "steps": steps}).encode()
    return lambda: bundle.dumps(bundle.from_atif(data))


def timed(work: Work) -> tuple[float, bytes]:
    began, written = time.process_time(), work()
    return time.process_time() - began, written


def main(turns: int = 16_000) -> None:
    print("| Work | MB | CPU | Growth | Ratio to `json` |\n|---|---|---|---|---|")
    for name, make in {
        "Export as ATIF": lambda size: export(size, "atif"),
        "Export as chat": lambda size: export(size, "chat"),
        "Import ATIF": import_with_credentials,
    }.items():
        (small, _), (large, written) = timed(make(turns // GROWTH)), timed(make(turns))
        baseline, _ = timed(lambda data=written: json.dumps(json.loads(data)).encode())
        print(
            f"| {name} | {len(written) / 1e6:.0f} | {large:.2f} s | {large / small:.1f}x | {large / baseline:.1f}x |"
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
