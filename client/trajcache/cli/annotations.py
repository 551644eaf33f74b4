"""trajctl annotations: what each tool promises, and whether the promises agree."""

import json
from collections.abc import Mapping
from pathlib import Path

import click
import msgspec

from trajcache.annotations import Different, Same, Tool
from trajcache.cli.frame import Session, group
from trajcache.cli.schemas import MODELS, json_schema
from trajcache.tools import Toolbox

_HEADER = ("TOOL", "MUTATES", "IDEMPOTENT", "DETERMINISTIC", "COMMUTES WITH", "UNDOES", "NOTES")
_WORDS = {True: "yes", False: "no", None: "-"}
_file = click.argument("file", required=False, type=click.Path(path_type=Path))


@group(invoke_without_command=True)
def annotations(session: Session) -> None:
    """Show and check tool annotations. With no command, show the daemon's.

    Examples:
      trajctl annotations
      trajctl annotations check examples/agent-tools.json
    """
    if click.get_current_context().invoked_subcommand is None:
        _show(session, _toolbox(session, None))


@annotations.command()
@_file
def show(session: Session, file: Path | None) -> None:
    """List the claims of the daemon's tools, or of an annotations file or MCP tool list. "-" is undeclared.

    With --json, print an annotations file, which is how to turn an MCP list into one.

    Examples:
      trajctl annotations show examples/agent-tools.json
      trajctl annotations show mcp-tools.json --json > tools.json
    """
    _show(session, _toolbox(session, file))


@annotations.command()
@_file
def check(session: Session, file: Path | None) -> int:
    """Check a file, or the daemon's tools. Exits with 1 if claims contradict each other, 2 if it is malformed.

    Examples:
      trajctl annotations check examples/agent-tools.json
    """
    toolbox = _toolbox(session, file)
    found = toolbox.claims.contradictions
    summary = f"{len(toolbox.tools)} tools, no contradictions"
    session.answer({"tools": len(toolbox.tools), "contradictions": found}, *[*map(str, found)] or [summary])
    return int(bool(found))


@annotations.command()
@click.argument("kind", type=click.Choice(list(MODELS)), default="annotations")
def schema(session: Session, kind: str) -> None:
    """Print the JSON Schema of annotations files, or of recipes.

    Examples:
      trajctl annotations schema recipe > recipe.schema.json
    """
    found = json_schema(kind)
    session.answer(found, *json.dumps(found, indent=2).splitlines())


def _toolbox(session: Session, file: Path | None) -> Toolbox:
    return session.client.toolbox() if file is None else Toolbox.load(file)


def _show(session: Session, toolbox: Toolbox) -> None:
    rows = [_row(name, tool, name in toolbox.distrusted) for name, tool in sorted(toolbox.tools.items())]
    session.table(msgspec.json.decode(toolbox.to_json()), rows, _HEADER)
    for contradiction in toolbox.claims.contradictions:
        session.note(f"contradiction: {contradiction}")


def _row(name: str, tool: Tool, quarantined: bool) -> list[str]:
    notes = {
        "quarantined": quarantined,
        "has no run": tool.run is None and name != "exec",
        f"reuse {tool.reuse}": tool.reuse,
        "volatile output": tool.volatile,
    }
    return [
        name,
        *(_WORDS[claim] for claim in (tool.mutates, tool.idempotent, tool.deterministic)),
        _relations(tool.commutations),
        _relations(tool.inverses),
        ", ".join(note for note, applies in notes.items() if applies),
    ]


def _relations(claims: Mapping[str, bool | Different | Same]) -> str:
    def words(other: str, claim: bool | Different | Same) -> str:
        if isinstance(claim, Different):
            return f"{other} (different {', '.join(claim.mine)})"
        if isinstance(claim, Same):
            return f"{other} (same {', '.join(mine for mine, _ in claim.pairs)})"
        return other if claim else f"not {other}"

    return ", ".join(words(*each) for each in claims.items()) or "-"
