"""Which format a record is in, and its reader."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from trajcache.trajectories.atif import read_atif
from trajcache.trajectories.chat import is_chat, read_chat
from trajcache.trajectories.claude_code import is_claude_line, read_claude_code
from trajcache.trajectories.codex import is_codex_line, read_codex
from trajcache.trajectories.openhands import is_event_list, read_openhands
from trajcache.trajectories.recorded import Rollout
from trajcache.trajectories.swe_agent import read_swe_agent

# Each is given the record, its place for messages, and its file.
READERS: dict[str, Callable[[Any, str, Path], Rollout | None]] = {
    "ATIF": read_atif,
    "OpenAI messages": lambda record, where, _: read_chat(record, where),
    "mini-swe-agent": lambda record, where, _: read_chat(record, where, is_mini=True),
    "SWE-agent": lambda record, where, _: read_swe_agent(record, where),
    "OpenHands events": lambda record, where, _: read_openhands(record, where),
    "Claude Code": read_claude_code,
    "Codex": lambda record, where, _: read_codex(record, where),
}
ATIF, OPENAI, MINI_SWE_AGENT, SWE_AGENT, OPENHANDS, CLAUDE_CODE, CODEX = READERS


def recognize(record: Any) -> str | None:
    if isinstance(record, list):
        return _recognize_lines(record)
    if not isinstance(record, dict):
        return None
    if str(record.get("schema_version")).startswith("ATIF"):
        return ATIF
    if isinstance(record.get("messages"), list):
        return MINI_SWE_AGENT if "mini-swe-agent" in str(record.get("trajectory_format")) else OPENAI
    steps, history = record.get("trajectory"), record.get("history")
    if isinstance(steps, list) and not is_chat(steps):
        return SWE_AGENT
    if is_event_list(history):
        return OPENHANDS
    if is_chat(history) and any(isinstance(each, dict) and "action" in each for each in record["history"]):
        return SWE_AGENT
    return OPENAI if any(map(is_chat, record.values())) else None


def _recognize_lines(lines: list[Any]) -> str | None:
    if is_chat(lines):
        return OPENAI
    if is_event_list(lines):
        return OPENHANDS
    if any(map(is_claude_line, lines)):
        return CLAUDE_CODE
    return CODEX if any(map(is_codex_line, lines)) else None
