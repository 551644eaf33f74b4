"""The request that makes branches. It stands apart so that `trajctl branch` loads nothing else."""

from trajcache.errors import InvalidInput
from trajcache.v1 import trajcache_pb2 as pb

MOST_BRANCHES = 65_536
MOST_LABEL_BYTES = 400
POLICIES = ("safe", "confirmed", "first", "never")


def reuse_number(reuse: str | None) -> "pb.Reuse.ValueType":
    if reuse is None:
        return pb.REUSE_UNSPECIFIED
    if reuse not in POLICIES:
        raise InvalidInput(f"reuse: {reuse!r} is not one of {', '.join(POLICIES)}")
    return pb.Reuse.Value(f"REUSE_{reuse.upper()}")


def branch_request(
    target: str, n: int, reuse: str | None, accept_inexact: bool, lifetime: float | None
) -> pb.BranchRequest:
    if not 1 <= n <= MOST_BRANCHES:
        raise InvalidInput(f"the number of branches must be from 1 to {MOST_BRANCHES:,}, not {n}")
    if lifetime is not None and not 0 < lifetime < float("inf"):
        raise InvalidInput(f"lifetime: {lifetime} is not a number of seconds above 0")
    return pb.BranchRequest(
        target=target,
        count=n,
        reuse=reuse_number(reuse),
        accept_inexact=accept_inexact,
        lifetime_seconds=lifetime or 0,
        prefix_only=True,
    )


def label_text(label: str) -> str:
    """The name of a job or a task."""
    if not label.isprintable() or len(label.encode()) > MOST_LABEL_BYTES:
        raise InvalidInput(
            f"{label[:80]!r} cannot name a job or a task: use up to {MOST_LABEL_BYTES} bytes of printable text"
        )
    return label


def branch_id(response: pb.BranchResponse, number: int) -> str:
    return f"{response.prefix}{number:04x}"


def names_a_recipe(word: str) -> bool:
    """Decided by spelling alone, so that no file can stand in for a tag. Tags start with a letter or digit."""
    return word.startswith((".", "/", "~")) or word[-5:].lower() == ".json"
