"""`python -m trajcached.doctor`: check this machine and the built-in backends, or one backend. Needs no daemon."""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from trajcache.cli.session import Session
from trajcache.endpoint.locations import store_folder
from trajcache.errors import TrajCacheError
from trajcache.text.display import shown
from trajcached.base.config import Config
from trajcached.base.config_file import read_settings
from trajcached.doctor.machine_checks import Finding, Machine
from trajfs.backends import CheckResult, check, find_backend
from trajfs.backends.drivers import DriverBackend, FuseBackend, OverlayBackend

_Result = Finding | CheckResult


def _everything(store: Path) -> Iterator[tuple[str, Iterator[_Result]]]:
    findings = {finding.check: finding for finding in Machine(store, criu=_criu()).findings()}
    yield "machine", iter(findings.values())
    if all(findings[name].outcome != "fail" for name in ("FUSE device", "pyfuse3", "fusermount3")):
        yield "fuse driver", _driver(FuseBackend)
        if findings["overlayfs"].outcome == "pass":
            yield "overlay driver", _driver(OverlayBackend)


def _criu() -> str:
    """The one that a daemon which is started here would use."""
    file = os.environ.get("TRAJCACHE_CONFIG")
    return (
        os.environ.get("TRAJCACHE_CRIU")
        or Config(**read_settings(Path(file).expanduser()) if file else {}).criu
    )


def _driver(backend_class: type[DriverBackend]) -> Iterator[_Result]:
    with ExitStack() as cleanup:
        try:
            backend = cleanup.enter_context(closing(backend_class()))
            backend.create().destroy()
        except (TrajCacheError, OSError) as error:
            fix = "start a container with --cap-add SYS_ADMIN and no AppArmor profile that denies mounts"
            # `auto` falls back from overlay to fuse.
            yield Finding(
                "a trial mount", "fail" if backend_class is FuseBackend else "warn", str(error), fix
            )
        else:
            yield from check(backend)


def _named(name: str) -> Iterator[_Result]:
    if ":" in name:
        sys.path.append(os.getcwd())
    backend = find_backend(name)
    try:
        yield from check(backend)
    finally:
        getattr(backend, "close", lambda: None)()


def _lines(result: _Result) -> list[str]:
    lines = [f"  {result.outcome:5}  {result.check}{': ' * bool(result.detail)}{shown(result.detail)}"]
    if isinstance(result, Finding) and result.fix:
        lines.append(f"         to fix: {result.fix}")
    return lines


def main() -> int:
    parser = argparse.ArgumentParser("python -m trajcached.doctor", description=__doc__)
    parser.add_argument("--backend", metavar="NAME|module:Class")
    parser.add_argument("--store", metavar="DIR")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    session = Session()
    if options.backend is None:
        sections = _everything(Path(store_folder(options.store)))
    else:
        sections = iter([(options.backend, _named(options.backend))])
    report: dict[str, list[_Result]] = {}
    try:
        for title, pending in sections:
            report[title] = results = list(pending)
            counts = Counter(result.outcome for result in results)
            if not options.json:
                session.lines(
                    [f"{title}: {', '.join(f'{count} {outcome}' for outcome, count in counts.items())}"]
                )
                # Of a driver, only the faults are worth a line.
                brief = title.endswith(" driver")
                told = (result for result in results if not brief or result.outcome in ("warn", "fail"))
                session.lines(line for result in told for line in _lines(result))
    except (TrajCacheError, OSError) as error:
        session.note(f"trajctl: {error}")
        return 2
    healthy = all(result.outcome != "fail" for results in report.values() for result in results)
    if options.json:
        session.json = True
        session.answer({"ok": healthy, "sections": report})
    return 0 if healthy else 1


if __name__ == "__main__":
    sys.exit(main())
