"""The commands that measure, free and check the store."""

import json

import click

from trajcache.cli.frame import Session, command, complete_target
from trajcache.text.display import counted, size_text
from trajcache.text.quantities import parse_size

_KINDS = ("chunk", "index", "tree", "links", "state", "branch", "name", "evidence", "execution", "action")


@command()
@click.argument("target", required=False, shell_complete=complete_target)
def du(session: Session, target: str | None) -> None:
    """Show what the store takes on disk. With TARGET, show that state's size and what holds it.

    Examples:
      trajctl du
      trajctl du base
    """
    space = session.client.space
    if target is not None:
        found = space.holders(target)
        rows = [("state", found.state), ("size", size_text(found.size))]
        rows += [("evicted", "its files are made again on demand")] * found.evicted
        session.table(found, rows + [("held by", each) for each in found.holders or ["nothing"]])
        return
    usage = space.usage(survey=True)
    sizes = {
        "protected objects": usage.protected_bytes or 0,
        "other objects": usage.objects - (usage.protected_bytes or 0),
        "ledger": usage.ledger,
        "anchors": usage.anchors,
        "caches": usage.caches,
        "used": usage.used,
        "on disk": usage.on_disk,
        "budget": usage.budget,
        "limit": usage.limit,
        "filesystem free": usage.filesystem_free,
    }
    session.table(usage, [(name, size_text(size)) for name, size in sizes.items()])
    if usage.refusal:
        session.note(f"New work is refused: {usage.refusal}")


@command()
@click.option("--to", metavar="SIZE", help="Evict down to this size. 0 leaves only protected data.")
@click.option("--rebuildable", is_flag=True, help="Evict every unprotected state that can be rebuilt.")
def gc(session: Session, to: str | None, rebuildable: bool) -> None:
    """Delete garbage and branches past their retention, and evict down to the budget.

    The daemon does this by itself when it must.

    Examples:
      trajctl gc
      trajctl gc --to 20GB
    """
    down_to = None if to is None else parse_size(to)
    done = session.client.space.gc(down_to, rebuildable=rebuildable)
    session.answer(
        done,
        f"{size_text(done.used_before)} -> {size_text(done.used_after)}: "
        f"evicted {counted(done.evicted_states, 'state')}, deleted {counted(done.deleted_states, 'state')}, "
        f"{counted(done.deleted_branches, 'branch')} and {counted(done.deleted_objects, 'object')}",
    )
    if down_to and done.used_after > down_to:
        session.note("What is left is protected or in use; see `trajctl du`.")


@command()
@click.argument("targets", nargs=-1, metavar="[TARGET]...", shell_complete=complete_target)
def pin(session: Session, targets: tuple[str, ...]) -> None:
    """Keep each TARGET's present state from eviction, and print its id. With no arguments, list the pins.

    Examples:
      trajctl pin "$state"
    """
    space = session.client.space
    states = [space.pin(target) for target in targets] if targets else space.pins()
    session.answer({"states": states}, *states)


@command()
@click.argument("targets", nargs=-1, required=True, metavar="TARGET...", shell_complete=complete_target)
def unpin(session: Session, targets: tuple[str, ...]) -> None:
    """Remove the pin from each TARGET's state.

    Examples:
      trajctl unpin "$state"
    """
    session.answer({"states": list(map(session.client.space.unpin, targets))})


@command()
@click.argument("targets", nargs=-1, required=True, metavar="TARGET...", shell_complete=complete_target)
def rm(session: Session, targets: tuple[str, ...]) -> int:
    """Delete states, branches with their history, and tags with their states. Prints the ids of what is gone.

    Exits with 1 if something else still holds a target. It then goes after its last holder.

    Examples:
      trajctl rm base "$branch"
    """
    removals = session.client.space.remove(*targets)
    session.answer({"removals": removals}, *(each.id for each in removals if not each.holders))
    for target, each in zip(targets, removals, strict=True):
        if each.holders:
            session.note(f"{target} is still held by {'; '.join(each.holders)}")
    return int(any(each.holders for each in removals))


@command()
def compact(session: Session) -> None:
    """Return the store's free pages to the filesystem. Steps and mounts go on meanwhile.

    Examples:
      trajctl gc --to 0 && trajctl compact
    """
    done = session.client.space.compact()
    session.answer(done, f"{size_text(done.before)} -> {size_text(done.after)}")


@command()
@click.option("--repair", is_flag=True, help="Delete damaged objects, and make what needs them a miss.")
def fsck(session: Session, repair: bool) -> int:
    """Rehash every object, check every state and record, and list what is damaged.

    Exits with 1 if there is damage that has not been repaired.

    Examples:
      trajctl fsck
      trajctl fsck --repair
    """
    with session.progress("Checking") as update:
        done = session.client.space.fsck(
            repair=repair, on_progress=lambda objects, size: update(f"{objects:,} objects, {size_text(size)}")
        )
    rows = [
        ("lost" if each.repaired else "damaged", each.kind, each.id, each.cause) for each in done.problems
    ]
    counts = {"objects": done.objects, "size": done.size, "states": done.states}
    session.table({"clean": done.is_clean, **counts, "problems": done.problems}, rows)
    verdict = "nothing is damaged"
    if not done.is_clean:
        verdict = (
            "some damage cannot be repaired" if repair else "`trajctl fsck --repair` makes the damage a miss"
        )
    elif done.problems:
        verdict = "what is lost is a miss until it is imported or run again"
    checked = (
        f"{counted(done.objects, 'object')} ({size_text(done.size)}) and {counted(done.states, 'state')}"
    )
    session.note(f"Checked {checked}; {verdict}.")
    return int(not done.is_clean)


@command()
@click.argument("kind", type=click.Choice(_KINDS))
@click.argument("key")
@click.option("--raw", is_flag=True, help="Print an object's stored bytes, unchecked.")
def inspect(session: Session, kind: str, key: str, raw: bool) -> None:
    """Print a stored object or record as JSON. KEY is a target for a state, branch or name, and otherwise hex.

    Examples:
      trajctl inspect state base
      trajctl inspect tree "$digest" --raw | b3sum --derive-key "trajcache 1 tree"
    """
    space = session.client.space
    if raw:
        session.relay("stdout", space.read_object(kind, key))
    else:
        found = space.inspect(kind, key)
        session.answer(found, *json.dumps(found, indent=2).splitlines())
