"""Importing, and the commands that take recipes."""

import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_args

import click
from msgspec.structs import asdict, replace

from trajcache.cli.actions import action_text, pairs
from trajcache.cli.frame import Session, command, complete_target
from trajcache.client.importing import OnProgress
from trajcache.client.realizing import RecipeSource, load_recipe
from trajcache.client.results import Realized, Result, StepFailed
from trajcache.errors import InvalidInput
from trajcache.images.builders import Builder
from trajcache.recipe import Recipe, Times
from trajcache.text.display import seconds_text, size_text

_recipe = click.argument("recipe", type=click.Path(readable=False))
_base = click.option(
    "--base", metavar="TARGET", shell_complete=complete_target, help="Use this in place of the recipe's base."
)


def _counting(update: Callable[..., None]) -> OnProgress:
    return lambda entries, size: update(f"{entries:,} entries, {size_text(size)}")


@command("import")
@click.argument("path", type=click.Path(readable=False))
@click.option("--rootfs", is_flag=True, help="The folder or tar is a root filesystem, not a workspace.")
@click.option("--tag", metavar="NAME", help="Tag the state.")
@click.option(
    "--entropy",
    metavar="PATH=POLICY",
    multiple=True,
    help="Draw a path afresh for each branch: machine-id, uuid, random:<bytes> or remove.",
)
@click.option(
    "--times", type=click.Choice(["keep", "ignore"]), default="keep", help="Ignore resets file times."
)
def import_(
    session: Session, path: str, rootfs: bool, tag: str | None, entropy: tuple[str, ...], times: Times
) -> None:
    """Store a folder, a tar, an OCI layout, a docker-archive or docker://IMAGE, and print its state id.

    A PATH of - reads an archive from standard input.

    Examples:
      trajctl import ./repo --tag base
      trajctl import docker://debian:12 --tag debian
      git archive HEAD | trajctl import -
    """
    regions = pairs(entropy, "PATH=POLICY", str.rpartition)
    pinned = None
    with session.progress(f"importing {path}") as update:
        options: dict[str, Any] = {"tag": tag, "entropy": regions, "on_progress": _counting(update)}
        if path.startswith("docker://"):
            if times != "keep":
                raise click.UsageError("an image keeps its own times")
            image = session.client.import_image(path, **options)
            state, pinned = image.state, image.pinned_reference
            session.note(f"pinned: {pinned}")
        else:
            source = "/dev/stdin" if path == "-" else path
            state = session.client.import_path(source, rootfs=rootfs, times=times, **options)
    session.answer({"state": state, "content": state.content, "pinned_reference": pinned}, state)


@command()
@click.argument("folder", metavar="DIR", type=click.Path(readable=False))
@click.option(
    "-f", "--file", metavar="DOCKERFILE", type=click.Path(readable=False), help="By default DIR/Dockerfile."
)
@click.option("-t", "--tag", metavar="NAME", help="Tag the state.")
@click.option(
    "--builder", type=click.Choice(get_args(Builder)), help="By default the first of these that works."
)
@click.option("--force", is_flag=True, help="Build again, without the builder's cache.")
def build(
    session: Session, folder: str, file: str | None, tag: str | None, builder: Builder | None, force: bool
) -> None:
    """Build a Dockerfile as Docker does, and print the image's state id. The log goes to standard error.

    Nothing is built if the store has an image of the same Dockerfile and the same files in DIR.

    Examples:
      trajctl build ./environment --tag task
    """
    state = session.client.build(
        folder,
        dockerfile=file,
        tag=tag,
        builder=builder,
        force=force,
        on_log=partial(session.relay, "stderr"),
    )
    session.answer({"state": state, "content": state.content}, state)


@command()
@_recipe
@_base
@click.option("--explain", is_flag=True, help="Show on standard error what each canonicalization rule did.")
def name(session: Session, recipe: str, base: str | None, explain: bool) -> None:
    """Print a recipe's provenance name. Imports its base, but runs no step.

    Examples:
      trajctl name setup.json --explain
    """
    with session.progress(f"naming {recipe}"):
        explained = session.client.explain(recipe, base=base) if explain else None
        found = explained.name if explained else session.client.name(recipe, base=base)
    lines = explained.lines if explained else []
    for line in [] if session.json else lines:
        session.note(line)
    session.answer({"name": found, "explanation": lines}, found)


@command()
@_recipe
@_base
@click.option("--tag", metavar="NAME", help="Tag the state, if every step succeeds.")
@click.option("--twice", is_flag=True, help="Do it twice, and say how each run went.")
@click.option("-q", "--quiet", is_flag=True, help="Show the output of a failing step only.")
def realize(
    session: Session, recipe: str, base: str | None, tag: str | None, twice: bool, quiet: bool
) -> int:
    """Print the state id that a recipe makes, running only the steps that cannot be reused.

    The steps' output goes to standard error. At a failing step, exits with 1 and keeps the steps before it.

    Examples:
      trajctl realize setup.json --tag ready
      trajctl run setup.json --twice
    """
    runs: list[dict[str, Any]] = []
    for number in (1, 2) if twice else (1,):
        started = time.perf_counter()
        if (realized := realize_aloud(session, recipe, base, tag, quiet)) is None:
            return 1
        seconds = time.perf_counter() - started
        runs.append({"status": realized.status, "seconds": seconds, "state": realized.state})
        if twice:
            session.note(f"run {number}: {realized.status} in {seconds_text(seconds)}")
    assert realized is not None
    if [each["status"] for each in runs] == ["executed", "hit"]:
        session.note(f"speedup: {runs[0]['seconds'] / runs[1]['seconds']:,.1f}x")
    session.answer(asdict(realized) | ({"runs": runs} if twice else {}), realized.state)
    return 0


run = realize


def realize_aloud(
    session: Session,
    source: RecipeSource,
    base: str | None = None,
    tag: str | None = None,
    quiet: bool = False,
) -> Realized | None:
    """Realize with progress and live output on standard error. None after a failure, which has been reported."""
    try:
        return _realize(session, load_recipe(source), base, tag, quiet)
    except StepFailed as failure:
        session.answer(_failure(failure))
        return None


def realize_siblings(session: Session, first: str, others: Sequence[str]) -> int:
    """A sibling that fails does not stop the others, and its line is left empty so that lines match recipes."""
    parent = load_recipe(first)
    siblings = [_continuing(parent, load_recipe(other)) for other in others]
    if (start := realize_aloud(session, parent)) is None:
        return 1
    outcomes = []
    for sibling in siblings:
        try:
            outcome = asdict(_realize(session, sibling, start.state, None, False))
        except StepFailed as failure:
            outcome = _failure(failure)
        outcomes.append({"recipe": sibling.source, **outcome})
        if not session.json:
            session.lines(["" if "failed_step" in outcome else outcome["state"]])
    session.answer({**asdict(start), "siblings": outcomes})
    return int(any("failed_step" in outcome for outcome in outcomes))


def _continuing(parent: Recipe, sibling: Recipe) -> Recipe:
    """A sibling holds only its own steps, or is a whole recipe that starts as its parent does."""
    if not sibling.base:
        return sibling
    bases = {each.base_path.resolve() if each.base_path else each.base for each in (parent, sibling)}
    if len(bases) > 1:
        raise InvalidInput(
            f"{sibling.source}: field 'base': differs from that of {parent.source}; leave it out"
        )
    for option, unset in (("rootfs", False), ("times", "keep"), ("entropy", {})):
        if getattr(sibling, option) not in (unset, getattr(parent, option)):
            raise InvalidInput(
                f"{sibling.source}: field {option!r}: differs from that of {parent.source}, which imports the base"
            )
    shared = len(parent.steps)
    ours, theirs = (
        [(step.action, step.secrets, step.copied) for step in each.steps[:shared]]
        for each in (parent, sibling)
    )
    if ours == theirs:
        return replace(sibling, steps=sibling.steps[shared:])
    return sibling


def _failure(failure: StepFailed) -> dict[str, Any]:
    return {
        "state": failure.state,
        "content": failure.state.content,
        "status": failure.status,
        "reason": str(failure),
        "failed_step": failure.step,
        "exit_code": failure.exit_code,
        "stdout": failure.stdout,
        "stderr": failure.stderr,
    }


def _realize(session: Session, recipe: Recipe, base: str | None, tag: str | None, quiet: bool) -> Realized:
    total = len(recipe.steps)
    mid_line = False

    def on_output(_: str, data: bytes) -> None:
        nonlocal mid_line
        if data:
            session.relay("stderr", data)
            mid_line = not data.endswith(b"\n")

    def note(text: str) -> None:
        on_output("stderr", b"\n" * mid_line)
        session.note(text)

    def on_step(number: int, result: Result | None) -> None:
        heading = f"[{number}/{total}] {action_text(recipe.steps[number - 1].action)}"
        if result is None:
            if not quiet:
                note(heading)
            update(heading, number - 1, total)
        elif result.status == "hit" and not quiet and sys.stderr.isatty():
            note(f"{heading}: hit")

    with session.progress(recipe.source) as update:
        try:
            realized = session.client.realize(
                recipe,
                base=base,
                tag=tag,
                on_step=on_step,
                on_output=None if quiet else on_output,
                on_progress=_counting(update),
            )
        except StepFailed as failure:
            if quiet:
                on_output("stderr", failure.stdout + failure.stderr)
            note(f"trajctl: {failure}; the state before it is {failure.state}")
            raise
    if not quiet and not session.json:
        note(f"{recipe.source}: {realized.status}: {realized.reason}")
    return realized
