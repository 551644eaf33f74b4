"""Starting, dying and cleaning up, and following the host as it changes."""

import contextlib
import os
import resource
import select
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.daemon.sandbox.support import descendants, is_running, output, run, unique_seconds
from tests.support import CHECKOUT, eventually, require_root
from trajcache.errors import Refused, Unavailable
from trajcached.sandbox import Command, Sandboxes
from trajcached.sandbox.inside import linux

DAEMON = """
import os, resource, signal, sys
from pathlib import Path
from tests.daemon.sandbox.support import output
from trajcached.sandbox import Sandboxes
os.umask(0o077)
signal.signal(signal.SIGHUP, signal.SIG_IGN)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
resource.setrlimit(resource.RLIMIT_NOFILE, (99, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
sandboxes = Sandboxes(Path(sys.argv[1]) / "scratch")
sandbox = sandboxes.open(Path(sys.argv[1]), "workspace")
print(repr(output(sandbox, sys.argv[2])), flush=True)
input()
sandboxes.close()
"""


def start_daemon(workspace, script):
    command = [sys.executable, "-c", DAEMON, workspace, script]
    return subprocess.Popen(command, cwd=CHECKOUT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def is_alive(pid):
    with contextlib.suppress(OSError):
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()


def processes_of(sandboxes):
    return descendants(sandboxes._factory._process.pid)


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


def test_nothing_is_inherited_from_the_daemon(sandbox, workspace):
    script = "umask; ulimit -n; env; exec grep -E 'Sig(Blk|Ign)' /proc/self/status"
    with start_daemon(workspace, script) as daemon:
        seen = daemon.communicate("\n")[0]
    assert seen == repr(output(sandbox, script)) + "\n"
    assert seen.count("0" * 16) == 2  # no signal is blocked or ignored
    assert f"\\n{min(16384, resource.getrlimit(resource.RLIMIT_NOFILE)[1])}\\n" in seen


def test_everything_dies_with_a_killed_daemon_and_the_next_one_sweeps(workspace, tmp_path):
    seconds = unique_seconds()
    with start_daemon(workspace, f"setsid sleep {seconds} &") as daemon:
        daemon.stdout.readline()
        eventually(lambda: is_running(seconds), "the process runs")
        family = descendants(daemon.pid)
        held = (os.readlink(link) for link in Path(f"/proc/{daemon.pid}/fd").iterdir())
        groups = [Path(path) for path in held if "/trajcache-" in path and "cgroup" in path]
        daemon.kill()
    eventually(lambda: not any(map(is_alive, family)), "all of its processes are gone")
    assert not is_running(seconds)
    with contextlib.closing(Sandboxes(tmp_path / "scratch")) as successor:
        assert bool(groups) == successor.has_cgroups
    assert not any(group.exists() for group in groups)


def test_closing_ends_everything_and_leaks_nothing(workspace, tmp_path):
    seconds, descriptors = unique_seconds(), open_descriptors()
    sandboxes = Sandboxes(tmp_path / "scratch")
    for _ in range(30):
        with contextlib.closing(sandboxes.open(workspace, "workspace")) as sandbox:
            output(sandbox, "cat", stdin=b"x")
    sandbox = sandboxes.open(workspace, "workspace")
    output(sandbox, f"sleep {seconds} &")
    family = processes_of(sandboxes)
    sandboxes.close()
    assert not any(map(is_alive, family))
    assert run(sandbox, "true").finish.ending == "fault"
    sandbox.close()
    assert open_descriptors() <= descriptors
    with pytest.raises(Unavailable):
        sandboxes.open(workspace, "workspace")


def kill_keepers(sandboxes):
    for pid in processes_of(sandboxes):
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
            if Path(f"/proc/{pid}/comm").read_text() == "init\n":
                os.kill(pid, signal.SIGKILL)


def test_killed_keepers_fault_the_running_step_and_are_replaced(workspace, tmp_path):
    with contextlib.closing(Sandboxes(tmp_path / "scratch")) as sandboxes:
        with contextlib.closing(sandboxes.open(workspace, "workspace")) as sandbox:
            finish = sandbox.run(
                Command([b"sh", b"-c", b"echo; sleep 999"]), lambda *_: kill_keepers(sandboxes)
            )
            assert (finish.ending, finish.processes_left) == ("fault", False)
        with contextlib.closing(sandboxes.open(workspace, "workspace")) as sandbox:
            assert output(sandbox, "echo fine") == "fine\n"


def test_a_spare_that_was_killed_a_moment_ago_is_passed_over(workspace, tmp_path):
    with contextlib.closing(Sandboxes(tmp_path / "scratch")) as sandboxes:
        for _ in range(8):
            for spare in sandboxes._spares:
                assert select.select([spare.channel], [], [], 60)[0], "it never said that it is ready"
            kill_keepers(sandboxes)
            sandboxes.open(workspace, "workspace").close()


def test_sandboxes_outlive_the_threads_that_made_them(workspace, tmp_path):
    with ThreadPoolExecutor(1) as thread:
        sandboxes = thread.submit(Sandboxes, tmp_path / "scratch").result()
        sandbox = thread.submit(sandboxes.open, workspace, "workspace").result()
    with contextlib.closing(sandboxes), contextlib.closing(sandbox):
        assert output(sandbox, "echo fine") == "fine\n"


def test_a_missing_or_failing_bubblewrap_gets_one_line(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Refused, match="apt install bubblewrap"):
        Sandboxes(tmp_path / "scratch")
    (tmp_path / "bwrap").write_text(
        "#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1"
    )
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(Refused, match=r"\A[^\n]*uid map: Permission denied[^\n]*user namespaces[^\n]*\Z"):
        Sandboxes(tmp_path / "scratch")


@pytest.fixture
def on_own_host():
    """Calls a function in a thread with a private, empty /opt."""
    require_root()

    def isolated(function):
        linux.unshare(linux.NEW_MOUNTS)
        linux.restrict("/", 0)
        linux.mount("opt", "/opt", "tmpfs")
        function()

    with ThreadPoolExecutor(1) as thread:
        yield lambda function: thread.submit(isolated, function).result()


def test_a_store_among_the_hosts_programs_is_hidden(on_own_host, workspace):
    def check():
        for name in ("store/data", "store/scratch/a", "tool/program"):
            Path("/opt", name).mkdir(parents=True)
        with (
            contextlib.closing(Sandboxes(Path("/opt/store/scratch"), [Path("/opt/store")])) as sandboxes,
            contextlib.closing(sandboxes.open(workspace, "workspace")) as sandbox,
        ):
            assert output(sandbox, "find /opt | sort") == "/opt\n/opt/store\n/opt/tool\n/opt/tool/program\n"

    on_own_host(check)


def test_a_replaced_host_setting_shows_in_the_next_sandbox(on_own_host, workspace, tmp_path):
    def check():
        os.mkdir("/opt/upper")
        os.mkdir("/opt/work")
        linux.mount("etc", "/etc", "overlay", options="lowerdir=/etc,upperdir=/opt/upper,workdir=/opt/work")
        with contextlib.ExitStack() as stack:
            sandboxes = stack.enter_context(contextlib.closing(Sandboxes(tmp_path / "scratch")))
            opened, waiting = {}, stack.enter_context(contextlib.closing(sandboxes.without_root("image")))
            assert waiting.is_as_new()
            for text in ("first", "second", "third"):
                Path("/etc/shells.new").write_text(text)
                os.rename("/etc/shells.new", "/etc/shells")
                opened[text] = stack.enter_context(contextlib.closing(sandboxes.open(workspace, "workspace")))
            for text, sandbox in opened.items():
                assert output(sandbox, "cat /etc/shells") == text
            assert not waiting.is_as_new()

    on_own_host(check)


def test_mounts_do_not_cross_on_a_host_that_shares_them(on_own_host, workspace, tmp_path):
    """Systemd makes every mount shared."""

    def check():
        subprocess.run(["mount", "--make-shared", "/opt"], check=True)
        for name in ("image/etc", "later"):
            Path("/opt", name).mkdir(parents=True)
        table = Path("/proc/thread-self/mountinfo")
        mounts = set(table.read_text().splitlines())
        with (
            contextlib.closing(Sandboxes(tmp_path / "scratch")) as sandboxes,
            contextlib.closing(sandboxes.open(Path("/opt/image"), "image")),
            contextlib.closing(sandboxes.open(workspace, "workspace")) as sandbox,
        ):
            # Other tests' mounts go when their folders are removed.
            assert set(table.read_text().splitlines()) <= mounts
            linux.mount("later", "/opt/later", "tmpfs")
            assert "Read-only file system" in run(sandbox, "touch /opt/later/file").err

    on_own_host(check)
