"""Images from a registry, through skopeo, which brings the user's logins, mirrors and signature policy."""

import hashlib
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trajcache.errors import Forbidden, InvalidInput, NotFound, Refused, TrajCacheError, Unavailable
from trajfs.importing.job import DEFAULT_LIMITS, ImportLimits, Job, Progress
from trajfs.importing.sources import import_path, naming_errors
from trajfs.state import State
from trajfs.store import Batch

_REFERENCE = re.compile(
    r"docker://(?P<name>(?:(?P<host>[A-Za-z0-9.-]+|\[[0-9a-f:]+\])(?::\d+)?/)?[a-z0-9][a-z0-9._/-]*)"
    r"(?::\w[\w.-]{0,127})?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|\[::1\]")
_RESOLVE_SECONDS = 60
_STALL_SECONDS = 300
_POLL_SECONDS = 0.2
_FAILURES: dict[str, type[TrajCacheError]] = {
    "manifest unknown|name unknown|not found|no image found": NotFound,
    "unauthorized|denied|authentication required|rejected by policy": Forbidden,
    "digest did not match|does not match|invalid reference": InvalidInput,
}
# All of a URL but its host, an echoed header, and a raw reply, in which an object store repeats the signature.
_SECRETS = re.compile(
    r'(https?://)(?:[^/\s"]*@)?([^/?\s"]*)[^\s"]*|\?[^\s"]+|\b(?:Basic|Bearer) [^\s"]+'
    r"|(?<=StatusCode: \d{3}).*|(?<=response body).*"
)


def resolve_reference(reference: str) -> str:
    """`docker://NAME@sha256:...` for what the reference means now. A pinned one needs no registry."""
    parts = _parse(reference)
    digest = parts["digest"]
    if not digest:
        options = ["--raw", *(["--tls-verify=false"] if _is_local(parts) else [])]
        manifest = _skopeo(reference, ["inspect", *options, reference], lambda: 0, _RESOLVE_SECONDS)
        digest = "sha256:" + hashlib.sha256(manifest).hexdigest()
    return f"docker://{parts['name']}@{digest}"


def import_reference(
    batch: Batch,
    reference: str,
    scratch: Path,
    *,
    ignore_times: bool = False,
    limits: ImportLimits = DEFAULT_LIMITS,
    progress: Progress | None = None,
) -> tuple[State, str]:
    """The image, and the reference pinned by digest. The download passes through a folder under `scratch`."""
    pinned = resolve_reference(reference)
    scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:

        def downloaded() -> int:
            size = _bytes_under(Path(folder))
            with naming_errors(reference):
                Job(batch, "image", limits=limits, progress=progress).count(0, size)
            return size

        options = [
            "--quiet",
            "--remove-signatures",
            "--retry-times=2",
            "--dest-oci-accept-uncompressed-layers",
        ]
        if _is_local(_parse(pinned)):
            options.append("--src-tls-verify=false")
        # skopeo would read a colon in the folder's path as the start of a tag.
        _skopeo(reference, ["copy", *options, pinned, "oci:image"], downloaded, _STALL_SECONDS, folder)
        state = import_path(
            batch,
            Path(folder, "image"),
            rootfs=True,
            ignore_times=ignore_times,
            limits=limits,
            progress=progress,
            label=reference,
        )
    return state, pinned


def _parse(reference: str) -> re.Match[str]:
    if len(reference) > 1024 or not (parts := _REFERENCE.fullmatch(reference)):
        if re.search(r"@(?!sha\d+:).*/", reference[:4096]):
            raise InvalidInput("a reference cannot hold a login; run `skopeo login` as the daemon's user")
        raise InvalidInput(f"{reference[:200]!r} is not an image reference such as docker://debian:12")
    return parts


def _is_local(parts: re.Match[str]) -> bool:
    """As in Docker, a registry on this machine may speak plain HTTP."""
    return bool(_LOOPBACK.fullmatch(parts["host"] or ""))


def _bytes_under(folder: Path) -> int:
    size = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            size += path.stat().st_size
    return size


def _skopeo(
    reference: str, arguments: list[str], advance: Callable[[], int], patience: float, cwd: str | None = None
) -> bytes:
    """Its output. It is ended if `advance` raises, or gives the same number for `patience` seconds."""
    try:
        process = subprocess.Popen(
            ["skopeo", *arguments],
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
    except FileNotFoundError:
        raise Refused(f"importing {reference} needs skopeo; install it with: apt install skopeo") from None
    with process:
        try:
            reached, since = advance(), time.monotonic()
            while True:
                try:
                    output, errors = process.communicate(timeout=_POLL_SECONDS)
                    break
                except subprocess.TimeoutExpired:
                    if (now := advance()) != reached:
                        reached, since = now, time.monotonic()
                if time.monotonic() - since > patience:
                    raise Unavailable(
                        f"cannot import {reference}: the registry sent nothing for {patience} s"
                    )
        finally:
            process.kill()
    if process.returncode == 0:
        return output
    last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
    cause = last_line.partition('msg="')[2].removesuffix('"').replace('\\"', '"') or last_line
    failure = next((kind for words, kind in _FAILURES.items() if re.search(words, cause, re.I)), Unavailable)
    cause = _SECRETS.sub(r"\1\2", cause)
    raise failure(f"cannot import {reference}: {cause[-400:]}")
