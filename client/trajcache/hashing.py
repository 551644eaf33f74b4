"""The one way that anything is hashed: BLAKE3, separated by domain, over a prefix-free encoding."""

import msgspec
from blake3 import blake3

# MessagePack values carry their own lengths, so no encoding is a prefix of another.
encode = msgspec.msgpack.Encoder(order="deterministic").encode


class Domain:
    """A kind of hashed thing. Equal bytes in two domains, or two versions, have unrelated digests."""

    def __init__(self, name: str, version: int = 1) -> None:
        # Copying it is quicker than hashing the context again.
        self._fresh = blake3(derive_key_context=f"trajcache {version} {name}").copy

    def of_bytes(self, data: bytes | bytearray | memoryview) -> bytes:
        return self._fresh().update(data).digest()

    def of(self, *fields: object) -> bytes:
        return self._fresh().update(encode(fields)).digest()
