"""Signs this store's checkpoints, and says whose may be restored here."""

from collections.abc import Iterable

from trajcached.fleet.keys import Keys, has_signed, key_of


class CheckpointSigner:
    """Trusting a store's results is not enough: a checkpoint's maker can run code as root where it is restored."""

    def __init__(self, keys: Keys, accepted: Iterable[str]) -> None:
        self._keys, self._accepted = keys, set(map(key_of, accepted))

    def sign(self, digest: bytes) -> tuple[str, bytes]:
        return self._keys.public, self._keys.private.sign(digest)

    def objection(self, digest: bytes, signer: str, signature: bytes) -> str:
        if signer != self._keys.public and signer not in self._accepted:
            return f"it was made by the store {signer[:80]!r}, which is not in the setting `checkpoint_keys`"
        return "" if has_signed(signer, digest, signature) else "its signature is wrong"
