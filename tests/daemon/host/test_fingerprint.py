import contextlib
import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from trajcache.errors import Unavailable
from trajcached.host import fingerprint, folder_scan
from trajcached.host import programs as host_programs
from trajcached.host.fingerprint import Fingerprints

KINDS = ("image", "workspace")


@pytest.fixture
def host(tmp_path):
    files = {
        "proc/cpuinfo": "cpu MHz\t: 2100\nflags\t\t: sse2 avx2\n",
        "usr/bin/tool": "one",
        "usr/lib/python3/module.py": "one",
        "usr/lib/os-release": "one",
        "usr/share/doc/tool/README": "one",
        "opt/store/data": "one",
        "etc/ld.so.cache": "one",
        "etc/shadow": "one",
        "etc/ssl/certs/a.pem": "one",
        "srv/services": "one",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "bin").symlink_to("usr/bin")
    (tmp_path / "etc/os-release").symlink_to("../usr/lib/os-release")
    (tmp_path / "etc/services").symlink_to("../srv/services")
    return tmp_path


@pytest.fixture
def fingerprints(host):
    with contextlib.closing(Fingerprints("", [host / "opt/store"], host)) as made:
        yield made


def is_settled(fingerprints):
    return fingerprints.settled("workspace") is not None


def fresh(host, kind="workspace", label=""):
    with contextlib.closing(Fingerprints(label, [host / "opt/store"], host)) as made:
        return made.current(kind)


def on_system(monkeypatch, release="6.8.0-45-generic", machine="x86_64"):
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "node", release, "#1", machine)))


@pytest.mark.parametrize("kind", KINDS)
def test_each_part_changes_it(host, kind, monkeypatch):
    on_system(monkeypatch)
    seen = [fresh(host, kind), fresh(host, kind, label="gpu")]
    on_system(monkeypatch, machine="aarch64")
    seen.append(fresh(host, kind))
    on_system(monkeypatch, release="6.9.0")
    seen.append(fresh(host, kind))
    (host / "proc/cpuinfo").write_text("Features\t: sse2\n")
    seen.append(fresh(host, kind))
    monkeypatch.setattr(fingerprint, "ENVELOPE_VERSION", -1)
    seen.append(fresh(host, kind))
    monkeypatch.setattr(os, "geteuid", lambda uid=os.geteuid(): int(not uid))  # noqa: B008
    seen.append(fresh(host, kind))
    assert len(set(seen)) == len(seen)
    assert {len(digest) for digest in seen} == {32}


def test_kernel_patch_level_clock_speed_and_core_count_do_not(host, monkeypatch):
    on_system(monkeypatch)
    before = fresh(host, "image")
    on_system(monkeypatch, release="6.8.12+")
    (host / "proc/cpuinfo").write_text("cpu MHz\t: 3000\nflags\t\t: avx2 sse2\n\n" * 2)
    assert fresh(host, "image") == before


def test_parts_of_this_machine():
    with contextlib.closing(Fingerprints("lab")) as real:
        parts = real.parts("image")
    assert parts.keys() == {"architecture", "cpu_features", "kernel", "envelope", "privilege", "label"}
    assert parts["cpu_features"]
    assert os.uname().release.startswith(parts["kernel"])


def test_only_a_workspace_has_the_hosts_programs(fingerprints):
    assert fingerprints.parts("workspace").keys() - fingerprints.parts("image").keys() == {"host_programs"}


@pytest.mark.parametrize(
    "change",
    [
        "echo new > usr/bin/new",
        "rm usr/bin/tool",
        "chmod +x usr/bin/tool",
        "cp -p usr/bin/tool kept && printf two > usr/bin/tool && touch -r kept usr/bin/tool",
        "printf two > new && mv new usr/lib/python3/module.py",
        "mkdir -p opt/a/b/c && echo new > opt/a/b/c/new",
        "mv usr/lib/python3 usr/lib/python4",
        "printf two > etc/new && mv etc/new etc/ld.so.cache",
        "printf two > etc/ld.so.cache",
        "printf two > srv/services",
        "echo new > etc/ssl/certs/b.pem",
        "mkdir etc/python3.99",
        "ln -sfn usr/lib bin",
        "mv usr old && cp -r old usr",
    ],
)
def test_a_change_to_the_host_shows_in_the_next_call(fingerprints, host, change):
    image, before = (fingerprints.current(kind) for kind in KINDS)
    assert os.system(f"cd {host} && {change}") == 0
    assert fingerprints.current("workspace") != before
    assert fingerprints.current("image") == image


def test_what_no_step_depends_on_is_ignored(fingerprints, host):
    before = fingerprints.current("workspace")
    for change in [
        "mkdir usr/lib/python3/__pycache__ && echo new > usr/lib/python3/__pycache__/module.pyc",
        "echo new > usr/share/doc/tool/README",
        "echo new > etc/shadow",
        "echo new > opt/store/data",
        "cat usr/bin/tool > copy",
        "touch usr/bin/passing && rm usr/bin/passing",
    ]:
        assert os.system(f"cd {host} && {change}") == 0
        assert fingerprints.current("workspace") == before, change
    assert fresh(host) == before


def test_work_is_in_proportion_to_the_change(fingerprints, host, monkeypatch):
    scanned = []
    scan = folder_scan.scan_folder
    monkeypatch.setattr(folder_scan, "scan_folder", lambda *args: scanned.append(args[1]) or scan(*args))
    with monkeypatch.context() as patch:
        patch.delattr(folder_scan, "scan_trees_apart")
        fingerprints.current("image")
    fingerprints.current("workspace")
    monkeypatch.delattr(folder_scan, "scan_trees_apart")
    (host / "usr/lib/python3/module.py").write_text("two")
    for _ in range(3):
        fingerprints.current("workspace")
    assert scanned == [os.fsencode(host / "usr/lib/python3")]


def test_a_scan_whose_process_dies_is_an_error_and_the_next_one_works(fingerprints, host, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sys.executable", "/bin/false")
        with pytest.raises(Unavailable, match="host's programs"):
            fingerprints.current("workspace")
    assert fingerprints.current("workspace") == fresh(host)


def random_edit(generator: random.Random, top: Path) -> None:
    def somewhere():
        return top.joinpath(*generator.choices(["a", "b", "\udcff"], k=generator.randint(1, 3)))

    path = somewhere()
    with contextlib.suppress(OSError):
        generator.choice(
            [
                lambda: path.mkdir(parents=True),
                lambda: path.mkdir(parents=True),
                lambda: path.write_bytes(generator.randbytes(2)),
                lambda: path.rename(somewhere()),
                lambda: path.symlink_to("absent"),
                lambda: shutil.rmtree(path),
                path.unlink,
            ]
        )()


@pytest.mark.parametrize("seed", range(3))
def test_following_changes_equals_scanning_afresh(fingerprints, host, seed, monkeypatch):
    monkeypatch.setattr(folder_scan, "scan_trees_apart", folder_scan.scan_trees)
    generator = random.Random(seed)
    for _ in range(40):
        assert fingerprints.current("workspace") == fresh(host)
        for _ in range(generator.randint(1, 12)):
            random_edit(generator, host / "usr")


def test_a_change_lost_in_a_full_queue_still_shows(fingerprints, host):
    fingerprints.current("workspace")
    noise = [os.open(host / "etc" / name, os.O_CREAT) for name in "ab"]
    for number in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) + 1):
        os.utime(noise[number % 2])
    for descriptor in noise:
        os.close(descriptor)
    (host / "usr/bin/tool").write_text("two")
    assert fingerprints.current("workspace") == fresh(host)


@pytest.mark.parametrize("lacking", ["watches", "instances"])
def test_changes_show_when_inotify_runs_out(fingerprints, host, lacking, monkeypatch, caplog):
    if lacking == "instances":
        monkeypatch.setattr(host_programs._libc, "inotify_init1", lambda _: -1)
    else:
        add = folder_scan.add_watch
        monkeypatch.setattr(folder_scan, "scan_trees_apart", folder_scan.scan_trees)
        monkeypatch.setattr(
            folder_scan, "add_watch", lambda fd, path: -1 if b"/usr/bin" in path else add(fd, path)
        )
    before = fingerprints.current("workspace")
    assert fingerprints.current("workspace") == before
    (host / "usr/bin/tool").write_text("longer")
    assert fingerprints.current("workspace") != before
    assert "max_user_watches" in caplog.text and not is_settled(fingerprints)
    monkeypatch.undo()
    assert fingerprints.current("workspace") == fresh(host) and is_settled(fingerprints)


def test_without_watches_waiting_callers_share_a_scan_that_began_after_them(host, monkeypatch):
    monkeypatch.setattr(host_programs._libc, "inotify_init1", lambda _: -1)
    programs, callers = host_programs.HostPrograms(root=host), 16
    before, lock, arrived = programs.digest(), threading.Lock(), threading.Barrier(callers)

    class AllAtOnce:
        def __enter__(self):
            arrived.wait(60)
            lock.acquire()

        def __exit__(self, *error):
            lock.release()

    programs._lock = AllAtOnce()
    (host / "usr/bin/tool").write_text("two")
    with ThreadPoolExecutor(callers) as threads:
        [after] = set(threads.map(lambda _: programs.digest(), range(callers)))
    assert after != before and programs._refreshes == 2


def test_no_thread_sees_the_old_value_after_a_change(fingerprints, host):
    seen = {fingerprints.current("workspace")}
    with ThreadPoolExecutor(8) as threads:
        for number in range(10):
            (host / "usr/bin" / str(number)).touch()
            answers = set(threads.map(fingerprints.current, ["workspace"] * 16))
            assert len(answers) == 1
            assert answers.isdisjoint(seen)
            seen |= answers
