"""Applies a `copy` or a `set` step to a mounted state."""

import posixpath
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from trajcache.edits import Copy, Settings
from trajcache.errors import InvalidInput, NotFound
from trajcached.execution.uploads import Upload, write_uploads
from trajfs import blobs, trees
from trajfs.state import RunConfig, State
from trajfs.store import Reader

# Changes the files of a state that is mounted at the path, and gives the settings of the new state.
Edit = Callable[[Path, State], RunConfig]


def copy_files(reader: Reader, source: State, copy: Copy, root: Path, state: State) -> RunConfig:
    """The files get the present time, so that `make` sees them as new."""
    destination, name = copy.to.encode(), copy.file.encode()
    top = trees.lookup(reader, source.tree.root, trees.join(source.shown, name) if name else source.shown)
    if top is None:
        raise InvalidInput(f"{trees.show(name)} is not in the state {source.id[:12]}")
    if name and (destination.endswith(b"/") or _is_folder(reader, state, destination)):
        destination = posixpath.join(destination, posixpath.basename(name))

    def uploads() -> Iterator[Upload]:
        for path, entry in trees.walk(reader, top):
            pieces = blobs.stream(reader, entry.blob) if entry.blob else ()
            place = posixpath.join(destination, path) if path else destination
            yield Upload(place, entry.mode, target=entry.target, pieces=pieces)

    write_uploads(root, state, uploads())
    return state.config


def _is_folder(reader: Reader, state: State, path: bytes) -> bool:
    with suppress(NotFound):
        _, found = trees.resolve(reader, state.tree.root, posixpath.join(state.config.cwd, path))
        return bool(found and stat.S_ISDIR(found.mode))
    return False


def apply_settings(settings: Settings, root: Path, state: State) -> RunConfig:
    """Makes the working directory if it is missing, as Docker's WORKDIR does."""
    config = state.config
    env = dict(config.env) | {
        name.encode(): None if v is None else v.encode() for name, v in settings.env.items()
    }
    config = replace(config, env=tuple(sorted((name, v) for name, v in env.items() if v is not None)))
    if settings.cwd is not None:
        cwd = posixpath.normpath(b"/" + posixpath.join(config.cwd, settings.cwd.encode()).lstrip(b"/"))
        write_uploads(root, state, [Upload(cwd, stat.S_IFDIR | 0o755)])
        config = replace(config, cwd=cwd)
    return config if settings.user is None else replace(config, user=str(settings.user))
