"""An image state as an OCI layout in a tar, with one uncompressed layer."""

import hashlib
import stat
from collections.abc import Iterable, Iterator

from msgspec.json import encode

from trajcache.errors import Refused
from trajfs import trees
from trajfs.exporting.tar_writer import END, gathered, member, tar
from trajfs.objects import Entry
from trajfs.oci_format import (
    ARCHITECTURE,
    WHITEOUT,
    Descriptor,
    ImageConfig,
    Layers,
    Manifest,
    RunSettings,
)
from trajfs.state import State
from trajfs.store import Reader

_PLAIN = Entry(stat.S_IFREG | 0o644)
_MEDIA = "application/vnd.oci.image."
# Container engines load a sparse member but cannot push it again, so only 64 MiB of holes are worth one.
_SPARSE_FROM = 1024


def oci(reader: Reader, state: State) -> Iterator[bytes]:
    """Raises Refused at once, before any bytes, for a state that an image cannot hold."""
    if state.config.kind != "image":
        raise Refused(
            "a workspace runs on the host's programs, so it is no image; export it with --format tar"
        )
    for path, _ in trees.walk(reader, state.tree.root):
        if path.rpartition(b"/")[2].startswith(WHITEOUT):
            raise Refused(f"an image reads {trees.show(path)} as a deletion; rename it or use --format tar")
    try:
        settings = RunSettings(
            [(name + b"=" + value).decode() for name, value in state.config.env],
            state.config.user,
            state.config.cwd.decode(),
            list(state.config.command) if state.config.entrypoint else ["/bin/sh"],
            list(state.config.entrypoint) or None,
        )
    except UnicodeDecodeError as error:
        raise Refused(f"an image's settings must be UTF-8, and {trees.show(error.object)} is not") from None
    return gathered(_archive(reader, state, settings))


def _archive(reader: Reader, state: State, settings: RunSettings) -> Iterator[bytes]:
    # A blob's name is its digest, so the layer is made twice. That needs no temporary file.
    layer = _describe("layer.v1.tar", tar(reader, state, sparse_from=_SPARSE_FROM))
    rootfs = Layers("layers", [layer.digest])
    history: list[dict[str, object]] = [{"created": "2000-01-01T00:00:00Z", "created_by": "trajctl export"}]
    config_json = encode(ImageConfig("linux", ARCHITECTURE, rootfs=rootfs, config=settings, history=history))
    config = _describe("config.v1+json", [config_json])
    manifest_json = encode(Manifest(2, _MEDIA + "manifest.v1+json", config=config, layers=[layer]))
    manifest = _describe("manifest.v1+json", [manifest_json])
    name = f"localhost/trajcache:{state.id[:12]}"
    manifest.annotations = {"org.opencontainers.image.ref.name": name, "io.containerd.image.name": name}
    documents = {
        "oci-layout": encode({"imageLayoutVersion": "1.0.0"}),
        "index.json": encode(Manifest(2, _MEDIA + "index.v1+json", manifests=[manifest])),
        # Docker's classic image store reads only this file.
        "manifest.json": encode([{"Config": _path(config), "RepoTags": [name], "Layers": [_path(layer)]}]),
        _path(manifest): manifest_json,
        _path(config): config_json,
    }
    for path, data in documents.items():
        yield from member(path.encode(), _PLAIN, len(data), [data])
    yield from member(_path(layer).encode(), _PLAIN, layer.size, tar(reader, state, sparse_from=_SPARSE_FROM))
    yield END


def _describe(media_type: str, parts: Iterable[bytes]) -> Descriptor:
    digest, size = hashlib.sha256(), 0
    for part in parts:
        digest.update(part)
        size += len(part)
    return Descriptor(f"sha256:{digest.hexdigest()}", size, _MEDIA + media_type)


def _path(blob: Descriptor) -> str:
    return "blobs/" + blob.digest.replace(":", "/")
