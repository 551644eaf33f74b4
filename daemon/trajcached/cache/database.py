"""One store's objects and tables, as the parts above the cache are given them."""

from msgspec import Struct

from trajcache.tools import Toolbox
from trajcached.cache.adoption import Adoption
from trajcached.cache.derivations import Derivations
from trajcached.cache.index import Index
from trajcached.cache.quarantine import Quarantine
from trajcached.tables.branches import Branches
from trajcached.tables.events import Events
from trajcached.tables.graph import Graph
from trajcached.tables.ledger import Ledger
from trajfs.store import Store


class Database(Struct, frozen=True):
    store: Store
    ledger: Ledger
    events: Events
    graph: Graph
    branches: Branches
    quarantine: Quarantine
    index: Index
    derivations: Derivations
    adoption: Adoption

    @classmethod
    def of(cls, store: Store, ledger: Ledger, toolbox: Toolbox, events_kept: int) -> "Database":
        events, graph = Events(ledger, events_kept), Graph(ledger)
        quarantine = Quarantine(ledger, events, toolbox)
        index = Index(store, ledger, graph, events, quarantine)
        derivations = Derivations(store, ledger, graph, index, quarantine)
        branches = Branches(ledger, events, index.actions)
        return cls(
            store, ledger, events, graph, branches, quarantine, index, derivations, Adoption(ledger, graph)
        )
