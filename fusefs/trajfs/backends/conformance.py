"""Whether a backend can be trusted. One that loses an empty folder gives a valid name to a wrong state.

The commands used are cat, cp, rm, printenv and sleep, so that a box needs no shell.
"""

import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict

from trajcache.errors import Refused, TrajCacheError
from trajfs.backends.inventory import asking, digest_of, needs, take_inventory
from trajfs.backends.protocol import Backend, Box, Limit, Ran
from trajfs.backends.samples import Sample, regular, samples
from trajfs.backends.transfer import blank_box, destroy, write_all
from trajfs.trees import show

_COMMAND_SECONDS = 60
_ALL_BYTES = bytes(range(256)) + b" \r\n\n"


class CheckResult(Struct, frozen=True):
    """A `limit` is a check that fails just as the backend declares."""

    check: str
    outcome: Literal["pass", "limit", "fail"]
    detail: str = ""


def check(backend: Backend, only: str = "") -> Iterator[CheckResult]:
    """Run the checks whose names start with `only`. Each uses new boxes and destroys them."""
    for name, sample in {"a new box is blank": Sample(), **samples()}.items():
        if name.startswith(only):
            declared = {limit for limit in needs(take_inventory(sample)) if limit in backend.limits}
            yield _judge(name, partial(_survives, backend, sample), declared)
    for name, behaviour in _BEHAVIOURS.items():
        if name.startswith(only):
            yield _judge(name, partial(behaviour, backend), set())


def _judge(name: str, trial: Callable[[], None], declared: set[Limit]) -> CheckResult:
    limits = " or ".join(sorted(limit.value for limit in declared))
    try:
        trial()
    except TrajCacheError as error:
        return (
            CheckResult(name, "limit", f"cannot keep {limits}")
            if declared
            else CheckResult(name, "fail", str(error))
        )
    if declared:
        return CheckResult(name, "fail", f"the backend declares that it cannot keep {limits}, but it does")
    return CheckResult(name, "pass")


@contextmanager
def _holding(backend: Backend, sample: Sample) -> Iterator[Box]:
    with blank_box(backend) as box:
        wanted = take_inventory(sample)
        write_all(sample, box, wanted, wanted)
        yield box
    destroy(box)


def _compare(box: Box, sample: Sample, *, with_times: bool) -> None:
    expected, found = take_inventory(sample), take_inventory(box, with_times=with_times)
    for path in sorted(expected.keys() ^ found.keys()):
        raise Refused(f"{show(path)} {'is missing' if path in expected else 'should not be there'}")
    for path, file in expected.items():
        for field, value in asdict(file).items():
            if (got := getattr(found[path], field)) != value:
                shown = stat.filemode if field == "mode" else repr
                raise Refused(f"{show(path)} has {field} {shown(got)}, not {shown(value)}")
        if digest_of(box, file) != digest_of(sample, file):
            raise Refused(f"{show(path)} has other bytes than were written")


def _survives(backend: Backend, sample: Sample) -> None:
    with_times = Limit.TIMES not in backend.limits or Limit.TIMES in needs(take_inventory(sample))
    with _holding(backend, sample) as box:
        _compare(box, sample, with_times=with_times)


def _run(
    box: Box, *argv: bytes, env: bytes = b"", stdin: bytes = b"", timeout: float = _COMMAND_SECONDS
) -> Ran:
    with asking(f"run {show(b' '.join(argv))}"):
        ran = box.run(argv, {b"TRAJCACHE_CHECK": env} if env else {}, stdin, timeout)
        return Ran(
            int(ran.exit_code), bytes(ran.stdout), bytes(ran.stderr), ran.timed_out, ran.processes_left
        )


def _expect(ran: Ran, stdout: bytes, what: str) -> None:
    if ran != Ran(0, stdout):
        raise Refused(f"{what} should give {stdout[:20]!r} and nothing else, but gave {str(ran)[:200]}")


def _boxes_are_apart(backend: Backend) -> None:
    first, second = Sample(regular(b"in-first-box")), Sample(regular(b"in-second-box"))
    with _holding(backend, first) as one, _holding(backend, second) as other:
        _compare(one, first, with_times=False)
        _compare(other, second, with_times=False)


def _commands_see_files(backend: Backend) -> None:
    name = b"it's $one *word"
    with _holding(backend, Sample(regular(name, _ALL_BYTES))) as box:
        _expect(_run(box, b"cat", name), _ALL_BYTES, f"cat {show(name)}")


def _changes_are_seen(backend: Backend) -> None:
    before = Sample(regular(b"source", b"new"), regular(b"changed", b"old"), regular(b"removed"))
    with _holding(backend, before) as box:
        _compare(box, before, with_times=False)
        for argv in (
            (b"cp", b"-p", b"source", b"changed"),
            (b"cp", b"source", b"added"),
            (b"rm", b"removed"),
        ):
            _expect(_run(box, *argv), b"", show(b" ".join(argv)))
        _compare(
            box,
            Sample(*(regular(name, b"new") for name in (b"source", b"changed", b"added"))),
            with_times=False,
        )


def _commands_leave_nothing(backend: Backend) -> None:
    sample = Sample(regular(b"untouched"))
    with _holding(backend, sample) as box:
        _run(box, b"cat", b"untouched")
        _compare(box, sample, with_times=Limit.TIMES not in backend.limits)


def _failures_are_reported(backend: Backend) -> None:
    with _holding(backend, Sample(regular(b"present", b"out"))) as box:
        ran = _run(box, b"cat", b"present", b"absent")
    if (ran.exit_code, ran.stdout) != (1, b"out") or b"absent" not in ran.stderr:
        raise Refused(f"cat 'present' 'absent' should exit 1 with output and an error apart, but gave {ran}")


def _input_arrives(backend: Backend) -> None:
    with _holding(backend, Sample()) as box:
        _expect(_run(box, b"cat", stdin=_ALL_BYTES), _ALL_BYTES, "cat of standard input")
        _expect(_run(box, b"printenv", b"TRAJCACHE_CHECK", env=b"a $b=c"), b"a $b=c\n", "printenv")
        if _run(box, b"printenv", b"TRAJCACHE_CHECK").stdout:
            raise Refused("a variable given to one command reached the next")


def _timeouts_are_reported(backend: Backend) -> None:
    with _holding(backend, Sample()) as box:
        if not _run(box, b"sleep", b"5", timeout=0.1).timed_out:
            raise Refused("sleep 5 with a timeout of 0.1 s was not reported as timed out")


_BEHAVIOURS: dict[str, Callable[[Backend], None]] = {
    "boxes are apart": _boxes_are_apart,
    "commands see the files": _commands_see_files,
    "changes by commands are seen": _changes_are_seen,
    "commands leave nothing behind": _commands_leave_nothing,
    "failures are reported": _failures_are_reported,
    "input and variables arrive": _input_arrives,
    "timeouts are reported": _timeouts_are_reported,
}
