"""Docker, buildah and podman, each made to build a Dockerfile as Docker does."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, get_args

from trajcache.connection import current_scope
from trajcache.errors import Refused
from trajcache.images.dockerfile import Dockerfile
from trajcache.text.documents import read_bytes

# In the order of preference.
Builder = Literal["docker", "buildah", "podman"]
OnLog = Callable[[bytes], object]

_FIRST_WITH_HERE_DOCUMENTS = {"buildah": (1, 33), "podman": (4, 8)}
_POLL_SECONDS = 0.05
_PROBE_SECONDS = 60
_TAIL_BYTES = 4000


def build_archive(
    dockerfile: Path, context: Path, wanted: Builder | None, folder: Path, fresh: bool, on_log: OnLog | None
) -> Path:
    """Builds a docker-archive in the scratch `folder`. With `fresh`, the builder's cache is not used."""
    parsed = Dockerfile.load(dockerfile)
    program, kind = _choose(dockerfile, parsed, wanted)
    name, archive = f"localhost/trajcache-build:{os.urandom(8).hex()}", folder / "image.tar"
    options: list[str | Path] = ["-f", dockerfile.absolute()]
    if kind != "docker":
        text = parsed.qualified(lambda image: _registry_of(program, image))
        (folder / "Dockerfile").write_bytes(text.encode(errors="surrogateescape"))
        (folder / "ignored").write_bytes(ignore_rules(dockerfile, context))
        # Their own format, OCI, has no SHELL, and they would skip that instruction.
        options = ["--format=docker", "--ignorefile", folder / "ignored", "-f", folder / "Dockerfile"]
    options += ["--no-cache"] * fresh
    _run(dockerfile, on_log, program, "build", *options, "-t", name, context.absolute())
    try:
        save = ["save", "-o", str(archive), name]
        if kind == "buildah":
            save = ["push", name, f"docker-archive:{archive}"]
        _run(dockerfile, None, program, *save)
    finally:
        _answer(program, "rmi", name)
    return archive


def ignore_rules(dockerfile: Path, context: Path) -> bytes:
    """Those that Docker would apply."""
    candidates = (Path(f"{dockerfile}.dockerignore"), context / ".dockerignore")
    return next((read_bytes(path) for path in candidates if path.is_file()), b"")


def pause() -> None:
    """Raises if the task that this thread works for has been cancelled."""
    time.sleep(_POLL_SECONDS)
    if scope := current_scope.get():
        scope.watch(None)


def _choose(dockerfile: Path, parsed: Dockerfile, wanted: Builder | None) -> tuple[str, str]:
    """The program, and which builder it really is: `docker` may be another name for podman."""
    line, obstacles = parsed.here_document_line, []
    for program in filter(shutil.which, [wanted] if wanted else get_args(Builder)):
        found = re.search(r"(?i)(\w+) version (\d+)\.(\d+)", _answer(program, "--version") or "")
        kind = "podman" if found and found[1].lower() == "podman" else program
        version = (int(found[2]), int(found[3])) if found else (0, 0)
        if kind == "docker" and _answer(program, "version") is None:
            obstacles.append("docker cannot reach its engine")
        elif line and (needed := _needs_for_here_documents(kind, version)):
            obstacles.append(f"the here-document on line {line} needs {needed}")
        else:
            return program, kind
    reason = "; ".join(obstacles) or f"install {wanted or 'Docker, buildah or podman'}"
    raise Refused(f"{dockerfile} cannot be built: {reason}")


def _needs_for_here_documents(kind: str, version: tuple[int, int]) -> str:
    if kind == "docker":
        has_buildkit = os.environ.get("DOCKER_BUILDKIT") != "0" and _answer(kind, "buildx", "version")
        return "" if has_buildkit else "Docker's BuildKit and its buildx plugin"
    first = _FIRST_WITH_HERE_DOCUMENTS[kind]
    return "" if version >= first else "{} {}.{} or later, not {}.{}".format(kind, *first, *version)


def _registry_of(program: str, image: str) -> str:
    """Docker takes an image that was built here, or else Docker Hub's. These two keep the first as `localhost`."""
    is_local = _answer(program, "inspect", "--type=image", f"localhost/{image}") is not None
    return "localhost" if is_local else "docker.io"


def _answer(*argv: str) -> str | None:
    """The output of a quick command, or None if it fails."""
    with suppress(subprocess.SubprocessError, OSError):
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=_PROBE_SECONDS
        )
        return done.stdout.decode(errors="replace")
    return None


def _run(dockerfile: Path, on_log: OnLog | None, *argv: str | Path) -> None:
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        shown, running = 0, True
        try:
            while running:
                pause()
                running = process.poll() is None
                while on_log and (data := os.pread(log.fileno(), 1 << 16, shown)):
                    shown += len(data)
                    on_log(data)
        finally:
            process.terminate()
        if process.returncode:
            log.seek(max(0, log.tell() - _TAIL_BYTES))
            tail = log.read().decode(errors="replace").strip()
            errors = re.findall(r"(?im)^error\b.*", tail) or [tail.rpartition("\n")[2]]
            failure = Refused(f"{dockerfile}: {argv[0]} {argv[1]} failed: {errors[-1]}")
            failure.add_note(tail)
            raise failure
