"""Turn a container image's layers and settings into a state, checking every digest."""

import hashlib
import posixpath
import re
from contextlib import suppress
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from trajcache.errors import InvalidInput, LimitExceeded, NotFound
from trajfs import trees
from trajfs.editor import Editor
from trajfs.importing.image_files import ImageFiles, is_layout
from trajfs.importing.job import FIXED_TIME_NS, Job
from trajfs.importing.streams import BUFFER_BYTES, Digested, buffered, decompressed, reporting_damage
from trajfs.importing.unpack import Unpacker
from trajfs.oci_format import ARCHITECTURE, Descriptor, ImageConfig, Manifest, RunSettings
from trajfs.state import RunConfig, State, Tree

T = TypeVar("T")

_DIGEST = re.compile("sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}")
_MAX_INDEX_DEPTH = 8
_MAX_LAYERS = 1024


class _Part(NamedTuple):
    """A file of the image, and the digest that it must have, if one is known."""

    name: str
    digest: str = ""


class _SavedImage(Struct, rename="pascal"):
    config: str
    layers: list[str] | None = None
    repo_tags: list[str] | None = None


def read_image(job: Job, files: ImageFiles) -> State:
    config_part, layers = _from_layout(job, files) if is_layout(files.names) else _from_docker(job, files)
    config = _document(job, files, config_part, ImageConfig)
    if not config.runs_here:
        raise InvalidInput(f"the image is for {str(config)[:80]!r}, and this machine is linux/{ARCHITECTURE}")
    diff_ids = config.rootfs.diff_ids or []
    if len(layers) > _MAX_LAYERS:
        raise LimitExceeded(f"the image has {len(layers):,} layers, and the limit is {_MAX_LAYERS:,}")
    if len(diff_ids) != len(layers):
        raise InvalidInput(f"the image has {len(layers)} layers, and its config lists {len(diff_ids)}")
    settings = _run_config(config.config or RunSettings())
    unpacker = Unpacker(job, layers=True)
    for number, (layer, diff_id) in enumerate(zip(layers, diff_ids, strict=True), 1):
        try:
            _add_layer(job, unpacker, files, layer, diff_id)
        except InvalidInput as error:
            raise InvalidInput(f"layer {number}: {error}") from error
    return job.finish(_with_folder(job, unpacker.finish(), settings.cwd), settings)


def _with_folder(job: Job, tree: Tree, cwd: bytes) -> Tree:
    """An image need not hold its working directory, because container engines make it."""
    editor = Editor(job.batch, tree)
    # Where a file is in the way, a step that starts there says so.
    with suppress(NotFound, InvalidInput):
        path, found = trees.resolve(job.batch, tree.root, cwd)
        if found is None:
            editor.make_parents(trees.join(path, b"file"), FIXED_TIME_NS)
    return editor.finish()


def _add_layer(job: Job, unpacker: Unpacker, files: ImageFiles, layer: _Part, diff_id: str) -> None:
    with files.open(layer.name) as file:
        # An uncompressed layer's two digests are one, and it is hashed once.
        stored = Digested(file, _algorithm(layer.digest)) if layer.digest not in ("", diff_id) else None
        source = buffered(stored) if stored else file
        try:
            with reporting_damage():
                expanded = Digested(
                    source if layer.digest == diff_id else decompressed(source), _algorithm(diff_id)
                )
                unpacker.add(buffered(expanded))
        except InvalidInput:
            # A wrong digest is the cause, and whatever the damage led to only a symptom.
            if layer.digest:
                with files.open(layer.name) as again:
                    found = hashlib.file_digest(again, _algorithm(layer.digest))
                _check(layer.digest, f"{found.name}:{found.hexdigest()}")
            raise
        if stored:
            while data := source.read(BUFFER_BYTES):
                job.count(0, len(data))
            _check(layer.digest, stored.digest)
        _check(diff_id, expanded.digest)


def _from_layout(job: Job, files: ImageFiles) -> tuple[_Part, list[_Part]]:
    part = _Part("index.json")
    for _ in range(_MAX_INDEX_DEPTH):
        manifest = _document(job, files, part, Manifest)
        if manifest.config:
            return _blob(manifest.config), [_blob(layer) for layer in manifest.layers or ()]
        offered = [each for each in manifest.manifests or () if not each.is_referrer]
        # Docker 25 leaves an image out of the index if it was saved by its digest or id.
        if not offered and "manifest.json" in files.names:
            return _from_docker(job, files)
        part = _blob(_choose(offered))
    raise InvalidInput(f"the image's indexes are nested more than {_MAX_INDEX_DEPTH} deep")


def _choose(offered: list[Descriptor]) -> Descriptor:
    fitting = [image for image in offered if image.platform is None or image.platform.runs_here]
    if not offered:
        raise InvalidInput("its index lists no image")
    if not fitting:
        platforms = ", ".join(sorted({str(image.platform) for image in offered}))
        raise InvalidInput(f"the image is for {platforms[:200]!r}, and this machine is linux/{ARCHITECTURE}")
    # The lowest variant runs on every processor of the architecture.
    lowest = min(_variant(image) for image in fitting)
    distinct = {image.digest: image for image in fitting if _variant(image) == lowest}
    if len(distinct) > 1:
        raise _several(
            [
                (image.annotations or {}).get("org.opencontainers.image.ref.name", digest[:19])
                for digest, image in distinct.items()
            ]
        )
    return distinct.popitem()[1]


def _variant(image: Descriptor) -> str:
    return image.platform.variant if image.platform else ""


def _from_docker(job: Job, files: ImageFiles) -> tuple[_Part, list[_Part]]:
    images = _document(job, files, _Part("manifest.json"), list[_SavedImage])
    if len(images) != 1:
        raise _several([(image.repo_tags or [image.config[:12]])[0] for image in images])
    named_by_digest = re.search(r"([0-9a-f]{64})(\.json)?$", images[0].config)
    config = _Part(images[0].config, f"sha256:{named_by_digest[1]}" if named_by_digest else "")
    return config, [_Part(name) for name in images[0].layers or ()]


def _several(names: list[str]) -> InvalidInput:
    return InvalidInput(f"it holds {len(names)} images, {str(names)[:300]}; save or copy one of them alone")


def _blob(descriptor: Descriptor) -> _Part:
    _algorithm(descriptor.digest)
    return _Part("blobs/" + descriptor.digest.replace(":", "/"), descriptor.digest)


def _algorithm(digest: str) -> str:
    if not _DIGEST.fullmatch(digest):
        raise InvalidInput(f"{digest[:140]!r} is not a SHA-256 or SHA-512 digest")
    return digest.partition(":")[0]


def _check(expected: str, found: str) -> None:
    if found != expected:
        raise InvalidInput(f"its digest should be {expected} but is {found}")


def _document(job: Job, files: ImageFiles, part: _Part, shape: type[T]) -> T:
    limit = job.limits.metadata_bytes
    with files.open(part.name) as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise LimitExceeded(f"the image's file {part.name!r} passes the limit of {limit:,} bytes")
    try:
        if part.digest:
            algorithm = _algorithm(part.digest)
            _check(part.digest, f"{algorithm}:{hashlib.new(algorithm, data).hexdigest()}")
        return msgspec.json.decode(data, type=shape)
    except (InvalidInput, ValueError, RecursionError) as error:
        raise InvalidInput(f"the image's file {part.name!r} is not valid: {error}") from error


def _run_config(settings: RunSettings) -> RunConfig:
    entrypoint = tuple(settings.entrypoint or ())
    start = (entrypoint, tuple(settings.cmd or ())) if any(entrypoint) else ((), ())
    texts = [*(settings.env or ()), *start[0], *start[1], settings.user or "", settings.working_dir or ""]
    if "\0" in "".join(texts):
        raise InvalidInput(
            "the image's entrypoint, environment, user or working directory contains a zero byte"
        )
    pairs = (variable.encode().partition(b"=") for variable in settings.env or ())
    env = {name: value for name, equals, value in pairs if name and equals}
    cwd = posixpath.normpath("/" + (settings.working_dir or "").lstrip("/"))
    return RunConfig("image", tuple(sorted(env.items())), cwd.encode(), settings.user or "", *start)
