"""The commands that show and manage branches and tags."""

import click

from trajcache.cli.actions import action_text, job_options
from trajcache.cli.frame import Session, command, complete_target
from trajcache.text.display import seconds_text, time_text

_SHORT = 12


@command()
@click.argument("branch", shell_complete=complete_target)
@click.option("-v", "--verbose", is_flag=True, help="Show why each step was or was not reused.")
def log(session: Session, branch: str, verbose: bool) -> None:
    """List a branch's steps, oldest first. BRANCH@STEP is a target for the state after each.

    Examples:
      trajctl log "$branch" -v
    """
    entries = session.client.log(branch, output=session.json)
    rows = []
    for entry in entries:
        result = entry.result
        outcome = result.exit_code if result.ending == "exited" else result.ending
        row = [result.index, result.content[:_SHORT], result.status, outcome, seconds_text(result.duration)]
        whose = "" if entry.owner == "agent" else f"[{entry.owner}] "
        rows.append([*row, whose + action_text(entry.action), *[result.reason] * verbose])
    header = ["STEP", "CONTENT", "STATUS", "EXIT", "TIME", "ACTION", *["REASON"] * verbose]
    session.table({"steps": entries}, rows, header)


@command()
@click.option("-q", "--quiet", is_flag=True, help="Print only the ids.")
@job_options
def branches(session: Session, quiet: bool, job: str, task: str) -> None:
    """List the branches that have not been released, or all those of a job or a task.

    Examples:
      trajctl branches -q | xargs trajctl release
    """
    found = session.client.branches(job=job, task=task)
    if quiet:
        session.answer({"branches": found}, *(info.id for info in found))
        return
    rows = [
        (
            info.id,
            info.length,
            info.head[:_SHORT],
            time_text(info.created_ns),
            f"{info.parent}@{info.forked_at}" if info.parent else info.base[:_SHORT],
            " ".join(["live"] * info.live + ["inexact"] * bool(info.inexact)),
        )
        for info in found
    ]
    session.table({"branches": found}, rows, ("BRANCH", "STEPS", "HEAD", "CREATED", "FROM", ""))


@command()
def jobs(session: Session) -> None:
    """List the jobs that still have branches, oldest first.

    Examples:
      trajctl jobs
    """
    found = sorted(session.client.jobs(), key=lambda job: job.created_ns)
    rows = [(job.name, job.tasks, job.branches, time_text(job.created_ns)) for job in found]
    session.table({"jobs": found}, rows, ("JOB", "TASKS", "BRANCHES", "CREATED"))


@command()
@click.argument("branches", nargs=-1, required=True, metavar="BRANCH...", shell_complete=complete_target)
def release(session: Session, branches: tuple[str, ...]) -> None:
    """End branches and their processes. They can still be exported and forked for the retention period.

    Examples:
      trajctl release "$branch"
    """
    session.client.release(*branches)
    session.answer({"released": branches})


@command()
@click.argument("branch", shell_complete=complete_target)
def checkpoint(session: Session, branch: str) -> None:
    """Store a branch's files and running processes as one state, and print its id. The processes run on.

    Examples:
      trajctl tag warm "$(trajctl checkpoint "$branch")"
    """
    state = session.client.checkpoint(branch)
    session.answer({"state": state}, state)


@command()
@click.argument("branch", shell_complete=complete_target)
@click.option("--call-id", default="", metavar="ID", help="End only the command that `exec` gave this id.")
def interrupt(session: Session, branch: str, call_id: str) -> int:
    """End a branch's running commands, as a timeout would, and keep what they wrote. Exits 1 if none was running.

    Examples:
      trajctl interrupt "$branch"
    """
    interrupted = session.client.interrupt(branch, call_id=call_id)
    if not interrupted and not session.json:
        session.note("no command was running")
    session.answer({"interrupted": interrupted})
    return 0 if interrupted else 1


@command()
@click.argument("name", required=False, shell_complete=complete_target)
@click.argument("target", required=False, shell_complete=complete_target)
@click.option("-d", "--delete", is_flag=True, help="Delete the tag.")
def tag(session: Session, name: str | None, target: str | None, delete: bool) -> None:
    """Give TARGET's present state a NAME, and print its id. A tagged state is never evicted.

    With no arguments, list the tags.

    Examples:
      trajctl tag passing "$branch"
      trajctl tag -d passing
    """
    if name is None and not delete:
        tags = session.client.tags()
        session.table({"tags": tags}, tags.items(), ("TAG", "STATE"))
    elif name is None or delete == (target is not None):
        raise click.UsageError("give NAME and TARGET, or -d NAME")
    elif target is None:
        session.client.untag(name)
        session.answer({"tag": name, "state": None})
    else:
        state = session.client.tag(name, target)
        session.answer({"tag": name, "state": state}, state)
