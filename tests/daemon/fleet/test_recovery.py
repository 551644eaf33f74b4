"""Recovery at start-up needs the remote."""

import os
import signal

from tests.daemon.fleet.machines import Machine, introduce


def test_writes_to_a_file_whose_contents_are_still_remote_are_recovered(tmp_path):
    data, remote = os.urandom(20_000_000), f"file://{tmp_path}"
    with Machine(remote) as maker, Machine(remote, driver="fuse") as user:
        introduce(maker, user)
        state = maker.fleet.push(maker.api.write_file(maker.api.empty(), "large", data).state).state
        os.truncate(user.api.mount(state) / "large", 15_000_001)
        user.restart(signal.SIGKILL)
        [tag] = user.api.tags()
        assert tag.startswith("recovered/")
        assert user.api.read_file(tag, "large") == data[:15_000_001]
