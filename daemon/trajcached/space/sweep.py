"""Deletes the objects that nothing needs. It trusts no plan: it reads what the ledger says now."""

from collections.abc import Container

from trajcached.space.holdings import Holdings
from trajcached.space.marks import Marks
from trajcached.space.pace import Pace
from trajcached.space.receipts import output_refs
from trajfs import reach


def sweep(db: Holdings, pace: Pace, thinned: Container[bytes]) -> int:
    """Returns how many went. The `thinned` states lose the chunks that a remote has.

    No state may be deleted or evicted meanwhile. One that is named meanwhile is safe unmarked, because it is
    made of a batch's reservations and of the objects of a state that was there before.
    """
    store, graph, marks = db.store, db.graph, Marks(db.store, pace)
    with store.sweeping() as delete_unreserved:
        # A power cut must not bring back a row whose objects have gone.
        db.ledger.flush()
        held, thin = graph.held(), []
        for state in db.mounter.held_states():
            marks.whole(reach.of_state(state))
        for key, record in pace(graph.states.scan()):
            # What is left of a damaged state stays, so that one healed object heals it.
            if record.evicted and key not in db.notes.losses:
                marks.outline(record.state)
            elif key in thinned and record.state.id not in held:
                thin.append(record.state)
            else:
                marks.whole(reach.of_state(record.state))
        marks.unfetchable(thin)
        for _, execution in pace(db.index.executions.scan()):
            marks.whole(output_refs(execution))
        for execution in graph.reading.held():
            marks.whole(output_refs(execution))
        pages = ([key for key in pace(page) if key not in marks] for page in store.key_pages())
        return delete_unreserved(pages)
