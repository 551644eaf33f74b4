"""A restored process may look for the inode number that it saw in another mount."""

from tests.fusefs.mounts.rig import SEED, sh


def test_a_given_inode_number_outlasts_listings_writes_and_renames(rig):
    state, inode = rig.state("mkdir d; echo one > d/db; echo other > d/other"), 2**63 + 5
    mount = rig.mounter.mount(state, seed=SEED, inodes={b"d/db": inode, b"d/db/no": 7, b"absent": 8})
    steps = [":", "ls -l d >/dev/null", "echo two >> d/db", "chmod 600 d/db", "mv d/db x; mv x d/db"]
    assert {sh(mount.path, f"{step}; stat -c %i d/db") for step in steps} == {str(inode)}
    assert sh(mount.path, "stat -c %i - < d/db; cat d/db d/other").split() == [
        str(inode),
        "one",
        "two",
        "other",
    ]
    assert sh(mount.path, "rm d/db; touch d/db; stat -c %i d/db") != str(inode)
