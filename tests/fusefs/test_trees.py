import random
import stat

import pytest
from msgspec.structs import replace

from trajcache.errors import InvalidInput, LimitExceeded
from trajfs import blobs, diff, trees
from trajfs.editor import Editor
from trajfs.objects import Entry, Listing, new_directory
from trajfs.state import RunConfig, State, read_links


def file(batch, data, mtime_ns=0):
    return Entry(stat.S_IFREG | 0o644, mtime_ns=mtime_ns, blob=blobs.write(batch, data))


@pytest.mark.parametrize("seed", range(3))
def test_a_directory_depends_on_its_entries_and_not_on_its_history(store, seed):
    rng = random.Random(seed)
    model, listing = {}, Listing()
    with store.batch() as batch:
        for keep in (0.9, 0.9, 0.9, 0.5, 0.05, 0.0, 0.9):
            names = [b"%d" % number for number in rng.sample(range(900), rng.choice([1, 40, 890]))]
            edits = {name: file(batch, rng.randbytes(2)) if rng.random() < keep else None for name in names}
            before, old = model, listing
            model = {name: entry for name, entry in (model | edits).items() if entry}
            listing = trees.update(batch, listing, edits)
            assert listing == trees.update(batch, Listing(), model)
            assert dict(trees.entries(batch, listing)) == model
            assert all(trees.find(batch, listing, name) == model.get(name) for name in names)
            changed = {name for name, _, _ in diff.changed_names(batch, old, listing)}
            assert changed == {name for name in names if before.get(name) != model.get(name)}


def test_hard_link_groups_follow_edits(store):
    with store.batch() as batch:
        editor = Editor(batch)
        editor.make_parents(b"d/c")
        editor.put(b"a", file(batch, b"1"))
        editor.link(b"a", b"b")
        editor.link(b"b", b"d/c")
        tree = editor.finish()
        assert read_links(batch, tree) == ((b"a", b"b", b"d/c"),)

        editor = Editor(batch, tree)
        editor.update(b"b", file(batch, b"2"))
        editor.remove(b"d")
        tree = editor.finish()
        assert trees.lookup(batch, tree.root, b"a") == replace(file(batch, b"2"), links=2)

        editor = Editor(batch, tree)
        editor.put(b"b", file(batch, b"3"))
        tree = editor.finish()
        assert (tree.links, trees.lookup(batch, tree.root, b"a")) == (b"", file(batch, b"2"))


def test_times_change_the_stamp_and_not_the_content_name(store):
    def state(mtime_ns):
        editor = Editor(batch)
        editor.put(b"d", new_directory(b"d"))
        editor.put(b"d/f", file(batch, b"text", mtime_ns))
        return State(editor.finish(), RunConfig("image"))

    with store.batch() as batch:
        early, late = state(1), state(2)
    assert early.id.content == late.id.content
    assert early.id != late.id
    assert early.id.split(".") == [
        "d12ad120affe8d4d42558b763b5e704837caa170cc33c72bb403810d0b6fb5fe",
        "df096dcce53a747ad5a5240aab401475",
    ]


def test_symlinks_resolve_inside_the_tree(store):
    with store.batch() as batch:
        editor = Editor(batch)
        editor.make_parents(b"etc/real")
        editor.put(b"etc/real", file(batch, b"x"))
        editor.put(b"etc/up", Entry(stat.S_IFLNK | 0o777, target=b"../../../etc"))
        editor.put(b"loop", Entry(stat.S_IFLNK | 0o777, target=b"/loop"))
        root = editor.finish().root
        assert trees.resolve(batch, root, b"/etc/up/up/real")[0] == b"etc/real"
        assert trees.resolve(batch, root, b"etc/up", follow=False)[0] == b"etc/up"
        assert trees.resolve(batch, root, b"etc/up/new/file") == (b"etc/new/file", None)
        with pytest.raises(InvalidInput, match="too many symlinks"):
            trees.resolve(batch, root, b"loop")


def test_bad_names_and_deep_nesting_are_refused(store):
    with store.batch() as batch:
        with pytest.raises(InvalidInput):
            Editor(batch).put(b"..", file(batch, b""))
        with pytest.raises(LimitExceeded):
            Editor(batch).make_parents(b"d/" * 5000 + b"f")


@pytest.mark.parametrize("seed", range(5))
def test_removing_folders_takes_their_hard_links_out_of_their_groups(store, seed):
    rng = random.Random(seed)
    paths = [b"%d/%d/%d" % (top, inner, name) for top in range(3) for inner in range(3) for name in range(2)]
    with store.batch() as batch:
        editor, linked = Editor(batch), set()
        editor.put(b"anchor", file(batch, b"1"))
        for _ in range(60):
            path = rng.choice(paths)
            if rng.random() < 0.7:
                editor.make_parents(path)
                editor.link(b"anchor", path)
                linked.add(path)
            else:
                editor.remove(folder := path[: rng.choice([1, 3])])
                linked = {each for each in linked if not each.startswith(folder)}
        tree = editor.finish()
        assert read_links(batch, tree) == ((*sorted(linked), b"anchor"),)
        assert trees.lookup(batch, tree.root, b"anchor").links == len(linked) + 1
