"""The first release gave every step the fixed variables. What it evicted must still come back."""

from tests.podman_support import make_tiny_rootfs
from tests.released import ReleasedDaemon
from trajcache.actions import Action, Limits

STAMP = {"run": ["/bin/sh", "-c", 'echo "$SOURCE_DATE_EPOCH $TZ $LANG $$" >> /stamp'], "deterministic": True}


def test_a_state_that_the_first_release_evicted_is_rebuilt(tmp_path):
    rootfs = make_tiny_rootfs(tmp_path)
    with ReleasedDaemon(annotations={"tools": {"stamp": STAMP | {"mutates": True}}}) as daemon:
        branch, evicted = daemon.script(
            """
            branch = client.branch(client.import_path(rootfs, rootfs=True))[0]
            for _ in range(2):
                branch.call("stamp")
            branch.sh("echo > /stamp")
            answer = branch.id, client.space.gc(rebuildable=True).evicted_states
            """,
            rootfs=rootfs,
        )
        assert evicted == 2
        daemon.upgrade()
        client = daemon.client()
        for _ in range(2):
            client.space.gc(rebuildable=True)
            assert client.read_file(f"{branch}@2", "/stamp") == b"315532800 UTC C.UTF-8 2\n" * 2
        with client.branch(f"{branch}@0")[0] as fresh:
            fresh.call("stamp")
            assert fresh.read_file("/stamp") == b"   2\n"


def test_actions_keep_the_digests_that_the_first_release_gave_them():
    fields = "argv=(b'make',), env={b'A': b'1'}, network=True, limits=Limits(1.5, 2, 3, 4, 5)"
    with ReleasedDaemon() as daemon:
        script = f"from trajcache.actions import *; answer = [Action().digest().hex(), Action({fields}).digest().hex()]"
        old = daemon.script(script)
    action = Action(argv=(b"make",), env={b"A": b"1"}, network=True, limits=Limits(1.5, 2, 3, 4, 5))
    assert [Action().digest().hex(), action.digest().hex()] == old
    assert Action(limits=Limits(cpus=1)).digest() not in (
        Action().digest(),
        Action(fixed_variables=True).digest(),
    )
