"""The parts of the OCI image format that imports and exports use. Docker's formats have the same fields."""

import platform

from msgspec import Struct

WHITEOUT = b".wh."
OPAQUE = b".wh..wh..opq"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "i686": "386", "armv7l": "arm"}
ARCHITECTURE = _ARCHITECTURES.get(platform.machine(), platform.machine())
_REFERRER_ANNOTATIONS = frozenset({"io.containerd.manifest.subject", "vnd.docker.reference.type"})


class Platform(Struct, omit_defaults=True):
    os: str = ""
    architecture: str = ""
    variant: str = ""

    @property
    def runs_here(self) -> bool:
        return self.os in ("", "linux") and self.architecture in ("", ARCHITECTURE)

    def __str__(self) -> str:
        return f"{self.os}/{self.architecture}"


class Descriptor(Struct, rename="camel", omit_defaults=True):
    digest: str
    size: int
    media_type: str = ""
    platform: Platform | None = None
    annotations: dict[str, str] | None = None

    @property
    def is_referrer(self) -> bool:
        """Whether it is about an image, as a signature or an attestation is."""
        return not _REFERRER_ANNOTATIONS.isdisjoint(self.annotations or ())


class Manifest(Struct, rename="camel", omit_defaults=True):
    """An index, which has `manifests`, or one image, which has `config` and `layers`."""

    schema_version: int
    media_type: str = ""
    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: list[Descriptor] | None = None


class RunSettings(Struct, rename="pascal", omit_defaults=True):
    env: list[str] | None = None
    user: str | None = None
    working_dir: str | None = None
    cmd: list[str] | None = None
    entrypoint: list[str] | None = None


class Layers(Struct):
    type: str
    diff_ids: list[str] | None = None


class ImageConfig(Platform, kw_only=True):
    rootfs: Layers
    config: RunSettings | None = None
    # Optional, but without an entry for each layer podman cannot commit twice on top of an image.
    history: list[dict[str, object]] | None = None
