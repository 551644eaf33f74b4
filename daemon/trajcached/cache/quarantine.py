"""Tools that broke a claim. Until that is lifted, their annotations count as undeclared."""

import logging

from msgspec import Struct

from trajcache.errors import NotFound
from trajcache.tools import Toolbox
from trajcached.tables.events import Events
from trajcached.tables.ledger import Change, Ledger, Table

_log = logging.getLogger(__name__)


class Offence(Struct, frozen=True, array_like=True):
    tool: str
    report: tuple[str, ...]
    time_ns: int


class Quarantine:
    def __init__(self, ledger: Ledger, events: Events, toolbox: Toolbox) -> None:
        self._ledger, self._events = ledger, events
        self._table: Table[Offence] = ledger.table("quarantine", Offence)
        self.toolbox = toolbox
        self._refresh()

    def use(self, toolbox: Toolbox) -> None:
        """Put these tools in place of the old ones. Those in quarantine stay there."""
        with self._ledger.change() as change:
            if toolbox.tools != self.toolbox.tools:
                self._events.emit(change, "tools reloaded")
                self.toolbox = toolbox.distrusting(self.toolbox.distrusted)
                _log.info("the annotations have been read again")

    def offences(self) -> list[Offence]:
        return [offence for _, offence in self._table.scan()]

    def add(self, change: Change, tool: str, report: tuple[str, ...]) -> None:
        if tool not in self.toolbox.distrusted:
            event = self._events.emit(change, "quarantined", tool=tool, report="; ".join(report))
            change.put(self._table, tool.encode(), Offence(tool, report, event.time_ns))
            change.afterwards(self._refresh)
            _log.warning("tool %r is quarantined: %r", tool, report[0])

    def lift(self, tools: set[str]) -> None:
        """All of them or none."""
        with self._ledger.change() as change:
            for tool in tools:
                if tool not in self.toolbox.distrusted:
                    raise NotFound(f"the tool {tool[:100]!r} is not in quarantine")
                self._events.emit(change, "quarantine lifted", tool=tool)
                change.delete(self._table, tool.encode())
                change.afterwards(self._refresh)

    def _refresh(self) -> None:
        self.toolbox = self.toolbox.distrusting(frozenset(offence.tool for offence in self.offences()))
