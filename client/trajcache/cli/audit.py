"""The commands that check on the daemon and on what it reuses."""

import click

from trajcache.cli.frame import Session, command, complete_target
from trajcache.text.display import time_text
from trajcache.text.documents import suggestion


@command()
@click.argument("subject", metavar="[BRANCH|NAME|RECIPE]", required=False, shell_complete=complete_target)
@click.option("--sample", type=click.IntRange(1, 10**6), metavar="N", help="With no subject. [default: 20]")
def verify(session: Session, subject: str | None, sample: int | None) -> int:
    """Run recorded steps again and compare. Exits with 1 if any diverged; those are no longer reused.

    With no subject, take a random sample of the steps that are being reused.

    Examples:
      trajctl verify setup.json
      trajctl verify --sample 100
    """
    if subject and sample:
        raise click.UsageError("give a subject or --sample, not both")
    verdicts = []
    with session.progress("verifying") as update:
        for found in session.client.verify(subject, sample=sample or 0):
            verdicts.append(found)
            if not session.json:
                session.lines([f"{found.verdict} {found.step}", *(f"  {line}" for line in found.report)])
            update(f"{len(verdicts):,} steps", len(verdicts), None if subject else sample)
    if not verdicts:
        session.note("there is no recorded step to verify")
    session.answer({"verdicts": verdicts})
    return int(any(found.verdict == "diverged" for found in verdicts))


@command()
@click.option("--lift", metavar="TOOL", multiple=True, help="Trust this tool's annotations again.")
def quarantine(session: Session, lift: tuple[str, ...]) -> None:
    """List the tools that broke a claim, whose annotations no longer count.

    Examples:
      trajctl quarantine --lift install
    """
    tools = session.client.quarantine(lift=lift)
    lines = []
    for found in tools:
        lines += [found.tool, f"  since {time_text(found.time_ns)}", *(f"  {line}" for line in found.report)]
    session.answer({"tools": tools}, *lines)


@command()
@click.option("--after", type=click.IntRange(0, 2**63), metavar="N", help="Start after this sequence number.")
@click.option("-f", "--follow", is_flag=True, help="Wait for new events.")
@click.option("--kind", "kinds", metavar="KIND", multiple=True, help="Only these kinds, such as hit.")
def events(session: Session, after: int | None, follow: bool, kinds: tuple[str, ...]) -> None:
    """Print the daemon's events in order. With --json, each line is one object.

    Examples:
      trajctl events --follow --kind diverged --kind quarantined
    """
    seen = set()
    for event in session.client.events(after=after, follow=follow):
        seen.add(event.kind)
        if event.missed:
            session.note(f"{event.missed:,} earlier events are no longer kept")
        if not kinds or event.kind in kinds:
            details = " ".join(f"{name}={value}" for name, value in event.details.items())
            session.answer(event, f"{event.sequence} {time_text(event.time_ns)} {event.kind} {details}")
    for kind in sorted(set(kinds) - seen):
        session.note(f"no event is of the kind {kind!r}{suggestion(kind, seen)}")
