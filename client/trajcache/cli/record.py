"""trajctl record: what only the caller knows about a rollout."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

from trajcache import records
from trajcache.cli.actions import F, action_options, pairs, read_action
from trajcache.cli.frame import Session, complete_target, group, target_argument
from trajcache.cli.session import plain
from trajcache.messages import assistant_message, gist_of
from trajcache.records import Body, Record
from trajcache.text import documents

_LIKE_JSON = re.compile(r"""\s*(\{\s*["'}]|\[\s*[-\d"'{\[\]]|".*"\s*$)""", re.DOTALL)


def _json(text: str, where: str, or_text: bool = False) -> Any:
    """JSON as typed, or from @FILE or @-. With `or_text`, what does not begin like JSON is a string."""
    data = os.fsencode(text)
    if text.startswith("@"):
        where = text[1:]
        data = (
            sys.stdin.buffer.read(documents.MOST_BYTES) if text == "@-" else documents.read_bytes(Path(where))
        )
    elif or_text and text != "null" and not _LIKE_JSON.match(text):
        return text
    value = documents.parse(data, where)
    documents.check_values(value, where)
    return value


def _json_option(name: str, help: str, or_text: bool = False) -> Callable[[F], F]:
    def read(context: click.Context, option: click.Parameter, text: str | None) -> Any:
        return None if text is None else _json(text, name, or_text)

    return click.option(name, metavar="TEXT|JSON" if or_text else "JSON", callback=read, help=help)


_supersedes = click.option(
    "--supersedes", metavar="RECORD", default="", help="The record that this corrects."
)
_producer = click.option("--producer", default="caller", metavar="NAME", help="Who says so.")
_evidence = click.option(
    "--evidence", multiple=True, metavar="REF", help="A record id, or any other reference."
)
_version = click.option("--version", required=True, help="Change it whenever the meaning changes.")
_verifier = click.option("--name", "verifier", required=True, help="The verifier's name.")
_property = click.option("--property", "checked_property", required=True, help="What a pass means.")


def _data(record: Record) -> dict[str, Any]:
    return {"kind": record.kind, **plain(record)}


def _add(session: Session, target: str, body: Body, supersedes: str) -> None:
    added = session.client.records.add(target, body, supersedes=supersedes)
    session.answer(_data(added), added.id)


@group()
def record(session: Session) -> None:
    """Add to a branch's history what only you know. Each subcommand prints the new record's id.

    TARGET is a branch, or one of its steps: BRANCH@N or BRANCH@last. Records are never changed; correct one with
    --supersedes. Give JSON as it is, as @FILE, or as @- for standard input.

    Examples:
      trajctl record bind "$branch" task=fix-parser model=small-1
      result=$(trajctl record verify "$branch" --name tests --version 1 --property 'tests pass' -- make test)
      trajctl record reward "$branch" 1.0 --policy tests --version 1 --source "$result"
    """


@record.command()
@target_argument
@click.argument("values", nargs=-1, required=True, metavar="NAME=VALUE...")
@_supersedes
def bind(session: Session, target: str, values: tuple[str, ...], supersedes: str) -> None:
    """Name the task, model, harness and decoding that a rollout runs under. Forks inherit them.

    A value is text or JSON. null says that there is no such thing.

    Examples:
      trajctl record bind "$branch" task=fix-parser model=small-1 'decoding={"temperature": 0.7}'
    """
    given = {name: _json(text, name, or_text=True) for name, text in pairs(values, "NAME=VALUE").items()}
    _add(session, target, records.Binding(given), supersedes)


@record.command()
@target_argument
@_json_option("--view", "All that the agent saw, such as its chat messages.", or_text=True)
@click.option("--reconstructed", is_flag=True, help="The view was put together afterwards.")
@_json_option("--runtime-view", "What only the harness knew.", or_text=True)
@click.option("--read", "read_set", multiple=True, metavar="NAME", help="Something that the agent read.")
@click.option("--message", default="", help="What the model answered, if that was text alone.")
@_json_option("--reply", "The model's whole assistant message, with its tool calls.", or_text=True)
@click.option("--steps", type=click.IntRange(0), default=1, help="How many steps it caused. [default: 1]")
@click.option(
    "--continues", default="", metavar="RECORD", help="--view has only what follows this one's view."
)
@_json_option("--prompt-token-ids", "The prompt's tokens, as a list.")
@_json_option("--token-ids", "The reply's tokens, as a list.")
@_json_option("--logprobs", "A log probability for each of the reply's tokens.")
@click.option("--reasoning-summary", default="", help="The model's own account, kept as model output.")
@click.option("--actor", default="agent", metavar="NAME", help="Who decided.")
@_json_option("--proposal", "An action that never ran.", or_text=True)
@click.option("--denied", default="", metavar="REASON", help="Why the proposal was turned down.")
@click.option("--caused-by", multiple=True, metavar="REF", help="An earlier record, or an outside event.")
@_supersedes
def decision(session: Session, target: str, supersedes: str, **fields: Any) -> None:
    """Record what the agent saw and said at a step: BRANCH@N, BRANCH@last, or BRANCH@next before it runs.

    Examples:
      trajctl record decision "$branch@last" --view @messages.json --reply @answer.json
      trajctl record decision "$branch" --steps 0 --view @messages.json --reply 'All done.'
      trajctl record decision "$branch" --proposal 'git push --force' --denied 'no pushes'
    """
    _add(session, target, records.Decision(**fields), supersedes)


@record.command()
@target_argument
@click.argument("status")
@click.option(
    "--authority", required=True, type=click.Choice(get_args(records.Authority)), help="Whose word it is."
)
@_producer
@click.option("--terminal/--interim", default=True, help="Whether the rollout has ended. By default it has.")
@click.option("--reason", default="", help="Why it ended.")
@_json_option("--budget", "What it was allowed and what it used.")
@_json_option("--value", "The result itself.", or_text=True)
@_evidence
@_supersedes
def outcome(session: Session, target: str, supersedes: str, **fields: Any) -> None:
    """Record one party's claim about how a rollout went.

    Examples:
      trajctl record outcome "$branch" succeeded --authority agent --reason submitted
    """
    _add(session, target, records.Outcome(**fields), supersedes)


@record.command()
@target_argument
@_verifier
@_version
@_property
@_supersedes
@action_options
def verify(
    session: Session,
    target: str,
    verifier: str,
    version: str,
    checked_property: str,
    supersedes: str,
    **action: Any,
) -> None:
    """Run a verifier on a throwaway fork, never from the cache, and record its result.

    The command's exit code 0 is a pass. trajctl exits 0 once the result is recorded, whatever it is.

    Examples:
      trajctl record verify "$branch" --name tests --version 1 --property 'the unit tests pass' -- make test
    """
    added = session.client.records.run_verifier(
        target,
        verifier=verifier,
        version=version,
        checked_property=checked_property,
        supersedes=supersedes,
        **read_action(action),
    )
    if not session.json and isinstance(added.body, records.VerifierResult) and (run := added.body.run):
        session.relay("stderr", run.stdout + run.stderr)
        session.note(f"{verifier}: {added.body.status} (exit code {run.exit_code})")
    session.answer(_data(added), added.id)


@record.command()
@target_argument
@click.argument("status", type=click.Choice(get_args(records.VerifierStatus)), metavar="STATUS")
@_verifier
@_version
@_property
@_json_option("--output", "What the verifier gave.", or_text=True)
@_evidence
@_supersedes
def result(session: Session, target: str, supersedes: str, **fields: Any) -> None:
    """Record the result of a verifier that ran elsewhere, or withdraw an earlier result.

    STATUS is pass, fail, indeterminate, error or invalidated.

    Examples:
      trajctl record result "$branch" pass --name judge --version 3 --property 'the patch is readable'
    """
    _add(session, target, records.VerifierResult(**fields), supersedes)


# A negative reward is a value, not an option.
@record.command(context_settings={"ignore_unknown_options": True})
@target_argument
@click.argument("value")
@click.option("--policy", required=True, help="The reward policy's name.")
@_version
@click.option("--source", "sources", multiple=True, required=True, metavar="RECORD", help="What it rests on.")
@click.option(
    "--type", "signal_type", default="scalar", help="scalar (the default), vector, label and so on."
)
@click.option("--aggregation", default="none", help="How the sources were combined.")
@click.option(
    "--timing", type=click.Choice(get_args(records.Timing)), help="By default, online until the end."
)
@_producer
@_supersedes
def reward(session: Session, target: str, value: str, supersedes: str, **fields: Any) -> None:
    """Record a reward for a whole rollout, or with BRANCH@N for one step.

    Each source is an outcome, a verifier result or another reward.

    Examples:
      trajctl record reward "$branch" 1.0 --policy tests --version 1 --source "$result"
      trajctl record reward "$branch@2" -0.1 --policy step-cost --version 1 --source "$result"
    """
    amount: Any
    try:
        amount = int(value) if value.lstrip("+-").isdigit() else float(value)
    except ValueError:
        amount = _json(value, "VALUE", or_text=True)
    _add(session, target, records.Reward(value=amount, **fields), supersedes)


@record.command("list")
@click.argument("branch", shell_complete=complete_target)
def list_(session: Session, branch: str) -> None:
    """List a branch's own records, oldest first.

    Examples:
      trajctl record list "$branch" --json
    """
    found = session.client.records.list(branch)
    corrections = {each.supersedes: f"superseded by {each.id}" for each in found}
    rows = [(each.id, each.step, each.kind, _gist(each.body), corrections.get(each.id, "")) for each in found]
    session.table([_data(each) for each in found], rows, ("RECORD", "STEP", "KIND", "SAYS", ""))


def _gist(body: Body) -> str:
    match body:
        case records.Binding():
            text = ", ".join(body.values)
        case records.Decision():
            said = gist_of(assistant_message(body.reply)) if body.reply is not None else body.message
            text = said if body.proposal is None else f"never ran: {body.proposal}"
        case records.Outcome():
            text = f"{body.authority}: {body.status}"
        case records.VerifierResult():
            text = f"{body.verifier}: {body.status}"
        case records.Reward():
            text = f"{body.policy}: {body.value}"
    return text[:80]
