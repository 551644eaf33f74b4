"""The commands that share states between machines."""

import sys
from collections.abc import Callable

import click
from msgspec.structs import asdict

from trajcache.cli.actions import pairs
from trajcache.cli.frame import Session, command, complete_target, group, target_argument
from trajcache.client.services.fleet import OnTransfer, Transfer
from trajcache.text.display import counted, shown, size_text

_subject = click.argument("subject", metavar="RECIPE|TARGET", shell_complete=complete_target)
_base = click.option("--base", metavar="TARGET", help="Use this in place of the recipe's base.")
_host = click.option("--host", metavar="NAME=VALUE", multiple=True, help="What the restoring host has.")


def _counting(update: Callable[..., None]) -> OnTransfer:
    return lambda done, due: update(size_text(done), done, due)


def _summary(verb: str, done: Transfer) -> str:
    return f"{verb} {size_text(done.bytes)} in {counted(done.requests, 'request')}"


@command()
@_subject
@_base
@click.option("-n", "--dry-run", is_flag=True, help="List what would leave, and send nothing.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask before sending files from /tmp and $HOME.")
@click.option("--repair", is_flag=True, help="Send everything again, to replace damaged packs.")
def push(session: Session, subject: str, base: str | None, dry_run: bool, yes: bool, repair: bool) -> int:
    """Send a state to the remote, with signed claims for the recipe, branch or tag that leads to it.

    Files in a workspace's /tmp and $HOME are listed first, and on a terminal you are asked about them.

    Examples:
      trajctl push setup.json
      trajctl push base --dry-run
    """
    listing = session.client.fleet.listing(subject, base=base)
    for note in listing.notes:
        session.note(note)
    if listing.private_count:
        session.note("these files in /tmp and $HOME go with it:")
        for path in listing.private_paths:
            session.note(f"  {shown(path)}")
        if more := listing.private_count - len(listing.private_paths):
            session.note(f"  and {more:,} more")
        asks = not (yes or dry_run) and sys.stdin.isatty() and sys.stderr.isatty()
        if asks and not click.confirm("Send them?", err=True):
            return 1
    if dry_run:
        session.answer(listing, listing.state)
        return 0
    with session.progress("pushing") as update:
        done = session.client.fleet.push(subject, base=base, repair=repair, on_progress=_counting(update))
    session.note(_summary("sent", done))
    session.answer(asdict(listing) | asdict(done), done.state)
    return 0


@command()
@_subject
@_base
@click.option("--lazy", is_flag=True, help="Leave the files' bytes until they are read.")
def pull(session: Session, subject: str, base: str | None, lazy: bool) -> None:
    """Fetch a whole state from the remote, and what trusted stores now say of it. Prints the state id.

    A miss consults the remote by itself. Pull to have every byte here before the remote goes away.

    Examples:
      trajctl pull setup.json
      trajctl pull base
    """
    with session.progress("pulling") as update:
        done = session.client.fleet.pull(subject, base=base, lazy=lazy, on_progress=_counting(update))
    session.note(_summary("received", done))
    session.answer(done, done.state)


@command()
def key(session: Session) -> None:
    """Print this store's public key, for `trajctl trust add` on other machines."""
    public = session.client.fleet.key()
    session.answer({"key": public}, public)


@group()
def trust(session: Session) -> None:
    """Choose the stores whose signed results are reused here."""


@trust.command("add")
@click.argument("keys", metavar="KEY...", nargs=-1, required=True)
def trust_add(session: Session, keys: tuple[str, ...]) -> None:
    """Accept a store's results. It can then decide what any step gives on this machine.

    Examples:
      trajctl trust add "$(ssh builder trajctl key)"
    """
    session.answer({"keys": session.client.fleet.trust(*keys)})


@trust.command("remove")
@click.argument("keys", metavar="KEY...", nargs=-1, required=True)
def trust_remove(session: Session, keys: tuple[str, ...]) -> None:
    """Withdraw the results, confirmations, names and tags that a store vouched for."""
    session.answer({"keys": session.client.fleet.distrust(*keys)})


@trust.command("list")
def trust_list(session: Session) -> None:
    """Print the trusted keys."""
    keys = session.client.fleet.trusted()
    session.answer({"keys": keys}, *keys)


@group()
def memory(session: Session) -> None:
    """Keep a memory image, such as a snapshot of a VM, with the files that it goes with."""


@memory.command("attach")
@target_argument
@click.argument("image", metavar="FILE", type=click.Path(readable=False))
@click.option("--needs", metavar="NAME=VALUE", multiple=True, help="What a host must have to restore it.")
def memory_attach(session: Session, target: str, image: str, needs: tuple[str, ...]) -> None:
    """Print the id of a state that has the target's files and this memory image.

    Examples:
      trajctl memory attach ready vm.snapshot --needs format=firecracker-1.7
    """
    state = session.client.fleet.attach_memory(target, image, pairs(needs, "NAME=VALUE"))
    session.answer({"state": state}, state)


@memory.command("show")
@target_argument
@_host
def memory_show(session: Session, target: str, host: tuple[str, ...]) -> int:
    """Print an image's restore class. Exits with 1 if the host cannot restore it."""
    info = session.client.fleet.memory(target, pairs(host, "NAME=VALUE"))
    for obstacle in info.obstacles:
        session.note(obstacle)
    session.answer(info, *(f"{name}={value}" for name, value in info.restore_class.items()))
    return int(bool(info.obstacles))


@memory.command("restore")
@target_argument
@click.option("-o", "--output", metavar="FILE", required=True, type=click.Path(readable=False))
@_host
def memory_restore(session: Session, target: str, output: str, host: tuple[str, ...]) -> None:
    """Write the image to a file, if the host can restore it.

    Examples:
      trajctl memory restore "$state" -o vm.snapshot --host format=firecracker-1.7
    """
    session.answer(session.client.fleet.restore_memory(target, output, pairs(host, "NAME=VALUE")))
