"""What Terminus needs to go on from any step: its conversation, and a terminal that can be checkpointed."""

import re
import shlex
from typing import Any

from harbor.llms.chat import Chat
from harbor.models.trajectories import Step

from trajcache.adapters.past_calls import calls_around_fork
from trajcache.adapters.rollout import Rollout, as_text
from trajcache.client.threads import in_thread

_RESTARTED = "The terminal has been restarted. Files are kept, and programs that were running have ended."
_WHOLE_CAPTURE = b"tmux capture-pane -p -S - "
_RECORDING = re.compile(r"^(tmux send-keys -t \S+ -- ')(asciinema rec )")
_HOOK_FOLDER = "/dev/shm/trajcache-asciinema"
# asciinema opens /dev/tty, which CRIU can copy only for a session's leader. Its Python runs this first, and so
# opens the same terminal by its own name. The shell under asciinema sees neither the folder nor the variable.
_HOOK = """
import builtins, os, shutil
shutil.rmtree(os.path.dirname(__file__), ignore_errors=True)
_, was_set, others = os.environ.pop("PYTHONPATH").partition(":")
if was_set:
    os.environ["PYTHONPATH"] = others
plain = builtins.open
builtins.open = lambda path, *more, **named: plain(os.ttyname(0) if path == "/dev/tty" else path, *more, **named)
"""


def with_recording_fit_for_checkpoints(command: str) -> str:
    """Changes only the command with which Terminus starts asciinema."""
    if not (found := _RECORDING.match(command)):
        return command
    write = f"mkdir -p {_HOOK_FOLDER} && printf %s {shlex.quote(_HOOK)} >{_HOOK_FOLDER}/sitecustomize.py"
    variable = f"PYTHONPATH={_HOOK_FOLDER}${{PYTHONPATH+:$PYTHONPATH}}"
    return f"{write} && {found[1]}{variable} {command[found.start(2) :]}"


def continue_conversation(agent: Any, rollout: Rollout, same_terminal: bool) -> None:
    """Makes the next run of a Terminus go on with the conversation that `rollout` inherits.

    Terminus has no `load_trajectory`, so this stands between its `run` and its loop. Other agents are left alone.
    """
    if not (loop := getattr(agent, "_run_agent_loop", None)):
        return

    async def continued(initial_prompt: str, chat: Chat, original_instruction: str = "") -> None:
        agent._run_agent_loop = loop
        prompt = await _restore(agent, chat, original_instruction, rollout, same_terminal)
        await loop(
            initial_prompt=prompt or initial_prompt, chat=chat, original_instruction=original_instruction
        )

    agent._run_agent_loop = continued


async def _restore(
    agent: Any, chat: Chat, instruction: str, rollout: Rollout, same_terminal: bool
) -> str | None:
    """Fills the chat, and returns the next prompt."""
    last, following = await in_thread(lambda: calls_around_fork(rollout.client, rollout.branch.id))
    # The conversation may be that of a later part of a task with several steps.
    if not last or not any(instruction in each["content"] for each in (following or last).messages[:1]):
        return None
    session, prompt = agent._session, ""
    if following:
        history, prompt = following.messages[:-1], following.messages[-1]["content"]
    else:
        kept = ("role", "content", *["reasoning_content"] * agent.options.interleaved_thinking)
        history = [*last.messages, {name: last.reply[name] for name in kept if name in last.reply}]
    if same_terminal:
        # Terminus reports what is new since the capture from which it made its last prompt.
        seen_until = (following or last).step - 1
        session._previous_buffer = await in_thread(lambda: _last_capture(rollout, seen_until))
        prompt = prompt or agent._limit_output_length(await session.get_incremental_output())
    else:
        session._previous_buffer = None
        screen = agent._limit_output_length(await session.get_incremental_output())
        prompt = "\n\n".join(filter(None, [prompt, _RESTARTED, screen]))
    if following:
        # Then the prompt asks it to confirm.
        agent._pending_completion = agent._parser.parse_response(last.reply["content"]).is_task_complete
    chat.messages[:] = history
    agent._trajectory_steps[:] = [
        Step(
            step_id=number,
            source="agent" if message["role"] == "assistant" else message["role"],
            message=message["content"],
            is_copied_context=number <= len(history) or None,
        )
        for number, message in enumerate([*history, {"role": "user", "content": prompt}], 1)
    ]
    return prompt


def _last_capture(rollout: Rollout, until: int) -> str | None:
    for entry in reversed(rollout.client.log(rollout.branch.at(until), output=False)):
        if entry.action.argv and entry.action.argv[-1].startswith(_WHOLE_CAPTURE):
            (captured,) = rollout.client.log(rollout.branch.at(entry.result.index), last=1)
            return as_text(captured.result.stdout)
    return None
