"""Which daemon a client talks to, and whether it is there."""

import os

from trajcache.endpoint import locations
from trajcache.endpoint.addresses import is_served, knock, parse_address
from trajcache.errors import Forbidden, Unavailable

__all__ = ["Endpoint", "is_served", "knock", "parse_address"]


class Endpoint:
    """Either an `address` that someone else keeps a daemon at, or a `store` for the user's own daemon."""

    def __init__(self, address: str | None = None, store: str | os.PathLike[str] | None = None) -> None:
        if not address and not store:
            address = os.environ.get("TRAJCACHE_ADDRESS")
            # The service's folder outlasts a restart, during which no client may turn to a store of its own.
            has_service = os.path.isdir(os.path.dirname(locations.SYSTEM_SOCKET))
            if has_service and not address and not os.environ.get("TRAJCACHE_STORE"):
                address = locations.SYSTEM_SOCKET
        self.address = parse_address(address) if address else None
        self.store = None if address else locations.store_folder(store)

    def find(self) -> str | None:
        """The address of the daemon, if it is running."""
        address = self.address
        try:
            address = address or self._own_address()
            knock(address)
        except (FileNotFoundError, ConnectionError):
            return None
        except OSError as error:
            kind = Forbidden if isinstance(error, PermissionError) else Unavailable
            where = address or self.store
            raise kind(f"cannot reach the daemon at {where}: {error.strerror or error}") from None
        return address

    def reach(self) -> str:
        """The address of the daemon, which is started first if it is the user's own."""
        if address := self.find():
            return address
        if self.store is None:
            raise Unavailable(
                f"no daemon listens at {self.address}; start it, or use --store for one of your own"
            )
        from trajcache.endpoint.launch import launch

        return launch(self.store, self.find)

    def _own_address(self) -> str:
        assert self.store is not None
        usual = "unix:" + locations.socket_path(self.store)
        try:
            with open(os.path.join(self.store, "address"), "rb") as file:
                written = os.fsdecode(file.read().strip())
        except FileNotFoundError:
            return usual
        # An address that a dead daemon left behind may now belong to another store's.
        return parse_address(written) if written not in ("", usual) and is_served(self.store) else usual
