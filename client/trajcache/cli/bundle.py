"""trajctl bundle: work on Agent Trajectory files. None of it needs a daemon."""

import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from trajcache import bundle as bundles
from trajcache.bundle import Bundle, Episode, InvalidBundle, Report, Rights
from trajcache.bundle.formats import FORMATS
from trajcache.bundle.reading import MAX_BYTES
from trajcache.bundle.redaction import CONTENT
from trajcache.bundle.values import as_text, plain
from trajcache.cli.actions import size_option
from trajcache.cli.frame import Session, group
from trajcache.client.host_files import replacing
from trajcache.errors import InvalidInput

_PATH = click.Path(path_type=Path, allow_dash=True)
_file = click.argument("file", type=_PATH)
_output = click.option("-o", "--output", default="-", metavar="FILE", help="By default, standard output.")
max_bytes = click.option(
    "--max-bytes",
    default=str(MAX_BYTES),
    metavar="SIZE",
    callback=size_option,
    help="Refuse a larger file. By default 1G.",
)


def _input(file: Path) -> Path:
    return Path("/dev/stdin") if str(file) == "-" else file


def _words(lists: Iterable[str]) -> list[str]:
    return [word.strip() for listed in lists for word in listed.split(",") if word.strip()]


def load(file: Path, max_bytes: int) -> Bundle:
    try:
        return bundles.load(_input(file), max_bytes=max_bytes)
    except InvalidBundle as error:
        raise InvalidInput(f"{file}: {error}") from None


def _checked(file: Path, max_bytes: int) -> Report:
    report = bundles.validate(_input(file), max_bytes=max_bytes)
    if report.errors:
        raise InvalidInput(f"{file}: {report.errors[0]}")
    return report


def write(session: Session, output: str, pieces: Iterable[bytes]) -> None:
    if output == "-":
        if sys.stdout.isatty():
            raise click.UsageError("name a file with -o, or use a pipe")
        for piece in pieces:
            session.relay("stdout", piece)
        return
    with replacing(output) as file:
        size = sum(map(file.write, pieces))
    session.answer({"path": output, "size": size})


@group()
def bundle(session: Session) -> None:
    """Check, read and transform Bundles. A file is only data: nothing in it is run or fetched.

    Examples:
      trajctl export "$branch" --format bundle -o rollout.json
      trajctl bundle validate rollout.json
      trajctl bundle redact rollout.json --content outputs -o shared.json
    """


@bundle.command()
@_file
@click.option("--source", type=_PATH, help="The Bundle that FILE was made from, to compare rights with.")
@click.option("--signer", type=_PATH, metavar="KEY", help="Require FILE.sig to be by this public key (PEM).")
@max_bytes
def validate(session: Session, file: Path, source: Path | None, signer: Path | None, max_bytes: int) -> int:
    """Check a Bundle or an Episode. Exits 0 if it is valid, and 1 if not.

    Examples:
      trajctl bundle validate rollout.json
      trajctl bundle validate shared.json --source rollout.json
    """
    original = load(source, max_bytes) if source else None
    report = bundles.validate(_input(file), source=original, max_bytes=max_bytes)
    signature = file.parent / f"{file.name}.sig"
    if report.valid and signer:
        from trajcache.bundle.signing import check_signature

        try:
            check_signature(report.digest, signature, signer)
        except InvalidBundle as error:
            report = Report([error.problem])
    if not session.json:
        for problem in report.errors:
            session.note(f"{file}: {problem}")
        for problem in report.warnings:
            session.note(f"{file}: warning: {problem}")
        if report.valid and not signer and signature.exists():
            session.note(f"{signature} was not checked; name a key that you trust with --signer")
    data = {
        "valid": report.valid,
        "errors": report.errors,
        "warnings": report.warnings,
        "digest": report.digest,
    }
    session.answer(data, "valid" if report.valid else "invalid")
    return int(not report.valid)


@bundle.command()
@_file
@click.option("--node", metavar="ID", help="Show one node, with its causes and effects.")
@max_bytes
def show(session: Session, file: Path, node: str | None, max_bytes: int) -> None:
    """Say what a Bundle or an Episode holds, what it leaves out, and what it may be used for.

    Examples:
      trajctl bundle show rollout.json
      trajctl bundle show rollout.json --node "$branch/1/observation"
    """
    report = _checked(file, max_bytes)
    if isinstance(report.document, Bundle):
        facts = (
            _node(report.document, node) if node else _summary(report.document) | {"digest": report.digest}
        )
    elif node or not report.document:
        raise InvalidInput("an Episode has no nodes; look in its source Bundle")
    else:
        facts = _episode_summary(report.document) | {"digest": report.digest}
    rows = (
        (name.replace("_", " ") if not at else "", as_text(item))
        for name, value in facts.items()
        for at, item in enumerate((value or ["none"]) if isinstance(value, list) else [value])
    )
    session.table(facts, rows)


def _summary(found: Bundle) -> dict[str, Any]:
    kinds = Counter(node.kind for node in found.nodes)
    return {
        "trajectory": found.trajectory_id,
        "made_by": f"{found.source.implementation} {found.source.exporter_version}",
        "profiles": found.profiles,
        "selection": found.scope.selection,
        "completeness": found.completeness.status,
        "because": found.completeness.reason,
        "omissions": found.completeness.material_omissions,
        "rights": found.rights.granted,
        "bindings": [
            f"{name}: {', '.join(values) or 'none'}" for name, values in sorted(found.bindings.items())
        ],
        "nodes": [f"{kind}: {count}" for kind, count in kinds.items()],
        "edges": len(found.edges),
        "states": len(found.states),
        "outcomes": [f"{each.scope}: {each.status} ({each.authority_class})" for each in found.outcomes],
        "verifier_results": [f"{each.verifier}: {each.status}" for each in found.verifier_results],
        "rewards": [f"{r.attribution_target}: {as_text(r.value)} ({r.policy})" for r in found.reward_records],
        "operations": found.transform.operations,
    }


def _episode_summary(found: Episode) -> dict[str, Any]:
    views = Counter(transition.state_view.availability for transition in found.transitions)
    return {
        "episode": found.episode_id,
        "source": found.source_trajectory_id,
        "selection": found.selection,
        "termination": found.termination,
        "rights": found.rights.granted,
        "transitions": len(found.transitions),
        "state_views": [f"{kind}: {count}" for kind, count in views.items()],
        "rewards": len(found.reward_refs),
    }


def _node(found: Bundle, name: str) -> dict[str, Any]:
    if not (node := next((node for node in found.nodes if node.node_id == name), None)):
        raise InvalidInput(f"the Bundle has no node {name!r}")
    edges = [edge for edge in found.edges if name in (edge.cause, edge.effect)]
    return dict(plain(node)) | {
        "causes": [f"{edge.relation} {edge.cause}" for edge in edges if edge.effect == name],
        "effects": [f"{edge.relation} {edge.effect}" for edge in edges if edge.cause == name],
    }


@bundle.command()
@_file
@click.option("--content", multiple=True, metavar="CLASS", help=f"Take out all {', '.join(CONTENT)}.")
@click.option("--node", "nodes", multiple=True, metavar="ID", help="Take out one node's content.")
@click.option("--text", "texts", multiple=True, help="Mask this text, also where it is encoded.")
@click.option("--pattern", "patterns", multiple=True, metavar="REGEX", help="Mask what matches.")
@click.option("--rights", multiple=True, metavar="RIGHT,...", help="Keep only these rights.")
@_output
@max_bytes
def redact(
    session: Session,
    file: Path,
    content: tuple[str, ...],
    rights: tuple[str, ...],
    output: str,
    max_bytes: int,
    **places: Any,
) -> None:
    """Write a copy with content replaced by [REDACTED]. The graph keeps its shape. Credentials always go.

    Examples:
      trajctl bundle redact rollout.json --content outputs,views -o shared.json
      trajctl bundle redact rollout.json --pattern '[a-z.]+@example.org' --rights retention -o shared.json
    """
    kept = Rights.only(_words(rights)) if rights else None
    redacted = bundles.redact(load(file, max_bytes), content=_words(content), rights=kept, **places)
    write(session, output, bundles.convert(redacted, "bundle"))


@bundle.command()
@_file
@click.option("--format", required=True, type=click.Choice(FORMATS), help="bundle is the reference form.")
@click.option("--rollout", metavar="BRANCH", help="For atif, which holds only one.")
@click.option("--reconstruct-views", is_flag=True, help="Train on turns whose State View was not recorded.")
@_output
@max_bytes
def convert(session: Session, file: Path, output: str, max_bytes: int, **options: Any) -> None:
    """Write a Bundle in another format. episode and chat need the training right.

    Examples:
      trajctl bundle convert rollout.json --format atif -o trajectory.json
    """
    if options["rollout"] and options["format"] != "atif":
        raise click.UsageError("--rollout is for --format atif")
    left_out = bundles.LeftOut()
    write(session, output, bundles.convert(load(file, max_bytes), left_out=left_out, **options))
    for note in left_out.notes():
        session.note(note)


@bundle.command("import")
@_file
@click.option("--rights", multiple=True, metavar="RIGHT,...", help="Grant more than the default rights.")
@_output
def import_(session: Session, file: Path, rights: tuple[str, ...], output: str) -> None:
    """Make a Bundle from an ATIF trajectory.

    Examples:
      trajctl bundle import trajectory.json -o imported.json
    """
    imported = bundles.from_atif(_input(file), Rights.default_and(_words(rights)) if rights else None)
    write(session, output, bundles.convert(imported, "bundle"))


@bundle.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--key", required=True, type=_PATH, help="An Ed25519 private key in PEM.")
@max_bytes
def sign(session: Session, file: Path, key: Path, max_bytes: int) -> None:
    """Sign a valid Bundle or Episode. The signature goes in FILE.sig.

    Examples:
      openssl genpkey -algorithm ed25519 -out key.pem
      trajctl bundle sign rollout.json --key key.pem
    """
    from trajcache.bundle import signing

    write(session, f"{file}.sig", [signing.sign(_checked(file, max_bytes).digest, _input(key))])
