"""The process that fills an anchor's folder with the state that it names."""

import sys
from pathlib import Path

from trajcache.errors import TrajCacheError
from trajfs.mounts import anchor_files, git_layers, plain
from trajfs.mounts.children import begin_child
from trajfs.mounts.protocol import Fetch, Log, encode
from trajfs.store import Store
from trajfs.trees import join


def _fill(store: Store, folder: Path) -> None:
    record = anchor_files.read_record(folder)
    tree = record.state.tree
    beneath = anchor_files.load(folder.with_name(record.parent), {}).stack if record.parent else None
    under = beneath.tree if beneath else None
    repositories = git_layers.repositories(store, tree, beneath, plain.work_trees(store, tree, under))
    # Tracked files come first, so that the second of their copy has mostly passed by the end.
    work_trees = tuple(each.work_tree for each in repositories)
    plain.write_layer(store, tree, folder, beneath=under, top=record.state.shown, early=work_trees)
    copies = plain.Stack(tree, (folder, *(beneath.folders if beneath else ())))
    for each in repositories:
        if data := git_layers.served_index(store, tree, each, beneath, copies, lambda path: True):
            plain.overwrite(store, tree, folder, each.index_path, data)
    tracked = (copies.status(join(each.work_tree, name)) for each in repositories for name in each.differing)
    plain.wait_for_next_second(max((status.st_ctime_ns for status in tracked if status), default=0))
    anchor_files.finish(folder, work_trees)


def main() -> int:
    store, events = begin_child()
    folder = Path(sys.argv[3])

    def fetch(key: bytes) -> None:
        if "fetch" not in sys.argv[4:]:
            sys.exit(anchor_files.INCOMPLETE)
        events.send_bytes(encode(Fetch(key)))
        events.recv_bytes()

    store.fetch_missing = fetch
    try:
        _fill(store, folder)
    except (OSError, TrajCacheError) as error:
        events.send_bytes(encode(Log(f"cannot build an anchor, so its states stay on FUSE: {error}")))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
