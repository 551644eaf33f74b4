"""Samples that go on from a log, with the conversation and the files as they were after one turn."""

import os
from collections.abc import Iterator

from inspect_ai.dataset import Sample
from inspect_ai.log import EvalSample, read_eval_log, recover_eval_log
from inspect_ai.model import ChatMessage

from trajcache.adapters.inspect.recording import SOURCE
from trajcache.adapters.inspect.sandbox import STATE_KEY
from trajcache.errors import InvalidInput


def continuations(
    log: str | os.PathLike[str],
    turn: int | None = None,
    *,
    sample: str | int | None = None,
    epoch: int | None = None,
) -> list[Sample]:
    """One sample for each in the log, or for those chosen, that keeps its first `turn` turns.

    A turn is a reply of the model with its tool calls. With no `turn`, each starts at its last model call.
    The log of a run that crashed is recovered first.
    """
    path = os.fspath(log)
    if read_eval_log(path, header_only=True).status == "started":
        path = recover_eval_log(path, cleanup=False).location
    found = [
        _continuation(each, turn, path)
        for each in read_eval_log(path, resolve_attachments=True).samples or []
        if (sample is None or str(sample) == str(each.id)) and epoch in (None, each.epoch)
    ]
    if not found:
        raise InvalidInput(f"{path} has no such sample")
    return found


def _continuation(sample: EvalSample, turn: int | None, path: str) -> Sample:
    starts, name = list(_turn_starts(sample)), f"{path}: sample {sample.id}, epoch {sample.epoch}"
    if not starts:
        raise InvalidInput(f"{name} made no model call in a TrajCache sandbox")
    if turn is not None and not 0 <= turn < len(starts):
        raise InvalidInput(f"{name} can be continued after turns 0 to {len(starts) - 1}, not {turn}")
    turn = len(starts) - 1 if turn is None else turn
    messages, point = starts[turn]
    return Sample(
        id=f"{sample.id}/{sample.epoch}@{turn}",
        input=messages,
        choices=sample.choices,
        target=sample.target,
        metadata=sample.metadata | {STATE_KEY: point},
        sandbox=sample.sandbox,
    )


def _turn_starts(sample: EvalSample) -> Iterator[tuple[list[ChatMessage], str]]:
    point, failed = "", False
    for event in sample.events:
        if event.event == "info" and event.source == SOURCE:
            # Tool calls that overlap may report out of order.
            point = max(point, event.data["point"], key=lambda each: int(each.partition("@")[2] or -1))
        elif event.event == "model" and event.origin == "agent" and point:
            # A call that is tried again after an error is the same turn.
            if not failed:
                yield event.input, point
            failed = bool(event.error)
