"""The daemon's other services, on `Client`. Each loads with its first use."""

from typing import TYPE_CHECKING

from trajcache.connection import Connection

if TYPE_CHECKING:
    from trajcache.client.services.admin import Admin
    from trajcache.client.services.fleet import Fleet
    from trajcache.client.services.records import Records
    from trajcache.client.services.space import Space


class OtherServices:
    connection: Connection

    @property
    def records(self) -> "Records":
        """Decisions, outcomes, verifier results and rewards."""
        from trajcache.client.services.records import Records

        return Records(self.connection)

    @property
    def admin(self) -> "Admin":
        """Statistics."""
        from trajcache.client.services.admin import Admin

        return Admin(self.connection)

    @property
    def space(self) -> "Space":
        """Disk use, eviction, pins and fsck."""
        from trajcache.client.services.space import Space

        return Space(self.connection)

    @property
    def fleet(self) -> "Fleet":
        """The remote, trusted keys and memory images."""
        from trajcache.client.services.fleet import Fleet

        return Fleet(self.connection)
