"""Images under a root daemon."""

import contextlib
import os
import stat

import pytest

from tests.daemon.sandbox.support import descendants, output, python, run
from trajcache.errors import Refused

ADD_USER = "groupadd -g 2000 crew && useradd -m -u 1234 -U -G crew,sudo ann"


def test_the_image_is_the_root(image, image_root):
    assert output(image, "pwd; echo a > /made; ls /").split() == [
        "/",
        *sorted(set(os.listdir(image_root)) - {".dockerenv"}),
    ]
    assert (image_root / "made").read_text() == "a\n"


def test_a_step_that_does_nothing_leaves_only_empty_mount_points(image, tmp_path):
    output(image, "true")
    left = [path for path in (tmp_path / "upper").rglob("*") if path.is_file() and not path.is_symlink()]
    assert {path.name for path in left} <= {"hosts", "hostname", "resolv.conf", ".dockerenv"}
    assert not any(path.stat().st_size for path in left)


def test_users_groups_and_homes(image):
    output(image, ADD_USER)
    for user, expected in {
        "ann": "1234 1234 1234 27 2000 /home/ann",
        "1234": "1234 1234 1234 27 2000 /home/ann",
        "ann:crew": "1234 2000 2000 /home/ann",
        "77:88": "77 88 88 /",
        "77": "77 0 0 /",
        "root": "0 0 0 /root",
        "": "0 0 0 /root",
    }.items():
        assert (
            output(image, "echo $(id -u) $(id -g) $(id -G) $HOME > /dev/stdout", user=user) == expected + "\n"
        )


def test_the_default_user_has_the_home_and_groups_that_the_image_gives_root(image):
    output(image, "sed -i s,:/root:,:/srv:, /etc/passwd; echo crew:x:2000:root >> /etc/group")
    assert output(image, "echo $(id -G) $HOME") == "0 2000 /srv\n"
    output(image, "rm /etc/passwd /etc/group")
    assert output(image, "echo $(id -G) $HOME") == "0 /root\n"


def test_a_user_starts_in_a_working_directory_that_only_root_can_reach(image):
    output(image, "mkdir /root/app; echo hello > /root/app/file; chmod 700 /root")
    ran = run(image, "cat file /root/app/file", user="nobody", cwd=b"/root/app")
    assert ran[1:] == ("hello\n", "cat: /root/app/file: Permission denied\n")


def test_an_ordinary_user_has_no_power(image):
    assert output(image, "grep -c 'Cap\\(Eff\\|Prm\\):.0*$' /proc/self/status", user="nobody") == "2\n"
    assert "Permission denied" in run(image, "touch /etc/new", user="nobody").err
    assert "Permission denied" in run(image, "cat /proc/1/environ", user="nobody").err


def test_su_and_sudo(image):
    output(image, f"{ADD_USER} && echo 'ann ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/ann")
    assert output(image, "su ann -c 'id -un'") == "ann\n"
    assert run(image, "sudo id -un", user="ann")[1:] == ("root\n", "")


def test_owners_and_file_capabilities(image, image_root):
    output(image, "cp /bin/grep /tool && chown 12:34 /tool && setcap cap_chown+ep /tool")
    status = (image_root / "tool").stat()
    assert (status.st_uid, status.st_gid) == (12, 34)
    assert output(image, "/tool CapEff /proc/self/status", user="nobody") == "CapEff:\t0000000000000001\n"


def test_apt_installs_a_package(image):
    control = b"Package: hi\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: greets\n"
    script = """
        mkdir -p /tmp/p/DEBIAN /tmp/p/usr/bin && cd /tmp && cat > p/DEBIAN/control
        echo 'echo hi' > p/usr/bin/hi && chmod +x p/usr/bin/hi && dpkg-deb -b p hi.deb
        apt-get -o Dir::Etc::SourceList=/dev/null install -y ./hi.deb
    """
    output(image, script, stdin=control)
    assert output(image, ["hi"]) == "hi\n"


def test_tmux_lives_across_steps(image):
    assert run(image, "tmux new-session -d -s work sh").finish.processes_left
    output(
        image, "tmux send-keys -t work 'echo $((6 * 7)) > /a; tmux wait-for -S sum' Enter; tmux wait-for sum"
    )
    assert output(image, "cat /a") == "42\n"


@pytest.mark.parametrize("folder", ["", "/dev/shm"])
def test_a_device_node_opens_nothing(image, folder):
    output(image, f"mknod {folder}/second-zero c 1 5")
    assert "Permission denied" in run(image, f"head -c1 {folder}/second-zero").err


def test_a_chroot_leads_no_further_than_the_image(image, image_root):
    program = "import os; os.chroot('/tmp'); os.chdir('../../../..'); print(*sorted(os.listdir('.')))"
    assert output(image, python(program)).split() == sorted(os.listdir(image_root))


def test_the_program_behind_proc_self_exe_is_on_a_read_only_mount(image):
    """A step can have the keeper start the keeper's own program, so the host's copy must not be writable."""
    keepers = [pid for pid in descendants(os.getpid()) if is_keeper(pid)]
    assert keepers
    assert all(os.statvfs(f"/proc/{pid}/exe").f_flag & os.ST_RDONLY for pid in keepers)


def is_keeper(pid):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/comm") as name:
        return name.read() == "init\n"


def test_an_images_own_hosts_file_is_kept_and_writable(sandboxes, image_root):
    (image_root / "etc/hosts").write_text("127.0.0.1 localhost\n")
    with contextlib.closing(sandboxes.open(image_root, "image")) as image:
        assert output(image, "echo 127.0.0.9 db >> /etc/hosts; getent hosts db").split() == [
            "127.0.0.9",
            "db",
        ]
    assert "db" in (image_root / "etc/hosts").read_text()


def test_symlinks_in_an_image_are_never_followed_out(sandboxes, image_root, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    for name in ("resolv.conf", "hosts", "hostname"):
        (image_root / "etc" / name).unlink(missing_ok=True)
        (image_root / "etc" / name).symlink_to(outside / name)
    with contextlib.closing(sandboxes.open(image_root, "image")) as image:
        assert output(image, "cat /etc/resolv.conf") == "nameserver 10.0.2.3\n"

    bare = tmp_path / "bare"
    bare.mkdir()
    (bare / "etc").symlink_to(outside)
    sandboxes.open(bare, "image").close()
    (bare / "proc").rmdir()
    (bare / "proc").symlink_to(outside)
    with pytest.raises(Refused, match="/proc is not a folder"):
        sandboxes.open(bare, "image")
    assert not list(outside.iterdir())


def test_a_passwd_that_is_a_fifo_does_not_hang(sandboxes, image_root):
    (image_root / "etc/passwd").unlink()
    os.mknod(image_root / "etc/passwd", stat.S_IFIFO)
    with contextlib.closing(sandboxes.open(image_root, "image")) as image:
        assert output(image, "echo $HOME", user="5") == "/\n"
