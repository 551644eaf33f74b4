"""One run of trajctl: its shared options, its daemon and its output.

An answer that goes to a pipe needs no escaping for terminals, so `trajcache.text.display` loads late.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trajcache.client.blocking import Client
    from trajcache.connection import Connection


def plain(value: Any) -> Any:
    """A value for JSON. Bytes become text, and where that loses any, NAME_base64 beside it has them all."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [plain(member) for member in value]
    if fields := getattr(value, "__struct_fields__", None):
        value = {field: getattr(value, field) for field in fields}
    if not isinstance(value, Mapping):
        return value
    members = {}
    for key, member in value.items():
        members[plain(key)] = text = plain(member)
        if isinstance(member, bytes) and text.encode() != member:
            members[f"{plain(key)}_base64"] = _base64(member)
        elif isinstance(member, list | tuple) and any(
            isinstance(word, bytes) and each.encode() != word for word, each in zip(member, text, strict=True)
        ):
            members[f"{plain(key)}_base64"] = [_base64(word) for word in member]
    return members


def _base64(data: bytes) -> str:
    from base64 import b64encode

    return b64encode(data).decode()


class Session:
    """Standard output carries only the answer. Everything else goes through `note` and `progress`."""

    json = False
    store: str | None = None
    address: str | None = None
    command = "trajctl"
    failure_status = 2
    _pause_progress: Callable[[], None] | None = None

    @cached_property
    def connection(self) -> "Connection":
        """Raw calls, for a command that can do without loading the whole client."""
        from trajcache.connection import Connection
        from trajcache.endpoint import Endpoint

        return Connection(Endpoint(self.address, self.store))

    @cached_property
    def client(self) -> "Client":
        from trajcache.client.blocking import Client

        client = Client(self.address, self.store)
        client.connection = self.connection
        return client

    def answer(self, data: object, *lines: object) -> None:
        """Print `data` with `--json`, and otherwise the lines. `data` may hold structs and bytes."""
        if self.json:
            import json

            self._write("stdout", json.dumps(plain(data)).encode() + b"\n")
        else:
            self.lines(lines)

    def lines(self, lines: Iterable[object]) -> None:
        """On a terminal, control characters are escaped. Elsewhere only line ends are, and bytes stay bytes."""
        if sys.stdout.isatty():
            from trajcache.text.display import shown

            lines = map(shown, lines)
        raw = (
            line if isinstance(line, bytes) else str(line).encode(errors="surrogateescape") for line in lines
        )
        self._write("stdout", b"".join(line.replace(b"\n", b"\\n") + b"\n" for line in raw))

    def table(self, data: object, rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
        """Like `answer`. A terminal gets aligned columns under the header; a pipe gets tabs and no header."""
        from trajcache.text.display import shown

        if self.json:
            self.answer(data)
        elif not sys.stdout.isatty():
            self.lines("\t".join(map(shown, row)) for row in rows)
        elif cells := [[shown(cell) for cell in row] for row in rows]:
            cells = [list(header), *cells] if header else cells
            widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
            self.lines("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)

    def note(self, text: object) -> None:
        """One line on standard error."""
        from trajcache.text.display import shown

        self._write("stderr", shown(text).encode() + b"\n")

    def relay(self, stream: str, data: bytes) -> None:
        """Pass a step's or a file's bytes to "stdout" or "stderr". A terminal gets their text and colours only."""
        if getattr(sys, stream).isatty():
            from trajcache.text.display import with_colours

            data = with_colours(self._decoders[stream].decode(data)).encode()
        self._write(stream, data)

    @contextmanager
    def progress(self, label: str) -> Iterator[Callable[..., None]]:
        """A bar on a terminal, once the work proves long. Yields `update(text, done=0, total=None)`."""
        if not sys.stderr.isatty():
            yield lambda *_, **__: None
            return
        from trajcache.cli.progress import Bar
        from trajcache.text.display import shown

        bar = Bar(shown(label))
        self._pause_progress = bar.hide
        try:
            yield lambda text="", done=0, total=None: bar.update(shown(text), done, total)
        finally:
            self._pause_progress = None
            bar.hide()

    @cached_property
    def _decoders(self) -> dict[str, Any]:
        from codecs import getincrementaldecoder

        return {stream: getincrementaldecoder("utf-8")("surrogateescape") for stream in ("stdout", "stderr")}

    def _write(self, stream: str, data: bytes) -> None:
        file = getattr(sys, stream)
        if self._pause_progress and file.isatty():
            self._pause_progress()
        file.flush()
        # With PYTHONUNBUFFERED, the buffer is a raw file, which may take only part.
        view = memoryview(data)
        while view:
            view = view[file.buffer.write(view) or 0 :]
        file.buffer.flush()
