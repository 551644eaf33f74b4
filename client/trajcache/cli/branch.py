"""`trajctl branch`, which scripts call in loops. Forking a target loads only gRPC and the messages."""

from typing import TYPE_CHECKING

import click

from trajcache.cli.frame import Session, command, duration_option, target_argument
from trajcache.client.forking import POLICIES, branch_id, branch_request, label_text, names_a_recipe
from trajcache.v1 import trajcache_pb2 as pb

if TYPE_CHECKING:
    from trajcache.actions import Reuse


@command()
@target_argument
@click.argument("siblings", nargs=-1, metavar="[RECIPE]...", type=click.Path())
@click.option("-n", "--count", type=int, metavar="N", help="How many branches. [default: 1]")
@click.option("--reuse", type=click.Choice(POLICIES), help="The policy for the branches' steps.")
@click.option(
    "--lifetime", metavar="TIME", callback=duration_option, help="Release the branches after this long: 2h."
)
@click.option("--accept-inexact", is_flag=True, help="Replay the steps of processes that cannot be copied.")
@click.option("--files-only", is_flag=True, help="Leave a live branch's processes out of the forks.")
@click.option(
    "--checkpoints", is_flag=True, help="Keep running processes after each step, so that any step forks."
)
@click.option("--job", default="", metavar="NAME", help="The run that the branches are part of.")
@click.option("--task", default="", metavar="NAME", help="The problem that they work on.")
def branch(
    session: Session,
    target: str,
    siblings: tuple[str, ...],
    count: int | None,
    reuse: "Reuse | None",
    lifetime: float | None,
    accept_inexact: bool,
    files_only: bool,
    checkpoints: bool,
    job: str,
    task: str,
) -> int | None:
    """Start rollouts from TARGET, and print their ids. TARGET may be a recipe, which is realized first.

    With further recipes, realize the first once, then each other one on its state, and print their state ids.

    Examples:
      trajctl branch base -n 8
      trajctl branch "$branch@12" -n 4       # four more tries from after step 12
      trajctl branch setup.json turn-0.json turn-1.json
    """
    if siblings:
        from trajcache.cli.recipes import realize_siblings

        if siblings[0].isdecimal():
            raise click.UsageError(f"give the number of branches as -n {siblings[0]}")
        if (
            count is not None
            or lifetime is not None
            or any((reuse, job, task, accept_inexact, files_only, checkpoints))
        ):
            raise click.UsageError(
                "sibling recipes give states, not branches, so they take no branch options"
            )
        return realize_siblings(session, target, siblings)
    request = branch_request(target, 1 if count is None else count, reuse, accept_inexact, lifetime)
    request.job, request.task = label_text(job), label_text(task)
    request.files_only, request.checkpoints = files_only, checkpoints
    if names_a_recipe(target):
        from trajcache.cli.recipes import realize_aloud

        if (realized := realize_aloud(session, target)) is None:
            return 1
        request.target = realized.state
    response = session.connection.unary("Branch", request, pb.BranchResponse)
    if response.inexact:
        session.note(f"these forks are inexact: {response.inexact}")
    ids = [branch_id(response, number) for number in range(response.count)]
    session.answer({"branches": ids, "state": response.state, "inexact": response.inexact}, *ids)
    return None
